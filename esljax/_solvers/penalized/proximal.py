"""Minimise ½·bᵀHb − linearᵀb + Σ l1·|b|: the lasso, and each step of proximal Newton.

Accelerated proximal gradient (FISTA; Beck and Teboulle, 2009) finds the support cheaply,
but is slow on correlated columns. Newton steps on that support finish exactly. The two
alternate, and a large problem is solved on a working set of its columns. The group lasso
is solved in the same way.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.branches import batch_max, only_if, select
from ..._numerics.floats import divide, safe_sqrt
from ..._objective.groups import Groups
from ..._objective.penalty import soft_threshold, violation
from .group_hessians import plus_group_term, wide_step
from .hessians import Columns, Dense, Hessian, Operator

# The relative accuracy of a Newton step that is found by conjugate gradients.
NEWTON_ACCURACY = 1e-4
# Up to this many columns, a last Newton step costs too little to leave out.
EXACT_COLUMNS = 64
# The fewest and the most gradient steps between Newton steps.
_FEWEST_STEPS, _MOST_STEPS = 10, 150
# The first guess at the largest curvature, and the margin over one that has been met.
_FIRST_LIPSCHITZ, _LIPSCHITZ_MARGIN = 1.5, 1.2
# Newton steps by conjugate gradients are dear, so only this many drop a column.
_MOST_ITERATIVE_DROPS = 20


class Iterate(NamedTuple):
    b: Float[Array, "d"]
    gradient: Float[Array, "d"]
    n_iter: Int[Array, ""]


def gradient_scale(b: Array, diagonal: Array) -> Float[Array, ""]:
    """The size of the terms in the gradient, whose rounding limits its accuracy."""
    return 1 + jnp.sqrt(b @ (diagonal * b))


def relative_violation(
    b: Array, gradient: Array, l1: Array, diagonal: Array, groups: Groups | None = None
) -> Array:
    """The worst `violation`, in columns of unit curvature and relative to `gradient_scale`."""
    worst = divide(violation(b, gradient, l1, groups), safe_sqrt(diagonal)).max()
    return worst / gradient_scale(b, diagonal)


@dataclasses.dataclass(frozen=True)
class Quadratic:
    """The problem, whose gradient at zero is of size one or less, and when to stop."""

    hessian: Hessian
    linear: Float[Array, "d"]
    l1: Float[Array, "d"]
    tol: Float[Array, ""]
    max_iter: Array
    groups: Groups | None = None

    def at(self, b: Array, n_iter: Array) -> Iterate:
        return Iterate(b, self.hessian.times(b) - self.linear, n_iter)

    def residual(self, point: Iterate) -> Float[Array, ""]:
        diagonal = self.hessian.diagonal
        return relative_violation(
            point.b, point.gradient, self.l1, diagonal, self.groups
        )

    def enters(self, gradient: Array) -> Bool[Array, "d"]:
        """Which coefficients this gradient would move from zero."""
        if self.groups is None:
            return jnp.abs(gradient) > self.l1
        return self.groups.pressure(gradient, self.l1) > 1

    def unfinished(self, point: Iterate) -> Bool[Array, ""]:
        return (self.residual(point) > self.tol) & (point.n_iter < self.max_iter)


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


def _alternate(
    problem: Quadratic, start: Iterate, exact: Array | bool, wide: bool = False
) -> Iterate:
    # About as many gradient steps as cost one factorisation. A wide problem's support
    # is nearly singular, so there they only have to find it.
    budget = min(max(len(start.b) // (12 if wide else 4), _FEWEST_STEPS), _MOST_STEPS)
    if wide and problem.groups is not None:
        budget = _FEWEST_STEPS

    def round_(state: tuple[Iterate, Array]) -> tuple[Iterate, Array]:
        point = _accelerate(problem, state[0], budget)
        slow = point.n_iter >= state[0].n_iter + budget
        needed = exact is True or (slow & problem.unfinished(point)) | exact
        newton = _newton_on_support if problem.groups is None else _newton_on_groups
        point = only_if(needed, lambda: newton(problem, point), point)
        return point, problem.unfinished(point)

    unfinished = (
        jnp.ones_like(start.n_iter, bool)
        if exact is True
        else problem.unfinished(start) | exact
    )
    return lax.while_loop(lambda state: state[1], round_, (start, unfinished))[0]


class _Momentum(NamedTuple):
    """Coefficients and their gradient move together, so each array holds both."""

    point: Float[Array, "2 d"]
    velocity: Float[Array, "2 d"]
    age: Float[Array, ""]
    lipschitz: Float[Array, ""]
    n_iter: Int[Array, ""]
    moving: Bool[Array, ""]


def _accelerate(problem: Quadratic, start: Iterate, budget: int) -> Iterate:
    """FISTA with restarts. The step size adapts to the curvature that it meets."""
    hessian = problem.hessian
    times = hessian.roughly_times if isinstance(hessian, Dense) else hessian.times
    diagonal, groups = hessian.diagonal, problem.groups
    size = gradient_scale(start.b, diagonal)
    diagonal = diagonal if groups is None else groups.metric(diagonal, problem.l1)
    inverse_diagonal = divide(1, diagonal)
    last = jnp.minimum(start.n_iter + budget, problem.max_iter)
    # A step this short shows that the residual is small, and costs nothing to measure.
    short = (problem.tol * size) ** 2

    def advance(state: _Momentum) -> _Momentum:
        ahead = state.point + state.age / (state.age + 3) * state.velocity
        step = inverse_diagonal / state.lipschitz
        b = ahead[0] - step * ahead[1]
        if groups is None:
            b = soft_threshold(b, step * problem.l1)
        else:
            b = groups.shrink(b, step, problem.l1)
        move = b - ahead[0]
        change = times(move)
        curvature, length, progress = (
            jnp.stack([change, diagonal * move, diagonal * (b - state.point[0])]) @ move
        )
        taken = curvature <= state.lipschitz * length
        point = jnp.where(taken, jnp.stack([b, ahead[1] + change]), state.point)
        return _Momentum(
            point,
            point - state.point,
            age=jnp.where(taken & (progress >= 0), state.age + 1, 0),
            lipschitz=jnp.where(
                taken, state.lipschitz, _LIPSCHITZ_MARGIN * divide(curvature, length)
            ),
            n_iter=state.n_iter + 1,
            moving=~taken | (state.lipschitz**2 * length > short),
        )

    point, zero = jnp.stack([start.b, start.gradient]), jnp.zeros_like(start.b[0])
    first = _Momentum(
        point,
        0 * point,
        zero,
        zero + _FIRST_LIPSCHITZ,
        start.n_iter,
        problem.unfinished(start),
    )
    end = lax.while_loop(lambda s: s.moving & (s.n_iter < last), advance, first)
    # The gradient was updated by increments, and has gathered their rounding.
    return problem.at(end.point[0], end.n_iter)


def _newton_on_support(problem: Quadratic, start: Iterate) -> Iterate:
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

    # Every step but the last drops a column. Stopping sooner would let FISTA bring the
    # same ones back.
    limit = len(l1) if isinstance(problem.hessian, Dense) else _MOST_ITERATIVE_DROPS
    drops = jnp.zeros_like(start.n_iter)
    return lax.while_loop(unfinished, advance, (start, drops == 0, drops))[0]


def _newton_on_groups(problem: Quadratic, start: Iterate) -> Iterate:
    """Likewise, but a group's norm is not linear, so the steps are repeated until they settle."""
    l1, groups, diagonal = problem.l1, problem.groups, problem.hessian.diagonal
    assert groups is not None
    State = tuple[Iterate, Array, Array]

    def advance(state: State) -> State:
        point, _, count = state
        b, support = point.b, groups.support(point.b, l1)
        slope = point.gradient + groups.slope(b, l1)
        if isinstance(problem.hessian, Columns):
            direction = -wide_step(problem.hessian, groups, b, l1, slope)
        else:
            hessian = plus_group_term(problem.hessian, groups, b, l1)
            direction = -hessian.step(support, slope, NEWTON_ACCURACY)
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

        def gain(end: Array) -> tuple[Array, Iterate]:
            new = problem.at(end, point.n_iter)
            smooth = (b - end) @ (point.gradient + new.gradient) / 2
            return smooth - groups.change(b, end, l1), new

        gains, tried = lax.map(gain, ends)
        # Near the solution, rounding hides the gain of a step that is sure to descend.
        sure = (groups.norms(l1 * direction) <= groups.norms(l1 * b) / 100).all()
        best = jnp.where(sure, 0, gains.argmax())
        better = sure | (gains[best] > 0)
        new = select(better, jax.tree.map(lambda leaf: leaf[best], tried), point)
        kept = jnp.where(groups.support(new.b, l1), new.gradient, 0)
        left = relative_violation(new.b, kept, l1, diagonal, groups)
        return new, better & (left > problem.tol), count + 1

    count = jnp.zeros_like(start.n_iter)
    end, _, count = lax.while_loop(
        lambda state: state[1] & (state[2] < _MOST_ITERATIVE_DROPS),
        advance,
        (start, count == 0, count),
    )
    return end._replace(n_iter=end.n_iter + count)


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
