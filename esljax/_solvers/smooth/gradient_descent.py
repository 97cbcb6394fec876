"""Minimise a smooth function with an optax optimiser, in a bounded loop (ESL 11.4)."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float

from ..._numerics.sharding import varying_alike
from ..solution import Solution

T = TypeVar("T")


def optax_step(
    optimizer: optax.GradientTransformation,
    objective: Callable[[T], Float[Array, ""]],
    state: tuple[T, optax.OptState],
    evaluated: tuple[Float[Array, ""], T],
    length: Array | float = 1.0,
) -> tuple[T, optax.OptState]:
    """The next point and optimiser state, from the objective's value and gradient here."""
    (point, memory), (value, gradient) = state, evaluated
    change, memory = optax.with_extra_args_support(optimizer).update(
        gradient, memory, point, value=value, grad=gradient, value_fn=objective
    )
    # Under x64 some optimisers widen their own scalars, which a loop cannot carry.
    return optax.tree.cast_like(
        (optax.tree.add_scale(point, length, change), memory), state
    )


def descend(
    objective: Callable[[T], Float[Array, ""]],
    residual: Callable[[T, T], Float[Array, ""]],
    start: T,
    optimizer: optax.GradientTransformation,
    tol: Array,
    max_iter: Array,
) -> Solution:
    """Step until `residual(point, gradient)` is within `tol`."""

    def at(state: Any, n_iter: Array) -> Any:
        evaluated = jax.value_and_grad(objective)(state[0])
        return state, evaluated, n_iter, residual(state[0], evaluated[1])

    (point, _), _, n_iter, left = lax.while_loop(
        lambda now: (now[3] > tol) & (now[2] < max_iter),
        lambda now: at(optax_step(optimizer, objective, *now[:2]), now[2] + 1),
        varying_alike(at((start, optimizer.init(start)), jnp.zeros((), jnp.int32))),
    )
    return Solution.judged(point, n_iter, left, tol)
