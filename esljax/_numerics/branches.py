"""Branches that stay lazy under vmap."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool

from .sharding import varying_alike

T = TypeVar("T")


@custom_vmap
def batch_max(value: Array) -> Array:
    """The largest `value` in the enclosing vmaps, as one unbatched number.

    A `cond` or `switch` on it takes one branch for the whole batch. On a batched value
    it would compute them all.
    """
    return value


@batch_max.def_vmap
def _batch_max_rule(_size: int, _batched: Any, value: Array) -> tuple[Array, bool]:
    return batch_max(value.max(axis=0, initial=jnp.zeros((), value.dtype))), False


def select(condition: Bool[Array, ""], chosen: T, otherwise: T) -> T:
    """`jnp.where` over two pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)


def only_if(
    needed: Bool[Array, ""] | bool, compute: Callable[[], T], otherwise: T
) -> T:
    """`compute()` if needed. Under vmap it runs only when some member needs it."""
    if isinstance(needed, bool):
        return compute() if needed else otherwise
    needed, otherwise = varying_alike((needed, otherwise))
    return lax.cond(
        batch_max(needed),
        lambda: select(needed, compute(), otherwise),
        lambda: otherwise,
    )
