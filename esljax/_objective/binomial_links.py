"""The links from a chance of success to `eta`, accurate far into both tails."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import ndtr, ndtri
from jaxtyping import Array

from .._numerics.floats import divide, mask_rows
from .multinomial import softplus

# Below the first, 1 − exp(−exp(eta)) is a short series. Past the second, it is one.
_CLOGLOG_RANGE = -8, 40
# By a float's bytes: from where the normal hazard is a continued fraction, and of what depth.
_FRACTION = {4: (4, 8), 8: (8, 16)}


class Link(NamedTuple):
    """`logs` gives those of the chances of a success and a failure, which `eta` takes.

    `gradient` is that of the loss. Autodiff gives the same, but takes longer to compile.
    `rough_eta` is a shorter formula for `eta`, good enough to start from.
    """

    mean: Callable[[Array], Array]
    logs: Callable[[Array], tuple[Array, Array]]
    eta: Callable[[Array, Array], Array]
    gradient: Callable[[Array, Array], Array] | None = None
    rough_eta: Callable[[Array, Array], Array] | None = None


def _logit_gradient(eta: Array, y: Array) -> Array:
    # From the rarer outcome, so that nothing cancels as the fit nears `y`.
    sign = 1 - 2 * (y > 0.5).astype(eta.dtype)
    return sign * (jax.nn.sigmoid(sign * eta) - mask_rows(y > 0.5, 1 - y, y))


def _normal_density(z: Array) -> Array:
    return jnp.exp(-z * z / 2) * (1 / math.sqrt(math.tau))


@jax.custom_jvp
@jax.jit
def _mean_excess(z: Array) -> Array:
    """E[Z − z | Z > z] for z ≥ 0, which is the normal hazard less z."""
    start, depth = _FRACTION[z.dtype.itemsize]
    # Laplace's fraction, 1/(z + 2/(z + 3/(z + …))), with its divisions put off to the end.
    square, above, below = 1 / (z * z), jnp.ones_like(z), jnp.ones_like(z)
    for k in range(depth, 1, -1):
        above, below = below, below + k * square * above
    near = 2 * _normal_density(z) / lax.erfc(z * math.sqrt(0.5)) - z
    return lax.select(z > start, above / (below * z), near)


@_mean_excess.defjvp
def _mean_excess_rule(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    (z,), (change,), excess = primals, tangents, _mean_excess(*primals)
    return excess, ((z + excess) * excess - 1) * change


def _probit_parts(eta: Array) -> tuple[Array, Array, Array]:
    """The sign of `eta`, the normal hazard at its size, and the chance of the rarer outcome."""
    sign = jnp.where(eta < 0, -1.0, 1.0)
    z = sign * eta
    hazard = z + _mean_excess(z)
    return sign, hazard, _normal_density(z) / hazard


def _probit_logs(eta: Array) -> tuple[Array, Array]:
    _, hazard, chance = _probit_parts(eta)
    rare = -eta * eta / 2 - jnp.log(math.sqrt(math.tau) * hazard)
    common = jnp.log1p(-chance)
    return jnp.where(eta < 0, rare, common), jnp.where(eta < 0, common, rare)


@jax.jit
def _probit_gradient(eta: Array, y: Array) -> Array:
    sign, hazard, chance = _probit_parts(eta)
    return sign * hazard * (jnp.where(eta < 0, y, 1 - y) - chance) / (1 - chance)


def _rough_probit(p: Array, q: Array) -> Array:
    """Within half a percent of the normal quantile (Winitzki, 2008)."""
    a, depth = 0.147, jnp.log1p((p - q) ** 2 / (4 * p * q))
    b = 2 / (math.pi * a) - depth / 2
    return jnp.sign(p - q) * jnp.sqrt(
        2 * depth / (a * (jnp.sqrt(b * b + depth / a) + b))
    )


def _cloglog_logs(eta: Array) -> tuple[Array, Array]:
    low, high = _CLOGLOG_RANGE
    rate = jnp.exp(jnp.minimum(eta, high))
    failure = jnp.exp(-rate)
    likely = jnp.log1p(-jnp.where(eta > 0, failure, 0))
    unlikely = jnp.log(-jnp.expm1(-jnp.where(eta < low, 1, rate)))
    rare = eta - rate / 2 + jnp.minimum(rate, 1) ** 2 / 24
    return jnp.where(eta > 0, likely, jnp.where(eta < low, rare, unlikely)), -rate


LINKS = {
    "logit": Link(
        jax.nn.sigmoid,
        lambda eta: (-softplus(-eta), -softplus(eta)),
        lambda p, q: jnp.log(p / q),
        _logit_gradient,
    ),
    "probit": Link(
        ndtr,
        _probit_logs,
        lambda p, q: ndtri(divide(p, p + q)),
        _probit_gradient,
        _rough_probit,
    ),
    "cloglog": Link(
        lambda eta: -jnp.expm1(_cloglog_logs(eta)[1]),
        _cloglog_logs,
        lambda p, q: jnp.log(jnp.log1p(p / q)),
    ),
}
