"""How refits are run: so many at a time, and on which devices."""

import collections
import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import equinox as eqx
import jax
from jax.sharding import AxisType, Mesh, PartitionSpec
from jaxtyping import PyTree

from .._contract.batching import batched
from .._contract.compiling import one_off_batches
from .._numerics.eager import on_numpy
from .._numerics.sharding import replicated

P = ParamSpec("P")
T = TypeVar("T")


class Batching(NamedTuple):
    """The arguments of `batched`."""

    batch_size: int | None = None
    mesh: Mesh | None = None
    progress: bool = False

    def map(self, function: Callable[..., Any], *members: PyTree) -> Any:
        """`function` of each member. Every device gets all the outputs, to pool them."""
        many = batched(
            function, 0, self.batch_size, mesh=self.mesh, progress=self.progress
        )
        # Small chunks of a large batch would each pass for small.
        with contextlib.nullcontext() if self.batch_size else one_off_batches():
            outputs = many(*members)
        return outputs if self.mesh is None else replicated(outputs, self.mesh)


def takes_mesh(assess: Callable[P, T]) -> Callable[P, T]:
    """Refits close over their data, which `shard_map` allows only off explicit axes."""

    @functools.wraps(assess)
    def wrapped(*args: Any, **options: Any) -> Any:
        if not isinstance(mesh := options.get("mesh"), Mesh):
            return assess(*args, **options)
        inputs = [*map(_unplaced, args)], _unplaced(options)
        arrays, rest = eqx.partition(inputs, lambda leaf: isinstance(leaf, jax.Array))

        def call(mesh: Mesh, arrays: PyTree) -> T:
            args, options = eqx.combine(arrays, rest)
            return assess(*args, **options | {"mesh": mesh})

        if not jax.sharding.get_abstract_mesh().explicit_axes:
            return call(mesh, arrays)
        automatic = mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))
        return jax.sharding.auto_axes(
            functools.partial(call, automatic), out_sharding=PartitionSpec()
        )(arrays)

    return wrapped


def _unplaced(value: Any) -> Any:
    """Concrete arrays as NumPy's. A dict keeps its order, which a grid's axes follow."""
    if isinstance(value, dict):
        return collections.OrderedDict({k: _unplaced(v) for k, v in value.items()})
    return on_numpy(value)
