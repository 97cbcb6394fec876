"""Logistic regression, for two classes or many, its path and its cross-validation (ESL 4.4)."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from ..._contract.folds import checked_folds
from ..._contract.linear import Hyperplanes
from ..._contract.model import ProbabilisticClassifier
from ..._contract.path import IterativePath
from ..._contract.sample import Sample, classification_sample
from ..._contract.settings import checked_optimizer
from ..._contract.status import is_traced
from ..._contract.table_calls import takes_formula
from ..._objective.multinomial import MULTINOMIAL, Multinomial
from ..._objective.objective import Objective
from ..._objective.penalty import Penalty
from ..engine.cross_validation import Tuned, fit_tuned
from ..engine.fit import fit_at, fit_path
from ..engine.problem import Fitted, PenaltyGrid, Problem


class LogisticModel(Hyperplanes, ProbabilisticClassifier, kind="logistic"):
    """A logistic fit. `present` marks the classes that had any weight.

    `residual` is the larger of the gradient and the Newton decrement at the last step,
    with columns scaled to unit size.
    """

    alpha: Float[Array, ""]
    n_iter: Int[Array, ""]
    residual: Float[Array, ""]

    @property
    def df(self) -> Int[Array, ""]:
        """The number of columns with a nonzero coefficient."""
        used = self.coef != 0
        used = used if used.ndim == self.center.ndim else used.any(axis=-1)
        return used.sum(axis=-1)

    @property
    def _family(self) -> Multinomial:
        return Multinomial(self.present)

    @classmethod
    def _of(cls, fitted: Fitted, problem: Problem) -> "LogisticModel":
        status, coefficients, *rest = fitted[:5]
        present = jnp.tile(problem.data.counts > 0, (*status.shape, 1))
        fit_intercept = problem.objective.fit_intercept
        return cls(status, *coefficients, fit_intercept, present, *rest)


class LogisticPath(IterativePath, kind="logistic_path"):
    """Logistic models along a grid of penalties, with their `classes` and probabilities."""


def logistic_objective(
    sample: Sample, factor: Any, l1_ratio: Any, *settings: Any
) -> Objective:
    """mean −log Pr(y | x) + alpha·elastic net (ESL 4.20, 4.31)."""
    penalty = Penalty.either(sample, factor, l1_ratio)
    return Objective.checked(sample, MULTINOMIAL, penalty, *settings)


@takes_formula
def logistic(
    X: Any,
    y: Any,
    *,
    alpha: Any = 0.0,
    l1_ratio: Any = 0,
    sample_weight: Any = None,
    penalty_factor: Any = None,
    standardize: bool = False,
    fit_intercept: bool = True,
    classes: Any = None,
    n_classes: int | None = None,
    init: LogisticModel | None = None,
    optimizer: optax.GradientTransformation | None = None,
    tol: Any = None,
    max_iter: Any = None,
) -> LogisticModel:
    """Minimise `mean log loss + alpha·Σ penalty_factor·(l1_ratio·|b| + (1−l1_ratio)·b²/2)`.

    `X` is (n, p), and `y` holds any labels; traced `y` is boolean, or codes with
    `n_classes`. Two classes give `coef` (p,), positive toward `classes[1]`; more give
    (p, K). The solver is Newton-Raphson (ESL 4.4.1), proximal under an L1 term, with at
    most `max_iter` steps (100). An optax `optimizer` descends the gradient instead, in
    scaled columns, for at most 10,000 steps; it takes no L1 term. `tol` bounds
    `residual`; it defaults to 3e-5 in float32 and 1e-7 in float64.

    Separated classes give `Status.SEPARATED`, and collinear or constant columns without
    a penalty give `Status.SINGULAR`. The fit is differentiable in `X`, the weights and
    all three penalty arguments.

    >>> model = esl.logistic(X, labels, alpha=0.01)
    >>> print(model.classes, model.predict_proba(X).shape)
    ['high' 'low'] (100, 2)
    """
    sample = classification_sample(X, y, sample_weight, classes, n_classes)
    if checked_optimizer(optimizer) is not None:
        if is_traced(l1_ratio) or np.any(l1_ratio):
            raise ValueError(
                "optimizer needs l1_ratio=0: gradient descent gives no exact zeros."
            )
        l1_ratio, max_iter = 0, 10_000 if max_iter is None else max_iter
    objective = logistic_objective(
        sample, penalty_factor, l1_ratio, fit_intercept, standardize, tol, max_iter
    )
    if optimizer is not None:
        objective = dataclasses.replace(objective, optimizer=optimizer)
    return fit_at(LogisticModel, sample, objective, alpha, init)


@takes_formula
def logistic_path(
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
    classes: Any = None,
    n_classes: int | None = None,
    tol: Any = None,
    max_iter: Any = 100,
) -> LogisticPath:
    """`logistic` at every penalty in `alphas`, in the order given (ESL 4.4.4).

    As in glmnet, the default is the L1 path; pass `l1_ratio=0` for ridge. The default
    grid is built like that of `lasso_path`.

    >>> path = esl.logistic_path(X, labels, n_alphas=10)
    >>> print(path.df[0], path.predict_proba(X).shape)
    0 (10, 100, 2)
    """
    sample = classification_sample(X, y, sample_weight, classes, n_classes)
    objective = logistic_objective(
        sample, penalty_factor, l1_ratio, fit_intercept, standardize, tol, max_iter
    )
    grid = PenaltyGrid.checked(alphas, n_alphas, alpha_min_ratio)
    return fit_path(LogisticPath, LogisticModel, sample, objective, grid)


@takes_formula
def logistic_cv(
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
    classes: Any = None,
    n_classes: int | None = None,
    tol: Any = None,
    max_iter: Any = 100,
) -> Tuned:
    """`logistic_path`, at the penalty with the least held-out log loss (ESL 7.10).

    The loss is half of glmnet's deviance. Folds are as in `lasso_cv`; if the rows are
    sorted by class, pass `stratify=True`, or shuffle them with `key`.

    >>> tuned = esl.logistic_cv(X, labels, l1_ratio=0, n_alphas=10, folds=5)
    >>> tuned.predict_proba(X).shape
    (100, 2)
    """
    sample = classification_sample(X, y, sample_weight, classes, n_classes)
    objective = logistic_objective(
        sample, penalty_factor, l1_ratio, fit_intercept, standardize, tol, max_iter
    )
    grid = PenaltyGrid.checked(alphas, n_alphas, alpha_min_ratio)
    split = checked_folds(sample, folds, key, n_folds, stratify, groups, forward, gap)
    return fit_tuned(LogisticModel, sample, objective, grid, split)
