"""How refits are run: so many at a time, and on which devices."""

import collections
import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, PartitionSpec
from jaxtyping import PyTree
from tqdm.auto import tqdm

from .._contract.batching import batched
from .._contract.compiling import one_off_batches
from .._contract.status import is_traced
from .._numerics.eager import on_numpy
from .._numerics.sharding import replicated

P = ParamSpec("P")
T = TypeVar("T")


class Batching(NamedTuple):
    """The arguments of `batched`. Members that must not be traced go `in_turn`."""

    batch_size: int | None = None
    mesh: Mesh | None = None
    progress: bool = False
    in_turn: bool = False

    def map(self, function: Callable[..., Any], *members: PyTree) -> Any:
        """`function` of each member. Every device gets all the outputs, to pool them."""
        if self.in_turn:
            count, given = (
                len(jax.tree.leaves(members)[0]),
                jax.tree.map(on_numpy, members),
            )
            each = [
                function(*jax.tree.map(operator.itemgetter(i), given))
                for i in tqdm(range(count), disable=not self.progress)
            ]
            return joined(
                [jax.tree.map(lambda a: on_numpy(a)[None], one) for one in each]
            )
        many = batched(
            function, 0, self.batch_size, mesh=self.mesh, progress=self.progress
        )
        # Not with a batch size: each chunk of a large batch would pass for a small batch.
        with contextlib.nullcontext() if self.batch_size else one_off_batches():
            outputs = many(*members)
        return outputs if self.mesh is None else replicated(outputs, self.mesh)


def joined(batches: Sequence[T], order: Any = slice(None)) -> T:
    """Batches as one, in this `order`. Concrete ones are joined by NumPy, to compile nothing."""
    if is_traced(batches):
        return jax.tree.map(lambda *leaves: jnp.concatenate(leaves)[order], *batches)
    return jax.device_put(
        jax.tree.map(lambda *leaves: np.concatenate(leaves)[order], *batches)
    )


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
