"""Ridge regression and its path (ESL 3.4.1)."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core.data import Data, Sample, regression_sample
from .._core.linalg import divide
from .._core.linear import LinearRegressor
from .._core.moments import root_mean_square
from .._core.path import PenaltyPath
from .._core.run import run
from .._core.settings import Setting, design_options, nonnegative, penalty_factors, size
from .._core.status import Status, flag, worst
from .._core.tiling import n_bytes, tile_size, tiled_vmap
from .._solvers.ridge import RidgeSmoother, solve_ridge
from .._solvers.ridge_problem import RidgeProblem, per_row
from .least_squares import linear_fields


class RidgeModel(LinearRegressor):
    """A ridge fit. `df` is the trace of its hat matrix, without the intercept (ESL 3.50)."""

    alpha: Float[Array, "*t"]
    df: Float[Array, "*t"]


def ridge(
    X: Any,
    y: Any,
    *,
    alpha: Any = 1.0,
    sample_weight: Any = None,
    penalty_factor: Any = None,
    standardize: bool = False,
    fit_intercept: bool = True,
) -> RidgeModel:
    """Minimise `RSS + alpha·Σ penalty_factor·coef²` (ESL 3.4.1).

    `X` is (n, p), and `y` is (n,) or (n, t); `alpha` is a scalar or (t,). Work is done
    in the smaller of the primal and dual spaces. The fit and its `df` are
    differentiable in the data, the weights, `alpha` and `penalty_factor`.

    >>> model = esl.ridge(X, y, alpha=10.0)
    >>> print(model.coef.shape, 2 < model.df < 3)
    (3,) True
    """
    sample = regression_sample(X, y, sample_weight)
    return run(
        fit_ridge,
        sample,
        nonnegative("alpha", alpha, {(), sample.response_shape}),
        penalty_factors(penalty_factor, sample.n_columns, sample.schema.feature_names),
        **design_options(fit_intercept, standardize),
    )


def ridge_path(
    X: Any,
    y: Any,
    *,
    alphas: Any = None,
    n_alphas: int = 100,
    sample_weight: Any = None,
    penalty_factor: Any = None,
    standardize: bool = False,
    fit_intercept: bool = True,
) -> PenaltyPath:
    """`ridge` at every penalty in `alphas`, from one decomposition (ESL 3.47).

    The default is `n_alphas` penalties, evenly spaced in logs, from 1e3 down to 1e-5
    times a typical column's sum of squares.

    >>> path = esl.ridge_path(X, y, alphas=[100.0, 10.0, 1.0])
    >>> path.coef.shape, path.predict(X[:5]).shape, path[1].coef.shape
    ((3, 3), (3, 5), (3,))
    """
    sample = regression_sample(X, y, sample_weight)
    return run(
        _fit_path,
        sample,
        *ridge_grid_settings(sample, alphas, penalty_factor),
        n_alphas=size("n_alphas", n_alphas),
        **design_options(fit_intercept, standardize),
    )


def ridge_grid_settings(
    sample: Sample, alphas: Any, penalty_factor: Any
) -> tuple[Setting | None, Setting]:
    given = None if alphas is None else nonnegative("alphas", alphas, [(None,)])
    return given, penalty_factors(
        penalty_factor, sample.n_columns, sample.schema.feature_names
    )


def fit_ridge(
    data: Data, alpha: Array, factor: Array, *, fit_intercept: bool, standardize: bool
) -> RidgeModel:
    if alpha.ndim:
        problem = RidgeProblem.of(data, factor, fit_intercept, standardize)
        smoother = RidgeSmoother.of(problem, per_row(alpha, data))
        return ridge_model(smoother, data, alpha, fit_intercept)
    estimate, _ = solve_ridge(data, alpha, factor, fit_intercept, standardize)
    fields = linear_fields(estimate, data)
    return RidgeModel(
        worst(), **fields, fit_intercept=fit_intercept, alpha=alpha, df=estimate.df
    )


def ridge_model(
    smoother: RidgeSmoother, data: Data, alpha: Array, fit_intercept: bool
) -> RidgeModel:
    lam = per_row(alpha, data).reshape(-1)
    estimate = smoother.estimate(lam)
    return RidgeModel(
        flag(Status.SINGULAR, smoother.singular(lam)),
        **linear_fields(estimate, data),
        fit_intercept=fit_intercept,
        alpha=alpha,
        df=estimate.df.reshape(alpha.shape),
    )


def ridge_models(
    smoother: RidgeSmoother, data: Data, alphas: Array, fit_intercept: bool
) -> RidgeModel:
    """The models at each penalty, stacked."""
    tile = tile_size(n_bytes((smoother.problem.A, smoother.problem.y)))
    return tiled_vmap(
        lambda alpha: ridge_model(smoother, data, alpha, fit_intercept), alphas, tile
    )


def ridge_smoother(
    data: Data,
    alphas: Array | None,
    factor: Array,
    n_alphas: int,
    fit_intercept: bool,
    standardize: bool,
) -> tuple[RidgeSmoother, Float[Array, "steps"]]:
    """The decomposition for a grid of penalties, and that grid."""
    problem = RidgeProblem.of(data, factor, fit_intercept, standardize)
    if alphas is None:
        design = problem.design
        sizes = root_mean_square(design.Z, data.share) / design.penalty_unit
        varies = sizes > 0
        typical = jnp.exp(
            2 * divide(jnp.log(jnp.where(varies, sizes, 1)).sum(), varies.sum())
        )
        alphas = data.n * typical * jnp.logspace(3, -5, n_alphas, dtype=factor.dtype)
    return RidgeSmoother.of(problem, per_row(alphas, data)), alphas


def _fit_path(
    data: Data,
    alphas: Array | None,
    factor: Array,
    *,
    n_alphas: int,
    fit_intercept: bool,
    standardize: bool,
) -> PenaltyPath:
    smoother, alphas = ridge_smoother(
        data, alphas, factor, n_alphas, fit_intercept, standardize
    )
    models = ridge_models(smoother, data, alphas, fit_intercept)
    return PenaltyPath(worst(models.status), models, alphas)
