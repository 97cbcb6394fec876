"""Proportions of successes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.special import log_ndtr, ndtr, ndtri
from jaxtyping import Array, Bool, Float

from .._contract.kinds import saved_as
from .._contract.settings import choice
from .._numerics.floats import divide, mask_rows
from .._numerics.sums import long_dot
from .family import Family
from .multinomial import CLEAR_LEAD, softplus

# Below the first, 1 − exp(−exp(eta)) is a short series. Past the second, it is one.
_CLOGLOG_RANGE = -8, 40


class _Link(NamedTuple):
    """`logs` gives those of the chances of a success and a failure, which `eta` takes."""

    mean: Callable[[Array], Array]
    logs: Callable[[Array], tuple[Array, Array]]
    eta: Callable[[Array, Array], Array]


def _cloglog_logs(eta: Array) -> tuple[Array, Array]:
    low, high = _CLOGLOG_RANGE
    rate = jnp.exp(jnp.minimum(eta, high))
    failure = jnp.exp(-rate)
    likely = jnp.log1p(-jnp.where(eta > 0, failure, 0))
    unlikely = jnp.log(-jnp.expm1(-jnp.where(eta < low, 1, rate)))
    rare = eta - rate / 2 + jnp.minimum(rate, 1) ** 2 / 24
    return jnp.where(eta > 0, likely, jnp.where(eta < low, rare, unlikely)), -rate


_LINKS = {
    "logit": _Link(
        jax.nn.sigmoid,
        lambda eta: (-softplus(-eta), -softplus(eta)),
        lambda p, q: jnp.log(p / q),
    ),
    "probit": _Link(
        ndtr,
        lambda eta: tuple(log_ndtr(jnp.stack([eta, -eta]), 7)),
        lambda p, q: ndtri(divide(p, p + q)),
    ),
    "cloglog": _Link(
        lambda eta: -jnp.expm1(_cloglog_logs(eta)[1]),
        _cloglog_logs,
        lambda p, q: jnp.log(jnp.log1p(p / q)),
    ),
}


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
        choice("link", self.link, _LINKS)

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
        return -self.log_likelihood(eta, y, None) - entropy

    def gradient(self, eta: Float[Array, "n"], y: Array) -> Float[Array, "n"]:
        """The logit's closed form compiles faster. A subclass may have another loss."""
        if self.link != "logit" or type(self) is not Binomial:
            return super().gradient(eta, y)
        # From the rarer outcome, so that nothing cancels as the fit nears `y`.
        sign = 1 - 2 * (y > 0.5).astype(eta.dtype)
        return sign * (jax.nn.sigmoid(sign * eta) - mask_rows(y > 0.5, 1 - y, y))

    def mean(self, eta: Float[Array, "n"]) -> Float[Array, "n"]:
        return _LINKS[self.link].mean(eta)

    def log_likelihood(
        self, eta: Array, y: Array, dispersion: Any
    ) -> Float[Array, "n"]:
        """That of one trial."""
        success, failure = _LINKS[self.link].logs(eta)
        return y * success + (1 - y) * failure

    def null_fit(self, y: Array, share: Array, offset: Array | None) -> Array | None:
        if offset is not None:
            return None
        return _LINKS[self.link].eta(*long_dot(jnp.stack([y, 1 - y]), share))

    def in_domain(self, y: Any) -> Any:
        return (y >= 0) & (y <= 1)

    def separates(self, eta: Array, y: Array) -> Bool[Array, "n"]:
        return ((y == 1) & (eta > CLEAR_LEAD)) | ((y == 0) & (eta < -CLEAR_LEAD))
