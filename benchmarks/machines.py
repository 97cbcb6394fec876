"""Kernel ridge regression and the kernel SVM."""

import functools

import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVC

import esljax as esl

from .harness import Race, benchmark, correlated

BANDWIDTH = 10**0.5
GAMMA = 1 / (2 * BANDWIDTH**2)


def curved(rng, n, p):
    X = correlated(rng, n, p)
    return X, np.sin(X[:, 0]) + X[:, 1] * X[:, 2] + rng.normal(size=n) / 2


@benchmark("`kernel_ridge`, 5,000×20", "`KernelRidge`", 1)
def kernel_ridge(rng):
    X, y = curved(rng, 5000, 20)
    fit = functools.partial(esl.kernel_ridge, bandwidth=BANDWIDTH, fit_intercept=False)

    def agree(model, peer):
        assert_allclose(esl.check(model).dual, peer.dual_coef_, atol=1e-9)

    ours = functools.partial(fit, jnp.asarray(X), jnp.asarray(y))
    return Race(ours, lambda: KernelRidge(kernel="rbf", gamma=GAMMA).fit(X, y), agree)


@benchmark("`kernel_svm`, 5,000×20", "`SVC`", 0.5)
def kernel_svm(rng):
    X, y = curved(rng, 5000, 20)
    labels = y > np.median(y)

    def objective(rows, dual, intercept):
        scores = rbf_kernel(X, X[rows], gamma=GAMMA) @ dual
        hinge = np.maximum(1 - np.where(labels, 1, -1) * (scores + intercept), 0)
        return scores[rows] @ dual / 2 + hinge.sum()

    def agree(model, peer):
        ours = objective(
            slice(None), np.asarray(esl.check(model).dual), float(model.intercept)
        )
        theirs = objective(peer.support_, peer.dual_coef_[0], peer.intercept_[0])
        assert ours <= theirs
        return f"objective {ours:.4f} against {theirs:.4f}"

    ours = functools.partial(
        esl.kernel_svm, jnp.asarray(X), labels, bandwidth=BANDWIDTH
    )
    return Race(ours, lambda: SVC(gamma=GAMMA).fit(X, labels), agree)
