"""Products over many rows, without the error that a long float32 sum gathers."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float, PyTree

from .derivatives import differentiated_as
from .floats import in_standard_arithmetic, on_only_member, over_batch
from .jax_versions import (
    HALVES_ARE_FASTER,
    ONE_ROW_IS_SLOW,
    TRANSPOSE_IS_SLOW,
    fast_width,
    row_times,
    summed_apart,
    times_column,
)
from .tiling import map_rows, on_cpu, reduce_rows, split_rows, sum_tiles, tile_size

T = TypeVar("T")

# A matmul adds its terms in turn. In float32 that loses 0.5% of a million equal terms.
LONGEST_SUM = 2**15
BLOCK_ROWS = 2**13
# Fewer rows than this at a time leave a matmul short of its full speed.
GRAM_ROWS = 512
# For so few, writing out a transpose costs more than it saves.
_FEW_ENTRIES = 2**14
_LEAST_HALVED, _LEAST_REDUCED = 2**16, 2**17
# Copying out a narrower band costs more than its smaller product saves.
_BAND_COLUMNS, _MOST_BANDS, _VECTOR = 120, 4, 4


def _is_short(a: Array, b: Array) -> bool:
    """Whether a plain product gathers too little error to matter."""
    return len(b) <= LONGEST_SUM or jnp.result_type(a, b) == jnp.float64


def long_dot(a: Array, b: Array) -> Array:
    """The product along the last axis of `a` and the first of `b`, which run over rows."""
    if _is_short(a, b):
        found = a @ b if b.ndim <= 2 else jnp.tensordot(a, b, 1)
        has_vector = len(b) in (a.size, b.size)
        return summed_apart(found) if has_vector else found
    if ONE_ROW_IS_SLOW and on_cpu() and len(b) in (a.size, b.size):
        return differentiated_as(_with_vector, _by_blocks)(a, b)
    return _by_blocks(a, b)


def _by_blocks(a: Array, b: Array) -> Array:
    blocks = split_rows((jnp.moveaxis(a, -1, 0), b), BLOCK_ROWS)
    product = jax.vmap(lambda left, right: jnp.tensordot(left, right, (0, 0)))
    return product(*blocks).sum(0)


def _by_reduction(a: Array, b: Array) -> Array:
    """For a product with a vector. A reduction adds in a tree, and copies no block."""
    n, shape = len(b), a.shape[:-1] + b.shape[1:]
    if a.size == n:
        return (a.reshape(n, 1) * b.reshape(n, -1)).sum(axis=0).reshape(shape)
    return (a * b.ravel()).sum(axis=-1).reshape(shape)


_with_vector = custom_vmap(_by_reduction)


@_with_vector.def_vmap
def _with_vector_rule(size: int, batched: Any, a: Array, b: Array) -> Any:
    if size == 1:
        return on_only_member(_with_vector, batched, (a, b)), True
    # Many members with one factor in common are a product of matrices.
    product = _by_reduction if all(batched) else _by_blocks
    return over_batch(product, batched, (a, b)), True


def tall_times_column(
    rows: Float[Array, "n p"], vector: Float[Array, "p"]
) -> Float[Array, "n"]:
    """`rows @ vector`, where reverse mode will sum its derivative over the rows.

    Unlike `with_blocked_gradient`, it takes no loop and no copy of the rows.
    """
    if _is_short(vector, rows):
        return times_column(rows, vector)
    return (rows * vector).sum(axis=1)


def _one_vector(rows: Array, vector: Array) -> Array:
    large = rows.dtype == jnp.float32 and rows.size >= _LEAST_REDUCED
    if large and ONE_ROW_IS_SLOW and on_cpu():
        # This takes two thirds of the time of a product.
        return (rows * vector).sum(axis=1)
    return times_column(rows, vector)


@custom_vmap
def frozen_times_column(
    rows: Float[Array, "n p"], vector: Float[Array, "p"]
) -> Float[Array, "n"]:
    """`rows @ vector` for solvers, with long rows. It has no reverse derivative."""
    return _one_vector(rows, vector)


@frozen_times_column.def_vmap
def _times_column_rule(_size: int, batched: Any, *inputs: Array) -> tuple[Array, bool]:
    product: Any = _one_vector if batched[0] else jnp.matmul
    return over_batch(product, batched, inputs), True


def with_blocked_gradient(
    function: Callable[[Any, Any], T], shared: PyTree, rows: PyTree
) -> T:
    """`function(shared, rows)`, whose derivative in `shared` is a sum over the rows."""
    first = jax.tree.leaves(rows)[0]
    if _is_short(first, first):
        return function(shared, rows)

    def in_blocks(shared: PyTree, rows: PyTree) -> T:
        return map_rows(
            lambda block: function(summed_apart(shared), block), rows, LONGEST_SUM
        )

    return differentiated_as(function, in_blocks)(shared, rows)


def weighted_sum(
    weight: Float[Array, "n"], values: Float[Array, "n"]
) -> Float[Array, ""]:
    """`long_dot` of two vectors, quick to compile.

    On a CPU, XLA makes three kernels of a plain one, and one of a product with two rows.
    """
    if not on_cpu() or not 1 < len(values) <= BLOCK_ROWS:
        return long_dot(weight, values)
    return differentiated_as(_short_sum, _by_two_rows)(weight, values)


def _by_two_rows(weight: Array, values: Array) -> Array:
    return (jnp.stack([weight, weight]) @ values)[0]


_short_sum = custom_vmap(_by_two_rows)


@_short_sum.def_vmap
def _short_sum_rule(_size: int, batched: Any, *inputs: Array) -> tuple[Array, bool]:
    if all(batched):
        # Fused with the products, the sums take ten times as long.
        return lax.optimization_barrier(jnp.multiply(*inputs)).sum(axis=1), True
    return over_batch(_by_two_rows, batched, inputs), True


def symmetric_product(
    rows: Float[Array, "n p"], weight: Float[Array, "n"] | None = None
) -> Float[Array, "p p"]:
    """XᵀWX."""
    return from_bands(_symmetric_bands(rows, weight))


def _n_bands(rows: Array) -> int:
    """On a CPU, a large product is worth cutting into bands, to skip its lower triangle."""
    if len(rows) < GRAM_ROWS // 2 or not on_cpu():
        return 1
    return min(max(rows.shape[1] // _BAND_COLUMNS, 1), _MOST_BANDS)


def _symmetric_bands(rows: Array, weight: Array | None) -> list[Array]:
    count = _n_bands(rows)
    if TRANSPOSE_IS_SLOW and rows.size > _FEW_ENTRIES:
        left = rows.T if weight is None else rows.T * weight
        return upper_bands(lax.optimization_barrier(left), rows, count)
    rows = rows if weight is None else rows * jnp.sqrt(weight)[:, None]
    if count == 1 and _pays_to_halve(rows):
        halves = rows.reshape(2, -1, rows.shape[1])
        # Fused with the product, the sum would slow it.
        first, second = lax.optimization_barrier(halves.mT @ halves)
        return [first + second]
    return upper_bands(rows.T, rows, count)


def _band_edges(p: int, count: int) -> Iterable[tuple[int, int]]:
    # A band is quickest if it fills whole vector registers.
    widths = (p * band // count // _VECTOR * _VECTOR for band in reversed(range(count)))
    return itertools.pairwise([0, *(p - width for width in widths)])


def upper_bands(
    left: Float[Array, "p n"], rows: Float[Array, "n p"], count: int
) -> list[Array]:
    """Bands of rows of a symmetric product, each from its diagonal block onward."""
    edges = _band_edges(len(left), count)
    return [long_dot(left[start:end], rows[:, start:]) for start, end in edges]


def from_bands(bands: list[Array]) -> Float[Array, "p p"]:
    """The symmetric matrix that has these `upper_bands`."""
    if len(bands) == 1:
        return bands[0]
    p = bands[0].shape[1]

    def with_half_its_diagonal_block(band: Array) -> Array:
        height, width = band.shape
        factor = np.where(np.arange(width) < height, 0.5, 1).astype(band.dtype)
        return jnp.pad(band * factor, ((0, 0), (p - width, 0)))

    upper = jnp.concatenate([*map(with_half_its_diagonal_block, bands)])
    # JAX 0.9.2 can take minutes to compile a choice between a large matrix and its transpose.
    return upper + upper.T


def _pays_to_halve(rows: Array) -> bool:
    """Each core then takes its own rows. A sharded array is left whole."""
    if not (HALVES_ARE_FASTER and on_cpu() and jax.device_count() == 1):
        return False
    return rows.size > _LEAST_HALVED and len(rows) % 2 == 0 and _is_short(rows, rows)


def _gram_bands(rows: Array, weight: Array) -> list[Array]:
    return reduce_rows(_symmetric_bands, rows, weight, least=GRAM_ROWS)


@custom_vmap
def gram_bands(rows: Float[Array, "n p"], weight: Float[Array, "n"]) -> list[Array]:
    """`gram`, as its `upper_bands`. A sum over tiles need join them only once."""
    return _gram_bands(rows, weight)


def gram(rows: Float[Array, "n p"], weight: Float[Array, "n"]) -> Float[Array, "p p"]:
    """XᵀWX for solvers, with W ≥ 0. It has no derivative. Many W for one X are one matmul."""
    return from_bands(gram_bands(rows, weight))


def shared_gram_batch(n_columns: int) -> int:
    """With this many weight vectors, forming each row's outer product takes little of the time."""
    return max(32, 2 * n_columns)


def _pays_to_share(size: int, n_columns: int) -> bool:
    least = max(16, n_columns // 2) if on_cpu() else shared_gram_batch(n_columns)
    return size >= least


@gram_bands.def_vmap
def _gram_bands_rule(size: int, batched: Any, rows: Array, weight: Array) -> Any:
    if batched[0] or not _pays_to_share(size, rows.shape[1]):
        bands = over_batch(_gram_bands, batched, (rows, weight))
    else:
        whole = _shared_gram(rows, weight)
        edges = _band_edges(rows.shape[1], _n_bands(rows))
        bands = [whole[:, start:end, start:] for start, end in edges]
    return bands, [True] * len(bands)


@in_standard_arithmetic
def _shared_gram(
    rows: Float[Array, "n p"], weights: Float[Array, "B n"]
) -> Float[Array, "B p p"]:
    """By symmetry, each column need only meet the next half of them, cyclically."""
    p = rows.shape[1]
    reach = p // 2 + 1

    def weighted_products(tile: tuple[Array, Array]) -> Array:
        x, w = tile
        ahead = x[:, (np.arange(reach)[:, None] + np.arange(p)) % p]
        return long_dot(w.T, (ahead * x[:, None]).reshape(-1, reach * p))

    tile = max(tile_size(reach * p * rows.itemsize), 64)
    total = sum_tiles(weighted_products, (rows, weights.T), tile)
    i, j = np.indices((p, p))
    i, j = np.minimum(i, j), np.maximum(i, j)
    return total[:, np.where(j - i < reach, (j - i) * p + i, (p - j + i) * p + j)]


@custom_vmap
def column_sums(
    weights: Float[Array, "*t n"], rows: Float[Array, "n p"]
) -> Float[Array, "*t p"]:
    """`long_dot` for solvers, as fast in a batch as it can be. It has no reverse derivative."""
    if weights.size > len(rows) or not _is_short(weights, rows):
        return long_dot(weights, rows)
    if ONE_ROW_IS_SLOW and on_cpu() and len(rows) > LONGEST_SUM:
        # Unlike a product, a reduction divides its rows among the cores.
        return _by_reduction(weights, rows)
    shape = (*weights.shape[:-1], rows.shape[1])
    return row_times(weights.ravel(), rows).reshape(shape)


@column_sums.def_vmap
def _column_sums_rule(_size: int, batched: Any, *inputs: Array) -> tuple[Array, bool]:
    def member(weights: Array, rows: Array) -> Array:
        shape = (*weights.shape[:-1], rows.shape[1])
        slow = ONE_ROW_IS_SLOW or fast_width(rows.shape[1]) > rows.shape[1]
        if slow and on_cpu() and batched[1] and weights.size == len(rows):
            twice = jnp.broadcast_to(weights, (2, len(rows)))
            return long_dot(twice, rows)[0].reshape(shape)
        return long_dot(jnp.atleast_2d(weights), rows).reshape(shape)

    return over_batch(member, batched, inputs), True
