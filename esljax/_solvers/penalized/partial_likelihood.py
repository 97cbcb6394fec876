"""The `RowLoss` of a Cox model, whose Hessian is a sum of covariances over risk sets.

Each risk set adds a row to the one before, so by Welford's recurrence that sum is one Gram
matrix: of each row's distance from the mean of those before it.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._numerics.floats import divide
from ..._numerics.newton_products import Layouts
from ..._numerics.running_sums import earlier_sums, remaining_sums, running_sums
from ..._numerics.sums import column_sums, long_dot
from ..._objective.risk_sets import Cox, Risks, RiskSets, efron_slope
from .hessians import Dense, Hessian
from .row_loss import RowLoss, Scores, Theta


class PartialLikelihood(RowLoss):
    """Its rows are in the order of its `RiskSets`."""

    family: Cox
    y: RiskSets

    def _risks(self, scores: Scores) -> Risks:
        return self.family.risks(scores[:, 0], self.y, lazy=True)

    def _means(
        self, risk: Array, total: Array, segments: Array | None
    ) -> Float[Array, "n q"]:
        return (
            running_sums(risk[:, None] * self.A, segments) * divide(1, total)[:, None]
        )

    def newton_system(
        self,
        theta: Theta,
        scores: Scores,
        design: Layouts,
        gap: Scores | None,
        far: Array,
    ) -> tuple[Theta, Hessian]:
        risks = self._risks(scores)
        apart, weight = self._deviations(design.columns, risks)
        scaled = apart * jnp.sqrt(weight)
        matrix = long_dot(scaled[:-1], scaled[:-1].T)
        hessian = self._with_ties(Dense.of(matrix).plus_diagonal(self.ridge), scores)
        sums = column_sums(self._slopes_of(risks), design.widened)[:, : len(theta)]
        return self._in_theta(theta, sums), hessian

    def _slopes_of(self, risks: Risks) -> Float[Array, "1 n"]:
        return (self.share * (risks.expected - self.y.event))[None]

    def frozen_gradient(self, theta: Theta, scores: Scores) -> Theta:
        slopes = self._slopes_of(self._risks(scores))
        return self._in_theta(theta, column_sums(slopes, self.A))

    def cancelled_curvature(self, scores: Scores, move: Scores) -> Array:
        return long_dot(self.share * self._risks(scores).expected, move[:, 0] ** 2)

    def _weighted_rows(
        self, scores: Scores
    ) -> tuple[Float[Array, "n q"], Float[Array, "n"]]:
        apart, weight = self._deviations(
            Layouts.of(self.A).columns, self._risks(scores)
        )
        return apart[:-1].T, weight

    def _deviations(
        self, columns: Float[Array, "q+1 n"], risks: Risks
    ) -> tuple[Float[Array, "q+1 n"], Float[Array, "n"]]:
        """Each row less the mean of those before it, and its weight in the Hessian."""
        sets, (each, _, total, hazard, _) = self.y, risks
        sums = earlier_sums(columns * (sets.weight * each), sets.strata)
        earlier = sums[-1]
        weight = (
            self.share
            * each
            * remaining_sums(hazard, sets.strata)
            * divide(earlier, total)
        )
        return columns - sums * divide(1, earlier), jnp.maximum(weight, 0)

    def hessian(self, scores: Scores, rough: bool = False) -> Hessian:
        """Unless it is dense, it leaves out a little of what Efron's rule takes off."""
        found = super().hessian(scores, rough)
        return self._with_ties(found, scores) if isinstance(found, Dense) else found

    def _with_ties(self, found: Dense, scores: Scores) -> Dense:
        sets = self.y

        def corrected() -> Array:
            each, _, total, *_ = self._risks(scores)
            own, m, d = self.family.tied(sets, each, total)
            slope, curvature = jax.jvp(lambda m: efron_slope(m, d), (m,), (m,))
            slope, curvature = (
                jnp.where(sets.deaths > 0, v, 0) for v in (slope, curvature)
            )
            risk = sets.weight * each
            of_events = self._means(risk, own, sets.ties)
            apart = self._means(risk, total, sets.strata) - of_events
            spared = risk * sets.to_events(divide(slope, own))
            parts = [(apart, curvature), (of_events, slope), (self.A, -spared)]
            change = sum(long_dot(rows.T * weight, rows) for rows, weight in parts)
            return found.gram + change * divide(self.share.sum(), sets.weight.sum())

        matrix = self.family.if_tied(sets, True, corrected, found.gram)
        return dataclasses.replace(Dense.of(matrix), ridge=found.ridge)
