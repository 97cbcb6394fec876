"""The `RowLoss` of a Cox model, whose Hessian is a sum of covariances over risk sets.

Each risk set adds a row to the one before, so by Welford's recurrence that sum is one Gram
matrix: of each row's distance from the mean of those before it.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._numerics.floats import divide
from ..._numerics.running_sums import remaining_sums, running_sums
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
        columns: Array,
        gap: Scores | None,
        far: Array,
    ) -> tuple[Theta, Hessian]:
        # Running sums read the rows as columns.
        by_columns = dataclasses.replace(self, A=columns[:-1].T)
        return self.frozen_gradient(theta, scores), by_columns.hessian(scores)

    def frozen_gradient(self, theta: Theta, scores: Scores) -> Theta:
        slopes = self.share * (self._risks(scores).expected - self.y.event)
        return self._in_theta(theta, column_sums(slopes[None], self.A))

    def cancelled_curvature(self, scores: Scores, move: Scores) -> Array:
        return long_dot(self.share * self._risks(scores).expected, move[:, 0] ** 2)

    def _weighted_rows(
        self, scores: Scores
    ) -> tuple[Float[Array, "n q"], Float[Array, "n"]]:
        sets, (each, _, total, hazard, _) = self.y, self._risks(scores)
        earlier, before = (
            jnp.roll(total, 1).at[0].set(0),
            jnp.roll(self._means(sets.weight * each, total, sets.strata), 1, axis=0),
        )
        if sets.strata is not None:
            earlier = jnp.where(sets.strata == jnp.roll(sets.strata, 1), earlier, 0)
        weight = (
            self.share
            * each
            * remaining_sums(hazard, sets.strata)
            * divide(earlier, total)
        )
        return self.A - before, jnp.maximum(weight, 0)

    def hessian(self, scores: Scores, rough: bool = False) -> Hessian:
        """Unless it is dense, it leaves out a little of what Efron's rule takes off."""
        found, sets = super().hessian(scores, rough), self.y
        if not isinstance(found, Dense):
            return found

        def with_ties() -> Array:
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

        matrix = self.family.if_tied(sets, True, with_ties, found.gram)
        return dataclasses.replace(Dense.of(matrix), ridge=found.ridge)
