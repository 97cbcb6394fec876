"""Curves along a hyperparameter: coefficients, held-out loss, bias and variance."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from .._assessment.bias_variance import BiasVariance
from .._assessment.grid_search import GridSearch
from .._contract.arrays import as_numbers
from .._contract.path import Path
from .._contract.settings import choice
from .._contract.tables.schema import schema_of
from .._methods.bases.pipeline import PipelineModel, last_fit
from .._methods.engine.cross_validation import Tuned
from .._methods.linear.lars import LarsPath
from .._methods.local.select_bandwidth import BandwidthSelection
from ._shared import (
    axes_or_new,
    given_names,
    legend,
    one_output,
    plain,
    require_drawable,
    scale_x,
)

_NAMED_COLUMNS = 10
_PATH_AXES = {
    "alpha": "alpha",
    "df": "degrees of freedom",
    "norm": "L1 norm of the coefficients",
    "step": "step",
}
_TERMS = ("squared bias", "variance", "noise", "expected error")


def coefficient_path(
    path: Any,
    *,
    against: str | None = None,
    names: Sequence[str] | None = None,
    output: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Each coefficient along a path (ESL Figures 3.8 and 3.10).

    `path` may also be a tuned fit, such as `lasso_cv` gives, whose choices are then marked. If
    the fit standardised, the coefficients are those of the standardised columns. Ten columns are
    coloured and named: the first five to enter, and those that grow largest.

    `against` is "alpha", "df", "norm" or "step", and defaults to "norm" for least angle
    paths, "step" for subsets and "alpha" otherwise. `output` picks a response, or a class of
    more than two.
    """
    path = path.model if isinstance(path, PipelineModel) else path
    require_drawable(
        path, (Path, Tuned), "a path or a tuned fit, as from lasso_path or lasso_cv"
    )
    tuned, outline = isinstance(path, Tuned), getattr(path, "outline", path)
    if tuned and path.path_coef is None:
        raise ValueError(
            "This tuned fit kept no path. Draw that of the same fit's *_path."
        )
    coef = one_output(path.path_coef if tuned else path.coef, 2, output)
    standardized = outline.column_scale is not None
    coef = coef * np.asarray(outline.column_scale) if standardized else coef
    penalized, knotted = hasattr(path, "alphas"), isinstance(outline, LarsPath)
    left_out = ["alpha"] * (not penalized) + ["df"] * tuned
    default = "norm" if knotted else "alpha" if penalized else "step"
    against = choice(
        "against", against or default, [a for a in _PATH_AXES if a not in left_out]
    )
    if names is None:
        names = schema_of(last_fit(path).model).column_names(coef.shape[1])
    labels = [plain(name) for name in given_names(names, coef.shape[1])]

    def by_step(values: Any) -> Float[np.ndarray, "steps"]:
        return one_output(values, 1, output if np.ndim(values) > 1 else None)

    x = order = np.arange(len(coef))
    if penalized:
        order = np.argsort(-by_step(path.alphas), kind="stable")
    if against == "norm":
        x = np.abs(coef).sum(axis=1)
    elif against != "step":
        x = by_step(getattr(path, "alphas" if against == "alpha" else "df"))
    order = np.arange(len(coef)) if against == "step" else order
    x, coef = x[order], coef[order]

    reach = np.fmax.reduce(np.abs(coef), axis=0)
    largest = np.argsort(-reach, kind="stable")
    entry = np.where(reach > 0, (coef != 0).argmax(axis=0), len(coef))
    first = np.lexsort((-reach, entry))[: _NAMED_COLUMNS // 2]
    ranked = np.array(list(dict.fromkeys([*first, *largest])))
    named, rest = np.sort(ranked[:_NAMED_COLUMNS]), ranked[_NAMED_COLUMNS:]
    ax = axes_or_new(ax)
    ax.axhline(0, color="0.3", linewidth=0.6)
    others = [np.column_stack([x, coef[:, j]]) for j in rest if reach[j] > 0]
    ax.add_collection(LineCollection(others, colors="0.75", linewidths=0.7, zorder=1))
    marker = "" if penalized and len(x) > 1 else "."
    lines = [ax.plot(x, coef[:, j], marker=marker, label=labels[j])[0] for j in named]
    # Between its knots a least angle path is linear in alpha, and not in its log.
    if against == "alpha" and not knotted:
        scale_x(ax, x)
    elif against == "step":
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(
        xlabel=_PATH_AXES[against],
        ylabel="standardised " * standardized + "coefficient",
    )
    if tuned:
        alphas, chosen = by_step(path.alphas)[order], (path.alpha, path.alpha_1se)
        lines += _choices(
            ax, [(x[np.abs(alphas - float(a)).argmin()], f"{a:.3g}") for a in chosen]
        )
    legend(ax, lines)
    return ax


def cv_curve(
    result: Any,
    *,
    output: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Held-out loss, one standard error either side, and the choices (ESL Figure 7.9).

    `result` comes from `ridge_cv`, `lasso_cv`, `logistic_cv`, `select_bandwidth` or
    `grid_search`. A grid's first entry runs along the axis, and the others get a curve
    for each combination. `output` picks a response that has a penalty of its own.
    """
    result = result.model if isinstance(result, PipelineModel) else result
    require_drawable(
        result,
        (Tuned, GridSearch, BandwidthSelection),
        "the result of ridge_cv, lasso_cv, logistic_cv, select_bandwidth or grid_search",
    )
    if isinstance(result, GridSearch):
        return _search_curves(result, axes_or_new(ax))
    loss = one_output(result.mean_loss, 1, output)
    if isinstance(result, Tuned):
        name, x = "alpha", np.asarray(result.alphas, float)
        error = one_output(result.std_error, 1, output)
        chosen = [one_output(a, 0, output) for a in (result.alpha, result.alpha_1se)]
    else:
        name, x, best = _widths(result)
        error, chosen = np.zeros_like(loss), [best]
    ax = axes_or_new(ax)
    _band(ax, x, loss, error, marker=".")
    scale_x(ax, x)
    ax.set(xlabel=name, ylabel="held-out loss")
    legend(ax, _choices(ax, [(at, f"{at:.3g}") for at in chosen]))
    return ax


def _widths(result: BandwidthSelection) -> tuple[str, np.ndarray, Any]:
    if result.spans is not None:
        return "span", np.asarray(result.spans, float), np.asarray(result.span, float)
    widths = np.asarray(result.bandwidths, float).reshape(len(result.mean_loss), -1)
    name = "bandwidth" + " (geometric mean)" * (widths.shape[1] > 1)
    best = np.exp(np.log(np.asarray(result.bandwidth, float)).mean())
    return name, np.exp(np.log(widths).mean(axis=1)), best


def _search_curves(search: GridSearch, ax: Axes) -> Axes:
    (name, values), *others = search.grid.axes.items()
    numeric = all(
        np.ndim(v) == 0 and np.asarray(v).dtype.kind in "iuf" for v in list(values)
    )
    x = np.asarray(values, float) if numeric else np.arange(len(values), dtype=float)
    losses, errors = (
        np.asarray(a, float).reshape(len(x), -1).T
        for a in (search.mean_loss, search.std_error)
    )
    settings = itertools.product(
        *([f"{plain(key)} = {_shown(v)}" for v in tried] for key, tried in others)
    )
    lines = [
        _band(ax, x, loss, error, marker=".", label=", ".join(setting))
        for loss, error, setting in zip(losses, errors, settings, strict=True)
    ]
    if not numeric:
        ax.set_xticks(x, [_shown(value) for value in values])
    scale_x(ax, x if numeric else x[:0])
    ax.set(xlabel=plain(name), ylabel="held-out loss")
    best, index = np.asarray(search.best_index), np.asarray(search.index)
    chosen = [
        (x[at[0]], ", ".join(map(_shown, search.grid.at(at).values())))
        for at in ([best] if (best == index).all() else [best, index])
    ]
    legend(ax, [*(lines if others else ()), *_choices(ax, chosen)])
    return ax


def _shown(value: Any) -> str:
    is_float = hasattr(value, "dtype") or isinstance(value, float)
    return f"{float(value):.3g}" if is_float and not np.ndim(value) else plain(value)


def _band(
    ax: Axes, x: np.ndarray, mean: np.ndarray, margin: np.ndarray, **style: Any
) -> Line2D:
    x, mean, margin = (values[np.argsort(x)] for values in (x, mean, margin))
    (line,) = ax.plot(x, mean, markersize=4, **style)
    ax.fill_between(
        x, mean - margin, mean + margin, color=line.get_color(), alpha=0.2, linewidth=0
    )
    return line


def _choices(ax: Axes, chosen: list[tuple[Any, str]]) -> list[Line2D]:
    rules = ("least loss", "--"), ("one standard error", ":")
    return [
        ax.axvline(float(at), color="0.2", linestyle=style, label=f"{rule} at {text}")
        for (at, text), (rule, style) in zip(chosen, rules, strict=False)
    ]


def bias_variance(
    results: BiasVariance | Sequence[BiasVariance],
    values: Any,
    *,
    label: str = "",
    ax: Axes | None = None,
) -> Axes:
    """Squared bias, variance, noise and their sum, against `values` (ESL Figure 7.3).

    `results` holds what `esljax.bias_variance` gives at each of the `values`: as a list,
    as a batch, or as the one result for a path. The terms are averages over the test
    points, and their bands are two Monte Carlo errors either side. `label` names the axis.
    """
    listed = list(results) if isinstance(results, Sequence) else [results]
    if not listed or not all(isinstance(found, BiasVariance) for found in listed):
        raise ValueError("Expected results of esljax.bias_variance.")
    x = np.asarray(as_numbers("values", values), float)
    terms = np.array([[r.average, r.average_std_error] for r in listed], float)
    terms = (
        terms[0] if len(listed) == 1 and terms.ndim > 3 else np.moveaxis(terms, 0, -1)
    )
    if x.ndim != 1 or terms.shape[2:] != x.shape:
        raise ValueError(
            f"values has shape {x.shape}, but each term has shape {terms.shape[2:]}. "
            "Give one value for each result or step."
        )
    ax = axes_or_new(ax)
    lines = [
        _band(ax, x, mean, 2 * error, label=name, marker=".")
        for name, mean, error in zip(_TERMS, *terms, strict=True)
    ]
    scale_x(ax, x)
    ax.set(xlabel=plain(label), ylabel="squared error")
    legend(ax, lines)
    return ax
