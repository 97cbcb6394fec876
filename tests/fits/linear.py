from functools import partial

import jax
import numpy as np

import esljax as esl

from . import Row

GRID = np.array([0.2, 0.05, 0.01])
FACTOR = np.array([0.5, 1.0, 2.0])


def with_df(model, X_new):
    return jax.vmap(model)(X_new) + model.df.sum()


def with_losses(tuned, X_new):
    return jax.vmap(tuned)(X_new) + tuned.mean_loss.sum() + tuned.std_error.sum()


def log_probabilities(path, X_new):
    # Under an L1 term, scores whose intercepts sum to zero depend on the origin.
    return path.predict_log_proba(X_new)


ROWS = [
    Row("ols", esl.ols, "responses"),
    Row(
        "ridge",
        esl.ridge,
        hyper={"alpha": 3.0, "penalty_factor": FACTOR},
        output=with_df,
    ),
    Row(
        "ridge_path",
        partial(esl.ridge_path, standardize=True),
        hyper={"alphas": 100 * GRID},
        output=with_df,
    ),
    Row("ridge_cv", esl.ridge_cv, hyper={"alphas": 100 * GRID}, output=with_losses),
    Row("lasso", esl.lasso, hyper={"alpha": 0.2, "penalty_factor": FACTOR}),
    Row(
        "elastic_net",
        partial(esl.elastic_net, standardize=True),
        "responses",
        {"alpha": np.array([0.2, 0.05]), "l1_ratio": 0.6},
    ),
    Row(
        "lasso_path",
        partial(esl.lasso_path, n_alphas=4),
        hyper={"alpha_min_ratio": 0.02},
    ),
    Row(
        "lasso_cv", esl.lasso_cv, hyper={"alphas": GRID}, output=with_losses, folds=True
    ),
    Row(
        "logistic",
        esl.logistic,
        "two_classes",
        {"alpha": 0.02, "penalty_factor": FACTOR},
    ),
    Row(
        "logistic_path",
        esl.logistic_path,
        "classes",
        {"alphas": GRID / 3, "l1_ratio": 0.6},
        output=log_probabilities,
    ),
    Row(
        "logistic_cv",
        partial(esl.logistic_cv, l1_ratio=0),
        "two_classes",
        {"alphas": GRID},
        output=with_losses,
        folds=True,
    ),
]
