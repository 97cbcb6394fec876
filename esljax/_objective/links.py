"""Families whose link is a power of the mean, or its logarithm."""

import abc
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._contract.kinds import ADDED
from .._contract.settings import choice
from .._numerics.gaussians import log_weights
from .._numerics.sums import weighted_sum
from .family import Family

# eta = mean^power.
_POWERS = {"identity": 1, "sqrt": 0.5, "inverse": -1, "inverse_squared": -2}


class PositiveMean(Family):
    """A subclass writes its loss, its slope and its information in the logarithm of the mean."""

    link: str = eqx.field(default="log", kw_only=True, static=True, metadata=ADDED)

    def __check_init__(self) -> None:
        choice("link", self.link, ("log", *_POWERS))

    @abc.abstractmethod
    def _loss(self, log_mean: Array, y: Array) -> Float[Array, "n"]: ...

    @abc.abstractmethod
    def _slope(self, log_mean: Array, y: Array) -> Float[Array, "n"]: ...

    @abc.abstractmethod
    def _information(self, log_mean: Array) -> Float[Array, "n"]:
        """mean²/variance. Autodiff gives the same, but takes longer to compile."""

    @property
    def safe_step(self) -> float:
        return 0.5 if self.link == "log" else 0.0

    def _log_mean(self, eta: Array) -> Array:
        if self.link == "log":
            return eta
        return jnp.log(jnp.where(eta > 0, eta, 1)) / _POWERS[self.link]

    def _eta(self, log_mean: Array) -> Array:
        return (
            log_mean if self.link == "log" else jnp.exp(log_mean * _POWERS[self.link])
        )

    def _where_defined(self, eta: Array, values: Array, otherwise: float) -> Array:
        return values if self.link == "log" else jnp.where(eta > 0, values, otherwise)

    def loss(self, eta: Float[Array, "n"], y: Array) -> Float[Array, "n"]:
        return self._where_defined(eta, self._loss(self._log_mean(eta), y), jnp.inf)

    def mean(self, eta: Float[Array, "n"]) -> Float[Array, "n"]:
        return self._where_defined(eta, jnp.exp(self._log_mean(eta)), jnp.nan)

    def expected_response(self, eta: Float[Array, "n"]) -> Float[Array, "n"]:
        return jnp.exp(self._log_mean(eta))

    def gradient(self, eta: Float[Array, "n"], y: Array) -> Float[Array, "n"]:
        log_mean, chain = jax.vjp(self._log_mean, eta)
        return chain(self._slope(log_mean, y))[0]

    def information(self, eta: Array, y: Array) -> Callable[[Array], Array]:
        log_mean, chain = jax.jvp(self._log_mean, (eta,), (jnp.ones_like(eta),))
        # The square of `chain` alone could overflow.
        weight = self._information(log_mean) * chain * chain
        return lambda change: weight * change

    def null_fit(self, y: Array, share: Array, offset: Array | None) -> Array | None:
        return (
            self._eta(log_weights(weighted_sum(share, y))) if offset is None else None
        )

    def first_guess(self, y: Array, share: Array) -> Float[Array, "n"]:
        """Near a large response, and near the mean of small ones, which say little alone."""
        mean = weighted_sum(share, y)
        mean = jnp.where(mean > 0, mean, 1)
        return self._eta(jnp.log((jnp.maximum(y, 0) + 1) * (mean / (mean + 1))))
