"""The residuals and leverages of ridge at any penalty, for leave-one-out error (ESL 7.51)."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ..._contract.routes import Routes
from ..._contract.status import ok_status
from ..._numerics.branches import select
from ..._numerics.centering import root_mean_square
from ..._numerics.derivatives import with_derivative_of
from ..._numerics.floats import divide, eps, mask_rows
from ..._numerics.leverage import complement, is_near_one
from ..._numerics.linalg import RESOLVED
from ..._numerics.sums import long_dot
from ..._numerics.tiling import on_cpu
from .ridge import RidgeSmoother
from .spectrum import DIGITS_KEPT

# A residual may be wrong by this share of its usual size.
_MOST_ERROR = 0.01


class Unpenalized(NamedTuple):
    """The residuals with no penalty, and one minus each leverage.

    Both are zero in a row that seems to determine its own fit. Its true `complement` may be as
    large as its `rounding`.
    """

    residual: Float[Array, "n t"]
    complement: Float[Array, "n"]
    rounding: Float[Array, "n"]


class HatMatrix(NamedTuple):
    smoother: RidgeSmoother
    projected: Float[Array, "m t"]
    unpenalized: Unpenalized

    @classmethod
    def of(
        cls, smoother: RidgeSmoother, routes: Routes
    ) -> tuple["HatMatrix", Int[Array, ""]]:
        frozen = lax.stop_gradient(smoother)
        problem, spectrum, projected = frozen.problem, frozen.spectrum, frozen.projected
        leverage = spectrum.leverage(problem)
        interpolates = spectrum.rank == problem.most_rank
        spare = ~(interpolates & problem.live)
        residual = mask_rows(spare, problem.y - spectrum.U @ projected)
        quick = Unpenalized(residual, spare * (1 - leverage), jnp.zeros_like(leverage))
        reliable = interpolates | ~is_near_one(leverage).any()
        careful = functools.partial(_with_high_leverage, frozen, residual)
        if on_cpu():
            found, status = routes.join_frozen(quick, reliable, careful)
        else:  # A few more products cost a GPU less than a wait for the host.
            found, status = select(reliable, quick, careful()), ok_status()
        return cls(smoother, projected, found), status

    def residuals(
        self, lam: Float[Array, ""]
    ) -> tuple[Float[Array, "n t"], Float[Array, "n"]]:
        """Residuals times their root share, and one minus each row's leverage.

        Both vanish as a wide fit interpolates, so neither is found by subtraction.
        """
        spectrum, at = lax.stop_gradient((self.smoother.spectrum, lam))
        lost = spectrum.lost_share(at)
        residual = self.unpenalized.residual + spectrum.U @ (lost * self.projected)
        found = residual, self.complement(at)
        return with_derivative_of(_by_equations, found, self.smoother, lam)

    def complement(self, lam: Float[Array, ""]) -> Float[Array, "n"]:
        """One minus each row's leverage, with no derivative."""
        spectrum, lam = lax.stop_gradient((self.smoother.spectrum, lam))
        return (
            self.unpenalized.complement + spectrum.U**2 @ spectrum.lost_share(lam)[:, 0]
        )

    def rounding(self, lam: Float[Array, ""]) -> Float[Array, "n"]:
        """Where the `complement` is below this, a row's residual is lost in the others' error."""
        spectrum, lam = lax.stop_gradient((self.smoother.spectrum, lam))
        lost = mask_rows(spectrum.values > 0, spectrum.lost_share(lam)).max()
        error = eps(lost) ** DIGITS_KEPT / _MOST_ERROR
        return self.unpenalized.rounding + error**2 * lost

    def with_fewer_responses(self) -> "HatMatrix":
        """One whose `residuals` have the same sum of squares in each row. It has no derivative.

        A rotation gathers all that depends on λ into m responses, and one more holds the rest.
        """
        smoother, projected, unpenalized = lax.stop_gradient(self)
        Q, R = jnp.linalg.qr(projected.T)
        inside = unpenalized.residual @ Q
        rest = (unpenalized.residual - inside @ Q.T).T
        length = root_mean_square(rest, jnp.ones_like(rest[:, 0]))
        fewer = unpenalized._replace(residual=jnp.column_stack([inside, length]))
        return HatMatrix(smoother, jnp.pad(R.T, ((0, 0), (0, 1))), fewer)


def _with_high_leverage(smoother: RidgeSmoother, residual: Array) -> Unpenalized:
    spectrum = smoother.spectrum
    U = jnp.column_stack([smoother.problem.intercept_direction, spectrum.U])
    # Rounding in the columns reaches a row through the coefficients that fit it alone.
    coefficients = divide(spectrum.U, spectrum.values) @ spectrum.basis.T
    error = eps(U) ** DIGITS_KEPT + eps(U) * jnp.linalg.norm(coefficients, axis=1)
    rest, rounding = complement(U, U), (RESOLVED * error) ** 2
    resolved = (rest > rounding) | ~is_near_one(1 - rest)
    # A second projection removes what rounding left of the fitted values.
    residual = mask_rows(resolved, residual - U @ long_dot(U.T, residual))
    return Unpenalized(residual, resolved * rest, ~resolved * rounding)


def _by_equations(
    smoother: RidgeSmoother, lam: Float[Array, ""]
) -> tuple[Array, Array]:
    problem, (a, b) = smoother.problem, smoother.solution(lam)
    residual = lam * a if problem.wide else problem.y - problem.A @ b
    return residual, problem.unexplained(lam, smoother.spectrum.inverse(problem, lam))
