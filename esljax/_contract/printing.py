"""Results as a few lines of text, whatever the size of their arrays."""

import dataclasses
import decimal
import math
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import numpy as np

# Results share their public names, so one list says what is printed, and in what order.
_FIELDS = """
    groups steps model models kernel metric k degree natural n_steps alphas alpha alpha_1se
    bandwidths spans bandwidth span params classes priors weights intercept coef
    mean means scale variances knots centers sizes inertia explained_variance_ratio rank df term_df
    df_residual estimate prediction statistic p_value auc best_loss mean_loss loss member_loss
    squared_bias variance noise error std_error conf_low conf_high pred_low pred_high fold_loss
    samples null probability leverage cooks_distance training_error loo_error rss sigma gcv loo cp
    log_likelihood aic bic n n_dropped n_failed n_iter
""".split()  # noqa: SIM905
# Those that may also be properties. Others, such as a smoother's df, cost a whole fit.
_CHEAP = {
    "alphas",
    "alpha",
    "bandwidth",
    "span",
    "params",
    "classes",
    "weights",
    "n",
    "best_loss",
    "groups",
}
_CHEAP_IF_LINEAR = {"intercept", "coef", "df"}
_PER_COLUMN = ("coef", "mean", "scale", "probability")
_MOST_ENTRIES, _MOST_COEFFICIENTS = 6, 30
_MOST_CHARACTERS, _LONGEST_NAME = 24, 60
_WIDTH = 72


def describe(result: Any, outcome: str) -> list[str]:
    """A title that ends with `outcome`, and a line for each of the main attributes."""
    shown = {field.name for field in dataclasses.fields(result)} | _CHEAP
    if _attribute(result, "coef") is not None:
        shown |= _CHEAP_IF_LINEAR
    if _attribute(result, "fit_intercept") is False:
        shown.discard("intercept")
    if _attribute(result, "n_failed") is not None and result.n_failed.any():
        shown.add("n_failed")
    if _attribute(result, "n_dropped"):
        shown.add("n_dropped")
    batch = result.status.shape
    rows: dict[str, str] = {}
    for name in _FIELDS:
        if name in shown and (value := _attribute(result, name)) is not None:
            names = _column_names(result) if name in _PER_COLUMN else None
            names = result.terms if name == "term_df" else names
            rows |= _rows(
                name, value, bool(batch) and name not in ("classes", "groups"), names
            )
    width = max(map(len, rows), default=0)
    title = f"Batch of {_shape(batch)} " * bool(batch) + type(result).__name__
    indent = "\n" + " " * (width + 4)
    lines = [
        f"  {name:{width}}  " + text.replace("\n", indent)
        for name, text in rows.items()
    ]
    return [f"{title}: {', '.join([*_sizes(result), outcome])}", *lines]


def _rows(
    name: str, value: Any, batched: bool, names: Sequence[str] | None
) -> dict[str, str]:
    """One line, or one for each entry of a long mapping."""
    value = value._asdict() if hasattr(value, "_asdict") else value
    listed = name in ("coef", "term_df") and not batched
    if listed and (lines := _every_coefficient(value, names)):
        return {name: "\n".join(lines)}
    text = _text(value, batched, names)
    if len(text) > _WIDTH and isinstance(value, dict) and len(value) <= _MOST_ENTRIES:
        return {f"{name}.{_entry(k)}": _text(v, batched) for k, v in value.items()}
    return {name: text}


def _every_coefficient(coef: Any, names: Sequence[str] | None) -> list[str]:
    """Lines that hold them all, where they are too many for one and few enough to read."""
    coef = np.asarray(coef)
    named = names is not None and len(names) == coef.size
    if coef.ndim != 1 or len(coef) > _MOST_COEFFICIENTS:
        return []
    if not named:
        listed = f"[{', '.join(map(_entry, coef))}]"
        return textwrap.wrap(
            listed, _WIDTH, subsequent_indent=" ", break_on_hyphens=False
        )
    if len(coef) <= _MOST_ENTRIES and len(_array(coef, False, names)) <= _WIDTH:
        return []
    pairs = zip(names or (), coef, strict=True)
    return aligned(
        [[_entry(name, _LONGEST_NAME), _entry(value)] for name, value in pairs]
    )


def aligned(cells: Sequence[Sequence[str]]) -> list[str]:
    """The lines of a table, with its first column to the left and the others to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    return [
        name.ljust(first)
        + "".join(c.rjust(w + 2) for c, w in zip(rest, widths, strict=True))
        for name, *rest in cells
    ]


def _attribute(result: Any, name: str) -> Any:
    # Properties may refuse a batch, or miss the leaves that eqx.partition took.
    try:
        return getattr(result, name, None)
    except (TypeError, ValueError):
        return None


def _column_names(result: Any) -> Sequence[str] | None:
    """Those of the last model: a pipeline's coefficients belong to its features."""
    if hasattr(result, "__len__"):
        return None  # A path's first axis is its steps.
    while hasattr(result, "model"):
        result = result.model
    return getattr(result, "coef_names", getattr(result, "feature_names", None))


def _sizes(result: Any) -> list[str]:
    sizes = {
        "step": len(result) if hasattr(result, "__len__") else None,
        "column": _attribute(result, "n_features"),
    }
    return [f"{n} {noun}{'s' * (n != 1)}" for noun, n in sizes.items() if n]


def _text(value: Any, batched: bool, names: Sequence[str] | None = None) -> str:
    if isinstance(value, eqx.Module):
        # A kernel machine's kernel is known by its function.
        return (
            _text(value.function, batched)
            if hasattr(value, "function")
            else type(value).__name__
        )
    if eqx.is_array(value):
        return _array(np.asarray(value), batched, names)
    if isinstance(value, dict):
        pairs = list(value.items())
        return _listed(pairs, lambda p: f"{_entry(p[0])}: {_text(p[1], batched)}", "{}")
    if isinstance(value, tuple | list):
        return _listed(value, lambda part: _text(part, batched))
    return _entry(getattr(value, "__name__", value))


def _array(array: np.ndarray, batched: bool, names: Sequence[str] | None) -> str:
    if not array.ndim:
        return _entry(array[()])
    if batched or array.ndim > 1 and array.size > _MOST_ENTRIES:
        return _overview(array)
    if names is None or len(names) != len(array):
        return _listed(array, _plain)
    shown = np.arange(len(array))
    if len(array) > _MOST_ENTRIES and not array.all():
        shown = np.flatnonzero(array)
    text = _listed(shown, lambda j: f"{_entry(names[j])}: {_plain(array[j])}", "{}")
    return text + f" and {len(array) - len(shown)} zeros" * (len(shown) < len(array))


def _plain(part: Any) -> str:
    return _listed(part, _plain) if isinstance(part, np.ndarray) else _entry(part)


def _overview(array: np.ndarray) -> str:
    known = array[array == array]
    text = f"{_shape(array.shape)} values"
    if known.size:
        low, high = _entry(known.min()), _entry(known.max())
        text += f", all {low}" if low == high else f" from {low} to {high}"
    return text + f", {array.size - known.size} NaN" * (known.size < array.size)


def _listed(items: Any, show: Callable[[Any], str], brackets: str = "[]") -> str:
    if len(items) <= _MOST_ENTRIES:
        return ", ".join(map(show, items)).join(brackets)
    ends = [*map(show, items[:3]), "...", *map(show, items[-2:])]
    return f"{', '.join(ends).join(brackets)} ({len(items)} values)"


def _shape(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape))


def _entry(value: Any, most: int = _MOST_CHARACTERS) -> str:
    if isinstance(value, float | np.floating):
        return "NaN" if value != value else f"{value + 0:.4g}"
    if isinstance(value, np.datetime64):
        return str(np.datetime_as_string(value, unit="auto"))
    text = one_line(value)
    return text if len(text) <= most else f"{text[: most - 10]}...{text[-7:]}"


def one_line(name: Any) -> str:
    """A user's name, with line breaks and terminal codes spelled out."""
    text = str(name)
    return text if text.isprintable() else repr(text)[1:-1]


def first_few(items: list[Any], most: int = 10, brackets: bool = True) -> str:
    """For a message: the start of a list, and how many more it has."""
    shown, rest = repr(items[:most]), len(items) - most
    return (shown if brackets else shown[1:-1]) + f" and {rest} more" * (rest > 0)


def name_columns(marked: Any, names: Sequence[str] | None) -> str:
    """A sentence on the columns that cause a failure, to follow the advice."""
    if not marked.any():
        return ""
    found = [names[j] if names else j for j in np.flatnonzero(marked).tolist()]
    return f" It involves column{'s' * (len(found) > 1)} {first_few(found, brackets=False)}."


def number(value: float, digits: int = 4) -> str:
    return "NaN" if math.isnan(value) else f"{value:#.{digits}g}".rstrip(".")


def probability(log_p: float) -> str:
    """From the logarithm, so that a p-value too small for a float still prints."""
    if not log_p < -700 or math.isinf(log_p):
        return number(math.exp(log_p), 3)
    if log_p < -1e6:
        return f"exp({log_p:.3g})"
    return f"{decimal.Decimal(log_p).exp():.2e}"
