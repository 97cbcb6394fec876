"""Counts."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._contract.kinds import saved_as
from .._numerics import tails
from .._numerics.gaussians import log_weights
from .._numerics.sums import weighted_sum
from .links import PositiveMean


@saved_as("poisson_family")
class Poisson(PositiveMean):
    """A response that is not negative, with a variance equal to its mean."""

    domain = "non-negative"
    free_dispersion = False
    _zero_is_harmless = True

    @property
    def strictly_convex(self) -> bool:
        return self.link == "log"

    def _loss(self, log_mean: Array, y: Array) -> Float[Array, "n"]:
        """y·log(y/μ) − (y − μ), written so that large counts do not cancel."""
        counted = y > 0
        log_ratio = log_mean - jnp.log(jnp.where(counted, y, 1))
        excess = jnp.expm1(log_ratio) - log_ratio
        return jnp.where(counted, y * excess, jnp.exp(log_mean) - y * log_mean)

    def _slope(self, log_mean: Array, y: Array) -> Float[Array, "n"]:
        return jnp.exp(log_mean) - y

    def _information(self, log_mean: Array) -> Float[Array, "n"]:
        return jnp.exp(log_mean)

    def null_fit(self, y: Array, share: Array, offset: Array | None) -> Array | None:
        if offset is None or self.link != "log":
            return super().null_fit(y, share, offset)
        exposure = jax.nn.logsumexp(offset + log_weights(share))
        return log_weights(weighted_sum(share, y)) - exposure

    def in_domain(self, y: Any) -> Any:
        return y >= 0

    def log_likelihood(
        self, eta: Array, y: Array, dispersion: Array
    ) -> Float[Array, "n"]:
        count = jnp.where(y > 0, y, 1)
        saturated = jnp.log(2 * jnp.pi * count) / 2 + tails.stirling_error(count)
        return -self.loss(eta, y) - jnp.where(y > 0, saturated, 0)
