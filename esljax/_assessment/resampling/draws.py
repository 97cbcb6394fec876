"""Random rows and counts that stay even at any size, in 32 bits."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ..._numerics.binary_search import searchsorted
from ..._numerics.branches import only_if
from ..._numerics.floats import divide

# Up to this many rows JAX's own draws are even enough, and a key keeps its resamples.
_FEW_ROWS = 2**16
_SHARE_UNITS = 2**30
# From this many float32 trials, the variance of JAX's binomial draws is 1% too high.
_MANY_TRIALS = 2**24
# From this mean, a Poisson count is as good as normal.
_NORMAL_MEAN = 1000


def below(key: Array, count: int, limit: Array | int) -> Int[Array, "count"]:
    """Uniform integers in [0, limit).

    Past a limit of 2¹⁶, `randint` is the remainder of only 32 random bits, which favours
    low values. Long division takes the remainder of 56.
    """
    if count <= _FEW_ROWS:
        return jax.random.randint(key, (count,), 0, limit, jnp.int32)
    high, low = jax.random.bits(key, (2, count), jnp.uint32)
    divisor = jnp.maximum(limit, 1).astype(jnp.uint32)
    rest = high % divisor
    for bit in range(24):
        rest = 2 * rest + ((low >> bit) & 1)
        # Below the divisor, the unsigned difference wraps around to something large.
        rest = jnp.minimum(rest, rest - divisor)
    return rest.astype(jnp.int32)


def draws_are_prefixes(key: Array) -> bool:
    """Whether a longer draw from this key begins with a shorter one, so that it can be padded."""
    config: Any = jax.config
    return (
        config.jax_threefry_partitionable and jax.random.key_impl(key) == "threefry2x32"
    )


def weighted_rows(key: Array, share: Float[Array, "n"]) -> Int[Array, "n"]:
    """n rows by their shares, which are summed as integers: float32 sums are too coarse."""
    units = share * _SHARE_UNITS
    if len(share) <= _FEW_ROWS:
        units = jnp.round(units)
    else:
        # A row has few units, so they are rounded at random, which keeps their mean.
        key, rounding = jax.random.split(key)
        units = units // 1 + jax.random.bernoulli(rounding, units % 1)
    ends = jnp.cumsum(units.astype(jnp.int32))
    return searchsorted(ends, below(key, len(share), ends[-1]), side="right")


def multinomial(
    key: Array, trials: Float[Array, "*m"], share: Float[Array, "*m K"]
) -> Float[Array, "*m K"]:
    """Counts of `trials` draws. Very many are independent counts, scaled to their total."""
    exact = jax.random.multinomial(key, trials, share, dtype=share.dtype)
    if share.dtype == jnp.float64:
        return exact
    trials = trials[..., None]

    def scaled() -> Array:
        mean, (first, second) = trials * share, jax.random.split(key)
        normal = mean + lax.sqrt(mean) * jax.random.normal(
            first, mean.shape, mean.dtype
        )
        poisson = jax.random.poisson(second, jnp.minimum(mean, _NORMAL_MEAN))
        counts = jnp.where(mean < _NORMAL_MEAN, poisson.astype(mean.dtype), normal)
        counts *= divide(trials, counts.sum(axis=-1, keepdims=True))
        return jnp.where(trials > _MANY_TRIALS, jnp.round(counts), exact)

    return only_if((trials > _MANY_TRIALS).any(), scaled, exact)
