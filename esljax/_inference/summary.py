"""The table of coefficients of a least squares or logistic fit (ESL 3.2, 4.4.2)."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import xlogy
from jaxtyping import Array, Bool, Float

from .._classification.logistic_problem import LogisticModel
from .._core import tails
from .._core.data import Data, Schema
from .._core.linalg import divide, safe_sqrt
from .._core.model import fill
from .._core.moments import centered, root_mean_square
from .._core.run import run
from .._core.settings import choice
from .._core.status import Status, flag, worst
from .._regression.least_squares import LeastSquaresModel
from .gaussian import GaussianFit
from .inputs import Inference, are_precisions, confidence_level, fitted_sample
from .multinomial import LogisticFit
from .table import is_printable, summary_frame, summary_html, summary_table

# The power of one minus its leverage that divides each residual.
_LEVERAGE_POWER = {"HC0": 0, "HC1": 0, "HC2": 0.5, "HC3": 1}


class Summary(Inference):
    """Coefficients, intercept first, and the measures of a fit. Print it for a table.

    The first seven arrays have a column for each of t responses, or for each class but
    the baseline if there are more than two.
    """

    estimate: Float[Array, "q *t"]
    std_error: Float[Array, "q *t"]
    statistic: Float[Array, "q *t"]
    p_value: Float[Array, "q *t"]
    log_p_value: Float[Array, "q *t"]
    conf_low: Float[Array, "q *t"]
    conf_high: Float[Array, "q *t"]
    covariance: Float[Array, "*t q q"]
    sigma: Float[Array, "*t"]
    r_squared: Float[Array, "*t"]
    adjusted_r_squared: Float[Array, "*t"]
    deviance: Float[Array, "*t"]
    null_deviance: Float[Array, "*t"]
    log_likelihood: Float[Array, "*t"]
    aic: Float[Array, "*t"]
    bic: Float[Array, "*t"]
    n: Float[Array, ""]
    df_residual: Float[Array, ""]
    level: Float[Array, ""]
    covariance_type: str = eqx.field(static=True)
    fit_intercept: bool = eqx.field(static=True)
    baseline_index: int | None = eqx.field(static=True, default=None)
    schema: Schema = eqx.field(static=True, default=Schema(), repr=False)

    @property
    def terms(self) -> tuple[str, ...]:
        """The name of each row: a frame's columns, or x0, x1 and so on."""
        p = self.estimate.shape[self.status.ndim] - self.fit_intercept
        names = self.schema.feature_names or tuple(f"x{j}" for j in range(p))
        return ("intercept",) * self.fit_intercept + names

    def to_frame(self, backend: str = "pandas") -> Any:
        """The coefficients as a "pandas", "polars" or "pyarrow" frame, a row for each."""
        return summary_frame(self, backend)

    def _repr_html_(self) -> str | None:
        return summary_html(self)

    def __repr__(self) -> str:
        return summary_table(self) if is_printable(self) else super().__repr__()

    def _advice(self, status: Status) -> str:
        if status == Status.NOT_FINITE:
            return (
                "some statistics are not finite: the response is constant, fitted exactly or "
                "too large for its dtype, or HC2 or HC3 met a row of leverage 1, which HC1 allows."
            )
        return super()._advice(status)


def summary(
    model: Any,
    X: Any,
    y: Any,
    *,
    sample_weight: Any = None,
    weighting: str = "repeats",
    covariance: str = "classical",
    level: Any = 0.95,
    baseline: Any = None,
) -> Summary:
    """Standard errors, tests and intervals for an `ols` or unpenalised `logistic` fit.

    Pass the data and weights that `model` was fitted on. `statistic` is the estimate over
    its standard error: t for least squares (ESL 3.12), and z for logistic fits (ESL
    4.4.2), whose estimates are log odds against the `baseline` class, by default the
    first. `covariance` is "classical", or "HC0" to "HC3" for a sandwich estimate.
    Weights are repeats, or inverse variances with `weighting="precision"`.

    A coefficient that the data do not determine is NaN throughout. Results are
    differentiable in the model, the data and the weights.

    >>> table = esl.summary(esl.ols(X, y), X, y)
    >>> print(table.terms, table.p_value < 0.001)
    ('intercept', 'x0', 'x1', 'x2') [False  True False  True]
    """
    model, sample = fitted_sample(model, X, y, sample_weight)
    options: dict[str, Any] = {
        "precisions": are_precisions(weighting),
        "kind": choice("covariance", covariance, ("classical", *_LEVERAGE_POWER)),
    }
    labels, level = sample.schema.labels, confidence_level(level)
    if labels is None:
        if baseline is not None:
            raise ValueError("baseline names a class, so it needs a logistic model.")
        return run(_least_squares, sample, model, level, **options)
    if baseline is not None and (np.ndim(baseline) or baseline not in labels.values):
        raise ValueError(f"baseline must be one of {labels.array}, not {baseline!r}.")
    index = 0 if baseline is None else labels.values.index(baseline)
    return run(_logistic, sample, model, level, baseline=index, **options)


def _least_squares(
    data: Data, model: LeastSquaresModel, level: Array, *, precisions: bool, kind: str
) -> Summary:
    fit = GaussianFit.of(data, model, precisions)
    geometry, n, df = fit.geometry, fit.counts.n, fit.df
    T = geometry.coefficient_map()
    TS = T[None] if kind == "classical" else T @ _sandwich(fit, kind)
    units = fit.coordinate_error[:, None] * geometry.units
    known = geometry.estimable_coefficients()
    std_error, covariance = _errors(TS, T, units, known)
    columns = _wald(fit.estimate, std_error.T, known[:, None], level, df)
    unit_error = jnp.linalg.norm(lax.stop_gradient(T), axis=1) * geometry.units
    noise = known[:, None] & fit.noise.hides(
        jnp.abs(fit.estimate) / unit_error[:, None]
    )
    for name in ("statistic", "p_value", "log_p_value"):
        columns[name] = jnp.where(noise, jnp.nan, columns[name])

    y = centered(data.y.reshape(len(data.y), -1), data.share, model.fit_intercept)
    spread = root_mean_square(y.values, data.share)
    left = jnp.where(spread > 0, divide(fit.rms, spread) ** 2, jnp.nan)
    measures = {
        "sigma": fit.sigma,
        "r_squared": 1 - left,
        "adjusted_r_squared": 1 - left * (n - model.fit_intercept) / df,
        "deviance": data.n * fit.rms**2,
        "null_deviance": data.n * spread**2,
        # As in R, σ counts as a parameter.
        **_criteria(fit.log_likelihood, geometry.rank + 1, n),
        "covariance": covariance,
    }
    undefined = (
        (spread == 0).any() | noise.any() | (known & ~jnp.isfinite(std_error)).any()
    )
    shape = model.level.shape
    return Summary(
        worst(fit.status, flag(Status.NOT_FINITE, undefined)),
        **jax.tree.map(lambda column: column.reshape(-1, *shape), columns),
        **jax.tree.map(lambda value: value if shape else value[0], measures),
        n=n,
        df_residual=df,
        level=level,
        covariance_type=kind,
        fit_intercept=model.fit_intercept,
    )


def _logistic(
    data: Data,
    model: LogisticModel,
    level: Array,
    *,
    precisions: bool,
    kind: str,
    baseline: int,
) -> Summary:
    fit = LogisticFit.of(data, model, precisions, baseline)
    geometry, n, J = fit.geometry, fit.counts.n, len(fit.compared)
    T = jnp.kron(jnp.eye(J, dtype=n.dtype), geometry.coefficient_map())
    TS = T @ (fit.covariance if kind == "classical" else _sandwich(fit, kind))
    known = fit.compared[:, None] & geometry.estimable_coefficients()
    std_error, covariance = _errors(TS, T, jnp.tile(geometry.units, J), known.ravel())
    columns = _wald(fit.estimate, std_error.reshape(J, -1).T, known.T, level, None)

    shares = divide(data.counts, data.n)
    null = -data.n * jnp.log(model.present.sum(dtype=n.dtype))
    if model.fit_intercept:
        null = data.n * xlogy(shares, jnp.where(shares > 0, shares, 1)).sum()
    extra = fit.n_parameters - model.fit_intercept * fit.compared.sum(dtype=jnp.int32)
    at_optimum: dict[str, Any] = {
        **{name: value[:, 0] if J == 1 else value for name, value in columns.items()},
        "covariance": covariance,
        "r_squared": 1 - divide(fit.log_likelihood, null),
        "adjusted_r_squared": 1 - divide(fit.log_likelihood - extra, null),
        "deviance": -2 * fit.log_likelihood,
        **_criteria(fit.log_likelihood, fit.n_parameters, n),
    }
    undefined = (known.ravel() & ~jnp.isfinite(std_error)).any() & (fit.status == 0)
    return Summary(
        worst(fit.status, flag(Status.NOT_FINITE, undefined)),
        **fill(at_optimum, fit.status >= Status.SEPARATED, math.nan),
        sigma=jnp.ones_like(n),
        null_deviance=-2 * null,
        n=n,
        df_residual=fit.df,
        level=level,
        covariance_type=kind,
        fit_intercept=model.fit_intercept,
        baseline_index=baseline,
    )


def _sandwich(fit: GaussianFit | LogisticFit, kind: str) -> Array:
    inflation = fit.counts.n / fit.df if kind == "HC1" else 1
    return inflation * fit.sandwich(_LEVERAGE_POWER[kind])


def _errors(
    TS: Float[Array, "*t q r"],
    T: Float[Array, "q r"],
    units: Float[Array, "*t q"],
    known: Bool[Array, "q"],
) -> tuple[Float[Array, "*t q"], Float[Array, "*t q q"]]:
    """Standard errors and TSTᵀ. Units come last, since their squares may overflow."""
    covariance = TS @ T.T * units[..., None] * units[..., None, :]
    return (
        safe_sqrt((TS * T).sum(axis=-1)) * units,
        jnp.where(known & known[:, None], covariance, jnp.nan),
    )


def _wald(
    estimate: Array, std_error: Array, known: Array, level: Array, df: Array | None
) -> dict[str, Array]:
    """Two-sided tests and intervals, by Student's t, or by the normal law without `df`."""
    exact = lax.stop_gradient(estimate) * jnp.inf
    statistic = jnp.where(std_error == 0, exact, divide(estimate, std_error))
    if df is None:
        log_p, width = (
            tails.normal_log_tails(statistic),
            tails.normal_quantile(1 - level),
        )
    else:
        log_p, width = tails.t_log_tails(statistic, df), tails.t_quantile(1 - level, df)
    columns = {
        "estimate": estimate,
        "std_error": std_error,
        "statistic": statistic,
        "p_value": jnp.exp(log_p),
        "log_p_value": log_p,
        "conf_low": estimate - width * std_error,
        "conf_high": estimate + width * std_error,
    }
    return jax.tree.map(lambda column: jnp.where(known, column, jnp.nan), columns)


def _criteria(log_likelihood: Array, n_parameters: Array, n: Array) -> dict[str, Array]:
    return {
        "log_likelihood": log_likelihood,
        "aic": 2 * n_parameters - 2 * log_likelihood,
        "bic": jnp.log(n) * n_parameters - 2 * log_likelihood,
    }
