"""Products over rows of 16 entries, for a CPU's batches of small designs.

A library's product wants one factor by columns and the other by rows, which takes two copies.
Written out over a few rows at a time, it reads one copy, and keeps those rows in registers.
"""

import functools
from collections.abc import Iterable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .jax_versions import writes_out_products
from .tiling import on_cpu

# So many float64 rows fill 20 of AVX-512's 32 registers.
_BLOCK_ROWS = 10
# The sum over blocks is written out too, so more rows would be slow to compile.
_MOST_ROWS = 512


def has_short_rows(n: int, width: int) -> bool:
    """Whether `short_product` is the faster, once the right factor is widened."""
    return on_cpu() and _BLOCK_ROWS <= n <= _MOST_ROWS and writes_out_products(width)


def _total(terms: Iterable[Array]) -> Array:
    return functools.reduce(lax.add, terms)


def short_product(
    left: Float[Array, "n q"], right: Float[Array, "n w"]
) -> Float[Array, "q w"]:
    """`left.T @ right`."""
    count, spare = divmod(len(left), _BLOCK_ROWS)

    def outer(a: Array, b: Array) -> Array:
        return a[..., None] * b[..., None, :]

    blocks = (x[spare:].reshape(count, _BLOCK_ROWS, -1) for x in (left, right))
    sums = _total(map(outer, *(jnp.unstack(x, axis=1) for x in blocks)))
    rest = (outer(left[i], right[i]) for i in range(spare))
    # Without barriers, each sum would be repeated in every kernel that reads it.
    total = _total([*jnp.unstack(lax.optimization_barrier(sums)), *rest])
    return lax.optimization_barrier(total)
