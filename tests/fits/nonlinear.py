"""Additive models, kernel machines, components and clusters."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import esljax as esl

from . import Row

WIDTHS = np.array([1.0, 2.0, 1.5])


def closely_solved_svm(X, y, **options):
    """Finite differences would magnify what the default tolerance leaves in float64."""
    narrow = str(getattr(X, "dtype", "")) in ("float32", "float16", "bfloat16")
    double = jax.config.jax_enable_x64 and not narrow
    return esl.kernel_svm(X, y, tol=1e-9 if double else None, **options)


def with_terms(model, X_new):
    return model.predict(X_new) + model.std_error(X_new) + model.df


def additive(X, y, **options):
    return esl.gam(X, y, smooth=[0, 1], n_knots=5, **options)


def with_measures(model, X_new):
    measures = model.loo_error + model.log_likelihood / 50 + model.df / 10
    return model.predict(X_new) + model.std_error(X_new) + measures


def with_objective(model, X_new):
    return jax.vmap(model)(X_new) + model.objective.sum() / 50


def with_variances(step, X_new):
    return step.transform(X_new) + step.variances + step.total_variance


def with_inertia(model, X_new):
    return model.transform(X_new) + jnp.log1p(model.inertia)


ROWS = [
    Row("gam", additive, "positive", output=with_terms, wide=False),
    Row(
        "gam:poisson",
        partial(additive, family="poisson"),
        "positive",
        output=with_terms,
        wide=False,
    ),
    Row(
        "gam:surface",
        partial(esl.gam, smooth=[(0, 2)], n_knots=3),
        hyper={"alpha": np.array([0.5, 4.0])},
        output=with_terms,
        wide=False,
    ),
    Row(
        "kernel_ridge",
        esl.kernel_ridge,
        hyper={"alpha": 0.7, "bandwidth": WIDTHS},
        output=with_measures,
        wide=False,
        parametric=False,
        exact_kernel=True,
    ),
    Row(
        "kernel_ridge:centers",
        partial(esl.kernel_ridge, kernel="laplacian", n_centers=8),
        "responses",
        {"alpha": np.array([0.7, 2.0])},
        output=with_measures,
    ),
    Row(
        "kernel_svm",
        closely_solved_svm,
        "two_classes",
        {"C": 2.0, "bandwidth": 1.5},
        output=with_objective,
        parametric=False,
        exact_kernel=True,
    ),
    Row(
        "kernel_svm:centers",
        partial(esl.kernel_svm, n_centers=8),
        "classes",
        {"C": 2.0, "bandwidth": 1.5},
        output=with_objective,
    ),
    Row("pca", partial(esl.pca, n_components=2), "no_response", output=with_variances),
    Row(
        "kmeans",
        partial(esl.kmeans, n_clusters=3, key=jax.random.key(0), n_starts=2),
        "no_response",
        output=with_inertia,
    ),
]
