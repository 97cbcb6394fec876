"""Products over many rows, without the drift of a long float32 sum."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .tiling import split_rows

# A matmul adds its terms in turn. In float32 that loses 0.5% of a million equal terms.
LONGEST_SUM = 2**15
_BLOCK_ROWS = 2**13


def long_dot(a: Array, b: Array) -> Array:
    """The product along the last axis of `a` and the first of `b`, which run over rows."""
    if len(b) <= LONGEST_SUM or jnp.result_type(a, b) == jnp.float64:
        return a @ b if b.ndim <= 2 else jnp.tensordot(a, b, 1)
    blocks = split_rows((jnp.moveaxis(a, -1, 0), b), _BLOCK_ROWS)
    return jax.vmap(lambda left, right: jnp.tensordot(left, right, (0, 0)))(
        *blocks
    ).sum(0)
