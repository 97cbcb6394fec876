"""Squared loss with a ridge penalty, which needs no iteration."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._contract.data import Data, weight_beyond
from ..._contract.held_out import Pooled, left_out_margin, pool
from ..._contract.linear import Coefficients
from ..._contract.status import Status, flag, worst
from ..._numerics.centering import root_mean_square
from ..._numerics.floats import divide
from ..._numerics.jaxprs import self_tuned
from ..._numerics.sums import long_dot
from ..._numerics.tiling import n_bytes, tile_size, tiled_vmap
from ..._objective.design import Design
from ..._objective.objective import Objective
from ..._solvers.least_squares.hat_matrix import HatMatrix
from ..._solvers.least_squares.ridge import RidgeSmoother, solve_ridge
from ..._solvers.least_squares.ridge_problem import Estimate, RidgeProblem
from .problem import Fitted, Fold, PenaltyGrid, Problem
from .quadratic import SparseQuadratic

# Ridge's default grid runs between these powers of ten of a typical column's sum of squares.
_DECADES = 3, -5
# With this many responses for each direction of X, and this many penalties, rotating them pays.
_MANY_RESPONSES, _MANY_PENALTIES = 2, 8


class ClosedForm(Problem):
    @classmethod
    def of(cls, data: Data, objective: Objective) -> "ClosedForm":
        return cls(data, objective)

    def _lam(self, alpha: Array) -> Array:
        """The penalty against the mean squared error."""
        return divide(alpha, self.data.n) if self.objective.summed else alpha

    @property
    def _settings(self) -> tuple[Array, bool, bool]:
        objective = self.objective
        factor = objective.penalty.factors(self.data.given_X[0])
        return factor, objective.fit_intercept, objective.standardize

    def _fitted(self, estimate: Estimate, alpha: Array, status: Array) -> Fitted:
        coefficients = estimate.coefficients.shaped(self.data.y.shape[1:])
        zero, df = jnp.zeros_like(self.data.n), estimate.df.reshape(alpha.shape)
        return Fitted(status, coefficients, alpha, zero.astype(jnp.int32), zero, df)

    def fit(self, alpha: Float[Array, "*t"], init: Coefficients | None) -> Fitted:
        if alpha.ndim:
            return self.at(self.smoother(alpha), alpha)
        data = self.data.less_offset()
        estimate, _, status = solve_ridge(data, self._lam(alpha), *self._settings)
        return self._fitted(estimate, alpha, status)

    def smoother(self, alphas: Array, leaves_out: bool = False) -> RidgeSmoother:
        """One decomposition, for any penalty in the range of `alphas`."""
        problem = RidgeProblem.of(self.data.less_offset(), *self._settings)
        return RidgeSmoother.of(
            problem, self._lam(alphas), self.data.routes, leaves_out
        )

    def at(self, smoother: RidgeSmoother, alpha: Float[Array, "*t"]) -> Fitted:
        lam = self._lam(alpha).reshape(-1)
        return self._fitted(smoother.estimate(lam), alpha, smoother.status(lam))

    def _each(self, function: Callable[[Array], Any], alphas: Array) -> Any:
        tile = tile_size(n_bytes((self.data.given_X, self.data.y)))
        return tiled_vmap(function, alphas, tile)

    def path(self, alphas: Float[Array, "steps"]) -> Fitted:
        return self.along(self.smoother(alphas), alphas)

    def along(self, smoother: RidgeSmoother, alphas: Float[Array, "steps"]) -> Fitted:
        return self._each(functools.partial(self.at, smoother), alphas)

    def largest_alpha(self) -> Float[Array, ""]:
        return SparseQuadratic.of(self.data, self.objective).largest_alpha()

    def alphas(self, grid: PenaltyGrid) -> Float[Array, "steps"]:
        if grid.alphas is not None or not self.objective.summed:
            return super().alphas(grid)
        design = Design.of(self.data, *self._settings[1:])
        sizes = root_mean_square(design.Z, design.share) / design.penalty_unit
        logs = jnp.log(jnp.where(sizes > 0, sizes, 1))
        typical = self.data.n * jnp.exp(2 * divide(logs.sum(), (sizes > 0).sum()))
        return typical * jnp.logspace(*_DECADES, grid.count, dtype=typical.dtype)

    def held_out(
        self, whole: RidgeSmoother, alphas: Array, fold: Fold
    ) -> tuple[None, Float[Array, "steps *t"], Int[Array, "steps"]]:
        """A fold's losses and statuses. A wide fit's coefficients are never formed."""
        if not whole.problem.wide:
            return None, *self._by_coefficients(alphas, fold)
        frozen, whole, at, part = lax.stop_gradient((self, whole, alphas, fold))
        refitted = functools.partial(frozen._by_predictions, at, part)
        if self.objective.standardize or fold.rows is None:
            loss, status = refitted()
        else:
            quick, reliable = frozen._by_hat_matrix(whole, at, part)
            (loss, status), route = self.data.routes.join_frozen(
                quick, reliable, refitted
            )
            status = jnp.maximum(status, route)
        loss = self.data.routes.with_derivative_of(_fold_loss, loss, self, alphas, fold)
        return None, loss, status

    def _by_coefficients(self, alphas: Array, fold: Fold) -> tuple[Array, Array]:
        part = self.of(fold.train, self.objective)
        smoother = part.smoother(alphas)

        def at(alpha: Array) -> tuple[Array, Array]:
            fitted = part.at(smoother, alpha)
            return part.mean_loss(fitted, fold.held), fitted.status

        return self._each(at, alphas)

    def _by_predictions(self, alphas: Array, fold: Fold) -> tuple[Array, Array]:
        part, held = self.of(fold.train, self.objective), fold.held.less_offset()
        smoother = part.smoother(alphas)
        problem, spectrum = smoother.problem, smoother.spectrum
        scores = problem.design.tile(held.given_X, held.share) @ spectrum.basis
        y = problem.response.tile(held.y.reshape(len(scores), -1), held.share)

        def at(lam: Array) -> tuple[Array, Array]:
            residual = y - (scores * spectrum.gains(lam).T) @ smoother.projected
            loss = long_dot(held.share, residual**2)
            return loss.reshape(held.y.shape[1:]), smoother.status(lam)

        return tiled_vmap(at, part._lam(alphas), _penalties_at_once(fold))

    def _by_hat_matrix(
        self, whole: RidgeSmoother, alphas: Array, fold: Fold
    ) -> tuple[tuple[Array, Array], Bool[Array, ""]]:
        """From the decomposition of all the rows. Also says whether that can be relied on."""
        rows, n = fold.rows, self.data.n
        assert rows is not None
        lams = self.of(fold.train, self.objective)._lam(alphas) * divide(
            fold.train.n, n
        )

        def at(lam: Array) -> tuple[Array, Array, Array]:
            residual, reliable = whole.left_out(rows, lam)
            loss = (residual**2).sum(axis=0) * divide(n, fold.held.n)
            return loss.reshape(self.data.y.shape[1:]), whole.status(lam), reliable

        loss, status, reliable = tiled_vmap(at, lams, _penalties_at_once(fold))
        return (loss, status), reliable.all()

    def leave_one_out(
        self, smoother: RidgeSmoother, alphas: Array, gcv: bool, per_target: bool
    ) -> tuple[Pooled, Int[Array, ""]]:
        """The mean of (residual / (1 − leverage))²; GCV uses the mean leverage (ESL 7.51–52)."""
        data, (m, t) = self.data, smoother.projected.shape
        hat, route = HatMatrix.of(smoother, data.routes)
        losses = functools.partial(_left_out_losses, gcv, per_target)
        if per_target or t < _MANY_RESPONSES * m or len(alphas) < _MANY_PENALTIES:
            mean_loss, std_error = losses(self, hat, alphas)
        else:
            frozen, at = lax.stop_gradient((self, alphas))
            quick = losses(frozen, hat.with_fewer_responses(), at)
            mean_loss, std_error = data.routes.with_derivative_of(
                losses, quick, self, hat, alphas
            )
        too_few = jnp.isnan(mean_loss).all(axis=0) | (weight_beyond(data.n, 1) <= 0)
        lams = self._lam(alphas)
        least = jnp.where(lams > 0, lams, lams.max()).min()
        blurred = (
            _margin(gcv, data, hat.complement(least)) < hat.rounding(least)[:, None]
        )
        status = worst(
            smoother.status(lams),
            route,
            flag(Status.SINGULAR, blurred.any()),
            flag(Status.TOO_FEW_ROWS, too_few),
        )
        return Pooled(self_tuned(mean_loss), std_error), status


def _left_out_losses(
    gcv: bool,
    per_target: bool,
    problem: ClosedForm,
    hat: HatMatrix,
    alphas: Array,
) -> Pooled:
    data = problem.data

    def at(alpha: Array) -> Pooled:
        weighted, complement = hat.residuals(problem._lam(alpha))
        margin = _margin(gcv, data, complement)
        loss = divide(divide(weighted, margin) ** 2, data.share[:, None])
        loss = jnp.where(margin > 0, loss, jnp.nan)
        if per_target:
            return pool(loss.reshape(data.y.shape), data.weight, data.n)
        return pool(loss.sum(axis=1) / data.y[0].size, data.weight, data.n)

    return problem._each(at, alphas)


def _margin(gcv: bool, data: Data, complement: Float[Array, "n"]) -> Array:
    """What divides the residuals, given one minus each row's leverage."""
    if gcv:
        spare = jnp.where(data.live, data.weight - 1 + complement, 0)
        return divide(spare.sum(), data.n)
    return left_out_margin(data.weight, complement)[:, None]


def _fold_loss(problem: ClosedForm, alphas: Array, fold: Fold) -> Array:
    return problem._by_coefficients(alphas, fold)[0]


def _penalties_at_once(fold: Fold) -> int:
    m, n = len(fold.held.weight), len(fold.train.weight)
    return tile_size(n_bytes(fold.held.y) + m * n * fold.held.weight.itemsize)
