"""How much higher one fit's loss is than another's, without the rounding of either.

On many rows, each loss is rounded by more than two nested fits differ. The integral of its
slope along the line between them is not, and where they are close two points give that.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..._contract.linear import Coefficients
from ..._numerics.floats import eps
from ..._numerics.sums import long_dot
from ..._objective.family import Family

# Gauss and Legendre's points on [0, 1], which have equal weights.
_POINTS = 0.5 - 12**-0.5, 0.5 + 12**-0.5
_ROUNDINGS = 16


class RowFit(NamedTuple):
    """A fit, with the linear predictor of each row."""

    coefficients: Coefficients
    family: Family
    eta: Float[Array, "n *K"]

    def loss(self, y: Any) -> Float[Array, "n"]:
        # With theta estimated in each fit, only the likelihoods can be compared.
        if self.family._fits_parameter:
            return self.family.held_out_loss(self.eta, y) / 2
        return self.family.loss(self.eta, y)

    def rounding(self, y: Array, weight: Float[Array, "n"]) -> Float[Array, ""]:
        """About how much deviance it costs that the coefficients are rounded."""
        move = eps(weight) / 4 * self.eta
        each = self.family.information(self.eta, y)(move) * move
        return long_dot(weight, each).sum()


def loss_rise(
    start: RowFit,
    end: RowFit,
    X: Float[Array, "n p"],
    y: Any,
    weight: Float[Array, "n"],
) -> Float[Array, ""]:
    """That of the weighted sum over the rows."""
    before, after = start.loss(y), end.loss(y)
    start, end, X, y = lax.stop_gradient((start, end, X, y))
    integral = _integral(lambda t: _part_way(start, end, X, t).loss(y), X.dtype)
    slope = jnp.abs(start.family.gradient(start.eta, y)).reshape(len(X), -1).sum(axis=1)
    size = jnp.abs(before) + jnp.abs(after) + slope * jnp.abs(start.eta).max()
    # Where rounding cannot explain the discrepancy, it is the integral that is inexact.
    error = integral - (after - before)
    mended = jnp.where(jnp.abs(error) <= _ROUNDINGS * eps(size) * size, error, 0)
    return long_dot(weight, after - before + lax.stop_gradient(mended))


def _integral(of_point: Callable[[Array], Array], dtype: Any) -> Float[Array, "n"]:
    def slope(t: Array) -> Array:
        return jax.jvp(of_point, (t,), (jnp.ones_like(t),))[1]

    return lax.map(slope, jnp.array(_POINTS, dtype)).mean(axis=0)


def _part_way(start: RowFit, end: RowFit, X: Float[Array, "n p"], t: Array) -> RowFit:
    first, last, family = start.coefficients, end.coefficients, start.family
    # The coefficients are subtracted first, since `eta` is rounded too.
    level = last.level - first.level + (first.center - last.center) @ last.coef
    move = Coefficients(last.coef - first.coef, first.center, level).scores(X)
    if family._fits_parameter:
        family = jax.tree.map(lambda a, b: a + t * (b - a), family, end.family)
    return RowFit(first, family, start.eta + t * move)
