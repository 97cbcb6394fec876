"""A singular value decomposition in elementwise steps, which a GPU runs for a whole batch.

One-sided Jacobi (Hestenes, 1958) turns pairs of columns until all are orthogonal. Half of
the pairs turn at once, and each column meets every other as in a round-robin tournament.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .floats import divide, eps

# About eight are needed, and a few more for columns that vanish.
_MOST_SWEEPS = 30


def jacobi_svd(matrix: Float[Array, "n p"]) -> tuple[Array, Array, Array]:
    """The thin SVD. On the longer side, the vector of a zero singular value is arbitrary."""
    n, p = matrix.shape
    if n < p:
        U, values, Vt = jacobi_svd(matrix.T)
        return Vt.T, values, U.T
    size = jnp.abs(matrix).max()
    # Each row holds a column, and then the combination of the first columns that it is.
    rows = jnp.hstack([divide(matrix.T, size), jnp.eye(p, dtype=matrix.dtype)])
    rows = jnp.pad(rows, ((0, p % 2), (0, 0)))
    half, negligible = len(rows) // 2, jnp.finfo(matrix.dtype).tiny / eps(matrix)

    def turn(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        rows, turned = state
        a, b = rows[:half], rows[half:]
        aa, bb, ab = ((u * v)[:, :n].sum(axis=1) for u, v in ((a, a), (b, b), (a, b)))
        oblique = jnp.abs(ab) > n**0.5 * eps(ab) * jnp.sqrt(aa) * jnp.sqrt(bb)
        oblique &= jnp.minimum(aa, bb) > negligible
        gap = (bb - aa) / 2
        tangent = divide(jnp.where(gap < 0, -ab, ab), jnp.abs(gap) + jnp.hypot(gap, ab))
        tangent = jnp.where(oblique, tangent, 0)[:, None]
        cosine = 1 / jnp.sqrt(1 + tangent**2)
        a, b = cosine * (a - tangent * b), cosine * (b + tangent * a)
        moved = [a[:1], b[:1], a[1:-1], b[1:], a[-1:]] if half > 1 else [a, b]
        return jnp.vstack(moved), turned | oblique.any()

    def sweep(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        rows, turned, count = state
        # A sweep follows only one that turned, so this is False, and varies as the data does.
        rows, turned = lax.fori_loop(0, len(rows) - 1, turn, (rows, ~turned))
        return rows, turned, count + 1

    count = jnp.zeros_like(size, jnp.int32)
    rows, *_ = lax.while_loop(
        lambda state: state[1] & (state[2] < _MOST_SWEEPS),
        sweep,
        (rows, count == 0, count),
    )
    # After whole sweeps, every row is back in its place.
    values = jnp.linalg.norm(rows[:p, :n], axis=1)
    order = jnp.argsort(-values)
    return (
        divide(rows[order, :n].T, values[order]),
        size * values[order],
        rows[order, n:],
    )
