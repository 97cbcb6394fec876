"""Thousands of small linear and logistic fits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose
from sklearn import linear_model

import esljax as esl

from .harness import Race, benchmark, correlated

LOOP_SHARE = 0.1


def loop_race(ours, fit_member, count, atol):
    """Our whole batch against a scikit-learn loop over its first members."""
    looped = int(count * LOOP_SHARE)

    def agree(models, coefs):
        assert_allclose(esl.check(models).coef[:looped], coefs, rtol=0, atol=atol)

    return Race(
        ours,
        lambda: [fit_member(i).coef_.ravel() for i in range(looped)],
        agree,
        LOOP_SHARE,
    )


def ridge_batch(rng, count=10_000, n=200, placed=jnp.asarray):
    X = correlated(rng, count, n, 10)
    y = X @ rng.normal(size=10) + rng.normal(size=X.shape[:2])
    return X, y, functools.partial(esl.batched(esl.ridge), placed(X), placed(y))


@benchmark("10,000 ridge fits, 200×10", "`Ridge` loop", 120)
def ridge_loop(rng, **batch):
    X, y, ours = ridge_batch(rng, **batch)
    return loop_race(
        ours, lambda i: linear_model.Ridge().fit(X[i], y[i]), len(X), 1e-10
    )


@benchmark("9,973 ridge fits, 203×10, from NumPy's arrays", "`Ridge` loop")
def ridge_from_host(rng):
    """Neither size divides into even chunks, and the data must first be copied."""
    return ridge_loop(rng, count=9973, n=203, placed=np.asarray)


@benchmark("10,000 ridge fits, 200×10", "NumPy, batched normal equations", 1.5)
def ridge_numpy(rng):
    X, y, ours = ridge_batch(rng)

    def normal_equations():
        Z, response = X - X.mean(axis=1, keepdims=True), y[..., None]
        return np.linalg.solve(Z.mT @ Z + np.eye(10), Z.mT @ response)[..., 0]

    def agree(models, coefs):
        assert_allclose(esl.check(models).coef, coefs, rtol=0, atol=1e-10)

    return Race(ours, normal_equations, agree)


@benchmark("2,000 logistic fits, 500×10", "`newton-cholesky` loop", 30)
def logistic_batch(rng):
    X = correlated(rng, 2000, 500, 10)
    y = X @ rng.normal(size=10) / 2 + rng.logistic(size=X.shape[:2]) > 0
    fits = jax.vmap(functools.partial(esl.logistic, alpha=1 / 500))
    peer = functools.partial(linear_model.LogisticRegression, solver="newton-cholesky")
    ours = functools.partial(fits, jnp.asarray(X), jnp.asarray(y))
    # The peer keeps its default tolerance, which is far looser than ours.
    return loop_race(ours, lambda i: peer().fit(X[i], y[i]), len(X), 5e-3)


@benchmark("5,000 reweighted OLS fits, 1,000×20", "`LinearRegression` loop", 80)
def reweighted_ols(rng):
    X = correlated(rng, 1000, 20)
    y = X @ rng.normal(size=20) + rng.normal(size=1000)
    weights = rng.poisson(size=(5000, 1000)).astype(float)
    fits = jax.vmap(functools.partial(esl.ols, jnp.asarray(X), jnp.asarray(y)))
    ours = functools.partial(fits, sample_weight=jnp.asarray(weights))

    def fit_member(i):
        return linear_model.LinearRegression().fit(X, y, sample_weight=weights[i])

    return loop_race(ours, fit_member, len(weights), 1e-10)


@benchmark("`vmap` of 256 lassos, 40×300, one of them hard", "Our own Python loop", 1)
def uneven_lassos(rng):
    X = correlated(rng, 256, 40, 300)
    y = X[..., :5].sum(axis=-1) + rng.normal(size=X.shape[:2])
    # The hard one nearly interpolates.
    alphas = np.where(np.arange(len(X)) == 100, 1e-4, 0.5)

    def fit(X, y, alpha):
        return esl.lasso(X, y, alpha=alpha)

    def agree(models, each):
        coefs = [model.coef for model in each]
        assert_allclose(esl.check(models).coef, coefs, rtol=0, atol=1e-7)

    ours = functools.partial(jax.vmap(fit), *map(jnp.asarray, (X, y, alphas)))
    return Race(ours, lambda: [*map(fit, X, y, alphas)], agree)
