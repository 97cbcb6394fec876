"""Every iterative or rank-deciding fit, beside its independent answer. A new fit adds an entry."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

import esljax as esl

from .answers import classification, regression, smoothers
from .calls import (
    LONG,
    N_FOLDS,
    TALL,
    WIDE,
    bandwidths,
    between,
    bridge_penalty,
    call,
    contrasts,
    fields,
    held_out,
    lasso_grid,
    lasso_penalty,
    ridge_grid,
    ridge_penalty,
    scores,
)
from .generalized import GENERALIZED
from .nonlinear import NONLINEAR
from .problems import counts, curve, response, rounded, three_classes, two_classes
from .trial import Entry

FLOOR = 1e-6
GROUPS = np.random.default_rng(0).permutation(np.repeat(range(4), [900, 200, 150, 150]))


# Responses that reshape the rows too.


def separable(rng, X):
    side = X[:, -1] > np.median(X[:, -1])
    X[:, -1] = rounded(X[:, -1] + rng.uniform(0.3, 1) * X[:, -1].std() * side)
    return side.astype(int)


def clusters(rng, X):
    """Two clusters, far apart and without outliers, so that there is one good maximum."""
    X[:] = np.clip(X, *np.quantile(X, [0.01, 0.99], axis=0))
    cluster = rng.random(len(X)) < rng.uniform(0.3, 0.5)
    X[:] = rounded(X + rng.uniform(5, 8) * X.std(axis=0) * cluster[:, None])
    return cluster.astype(int)


def at_penalty(path):
    return lambda X, y, alpha, **options: path(X, y, **options).at(alpha)


def ols_summary(X, y, sample_weight):
    model = esl.ols(X, y, sample_weight=sample_weight)
    return esl.summary(model, X, y, sample_weight=sample_weight)


def scaled_errors(table, problem):
    deviations = problem.X - problem.share @ problem.X
    spread = jnp.sqrt(problem.share @ deviations**2)
    errors = table.std_error[1:]
    return [jnp.where(jnp.isnan(errors), 0, errors) * spread]


def of_each_group(found, problem):
    return [jax.vmap(lambda model: model.predict(problem.queries))(found.models)]


def streamed_ols(X, y, sample_weight):
    moments = esl.Moments.of(X[::2], y[::2], sample_weight=sample_weight[::2])
    return moments.update(X[1::2], y[1::2], sample_weight=sample_weight[1::2]).ols()


def streamed_lda(X, y, sample_weight):
    return esl.Moments.of(X, y, sample_weight=sample_weight, n_classes=3).lda()


def poisson_likelihood(problem):
    center = problem.X.mean(axis=0)

    def log_density(params, row):
        score = params[-1] + row[0] @ params[:-1]
        return row[1] * score - jnp.exp(score)

    start, data = np.zeros(len(center) + 1), (problem.X - center, problem.y)
    found = esl.maximum_likelihood(
        log_density, start, data, sample_weight=problem.weight
    )
    coef, level = found.params[:-1], found.params[-1]
    return found.status, [level + (problem.queries - center) @ coef]


def gaussian_mixture(problem):
    model = esl.gaussian_mixture(
        problem.X, 2, jax.random.key(0), sample_weight=problem.weight
    )
    return model.status, [model.log_density(problem.queries)]


def mixture_discriminant(problem):
    def densities(model, problem):
        return [jax.vmap(lambda one: one.log_density(problem.queries))(model.mixtures)]

    fit = call(esl.mixture_discriminant, outputs=densities, key=jax.random.key(0))
    return fit(dataclasses.replace(problem, y=np.arange(len(problem.X)) % 2))


def local_logistic(problem):
    model = esl.local_logistic(
        problem.X,
        problem.y,
        bandwidth=problem.setting,
        kernel="gaussian",
        sample_weight=problem.weight,
        n_classes=2,
    )
    return model.local_status(problem.queries).max(), scores(model, problem)


def svm_outputs(model, problem):
    return [model.decision_function(problem.queries), model.objective]


def unpenalized(answer):
    return lambda problem: answer(dataclasses.replace(problem, setting=0.0))


def squared_errors(predicted, y):
    return (predicted - y) ** 2


def log_losses(log_odds, y):
    return -special.log_expit(log_odds[..., 0] * (2 * y - 1))


lasso = partial(regression.elastic_net, 1.0)
sparse_logistic = partial(classification.logistic, 2, 1.0)
mean_loss, rss = fields("mean_loss"), fields("rss")


def regressor(name, fit, answer, shapes, setting=None):
    return Entry(name, fit, answer, response, shapes, setting)


ENTRIES = [
    regressor("ols", call(esl.ols), regression.ols, (TALL, LONG, WIDE)),
    regressor(
        "summary",
        call(ols_summary, outputs=scaled_errors),
        regression.ols_errors,
        (TALL,),
    ),
    regressor(
        "anova",
        call(esl.anova, outputs=fields("sum_of_squares")),
        regression.sequential_squares,
        (TALL,),
    ),
    regressor(
        "by_group",
        call(partial(esl.by_group, esl.ols), outputs=of_each_group, groups=GROUPS),
        partial(regression.by_group, GROUPS),
        ((len(GROUPS), 6),),
    ),
    regressor("Moments.ols", call(streamed_ols), regression.ols, (TALL,)),
    regressor("gram_schmidt", call(esl.gram_schmidt), regression.ols, (TALL,)),
    regressor(
        "ridge", call(esl.ridge, "alpha"), regression.ridge, (TALL, WIDE), ridge_penalty
    ),
    regressor(
        "ridge_path",
        call(esl.ridge_path, "alphas"),
        regression.ridge,
        (TALL, WIDE, (300, 850)),
        ridge_grid,
    ),
    regressor(
        "ridge_cv",
        call(esl.ridge_cv, "alphas", mean_loss),
        regression.ridge_leave_one_out,
        (TALL, WIDE),
        ridge_grid,
    ),
    regressor(
        "ridge_cv:folds",
        call(esl.ridge_cv, "alphas", mean_loss, n_folds=N_FOLDS),
        held_out(regression.ridge, squared_errors),
        ((120, 600),),
        ridge_grid,
    ),
    regressor(
        "lasso", call(esl.lasso, "alpha"), lasso, (TALL, WIDE, LONG), lasso_penalty
    ),
    regressor(
        "elastic_net",
        call(esl.elastic_net, "alpha"),
        partial(regression.elastic_net, 0.5),
        (TALL, (60, 600)),
        lasso_penalty,
    ),
    regressor(
        "lasso_path", call(esl.lasso_path, "alphas"), lasso, (TALL, WIDE), lasso_grid
    ),
    regressor(
        "lasso_cv",
        call(esl.lasso_cv, "alphas", mean_loss, n_folds=N_FOLDS),
        held_out(lasso, squared_errors),
        (TALL, (60, 600)),
        lasso_grid,
    ),
    regressor(
        "lars_path",
        call(at_penalty(esl.lars_path), "alpha"),
        lasso,
        (TALL, (40, 400)),
        lasso_penalty,
    ),
    regressor(
        "forward_stagewise",
        call(at_penalty(esl.forward_stagewise), "alpha", standardize=True),
        regression.forward_stagewise,
        (TALL,),
        partial(lasso_penalty, standardize=True),
    ),
    regressor(
        "bridge",
        call(esl.bridge, "alpha", q=1.5),
        partial(regression.bridge, 1.5),
        (TALL, (40, 400)),
        bridge_penalty,
    ),
    regressor(
        "pcr", call(esl.pcr, n_components=4), partial(regression.pcr, 4), (TALL, WIDE)
    ),
    regressor(
        "pls", call(esl.pls, n_components=4), partial(regression.pls, 4), (TALL, WIDE)
    ),
    regressor(
        "best_subset",
        call(esl.best_subset, outputs=rss, max_size=3),
        partial(regression.best_subset, 3),
        (TALL,),
    ),
    regressor(
        "forward_stepwise",
        call(esl.forward_stepwise, outputs=rss, max_size=6),
        partial(regression.forward_stepwise, 6),
        (TALL, WIDE),
    ),
    regressor(
        "backward_stepwise",
        call(esl.backward_stepwise, outputs=rss),
        regression.backward_stepwise,
        (TALL,),
    ),
    Entry(
        "maximum_likelihood",
        poisson_likelihood,
        regression.poisson,
        counts,
        ((300, 8),),
    ),
    *GENERALIZED,
    *NONLINEAR,
    Entry(
        "logistic",
        call(esl.logistic, outputs=contrasts, n_classes=2),
        unpenalized(sparse_logistic),
        two_classes,
        (TALL, (2000, 30)),
    ),
    Entry(
        "logistic:ridge",
        call(esl.logistic, "alpha", contrasts, n_classes=2),
        partial(classification.logistic, 2, 0.0),
        two_classes,
        (TALL, (60, 600)),
        between(1e-4, 1),
    ),
    Entry(
        "logistic:multinomial",
        call(esl.logistic, "alpha", contrasts, n_classes=3),
        partial(classification.logistic, 3, 0.0),
        three_classes,
        (TALL,),
        between(1e-4, 1),
    ),
    Entry(
        "logistic:lasso",
        call(esl.logistic, "alpha", contrasts, n_classes=2, l1_ratio=1.0),
        sparse_logistic,
        two_classes,
        (TALL, WIDE),
        lasso_penalty,
    ),
    Entry(
        "logistic_path",
        call(esl.logistic_path, "alphas", contrasts, n_classes=3, l1_ratio=0.5),
        partial(classification.logistic, 3, 0.5),
        three_classes,
        (TALL,),
        lasso_grid,
    ),
    Entry(
        "logistic_cv",
        call(esl.logistic_cv, "alphas", mean_loss, n_classes=2, n_folds=N_FOLDS),
        held_out(sparse_logistic, log_losses),
        two_classes,
        (TALL,),
        lasso_grid,
    ),
    Entry(
        "svm",
        call(esl.svm, "C", svm_outputs, n_classes=2),
        classification.svm,
        two_classes,
        ((150, 10), (1000, 10), (40, 120)),
        between(0.01, 10),
        n_outputs=2,
    ),
    Entry(
        "perceptron",
        call(esl.perceptron, outputs=scores, n_classes=2),
        classification.perceptron,
        separable,
        ((100, 5),),
    ),
    Entry(
        "indicator_regression",
        call(esl.indicator_regression, outputs=contrasts, n_classes=3),
        classification.indicator_regression,
        three_classes,
        (TALL,),
    ),
    Entry(
        "lda",
        call(esl.lda, outputs=contrasts, n_classes=3),
        partial(classification.lda, False),
        three_classes,
        (TALL, LONG),
    ),
    Entry(
        "Moments.lda",
        call(streamed_lda, outputs=contrasts),
        partial(classification.lda, False),
        three_classes,
        (TALL, LONG),
    ),
    Entry(
        "lda:shrinkage",
        call(esl.lda, "shrinkage", contrasts, n_classes=3),
        partial(classification.lda, True),
        three_classes,
        (TALL, WIDE),
        between(0.01, 0.9),
    ),
    Entry(
        "qda",
        call(esl.qda, outputs=contrasts, n_classes=3),
        partial(classification.rda, False),
        three_classes,
        ((1000, 8), (4000, 30)),
    ),
    Entry(
        "rda",
        call(esl.rda, "pooling", contrasts, n_classes=3),
        partial(classification.rda, True),
        three_classes,
        (TALL,),
        between(0.05, 0.9),
    ),
    Entry(
        "gaussian_mixture",
        gaussian_mixture,
        partial(classification.mixture, FLOOR),
        clusters,
        ((600, 4),),
    ),
    Entry(
        "mixture_discriminant",
        mixture_discriminant,
        partial(classification.mixture_discriminant, FLOOR),
        clusters,
        ((1000, 3),),
    ),
    Entry(
        "local_regression",
        call(esl.local_regression, "bandwidth", kernel="gaussian"),
        smoothers.local_regression,
        curve,
        ((300, 2),),
        bandwidths(0.5, 2),
    ),
    Entry(
        "local_logistic",
        local_logistic,
        smoothers.local_logistic,
        two_classes,
        ((600, 2),),
        bandwidths(1, 3),
    ),
    Entry(
        "smoothing_spline",
        call(esl.smoothing_spline, "df"),
        smoothers.smoothing_spline,
        curve,
        ((200, 1),),
        between(3, 20),
    ),
]
