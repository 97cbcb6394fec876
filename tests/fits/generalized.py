from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import esljax as esl

from . import Row
from .linear import GRID, with_losses


def with_theta(model, X_new):
    return jax.vmap(model)(X_new) + jnp.log(model.family.theta)


def overdispersed(X, y, **options):
    return esl.glm(X, y * abs(y) ** 2, family="negative_binomial", **options)


def tweedie(X, y, power, **options):
    return esl.glm(X, y, family=esl.families.Tweedie(power), **options)


def grouped(X, y, **options):
    return esl.glm(
        X, y, column_groups=np.arange(np.shape(X)[1]) // 2, l1_ratio=1.0, **options
    )


def with_curves(model, X_new):
    return jax.vmap(model)(X_new) + model.survival(X_new, 4.5)


ROWS = [
    Row("glm", partial(esl.glm, family="poisson"), "positive", {"alpha": 0.02}),
    Row("glm:tweedie", tweedie, "positive", {"alpha": 0.02, "power": 1.5}),
    Row(
        "glm:negative_binomial",
        overdispersed,
        "positive",
        {"alpha": 0.02},
        output=with_theta,
    ),
    Row("glm:groups", grouped, hyper={"alpha": 0.2}),
    Row(
        "glm_path",
        partial(esl.glm_path, family="poisson"),
        "positive",
        {"alphas": GRID},
    ),
    Row(
        "glm_cv",
        partial(esl.glm_cv, family="poisson", l1_ratio=0),
        "positive",
        {"alphas": GRID},
        output=with_losses,
        folds=True,
    ),
    Row(
        "cox",
        esl.cox,
        "survival",
        {"alpha": 0.02},
        output=with_curves,
        parametric=False,
    ),
    Row("cox_path", esl.cox_path, "survival", {"alphas": GRID}, parametric=False),
    Row(
        "cox_cv",
        partial(esl.cox_cv, l1_ratio=0),
        "survival",
        {"alphas": GRID},
        output=with_losses,
        folds=True,
        parametric=False,
    ),
    Row(
        "quantile_regression",
        esl.quantile_regression,
        hyper={"quantile": 0.37, "alpha": 0.013},
        wide=False,
    ),
]
