"""Minimise a `RowLoss` by Newton-Raphson (ESL 4.4.1).

Under an L1 term each step solves a lasso, which is the proximal Newton method of Lee, Sun
and Saunders (2014). If there is no minimum, the steps settle into a direction of recession,
along which the scores grow while the loss hardly falls.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._contract.routes import Routes
from ..._contract.status import Status, flag, worst
from ..._numerics.branches import batch_max, only_if
from ..._numerics.floats import eps
from ..._numerics.linalg import (
    damped_cholesky,
    rounding_level,
    smallest_eigenvalue,
    unit_diagonal,
)
from ..._numerics.sums import long_dot
from ..._objective.penalty import violation
from ..smooth.newton import Step, newton_raphson
from ..solution import Solution
from .hessians import Columns, Dense, Hessian
from .proximal import EXACT_COLUMNS, minimize
from .quadratic_problem import Quadratic, gradient_scale
from .row_loss import RowLoss, Scores, Theta
from .support import is_correlated, settle

# Steps for which scores may keep growing after the loss has stopped falling. A row x
# times more extreme than the rest does that for about log(x) steps; separation, for ever.
# Where every column is penalised there is a minimum, so it is worth waiting longer.
_PATIENCE, _PATIENCE_IF_PENALIZED = 15, 45
# Curvature changes by about the distance that scores move, so until they have moved this
# far, the last Hessian still cuts the error as many times at each step.
_STALE = 1e-3
# With this many parameters a Hessian costs several steps, and is kept until one score has
# moved so far, or a typical one so far. Its curvatures are then still within a factor of two.
_MANY_PARAMETERS, _STALE_IF_MANY, _TYPICALLY_STALE = 100, 0.5, 0.05
# Under an L1 term it serves a whole path, so on a large design it is kept with fewer.
_SEVERAL_PARAMETERS, _MANY_ENTRIES = 16, 2**17
# However loose the tolerance, scores that change by this share have not settled.
_MOVING = 0.01
# A step of recession has a Newton decrement this small.
_RECESSION_DECREMENT = 0.01
# One thing is negligible beside another that is this many times as large.
_DWARFS = 10
# A curvature below this many times its rounding is none.
_FLAT = 4
# The relative accuracy of a step. Far from the solution an exact one is wasted effort.
_FINEST_STEP, _COARSEST_STEP = 1e-3, 0.1
# A kept Hessian of many parameters is itself no more accurate than this.
_FINEST_IF_KEPT = 0.02
_MAX_INNER_STEPS = 2000
# A tolerance below this, such as Newton's default, asks for all that float32 can give. It is
# looser than the lasso's, because a step follows the last test.
_WORKING_PRECISION = 1e-4


def _is_costly(loss: RowLoss) -> bool:
    """Whether forming the Hessian takes longer than the steps that a fresh one would save."""
    large = loss.has_l1 and loss.A.size >= _MANY_ENTRIES
    return loss.movable.size >= (_SEVERAL_PARAMETERS if large else _MANY_PARAMETERS)


class KeptHessian(NamedTuple):
    """The Hessian at `scores`, less its ridge. Infinite scores mark one not yet formed."""

    matrix: Dense
    scores: Scores

    @classmethod
    def of(
        cls, gram: Float[Array, "d d"], scores: Scores, loss: RowLoss
    ) -> "KeptHessian":
        matrix = Dense.of(gram)
        return cls(matrix.with_rough_copy() if loss.has_l1 else matrix, scores)

    @classmethod
    def blank(cls, loss: RowLoss) -> "KeptHessian | None":
        if not loss.dense:
            return None
        (q, K), like = loss.movable.shape, loss.share
        scores = jnp.full_like(like, jnp.inf, shape=(len(like), K))
        return cls.of(jnp.zeros_like(like, shape=(q * K,) * 2), scores, loss)

    def dense(self, loss: RowLoss) -> Dense:
        return self.matrix.plus_diagonal(loss.ridge)

    def renewed(self, loss: RowLoss, scores: Scores) -> "KeptHessian":
        """One that will do for a step from `scores`."""

        def fresh() -> "KeptHessian":
            hessian = loss.hessian(scores, rough=True)
            assert isinstance(hessian, Dense)
            return self.of(hessian.gram, scores, loss)

        moved = jnp.abs(scores - self.scores).max(axis=1)
        near = moved.max() < _STALE
        if _is_costly(loss):
            typical = long_dot(loss.share, moved**2) / loss.share.sum()
            near = (moved.max() < _STALE_IF_MANY) & (typical < _TYPICALLY_STALE**2)
        return only_if(not loss.family._unitless or ~near, fresh, self)


class _State(NamedTuple):
    theta: Theta
    scores: Scores
    residual: Float[Array, ""]
    converged: Bool[Array, ""]
    separated: Bool[Array, ""]
    idle_steps: Int[Array, ""]
    # The last step that looked like a direction of recession.
    recession: Theta
    kept: KeptHessian | None


def proximal_newton(
    loss: RowLoss,
    slopes: Bool[Array, "q 1"],
    start: Theta,
    tol: Array,
    max_iter: Array,
    routes: Routes,
    kept: KeptHessian | None = None,
    scores: Scores | None = None,
) -> tuple[Solution, KeptHessian | None]:
    """Find θ, of which the rows marked `slopes` are not the intercept's.

    `scores` are those of `start`, if they are known. The last Hessian comes too, to be `kept`
    for a nearby penalty on the same loss.

    The residual is the larger of the gradient and the Newton decrement before the last
    step, so the solution is much closer than it says.
    """
    l1, unpenalized = loss.penalty.l1, loss.penalty.free & slopes
    patience = jnp.where(unpenalized.any(), _PATIENCE, _PATIENCE_IF_PENALIZED)

    def step_from(state: _State, _: Array) -> Step:
        theta, scores = state.theta, state.scores
        kept = state.kept and state.kept.renewed(loss, scores)
        gradient = loss.frozen_gradient(theta, scores)
        hessian = loss.hessian(scores) if kept is None else kept.dense(loss)
        steepest = violation(theta, gradient, l1, loss.penalty.groups).max()
        step = _direction(loss, hessian, theta, gradient, steepest, tol)
        move = loss.move(step)
        decrement = jnp.sqrt(jnp.abs(loss.curvature_along(scores, step, move)))
        residual, largest = jnp.maximum(steepest, decrement), jnp.abs(move).max()
        moving, overflowed = is_moving(move, scores, tol), ~jnp.isfinite(largest)
        recedes = (decrement < _RECESSION_DECREMENT) & (
            largest > loss.family.recession_step
        )
        # Past this point the steps would be rounding error, and could pass for convergence.
        lost: Any = False
        if (terms := loss.cancelled_curvature(scores, move)) is not None:
            lost = recedes & _is_unpenalized(loss, unpenalized, step)
            lost &= decrement**2 < _FLAT * rounding_level(step) * terms

        def after(length: Array) -> _State:
            return _State(
                # A path's later steps, and with them the whole path, must not inherit a NaN.
                jnp.where(overflowed, theta, theta + length * step),
                scores + length * move,
                residual,
                converged=(residual <= tol) & ~moving,
                separated=loss.is_separated(scores + length * move) | lost,
                idle_steps=jnp.where(residual <= tol, state.idle_steps + 1, 0),
                recession=jnp.where(recedes, step, state.recession),
                kept=kept,
            )

        l1_change = loss.penalty.l1_change(theta, theta + step)
        return Step(
            after,
            lambda length: loss.value(theta + length * step, scores + length * move),
            before=None,
            slope=jnp.vdot(gradient, step) + l1_change,
            # Two scores may move in opposite directions.
            safe=loss.family.safe_step / (largest * min(theta.shape[1], 2)),
        )

    def finished(state: _State, stuck: Array) -> Array:
        idle = state.idle_steps >= patience
        failed = stuck | jnp.isnan(state.scores).any()
        return state.converged | state.separated | idle | failed

    scores = loss.scores(start) if scores is None else scores
    zero = jnp.zeros_like(scores[0, 0])
    count, no, far = zero.astype(jnp.int32), zero != 0, zero + jnp.inf
    # Where there are several scores, the Hessian's gauge depends on the penalty.
    kept = kept if kept and start.shape[1] == 1 else KeptHessian.blank(loss)
    first = _State(start + zero, scores, far, no, no, count, zero * start, kept)
    last, n_iter = newton_raphson(step_from, finished, first, max_iter)
    status = _verdict(loss, unpenalized, last, routes)
    found = Solution(last.theta, n_iter, last.residual, status)
    if loss.penalty.groups:
        lost = loss.penalty.is_lost_to_rounding(loss.share)
        return found.flagged(Status.SINGULAR, lost), last.kept
    if not loss.has_l1 or start.dtype != jnp.float32:
        return found, last.kept
    needed = (found.status == 0) & (l1 > 0).any() & (tol < _WORKING_PRECISION)
    return only_if(needed, lambda: _settled(loss, found, last.kept), found), last.kept


def is_moving(move: Scores, scores: Scores, tol: Array) -> Bool[Array, ""]:
    share = jnp.minimum(jnp.sqrt(tol), _MOVING)
    return (jnp.abs(move) > share * (1 + jnp.abs(scores))).any()


def _flat_l1(loss: RowLoss) -> Float[Array, "d"]:
    """The L1 weight of each entry of θ. A huge one holds an entry at zero."""
    huge = jnp.finfo(loss.A.dtype).max ** 0.25
    return jnp.where(loss.movable, loss.penalty.l1, huge).ravel()


def _direction(
    loss: RowLoss,
    hessian: Hessian,
    theta: Theta,
    gradient: Theta,
    steepest: Array,
    tol: Array,
) -> Theta:
    stale = isinstance(hessian, Dense) and theta.size >= _MANY_PARAMETERS
    finest = _FINEST_IF_KEPT if stale else _FINEST_STEP
    accuracy = jnp.clip(jnp.sqrt(steepest), finest, _COARSEST_STEP)
    flat, slope = theta.ravel(), gradient.ravel()

    def smooth() -> Array:
        return -hessian.step(loss.movable.ravel(), slope, accuracy)

    def proximal() -> Array:
        l1, groups = _flat_l1(loss), jax.tree.map(jnp.ravel, loss.penalty.groups)
        # The solver measures a violation against its curvature, which a ridge can make large.
        diagonal = jnp.maximum(hessian.diagonal, 1)
        largest = (violation(flat, slope, l1, groups) / jnp.sqrt(diagonal)).max()
        scale = gradient_scale(flat, hessian.diagonal)
        # Rounding limits a step's accuracy, but must not stop one that is still needed.
        least = 4 * eps(flat) * jnp.where(steepest > tol, largest / steepest, 1)
        inner_tol = jnp.maximum(accuracy * largest / scale, least)
        linear = hessian.times(flat) - slope
        limit = jnp.full_like(inner_tol, _MAX_INNER_STEPS)
        problem = Quadratic(hessian, linear, l1, inner_tol, limit, groups)
        exact = theta.size <= EXACT_COLUMNS
        return minimize(problem, flat, slope, exact=exact).b - flat

    sparse = (loss.penalty.l1 > 0).any()
    step = lax.cond(batch_max(sparse), proximal, smooth) if loss.has_l1 else smooth()
    step = step.reshape(theta.shape)
    return step - loss.gauge(theta + step)


def _settled(loss: RowLoss, found: Solution, kept: KeptHessian | None) -> Solution:
    """One more step, on which the support is decided as finely as float32 allows."""
    theta, scores = found.point, loss.scores(found.point)
    gradient = loss.gradient(theta, scores).ravel()
    if kept is None or theta.shape[1] > 1 or not _is_costly(loss):
        hessian = loss.hessian(scores)
    else:
        # Unless columns are correlated the step is tiny, and the last Hessian will do for it.
        last = Dense.of(kept.matrix.gram).plus_diagonal(loss.ridge)
        fresh: Any = functools.partial(loss.hessian, scores)
        hessian = only_if(is_correlated(last), fresh, last)
    noise = eps(theta) * jnp.sqrt(hessian.diagonal) / 2
    if isinstance(hessian, Columns):
        # A wide fit may leave tiny residuals, whose products have less rounding still.
        squares = long_dot(loss.slopes(scores)[:, 0] ** 2, loss.A**2)
        noise = jnp.minimum(noise, eps(theta) * jnp.sqrt(len(scores) * squares) / 2)
    most_rank = (loss.share > 0).sum() * theta.shape[1]
    settled = settle(hessian, theta.ravel(), gradient, _flat_l1(loss), noise, most_rank)
    weakest = settled.weakest.reshape(theta.shape)
    curvature = loss.curvature_along(scores, weakest, loss.move(weakest))
    found = found._replace(point=loss.admissible(settled.b.reshape(theta.shape)))
    return found.flagged(Status.SINGULAR, settled.undecided(curvature))


def _is_unpenalized(loss: RowLoss, unpenalized: Array, step: Theta) -> Bool[Array, ""]:
    """A penalty stops every recession but one that lies along unpenalised columns."""
    held = jnp.abs(step * ~loss.penalty.free).max()
    return jnp.abs(step * unpenalized).max() > _DWARFS * held


def _verdict(
    loss: RowLoss, unpenalized: Array, last: _State, routes: Routes
) -> Int[Array, ""]:
    recession = last.recession.ravel()
    level = _FLAT * rounding_level(recession)

    def is_flat() -> Array:
        # Rounding ends a recession that is not along one column, by flattening the Hessian.
        hessian = loss.hessian(last.scores)
        usual = recession @ (hessian.diagonal * recession)
        return recession @ hessian.times(recession) < _DWARFS * level * usual

    receded = _is_unpenalized(loss, unpenalized, last.recession)
    singular = no = jnp.zeros_like(receded)
    unending = receded & (last.idle_steps >= _PATIENCE) & ~last.converged
    if last.kept is not None:
        # An L1 term picks among equivalent solutions, so only the rest must be determined.
        smooth = (loss.movable & (loss.penalty.l1 == 0)).ravel()
        hessian = last.kept.dense(loss)

        def collinear() -> Array:
            unit, _ = unit_diagonal(hessian.matrix, smooth)
            return smallest_eigenvalue(damped_cholesky(unit)) < level

        constant = (smooth & (hessian.diagonal <= 0)).any()
        singular = only_if(smooth.sum() > 1, collinear, no) | constant
    flat, route = routes.join(no, ~receded, is_flat)
    separated = last.separated | unending | flat
    return worst(
        route,
        flag(Status.NOT_CONVERGED, ~last.converged),
        flag(Status.SINGULAR, singular),
        flag(Status.SEPARATED, separated),
        flag(Status.NOT_FINITE, jnp.isnan(last.residual)),
    )
