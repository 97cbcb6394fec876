"""The information in a Cox fit."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ..._contract.data import Data
from ..._contract.status import Status, flag, ok_status, worst
from ..._numerics.floats import divide, eps, mask_rows
from ..._numerics.sums import long_dot
from ..._objective.objective import Objective
from ..._objective.penalty import Penalty
from ..._objective.risk_sets import Cox, RiskSets
from ..engine.survival import Survival
from ..survival.model import CoxModel
from .gaussian import FIT_ROUNDINGS, OFF_OPTIMUM
from .geometry import Geometry
from .inputs import Counts, model_status
from .likelihood import Inverse, sandwich_of


class HazardsFit(NamedTuple):
    """In the coordinates of a `geometry`, which are orthonormal within the strata.

    `Z`, `eta` and `offset` are in the order of `sets`. `inverse` is that of the information.
    """

    data: Data
    counts: Counts
    family: Cox
    sets: RiskSets
    Z: Float[Array, "n r"]
    eta: Float[Array, "n"]
    offset: Float[Array, "n"]
    geometry: Geometry
    units: Float[Array, "p"]
    inverse: Float[Array, "r r"]
    known: Bool[Array, "p"]
    df: Float[Array, ""]
    status: Int[Array, ""]
    usable: Bool[Array, ""]

    @classmethod
    def of(cls, data: Data, model: CoxModel, precisions: bool) -> "HazardsFit":
        given, family = model_status(model), model._family
        model = model._without_nan(model.status > Status.SEPARATED)
        problem = Survival.of(
            data, Objective(family, Penalty(None), None, False, False)
        )
        loss, sets = problem.loss, problem.loss.y
        eta = loss.scores((model.coef * problem.design.scale)[:, None])[:, 0]
        within = Data(loss.A, None, sets.weight, routes=data.routes)
        geometry, route = Geometry.of(within, False)
        Z, counts = geometry.coordinates(loss.A), Counts.of(data, precisions)

        slopes, times = jax.linearize(lambda eta: family.gradient(eta, sets), eta)
        share = divide(sets.weight, data.n)
        matrix = long_dot(share * jax.vmap(times)(Z.T), Z)
        found = Inverse.of(matrix, geometry.used, geometry.root, given, data.routes)
        df, too_few = counts.spare(geometry.rank)
        score = long_dot(share * slopes, Z)
        allowed = (
            OFF_OPTIMUM / jnp.sqrt(df) + geometry.accuracy + FIT_ROUNDINGS * eps(score)
        )
        far = score @ found.matrix @ score > allowed**2
        status = worst(
            given,
            route,
            too_few,
            problem.status,
            found.status,
            flag(Status.NOT_CONVERGED, far),
        )
        usable = (
            found.usable & (status <= Status.SEPARATED) & ~(far & found.unbounded.any())
        )
        known = geometry.estimable_coefficients() & ~found.unbounded
        offset = jnp.zeros_like(eta) if loss.offset is None else loss.offset
        units, inverse = (
            geometry.units / problem.design.scale,
            divide(found.matrix, data.n),
        )
        return cls(
            data,
            counts,
            family,
            sets,
            Z,
            eta,
            offset,
            geometry,
            units,
            inverse,
            known,
            df,
            status,
            usable,
        )

    def deviance(self, eta: Float[Array, "n"]) -> Float[Array, ""]:
        return 2 * self.family.total_loss(eta, self.sets)

    def scores(self) -> Float[Array, "n r"]:
        """Each row's part of the score, in the order of the data."""
        scores = self.family.score_residuals(self.eta, self.sets, self.Z)
        return mask_rows(self.data.live, self.sets.unsorted(scores))

    def sandwich(
        self, T: Float[Array, "p r"], _power: float
    ) -> tuple[Float[Array, "p p"], Int[Array, ""]]:
        influence = self.scores() @ (self.inverse @ T.T)
        return sandwich_of(influence, self.data, self.counts), ok_status()
