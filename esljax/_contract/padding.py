"""Small data padded to a few sizes, so that nearby sizes share a compiled program.

Which axes are padded is read from the shapes in the annotations: "n" is the training rows,
"m" the query rows and "p" the columns. A padded row has no weight, and a padded column is
zero. A class that needs other values lists its fields in `_padding`.
"""

import functools
import inspect
import math
import typing
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from .._numerics.aligned import aligned_zeros, constant
from .._numerics.eager import Leaves
from .._numerics.jax_versions import compiler_options
from .kinds import is_ours
from .status import Result

# Each axis that is padded, and by how much.
Change = tuple[tuple[int, int], ...]

# Up to this many entries and rows, a copy costs little beside the call itself.
SMALL_ENTRIES, _MOST_ROWS = 2**17, 2**13
# Padding adds an eighth, or as many entries and rows as cost next to nothing.
_FREE_ENTRIES, _FREE_ROWS = 2**12, 2**8
FREE_COLUMNS, _FEWEST_ROWS, _FEWEST_COLUMNS = 16, 32, 8
# XLA copies this many entries in less time than it takes to align them.
_COPIED_ENTRIES = 2**11


class Axes(NamedTuple):
    """The names of a leaf's axes, counted from its end so that a batch moves none.

    `mode` is "zero", "edge", or "index" for an ordering that must stay one.
    """

    names: tuple[tuple[int, str], ...] = ()
    mode: str = "zero"


def axes_of(
    value: Any, annotation: Any, lead: int = 0, mode: str = "zero"
) -> list[Axes]:
    """The `Axes` of each leaf. `lead` counts axes before those that are annotated."""
    children, _ = jax.tree.flatten_with_path(value, lambda x: x is not value)
    if children and children[0][1] is value:
        return [Axes(_placed(_dimensions(annotation), np.ndim(value) - lead), mode)]
    kind: Any = type(value)
    fields, modes = _fields(kind), getattr(kind, "_padding", {})
    # A stack of results, such as the steps of a path, shows its axes in its status.
    lead = np.ndim(value.status) if isinstance(value, Result) else lead
    parts = (
        typing.get_args(annotation) if typing.get_origin(annotation) is tuple else ()
    )
    found = []
    for (key,), child in children:
        name = getattr(key, "name", None)
        own = fields.get(name) if _dimensions(fields.get(name)) else annotation
        own = parts[key.idx] if parts and ... not in parts else own
        found += axes_of(child, own, lead, modes.get(name, mode))
    return found


def argument_axes(function: Callable[..., Any], args: Any) -> list[Axes]:
    """`axes_of` the positional arguments."""
    pairs = zip(args, inspect.signature(function).parameters.values(), strict=False)
    return [own for arg, p in pairs for own in axes_of(arg, p.annotation)]


@functools.cache
def _fields(cls: type) -> dict[Any, Any]:
    """Only the library's own annotations follow its names for axes.

    A saved format fixes a field's annotation. Where that names no axes, `_shapes` does.
    """
    own = filter(is_ours, reversed(cls.__mro__))
    return {
        name: kind for c in own for name, kind in inspect.get_annotations(c).items()
    } | getattr(cls, "_shapes", {})


def _dimensions(annotation: Any) -> list[str]:
    if hasattr(annotation, "dim_str"):
        return annotation.dim_str.split()
    if typing.get_origin(annotation) is tuple:
        return []
    return next(filter(None, map(_dimensions, typing.get_args(annotation))), [])


def _placed(dimensions: list[str], ndim: int) -> tuple[tuple[int, str], ...]:
    variable = [i for i, name in enumerate(dimensions) if name[0] in "*."]
    if ndim < len(dimensions) - len(variable):
        return ()
    return tuple(
        (i - (ndim if variable and i < variable[0] else len(dimensions)), name)
        for i, name in enumerate(dimensions)
        if i not in variable
    )


class Padding(NamedTuple):
    """The true `lengths` of the axes, the `extra` for each, and the leaves that change."""

    lengths: dict[str, np.ndarray] = {}
    extra: dict[str, int] = {}
    changes: tuple[tuple[int, Change, str], ...] = ()
    adds_weights: bool = False

    @classmethod
    def of(cls, function: Callable[..., Any], args: Any, names: str) -> "Padding":
        axes, known, width = argument_axes(function, args), {}, 1
        for own, leaf in zip(axes, jax.tree.leaves(args), strict=True):
            for axis, name in own.names:
                known[name] = leaf.shape[axis]
                if name in ("n", "m"):
                    width = max(width, leaf.size // max(leaf.shape[axis], 1))
        lengths = {name: known[name] for name in names.split() if known.get(name)}
        padded = known | _padded_lengths(lengths, width)
        if "n" in known and "p" in known:
            # Wide data have solvers of their own, so they must stay wide, and tall data tall.
            longer, shorter = ("p", "n") if known["p"] > known["n"] else ("n", "p")
            if padded[shorter] >= padded[longer]:
                padded[shorter] = known[shorter]
        extra = {name: padded[name] - length for name, length in lengths.items()}
        changes = ((i, _change(own, extra), own.mode) for i, own in enumerate(axes))
        arrays = {name: constant(n, np.int32) for name, n in lengths.items()}
        return cls(arrays, extra, tuple(c for c in changes if c[1]))

    def padded(self, leaves: list[Any], traced: bool = False) -> list[Any]:
        """The leaves, any added weights, and the true lengths.

        If `traced`, only the leaves' shapes count.
        """
        leaves = leaves.copy()
        for i, change, mode in self.changes:
            leaves[i] = (_pad_traced if traced else _pad)(leaves[i], change, mode)
        if self.adds_weights:
            X = leaves[0]
            dtype = jax.dtypes.canonicalize_dtype(X.dtype)
            weights = _unit_weights if traced else _unit_weights_on_device
            leaves.append(weights(X.shape[-2], self.extra["n"], dtype))
        return [*leaves, *self.lengths.values()]

    def most_entries(self, shapes: Sequence[tuple[int, ...]]) -> int:
        """Those of the largest leaf that is padded."""
        padded = (_layout(shapes[i], change)[0] for i, change, _ in self.changes)
        return max(map(math.prod, padded), default=0)

    def trimmed(self, leaves: list[Any], axes: Any, as_array: Any) -> list[Any]:
        if not self.changes:
            return leaves
        changes = _changes(tuple(axes), tuple(self.extra.items()))
        pairs = zip(leaves, changes, strict=True)
        return [
            _trim(as_array(leaf), change) if change else leaf for leaf, change in pairs
        ]

    def trim_on_device(self, axes: Any, shapes: Any) -> Callable[[Leaves], Leaves]:
        """Several times as fast as through NumPy, but it compiles for each shape."""
        changes = _changes(tuple(axes), tuple(self.extra.items()))
        return _trimming(tuple(changes), shapes)


def with_rows_alike(results: Sequence[Any]) -> list[Any]:
    """Results that keep their training rows, each padded to the most that any has."""
    pairs = [
        list(zip(jax.tree.leaves(r), axes_of(r, None), strict=True)) for r in results
    ]
    counts = [
        max(
            (a.shape[i] for a, axes in own for i, name in axes.names if name == "n"),
            default=0,
        )
        for own in pairs
    ]

    def padded(leaf: Any, axes: Axes, extra: int) -> Any:
        change = _change(axes, {"n": extra})
        return _pad(leaf, change, axes.mode) if change else leaf

    return [
        jax.tree.unflatten(
            jax.tree.structure(result), [padded(*pair, max(counts) - n) for pair in own]
        )
        for result, own, n in zip(results, pairs, counts, strict=True)
    ]


def _padded_lengths(lengths: dict[str, int], width: int) -> dict[str, int]:
    """The lengths to compile for, given the entries in the widest row."""
    padded = dict(lengths)
    rows = max(lengths.get("n", 1), lengths.get("m", 1))
    if rows > _MOST_ROWS:
        return padded
    if "p" in lengths:
        free = min(FREE_COLUMNS, 2 * _FREE_ENTRIES // _rounded_up(rows, _FREE_ROWS))
        padded["p"] = _rounded_up(lengths["p"], free, _FEWEST_COLUMNS)
    free = min(_FREE_ROWS, _FREE_ENTRIES // max(width, padded.get("p", 1)))
    for name in lengths.keys() - {"p"}:
        # One row is `model(x)`, whose shape never varies.
        if lengths[name] > 1:
            padded[name] = _rounded_up(lengths[name], free, _FEWEST_ROWS)
    return padded


def _rounded_up(length: int, free: int, least: int = 1) -> int:
    """Up to a multiple of a power of two, which is at most an eighth of `length`, or `free`."""
    slack = max(length // 8, min(free, max(2 * length - 1, least)), 1)
    step = 1 << (slack.bit_length() - 1)
    return -(-length // step) * step


def _change(axes: Axes, extra: dict[str, int]) -> Change:
    # A summary's "q" terms follow the columns.
    amounts = ((axis, extra.get("p" if n == "q" else n, 0)) for axis, n in axes.names)
    return tuple((axis, amount) for axis, amount in amounts if amount)


@functools.lru_cache(maxsize=1024)
def _changes(axes: tuple[Axes, ...], extra: tuple[Any, ...]) -> list[Change]:
    return [_change(own, dict(extra)) for own in axes]


@functools.lru_cache(maxsize=256)
def _trimming(each: tuple[Change, ...], _shapes: Any) -> Callable[[Leaves], Leaves]:
    """The shapes are in the key, so that the cache bounds what is kept compiled."""
    changes = {i: change for i, change in enumerate(each) if change}

    @functools.partial(jax.jit, compiler_options=compiler_options(0))
    def trim(*leaves: Any) -> Leaves:
        return [*map(_trim, leaves, changes.values())]

    def trimmed(given: Leaves) -> Leaves:
        leaves = given.copy()
        for i, leaf in zip(changes, trim(*[given[i] for i in changes]), strict=True):
            leaves[i] = leaf
        return leaves

    return trimmed if changes else list


@functools.lru_cache(maxsize=1024)
def _layout(shape: tuple[int, ...], change: Change) -> tuple[Any, Any]:
    """The padded shape, and the place of the given entries in it."""
    grown = list(shape)
    for axis, amount in change:
        grown[axis] += amount
    return tuple(grown), tuple(map(slice, shape))


def _unit_weights(n_rows: int, extra: int, dtype: np.dtype) -> np.ndarray:
    """Ones, but for the last `extra` rows."""
    return (np.arange(n_rows) < n_rows - extra).astype(dtype)


@functools.lru_cache(maxsize=32)
def _unit_weights_on_device(n_rows: int, extra: int, dtype: np.dtype) -> jax.Array:
    """Calls share them, since each array that is sent costs a tiny fit 3% of its time."""
    return jax.device_put(_unit_weights(n_rows, extra, dtype))


def _pad(leaf: Any, change: Change, mode: str) -> np.ndarray:
    given = np.asarray(leaf)
    shape, place = _layout(given.shape, change)
    padded = (np.zeros if given.size <= _COPIED_ENTRIES else aligned_zeros)(
        shape, given.dtype
    )
    if mode != "zero":
        ((axis, _),) = change
        last = given.take([-1], axis)
        padded[...] = np.arange(padded.shape[-1]) if mode == "index" else last
    padded[place] = given
    return padded


def _pad_traced(leaf: Any, change: Change, _mode: str) -> jax.Array:
    """It keeps the dependence on `leaf`, for a vmap to see."""
    sizes = zip(_layout(leaf.shape, change)[0], leaf.shape, strict=True)
    zero = np.zeros((), jax.typeof(leaf).dtype)
    return lax.pad(leaf, zero, [(0, new - old, 0) for new, old in sizes])


def _trim(leaf: Any, change: Change) -> Any:
    kept = [slice(None)] * leaf.ndim
    for axis, amount in change:
        kept[axis] = slice(-amount)
    return leaf[tuple(kept)]
