"""A least squares fit under the Gaussian model (ESL 3.2)."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ..._contract.data import Data
from ..._contract.linear import Linear
from ..._contract.status import Status, flag, ok_status, worst
from ..._numerics.centering import root_mean_square
from ..._numerics.floats import divide, eps, fill, mask_rows
from ..._numerics.sums import long_dot
from ..._numerics.tiling import n_bytes, tile_size, tiled_vmap
from .geometry import Geometry
from .inputs import Counts, cluster_covariance, model_status
from .leverage import Leverage

# A fit this many standard errors from the optimum was not made on these data.
OFF_OPTIMUM = 0.1
# A solver may leave a fit this many roundings from the optimum, and an effect this many.
FIT_ROUNDINGS, _EFFECT_ROUNDINGS = 100, 30


class Noise(NamedTuple):
    """The standard error of a coordinate, and one rounding of a fitted value."""

    error: Float[Array, "t"]
    rounding: Float[Array, "t"]

    def hides(self, effect: Float[Array, "... t"]) -> Bool[Array, "... t"]:
        """Whether an effect and its error are both rounding, so that their ratio is too."""
        faint = effect <= _EFFECT_ROUNDINGS * self.rounding
        return (self.error <= self.rounding) & faint


class GaussianFit(NamedTuple):
    """Residuals and their size. One response has a response axis too."""

    data: Data
    counts: Counts
    model: Linear
    geometry: Geometry
    residual: Float[Array, "n t"]
    rms: Float[Array, "t"]
    rounding: Float[Array, "t"]
    df: Float[Array, ""]
    status: Int[Array, ""]

    @classmethod
    def of(cls, data: Data, model: Linear, precisions: bool) -> "GaussianFit":
        given = model_status(model)
        model = fill(model, model.status >= Status.NOT_FINITE, 0)
        data, counts = data.less_offset(), Counts.of(data, precisions)
        geometry, route = Geometry.of(data, model.fit_intercept)
        coef = model.coef.reshape(model.n_features, -1)
        y = data.y.reshape(len(data.y), -1)

        def subtract_fit(rows: Array, origin: Array) -> Array:
            rest = y - model.level - (origin - model.center) @ coef
            return mask_rows(data.live, rest - (coef.T @ rows.T).T)

        residual = geometry.with_rows(data, subtract_fit)
        step = geometry.project(data, residual)
        if model.fit_intercept:
            # At a large offset, `level` is rounded by enough to inflate the residuals.
            residual = mask_rows(data.live, residual - step[0])
        rms = root_mean_square(residual, data.share)
        df, too_few = counts.spare(geometry.rank)

        terms = geometry.scale @ jnp.abs(coef)
        size = jnp.abs(model.level) + terms
        allowed = (OFF_OPTIMUM / jnp.sqrt(df) + geometry.accuracy) * rms
        astray = (jnp.abs(step) > allowed + FIT_ROUNDINGS * eps(rms) * size).any()
        status = worst(given, route, too_few, flag(Status.NOT_CONVERGED, astray))
        rounding = eps(rms) * terms
        return cls(data, counts, model, geometry, residual, rms, rounding, df, status)

    @property
    def coordinate_error(self) -> Float[Array, "t"]:
        """The standard error of each of the geometry's coordinates."""
        return self.rms / jnp.sqrt(self.df)

    @property
    def noise(self) -> Noise:
        return Noise(self.coordinate_error, self.rounding)

    @property
    def sigma(self) -> Float[Array, "t"]:
        """σ̂ (ESL 3.8), for an observation of weight one."""
        return self.coordinate_error * jnp.sqrt(self.data.n)

    @property
    def log_likelihood(self) -> Float[Array, "t"]:
        n, (copies, precision) = self.counts.n, self.counts
        log_variance = 2 * jnp.log(self.rms) + jnp.log(self.data.n / n)
        log_precision = long_dot(copies, jnp.log(precision))
        return (log_precision - n * (math.log(math.tau) + 1 + log_variance)) / 2

    def coordinates(self) -> Float[Array, "n r"]:
        return mask_rows(self.data.live, self.geometry.coordinates(self.data.X))

    def leverage(self, Z: Float[Array, "n r"]) -> Leverage:
        """`Z` is the rows' `coordinates`."""
        data, accuracy = self.data, self.geometry.accuracy
        solved, ones = Z * divide(1, data.n), jnp.ones_like(data.weight)
        return Leverage.of(Z, solved, ones, self.residual, data, self.counts, accuracy)

    def sandwich(
        self, T: Float[Array, "q r"], power: float
    ) -> tuple[Float[Array, "t q q"], Int[Array, ""]]:
        """The covariance of T times the coordinates, in `coordinate_error`s, and a status.

        Each residual is divided by this power of one minus its leverage.
        """
        Z, residuals = self.coordinates(), self.residual
        influence, status = Z @ T.T, ok_status()
        if "cluster" in self.data.per_row:
            size = self.data.share * jnp.sqrt(self.df)
            return tiled_vmap(
                lambda residual: cluster_covariance(
                    (size * residual)[:, None] * influence, self.data
                ),
                divide(self.residual, self.rms).T,
                tile_size(n_bytes(influence)),
            ), status
        weight = self.data.share * divide(self.counts.precision, self.data.n) * self.df
        if power:
            leverage = self.leverage(Z)
            residuals = (residuals - leverage.shift) / leverage.rest[:, None] ** power
            status = leverage.status
        return tiled_vmap(
            lambda residual: long_dot(influence.T * (weight * residual**2), influence),
            divide(residuals, self.rms).T,
            tile_size(n_bytes(influence)),
        ), status
