"""Kernel ridge regression on Nyström's features, from sums over tiles of rows."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Array, Float

from ..._numerics.floats import diagonal_of, divide
from ..._numerics.linalg import rounding_level
from ..._numerics.serial_lapack import cholesky
from ..._numerics.tiling import map_tiles, sum_tiles
from .nystrom import Features
from .ridge_model import KernelRidgeModel, UnitSolution, left_out_squares


class NystromKernelRidge(KernelRidgeModel, kind="nystrom_kernel_ridge"):
    """It keeps `n_centers` rows, and the mean and the centred products of their features."""

    rows: Float[Array, "r p"]
    dual: Float[Array, "r *t"]
    whitening: Float[Array, "r r"]
    mean: Float[Array, "r"]
    products: Float[Array, "r r"]
    n: Float[Array, ""]
    loo_error: Float[Array, "*t"]
    df: Float[Array, "*t"]

    def _without_nan(self, failed: Array) -> Any:
        model = super()._without_nan(failed)
        return dataclasses.replace(model, products=jnp.where(failed, 0, model.products))

    def _variances(
        self, queries: Float[Array, "m p"], alpha: Array
    ) -> Float[Array, "m"]:
        features = Features(self.kernel, self.rows, self.whitening)
        moments = FeatureMoments(self.mean, self.products, self.n, self.fit_intercept)
        lower, alpha = moments.factor(alpha)

        def on_tile(tile: Array) -> Array:
            own = features(tile)
            # Far from the centres, the features miss part of the prior's variance.
            missed = jnp.maximum(self.kernel.diagonal(tile) - (own**2).sum(axis=1), 0)
            return moments.leverage(lower, own) + missed / alpha

        return map_tiles(on_tile, queries, features.tile)


class FeatureMoments(NamedTuple):
    """The mean of the features, which is zero with no intercept, and their products about it."""

    mean: Float[Array, "r"]
    products: Float[Array, "r r"]
    n: Float[Array, ""]
    fit_intercept: bool

    @classmethod
    def of(
        cls, features: Features, rows: Array, weight: Array, fit_intercept: bool
    ) -> "FeatureMoments":
        def summed(function: Callable[[Array, Array], Array]) -> Array:
            return sum_tiles(
                lambda tile: function(*tile), (rows, weight), features.tile
            )

        def products(tile: Array, weight: Array) -> Array:
            deviations = features(tile) - mean
            return (weight * deviations.T) @ deviations

        totals = summed(
            lambda tile, weight: weight @ features.kernel(tile, features.centers)
        )
        mean = divide(totals @ features.whitening, weight.sum()) * fit_intercept
        return cls(mean, summed(products), weight.sum(), fit_intercept)

    def factor(self, alpha: Array) -> tuple[Float[Array, "r r"], Array]:
        """Also gives alpha, raised to the least that rounding leaves in the products."""
        diagonal = lax.stop_gradient(diagonal_of(self.products))
        alpha = jnp.maximum(alpha, rounding_level(diagonal) * diagonal.max())
        return cholesky(
            self.products + alpha * jnp.eye(len(diagonal), dtype=alpha.dtype)
        ), alpha

    def leverage(
        self, lower: Array, features: Float[Array, "m r"]
    ) -> Float[Array, "m"]:
        """For each unit of weight."""
        white = solve_triangular(lower, (features - self.mean).T, lower=True)
        return (white**2).sum(axis=0) + divide(self.fit_intercept, self.n)


def solve_on_features(
    features: Features,
    moments: FeatureMoments,
    rows: Array,
    weight: Array,
    alpha: Array,
    Y: Array,
) -> UnitSolution:
    lower, used = moments.factor(alpha)

    def summed(function: Callable[..., Array]) -> Array:
        def on_tile(tile: tuple[Array, Array, Array]) -> Array:
            return function(features(tile[0]), *tile[1:])

        return sum_tiles(on_tile, (rows, weight, Y), features.tile)

    coef = cho_solve(
        (lower, True), summed(lambda F, w, Y: (w * (F - moments.mean).T) @ Y)
    )

    def squares(F: Array, w: Array, Y: Array) -> Array:
        residual, leverage = (
            Y - (F - moments.mean) @ coef,
            w * moments.leverage(lower, F),
        )
        trace = jnp.broadcast_to(leverage.sum(), Y.shape[1:])
        return jnp.stack(
            [w @ residual**2, left_out_squares(residual, 1 - leverage, w), trace]
        )

    rss, left_out, trace = summed(squares)
    of_intercept = (
        jnp.log(jnp.where(moments.n > 0, moments.n, 1)) * moments.fit_intercept
    )
    return UnitSolution(
        dual=features.whitening @ coef,
        level=-moments.mean @ coef,
        squares=rss + used * (coef**2).sum(axis=0),
        log_determinant=jnp.log(diagonal_of(lower) ** 2 / used).sum() + of_intercept,
        singular=used > alpha,
        left_out=left_out,
        df=trace[0] - moments.fit_intercept,
    )
