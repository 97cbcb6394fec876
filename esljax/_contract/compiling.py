"""Which program a call gets, which depends on how much is known about its input.

Under `jit`, one program must be ready for anything. Concrete input gets a smaller one: the
quick route alone, at a padded size, and with little optimisation if that will do. A batch
under a bare `vmap` is concrete too.
"""

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from .._numerics.eager import (
    Batch,
    Leaves,
    Level,
    innermost_vmap,
    is_differentiated,
    is_staging,
    is_untransformed,
    on_numpy,
    shapes_of,
    without_derivatives,
)
from .._numerics.floats import standard_arithmetic
from .._numerics.jax_versions import OPTIONS_SURVIVE_DERIVATIVES
from .._numerics.sharding import is_spread, spans_processes
from .._numerics.threads import Parts
from .._numerics.tiling import on_cpu
from .arrays import cast
from .padding import SMALL_ENTRIES, Padding
from .programs import (
    Form,
    Plan,
    Program,
    Screen,
    Task,
    chunk_for,
    member_for,
    program_for,
)
from .routes import NEEDS_CARE, Routes

# Up to this many entries, a fit that is not optimised still keeps up with scikit-learn's.
_LIGHT_ENTRIES, _BRIEF_ENTRIES = 2**13, 2**8
# Padding may add to them, up to this many in all.
_LIGHT_PADDED = 10_000
# A batch that is run once may have this many entries before optimising it would pay.
_ONE_OFF_ENTRIES = 2**21
# Up to this many members take the careful route in turn, by the program of a single fit.
_FEW_MEMBERS = 64
# So few folds or resamples are not worth a program of their own.
_FEW_REFITS = 20

# A result's leaves, how the enclosing vmaps map them, and its structure.
_Outputs = tuple[Leaves, tuple[Level, ...], Any]


class _Choice(NamedTuple):
    """How concrete input of some shapes is run. Input that fails the `screen` takes both routes."""

    form: Form
    padding: Padding
    screen: Screen | None


_small_batch = contextvars.ContextVar("small_batch", default=SMALL_ENTRIES)
_usual_effort = contextvars.ContextVar[int | None]("usual_effort", default=None)
# While sketching, the number of members that the real call will have. JAX keys its caches on
# this, so a user's own jit never keeps a sketch.
_sketching = jax.make_user_context(0)


def program(padded: str = "", **options: Any) -> Callable[[Any], Any]:
    """`jax.jit` at full precision, under a `Plan`. Keyword arguments are static."""
    plan = Plan(padded, **options)

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def compiled(*args: Any, **static: Hashable) -> Any:
            return call(function, plan, args, static)

        return compiled

    return decorate


@contextlib.contextmanager
def temporarily(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def one_off_batches() -> contextlib.AbstractContextManager[None]:
    """Inside, larger batches than usual count as small, as suits folds and resamples."""
    return temporarily(_small_batch, _ONE_OFF_ENTRIES)


def several_shapes() -> contextlib.AbstractContextManager[None]:
    """Inside, large input is optimised less, as suits a job that compiles for each of its sizes."""
    return temporarily(_usual_effort, 1)


def sketch(function: Callable[..., Any], *args: Any, n_members: int = 1) -> ClosedJaxpr:
    """A program to be read and never run.

    It reuses what a concrete batch of `n_members` would trace anyway.
    """
    with _sketching(_sketching.value or (0 if is_staging() else max(n_members, 1))):
        return jax.make_jaxpr(function)(*args)


def is_eager() -> bool:
    """Whether a call gets the program for concrete input, or a sketch of that."""
    return bool(_sketching.value) or not is_staging()


@standard_arithmetic()
def call(
    function: Callable[..., Any], plan: Plan, args: tuple[Any, ...], static: Any
) -> Any:
    """`function(*args, **static)`, compiled.

    If it has such keywords, it also gets its `routes`, and as `unpadded` the true length
    of each axis that may have been padded.
    """
    leaves, structure = jax.tree.flatten(args)
    task = Task(function, plan, tuple(static.items()), structure)
    if not is_untransformed(leaves) or _is_placed(leaves):
        return _transformed(task, leaves)
    choice = _chosen(
        task, shapes_of(leaves), 1, _small_batch.get(), _usual_effort.get()
    )
    chosen, found = _trimmed(task, choice, Batch(leaves))
    return chosen.tree(_on_device(found))


def _transformed(task: Task, leaves: Leaves) -> Any:
    """`call` under a transform, or on devices that the user chose."""
    if is_staging():
        if _sketching.value:
            return _sketched(task, leaves)
        return _as_given(task, Form(staged=True), leaves)
    differentiated = is_differentiated(leaves)
    batch = Batch.behind(without_derivatives(leaves) if differentiated else leaves)
    if batch is None or not batch.size or spans_processes(batch.values):
        return _as_given(task, Form(), leaves)
    shapes = shapes_of(leaves)
    if not (differentiated or _is_placed(batch.values)):
        choice = _chosen(
            task, shapes, batch.size, _small_batch.get(), _usual_effort.get()
        )
        # Inside a vmap, JAX would compile even a call on plain arrays anew, and dispatch slowly.
        with jax.core.eval_context():
            found, levels, structure = (
                _in_turn(task, batch)
                if _is_few_refits(task.plan, batch, shapes)
                else _on_host(task, choice, batch)
            )
        return jax.tree.unflatten(structure, batch.wrapped(found, levels))
    form = _chosen(task, shapes, batch.size, _small_batch.get()).form
    effort = form.effort
    if differentiated:
        effort = 0 if effort is not None and OPTIONS_SURVIVE_DERIVATIVES else None
    if form.routes is not Routes.BOTH and task.plan.quick_entries:
        result = _as_given(task, Form(Routes.QUICK, effort=effort), leaves)
        statuses = Batch.behind(without_derivatives([result.status]))
        if statuses is not None and NEEDS_CARE not in np.asarray(statuses.values[0]):
            return result
    return _as_given(task, Form(effort=effort), leaves)


def _is_few_refits(plan: Plan, batch: Batch, shapes: tuple[Any, ...]) -> bool:
    if not (batch.levels and plan.partitioned and plan.chunk_size and on_cpu()):
        return False
    few = _small_batch.get() == _ONE_OFF_ENTRIES and batch.size <= _FEW_REFITS
    return few and max(map(math.prod, shapes)) <= SMALL_ENTRIES


def _in_turn(task: Task, batch: Batch) -> _Outputs:
    """By the program of a single fit, which the fit on all rows needs anyway."""
    on_host = batch._replace(values=[on_numpy(_as_compiled(x)) for x in batch.values])
    members = [*map(on_host.members, np.ndindex(batch.shape))]
    choice = _chosen(task, shapes_of(members[0]), 1, _small_batch.get())
    each = [_trimmed(task, choice, Batch(member)) for member in members]
    found = [
        np.reshape([*map(np.asarray, leaves)], batch.shape + leaves[0].shape)
        for leaves in zip(*(leaves for _, leaves in each), strict=True)
    ]
    structure = each[0][0].outputs["structure"]
    levels = tuple(Level(n, (True,) * len(found)) for n, _ in batch.levels)
    return jax.device_put(found), levels, structure


def _passes(screen: Screen, batch: Batch) -> bool:
    # A vmap leaves NumPy's float64 as it is, and the program would see it rounded.
    return screen([*map(_as_compiled, batch.values)] if batch.levels else batch.values)


def _as_compiled(leaf: Any) -> Any:
    return cast(leaf, jax.typeof(leaf).dtype) if isinstance(leaf, np.ndarray) else leaf


@functools.lru_cache(maxsize=1024)
def _chosen(
    task: Task,
    shapes: tuple[Any, ...],
    n_members: int,
    small_batch: int,
    effort: int | None = None,
) -> _Choice:
    plan, entries = task.plan, max([1, *map(math.prod, shapes)])
    small = entries <= min(SMALL_ENTRIES, small_batch // n_members)
    padding = Padding()
    if small and plan.padded:
        blank = [jax.ShapeDtypeStruct(shape, bool) for shape in shapes]
        padding = Padding.of(
            task.function, task.structure.unflatten(blank), plan.padded
        )
    routes = Routes.QUICK if entries <= plan.quick_entries else Routes.BOTH
    screen = None
    if small and plan.screen:
        places = task.structure.unflatten(range(len(shapes)))
        routes, screen = Routes.SCREENED, plan.screen(*places)
    if plan.light and small and entries <= _LIGHT_ENTRIES:
        behind = padding.most_entries(shapes) > _LIGHT_PADDED
        behind |= plan.tight and entries > _BRIEF_ENTRIES
        effort = int(behind and n_members == 1)
    many_small = plan.partitioned and n_members > 1 and entries <= _LIGHT_ENTRIES
    gram_bound = not small and (plan.gram_bound or many_small)
    form = Form(routes, tuple(padding.lengths), (), effort, gram_bound)
    return _Choice(form, padding, screen)


def _is_placed(values: Leaves) -> bool:
    """Whether the user chose devices, which a detour through the host would lose."""
    committed = any(getattr(leaf, "committed", False) for leaf in values)
    return committed or not jax.sharding.get_abstract_mesh().empty


def _as_given(task: Task, form: Form, leaves: Leaves) -> Any:
    batch = innermost_vmap(leaves) if task.plan.chunk_size else None
    if batch is None or not _is_large(batch, leaves):
        chosen = program_for(task, form, leaves)
        return chosen.tree(chosen.jitted(leaves))
    # Left to JAX, the derivative of this vmap would take all its members at once.
    chosen = program_for(task, form._replace(innermost=batch.levels[0]), batch.values)
    found = chosen.jitted(batch.values)
    return chosen.tree(batch.wrapped(found, (Level(batch.size, (True,) * len(found)),)))


def _is_large(batch: Batch, member: Leaves) -> bool:
    if is_spread(batch.values) or jax.sharding.get_abstract_mesh().manual_axes:
        return False
    return batch.size * sum(map(np.size, member)) > _ONE_OFF_ENTRIES


def _trimmed(task: Task, choice: _Choice, batch: Batch) -> tuple[Program, Leaves]:
    """NumPy pads and trims, since each eager JAX operation would compile for each shape."""
    form, padding, screen = choice
    if screen and not _passes(screen, batch):
        form = form._replace(routes=Routes.BOTH)
    if batch.levels:
        shared = (False,) * len(padding.lengths)
        levels = tuple(Level(size, mapped + shared) for size, mapped in batch.levels)
        form = form._replace(levels=levels)
    batch = Batch(padding.padded(batch.values), form.levels or ())
    chosen, found = _over_cores(task, form, batch)
    axes = chosen.outputs.get("axes")
    # There are too many row counts for a program each.
    on_device = task.plan.brief and not batch.levels and not chosen.outputs["by_row"]
    # That trim is queued before the wait for the status, which hides its cost.
    trimmed = padding.trimmed_on_device(found, axes) if on_device else None
    if form.routes is not Routes.BOTH and "status" in chosen.outputs:
        status = np.asarray(found[chosen.outputs["status"]])
        if np.count_nonzero(status) and (doubtful := status == NEEDS_CARE).any():
            careful = form._replace(routes=Routes.BOTH)
            found, trimmed = _with_care(task, careful, batch, found, doubtful), None
    return chosen, trimmed or padding.trimmed(found, axes, np.asarray)


def _on_device(leaves: Leaves) -> Leaves:
    if not (on_host := [leaf for leaf in leaves if type(leaf) is np.ndarray]):
        return leaves
    moved = iter(jax.device_put(on_host))
    return [next(moved) if type(x) is np.ndarray else x for x in leaves]


def _on_host(task: Task, choice: _Choice, batch: Batch) -> _Outputs:
    chosen, found = _trimmed(task, choice, batch)
    pairs = zip(batch.levels, chosen.outputs["levels"], strict=True)
    levels = tuple(own._replace(size=given.size) for given, own in pairs)
    return _on_device(found), levels, chosen.outputs["structure"]


def _over_cores(task: Task, form: Form, batch: Batch) -> tuple[Program, Leaves]:
    if batch.levels and task.plan.chunk_size and on_cpu():
        *inner, outer = batch.levels
        # A program's own loop over chunks, of its innermost vmap, takes two more kernels to compile
        # for each output. The host's loop compiles nothing, but runs up to 60% longer.
        host_loops = form.effort is not None and not inner
        largest = chunk_for(task, form, batch.values) if host_loops else outer.size
        if (parts := Parts.of(outer, batch.values, largest)).size < outer.size:
            parts = parts.on_host()
            levels = (*inner, outer._replace(size=parts.size))
            form = form._replace(levels=levels, one_core=parts.fill_cores)
            chosen = program_for(task, form, parts.at(0))
            return chosen, parts.map(chosen.jitted.lower(parts.at(0)).compile())
    chosen = program_for(task, form, batch.values)
    return chosen, chosen.jitted(batch.values)


def _with_care(
    task: Task, form: Form, batch: Batch, found: Leaves, doubtful: np.ndarray
) -> Leaves:
    """`found`, with the `doubtful` members fitted again by both routes."""

    def refit(levels: tuple[Level, ...], values: Leaves) -> Leaves:
        return program_for(task, form._replace(levels=levels), values).jitted(values)

    if not batch.levels:
        return refit((), batch.values)
    places = np.argwhere(doubtful)
    # The count is rounded up, so that another batch can reuse the program.
    count = 1 << (len(places) - 1).bit_length()
    if len(places) <= _FEW_MEMBERS:
        groups, levels = list(places), ()
    elif 2 * count <= batch.size:
        mapped = tuple(
            map(any, zip(*(level.mapped for level in batch.levels), strict=True))
        )
        groups = [np.resize(places, (count, places.shape[1])).T]
        levels = (Level(count, mapped),)  # type: ignore[assignment]
    else:
        return refit(batch.levels, batch.values)
    merged = [np.array(leaf) for leaf in found]
    for index in map(tuple, groups):
        for leaf, part in zip(merged, refit(levels, batch.members(index)), strict=True):
            leaf[index] = part
    return merged


def _sketched(task: Task, leaves: Leaves) -> Any:
    form, padding, _ = _chosen(
        task, shapes_of(leaves), _sketching.value, _small_batch.get()
    )
    leaves = padding.padded(leaves, traced=True)
    with _sketching(0):
        member = member_for(task, form, leaves)
        found = member.jitted(leaves)
    return member.tree(padding.trimmed(found, member.outputs.get("axes"), jnp.asarray))
