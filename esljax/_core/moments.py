"""Weighted centring and scaling that survive large offsets and extreme units."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .data import mask_rows
from .linalg import divide, safe_sqrt


class Centered(NamedTuple):
    """Deviations from the mean, which is `center + remainder`.

    `center` is the mean rounded to the dtype. At a large offset that rounding is not
    small beside the spread, so `remainder` keeps it.
    """

    values: Float[Array, "n *p"]
    center: Float[Array, "*p"]
    remainder: Float[Array, "*p"]


def centered(
    values: Float[Array, "n *p"], share: Float[Array, "n"], subtract: bool = True
) -> Centered:
    """Centre columns under weights that sum to one. Constant ones become exact zeros."""
    live = share > 0
    if not subtract:
        zero = jnp.zeros_like(values[0])
        return Centered(mask_rows(live, values), zero, zero)
    # `take` fetches one row from sharded ones, where indexing would fetch them all.
    shift = lax.stop_gradient(jnp.take(values, jnp.argmax(share), axis=0, mode="clip"))
    center = shift + share @ mask_rows(live, values - shift)
    deviations = mask_rows(live, values - center)
    # The second pass finds what rounding, and the drift of a long sum, left behind.
    remainder = share @ deviations
    return Centered(mask_rows(live, deviations - remainder), center, remainder)


def root_mean_square(
    values: Float[Array, "n *p"], share: Float[Array, "n"]
) -> Float[Array, "*p"]:
    """The weighted size of each column, with no square that could overflow."""
    largest = lax.stop_gradient(jnp.abs(values).max(axis=0))
    return largest * safe_sqrt(share @ divide(values, largest) ** 2)


def column_scale(
    values: Float[Array, "n *p"], share: Float[Array, "n"]
) -> Float[Array, "*p"]:
    """A unit for each column, and one for a column of zeros. It has no gradient."""
    size = root_mean_square(*lax.stop_gradient((values, share)))
    return jnp.where(size > 0, size, 1)


class Design(NamedTuple):
    """Columns of unit size, `Z = (X - mean) / scale`, in which solvers work.

    A coefficient `b` of `Z` is `b / scale` in the user's units, and is penalised as
    `b * penalty_unit`.
    """

    Z: Float[Array, "n p"]
    center: Float[Array, "p"]
    remainder: Float[Array, "p"]
    scale: Float[Array, "p"]
    penalty_unit: Float[Array, "p"]


def scaled_design(
    columns: Centered, share: Float[Array, "n"], standardize: bool
) -> Design:
    """Scale columns; `standardize` makes the penalty follow their standard deviations."""
    scale = column_scale(columns.values, share)
    Z, unit = columns.values / scale, 1 / scale
    if standardize:
        deviation = safe_sqrt(share @ centered(Z, share).values ** 2)
        unit = jnp.where(deviation > 0, deviation, unit)
    return Design(Z, columns.center, columns.remainder, scale, unit)
