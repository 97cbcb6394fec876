"""A bound on memory, and work that fits the cache, under a plain vmap too."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
from jax.custom_batching import custom_vmap

from .derivatives import batched_like, jvp_of_moving
from .floats import standard_arithmetic
from .tiling import tiled_vmap

T = TypeVar("T")

# From the size of a batch, its mapped inputs and its shared ones; the rest are None.
ChunkSize = Callable[[int, list[Any], list[Any]], int]


@standard_arithmetic()
def over_chunks(
    function: Callable[..., T],
    chunk_size: ChunkSize,
    size: int,
    batched: Any,
    inputs: Any,
) -> T:
    """`function` of each of `size` members, whose inputs are those marked in `batched`."""
    mapped, shared = eqx.partition(list(inputs), list(batched))
    # A loop over a sharded batch would gather it onto one device.
    chunk = size if jax.device_count() > 1 else chunk_size(size, mapped, shared)
    return tiled_vmap(
        lambda member: function(*eqx.combine(member, shared)), mapped, chunk
    )


def in_chunks(function: Callable[..., T], chunk_size: ChunkSize) -> Callable[..., T]:
    """`function`, of which an enclosing vmap runs only some members at once.

    `function` closes over no traced value.
    """
    # Each rule below would otherwise trace the function anew.
    function = jax.jit(function)
    batchable = custom_vmap(function)

    @batchable.def_vmap
    def batch_rule(size: int, batched: Any, *inputs: Any) -> tuple[Any, Any]:
        out = over_chunks(function, chunk_size, size, batched, inputs)
        return out, jax.tree.map(lambda _: True, out)

    chunked = jax.custom_jvp(lambda *inputs: batched_like(inputs, batchable(*inputs)))

    # A batching rule has no reverse mode, so derivatives go around it.
    @functools.partial(chunked.defjvp, symbolic_zeros=True)
    def jvp_rule(primals: Any, tangents: Any) -> tuple[Any, Any]:
        out, tangent = jvp_of_moving(function, primals, tangents)
        return batched_like(primals, out), tangent

    return chunked
