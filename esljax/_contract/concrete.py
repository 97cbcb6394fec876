"""Running concrete input, alone or as the batch behind a bare `vmap`.

The host pads it, tries the quick route, and sends only what needs care along the other.
NumPy pads and trims, since each eager JAX operation would compile for each shape.
"""

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from .._numerics.aligned import readable
from .._numerics.chunks import affordable
from .._numerics.eager import Batch, Leaves, Level, on_numpy, shapes_of
from .._numerics.floats import standard_arithmetic
from .._numerics.threads import Parts, in_threads, usable_threads
from .._numerics.tiling import on_cpu
from .arrays import cast
from .padding import Padding
from .programs import (
    Form,
    Program,
    Screen,
    Task,
    chunk_for,
    program_for,
    threads_for_batch,
)
from .routes import NEEDS_CARE, Routes

T = TypeVar("T")

# Up to this many members take the careful route in turn, by the program of a single fit.
_FEW_MEMBERS = 64
# A thread prepares the training rows for itself, which costs as much as a few hundred queries.
_LEAST_QUERIES = 512

# A result's leaves, how the enclosing vmaps map them, and its structure.
Outputs = tuple[Leaves, tuple[Level, ...], Any]


def _nothing() -> None:
    return None


@dataclasses.dataclass
class Choice:
    """How concrete input of some shapes is run. Input that fails the `screen` takes both routes.

    `queries` marks the leaves that a large search may cut into parts.
    """

    task: Task
    form: Form
    padding: Padding
    screen: Screen | None
    queries: Level | None = None
    # Looking these up takes a tenth of a tiny fit. They are weak, so their caches can drop them.
    _program: Any = _nothing
    _trim: Any = _nothing

    def program(self, padded: Leaves) -> Program:
        if (found := self._program()) is None:
            found = program_for(self.task, self.form, padded)
            self._program = weakref.ref(found)
        found.mark_used()
        return found

    def trimmed(self, program: Program, found: Leaves) -> Leaves:
        if (trim := self._trim()) is not None:
            return trim(found)
        axes, padding = program.outputs.get("axes"), self.padding
        # There are too many row counts for a program each.
        if program.outputs["by_row"] or not (self.task.plan.brief and padding.changes):
            return padding.trimmed(found, axes, np.asarray)
        trim = padding.trim_on_device(axes, shapes_of(found))
        self._trim = weakref.ref(trim)
        return trim(found)


def alone(choice: Choice, leaves: Leaves) -> Any:
    """The result of one call."""
    return _one_member(choice, leaves, _as_tree)


def _as_tree(program: Program, found: Leaves) -> Any:
    return program.tree(_on_device(found))


def _one_member(
    choice: Choice, leaves: Leaves, finish: Callable[[Program, Leaves], T]
) -> T:
    padded = choice.padding.padded(leaves)
    # Screened input is small, and its calls are too brief for even this check.
    padded = padded if choice.screen else [*map(readable, padded)]
    if choice.screen is None or choice.screen(leaves):
        program = choice.program(padded)
        found = program.jitted(padded)
        # The host does its part while the program runs, and only then waits for the status.
        result = finish(program, choice.trimmed(program, found))
        place = program.outputs.get("status")
        settled = choice.form.routes is Routes.BOTH or place is None
        if settled or np.asarray(found[place]).item() != NEEDS_CARE:
            return result
    program = program_for(choice.task, choice.form._replace(routes=Routes.BOTH), padded)
    return finish(program, choice.trimmed(program, program.jitted(padded)))


def over_queries(choice: Choice, leaves: Leaves) -> Any:
    """`alone`. On a CPU, much of a search keeps to one core, so each takes queries of its own."""
    queries = choice.queries
    assert queries is not None
    pairs = zip(leaves, queries.mapped, strict=True)
    # Each thread makes its own copies of the training rows.
    room = affordable(
        max(leaf.nbytes for leaf, own in pairs if not own and np.ndim(leaf))
    )
    n_threads = usable_threads(min(queries.size // _LEAST_QUERIES, room))
    if n_threads < 2 or not on_cpu():
        return alone(choice, leaves)
    parts = Parts.of(queries, leaves, queries.size, n_threads)
    return _as_tree(*_in_parts(choice.task, choice.form, parts))


def _in_parts(task: Task, form: Form, parts: Parts) -> tuple[Program, Leaves]:
    parts = parts.on_host()
    chosen = program_for(task, form._replace(one_core=parts.fill_cores), parts.at(0))
    return chosen, parts.map(chosen.compiled(parts.at(0)))


def side_by_side(task: Task, form: Form, calls: Sequence[Leaves]) -> list[Any]:
    """The results of calls with the same shapes, each from its own thread, on the host."""
    with standard_arithmetic():
        program = program_for(task, form, calls[0])
        compiled = program.compiled(calls[0])
    found = in_threads(lambda i: compiled(calls[i]), range(len(calls)), len(calls))
    return [*map(program.tree, found)]


def in_turn(choice: Choice, batch: Batch) -> Outputs:
    """By the program of a single fit, which `choice` is for."""
    on_host = batch._replace(values=[on_numpy(_as_compiled(x)) for x in batch.values])
    members = map(on_host.members, np.ndindex(batch.shape))
    each = [_one_member(choice, member, lambda *pair: pair) for member in members]
    found = [
        np.reshape([*map(np.asarray, leaves)], batch.shape + leaves[0].shape)
        for leaves in zip(*(leaves for _, leaves in each), strict=True)
    ]
    levels = tuple(Level(n, (True,) * len(found)) for n, _ in batch.levels)
    return jax.device_put(found), levels, each[0][0].outputs["structure"]


def together(choice: Choice, batch: Batch) -> Outputs:
    """By a program that holds the vmaps."""
    task, padding = choice.task, choice.padding
    values = padding.padded(batch.values)
    shared = (False,) * (len(values) - len(batch.values))
    levels = tuple(Level(size, mapped + shared) for size, mapped in batch.levels)
    form = choice.form._replace(levels=levels)
    careful = form._replace(routes=Routes.BOTH)
    if choice.screen and not choice.screen([*map(_as_compiled, batch.values)]):
        form = careful
    padded = Batch(values, levels)
    program, found = _over_cores(task, form, padded)
    outputs = program.outputs
    if form.routes is not Routes.BOTH and "status" in outputs:
        doubtful = np.asarray(found[outputs["status"]]) == NEEDS_CARE
        if doubtful.any():
            found = _with_care(task, careful, padded, found, doubtful)
    found = _on_device(padding.trimmed(found, outputs.get("axes"), np.asarray))
    pairs = zip(batch.levels, outputs["levels"], strict=True)
    mapped = tuple(own._replace(size=given.size) for given, own in pairs)
    return found, mapped, outputs["structure"]


def _as_compiled(leaf: Any) -> Any:
    """A vmap leaves NumPy's float64 as it is, and the program would see it rounded."""
    return cast(leaf, jax.typeof(leaf).dtype) if isinstance(leaf, np.ndarray) else leaf


def _on_device(leaves: Leaves) -> Leaves:
    if np.ndarray not in map(type, leaves):
        return leaves
    moved = iter(jax.device_put([x for x in leaves if type(x) is np.ndarray]))
    return [next(moved) if type(x) is np.ndarray else x for x in leaves]


def _over_cores(task: Task, form: Form, batch: Batch) -> tuple[Program, Leaves]:
    if task.plan.chunk_size and on_cpu():
        *inner, outer = batch.levels
        # A program's own loop over chunks, of its innermost vmap, takes two more kernels to compile
        # for each output. The host's loop compiles nothing, but runs up to 60% longer.
        host_loops = form.effort is not None and not inner
        largest = chunk_for(task, form, batch.values) if host_loops else outer.size
        n_threads = threads_for_batch(task, form, batch.values, largest)
        parts = Parts.of(outer, batch.values, largest, n_threads)
        if parts.size < outer.size:
            levels = (*inner, outer._replace(size=parts.size))
            return _in_parts(task, form._replace(levels=levels), parts)
    chosen = program_for(task, form, batch.values)
    return chosen, chosen.jitted([*map(readable, batch.values)])


def _with_care(
    task: Task, form: Form, batch: Batch, found: Leaves, doubtful: np.ndarray
) -> Leaves:
    """`found`, with the `doubtful` members fitted again by both routes."""

    def refit(levels: tuple[Level, ...], values: Leaves) -> Leaves:
        return program_for(task, form._replace(levels=levels), values).jitted(values)

    places = np.argwhere(doubtful)
    # The count is rounded up, so that another batch can reuse the program.
    count = 1 << (len(places) - 1).bit_length()
    groups: list[np.ndarray]
    levels: tuple[Level, ...]
    if len(places) <= _FEW_MEMBERS:
        groups, levels = list(places), ()
    elif 2 * count <= batch.size:
        mapped = tuple(
            map(any, zip(*(level.mapped for level in batch.levels), strict=True))
        )
        groups = [np.resize(places, (count, places.shape[1])).T]
        levels = (Level(count, mapped),)
    else:
        return refit(batch.levels, batch.values)
    merged = [np.array(leaf) for leaf in found]
    for index in map(tuple, groups):
        for leaf, part in zip(merged, refit(levels, batch.members(index)), strict=True):
            leaf[index] = part
    return merged
