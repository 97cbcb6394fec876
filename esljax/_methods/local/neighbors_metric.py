"""Distances by direct differences, rounded the same way in a batch of any shape.

Arrays here have their columns first, so that the sum over columns is a loop of
elementwise steps, which a compiler may not reorder as it may a reduction.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..._numerics.floats import divide, safe_sqrt

METRICS = ("euclidean", "manhattan", "cosine")

_COLUMNS_PER_STEP = 8


def _ordered_sum(term: Callable[..., Array], *columns: Array) -> Array:
    largest = jnp.finfo(columns[0].dtype).max

    def add(total: Array, entries: tuple[Array, ...]) -> tuple[Array, None]:
        # The minimum keeps the product and the sum from fusing in only some batches.
        return total + jnp.minimum(term(*entries), largest), None

    total = jnp.zeros_like(term(*(column[0] for column in columns)))
    if len(columns[0]) > _COLUMNS_PER_STEP:
        return lax.scan(add, total, columns, unroll=_COLUMNS_PER_STEP)[0]
    for entries in zip(*columns, strict=True):
        total, _ = add(total, entries)
    return total


def power_of_two(size: Array, target: int = 0) -> Array:
    """The factor that brings `size` to about 2^target without rounding anything."""
    limits = jnp.finfo(size.dtype)
    integer = jnp.dtype(f"int{limits.bits}")
    bias = limits.maxexp - 1
    biased = lax.bitcast_convert_type(lax.stop_gradient(size), integer) >> limits.nmant
    inverse = jnp.clip(2 * bias + target - biased, 1, 2 * bias - 1)
    return lax.bitcast_convert_type(inverse << limits.nmant, size.dtype)


def separation(
    a: Float[Array, "p ..."], b: Float[Array, "p ..."], factor: Array, metric: str
) -> Float[Array, "..."]:
    """The sum of absolute or squared differences, each multiplied by `factor`."""

    def term(u: Array, v: Array) -> Array:
        difference = (u - v) * factor
        if metric == "manhattan":
            return jnp.sign(difference) * difference
        return difference * difference

    return jnp.minimum(_ordered_sum(term, a, b), jnp.finfo(a.dtype).max)


def directions(a: Float[Array, "p ..."]) -> Float[Array, "p ..."]:
    """Unit vectors, and zeros for a vector of zeros."""
    a = a * power_of_two(jnp.abs(a).max(axis=0))
    return a * divide(1, safe_sqrt(_ordered_sum(jnp.square, a)))


def distance(
    a: Float[Array, "p ..."], b: Float[Array, "p ..."], metric: str
) -> Float[Array, "..."]:
    """The distance in the user's units. Its gradient at distance zero is zero."""
    if metric == "cosine":
        # Half the squared chord is 1 - cos, and does not cancel at small angles.
        chord = separation(directions(a), directions(b), jnp.ones((), a.dtype), metric)
        return jnp.where(a.any(axis=0) & b.any(axis=0), chord / 2, 1)
    size = jnp.abs(a - b).max(axis=0)
    factor = power_of_two(jnp.where(size > 0, size, 1))
    total = separation(a, b, factor, metric)
    return (total if metric == "manhattan" else safe_sqrt(total)) * (1 / factor)
