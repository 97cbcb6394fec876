"""The jitted forms of a function, kept in a bounded cache."""

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from .._numerics.aligned import readable
from .._numerics.chunks import Members, in_chunks, over_chunks, vmap_in_chunks
from .._numerics.eager import Leaves, Level, over_levels, shapes_of
from .._numerics.jax_versions import SVD_HOLDS_A_THREAD, compiler_options
from .._numerics.jaxprs import has_svd, n_equations
from .._numerics.program_cache import Cached, ProgramCache
from .._numerics.sharding import partitioned
from .._numerics.threads import in_pool, threads_for
from .padding import axes_of
from .routes import Routes
from .status import Result

# A program that may be differentiated is taken to grow this many times.
_WITH_DERIVATIVES = 3
# A function that is not light spends at least this many times as long on each entry.
_HEAVY_WORK = 32

Screen = Callable[[Leaves], bool]


class Plan(NamedTuple):
    """How a function may be compiled.

    `padded` names the axes that may be padded. A `light` function does so little for each entry
    that small input need not be optimised, unless it is so `tight` that it would then fall
    behind scikit-learn. A `brief` one trims its results on the device. On large input, a
    `gram_bound` one spends its time on products of matrices, as any batch of small fits does.

    Up to `quick_entries` in an array, the quick route is tried alone. Small arguments that pass a
    `screen` get a program that checks nothing. The screen is made once, from arguments that hold
    each leaf's place. A batch is worked through in chunks, whose `chunk_size` may depend on
    which arguments are mapped. The result of a `partitioned` function is replicated over any
    mesh. The last argument of a `weighted` one is the rows' weights or None, and its first is X.
    One that `searches` the training rows gives a row of every output for each query.
    """

    padded: str = ""
    light: bool = True
    quick_entries: float = 0
    brief: bool = False
    tight: bool = False
    gram_bound: bool = False
    chunk_size: Callable[[Members, Any], int] | None = None
    partitioned: bool = False
    screen: Callable[..., Screen] | None = None
    weighted: bool = False
    searches: bool = False


class Task(NamedTuple):
    """A call, less its arrays. `structure` is that of its positional arguments."""

    function: Callable[..., Any]
    plan: Plan
    static: tuple[tuple[str, Hashable], ...]
    structure: Any


class Form(NamedTuple):
    """One of the programs for a task.

    `unpadded` names the true lengths that follow the leaves of the arguments. `levels` are
    the vmaps that it holds, or None if it must be ready for any transform. It may then
    still hold the `innermost` vmap. It has `one_core` if each core runs its own part of the data.
    """

    routes: Routes = Routes.BOTH
    unpadded: tuple[str, ...] = ()
    levels: tuple[Level, ...] | None = None
    effort: int | None = None
    gram_bound: bool = False
    staged: bool = False
    innermost: Level | None = None
    one_core: bool = False

    @property
    def is_long_part(self) -> bool:
        """Whether one call does all of a core's work. Otherwise the host may loop over chunks."""
        return self.one_core and self.effort is None


class Program(Cached):
    """A jitted function of leaves, with what was learned of its outputs by tracing it."""

    def __init__(
        self, name: str, body: Callable[..., Leaves], options: dict[str, Any] | None
    ) -> None:
        # `jitted` must not refer to `self`, or dropping a program would not free it.
        self.outputs: dict[str, Any] = {}
        function: Any = functools.partial(body, self.outputs)
        function.__name__ = name
        self.jitted = jax.jit(function, compiler_options=options)
        self._latest: tuple[Any, Any] = None, None

    def compiled(self, leaves: Leaves) -> Callable[[Leaves], Leaves]:
        """For other threads, which lack the caller's settings and so would trace it anew."""
        traced, (jaxpr, compiled) = self.jitted.trace(leaves), self._latest
        # A new one would spend a millisecond on its first calls.
        if traced.jaxpr is not jaxpr:
            compiled = traced.lower().compile()
            self._latest = traced.jaxpr, compiled
        return lambda leaves: compiled([*map(readable, leaves)])

    @property
    def n_equations(self) -> int:
        return self.outputs.get("n_equations", 0)

    def tree(self, found: Leaves) -> Any:
        return self.outputs["structure"].unflatten(found)


_cache: ProgramCache[Program] = ProgramCache()


def program_for(task: Task, form: Form, leaves: Leaves) -> Program:
    def make() -> Program:
        concrete = form.levels is not None
        options = compiler_options(
            form.effort, concrete, form.gram_bound, form.one_core
        )
        body = _whole_in_pool if form.is_long_part else _whole
        return Program(_name(task), functools.partial(body, task, form), options)

    return _cache.get((task, form), shapes_of(leaves), make)


def member_for(task: Task, form: Form, leaves: Leaves) -> Program:
    """The program for one member. Every form is built around it, so it is traced once."""
    key = task, form.routes, form.unpadded

    def make() -> Program:
        return Program(_name(task), functools.partial(_member, *key), None)

    return _cache.get(key, shapes_of(leaves), make)


def _members(task: Task, form: Form, leaves: Leaves) -> Members:
    """Those of the form's outermost vmap."""
    assert form.levels is not None
    *inner, (size, mapped) = form.levels

    def plain(leaves: Leaves) -> Leaves:
        return member_for(task, form, leaves).jitted(leaves)

    each: Any = plain
    for level in inner:
        each = jax.vmap(each, (level.axes,))
    parts = eqx.partition(leaves, list(mapped))
    return Members(lambda *leaves: each(list(leaves)), size, *parts, False)


def chunk_for(task: Task, form: Form, leaves: Leaves) -> int:
    """How many members of the form's only vmap its program would take at once."""
    outputs = program_for(task, form, leaves).outputs
    if "chunk" not in outputs:
        outputs["chunk"] = _chunk_size(task, form, _members(task, form, leaves))
    return outputs["chunk"]


def threads_for_batch(task: Task, form: Form, leaves: Leaves, chunk: int) -> int:
    """How many should share the form's outermost vmap."""
    outputs = program_for(task, form, leaves).outputs
    if "threads" not in outputs:
        members = _members(task, form, leaves)
        size, entries = members.size, sum(map(np.size, jax.tree.leaves(members.mapped)))
        # Each thread has its own working memory, so more are started only if all of it fits.
        if not task.plan.light and members.affordable(size) == size:
            entries *= _HEAVY_WORK
        waits = SVD_HOLDS_A_THREAD and has_svd(members.program())
        outputs["threads"] = 1 if waits else threads_for(entries, size, size // chunk)
    return outputs["threads"]


def _chunk_size(task: Task, form: Form, members: Members) -> int:
    assert task.plan.chunk_size is not None
    mapped = task.structure.unflatten(members.mapped[: task.structure.num_leaves])
    # Where the host loops over chunks, it has chosen their size already.
    return task.plan.chunk_size(members._replace(one_core=form.is_long_part), mapped)


def _name(task: Task) -> str:
    return getattr(dict(task.static).get("body", task.function), "__name__", "fit")


def _member(
    task: Task,
    routes: Routes,
    unpadded: tuple[str, ...],
    outputs: dict[str, Any],
    leaves: Leaves,
) -> Leaves:
    count, signature = task.structure.num_leaves, inspect.signature(task.function)
    known = {
        "routes": routes,
        "unpadded": dict(zip(unpadded, leaves[count:], strict=True)),
    }
    wanted = {name: known[name] for name in known if name in signature.parameters}
    args = task.structure.unflatten(leaves[:count])
    result = task.function(*args, **dict(task.static), **wanted)
    found, outputs["structure"] = jax.tree.flatten(result)
    if isinstance(result, Result):
        outputs["status"] = [leaf is result.status for leaf in found].index(True)
    if unpadded:
        outputs["axes"] = axes_of(result, signature.return_annotation)
    names = {name for axes in outputs.get("axes", ()) for _, name in axes.names}
    outputs["by_row"] = bool(names & {"m", "n"})
    return found


def _whole_in_pool(
    task: Task, form: Form, outputs: dict[str, Any], leaves: Leaves
) -> Leaves:
    return in_pool(functools.partial(_whole, task, form, outputs), leaves)


def _whole(task: Task, form: Form, outputs: dict[str, Any], leaves: Leaves) -> Leaves:
    plan, chunk_size = task.plan, functools.partial(_chunk_size, task, form)

    def plain(*leaves: Any) -> Leaves:
        member = member_for(task, form, list(leaves))
        found = member.jitted(list(leaves))
        outputs.update(member.outputs)
        if not form.staged:
            own = n_equations(member.jitted.trace(list(leaves)).jaxpr)
            outputs["n_equations"] = own * (
                _WITH_DERIVATIVES if form.levels is None else 1
            )
        return found

    if form.innermost is not None:
        return vmap_in_chunks(plain, chunk_size, *form.innermost)(*leaves)
    if form.levels is None:
        each = in_chunks(plain, chunk_size) if plan.chunk_size else plain
        return partitioned(each, *leaves) if plan.partitioned else each(*leaves)
    if not (plan.chunk_size and form.levels):
        found, outputs["levels"] = over_levels(lambda x: plain(*x), leaves, form.levels)
        return found
    (size, mapped), *outer = form.levels
    chunks: Any = functools.partial(over_chunks, plain, chunk_size, size, mapped)
    for level in outer:
        chunks = jax.vmap(chunks, (level.axes,))
    found = chunks(leaves)
    outputs["levels"] = [Level(n, (True,) * len(found)) for n, _ in form.levels]
    return found
