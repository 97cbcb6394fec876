"""Cox's proportional hazards model, its path and its cross-validation (ESL 18.6.1)."""

from typing import Any

from ..._contract.folds import checked_folds
from ..._contract.labels import Labels
from ..._contract.model import with_schema
from ..._contract.path import IterativePath
from ..._contract.sample import Sample
from ..._contract.settings import choice
from ..._contract.table_calls import takes_formula
from ..._objective.objective import Objective
from ..._objective.risk_sets import Cox
from ..engine.cross_validation import Tuned, fit_tuned
from ..engine.fit import fit_at, fit_path
from ..engine.problem import PenaltyGrid
from ..linear.glm import glm_objective
from .inputs import survival_sample
from .model import CoxModel


def cox_objective(
    sample: Sample, ties: Any, factor: Any, l1_ratio: Any, groups: Any, *settings: Any
) -> Objective:
    """−log partial likelihood / n + alpha·elastic net."""
    family = Cox(choice("ties", ties, ("efron", "breslow")) == "efron")
    return glm_objective(sample, family, factor, l1_ratio, groups, False, *settings)


def _with_strata(result: Any, sample: Sample, labels: Labels | None) -> Any:
    return with_schema(result, sample.schema.with_labels(labels))


@takes_formula
def cox(
    X: Any,
    y: Any,
    *,
    ties: str = "efron",
    strata: Any = None,
    offset: Any = None,
    alpha: Any = 0.0,
    l1_ratio: Any = 0,
    sample_weight: Any = None,
    penalty_factor: Any = None,
    column_groups: Any = None,
    standardize: bool = False,
    init: CoxModel | None = None,
    tol: Any = None,
    max_iter: Any = None,
) -> CoxModel:
    """Minimise `−log partial likelihood / n`, plus the penalty of `glm`.

    `y` is (n, 2): a time that is not negative, and 1 for an event or 0 if it is censored.
    `ties` is "efron" or "breslow". With `strata`, a label for each row, each stratum has a
    baseline hazard of its own. The other arguments are those of `glm`. The fit is
    differentiable in `X`, the offset, the weights and all three penalty arguments.

    >>> outcome = jnp.column_stack([jnp.exp(-y), X[:, 1] < 1])
    >>> model = esl.cox(X, outcome)
    >>> print(model.coef[0] > 0, model.survival(X[:5], [0.5, 2.0]).shape)
    True (5, 2)
    """
    sample, labels = survival_sample(X, y, sample_weight, strata, offset)
    penalty = penalty_factor, l1_ratio, column_groups
    objective = cox_objective(sample, ties, *penalty, standardize, tol, max_iter)
    return _with_strata(
        fit_at(CoxModel, sample, objective, alpha, init), sample, labels
    )


@takes_formula
def cox_path(
    X: Any,
    y: Any,
    *,
    ties: str = "efron",
    strata: Any = None,
    offset: Any = None,
    alphas: Any = None,
    l1_ratio: Any = 1.0,
    n_alphas: int = 100,
    alpha_min_ratio: Any = None,
    sample_weight: Any = None,
    penalty_factor: Any = None,
    column_groups: Any = None,
    standardize: bool = False,
    tol: Any = None,
    max_iter: Any = None,
) -> IterativePath:
    """`cox` at every penalty in `alphas`. The default grid is built like that of `lasso_path`.

    >>> outcome = jnp.column_stack([jnp.exp(-y), X[:, 1] < 1])
    >>> print(esl.cox_path(X, outcome, n_alphas=10).df[0])
    0
    """
    sample, labels = survival_sample(X, y, sample_weight, strata, offset)
    penalty = penalty_factor, l1_ratio, column_groups
    objective = cox_objective(sample, ties, *penalty, standardize, tol, max_iter)
    grid = PenaltyGrid.checked(alphas, n_alphas, alpha_min_ratio)
    return _with_strata(
        fit_path(IterativePath, CoxModel, sample, objective, grid), sample, labels
    )


@takes_formula
def cox_cv(
    X: Any,
    y: Any,
    *,
    ties: str = "efron",
    strata: Any = None,
    offset: Any = None,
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
    column_groups: Any = None,
    standardize: bool = False,
    tol: Any = None,
    max_iter: Any = None,
) -> Tuned:
    """`cox_path`, at the penalty with the least held-out deviance (ESL 7.10).

    As in cv.glmnet, a fold's loss is what its rows add to the deviance of the training rows.
    Folds are as in `lasso_cv`, and `stratify=True` spreads the events evenly among them.

    >>> outcome = jnp.column_stack([jnp.exp(-y), X[:, 1] < 1])
    >>> esl.cox_cv(X, outcome, n_alphas=10, folds=5).mean_loss.shape
    (10,)
    """
    sample, labels = survival_sample(X, y, sample_weight, strata, offset)
    penalty = penalty_factor, l1_ratio, column_groups
    objective = cox_objective(sample, ties, *penalty, standardize, tol, max_iter)
    grid = PenaltyGrid.checked(alphas, n_alphas, alpha_min_ratio)
    if stratify is True and sample.y is not None:
        stratify = sample.y[:, 1]
    split = checked_folds(sample, folds, key, n_folds, stratify, groups, forward, gap)
    return _with_strata(
        fit_tuned(CoxModel, sample, objective, grid, split), sample, labels
    )
