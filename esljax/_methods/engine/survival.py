"""A Cox model on the engine: a `Likelihood` whose rows are sorted, and with no intercept."""

import dataclasses

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ..._contract.data import Data
from ..._contract.linear import Coefficients
from ..._contract.status import Status, flag
from ..._numerics.centering import mean_deviation
from ..._numerics.floats import divide, eps, mask_rows
from ..._numerics.sums import long_dot
from ..._numerics.tiling import n_bytes, tile_size, tiled_vmap
from ..._objective.design import Design
from ..._objective.objective import Objective
from ..._objective.penalty import ScaledPenalty
from ..._objective.risk_sets import Cox, RiskSets
from ..._solvers.penalized.partial_likelihood import PartialLikelihood
from .likelihood import Likelihood, takes_full_steps
from .problem import Fitted, Fold

# A column that is constant in each stratum keeps at most this many roundings once centred.
_ROUNDINGS = 30


def sorted_scores(
    coefficients: Coefficients, data: Data, sets: RiskSets
) -> Float[Array, "n"]:
    """The linear predictor, with its offset, in the order of `sets`."""
    eta = coefficients.scores(data.X) + (0 if data.offset is None else data.offset)
    return mask_rows(data.live, eta)[sets.order]


def _about_mean_row(data: Data, objective: Objective) -> Design:
    """No intercept takes up an error in the mean, so it is exact, and has its derivative."""
    if not takes_full_steps(data, objective):
        return Design.of(data, True, objective.standardize)
    X, share = data.given_X, data.share
    rough = Design.about_mean(
        data, True, objective.standardize, lax.stop_gradient(share)
    )
    remainder = mean_deviation(X, share, rough.columns.center)
    return dataclasses.replace(
        rough, columns=rough.columns._replace(remainder=remainder)
    )


class Survival(Likelihood):
    @classmethod
    def of(cls, data: Data, objective: Objective, cold: bool = False) -> "Survival":
        assert isinstance(family := objective.family, Cox)
        sets, design = RiskSets.of(data), _about_mean_row(data, objective)
        design, share = (
            dataclasses.replace(design, fit_intercept=False),
            data.share[sets.order],
        )

        def within_strata(values: Array) -> Array:
            values = values[sets.order]
            if sets.strata is None:
                return values
            return mask_rows(share > 0, values - sets.stratum_means(values))

        A = within_strata(design.Z)
        if sets.strata is not None:
            A = jnp.where(long_dot(share, A**2) > (_ROUNDINGS * eps(A)) ** 2, A, 0)
        offset = None if data.offset is None else within_strata(data.offset)
        events = lax.stop_gradient(long_dot(share, sets.event.astype(share.dtype)))
        unit, null = jnp.where(events > 0, events, 1), jnp.zeros_like(A[0, :, None])
        movable, has_l1 = (
            data.real_columns[:, None] & (events > 0),
            objective.penalty.l1_ratio is not None,
        )
        loss = PartialLikelihood(
            family,
            A,
            sets,
            offset,
            share / unit,
            ScaledPenalty(null, null),
            movable,
            has_l1,
        )
        status = flag(Status.TOO_FEW_ROWS, ~(events > 0))
        return cls(data, objective, design, loss, null, None, unit, status)

    def _has_many_rows(self) -> bool:
        """A sample of the rows would need risk sets of its own."""
        return False

    def validate(
        self, alphas: Float[Array, "steps"], fold: Fold
    ) -> tuple[Fitted, Float[Array, "steps"], Int[Array, "steps"]]:
        """What the held rows add to the deviance (Verweij and van Houwelingen, 1993)."""
        part, family = self.of(fold.train, self.objective), self.objective.family
        assert isinstance(family, Cox)
        path, both = part.path(alphas), self.data.reweighted(fold.both)
        sets = RiskSets.of(both)

        def added(step: Coefficients) -> Array:
            step = step._replace(center=path.coefficients.center[0])
            pairs = (both, sets), (fold.train, part.loss.y)
            larger, smaller = (
                family.deviance(sorted_scores(step, *pair), pair[1]) for pair in pairs
            )
            return divide(larger - smaller, fold.held.n)

        tile = tile_size(8 * n_bytes(both.weight))
        return path, tiled_vmap(added, path.coefficients, tile), path.status
