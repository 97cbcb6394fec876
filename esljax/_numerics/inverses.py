"""Inverses of positive definite matrices, for solvers. They have no reverse derivatives.

On a small matrix, LAPACK spends longer on the call than on the arithmetic. So a CPU takes a
batch of them through elimination together, with the batch as the last axis to fill its vectors.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float

from .floats import over_batch
from .linalg import inverse_root
from .tiling import on_cpu

_LARGEST_ELIMINATED, _FEWEST_ELIMINATED = 24, 4


class ScaledInverse(NamedTuple):
    """An inverse, its `inverse_root`, and its Frobenius norm before the scaling was undone."""

    matrix: Float[Array, "p p *B"]
    root: Float[Array, "p p *B"]
    norm: Float[Array, "*B"]


def _by_cholesky(matrix: Float[Array, "p p"]) -> tuple[Array, Array]:
    root = inverse_root(matrix)
    return root @ root.T, root


def _along_batch(matrices: Float[Array, "p p B"]) -> tuple[Array, Array]:
    """XLA drops whichever is not read."""
    return _swept(matrices), _eliminated(matrices)


def _eliminated(matrices: Float[Array, "p p B"]) -> Float[Array, "p p B"]:
    """`inverse_root` by Gaussian elimination, which leaves its transpose, row by row."""
    p = len(matrices)
    row, column = jnp.arange(p)[:, None, None], jnp.arange(p)[:, None]

    # The last pivot row is carried apart from the matrix, so that XLA updates that in place.
    def eliminate(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        S, last = state
        reduced = jnp.where(column == k - 1, 0, S) - last[:, None] * last
        S = jnp.where(row >= k, reduced, jnp.where(row == k - 1, last, S))
        return S, jnp.where(column == k, 1, S[k]) * lax.rsqrt(S[k, k])

    S, last = lax.fori_loop(0, p, eliminate, (matrices, jnp.zeros_like(matrices[0])))
    return jnp.where(row >= column, jnp.where(row == p - 1, last, S), 0).swapaxes(0, 1)


def _swept(matrices: Float[Array, "p p B"]) -> Float[Array, "p p B"]:
    """The inverse by the sweep operator (Goodnight, 1979), which eliminates above the pivot too."""
    p = len(matrices)
    column = jnp.arange(p)[:, None]

    def reduced(k: Any, S: Array, pivot: Float[Array, "p B"]) -> Array:
        others = (column != k).astype(S.dtype)
        return S * (others[:, None] * others) - pivot[:, None] * pivot

    def sweep(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        S = reduced(k - 1, *state)
        return S, jnp.where(column == k, -1, S[k]) * lax.rsqrt(S[k, k])

    start = matrices, jnp.zeros_like(matrices[0])
    return -reduced(p - 1, *lax.fori_loop(0, p, sweep, start))


def _pays_to_eliminate(n_members: int, p: int) -> bool:
    return on_cpu() and p <= _LARGEST_ELIMINATED and n_members >= _FEWEST_ELIMINATED


@custom_vmap
def frozen_inverse_root(matrix: Float[Array, "p p"]) -> Float[Array, "p p"]:
    """`inverse_root`, faster in a batch."""
    return inverse_root(matrix)


@frozen_inverse_root.def_vmap
def _inverse_root_rule(n_members: int, _batched: Any, matrices: Array) -> Any:
    if not _pays_to_eliminate(n_members, matrices.shape[-1]):
        return jax.vmap(inverse_root)(matrices), True
    return _eliminated(matrices.transpose(1, 2, 0)).transpose(2, 0, 1), True


def _scaled(
    matrix: Float[Array, "p p *B"],
    size: Float[Array, "p *B"],
    invert: Callable[[Array], tuple[Array, Array]] = _by_cholesky,
) -> ScaledInverse:
    factor = jnp.where(size == 0, 0, lax.rsqrt(size))
    row, column = (lax.broadcasted_iota(int, matrix.shape, axis) for axis in (0, 1))
    empty = (row == column) & (size == 0)
    inverse, root = invert(matrix * factor[:, None] * factor + empty)
    norm = jnp.sqrt((inverse**2).sum(axis=(0, 1)))
    return ScaledInverse(
        inverse * factor[:, None] * factor, root * factor[:, None], norm
    )


@custom_vmap
def scaled_inverse(
    matrix: Float[Array, "p p"], size: Float[Array, "p"]
) -> ScaledInverse:
    """By way of matrixᵢⱼ/√(sizeᵢ·sizeⱼ). A row whose size is zero is left out, and gets zeros."""
    return _scaled(matrix, size)


@scaled_inverse.def_vmap
def _scaled_inverse_rule(n_members: int, batched: Any, *inputs: Array) -> Any:
    mapped = ScaledInverse._make([True] * 3)
    if not (all(batched) and _pays_to_eliminate(n_members, inputs[0].shape[-1])):
        return over_batch(_scaled, batched, inputs), mapped
    # Without barriers, XLA would fuse the scaling with the transposes, and double its time.
    matrices, sizes = lax.optimization_barrier([jnp.moveaxis(x, 0, -1) for x in inputs])
    found = _scaled(matrices, sizes, _along_batch)
    found = found._replace(matrix=lax.optimization_barrier(found.matrix))
    return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), found), mapped
