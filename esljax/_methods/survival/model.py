"""A fitted Cox model: its risk scores, survival curves and concordance."""

import dataclasses
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from ..._contract.arrays import as_numbers, cast, require, warn_if_misaligned
from ..._contract.compiling import program
from ..._contract.data import Data
from ..._contract.linear import Coefficients
from ..._contract.model import with_schema
from ..._contract.run import run_optimized
from ..._contract.sample import Sample
from ..._contract.status import Status, is_traced
from ..._contract.table_calls import takes_model_data
from ..._contract.tables.schema import Schema
from ..._numerics.binary_search import searchsorted
from ..._numerics.floats import fill, finite
from ..._numerics.tiling import n_bytes, tile_size, tiled_vmap
from ..._objective.risk_sets import Cox, RiskSets
from ..engine.problem import Fitted
from ..engine.survival import sorted_scores
from ..linear.glm import OffsetModel
from .concordance import concordance
from .inputs import stratum_codes, survival_sample

# The stratum of a row that had no weight.
_NO_STRATUM = np.iinfo(np.int32).min
# Past this log hazard, the chance of survival is zero in any dtype.
_CERTAIN = 10


class CoxModel(OffsetModel, kind="cox"):
    """`predict` gives the log hazard ratio against the mean row, `center`.

    No intercept is fitted, and `intercept` is only the constant that this centring adds.

    For each training row, `baseline` is the cumulative hazard of that mean row, at the row's
    time in `times` and in its stratum. `log_likelihood` is the partial one.
    """

    alpha: Float[Array, ""]
    n_iter: Int[Array, ""]
    residual: Float[Array, ""]
    log_likelihood: Float[Array, ""]
    times: Float[Array, "n"]
    strata: Int[Array, "n"]
    baseline: Float[Array, "n"]
    ties: str = eqx.field(static=True)
    has_strata: bool = eqx.field(static=True)
    has_offset: bool = eqx.field(static=True)

    _remedies: ClassVar = {
        Status.SEPARATED: (
            "the partial likelihood has no finite maximum, as when a group has no events. "
            "Penalise every column with alpha > 0, or drop those that mark such groups."
        ),
        Status.TOO_FEW_ROWS: "too few rows: none that has any weight is an event.",
    }

    @property
    def _family(self) -> Cox:
        return Cox(self.ties == "efron")

    @property
    def _coefficients(self) -> Coefficients:
        return Coefficients(self.coef, self.center, self.level)

    def output(
        self, X: Float[Array, "m p"], offset: Any = None, strata: Any = None
    ) -> Float[Array, "m"]:
        return self._eta(X, offset)

    def _query_arguments(self, X: Any, per_row: dict[str, Any]) -> tuple[Any, ...]:
        # Strata may be text, and do not change a hazard ratio.
        return super()._query_arguments(X, per_row | {"strata": None})

    def _codes(self, strata: Any, weight: Any = None) -> Any:
        if self.has_strata != (strata is not None):
            fitted = (
                "with strata, so it needs"
                if self.has_strata
                else "without strata, so it takes no"
            )
            raise ValueError(f"This model was fitted {fitted} strata= here.")
        if strata is None:
            return None
        codes, labels = stratum_codes(strata, self.schema.labels)
        if labels != self.schema.labels:
            raise ValueError("strata must be integers, as when the model was fitted.")
        if labels is None and not is_traced(codes, self.strata, weight):
            valid = np.isin(codes, self.strata)
            # The model does not record a stratum that had no weight.
            valid |= np.shape(weight) == valid.shape and np.asarray(weight) == 0
            require("strata", codes, valid, "among those of the fit")
        return codes

    def _sample(
        self, X: Any, y: Any, sample_weight: Any, strata: Any, offset: Any
    ) -> Sample:
        """Rows with the model's columns and its codes for strata."""
        self._require_single()
        self._require_offset(offset)
        warn_if_misaligned(
            X=X, y=y, sample_weight=sample_weight, strata=strata, offset=offset
        )
        sample, _ = survival_sample(self._rows(X), y, sample_weight, None, offset)
        sample = sample.carrying(strata=self._codes(strata, sample.weight))
        return dataclasses.replace(sample, schema=self.schema.with_labels(None))

    def survival(
        self, X: Any, times: Any, *, strata: Any = None, offset: Any = None
    ) -> Float[Array, "m *t"]:
        """The chance that each row has had no event by each of `times`, as R's survfit gives it.

        The curve steps down at each event, and stays level after the last.
        """
        scores = self.predict(X, offset=offset)
        at = cast(as_numbers("times", times), scores.dtype)
        if at.ndim > 1:
            raise ValueError(f"times must be a number or a list, not shape {at.shape}.")
        codes = self._codes(
            self.schema.arguments(X, {"strata": strata}, "strata")["strata"]
        )
        if np.shape(codes) not in ((), scores.shape):
            raise ValueError(
                f"X has {len(scores)} rows, but strata has shape {codes.shape}."
            )
        return _survival(with_schema(self, Schema()), scores, at, codes)

    @takes_model_data
    def concordance(
        self,
        X: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        strata: Any = None,
        offset: Any = None,
    ) -> Float[Array, ""]:
        """Harrell's C: how often, of two rows in a stratum, the one that fails first scores higher.

        Tied scores count a half. It is NaN if no two rows can be compared.
        """
        sample = self._sample(X, y, sample_weight, strata, offset)
        sample.raise_if_bad()
        return run_optimized.unreported(
            _concordance, sample, with_schema(self, Schema())
        ).value

    @classmethod
    def _of(cls, fitted: Fitted, problem: Any) -> "CoxModel":
        status, coefficients, alpha, n_iter, residual, *_ = fitted
        data, family, sets = problem.data, problem.objective.family, problem.loss.y
        center = coefficients.center.reshape(-1, coefficients.center.shape[-1])[0]

        def described(step: Coefficients) -> tuple[Array, ...]:
            eta = sorted_scores(step._replace(center=center), data, sets)
            quick = _curve(family, *lax.stop_gradient((eta, sets)), lazy=True)
            loss, baseline = data.routes.with_derivative_of(
                _curve, quick, family, eta, sets
            )
            codes = data.per_row.get("strata", jnp.zeros_like(sets.order)).astype(
                jnp.int32
            )
            rows = (
                lax.stop_gradient(data.y[:, 0]),
                jnp.where(data.live, codes, _NO_STRATUM),
            )
            return -loss, *rows, baseline

        if status.ndim:
            found = tiled_vmap(
                described, coefficients, tile_size(8 * n_bytes(data.weight))
            )
        else:
            found = described(coefficients)
        static: Any = (
            "efron" if family.efron else "breslow",
            sets.strata is not None,
            data.offset is not None,
        )
        fields: Any = *coefficients, False, alpha, n_iter, residual, *found, *static
        return cls(status, *fields)


def _curve(
    family: Cox, eta: Array, sets: RiskSets, lazy: bool = False
) -> tuple[Array, Array]:
    return family.total_loss(eta, sets, lazy), sets.unsorted(
        family.baseline(eta, sets, lazy)
    )


class _Index(eqx.Module):
    status: Int[Array, ""]
    value: Float[Array, ""]


def _concordance(data: Data, model: CoxModel) -> Any:
    sets = RiskSets.of(data)
    scores = lax.stop_gradient(sorted_scores(model._coefficients, data, sets))
    failed = model.status >= Status.TOO_FEW_ROWS
    return _Index(jnp.where(failed, model.status, 0), concordance(scores, sets))


@program(light=False)
def _survival(model: CoxModel, scores: Array, at: Array, codes: Any) -> Array:
    model = fill(model, model.status >= Status.TOO_FEW_ROWS, 0)
    strata, times, baseline = lax.sort(
        (model.strata, model.times, model.baseline), num_keys=2
    )

    def curve(code: Array) -> Array:
        first, end = (
            searchsorted(strata, code, side=side) for side in ("left", "right")
        )

        def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bounds
            middle = (low + high) // 2
            later = (low < high) & (times[middle] <= at)
            return jnp.where(later, middle + 1, low), jnp.where(later, high, middle)

        start = (jnp.full(at.shape, first), jnp.full(at.shape, end))
        count, _ = lax.fori_loop(0, len(times).bit_length(), halve, start)
        hazard = jnp.where(count > first, baseline[count - 1], 0)
        return jnp.where((end > first) & ~jnp.isnan(at), hazard, jnp.nan)

    codes = jnp.asarray(0 if codes is None else codes)
    codes = jnp.where(jnp.isnan(codes), _NO_STRATUM + 1, codes.astype(jnp.int32))
    hazard = jnp.vectorize(curve, signature="()->(t)" if at.ndim else "()->()")(codes)
    scores = scores.reshape(-1, *[1] * at.ndim)
    # In logs, since a hazard of zero must outweigh a score that overflows.
    logs = jnp.log(jnp.where(hazard > 0, hazard, 1)) + finite(scores)
    found = jnp.where(hazard > 0, jnp.exp(-jnp.exp(jnp.minimum(logs, _CERTAIN))), 1)
    return jnp.where(jnp.isnan(hazard) | jnp.isnan(scores), jnp.nan, found)
