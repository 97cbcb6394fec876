"""Least squares by successive orthogonalisation (ESL Algorithm 3.1).

Columns are taken in any order, and dependent ones are skipped.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.floats import diagonal_of, divide
from ..._numerics.linalg import inverse_root
from ..._numerics.sums import long_dot

# An update that shrinks an inverse factor this much has lost as many digits.
MAX_SHRINKAGE = 30

# Scores the columns that are left, from their residuals, their lengths and y's residual.
# Columns that cannot be taken have a length of zero.
Priority = Callable[[Array, Array, Array], Float[Array, "p"]]


class Factors(NamedTuple):
    """A = QR and Qᵀy = z, where Q = A[:, order] @ W, and W is upper triangular.

    A step that found only a dependent column is not `used`, and leaves zeros.
    """

    order: Int[Array, "k"]
    used: Bool[Array, "k"]
    W: Float[Array, "k k"]
    R: Float[Array, "k p"]
    z: Float[Array, "k *t"]


def orthogonalize(
    A: Float[Array, "m p"],
    y: Float[Array, "m *t"],
    noise: Float[Array, "p"],
    steps: int,
    priority: Priority | None = None,
) -> Factors:
    """Modified Gram-Schmidt, in the order given or by `priority`. It has no gradient."""
    A, y, noise = lax.stop_gradient((A, y, noise))
    State = tuple[Array, Array, Array, Array, Array]

    def advance(state: State, k: Array) -> tuple[State, tuple[Array, ...]]:
        # `coefs` regresses each column on those taken, whose noise it so inherits.
        left, residual, coefs, taken_noise, taken = state
        lengths = jnp.linalg.norm(left, axis=0)
        free = ~taken & (lengths**2 > noise**2 + taken_noise**2 @ coefs**2)
        j = k
        if priority is not None:
            score = jnp.where(free, priority(left, lengths * free, residual), -1)
            j = jnp.argmax(jnp.where(taken, -2, score))
        inverse_length = jnp.where(free[j], divide(1, lengths[j]), 0)
        q, w = left[:, j] * inverse_length, (-coefs[:, j]).at[k].set(1) * inverse_length
        row, z = jnp.where(free, q @ left, 0), q @ residual
        state = (
            left - jnp.outer(q, row),
            residual - jnp.tensordot(q, z, 0),
            coefs + jnp.outer(w, row),
            taken_noise.at[k].set(noise[j]),
            taken.at[j].set(True),
        )
        return state, (j, free[j], row, z)

    coefs = jnp.zeros_like(A, shape=(steps, A.shape[1]))
    start = A, y, coefs, coefs[:, 0], jnp.zeros_like(A[0], bool)
    order, used, R, z = lax.scan(advance, start, jnp.arange(steps))[1]
    return Factors(order, used, leading_inverse(R[:, order], used), R, z)


def leading_inverse(
    R: Float[Array, "k k"], leading: Bool[Array, "k"], *, by_rows: bool = False
) -> Float[Array, "k k"]:
    """The inverse of a triangle's leading block. Its columns, or rows, are backward stable."""
    identity = jnp.eye(len(R), dtype=R.dtype)
    padded = jnp.where(leading, R, identity)
    inverse = solve_triangular(padded, identity, trans=int(by_rows))
    return (inverse.T if by_rows else inverse) * leading


def orthonormal_basis(
    columns: Float[Array, "n k"], W: Float[Array, "k k"]
) -> tuple[Float[Array, "n k"], Float[Array, "k k"]]:
    """Q and R⁻¹ of `columns`, differentiably, given a fixed approximation W to R⁻¹.

    W leaves a Gram matrix near the identity, so no condition number is squared.
    """
    Q = columns @ W
    unused = jnp.diag(diagonal_of(W) == 0)
    correction = inverse_root(long_dot(Q.T, Q) + unused)
    return Q @ correction, W @ correction


def nested_fits(
    columns: Float[Array, "n k"], y: Float[Array, "n"], W: Float[Array, "k k"]
) -> tuple[Float[Array, "k+1 k"], Float[Array, "k+1"]]:
    """Coefficients and RSS of the regressions on the first 0, 1, ..., k columns."""
    Q, W = orthonormal_basis(columns, W)
    z = long_dot(y, Q)
    residual = y - Q @ z
    included = jnp.tri(len(z) + 1, len(z), -1, dtype=z.dtype)
    return (included * z) @ W.T, long_dot(residual, residual) + (1 - included) @ z**2
