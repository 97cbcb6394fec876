"""Discriminant analysis, the support vector classifier and a Gaussian mixture."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose
from sklearn import discriminant_analysis, mixture
from sklearn.svm import SVC

import esljax as esl

from .harness import Race, benchmark, correlated


def gaussian_classes(rng, n, p, count, distance):
    y = rng.integers(count, size=n)
    return correlated(rng, n, p) + distance * rng.normal(size=(count, p))[y], y


def discriminant_race(rng, fit, peer):
    X, y = gaussian_classes(rng, 200_000, 100, 10, 0.1)

    def agree(model, fitted):
        # The peer's divisors are n and n_k, which moves probabilities a little.
        ours = esl.check(model).predict_proba(X[:2000])
        assert_allclose(ours, fitted.predict_proba(X[:2000]), rtol=0, atol=2e-4)

    return Race(
        functools.partial(fit, jnp.asarray(X), y), lambda: peer.fit(X, y), agree
    )


@benchmark("LDA, 200,000×100, 10 classes", "`LinearDiscriminantAnalysis`, lsqr", 2)
def lda(rng):
    peer = discriminant_analysis.LinearDiscriminantAnalysis(solver="lsqr")
    return discriminant_race(rng, esl.lda, peer)


@benchmark("QDA, 200,000×100, 10 classes", "`QuadraticDiscriminantAnalysis`, eigen", 1)
def qda(rng):
    peer = discriminant_analysis.QuadraticDiscriminantAnalysis(solver="eigen")
    return discriminant_race(rng, esl.qda, peer)


@benchmark("Linear SVM, 20,000×50", '`SVC(kernel="linear")`', 1)
def svm(rng, n=20_000):
    X = correlated(rng, n, 50)
    y = X @ rng.normal(size=50) + rng.logistic(size=n) > 0

    def objective(coef, intercept):
        coef, intercept = np.ravel(coef), np.ravel(intercept)
        margins = np.where(y, 1, -1) * (X @ coef + intercept)
        return coef @ coef / 2 + np.maximum(1 - margins, 0).sum()

    def agree(model, fitted):
        ours = objective(esl.check(model).coef, model.intercept)
        peers = objective(fitted.coef_, fitted.intercept_)
        assert peers * (1 - 1e-3) <= ours <= peers, (ours, peers)
        return f"objective {ours:.4f} against {peers:.4f}"

    ours = functools.partial(esl.svm, jnp.asarray(X), y)
    return Race(ours, lambda: SVC(kernel="linear").fit(X, y), agree)


@benchmark("Mixture of 5 Gaussians, 50,000×10, 50 EM steps", "`GaussianMixture`")
def gaussian_mixture(rng):
    X, _ = gaussian_classes(rng, 50_000, 10, 5, 0.5)

    def quietly(fit, *args, **kwargs):
        # Both sides stop at their step limit, and say so.
        with warnings.catch_warnings(action="ignore"):
            return fit(*args, **kwargs)

    fit = functools.partial(
        quietly, esl.gaussian_mixture, jnp.asarray(X), 5, tol=0, variance_floor=1e-12
    )
    start = fit(key=jax.random.key(0), n_starts=1, max_iter=1)
    peer = mixture.GaussianMixture(
        5,
        tol=0,
        reg_covar=0,
        max_iter=50,
        init_params="random_from_data",
        weights_init=np.asarray(start.weights),
        means_init=np.asarray(start.means),
        precisions_init=np.linalg.inv(start.covariances),
    )

    def agree(model, fitted):
        assert model.n_iter == fitted.n_iter_
        assert_allclose(model.means, fitted.means_, rtol=0, atol=1e-8)

    return Race(
        lambda: fit(init=start, max_iter=50), lambda: quietly(peer.fit, X), agree
    )
