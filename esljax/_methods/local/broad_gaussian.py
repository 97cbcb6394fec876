"""Local linear fits on a line under a broad Gaussian kernel, by one matmul.

Every row then has weight at every query, so the five sums of ESL 6.8 can share one set
of powers of x. Those are taken about the middle of the data and not about the query,
which costs digits that only float64 can spare. Nothing here is differentiated.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..._numerics.branches import only_if
from ..._numerics.jax_versions import fast_width
from ..._numerics.tiling import map_tiles, n_bytes, tile_size
from .windows import PAIRS_WORTH_A_SHORTCUT, Windows, column_range

# The most that centring may cancel. A window's variance is near one, in bandwidths.
_MOST_CANCELLED = 1e4
_WIDEST_RANGE = 100


def may_apply(windows: Windows, queries: Array, y: Array, degree: int) -> bool:
    """What can be told from shapes and choices alone."""
    return (
        (windows.kernel, degree, queries.shape[1], y.ndim) == ("gaussian", 1, 1, 1)
        and windows.bandwidth is not None
        and y.dtype == jnp.float64
        and len(y) * len(queries) >= PAIRS_WORTH_A_SHORTCUT
    )


def fitted_by_sums(
    windows: Windows, queries: Float[Array, "m 1"], y: Float[Array, "n"]
) -> tuple[Float[Array, "m"], Bool[Array, ""]]:
    """The fit at each query, and whether all of them are accurate."""
    assert windows.bandwidth is not None
    live, width = windows.weight > 0, windows.bandwidth.reshape(())
    extent = column_range(windows.X, live)[0]
    middle = windows.X[0, 0] + extent / 2
    x = jnp.where(live, windows.X[:, 0] - middle, 0) / width
    share = windows.weight / windows.weight.sum()
    powers = share * jnp.stack([jnp.ones_like(x), x, x * x, y, x * y])
    count = len(powers)
    powers = jnp.pad(powers, ((0, fast_width(count) - count), (0, 0)))

    def at(points: Array) -> Array:
        sums = jnp.exp(-((points[:, None] - x) ** 2) / 2) @ powers.T
        mean, square, level, cross = sums[:, 1:count].T / sums[:, 0]
        variance = square - mean**2
        value = level + (points - mean) * (cross - mean * level) / variance
        reached = sums[:, 0] > 1e-50
        accurate = (square + points**2 < _MOST_CANCELLED * variance) & reached
        return jnp.where(accurate, value, jnp.nan)

    points = (queries[:, 0] - middle) / width
    values = only_if(
        extent < _WIDEST_RANGE * jnp.abs(width),
        lambda: map_tiles(at, points, tile_size(n_bytes(x))),
        jnp.full_like(points, jnp.nan),
    )
    return values, jnp.isfinite(values).all()
