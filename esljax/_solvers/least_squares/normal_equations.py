"""The quick route to ridge: b = (XᵀWX + Λ)⁻¹XᵀWy, by one Cholesky factorisation (ESL 3.44).

A Gram matrix squares the condition number, so a result is reliable only where the inverse
is small. Nothing here is differentiated.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ..._contract.data import Data
from ..._contract.linear import Coefficients
from ..._numerics.branches import only_if
from ..._numerics.centering import centered
from ..._numerics.floats import diagonal_of, eps
from ..._numerics.inverses import scaled_inverse
from ..._numerics.response_sums import residual_products
from ..._numerics.sums import GRAM_ROWS, column_sums
from ..._numerics.tiling import reduce_rows
from ..._objective.gram import Gram, with_ones
from .ridge_problem import Estimate, Inverse, RidgeProblem, Unknowns

# A relative error that is not worth another pass over the data.
_NEGLIGIBLE = 1e-13
# One step of refinement squares an error, so up to this many times √eps will do.
_REFINABLE = 3


class Attempt(NamedTuple):
    """A wide fit has `multipliers`. The square of `root` inverts XᵀWX + Λ.

    A wide fit's `root` is for the span of its rows, and only the careful route finds it.
    """

    estimate: Estimate
    multipliers: Float[Array, "n t"] | None
    root: Float[Array, "p m"]
    rank: Int[Array, ""]


class Factor(NamedTuple):
    """The inverse of the primal or the dual matrix, and a square root of that."""

    matrix: Float[Array, "m m"]
    root: Float[Array, "m m"]
    reliable: Bool[Array, ""]

    def inverse(self, problem: RidgeProblem, lam: Array) -> Inverse:
        """The inverse Jacobian of a wide problem's equations."""

        def wide(rhs: Unknowns) -> Unknowns:
            A, penalty = problem.A, problem.penalty[:, None]
            a = self.matrix @ (rhs[0] + A @ (rhs[1] / penalty))
            return a, (A.T @ a - rhs[1]) / penalty

        return problem.refined(lam, wide)


def _invert(
    matrix: Float[Array, "m m"], size: Float[Array, "m"]
) -> tuple[Factor, Array]:
    """Invert a matrix whose entries carry rounding errors of eps·√(sizeᵢ·sizeⱼ)."""
    inverse, root, norm = scaled_inverse(matrix, size)
    error = eps(matrix) * norm
    reliable = error < _REFINABLE * eps(matrix) ** 0.5
    return Factor(inverse, root, reliable), error


def primal(
    data: Data,
    lam: Array,
    factor: Float[Array, "p"],
    fit_intercept: bool,
    standardize: bool,
) -> tuple[Attempt, Factor]:
    """Solve with no copy of X. If its first row is far from the rest, that is unreliable."""
    assert data.unmasked_y is not None
    X, share = data.given_X, data.share
    y = data.unmasked_y.reshape(len(X), -1)
    single = y.shape[1] == 1
    if single:
        gram, origin, response = Gram.with_response(data, fit_intercept)
        y_origin, copy = response.origin[None], response.copy
    else:
        gram, origin = Gram.about_first_row(data, fit_intercept)
        # The intercept takes up what this mean leaves. A constant leaves exactly zero.
        y_origin, copy = centered(y, share, fit_intercept).center, None
    squares, variances, mean = gram.squares, gram.variances, gram.mean
    unit = jnp.where(squares > 0, variances, 1) if standardize else 1
    penalty = lam * factor * unit
    inverse, error = _invert(gram.matrix + jnp.diag(penalty), squares + penalty)

    def products(fit: Array | None) -> Float[Array, "p+1 t"]:
        """XᵀWr and the mean of r, for the residuals r of a fit."""

        def on_tile(tile: tuple[Array, Array], share: Array) -> Array:
            rows = with_ones(data.unmasked(tile[0]) - origin)
            if fit is None:
                return column_sums(share * (tile[1] - y_origin).T, rows).T
            return residual_products(rows, tile[1] - y_origin, share, fit, copy)

        return reduce_rows(on_tile, (X, y), share, least=GRAM_ROWS)

    def solve(products: Array, penalty_gradient: Array | int) -> Float[Array, "p+1 t"]:
        total = products[-1] * fit_intercept
        b = inverse.matrix @ (products[:-1] - jnp.outer(mean, total) - penalty_gradient)
        return jnp.vstack([b, total - mean @ b])

    def refined() -> Array:
        return first + solve(products(first), penalty[:, None] * first[:-1])

    cross = response.products[:, None] if single else products(None)
    first = solve(cross, 0)
    fit = (
        refined()
        if eps(X) > _NEGLIGIBLE
        else only_if(error > _NEGLIGIBLE, refined, first)
    )
    coef, center = fit[:-1], origin + mean
    level = y_origin + (fit[-1] + (center - origin) @ coef)
    spread = variances if fit_intercept or standardize else squares
    varies = gram.varies | (cross[:-1] != 0).any(axis=1)
    resolved = (~varies | _is_resolved(spread, squares)).all()
    resolved &= jnp.isfinite(level).all()
    if single and fit_intercept:
        square, total = response.square, response.products[-1]
        resolved &= (square + abs(total) == 0) | _is_resolved(square - total**2, square)
    df = (inverse.matrix * gram.matrix).sum()
    estimate = Estimate(Coefficients(coef, center, level), df)
    attempt = Attempt(estimate, None, inverse.root, varies.sum(dtype=jnp.int32))
    return attempt, inverse._replace(reliable=inverse.reliable & resolved)


def _is_resolved(spread: Array, squares: Array) -> Array:
    """Whether a variance shows beside the rounding of the squares that it came from."""
    least = float(jnp.finfo(spread.dtype).tiny) / eps(spread)
    return spread > _REFINABLE * eps(spread) ** 0.5 * squares + least


def dual(
    data: Data,
    lam: Array,
    factor: Float[Array, "p"],
    fit_intercept: bool,
    standardize: bool,
) -> tuple[Attempt, Factor]:
    """Solve (A·penalty⁻¹·Aᵀ + λI)a = y. An unpenalised column makes it unreliable."""
    problem = RidgeProblem.of(data, factor, fit_intercept, standardize)
    A = problem.A
    kernel, identity = (A / problem.penalty) @ A.T, jnp.eye(len(A), dtype=A.dtype)
    held = problem.dual_scale * problem.unreachable(identity)
    matrix = kernel + lam * identity + held
    solver, _ = _invert(matrix, diagonal_of(matrix))
    if data.unchecked:
        # The factor shows a bad value in X, but not one in y.
        solver = solver._replace(reliable=solver.reliable & jnp.isfinite(data.y).all())
    zeros = jnp.zeros((A.shape[1], problem.y.shape[1]), A.dtype)
    a, b = solver.inverse(problem, lam)((problem.y, zeros))
    estimate = problem.estimate(b, (solver.matrix * kernel).sum())
    return Attempt(estimate, a, jnp.zeros_like(A.T), problem.most_rank), solver
