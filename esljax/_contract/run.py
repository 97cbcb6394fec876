"""The contract of every fit, kept in one place.

A public fit checks its arguments and hands `run` a body, which sees only clean data.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._numerics.chunks import in_chunks
from .._numerics.floats import all_finite, fill, standard_arithmetic
from .._numerics.sharding import partitioned
from .._numerics.tiling import n_bytes, on_cpu, tile_size
from .data import Sample, clean
from .model import trainable, with_schema
from .routes import NEEDS_CARE, Routes
from .settings import Setting
from .status import Result, ResultT, Status, flag, is_traced, report, worst

# Members that share X take larger chunks, since work on X alone is redone per chunk.
_SHARED_DESIGN_FACTOR = 8


def run(
    body: Callable[..., ResultT], sample: Sample, *args: Any, **static: Hashable
) -> ResultT:
    """Call `body(data, *args, **static)` compiled, and report what went wrong.

    `body` is a module-level function, which sees clean `Data`, and sets only the statuses
    that are particular to it. `args` are traced, and each checked setting among them
    arrives as an array in its range. A new value in `static` compiles a new program.
    """
    return _reported(_call(body, Routes.BOTH, sample, args, static), sample)


def run_quick_first(
    body: Callable[..., ResultT], sample: Sample, *args: Any, **static: Hashable
) -> ResultT:
    """`run`, for a body with two routes. Concrete data compile only those that they need."""
    if not is_traced(sample.arrays, args):
        result = _call(body, Routes.QUICK, sample, args, static)
        if not is_traced(result.status) and int(result.status) != NEEDS_CARE:
            return _reported(result, sample)
    return run(body, sample, *args, **static)


def _call(body: Any, routes: Routes, sample: Sample, args: Any, static: Any) -> Any:
    program = _compile(body, routes, sample.n_classes, tuple(static.items()))
    return program(*sample.arrays, args)


def _reported(result: ResultT, sample: Sample) -> ResultT:
    # Good data pays for no check on the host: the status says when to look.
    if is_traced(result.status) or int(result.status) >= Status.TOO_FEW_ROWS:
        sample.raise_if_bad()
    return report(with_schema(result, sample.schema))


@functools.lru_cache(maxsize=256)
def _compile(
    body: Callable[..., Result],
    routes: Routes,
    n_classes: int | None,
    static: tuple[tuple[str, Hashable], ...],
) -> Callable[..., Any]:
    def guarded(X: Array, y: Any, weight: Any, per_row: Any, args: Any) -> Result:
        with standard_arithmetic():
            data, status = clean(X, y, weight, per_row, n_classes, routes)
            args, valid = _clean_settings(args, X.dtype)
            result = body(data, *args, **dict(static))
            return _seal(result, worst(status, flag(Status.BAD_INPUT, ~valid)))

    chunked = in_chunks(guarded, _chunk_size)

    @functools.wraps(body, updated=())
    def fit(*inputs: Any) -> Result:
        return partitioned(chunked, *inputs)

    del fit.__wrapped__
    return jax.jit(fit)


def _clean_settings(args: Any, dtype: Any) -> tuple[Any, Array]:
    leaves, structure = jax.tree.flatten(args, is_leaf=lambda x: isinstance(x, Setting))
    cleaned = [
        x.cleaned(dtype) if isinstance(x, Setting) else (x, True) for x in leaves
    ]
    valid = jnp.array([True, *(ok for _, ok in cleaned)]).all()
    return jax.tree.unflatten(structure, [value for value, _ in cleaned]), valid


def _seal(result: ResultT, input_status: Array) -> ResultT:
    """Add the input's status to every status in `result`, and write NaN last."""
    finite = all_finite(eqx.filter(result, trainable(result)))
    status = worst(input_status, flag(Status.NOT_FINITE, ~finite))

    def add_status(path: Any, leaf: Array) -> Array:
        is_status = getattr(path[-1], "name", None) == "status"
        return jnp.maximum(leaf, status) if is_status else leaf

    result = jax.tree.map_with_path(add_status, result)
    return fill(result, result.status >= Status.TOO_FEW_ROWS, jnp.nan)


def _chunk_size(size: int, mapped: list[Any], shared: list[Any]) -> int:
    """A cacheful of members on a CPU.

    That is about twice as fast as one flat batch, and a slow member holds up only its
    own chunk.
    """
    if not on_cpu():
        return size
    member_bytes, (X, _, weight, *_) = n_bytes(mapped) // max(size, 1), mapped
    if X is not None:
        return tile_size(member_bytes)
    if weight is not None:
        return tile_size((member_bytes + n_bytes(shared[0])) // _SHARED_DESIGN_FACTOR)
    return max(tile_size(member_bytes // _SHARED_DESIGN_FACTOR), shared[0].shape[1])
