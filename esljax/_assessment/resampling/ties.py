"""Where a statistic stands among its resampled values, if rounding is not to break ties."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..._numerics.floats import eps

# A value ties with any that lies within this many of its own roundings.
TIED_ROUNDINGS = 16


def at_most_and_at_least(
    values: Float[Array, "B ..."], reference: Float[Array, "..."]
) -> tuple[Bool[Array, "B ..."], Bool[Array, "B ..."]]:
    """`values <= reference` and `values >= reference`. Both hold at a tie, and neither at NaN.

    Rounding follows the terms of a statistic, which may cancel to zero, so the spread of
    the values stands in for their size. A quantile keeps outliers from inflating it.
    """
    values, reference = lax.stop_gradient((values, reference))
    finite = jnp.where(jnp.isfinite(values), values, jnp.nan)
    distance = jnp.abs(finite - jnp.nanmedian(finite, axis=0))
    spread = jnp.nan_to_num(jnp.nanquantile(distance, 0.95, axis=0))
    size = jnp.nan_to_num(jnp.abs(reference), posinf=0)
    slack = TIED_ROUNDINGS * eps(values) * size + eps(values) ** 0.5 * spread
    return values <= reference + slack, values >= reference - slack
