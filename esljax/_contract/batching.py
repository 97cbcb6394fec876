"""`jax.vmap` in bounded memory."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PyTree
from tqdm.auto import tqdm

from .._numerics.chunks import affordable, member_bytes, member_shapes
from .._numerics.eager import is_staging
from .._numerics.jaxprs import largest_array, largest_unchunked
from .._numerics.sharding import is_spread, over_devices
from .._numerics.tiling import n_bytes, on_cpu, tiled_vmap
from .arrays import as_array, is_whole, unshared, working_dtype
from .compiling import sketch
from .resolution import warn_if_members_collapsed
from .settings import size, switch
from .status import is_traced

# A large chunk on the host is a multiple of this, so that a fit can cut it into equal parts.
_ROUND_CHUNK = 240
# Padding and a few more columns make an array up to this many times a member's input.
_GROWTH = 4


def batched(
    fn: Callable[..., Any],
    in_axes: Any = 0,
    batch_size: int | None = None,
    *,
    mesh: Mesh | None = None,
    progress: bool = False,
) -> Callable[..., Any]:
    """Like `jax.vmap(fn, in_axes)`, but working through `batch_size` members at a time.

    As with `jax.vmap`, keyword arguments are mapped over their first axis; fix others
    with `functools.partial`. The default `batch_size` keeps working memory near 0.5 GB
    on a CPU and 4 GB on a GPU, in the backward pass too. With a `mesh`, each device takes
    an equal share of the members, `batch_size` at a time. `progress` shows a bar, and
    works only without a mesh and outside `jit`, `vmap` and `grad`.

    >>> alphas = jnp.logspace(-2, 2, 1000)
    >>> esl.batched(esl.ridge, in_axes=None, batch_size=256)(X, y, alpha=alphas).coef.shape
    (1000, 3)
    """
    if batch_size is not None:
        batch_size = size("batch_size", batch_size)
    progress = switch("progress", progress)
    if mesh is not None and not isinstance(mesh, Mesh):
        raise ValueError(f"mesh must come from jax.make_mesh, not be {mesh!r}.")

    # Tracing `fn` to find its memory takes milliseconds, which a quick batch feels.
    sizes: dict[Hashable, int] = {}

    def default_size(one: Any, members: PyTree, shared: PyTree, on_host: bool) -> int:
        signature = _signature(members, shared) if on_host else None
        if signature is None:
            return _affordable(one, members, on_host, progress)
        if signature not in sizes:
            sizes[signature] = _affordable(one, members, on_host, progress)
        return sizes[signature]

    @functools.wraps(fn, updated=())
    def batched_fn(*args: Any, **kwargs: Any) -> Any:
        members, shared = _separate(in_axes, args, kwargs)
        _warn_of_rounding(members)

        def one(member: PyTree) -> Any:
            args, kwargs = eqx.combine(member, jax.tree.map(unshared, shared))
            return fn(*args, **kwargs)

        count = len(jax.tree.leaves(members)[0])
        on_host = mesh is None and not (is_traced(members) or is_staging())
        chunk = batch_size or default_size(one, members, shared, on_host)
        chunk = min(chunk, max(count, 1))
        if on_host:
            # A loop on the host leaves `fn` untraced, so a new lambda compiles nothing.
            outputs = _host_loop(jax.vmap(one), members, chunk, progress)
            if outputs is not None:
                return outputs
        if progress:
            raise ValueError(
                "progress=True works only without a mesh, outside jit, vmap and grad."
            )
        many = functools.partial(tiled_vmap, one, size=chunk)
        return many(members) if mesh is None else over_devices(many, members, mesh)

    return batched_fn


def _separate(
    in_axes: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[PyTree, PyTree]:
    """The mapped leaves, with their batch axis first, and the others."""
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    if isinstance(in_axes, tuple) and len(in_axes) != len(args):
        raise ValueError(
            f"in_axes has {len(in_axes)} entries, for {len(args)} positional arguments."
        )

    def mapped(axis: int | None, part: PyTree) -> PyTree:
        return jax.tree.map(
            lambda leaf: None if axis is None else _batch_first(leaf, axis), part
        )

    def shared(axis: int | None, part: PyTree) -> PyTree:
        return part if axis is None else jax.tree.map(lambda _: None, part)

    axes, inputs = (in_axes, 0), (args, kwargs)
    members = jax.tree.map(mapped, axes, inputs, is_leaf=lambda axis: axis is None)
    lengths = {len(leaf) for leaf in jax.tree.leaves(members)}
    if len(lengths) != 1:
        raise ValueError(
            f"The mapped arguments must share one batch size, but have {sorted(lengths) or 'none'}."
        )
    others = jax.tree.map(shared, axes, inputs, is_leaf=lambda axis: axis is None)
    return members, others


def _signature(members: PyTree, shared: PyTree) -> Hashable:
    """What sets the memory of a call, or None unless all its arguments are concrete arrays."""
    leaves, structure = jax.tree.flatten((members, shared))
    if is_traced(leaves) or not all(map(eqx.is_array, leaves)):
        return None
    return structure, is_spread(members), *((x.shape, x.dtype) for x in leaves)


def _batch_first(leaf: Any, axis: int) -> Any:
    if not eqx.is_array(leaf) or not -leaf.ndim <= axis < leaf.ndim:
        raise ValueError(
            f"Cannot map axis {axis} of a {type(leaf).__name__} of shape {np.shape(leaf)}. "
            "Give it in_axes=None or, for a keyword, fix it with functools.partial."
        )
    if np.ma.is_masked(leaf):
        # NaN is bad input to the member that holds it, unless its row has no weight.
        leaf = leaf.astype(np.result_type(leaf, 1.0)).filled(np.nan)
    leaf = as_array("A mapped argument", leaf) if isinstance(leaf, np.ndarray) else leaf
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "iu" and not is_whole(leaf):
        raise ValueError(
            f"A mapped {leaf.dtype} array would wrap around in "
            f"{jax.dtypes.canonicalize_dtype(leaf.dtype)}. Convert it to floats, or enable x64."
        )
    first = axis % leaf.ndim
    others = (a for a in range(leaf.ndim) if a != first)
    return leaf.transpose(first, *others) if first else leaf


def _warn_of_rounding(members: PyTree) -> None:
    """A mapped array is narrowed to float32 before any fit can look at it."""
    args, kwargs = members
    weight = kwargs.get("sample_weight")
    live = weight != 0 if isinstance(weight, np.ndarray) else None
    named = {f"argument {i}": value for i, value in enumerate(args)} | kwargs
    named.pop("sample_weight", None)
    for name, value in named.items():
        for leaf in jax.tree.leaves(value):
            if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "if":
                warn_if_members_collapsed(name, leaf, working_dtype(leaf), live)


def _host_loop(
    many: Callable[[PyTree], Any], members: PyTree, chunk: int, progress: bool
) -> Any:
    """The joined outputs, or None if `many` turns out to close over traced values."""
    count = len(jax.tree.leaves(members)[0])
    if count <= chunk and not progress:
        return many(members)
    even = math.ceil(count / math.ceil(count / chunk))
    step = _ROUND_CHUNK if even > 4 * _ROUND_CHUNK else 1
    chunk = min(math.ceil(even / step) * step, chunk)
    members, parts = jax.tree.map(_viewed, members), []
    with tqdm(total=count, disable=not progress) as bar:
        for done in range(0, count, chunk):
            # The last chunk overlaps the one before, so that all have one shape.
            start = min(done, count - chunk)
            part = many(jax.tree.map(functools.partial(_rows, start, chunk), members))
            if is_traced(part):
                return None
            fresh = start + chunk - done
            if fresh < chunk:
                unseen = functools.partial(_rows, done - start, fresh)
                part = jax.tree.map(unseen, jax.tree.map(_viewed, part))
            parts.append(jax.block_until_ready(part))
            bar.update(fresh)
    return jax.tree.map(_concatenated, *parts)


def _concatenated(*leaves: Any) -> Any:
    """By NumPy if it can be, since JAX would compile for each shape."""
    views = [*map(_viewed, leaves)]
    if all(isinstance(view, np.ndarray) for view in views):
        return jax.device_put(np.concatenate(views))
    return jnp.concatenate(leaves)


def _viewed(leaf: Any) -> Any:
    """On a CPU, NumPy's view of an array, whose slices copy nothing."""
    plain = isinstance(leaf, jax.Array) and not jnp.issubdtype(
        leaf.dtype, jax.dtypes.extended
    )
    return np.asarray(leaf) if plain and on_cpu() and not leaf.committed else leaf


def _rows(start: int, count: int, leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return leaf[start : start + count]
    return jax.lax.dynamic_slice_in_dim(leaf, start, count)


def _affordable(
    one: Callable[[PyTree], Any], members: PyTree, on_host: bool, progress: bool
) -> int:
    """How many members fit the budget, judged by the largest array that they make."""
    shapes = functools.partial(member_shapes, members)
    count = len(jax.tree.leaves(members)[0])
    program = sketch(one, shapes(), n_members=count)
    own, given = largest_array(program.jaxpr), n_bytes(shapes())
    size = affordable(own)
    if count <= size or not on_host or is_traced(program.consts):
        return size
    if on_cpu() and not (progress or is_spread(members)):
        # A fit takes a cacheful of members at a time, so it needs room only for its input.
        outside = largest_unchunked(program.jaxpr)
        size = max(size, min(affordable(given, 1), affordable(outside)))
    if own <= _GROWTH * given or count <= size:
        return size
    # With no derivative to keep room for, what the members share need not be counted.
    together = largest_array(
        sketch(jax.vmap(one), shapes(count), n_members=count).jaxpr
    )
    return max(size, affordable(member_bytes(count, together, own)))
