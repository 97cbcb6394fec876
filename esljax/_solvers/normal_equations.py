"""Ridge by one Cholesky factorisation, and a verdict on whether that was safe.

A Gram matrix squares the condition number, so these results stand only where its
inverse is small. Nothing here is differentiated.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._core.data import Data, finite
from .._core.linalg import GRAM_ROWS, cholesky_inverse, divide, eps, gram, safe_sqrt
from .._core.moments import centered
from .._core.sums import long_dot
from .._core.tiling import only_if, reduce_rows
from .ridge_problem import Estimate, Inverse, RidgeProblem, Unknowns

# A relative error that is not worth another pass over the data.
_NEGLIGIBLE = 1e-13


class Attempt(NamedTuple):
    estimate: Estimate
    multipliers: Float[Array, "n t"] | None
    rank: Int[Array, ""]


class Factor(NamedTuple):
    """The inverse of the primal or the dual matrix."""

    matrix: Float[Array, "m m"]
    reliable: Bool[Array, ""]

    def inverse(self, problem: RidgeProblem, lam: Array) -> Inverse:
        """The inverse Jacobian of `problem.equations`."""

        def tall(rhs: Unknowns) -> Unknowns:
            scale = problem.design.scale[:, None]
            return None, scale * (self.matrix @ (scale * rhs[1]))

        def wide(rhs: Unknowns) -> Unknowns:
            A, penalty = problem.A, problem.penalty[:, None]
            a = self.matrix @ (rhs[0] + A @ (rhs[1] / penalty))
            return a, (A.T @ a - rhs[1]) / penalty

        return problem.refined(lam, wide) if problem.wide else tall


def _invert(
    matrix: Float[Array, "m m"], size: Float[Array, "m"]
) -> tuple[Factor, Array]:
    """Invert a matrix whose entries carry rounding errors of eps·√(sizeᵢ·sizeⱼ)."""
    factor = divide(1, safe_sqrt(size))
    empty = jnp.diag(size == 0)
    inverse = cholesky_inverse(matrix * factor[:, None] * factor + empty)
    error = eps(matrix) * jnp.linalg.norm(inverse)
    # One step of refinement squares the error, which must then be about eps.
    reliable = error < 3 * eps(matrix) ** 0.5
    return Factor(inverse * factor[:, None] * factor, reliable), error


def primal(
    data: Data,
    lam: Array,
    factor: Float[Array, "p"],
    fit_intercept: bool,
    standardize: bool,
) -> tuple[Attempt, Factor]:
    """Solve (XᵀWX + Λ)b = XᵀWy with no copy of X, refining the solution if need be.

    Rows are shifted by the first one and centred only in the Gram matrix. That does not
    depend on the weights, so a batch of weights shares it. If the first row is far from
    the rest, the cancellation shows in the verdict.
    """
    X, share = data.given_X, data.share
    y = data.y.reshape(len(X), -1)
    # The column of ones takes up what this mean leaves. A constant leaves exactly zero.
    y_shift = centered(y, share, fit_intercept).center
    shift = finite(X[0]) * fit_intercept

    def padded(tile: Array) -> Array:
        return jnp.pad(finite(tile) - shift, ((0, 0), (0, 1)), constant_values=1)

    def residual_products(fit: Array | None) -> Array:
        def on_tile(tile: tuple[Array, Array], share: Array) -> Array:
            rows, residual = padded(tile[0]), tile[1] - y_shift
            residual = residual if fit is None else residual - rows @ fit
            return long_dot((share[:, None] * residual).T, rows).T

        return reduce_rows(on_tile, (X, y), share, least=GRAM_ROWS)

    moments = reduce_rows(
        lambda tile, share: gram(padded(tile), share), X, share, least=GRAM_ROWS
    )
    raw, sums = moments[:-1, :-1], moments[-1, :-1]
    squares, mean = jnp.diagonal(raw), sums / moments[-1, -1]
    variance = squares - sums * mean
    mean = mean * fit_intercept
    scatter = raw - jnp.outer(sums, mean)
    penalty = lam * factor * (jnp.where(squares > 0, variance, 1) if standardize else 1)
    solver, error = _invert(scatter + jnp.diag(penalty), squares + penalty)

    def improve(coef: Array, level: Array, products: Array) -> tuple[Array, Array]:
        cross, total = products[:-1], products[-1] * fit_intercept
        step = solver.matrix @ (
            cross - jnp.outer(mean, total) - penalty[:, None] * coef
        )
        return coef + step, level + total - mean @ step

    def refine() -> tuple[Array, Array]:
        return improve(*first, residual_products(jnp.vstack(first)))

    zeros = jnp.zeros((len(mean), y.shape[1]), X.dtype)
    first = improve(zeros, zeros[0], residual_products(None))
    coef, level = only_if(error > _NEGLIGIBLE, refine, first)
    center = shift + mean
    level = y_shift + (level + (center - shift) @ coef)

    constant = (squares == 0) & (sums == 0)
    spread = variance if fit_intercept or standardize else squares
    resolved = spread > 3 * eps(X) ** 0.5 * squares + jnp.finfo(X.dtype).tiny / eps(X)
    reliable = solver.reliable & (constant | resolved).all() & jnp.isfinite(level).all()
    estimate = Estimate(center, level, coef, (solver.matrix * scatter).sum())
    rank = jnp.sum(~constant, dtype=jnp.int32)
    return Attempt(estimate, None, rank), Factor(solver.matrix, reliable)


def dual(problem: RidgeProblem, lam: Array) -> tuple[Attempt, Factor]:
    """Solve (A·penalty⁻¹·Aᵀ + λI)a = y. An unpenalised column makes it unreliable."""
    A = problem.A
    kernel, identity = (A / problem.penalty) @ A.T, jnp.eye(len(A), dtype=A.dtype)
    matrix = kernel + lam * identity + problem.stiffness * problem.unreachable(identity)
    solver, _ = _invert(matrix, jnp.diagonal(matrix))
    no_pull = jnp.zeros((A.shape[1], problem.y.shape[1]), A.dtype)
    a, b = solver.inverse(problem, lam)((problem.y, no_pull))
    estimate = problem.estimate(b, (solver.matrix * kernel).sum())
    return Attempt(estimate, a, problem.most_rank), solver
