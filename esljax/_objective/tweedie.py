"""Costs and durations, whose variance is a power of their mean (Jørgensen, 1987)."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._contract.kinds import saved_as
from .._numerics import tails
from .links import PositiveMean

# Within this of zero, a power is expanded in a series.
_NEAR_ZERO = 1e-4
# Each step toward a gamma dispersion cuts its error at least fivefold.
_DISPERSION_STEPS = 10


@saved_as("gamma_family")
class Gamma(PositiveMean):
    """A positive response, with a variance in proportion to the square of its mean."""

    domain = "positive"

    @property
    def strictly_convex(self) -> bool:
        return self.link in ("log", "inverse")

    def _loss(self, log_mean: Array, y: Array) -> Float[Array, "n"]:
        return tails.exp_remainder(jnp.log(y) - log_mean)

    def _slope(self, log_mean: Array, y: Array) -> Float[Array, "n"]:
        return 1 - y * jnp.exp(-log_mean)

    def _information(self, log_mean: Array) -> Float[Array, "n"]:
        return jnp.ones_like(log_mean)

    def in_domain(self, y: Any) -> Any:
        return y > 0

    def restricted_dispersion(self, deviance: Array, n: Array, df: Array) -> Array:
        def refined(_: Array, dispersion: Array) -> Array:
            return deviance / (
                df - 2 * n * tails.stirling_slope(1 / dispersion) / dispersion
            )

        return lax.fori_loop(0, _DISPERSION_STEPS, refined, deviance / df)

    def log_likelihood(
        self, eta: Array, y: Array, dispersion: Array
    ) -> Float[Array, "n"]:
        saturated = jnp.log(2 * jnp.pi * dispersion) / 2 + tails.stirling_error(
            1 / dispersion
        )
        return -self.loss(eta, y) / dispersion - saturated - jnp.log(y)


@saved_as("inverse_gaussian_family")
class InverseGaussian(PositiveMean):
    """A positive response, with a variance in proportion to the cube of its mean."""

    title = "Inverse Gaussian regression"
    domain = "positive"

    def _loss(self, log_mean: Array, y: Array) -> Float[Array, "n"]:
        return jnp.expm1(jnp.log(y) - log_mean) ** 2 / (2 * y)

    def _slope(self, log_mean: Array, y: Array) -> Float[Array, "n"]:
        inverse = jnp.exp(-log_mean)
        return inverse * (1 - y * inverse)

    def _information(self, log_mean: Array) -> Float[Array, "n"]:
        return jnp.exp(-log_mean)

    def in_domain(self, y: Any) -> Any:
        return y > 0

    def log_likelihood(
        self, eta: Array, y: Array, dispersion: Array
    ) -> Float[Array, "n"]:
        saturated = (jnp.log(2 * jnp.pi * dispersion) + 3 * jnp.log(y)) / 2
        return -self.loss(eta, y) / dispersion - saturated


@saved_as("tweedie_family")
class Tweedie(PositiveMean):
    """A variance in proportion to `mean**power`, for a `power` of at least 1.

    Below a power of 2 the response may be zero, as an insurance claim is.
    """

    power: Any

    _ranges = {"power": {"low": 1}}
    domain = "positive, or zero if power is below 2"

    def _loss(self, log_mean: Array, y: Array) -> Float[Array, "n"]:
        rest, log_y = 2 - self.power, jnp.log(jnp.where(y > 0, y, 1))
        log_ratio = log_mean - log_y
        curve = _power_remainder(rest, log_ratio) - _power_remainder(
            rest - 1, log_ratio
        )
        at_zero = jnp.exp(rest * log_mean) / jnp.where(rest > 0, rest, 1)
        return jnp.where(y > 0, jnp.exp(rest * log_y) * curve, at_zero)

    def _slope(self, log_mean: Array, y: Array) -> Float[Array, "n"]:
        rest = 2 - self.power
        return jnp.exp(rest * log_mean) - y * jnp.exp((rest - 1) * log_mean)

    def _information(self, log_mean: Array) -> Float[Array, "n"]:
        return jnp.exp((2 - self.power) * log_mean)

    def in_domain(self, y: Any) -> Any:
        return (y > 0) | ((y == 0) & (self.power < 2))


def _power_remainder(power: Array, log_ratio: Array) -> Array:
    """(ratio^power − 1)/power − log ratio, which is smooth through a power of zero."""
    near, v = jnp.abs(power) < _NEAR_ZERO, power * log_ratio
    series = log_ratio * v * (1 / 2 + v * (1 / 6 + v / 24))
    return jnp.where(near, series, tails.exp_remainder(v) / jnp.where(near, 1, power))
