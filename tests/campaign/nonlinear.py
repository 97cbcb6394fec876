"""The entries for additive models, kernel machines, components and clusters."""

import dataclasses
from functools import partial

import jax.numpy as jnp
import numpy as np

import esljax as esl

from .answers import classification, nonlinear
from .calls import TALL, WIDE, bandwidths, between, call, scores
from .problems import response, rounded, standardized, two_classes
from .trial import Entry

SMOOTH, KNOTS, ALPHA, COMPONENTS, CLUSTERS = (5, 6), 8, 0.1, 4, 4


def bent(rng, X):
    """A wave in one smooth column and a line, or nothing, in the other."""
    Z = standardized(X)
    return (
        np.sin(rng.uniform(1, 3) * Z[:, 6])
        + np.tanh(Z[:, 0]) / 2
        + rng.integers(2) * np.clip(Z[:, 5], -9, 9) / 4
    )


def curves(rng, X):
    noisy = bent(rng, X) + 10 ** rng.uniform(-1.5, 0) * rng.normal(size=len(X))
    return rounded(noisy * 10 ** rng.uniform(-1, 3))


def curved_counts(rng, X):
    return 1.0 * rng.poisson(np.exp(rng.uniform(0, 4) + bent(rng, X)))


def additive(family, outcome):
    options = {"family": family, "smooth": SMOOTH, "n_knots": KNOTS}
    link = jnp.log if family == "poisson" else jnp.asarray
    fit = call(
        esl.gam, outputs=lambda model, p: [link(model.predict(p.queries))], **options
    )
    answer = partial(nonlinear.additive, family, SMOOTH, KNOTS)
    return Entry(
        f"gam:{family}", fit, answer, outcome, ((300, 7), (2000, 7)), counts_ties=SMOOTH
    )


def kernel_svm_answer(problem):
    """The linear machine, on features whose products are the kernel."""
    rows = np.vstack([problem.X, problem.queries])
    values, vectors = np.linalg.eigh(
        nonlinear.gaussian_kernel(rows, rows, widths(problem))
    )
    features = (vectors * np.sqrt(np.maximum(values, 0)))[:, values > 1e-13]
    X, queries = np.split(features, [len(problem.X)])
    return classification.svm(dataclasses.replace(problem, X=X, queries=queries))[:1]


def widths(problem):
    spread = problem.queries.std(axis=0)
    return 1.5 * spread + (spread == 0)


def kernel_svm(problem):
    fit = call(esl.kernel_svm, "C", scores, n_classes=2, bandwidth=widths(problem))
    return fit(problem)


def pca(problem):
    step = esl.pca(problem.X, COMPONENTS, sample_weight=problem.weight)
    return step.status, [
        step.variances,
        step.transform(problem.queries) @ step.loadings.T,
    ]


def kmeans(problem):
    start = problem.X[:CLUSTERS]
    model = esl.kmeans(problem.X, CLUSTERS, init=start, sample_weight=problem.weight)
    return model.status, [model.transform(problem.queries)]


NONLINEAR = [
    additive("gaussian", curves),
    additive("poisson", curved_counts),
    Entry(
        "kernel_ridge",
        call(esl.kernel_ridge, "bandwidth", alpha=ALPHA),
        partial(nonlinear.kernel_ridge, ALPHA),
        response,
        ((300, 2), (600, 12)),
        bandwidths(0.3, 10),
    ),
    Entry(
        "kernel_svm",
        kernel_svm,
        kernel_svm_answer,
        two_classes,
        ((100, 2), (120, 6)),
        between(0.1, 100),
    ),
    Entry(
        "pca",
        pca,
        partial(nonlinear.components, COMPONENTS),
        response,
        (TALL, WIDE),
        n_outputs=2,
    ),
    Entry(
        "kmeans",
        kmeans,
        partial(nonlinear.lloyd, CLUSTERS),
        response,
        (TALL, (2000, 3)),
    ),
]
