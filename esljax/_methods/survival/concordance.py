"""Harrell's concordance, counted one bit of the scores' ranks at a time, with no n×n array."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..._numerics.binary_search import searchsorted
from ..._numerics.floats import divide
from ..._numerics.running_sums import running_sums, segments_of
from ..._numerics.sums import long_dot
from ..._objective.risk_sets import RiskSets


def concordance(scores: Float[Array, "n"], sets: RiskSets) -> Float[Array, ""]:
    """An event is compared with the rows before it in `sets`, apart from those that tie with it."""
    share = divide(sets.weight, sets.weight.sum())
    outlasting = running_sums(share, sets.strata) - running_sums(share, sets.ties)
    pairs = long_dot(share * sets.event, outlasting)
    higher, lower = lax.map(
        lambda sign: _outscored(sign * scores, share, sets), jnp.array([1, -1])
    )
    compared = lax.stop_gradient(pairs) > 0
    return jnp.where(compared, (1 + divide(higher - lower, pairs)) / 2, jnp.nan)


def _outscored(scores: Array, share: Array, sets: RiskSets) -> Float[Array, ""]:
    """The weight of the pairs in which the event has the higher score."""
    ranks = searchsorted(jnp.sort(scores), scores)
    strata = jnp.zeros_like(ranks) if sets.strata is None else sets.strata

    def add_bit(total: Array, bit: Array) -> tuple[Array, None]:
        # Two ranks first differ in one bit. Tied events fall in rank, so none counts another.
        keys = strata, ranks >> (bit + 1), sets.ties, -ranks
        stratum, prefix, _, falling, weight, event = lax.sort(
            (*keys, share, sets.event), num_keys=4
        )
        high = (-falling >> bit) % 2 == 1
        below = running_sums(jnp.where(high, 0, weight), segments_of(stratum, prefix))
        return total + long_dot(jnp.where(high & event, weight, 0), below), None

    bits = jnp.arange(len(scores).bit_length(), dtype=ranks.dtype)
    return lax.scan(add_bit, jnp.zeros_like(share[0]), bits)[0]
