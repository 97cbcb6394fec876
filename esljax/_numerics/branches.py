"""Branches that stay lazy under vmap."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool

from .jaxprs import largest_array
from .sharding import is_spread, varying_alike
from .tiling import tile_size

T = TypeVar("T")

# A GPU runs some factorisations one member at a time, so few go along with one in need.
_MOST_AT_ONCE = 32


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
    # XLA branches on this integer, and would need one more kernel to keep the boolean too.
    index = needed.astype(jnp.int32)
    return lax.cond(
        batch_max(needed),
        lambda: select(index.astype(bool), compute(), otherwise),
        lambda: otherwise,
    )


def only_where(needed: Bool[Array, ""], compute: Callable[[], T], otherwise: T) -> T:
    """`only_if` with no derivatives, where a batch computes just the members in need.

    They go a few at a time, so an untaken branch reserves memory for only those few.
    """
    program, shapes = jax.make_jaxpr(compute, return_shape=True)()

    def single(needed: Array, inputs: list[Array], otherwise: T) -> T:
        def computed() -> T:
            found = jax.core.eval_jaxpr(program.jaxpr, inputs)
            return jax.tree.unflatten(jax.tree.structure(shapes), found)

        return only_if(needed, computed, otherwise)

    chosen = custom_vmap(single)

    @chosen.def_vmap
    def batch_rule(size: int, batched: Any, *args: Any) -> tuple[T, Any]:
        group = min(_MOST_AT_ONCE, tile_size(largest_array(program.jaxpr)))
        mapped, shared = eqx.partition(list(args), list(batched))
        each = jax.vmap(lambda member: single(*eqx.combine(member, shared)))
        if size <= group or not batched[0] or is_spread(mapped):
            found = each(mapped)
        else:
            start = jax.vmap(lambda m: eqx.combine(m, shared)[2])(mapped)
            found = in_groups(each, mapped, args[0], start, group)
        return found, jax.tree.map(lambda _: True, found)

    return chosen(*lax.stop_gradient((needed, program.consts, otherwise)))


def in_groups(
    each: Callable[[Any], T], members: Any, needed: Array, start: T, group: int
) -> T:
    """`start`, with the members in need recomputed by `each`, `group` at a time."""

    def advance(state: tuple[Array, T]) -> tuple[Array, T]:
        needed, found = state
        _, some = lax.top_k(needed.astype(jnp.float32), group)
        part = each(jax.tree.map(lambda leaf: leaf[some], members))
        found = jax.tree.map(lambda old, new: old.at[some].set(new), found, part)
        return needed.at[some].set(False), found

    first = varying_alike((needed, start))
    return lax.while_loop(lambda state: state[0].any(), advance, first)[1]
