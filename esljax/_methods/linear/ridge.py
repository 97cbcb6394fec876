"""Ridge regression, its path and its cross-validation (ESL 3.4.1)."""

from typing import Any

from jaxtyping import Array, Float

from ..._contract.folds import checked_folds, refuse_fold_options, warn_if_unused
from ..._contract.linear import LinearRegressor
from ..._contract.path import PenaltyPath
from ..._contract.sample import Sample, regression_sample
from ..._contract.settings import choice, design_options, switch
from ..._contract.table_calls import takes_formula
from ..._objective.gaussian import GAUSSIAN
from ..._objective.objective import Objective
from ..._objective.penalty import Penalty
from ..engine.cross_validation import Tuned, fit_tuned
from ..engine.fit import fit_at, fit_path
from ..engine.problem import Fitted, PenaltyGrid, Problem


class RidgeModel(LinearRegressor, kind="ridge"):
    """A ridge fit. `df` is the trace of its hat matrix, without the intercept (ESL 3.50)."""

    alpha: Float[Array, "*t"]
    df: Float[Array, "*t"]

    @classmethod
    def _of(cls, fitted: Fitted, problem: Problem) -> "RidgeModel":
        status, coefficients, alpha, _, _, df, *_ = fitted
        assert df is not None
        return cls(status, *coefficients, problem.objective.fit_intercept, alpha, df)


def _objective(
    sample: Sample, factor: Any, fit_intercept: Any, standardize: Any
) -> Objective:
    """Σ(y − intercept − x·coef)² + alpha·Σ factor·coef² (ESL 3.41)."""
    options: dict[str, Any] = design_options(fit_intercept, standardize)
    penalty = Penalty.ridge(sample, factor)
    return Objective(GAUSSIAN, penalty, None, summed=True, **options)


@takes_formula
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
    objective = _objective(sample, penalty_factor, fit_intercept, standardize)
    return fit_at(RidgeModel, sample, objective, alpha)


@takes_formula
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
    objective = _objective(sample, penalty_factor, fit_intercept, standardize)
    grid = PenaltyGrid.checked(alphas, n_alphas)
    return fit_path(PenaltyPath, RidgeModel, sample, objective, grid)


@takes_formula
def ridge_cv(
    X: Any,
    y: Any,
    *,
    alphas: Any = None,
    folds: Any = None,
    criterion: str = "loo",
    per_target: bool = False,
    key: Any = None,
    n_folds: int | None = None,
    stratify: Any = False,
    groups: Any = None,
    forward: bool = False,
    gap: int = 0,
    n_alphas: int = 100,
    sample_weight: Any = None,
    penalty_factor: Any = None,
    standardize: bool = False,
    fit_intercept: bool = True,
) -> Tuned:
    """`ridge` at the penalty with the least held-out squared error (ESL 7.10).

    Without `folds`, one decomposition gives the exact leave-one-out error, or GCV with
    `criterion="gcv"`. Leaving out a row of weight w removes one repeat, or all of it if
    w < 1, and `standardize` then uses the scales of all rows. The arguments that
    describe folds are those of `cross_validate`. `per_target` picks a penalty for each
    response.

    >>> tuned = esl.ridge_cv(X, y, alphas=[0.1, 100.0, 10_000.0])
    >>> print(tuned.alpha, tuned.mean_loss.shape)
    0.1 (3,)
    """
    sample = regression_sample(X, y, sample_weight)
    objective = _objective(sample, penalty_factor, fit_intercept, standardize)
    gcv = choice("criterion", criterion, ("loo", "gcv")) == "gcv"
    options, split = (key, n_folds, stratify, groups, forward, gap), None
    if folds is None:
        reason = "key, stratify, groups, forward and gap all need folds=."
        refuse_fold_options(reason, key, *options[2:])
        warn_if_unused(n_folds, None)
    elif gcv:
        raise ValueError(
            'criterion="gcv" takes the place of folds: pass one or the other.'
        )
    else:
        split = checked_folds(sample, folds, *options)
    grid, each = PenaltyGrid.checked(alphas, n_alphas), switch("per_target", per_target)
    return fit_tuned(RidgeModel, sample, objective, grid, split, gcv, each)
