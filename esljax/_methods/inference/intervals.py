"""Intervals about a least squares prediction (ESL 3.2, exercise 3.2)."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._contract.data import Data
from ..._contract.run import run_closed_form
from ..._numerics import tails
from ..._numerics.floats import mask_rows, safe_sqrt
from ..linear.least_squares import LeastSquaresModel
from .gaussian import GaussianFit
from .inputs import (
    Inference,
    after_steps,
    are_precisions,
    confidence_level,
    fitted_sample,
)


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


def predict_interval(
    model: Any,
    X: Any,
    y: Any,
    X_new: Any,
    *,
    sample_weight: Any = None,
    weighting: str = "repeats",
    level: Any = 0.95,
) -> Intervals:
    """Pointwise t intervals at the rows of `X_new`, for an `ols` fit to `X` and `y`.

    The mean has variance `σ̂²·xᵀ(XᵀWX)⁻¹x` (ESL 3.8), and a new observation, of weight one,
    adds σ̂². A row that is not finite, or whose mean a rank-deficient design does not
    determine, gives NaN. Results are differentiable in the model and all the data.

    >>> bands = esl.predict_interval(esl.ols(X, y), X, y, X[:2])
    >>> print(bands.pred_low < bands.conf_low)
    [ True  True]
    """
    bare, sample = fitted_sample(model, X, y, sample_weight)
    if not isinstance(bare, LeastSquaresModel):
        raise ValueError(
            "predict_interval takes an ols fit. For class probabilities, use "
            "esljax.bootstrap."
        )
    last, X_new = after_steps(model, X_new)
    return run_closed_form._replace(padded="m n p")(
        _intervals,
        sample,
        bare,
        _Queries(last._rows(X_new)),
        confidence_level(level),
        precisions=are_precisions(weighting),
    )


def _intervals(
    data: Data,
    model: LeastSquaresModel,
    queries: _Queries,
    level: Array,
    *,
    precisions: bool,
) -> Intervals:
    fit = GaussianFit.of(data, model, precisions)
    (X_new,) = queries
    geometry, finite = fit.geometry, jnp.isfinite(X_new).all(axis=1)
    X_new, shape = mask_rows(finite, X_new), (len(X_new), *model.level.shape)
    known = finite & geometry.estimable(geometry.deviations(X_new))
    distance = (geometry.coordinates(X_new) ** 2).sum(axis=1)

    def error(variance: Array) -> Array:
        return jnp.outer(safe_sqrt(variance), fit.coordinate_error).reshape(shape)

    mean, width = fit.model.output(X_new), tails.t_quantile(1 - level, fit.df)
    of_mean, of_new = error(distance), error(distance + data.n)
    bounds = [mean + sign * width * e for e in (of_mean, of_new) for sign in (-1, 1)]
    columns = (mask_rows(known, column, jnp.nan) for column in (mean, of_mean, *bounds))
    return Intervals(fit.status, *columns)
