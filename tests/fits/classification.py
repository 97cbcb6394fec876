from functools import partial

import jax
import numpy as np

import esljax as esl

from . import Row

PRIORS = np.array([0.2, 0.5, 0.3])


def with_coordinates(model, X_new):
    return jax.vmap(model)(X_new) + model.transform(X_new)


ROWS = [
    Row("indicator_regression", esl.indicator_regression, "classes"),
    Row(
        "lda",
        partial(esl.lda, n_components=1),
        "classes",
        {"shrinkage": 0.2, "priors": PRIORS},
        output=with_coordinates,
    ),
    # qda is this fit at pooling=0, and runs the same program.
    Row("rda", esl.rda, "classes", {"pooling": 0.3, "shrinkage": 0.2}, wide=False),
    Row("naive_bayes", esl.naive_bayes, "two_classes"),
]
