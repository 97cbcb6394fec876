"""Centred sums of a chunk of rows, and the rule that joins two sets of them."""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..._contract.data import Data
from ..._contract.kinds import saved_as
from ..._numerics.branches import select
from ..._numerics.floats import divide, mask_rows
from ..._numerics.gaussians import rounded_sum
from ..._numerics.sums import long_dot
from ..discriminant.class_moments import ClassMoments


@saved_as("moments_sum")
class Sum(NamedTuple):
    """`value + remainder`, which has twice the digits of the dtype.

    A plain float32 total stops growing once it is 2²⁴ times what is added.
    """

    value: Array
    remainder: Array

    @classmethod
    def of(cls, a: Array, b: Array | float = 0.0) -> "Sum":
        ordered = jnp.abs(a) >= jnp.abs(b)
        return cls(*rounded_sum(jnp.where(ordered, a, b), jnp.where(ordered, b, a)))

    def plus(self, other: "Sum") -> "Sum":
        value, lost = Sum.of(self.value, other.value)
        return Sum.of(value, lost + (self.remainder + other.remainder))

    def minus(self, other: "Sum") -> Array:
        return (self.value - other.value) + (self.remainder - other.remainder)

    def times(self, power_of_two: Array) -> "Sum":
        return Sum(self.value * power_of_two, self.remainder * power_of_two)


@saved_as("moments_totals")
class Totals(eqx.Module):
    """Sums over the q columns of X and then y, in K classes. A regression has one class.

    `products`, of X with every column, and `squares`, of y, are taken about the class
    means and in units of `scale`. That is a power of two, so a change of units is exact,
    or zero for a column that has not yet varied.
    """

    counts: Sum
    means: Sum
    products: Sum
    squares: Sum
    scale: Float[Array, "q"]

    @classmethod
    def empty(cls, p: int, t: int, n_classes: int, dtype: jnp.dtype) -> "Totals":
        def zeros(*shape: int) -> Sum:
            return Sum(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))

        K, q = n_classes, p + t
        return cls(zeros(K), zeros(K, q), zeros(p, q), zeros(t), jnp.zeros(q, dtype))

    @classmethod
    def of(cls, data: Data) -> "Totals":
        n, p = data.given_X.shape
        if data.n_classes is None:
            columns = jnp.hstack(
                [data.given_X, data.y[:, None] if data.y.ndim == 1 else data.y]
            )
            data = Data(columns, jnp.zeros(n, jnp.int32), data.weight, 1)
        moments = ClassMoments.of(data)
        moments = moments._replace(scale=_power_of_two(moments.scale))
        K = len(moments.counts)

        def sums(rows: Array, codes: Array, weight: Array) -> Array:
            members = codes[:, None] == jnp.arange(K)
            left = jnp.hstack([rows[:, :p], members]) * weight[:, None]
            return jnp.vstack([long_dot(left.T, rows), long_dot(weight, rows**2)])

        products, left_over, (squares,) = jnp.split(moments.sum(sums), [p, p + K])
        # The first pass leaves each mean off by the rounding of a long sum.
        correction = divide(left_over, moments.counts[:, None])
        rough = Sum.of(moments.anchors, moments.offsets)
        means = rough.plus(Sum.of(correction * moments.scale))
        return cls(
            Sum.of(moments.counts),
            Sum(*(mask_rows(moments.present, part) for part in means)),
            Sum.of(products - correction[:, :p].T @ left_over),
            Sum.of((squares - (correction * left_over).sum(axis=0))[p:]),
            jnp.where(squares > 0, moments.scale, 0),
        )

    @property
    def n_features(self) -> int:
        return self.products.value.shape[-2]

    def merged(self, other: "Totals") -> "Totals":
        """The pairwise update of Chan, Golub and LeVeque, for each class."""
        counts = self.counts.plus(other.counts)
        # A step from the heavier mean is short, and so is its rounding error.
        first = (self.counts.value >= other.counts.value)[:, None]
        (heavy, heavy_mean), (light, light_mean) = select(
            first, (self._classes, other._classes), (other._classes, self._classes)
        )
        gap = jnp.where(light > 0, light_mean.minus(heavy_mean), 0)
        share = divide(light, counts.value[:, None])
        scale = jnp.maximum(self.scale, other.scale)
        scale = jnp.maximum(scale, _power_of_two(jnp.abs(gap).max(axis=0)))
        a, b, p = self._in_units(scale), other._in_units(scale), self.n_features
        apart = divide(gap, scale)
        weighted = heavy * share * apart
        return Totals(
            counts,
            heavy_mean.plus(Sum.of(share * gap)),
            a.products.plus(b.products).plus(Sum.of(weighted[:, :p].T @ apart)),
            a.squares.plus(b.squares).plus(Sum.of((weighted * apart).sum(axis=0)[p:])),
            scale,
        )

    def pooled(self) -> "Totals":
        """With its classes joined into one."""

        def of_class(k: Array | int) -> "Totals":
            own = jax.tree.map(lambda part: part[k][None], (self.counts, self.means))
            within = jax.tree.map(
                lambda part: part * (k == 0), (self.products, self.squares)
            )
            return Totals(own[0], own[1], within[0], within[1], self.scale)

        def add(total: "Totals", k: Array) -> tuple["Totals", None]:
            return total.merged(of_class(k)), None

        return lax.scan(add, of_class(0), jnp.arange(1, len(self.counts.value)))[0]

    @property
    def _classes(self) -> tuple[Float[Array, "K 1"], Sum]:
        return self.counts.value[:, None], self.means

    def _in_units(self, scale: Float[Array, "q"]) -> "Totals":
        ratio, p = _power_of_two(divide(self.scale, scale)), self.n_features
        return dataclasses.replace(
            self,
            products=self.products.times(ratio[:p, None] * ratio),
            squares=self.squares.times(ratio[p:] ** 2),
            scale=scale,
        )


def _power_of_two(values: Array) -> Array:
    """The nearest one, or zero for zero."""
    exponent_bits = jnp.finfo(values.dtype).nexp
    return lax.reduce_precision(lax.stop_gradient(values), exponent_bits, 0)
