"""Cox's partial likelihood, by running sums over rows in order of falling time.

At a time with events of weight d, let R be the sum of weight·exp(eta) over the rows at
risk, and D that over the events. Breslow's term is d·log R. Efron's is Σₖ log(R − k·D/d) over
k < d, which for any real d is d·log R + log Γ(m + 1) − log Γ(m − d + 1) − d·log m, with m = d·R/D.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import gammaln
from jaxtyping import Array, Bool, Float, Int

from .._contract.data import Data
from .._numerics import tails
from .._numerics.branches import only_if
from .._numerics.floats import divide, mask_rows
from .._numerics.running_sums import (
    Segments,
    remaining_sums,
    running_sums,
    segment_totals,
    segments_of,
)
from .._numerics.sums import long_dot
from .family import Family

T = TypeVar("T")

# The largest risk is scaled to exp of this, which leaves most room for the smallest.
_TOP_SCORE = 20
# Events with a smaller share of the risk leave no trace in Efron's term.
_LEAST_SHARE = 1e-12


class RiskSets(NamedTuple):
    """Rows in `order`: by stratum, then by falling time, with censored rows before events.

    So each row is at risk at the times of all later rows in its stratum. `ties` has a code for
    the events at one time, and the last of them holds their total weight in `deaths`.
    """

    order: Int[Array, "n"]
    weight: Float[Array, "n"]
    event: Bool[Array, "n"]
    ties: Int[Array, "n"]
    strata: Segments
    deaths: Float[Array, "n"]

    @classmethod
    def of(cls, data: Data) -> "RiskSets":
        assert data.unmasked_y is not None
        time, event = lax.stop_gradient(data.unmasked_y).T
        # The bits of a time that is not negative sort as it does, and leave one to spare.
        bits = lax.bitcast_convert_type(
            jnp.abs(time), jnp.dtype(f"uint{8 * time.itemsize}")
        )
        keys = [~(2 * bits + (event == 0))]
        if (strata := data.per_row.get("strata")) is not None:
            keys.insert(0, strata.astype(int))
        *keys, order = lax.sort(
            (*keys, jnp.arange(len(time), dtype=jnp.int32)), num_keys=len(keys)
        )
        event, weight, ties = keys[-1] % 2 == 1, data.weight[order], segments_of(*keys)
        last = jnp.append(ties[1:] != ties[:-1], True)
        totals = only_if(~last.all(), lambda: running_sums(weight, ties), weight)
        deaths = jnp.where(last & event, totals, 0)
        return cls(
            order, weight, event, ties, None if strata is None else keys[0], deaths
        )

    def unsorted(self, values: Array) -> Array:
        return jnp.zeros_like(values).at[self.order].set(values, unique_indices=True)

    def stratum_means(self, values: Float[Array, "n *k"]) -> Array:
        """A constant in each stratum changes no term, so this can be taken out."""
        if self.strata is None:
            return jnp.zeros_like(values)
        totals = segment_totals((self.weight * values.T).T, self.strata)
        return divide(totals.T, segment_totals(self.weight, self.strata)).T

    def to_events(self, values: Array) -> Array:
        """From the last of each set of tied events, which alone is not zero, to them all."""
        return remaining_sums(mask_rows(self.deaths > 0, values), self.ties)


class Risks(NamedTuple):
    """`each` is exp(eta − shift), and `total` is R at each row. `hazard` is a term's slope in R."""

    each: Float[Array, "n"]
    shift: Float[Array, ""]
    total: Float[Array, "n"]
    hazard: Float[Array, "n"]
    # Each row's expected number of events, for one repeat.
    expected: Float[Array, "n"]


def _efron_term(m: Array, d: Array) -> Array:
    a, b = m + 1, jnp.maximum(m - d + 1, 0.5)
    errors = tails.stirling_error(a) - tails.stirling_error(b)
    return d * jnp.log1p(1 / m) + ((b - 0.5) * jnp.log1p(d / b) - d) + errors


def efron_slope(m: Array, d: Array) -> Array:
    """The derivative of Efron's extra term in log m."""
    a, b = m + 1, jnp.maximum(m - d + 1, 0.5)
    slopes = tails.stirling_slope(a) - tails.stirling_slope(b)
    return m * (jnp.log1p(d / b) + d / a / b / 2 + slopes) - d


class Cox(Family):
    """Its `y` is `RiskSets`, so a row's loss depends on the others, and so does its gradient."""

    efron: bool = eqx.field(static=True)

    title = "Cox regression"
    free_dispersion = False
    safe_step = 0.5

    def mean(self, eta: Float[Array, "n"]) -> Float[Array, "n"]:
        return jnp.exp(eta)

    def if_tied(
        self, sets: RiskSets, lazy: bool, efron: Callable[[], T], breslow: T
    ) -> T:
        """The rules agree on events of weight one, but not in the derivative in that weight."""
        needed: Any = self.efron
        if lazy and self.efron:
            needed = ((sets.deaths > 0) & (sets.deaths != 1)).any()
        return only_if(needed, efron, breslow)

    def tied(
        self, sets: RiskSets, each: Array, total: Array
    ) -> tuple[Array, Array, Array]:
        """D, m and d. Rows with no deaths hold harmless values."""
        at = sets.deaths > 0
        own = jnp.where(at, running_sums(sets.weight * each, sets.ties), 1)
        d = jnp.where(at, sets.deaths, 1)
        return own, d / jnp.maximum(own / jnp.where(at, total, 1), _LEAST_SHARE), d

    def risks(
        self, eta: Float[Array, "n"], sets: RiskSets, lazy: bool = False
    ) -> Risks:
        live, at = sets.weight > 0, sets.deaths > 0
        top = lax.stop_gradient(jnp.where(live, eta, -jnp.inf).max())
        shift = jnp.where(live.any(), top, 0) - _TOP_SCORE
        each = jnp.exp(jnp.where(live, eta - shift, 0))
        total = running_sums(sets.weight * each, sets.strata)

        def efron() -> tuple[Array, Array]:
            own, m, d = self.tied(sets, each, total)
            slope = jnp.where(at, efron_slope(m, d), 0)
            return slope, sets.to_events(divide(slope, own))

        slope, spared = self.if_tied(sets, lazy, efron, (jnp.zeros_like(eta),) * 2)
        hazard = (sets.deaths + slope) / jnp.where(at, total, 1)
        expected = each * (remaining_sums(hazard, sets.strata) - spared)
        return Risks(each, shift, total, hazard, expected)

    def _logs(self, risks: Risks, sets: RiskSets, lazy: bool) -> Float[Array, "n"]:
        """The term at each time over its weight of events, in the rows that hold `deaths`."""
        logs = jnp.log(jnp.where(sets.deaths > 0, risks.total, 1)) + risks.shift

        def efron() -> Array:
            _, m, d = self.tied(sets, risks.each, risks.total)
            return logs + _efron_term(m, d) / d

        return self.if_tied(sets, lazy, efron, logs)

    def terms(self, eta: Float[Array, "n"], sets: RiskSets) -> Float[Array, "n"]:
        """For each event, its part of the term at its time."""
        return sets.to_events(self._logs(self.risks(eta, sets), sets, False))

    def total_loss(
        self, eta: Float[Array, "n"], sets: RiskSets, lazy: bool = False
    ) -> Float[Array, ""]:
        """Minus the log partial likelihood."""
        eta = eta - sets.stratum_means(eta)
        logs = self._logs(self.risks(eta, sets, lazy), sets, lazy)
        return long_dot(sets.deaths, logs) - long_dot(sets.weight * sets.event, eta)

    def deviance(self, eta: Float[Array, "n"], sets: RiskSets) -> Float[Array, ""]:
        """Twice the loss above its least value, which only tied events keep from zero."""
        d = jnp.where(sets.deaths > 0, sets.deaths, 1)
        least = gammaln(d + 1) if self.efron else d * jnp.log(d)
        return 2 * (self.total_loss(eta, sets) - least.sum())

    def baseline(
        self, eta: Float[Array, "n"], sets: RiskSets, lazy: bool = False
    ) -> Float[Array, "n"]:
        """The cumulative hazard at each row's time, where `eta` is zero."""
        means = sets.stratum_means(eta)
        risks = self.risks(eta - means, sets, lazy)
        return remaining_sums(risks.hazard, sets.strata) * jnp.exp(-risks.shift - means)

    def loss(self, eta: Float[Array, "n"], y: Any) -> Float[Array, "n"]:
        return jnp.where(y.event, self.terms(eta, y) - eta, 0)

    def gradient(self, eta: Float[Array, "n"], y: Any) -> Float[Array, "n"]:
        return self.risks(eta, y).expected - y.event

    def score_residuals(
        self, eta: Array, sets: RiskSets, A: Float[Array, "n q"]
    ) -> Float[Array, "n q"]:
        """Each row's part of the score, as Lin and Wei (1989) take it for robust errors."""

        def parts(eta: Array) -> Array:
            return (
                sets.event * (eta - self.terms(eta, sets))
                - self.risks(eta, sets).expected
            )

        return jax.vmap(jax.linearize(parts, eta)[1], 1, 1)(A)
