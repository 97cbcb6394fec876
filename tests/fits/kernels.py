from functools import partial

import numpy as np

import esljax as esl

from . import Row

LOCAL = {"wide": False, "parametric": False}


def predictions(model, X_new):
    return model.predict(X_new)


def log_probabilities(model, X_new):
    return model.predict_log_proba(X_new)


def log_densities(model, X_new):
    return model.log_density(X_new)


def with_curve(tuned, X_new):
    return tuned.predict(X_new) + tuned.mean_loss.sum()


ROWS = [
    Row(
        "nadaraya_watson",
        partial(esl.nadaraya_watson, kernel="epanechnikov"),
        "responses",
        {"span": 0.6},
        output=predictions,
        **LOCAL,
    ),
    Row(
        "local_regression",
        partial(esl.local_regression, degree=2),
        hyper={"bandwidth": np.array([2.5, 3.0])},
        output=predictions,
        columns=2,
        **LOCAL,
    ),
    Row(
        "select_bandwidth",
        partial(esl.select_bandwidth, criterion="gcv", degree=0, kernel="gaussian"),
        hyper={"bandwidths": np.array([0.6, 5.0])},
        columns=2,
        output=with_curve,
        **LOCAL,
    ),
    Row(
        "local_logistic",
        partial(esl.local_logistic, kernel="gaussian"),
        "classes",
        {"bandwidth": 1.5, "alpha": 0.01},
        output=log_probabilities,
        columns=2,
        **LOCAL,
    ),
    Row(
        "kernel_density",
        esl.kernel_density,
        "no_response",
        output=log_densities,
        **LOCAL,
    ),
    Row(
        "kernel_density_classifier",
        partial(esl.kernel_density_classifier, naive=True),
        "classes",
        {"bandwidth": 0.7},
        output=log_probabilities,
        columns=2,
        **LOCAL,
    ),
]
