"""The lasso and the elastic net, their path and their cross-validation (ESL 3.4.2, 18.4)."""

from typing import Any

from jaxtyping import Array, Float, Int

from ..._contract.folds import checked_folds
from ..._contract.linear import LinearRegressor, SparseRegressor
from ..._contract.path import IterativePath
from ..._contract.sample import Sample, regression_sample
from ..._contract.table_calls import takes_formula
from ..._objective.gaussian import GAUSSIAN
from ..._objective.objective import Objective
from ..._objective.penalty import Penalty
from ..engine.cross_validation import Tuned, fit_tuned
from ..engine.fit import fit_at, fit_path
from ..engine.problem import Fitted, PenaltyGrid, Problem


class SparseModel(SparseRegressor, kind="sparse"):
    """A lasso or elastic net fit.

    `residual` is the largest violation of the optimality conditions, with the columns
    and the response scaled to unit size.
    """

    n_iter: Int[Array, ""]
    residual: Float[Array, ""]

    @classmethod
    def _of(cls, fitted: Fitted, problem: Problem) -> "SparseModel":
        status, coefficients, *rest = fitted[:5]
        return cls(status, *coefficients, problem.objective.fit_intercept, *rest)


def _objective(sample: Sample, factor: Any, l1_ratio: Any, *settings: Any) -> Objective:
    """mean (y − intercept − x·coef)²/2 + alpha·elastic net (ESL 3.52, 3.54)."""
    penalty = Penalty.elastic_net(sample, factor, l1_ratio)
    return Objective.checked(sample, GAUSSIAN, penalty, *settings)


@takes_formula
def elastic_net(
    X: Any,
    y: Any,
    *,
    alpha: Any = 1.0,
    l1_ratio: Any = 0.5,
    sample_weight: Any = None,
    penalty_factor: Any = None,
    standardize: bool = False,
    fit_intercept: bool = True,
    init: LinearRegressor | None = None,
    tol: Any = None,
    max_iter: Any = 10_000,
) -> SparseModel:
    """Minimise `RSS/2n + alpha·Σ penalty_factor·(l1_ratio·|b| + (1−l1_ratio)·b²/2)`.

    `X` is (n, p), and `y` is (n,) or (n, t); `alpha` is a scalar or (t,). Zeros are
    exact. `tol` bounds `residual`; it defaults to 1e-6 in float32 and 1e-9 in float64.
    The fit is differentiable in the data, the weights and all three penalty arguments,
    with the support held fixed (ESL 18.4).

    >>> print(esl.elastic_net(X, y, alpha=0.5, l1_ratio=0.9).df)
    2
    """
    sample = regression_sample(X, y, sample_weight)
    objective = _objective(
        sample, penalty_factor, l1_ratio, fit_intercept, standardize, tol, max_iter
    )
    return fit_at(SparseModel, sample, objective, alpha, init)


@takes_formula
def lasso(
    X: Any,
    y: Any,
    *,
    alpha: Any = 1.0,
    sample_weight: Any = None,
    penalty_factor: Any = None,
    standardize: bool = False,
    fit_intercept: bool = True,
    init: LinearRegressor | None = None,
    tol: Any = None,
    max_iter: Any = 10_000,
) -> SparseModel:
    """Minimise `RSS/2n + alpha·Σ penalty_factor·|b|` (ESL 3.4.2).

    This is `elastic_net` with `l1_ratio=1`. `alpha` is the book's λ/n.

    >>> print(esl.lasso(X, y, alpha=0.3).coef != 0)
    [ True False  True]
    >>> slope = jax.grad(lambda a: esl.lasso(X, y, alpha=a).coef[0])(0.3)
    >>> print(slope < 0)
    True
    """
    sample = regression_sample(X, y, sample_weight)
    objective = _objective(
        sample, penalty_factor, 1.0, fit_intercept, standardize, tol, max_iter
    )
    return fit_at(SparseModel, sample, objective, alpha, init)


@takes_formula
def lasso_path(
    X: Any,
    y: Any,
    *,
    alphas: Any = None,
    l1_ratio: Any = 1.0,
    n_alphas: int = 100,
    alpha_min_ratio: Any = None,
    sample_weight: Any = None,
    penalty_factor: Any = None,
    standardize: bool = False,
    fit_intercept: bool = True,
    tol: Any = None,
    max_iter: Any = 10_000,
) -> IterativePath:
    """`elastic_net` at every penalty in `alphas`, in the order given (ESL 3.8.6).

    The default is `n_alphas` penalties, evenly spaced in logs, from the least that
    zeroes every penalised coefficient down to `alpha_min_ratio` of it: 1e-3, or 1e-2
    if `X` has more columns than rows. `max_iter` applies to each step.

    >>> path = esl.lasso_path(X, y, n_alphas=20)
    >>> print(path.coef.shape, path.df[0], path.df[-1])
    (20, 3) 0 3
    """
    sample = regression_sample(X, y, sample_weight)
    objective = _objective(
        sample, penalty_factor, l1_ratio, fit_intercept, standardize, tol, max_iter
    )
    grid = PenaltyGrid.checked(alphas, n_alphas, alpha_min_ratio)
    return fit_path(IterativePath, SparseModel, sample, objective, grid)


@takes_formula
def lasso_cv(
    X: Any,
    y: Any,
    *,
    alphas: Any = None,
    folds: Any = 10,
    l1_ratio: Any = 1.0,
    key: Any = None,
    n_folds: int | None = None,
    stratify: Any = False,
    groups: Any = None,
    forward: bool = False,
    gap: int = 0,
    n_alphas: int = 100,
    alpha_min_ratio: Any = None,
    sample_weight: Any = None,
    penalty_factor: Any = None,
    standardize: bool = False,
    fit_intercept: bool = True,
    tol: Any = None,
    max_iter: Any = 10_000,
) -> Tuned:
    """`lasso_path`, at the penalty with the least held-out squared error (ESL 7.10).

    The arguments that describe folds are those of `cross_validate`. Each fold is centred
    and standardised on its own training rows; all share the grid of the full data.

    >>> tuned = esl.lasso_cv(X, y, folds=5, key=jax.random.key(0))
    >>> print(tuned.alpha_1se >= tuned.alpha, tuned.predict(X).shape)
    True (100,)
    """
    sample = regression_sample(X, y, sample_weight)
    objective = _objective(
        sample, penalty_factor, l1_ratio, fit_intercept, standardize, tol, max_iter
    )
    grid = PenaltyGrid.checked(alphas, n_alphas, alpha_min_ratio)
    split = checked_folds(sample, folds, key, n_folds, stratify, groups, forward, gap)
    return fit_tuned(SparseModel, sample, objective, grid, split)
