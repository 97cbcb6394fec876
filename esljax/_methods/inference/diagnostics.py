"""How much each observation moves a fit (ESL 3.2, 7.10.1)."""

import math
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._contract.data import Data
from ..._contract.run import run_closed_form
from ..._contract.status import Status
from ..._numerics.floats import divide, fill, safe_sqrt
from ..linear.glm import GLMModel
from ..linear.least_squares import LeastSquaresModel
from ..linear.logistic import LogisticModel
from .gaussian import GaussianFit, unexplained
from .inputs import Inference, are_precisions, fitted_sample
from .likelihood import LikelihoodFit


class Diagnostics(Inference, kind="diagnostics"):
    """One entry for each row. Rows of no weight hold zeros."""

    leverage: Float[Array, "n"]
    residual: Float[Array, "n *t"]
    standardized_residual: Float[Array, "n *t"]
    studentized_residual: Float[Array, "n *t"]
    loo_residual: Float[Array, "n *t"]
    cooks_distance: Float[Array, "n *t"]


def diagnostics(
    model: Any, X: Any, y: Any, *, sample_weight: Any = None, weighting: str = "repeats"
) -> Diagnostics:
    """Leverage, residuals and Cook's distance, for `ols` or two-class `logistic` fits.

    With h the diagonal of the hat matrix, which is never formed, `loo_residual` is
    `residual / (1 − h)` (ESL 7.64). `standardized_residual` divides by `σ̂·√(1 − h)`, and
    `studentized_residual` does so with the row left out of σ̂. Under repeat weights each
    value is that of one repeat. Logistic fits get the same one-step formulas with
    Pearson residuals and σ = 1. All are differentiable in the model and the data.

    >>> rows = esl.diagnostics(esl.ols(X, y), X, y)
    >>> print(f"{rows.leverage.sum():.2f}", rows.cooks_distance.shape)
    4.00 (100,)
    """
    model, sample = fitted_sample(model, X, y, sample_weight)
    if isinstance(model, GLMModel):
        raise ValueError("diagnostics takes an ols or logistic fit, not one from glm.")
    if (sample.n_classes or 0) > 2:
        raise ValueError(
            f"diagnostics takes two classes, but the model has {sample.n_classes}."
        )
    body = _least_squares if sample.n_classes is None else _logistic
    return run_closed_form(body, sample, model, precisions=are_precisions(weighting))


def _least_squares(
    data: Data, model: LeastSquaresModel, *, precisions: bool
) -> Diagnostics:
    fit = GaussianFit.of(data, model, precisions)
    _, leverage = fit.rows()
    rest = unexplained(leverage, fit.geometry)[:, None]
    copies, precision = (column[:, None] for column in fit.counts)
    standardized = divide(fit.residual, fit.sigma) * jnp.sqrt(precision / rest)
    part = jnp.minimum(copies, 1)
    # The variance estimate without the observation, over the estimate with it.
    df_left = jnp.where(fit.df > part, fit.df - part, jnp.nan)
    variance_left = jnp.maximum(fit.df - part * standardized**2, 0) / df_left
    columns = (
        fit.residual,
        standardized,
        standardized / jnp.sqrt(variance_left),
        fit.residual / rest,
        divide(part * standardized**2 * leverage[:, None] / rest, fit.geometry.rank),
    )
    return Diagnostics(
        fit.status, leverage, *(c.reshape(data.y.shape) for c in columns)
    )


def _logistic(data: Data, model: LogisticModel, *, precisions: bool) -> Diagnostics:
    fit = LikelihoodFit.of(data, model, precisions)
    leverage, residual = fit.leverage(), fit.residual[:, 0]
    rest = unexplained(leverage, fit.geometry)
    odds_against = jnp.expm1(fit.family.loss(fit.eta, data.y))
    standardized = jnp.sign(residual) * safe_sqrt(
        odds_against * fit.counts.precision / rest
    )
    part = jnp.minimum(fit.counts.copies, 1)
    cooks = divide(part * standardized**2 * leverage / rest, fit.n_coefficients)
    columns = leverage, residual, standardized, standardized, residual / rest, cooks
    return Diagnostics(
        fit.status, *fill(columns, fit.status >= Status.SEPARATED, math.nan)
    )
