"""The row that ends a nearest-neighbour window, found without sorting distances."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ..._contract.data import weight_beyond
from ..._numerics.binary_search import searchsorted
from ..._numerics.floats import eps


def span_count(span: Array, weight: Float[Array, "n"]) -> Float[Array, ""]:
    """⌊span·n⌋, at most n. The margin makes 0.29 of 100 rows 29, and not 28."""
    n = lax.stop_gradient(weight.sum())
    count = jnp.minimum(span, 1) * (jnp.round(n) + weight_beyond(n, jnp.round(n)))
    return lax.stop_gradient(jnp.floor(count * (1 + 2 * eps(weight))))


def _enough(count: Array) -> Array:
    """A total that stands for `count` despite rounding, yet is short of no whole row."""
    return count - jnp.minimum(8 * eps(count) * count, 0.25)


def edge_rows_on_line(
    line: Float[Array, "n"],
    weight: Float[Array, "n"],
    count: Array,
    queries: Float[Array, "m"],
) -> Int[Array, "m"]:
    """For each query, the row at which the nearest rows' weight reaches `count`.

    `line` is sorted, and ends in an infinity for each row of no weight. The window is
    the run of rows holding that weight whose ends are best balanced about the query.
    """
    total = jnp.cumsum(weight)
    before = jnp.concatenate([jnp.zeros_like(total[:1]), total[:-1]])
    ends = searchsorted(total, before + jnp.minimum(_enough(count), total[-1]))
    last_start = jnp.maximum(((ends < len(line)) & (weight > 0)).sum() - 1, 0)

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) // 2
        right_heavy = line[ends[middle]] - queries >= queries - line[middle]
        return (
            jnp.where(right_heavy, low, jnp.minimum(middle + 1, high)),
            jnp.where(right_heavy, middle, high),
        )

    zero = jnp.zeros_like(queries, last_start.dtype) * last_start
    start, _ = lax.fori_loop(
        0, len(line).bit_length(), halve, (zero, zero + last_start)
    )

    def farther_end(start: Array) -> Array:
        end = ends[start]
        return jnp.where(line[end] - queries >= queries - line[start], end, start)

    a, b = farther_end(start), farther_end(jnp.maximum(start - 1, 0))
    return jnp.where(jnp.abs(line[a] - queries) <= jnp.abs(line[b] - queries), a, b)


def edge_row(
    squared: Float[Array, "n"], weight: Float[Array, "n"], count: Array
) -> Int[Array, ""]:
    """The row at which the weight, taken in order of squared distance, reaches `count`.

    Non-negative floats are ordered like their bits, so the distance is built bit by bit.
    """
    n_bits = 8 * squared.dtype.itemsize
    bits = lax.bitcast_convert_type(squared, jnp.dtype(f"int{n_bits}"))

    def refine(step: Array, found: Array) -> Array:
        bit = (n_bits - 2 - step).astype(found.dtype)
        trial = found | (jnp.ones_like(found) << bit)
        short = jnp.where(bits < trial, weight, 0).sum() < _enough(count)
        return jnp.where(short, trial, found)

    found = lax.fori_loop(0, n_bits - 1, refine, jnp.zeros_like(bits[0]))
    return jnp.where((weight > 0) & (bits <= found), bits, -1).argmax()
