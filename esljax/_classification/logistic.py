"""Logistic regression, for two classes or many, and its path (ESL 4.4)."""

from typing import Any

import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Float

from .._core.data import Data, Sample, classification_sample
from .._core.grid import grid_ratio, penalty_grid
from .._core.linear import warm_start
from .._core.path import IterativePath
from .._core.run import run
from .._core.settings import (
    design_options,
    fraction,
    nonnegative,
    penalty_factors,
    stopping,
)
from .._core.status import is_traced, worst
from .logistic_problem import Controls, Logistic, LogisticModel


class LogisticPath(IterativePath):
    """Logistic models along a grid of penalties."""

    @property
    def classes(self) -> np.ndarray:
        return self.models.classes

    def predict_index(self, X: Any) -> Array:
        return self._each("predict_index", X)

    def decision_function(self, X: Any) -> Array:
        return self._each("decision_function", X)

    def predict_proba(self, X: Any) -> Float[Array, "steps m K"]:
        return self._each("predict_proba", X)

    def predict_log_proba(self, X: Any) -> Float[Array, "steps m K"]:
        return self._each("predict_log_proba", X)


def controls(
    sample: Sample, l1_ratio: Any, penalty_factor: Any, tol: Any, max_iter: Any
) -> Controls:
    # The integer default compiles no L1 solver. Any float does, and never recompiles.
    smooth = isinstance(l1_ratio, int) and l1_ratio == 0
    return Controls(
        None if smooth else fraction("l1_ratio", l1_ratio),
        penalty_factors(penalty_factor, sample.n_columns, sample.schema.feature_names),
        *stopping(tol, max_iter, sample.dtype, tol32=3e-5, tol64=1e-7),
    )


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
    if optimizer is not None:
        if not isinstance(optimizer, optax.GradientTransformation):
            raise ValueError(
                f"optimizer must be an optax optimiser, not {optimizer!r}."
            )
        if is_traced(l1_ratio) or np.any(l1_ratio):
            raise ValueError(
                "optimizer needs l1_ratio=0: gradient descent gives no exact zeros."
            )
        l1_ratio = 0
    if max_iter is None:
        max_iter = 100 if optimizer is None else 10_000
    scores = () if sample.n_classes == 2 else (sample.n_classes or 0,)
    return run(
        fit_logistic,
        sample,
        nonnegative("alpha", alpha),
        controls(sample, l1_ratio, penalty_factor, tol, max_iter),
        warm_start(init, sample, (sample.n_columns, *scores)),
        optimizer=optimizer,
        **design_options(fit_intercept, standardize),
    )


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
    given, ratio, n_alphas = penalty_grid(alphas, n_alphas, alpha_min_ratio)
    return run(
        _fit_path,
        sample,
        given,
        ratio,
        controls(sample, l1_ratio, penalty_factor, tol, max_iter),
        n_alphas=n_alphas,
        **design_options(fit_intercept, standardize),
    )


def fit_logistic(
    data: Data,
    alpha: Array,
    control: Controls,
    init: Any = None,
    *,
    optimizer: optax.GradientTransformation | None = None,
    fit_intercept: bool,
    standardize: bool,
) -> LogisticModel:
    problem = Logistic.of(data, control, fit_intercept, standardize)
    frozen, penalty, init = lax.stop_gradient((problem, alpha, init))
    return problem.model(
        alpha, frozen.solve(penalty, frozen.start(penalty, init), optimizer)
    )


def _fit_path(
    data: Data,
    alphas: Array | None,
    ratio: Array | None,
    control: Controls,
    *,
    n_alphas: int,
    fit_intercept: bool,
    standardize: bool,
) -> LogisticPath:
    problem = Logistic.of(data, control, fit_intercept, standardize)
    alphas = (
        problem.default_grid(grid_ratio(ratio, data), n_alphas)
        if alphas is None
        else alphas
    )
    models = problem.path(alphas)
    return LogisticPath(worst(models.status), models, alphas)
