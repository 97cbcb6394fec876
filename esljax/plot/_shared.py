"""What every picture needs: checked results and rows on the host, and plain text."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter

from .._assessment.losses import checked_sample, is_binomial, is_classifier, is_density
from .._contract.arrays import (
    Names,
    as_array,
    as_numbers,
    column_names,
)
from .._contract.labels import as_successes
from .._contract.path import Path
from .._contract.sample import require_rows
from .._contract.settings import size
from .._contract.status import Result, Status, check
from .._contract.table_calls import as_fitted
from .._contract.tables.columns import Table
from .._contract.tables.schema import Schema, schema_of

# Positive values that span this ratio get a logarithmic axis.
_LOG_RANGE = 30
_PER_ROW = "offset", "strata"


def axes_or_new(ax: Axes | None) -> Axes:
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def plain(text: Any) -> str:
    """A user's text, which matplotlib must not read as a formula."""
    return str(text).replace("$", r"\$")


def legend(ax: Axes, handles: Iterable[Any]) -> None:
    """Beside the axes, where it hides no data.

    Handles are passed, since matplotlib would hide a name that starts with `_`.
    """
    handles = list(handles)
    labels = [handle.get_label() for handle in handles]
    place: dict[str, Any] = {
        "loc": "upper left",
        "bbox_to_anchor": (1, 1),
        "frameon": False,
    }
    ax.legend(handles, labels, fontsize="small", **place)


def require_drawable(result: Any, kind: Any, wanted: str) -> None:
    """Raise unless `result` is one result of this kind, from usable data."""
    if not isinstance(result, kind):
        raise ValueError(f"Expected {wanted}, not a {type(result).__name__}.")
    if result.status.ndim:
        raise ValueError(
            f"This is a batch of results, of shape {result.status.shape}. Draw one member, "
            "such as batch[0]."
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


def _for_each_row(name: str, given: Any, X: Any) -> np.ndarray:
    values = np.asarray(as_array(name, given))
    values = values if values.ndim else values.repeat(len(X))
    require_rows(name, values, X)
    return values


@dataclasses.dataclass(frozen=True)
class Rows:
    """The rows that have weight. `y` holds class codes for a classifier.

    `X` is as the model takes it, and `inputs` has the columns that a formula made it from.
    `per_row` holds any offset and strata.
    """

    X: Float[np.ndarray, "n p"]
    y: Any
    weight: Float[np.ndarray, "n"]
    per_row: dict[str, np.ndarray]
    index: Int[np.ndarray, "n"]
    inputs: Float[np.ndarray, "n k"] | None
    names: Names
    response: str | None
    schema: Schema

    @classmethod
    def of(
        cls, model: Any, X: Any, y: Any, sample_weight: Any, **per_row: Any
    ) -> "Rows":
        schema, table = schema_of(model), Table.of("X", X)
        encoding, names = schema.encoding, schema.feature_names or column_names(X)
        titles = [v.text for v in encoding.response] if encoding else None
        titles = list(column_names(y) or titles or ())
        given = {"X": X, "y": y, "sample_weight": sample_weight} | per_row
        read = as_fitted(schema, given, *_PER_ROW)
        inputs = X = read["X"]
        y = read["y"]
        if encoding is not None and table is not None:
            names = tuple(encoding.columns(table))
            numeric = not any(variable.levels for variable in encoding.variables)
            numeric = numeric and not any(map(table.is_factor, names))
            inputs = np.column_stack([*map(table.numbers, names)]) if numeric else None
        if y is not None and is_binomial(model):
            y = as_successes(y)
        sample = checked_sample(
            None if y is None else model, X, y, read["sample_weight"]
        )
        if y is not None:
            y = sample.y if is_classifier(model) else as_numbers("y", y)
        (index,) = np.nonzero(weight := np.asarray(sample.weight_or_ones, float))
        X, y, inputs = (
            None if values is None else np.asarray(values)[index]
            for values in (X, y, inputs)
        )
        per_row = {
            name: _for_each_row(name, read[name], sample.X)[index]
            for name in _PER_ROW
            if read.get(name) is not None
        }
        response = plain(titles[0]) if len(titles) == 1 else None
        return cls(X, y, weight[index], per_row, index, inputs, names, response, schema)  # type: ignore[arg-type]

    def numeric_inputs(self, count: int, picture: str) -> Float[np.ndarray, "n k"]:
        if self.inputs is None or "offset" in self.per_row:
            raise ValueError(
                f"{picture} needs a model of numeric columns, with no offset."
            )
        if self.inputs.shape[1] != count:
            raise ValueError(
                f"{picture} needs a model of {count} column{'s' * (count > 1)}, but X "
                f"has {self.inputs.shape[1]}."
            )
        return self.inputs

    def at(self, inputs: Float[np.ndarray, "m k"]) -> Any:
        """Other values of the `inputs`, as the model takes them."""
        if (
            self.names == self.schema.feature_names
            or self.names is None
            or self.schema.encoding is None
        ):
            return inputs
        return self.schema.rows("X", dict(zip(self.names, inputs.T, strict=True)))

    def label(self, column: int) -> str:
        if self.names:
            return plain(self.names[column])
        return f"x{column}" if self.X.shape[1] > 1 else "x"
