"""Training data: checked for shape on the host, then cleaned on the device."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from .._numerics.floats import fill, finite, finite_rows, mask_rows, take_rows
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
from .routes import Routes
from .status import Status, flag, is_traced, ok_status, worst
from .tables.encoding import DROP_ADVICE
from .tables.schema import Schema, training_rows


@dataclasses.dataclass(frozen=True)
class Sample:
    """A user's data in the working dtype. Its shapes are right; its values may not be.

    `per_row` holds whatever else each row carries, such as an offset. `arguments` holds
    the data as they were passed, for any pandas index that they have.
    """

    X: AnyArray
    y: AnyArray | None
    weight: AnyArray | None
    schema: Schema
    given_labels: AnyArray | None = None
    arguments: dict[str, Any] = dataclasses.field(default_factory=dict)
    per_row: dict[str, AnyArray] = dataclasses.field(default_factory=dict)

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
        return () if self.y is None else self.y.shape[1:]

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


def weight_beyond(total: Array, needed: Any) -> Array:
    """`total − needed` for a sum of weights, or exactly zero if that is only rounding.

    Weights that were normalised sum to one only roughly, and must not pass a test of
    `total > 1` by chance. They may have been normalised in float32, whatever their dtype.
    """
    surplus = total - needed
    rounding = jnp.minimum(100 * float(jnp.finfo(jnp.float32).eps) * total, 0.25)
    return jnp.where(jnp.abs(surplus) <= rounding, 0, surplus)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Data:
    """What the body of a fit sees: finite values, and zeros in rows of no weight.

    `per_row` holds what the sample was `carrying`.
    """

    # It may hold anything in rows of no weight, and is there to be read with no cleaned copy.
    given_X: Float[Array, "n p"]
    unmasked_y: Array | None
    weight: Float[Array, "n"]
    n_classes: int | None = dataclasses.field(default=None, metadata={"static": True})
    per_row: dict[str, Array] = dataclasses.field(default_factory=dict)
    routes: Routes = dataclasses.field(default=Routes.BOTH, metadata={"static": True})
    # Any columns after this many are padding, and are zero.
    unpadded_columns: Int[Array, ""] | None = None
    # These columns are zero too, and are left out of the fit.
    redundant: Bool[Array, "p"] | None = None

    @property
    def n_columns(self) -> Any:
        given = self.unpadded_columns
        return self.given_X.shape[1] if given is None else given

    @property
    def real_columns(self) -> Bool[Array, "p"]:
        real = jnp.arange(self.given_X.shape[1]) < self.n_columns
        return real if self.redundant is None else real & ~self.redundant

    @property
    def live(self) -> Bool[Array, "n"]:
        return self.weight > 0

    @property
    def X(self) -> Float[Array, "n p"]:
        return mask_rows(self.live, self.given_X)

    @property
    def unmasked_X(self) -> Float[Array, "n p"]:
        """Finite values that do not depend on the weights, for a batch of weights to share."""
        return finite(self.given_X)

    @property
    def y(self) -> Array:
        """The response, or the class codes."""
        assert self.unmasked_y is not None
        return mask_rows(self.live, self.unmasked_y)

    @property
    def offset(self) -> Float[Array, "n"] | None:
        """A known term of the linear predictor."""
        given = self.per_row.get("offset")
        return None if given is None else given.astype(self.weight.dtype)

    @property
    def n(self) -> Float[Array, ""]:
        return self.weight.sum()

    @property
    def share(self) -> Float[Array, "n"]:
        """Weights that sum to one."""
        return self.weight / jnp.where(self.n > 0, self.n, 1)

    @property
    def indicators(self) -> Float[Array, "n K"]:
        """One-hot class codes."""
        assert self.n_classes is not None
        return jax.nn.one_hot(self.y, self.n_classes, dtype=self.weight.dtype)

    @property
    def counts(self) -> Float[Array, "K"]:
        """The weight in each class."""
        assert self.n_classes is not None
        members = self.y == jnp.arange(self.n_classes)[:, None]
        return jnp.where(members, self.weight, 0).sum(axis=1)

    def reweighted(self, weight: Float[Array, "n"]) -> "Data":
        return dataclasses.replace(self, weight=weight)

    def take(self, rows: Int[Array, "m"]) -> "Data":
        """Some of the rows. An index past the end gives one of no weight."""
        own = self.given_X, self.unmasked_y, self.weight, self.per_row
        X, y, weight, per_row = take_rows(own, rows)
        return dataclasses.replace(
            self, given_X=X, unmasked_y=y, weight=weight, per_row=per_row
        )

    def without(self, columns: Bool[Array, "p"]) -> "Data":
        """With these columns zero, and left out of any fit."""
        X = jnp.where(columns, 0, self.given_X)
        redundant = columns if self.redundant is None else columns | self.redundant
        return dataclasses.replace(self, given_X=X, redundant=redundant)

    def less_offset(self) -> "Data":
        """Under squared loss, an offset is simply taken from the response."""
        if self.offset is None:
            return self
        rest = {name: rows for name, rows in self.per_row.items() if name != "offset"}
        return dataclasses.replace(self, unmasked_y=self.y - self.offset, per_row=rest)


def clean(
    X: Array,
    y: Array | None,
    weight: Array | None,
    per_row: dict[str, Array],
    n_classes: int | None,
    unpadded: Mapping[str, Array],
    screened: bool = False,
) -> tuple[Data, Int[Array, ""]]:
    """Hide bad values and padding, and give the status that the fit must report."""
    if weight is None and "n" in unpadded:
        weight = (jnp.arange(len(X)) < unpadded["n"]).astype(X.dtype)
    weight = jnp.ones(len(X), X.dtype) if weight is None else weight
    # XLA would fold sums of constant weights while compiling: 20 s for a million rows.
    weight = lax.optimization_barrier(weight)
    columns = unpadded.get("p")
    if screened:
        per_row = jax.tree.map(functools.partial(mask_rows, weight > 0), per_row)
        return Data(
            X, y, weight, n_classes, per_row, unpadded_columns=columns
        ), ok_status()
    usable = jnp.isfinite(weight) & (weight >= 0)
    # XLA's arithmetic takes a subnormal weight for zero, though a comparison may not.
    live = usable & (weight >= jnp.finfo(weight.dtype).tiny)
    known = finite_rows((X, per_row))
    bad = (~usable | (live & ~known)).any()
    if y is not None:
        valid = jnp.isfinite(y) if n_classes is None else y >= 0
        y, bad = jnp.where(valid, y, 0), bad | (live & ~valid.T).any()
    status = worst(flag(Status.BAD_INPUT, bad), flag(Status.TOO_FEW_ROWS, ~live.any()))
    per_row = jax.tree.map(functools.partial(mask_rows, live & known), per_row)
    weight = jnp.where(live & known, weight, 0)
    return Data(X, y, weight, n_classes, per_row, unpadded_columns=columns), status


def with_stand_ins(
    rows: PyTree, weight: Float[Array, "n"], known: Any = True
) -> tuple[PyTree, Float[Array, "n"], Int[Array, ""]]:
    """Rows that are bad or have no weight become weightless copies of a good one."""
    good = known & finite_rows((rows, weight)) & (weight > 0)
    status = worst(
        flag(Status.BAD_INPUT, ~good & (weight != 0)),
        flag(Status.TOO_FEW_ROWS, ~good.any()),
    )
    index = jnp.where(good, jnp.arange(len(good)), good.argmax())
    rows = fill(jax.tree.map(lambda leaf: leaf[index], rows), ~good.any(), 1)
    return rows, mask_rows(good, weight), status
