"""What a tall problem needs to know of its columns. Nothing here is differentiated."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._core.data import Data
from .._core.linalg import GRAM_ROWS, divide, gram, safe_sqrt
from .._core.moments import Centered, centered
from .._core.sums import long_dot
from .._core.tiling import only_if, reduce_rows

# Taking rows out by subtraction loses digits as fast as a column loses its variance.
_LEAST_VARIANCE_KEPT = 0.25


class Correlations(NamedTuple):
    """The Gram matrix of `(X - center - remainder) / scale`. Its diagonal is one, or zero."""

    center: Float[Array, "p"]
    remainder: Float[Array, "p"]
    scale: Float[Array, "p"]
    matrix: Float[Array, "p p"]

    @classmethod
    def of(cls, data: Data, fit_intercept: bool) -> "Correlations":
        data = lax.stop_gradient(data)
        columns = centered(data.given_X, data.share, fit_intercept)
        scale = columns.scale()
        return cls(
            columns.center, columns.remainder, scale, scaled_gram(columns, scale)
        )

    def without(self, held: Data, train: Data, fit_intercept: bool) -> "Correlations":
        """Those of `train`, at the cost of only the `held` rows that it lacks."""
        held, train = lax.stop_gradient((held, train))
        share = divide(held.weight, train.n)
        Z = (
            Centered(held.given_X, share, self.center, self.remainder).values
            / self.scale
        )
        mean = long_dot(-share, Z) * fit_intercept
        whole = (1 + share.sum()) * self.matrix
        left = whole - gram(Z, share) - jnp.outer(mean, mean)
        spread = safe_sqrt(jnp.diagonal(left))
        shift = self.remainder + self.scale * mean
        center, unit = self.center + shift, divide(1, spread)
        quick = Correlations(
            center,
            shift - (center - self.center),
            self.scale * jnp.where(spread > 0, spread, 1),
            left * unit[:, None] * unit,
        )
        safe = (spread**2 >= _LEAST_VARIANCE_KEPT * jnp.diagonal(whole)).all()
        return only_if(~safe, lambda: Correlations.of(train, fit_intercept), quick)


def scaled_gram(columns: Centered, scale: Float[Array, "p"]) -> Float[Array, "p p"]:
    def on_tile(rows: Array, share: Array) -> Array:
        return gram(columns.tile(rows, share) / scale, share)

    return reduce_rows(on_tile, columns.given, columns.share, least=GRAM_ROWS)
