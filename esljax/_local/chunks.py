"""A bound on memory that holds under a plain vmap too."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero

from .._core.linalg import full_precision
from .._core.tiling import tiled_vmap

T = TypeVar("T")


def in_chunks(function: Callable[..., T], chunk: int) -> Callable[..., T]:
    """`function`, of which an enclosing vmap runs at most `chunk` members at once.

    A smoother's tile is far larger than its data, so a batch of small ones would
    otherwise hold every member's tile together. `function` closes over no traced value.
    """
    # Each rule below would otherwise trace the function anew.
    function = jax.jit(function)
    batchable = custom_vmap(function)

    @batchable.def_vmap
    def batch_rule(size: int, batched: Any, *inputs: Any) -> tuple[Any, Any]:
        mapped, shared = eqx.partition(list(inputs), list(batched))
        # A loop over a sharded batch would gather it onto one device.
        step = size if jax.device_count() > 1 else chunk
        with full_precision():
            out = tiled_vmap(
                lambda member: function(*eqx.combine(member, shared)), mapped, step
            )
        return out, jax.tree.map(lambda _: True, out)

    chunked = jax.custom_jvp(lambda *inputs: batchable(*inputs))

    # A batching rule has no reverse mode, so derivatives go around it.
    @functools.partial(chunked.defjvp, symbolic_zeros=True)
    def jvp_rule(primals: Any, tangents: Any) -> tuple[Any, Any]:
        varies = jax.tree.map(lambda t: not isinstance(t, SymbolicZero), tangents)
        moving, fixed = eqx.partition(primals, varies)
        with full_precision():
            return jax.jvp(
                lambda part: function(*eqx.combine(part, fixed)),
                (moving,),
                (eqx.filter(tangents, varies),),
            )

    return chunked
