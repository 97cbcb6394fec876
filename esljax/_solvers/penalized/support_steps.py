"""Newton steps on the support of a `Quadratic`, where its penalty is smooth.

They finish exactly what proximal gradient has nearly solved.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ..._numerics.branches import select
from ..._numerics.floats import divide
from ..._objective.groups import Groups
from .group_hessians import plus_group_term, wide_inverse
from .hessians import Columns, Dense
from .quadratic_problem import Iterate, Quadratic, relative_violation

# The relative accuracy of a Newton step that is found by conjugate gradients.
NEWTON_ACCURACY = 1e-4
# Newton steps by conjugate gradients are dear, so only this many drop a column.
_MOST_ITERATIVE_DROPS = 20
# A group's norm is not linear, so its Newton steps are repeated, up to this many times. One that
# leaves under this share of the violation lends its Hessian to the next.
_MOST_GROUP_STEPS, _FAST_DECREASE = 20, 0.1


def newton_on_support(problem: Quadratic, start: Iterate) -> Iterate:
    """Solve with the signs held, dropping coefficients that would cross zero."""
    l1 = problem.l1
    State = tuple[Iterate, Array, Array]

    def advance(state: State) -> State:
        point, _, drops = state
        b = point.b
        slope = point.gradient + l1 * jnp.sign(b)
        direction = -problem.hessian.step((b != 0) | (l1 == 0), slope, NEWTON_ACCURACY)
        crosses = (l1 > 0) & (jnp.sign(b + direction) != jnp.sign(b))
        reach = jnp.where(crosses, divide(-b, direction), 1)
        # Stopping at the first crossing always descends; dropping all often does better.
        least = reach.min()
        first = jnp.where(crosses & (reach <= least), 0, b + least * direction)
        every = jnp.where(crosses, 0, b + direction)
        cut = problem.at(first, point.n_iter)
        projected = problem.at(every, point.n_iter)

        def gain(new: Iterate) -> Array:
            return (b - new.b) @ (slope + (new.gradient - point.gradient) / 2)

        better = select(gain(projected) > gain(cut), projected, cut)
        return better, crosses.any(), drops + 1

    def unfinished(state: State) -> Array:
        return state[1] & (state[2] < limit)

    # Every step but the last drops a column. Stopping sooner would let gradient steps bring
    # the same ones back.
    limit = len(l1) if isinstance(problem.hessian, Dense) else _MOST_ITERATIVE_DROPS
    drops = jnp.zeros_like(start.n_iter)
    return lax.while_loop(unfinished, advance, (start, drops == 0, drops))[0]


class _GroupSteps(NamedTuple):
    """`fast` says that the last step did so well that its Hessian can serve the next."""

    point: Iterate
    violation: Array
    n_steps: Array
    better: Array
    fast: Array


def newton_on_groups(problem: Quadratic, start: Iterate) -> Iterate:
    """Likewise, but a group's norm is not linear, so the steps are repeated until they settle."""
    l1, groups, diagonal = problem.l1, problem.groups, problem.hessian.diagonal
    assert groups is not None

    def violation(point: Iterate) -> Array:
        kept = jnp.where(groups.support(point.b, l1), point.gradient, 0)
        return relative_violation(point.b, kept, l1, diagonal, groups)

    def unfinished(state: _GroupSteps) -> Array:
        unsolved = (state.violation > problem.tol) | (state.n_steps == 0)
        return state.better & unsolved & (state.n_steps < _MOST_GROUP_STEPS)

    def step(inverse: Callable[[Array], Array], state: _GroupSteps) -> _GroupSteps:
        b = state.point.b
        direction = -inverse(state.point.gradient + groups.slope(b, l1))
        new, better = _search(problem, groups, state.point, direction)
        left, same = violation(new), groups.support(new.b, l1) == groups.support(b, l1)
        fast = same.all() & (left < _FAST_DECREASE * state.violation)
        return _GroupSteps(new, left, state.n_steps + 1, better, fast)

    def with_new_hessian(state: _GroupSteps) -> _GroupSteps:
        b = state.point.b
        if not isinstance(problem.hessian, Columns):
            hessian = plus_group_term(problem.hessian, groups, b, l1)
            support = groups.support(b, l1)
            return step(lambda rhs: hessian.step(support, rhs, NEWTON_ACCURACY), state)
        return lax.while_loop(
            lambda state: unfinished(state) & state.fast,
            functools.partial(step, wide_inverse(problem.hessian, groups, b, l1)),
            state._replace(fast=state.better),
        )

    count = jnp.zeros_like(start.n_iter)
    first = _GroupSteps(start, violation(start), count, count == 0, count == 0)
    last = lax.while_loop(unfinished, with_new_hessian, first)
    return last.point._replace(n_iter=last.point.n_iter + last.n_steps)


def _search(
    problem: Quadratic, groups: Groups, point: Iterate, direction: Array
) -> tuple[Iterate, Array]:
    """The best of three steps along `direction`, and whether that improves on `point`."""
    b, l1 = point.b, problem.l1
    # The share of its length that each group loses along its own direction.
    loss = -divide(groups.sums(l1**2 * b * direction), groups.sums((l1 * b) ** 2))
    loss = jnp.where(l1 > 0, loss, 0)
    most = jnp.maximum(loss.max(), 1)
    ends = jnp.stack(
        [
            jnp.where(loss >= 1, 0, b + direction),
            jnp.where(loss >= most, 0, b + direction / most),
            b + direction / (4 * most),
        ]
    )
    # Near the solution, rounding hides the gain of a step that is sure to descend.
    sure = (groups.norms(l1 * direction) <= groups.norms(l1 * b) / 100).all()

    def attempt(index: Array, best: tuple[Iterate, Array]) -> tuple[Iterate, Array]:
        new = problem.at(ends[index], point.n_iter)
        smooth = (b - new.b) @ (point.gradient + new.gradient) / 2
        gain = jnp.where(sure, jnp.inf, smooth - groups.change(b, new.b, l1))
        return select(gain > best[1], (new, gain), best)

    unmoved = point, jnp.zeros_like(most)
    new, gain = lax.fori_loop(0, jnp.where(sure, 1, len(ends)), attempt, unmoved)
    return new, gain > 0
