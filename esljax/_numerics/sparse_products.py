"""The product of a symmetric matrix and a vector with many zeros, on one core of a CPU.

It reads only the rows that count. Where `ONE_ROW_IS_SLOW`, XLA would read them all and divide
them among its threads, and waking those can take three times as long as the product.
"""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, Float, Int

from .floats import on_only_member, over_batch
from .jax_versions import ONE_ROW_IS_SLOW, row_times
from .sharding import varying_alike
from .sums import frozen_times_column
from .tiling import on_cpu

# Beyond this size, a vector with few zeros is better served by several cores.
_MOST_ROWS = 720
# Adding this many rows in one kernel outweighs its launch. More only take longer to compile.
_ROWS_AT_ONCE = 8

_entry = functools.partial(
    lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False
)


def sparse_times(
    matrix: Float[Array, "d d"], vector: Float[Array, "d"]
) -> Float[Array, "d"]:
    """`matrix @ vector` for solvers. It has no reverse derivative."""
    if ONE_ROW_IS_SLOW and on_cpu() and len(matrix) <= _MOST_ROWS:
        return _by_rows(matrix, vector)
    return _whole(matrix, vector)


def _whole(matrix: Array, vector: Array) -> Array:
    if matrix.dtype == jnp.float32:
        return frozen_times_column(matrix, vector)
    return row_times(vector, matrix)


def _places(marked: Bool[Array, "d"]) -> tuple[Int[Array, "m"], Int[Array, ""]]:
    """The marked places first, and their number. XLA compiles this loop as one short kernel."""

    def note(state: tuple[Array, Array, Array], _: None) -> Any:
        place, places, count = state
        places = lax.dynamic_update_index_in_dim(
            places, place, count, 0, allow_negative_indices=False
        )
        return (place + 1, places, count + _entry(marked, place)), None

    size = math.ceil(len(marked) / _ROWS_AT_ONCE) * _ROWS_AT_ONCE
    zero = jnp.zeros_like(marked, np.int32, shape=())
    first = zero, jnp.broadcast_to(zero, (size,)), zero
    return lax.scan(note, first, length=len(marked))[0][1:]


@custom_vmap
def _by_rows(matrix: Array, vector: Array) -> Array:
    places, count = _places(vector != 0)
    factors = jnp.where(jnp.arange(len(places)) < count, vector[places], 0)

    def add(state: tuple[Array, Array]) -> tuple[Array, Array]:
        first, total = state
        terms = (
            _entry(matrix, _entry(places, at)) * _entry(factors, at)
            for at in (first + k for k in range(_ROWS_AT_ONCE))
        )
        return first + _ROWS_AT_ONCE, total + functools.reduce(lax.add, terms)

    start = varying_alike(((jnp.zeros_like(count), jnp.zeros_like(vector)), matrix))[0]
    return lax.while_loop(lambda state: state[0] < count, add, start)[1]


@_by_rows.def_vmap
def _by_rows_rule(size: int, batched: Any, *inputs: Array) -> tuple[Array, bool]:
    if size == 1:
        return on_only_member(_by_rows, batched, inputs), True
    return over_batch(_whole, batched, inputs), True
