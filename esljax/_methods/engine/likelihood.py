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
from ..._numerics.floats import finite
from ..._numerics.sums import weighted_sum
from ..._numerics.tiling import row_tile
from ..._objective.design import Design
from ..._objective.objective import Objective
from ..._objective.penalty import ScaledPenalty
from ..._solvers.penalized.full_newton import Start, full_newton
from ..._solvers.penalized.proximal_newton import KeptHessian, proximal_newton
from ..._solvers.penalized.row_loss import RowLoss, Scores, Theta
from ..._solvers.penalized.warm_starts import along_path
from ..._solvers.smooth.gradient_descent import descend
from ..._solvers.solution import Solution
from .problem import Fitted, Problem, from_largest
from .starts import NullModel, nearest_to_zero

# Enough for Newton's method to show whether a minimum exists.
_DIAGNOSTIC_STEPS = 100
# Free columns are fitted to about this share of `tol`, which must not let the next one in.
_FREE_ERROR = 0.1
# With more parameters, a Hessian is worth keeping from one step to the next.
_FEW_PARAMETERS = 100
# A first guess comes from one row in this many, if that leaves enough for each parameter.
_STRIDE, _ROWS_PER_PARAMETER, _ROUGH_TOL = 16, 50, 0.01

Kept = KeptHessian | None


def takes_full_steps(data: Data, objective: Objective) -> bool:
    """Whether the quick route is taken."""
    penalty, classes = objective.penalty, data.n_classes or 1
    smooth = penalty.l1_ratio is None and objective.optimizer is None
    n, p = data.given_X.shape
    few = (p + 1) * (classes if classes > 2 else 1) <= min(n, _FEW_PARAMETERS)
    tame = objective.family._unitless or objective.family._is_robust
    return data.routes is not Routes.BOTH and smooth and few and tame


def _is_worth_sampling(A: Float[Array, "n q"], n_parameters: int) -> bool:
    n = len(A)
    return n >= _STRIDE * _ROWS_PER_PARAMETER * n_parameters and row_tile(A) < n


class Likelihood(Problem):
    """`loss` has no penalty yet, and is the objective's in multiples of `unit`.

    `guess` holds the family's first guess at the scores, if it makes one. The response and the
    scores are measured from `origin`, if there is one.
    """

    design: Design
    loss: RowLoss
    null: Theta
    guess: Scores | None
    unit: Any
    status: Int[Array, ""]
    origin: Float[Array, ""] | None = None

    @classmethod
    def of(cls, data: Data, objective: Objective, cold: bool = False) -> "Likelihood":
        """If `cold`, it serves one `fit` with no `init`, and `null` may be rough or zero."""
        family, status = objective.family.given(data)
        intercept, y = objective.fit_intercept, family.response(data)
        origin = nearest_to_zero(y) if family._is_robust and intercept else None
        y = y if origin is None else y - origin
        null_model = NullModel.of(data, family, y)
        guess, emphasis, information = null_model.first_guess()
        plain = takes_full_steps(data, objective)
        design_of = Design.about_mean if plain else Design.about_bulk
        design = design_of(data, intercept, objective.standardize, emphasis)
        A = design.unwritten_Z_and_ones if plain else design.Z_and_ones
        quick = null_model.quick_units(information) if plain else None
        # Such a fit never reads the null fit, which may be a loop to trace.
        unread = cold and quick and not _is_worth_sampling(A, A.shape[1])
        level = jnp.zeros_like(data.n) if unread else null_model.level(cold and plain)
        unit, eta_unit, offset, lost = quick or null_model.units_at_null(level)
        if lost is not None:
            status = worst(status, flag(Status.NOT_FINITE, lost))
        level = level if eta_unit is None else level / eta_unit
        if guess is not None:
            guess = (guess if eta_unit is None else guess / eta_unit)[:, None]
        # Full steps find out by themselves that there is no minimum.
        bounded = (
            jnp.bool(True) if plain or not intercept else jnp.isfinite(level).all()
        )

        real = jnp.pad(data.real_columns, (0, intercept * 1), constant_values=True)
        movable = real[:, None] & family.scored & bounded
        zeros = jnp.zeros_like(A[0, :, None])
        none = ScaledPenalty(zeros, zeros)
        has_l1 = objective.penalty.l1_ratio is not None
        loss = RowLoss(
            family, A, y, offset, data.share / unit, none, movable, has_l1, eta_unit
        )
        null = jnp.zeros(movable.shape, A.dtype).at[-1].set(finite(level) * intercept)
        # A robust loss has a minimum, even if the null fit missed it.
        failure = Status.NOT_CONVERGED if family._is_robust else Status.SEPARATED
        status = worst(status, flag(failure, ~bounded))
        objective = dataclasses.replace(objective, family=family)
        null = loss.admissible(null)
        return cls(data, objective, design, loss, null, guess, unit, status, origin)

    def _in_eta(self, values: Array) -> Array:
        return values if self.loss.eta_unit is None else values * self.loss.eta_unit

    @property
    def _penalty_unit(self) -> Float[Array, "p"]:
        return self._in_eta(self.design.penalty_unit)

    def packed(self, given: Coefficients) -> Theta:
        if self.origin is not None:
            given = given._replace(level=given.level - self.origin)
        theta = self.design.pack(given)
        return theta if self.loss.eta_unit is None else theta / self.loss.eta_unit

    def unpacked(self, theta: Theta) -> Coefficients:
        origin = 0 if self.origin is None else self.origin
        return self.design.unpack(self._in_eta(theta), origin)

    def _by_row(self, values: Array) -> Array:
        """A value for each row of θ, from one for each column. The intercept's is zero."""
        return jnp.pad(values, (0, self.design.fit_intercept * 1))[:, None]

    def penalized(self, alpha: Array) -> RowLoss:
        penalty = self.objective.penalty.at(alpha / self.unit, self._penalty_unit)
        by_row = jax.tree.map(self._by_row, penalty)
        return dataclasses.replace(self.loss, penalty=by_row)

    def _newton(
        self, loss: RowLoss, start: Theta, max_iter: Any = None, **known: Any
    ) -> tuple[Solution, Kept]:
        slopes, (tol, limit) = (
            self._by_row(self.data.real_columns),
            self.objective.limits,
        )
        return proximal_newton(
            loss, slopes, start, tol, max_iter or limit, self.data.routes, **known
        )

    def quick_start(self, init: Coefficients | None) -> Start | None:
        """Where full steps begin, if they need nothing to be compared or fitted first."""
        quick = takes_full_steps(self.data, self.objective)
        if not quick or init is not None or self._has_many_rows():
            return None
        needs_null = self.guess is None and self.loss.family._unitless
        theta = self.null if needs_null else jnp.zeros_like(self.null)
        return Start(theta, self.loss.intercept_scores(theta), self.guess)

    def by_full_steps(self, alpha: Array, start: Start) -> tuple[Solution, Scores]:
        found, reliable, last = full_newton(
            self.penalized(alpha), start, *self.objective.limits
        )
        return found._replace(status=self.data.routes.status(reliable)), last

    def solve(self, alpha: Array, guess: Theta | None, safe: Theta) -> Solution:
        """Find θ, from `guess` if that is better than `safe`. Nothing may carry a gradient."""
        return self._solve(alpha, guess, safe, None)[0]

    def _solve(
        self, alpha: Array, guess: Theta | None, safe: Theta, kept: Kept
    ) -> tuple[Solution, Kept]:
        loss, start, scores = self.penalized(alpha), safe, None
        if guess is not None:
            start, scores = loss.lower_of(loss.admissible(guess), safe)
        if takes_full_steps(self.data, self.objective):
            return self.by_full_steps(alpha, Start(start, scores))[0], kept
        if self.objective.optimizer is None:
            return self._newton(loss, start, kept=kept, scores=scores)
        return self._by_optimizer(alpha, loss, start), kept

    def _by_optimizer(self, alpha: Array, loss: RowLoss, start: Theta) -> Solution:
        found = descend(
            lambda theta: loss.value(jnp.where(loss.movable, theta, 0)),
            lambda _, gradient: jnp.abs(gradient).max(),
            start,
            self.objective.optimizer,
            *self.objective.limits,
        )

        def diagnosis() -> Array:
            # A small gradient does not show that a minimum exists. Newton's steps do.
            verdict = self._newton(loss, start, _DIAGNOSTIC_STEPS)[0].status
            return jnp.where(verdict > Status.NOT_CONVERGED, verdict, found.status)

        free = (alpha * self.objective.penalty.factors(self.design.scale) == 0).any()
        status = only_if(free, diagnosis, found.status)
        return found._replace(point=loss.admissible(found.point), status=status)

    def _has_many_rows(self) -> bool:
        return _is_worth_sampling(self.loss.A, self.null.size)

    def start(self, alpha: Array, init: Coefficients | None) -> Theta | None:
        """`init`, or a step from the family's guess. On many rows, the fit to a sample of them."""
        if init is not None:
            return self.packed(init)
        loss = self.penalized(alpha)
        if not loss.dense or loss.has_l1 or self.objective.optimizer is not None:
            return None
        rough = jnp.asarray(_ROUGH_TOL, loss.A.dtype)
        if self._has_many_rows():
            guess = None if self.guess is None else self.guess[::_STRIDE]
            found, reliable, _ = full_newton(
                loss.every(_STRIDE), Start(self.null, guess=guess), rough, len(loss.A)
            )
            return jnp.where(reliable, found.point, self.null)
        if self.guess is None:
            return None
        start = Start(self.null, guess=self.guess)
        return finite(full_newton(loss, start, rough, 1)[0].point)

    def at_minimum(self, loss: RowLoss, theta: Theta) -> Theta:
        return self.data.routes.with_derivative_of(
            RowLoss.at_minimum, theta, loss, theta
        )

    def fitted(
        self, alpha: Array, found: Solution, scores: Scores | None = None
    ) -> Fitted:
        loss = self.penalized(alpha)
        theta = loss.about_median(self.at_minimum(loss, found.point))
        status = jnp.maximum(found.status, self.status)
        return Fitted(
            status,
            self.unpacked(theta),
            alpha,
            found.n_iter,
            found.residual,
            point=(theta, scores),
        )

    def training_loss(self, fitted: Fitted) -> Float[Array, "..."]:
        if fitted.status.ndim:
            return super().training_loss(fitted)
        assert fitted.point is not None
        # The solver's design spares another centred copy of the rows.
        loss, (theta, scores) = self.loss, fitted.point
        if scores is None:
            scores = loss.scores(theta)
        else:
            scores = self.data.routes.with_derivative_of(
                RowLoss.scores, scores, loss, theta
            )
        family = loss.family if fitted.family is None else fitted.family
        each = family.loss(loss.eta(scores), loss.y)
        return weighted_sum(self.data.share, each)

    def fit(self, alpha: Float[Array, ""], init: Coefficients | None) -> Fitted:
        frozen, penalty, init = lax.stop_gradient((self, alpha, init))
        if start := frozen.quick_start(init):
            return self.fitted(alpha, *frozen.by_full_steps(penalty, start))
        guess = frozen.start(penalty, init)
        return self.fitted(alpha, frozen.solve(penalty, guess, frozen.null))

    def path(self, alphas: Float[Array, "steps"]) -> Fitted:
        frozen = lax.stop_gradient(self)

        def solve(alpha: Array, guess: Any, last: Any) -> tuple[Any, Solution]:
            found, kept = frozen._solve(alpha, guess[0], *last)
            return (found.point, kept), found

        # On a grid that is even in logs, each move is much like the one before.
        places = jnp.arange(len(alphas), dtype=alphas.dtype)
        first = frozen.null, KeptHessian.blank(frozen.loss)
        solve_all = functools.partial(along_path, solve, first, places)
        found = from_largest(solve_all, lax.stop_gradient(alphas))
        finish = jax.checkpoint(lambda pair: self.fitted(*pair))
        return lax.map(finish, (alphas, found))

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
                free.any(), lambda: frozen._newton(fixed, frozen.null)[0].point, theta
            )
        theta = self.at_minimum(loss, theta)
        gradient = self.loss.gradient(theta, loss.scores(theta))[: len(free)]
        gradient *= self.unit * (1 + free.any() * tol * _FREE_ERROR)
        return penalty.largest_alpha(gradient, self._penalty_unit)
