"""Lower the sum of squared distances from rows to their nearest centres (ESL 14.3.6).

Lloyd's steps start from k-means++ seeds (Arthur and Vassilvitskii, 2007). They work through tiles
of rows, so nothing has an entry for every row and every centre.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.branches import batch_max, only_if
from ..._numerics.floats import divide, eps, mask_rows
from ..._numerics.jax_versions import FUSES_ACROSS_BARRIERS
from ..._numerics.sharding import varying_alike
from ..._numerics.sums import long_dot
from ..._numerics.tiling import map_tiles, n_bytes, on_cpu, sum_tiles, tile_size

Centers = Float[Array, "K p"]

# Expanding a squared distance may lose this share of that between the two nearest centres.
_EXPANSION_ERROR = 1e-4
_FEWEST_TILED_ROWS, _MOST_UNROLLED, _FEW_COLUMNS = 64, 64, 16
# Rows are added to their clusters one at a time, and a longer float32 sum would drift.
_SCATTERED_ROWS, _FEW_CLUSTERS = 4096, 8


class Progress(NamedTuple):
    """`residual` is the furthest that a centre moved in the last step."""

    centers: Centers
    n_iter: Int[Array, ""]
    residual: Float[Array, ""]


def squared_distances(
    rows: Float[Array, "m p"], centers: Centers
) -> Float[Array, "K m"]:
    return ((rows.T - centers[:, :, None]) ** 2).sum(axis=1)


def _tile(row_bytes: int) -> int:
    return max(tile_size(row_bytes // 2), _FEWEST_TILED_ROWS)


def _first_least(values: Callable[[Any], Array], count: int) -> Int[Array, "m"]:
    """The k at which `values(k)` is least. Written out, it is one pass on a CPU's vectors."""
    # Sums that are not scattered compare each label with every cluster.
    repeated = FUSES_ACROSS_BARRIERS and not _scatters(count)
    if count > _MOST_UNROLLED or repeated or not on_cpu():
        return lax.argmin(values(np.s_[:]), 0, jnp.int32)
    least = values(0)
    index = jnp.zeros_like(least)
    for k in range(1, count):
        own = values(k)
        lower = own < least
        least = lax.select(lower, own, least)
        index = lax.select(lower, lax.full_like(index, k), index)
    # Fused into its reader, the search would run on one core.
    return lax.optimization_barrier(index.astype(jnp.int32))


def _nearest_by_product(
    columns: Float[Array, "p m"], centers: Centers, factor: Array | int = 1
) -> Int[Array, "m"]:
    """For rows that come as `columns`, each times a positive `factor`."""
    products, lengths = -2 * centers @ columns, (centers**2).sum(axis=1, keepdims=True)
    return _first_least(lambda k: products[k] + lengths[k] * factor, len(centers))


def _is_small(centers: Centers) -> bool:
    """Whether a CPU does better to write out each difference than to call for a product."""
    return on_cpu() and centers.size <= _MOST_UNROLLED


def _nearest_by_differences(
    Z: Float[Array, "n p"], centers: Centers
) -> Int[Array, "n"]:
    def on_tile(rows: Array) -> Array:
        if _is_small(centers):
            steps = map(jnp.subtract, rows.T, centers.T[:, :, None])
            squares = functools.reduce(jnp.add, map(jnp.square, steps))
        else:
            squares = squared_distances(rows, centers)
        return _first_least(lambda k: squares[k], len(centers))

    return map_tiles(on_tile, Z, _tile(n_bytes(centers)))


def _either(
    centers: Centers,
    by_differences: Callable[[], Array],
    by_product: Callable[[], Array],
) -> Array:
    """A product is the faster, unless it would lose the gap between two centres to rounding."""
    # A GPU would wait for the host to choose, which few columns do not repay.
    if _is_small(centers) or (not on_cpu() and centers.shape[1] <= _FEW_COLUMNS):
        return by_differences()

    def to_next(some: Array) -> Array:
        squares = squared_distances(some, centers)
        return jnp.where(squares > 0, squares, jnp.inf).min(axis=0)

    gaps = map_tiles(to_next, centers, _tile(n_bytes(centers)))
    lengths = (centers**2).sum(axis=1)
    coarse = (eps(centers) * lengths > _EXPANSION_ERROR * gaps).any()
    return lax.cond(batch_max(coarse), by_differences, by_product)


def nearest(Z: Float[Array, "n p"], centers: Centers) -> Int[Array, "n"]:
    """The index of each row's centre. Both should be measured from a point among them."""
    Z, centers = lax.stop_gradient((Z, centers))

    def by_product() -> Array:
        def on_tile(rows: Array) -> Array:
            return _nearest_by_product(rows.T, centers)

        return map_tiles(on_tile, Z, _tile(sum(centers.shape) * centers.itemsize))

    return _either(centers, lambda: _nearest_by_differences(Z, centers), by_product)


def _scatters(count: int) -> bool:
    # A GPU would scatter in no fixed order, and a fixed point would never repeat exactly.
    return on_cpu() and count > _FEW_CLUSTERS


def _cluster_sums(
    labels: Int[Array, "m"], count: int, *terms: Array
) -> Float[Array, "K c"]:
    """Those of each array of `terms`, side by side."""
    if _scatters(count):
        add = functools.partial(jax.ops.segment_sum, mode="promise_in_bounds")
        return jnp.hstack(
            lax.optimization_barrier([add(t, labels, count) for t in terms])
        )
    members = (labels == jnp.arange(count)[:, None]).astype(terms[0].dtype)
    return jnp.hstack(
        [
            long_dot(members, t)
            if t.shape[1] > 1
            else (members * t.T).sum(axis=1, keepdims=True)
            for t in terms
        ]
    )


class Clustering(NamedTuple):
    """Centred rows, and their weights, which sum to one."""

    Z: Float[Array, "n p"]
    share: Float[Array, "n"]

    def seeds(self, key: Array, count: int) -> Centers:
        Z, share = self

        def seed(least: Array, draw: Array) -> tuple[Array, Array]:
            # Inverting the distribution function picks a row of weight 2 as it would two rows.
            odds = jnp.where(jnp.isinf(least), 1, least) * share
            odds = jnp.where(odds.any(), odds, share)
            running = jnp.cumsum(odds)
            reached = running >= draw * jnp.where(odds > 0, running, 0).max()
            center = Z[jnp.argmax(reached & (odds > 0))]
            squares = map_tiles(
                lambda rows: ((rows - center) ** 2).sum(axis=1),
                Z,
                self._tile_rows(count),
            )
            return jnp.minimum(least, squares), center

        # Drawn in float32, so that a key gives the same start in either precision.
        draws = jax.random.uniform(key, (count,), jnp.float32).astype(Z.dtype)
        unknown, _ = varying_alike((jnp.full_like(share, jnp.inf), (Z, draws)))
        return lax.scan(seed, unknown, draws)[1]

    def _tile_rows(self, count: int) -> int:
        size = _tile((count + 2 * self.Z.shape[1]) * self.Z.dtype.itemsize)
        drifts = _scatters(count) and self.Z.dtype == jnp.float32
        return min(size, _SCATTERED_ROWS) if drifts else size

    def _sum_tiles(
        self, function: Callable[..., Array], count: int, *by_row: Array
    ) -> Array:
        size = self._tile_rows(count)
        return sum_tiles(lambda tile: function(*tile), (*self, *by_row), size)

    def about(self, centers: Centers) -> tuple[Centers, Centers, Float[Array, "K"]]:
        """The sums of the deviations from each centre, of their squares, and of the weights."""

        def on_tile(rows: Array, share: Array, own: Array) -> Array:
            deviations = rows - centers[own]
            first = share[:, None] * deviations
            return _cluster_sums(
                own, len(centers), first, first * deviations, share[:, None]
            )

        totals = self._sum_tiles(on_tile, len(centers), nearest(self.Z, centers))
        first, second = jnp.split(totals[:, :-1], 2, axis=1)
        return first, second, totals[:, -1]

    def variances(self, centers: Centers) -> Float[Array, "p"]:
        """Each column's mean square about the nearest centres."""
        return self.about(centers)[1].sum(axis=0)

    def lloyd_step(self, count: int) -> Callable[[Centers], Centers]:
        """A step for a loop, with what does not depend on the centres done beforehand."""

        def layouts(rows: Array, share: Array) -> tuple[Array, Array, Array]:
            # One weighted copy serves both the product and the sums.
            terms = lax.optimization_barrier(share[:, None] * rows)
            return terms, terms.T, rows.T

        whole = None
        if len(self.Z) <= self._tile_rows(count):
            whole = tuple(map(lax.optimization_barrier, layouts(*self)))

        def on_tile(old: Centers, exact: bool, rows: Array, share: Array) -> Array:
            terms, weighted_columns, columns = whole or layouts(rows, share)
            labels = (
                _nearest_by_differences(columns.T, old)
                if exact
                else _nearest_by_product(weighted_columns, old, share)
            )
            return _cluster_sums(labels, count, terms, share[:, None])

        def step(old: Centers) -> Centers:
            def sums(exact: bool) -> Array:
                return self._sum_tiles(functools.partial(on_tile, old, exact), count)

            found = _either(old, lambda: sums(True), lambda: sums(False))
            return self._moved(old, found[:, :-1], found[:, -1])

        return step

    def _moved(self, old: Centers, totals: Centers, mass: Float[Array, "K"]) -> Centers:
        """Each centre at the mean of its rows, and one that has none at the farthest row."""
        empty: Bool[Array, "K"] = mass == 0
        new = jnp.where(empty[:, None], old, divide(totals, mass[:, None]))

        def from_own_center(rows: Array) -> Array:
            labels = _nearest_by_differences(rows, old)
            squares = ((rows - new[labels]) ** 2).sum(axis=1)
            # Within its rounding of a centre, a row is a copy of the others there.
            return squares * (squares > (4 * eps(new)) ** 2 * (rows**2).sum(axis=1))

        def refilled() -> Centers:
            squares = map_tiles(from_own_center, self.Z, _tile(n_bytes(old)))
            squares = mask_rows(self.share > 0, squares)
            farthest = jnp.where(
                squares.any(), self.Z[squares.argmax()], new[empty.argmax()]
            )
            return new.at[empty.argmax()].set(farthest)

        if not on_cpu():  # One more pass costs a GPU less than a wait for the host.
            return jnp.where(empty.any(), refilled(), new)
        return only_if(empty.any(), refilled, new)

    def descend(self, start: Centers, tol: Array, max_iter: Array) -> Progress:
        step = self.lloyd_step(len(start))

        def advance(now: Progress) -> Progress:
            new = step(now.centers)
            return Progress(new, now.n_iter + 1, jnp.abs(new - now.centers).max())

        first = Progress(start, jnp.int32(0), jnp.array(jnp.inf, start.dtype))
        return lax.while_loop(
            lambda now: (now.residual > tol) & (now.n_iter < max_iter),
            advance,
            varying_alike((first, self, tol, max_iter))[0],
        )
