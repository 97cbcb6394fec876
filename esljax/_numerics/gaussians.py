"""Gaussian log densities, with each covariance held as a whitening transform.

A whitening is upper triangular, (K, p, p), or diagonal, (K, p). It takes `x - mean` to
independent standard normals. A zero on its diagonal leaves that column out.
"""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .tiling import map_tiles, n_bytes, tile_size


def log_weights(weights: Array) -> Array:
    """The logarithm, with a zero gradient where it is −inf."""
    zero = weights == 0
    return jnp.where(zero, -jnp.inf, jnp.log(jnp.where(zero, 1, weights)))


def diagonals(matrices: Float[Array, "K p *p"]) -> Float[Array, "K p"]:
    return matrices if matrices.ndim == 2 else jnp.diagonal(matrices, axis1=1, axis2=2)


def whitening_of(covariances: Float[Array, "K p *p"]) -> Float[Array, "K p *p"]:
    """The whitening of each covariance; NaN if it is not positive definite."""
    if covariances.ndim == 2:
        return lax.rsqrt(covariances)
    lower = lax.linalg.cholesky(covariances)
    identity = jnp.broadcast_to(jnp.eye(lower.shape[1], dtype=lower.dtype), lower.shape)
    return lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True).mT


def log_gaussians_of(
    deviations: Float[Array, "K p m"], whitening: Float[Array, "K p *p"]
) -> Float[Array, "K m"]:
    """From `x - mean`. Rows come last, where a CPU vectorises over them however small p is."""
    if whitening.ndim == 2:
        white = whitening[:, :, None] * deviations
    else:
        white = jnp.triu(whitening).mT @ deviations
    heights = jnp.abs(diagonals(whitening)) / math.sqrt(2 * math.pi)
    log_peak = jnp.log(jnp.where(heights > 0, heights, 1)).sum(axis=1)
    return log_peak[:, None] - (white**2).sum(axis=1) / 2


def log_gaussians(
    X: Float[Array, "m p"],
    means: Float[Array, "K p"],
    remainders: Float[Array, "K p"],
    whitening: Float[Array, "K p *p"],
) -> Float[Array, "m K"]:
    """The log density of each row under each Gaussian, centred on `means + remainders`."""

    def tile(rows: Array) -> Array:
        deviations = (rows.T - means[:, :, None]) - remainders[:, :, None]
        return log_gaussians_of(deviations, whitening).T

    return map_tiles(tile, X, max(tile_size(n_bytes(means)), 16))


def rounded_sum(large: Array, small: Array) -> tuple[Array, Array]:
    """`large + small`, and what rounding took from it, which matters at a large offset."""
    total = large + small
    return total, lax.stop_gradient((large - total) + small)
