from functools import partial

import jax
import numpy as np

import esljax as esl

from . import Row


def with_criteria(path, X_new):
    return jax.vmap(path)(X_new) + (path.rss + path.cp + path.bic) / 50


def with_factors(model, X_new):
    return jax.vmap(model)(X_new) + model.gamma[1:].sum() + model.R[1:].sum() / 10


def with_knots(path, X_new):
    between = jax.vmap(path.at(0.1))(X_new)[:, None]
    return jax.vmap(path)(X_new) + between + path.alphas + path.rss / 50


ROWS = [
    Row(
        "lars_path",
        partial(esl.lars_path, max_steps=6),
        hyper={"penalty_factor": np.array([0.5, 1.0, 2.0])},
        output=with_knots,
    ),
    Row("forward_stagewise", partial(esl.forward_stagewise, max_steps=6)),
    Row("bridge", esl.bridge, hyper={"alpha": 0.1, "q": 0.7}),
    Row("best_subset", esl.best_subset, output=with_criteria, wide=False),
    Row("forward_stepwise", esl.forward_stepwise, output=with_criteria),
    Row("backward_stepwise", esl.backward_stepwise, wide=False),
    Row("pcr", partial(esl.pcr, n_components=2, standardize=True), "responses"),
    Row("pls", partial(esl.pls, n_components=2)),
    Row(
        "gram_schmidt",
        esl.gram_schmidt,
        output=with_factors,
        wide=False,
        parametric=False,
    ),
]
