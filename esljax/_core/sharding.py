"""Arrays spread over devices. Solvers are written as if for one."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

T = TypeVar("T")


def partitioned(function: Callable[..., T], *args: Any, like_rows_of: Any = None) -> T:
    """`function(*args)`, with the compiler choosing how to divide the work.

    Under explicit mesh axes every product over rows would have to name its output's
    sharding. The result is replicated, or has its rows placed `like_rows_of` an array.
    """
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*args)
    rows = (
        ()
        if like_rows_of is None
        else tuple(jax.typeof(like_rows_of).sharding.spec)[:1]
    )
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, out_sharding=PartitionSpec(*rows))(
            *args
        )


def over_devices(many: Callable[[PyTree], T], members: PyTree, mesh: Mesh) -> T:
    """Give each device its own share of a batch, to solve with no communication."""
    count = len(jax.tree.leaves(members)[0])
    divided = PartitionSpec(mesh.axis_names)
    if extra := -count % mesh.size:
        padded = np.minimum(np.arange(count + extra), count - 1)
        members = partitioned(
            lambda tree: jax.tree.map(lambda leaf: leaf[padded], tree), members
        )
    members = jax.device_put(members, NamedSharding(mesh, divided))
    # Members are independent, so there is nothing for the check of varying axes to find.
    outputs = jax.shard_map(
        many, mesh=mesh, in_specs=divided, out_specs=divided, check_vma=False
    )(members)
    if not extra:
        return outputs
    return partitioned(
        lambda tree: jax.tree.map(lambda leaf: leaf[:count], tree), outputs
    )
