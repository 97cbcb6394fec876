"""The mean of each class, and the scatter about it, in two passes over the rows."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._core.data import Data, mask_rows
from .._core.linalg import divide, safe_sqrt
from .._core.tiling import map_tiles, n_bytes, sum_tiles, tile_size

# Each class pads its last block, so more blocks waste less.
_BLOCKS_PER_CLASS = 8
_SPLIT_COLUMNS = 32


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
        X, K = data.unmasked_X, data.indicators.shape[1]
        weights = data.indicators * data.weight[:, None]
        counts = weights.sum(axis=0)
        heaviest = weights.argmax(axis=0)
        heaviest = jnp.where(counts > 0, heaviest, heaviest[counts.argmax()])
        anchors = lax.stop_gradient(X[heaviest])
        zero = jnp.zeros_like(anchors)
        rough = cls(data, counts, anchors, zero, jnp.ones_like(X[0]))

        def sums(rows: Array, codes: Array, weight: Array) -> Array:
            rows = rows * divide(weight, counts[codes])[:, None]
            return jnp.stack(
                [jax.ops.segment_sum(part, codes, K) for part in (rows, jnp.abs(rows))]
            )

        offsets, sizes = rough.sum(sums)
        within = lax.stop_gradient(sizes.max(axis=0))
        between = jnp.abs(anchors - anchors[0]).max(axis=0)
        scale = jnp.where(within > 0, within, jnp.where(between > 0, between, 1))
        return rough._replace(offsets=offsets, scale=scale)

    @property
    def present(self) -> Bool[Array, "K"]:
        return self.counts > 0

    @property
    def degrees_of_freedom(self) -> Float[Array, ""]:
        """n − K, over the classes that are present."""
        return jnp.maximum(self.counts.sum() - self.present.sum(), 0)

    @property
    def _rows(self) -> tuple[Array, Array, Array]:
        return self.data.unmasked_X, self.data.y, self.data.weight

    @property
    def _tile(self) -> int:
        return max(tile_size(4 * n_bytes(self.scale)), len(self.scale))

    def _deviations(self, X: Array, codes: Array, weight: Array) -> Array:
        deviations = (X - self.anchors[codes]) - self.offsets[codes]
        return mask_rows(weight > 0, deviations) / self.scale

    def sum(self, term: Callable[[Array, Array, Array], Array]) -> Array:
        """Add up `term(deviations, codes, weight)` over cache-sized tiles of rows."""
        return sum_tiles(
            lambda tile: term(self._deviations(*tile), *tile[1:]),
            self._rows,
            self._tile,
        )

    def residuals(self) -> Float[Array, "n p"]:
        """Each row less the mean of its class."""
        return self._deviations(*self._rows)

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
            lambda rows, codes, weight: jax.ops.segment_sum(
                weight[:, None] * rows**2, codes, K
            )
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
            return _scatter(self._deviations(block, owner, w), w)

        parts = map_tiles(
            lambda blocks: jax.vmap(scatter)(*blocks),
            (members, owners),
            tile_size(2 * size * n_bytes(self.scale)),
        )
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


def _scatter(rows: Float[Array, "m p"], weight: Float[Array, "m"]) -> Array:
    columns = (rows * safe_sqrt(weight)[:, None]).T
    if len(columns) < _SPLIT_COLUMNS:
        return columns @ columns.T
    # A CPU multiplies faster with the transpose written out, and symmetry saves a block.
    half = len(columns) // 2
    columns = lax.optimization_barrier(columns)
    top, bottom = columns[:half] @ columns.T, columns[half:] @ columns[half:].T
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
