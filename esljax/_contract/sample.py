"""A user's training data, converted and checked for shape on the host."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from .._numerics.sharding import in_this_process, spans_processes
from .arrays import (
    AnyArray,
    Names,
    as_numbers,
    cast,
    category_order,
    is_whole,
    require,
    warn_if_misaligned,
    working_dtype,
)
from .labels import NO_CLASS, as_labels, encode
from .resolution import warn_if_collapsed
from .status import is_traced
from .tables.encoding import DROP_ADVICE
from .tables.schema import Schema, training_rows


@dataclasses.dataclass(frozen=True)
class Sample:
    """A user's data in the working dtype. Its shapes are right; its values may not be.

    `per_row` holds whatever else each row carries, such as an offset. `arguments` holds
    the data as they were passed, for any pandas index that they have. With `one_outcome`, the
    columns of `y` make up a single response, as a time and an event do.
    """

    X: AnyArray
    y: AnyArray | None
    weight: AnyArray | None
    schema: Schema
    given_labels: AnyArray | None = None
    arguments: dict[str, Any] = dataclasses.field(default_factory=dict)
    per_row: dict[str, AnyArray] = dataclasses.field(default_factory=dict)
    one_outcome: bool = False

    @property
    def arrays(self) -> tuple[Any, ...]:
        return self.X, self.y, self.weight, self.per_row

    @property
    def dtype(self) -> np.dtype:
        return self.X.dtype

    @property
    def weight_or_ones(self) -> AnyArray:
        return np.ones(len(self.X), self.dtype) if self.weight is None else self.weight

    @property
    def n_columns(self) -> int:
        return self.X.shape[1]

    @property
    def n_classes(self) -> int | None:
        return None if self.schema.labels is None else len(self.schema.labels.values)

    @property
    def response_shape(self) -> tuple[int, ...]:
        """(t,) for t responses, and () otherwise."""
        return () if self.y is None or self.one_outcome else self.y.shape[1:]

    @property
    def score_shape(self) -> tuple[int, ...]:
        """The shape of a linear model's intercept. Two classes have a single score."""
        if self.n_classes is None:
            return self.response_shape
        return () if self.n_classes == 2 else (self.n_classes,)

    def carrying(self, **per_row: Any) -> "Sample":
        """This sample with further numbers for each row, by name. None adds nothing."""
        sample, arrays = self, row_arrays(per_row, len(self.X), self.dtype)
        for name in arrays:
            sample = sample.beside(name, per_row[name])
        return dataclasses.replace(sample, per_row=self.per_row | arrays)

    def with_every_level(self) -> "Sample":
        """For a fit that measures distance: an indicator for each level of a factor."""
        if (schema := self.schema.with_every_level()) == self.schema:
            return self
        return dataclasses.replace(self, X=schema.rows("X", self.X), schema=schema)

    def with_offset(self, offset: Any) -> "Sample":
        sample = self.carrying(offset=offset)
        require_one_column("offset", sample.per_row.get("offset"))
        return sample

    def within(self, in_domain: Callable[[Any], Any], rule: str) -> "Sample":
        """This sample, in which a response outside the domain is bad input."""
        y: Any = self.y
        if not (is_traced(y, self.weight) or spans_processes(y, self.weight)):
            y, dead = np.asarray(y), np.asarray(self.weight_or_ones) == 0
            if not is_traced(valid := in_domain(y)):
                require(
                    "y", y, ((np.asarray(valid) | ~np.isfinite(y)).T | dead).T, rule
                )
                return self
        return dataclasses.replace(self, y=jnp.where(in_domain(y), y, jnp.nan))

    def beside(self, name: str, values: Any) -> "Sample":
        """This sample, having checked the index of one more argument with an entry per row."""
        arguments = _aligned(**self.arguments | {name: values})
        return dataclasses.replace(self, arguments=arguments)

    def raise_if_bad(self) -> None:
        """Name the first bad value among those that are concrete."""
        if is_traced(self.weight) or spans_processes(self.arrays):
            return
        weight = np.asarray(self.weight_or_ones)
        valid = np.isfinite(weight) & (weight >= 0)
        require("sample_weight", weight, valid, "finite and non-negative")
        if (dead := weight == 0).all():
            raise ValueError("sample_weight is zero for every row: too few rows.")
        rule = "finite in rows of nonzero weight"
        if not is_traced(self.X):
            valid = np.isfinite(np.asarray(self.X)) | dead[:, None]
            require("X", self.X, valid, rule, self.schema.feature_names, DROP_ADVICE)
        labels = self.schema.labels
        for name, values in ({"y": self.y} | self.per_row).items():
            if values is None or is_traced(values):
                continue
            if name == "y" and labels is not None:
                valid = (np.asarray(values) != NO_CLASS) | dead
                known = f"one of the classes {labels.array}"
                require("y", self.given_labels, valid, known, if_nan=DROP_ADVICE)
            else:
                valid = (np.isfinite(np.asarray(values)).T | dead).T
                require(name, values, valid, rule, if_nan=DROP_ADVICE)


def row_arrays(per_row: Mapping[str, Any], n: int, dtype: np.dtype) -> dict[str, Any]:
    """Arrays with an entry for each of n rows. Integers stay so, since they may be codes."""
    arrays = {}
    for name, values in per_row.items():
        if values is None:
            continue
        array = as_numbers(name, values)
        if not array.ndim:
            array = array.reshape(1).repeat(n)
        if len(array) != n:
            raise ValueError(f"X has {n} rows, but {name} has shape {array.shape}.")
        arrays[name] = array if is_whole(array) else cast(array, dtype)
    return arrays


def _weighted_rows(
    X: Any, sample_weight: Any
) -> tuple[AnyArray, AnyArray | None, Schema]:
    weight = (
        None if sample_weight is None else as_numbers("sample_weight", sample_weight)
    )
    rows, schema = training_rows(X, weight)
    if not rows.size:
        raise ValueError(f"X must have a row and a column, but has shape {rows.shape}.")
    dtype = working_dtype(rows)
    if weight is not None:
        weight = cast(weight, dtype)
        if weight.shape != rows.shape[:1]:
            raise ValueError(
                f"sample_weight must have shape {rows.shape[:1]}, one weight per row "
                f"of X, not {weight.shape}."
            )
    return _rounded("X", rows, dtype, weight, schema.feature_names), weight, schema


def _rounded(
    name: str, values: AnyArray, dtype: np.dtype, weight: Any, names: Names = None
) -> AnyArray:
    if values.dtype == dtype:
        return values
    if not spans_processes(values, weight):
        warn_if_collapsed(name, values, dtype, _live(weight), names)
    return cast(values, dtype)


def _aligned(**arguments: Any) -> dict[str, Any]:
    warn_if_misaligned(**arguments)
    return arguments


def unlabelled_sample(X: Any, sample_weight: Any) -> Sample:
    """Rows with no response."""
    rows, weight, schema = _weighted_rows(X, sample_weight)
    given = _aligned(X=X, sample_weight=sample_weight)
    return Sample(rows, None, weight, schema, None, given)


def regression_sample(X: Any, y: Any, sample_weight: Any) -> Sample:
    """Rows with one numeric response, (n,), or several, (n, t)."""
    rows, weight, schema = _weighted_rows(X, sample_weight)
    response = as_numbers("y", y)
    if response.ndim not in (1, 2) or 0 in response.shape[1:]:
        raise ValueError(f"y must have shape (n,) or (n, t), not {response.shape}.")
    require_rows("y", response, rows)
    response = _rounded("y", response, rows.dtype, weight)
    given = _aligned(X=X, sample_weight=sample_weight, y=y)
    return Sample(rows, response, weight, schema, None, given)


def classification_sample(
    X: Any,
    y: Any,
    sample_weight: Any,
    classes: Any = None,
    n_classes: int | None = None,
) -> Sample:
    """Rows with a label each, held as codes."""
    rows, weight, schema = _weighted_rows(X, sample_weight)
    require_rows("y", given := as_labels(in_this_process(y)), rows)
    codes, labels = encode(given, classes, n_classes)
    if len(labels.values) < 2:
        raise ValueError(
            f"y needs at least two classes, but has only {labels.array}. "
            "Pass classes= to declare those that are absent."
        )
    if (declared := category_order(y) if classes is None else classes) is not None:
        labels = labels.declared_as(declared)
    arguments = _aligned(X=X, sample_weight=sample_weight, y=y)
    return Sample(rows, codes, weight, schema.with_labels(labels), given, arguments)


def require_rows(name: str, values: AnyArray, X: AnyArray) -> None:
    """Raise unless `values` has an entry for each row."""
    if values.shape[:1] != X.shape[:1]:
        raise ValueError(f"X has {len(X)} rows, but {name} has shape {values.shape}.")


def require_one_column(name: str, values: Any) -> None:
    if values is not None and values.ndim != 1:
        raise ValueError(f"{name} must have shape (n,), not {values.shape}.")


def _live(weight: AnyArray | None) -> AnyArray | None:
    """Traced weights are passed on as they are, since nothing can be read from them."""
    return weight if weight is None or is_traced(weight) else np.asarray(weight) != 0
