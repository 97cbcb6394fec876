"""Confidence intervals from bootstrap samples."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr, ndtri
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..._contract.compiling import program
from ..._contract.settings import Setting
from ..._contract.status import Status, is_traced, warn
from ..._numerics.centering import centered, root_mean_square
from ..._numerics.floats import divide, mask_rows, standard_arithmetic
from ..batching import Batching
from ..refits import Refits
from .resamples import live_groups
from .ties import at_most_and_at_least

METHODS = ("percentile", "basic", "bca")


@program()
def interval(
    samples: PyTree,
    estimate: PyTree,
    acceleration: PyTree,
    undetermined: Bool[Array, "B ..."] | None,
    statuses: Int[Array, "B"],
    level: Setting,
    *,
    method: str,
) -> tuple[PyTree, PyTree]:
    ok = statuses == Status.OK.value
    counted = ok if undetermined is None else mask_rows(ok, ~undetermined, False)

    def end(
        sign: int, values: Array, center: Array, skew: Array | None = None
    ) -> Array:
        coverage, valid = level.cleaned(values.dtype)
        probability = (1 + (-sign if method == "basic" else sign) * coverage) / 2
        if skew is not None:
            probability = _corrected(
                probability, values, center, skew, counted.sum(axis=0)
            )
        each = jnp.broadcast_to(probability, center.shape).ravel()
        quantile = jax.vmap(jnp.nanquantile, (1, 0))(
            values.reshape(len(values), -1), jnp.nan_to_num(each)
        )
        # A NaN in a resample that did not fail belongs to the statistic, and must show.
        undefined = jnp.isnan(mask_rows(counted, values)).any(axis=0)
        undefined |= jnp.isnan(probability)
        bound = jnp.where(undefined | ~valid, jnp.nan, quantile.reshape(center.shape))
        return center + (center - bound) if method == "basic" else bound

    trees = (samples, estimate, acceleration)[: 3 if method == "bca" else 2]
    low, high = (jax.tree.map(functools.partial(end, s), *trees) for s in (-1, 1))
    return low, high


def _corrected(
    probability: Array,
    values: Array,
    estimate: Array,
    acceleration: Array,
    count: Array,
) -> Array:
    """Efron's BCa level. It is NaN if the estimate lies outside all the samples."""
    at_most, at_least = at_most_and_at_least(values, estimate)
    twice_below = (at_most & ~at_least).sum(axis=0) + at_most.sum(axis=0)
    bias = ndtri((twice_below / (2 * count)).astype(values.dtype))
    defined = jnp.isfinite(bias + acceleration)
    bias, acceleration = mask_rows(defined, bias), mask_rows(defined, acceleration)
    z = bias + ndtri(probability)
    shrink = 1 - acceleration * z
    # Past the pole of the correction, the level has reached zero or one.
    level = jnp.where(jnp.isinf(z) | (shrink <= 0), z > 0, ndtr(bias + z / shrink))
    return jnp.where(defined, level, jnp.nan)


def warn_if_undefined(bounds: PyTree, status: Array) -> None:
    """A BCa interval can be NaN when the bootstrap itself is sound."""
    if is_traced(bounds, status) or int(status):
        return
    if count := sum(np.isnan(leaf).sum() for leaf in jax.tree.leaves(bounds)):
        warn(
            f"The BCa interval is undefined, and NaN, for {count} of the statistic's values: "
            "the estimate lies outside all the samples, or a sample or jackknife value is "
            'not finite. Use more resamples, or the "percentile" interval.'
        )


def jackknife_acceleration(
    refits: Refits,
    measured: Callable[[Any], tuple[PyTree, Array]],
    groups: Any,
    batching: Batching,
) -> PyTree:
    """A sixth of the skewness of the influence of each repeat, or of each group."""
    weight, n = refits.weight, len(refits.weight)
    if groups is None:
        codes, count, units = np.arange(n), n, weight
        left = jnp.maximum(weight - 1, 0)
    else:
        codes, count = groups, n if is_traced(groups) else int(groups.max()) + 1
        units, left = live_groups(weight, groups)[:count], jnp.zeros_like(weight)

    def without(unit: Array) -> tuple[PyTree, Array]:
        return measured(refits(jnp.where(unit == codes, left, weight)))

    values, statuses = batching.map(without, np.arange(count))
    failed = (statuses != Status.OK.value) & (units > 0)
    if not is_traced(failed) and failed.any():
        warn(
            f"{failed.sum()} jackknife fits failed, and are left out of BCa intervals."
        )
    return _acceleration(values, mask_rows(~failed, units))


@program("n")
def _acceleration(left_out: Float[Array, "n ..."], units: Float[Array, "n"]) -> PyTree:
    share, removed = divide(units, units.sum()), jnp.minimum(units, 1)

    def skewness(values: Array) -> Array:
        flat = mask_rows(units > 0, values).reshape(len(values), -1)
        # Weights of at most one are removed whole, so the changes sum to about zero.
        repeats = divide(units, removed)
        changes = centered(flat, divide(repeats, repeats.sum())).values
        influence = -divide(changes, removed[:, None])
        unit = divide(influence, root_mean_square(influence, share))
        third = divide(share @ unit**3, 6 * jnp.sqrt(units.sum()))
        third = jnp.where(units.sum() > 0, third, jnp.nan)
        return third.reshape(values.shape[1:]).astype(values.dtype)

    with standard_arithmetic():
        return jax.tree.map(skewness, left_out)
