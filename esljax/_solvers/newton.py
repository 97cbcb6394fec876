"""Newton-Raphson with a line search for a `RowLoss`, proximal where there is an L1 term."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._core.derivatives import implicit
from .._core.linalg import (
    damped_cholesky,
    divide,
    eps,
    rounding_level,
    smallest_eigenvalue,
    unit_diagonal,
)
from .._core.status import Status, flag, worst
from .._core.tiling import batch_max, only_if
from .curvature import Curvature, Dense
from .proximal import Quadratic, minimize, violation
from .row_loss import RowLoss
from .support import settle

# Steps for which scores may keep growing after the loss has stopped falling. A row x
# times more extreme than the rest does that for about log(x) steps; separation, for ever.
_PATIENCE = 15
# Curvature changes by about the distance that scores move, so until they have moved this
# far, the last Hessian still cuts the error as many times at each step.
_STALE = 1e-3
_MAX_HALVINGS = 60
_MAX_INNER_STEPS = 2000
# A tolerance below this asks for all that float32 can give.
_WORKING_PRECISION = 1e-4

Separates = Callable[[Float[Array, "n K"]], Bool[Array, ""]]


class Solution(NamedTuple):
    theta: Float[Array, "q K"]
    n_iter: Int[Array, ""]
    residual: Float[Array, ""]
    status: Int[Array, ""]


class _State(NamedTuple):
    theta: Float[Array, "q K"]
    scores: Float[Array, "n K"]
    n_iter: Int[Array, ""]
    residual: Float[Array, ""]
    converged: Bool[Array, ""]
    separated: Bool[Array, ""]
    idle_steps: Int[Array, ""]
    # The last step that moved scores far for almost no gain.
    escape: Float[Array, "q K"]
    matrix: Float[Array, "d d"] | None
    moved_since_matrix: Float[Array, ""]


def newton(
    loss: RowLoss,
    l1: Float[Array, "q 1"] | None,
    separates: Separates,
    unpenalized: Bool[Array, "q 1"],
    start: Float[Array, "q K"],
    tol: Array,
    max_iter: Array,
) -> Solution:
    """Minimise loss + Σ l1·|θ|. `separates` tells scores that prove there is no minimum.

    `unpenalized` marks the columns, the intercept apart, whose coefficients could diverge.
    The residual is the larger of the gradient and the Newton decrement before the last
    step, so the solution is much closer than it says.
    """
    live = (loss.share > 0)[:, None]
    sparsity = jnp.zeros_like(loss.l2) if l1 is None else l1
    patience = jnp.where(unpenalized.any(), _PATIENCE, 3 * _PATIENCE)

    def unfinished(state: _State) -> Array:
        stopped = state.converged | state.separated | (state.idle_steps >= patience)
        return ~stopped & (state.n_iter < max_iter)

    def hessian_at(state: _State) -> Curvature:
        if state.matrix is None:
            return loss.curvature(state.scores).hessian

        def fresh() -> Array:
            hessian = loss.curvature(state.scores).hessian
            assert isinstance(hessian, Dense)
            return hessian.matrix

        return Dense.of(only_if(is_stale(state), fresh, state.matrix))

    def is_stale(state: _State) -> Array:
        return ~(state.moved_since_matrix < _STALE)

    def advance(state: _State) -> _State:
        theta, scores = state.theta, state.scores
        gradient, hessian = loss.gradient(theta, scores), hessian_at(state)
        steepest = violation(theta, gradient, sparsity).max()
        step = _direction(loss, hessian, theta, gradient, l1, steepest)
        move = jnp.where(live, loss.A @ step, 0)
        decrement = jnp.sqrt(jnp.abs(_curvature_along(loss, scores, step, move)))
        residual = jnp.maximum(steepest, decrement)
        largest = jnp.abs(move).max()
        moving = (jnp.abs(move) / (1 + jnp.abs(scores))).max() > jnp.minimum(
            jnp.sqrt(tol), 0.01
        )
        length = _line_search(
            loss, sparsity, theta, scores, gradient, step, move, largest
        )
        return _State(
            theta + length * step,
            scores + length * move,
            state.n_iter + 1,
            residual,
            converged=(residual <= tol) & ~moving,
            separated=separates(scores + length * move),
            idle_steps=jnp.where(residual <= tol, state.idle_steps + 1, 0),
            escape=jnp.where((decrement < 0.01) & (largest > 0.5), step, state.escape),
            matrix=hessian.gram if isinstance(hessian, Dense) else None,
            moved_since_matrix=jnp.where(is_stale(state), 0, state.moved_since_matrix)
            + length * largest,
        )

    scores = loss.A @ start
    zero = jnp.zeros_like(scores[0, 0])
    count, no = zero.astype(jnp.int32), zero != 0
    shape, far = (start.size, start.size), zero + jnp.inf
    matrix = jnp.zeros_like(zero, shape=shape) if loss.dense else None
    first = _State(
        start + zero, scores, count, far, no, no, count, zero * start, matrix, far
    )
    last = lax.while_loop(unfinished, advance, first)
    status = _verdict(loss, sparsity, unpenalized, last)
    found = Solution(last.theta, last.n_iter, last.residual, status)
    if l1 is None or start.dtype != jnp.float32:
        return found
    needed = (status == Status.OK.value) & (l1 > 0).any() & (tol < _WORKING_PRECISION)
    return only_if(needed, lambda: _settled(loss, l1, found), found)


def _settled(loss: RowLoss, l1: Array, found: Solution) -> Solution:
    """One more step, on which the support is decided as finely as float32 allows."""
    theta, scores = found.theta, loss.A @ found.theta
    hessian = loss.curvature(scores).hessian
    noise = eps(theta) * jnp.sqrt(hessian.diagonal) / 2
    gradient = loss.gradient(theta, scores).ravel()
    settled = settle(hessian, theta.ravel(), gradient, _flat_l1(loss, l1), noise)
    weakest = settled.weakest.reshape(theta.shape)
    undecided = settled.undecided(
        _curvature_along(loss, scores, weakest, loss.A @ weakest)
    )
    return found._replace(
        theta=loss.admissible(settled.b.reshape(theta.shape)),
        status=flag(Status.SINGULAR, undecided),
    )


def _curvature_along(loss: RowLoss, scores: Array, step: Array, move: Array) -> Array:
    """stepᵀ·H·step, for a step that changes the scores by `move`."""
    return (move * loss.bend(scores)(move)).sum() + (loss.l2 * step**2).sum()


def _flat_l1(loss: RowLoss, l1: Array) -> Float[Array, "d"]:
    """The L1 weight of each entry of θ. A huge one holds an entry at zero."""
    return jnp.where(loss.movable, l1, jnp.finfo(l1.dtype).max ** 0.25).ravel()


def _direction(
    loss: RowLoss,
    hessian: Curvature,
    theta: Array,
    gradient: Array,
    l1: Array | None,
    steepest: Array,
) -> Float[Array, "q K"]:
    # Far from the solution an exact step is wasted effort.
    accuracy = jnp.clip(jnp.sqrt(steepest), 1e-3, 0.1)
    movable = loss.movable.ravel()

    def smooth() -> Array:
        return -hessian.step(movable, gradient.ravel(), accuracy).reshape(theta.shape)

    def proximal() -> Array:
        assert l1 is not None
        flat, one = theta.ravel(), jnp.ones_like(steepest)
        sparsity = _flat_l1(loss, l1)
        linear = hessian.times(flat) - gradient.ravel()
        scale = 1 + jnp.sqrt(flat @ (hessian.diagonal * flat))
        tol = jnp.maximum(accuracy * steepest / scale, 4 * eps(flat))
        problem = Quadratic(hessian, linear, sparsity, one, tol, one * _MAX_INNER_STEPS)
        point = minimize(problem, flat, gradient.ravel(), exact=theta.size <= 64)
        return point.b.reshape(theta.shape) - theta

    step = (
        smooth()
        if l1 is None
        else lax.cond(batch_max((l1 > 0).any()), proximal, smooth)
    )
    return step - loss.drift(theta + step)


def _line_search(
    loss: RowLoss,
    l1: Array,
    theta: Array,
    scores: Array,
    gradient: Array,
    step: Array,
    move: Array,
    largest: Array,
) -> Float[Array, ""]:
    """Halve the step until the objective falls.

    Logistic curvature changes by at most a factor e while log odds move by one, so a
    step that short descends, and the objective need not be evaluated.
    """
    odds_moved = largest * min(theta.shape[1], 2)

    def objective(length: Array) -> Array:
        trial = theta + length * step
        return loss.value(trial, scores + length * move) + (l1 * jnp.abs(trial)).sum()

    def search() -> Array:
        before = objective(0 * one)
        slope = (
            jnp.vdot(gradient, step)
            + (l1 * (jnp.abs(theta + step) - jnp.abs(theta))).sum()
        )

        def too_long(length: Array) -> Array:
            descends = (
                objective(length)
                <= before * (1 + 4 * eps(before)) + 1e-4 * length * slope
            )
            return (
                ~descends & (length * odds_moved > 1) & (length > 2.0**-_MAX_HALVINGS)
            )

        return lax.while_loop(too_long, lambda length: length / 2, one)

    one = jnp.ones_like(largest)
    return only_if(odds_moved > 1, search, one)


def _verdict(
    loss: RowLoss, l1: Array, unpenalized: Array, last: _State
) -> Int[Array, ""]:
    escape = last.escape.ravel()
    level = 4 * rounding_level(escape)

    def flat_along_escape() -> Array:
        # Rounding ends an escape that is not along one column, by flattening the Hessian.
        hessian = loss.curvature(last.scores).hessian
        return escape @ hessian.times(escape) < 10 * level * escape @ (
            hessian.diagonal * escape
        )

    # A penalty stops every escape but one that lies along unpenalised columns.
    free_part = jnp.abs(last.escape * unpenalized).max()
    held_part = jnp.abs(last.escape * ((loss.l2 > 0) | (l1 > 0))).max()
    escaped = free_part > 10 * held_part
    flat = only_if(escaped, flat_along_escape, jnp.zeros_like(escaped))
    separated = (
        last.separated
        | flat
        | (escaped & (last.idle_steps >= _PATIENCE) & ~last.converged)
    )
    singular = jnp.zeros_like(escaped)
    if last.matrix is not None:
        # An L1 term picks among equivalent solutions, so only the rest must be determined.
        smooth = (loss.movable & (l1 == 0)).ravel()
        unit, factor = unit_diagonal(last.matrix, smooth)

        def collinear() -> Array:
            return smallest_eigenvalue(damped_cholesky(unit)) < level

        singular = only_if(smooth.sum() > 1, collinear, singular)
        singular |= (smooth & (factor == 0)).any()
    return worst(
        flag(Status.NOT_CONVERGED, ~last.converged),
        flag(Status.SINGULAR, singular),
        flag(Status.SEPARATED, separated),
    )


def at_optimum(
    loss: RowLoss, frozen: RowLoss, l1: Array | None, theta: Array
) -> Float[Array, "q K"]:
    """θ with the derivatives of the minimiser. `frozen` is `loss` without gradients."""
    support = loss.movable if l1 is None else loss.movable & ((theta != 0) | (l1 == 0))
    pull = 0 if l1 is None else l1 * jnp.sign(theta)
    stiffness = frozen.curvature(frozen.A @ theta).stiffness

    def equations(value: Array) -> Array:
        held = stiffness * loss.drift(value)
        return jnp.where(
            support, loss.gradient(value, loss.A @ value) + pull + held, value
        )

    def inverse(rhs: Array) -> Array:
        hessian = frozen.curvature(frozen.A @ theta).hessian
        drift = frozen.drift(rhs)
        solved = hessian.solve(support.ravel(), (rhs - drift).ravel()).reshape(
            rhs.shape
        )
        solved += divide(drift, stiffness + frozen.l2) - frozen.drift(solved)
        return jnp.where(support, solved, rhs)

    return jnp.where(support, implicit(theta, equations, inverse), 0)
