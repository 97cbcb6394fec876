"""Gaussian radial basis functions (ESL 6.7)."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..._contract.data import Data
from ..._contract.run import run_light
from ..._contract.sample import unlabelled_sample
from ..._contract.settings import bounded, positive, size, switch
from ..._contract.status import ok_status
from ..._contract.tables.expressions import in_formulas
from ..._numerics.centering import centered
from ..._numerics.floats import divide, safe_sqrt
from ..._numerics.tiling import n_bytes, tile_size, tiled_vmap
from .step import Step, require_room

_DEFAULT_CENTERS = 10


class RadialBasis(Step, kind="radial_basis"):
    """A Gaussian bump at each of `centers`."""

    centers: Float[Array, "q p"]
    bandwidth: Float[Array, "*q"]
    normalize: bool = eqx.field(static=True)

    trainable_fields = ("centers", "bandwidth")

    @property
    def n_features(self) -> int:
        return self.centers.shape[-1]

    def output(self, X: Float[Array, "m p"]) -> Float[Array, "m q"]:
        _require_room(len(X), len(self.centers))

        def bumps(row: Array) -> Array:
            steps = (row - self.centers) / self.bandwidth[..., None]
            exponent = -(steps**2).sum(axis=1) / 2
            return jax.nn.softmax(exponent) if self.normalize else jnp.exp(exponent)

        return tiled_vmap(bumps, X, tile_size(n_bytes(self.centers)))


@in_formulas
def radial_basis(
    X: Any,
    centers: Any = None,
    bandwidth: Any = None,
    *,
    n_centers: int | None = None,
    normalize: bool = False,
    sample_weight: Any = None,
) -> RadialBasis:
    """The features `exp(-‖x - center‖² / (2·bandwidth²))` (ESL 6.28).

    `centers` is (q, p). Without it, `n_centers` rows of `X` (10 by default) are chosen to
    cover the data: the row nearest the mean, then each time the row farthest from those
    chosen. `bandwidth` is a scalar or (q,), and defaults to the mean distance from a
    centre to the next. `normalize` makes each row's features sum to one (ESL 6.30).
    The step is differentiable in `X`, `centers` and `bandwidth`.

    >>> step = esl.radial_basis(X, centers=X[:4], bandwidth=1.5)
    >>> print(step.transform(X)[:4].diagonal())
    [1. 1. 1. 1.]
    """
    sample = unlabelled_sample(X, sample_weight).with_every_level()
    if centers is None:
        n = len(sample.X)
        count = min(_DEFAULT_CENTERS, n) if n_centers is None else n_centers
        count = size("n_centers", count, most=n)
    elif n_centers is not None:
        raise ValueError("Give centers or n_centers, not both.")
    else:
        rows = sample.schema.rows("centers", centers)
        centers, count = bounded("centers", rows, [(None, sample.n_columns)]), len(rows)
    _require_room(len(sample.X), count)
    if bandwidth is not None:
        bandwidth = positive("bandwidth", bandwidth, [(), (count,)])
    normalize = switch("normalize", normalize)
    return run_light(_fit, sample, centers, bandwidth, count=count, normalize=normalize)


def _require_room(n_rows: int, count: int) -> None:
    require_room(n_rows, count, "Use fewer centers")


def _fit(
    data: Data,
    centers: Array | None,
    bandwidth: Array | None,
    *,
    count: int,
    normalize: bool,
) -> RadialBasis:
    deviations = centered(data.X, data.share).values
    largest = lax.stop_gradient(jnp.abs(deviations).max())
    unit = jnp.where(largest > 0, largest, 1)
    from_mean = ((deviations / unit) ** 2).sum(axis=1)
    if centers is None:
        start = jnp.where(data.live, from_mean, jnp.inf).argmin()
        centers = data.X[_farthest_first(data, start, unit, count)]
    if bandwidth is None:
        # A lone centre has no neighbour, and takes the radius of the data.
        spacing, radius = _spacing(centers, unit), safe_sqrt(data.share @ from_mean)
        width = jnp.where(spacing > 0, spacing, jnp.where(radius > 0, radius, 1))
        bandwidth = unit * width
    return RadialBasis(ok_status(), centers, bandwidth, normalize)


def _farthest_first(data: Data, start: Array, unit: Array, count: int) -> Array:
    X = lax.stop_gradient(data.X)

    def choose(
        state: tuple[Array, Array], _: None
    ) -> tuple[tuple[Array, Array], Array]:
        row, nearest = state
        nearest = jnp.minimum(nearest, (((X - X[row]) / unit) ** 2).sum(axis=1))
        return (nearest.argmax(), nearest), row

    nearest = jnp.where(data.live, jnp.inf, -jnp.ones_like(X[:, 0]))
    return lax.scan(choose, (start, nearest), length=count)[1]


def _spacing(centers: Float[Array, "q p"], unit: Array) -> Float[Array, ""]:
    """The mean distance, in `unit`, from a centre to the nearest that differs from it."""

    def to_nearest(center: Array) -> Array:
        squares = (((centers - center) / unit) ** 2).sum(axis=1)
        return safe_sqrt(squares[jnp.where(squares > 0, squares, jnp.inf).argmin()])

    gaps = tiled_vmap(to_nearest, centers, tile_size(n_bytes(centers)))
    return divide(gaps.sum(), (gaps > 0).sum().astype(gaps.dtype))
