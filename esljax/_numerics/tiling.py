"""Loops over tiles, in bounded memory."""

import itertools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from .floats import mask_rows
from .jax_versions import summed_apart
from .sharding import row_shards

T = TypeVar("T")

_SHORT_TILE = 128
# A request for one row pays for this many, and a large one loops over such tiles.
_SYMBOLIC_TILE = 64


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def tile_size(item_bytes: int) -> int:
    """How many items to take at once: a cacheful on a CPU, far more on a GPU."""
    budget = 2**22 if on_cpu() else 2**28
    return max(budget // max(item_bytes, 1), 1)


def n_bytes(tree: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _even_tiles(length: int, size: int) -> tuple[int, int]:
    """The number and size of tiles, preferring a size that needs no padded copy."""
    fewest = math.ceil(length / size)
    count = next((c for c in range(fewest, 2 * fewest) if length % c == 0), fewest)
    return count, math.ceil(length / count)


def _divides_into_any_tiles(length: int) -> bool:
    """Whether `_even_tiles` needs no padding, for any size that is not short."""
    most = length // _SHORT_TILE
    counts = [count for count in range(1, most) if length % count == 0]
    return all(more <= 2 * fewer for fewer, more in itertools.pairwise([*counts, most]))


def padded_for_tiles(rows: T) -> T:
    """With up to 2% more rows, of zeros, so that no loop over tiles need pad a copy of its own."""
    n = len(jax.tree.leaves(rows)[0])
    if row_tile(rows) == n or _divides_into_any_tiles(n):
        return rows
    # The number of tiles can then be a power of two.
    extra = -n % 2 ** (n // _SHORT_TILE).bit_length()
    padded = jax.tree.map(
        lambda leaf: jnp.pad(leaf, [(0, extra)] + [(0, 0)] * (leaf.ndim - 1)), rows
    )
    # XLA would otherwise write it out again for each size of tile.
    return lax.optimization_barrier(padded)


def _split(items: PyTree, size: int, mode: str) -> PyTree:
    length = len(jax.tree.leaves(items)[0])
    count, size = _even_tiles(length, size)

    def split(leaf: Array) -> Array:
        if extra := count * size - length:
            last = leaf[-1] if mode == "repeat" else jnp.zeros_like(leaf[-1])
            padding = jnp.broadcast_to(last, (extra, *leaf.shape[1:]))
            leaf = jnp.concatenate([leaf, padding])
        return leaf.reshape(count, size, *leaf.shape[1:])

    return jax.tree.map(split, items)


def split_rows(rows: PyTree, size: int, mode: str = "zero") -> PyTree:
    """Tiles that draw equally on each device's block of rows, so that no row moves."""
    shards = row_shards(len(jax.tree.leaves(rows)[0]))
    blocks = jax.tree.map(
        lambda leaf: leaf.reshape(shards, len(leaf) // shards, *leaf.shape[1:]), rows
    )
    size = max(size // shards, 1)
    tiles = jax.vmap(lambda block: _split(block, size, mode), out_axes=1)(blocks)
    return jax.tree.map(lambda leaf: lax.collapse(leaf, 1, 3), tiles)


def map_rows(function: Callable[[Any], T], rows: PyTree, size: int) -> T:
    """`function(rows)`, on the tiles of `split_rows` in turn."""
    n = len(jax.tree.leaves(rows)[0])
    shards = row_shards(n)

    def joined(tiles: Array) -> Array:
        count, length, *rest = tiles.shape
        blocks = tiles.reshape(count, shards, length // shards, *rest).swapaxes(0, 1)
        return lax.collapse(lax.collapse(blocks, 1, 3)[:, : n // shards], 0, 2)

    return jax.tree.map(joined, lax.map(function, split_rows(rows, size, "repeat")))


def map_tiles(function: Callable[[Any], T], items: PyTree, size: int) -> T:
    """Apply a function of many items to at most `size` at once, backward pass included."""
    length = len(jax.tree.leaves(items)[0])
    if length <= size:
        return function(items)
    tiles = lax.map(
        jax.checkpoint(function, prevent_cse=False), _split(items, size, "repeat")
    )
    return jax.tree.map(lambda out: lax.collapse(out, 0, 2)[:length], tiles)


def map_symbolic_rows(function: Callable[[Any], T], rows: PyTree) -> T:
    """`map_tiles` where `jax.export` leaves the number of rows open. Each tile has a known size."""
    length = jax.tree.leaves(rows)[0].shape[0]
    count = (length + _SYMBOLIC_TILE - 1) // _SYMBOLIC_TILE
    # The last tile is filled with copies of the last row.
    places = jnp.minimum(jnp.arange(count * _SYMBOLIC_TILE), length - 1)
    tiles = jax.tree.map(lambda a: a[places.reshape(count, _SYMBOLIC_TILE)], rows)
    tile, place = jnp.divmod(jnp.arange(length), _SYMBOLIC_TILE)
    return jax.tree.map(lambda out: out[tile, place], lax.map(function, tiles))


def tiled_vmap(function: Callable[[Any], T], items: PyTree, size: int) -> T:
    """`jax.vmap(function)(items)`, at most `size` items at once."""
    return map_tiles(jax.vmap(function), items, size)


def uncopied_vmap(function: Callable[[Any], T], items: PyTree, size: int) -> T:
    """`tiled_vmap`, whose last tile overlaps and so needs no padding. Its reverse mode is slow."""
    length = len(jax.tree.leaves(items)[0])
    count, even = _even_tiles(length, size)
    if count * even == length:
        return tiled_vmap(function, items, size)

    def on_tile(start: Array, size: int) -> T:
        tile = jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, size), items)
        return jax.vmap(function)(tile)

    return _overlapping_tiles(on_tile, length, even, axis=0)


def _overlapping_tiles(
    function: Callable[[Any, int], T], length: int, size: int, axis: int = -1
) -> T:
    """Join `function(start, size)` along an axis. The last tile overlaps the one before."""
    count = math.ceil(length / size)
    size = math.ceil(length / count)
    one = jax.checkpoint(lambda start: function(start, size), prevent_cse=False)

    def joined(tiles: Array) -> Array:
        own = axis % (tiles.ndim - 1)
        first = lax.collapse(jnp.moveaxis(tiles[:-1], 0, own), own, own + 2)
        unseen = lax.slice_in_dim(first, 0, length - size, axis=own)
        return jnp.concatenate([unseen, tiles[-1]], axis=own)

    starts = jnp.minimum(jnp.arange(count) * size, length - size)
    return jax.tree.map(joined, lax.map(one, starts))


def map_columns(function: Callable[[Array], T], matrix: Array, size: int) -> T:
    """`map_tiles` over the columns of a matrix, with no transposed or padded copy of it."""
    if (m := matrix.shape[1]) <= size:
        return function(matrix)
    return _overlapping_tiles(
        lambda at, size: function(lax.dynamic_slice_in_dim(matrix, at, size, 1)),
        m,
        size,
    )


def column_sums_by_tiles(
    function: Callable[[Array, Any, Array], T],
    matrix: Array,
    by_row: PyTree,
    by_column: Array,
) -> T:
    """`function` of a tile and the parts beside it, summed down a matrix that is large both ways.

    A tile is short and wide, so that it is read in long runs. Zeros `by_row` must add nothing.
    """
    n, m = matrix.shape
    width = min(m, tile_size(2 * _SHORT_TILE * matrix.itemsize))
    height = min(n, tile_size(2 * width * matrix.itemsize))

    def of_columns(first: Array, width: int) -> T:
        def term(top: Array) -> T:
            start = jnp.minimum(top, n - height)
            unseen = start + jnp.arange(height) >= top
            rows = jax.tree.map(
                lambda a: mask_rows(unseen, lax.dynamic_slice_in_dim(a, start, height)),
                by_row,
            )
            tile = lax.dynamic_slice(matrix, (start, first), (height, width))
            return function(
                tile, rows, lax.dynamic_slice_in_dim(by_column, first, width)
            )

        return _accumulate(term, jnp.arange(0, n, height), jnp.add, by_row)

    return _overlapping_tiles(of_columns, m, width)


def row_tile(rows: PyTree, least: int = 1) -> int:
    """How many rows `reduce_rows` takes at once."""
    n = len(jax.tree.leaves(rows)[0])
    size = max(tile_size(n_bytes(rows) // n) // 4, least)
    # A loop over rows that are sharded would gather them.
    alone = on_cpu() and jax.device_count() == 1
    return size if alone and n > 4 * size else n


def reduce_rows(
    function: Callable[[Any, Array], T],
    rows: PyTree,
    weight: Float[Array, "n"],
    combine: Callable[[Array, Array], Array] = jnp.add,
    least: int = 1,
    most: float = math.inf,
) -> T:
    """`function(rows, weight)`, as the combination of its values on tiles of rows.

    On a CPU, an intermediate the size of X costs more in page faults than in arithmetic;
    this keeps them all in the cache. Rows of no weight must contribute zero. It is not
    meant for reverse mode.
    """
    n, size = len(weight), row_tile(rows, least)
    if size == n:
        return function(rows, weight)
    count = math.ceil(n / min(size, most))
    # Tiles of an even size can be halved.
    size = 2 * math.ceil(n / count / 2)

    @jax.jit
    def term(index: Array) -> T:
        # The last tile overlaps the one before, so that no padded copy is needed.
        start = jnp.minimum(index * size, n - size)
        tile, tile_weight = jax.tree.map(
            lambda leaf: lax.dynamic_slice_in_dim(leaf, start, size), (rows, weight)
        )
        unseen = start + jnp.arange(size) >= index * size
        return function(tile, jnp.where(unseen, tile_weight, 0))

    return _accumulate(term, jnp.arange(count), combine, rows)


def _accumulate(
    term: Callable[[Any], T], items: PyTree, combine: Any, data: PyTree
) -> T:
    def add_term(total: T, item: Any) -> tuple[T, None]:
        return jax.tree.map(combine, total, summed_apart(term(item))), None

    first = jax.tree.map(lambda leaf: leaf[0], items)
    return lax.scan(add_term, _zeros(term, first, data), items)[0]


def _zeros(function: Callable[[Any], T], argument: Any, data: PyTree) -> T:
    # zeros_like keeps a carry's type in step with the data inside shard_map.
    return jax.tree.map(
        lambda out: jnp.zeros_like(jax.tree.leaves(data)[0], out.dtype, out.shape),
        jax.eval_shape(function, argument),
    )


def sum_tiles(function: Callable[[Any], Array], rows: PyTree, size: int) -> Array:
    """Add up a function over tiles of rows. Rows of zeros must add nothing."""
    if len(jax.tree.leaves(rows)[0]) <= size:
        return function(rows)
    term = jax.checkpoint(function, prevent_cse=False)
    return _accumulate(term, split_rows(rows, size), jnp.add, rows)
