"""One linear or logistic fit: to a large table, and to a tiny one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose
from sklearn import linear_model

import esljax as esl

from .harness import Race, benchmark, correlated
from .peers import sklearn_logistic


def coef_race(fit, peer, X, y, atol):
    def agree(model, fitted):
        assert_allclose(esl.check(model).coef, fitted.coef_.ravel(), rtol=0, atol=atol)

    ours = functools.partial(fit, jnp.asarray(X), jnp.asarray(y))
    return Race(ours, lambda: peer.fit(X, y), agree)


def regression(rng, n, p):
    X = correlated(rng, n, p)
    return X, X @ rng.normal(size=p) + rng.normal(size=n)


def two_classes(rng, n, p):
    X = correlated(rng, n, p)
    return X, X @ rng.normal(size=p) * 2 / p**0.5 + rng.logistic(size=n) > 0


@benchmark("OLS, 200,000×100", "`LinearRegression`", 4)
def ols(rng):
    peer = linear_model.LinearRegression()
    return coef_race(esl.ols, peer, *regression(rng, 200_000, 100), 1e-10)


def logistic_race(rng, peer):
    return coef_race(esl.logistic, peer, *two_classes(rng, 200_000, 100), 1e-6)


@benchmark("Logistic, 200,000×100", "`newton-cholesky`", 1.5)
def logistic_newton(rng):
    peer = sklearn_logistic(0, solver="newton-cholesky", tol=1e-7)
    return logistic_race(rng, peer)


@benchmark("Logistic, 200,000×100", "`lbfgs`")
def logistic_lbfgs(rng):
    return logistic_race(rng, sklearn_logistic(0, tol=1e-8))


@benchmark("Logistic, 200,000×100", "glum")
def logistic_glum(rng):
    from glum import GeneralizedLinearRegressor

    peer = GeneralizedLinearRegressor(family="binomial", alpha=0, gradient_tol=1e-7)
    return logistic_race(rng, peer)


@benchmark("`ridge_cv`, 2,000×500, 1,000 responses, 20 penalties", "`RidgeCV`", 2)
def ridge_cv(rng):
    X, alphas = correlated(rng, 2000, 500), np.geomspace(0.1, 1e4, 20)
    y = X @ rng.normal(size=(500, 1000)) / 20 + rng.normal(size=(2000, 1000))

    def agree(tuned, fitted):
        assert_allclose(esl.check(tuned).model.coef.T, fitted.coef_, rtol=0, atol=1e-10)

    ours = functools.partial(
        esl.ridge_cv, jnp.asarray(X), jnp.asarray(y), alphas=alphas
    )
    return Race(ours, lambda: linear_model.RidgeCV(alphas).fit(X, y), agree)


@benchmark(
    "`ridge_cv` per target, 12 folds, 600×1,700, 2,000 targets, float32",
    "himalaya's `KernelRidgeCV`",
    1.5,
)
def ridge_cv_per_target(rng):
    from himalaya.kernel_ridge import KernelRidgeCV

    X, alphas = correlated(rng, 600, 1700), np.geomspace(1, 1e6, 20)
    signal = X @ rng.normal(size=(1700, 2000)) * rng.uniform(0, 0.1, 2000)
    X, y = np.float32(X), np.float32(signal + rng.normal(size=signal.shape))
    peer = KernelRidgeCV(alphas, cv=12, fit_intercept=True, warn=False)

    def agree(tuned, fitted):
        # Rounding can turn a near tie between two penalties.
        same = np.isclose(esl.check(tuned).alpha, fitted.best_alphas_, rtol=1e-3)
        assert same.mean() > 0.98, same.mean()
        theirs = fitted.predict(X)[:, same]
        assert_allclose(tuned.predict(X)[:, same], theirs, rtol=0, atol=2e-2)

    ours = functools.partial(
        esl.ridge_cv, *jax.device_put((X, y)), alphas=alphas, folds=12, per_target=True
    )
    return Race(ours, lambda: peer.fit(X, y), agree)


def many_classes_race(n_classes, rng):
    X = correlated(rng, 10_000, 10)
    scores = X @ rng.normal(size=(10, n_classes)) / 2
    y = (scores + rng.gumbel(size=scores.shape)).argmax(axis=1)
    peer = linear_model.LogisticRegression(tol=1e-8, max_iter=10_000)

    def agree(model, fitted):
        assert_allclose(esl.check(model).coef.T, fitted.coef_, rtol=0, atol=1e-3)

    ours = functools.partial(esl.logistic, jnp.asarray(X), y, alpha=1 / len(X))
    return Race(ours, lambda: peer.fit(X, y), agree)


for n_classes, target in [(200, 1), (1000, None)]:
    benchmark(f"Logistic, 10,000×10, {n_classes:,} classes", "`lbfgs`", target)(
        functools.partial(many_classes_race, n_classes)
    )


def tiny_race(fit, peer, data, atol, rng):
    """Many calls, from NumPy arrays, so that the time is mostly overhead."""
    X, y = data(rng, 100, 5)
    return Race(
        lambda: [fit(X, y) for _ in range(200)][-1],
        lambda: [peer.fit(X, y) for _ in range(200)][-1],
        coef_race(fit, peer, X, y, atol).agree,
    )


for name, fit, peer, data, atol in [
    ("ols", esl.ols, linear_model.LinearRegression(), regression, 1e-10),
    ("ridge", esl.ridge, linear_model.Ridge(), regression, 1e-10),
    ("lasso", esl.lasso, linear_model.Lasso(), regression, 1e-3),
    (
        "logistic",
        functools.partial(esl.logistic, alpha=0.01),
        linear_model.LogisticRegression(),
        two_classes,
        1e-2,
    ),
]:
    benchmark(f"200 calls of `{name}`, 100×5", f"`{type(peer).__name__}`", 1)(
        functools.partial(tiny_race, fit, peer, data, atol)
    )
