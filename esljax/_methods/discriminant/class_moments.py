"""The mean of each class, and the scatter about it, in two passes over the rows."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._contract.data import Data, weight_beyond
from ..._numerics.derivatives import with_derivative_of
from ..._numerics.floats import divide, finite, mask_rows, safe_sqrt
from ..._numerics.sums import GRAM_ROWS, long_dot
from ..._numerics.tiling import (
    map_tiles,
    n_bytes,
    reduce_rows,
    row_tile,
    sum_tiles,
    tile_size,
)

# Each class pads its last block, so more blocks waste less.
_BLOCKS_PER_CLASS = 8
_SPLIT_COLUMNS = 32
_FEW_PAIRS = 2**14


class ClassMoments(NamedTuple):
    """Class k has the mean `anchors[k] + offsets[k]`, where the anchor is one of its rows.

    So a column that is constant in a class has a variance of exactly zero there.
    Scatters are in units of `scale`, in which no square can overflow.
    """

    data: Data
    counts: Float[Array, "K"]
    anchors: Float[Array, "K p"]
    offsets: Float[Array, "K p"]
    scale: Float[Array, "p"]

    @classmethod
    def of(cls, data: Data) -> "ClassMoments":
        X, K = data.given_X, data.n_classes
        assert K is not None
        counts = data.counts
        heaviest = _heaviest_rows(data.y, lax.stop_gradient(data.weight), K)
        heaviest = jnp.where(counts > 0, heaviest, heaviest[counts.argmax()])
        anchors = finite(lax.stop_gradient(X[heaviest]))
        zero = jnp.zeros_like(anchors)
        shares = data.reweighted(divide(data.weight, counts[data.y]))
        rough = cls(shares, counts, anchors, zero, jnp.ones_like(anchors[0]))

        def sums(rows: Array, codes: Array, share: Array) -> Array:
            means = _class_sums(rows, codes, share, K)
            return jnp.vstack([means, long_dot(share / K, jnp.abs(rows))])

        offsets, (sizes,) = jnp.split(rough.sum(sums), [K])
        within = lax.stop_gradient(sizes)
        between = jnp.abs(anchors - anchors[0]).max(axis=0)
        scale = jnp.where(within > 0, within, jnp.where(between > 0, between, 1))
        return cls(data, counts, anchors, offsets, scale)

    @property
    def present(self) -> Bool[Array, "K"]:
        return self.counts > 0

    @property
    def degrees_of_freedom(self) -> Float[Array, ""]:
        """n − K, over the classes that are present."""
        return jnp.maximum(weight_beyond(self.counts.sum(), self.present.sum()), 0)

    def divisors(self, ddof: Any) -> Float[Array, "K"]:
        """n_k − ddof, or zero where that is not positive."""
        return jnp.maximum(weight_beyond(self.counts, ddof), 0)

    @property
    def _rows(self) -> tuple[Array, Array, Array]:
        return self.data.given_X, self.data.y, self.data.weight

    def deviations(self, X: Array, codes: Array, weight: Array) -> Array:
        """Some rows less the means of their classes, in units of `scale`."""
        deviations = (X - self.anchors[codes]) - self.offsets[codes]
        return mask_rows(weight > 0, deviations) / self.scale

    def sum(self, term: Callable[[Array, Array, Array], Array]) -> Array:
        """Add up `term(deviations, codes, weight)` over cache-sized tiles of rows.

        `term` must not close over traced values.
        """

        def on_tile(moments: ClassMoments, rows: Any, weight: Array) -> Array:
            X, codes = rows
            return term(moments.deviations(X, codes, weight), codes, weight)

        def by_reshaping(moments: ClassMoments) -> Array:
            *rows, weight = moments._rows
            size = max(tile_size(4 * n_bytes(moments.scale)), len(moments.scale))
            return sum_tiles(lambda tile: on_tile(moments, *tile), (rows, weight), size)

        frozen = lax.stop_gradient(self)
        *rows, weight = frozen._rows
        if row_tile(rows, GRAM_ROWS) == len(weight):
            return by_reshaping(self)
        # Reshaping has a reverse mode, but copies X unless the tiles divide it evenly.
        total = reduce_rows(partial(on_tile, frozen), rows, weight, least=GRAM_ROWS)
        return with_derivative_of(by_reshaping, total, self)

    def residuals(self) -> Float[Array, "n p"]:
        """Each row less the mean of its class."""
        return self.deviations(*self._rows)

    def spread_of_means(
        self, shares: Float[Array, "K"]
    ) -> tuple[Float[Array, "p"], Float[Array, "p"], Float[Array, "K p"]]:
        """The mean of the class means, in two parts, and how far each lies from it."""
        means = mask_rows(self.present, (self.anchors - self.anchors[0]) + self.offsets)
        middle = shares @ means
        return self.anchors[0], middle, mask_rows(self.present, means - middle)

    def pooled_scatter(self) -> Float[Array, "p p"]:
        return self.sum(lambda rows, _, weight: _scatter(rows, weight))

    def sums_of_squares(self) -> Float[Array, "K p"]:
        K = len(self.counts)
        return self.sum(
            lambda rows, codes, weight: _class_sums(rows**2, codes, weight, K)
        )

    def scatters(self) -> Float[Array, "K p p"]:
        """One for each class, for the work of one: rows are gathered in blocks of a class."""
        X, codes, weight = self._rows
        (n, p), K = X.shape, len(self.counts)
        size = min(max(math.ceil(n / (K * _BLOCKS_PER_CLASS)), p, 32), n)
        members, owners = _blocks(codes, K, size)

        def scatter(rows: Int[Array, "size"], owner: Int[Array, ""]) -> Array:
            w = weight.at[rows].get(mode="fill", fill_value=0)
            block = X.at[rows].get(mode="clip")
            return _scatter(self.deviations(block, owner, w), w)

        parts = map_tiles(
            lambda blocks: jax.vmap(scatter)(*blocks),
            (members, owners),
            tile_size(2 * size * n_bytes(self.scale)),
        )
        # A class has at most 8K blocks, too few for this sum to drift.
        return jax.ops.segment_sum(parts, owners, K)

    def spherical(self, variances: Float[Array, "p"]) -> Float[Array, "p"]:
        """σ̂²I in units of `scale`, where σ̂² is the mean variance in the user's units."""
        ratio = self.relative_scale(variances)
        return (ratio**2 * variances).mean() / ratio**2

    def relative_scale(self, variances: Float[Array, "p"]) -> Float[Array, "p"]:
        """`scale` in one unit for all columns, clipped where a column could not matter."""
        largest = jnp.where(variances > 0, self.scale, 0).max()
        least = float(jnp.finfo(variances.dtype).tiny) ** 0.25
        return jnp.clip(divide(self.scale, largest), least, 1 / least)


def _heaviest_rows(codes: Int[Array, "n"], weight: Array, K: int) -> Int[Array, "K"]:
    """The first in each class. A search of all rows for each compiles faster than scatters."""
    if K * len(codes) <= _FEW_PAIRS:
        return jnp.where(codes == jnp.arange(K)[:, None], weight, 0).argmax(axis=1)
    most, last = jax.ops.segment_max(weight, codes, K), len(codes) - 1
    candidates = jnp.where(weight == most[codes], jnp.arange(len(codes)), last)
    return jax.ops.segment_min(candidates, codes, K)


def _class_sums(
    rows: Float[Array, "m p"], codes: Int[Array, "m"], weight: Array, n_classes: int
) -> Float[Array, "K p"]:
    """By a product with the indicators. `segment_sum` adds one row at a time, and drifts."""

    def on_tile(tile: tuple[Array, Array, Array]) -> Array:
        rows, codes, weight = tile
        return long_dot(
            jnp.where(codes == jnp.arange(n_classes)[:, None], weight, 0), rows
        )

    size = max(tile_size(n_classes * rows.itemsize), GRAM_ROWS)
    return sum_tiles(on_tile, (rows, codes, weight), size)


def _scatter(rows: Float[Array, "m p"], weight: Float[Array, "m"]) -> Array:
    rows = rows * safe_sqrt(weight)[:, None]
    if rows.shape[1] < _SPLIT_COLUMNS:
        return long_dot(rows.T, rows)
    # A CPU multiplies faster with the transpose written out, and symmetry saves a block.
    half, rows = rows.shape[1] // 2, lax.optimization_barrier(rows)
    columns = lax.optimization_barrier(rows.T)
    top, bottom = columns[:half] @ rows, columns[half:] @ rows[:, half:]
    return jnp.vstack([top, jnp.hstack([top[:, half:].T, bottom])])


def _blocks(
    codes: Int[Array, "n"], n_classes: int, size: int
) -> tuple[Int[Array, "blocks size"], Int[Array, "blocks"]]:
    """Row numbers in blocks of one class each, padded with n, and each block's class."""
    n = len(codes)
    n_blocks = n // size + n_classes
    seen = jax.nn.one_hot(codes, n_classes, dtype=jnp.int32).cumsum(axis=0)
    used = -(-seen[-1] // size)
    ends = used.cumsum()
    rows = jnp.arange(n, dtype=jnp.int32)
    places = (ends - used)[codes] * size + seen[rows, codes] - 1
    members = jnp.full(n_blocks * size, n, jnp.int32).at[places].set(rows)
    owners = (jnp.arange(n_blocks)[:, None] >= ends[:-1]).sum(axis=1)
    return members.reshape(n_blocks, size), owners
