"""Ridge and least squares: the fast route where it is safe, the careful one elsewhere."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._core.data import Data
from .._core.derivatives import implicit, with_derivative_of
from .._core.linalg import eps
from .._core.sums import long_dot
from .._core.tiling import n_bytes, only_if, tile_size, tiled_vmap
from .normal_equations import Attempt, Factor, dual, primal
from .ridge_problem import Estimate, RidgeProblem, Unknowns, per_row
from .spectrum import Spectrum, decompose


def solve_ridge(
    data: Data,
    alpha: Float[Array, ""] | None,
    factor: Float[Array, "p"],
    fit_intercept: bool,
    standardize: bool,
) -> tuple[Estimate, Int[Array, ""]]:
    """The fit at one penalty, or at none, and the rank of the centred design."""
    options = fit_intercept, standardize
    frozen, frozen_alpha, frozen_factor = lax.stop_gradient((data, alpha, factor))
    lam, largest = _penalties(frozen_alpha, frozen)

    def careful() -> Attempt:
        problem = RidgeProblem.of(frozen, frozen_factor, *options)
        spectrum = decompose(problem, largest)
        a, b = spectrum.solution(problem, lam, long_dot(spectrum.U.T, problem.y))
        b = jnp.where(problem.is_solved(lam, b[:, 0], problem.y[:, 0]), b, jnp.nan)
        return Attempt(
            problem.estimate(b, spectrum.kept_share(lam).sum()), a, spectrum.rank
        )

    n, p = data.unmasked_X.shape
    if p > n:
        quick, solver = dual(RidgeProblem.of(frozen, frozen_factor, *options), lam)
    else:
        # Without a penalty, `standardize` only chooses among equally good solutions.
        quick, solver = primal(
            frozen, lam, frozen_factor, fit_intercept, standardize and alpha is not None
        )
    found = only_if(~solver.reliable, careful, quick)
    formula = functools.partial(_differentiable_fit, options)
    estimate = with_derivative_of(
        formula, found.estimate, data, alpha, factor, found, solver
    )
    return estimate, found.rank


def _penalties(alpha: Array | None, data: Data) -> tuple[Array, Array | None]:
    if alpha is None:
        return jnp.zeros((), data.weight.dtype), None
    return per_row(alpha, data), per_row(alpha, data)


def _differentiable_fit(
    options: tuple[bool, bool],
    data: Data,
    alpha: Array | None,
    factor: Array,
    found: Attempt,
    solver: Factor,
) -> Estimate:
    problem = RidgeProblem.of(data, factor, *options)
    lam, largest = _penalties(alpha, data)

    def inverse(rhs: Unknowns) -> Unknowns:
        def careful() -> Unknowns:
            return decompose(problem, largest).inverse(problem, lam)(rhs)

        return only_if(~solver.reliable, careful, solver.inverse(problem, lam)(rhs))

    unknowns = found.multipliers, found.estimate.coef * problem.design.scale[:, None]
    _, b = implicit(unknowns, lambda x: problem.equations(lam, x, problem.y), inverse)
    if alpha is None:
        return problem.estimate(b, lax.stop_gradient(found.estimate.df))
    return problem.estimate(b, problem.leverage(lam, inverse).sum())


class RidgeSmoother(NamedTuple):
    """One decomposition, from which each further penalty costs a matrix product.

    `sound` says that it meets the normal equations at the smallest, where it is weakest.
    """

    problem: RidgeProblem
    spectrum: Spectrum
    projected: Float[Array, "m t"]
    outside: Float[Array, "n t"]
    sound: Bool[Array, ""]

    @classmethod
    def of(cls, problem: RidgeProblem, lams: Float[Array, "k"]) -> "RidgeSmoother":
        """Prepare for any λ in the range of `lams`."""
        frozen, least = lax.stop_gradient((problem, lams.min()))
        spectrum, y = decompose(problem, lams.max()), frozen.y
        projected = long_dot(spectrum.U.T, y)
        b = spectrum.coefficients(least, projected[:, :1])
        sound = frozen.is_solved(least, b[:, 0], y[:, 0]) | spectrum.unresolved(least)
        return cls(problem, spectrum, projected, y - spectrum.U @ projected, sound)

    def singular(self, lam: Array) -> Bool[Array, ""]:
        """Whether the dtype cannot give the fit at λ."""
        return self.spectrum.unresolved(lam) | ~self.sound

    def estimate(self, lam: Float[Array, "#t"]) -> Estimate:
        """The fit at one λ, or at one for each response."""
        df = self.spectrum.kept_share(lax.stop_gradient(lam)).sum(axis=0)
        df = with_derivative_of(RidgeSmoother._df, df, self, lam)
        return self.problem.estimate(self._solution(lam)[1], df)

    def residuals(
        self, lam: Float[Array, ""]
    ) -> tuple[Float[Array, "n t"], Float[Array, "n"]]:
        """Residuals times their root share, and one minus each row's leverage.

        Both vanish as a wide fit interpolates, so neither is found by subtraction.
        """
        frozen, lost = lax.stop_gradient((self, self.spectrum.lost_share(lam)))
        U = frozen.spectrum.U
        unspanned = 1 - frozen.problem.intercept_direction**2 - (U**2).sum(axis=1)
        spanned = unspanned < 30 * eps(U)
        residual = jnp.where(spanned[:, None], 0, self.outside) + U @ (
            lost * self.projected
        )
        complement = jnp.where(spanned, 0, unspanned) + U**2 @ lost[:, 0]
        return with_derivative_of(
            RidgeSmoother._residuals, (residual, complement), self, lam
        )

    def _solution(self, lam: Array) -> Unknowns:
        problem, spectrum = self.problem, self.spectrum
        found = spectrum.solution(*lax.stop_gradient((problem, lam, self.projected)))
        inverse = spectrum.inverse(problem, lam)
        return implicit(found, lambda x: problem.equations(lam, x, problem.y), inverse)

    def _leverage(self, lam: Float[Array, ""]) -> Float[Array, "n"]:
        return self.problem.leverage(lam, self.spectrum.inverse(self.problem, lam))

    def _df(self, lams: Float[Array, "k"]) -> Float[Array, "k"]:
        tile = tile_size(n_bytes(self.problem.A))
        return tiled_vmap(lambda lam: self._leverage(lam).sum(), lams, tile)

    def _residuals(self, lam: Float[Array, ""]) -> tuple[Array, Array]:
        problem = self.problem
        a, b = self._solution(lam)
        residual = lam * a if problem.wide else problem.y - problem.A @ b
        return residual, problem.unexplained(lam, self.spectrum.inverse(problem, lam))
