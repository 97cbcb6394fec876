"""How much each observation moves a fit (ESL 3.2, 7.10.1)."""

import math
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..._contract.data import Data
from ..._contract.run import run_closed_form
from ..._contract.status import Status, worst
from ..._contract.table_calls import takes_model_data
from ..._numerics.floats import divide, fill, mask_rows, safe_sqrt
from ..._numerics.leverage import is_near_one
from ..linear.least_squares import LeastSquaresModel
from ..survival.model import CoxModel
from .gaussian import GaussianFit
from .hazards import HazardsFit
from .inputs import Inference, are_precisions, body_for, fitted_sample
from .leverage import Leverage
from .likelihood import LikelihoodFit


class Diagnostics(Inference, kind="diagnostics"):
    """One entry for each row. Rows of no weight hold zeros."""

    leverage: Float[Array, "n"]
    residual: Float[Array, "n *t"]
    standardized_residual: Float[Array, "n *t"]
    studentized_residual: Float[Array, "n *t"]
    loo_residual: Float[Array, "n *t"]
    cooks_distance: Float[Array, "n *t"]


@takes_model_data
def diagnostics(
    model: Any,
    X: Any,
    y: Any,
    *,
    sample_weight: Any = None,
    weighting: str = "repeats",
    offset: Any = None,
    strata: Any = None,
) -> Diagnostics:
    """Leverage, residuals and Cook's distance, for `ols`, `glm`, `cox` or two-class `logistic`.

    With h the diagonal of the hat matrix, which is never formed, `loo_residual` is
    `residual / (1 − h)` (ESL 7.64). `standardized_residual` divides by `σ̂·√(1 − h)`, and
    `studentized_residual` does so with the row left out of σ̂. Under repeat weights each
    value is that of one repeat. Other families get the same one-step formulas with
    Pearson residuals, and σ² is their dispersion. All are differentiable in the model and data.

    A Cox fit has martingale residuals, deviance residuals as its `standardized_residual`, and
    Cook's distance from its score residuals. The other fields are NaN.

    >>> rows = esl.diagnostics(esl.ols(X, y), X, y)
    >>> print(f"{rows.leverage.sum():.2f}", rows.cooks_distance.shape)
    4.00 (100,)
    """
    model, sample = fitted_sample(model, X, y, sample_weight, offset, strata)
    if (sample.n_classes or 0) > 2:
        raise ValueError(
            f"diagnostics takes two classes, but the model has {sample.n_classes}."
        )
    body = body_for(model, _least_squares, _likelihood, _hazards)
    return run_closed_form(body, sample, model, precisions=are_precisions(weighting))


def _least_squares(
    data: Data, model: LeastSquaresModel, *, precisions: bool
) -> Diagnostics:
    fit = GaussianFit.of(data, model, precisions)
    leverage = fit.leverage(fit.coordinates())
    residual, rest = fit.residual - leverage.shift, leverage.rest[:, None]
    copies, precision = (column[:, None] for column in fit.counts)
    standardized = divide(residual, fit.sigma) * jnp.sqrt(precision / rest)
    moved = jnp.minimum(copies, 1) * leverage.value[:, None] / rest
    studentized, route = _studentized(standardized, residual, fit, leverage)
    status = worst(fit.status, leverage.status, route)
    columns = (
        residual,
        standardized,
        studentized,
        residual / rest,
        divide(moved * standardized**2, fit.geometry.rank),
    )
    return Diagnostics(
        status, leverage.value, *(c.reshape(data.y.shape) for c in columns)
    )


def _likelihood(data: Data, model: Any, *, precisions: bool) -> Diagnostics:
    fit = LikelihoodFit.of(data, model, precisions)
    family, leverage = fit.family, fit.leverage()
    rest, shift = leverage.rest, leverage.shift
    eta = fit.eta + shift.reshape(-1, *[1] * (fit.eta.ndim - 1))
    residual = slope = fit.residual[:, 0] - fit.information * shift[:, 0]
    if data.n_classes is None:
        residual = mask_rows(data.live, fit.y - family.mean(eta))
    part = jnp.minimum(fit.counts.copies, 1)
    squares = mask_rows(data.live, family.pearson_squares(eta, fit.y, data.share))
    squares = divide(squares * fit.counts.precision, fit.dispersion) / rest
    standardized = studentized = jnp.sign(residual) * safe_sqrt(squares)
    status = worst(fit.status, leverage.status)
    if family.free_dispersion:
        column, route = _studentized(
            standardized[:, None], slope[:, None], fit, leverage
        )
        studentized, status = column[:, 0], worst(status, route)
    # Under Huber's loss an outlier has no leverage, and yet it moves the fit.
    pull = divide(slope, fit.sigma) * fit.counts.precision / rest
    distance = (pull[:, None] * fit.Z @ fit.inverse * fit.Z).sum(axis=1) * pull
    cooks = divide(part * distance, fit.n_coefficients)
    columns = (
        leverage.value,
        residual,
        standardized,
        studentized,
        residual / rest,
        cooks,
    )
    return Diagnostics(status, *fill(columns, fit.status >= Status.SEPARATED, math.nan))


def _hazards(data: Data, model: CoxModel, *, precisions: bool) -> Diagnostics:
    fit = HazardsFit.of(data, model, precisions)
    sets, scores = fit.sets, fit.scores()
    expected = fit.family.risks(fit.eta, sets).expected
    martingale = sets.event - expected
    logs = jnp.log(jnp.where(sets.event & (expected > 0), expected, 1))
    deviance = jnp.sign(martingale) * safe_sqrt(-2 * (martingale + logs))
    residual, standardized = (
        mask_rows(data.live, sets.unsorted(v)) for v in (martingale, deviance)
    )
    distance = (
        (scores @ fit.inverse * scores).sum(axis=1)
        * fit.counts.left_out
        * fit.counts.precision
    )
    none = jnp.full_like(residual, math.nan)
    columns = (
        none,
        residual,
        standardized,
        none,
        none,
        divide(distance, fit.geometry.rank),
    )
    return Diagnostics(
        fit.status, *fill(columns, fit.status >= Status.SEPARATED, math.nan)
    )


def _studentized(
    standardized: Float[Array, "n t"],
    slopes: Float[Array, "n t"],
    fit: GaussianFit | LikelihoodFit,
    leverage: Leverage,
) -> tuple[Float[Array, "n t"], Int[Array, ""]]:
    df, part = fit.df, jnp.minimum(fit.counts.copies, 1)[:, None]
    # The sum of squares without the observation, over the variance estimate with it.
    left = df - part * standardized**2
    # An outlier that holds nearly all of that sum leaves too few digits, so it is added anew.
    lost = is_near_one(1 - left / df)

    def added_anew() -> Array:
        least = jnp.where(lost, left, df).argmin(axis=0)
        outlier = lost & (jnp.arange(len(left))[:, None] == least)
        left_out = outlier * fit.counts.left_out[:, None]
        scaled = divide(slopes, fit.sigma)
        found = leverage.squares_without(scaled, left_out, fit.data.weight)
        return jnp.where(outlier, found, left)

    found, status = fit.data.routes.join(left, ~lost.any(), added_anew)
    variance = jnp.maximum(found, 0) / jnp.where(df > part, df - part, jnp.nan)
    return standardized / jnp.sqrt(variance), status
