"""Proportions of successes."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._contract.kinds import saved_as
from .._contract.settings import choice
from .._numerics.sums import long_dot
from .binomial_links import LINKS
from .family import Family
from .multinomial import CLEAR_LEAD


def _outcome_shares(
    y: Float[Array, "n"], share: Float[Array, "n"]
) -> Float[Array, "2"]:
    return long_dot(jnp.stack([y, 1 - y]), share)


@saved_as("binomial_family")
class Binomial(Family):
    """A label, or a proportion whose weight is its number of trials.

    `link` is "logit", "probit" or "cloglog". Of two labels, the one that sorts last is the
    success.
    """

    link: str = eqx.field(static=True, default="logit")

    domain = (
        "one of two labels, or a proportion from 0 to 1 with trials as sample_weight,"
    )
    free_dispersion = False
    strictly_convex = True
    _zero_is_harmless = True

    def __check_init__(self) -> None:
        choice("link", self.link, LINKS)

    @property
    def safe_step(self) -> float:
        return 1.0 if self.link == "logit" else 0.1

    @property
    def recession_step(self) -> float:
        """A lighter tail than the logistic one is reached in shorter steps."""
        return 0.5 if self.link == "logit" else 0.05

    def loss(self, eta: Float[Array, "n"], y: Array) -> Float[Array, "n"]:
        inside = (y > 0) & (y < 1)
        p = jnp.where(inside, y, 0.5)
        entropy = jnp.where(inside, -p * jnp.log(p) - (1 - p) * jnp.log1p(-p), 0)
        return self._log_loss(eta, y) - entropy

    def gradient(self, eta: Float[Array, "n"], y: Array) -> Float[Array, "n"]:
        return (LINKS[self.link].gradient or super().gradient)(eta, y)

    def information(self, eta: Array, y: Array) -> Callable[[Array], Array]:
        """mean′²/(mean·(1 − mean)), of which each outcome's slope is a factor."""
        success, failure = (self.gradient(eta, jnp.full_like(eta, k)) for k in (1, 0))
        return lambda change: -success * failure * change

    def mean(self, eta: Float[Array, "n"]) -> Float[Array, "n"]:
        return LINKS[self.link].mean(eta)

    def log_likelihood(
        self, eta: Array, y: Array, dispersion: Any
    ) -> Float[Array, "n"]:
        """That of one trial."""
        return -self._log_loss(eta, y)

    def _log_loss(self, eta: Array, y: Array) -> Float[Array, "n"]:
        success, failure = LINKS[self.link].logs(eta)
        return -(y * success + (1 - y) * failure)

    def null_fit(self, y: Array, share: Array, offset: Array | None) -> Array | None:
        if offset is not None:
            return None
        return LINKS[self.link].eta(*_outcome_shares(y, share))

    def _rough_null_fit(self, y: Array, share: Array) -> Array | None:
        eta = LINKS[self.link].rough_eta
        return eta and eta(*_outcome_shares(y, share))

    def in_domain(self, y: Any) -> Any:
        return (y >= 0) & (y <= 1)

    def separates(self, eta: Array, y: Array) -> Bool[Array, "n"]:
        return ((y == 1) & (eta > CLEAR_LEAD)) | ((y == 0) & (eta < -CLEAR_LEAD))
