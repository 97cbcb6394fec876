"""Ordinary least squares (ESL 3.2)."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Int

from .._core.data import Data, regression_sample
from .._core.linear import LinearRegressor
from .._core.run import run
from .._core.settings import switch
from .._core.status import worst
from .._solvers.ridge import solve_ridge
from .._solvers.ridge_problem import Estimate


class LeastSquaresModel(LinearRegressor):
    """A least squares fit. `rank` is that of the centred columns, without the intercept."""

    rank: Int[Array, ""]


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
    return run(fit_ols, sample, fit_intercept=switch("fit_intercept", fit_intercept))


def fit_ols(data: Data, *, fit_intercept: bool) -> LeastSquaresModel:
    equal = jnp.ones_like(data.unmasked_X[0])
    estimate, rank = solve_ridge(data, None, equal, fit_intercept, standardize=True)
    return LeastSquaresModel(
        status=worst(),
        **linear_fields(estimate, data),
        fit_intercept=fit_intercept,
        rank=rank,
    )


def linear_fields(estimate: Estimate, data: Data) -> dict[str, Any]:
    """A solver's estimate, with the response axis only if `y` has one."""
    shape = data.y.shape[1:]
    return {
        "coef": estimate.coef.reshape(-1, *shape),
        "center": estimate.center,
        "level": estimate.level.reshape(shape),
    }
