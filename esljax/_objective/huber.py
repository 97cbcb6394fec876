"""A loss that outliers cannot dominate (ESL 10.23)."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._contract.kinds import saved_as
from .._numerics.floats import divide
from .._numerics.sums import long_dot, weighted_sum
from .family import LEAST_CURVATURE, Family


@saved_as("huber_family")
class Huber(Family):
    """Half the squared residual up to `delta`, and linear beyond. `delta` has `y`'s units."""

    delta: Any

    _ranges = {"delta": {"low": 0, "open_below": True}}
    _is_robust = True
    # The loss always has a minimum.
    recession_step = math.inf

    def loss(self, eta: Float[Array, "n"], y: Array) -> Float[Array, "n"]:
        slope = self._clipped(eta - y)
        return slope * (eta - y - slope / 2)

    def mean(self, eta: Float[Array, "n"]) -> Float[Array, "n"]:
        return eta

    def gradient(self, eta: Float[Array, "n"], y: Array) -> Float[Array, "n"]:
        return self._clipped(eta - y)

    def _clipped(self, miss: Float[Array, "n"]) -> Float[Array, "n"]:
        return jnp.where(jnp.abs(miss) <= self.delta, miss, self.delta * jnp.sign(miss))

    def _chord(self, eta: Array, y: Array) -> Float[Array, "n"]:
        """The curvature of the least parabola that lies above the loss."""
        return self.delta / jnp.maximum(jnp.abs(eta - y), self.delta)

    def working_weight(self, eta: Float[Array, "n"], y: Array) -> Float[Array, "n"]:
        chord = self._chord(eta, y)
        return jnp.where(chord < 1, LEAST_CURVATURE * chord, 1)

    def laplace_weight(self, eta: Float[Array, "n"], y: Array) -> Float[Array, "n"]:
        return self._chord(eta, y)

    def information(self, eta: Array, y: Array) -> Callable[[Array], Array]:
        """The observed Hessian, since there is no distribution to take a mean over."""
        return self.hessian(eta, y)

    def pearson_squares(self, eta: Array, y: Array, share: Array) -> Float[Array, "n"]:
        inside = long_dot(share, self.hessian(eta, y)(jnp.ones_like(eta)))
        return divide(self.gradient(eta, y) ** 2, inside)

    def loss_unit(self, eta: Array, y: Array, share: Array) -> Array:
        return jnp.sqrt(weighted_sum(share, self._chord(eta, y)))
