"""The table of coefficients of an unpenalised linear model (ESL 3.2, 4.4.2)."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._contract.data import Data
from ..._contract.folds import row_codes
from ..._contract.labels import NO_CLASS
from ..._contract.linear import Linear
from ..._contract.run import run_closed_form
from ..._contract.sample import Sample
from ..._contract.settings import choice
from ..._contract.status import Status, flag, is_traced, worst
from ..._contract.table_calls import takes_model_data
from ..._numerics.centering import centered, root_mean_square
from ..._numerics.floats import divide, fill, finite, safe_sqrt
from ..additive.model import AdditiveModel
from ..bases.pipeline import last_fit
from ..survival.model import CoxModel
from .additive import additive_summary
from .gaussian import GaussianFit
from .hazards import HazardsFit
from .inputs import are_precisions, body_for, confidence_level, estimates, fitted_sample
from .likelihood import LikelihoodFit
from .maximum_likelihood import MaximumLikelihood
from .parameters import parameter_table
from .table import CoxSummary, GLMSummary, Summary
from .untested import Untested, are_tests_deferred
from .wald import criteria, robust_f, wald

# The power of one minus its leverage that divides each residual.
_LEVERAGE_POWER = {"HC0": 0, "HC1": 0, "HC2": 0.5, "HC3": 1, "cluster": 0}


@takes_model_data
def summary(
    model: Any,
    X: Any = None,
    y: Any = None,
    *,
    sample_weight: Any = None,
    weighting: str = "repeats",
    covariance: str = "classical",
    level: Any = 0.95,
    baseline: Any = None,
    offset: Any = None,
    strata: Any = None,
    groups: Any = None,
) -> Summary:
    """Standard errors, tests and intervals for `ols`, or unpenalised `logistic`, `glm` or `cox`.

    Pass the data, weights, `offset` and `strata` that `model` was fitted on. A result of
    `maximum_likelihood` needs none, and a `gam` also gets a test of each term. `statistic` is
    the estimate over its standard error: t where a dispersion is estimated (ESL 3.12), and
    otherwise z (ESL 4.4.2). Logistic estimates are log odds against the `baseline` class, by
    default the first.

    `covariance` is "classical", "HC0" to "HC3" for a sandwich, or "cluster" with `groups`, an
    id for each row. Weights are repeats, or inverse variances with `weighting="precision"`.

    A coefficient that the data do not determine, or that separation makes infinite, is NaN
    throughout. Results are differentiable in the model, the data and the weights.

    >>> table = esl.summary(esl.ols(X, y), X, y)
    >>> print(table.terms, table.p_value < 0.001)
    ('intercept', 'x0', 'x1', 'x2') [False  True False  True]
    """
    if isinstance(model, MaximumLikelihood):
        if covariance == "cluster" or groups is not None:
            raise ValueError("A result of maximum_likelihood has no clustered errors.")
        if covariance != "classical":
            raise ValueError('Pass covariance="sandwich" to maximum_likelihood itself.')
        return parameter_table(model, confidence_level(level))
    if X is None or y is None:
        raise ValueError("summary needs the X and y that the model was fitted on.")
    last, features = last_fit(model)
    if isinstance(last, AdditiveModel):
        asked = covariance, weighting, baseline, strata is None, groups is None
        if asked != ("classical", "repeats", None, True, True):
            raise ValueError(
                "The summary of a gam takes only sample_weight, offset and level."
            )
        return additive_summary(
            last, features(X), y, sample_weight, offset, confidence_level(level)
        )
    model, sample = fitted_sample(model, X, y, sample_weight, offset, strata)
    if (covariance == "cluster") != (groups is not None):
        raise ValueError('covariance="cluster" and groups= need each other.')
    if groups is not None:
        sample = _clustered(sample, groups)
    options: dict[str, Any] = {
        "precisions": are_precisions(weighting),
        "kind": choice("covariance", covariance, ("classical", *_LEVERAGE_POWER)),
    }
    labels, level = sample.schema.labels, confidence_level(level)
    if baseline is not None and labels is None:
        raise ValueError("baseline names a class, so it needs a logistic model.")
    if labels is not None:
        if baseline is not None and (
            np.ndim(baseline) or baseline not in labels.values
        ):
            raise ValueError(
                f"baseline must be one of {labels.array}, not {baseline!r}."
            )
        options["baseline"] = 0 if baseline is None else labels.values.index(baseline)
    if isinstance(model, CoxModel) and _LEVERAGE_POWER.get(covariance):
        raise ValueError('A Cox fit has no leverage. Use covariance="HC0" or "HC1".')
    least_squares: Any = _untested if are_tests_deferred.get() else _least_squares
    body = body_for(model, least_squares, _likelihood, _hazards)
    # With more classes, the covariance has a block for each, and padding would lie within it.
    run = run_closed_form._replace(padded="n" if (sample.n_classes or 0) > 2 else "n p")
    return run(body, sample, model, level, **options)


def _clustered(sample: Sample, groups: Any) -> Sample:
    codes = row_codes("groups", groups, sample)
    if is_traced(codes, sample.weight):
        return sample.carrying(cluster=jnp.where(codes == NO_CLASS, jnp.nan, codes))
    if len(np.unique(codes[np.asarray(sample.weight_or_ones) != 0])) < 2:
        raise ValueError("groups must hold at least two clusters.")
    return sample.carrying(cluster=codes)


def _least_squares(
    data: Data, model: Linear, level: Array, *, precisions: bool, kind: str
) -> Summary:
    return _untested(data, model, level, precisions=precisions, kind=kind).tested(
        data.routes
    )


def _untested(
    data: Data, model: Linear, level: Array, *, precisions: bool, kind: str
) -> Untested:
    fit = GaussianFit.of(data, model, precisions)
    data, geometry, n, df = fit.data, fit.geometry, fit.counts.n, fit.df
    estimate = estimates(fit.model)
    T = geometry.coefficient_map()
    scaled, status = _covariance(fit, T, kind)
    units = fit.coordinate_error[:, None] * geometry.units
    known = geometry.estimable_coefficients()
    std_error, covariance = _errors(scaled, units, known)
    y = centered(data.y.reshape(len(data.y), -1), data.share, model.fit_intercept)
    spread, first = root_mean_square(y.values, data.share), int(model.fit_intercept)
    left = jnp.where(spread > 0, divide(fit.rms, spread) ** 2, jnp.nan)
    count = (geometry.rank - first).astype(df.dtype)
    overall = divide((divide(spread, fit.rms) ** 2 - 1) * df, count)
    overall = jnp.where((count > 0) & (fit.rms > 0), overall, jnp.nan)
    if kind != "classical":
        wald_f = jax.vmap(robust_f)(estimate[first:].T, covariance[:, first:, first:])
        overall = jnp.where(known[first:].sum() == count, wald_f, jnp.nan)
    unit_error = jnp.linalg.norm(lax.stop_gradient(T), axis=1) * geometry.units
    noise = known[:, None] & fit.noise.hides(jnp.abs(estimate) / unit_error[:, None])

    measures = {
        "sigma": fit.sigma,
        "r_squared": 1 - left,
        "adjusted_r_squared": 1 - left * (n - model.fit_intercept) / df,
        "deviance": data.n * fit.rms**2,
        "null_deviance": data.n * spread**2,
        # As in R, σ counts as a parameter.
        **criteria(fit.log_likelihood, geometry.rank + 1, n),
        "covariance": covariance,
        "f_statistic": overall,
    }
    overflowed = (known & ~jnp.isfinite(std_error)).any()
    undefined = (spread == 0).any() | noise.any() | overflowed
    shape = model.level.shape
    estimate, std_error, known, noise = (
        column.reshape(-1, *shape)
        for column in jnp.broadcast_arrays(estimate, std_error.T, known[:, None], noise)
    )
    later: Any = dict.fromkeys(
        ["statistic", "p_value", "log_p_value", "conf_low", "conf_high"]
    )
    table = Summary(
        worst(status, flag(Status.NOT_FINITE, undefined)),
        estimate=estimate,
        std_error=std_error,
        **later,
        **jax.tree.map(lambda value: value if shape else value[0], measures),
        n=n,
        df_residual=df,
        level=level,
        covariance_type=kind,
        fit_intercept=model.fit_intercept,
    )
    return Untested(table.status, table, known, noise, jnp.maximum(count, 1))


def _likelihood(
    data: Data,
    model: Any,
    level: Array,
    *,
    precisions: bool,
    kind: str,
    baseline: Any = None,
) -> Summary:
    fit = LikelihoodFit.of(data, model, precisions, baseline or 0)
    family, geometry, n, J = fit.family, fit.geometry, fit.counts.n, len(fit.compared)
    T = jnp.kron(jnp.eye(J, dtype=n.dtype), geometry.coefficient_map())
    scaled, status = _covariance(fit, T, kind)
    unit = fit.sigma if kind == "classical" else fit.error_unit
    known = fit.compared[:, None] & geometry.estimable_coefficients() & ~fit.unbounded
    units = jnp.tile(geometry.units * unit, J)
    errors, covariance = _errors(scaled, units, known.ravel())
    df = fit.df if family.free_dispersion else None
    columns = wald(
        fit.estimate, errors.reshape(J, -1).T, known.T, level, df, data.routes
    )

    deviance, null = fit.deviance(fit.eta), fit.null_deviance()
    count = fit.n_coefficients
    slopes = count - model.fit_intercept * fit.compared.sum(dtype=jnp.int32)
    extra = family.free_dispersion or family._fits_parameter
    at_optimum: dict[str, Any] = {
        **{name: value[:, 0] if J == 1 else value for name, value in columns.items()},
        "covariance": covariance,
        "r_squared": 1 - divide(deviance, null),
        "adjusted_r_squared": 1 - divide(deviance + 2 * slopes * fit.dispersion, null),
        "deviance": deviance,
        **criteria(fit.log_likelihood(deviance), count + extra, n),
    }
    undefined = (known.ravel() & ~jnp.isfinite(errors)).any() & (fit.status == 0)
    table: Any = functools.partial(GLMSummary, family=family)
    return (table if baseline is None else Summary)(
        worst(status, flag(Status.NOT_FINITE, undefined)),
        **fill(at_optimum, ~fit.usable, math.nan),
        sigma=fit.sigma,
        null_deviance=null,
        n=n,
        df_residual=fit.df,
        level=level,
        covariance_type=kind,
        fit_intercept=model.fit_intercept,
        baseline_index=baseline,
    )


def _hazards(
    data: Data, model: CoxModel, level: Array, *, precisions: bool, kind: str
) -> Summary:
    fit = HazardsFit.of(data, model, precisions)
    T, count = fit.geometry.root, fit.geometry.rank
    scaled, status = _covariance(fit, T, kind)
    errors, covariance = _errors(scaled, fit.units, fit.known)
    deviance, null = fit.deviance(fit.eta), fit.deviance(fit.offset)
    at_optimum: dict[str, Any] = {
        **wald(finite(model.coef), errors, fit.known, level, None, data.routes),
        "covariance": covariance,
        "r_squared": 1 - divide(deviance, null),
        "adjusted_r_squared": 1 - divide(deviance + 2 * count, null),
        "deviance": deviance,
        # As in R, it is the events that count as observations.
        **criteria(-deviance / 2, count, jnp.maximum(fit.sets.deaths.sum(), 1)),
    }
    undefined = (fit.known & ~jnp.isfinite(errors)).any() & (fit.status == 0)
    return CoxSummary(
        worst(status, flag(Status.NOT_FINITE, undefined)),
        **fill(at_optimum, ~fit.usable, math.nan),
        sigma=jnp.ones_like(null),
        null_deviance=null,
        n=fit.counts.n,
        df_residual=fit.df,
        level=level,
        covariance_type=kind,
        fit_intercept=False,
    )


def _covariance(
    fit: GaussianFit | LikelihoodFit | HazardsFit, T: Float[Array, "q r"], kind: str
) -> tuple[Float[Array, "*t q q"], Int[Array, ""]]:
    """That of T times the coordinates, before any units, and the fit's status with its own."""
    if kind == "classical":
        left = T[None] if isinstance(fit, GaussianFit) else T @ fit.inverse
        return left @ T.T, fit.status
    # T applies to each row first, or a large variance in one coefficient would swamp the rest.
    matrix, status = fit.sandwich(T, _LEVERAGE_POWER[kind])
    if kind in ("HC1", "cluster"):
        matrix *= (fit.counts.n - (kind == "cluster")) / fit.df
    return matrix, worst(fit.status, status)


def _errors(
    scaled: Float[Array, "*t q q"],
    units: Float[Array, "*t q"],
    known: Bool[Array, "q"],
) -> tuple[Float[Array, "*t q"], Float[Array, "*t q q"]]:
    """Standard errors and the covariance. Units come last, since their squares may overflow."""
    covariance = scaled * units[..., None] * units[..., None, :]
    variance = jnp.where(jnp.eye(len(known), dtype=bool), scaled, 0).sum(axis=-1)
    return (
        safe_sqrt(variance) * units,
        jnp.where(known & known[:, None], covariance, jnp.nan),
    )
