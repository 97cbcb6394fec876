"""QR factorisations of many rows, without the error that their long sums gather.

On columns with few values, such as indicators, that error grows with the number of rows. In float32
it hides a dependence among the columns from some thousands of rows on.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from .sharding import row_shards
from .sums import long_dot
from .tiling import split_rows

_BLOCK_ROWS, _ROWS_PER_COLUMN = 512, 4


def triangular_factor(A: Float[Array, "n p"]) -> Float[Array, "m p"]:
    """R, from those of blocks of rows (Demmel and others, 2012)."""
    p = A.shape[1]
    size = max(_BLOCK_ROWS, _ROWS_PER_COLUMN * p)
    while len(A) > 2 * size:
        A = jnp.linalg.qr(split_rows(A, size), mode="r").reshape(-1, p)
    return jnp.linalg.qr(A, mode="r")


def orthogonal_factors(
    A: Float[Array, "n p"],
) -> tuple[Float[Array, "n m"], Float[Array, "m p"]]:
    """Q and QᵀA. That is R after a step of refinement, so it is not quite triangular."""
    Q, R = _sharded_qr(A)
    return Q, R + long_dot(Q.T, A - Q @ R)


def _sharded_qr(A: Float[Array, "n p"]) -> tuple[Array, Array]:
    """The thin QR, from that of each device's rows. One QR would gather them all."""
    (n, p), shards = A.shape, row_shards(len(A))
    if shards == 1 or n < shards * p:
        return jnp.linalg.qr(A)
    local, triangles = jnp.linalg.qr(A.reshape(shards, -1, p))
    joint, R = jnp.linalg.qr(triangles.reshape(-1, p))
    return (local @ joint.reshape(shards, p, p)).reshape(n, p), R
