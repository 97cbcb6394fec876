"""Any other family, by Newton-Raphson from its null fit."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ..._contract.data import Data
from ..._contract.linear import Coefficients
from ..._contract.routes import Routes
from ..._contract.status import Status, flag, worst
from ..._numerics.branches import only_if
from ..._numerics.floats import finite, mask_rows, with_live_stand_in
from ..._numerics.tiling import row_tile
from ..._objective.design import Design
from ..._objective.objective import Objective
from ..._objective.penalty import ScaledPenalty
from ..._solvers.penalized.full_newton import full_newton
from ..._solvers.penalized.proximal_newton import proximal_newton
from ..._solvers.penalized.row_loss import RowLoss, Theta
from ..._solvers.penalized.warm_starts import along_path
from ..._solvers.smooth.gradient_descent import descend
from ..._solvers.solution import Solution
from .problem import Fitted, Problem, from_largest

# Enough for Newton's method to show whether a minimum exists.
_DIAGNOSTIC_STEPS = 100
# Free columns are fitted to about this share of `tol`, which must not let the next one in.
_FREE_ERROR = 0.1
# With more parameters, a Hessian is worth keeping from one step to the next.
_FEW_PARAMETERS = 100
# A first guess comes from one row in this many, if that leaves enough for each parameter.
_STRIDE, _ROWS_PER_PARAMETER, _ROUGH_TOL = 16, 50, 0.01


def _takes_full_steps(data: Data, objective: Objective) -> bool:
    """Whether the quick route is taken."""
    penalty, classes = objective.penalty, data.n_classes or 1
    smooth = penalty.l1_ratio is None and objective.optimizer is None
    n, p = data.given_X.shape
    few = (p + 1) * (classes if classes > 2 else 1) <= min(n, _FEW_PARAMETERS)
    return data.routes is not Routes.BOTH and smooth and few


class Likelihood(Problem):
    """`loss` has no penalty yet, and is the objective's in multiples of `unit`."""

    design: Design
    loss: RowLoss
    null: Theta
    unit: Any
    status: Int[Array, ""]

    @classmethod
    def of(cls, data: Data, objective: Objective) -> "Likelihood":
        intercept, share = objective.fit_intercept, data.share
        plain = _takes_full_steps(data, objective)
        design_of = Design.about_mean if plain else Design.about_bulk
        design = design_of(data, intercept, objective.standardize)
        (family, status), A = objective.family.given(data), design.Z_and_ones
        y = with_live_stand_in(data.y, data.weight)
        offset = jnp.zeros_like(share) if data.offset is None else data.offset
        level = family.null_fit(*lax.stop_gradient((y, share, offset)))
        level = level if intercept else jnp.zeros_like(level)
        bounded = jnp.isfinite(level).all()
        eta = mask_rows(data.live, jnp.add.outer(offset, finite(level)))
        unit = family.loss_unit(*lax.stop_gradient((eta, share)))
        unit = jnp.where(unit > 0, unit, 1).astype(A.dtype)

        real = jnp.pad(data.real_columns, (0, intercept * 1), constant_values=True)
        movable = real[:, None] & family.scored & bounded
        zeros = jnp.zeros_like(A[0, :, None])
        loss = RowLoss(
            family,
            A,
            y,
            None if data.offset is None else mask_rows(data.live, offset),
            share / unit,
            ScaledPenalty(zeros, zeros),
            movable,
            has_l1=objective.penalty.l1_ratio is not None,
        )
        null = loss.admissible(jnp.zeros(movable.shape, A.dtype).at[-1].set(level))
        status = worst(status, flag(Status.SEPARATED, ~bounded))
        objective = dataclasses.replace(objective, family=family)
        return cls(data, objective, design, loss, null, unit, status)

    def _by_row(self, values: Array) -> Array:
        """A value for each row of θ, from one for each column. The intercept's is zero."""
        return jnp.pad(values, (0, self.design.fit_intercept * 1))[:, None]

    def _penalized(self, alpha: Array) -> RowLoss:
        penalty = self.objective.penalty.at(alpha / self.unit, self.design.penalty_unit)
        by_row = jax.tree.map(self._by_row, penalty)
        return dataclasses.replace(self.loss, penalty=by_row)

    def _newton(self, loss: RowLoss, start: Theta, max_iter: Any = None) -> Solution:
        slopes = self._by_row(self.data.real_columns)
        (tol, limit) = self.objective.limits
        return proximal_newton(
            loss, slopes, start, tol, max_iter or limit, self.data.routes
        )

    def _solve(self, alpha: Array, guess: Theta | None, safe: Theta) -> Solution:
        """Find θ, from `guess` if that is better than `safe`. Nothing may carry a gradient."""
        loss, start = self._penalized(alpha), safe
        if guess is not None:
            guess = loss.admissible(guess)
            start = jnp.where(loss.value(guess) < loss.value(safe), guess, safe)
        if _takes_full_steps(self.data, self.objective):
            found, reliable = full_newton(loss, start, *self.objective.limits)
            return found._replace(status=self.data.routes.status(reliable))
        if self.objective.optimizer is None:
            return self._newton(loss, start)

        found = descend(
            lambda theta: loss.value(jnp.where(loss.movable, theta, 0)),
            lambda _, gradient: jnp.abs(gradient).max(),
            start,
            self.objective.optimizer,
            *self.objective.limits,
        )

        def diagnosis() -> Array:
            # A small gradient does not show that a minimum exists. Newton's steps do.
            verdict = self._newton(loss, start, _DIAGNOSTIC_STEPS).status
            return jnp.where(verdict > Status.NOT_CONVERGED, verdict, found.status)

        free = (alpha * self.objective.penalty.factors(self.design.scale) == 0).any()
        status = only_if(free, diagnosis, found.status)
        return found._replace(point=loss.admissible(found.point), status=status)

    def _rough_fit(self, alpha: Array) -> Theta | None:
        """On many rows, the fit to a sample of them saves half of Newton's steps."""
        loss, n = self._penalized(alpha), len(self.loss.A)
        plain = loss.dense and not loss.has_l1 and self.objective.optimizer is None
        many = n >= _STRIDE * _ROWS_PER_PARAMETER * self.null.size
        if not (plain and many and row_tile(loss.A) < n):
            return None
        rough = jnp.asarray(_ROUGH_TOL, loss.A.dtype)
        found, reliable = full_newton(loss.every(_STRIDE), self.null, rough, n)
        return jnp.where(reliable, found.point, self.null)

    def _at_minimum(self, loss: RowLoss, theta: Theta) -> Theta:
        return self.data.routes.with_derivative_of(
            RowLoss.at_minimum, theta, loss, theta
        )

    def _fitted(self, alpha: Array, found: Solution) -> Fitted:
        theta = self._at_minimum(self._penalized(alpha), found.point)
        coefficients = self.design.unpack(theta)
        status = jnp.maximum(found.status, self.status)
        return Fitted(status, coefficients, alpha, found.n_iter, found.residual)

    def fit(self, alpha: Float[Array, ""], init: Coefficients | None) -> Fitted:
        frozen, penalty, init = lax.stop_gradient((self, alpha, init))
        guess = frozen._rough_fit(penalty) if init is None else frozen.design.pack(init)
        return self._fitted(alpha, frozen._solve(penalty, guess, frozen.null))

    def path(self, alphas: Float[Array, "steps"]) -> Fitted:
        frozen = lax.stop_gradient(self)

        def solve(alpha: Array, guess: Any, last: Any) -> tuple[Any, Solution]:
            found = frozen._solve(alpha, *guess, *last)
            return (found.point,), found

        # On a grid that is even in logs, each move is much like the one before.
        places = jnp.arange(len(alphas), dtype=alphas.dtype)
        solve_all = functools.partial(along_path, solve, (frozen.null,), places)
        found = from_largest(solve_all, lax.stop_gradient(alphas))
        fitted = jax.checkpoint(lambda pair: self._fitted(*pair))
        return lax.map(fitted, (alphas, found))

    def largest_alpha(self) -> Float[Array, ""]:
        penalty, (tol, _) = self.objective.penalty, self.objective.limits
        factor = penalty.factors(self.design.scale)
        free, movable = factor == 0, self._by_row(factor) == 0
        loss = dataclasses.replace(
            self.loss, movable=self.loss.movable & movable, has_l1=False
        )
        frozen, fixed = lax.stop_gradient((self, loss))
        theta = self.null
        if penalty.factor is not None:
            theta = only_if(
                free.any(), lambda: frozen._newton(fixed, frozen.null).point, theta
            )
        theta = self._at_minimum(loss, theta)
        gradient = self.loss.gradient(theta, loss.scores(theta))[: len(free)]
        gradient *= self.unit * (1 + free.any() * tol * _FREE_ERROR)
        return penalty.largest_alpha(gradient, self.design.penalty_unit)
