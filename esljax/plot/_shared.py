"""What every picture needs: checked results and rows on the host, and plain text."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter

from .._assessment.losses import checked_sample, is_classifier, is_density
from .._contract.arrays import (
    Names,
    as_matrix,
    as_numbers,
    column_names,
    warn_if_misaligned,
)
from .._contract.path import Path
from .._contract.settings import size
from .._contract.status import Result, Status, check
from .._methods.bases.pipeline import PipelineModel

# Positive values that span this ratio get a logarithmic axis.
_LOG_RANGE = 30


def axes_or_new(ax: Axes | None) -> Axes:
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def plain(text: Any) -> str:
    """A user's text, which matplotlib must not read as a formula."""
    return str(text).replace("$", r"\$")


def legend(ax: Axes, handles: Iterable[Any], **style: Any) -> None:
    """Handles are passed, since matplotlib would hide a name that starts with `_`."""
    handles = list(handles)
    ax.legend(handles, [h.get_label() for h in handles], fontsize="small", **style)


def require_drawable(result: Any, kind: Any, wanted: str) -> None:
    """Raise unless `result` is one result of this kind, from usable data."""
    if not isinstance(result, kind):
        raise ValueError(f"Expected {wanted}, not a {type(result).__name__}.")
    if result.status.ndim:
        raise ValueError(
            f"This is a batch of results, of shape {result.status.shape}. Draw member "
            "i, which is jax.tree.map(lambda leaf: leaf[i], batch)."
        )
    if result.status >= Status.TOO_FEW_ROWS.value:
        check(result)


def require_model(model: Any, *, classifier: bool) -> None:
    """Raise unless `model` is one classifier, or one regression. It may be the user's."""
    if isinstance(model, Path):
        raise ValueError("This is a path. Draw one of its models, such as path[-1].")
    predicts = hasattr(model, "predict") and not is_density(model)
    if not predicts or is_classifier(model) != classifier:
        wanted = "classifier" if classifier else "regression"
        raise ValueError(f"Expected a fitted {wanted}, not a {type(model).__name__}.")
    if isinstance(model, Result):
        require_drawable(model, Result, "a model")


def last_fit(model: Any) -> tuple[Any, Callable[[Any], Any]]:
    """The model inside pipelines and searches, and the map from rows to its columns."""
    steps: list[Any] = []
    while getattr(model, "model", None) is not None:
        steps += model.steps if isinstance(model, PipelineModel) else ()
        model = model.model
    return model, lambda X: functools.reduce(lambda Z, s: s.transform(Z), steps, X)


def one_output(values: Any, ndim: int, output: int | None) -> np.ndarray:
    """`values`, less any last axis of responses or classes beyond its `ndim`."""
    values = np.asarray(values, float)
    values = values[..., None] if values.ndim == ndim else values
    if output is None and (count := values.shape[-1]) > 1:
        raise ValueError(
            f"There are {count} responses or classes. Choose one with output=, from 0 "
            f"to {count - 1}."
        )
    most = values.shape[-1] - 1
    return values[..., size("output", output or 0, least=0, most=most)]


def scale_x(ax: Axes, values: Float[np.ndarray, "steps"]) -> None:
    """Use a log axis for a wide grid, with a linear stretch if the grid holds zero."""
    positive = values[values > 0]
    ratio = positive.max(initial=0) / positive.min(initial=np.inf)
    if (values < 0).any() or ratio < _LOG_RANGE:
        return
    if (values == 0).any():
        ax.set_xscale("symlog", linthresh=positive.min())
    else:
        ax.set_xscale("log")
    # Over so few decades matplotlib would label minor ticks, which run into each other.
    if positive.size == values.size and ratio < _LOG_RANGE**2:
        ax.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        ax.xaxis.set_major_formatter("{x:g}")
        ax.xaxis.set_minor_formatter(NullFormatter())


def given_names(names: Any, count: int) -> list[str]:
    names = [names] if isinstance(names, str) else list(names)
    if len(names) != count:
        raise ValueError(f"names must have {count} entries, not {len(names)}.")
    return [str(name) for name in names]


@dataclasses.dataclass(frozen=True)
class Rows:
    """The rows that have weight. `y` holds class codes for a classifier."""

    X: Float[np.ndarray, "n p"]
    y: Any
    weight: Float[np.ndarray, "n"]
    index: Int[np.ndarray, "n"]
    names: Names

    @classmethod
    def of(cls, model: Any, X: Any, y: Any, sample_weight: Any) -> "Rows":
        fitted_names = getattr(model, "feature_names", None)
        names = fitted_names or column_names(X)
        warn_if_misaligned(X=X, y=y, sample_weight=sample_weight)
        X = as_matrix("X", X, fitted_names)
        sample = checked_sample(None if y is None else model, X, y, sample_weight)
        if y is not None:
            y = sample.y if is_classifier(model) else as_numbers("y", y)
        weight = np.ones(len(X)) if sample.weight is None else np.asarray(sample.weight)
        (index,) = np.nonzero(weight)
        y = None if y is None else np.asarray(y)[index]
        return cls(np.asarray(X)[index], y, weight[index], index, names)

    def require_columns(self, count: int, picture: str) -> None:
        if self.X.shape[1] != count:
            raise ValueError(
                f"{picture} needs a model of {count} column{'s' * (count > 1)}, but X "
                f"has {self.X.shape[1]}."
            )

    def label(self, column: int) -> str:
        if self.names:
            return plain(self.names[column])
        return f"x{column}" if self.X.shape[1] > 1 else "x"
