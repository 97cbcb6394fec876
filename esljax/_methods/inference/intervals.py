"""Intervals about a prediction (ESL 3.2, exercise 3.2)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..._contract.data import Data
from ..._contract.linear import Linear
from ..._contract.run import run_closed_form
from ..._contract.sample import require_one_column, row_arrays
from ..._contract.status import Status
from ..._contract.table_calls import takes_model_data
from ..._numerics import tails
from ..._numerics.floats import finite_rows, mask_rows, safe_sqrt
from ..._objective.links import PositiveMean
from ..survival.model import CoxModel
from .gaussian import GaussianFit
from .hazards import HazardsFit
from .inputs import (
    Inference,
    after_steps,
    are_precisions,
    body_for,
    confidence_level,
    fitted_sample,
)
from .likelihood import LikelihoodFit

_NO_LIMITS = jnp.nan, jnp.nan


class Intervals(Inference, kind="intervals"):
    """`std_error` and `conf_*` are for the mean; `pred_*` are for a new observation."""

    prediction: Float[Array, "m *t"]
    std_error: Float[Array, "m *t"]
    conf_low: Float[Array, "m *t"]
    conf_high: Float[Array, "m *t"]
    pred_low: Float[Array, "m *t"]
    pred_high: Float[Array, "m *t"]


class _Queries(NamedTuple):
    rows: Float[Array, "m p"]
    offset: Float[Array, "m"] | None

    def cleaned(self) -> tuple[Array, Any, Bool[Array, "m"]]:
        """The rows and their offset, with zeros unless they are finite, and which are."""
        known = finite_rows(self)
        rows, offset = jax.tree.map(lambda values: mask_rows(known, values), self)
        return rows, 0 if offset is None else offset, known


@takes_model_data
def predict_interval(
    model: Any,
    X: Any,
    y: Any,
    X_new: Any,
    *,
    sample_weight: Any = None,
    weighting: str = "repeats",
    level: Any = 0.95,
    offset: Any = None,
    offset_new: Any = None,
    strata: Any = None,
) -> Intervals:
    """Pointwise intervals at the rows of `X_new`, for an unpenalised fit to `X` and `y`.

    For least squares, the mean has variance `σ̂²·xᵀ(XᵀWX)⁻¹x` (ESL 3.8), and a new
    observation, of weight one, adds σ̂². A row that is not finite, or whose mean a
    rank-deficient design does not determine, gives NaN. Results are differentiable in the
    model and all the data.

    For `glm` and two-class `logistic`, the interval for the linear predictor is carried to the
    mean, or to the probability of `classes[1]`. An end that leaves the range of a power link
    becomes zero or infinity, and a row whose mean is outside it gives NaN. For `cox` the
    interval is for the log hazard ratio against the mean row. These have no `pred_low` and
    `pred_high`, which are NaN. A model with an `offset` also needs `offset_new`.

    >>> bands = esl.predict_interval(esl.ols(X, y), X, y, X[:2])
    >>> print(bands.pred_low < bands.conf_low)
    [ True  True]
    """
    bare, sample = fitted_sample(model, X, y, sample_weight, offset, strata)
    if (sample.n_classes or 0) > 2:
        raise ValueError(
            "predict_interval takes two classes. For more, use esljax.bootstrap."
        )
    if (offset is None) != (offset_new is None):
        raise ValueError(
            "offset and offset_new, which is that of X_new, need each other."
        )
    last, X_new = after_steps(model, X_new)
    rows = last._rows(X_new)
    shift = row_arrays({"offset_new": offset_new}, len(rows), rows.dtype).get(
        "offset_new"
    )
    require_one_column("offset_new", shift)
    return run_closed_form._replace(padded="m n p")(
        body_for(bare, _least_squares, _likelihood, _hazards),
        sample,
        bare,
        _Queries(rows, shift),
        confidence_level(level),
        precisions=are_precisions(weighting),
    )


def _least_squares(
    data: Data,
    model: Linear,
    queries: _Queries,
    level: Array,
    *,
    precisions: bool,
) -> Intervals:
    fit = GaussianFit.of(data, model, precisions)
    (X_new, offset, finite), geometry = queries.cleaned(), fit.geometry
    shape = (len(X_new), *model.level.shape)
    known = finite & geometry.estimable(geometry.deviations(X_new))
    distance = (geometry.coordinates(X_new) ** 2).sum(axis=1)

    def error(variance: Array) -> Array:
        return jnp.outer(safe_sqrt(variance), fit.coordinate_error).reshape(shape)

    mean, width = fit.model._scores(X_new) + offset, tails.t_quantile(1 - level, fit.df)
    of_mean, of_new = error(distance), error(distance + data.n)
    bounds = [mean + sign * width * e for e in (of_mean, of_new) for sign in (-1, 1)]
    columns = (mask_rows(known, column, jnp.nan) for column in (mean, of_mean, *bounds))
    return Intervals(fit.status, *columns)


def _likelihood(
    data: Data, model: Any, queries: _Queries, level: Array, *, precisions: bool
) -> Intervals:
    fit, (X_new, offset, finite) = (
        LikelihoodFit.of(data, model, precisions),
        queries.cleaned(),
    )
    family, geometry, failed = fit.family, fit.geometry, fit.status >= Status.SEPARATED
    Z, eta = (
        geometry.coordinates(X_new),
        model._without_nan(failed)._scores(X_new) + offset,
    )
    error = fit.std_error(Z)
    width = (
        tails.t_quantile(1 - level, fit.df)
        if family.free_dispersion
        else tails.normal_quantile(1 - level)
    )
    mean = family.mean if data.n_classes is None else jax.nn.sigmoid
    known = finite & geometry.estimable(geometry.deviations(X_new)) & ~failed
    limits = (0, jnp.inf) if isinstance(family, PositiveMean) else _NO_LIMITS
    return _carried(mean, eta, error, width, known, fit.status, limits)


def _hazards(
    data: Data, model: CoxModel, queries: _Queries, level: Array, *, precisions: bool
) -> Intervals:
    fit, (X_new, offset, finite) = (
        HazardsFit.of(data, model, precisions),
        queries.cleaned(),
    )
    failed = fit.status >= Status.SEPARATED
    model = model._without_nan(failed)
    deviations = (X_new - model.center) * fit.units
    Z, known = (
        deviations @ fit.geometry.root,
        finite & fit.geometry.estimable(deviations) & ~failed,
    )
    error, width = (
        safe_sqrt((Z @ fit.inverse * Z).sum(axis=1)),
        tails.normal_quantile(1 - level),
    )
    return _carried(
        lambda eta: eta, model._scores(X_new) + offset, error, width, known, fit.status
    )


def _carried(
    mean: Callable[[Array], Array],
    eta: Array,
    error: Array,
    width: Array,
    known: Array,
    status: Array,
    limits: tuple[float, float] = _NO_LIMITS,
) -> Intervals:
    """`eta ± width·error`, on the scale of the mean. The link may be falling.

    An end that leaves the link's range stops at one of the mean's `limits`.
    """
    prediction, spread = jax.jvp(mean, (eta,), (error,))
    ends = jnp.stack([mean(eta - width * error), mean(eta + width * error)])
    ends = jnp.where(spread < 0, ends[::-1], ends)
    outside = jnp.isnan(ends) & jnp.isfinite(error * width)
    low, high = jnp.where(outside, jnp.array(limits, eta.dtype)[:, None], ends)
    known, none = known & ~jnp.isnan(prediction), jnp.full_like(eta, jnp.nan)
    columns = prediction, jnp.abs(spread), low, high, none, none
    return Intervals(status, *(mask_rows(known, column, jnp.nan) for column in columns))
