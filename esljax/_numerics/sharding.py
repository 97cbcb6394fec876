"""Arrays spread over devices. Solvers are written as if for one."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from .jax_versions import varying_axes

T = TypeVar("T")


def partitioned(function: Callable[..., T], *args: Any, like_rows_of: Any = None) -> T:
    """`function(*args)`, with the compiler choosing how to divide the work.

    Under explicit mesh axes every product over rows would have to name its output's
    sharding. The result is replicated, or has its rows placed `like_rows_of` an array.
    """
    args = varying_alike(args)
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*args)
    like = () if like_rows_of is None else jax.typeof(like_rows_of).sharding.spec
    spec = PartitionSpec(*tuple(like)[:1])
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, out_sharding=spec)(*args)


def varying_alike(tree: T) -> T:
    """Inside `shard_map`, every leaf marked as varying between devices if any is.

    The branches of a `cond` and the ends of a loop must agree on that, and would not if
    one came from shared rows and the other from a device's own response.
    """
    own = list(map(varying_axes, jax.tree.leaves(tree)))
    if not (union := frozenset().union(*own)):
        return tree
    return jax.tree.map(
        lambda leaf: lax.pcast(leaf, tuple(union - varying_axes(leaf)), to="varying"),
        tree,
    )


def varying_like(tree: T, compute: Callable[[], Any]) -> T:
    """`tree`, marked as varying wherever the result of `compute` does.

    Inside `shard_map`, a gradient in a shared value would be summed over the devices.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree
    return varying_alike((tree, compute()))[0]


def is_spread(tree: PyTree) -> bool:
    """Whether arrays are on a mesh of several devices, and not inside `shard_map`."""
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree)]
    return any(
        mesh.shape[name] > 1
        for mesh in (jax.sharding.get_abstract_mesh(), *meshes)
        for name in (*mesh.auto_axes, *mesh.explicit_axes)
    )


def row_shards(n_rows: int) -> int:
    """How many equal blocks of rows to keep apart, in case each is on its own device."""
    return math.gcd(n_rows, jax.device_count())


def spans_processes(*values: Any) -> bool:
    """Whether part of a concrete array is held by another process."""
    return jax.process_count() > 1 and any(
        isinstance(leaf, jax.Array)
        and not isinstance(leaf, jax.core.Tracer)
        and not leaf.is_fully_addressable
        for leaf in jax.tree.leaves(values)
    )


def in_this_process(values: Any) -> Any:
    """`values`, with any parts that other processes hold. All of them must call it."""
    if not spans_processes(values):
        return values
    return multihost_utils.process_allgather(values, tiled=True)


def over_devices(many: Callable[[PyTree], T], members: PyTree, mesh: Mesh) -> T:
    """Give each device its own share of a batch, to solve with no communication."""
    count = len(jax.tree.leaves(members)[0])
    divided = PartitionSpec(mesh.axis_names)
    if extra := -count % mesh.size:
        padded = np.minimum(np.arange(count + extra), count - 1)
        members = _select(members, padded)
    members = jax.device_put(members, NamedSharding(mesh, divided))
    # Members are independent, so there is nothing for the check of varying axes to find.
    outputs = jax.shard_map(
        many, mesh=mesh, in_specs=divided, out_specs=divided, check_vma=False
    )(members)
    if not extra:
        return outputs
    # The compiler would otherwise try to divide a batch that does not divide.
    return replicated(_select(outputs, slice(count)), mesh)


def _select(batch: T, members: Any) -> T:
    return partitioned(lambda tree: jax.tree.map(lambda a: a[members], tree), batch)


def replicated(tree: T, mesh: Mesh) -> T:
    """A whole copy on each device."""
    # Inside jit, device_put would leave automatic axes to the compiler.
    place = jax.reshard if mesh.explicit_axes else jax.lax.with_sharding_constraint
    return place(tree, NamedSharding(mesh, PartitionSpec()))
