from functools import partial

import esljax as esl

from . import Row


def with_loo_error(model, X_new):
    return model.predict(X_new) + model.loo_error().sum()


def vote_shares(model, X_new):
    return model.predict_proba(X_new)


ROWS = [
    Row(
        "knn_regression",
        partial(esl.knn_regression, k=4),
        "responses",
        output=with_loo_error,
        parametric=False,
    ),
    Row(
        "knn_classifier",
        partial(esl.knn_classifier, k=23),
        "classes",
        output=vote_shares,
        parametric=False,
    ),
]
