"""Tests and intervals from estimates and their standard errors."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ..._contract.compiling import program
from ..._contract.routes import Routes
from ..._numerics import tails
from ..._numerics.floats import divide
from ..._numerics.linalg import RESOLVED, inverse_root, rounding_level, unit_diagonal

# So few tails cost little to work out again at each step towards a quantile.
_FEW_TESTS = 128


def wald(
    estimate: Array,
    std_error: Array,
    known: Array,
    level: Array,
    df: Array | None,
    routes: Routes,
) -> dict[str, Array]:
    """Two-sided tests and intervals, by Student's t, or by the normal law without `df`."""
    exact = lax.stop_gradient(estimate) * jnp.inf
    statistic = jnp.where(std_error == 0, exact, divide(estimate, std_error))
    if df is None:
        log_p = tails.normal_log_tails(statistic)
        width = tails.normal_quantile(1 - level)
    elif routes is Routes.SCREENED and statistic.size <= _FEW_TESTS:
        log_p, width = tails.t_log_tails_and_quantile(statistic, 1 - level, df)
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


@program()
def overall_f(
    total: Array,
    residual: Array,
    n: Array,
    df: Array,
    robust: tuple[Array, Array] | None,
    *,
    fit_intercept: bool,
) -> tuple[Array, Array, Array]:
    """From sums of squares, or from the `robust` estimates and covariance. See `Summary`."""
    count = jnp.round(n - df) - fit_intercept
    squares = (total - residual) / residual * df
    if robust is not None:
        first = int(fit_intercept)

        def by_wald(estimate: Array, covariance: Array) -> Array:
            unit, factor = unit_diagonal(covariance[first:, first:])
            root = inverse_root(unit)
            resolved = (root**2).sum() * RESOLVED * rounding_level(unit) < 1
            return jnp.where(
                resolved, jnp.square((factor * estimate[first:]) @ root).sum(), jnp.nan
            )

        squares = jnp.vectorize(by_wald, signature="(q),(q,q)->()")(
            robust[0].T, robust[1]
        )
    statistic = jnp.where(count > 0, jnp.maximum(divide(squares, count), 0), jnp.nan)
    return statistic, tails.f_log_tail(statistic, jnp.maximum(count, 1), df), count
