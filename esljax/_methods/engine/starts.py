"""Where Newton's method starts from, and the units in which it measures a family's loss."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..._contract.data import Data
from ..._numerics.floats import finite, mask_rows, with_live_stand_in
from ..._numerics.sums import weighted_sum
from ..._objective.family import Family
from ..._solvers.smooth.intercept import null_fit


def _positive(unit: Array) -> Array:
    return mask_rows(unit > 0, unit, 1)


def first_guess(
    family: Family, y: Array, share: Float[Array, "n"]
) -> tuple[Float[Array, "n"] | None, Float[Array, "n"], Float[Array, ""] | None]:
    """The family's guess at `eta`, each row's share of the information there, and its total.

    A total of zero is given as one.
    """
    if (guess := family.first_guess(y, share)) is None:
        return None, share, None
    information = family.information(guess, y)(jnp.ones_like(guess))
    total = _positive(weighted_sum(share, information))
    return guess, share / total * information, total


def at_null(
    family: Family, y: Array, data: Data
) -> tuple[Array, Array | None, Array, Array | None]:
    """The null fit's intercept and the offset as scores, and the units of the loss and `eta`.

    The intercept is infinite if there is no null fit.
    """
    offset = data.offset
    family, y, share, shift = lax.stop_gradient((family, y, data.share, offset))
    level = null_fit(family, y, share, shift)
    eta = jnp.add.outer(
        jnp.zeros_like(share) if shift is None else shift, finite(level)
    )
    eta = eta if shift is None else with_live_stand_in(eta, share)
    rows, eta_unit = (eta, y, share), None
    if shift is None and family._unitless:
        # Every row has the same information.
        rows = eta[:1], y[:1], jnp.ones_like(share[:1])
    unit = family.loss_unit(*rows)
    if not family._unitless:
        # Zero may be out of the link's range, so rows of no weight get another score.
        eta_unit = family.eta_unit(eta, y, share)
        offset = jnp.where(data.live, 0 if offset is None else offset, eta) / eta_unit
        unit, level = unit * eta_unit**2, level / eta_unit
    elif offset is not None:
        offset = mask_rows(data.live, offset)
    return level, offset, _positive(jnp.asarray(unit, share.dtype)), eta_unit
