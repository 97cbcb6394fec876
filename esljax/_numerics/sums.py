"""Products over many rows, without the error that a long float32 sum gathers."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float

from .floats import standard_arithmetic
from .tiling import reduce_rows, split_rows, sum_tiles, tile_size

# A matmul adds its terms in turn. In float32 that loses 0.5% of a million equal terms.
LONGEST_SUM = 2**15
_BLOCK_ROWS = 2**13
# Below this many weight vectors, forming each row's outer product does not pay.
_SHARED_GRAM_BATCH = 32
# Fewer rows than this at a time leave a matmul short of its full speed.
GRAM_ROWS = 512
# For so few, writing out a transpose costs more than it saves.
_FEW_ENTRIES = 2**14


def long_dot(a: Array, b: Array) -> Array:
    """The product along the last axis of `a` and the first of `b`, which run over rows."""
    if len(b) <= LONGEST_SUM or jnp.result_type(a, b) == jnp.float64:
        return a @ b if b.ndim <= 2 else jnp.tensordot(a, b, 1)
    blocks = split_rows((jnp.moveaxis(a, -1, 0), b), _BLOCK_ROWS)
    product = jax.vmap(lambda left, right: jnp.tensordot(left, right, (0, 0)))
    return product(*blocks).sum(0)


def _gram(rows: Array, weight: Array) -> Array:
    def on_tile(tile: Array, tile_weight: Array) -> Array:
        # XLA would fold the transpose into the product, which then runs at half the speed.
        return long_dot(lax.optimization_barrier(tile.T * tile_weight), tile)

    return reduce_rows(on_tile, rows, weight, least=GRAM_ROWS)


@custom_vmap
def gram(rows: Float[Array, "n p"], weight: Float[Array, "n"]) -> Float[Array, "p p"]:
    """XᵀWX for solvers; it has no reverse derivative. Many W for one X are one matmul."""
    if rows.size <= _FEW_ENTRIES:
        return (rows * weight[:, None]).T @ rows
    return _gram(rows, weight)


@gram.def_vmap
def _gram_rule(
    size: int, batched: Any, rows: Array, weight: Array
) -> tuple[Array, bool]:
    with standard_arithmetic():
        if batched[0] or size < max(_SHARED_GRAM_BATCH, 2 * rows.shape[1]):
            axes = [0 if mapped else None for mapped in batched]
            return jax.vmap(_gram, axes)(rows, weight), True
        p = rows.shape[1]

        def weighted_products(tile: tuple[Array, Array]) -> Array:
            x, w = tile
            return long_dot(w.T, (x[:, :, None] * x[:, None, :]).reshape(-1, p * p))

        tile = max(tile_size(p * p * rows.itemsize), 64)
        total = sum_tiles(weighted_products, (rows, weight.T), tile)
        return total.reshape(size, p, p), True
