"""Bridge regression: least squares with an Lq penalty (ESL 3.4.3)."""

import math
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from ..._contract.data import Data
from ..._contract.linear import Coefficients, LinearRegressor, warm_start
from ..._contract.run import run_optimized
from ..._contract.sample import regression_sample
from ..._contract.settings import (
    bounded,
    design_options,
    nonnegative,
    penalty_factors,
    stopping,
)
from ..._contract.status import Status, worst
from ..._contract.table_calls import takes_formula
from ..._numerics.tiling import n_bytes, tile_size
from ..._objective.design import Design, Response
from ..._solvers.penalized.bridge import Power, solve_bridge
from ..._solvers.penalized.elastic_net import SquaredLoss
from ..._solvers.solution import Solution
from .lasso import SparseModel

_MAX_POWER = 10


@takes_formula
def bridge(
    X: Any,
    y: Any,
    *,
    alpha: Any = 1.0,
    q: Any = 1.0,
    sample_weight: Any = None,
    penalty_factor: Any = None,
    standardize: bool = False,
    fit_intercept: bool = True,
    init: LinearRegressor | None = None,
    tol: Any = None,
    max_iter: Any = 1000,
) -> SparseModel:
    """Minimise `RSS/2n + alpha·Σ penalty_factor·|b|^q`, for 0 < q ≤ 10 (ESL 3.53).

    q = 1 is `lasso(alpha)`, and q = 2 is `ridge(2·n·alpha)`. For q ≤ 1 zeros are exact.
    For q < 1 the objective is not convex. No change to any one coefficient, however
    large, then improves the result, but it need not be the global minimum. The search
    descends from `init`, or else from a lasso fit.

    `X` is (n, p), and `y` is (n,) or (n, t); `alpha` is a scalar or (t,). `residual` is
    the furthest that one coefficient would move to its own minimum, with the columns
    and the response scaled to unit size. `tol` bounds it, by default at 1e-6 in float32
    and 1e-9 in float64. The fit is differentiable in the data, the weights, `alpha`,
    `q` and `penalty_factor`, with the zeros held fixed.

    >>> print(esl.bridge(X, y, alpha=0.1, q=0.5).coef != 0)
    [ True False  True]
    """
    sample = regression_sample(X, y, sample_weight)
    return run_optimized(
        _fit,
        sample,
        nonnegative("alpha", alpha, {(), sample.response_shape}),
        bounded("q", q, low=0, high=_MAX_POWER, open_below=True),
        penalty_factors(penalty_factor, sample.n_columns, sample.schema.feature_names),
        warm_start(init, sample),
        *stopping(tol, max_iter, sample.dtype, tol32=1e-6, tol64=1e-9),
        **design_options(fit_intercept, standardize),
    )


def _fit(
    data: Data,
    alpha: Array,
    q: Array,
    factor: Array,
    init: Coefficients | None,
    tol: Array,
    max_iter: Array,
    *,
    fit_intercept: bool,
    standardize: bool,
) -> SparseModel:
    design = Design.of(data, fit_intercept, standardize)
    loss, response = SquaredLoss.of(design), Response.of(data, fit_intercept)
    ceiling = 0.75 * math.log(jnp.finfo(q.dtype).max)

    def solve(y: Array, y_scale: Array, alpha: Array, start: Array | None) -> Solution:
        # Each power of a unit may overflow where their product with alpha does not.
        log_units = q * jnp.log(design.penalty_unit) + (q - 2) * jnp.log(y_scale)
        strength = alpha * factor
        size = jnp.where(strength > 0, strength, 1)
        log_c = log_units + jnp.log(size)
        c = strength / size * jnp.exp(jnp.minimum(log_c, ceiling))
        found = solve_bridge(loss, y, Power(c, q), start, tol, max_iter)
        # Up to q = 2 a penalty at the ceiling leaves nothing of its coefficient anyway.
        clipped = (q > 2) & ((log_c > ceiling) & (c > 0) & (found.point != 0)).any()
        return found.flagged(Status.NOT_FINITE, clipped)

    start = None if init is None else response.scaled(design, init.coef)
    alphas = jnp.broadcast_to(alpha, response.scale.shape)
    arrays, tile = (response.values, response.scale, alphas), tile_size(n_bytes(data.X))
    b, n_iter, residual, status = response.each(solve, tile, *arrays, start)
    fields = *response.coefficients(design, b), fit_intercept, alpha
    return SparseModel(worst(status), *fields, n_iter.max(), residual.max())
