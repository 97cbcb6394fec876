"""Estimates of prediction error from the training error (ESL 7.5, 7.7, 7.10.1)."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._contract.arrays import warn_if_misaligned
from .._contract.compiling import program
from .._contract.data import weight_beyond
from .._contract.path import Path
from .._contract.settings import Setting, nonnegative, positive
from .._contract.status import Result, Status, flag, report, worst
from .._contract.table_calls import takes_formula, takes_model_data
from .._contract.tables.schema import schema_of
from .._numerics.floats import divide, fill, in_standard_arithmetic
from .._numerics.sums import long_dot
from .degrees_of_freedom import degrees_of_freedom
from .diagonal import require_affordable
from .losses import Scored, checked_sample, has_squared_loss, is_classifier, mean_loss
from .refits import supervised


class Criteria(Result, kind="criteria"):
    """Smaller is better. The fields that need squared error are None for a classifier."""

    df: Float[Array, "..."]
    training_error: Float[Array, "..."]
    log_likelihood: Float[Array, "..."]
    aic: Float[Array, "..."]
    bic: Float[Array, "..."]
    cp: Float[Array, "..."] | None = None
    gcv: Float[Array, "..."] | None = None
    noise_variance: Float[Array, "*t"] | None = None


@takes_formula
@takes_model_data
@in_standard_arithmetic
def information_criteria(
    fit: Any,
    X: Any,
    y: Any,
    df: Any = None,
    *,
    noise_variance: Any = None,
    sample_weight: Any = None,
) -> Criteria:
    """Cp, AIC, BIC and GCV of a fit, or of a model that was fitted to these data.

    With `err` the mean squared error and d = `df`, intercept included:
    Cp = err + 2dσ²/n (7.26), GCV = err/(1 − d/n)² (7.52), AIC = −2·loglik + 2d and
    BIC = −2·loglik + d·log n (7.35). `df` defaults to `degrees_of_freedom`, and must be
    given for a fitted model or a classifier. A path gives a value for each step.

    `noise_variance` is σ², best taken from a model of low bias. Without it, Cp uses
    RSS/(n − d) of this model, or of the largest on a path, and the Gaussian likelihood
    has σ as one more parameter, as in R. Everything is differentiable like the fit.

    >>> criteria = esl.information_criteria(esl.ols, X, y, noise_variance=0.25)
    >>> print(f"{criteria.cp - criteria.training_error:.3f}")
    0.020
    """
    fitted = hasattr(fit, "status")
    if fitted:
        warn_if_misaligned(X=X, y=y, sample_weight=sample_weight)
        X = schema_of(fit).rows("X", X)
    function = (lambda *_, **__: fit) if fitted else fit
    refits = supervised("information_criteria", function, X, y, sample_weight)
    model = refits.on_all_rows()
    classifier = is_classifier(model)
    if not has_squared_loss(model):
        raise ValueError("This family is not Gaussian. Take aic and bic from summary.")
    if df is None and (fitted or classifier):
        raise ValueError(
            "Pass df, with the intercept counted: it can be derived only from the "
            "function that fits a regression."
        )
    if classifier and noise_variance is not None:
        raise ValueError("noise_variance applies only to a regression.")
    rows = Scored.of(model, refits)
    if fitted:
        checked_sample(model, X, y, sample_weight)
    error = _training_error(model, rows)
    status = worst(model.status, rows.status)
    if df is None:
        remedy = 'Pass df, as from degrees_of_freedom(method="probes").'
        require_affordable(rows.target.size, remedy)
        found = degrees_of_freedom(
            fit, X, y, full_output=True, sample_weight=sample_weight
        )
        # Rounding can leave the degrees of freedom of a null fit just below zero.
        df = jnp.maximum(jnp.nan_to_num(found.df), 0)
        status = worst(status, found.status)
    df, n = nonnegative("df", df, {(), error.shape}), rows.weight.sum()
    if classifier:
        return report(_from_log_loss(status, error, df, n))
    responses = rows.target.shape[1:]
    if noise_variance is not None:
        noise_variance = positive("noise_variance", noise_variance, {(), responses})
    is_path = error.ndim > len(responses)
    return report(
        _from_squared_error(status, error, df, n, noise_variance, is_path=is_path)
    )


def _training_error(model: Any, rows: Scored) -> Array:
    if isinstance(model, Path):
        return jax.vmap(_training_error, (0, None))(model.models, rows)
    if is_classifier(model):
        return mean_loss(model, rows, "log_loss")
    predicted = model.predict(rows.X)
    if predicted.shape[-rows.target.ndim :] != rows.target.shape:
        raise ValueError(
            f"predict gave shape {predicted.shape}, for y of shape {rows.target.shape}."
        )
    return _mean_square(predicted, rows)


@program()
def _mean_square(predicted: Array, rows: Scored) -> Array:
    residual = jnp.where(jnp.isnan(predicted), 0, rows.target - predicted)
    axis, share = -rows.target.ndim, divide(rows.weight, rows.weight.sum())
    mean = long_dot(jnp.moveaxis(residual**2, axis, -1), share)
    return jnp.where(jnp.isnan(predicted).any(axis=axis), jnp.nan, mean)


def _sealed(criteria: Criteria, *statuses: Array) -> Criteria:
    undefined = flag(Status.NOT_FINITE, ~jnp.isfinite(criteria.training_error))
    status = worst(criteria.status, undefined, *statuses)
    criteria = dataclasses.replace(criteria, status=status)
    return fill(criteria, status >= Status.TOO_FEW_ROWS, jnp.nan)


@program()
def _from_log_loss(
    status: Array, error: Array, given_df: Setting, n: Array
) -> Criteria:
    df, valid = given_df.cleaned(error.dtype)
    df, deviance = jnp.broadcast_to(df, error.shape), 2 * n * error
    penalized = deviance + 2 * df, deviance + jnp.log(n) * df
    criteria = Criteria(status, df, error, -n * error, *penalized)
    return _sealed(criteria, flag(Status.BAD_INPUT, ~valid))


@program()
def _from_squared_error(
    status: Array,
    error: Array,
    given_df: Setting,
    n: Array,
    noise: Setting | None,
    *,
    is_path: bool,
) -> Criteria:
    df, valid = given_df.cleaned(error.dtype)
    df = jnp.broadcast_to(df, error.shape)
    spare = weight_beyond(n, df) > 0
    left = jnp.where(spare, n - df, 1)
    if noise is None:
        variance, enough = n * error / left, spare
        if is_path:
            largest = jnp.where(spare, df, -1).argmax(axis=0)[None]
            variance = jnp.take_along_axis(variance, largest, axis=0)[0]
            enough = spare.any(axis=0)
        status = worst(status, flag(Status.TOO_FEW_ROWS, ~enough))
        deviance, count = n * (jnp.log(2 * jnp.pi * error) + 1), df + 1
    else:
        variance, known = noise.cleaned(error.dtype)
        deviance = n * (jnp.log(2 * jnp.pi * variance) + error / variance)
        valid, count = valid & known, df
    # A fit through every row has an unbounded likelihood, and must not win.
    aic, bic = (
        jnp.where(spare | (noise is not None), deviance + cost * count, jnp.inf)
        for cost in (2, jnp.log(n))
    )
    cp = error + 2 * df * variance / n
    gcv = jnp.where(spare, error * (n / left) ** 2, jnp.inf)
    criteria = Criteria(status, df, error, -deviance / 2, aic, bic, cp, gcv, variance)
    return _sealed(criteria, flag(Status.BAD_INPUT, ~valid))
