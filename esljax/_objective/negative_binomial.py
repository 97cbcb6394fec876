"""Counts that vary more than Poisson counts do."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._contract.kinds import saved_as
from .._numerics import tails
from .family import has_another_model
from .links import PositiveMean


@saved_as("negative_binomial_family")
class NegativeBinomial(PositiveMean):
    """Counts with variance `mean + mean²/theta`.

    `theta=None` is estimated by maximum likelihood, into `model.family.theta`. Counts that
    vary no more than Poisson counts get a million times their mean.
    """

    theta: Any = None
    estimated: bool = eqx.field(static=True, default=False, kw_only=True, repr=False)

    _ranges = {"theta": {"low": 0, "open_below": True}}
    title = "Negative binomial regression"
    domain = "non-negative"
    free_dispersion = False

    def __check_init__(self) -> None:
        if self.theta is None and has_another_model(type(self), NegativeBinomial):
            raise ValueError(
                f"{type(self).__name__} has its own loss or mean, so theta cannot be "
                "estimated. Give it a theta."
            )

    @property
    def strictly_convex(self) -> bool:
        return self.link == "log"

    @property
    def _fits_parameter(self) -> bool:
        return self.estimated

    def _loss(self, log_mean: Array, y: Array) -> Float[Array, "n"]:
        """y·log(y/μ) − (y + θ)·log((y + θ)/(μ + θ)), with no terms that cancel."""
        theta, count = self.theta, jnp.where(y > 0, y, 1)
        log_ratio, total = log_mean - jnp.log(count), count + theta
        below = log_ratio < 0
        first, second = jnp.where(below, theta, count), jnp.where(below, count, theta)
        distance = jnp.where(below, -log_ratio, log_ratio)
        counted = total * tails.bernoulli_cumulant(
            first / total, second / total, distance
        )
        return jnp.where(
            y > 0, counted, theta * jnp.logaddexp(log_mean - jnp.log(theta), 0)
        )

    def _slope(self, log_mean: Array, y: Array) -> Float[Array, "n"]:
        mean, theta = jnp.exp(log_mean), self.theta
        # As (μ − y)·θ/(μ + θ), its derivative would cancel for large counts.
        large, rest = mean > theta, theta / (mean + theta)
        return jnp.where(large, theta - (y + theta) * rest, (mean - y) * rest)

    def _information(self, log_mean: Array) -> Float[Array, "n"]:
        return self.theta * jax.nn.sigmoid(log_mean - jnp.log(self.theta))

    def in_domain(self, y: Any) -> Any:
        return y >= 0

    def log_likelihood(
        self, eta: Array, y: Array, dispersion: Any
    ) -> Float[Array, "n"]:
        theta, count, error = self.theta, jnp.where(y > 0, y, 1), tails.stirling_error
        saturated = (jnp.log(2 * jnp.pi * count) + jnp.log1p(count / theta)) / 2
        saturated += error(count) + error(theta) - error(count + theta)
        return -self.loss(eta, y) - jnp.where(y > 0, saturated, 0)

    def held_out_loss(self, eta: Float[Array, "n"], y: Array) -> Float[Array, "n"]:
        """Deviances at different values of theta cannot be compared, but likelihoods can."""
        return (
            -2 * self.log_likelihood(eta, y, 1)
            if self.estimated
            else 2 * self.loss(eta, y)
        )

    def _at_log_theta(self, log_theta: Array) -> "NegativeBinomial":
        return jax.tree.map(lambda _: jnp.exp(log_theta), self)

    def theta_score(self, eta: Float[Array, "n"], y: Array) -> Float[Array, "n"]:
        """The derivative of each row's log likelihood in log theta."""
        theta, mean = self.theta, self.expected_response(eta)
        change = (y - mean) / (mean + theta)
        near = jnp.abs(change) < 0.5
        log_ratio = jnp.where(
            near,
            jnp.log1p(jnp.where(near, change, 0)),
            jnp.log((y + theta) / (mean + theta)),
        )
        slopes = tails.stirling_slope(y + theta) - tails.stirling_slope(theta)
        return y / (y + theta) / 2 + theta * (slopes - tails.exp_remainder(log_ratio))
