"""Training data as the body of a fit sees it, cleaned on the device."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from .._numerics.floats import fill, finite, finite_rows, mask_rows, take_rows
from .routes import Routes
from .status import Status, flag, ok_status, worst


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
    # No row is hidden, and the body will notice by itself if X or a numeric y is not finite.
    unchecked: bool = dataclasses.field(default=False, metadata={"static": True})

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
        return self.unmasked(self.given_X)

    def unmasked(self, rows: Float[Array, "m p"]) -> Float[Array, "m p"]:
        """`unmasked_X`, for some rows of `given_X`."""
        return rows if self.unchecked else finite(rows)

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
    unpadded_columns: Int[Array, ""] | None = None,
    screened: bool = False,
    unchecked: bool = False,
) -> tuple[Data, Int[Array, ""]]:
    """Hide bad values, and give the status that the fit must report."""
    weight = jnp.ones(len(X), X.dtype) if weight is None else weight
    # XLA would fold sums of constant weights while compiling: 20 s for a million rows.
    weight = lax.optimization_barrier(weight)
    if screened:
        per_row = jax.tree.map(functools.partial(mask_rows, weight > 0), per_row)
        data = Data(X, y, weight, n_classes, per_row, unpadded_columns=unpadded_columns)
        return data, ok_status()
    usable = jnp.isfinite(weight) & (weight >= 0)
    # XLA's arithmetic takes a subnormal weight for zero, though a comparison may not.
    live = usable & (weight >= jnp.finfo(weight.dtype).tiny)
    known = finite_rows((live if unchecked else X, per_row))
    bad = (~usable | (live & ~known)).any()
    if y is not None and not (unchecked and n_classes is None):
        valid = jnp.isfinite(y) if n_classes is None else y >= 0
        y, bad = jnp.where(valid, y, 0), bad | (live & ~valid.T).any()
    status = worst(flag(Status.BAD_INPUT, bad), flag(Status.TOO_FEW_ROWS, ~live.any()))
    per_row = jax.tree.map(functools.partial(mask_rows, live & known), per_row)
    weight = jnp.where(live & known, weight, 0)
    data = Data(X, y, weight, n_classes, per_row, unpadded_columns=unpadded_columns)
    return dataclasses.replace(data, unchecked=unchecked), status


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
