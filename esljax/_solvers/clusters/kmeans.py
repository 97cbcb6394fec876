"""Lower the sum of squared distances to K centres, to start a mixture.

This takes a few of Lloyd's steps from k-means++ seeds (Arthur and Vassilvitskii, 2007).
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..._numerics.floats import divide
from ..._numerics.sums import long_dot

_LLOYD_STEPS = 5


def kmeans(
    Z: Float[Array, "n p"], share: Float[Array, "n"], key: Array, count: int
) -> tuple[Float[Array, "K p"], Float[Array, "p"]]:
    """The centres, and each column's variance about them."""

    def seed(nearest: Array, draw: Array) -> tuple[Array, Array]:
        # Inverting the distribution function picks a row of weight 2 as it would two rows.
        odds = jnp.where(jnp.isinf(nearest), 1, nearest) * share
        odds = jnp.where(odds.any(), odds, share)
        reached = jnp.cumsum(odds) >= draw * odds.sum()
        center = Z[jnp.argmax(reached & (odds > 0))]
        return jnp.minimum(nearest, ((Z - center) ** 2).sum(axis=1)), center

    def assign(centers: Array) -> Array:
        return ((centers**2).sum(axis=1) - 2 * Z @ centers.T).argmin(axis=1)

    def recenter(_: Array, centers: Array) -> Array:
        members = jax.nn.one_hot(assign(centers), count, dtype=Z.dtype).T * share
        mass = members.sum(axis=1, keepdims=True)
        return jnp.where(mass > 0, divide(long_dot(members, Z), mass), centers)

    # Drawn in float32, so that a key gives the same start in either precision.
    draws = jax.random.uniform(key, (count,), jnp.float32).astype(Z.dtype)
    _, seeds = lax.scan(seed, jnp.full_like(share, jnp.inf), draws)
    centers = lax.fori_loop(0, _LLOYD_STEPS, recenter, seeds)
    return centers, long_dot(share, (Z - centers[assign(centers)]) ** 2)
