"""Least squares on a few derived directions of B = A·diag(sizes) (ESL 3.5).

They are its principal components, or those of partial least squares.
"""

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Array, Bool, Float, Int

from ..._contract.routes import Routes
from ..._numerics.floats import divide, eps, safe_sqrt
from ..._numerics.serial_lapack import cholesky
from ..._numerics.sums import long_dot
from .principal_axes import (
    Axes,
    Graded,
    by_smaller_gram,
    gram_times,
    moving_axes,
    spans_columns,
)
from .unit_problem import ROUNDINGS

Coef = Float[Array, "p t"]


def principal_components(
    A: Float[Array, "n p"],
    y: Float[Array, "n t"],
    sizes: Float[Array, "p"],
    noise: Float[Array, "p"],
    wanted: Bool[Array, "k"],
    routes: Routes,
) -> tuple[Coef, Int[Array, ""], Int[Array, ""]]:
    """The coefficients of A on the `wanted` components, how many of those exist, and a status."""
    fixed = lax.stop_gradient((A, y, sizes))

    def careful() -> tuple[Coef, Axes]:
        return _by_graded_svd(*fixed, noise, wanted)

    (b, axes), status = routes.join_frozen(*_by_gram(*fixed, wanted), careful)
    b = routes.with_derivative_of(_on_moving_span, b, A, y, sizes, axes)
    return b, axes.kept.sum(dtype=jnp.int32), status


def _by_gram(
    A: Array, y: Array, sizes: Array, wanted: Array
) -> tuple[tuple[Coef, Axes], Bool[Array, ""]]:
    axes, reliable = by_smaller_gram(A * sizes, wanted)
    directions = sizes[:, None] * _whitened(axes.V[:, : len(wanted)], axes)
    return (directions @ (directions.T @ long_dot(A.T, y)), axes), reliable


def _by_graded_svd(
    A: Array, y: Array, sizes: Array, noise: Array, wanted: Array
) -> tuple[Coef, Axes]:
    axes, factors, P, upper, U = Graded.of(A, y, sizes, noise, wanted)
    U = U[:, : len(wanted)] * axes.kept
    fitted = jnp.where(
        factors.used.sum() > wanted.sum(), U @ (U.T @ factors.z), factors.z
    )
    invertible = upper + jnp.diag(~factors.used)
    return sizes[:, None] * (P @ solve_triangular(invertible, fitted, trans=1)), axes


def _whitened(V: Float[Array, "p k"], axes: Axes) -> Float[Array, "p k"]:
    return divide(V, axes.singular[: len(axes.kept)] * axes.kept)


def _on_moving_span(A: Array, y: Array, sizes: Array, axes: Axes) -> Coef:
    B = A * sizes
    complete = spans_columns(axes, B.any(axis=0))
    V = _whitened(moving_axes(gram_times(B), axes, complete, each=False), axes)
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
