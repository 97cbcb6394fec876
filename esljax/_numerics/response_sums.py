"""The sums that least squares takes over a design and its response. They have no derivatives.

Short rows do not fill a CPU's vectors, so a batch of small designs is copied by columns.
"""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float

from .floats import over_batch
from .jax_versions import fast_width
from .sums import BLOCK_ROWS, column_sums, gram, long_dot
from .tiling import on_cpu


def widened(rows: Float[Array, "n p"]) -> Float[Array, "n w"]:
    """With columns of zeros added, if that makes it a faster right factor."""
    p = rows.shape[1]
    return jnp.pad(rows, ((0, 0), (0, fast_width(p) - p)))


def _suits_columns(n: int, p: int) -> bool:
    return on_cpu() and n <= BLOCK_ROWS and fast_width(p + 1) > p + 1


def _weighted_columns(rows: Array, y: Array, weight: Array) -> Float[Array, "p+1 n"]:
    root = jnp.sqrt(weight)
    return lax.optimization_barrier(jnp.vstack([rows.T * root, y * root]))


def _no_copy(rows: Array, *_: Array) -> Array:
    return lax.full((rows.shape[1] + 1, len(rows)), jnp.nan, rows.dtype)


_if_batched = custom_vmap(_no_copy)


@_if_batched.def_vmap
def _if_batched_rule(_size: int, batched: Any, *inputs: Array) -> tuple[Array, bool]:
    if batched[0]:
        return over_batch(_weighted_columns, batched, inputs), True
    # Members that share their X must not each get a copy of it.
    return _no_copy(inputs[0]), False


def copy_by_columns(
    rows: Float[Array, "n p"], y: Float[Array, "n"], weight: Float[Array, "n"]
) -> Float[Array, "p+1 n"] | None:
    """√W·[X y] transposed, for the sums below to share.

    Only a batch of designs makes the copy. Anything else gets NaN, which those sums do not read.
    """
    return _if_batched(rows, y, weight) if _suits_columns(*rows.shape) else None


def _by_one_product(rows: Array, y: Array, weight: Array, _: Any) -> tuple[Array, ...]:
    both = gram(jnp.column_stack([rows, y]), weight)
    return both[:-1, :-1], both[-1, :-1], both[-1, -1]


def _by_two_products(rows: Array, y: Array, weight: Array, _: Any) -> tuple[Array, ...]:
    return gram(rows, weight), long_dot(weight * y, rows), long_dot(weight * y, y)


def _by_columns(
    rows: Array, y: Array, weight: Array, columns: Any
) -> tuple[Array, ...]:
    columns = _weighted_columns(rows, y, weight) if columns is None else columns
    both, p = columns @ widened(columns.T), rows.shape[1]
    return both[:p, :p], both[p, :p], both[p, p]


@custom_vmap
def gram_beside(
    rows: Float[Array, "n p"],
    y: Float[Array, "n"],
    weight: Float[Array, "n"],
    columns: Float[Array, "p+1 n"] | None,
) -> tuple[Array, ...]:
    """XᵀWX, XᵀWy and yᵀWy, for about the cost of the first."""
    return _by_one_product(rows, y, weight, columns)


@gram_beside.def_vmap
def _gram_beside_rule(_size: int, batched: Any, *inputs: Array) -> tuple[Any, Any]:
    own_rows, own_y, own_weight, _ = batched
    # Responses that share their X must not each get a copy of it.
    sums: Any = _by_two_products if own_y and not own_rows else _by_one_product
    if own_rows and _suits_columns(*inputs[0].shape[1:]):
        sums = _by_columns
    own = own_rows or own_weight
    found = over_batch(sums, batched, inputs, (0 if own else None, 0, 0))
    return found, (own, True, True)


def _residuals_by_rows(
    rows: Array, y: Array, weight: Array, fit: Array, _: Any
) -> Array:
    return column_sums((weight[:, None] * (y - rows @ fit)).T, rows).T


def _residuals_by_columns(
    _rows: Array, _y: Array, _weight: Array, fit: Array, columns: Array
) -> Array:
    # As products of matrices, these would take up to ten times as long.
    residual = (jnp.append(-fit, 1)[:, None] * columns).sum(axis=0)
    return (columns * residual).sum(axis=1, keepdims=True)[:-1]


@custom_vmap
def residual_products(
    rows: Float[Array, "n p"],
    y: Float[Array, "n t"],
    weight: Float[Array, "n"],
    fit: Float[Array, "p t"],
    columns: Float[Array, "p+1 n"] | None,
) -> Float[Array, "p t"]:
    """XᵀW(y − X·fit)."""
    return _residuals_by_rows(rows, y, weight, fit, columns)


@residual_products.def_vmap
def _residual_rule(_size: int, batched: Any, *inputs: Array) -> tuple[Array, bool]:
    sums = _residuals_by_columns if batched[-1] else _residuals_by_rows
    return over_batch(sums, batched, inputs), True
