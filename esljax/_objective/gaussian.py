"""Squared loss (ESL 3.2)."""

from jaxtyping import Array, Float

from .._contract.kinds import saved_as
from .._numerics.sums import long_dot
from .family import Family


@saved_as("gaussian_family")
class Gaussian(Family):
    """Any real response, with the identity link: the loss is `(y − eta)²/2`."""

    title = "Least squares"
    constant_curvature = True

    def loss(self, eta: Float[Array, "n *t"], y: Array) -> Float[Array, "n *t"]:
        return (y - eta) ** 2 / 2

    def mean(self, eta: Float[Array, "n *t"]) -> Float[Array, "n *t"]:
        return eta

    def null_fit(self, y: Array, share: Array, offset: Array) -> Float[Array, "*t"]:
        return long_dot(share, y - offset)


GAUSSIAN = Gaussian()
