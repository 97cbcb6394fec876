"""Weighted centring and scaling that survive large offsets and extreme units."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .branches import only_if
from .derivatives import with_derivative_of
from .floats import are_in_range, divide, finite, heaviest_row, mask_rows, safe_sqrt
from .sums import column_sums, long_dot
from .tiling import on_cpu, reduce_rows, row_tile

# From this size, it pays on a CPU to try plain squares before those that cannot overflow.
_MANY_ENTRIES = 2**17


class Centered(NamedTuple):
    """Columns about their mean, which is `center + remainder`.

    `center` is the mean rounded to the dtype. At a large offset that rounding is not
    small beside the spread, so `remainder` keeps it.
    """

    given: Float[Array, "n *p"]
    share: Float[Array, "n"]
    center: Float[Array, "*p"]
    remainder: Float[Array, "*p"]

    @property
    def values(self) -> Float[Array, "n *p"]:
        """The deviations, which are zero in rows of no weight."""
        live = self.share > 0
        return mask_rows(live, self.given - self.center - self.remainder)

    def tile(self, rows: Array, share: Array) -> Float[Array, "m *p"]:
        """`values`, for some of the rows."""
        return self._replace(given=rows, share=share).values

    def _sizes(self) -> Float[Array, "*p"]:
        fixed = lax.stop_gradient(self)

        def over_rows(measure: Callable[[Array, Array], Array], combine: Any) -> Array:
            def on_tile(rows: Array, share: Array) -> Array:
                return measure(fixed.tile(rows, share), share)

            return reduce_rows(on_tile, fixed.given, fixed.share, combine)

        careful = functools.partial(over_rows, root_mean_square, jnp.hypot)
        if fixed.given.size < _MANY_ENTRIES or not on_cpu():
            return careful()
        squares = over_rows(lambda values, share: long_dot(share, values**2), jnp.add)
        return only_if(~are_in_range(squares).all(), careful, jnp.sqrt(squares))

    def scale(self) -> Float[Array, "*p"]:
        """A unit for each column, and one for a column of zeros. It has no gradient."""
        size = self._sizes()
        return jnp.where(size > 0, size, 1)


def _mean_deviation(values: Array, share: Array, origin: Array) -> Array:
    return long_dot(share, mask_rows(share > 0, values - origin))


def mean_deviation(
    values: Float[Array, "n *p"], share: Float[Array, "n"], origin: Float[Array, "*p"]
) -> Float[Array, "*p"]:
    """The mean of `values - origin`. Rows of no weight may hold anything."""
    if row_tile(values) == len(values):
        return _mean_deviation(values, share, origin)
    rows, weight, fixed = lax.stop_gradient((values, share, origin))
    mean = reduce_rows(functools.partial(_mean_deviation, origin=fixed), rows, weight)
    return with_derivative_of(_mean_deviation, mean, values, share, origin)


def rough_mean(X: Float[Array, "n p"], share: Float[Array, "n"]) -> Float[Array, "p"]:
    """By one pass, with no derivative. That of a constant column is exact."""
    shift = heaviest_row(X, share)

    def on_tile(rows: Array, share: Array) -> Array:
        return column_sums(share, mask_rows(share > 0, rows - shift))

    return shift + reduce_rows(on_tile, X, share)


def rough_mean_and_unit(
    X: Float[Array, "n p"], share: Float[Array, "n"], subtract: bool
) -> tuple[Float[Array, "p"], Float[Array, "p"]]:
    """`rough_mean` or zero and, from the same pass, a unit in which no square can overflow."""
    shift = heaviest_row(X, share) if subtract else jnp.zeros_like(X[0])

    def on_tile(rows: Array, share: Array) -> tuple[Array, Array]:
        deviations = mask_rows(share > 0, rows - shift)
        # A sum bounds every entry as the largest would, and takes half the time.
        return column_sums(share, deviations), jnp.abs(deviations).sum(axis=0)

    mean, total = reduce_rows(on_tile, X, share)
    unit = jnp.where(total > 0, jnp.minimum(total, 1 / jnp.finfo(X.dtype).tiny), 1)
    return shift + mean if subtract else shift, unit


def centered(
    values: Float[Array, "n *p"], share: Float[Array, "n"], subtract: bool = True
) -> Centered:
    """Centre columns under weights that sum to one. Constant ones become exact zeros."""
    if not subtract:
        zero = jnp.zeros_like(values[0])
        return Centered(values, share, zero, zero)
    shift = finite(heaviest_row(values, share))
    center = shift + mean_deviation(values, share, shift)
    # The second pass finds what rounding left behind.
    return Centered(values, share, center, mean_deviation(values, share, center))


def root_mean_square(
    values: Float[Array, "n *p"], share: Float[Array, "n"]
) -> Float[Array, "*p"]:
    """The weighted size of each column, with no square that could overflow."""
    largest = lax.stop_gradient(jnp.abs(values).max(axis=0))
    return largest * safe_sqrt(long_dot(share, divide(values, largest) ** 2))


def typical_size(values: Float[Array, "n *p"]) -> Float[Array, "*p"]:
    """The geometric mean of each column's nonzero sizes, which outliers hardly move, or one."""
    return jnp.exp(finite(jnp.log(jnp.abs(values)).mean(axis=0, where=values != 0)))
