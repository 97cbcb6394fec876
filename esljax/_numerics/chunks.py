"""A bound on memory, and work that fits the cache, under a plain vmap too."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
from jax.custom_batching import custom_vmap
from jax.extend.core import Jaxpr

from .derivatives import differentiated_as
from .floats import in_standard_arithmetic
from .jaxprs import largest_array
from .sharding import is_spread
from .tiling import on_cpu, tiled_vmap, uncopied_vmap

T = TypeVar("T")

_CPU_BUDGET, _DEVICE_BUDGET = 2**29, 2**32
# A member is taken to hold this many arrays the size of its largest at once.
_LIVE_ARRAYS = 4
# A backward pass keeps this many times as much.
_BACKWARD = 4


def affordable(member_bytes: int, copies: int = _LIVE_ARRAYS) -> int:
    """How many members fit the memory budget, given the largest array that each makes."""
    budget = _CPU_BUDGET if on_cpu() else _DEVICE_BUDGET
    return max(budget // (copies * max(member_bytes, 1)), 1)


def member_bytes(size: int, largest: int, largest_of_one: int) -> int:
    """From the largest arrays of `size` members and of one. A shared array counts for none."""
    return largest // size if largest > largest_of_one else 0


def member_shapes(members: Any, *batch: int) -> Any:
    """Those of one member, or of a batch of this size."""
    return jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(batch + a.shape[1:], jax.typeof(a).dtype),
        members,
    )


class Members(NamedTuple):
    """`size` calls of `function`. Each input is in `mapped` or `shared`, and None in the other."""

    function: Callable[..., Any]
    size: int
    mapped: list[Any]
    shared: list[Any]
    differentiated: bool
    one_core: bool = False

    def one(self, member: list[Any]) -> Any:
        return self.function(*eqx.combine(member, self.shared))

    def program(self, *batch: int) -> Jaxpr:
        """That of one member, or of a batch of this size."""
        function = jax.vmap(self.one) if batch else self.one
        return jax.make_jaxpr(function)(member_shapes(self.mapped, *batch)).jaxpr

    def affordable(self, wanted: int) -> int:
        """As many of those `wanted` as fit the memory budget at once."""
        wanted, own = min(wanted, self.size), largest_array(self.program())
        if self.differentiated:
            # A derivative may need a copy for each member of what the fits share.
            return min(wanted, affordable(_BACKWARD * own))
        if wanted <= affordable(own):
            return wanted
        each = member_bytes(wanted, largest_array(self.program(wanted)), own)
        return min(wanted, affordable(each))


ChunkSize = Callable[[Members], int]


def within_memory(members: Members, _mapped: Any = None) -> int:
    return members.affordable(members.size)


@in_standard_arithmetic
def over_chunks(
    function: Callable[..., T],
    chunk_size: ChunkSize,
    size: int,
    batched: Any,
    inputs: Any,
    differentiated: bool = False,
) -> T:
    """`function` of each of `size` members, whose inputs are those marked in `batched`."""
    mapped, shared = eqx.partition(list(inputs), list(batched))
    members = Members(function, size, mapped, shared, differentiated)
    # A loop over a sharded batch would gather it onto one device.
    chunk = size if size < 2 or is_spread(mapped) else chunk_size(members)
    return (tiled_vmap if differentiated else uncopied_vmap)(members.one, mapped, chunk)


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

    # A batching rule has no reverse mode, so derivatives go around it.
    return differentiated_as(batchable, function)


def vmap_in_chunks(
    function: Callable[..., T], chunk_size: ChunkSize, size: int, batched: Any
) -> Callable[..., T]:
    """The vmap of `function`, in chunks in the backward pass too."""

    def chunks(differentiated: bool, *inputs: Any) -> T:
        return over_chunks(function, chunk_size, size, batched, inputs, differentiated)

    return differentiated_as(*(functools.partial(chunks, d) for d in (False, True)))
