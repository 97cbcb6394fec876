"""Quantile regression (Koenker and Bassett, 1978; ESL 10.6)."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._contract.data import Data
from ..._contract.linear import (
    Coefficients,
    LinearRegressor,
    SparseRegressor,
    warm_start,
)
from ..._contract.run import run_optimized
from ..._contract.sample import regression_sample, require_one_column
from ..._contract.settings import bounded, design_options, nonnegative, step_limit
from ..._contract.status import Status, flag, worst
from ..._contract.table_calls import takes_formula
from ..._numerics.branches import only_if
from ..._numerics.centering import typical_size
from ..._numerics.floats import diagonal_of, eps, mask_rows
from ..._objective.design import Design
from ..._objective.penalty import Penalty
from ..._solvers.constrained.check_loss import CheckLoss
from ..._solvers.orthogonal.orthogonalize import orthogonalize
from ..._solvers.orthogonal.unit_problem import UnitProblem, compress

# Each step inverts a matrix with a row and a column for each column of X.
_MOST_COLUMNS = 1000
# An entry this many times its column's typical one is extreme.
_EXTREME = 1000
# What sets a column apart must be this many roundings, for its coefficient to have two good digits.
_FAINT = 300


class QuantileModel(SparseRegressor, kind="quantile"):
    """A linear model of one `quantile` of the response.

    `n_iter` counts simplex steps. `residual` is the steepest relative descent that is left.
    """

    alpha: Float[Array, ""]
    quantile: Float[Array, ""]
    n_iter: Int[Array, ""]
    residual: Float[Array, ""]

    _remedies = {
        Status.NOT_CONVERGED: "not converged. Raise max_iter, or use float64.",
        Status.SINGULAR: (
            "an extreme row of X hides the differences between its columns. Check X for "
            "codes such as 999999999, or use float64."
        ),
    }


@takes_formula
def quantile_regression(
    X: Any,
    y: Any,
    *,
    quantile: Any = 0.5,
    alpha: Any = 0.0,
    sample_weight: Any = None,
    penalty_factor: Any = None,
    standardize: bool = False,
    fit_intercept: bool = True,
    init: LinearRegressor | None = None,
    max_iter: Any = None,
) -> QuantileModel:
    """Minimise `mean r·(quantile − [r < 0]) + alpha·Σ penalty_factor·|b|` in the residuals r.

    `X` is (n, p), with at most 1,000 columns, and `y` is (n,). The solution is exact: it
    passes through as many rows as it has nonzero coefficients. If there are several, it is one
    of them: an unpenalised column that earlier ones determine gets zero. `max_iter` defaults to
    100 for each coefficient.

    The fit is differentiable in `X` and `y`. It is a step function of `quantile`, `alpha` and
    the weights, so those derivatives are zero.

    >>> model = esl.quantile_regression(X, y, quantile=0.9)
    >>> print(0.86 <= (y < model.predict(X)).mean() <= 0.94)
    True
    """
    sample = regression_sample(X, y, sample_weight)
    require_one_column("y", sample.y)
    if (p := sample.n_columns) > _MOST_COLUMNS:
        raise ValueError(
            f"quantile_regression takes at most {_MOST_COLUMNS:,} columns, not {p:,}. Select "
            "some first, or use glm with families.Huber, which takes any number."
        )
    return run_optimized(
        _fit,
        sample,
        bounded("quantile", quantile, low=0, high=1, open_below=True, open_above=True),
        nonnegative("alpha", alpha),
        Penalty.elastic_net(sample, penalty_factor, 1.0),
        warm_start(init, sample),
        step_limit(100 * (p + 1) if max_iter is None else max_iter),
        **design_options(fit_intercept, standardize),
    )


def _median(data: Data) -> Float[Array, ""]:
    """An origin for the response that no outlier can move."""
    y, share = lax.sort(lax.stop_gradient((data.y, data.share)), num_keys=1)
    return y[(jnp.cumsum(share) >= 0.5).argmax()]


def _dependent(
    data: Data, free: Bool[Array, "p"], fit_intercept: bool
) -> tuple[Bool[Array, "p"], Bool[Array, ""]]:
    """The `free` columns that earlier ones determine, whose rounding must not be fitted.

    Also says whether an extreme row brings any column so near the others that it is lost.
    """
    data = lax.stop_gradient(data)
    Z = Design.about_bulk(data, fit_intercept, False, data.share).Z
    excess = (jnp.abs(Z) / (_EXTREME * typical_size(Z))).max(axis=1, initial=1)
    tested = free | ~free.any()

    def remainders(weight: Array) -> Array:
        """The share of each column's length that earlier ones leave."""
        problem = UnitProblem.of(data.reweighted(weight), fit_intercept)
        A, y = compress(tested * problem.A, problem.y)
        return diagonal_of(orthogonalize(A, y, problem.noise, len(free)).R)

    weights = data.weight * jnp.stack([jnp.ones_like(excess), excess**-2])
    as_given, without_extremes = only_if(
        free.any() | (excess > 1).any(),
        lambda: lax.map(remainders, weights),
        jnp.ones_like(Z, shape=(2, len(free))),
    )
    swamped = (as_given < _FAINT * eps(Z)) & (without_extremes > 2 * as_given)
    return free & (as_given == 0), swamped.any()


def _fit(
    data: Data,
    quantile: Array,
    alpha: Array,
    penalty: Penalty,
    init: Coefficients | None,
    max_iter: Array,
    *,
    fit_intercept: bool,
    standardize: bool,
) -> QuantileModel:
    free = alpha * penalty.factors(data.given_X[0]) == 0
    dependent, swamped = _dependent(data, free, fit_intercept)
    data, p = data.without(dependent), len(free)
    design = Design.about_bulk(data, fit_intercept, standardize, data.share)
    A, origin = design.Z_and_ones, _median(data) * fit_intercept
    # The penalty on a coefficient is the loss of one more row, whose response is zero.
    l1 = jnp.pad(penalty.at(alpha, design.penalty_unit).l1, (0, fit_intercept * 1))
    start, may_vanish = jnp.zeros_like(l1), (l1 > 0) | ~A.any(axis=0)
    if init is not None:
        given = design.pack(init._replace(level=init.level - origin))[:, 0]
        start = jnp.where(may_vanish, 0, lax.stop_gradient(given))
    loss = CheckLoss(
        jnp.vstack([A, jnp.eye(len(l1), dtype=A.dtype)]),
        jnp.append(mask_rows(data.live, data.y - origin), start),
        jnp.append(quantile * data.share, l1),
        jnp.append((1 - quantile) * data.share, l1),
    )
    (basis, fitted), n_iter, residual, status = lax.stop_gradient(loss).solve(
        lax.stop_gradient(max_iter)
    )
    # Any other coefficient that ends where it started still has a derivative.
    theta = jnp.where(may_vanish & fitted[len(A) :], 0, loss.at(basis))
    found = design.in_user_units(theta[:p], theta[p] if fit_intercept else 0, origin)
    status = worst(status, flag(Status.SINGULAR, swamped))
    return QuantileModel(
        status, *found, fit_intercept, alpha, quantile, n_iter, residual
    )
