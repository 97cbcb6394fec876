"""The sums that least squares takes over a design and its response. They have no derivatives.

Short rows do not fill a CPU's vectors, so a batch of small designs is copied: by columns,
or into rows that are widened to fill them.
"""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float

from .floats import over_batch
from .jax_versions import fast_width
from .short_rows import has_short_rows, short_product
from .sums import BLOCK_ROWS, column_sums, gram, long_dot
from .tiling import on_cpu


def widened(rows: Float[Array, "n p"]) -> Float[Array, "n w"]:
    """With columns of zeros added, if that makes it a faster right factor."""
    p = rows.shape[1]
    return jnp.pad(rows, ((0, 0), (0, fast_width(p) - p)))


def _suits_copy(n: int, p: int) -> bool:
    return on_cpu() and n <= BLOCK_ROWS and fast_width(p + 1) > p + 1


def _weighted_columns(rows: Array, y: Array, weight: Array) -> Float[Array, "p+1 n"]:
    root = jnp.sqrt(weight)
    return lax.optimization_barrier(jnp.vstack([rows.T * root, y * root]))


def _weighted_rows(rows: Array, y: Array, weight: Array) -> Float[Array, "n w"]:
    (n, p), root = rows.shape, jnp.sqrt(weight)[:, None]
    # At some widths, padding with zeros would keep the copy off the CPU's vectors.
    filling = jnp.broadcast_to(y[:, None] * root, (n, fast_width(p + 1) - p))
    return lax.optimization_barrier(jnp.hstack([rows * root, filling]))


def _is_short(rows: Array) -> bool:
    return has_short_rows(len(rows), rows.shape[1] + 1)


def _copy(rows: Array, y: Array, weight: Array) -> Array:
    return (_weighted_rows if _is_short(rows) else _weighted_columns)(rows, y, weight)


def _no_copy(rows: Array, *_: Array) -> Array:
    n, width = len(rows), rows.shape[1] + 1
    shape = (n, fast_width(width)) if _is_short(rows) else (width, n)
    return lax.full(shape, jnp.nan, rows.dtype)


_if_batched = custom_vmap(_no_copy)


@_if_batched.def_vmap
def _if_batched_rule(_size: int, batched: Any, *inputs: Array) -> tuple[Array, bool]:
    if batched[0]:
        return over_batch(_copy, batched, inputs), True
    # Members that share their X must not each get a copy of it.
    return _no_copy(inputs[0]), False


def weighted_copy(
    rows: Float[Array, "n p"], y: Float[Array, "n"], weight: Float[Array, "n"]
) -> Float[Array, "_ _"] | None:
    """√W·[X y], transposed or widened, for the sums below to share.

    Only a batch of designs makes the copy. Anything else gets NaN, which those sums do not read.
    """
    return _if_batched(rows, y, weight) if _suits_copy(*rows.shape) else None


def _by_one_product(rows: Array, y: Array, weight: Array, _: Any) -> tuple[Array, ...]:
    both = gram(jnp.column_stack([rows, y]), weight)
    return both[:-1, :-1], both[-1, :-1], both[-1, -1]


def _by_two_products(rows: Array, y: Array, weight: Array, _: Any) -> tuple[Array, ...]:
    return gram(rows, weight), long_dot(weight * y, rows), long_dot(weight * y, y)


def _by_copy(rows: Array, y: Array, weight: Array, copy: Any) -> tuple[Array, ...]:
    copy, p = _copy(rows, y, weight) if copy is None else copy, rows.shape[1]
    short = _is_short(rows)
    both = short_product(copy[:, : p + 1], copy) if short else copy @ widened(copy.T)
    return both[:p, :p], both[p, :p], both[p, p]


@custom_vmap
def gram_beside(
    rows: Float[Array, "n p"],
    y: Float[Array, "n"],
    weight: Float[Array, "n"],
    copy: Float[Array, "_ _"] | None,
) -> tuple[Array, ...]:
    """XᵀWX, XᵀWy and yᵀWy, for about the cost of the first."""
    return _by_one_product(rows, y, weight, copy)


@gram_beside.def_vmap
def _gram_beside_rule(_size: int, batched: Any, *inputs: Array) -> tuple[Any, Any]:
    own_rows, own_y, own_weight, _ = batched
    # Responses that share their X must not each get a copy of it.
    sums: Any = _by_two_products if own_y and not own_rows else _by_one_product
    if own_rows and _suits_copy(*inputs[0].shape[1:]):
        sums = _by_copy
    own = own_rows or own_weight
    found = over_batch(sums, batched, inputs, (0 if own else None, 0, 0))
    return found, (own, True, True)


def _residuals_by_rows(
    rows: Array, y: Array, weight: Array, fit: Array, _: Any
) -> Array:
    return column_sums((weight[:, None] * (y - rows @ fit)).T, rows).T


def _residuals_by_copy(
    rows: Array, _y: Array, _weight: Array, fit: Array, copy: Array
) -> Array:
    combination = jnp.append(-fit, 1)
    if _is_short(rows):
        residual = copy @ widened(combination[None]).T
        return short_product(residual, copy)[:, : len(fit)].T
    # As products of matrices, these would take up to ten times as long.
    residual = (combination[:, None] * copy).sum(axis=0)
    return (copy * residual).sum(axis=1, keepdims=True)[:-1]


@custom_vmap
def residual_products(
    rows: Float[Array, "n p"],
    y: Float[Array, "n t"],
    weight: Float[Array, "n"],
    fit: Float[Array, "p t"],
    copy: Float[Array, "_ _"] | None,
) -> Float[Array, "p t"]:
    """XᵀW(y − X·fit)."""
    return _residuals_by_rows(rows, y, weight, fit, copy)


@residual_products.def_vmap
def _residual_rule(_size: int, batched: Any, *inputs: Array) -> tuple[Array, bool]:
    sums = _residuals_by_copy if batched[-1] else _residuals_by_rows
    return over_batch(sums, batched, inputs), True
