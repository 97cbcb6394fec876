"""Lower the sum of squared distances from rows to their nearest centres (ESL 14.3.6).

Lloyd's steps start from k-means++ seeds (Arthur and Vassilvitskii, 2007). They work through tiles
of rows, so nothing has an entry for every row and every centre.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.branches import batch_max, only_if
from ..._numerics.floats import divide, eps, mask_rows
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


def _first_least(values: Float[Array, "K m"]) -> Int[Array, "m"]:
    """An argmin. Written out, it is one pass that runs on a CPU's vectors."""
    if len(values) > _MOST_UNROLLED or not on_cpu():
        return lax.argmin(values, 0, jnp.int32)
    least, index = values[0], jnp.zeros_like(values[0])
    for k in range(1, len(values)):
        lower = values[k] < least
        least = lax.select(lower, values[k], least)
        index = lax.select(lower, lax.full_like(index, k), index)
    return index.astype(jnp.int32)


def nearest(Z: Float[Array, "n p"], centers: Centers) -> Int[Array, "n"]:
    """The index of each row's centre. Both should be measured from a point among them."""
    Z, centers = lax.stop_gradient((Z, centers))
    lengths = (centers**2).sum(axis=1)

    def by_products() -> Array:
        def on_tile(rows: Array) -> Array:
            return _first_least(lengths[:, None] - 2 * centers @ rows.T)

        return map_tiles(on_tile, Z, _tile(n_bytes(lengths)))

    def by_differences() -> Array:
        def on_tile(rows: Array) -> Array:
            return _first_least(squared_distances(rows, centers))

        return map_tiles(on_tile, Z, _tile(n_bytes(centers)))

    # A GPU would wait for the host to choose, which few columns do not repay.
    if not on_cpu() and Z.shape[1] <= _FEW_COLUMNS:
        return by_differences()

    def to_next(some: Array) -> Array:
        squares = squared_distances(some, centers)
        return jnp.where(squares > 0, squares, jnp.inf).min(axis=0)

    gaps = map_tiles(to_next, centers, _tile(n_bytes(centers)))
    coarse = (eps(Z) * lengths > _EXPANSION_ERROR * gaps).any()
    return lax.cond(batch_max(coarse), by_differences, by_products)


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
            return jnp.minimum(least, ((Z - center) ** 2).sum(axis=1)), center

        # Drawn in float32, so that a key gives the same start in either precision.
        draws = jax.random.uniform(key, (count,), jnp.float32).astype(Z.dtype)
        unknown, _ = varying_alike((jnp.full_like(share, jnp.inf), (Z, draws)))
        return lax.scan(seed, unknown, draws)[1]

    def sums(
        self,
        of_rows: Callable[[Array, Array], Array],
        labels: Int[Array, "n"],
        count: int,
    ) -> tuple[Float[Array, "K c"], Float[Array, "K"]]:
        """The weighted sum of `of_rows(rows, labels)` in each cluster, and its weight."""
        # A GPU would scatter in no fixed order, and a fixed point would never repeat exactly.
        scatters = on_cpu() and count > _FEW_CLUSTERS

        def on_tile(tile: tuple[Array, Array, Array]) -> Array:
            rows, share, own = tile
            values = of_rows(rows, own)
            if not scatters:
                members = jnp.where(own == jnp.arange(count)[:, None], share, 0)
                return jnp.column_stack(
                    [long_dot(members, values), members.sum(axis=1)]
                )
            values = share[:, None] * jnp.pad(
                values, ((0, 0), (0, 1)), constant_values=1
            )
            total = jax.ops.segment_sum(values, own, count, mode="promise_in_bounds")
            return lax.optimization_barrier(total)

        tile = _SCATTERED_ROWS if scatters else _tile(count * self.Z.dtype.itemsize)
        total = sum_tiles(on_tile, (*self, labels), tile)
        return total[:, :-1], total[:, -1]

    def about(self, centers: Centers) -> tuple[Centers, Centers, Float[Array, "K"]]:
        """The sums of the deviations from each centre, of their squares, and of the weights."""

        def powers(rows: Array, own: Array) -> Array:
            deviations = rows - centers[own]
            return jnp.hstack([deviations, deviations**2])

        totals, mass = self.sums(powers, nearest(self.Z, centers), len(centers))
        first, second = jnp.split(totals, 2, axis=1)
        return first, second, mass

    def variances(self, centers: Centers) -> Float[Array, "p"]:
        """Each column's mean square about the nearest centres."""
        return self.about(centers)[1].sum(axis=0)

    def step(self, old: Centers) -> Centers:
        """Move each centre to the mean of its rows, and one that has none to the farthest row."""
        labels = nearest(self.Z, old)
        totals, mass = self.sums(lambda rows, _: rows, labels, len(old))
        empty: Bool[Array, "K"] = mass == 0
        new = jnp.where(empty[:, None], old, divide(totals, mass[:, None]))

        def refilled() -> Centers:
            squares = mask_rows(
                self.share > 0, ((self.Z - new[labels]) ** 2).sum(axis=1)
            )
            # Within its rounding of a centre, a row is a copy of the others there.
            squares *= squares > (4 * eps(new)) ** 2 * (self.Z**2).sum(axis=1)
            farthest = jnp.where(
                squares.any(), self.Z[squares.argmax()], new[empty.argmax()]
            )
            return new.at[empty.argmax()].set(farthest)

        if not on_cpu():  # One more pass costs a GPU less than a wait for the host.
            return jnp.where(empty.any(), refilled(), new)
        return only_if(empty.any(), refilled, new)

    def descend(self, start: Centers, tol: Array, max_iter: Array) -> Progress:
        def advance(now: Progress) -> Progress:
            new = self.step(now.centers)
            return Progress(new, now.n_iter + 1, jnp.abs(new - now.centers).max())

        first = Progress(start, jnp.int32(0), jnp.array(jnp.inf, start.dtype))
        return lax.while_loop(
            lambda now: (now.residual > tol) & (now.n_iter < max_iter),
            advance,
            varying_alike((first, self, tol, max_iter))[0],
        )
