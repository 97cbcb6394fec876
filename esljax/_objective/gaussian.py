"""Squared loss (ESL 3.2)."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._contract.kinds import ADDED, saved_as
from .._contract.settings import choice
from .family import Family

_MEANS = {"identity": lambda eta: eta, "log": jnp.exp, "inverse": lambda eta: 1 / eta}


@saved_as("gaussian_family")
class Gaussian(Family):
    """Any real response: the loss is `(y − mean)²/2`. `link` may also be "log" or "inverse"."""

    link: str = eqx.field(default="identity", static=True, metadata=ADDED)

    def __check_init__(self) -> None:
        choice("link", self.link, _MEANS)

    @property
    def title(self) -> str:
        return "Least squares" if self.constant_curvature else super().title

    @property
    def constant_curvature(self) -> bool:
        return self.link == "identity"

    def loss(self, eta: Float[Array, "n *t"], y: Array) -> Float[Array, "n *t"]:
        return (y - self.mean(eta)) ** 2 / 2

    def mean(self, eta: Float[Array, "n *t"]) -> Float[Array, "n *t"]:
        return _MEANS[self.link](eta)

    def log_likelihood(
        self, eta: Array, y: Array, dispersion: Array
    ) -> Float[Array, "n"]:
        return -self.loss(eta, y) / dispersion - jnp.log(2 * jnp.pi * dispersion) / 2


GAUSSIAN = Gaussian()
