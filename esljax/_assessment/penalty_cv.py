"""Ridge, the lasso and logistic regression with the penalty chosen by cross-validation."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._classification.logistic import controls as logistic_controls
from .._classification.logistic_problem import Logistic, LogisticModel
from .._core.data import Data, classification_sample, regression_sample, weight_beyond
from .._core.grid import grid_ratio, penalty_grid
from .._core.linalg import divide
from .._core.programs import self_tuned
from .._core.run import run
from .._core.settings import choice, design_options, size, switch
from .._core.status import Status, flag, worst
from .._core.tiling import n_bytes, tile_size, tiled_vmap
from .._regression.lasso import ElasticNet
from .._regression.lasso import controls as lasso_controls
from .._regression.ridge import (
    ridge_grid_settings,
    ridge_model,
    ridge_models,
    ridge_smoother,
)
from .._solvers.correlations import Correlations
from .._solvers.elastic_net import is_tall
from .._solvers.ridge import RidgeSmoother
from .._solvers.ridge_problem import per_row
from .folds import Folds, Pooled, checked_folds, pool
from .tuned import Tuned, TunedClassifier, held_out_losses, tuned_fields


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
    n_alphas: int = 100,
    sample_weight: Any = None,
    penalty_factor: Any = None,
    standardize: bool = False,
    fit_intercept: bool = True,
) -> Tuned:
    """`ridge` at the penalty with the least held-out squared error (ESL 7.10).

    Without `folds`, one decomposition gives the exact leave-one-out error, or GCV with
    `criterion="gcv"`. Leaving out a row of weight w removes one repeat, or all of it if
    w < 1, and `standardize` then uses the scales of all rows. `folds`, `key` and
    `n_folds` are as in `cross_validate`. `per_target` picks a penalty for each response.

    >>> tuned = esl.ridge_cv(X, y, alphas=[0.1, 100.0, 10_000.0])
    >>> print(tuned.alpha, tuned.mean_loss.shape)
    0.1 (3,)
    """
    sample = regression_sample(X, y, sample_weight)
    criterion = choice("criterion", criterion, ("loo", "gcv"))
    if folds is not None and criterion != "loo":
        raise ValueError(
            'criterion="gcv" takes the place of folds: pass one or the other.'
        )
    if folds is None and key is not None:
        raise ValueError("key shuffles folds, so it needs folds= to be a count.")
    return run(
        _tune_ridge,
        sample,
        *ridge_grid_settings(sample, alphas, penalty_factor),
        None if folds is None else checked_folds(sample, folds, key, n_folds),
        gcv=criterion == "gcv",
        per_target=switch("per_target", per_target),
        n_alphas=size("n_alphas", n_alphas),
        **design_options(fit_intercept, standardize),
    )


def lasso_cv(
    X: Any,
    y: Any,
    *,
    alphas: Any = None,
    folds: Any = 10,
    l1_ratio: Any = 1.0,
    key: Any = None,
    n_folds: int | None = None,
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

    `folds`, `key` and `n_folds` are as in `cross_validate`. Each fold is centred and
    standardised on its own training rows; all share the grid of the full data.

    >>> tuned = esl.lasso_cv(X, y, folds=5, key=jax.random.key(0))
    >>> print(tuned.alpha_1se >= tuned.alpha, tuned.predict(X).shape)
    True (100,)
    """
    sample = regression_sample(X, y, sample_weight)
    given, ratio, n_alphas = penalty_grid(alphas, n_alphas, alpha_min_ratio)
    return run(
        _tune_path,
        sample,
        given,
        ratio,
        lasso_controls(sample, l1_ratio, penalty_factor, tol, max_iter),
        checked_folds(sample, folds, key, n_folds),
        n_alphas=n_alphas,
        **design_options(fit_intercept, standardize),
    )


def logistic_cv(
    X: Any,
    y: Any,
    *,
    alphas: Any = None,
    folds: Any = 10,
    l1_ratio: Any = 1.0,
    key: Any = None,
    n_folds: int | None = None,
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
    sorted by class, shuffle them with `key`.

    >>> tuned = esl.logistic_cv(X, labels, l1_ratio=0, n_alphas=10, folds=5)
    >>> tuned.predict_proba(X).shape
    (100, 2)
    """
    sample = classification_sample(X, y, sample_weight, classes, n_classes)
    given, ratio, n_alphas = penalty_grid(alphas, n_alphas, alpha_min_ratio)
    return run(
        _tune_path,
        sample,
        given,
        ratio,
        logistic_controls(sample, l1_ratio, penalty_factor, tol, max_iter),
        checked_folds(sample, folds, key, n_folds),
        n_alphas=n_alphas,
        **design_options(fit_intercept, standardize),
    )


def _squared_errors(model: Any, test: Data) -> Float[Array, "m *t"]:
    return (test.y - model._output(test.X)) ** 2


def _mean_squared_errors(model: Any, test: Data) -> Float[Array, "m"]:
    return _squared_errors(model, test).reshape(len(test.X), -1).mean(axis=1)


def _log_losses(model: LogisticModel, test: Data) -> Float[Array, "m"]:
    log_proba = jax.nn.log_softmax(model._contrasts(test.X))
    return -jnp.take_along_axis(log_proba, test.y[:, None], axis=1)[:, 0]


def _tune_path(
    data: Data,
    alphas: Array | None,
    ratio: Array | None,
    control: Any,
    folds: Folds,
    *,
    n_alphas: int,
    **options: bool,
) -> Tuned:
    classifying = data.n_classes is not None
    intercept, whole = options["fit_intercept"], None
    if not classifying and is_tall(data.given_X):
        whole = Correlations.of(data, intercept)

    def problem(rows: Data, known: Correlations | None) -> Logistic | ElasticNet:
        if classifying:
            return Logistic.of(rows, control, **options)
        return ElasticNet.of(rows, control, known=known, **options)

    if alphas is None:
        alphas = problem(data, whole).default_grid(grid_ratio(ratio, data), n_alphas)
    grid = alphas

    def fit_path(train: Data, held: Data) -> Any:
        known = None if whole is None else whole.without(held, train, intercept)
        return problem(train, known).path(grid)

    row_loss = _log_losses if classifying else _mean_squared_errors
    losses, status, models = held_out_losses(fit_path, row_loss, data, folds)
    fields = tuned_fields(
        grid, losses, status, lambda step: jax.tree.map(lambda leaf: leaf[step], models)
    )
    return (TunedClassifier if classifying else Tuned)(**fields)


def _tune_ridge(
    data: Data,
    alphas: Array | None,
    factor: Array,
    folds: Folds | None,
    *,
    gcv: bool,
    per_target: bool,
    n_alphas: int,
    fit_intercept: bool,
    standardize: bool,
) -> Tuned:
    smoother, grid = ridge_smoother(
        data, alphas, factor, n_alphas, fit_intercept, standardize
    )
    if folds is None:
        tile = tile_size(n_bytes((smoother.problem.A, smoother.problem.y)))
        losses = tiled_vmap(
            lambda alpha: _leave_one_out(smoother, data, alpha, gcv, per_target),
            grid,
            tile,
        )
        losses = losses._replace(mean_loss=self_tuned(losses.mean_loss))
        undefined = jnp.isnan(losses.mean_loss).all(axis=0)
        status = worst(
            flag(Status.SINGULAR, smoother.singular(per_row(grid, data))),
            flag(Status.TOO_FEW_ROWS, undefined | (weight_beyond(data.n, 1) <= 0)),
        )
    else:

        def fit_path(train: Data, _held: Data) -> Any:
            own, _ = ridge_smoother(
                train, grid, factor, n_alphas, fit_intercept, standardize
            )
            return ridge_models(own, train, grid, fit_intercept)

        row_loss = _squared_errors if per_target else _mean_squared_errors
        losses, status, _ = held_out_losses(fit_path, row_loss, data, folds)
    return Tuned(
        **tuned_fields(
            grid,
            losses,
            status,
            lambda step: ridge_model(smoother, data, grid[step], fit_intercept),
        )
    )


def _leave_one_out(
    smoother: RidgeSmoother, data: Data, alpha: Array, gcv: bool, per_target: bool
) -> Pooled:
    """The mean of (residual / (1 − leverage))²; GCV uses the mean leverage (ESL 7.51–52)."""
    weighted, complement = smoother.residuals(per_row(alpha, data))
    live = data.live
    if gcv:
        margin = divide(jnp.where(live, data.weight - 1 + complement, 0).sum(), data.n)
    else:
        removed = 1 / jnp.maximum(data.weight, 1)
        margin = (1 - removed + removed * complement)[:, None]
    loss = divide(divide(weighted, margin) ** 2, data.share[:, None])
    loss = jnp.where(margin > 0, loss, jnp.nan)
    return pool(
        loss.reshape(data.y.shape) if per_target else loss.mean(axis=1),
        data.weight,
        data.n,
    )
