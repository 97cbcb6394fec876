"""The group lasso's term, Σ‖l1·b‖ over groups of coefficients (ESL 3.8.4).

A coefficient whose `l1` is zero belongs to no group.
"""

import dataclasses
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._numerics.floats import divide, safe_sqrt


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Groups:
    """Each coefficient's code is the place of the first in its group."""

    codes: Int[Array, "p"]

    _padding: ClassVar = {"codes": "index"}

    def _pooled(self, pool: Callable[..., Array], values: Array) -> Array:
        return pool(values.ravel(), self.codes.ravel(), values.size)[self.codes]

    def sums(self, values: Array) -> Array:
        """For each coefficient, the sum over its group."""
        return self._pooled(jax.ops.segment_sum, values)

    def norms(self, values: Array) -> Array:
        return safe_sqrt(self.sums(values**2))

    def leaders(self, values: Array) -> Bool[Array, "p"]:
        """The first of each group's largest values, if that is positive."""
        places, largest = (
            jnp.arange(len(values)),
            self._pooled(jax.ops.segment_max, values),
        )
        tied = jnp.where((values == largest) & (values > 0), places, len(values))
        return places == self._pooled(jax.ops.segment_min, tied)

    def take(self, index: Int[Array, "m"]) -> "Groups":
        codes, places = (
            self.codes[index],
            jnp.arange(len(index), dtype=self.codes.dtype),
        )
        return Groups(jax.ops.segment_min(places, codes, len(self.codes))[codes])

    def support(self, b: Array, l1: Array) -> Bool[Array, "p"]:
        return (self.sums(jnp.abs(l1 * b)) > 0) | (l1 == 0)

    def slope(self, b: Array, l1: Array) -> Array:
        """The term's gradient, which is taken to be zero where a group is."""
        return l1 * divide(l1 * b, self.norms(l1 * b))

    def change(self, b: Array, new: Array, l1: Array) -> Float[Array, ""]:
        """The term's rise from `b` to `new`, without cancellation."""
        both = self.norms(l1 * b) + self.norms(l1 * new)
        return (l1 * (new - b) * divide(l1 * (new + b), both)).sum()

    def pressure(self, gradient: Array, l1: Array) -> Array:
        """Above one, the loss's gradient moves a group away from zero."""
        return self.norms(divide(gradient, l1))

    def metric(self, diagonal: Array, l1: Array) -> Array:
        """The least curvatures, above `diagonal`, under which `shrink` is the proximal step."""
        largest = self._pooled(jax.ops.segment_max, divide(diagonal, l1**2))
        return jnp.where(l1 > 0, largest * l1**2, diagonal)

    def shrink(self, b: Array, step: Array, l1: Array) -> Array:
        kept = jnp.maximum(1 - divide(step * l1**2, self.norms(l1 * b)), 0)
        return kept * b
