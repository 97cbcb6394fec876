"""K-means clustering (ESL 14.3.6)."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ..._contract.compiling import program
from ..._contract.data import Data
from ..._contract.labels import NO_CLASS
from ..._contract.programs import Plan
from ..._contract.run import run_optimized
from ..._contract.sample import Sample, unlabelled_sample
from ..._contract.settings import Setting, bounded, size, split_key, stopping
from ..._contract.status import Status, flag, worst
from ..._contract.table_calls import takes_formula
from ..._contract.tables.schema import Schema
from ..._numerics.centering import rough_mean
from ..._numerics.floats import divide, mask_rows, safe_sqrt
from ..._numerics.gaussians import rounded_sum
from ..._numerics.sums import column_sums
from ..._numerics.tiling import (
    map_tiles,
    n_bytes,
    padded_for_tiles,
    reduce_rows,
    tile_size,
)
from ..._solvers.clusters.kmeans import Clustering, nearest
from ..bases.step import Step


class Clusters(Step, kind="kmeans"):
    """`transform` gives the distance to each of `centers`, and `predict` the index of the nearest.

    `sizes` holds the weight in each cluster, and `inertia` the weighted sum of squared distances
    to the centres. `remainders` is what rounding took from `centers`.
    """

    centers: Float[Array, "K p"]
    remainders: Float[Array, "K p"]
    sizes: Float[Array, "K"]
    inertia: Float[Array, ""]
    n_iter: Int[Array, ""]
    residual: Float[Array, ""]

    trainable_fields = ("centers",)
    _plan = Plan("m", light=False)
    _remedies = {
        Status.COLLAPSED: "there are fewer distinct rows than clusters. Lower n_clusters."
    }

    @property
    def n_features(self) -> int:
        return self.centers.shape[-1]

    @property
    def _outputs(self) -> Schema:
        return Schema(tuple(f"distance{k}" for k in range(self.sizes.shape[-1])))

    def output(self, X: Float[Array, "m p"]) -> Float[Array, "m K"]:
        def on_tile(rows: Array) -> Array:
            steps = (rows.T - self.centers[:, :, None]) - self.remainders[:, :, None]
            return safe_sqrt((steps**2).sum(axis=1)).T

        return map_tiles(on_tile, X, tile_size(n_bytes(self.centers)))

    def predict(self, X: Any) -> Int[Array, "m"]:
        """The index of each row's nearest centre; -1 where the row is not finite."""
        return _as_index(self._evaluate(Clusters._nearest, X))

    def _nearest(self, X: Float[Array, "m p"]) -> Float[Array, "m"]:
        """As floats, which can be NaN."""
        origin = self.centers[self.sizes.argmax()]
        centers = (self.centers - origin) + self.remainders
        # A common unit changes no cluster, and keeps the squares in range.
        unit = jnp.where(centers.any(), jnp.abs(centers).max(), 1)
        return nearest((X - origin) / unit, centers / unit).astype(X.dtype)


@program("m")
def _as_index(index: Float[Array, "m"]) -> Int[Array, "m"]:
    return jnp.where(jnp.isnan(index), NO_CLASS, index).astype(jnp.int32)


@takes_formula
def kmeans(
    X: Any,
    n_clusters: int,
    key: Array | None = None,
    *,
    n_starts: int = 10,
    sample_weight: Any = None,
    init: Any = None,
    tol: Any = None,
    max_iter: Any = 1000,
) -> Clusters:
    """Minimise the sum of squared distances from the rows to their nearest centres (ESL 14.3.6).

    `X` is (n, p), and its columns are used as given. `key` draws `n_starts` k-means++ starts,
    which run as one batch. The best is kept, with its centres in the order of their first
    coordinate. `init`, a model or (K, p) centres, replaces those starts and keeps its order.

    A centre that loses all its rows moves to the farthest row. Lloyd's steps stop when no centre
    moves by more than `tol` times the root mean square of the centred entries: 1e-6 in float32,
    and 1e-12 in float64. The fit is differentiable in `X` and the weights, with each row held in
    its cluster.

    >>> model = esl.kmeans(X.at[:30].add(8), 2, jax.random.key(0))
    >>> print(model.sizes.round(), model.predict(X[:2] + 8))
    [70. 30.] [1 1]
    """
    sample = unlabelled_sample(X, sample_weight).with_every_level()
    count = size("n_clusters", n_clusters, most=len(sample.X))
    start = None if init is None else _start(init, sample, count)
    keys = split_key(key, size("n_starts", n_starts)) if init is None else None
    limits = stopping(tol, max_iter, sample.dtype, tol32=1e-6, tol64=1e-12)
    return run_optimized(_fit, sample, keys, start, *limits, count=count)


def _start(init: Any, sample: Sample, count: int) -> Setting:
    given = (
        init.centers if isinstance(init, Clusters) else sample.schema.rows("init", init)
    )
    return bounded("init", given, [(count, sample.n_columns)])


def _common_unit(
    X: Float[Array, "n p"], share: Float[Array, "n"], origin: Float[Array, "p"]
) -> Float[Array, ""]:
    """It keeps the squares in range and the ratios of distances as they are."""

    def on_tile(rows: Array, share: Array) -> Array:
        return jnp.abs(mask_rows(share > 0, rows - origin)).max()

    largest = reduce_rows(on_tile, X, share, jnp.maximum)
    # Beyond this, the reciprocal would underflow.
    limit = 1 / jnp.finfo(X.dtype).tiny
    return jnp.where(largest > 0, jnp.minimum(largest, limit), 1)


def _fit(
    data: Data,
    keys: Array | None,
    start: Array | None,
    tol: Array,
    max_iter: Array,
    *,
    count: int,
) -> Clusters:
    given = lax.stop_gradient((data.given_X, data.share))
    origin = rough_mean(*given)
    deviations = mask_rows(data.share > 0, data.given_X - origin)
    unit = _common_unit(*given, origin)
    Z, share = padded_for_tiles((deviations * (1 / unit), data.share))
    # XLA would otherwise write the rows out twice, once whole and once as tiles.
    rows = Clustering(lax.optimization_barrier(Z), share)
    frozen, tol, max_iter = lax.stop_gradient((rows, tol, max_iter))
    squares = reduce_rows(lambda Z, share: column_sums(share, Z**2), *frozen)
    spread = jnp.sqrt(squares.mean())
    tol *= spread
    if start is None:
        tries = jax.vmap(
            lambda key: frozen.descend(frozen.seeds(key, count), tol, max_iter)
        )(keys)
        several = len(tries.centers) > 1
        best = (
            jax.vmap(frozen.variances)(tries.centers).sum(axis=1).argmin()
            if several
            else 0
        )
        found = jax.tree.map(lambda leaf: leaf[best], tries)
        found = found._replace(centers=found.centers[jnp.argsort(found.centers[:, 0])])
    else:
        start = lax.stop_gradient((start - origin) / unit)
        found = frozen.descend(start, tol, max_iter)

    # A second pass about the centres carries the derivatives, and mends their rounding.
    totals, squares, mass = rows.about(found.centers)
    shift = divide(totals, mass[:, None])
    within = (squares - totals * shift).sum()
    centers = (found.centers + shift) * unit
    return Clusters(
        worst(
            flag(Status.NOT_CONVERGED, ~(found.residual <= tol)),
            flag(Status.COLLAPSED, (mass == 0) & (found.residual <= tol)),
        ),
        *rounded_sum(origin, centers),
        sizes=data.n * mass,
        inertia=data.n * jnp.maximum(within, 0) * unit**2,
        n_iter=found.n_iter,
        residual=divide(found.residual, spread),
    )
