"""Least squares on a few derived directions of B = A·diag(sizes) (ESL 3.5).

They are its principal components, by an SVD, or those of partial least squares.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.derivatives import with_derivative_of
from ..._numerics.floats import divide, eps, safe_sqrt
from ..._numerics.linalg import RESOLVED, cholesky, svd
from ..._numerics.sums import long_dot
from .orthogonalize import orthogonalize
from .unit_problem import ROUNDINGS, compress

# Each step toward the moved subspace makes one more order of derivative exact.
_DERIVATIVE_ORDERS = 3


class _Axes(NamedTuple):
    """The principal axes, with zeros past the rank, and their singular values."""

    V: Float[Array, "p m"]
    singular: Float[Array, "m"]
    kept: Bool[Array, "k"]


def principal_components(
    A: Float[Array, "n p"],
    y: Float[Array, "n t"],
    sizes: Float[Array, "p"],
    noise: Float[Array, "p"],
    wanted: Bool[Array, "k"],
) -> tuple[Float[Array, "p t"], Int[Array, ""]]:
    """The coefficients of A on the first components, those `wanted`, and how many of those exist.

    A plain SVD of B would lose its short columns in the rounding of its long ones. So
    rank is decided on A, and two pivoted factorisations grade the matrix first.
    """
    m, fixed_sizes = min(A.shape), lax.stop_gradient(sizes)
    factors = orthogonalize(
        *compress(A, y), noise, m, lambda _, lengths, __: lengths * fixed_sizes
    )
    place = jnp.full(len(sizes), m).at[factors.order].set(jnp.arange(m))
    order = jnp.argsort(place)
    P, upper = jnp.linalg.qr((factors.R * fixed_sizes).T[order])
    P = jnp.zeros_like(P).at[order].set(P, unique_indices=True)
    U, singular, right = svd(upper.T)
    kept = factors.used[: len(wanted)] & wanted
    U = U[:, : len(wanted)] * kept
    fitted = jnp.where(
        factors.used.sum() > wanted.sum(), U @ (U.T @ factors.z), factors.z
    )
    invertible = upper + jnp.diag(~factors.used)
    b = fixed_sizes[:, None] * (P @ solve_triangular(invertible, fitted, trans=1))
    axes = _Axes(P @ right.T * factors.used, singular * factors.used, kept)
    b = with_derivative_of(_on_moving_subspace, b, A, y, sizes, axes)
    return b, kept.sum(dtype=jnp.int32)


def _on_moving_subspace(
    A: Float[Array, "n p"],
    y: Float[Array, "n t"],
    sizes: Float[Array, "p"],
    axes: _Axes,
) -> Float[Array, "p t"]:
    """The fit, differentiable through the span of the kept axes and not each of them.

    Only gaps between kept and dropped values divide, so ties within either are harmless.
    """
    B, k = A * sizes, len(axes.kept)
    dropped = jnp.arange(len(axes.singular)) >= axes.kept.sum()
    start, rest = axes.V[:, :k] * axes.kept, axes.V * dropped
    top, others = axes.singular[:k] * axes.kept, axes.singular[:, None]
    # At a tie across the cut the subspace is a discrete choice, and is held fixed.
    apart = top - others > RESOLVED * ROUNDINGS * eps(A) * top
    gap = jnp.where(apart, (top - others) * (top + others), 0)
    V = start
    for _ in range(_DERIVATIVE_ORDERS):
        image = long_dot(B.T, B @ V)
        error = image - V @ (start.T @ image)
        move = rest @ divide(rest.T @ error, gap)
        # Directions outside every axis have singular value zero.
        incomplete = axes.V.any(axis=0).sum() < A.any(axis=0).sum()
        outside = error - axes.V @ (axes.V.T @ error)
        V = V + move + divide(outside, top**2 * incomplete)
    V = divide(V, top)
    scores = B @ V
    lower = cholesky(long_dot(scores.T, scores) + jnp.diag(~axes.kept))
    return sizes[:, None] * (V @ cho_solve((lower, True), long_dot(scores.T, y)))


def partial_least_squares(
    A: Float[Array, "n p"],
    y: Float[Array, "n"],
    sizes: Float[Array, "p"],
    noise: Float[Array, "p"],
    wanted: Bool[Array, "k"],
) -> tuple[Float[Array, "p"], Int[Array, ""]]:
    """The coefficients of A after the `wanted` directions, and how many of those exist.

    This is ESL's Algorithm 3.3, but it orthogonalises each new direction instead of
    all the columns, so A is only read.
    """
    State = tuple[Array, Array, Array, Array]

    def advance(state: State, step: Array) -> tuple[State, tuple[Array, Array]]:
        residual, weights, scores, directions = state
        correlation = long_dot(residual, A)
        # Correlations that are only rounding would turn the direction at random.
        informative = jnp.abs(correlation).max() > ROUNDINGS * eps(A)
        weight = sizes * correlation
        # Each pass leaves a rounding of the long columns, which can dwarf the short ones.
        for _ in range(3):
            weight = _unit(weight - (weights @ weight) @ weights)
        direction = _unit(sizes * weight)
        for _ in range(2):
            score = A @ direction
            overlap = long_dot(scores, score)
            direction = direction - overlap @ directions
        score = score - overlap @ scores
        length = safe_sqrt(long_dot(score, score))
        used = (
            wanted[step] & informative & (length > jnp.linalg.norm(noise * direction))
        )
        score, direction = (divide(v, length * used) for v in (score, direction))
        slope = long_dot(score, residual)
        state = (
            residual - slope * score,
            weights.at[step].set(weight * used),
            scores.at[step].set(score),
            directions.at[step].set(direction),
        )
        return state, (slope, used)

    k = len(wanted)
    by_column, by_row = (jnp.zeros_like(y, shape=(k, m)) for m in A.shape[::-1])
    start = y, by_column, by_row, by_column
    (*_, directions), (slopes, used) = lax.scan(advance, start, jnp.arange(k))
    return slopes @ directions, used.sum(dtype=jnp.int32)


def _unit(vector: Float[Array, "p"]) -> Float[Array, "p"]:
    vector = divide(vector, lax.stop_gradient(jnp.abs(vector).max()))
    return divide(vector, safe_sqrt(vector @ vector))
