"""Newton-Raphson with a backtracking line search (Nocedal and Wright, 2006, chapter 3).

A caller says what the step is from any state. This loop shortens that step until the
objective falls, takes it, and repeats.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ..._numerics.branches import only_if
from ..._numerics.floats import eps
from ..._numerics.sharding import varying_alike

T = TypeVar("T")

# Armijo's condition: the objective must fall by this share of what its slope promises.
_SUFFICIENT_DECREASE = 1e-4
# A rise of this many roundings of the objective cannot be told from a fall.
_ROUNDINGS = 32
_MAX_HALVINGS = 60


class Step(NamedTuple):
    """`state` and `objective` are functions of the share of the step that is taken.

    `before` and `slope` are the objective and its slope at zero; `before` may be left to
    be computed. A rise up to `slack` is allowed. Shares up to `safe` are known to descend.
    """

    state: Callable[[Array], Any]
    objective: Callable[[Array], Array]
    before: Array | None
    slope: Array
    slack: Array | float = 0
    safe: Array | None = None
    shorten: Callable[[Array, Array], Array] = lambda length, _: length / 2


def newton_raphson(
    step_from: Callable[[T, Array], Step],
    finished: Callable[[T, Array], Array],
    start: T,
    max_iter: Array,
) -> tuple[T, Int[Array, ""]]:
    """Take `step_from(state, n_iter)` until `finished(state, stuck)`, and count the steps.

    A step is stuck if no share of it descends.
    """
    State = tuple[Any, Array, Array]

    def advance(state: State) -> State:
        step = step_from(state[0], state[1])
        length = _backtrack(step)
        return step.state(length), state[1] + 1, length == 0

    def unfinished(state: State) -> Array:
        return ~finished(state[0], state[2]) & (state[1] < max_iter)

    first = varying_alike((start, jnp.zeros((), jnp.int32), jnp.zeros((), bool)))
    return lax.while_loop(unfinished, advance, first)[:2]


def moved(point: Array, length: Array, direction: Array) -> Array:
    """A stuck step leaves the point alone, even if its direction is not finite."""
    return jnp.where(length > 0, point + length * direction, point)


def _backtrack(step: Step) -> Float[Array, ""]:
    one = jnp.ones_like(step.slope)

    def search() -> Array:
        before = step.objective(0 * one) if step.before is None else step.before
        ceiling = before + _ROUNDINGS * eps(one) * jnp.abs(before) + step.slack

        def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            length, _, count = state
            length = jnp.where(count > 0, step.shorten(length, count), length)
            trial = step.objective(length)
            enough = ceiling + _SUFFICIENT_DECREASE * length * step.slope
            descends = jnp.isfinite(trial) & (trial <= enough)
            descends |= False if step.safe is None else length <= step.safe
            return length, descends, count + 1

        length, descends, _ = lax.while_loop(
            lambda state: ~state[1] & (state[2] < _MAX_HALVINGS),
            attempt,
            (one, one == 0, jnp.zeros_like(one, jnp.int32)),
        )
        return jnp.where(descends, length, 0)

    return search() if step.safe is None else only_if(step.safe < 1, search, one)
