"""Which program a call gets, which depends on how much is known about its input.

Under `jit`, one program must be ready for anything. Concrete input gets a smaller one: the
quick route alone, at a padded size, and with little optimisation if that will do. A batch
under a bare `vmap` is concrete too.
"""

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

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
    shapes_of,
    without_derivatives,
)
from .._numerics.floats import standard_arithmetic
from .._numerics.jax_versions import OPTIONS_SURVIVE_DERIVATIVES
from .._numerics.jaxprs import mark_chunked
from .._numerics.sharding import is_spread, spans_processes
from .._numerics.tiling import on_cpu
from .concrete import Choice, alone, in_turn, over_queries, together
from .contexts import temporarily
from .padding import SMALL_ENTRIES, Padding, argument_axes
from .programs import (
    Form,
    Plan,
    Task,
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
# So few folds or resamples are not worth a program of their own.
_FEW_REFITS = 20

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


def is_plain(leaves: Leaves) -> bool:
    """Whether these are under no transform, and the user chose no device for them."""
    return is_untransformed(leaves) and not _is_placed(leaves)


def call(
    function: Callable[..., Any], plan: Plan, args: tuple[Any, ...], static: Any
) -> Any:
    """`function(*args, **static)`, compiled.

    If it has such keywords, it also gets its `routes`, and as `unpadded` the true length
    of each axis that may have been padded.
    """
    leaves, structure = jax.tree.flatten(args)
    task = Task(function, plan, tuple(static.items()), structure)
    with standard_arithmetic():
        if not is_plain(leaves):
            return _transformed(task, leaves)
        settings = _small_batch.get(), _usual_effort.get()
        choice = _chosen(task, shapes_of(leaves), 1, *settings)
        return (over_queries if choice.queries else alone)(choice, leaves)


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
            if not batch.levels:
                return alone(choice, batch.values)
            found, levels, structure = (
                in_turn(_chosen(task, shapes, 1, _small_batch.get()), batch)
                if _is_few_refits(task.plan, batch, shapes)
                else together(choice, batch)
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
    """Whether the program of a single fit will do, which the fit on all rows needs anyway."""
    if not (plan.partitioned and plan.chunk_size and on_cpu()):
        return False
    few = _small_batch.get() == _ONE_OFF_ENTRIES and batch.size <= _FEW_REFITS
    return few and max(map(math.prod, shapes)) <= SMALL_ENTRIES


@functools.lru_cache(maxsize=1024)
def _chosen(
    task: Task,
    shapes: tuple[Any, ...],
    n_members: int,
    small_batch: int,
    effort: int | None = None,
) -> Choice:
    plan, entries = task.plan, max([1, *map(math.prod, shapes)])
    small = entries <= min(SMALL_ENTRIES, small_batch // n_members)
    routes = Routes.QUICK if entries <= plan.quick_entries else Routes.BOTH
    screen = None
    if small and plan.screen:
        places = task.structure.unflatten(range(len(shapes)))
        routes, screen = Routes.SCREENED, plan.screen(*places)
    padding = Padding()
    if small and plan.padded:
        task, padding = _padded(task, shapes)
    if plan.light and small and entries <= _LIGHT_ENTRIES:
        behind = padding.most_entries(shapes) > _LIGHT_PADDED
        behind |= plan.tight and entries > _BRIEF_ENTRIES
        effort = int(behind and n_members == 1)
    many_small = plan.partitioned and n_members > 1 and entries <= _LIGHT_ENTRIES
    gram_bound = not small and (plan.gram_bound or many_small)
    form = Form(routes, tuple(padding.lengths), (), effort, gram_bound)
    queries = _queries(task, shapes) if plan.searches and not small else None
    return Choice(task, form, padding, screen, queries)


def _abstract(task: Task, shapes: tuple[Any, ...]) -> Any:
    return task.structure.unflatten(jax.ShapeDtypeStruct(s, bool) for s in shapes)


def _queries(task: Task, shapes: tuple[Any, ...]) -> Level:
    axes = argument_axes(task.function, _abstract(task, shapes))
    mapped = tuple(any(name == "m" for _, name in own.names) for own in axes)
    return Level(shapes[mapped.index(True)][0], mapped)


def _padded(task: Task, shapes: tuple[Any, ...]) -> tuple[Task, Padding]:
    args = _abstract(task, shapes)
    padding = Padding.of(task.function, args, task.plan.padded)
    if not task.plan.weighted or args[-1] is not None:
        return task, padding
    # Padded rows need weights, and so a weighted fit shares the program.
    weighted = task._replace(structure=jax.tree.structure((*args[:-1], 0)))
    return weighted, padding._replace(adds_weights=True)


def _is_placed(values: Leaves) -> bool:
    """Whether the user chose devices, which a detour through the host would lose."""
    for leaf in values:
        if type(leaf) is not np.ndarray and getattr(leaf, "committed", False):
            return True
    return not jax.sharding.get_abstract_mesh().empty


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


def _sketched(task: Task, leaves: Leaves) -> Any:
    choice = _chosen(task, shapes_of(leaves), _sketching.value, _small_batch.get())
    form, padding = choice.form, choice.padding
    leaves = padding.padded(leaves, traced=True)
    with _sketching(0):
        member = member_for(choice.task, form, leaves)
        found = member.jitted(leaves)
        if task.plan.chunk_size:
            mark_chunked(member.jitted.trace(leaves).jaxpr)
    return member.tree(padding.trimmed(found, member.outputs.get("axes"), jnp.asarray))
