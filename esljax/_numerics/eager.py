"""The values behind a call that is not being staged into a larger program.

Outside `jit`, a `vmap` only wraps concrete arrays. A batching rule is handed those arrays,
so through one they can be taken out, worked on by the host, and put back.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.core import Tracer
from jax.custom_batching import custom_vmap

from .jax_versions import current_trace

Leaves = list[Any]


class Level(NamedTuple):
    """One vmap: how many members it has, and which leaves it maps."""

    size: int
    mapped: tuple[bool, ...]

    @property
    def axes(self) -> list[int | None]:
        return [0 if mapped else None for mapped in self.mapped]


with jax.core.eval_context():
    _NO_TRANSFORM = current_trace()


def is_staging() -> bool:
    """Whether operations are being recorded, as under `jit`, `scan` and `shard_map`."""
    config: Any = jax.config
    if config.jax_disable_jit or jax.sharding.get_abstract_mesh().manual_axes:
        return True
    return current_trace() is not _NO_TRANSFORM and isinstance(_nothing(), Tracer)


def is_untransformed(leaves: Leaves) -> bool:
    """Whether a call on these is a plain one, under no transform at all."""
    config: Any = jax.config
    plain = current_trace() is _NO_TRANSFORM and not config.jax_disable_jit
    return plain and not _tracers(leaves)


@jax.jit
def _nothing() -> bool:
    return False


class Batch(NamedTuple):
    """Concrete `values`, whose first axes are those of the vmaps that map them.

    `levels` runs from the innermost vmap outward, and `tracers` has one from each.
    """

    values: Leaves
    levels: tuple[Level, ...] = ()
    tracers: tuple[Any, ...] = ()

    @classmethod
    def behind(cls, leaves: Leaves) -> "Batch | None":
        """None if a leaf is traced by anything but vmap. No derivative may be pending."""
        batch = cls(leaves)
        while _tracers(batch.values):
            if (found := _unwrap(batch.values)) is None:
                return None
            level, inner = found
            tracer = batch.values[level.mapped.index(True)]
            batch = cls(inner, (*batch.levels, level), (*batch.tracers, tracer))
        return batch

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(level.size for level in reversed(self.levels))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def members(self, index: tuple[Any, ...]) -> Leaves:
        """Each leaf at these places in `shape`. A leaf that no vmap maps stays whole."""
        flags = [level.mapped for level in reversed(self.levels)]
        places = (
            tuple(i for i, mapped in zip(index, flags, strict=True) if mapped[k])
            for k in range(len(self.values))
        )
        pairs = zip(self.values, places, strict=True)
        return [leaf[place] if place else leaf for leaf, place in pairs]

    def wrapped(self, outputs: Leaves, levels: tuple[Level, ...]) -> Leaves:
        """`outputs`, which are mapped as `levels` says, for the enclosing vmaps to carry on."""
        for level, tracer in zip(levels[::-1], self.tracers[::-1], strict=True):
            outputs = _wrap(outputs, level.mapped, tracer)
        return outputs


def _tracers(leaves: Leaves) -> Leaves:
    return [x for x in leaves if type(x) is not np.ndarray and isinstance(x, Tracer)]


def is_differentiated(leaves: Leaves) -> bool:
    """Whether a derivative is being taken in any leaf. The call must not be staging."""
    if not (tracers := _tracers(leaves)):
        return False
    seen = []
    watch = jax.custom_jvp(lambda _: ())

    @watch.defjvp
    def rule(*_: Any) -> tuple[Any, Any]:
        seen.append(True)
        return (), ()

    watch(tracers)
    return bool(seen)


class _Reached(Exception):
    """Ends a probe at its first rule, before anything can be recorded."""


def innermost_vmap(leaves: Leaves) -> Batch | None:
    """What a vmap holds, if it is the first transform to reach these leaves."""
    if not isinstance(current_trace(), _vmap_trace()):
        return None

    def reached(by_vmap: bool, *_: Any) -> Any:
        raise _Reached(by_vmap)

    watch = jax.custom_jvp(lambda _: ())
    watch.defjvp(functools.partial(reached, False))
    probe = custom_vmap(watch)
    probe.def_vmap(functools.partial(reached, True))
    try:
        probe(_tracers(leaves))
    except _Reached as rule:
        if rule.args[0] and (found := _unwrap(leaves)):
            level, inner = found
            return Batch(inner, (level,), (leaves[level.mapped.index(True)],))
    return None


@functools.cache
def _vmap_trace() -> type:
    found = []
    jax.vmap(lambda: found.append(type(current_trace())), axis_size=1)()
    return found[0]


def shapes_of(leaves: Leaves) -> tuple[tuple[int, ...], ...]:
    return tuple([getattr(leaf, "shape", ()) for leaf in leaves])


def on_numpy(leaf: Any) -> Any:
    """As NumPy's array, whose slices compile nothing. A random key has no such form."""
    if not isinstance(leaf, jax.Array) or isinstance(leaf, Tracer):
        return leaf
    is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return leaf if is_key else np.asarray(leaf)


def without_derivatives(leaves: Leaves) -> Leaves:
    return [lax.stop_gradient(x) if isinstance(x, Tracer) else x for x in leaves]


@functools.lru_cache(maxsize=256)
def _unfilled(types: tuple[Any, ...]) -> Callable[..., Leaves]:
    """A function with outputs of these shapes and dtypes. It is kept, so that its trace is too."""
    return lambda *_: [lax.empty(shape, dtype) for shape, dtype in types]


def _unwrap(leaves: Leaves) -> tuple[Level, Leaves] | None:
    """What the innermost vmap that maps any of these holds, with its axis first."""
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tracer)]
    mapped, inner, sizes = [False] * len(leaves), list(leaves), []

    def rule(size: int, batched: Any, *values: Any) -> tuple[Any, Any]:
        sizes.append(size)
        for i, is_mapped, value in zip(places, batched, values, strict=True):
            mapped[i], inner[i] = is_mapped, value
        return [], []

    look = custom_vmap(_unfilled(()))
    look.def_vmap(rule)
    look(*(leaves[i] for i in places))
    return (Level(sizes[0], tuple(mapped)), inner) if sizes else None


def _wrap(outputs: Leaves, mapped: tuple[bool, ...], tracer: Any) -> Leaves:
    chosen = [leaf for leaf, keep in zip(outputs, mapped, strict=True) if keep]
    types = map(jax.typeof, chosen)
    # Only the shapes of one member are read from this function. Its rule gives the values.
    put = custom_vmap(_unfilled(tuple((own.shape[1:], own.dtype) for own in types)))
    put.def_vmap(lambda *_: (chosen, [True] * len(chosen)))
    members = iter(put(tracer))
    return [next(members) if m else x for x, m in zip(outputs, mapped, strict=True)]


def over_levels(
    function: Callable[[Leaves], Leaves], leaves: Leaves, levels: tuple[Level, ...]
) -> tuple[Leaves, tuple[Level, ...]]:
    """`function` under these vmaps, and how they map its outputs. A shared one stays so."""
    if not levels:
        return function(leaves), ()
    *inside, (size, mapped) = levels
    found = []

    def member(leaves: Leaves) -> None:
        outputs, inner = over_levels(function, leaves, tuple(inside))
        # A mapped input makes sure that this vmap is the one to be unwrapped.
        own = leaves[mapped.index(True)]
        unwrapped = _unwrap([own, *outputs])
        assert unwrapped is not None
        level, values = unwrapped
        found.append((values[1:], (*inner, Level(size, level.mapped[1:]))))

    jax.vmap(member, (levels[-1].axes,))(leaves)
    return found[0]
