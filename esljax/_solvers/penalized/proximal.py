"""Minimise ½·bᵀHb − linearᵀb + Σ l1·|b|: the lasso, and each step of proximal Newton.

Proximal gradient with Barzilai and Borwein's step lengths (SpaRSA; Wright, Nowak and
Figueiredo, 2009) finds the support cheaply, but is slow on correlated columns. Newton steps
on that support finish exactly. The two alternate, and a large problem is solved on a working
set of its columns. The group lasso is solved in the same way.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.branches import batch_max, only_if
from ..._numerics.floats import divide, safe_sqrt
from ..._objective.penalty import soft_threshold
from .hessians import Columns, Dense, Hessian, Operator
from .quadratic_problem import Iterate, Quadratic, gradient_scale
from .support_steps import newton_on_groups, newton_on_support

# Up to this many columns, a last Newton step costs too little to leave out.
EXACT_COLUMNS = 64
# The fewest and the most gradient steps between Newton steps.
_FEWEST_STEPS, _MOST_STEPS = 10, 150
# Curvatures, where a column's is one: the first guess, and the least that rounding could not fake.
_FIRST_CURVATURE, _LEAST_CURVATURE = 1.5, 1e-3
# A step may undo this share of what was gained before it.
_SLACK_KEPT = 0.85
# Where a Newton step is sure to follow, the first gradient steps need only find the support.
_SUPPORT_TOL = 1e-5


def minimize(
    problem: Quadratic, start: Array, hint: Array | None = None, *, exact: bool = False
) -> Iterate:
    """Solve from `start`. A large problem picks its first columns by the gradient `hint`.

    With `exact`, a Newton step is always the last, so only rounding error is left.
    """
    n_iter = jnp.zeros_like(start[0], jnp.int32)
    hessian = problem.hessian
    if isinstance(hessian, Operator) or not hessian.capacities:
        return _alternate(problem, problem.at(start, n_iter), exact)
    point = problem.at(start, n_iter) if hint is None else Iterate(start, hint, n_iter)
    return _by_working_sets(problem, hessian, point, exact)


def _steps_per_round(problem: Quadratic, wide: bool) -> int:
    """About as many gradient steps as cost one Newton step.

    A wide problem's support is nearly singular, so there they only have to find it.
    """
    if wide and problem.groups is not None:
        return _FEWEST_STEPS
    if isinstance(problem.hessian, Operator) and not wide:
        return problem.hessian.step_limit
    return min(max(len(problem.l1) // (12 if wide else 4), _FEWEST_STEPS), _MOST_STEPS)


def _alternate(
    problem: Quadratic, start: Iterate, exact: Array | bool, wide: bool = False
) -> Iterate:
    budget = _steps_per_round(problem, wide)

    def round_(state: tuple[Iterate, Array]) -> tuple[Iterate, Array]:
        tol = problem.tol
        if exact is True and problem.groups is None:
            tol = jnp.maximum(tol, jnp.where(state[0].n_iter == 0, _SUPPORT_TOL, 0))
        point = _proximal_gradient(problem, state[0], budget, tol)
        slow = point.n_iter >= state[0].n_iter + budget
        needed = exact is True or (slow & problem.unfinished(point)) | exact
        newton = newton_on_support if problem.groups is None else newton_on_groups
        point = only_if(needed, lambda: newton(problem, point), point)
        return point, problem.unfinished(point)

    unfinished = (
        jnp.ones_like(start.n_iter, bool)
        if exact is True
        else problem.unfinished(start) | exact
    )
    return lax.while_loop(lambda state: state[1], round_, (start, unfinished))[0]


class _Descent(NamedTuple):
    """The next step's length is 1/`curvature`. It may raise the objective by `slack`."""

    b: Float[Array, "d"]
    gradient: Float[Array, "d"]
    curvature: Float[Array, ""]
    slack: Float[Array, ""]
    n_iter: Int[Array, ""]
    moving: Bool[Array, ""]


def _proximal_gradient(
    problem: Quadratic, start: Iterate, budget: int, tol: Array
) -> Iterate:
    """Each step is as long as suits the curvature that the last one met."""
    hessian = problem.hessian
    times = hessian.roughly_times if isinstance(hessian, Dense) else hessian.times
    diagonal, groups = hessian.diagonal, problem.groups
    size = gradient_scale(start.b, diagonal)
    diagonal = diagonal if groups is None else groups.metric(diagonal, problem.l1)
    inverse_diagonal = divide(1, diagonal)
    last = jnp.minimum(start.n_iter + budget, problem.max_iter)
    # A step this short shows that the residual is small, and costs nothing to measure.
    short = (tol * size) ** 2

    def advance(state: _Descent) -> _Descent:
        step = inverse_diagonal / state.curvature
        b = state.b - step * state.gradient
        if groups is None:
            b = soft_threshold(b, step * problem.l1)
        else:
            b = groups.shrink(b, step, problem.l1)
        move = b - state.b
        change = times(move)
        moved = jnp.where(move != 0, inverse_diagonal * change, 0)
        # Squared norms of the move: in H, in its diagonal, and of its change to the gradient.
        rise, length, steepness = jnp.stack(
            [change * move, diagonal * move**2, moved * change]
        ).sum(axis=1)
        # This holds for any convex penalty, and rounding spoils it less than a difference.
        least_gain = state.curvature * length - rise / 2
        slack = state.slack + least_gain
        taken = slack >= 0
        met = divide(steepness, rise)
        return _Descent(
            jnp.where(taken, b, state.b),
            jnp.where(taken, state.gradient + change, state.gradient),
            jnp.where(rise > 0, jnp.maximum(met, _LEAST_CURVATURE), state.curvature),
            jnp.where(taken, _SLACK_KEPT * slack, state.slack),
            state.n_iter + 1,
            moving=~taken | (state.curvature**2 * length > short),
        )

    zero = jnp.zeros_like(start.b[0])
    first = _Descent(
        start.b,
        start.gradient,
        zero + _FIRST_CURVATURE,
        zero,
        start.n_iter,
        problem.unfinished(start),
    )
    end = lax.while_loop(lambda s: s.moving & (s.n_iter < last), advance, first)
    # The gradient was updated by increments, and has gathered their rounding.
    return problem.at(end.b, end.n_iter)


def _by_working_sets(
    problem: Quadratic, hessian: Dense | Columns, start: Iterate, exact: bool
) -> Iterate:
    """Solve on the most promising columns, check all of them, and repeat."""
    capacities, root = hessian.capacities, safe_sqrt(hessian.diagonal)
    wide, groups = isinstance(hessian, Columns), problem.groups
    block_of: Any = hessian.block
    everything: Hessian = hessian.whole()
    if isinstance(hessian, Columns) and not exact:
        capacities = hessian.path_capacities
    if groups is not None and isinstance(hessian, Columns):
        capacities, block_of, everything = (
            hessian.group_capacities,
            hessian.subset,
            hessian,
        )

    def on_block(
        capacity: int, point: Iterate, score: Array, stalled: Array
    ) -> Iterate:
        # On a CPU, top_k is fast only in float32.
        _, index = lax.top_k(score.astype(jnp.float32), capacity)
        block = dataclasses.replace(
            problem,
            hessian=block_of(index),
            linear=problem.linear[index],
            l1=problem.l1[index],
            groups=None if groups is None else groups.take(index),
        )
        first = block.at(point.b[index], point.n_iter)
        # The block's rounding can pass a point that the whole fails. The whole decides.
        gap = jnp.where(stalled, point.gradient[index] - first.gradient, 0)
        block = dataclasses.replace(block, linear=block.linear - gap)
        first = first._replace(gradient=first.gradient + gap)
        solved = _alternate(block, first, stalled | exact, wide)
        b = jnp.zeros_like(point.b).at[index].set(solved.b, unique_indices=True)
        gradient = hessian.gradient(index, b, problem.linear, problem.enters)
        return Iterate(b, gradient, solved.n_iter)

    def on_all(point: Iterate, _score: Array, _stalled: Array) -> Iterate:
        whole = dataclasses.replace(problem, hessian=everything)
        return _alternate(whole, whole.at(point.b, point.n_iter), exact, wide)

    branches: list[Any] = [
        *(functools.partial(on_block, c) for c in capacities),
        on_all,
    ]

    State = tuple[Iterate, Array, Array]

    def round_(state: State) -> State:
        point, _, stalled = state
        excess = divide(jnp.abs(point.gradient) - problem.l1, root)
        active = point.b != 0
        if groups is not None:
            excess = groups.pressure(point.gradient, problem.l1) - 1
            active = groups.support(point.b, problem.l1)
        score = jnp.where(active, jnp.inf, jnp.where(root > 0, excess, -jnp.inf))
        entering = (~active & (excess > 0)).sum()
        wanted = active.sum() + jnp.minimum(entering, 8 + active.sum() // 8)
        level = (wanted > jnp.array(capacities, int)).sum()
        point = lax.switch(batch_max(level), branches, point, score, stalled)
        stalled = point.n_iter == state[0].n_iter
        point = point._replace(n_iter=jnp.maximum(point.n_iter, state[0].n_iter + 1))
        return point, problem.unfinished(point), stalled

    first = start, start.n_iter == 0, start.n_iter != 0
    return lax.while_loop(lambda state: state[1], round_, first)[0]
