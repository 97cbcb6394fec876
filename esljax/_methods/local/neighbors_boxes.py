"""A search in few dimensions that passes over most rows, as a k-d tree does.

Rows are packed into small boxes by sorting along one column after another (Leutenegger,
Lopez and Edgington, 1997). A query ranks only the rows in its nearest boxes, and its answer
is proven if no other box comes as near.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .neighbors_metric import separation

_BOX_ROWS = 32
# Rows ranked beyond the k-th, so that a few ties do not spoil the proof.
_SPARE_ROWS = 4


class Boxes(NamedTuple):
    """A dead row, like padding, has the index -1. A box of none but those is at infinity."""

    X: Float[Array, "stacks*cuts p rows"]
    indices: Int[Array, "stacks*cuts rows"]
    # Boxes that only the last sort set apart form a stack.
    low: Float[Array, "stacks p cuts"]
    high: Float[Array, "stacks p cuts"]

    @classmethod
    def of(cls, X: Float[Array, "n p"], live: Bool[Array, "n"]) -> "Boxes":
        n, p = X.shape
        cuts = math.ceil((n / _BOX_ROWS) ** (1 / p))
        order = jnp.where(live, jnp.arange(n, dtype=jnp.int32), -1)
        order = jnp.pad(order, (0, -n % cuts**p), constant_values=-1)

        def extents(order: Array) -> tuple[Array, Array, Array]:
            rows, alive = X[order].mT, order[:, None] >= 0
            low = jnp.where(alive, rows, jnp.inf).min(axis=2)
            return rows, low, jnp.where(alive, rows, -jnp.inf).max(axis=2)

        for level in range(p):
            order = order.reshape(cuts**level, -1)
            _, low, high = extents(order)
            widest = (high - low).argmax(axis=1, keepdims=True)
            along = X[order, widest] - jnp.take_along_axis(low, widest, axis=1)
            order = _roughly_sorted(jnp.where(order < 0, jnp.inf, along), order)
        order = order.reshape(cuts**p, -1)
        rows, low, high = extents(order)
        return cls(rows, order, *(a.reshape(-1, cuts, p).mT for a in (low, high)))

    def _touched(self, k: int, dimensions: int) -> int:
        """How many cells a ball around k rows is likely to touch, with some to spare."""
        _, p, rows = self.X.shape
        across = 1.25 * ((k + _SPARE_ROWS) / rows) ** (1 / p)
        return math.ceil(2.5 * (1 + across) ** dimensions)

    def search(
        self,
        queries: tuple[Float[Array, "m p"], Float[Array, "m"]],
        k: int,
        metric: str,
    ) -> tuple[Int[Array, "m k"], Bool[Array, "m"]]:
        """The nearest rows in the nearest boxes, and whether no other row is as near."""
        _, p, cuts = self.low.shape
        outline = self.low.min(axis=2).T, self.high.max(axis=2).T

        def one(query: Array, factor: Array) -> tuple[Array, Array]:
            at = query[:, None]

            def nearest(low: Array, high: Array, count: int) -> tuple[Array, Array]:
                edge = jnp.maximum(jnp.minimum(at, high), low)
                return _least(separation(edge, at, factor, metric), count)

            stacks, past_stacks = nearest(*outline, self._touched(k, p - 1))
            low, high = (
                a[stacks].swapaxes(0, 1).reshape(p, -1) for a in (self.low, self.high)
            )
            places, past_boxes = nearest(low, high, self._touched(k, p))
            boxes = stacks[places // cuts] * cuts + places % cuts
            rows, indices = self.X[boxes].swapaxes(0, 1), self.indices[boxes].ravel()
            keys = separation(rows, at[:, None], factor, metric).ravel()
            keys = jnp.where(indices < 0, jnp.inf, keys)
            best, past_rows = _least(keys, k + _SPARE_ROWS)
            keys, indices = lax.sort((keys[best], indices[best]), num_keys=2)
            bound = jnp.minimum(jnp.minimum(past_stacks, past_boxes), past_rows)
            return indices[:k], keys[k - 1].astype(jnp.float32) < bound

        return jax.vmap(one)(*queries)


def _roughly_sorted(
    keys: Float[Array, "groups m"], order: Int[Array, "groups m"]
) -> Int[Array, "groups m"]:
    """By keys that are not negative, to single precision. Any order gives sound boxes."""
    bits = lax.bitcast_convert_type(keys.astype(jnp.float32), jnp.int32)
    if keys.dtype != jnp.float64:
        return lax.sort_key_val(bits, order, is_stable=False)[1]
    # One array of integers sorts five times as fast as a pair.
    packed = (bits.astype(jnp.int64) << 32) + (order + 1)
    return lax.sort(packed, is_stable=False).astype(jnp.int32) - 1


def _least(values: Float[Array, "n"], count: int) -> tuple[Int[Array, "c"], Array]:
    """The places of the least values, and a bound on the others, all in float32.

    Only there is a CPU's `top_k` fast. Rounding keeps the order, so a strict bound is sound.
    """
    negated, places = lax.top_k(-values.astype(jnp.float32), min(count, len(values)))
    return places, -negated.min()
