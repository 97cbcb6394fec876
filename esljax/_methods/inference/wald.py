"""The entries that every summary has: Wald's tests and intervals, and AIC and BIC."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..._contract.routes import Routes
from ..._numerics import tails
from ..._numerics.floats import divide, finite
from ..._numerics.linalg import RESOLVED, inverse_root, rounding_level, unit_diagonal

# Up to this many tails are cheap to work out again at each step towards a quantile.
_FEW_TESTS = 128


def criteria(log_likelihood: Array, n_parameters: Any, n: Array) -> dict[str, Any]:
    return {
        "log_likelihood": log_likelihood,
        "aic": 2 * n_parameters - 2 * log_likelihood,
        "bic": jnp.log(jnp.where(n > 0, n, 1)) * n_parameters - 2 * log_likelihood,
    }


def wald(
    estimate: Array,
    std_error: Array,
    known: Array,
    level: Array,
    df: Array | None,
    routes: Routes,
    overall: tuple[Array, Array] | None = None,
) -> dict[str, Array]:
    """Two-sided tests and intervals, by Student's t, or by the normal law without `df`.

    `overall` is an F statistic and its first degrees of freedom. Its tail is "f_log_p_value".
    """
    exact = lax.stop_gradient(estimate) * jnp.inf
    statistic = jnp.where(std_error == 0, exact, divide(estimate, std_error))
    f_tail = None
    if df is None:
        log_p = tails.normal_log_tails(statistic)
        width = tails.normal_quantile(1 - level)
    elif overall is None:
        log_p, width = tails.t_log_tails(statistic, df), tails.t_quantile(1 - level, df)
    elif routes is Routes.SCREENED and statistic.size <= _FEW_TESTS:
        log_p, f_tail, width = tails.t_and_f_tails_and_quantile(
            statistic, *overall, 1 - level, df
        )
    else:
        log_p, f_tail = tails.t_and_f_log_tails(statistic, *overall, df)
        width = tails.t_quantile(1 - level, df)
    columns = {
        "estimate": estimate,
        "std_error": std_error,
        "statistic": statistic,
        "p_value": jnp.exp(log_p),
        "log_p_value": log_p,
        "conf_low": estimate - width * std_error,
        "conf_high": estimate + width * std_error,
    }
    columns = jax.tree.map(lambda column: jnp.where(known, column, jnp.nan), columns)
    return columns if f_tail is None else columns | {"f_log_p_value": f_tail}


def robust_f(
    slopes: Float[Array, "p"], covariance: Float[Array, "p p"]
) -> Float[Array, ""]:
    """Wald's statistic over its degrees of freedom. Too few clusters leave it undefined."""
    unit, factor = unit_diagonal(finite(covariance))
    size = (inverse_root(lax.stop_gradient(unit)) ** 2).sum()
    resolved = size * RESOLVED * rounding_level(unit) < 1
    root = inverse_root(jnp.where(resolved, unit, jnp.eye(len(unit), dtype=unit.dtype)))
    squares = jnp.square((factor * slopes) @ root).sum()
    return jnp.where(resolved, divide(squares, (factor > 0).sum()), jnp.nan)
