"""The entries for `glm`, `cox` and `quantile_regression`."""

import dataclasses
from functools import partial

import jax.numpy as jnp
import numpy as np
from scipy import special

import esljax as esl

from .answers import centered, generalized, regression
from .calls import N_FOLDS, TALL, call, fields, held_out, lasso_grid, lasso_penalty
from .problems import counts, overdispersed, response, survival, two_classes
from .trial import Entry

mean_loss, QUANTILE, GROUP = fields("mean_loss"), 0.8, 3


def linear_predictor(model, problem):
    """At the queries, where the mean itself could overflow."""
    models = getattr(model, "models", model)
    deviations = problem.queries - models.center[..., None, :]
    return [models.level[..., None] + (deviations @ models.coef[..., None])[..., 0]]


def of_family(family):
    return call(esl.glm, outputs=linear_predictor, family=family)


def exposures(problem):
    return np.sin(np.arange(len(problem.X)))


def poisson(fit, setting=None, offset=None, **options):
    def run(problem):
        rows = {"offset": offset and offset(problem), "family": "poisson"}
        return call(fit, setting, linear_predictor, **rows, **options)(problem)

    return run


def poisson_deviances(log_mean, y):
    return 2 * special.kl_div(y, np.exp(log_mean))


def huber(X, y, delta, **options):
    return esl.glm(X, y, family=esl.families.Huber(delta), **options)


def group_lasso(X, y, **options):
    return esl.glm(
        X, y, l1_ratio=1.0, column_groups=np.arange(X.shape[1]) // GROUP, **options
    )


def check_loss(model, problem):
    residual = problem.y - model.predict(problem.X)
    return [problem.share @ jnp.maximum(QUANTILE * residual, (QUANTILE - 1) * residual)]


def cox_grid(_, problem):
    X, _, y, share = centered(problem)
    return np.abs(
        (share * y[:, 0].argsort().argsort() / len(y)) @ X
    ).max() * np.logspace(0.5, -2, 6)


def cox_held_out(problem):
    total, deviance = 0, partial(generalized.partial_deviance, y=problem.y)
    for fold in range(N_FOLDS):
        weight = problem.weight * (np.arange(len(problem.X)) % N_FOLDS != fold)
        (eta,) = generalized.cox(
            1.0, dataclasses.replace(problem, weight=weight, queries=problem.X)
        )
        total += deviance(eta, weight=problem.weight) - deviance(eta, weight=weight)
    return [total / problem.weight.sum()]


GENERALIZED = [
    Entry("glm", poisson(esl.glm), regression.poisson, counts, (TALL, (2000, 30))),
    Entry(
        "glm:lasso",
        poisson(esl.glm, "alpha", exposures, l1_ratio=1.0),
        partial(regression.penalized_poisson, 1.0, exposures),
        counts,
        (TALL, (60, 600)),
        lasso_penalty,
    ),
    Entry(
        "glm_path",
        poisson(esl.glm_path, "alphas", exposures, l1_ratio=0.5),
        partial(regression.penalized_poisson, 0.5, exposures),
        counts,
        (TALL,),
        lasso_grid,
    ),
    Entry(
        "glm_cv",
        call(esl.glm_cv, "alphas", mean_loss, family="poisson", n_folds=N_FOLDS),
        held_out(
            partial(regression.penalized_poisson, 1.0, lambda p: 0 * p.weight),
            poisson_deviances,
        ),
        # The deviance has no derivative in a count of zero.
        lambda rng, X: counts(rng, X) + 0.5,
        (TALL,),
        lasso_grid,
    ),
    Entry(
        "glm:tweedie",
        of_family(esl.families.Tweedie(1.5)),
        generalized.tweedie,
        overdispersed,
        (TALL,),
    ),
    Entry(
        "glm:probit",
        of_family(esl.families.Binomial("probit")),
        generalized.probit,
        two_classes,
        (TALL,),
    ),
    Entry(
        "glm:negative_binomial",
        of_family("negative_binomial"),
        generalized.negative_binomial,
        overdispersed,
        ((300, 8),),
    ),
    Entry(
        "glm:huber",
        call(huber, "delta"),
        generalized.huber,
        response,
        (TALL,),
        lambda rng, problem: problem.y.std() * 10 ** rng.uniform(-1, 0.3),
    ),
    Entry(
        "glm:groups",
        call(group_lasso, "alpha"),
        partial(generalized.group_lasso, GROUP),
        response,
        (TALL, (40, 300)),
        lasso_penalty,
    ),
    Entry(
        "cox",
        call(esl.cox, ties="breslow"),
        partial(generalized.cox, None),
        survival,
        (TALL,),
    ),
    Entry(
        "cox_path",
        call(esl.cox_path, "alphas", ties="breslow"),
        partial(generalized.cox, 1.0),
        survival,
        (TALL,),
        cox_grid,
    ),
    Entry(
        "cox_cv",
        call(esl.cox_cv, "alphas", mean_loss, ties="breslow", n_folds=N_FOLDS),
        cox_held_out,
        survival,
        ((150, 6),),
        cox_grid,
    ),
    Entry(
        "quantile_regression",
        call(esl.quantile_regression, outputs=check_loss, quantile=QUANTILE),
        partial(generalized.quantile, QUANTILE),
        response,
        (TALL, (1000, 20)),
    ),
]
