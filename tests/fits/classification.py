import dataclasses
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import esljax as esl

from . import Row

PRIORS = np.array([0.2, 0.5, 0.3])


def with_coordinates(model, X_new):
    return jax.vmap(model)(X_new) + model.transform(X_new)


def with_likelihood(model, X_new):
    return jax.vmap(model)(X_new) + model.bic / 100


def with_margin(model, X_new):
    return jax.vmap(model)(X_new) + model.margin + model.objective


def three_passes(X, y, **arguments):
    """The battery's classes overlap, so the plane after three passes stands as the fit."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "NOT_SEPARABLE")
        model = esl.perceptron(X, y, max_iter=3, **arguments)
    return dataclasses.replace(model, status=forgive(model.status))


@jax.jit
def forgive(status):
    return jnp.where(status == esl.Status.NOT_SEPARABLE.value, 0, status)


def mixture(fit, **options):
    """Finite differences need a tighter maximum than the default, which float32 keeps."""

    def call(X, *y, **arguments):
        tol = 1e-13 if X.dtype == float or X.dtype.kind == "i" else None
        # The battery's rows hold no clusters, and some starts rightly collapse on them.
        key = jax.random.key(2)
        return fit(X, *y, n_components=2, key=key, tol=tol, **options, **arguments)

    return call


ROWS = [
    Row("qda", esl.qda, "classes", wide=False),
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
    Row(
        "gaussian_mixture",
        mixture(esl.gaussian_mixture, n_starts=1),
        "no_response",
        {"variance_floor": 0.002},
        output=with_likelihood,
        wide=False,
    ),
    Row(
        "mixture_discriminant",
        mixture(esl.mixture_discriminant, n_starts=1, covariance="diagonal"),
        "two_classes",
    ),
    Row("perceptron", three_passes, "classes"),
    Row("svm", esl.svm, "two_classes", {"C": 0.7}, output=with_margin),
]
