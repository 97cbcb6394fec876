"""Minimise a smooth function with an optax optimiser, in a bounded loop."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float, Int

T = TypeVar("T")


def descend(
    objective: Callable[[T], Float[Array, ""]],
    start: T,
    optimizer: optax.GradientTransformation,
    tol: Array,
    max_iter: Array,
) -> tuple[T, Int[Array, ""], Float[Array, ""]]:
    """Step until no entry of the gradient exceeds `tol`; give the steps and that entry."""
    update = optax.with_extra_args_support(optimizer).update
    evaluate = jax.value_and_grad(objective)

    def steepest(gradient: T) -> Array:
        return jnp.array(
            [jnp.abs(leaf).max() for leaf in jax.tree.leaves(gradient)]
        ).max()

    def unfinished(state: Any) -> Array:
        _, _, (_, gradient), n_iter = state
        return (steepest(gradient) > tol) & (n_iter < max_iter)

    def advance(state: Any) -> Any:
        point, memory, (value, gradient), n_iter = state
        change, new = update(
            gradient, memory, point, value=value, grad=gradient, value_fn=objective
        )
        point = optax.apply_updates(point, change)
        # Under x64 some optimisers widen their own scalars, which a loop cannot carry.
        return point, optax.tree.cast_like(new, memory), evaluate(point), n_iter + 1

    first = start, optimizer.init(start), evaluate(start), jnp.zeros((), jnp.int32)
    point, _, (_, gradient), n_iter = lax.while_loop(unfinished, advance, first)
    return point, n_iter, steepest(gradient)
