"""Ordinary least squares (ESL 3.2)."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Int

from ..._contract.data import Data
from ..._contract.linear import LinearRegressor
from ..._contract.run import run_closed_form
from ..._contract.sample import regression_sample
from ..._contract.settings import switch
from ..._contract.table_calls import takes_formula
from ..._numerics.jax_versions import OLDER_GENERATOR
from ..._solvers.least_squares.ridge import solve_ridge

# The older generator optimises so quickly that a tenth off each warm call is worth it.
_run = run_closed_form._replace(brief=True, tight=OLDER_GENERATOR, notices_nan=True)


class LeastSquaresModel(LinearRegressor, kind="least_squares"):
    """A least squares fit. `rank` is that of the centred columns, without the intercept."""

    rank: Int[Array, ""]


@takes_formula
def ols(
    X: Any, y: Any, *, sample_weight: Any = None, fit_intercept: bool = True
) -> LeastSquaresModel:
    """Minimise the residual sum of squares (ESL 3.2).

    `X` is (n, p), and `y` is (n,) or (n, t). The fit is differentiable in `X`, `y` and
    `sample_weight`. A rank-deficient design is not a failure: fitted values are unique,
    and `coef` is the solution of least norm once columns are standardised.

    >>> model = esl.ols(X, 1 + X @ jnp.array([2.0, 0.5, -3.0]))
    >>> print(f"{model.intercept:.3f} {model.coef[2]:.3f} {model.rank}")
    1.000 -3.000 3
    """
    sample = regression_sample(X, y, sample_weight)
    return _run(fit_ols, sample, fit_intercept=switch("fit_intercept", fit_intercept))


def fit_ols(data: Data, *, fit_intercept: bool) -> LeastSquaresModel:
    equal = jnp.ones_like(data.given_X[0])
    estimate, rank, status = solve_ridge(
        data, None, equal, fit_intercept, standardize=True
    )
    coefficients = estimate.coefficients.shaped(data.y.shape[1:])
    return LeastSquaresModel(status, *coefficients, fit_intercept, rank)
