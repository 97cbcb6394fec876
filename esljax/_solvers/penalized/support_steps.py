"""Newton steps on the support of a `Quadratic`, where its penalty is smooth.

They finish exactly what proximal gradient has nearly solved.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ..._numerics.branches import select
from ..._numerics.floats import divide
from .group_hessians import plus_group_term, wide_step
from .hessians import Columns, Dense
from .quadratic_problem import Iterate, Quadratic, relative_violation

# The relative accuracy of a Newton step that is found by conjugate gradients.
NEWTON_ACCURACY = 1e-4
# Newton steps by conjugate gradients are dear, so only this many drop a column.
_MOST_ITERATIVE_DROPS = 20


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

    # Every step but the last drops a column. Stopping sooner would let FISTA bring the
    # same ones back.
    limit = len(l1) if isinstance(problem.hessian, Dense) else _MOST_ITERATIVE_DROPS
    drops = jnp.zeros_like(start.n_iter)
    return lax.while_loop(unfinished, advance, (start, drops == 0, drops))[0]


def newton_on_groups(problem: Quadratic, start: Iterate) -> Iterate:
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
