"""The contract of every fit, kept in one place.

A public fit checks its arguments and hands `run` a body, which sees only clean data.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from .._numerics.aligned import readable
from .._numerics.chunks import Members, within_memory
from .._numerics.eager import Leaves
from .._numerics.floats import all_finite, fill
from .._numerics.sums import shared_gram_batch
from .._numerics.tiling import n_bytes, on_cpu, tile_size
from .arrays import are_finite_on_host
from .compiling import call
from .concrete import side_by_side
from .data import clean
from .model import trainable, with_schema
from .padding import SMALL_ENTRIES
from .programs import Form, Plan, Screen, Task
from .routes import NEEDS_CARE, Routes
from .sample import Sample
from .settings import Setting
from .status import Result, ResultT, Status, flag, report, worst
from .tables.schema import NO_SCHEMA

# Members that share X take larger chunks, since work on X alone is redone per chunk.
_SHARED_DESIGN_FACTOR = 8
# With no kernel to divide among cores, a chunk can be small enough for one core's own cache.
# A closed form does not return to its rows, so it gains more from having fewer chunks.
_ITERATIVE_FACTOR, _CLOSED_FORM_FACTOR = 16, 4
# A chunk may be a little larger to hold a few members, which share the overhead of each kernel.
_FEW_MEMBERS_FACTOR, _FEW_MEMBERS = 6, 5
_WIDE_COLUMNS = 128


class Runner(NamedTuple):
    """`run`, for a body of the library's, of which more is known. See `Plan`.

    A batch that has a core to itself takes chunks `one_core_factor` times smaller. A body that
    `notices_nan` calls its quick route unreliable if X or y is not finite, which spares a check.
    """

    padded: str = ""
    light: bool = False
    quick_entries: float = 0
    brief: bool = False
    tight: bool = False
    gram_bound: bool = False
    one_core_factor: int = _ITERATIVE_FACTOR
    notices_nan: bool = False

    def __call__(
        self,
        body: Callable[..., ResultT],
        sample: Sample,
        *args: Any,
        **static: Hashable,
    ) -> ResultT:
        return reported(self.unreported(body, sample, *args, **static), sample)

    def unreported(
        self,
        body: Callable[..., ResultT],
        sample: Sample,
        *args: Any,
        **static: Hashable,
    ) -> ResultT:
        return call(_guarded, _plan(self), *self._arguments(body, sample, args, static))

    def in_threads(
        self,
        body: Callable[..., ResultT],
        sample: Sample,
        shared: tuple[Any, ...],
        each: Iterable[Any],
    ) -> list[ResultT]:
        """`unreported(body, sample, *shared, own)` for `each` own argument, all concrete."""
        inputs, options = self._arguments(body, sample, (*shared, None), {})
        X, y, per_row, args, weight = jax.device_put(jax.tree.map(readable, inputs))
        calls = [(X, y, per_row, (*args[:-1], own), weight) for own in each]
        structure = jax.tree.structure(calls[0])
        task = Task(_guarded, _plan(self), tuple(options.items()), structure)
        return side_by_side(task, Form(levels=()), [*map(jax.tree.leaves, calls)])

    def _arguments(
        self, body: Callable[..., Any], sample: Sample, args: Any, static: Any
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Those of `_guarded`: the traced ones, and the static ones."""
        options = {
            "body": body,
            "n_classes": sample.n_classes,
            "notices_nan": self.notices_nan,
            "static": tuple(static.items()),
        }
        return (sample.X, sample.y, sample.per_row, args, sample.weight), options


@functools.cache
def _plan(runner: Runner) -> Plan:
    shared = runner._asdict()
    del shared["notices_nan"]
    chunk_size = functools.partial(_chunk_size, shared.pop("one_core_factor"))
    screen = _screen if runner.padded else None
    return Plan(
        **shared, chunk_size=chunk_size, partitioned=True, screen=screen, weighted=True
    )


# For a fit that may work long on few rows.
run_optimized = Runner("n")
run_light = Runner("n", light=True)
# An iterative fit is not begun twice on large data, but a closed form is cheap to repeat.
run_iterative = Runner("n p", light=True, quick_entries=SMALL_ENTRIES)
run_closed_form = run_iterative._replace(
    quick_entries=math.inf, gram_bound=True, one_core_factor=_CLOSED_FORM_FACTOR
)


def run(
    body: Callable[..., ResultT], sample: Sample, *args: Any, **static: Hashable
) -> ResultT:
    """Call `body(data, *args, **static)` compiled, and report what went wrong.

    `body` is a module-level function, which sees clean `Data`, and sets only the statuses
    that are particular to it. `args` are traced, and each checked setting among them
    arrives as an array in its range. A new value in `static` compiles a new program.
    """
    return Runner()(body, sample, *args, **static)


def reported(
    result: ResultT, sample: Sample, detail: Callable[[], str] = str
) -> ResultT:
    # Good data pays for no check on the host: the status says when to look.
    status = result.status
    code = None if isinstance(status, jax.core.Tracer) else int(np.asarray(status))
    if code is None or code >= Status.TOO_FEW_ROWS:
        sample.raise_if_bad()
    if sample.schema is not NO_SCHEMA:
        result = with_schema(result, sample.schema)
    return report(result, detail()) if code else result


def _guarded(
    X: Float[Array, "n p"],
    y: Shaped[Array, "n ..."] | None,
    per_row: dict[str, Shaped[Array, "n ..."]],
    args: Any,
    weight: Float[Array, "n"] | None,
    *,
    body: Callable[..., Result],
    n_classes: int | None,
    notices_nan: bool,
    static: tuple[tuple[str, Hashable], ...],
    routes: Routes,
    unpadded: dict[str, Array],
) -> Result:
    screened = routes is Routes.SCREENED
    unchecked = notices_nan and routes is Routes.QUICK and weight is None
    data, status = clean(
        X, y, weight, per_row, n_classes, unpadded.get("p"), screened, unchecked
    )
    args, valid = _clean_settings(args, X.dtype, screened)
    result = body(dataclasses.replace(data, routes=routes), *args, **dict(static))
    finite = all_finite(eqx.filter(result, trainable(result)))
    if screened:
        # Writing NaN takes a kernel for each field, so a failure is left to the full program.
        failed = ~finite | (result.status >= Status.TOO_FEW_ROWS)
        return dataclasses.replace(
            result, status=jnp.where(failed, NEEDS_CARE, result.status)
        )
    return sealed(
        result,
        worst(status, flag(Status.BAD_INPUT, ~valid), flag(Status.NOT_FINITE, ~finite)),
    )


def _screen(
    X: int, y: int | None, per_row: Any, args: Any, weight: int | None
) -> Screen:
    """Whether cleaning concrete values would change nothing, even in rows of no weight."""
    rows = jax.tree.leaves((X, y, per_row))
    settings = [x for x in jax.tree.leaves(args, _is_setting) if _is_setting(x)]

    def is_good(leaves: Leaves) -> bool:
        dtype = leaves[X].dtype
        for setting in settings:
            if not setting.range.holds_in(dtype, leaves[setting.value]):
                return False
        return (
            are_finite_on_host([leaves[i] for i in rows])
            and (y is None or _is_labelled(leaves[y]))
            and (weight is None or are_good_weights(leaves[weight], dtype))
        )

    return is_good


def _is_labelled(y: Any) -> bool:
    return y.dtype.kind != "i" or not np.count_nonzero(np.asarray(y) < 0)


def are_good_weights(given: Any, dtype: np.dtype) -> bool:
    if not are_finite_on_host([weight := np.asarray(given)]):
        return False
    live = weight >= np.finfo(dtype).tiny
    if (n_live := np.count_nonzero(live)) == weight.size:
        return True
    return n_live == np.count_nonzero(weight) and bool(live.any(axis=-1).all())


def _is_setting(node: Any) -> bool:
    return isinstance(node, Setting)


def _clean_settings(args: Any, dtype: Any, screened: bool) -> tuple[Any, Any]:
    leaves, structure = jax.tree.flatten(args, is_leaf=_is_setting)
    if screened:
        values = [x.value.astype(dtype) if _is_setting(x) else x for x in leaves]
        return jax.tree.unflatten(structure, values), True
    cleaned = [x.cleaned(dtype) if _is_setting(x) else (x, True) for x in leaves]
    valid = jnp.array([True, *(ok for _, ok in cleaned)]).all()
    return jax.tree.unflatten(structure, [value for value, _ in cleaned]), valid


def sealed(result: ResultT, status: Array) -> ResultT:
    """Add `status` to every status in `result`, and write NaN last."""

    def add_status(path: Any, leaf: Array) -> Array:
        is_status = getattr(path[-1], "name", None) == "status"
        return jnp.maximum(leaf, status) if is_status else leaf

    result = jax.tree.map_with_path(add_status, result)
    return fill(result, result.status >= Status.TOO_FEW_ROWS, jnp.nan)


def _chunk_size(one_core_factor: int, members: Members, mapped: Any) -> int:
    """A cacheful of members on a CPU, and on a GPU as many as memory allows.

    A cacheful is about twice as fast as one flat batch, and a slow member holds up only its
    own chunk.
    """
    if not on_cpu():
        return within_memory(members)
    member_bytes, (X, *_, weight) = n_bytes(mapped) // members.size, mapped
    if X is not None:
        # Wide members gain little from company, and differ widely in their number of steps.
        wide = X.shape[-1] > max(X.shape[-2], _WIDE_COLUMNS)
        size = tile_size(member_bytes)
        if members.one_core:
            few = min(size // _FEW_MEMBERS_FACTOR, _FEW_MEMBERS)
            size = max(size // one_core_factor, few, 1)
        return 1 if wide else members.affordable(size)
    X = members.shared[0]
    member_bytes += 0 if weight is None else n_bytes(X)
    cacheful = tile_size(member_bytes // _SHARED_DESIGN_FACTOR)
    return members.affordable(max(cacheful, shared_gram_batch(X.shape[1] + 1)))
