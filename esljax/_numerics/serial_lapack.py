"""LAPACK's work on a matrix of middling size, in pieces too small to wake OpenBLAS's threads.

Once woken, they spin for a tenth of a second on the cores that XLA needs, which can double the
time of a solver's loop or of a batch.
"""

import math

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from .jax_versions import LAPACK_WAKES_THREADS
from .tiling import on_cpu

# One thread factors a matrix with this many bytes in a row, or solves for this many entries.
_SERIAL_BYTES, _SERIAL_ENTRIES = 1023, 1023
# The most that two such blocks hold in float64.
_LARGEST = 254


def _goes_in_pieces(matrix: Array) -> bool:
    return LAPACK_WAKES_THREADS and on_cpu() and 0 < len(matrix) <= _LARGEST


def whitened_rows(
    lower: Float[Array, "p p"], rows: Float[Array, "m p"]
) -> Float[Array, "m p"]:
    """L⁻¹ times each row."""

    def solve(rows: Array) -> Array:
        return solve_triangular(lower, rows.T, lower=True).T

    if not _goes_in_pieces(lower) or rows.size <= _SERIAL_ENTRIES:
        return solve(rows)
    (m, p), size = rows.shape, _SERIAL_ENTRIES // len(lower)
    padded = jnp.pad(rows, ((0, -m % size), (0, 0)))
    pieces = padded.reshape(math.ceil(m / size), size, p)
    return lax.map(solve, pieces).reshape(-1, p)[:m]


def cholesky(matrix: Float[Array, "p p"]) -> Float[Array, "p p"]:
    """The lower factor, or NaN if the matrix is not positive definite."""
    k = len(matrix) - _SERIAL_BYTES // matrix.itemsize
    if k <= 0 or not _goes_in_pieces(matrix):
        return lax.linalg.cholesky(matrix, symmetrize_input=False)
    # Two blocks on the diagonal are each small enough.
    first = cholesky(matrix[:k, :k])
    below = whitened_rows(first, matrix[k:, :k])
    second = cholesky(matrix[k:, k:] - below @ below.T)
    lower = jnp.block([[first, jnp.zeros_like(below.T)], [below, second]])
    return jnp.where(jnp.isnan(second[-1, -1]), jnp.nan, lower)
