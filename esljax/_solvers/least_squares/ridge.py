"""Minimise the mean of (y − Xb)², plus λ·Σ factor·b² (ESL 3.4.1).

The quick route solves the normal equations. The careful one takes a singular value
decomposition, as does a grid of penalties. Derivatives are those of the equations.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._contract.data import Data
from ..._contract.routes import Routes
from ..._contract.status import Status, flag, worst
from ..._numerics.derivatives import implicit, with_derivative_of
from ..._numerics.floats import divide, eps, mask_rows, take_rows
from ..._numerics.linalg import inverse_root, unspanned
from ..._numerics.sums import long_dot
from ..._numerics.tiling import n_bytes, tile_size, tiled_vmap
from .normal_equations import Attempt, Factor, dual, primal
from .ridge_problem import Estimate, RidgeProblem, Unknowns
from .spectrum import Spectrum, decompose, decompose_by_qr

# A block of the hat matrix may amplify rounding to this many times √eps.
_MOST_INFLATION = 0.1


def solve_ridge(
    data: Data,
    lam: Float[Array, ""] | None,
    factor: Float[Array, "p"],
    fit_intercept: bool,
    standardize: bool,
) -> tuple[Estimate, Int[Array, ""], Int[Array, ""]]:
    """The fit at one penalty, or at none; the rank of the centred design; and a status."""
    options, wide = (fit_intercept, standardize), len(factor) > len(data.weight)
    if lam is None and wide and not fit_intercept:
        # Uncentred columns differ in their penalty, which picks among the solutions.
        lam = jnp.zeros((), data.weight.dtype)
    frozen, largest, frozen_factor = lax.stop_gradient((data, lam, factor))
    at = jnp.zeros((), data.weight.dtype) if largest is None else largest

    def careful() -> Attempt:
        problem = RidgeProblem.of(frozen, frozen_factor, *options)
        spectrum = decompose_by_qr(problem, largest)
        a, b = spectrum.solution(problem, at, long_dot(spectrum.U.T, problem.y))
        b = jnp.where(problem.is_solved(at, b[:, 0], problem.y[:, 0]), b, jnp.nan)
        df = spectrum.kept_share(at).sum()
        root = spectrum.root(at) / problem.design.scale[:, None]
        return Attempt(problem.estimate(b, df), a, root, spectrum.rank)

    if wide:
        quick, solver = dual(frozen, at, frozen_factor, *options)
    else:
        # Without a penalty, `standardize` only chooses among equally good solutions.
        scaled = standardize and lam is not None
        quick, solver = primal(frozen, at, frozen_factor, fit_intercept, scaled)
    found, status = data.routes.join_frozen(quick, solver.reliable, careful)
    formula = functools.partial(_differentiable_fit, options)
    estimate = data.routes.with_derivative_of(
        formula, found.estimate, data, lam, factor, found, solver
    )
    return estimate, found.rank, status


def _differentiable_fit(
    options: tuple[bool, bool],
    data: Data,
    given: Array | None,
    factor: Array,
    found: Attempt,
    solver: Factor,
) -> Estimate:
    problem = RidgeProblem.of(data, factor, *options)
    lam = jnp.zeros((), data.weight.dtype) if given is None else given

    # Derivatives call this several times, and jit traces it once.
    @jax.jit
    def careful(rhs: Unknowns) -> Unknowns:
        return decompose(problem, given)[0].inverse(problem, lam)(rhs)

    def by_root(rhs: Array) -> Array:
        root = problem.design.scale[:, None] * found.root
        return root @ (root.T @ rhs)

    def inverse(rhs: Unknowns) -> Unknowns:
        if not problem.wide:
            return None, by_root(rhs[1])
        quick = solver.inverse(problem, lam)(rhs)
        # The fit has already given the status of this choice.
        return data.routes.join(quick, solver.reliable, lambda: careful(rhs))[0]

    b = found.estimate.coefficients.coef * problem.design.scale[:, None]
    # The quick route stands only at full rank, where there is one solution.
    any_rank, y = data.routes is Routes.BOTH, problem.y
    if any_rank and problem.wide:
        y = problem.attainable(lam, found.rank, b, by_root)
    if any_rank and not problem.wide and given is None:
        b = _least_norm(problem, b, found)
    else:
        _, b = implicit(
            (found.multipliers, b), lambda x: problem.equations(lam, x, y), inverse
        )
    if given is None:
        return problem.estimate(b, lax.stop_gradient(found.estimate.df))
    return problem.estimate(b, problem.leverage(lam, inverse).sum())


def _least_norm(problem: RidgeProblem, b: Float[Array, "p t"], found: Attempt) -> Array:
    """b with the derivatives of a tall fit of any rank (Golub and Pereyra, 1973).

    Of all the solutions, the least is AᵀA·c for some c, and so it turns with the rows of A.
    """
    A, root = problem.A, lax.stop_gradient(problem.design.scale[:, None] * found.root)
    # These are one, or zero, but the norm of b moves with them.
    squares = (A**2).sum(axis=0)[:, None]
    varies = squares > 0
    deficient = found.rank < varies.sum()
    # Below full rank, the columns of the root are orthogonal and span the rows of A.
    axes = divide(root, jnp.linalg.norm(root, axis=0))

    def equations(unknowns: Unknowns) -> Unknowns:
        c, b = unknowns
        _, gradient = problem.equations(jnp.zeros((), b.dtype), (None, b), problem.y)
        return gradient, long_dot(A.T, A @ c) - squares * b

    def solve(rhs: Array) -> Array:
        return root @ (root.T @ rhs)

    def inverse(rhs: Unknowns) -> Unknowns:
        inside, outside = solve(rhs[0]), unspanned(axes, rhs[1])
        c = solve(jnp.where(deficient, inside, 0) + rhs[1])
        return c, inside - jnp.where(deficient & varies, outside, 0)

    return implicit((jnp.where(deficient, solve(b), 0), b), equations, inverse)[1]


class RidgeSmoother(NamedTuple):
    """One decomposition, from which each further penalty costs a matrix product."""

    problem: RidgeProblem
    spectrum: Spectrum
    projected: Float[Array, "m t"]
    own_status: Int[Array, ""]

    @classmethod
    def of(
        cls, problem: RidgeProblem, lams: Array, routes: Routes, leaves_out: bool
    ) -> "RidgeSmoother":
        """Prepare for any λ in the range of `lams`, and check the least, which is hardest."""
        frozen, least = lax.stop_gradient((problem, lams.min()))
        spectrum, status = decompose(problem, lams.max(), routes, leaves_out)
        y = frozen.y
        projected = long_dot(spectrum.U.T, y)
        b = spectrum.coefficients(least, projected[:, :1])
        sound = frozen.is_solved(least, b[:, 0], y[:, 0]) | spectrum.unresolved(least)
        status = worst(status, flag(Status.SINGULAR, ~sound))
        return cls(problem, spectrum, projected, status)

    def status(self, lam: Array) -> Int[Array, ""]:
        unresolved = self.spectrum.unresolved(lam)
        return worst(self.own_status, flag(Status.SINGULAR, unresolved))

    def estimate(self, lam: Float[Array, "#t"]) -> Estimate:
        """The fit at one λ, or at one for each response."""
        df = self.spectrum.kept_share(lax.stop_gradient(lam)).sum(axis=0)
        df = with_derivative_of(RidgeSmoother._df, df, self, lam)
        return self.problem.estimate(self.solution(lam)[1], df)

    def left_out(
        self, rows: Int[Array, "m"], lam: Float[Array, ""]
    ) -> tuple[Float[Array, "m t"], Bool[Array, ""]]:
        """The residuals of some rows of a wide problem under the fit to the others.

        They are (I − H)⁻¹ times their own, in those rows' block of the hat matrix, as
        in ESL 7.51. They come times their root share, with whether they can be relied on.
        """
        spectrum, lost = self.spectrum, self.spectrum.lost_share(lam)[:, 0]
        lost = jnp.where(spectrum.values > 0, lost, 0)
        U, live = take_rows((spectrum.U, self.problem.live), rows)
        weighted = mask_rows(live, U * (lost / lost.max()))
        root = inverse_root(weighted @ U.T + jnp.diag(~live))
        inflation = (root**2).sum(axis=1).max()
        spanned = spectrum.rank == self.problem.most_rank
        reliable = spanned & (inflation * eps(U) ** 0.5 < _MOST_INFLATION)
        return (root @ (root.T @ weighted)) @ self.projected, reliable

    def solution(self, lam: Array) -> Unknowns:
        problem, spectrum = self.problem, self.spectrum
        found = spectrum.solution(*lax.stop_gradient((problem, lam, self.projected)))
        inverse, y = spectrum.inverse(problem, lam), problem.y
        if problem.wide:
            solve = functools.partial(spectrum.solve, lam)
            y = problem.attainable(lam, spectrum.rank, found[1], solve)
        return implicit(found, lambda x: problem.equations(lam, x, y), inverse)

    def _leverage(self, lam: Float[Array, ""]) -> Float[Array, "n"]:
        return self.problem.leverage(lam, self.spectrum.inverse(self.problem, lam))

    def _df(self, lams: Float[Array, "k"]) -> Float[Array, "k"]:
        tile = tile_size(n_bytes(self.problem.A))
        return tiled_vmap(lambda lam: self._leverage(lam).sum(), lams, tile)
