"""The products with a design that each of Newton's steps takes. They have no derivatives.

Short rows do not fill a CPU's vectors. So a batch of small designs is copied once, before the loop,
into the layouts that suit those products. XLA drops the copies that a program does not read.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float

from .floats import in_one_kernel, mask_rows, over_batch
from .jax_versions import fast_width
from .response_sums import gram_beside, widened
from .sums import long_dot
from .tiling import on_cpu

_MOST_COPIED = 2**17
# On fewer rows, a wider copy costs more than it saves.
_LEAST_WIDENED = 2**8


class Layouts(NamedTuple):
    """A design; its transpose above a row of ones; and itself with columns of zeros added."""

    rows: Float[Array, "n p"]
    columns: Float[Array, "p+1 n"]
    widened: Float[Array, "n w"]

    @classmethod
    def of(cls, rows: Float[Array, "n p"]) -> "Layouts":
        n, p = rows.shape
        columns = jnp.pad(rows.T, ((0, 1), (0, 0)), constant_values=1)
        if n < _LEAST_WIDENED or fast_width(p) == p:
            return cls(rows, columns, rows)
        # Long rows are the quicker to compute, so the other copy only transposes them.
        columns = lax.optimization_barrier(columns)
        return cls(rows, columns, widened(columns[:p].T))


def _in_small_batches(
    replacement: Callable[..., Any],
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A function of `Layouts`, with a replacement for a CPU's batches of small designs."""

    def decorate(usual: Callable[..., Any]) -> Callable[..., Any]:
        function = custom_vmap(usual)

        @function.def_vmap
        def rule(_size: int, batched: Any, design: Layouts, *others: Array) -> Any:
            small = batched[0].rows and design.rows[0].size <= _MOST_COPIED
            member = replacement if small and on_cpu() else usual
            found = over_batch(member, batched, (design, *others))
            return found, jax.tree.map(lambda _: True, found)

        return function

    return decorate


def _sums_by_columns(design: Layouts, slopes: Array, weight: Array) -> Any:
    p = design.rows.shape[1]
    # Fused into the product's factor, these would be computed once for each column.
    slopes, weight = lax.optimization_barrier((slopes, weight))
    last = np.arange(p + 1)[:, None] == p
    both = long_dot(design.columns * jnp.where(last, slopes, weight), design.widened)
    return both[:p, :p], both[p, :p]


@_in_small_batches(_sums_by_columns)
def newton_sums(
    design: Layouts, slopes: Float[Array, "n"], weight: Float[Array, "n"]
) -> tuple[Array, ...]:
    """XᵀWX and Xᵀ·slopes by one product, as in IRLS.

    The second may not be finite if a row has a slope but no weight.
    """
    slopes, weight = in_one_kernel(slopes, weight)
    response = mask_rows(slopes != 0, slopes / weight)
    return gram_beside(design.rows, response, weight, None)[:2]


def _move_by_columns(design: Layouts, step: Array) -> Array:
    return jnp.pad(step.T, ((0, 0), (0, 1))) @ design.columns


@_in_small_batches(_move_by_columns)
def score_change(design: Layouts, step: Float[Array, "p K"]) -> Float[Array, "K n"]:
    """X·step, with the rows last."""
    return (design.rows @ step).T
