"""A negative binomial fit whose theta is estimated too.

It takes turns between the coefficients and theta, as glm.nb does (Venables and Ripley, 2002).
Without a penalty the two are nearly orthogonal, so a few turns are enough. Theta is held as its
logarithm.
"""

import dataclasses
import math
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._contract.data import Data
from ..._contract.linear import Coefficients
from ..._contract.status import Status
from ..._numerics.branches import select
from ..._numerics.derivatives import implicit
from ..._numerics.floats import divide, eps, in_one_kernel
from ..._numerics.sharding import varying_alike
from ..._numerics.sums import long_dot, weighted_sum
from ..._objective.negative_binomial import NegativeBinomial
from ..._objective.objective import Objective
from ..._solvers.penalized.full_newton import Start
from ..._solvers.penalized.row_loss import Scores, Theta
from ..._solvers.solution import Solution
from .likelihood import Likelihood
from .problem import Fitted, Problem, from_largest

T = TypeVar("T")

# At this many times the mean count, theta adds nothing to the variance.
_POISSON_RATIO = 1e6
_SMALLEST_THETA = 1e-8
_MOST_TURNS, _MOST_STEPS = 50, 60
_LONG_STEP, _LONGEST_STEP = 0.1, 3
# A turn's stretch grows by at most this factor, and makes no change longer than this.
_MOST_STRETCH, _LONGEST_STRETCHED = 3, 0.5
# So large a penalty leaves only the columns that are free of it.
_HUGE_ALPHA = 1e15


def log_theta_range(mean: Float[Array, ""]) -> tuple[Array, Array]:
    """For counts with this mean."""
    low = jnp.full_like(mean, math.log(_SMALLEST_THETA))
    return low, jnp.log(_POISSON_RATIO * jnp.maximum(mean, 1))


def _excess(mean: Array, log_theta: Array) -> Float[Array, ""]:
    """The variance at this mean, as a multiple of Poisson's."""
    return 1 + mean / jnp.exp(log_theta)


def at_log_theta(first: Likelihood, mean: Array, log_theta: Array) -> Likelihood:
    """From the problem at a theta of one, for counts with this mean."""
    family: Any = first.loss.family
    # Tolerances follow the information, which for large counts grows with theta.
    gain = lax.stop_gradient((1 + mean) / _excess(mean, log_theta))
    loss = dataclasses.replace(
        first.loss,
        family=family._at_log_theta(log_theta),
        share=first.loss.share / gain,
    )
    return dataclasses.replace(first, loss=loss, unit=first.unit * gain)


class _Search(NamedTuple):
    log_theta: Float[Array, ""]
    low: Float[Array, ""]
    high: Float[Array, ""]
    step: Float[Array, ""]
    n_steps: Array


class _Secant(NamedTuple):
    """Hastens the turns where a penalty ties the coefficients to theta.

    The last turn asked for a `change` in log theta, and `stretch` times that was made.
    """

    change: Float[Array, ""]
    stretch: Float[Array, ""]

    def after(self, change: Array) -> "_Secant":
        closed = 1 - divide(change, self.change)
        stretch = self.stretch / jnp.maximum(closed, 1 / _MOST_STRETCH)
        longest = jnp.maximum(divide(_LONGEST_STRETCHED, jnp.abs(change)), 1)
        return _Secant(change, jnp.minimum(stretch, longest))


class _Turn(NamedTuple):
    start: Start
    log_theta: Float[Array, ""]
    found: Solution
    settled: Bool[Array, ""]
    n_turns: Int[Array, ""]
    secant: _Secant | None


def _resumed(found: Solution, end: T, start: T) -> T:
    """Where the next fit begins. From the end of a recession, it would seem singular."""
    return select(found.status == Status.SEPARATED.value, start, end)


class Overdispersed(Problem):
    """`first` is the problem at a theta of one. `mean` is that of the counts."""

    first: Likelihood
    mean: Float[Array, ""]

    @classmethod
    def of(
        cls, data: Data, objective: Objective, cold: bool = False
    ) -> "Overdispersed":
        assert isinstance(given := objective.family, NegativeBinomial)
        family = NegativeBinomial(
            jnp.ones_like(data.n), link=given.link, estimated=True
        )
        first = Likelihood.of(data, dataclasses.replace(objective, family=family), cold)
        mean = lax.stop_gradient(weighted_sum(data.share, first.loss.y))
        return cls(data, objective, first, mean)

    @property
    def _largest(self) -> Float[Array, ""]:
        return log_theta_range(self.mean)[1]

    def _family(self, log_theta: Array) -> NegativeBinomial:
        family: Any = self.first.loss.family
        return family._at_log_theta(log_theta)

    def _at(self, log_theta: Array) -> Likelihood:
        return at_log_theta(self.first, self.mean, log_theta)

    def _theta_scores(self, log_theta: Array, scores: Scores) -> Float[Array, "n"]:
        loss = self.first.loss
        return self._family(log_theta).theta_score(loss.eta(scores), loss.y)

    def _has_settled(self, before: Array, after: Array) -> Array:
        """A change in log theta counts by its effect on the variance."""
        excess = _excess(self.mean, after)
        effect = jnp.abs(_excess(self.mean, before) / excess - 1)
        # The rounding of a log mean moves theta by about its share of a residual.
        rounding = eps(effect) * jnp.log1p(self.mean) * jnp.sqrt(self.mean / excess)
        return ~(effect > jnp.maximum(self.objective.limits[0], rounding))

    def _best_theta(self, start: Array, scores: Scores) -> Array:
        """By Newton's method, kept within a bracket."""
        smallest, largest = log_theta_range(self.mean)

        def advance(state: _Search) -> _Search:
            at, low, high, _, count = state
            each = jax.jvp(
                lambda t: self._theta_scores(t, scores), (at,), (jnp.ones_like(at),)
            )
            score, slope = long_dot(jnp.stack(in_one_kernel(*each)), self.data.share)
            low, high = jnp.where(score > 0, at, low), jnp.where(score > 0, high, at)
            # Theta times the score is nearly linear in 1/theta, and may have no root.
            ratio = jnp.minimum(divide(score, -(slope + score)), 0.99)
            step = jnp.where(slope + score < 0, -jnp.log1p(-ratio), jnp.sign(score))
            new = jnp.minimum(
                at + jnp.clip(step, -_LONGEST_STEP, _LONGEST_STEP), largest
            )
            new = jnp.where((new >= low) & (new <= high), new, (low + high) / 2)
            return _Search(new, low, high, new - at, count + 1)

        def unfinished(state: _Search) -> Array:
            at, _, _, step, count = state
            # A long step from a huge theta has no effect yet, but the next may.
            moving = ~self._has_settled(at - step, at) | (jnp.abs(step) > _LONG_STEP)
            return moving & (count < _MOST_STEPS)

        return lax.while_loop(
            unfinished,
            advance,
            varying_alike(
                _Search(start, smallest, largest, jnp.ones_like(start), jnp.int32(0))
            ),
        ).log_theta

    def _refit(
        self, alpha: Array, start: Start, log_theta: Array
    ) -> tuple[Solution, Scores, Start]:
        """The coefficients at this theta, their scores, and the start of the next turn."""
        problem = self._at(log_theta)
        if start.scores is None:
            found = problem.solve(alpha, start.theta, problem.null)
            return found, problem.loss.scores(found.point), Start(found.point)
        found, scores = problem.by_full_steps(alpha, start)
        return found, scores, Start(found.point, scores, scores)

    def _solve(self, alpha: Array, start: Start, log_theta: Array) -> Solution:
        """The point holds the coefficients and log theta. Nothing may carry a gradient."""

        careful = start.scores is None

        def turn(last: _Turn) -> _Turn:
            begin = _resumed(last.found, last.start, start) if careful else last.start
            found, scores, end = self._refit(alpha, begin, last.log_theta)
            best = self._best_theta(last.log_theta, scores)
            settled = self._has_settled(last.log_theta, best)
            found = found._replace(point=None, n_iter=found.n_iter + last.found.n_iter)
            if secant := last.secant and last.secant.after(best - last.log_theta):
                further = last.log_theta + secant.stretch * secant.change
                best = jnp.where(settled, best, jnp.minimum(further, self._largest))
            return _Turn(end, best, found, settled, last.n_turns + 1, secant)

        def unfinished(last: _Turn) -> Array:
            failed = last.found.status >= Status.TOO_FEW_ROWS
            return ~(last.settled | failed) & (last.n_turns < _MOST_TURNS)

        zero = jnp.int32(0)
        blank = Solution(None, zero, jnp.zeros_like(log_theta), zero)
        secant = _Secant(blank.residual, blank.residual + 1) if careful else None
        first = _Turn(start, log_theta, blank, zero != 0, zero, secant)
        last = lax.while_loop(unfinished, turn, varying_alike(first))
        found = last.found.flagged(Status.NOT_CONVERGED, ~last.settled)
        return found._replace(point=(last.start.theta, last.log_theta))

    def _moving_theta(self, alpha: Array, point: Theta, found: Array) -> Array:
        """Log theta, with the derivatives of the root of its profile score."""
        held = (found >= self._largest) | (self.mean <= 0)

        def equation(log_theta: Array) -> Array:
            best = self._at(log_theta).penalized(alpha).at_minimum(point)
            each = self._theta_scores(log_theta, self.first.loss.scores(best))
            return jnp.where(held, log_theta, long_dot(self.data.share, each))

        return implicit(found, equation)

    def _theta(self, alpha: Array, found: Solution) -> Array:
        return self.data.routes.with_derivative_of(
            Overdispersed._moving_theta, found.point[1], self, alpha, *found.point
        )

    def training_loss(self, fitted: Fitted) -> Float[Array, "..."]:
        return self.first.training_loss(fitted)

    def _fitted(self, alpha: Array, found: Solution) -> Fitted:
        log_theta = self._theta(alpha, found)
        fitted = self._at(log_theta).fitted(alpha, found._replace(point=found.point[0]))
        return fitted._replace(family=self._family(log_theta))

    def fit(self, alpha: Float[Array, ""], init: Coefficients | None) -> Fitted:
        frozen, penalty, init = lax.stop_gradient((self, alpha, init))
        if not (start := frozen.first.quick_start(init)):
            point = frozen.first.start(penalty, init)
            start = Start(frozen.first.null if point is None else point)
        return self._fitted(
            alpha, frozen._solve(penalty, start, jnp.zeros_like(frozen.mean))
        )

    def path(self, alphas: Float[Array, "steps"]) -> Fitted:
        frozen = lax.stop_gradient(self)

        def advance(last: tuple[Theta, Array], alpha: Array) -> tuple[Any, Solution]:
            found = frozen._solve(alpha, Start(last[0]), last[1])
            return _resumed(found, found.point, last), found

        def solve_all(alphas: Array) -> Solution:
            first = varying_alike((frozen.first.null, jnp.zeros_like(frozen.mean)))
            # From any theta but the null model's, columns would enter at the largest alpha.
            alphas = jnp.pad(alphas, (1, 0), constant_values=_HUGE_ALPHA)
            found = lax.scan(advance, first, alphas)[1]
            return jax.tree.map(lambda steps: steps[1:], found)

        found = from_largest(solve_all, lax.stop_gradient(alphas))
        return lax.map(
            jax.checkpoint(lambda pair: self._fitted(*pair)), (alphas, found)
        )

    def largest_alpha(self) -> Float[Array, ""]:
        frozen, huge = lax.stop_gradient(self), jnp.full_like(self.mean, _HUGE_ALPHA)
        found = frozen._solve(huge, Start(frozen.first.null), jnp.zeros_like(huge))
        problem = self._at(self._theta(huge, found))
        largest = dataclasses.replace(problem, null=found.point[0]).largest_alpha()
        # The error left in theta must not let a column in.
        return largest * (1 + frozen.objective.limits[0])
