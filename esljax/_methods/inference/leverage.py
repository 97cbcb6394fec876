"""What leaving out one observation depends on, for a fit with one linear predictor (ESL 7.64)."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ..._contract.data import Data
from ..._numerics.floats import divide, mask_rows, safe_sqrt
from ..._numerics.leverage import complement, is_near_one
from ..._numerics.linalg import RESOLVED
from ..._numerics.sums import long_dot
from .inputs import Counts

# However poor the accuracy, a leverage this far below one is not one.
_LEAST_UNEXPLAINED = 1e-3


class Leverage(NamedTuple):
    """That of one observation in each row, and one minus it, which is NaN at a leverage of one.

    Near one, a residual is as small as the error of the fit. So such a row has a `shift`, which
    one more Newton step would add to its linear predictor.
    """

    value: Float[Array, "n"]
    rest: Float[Array, "n"]
    shift: Float[Array, "n t"]
    status: Int[Array, ""]
    Z: Float[Array, "n r"]
    solved: Float[Array, "n r"]
    information: Float[Array, "n"]

    @classmethod
    def of(
        cls,
        Z: Float[Array, "n r"],
        solved: Float[Array, "n r"],
        information: Float[Array, "n"],
        slopes: Float[Array, "n t"],
        data: Data,
        counts: Counts,
        accuracy: Float[Array, ""],
    ) -> "Leverage":
        """`solved` is Z times the inverse information, and `slopes` are minus the loss's."""
        weight = counts.left_out * information
        value = (weight[:, None] * solved * Z).sum(axis=1)
        high = is_near_one(value)

        def refined() -> tuple[Array, Array]:
            root = safe_sqrt(data.weight * information)[:, None]
            removed = divide(counts.left_out, data.weight)
            rest = 1 - removed + removed * complement(root * Z, root * solved)
            step = lax.stop_gradient(solved @ long_dot(Z.T * data.weight, slopes))
            return jnp.where(high, rest, 1 - value), mask_rows(high, step)

        quick = 1 - value, jnp.zeros_like(slopes)
        (rest, shift), status = data.routes.join(quick, ~high.any(), refined)
        rest = unless_rounding(rest, (RESOLVED * accuracy) ** 2)
        return cls(value, rest, shift, status, Z, solved, information)

    def squares_without(
        self,
        slopes: Float[Array, "n t"],
        left_out: Float[Array, "n t"],
        weight: Float[Array, "n"],
    ) -> Float[Array, "t"]:
        """The sum of the squared Pearson residuals, once one row has lost this much weight."""
        pull = left_out * slopes / jnp.where(left_out > 0, self.rest[:, None], 1)
        information = self.information[:, None]
        moved = slopes + information * (self.Z @ long_dot(self.solved.T, pull))
        squares = divide(moved**2, information)
        return ((weight[:, None] - left_out) * squares).sum(axis=0)


def unless_rounding(rest: Array, error: Float[Array, ""]) -> Array:
    """One minus a leverage, or NaN where an observation alone determines its fit."""
    return jnp.where(rest > jnp.minimum(error, _LEAST_UNEXPLAINED), rest, jnp.nan)
