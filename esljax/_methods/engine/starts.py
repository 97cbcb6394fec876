"""Where Newton's method starts from, and the units in which it measures a family's loss."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..._contract.data import Data
from ..._numerics.floats import finite, is_out_of_range, mask_rows, with_live_stand_in
from ..._numerics.sums import weighted_sum
from ..._objective.family import Family
from ..._solvers.smooth.intercept import null_fit


class Units(NamedTuple):
    """Those of the loss, and of `eta` if it has any. `offset` is in the second.

    They are `lost` if the response is so large or small that the dtype cannot hold them.
    """

    loss: Float[Array, ""]
    eta: Float[Array, ""] | None
    offset: Float[Array, "n"] | None
    lost: Bool[Array, ""] | None = None


def _positive(unit: Array) -> Array:
    return mask_rows(unit > 0, unit, 1)


def nearest_to_zero(y: Float[Array, "n"]) -> Float[Array, ""]:
    """That point of the response's range. Unlike the mean, no outlier can drag it away."""
    above, below = jnp.maximum(lax.stop_gradient(jnp.stack([y, -y])).min(axis=1), 0)
    return above - below


class NullModel(NamedTuple):
    """A family on the rows, with no columns. Only `data` has a gradient, for the offset."""

    data: Data
    family: Family
    y: Array
    share: Float[Array, "n"]
    offset: Float[Array, "n"] | None

    @classmethod
    def of(cls, data: Data, family: Family, y: Array) -> "NullModel":
        return cls(data, *lax.stop_gradient((family, y, data.share, data.offset)))

    def first_guess(
        self,
    ) -> tuple[Float[Array, "n"] | None, Float[Array, "n"], Float[Array, ""] | None]:
        """The family's guess at `eta`, each row's share of the information there, and its total.

        A total of zero is given as one.
        """
        _, family, y, share, _ = self
        if (guess := family.first_guess(y, share)) is None:
            return None, share, None
        information = family.information(guess, y)(jnp.ones_like(guess))
        total = _positive(weighted_sum(share, information))
        return guess, share / total * information, total

    def level(self, rough: bool = False) -> Float[Array, "*K"]:
        """The null fit's intercept, which is not finite if there is none."""
        _, family, y, share, offset = self
        near = family._rough_null_fit(y, share) if rough and offset is None else None
        return null_fit(family, y, share, offset) if near is None else near

    def _live_offset(self) -> Float[Array, "n"] | None:
        offset = self.data.offset
        return None if offset is None else mask_rows(self.data.live, offset)

    def _unit_at(self, level: Array) -> Float[Array, ""]:
        """That of the loss if every row has this `eta`, and so the same information."""
        one = jnp.ones_like(level, shape=1)
        unit = self.family.loss_unit(finite(level)[None], self.y[:1], one)
        # Behind a barrier, all the steps that lead to it make one kernel.
        return lax.optimization_barrier(_positive(jnp.asarray(unit, level.dtype)))

    def units_at_null(self, level: Array) -> Units:
        data, family, y, share, shift = self
        if shift is None and family._unitless:
            return Units(self._unit_at(level), None, None)
        eta = jnp.add.outer(
            jnp.zeros_like(share) if shift is None else shift, finite(level)
        )
        eta = eta if shift is None else with_live_stand_in(eta, share)
        unit = jnp.asarray(family.loss_unit(eta, y, share), share.dtype)
        if family._unitless:
            return Units(_positive(unit), None, self._live_offset())
        eta_unit = family.eta_unit(eta, y, share)
        # Zero may be out of the link's range, so rows of no weight get another score.
        offset = jnp.where(data.live, 0 if data.offset is None else data.offset, eta)
        lost = is_out_of_range(family.information(eta, y)(jnp.ones_like(eta)).max())
        return Units(_positive(unit * eta_unit**2), eta_unit, offset / eta_unit, lost)

    def quick_units(self, information: Float[Array, ""] | None) -> Units | None:
        """For full steps that need no null fit, which may be a loop to compile.

        `information` is that at the family's guess. A unit that is too small only asks for
        more accuracy, and at worst sends the fit along its careful route.
        """
        (_, family, y, share, shift), offset = self, self._live_offset()
        if family._is_robust:
            rest = y if shift is None else y - shift
            mean = jnp.broadcast_to(weighted_sum(share, rest), rest.shape)
            size = _positive(weighted_sum(share, jnp.abs(family.gradient(mean, rest))))
            return Units(size**2, size, None if offset is None else offset / size)
        if information is None:
            return None
        if family.strictly_convex:
            return Units(information, None, offset)
        # The information at the guess could be far larger than that at the minimum.
        return Units(self._unit_at(null_fit(family, y, share, None)), None, offset)
