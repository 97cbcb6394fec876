"""Batches of linear and logistic fits, and lasso paths."""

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


@benchmark("10,000 ridge fits, 200×10", "`Ridge` loop", 50)
def ridge_batch(rng):
    X = correlated(rng, 10_000, 200, 10)
    y = X @ rng.normal(size=10) + rng.normal(size=X.shape[:2])
    ours = functools.partial(jax.vmap(esl.ridge), jnp.asarray(X), jnp.asarray(y))
    return loop_race(
        ours, lambda i: linear_model.Ridge().fit(X[i], y[i]), len(X), 1e-10
    )


@benchmark("2,000 logistic fits, 500×10", "`newton-cholesky` loop", 10)
def logistic_batch(rng):
    X = correlated(rng, 2000, 500, 10)
    y = X @ rng.normal(size=10) / 2 + rng.logistic(size=X.shape[:2]) > 0
    fits = jax.vmap(functools.partial(esl.logistic, alpha=1 / 500))
    peer = functools.partial(
        linear_model.LogisticRegression, C=1, solver="newton-cholesky"
    )
    ours = functools.partial(fits, jnp.asarray(X), jnp.asarray(y))
    # The peer keeps its default tolerance, which is far looser than ours.
    return loop_race(ours, lambda i: peer().fit(X[i], y[i]), len(X), 5e-3)


@benchmark("5,000 reweighted OLS fits, 1,000×20", "`LinearRegression` loop", 20)
def reweighted_ols(rng):
    X = correlated(rng, 1000, 20)
    y = X @ rng.normal(size=20) + rng.normal(size=1000)
    weights = rng.poisson(size=(5000, 1000)).astype(float)
    fits = jax.vmap(functools.partial(esl.ols, jnp.asarray(X), jnp.asarray(y)))
    ours = functools.partial(fits, sample_weight=jnp.asarray(weights))

    def fit_member(i):
        return linear_model.LinearRegression().fit(X, y, sample_weight=weights[i])

    return loop_race(ours, fit_member, len(weights), 1e-10)


def duality_gaps(X, y, alphas, coefs):
    """Of the lasso on centred data, for `coefs` of shape (steps, p)."""
    n, residuals = len(y), y - coefs @ X.T
    primal = (residuals**2).sum(axis=1) / (2 * n) + alphas * np.abs(coefs).sum(axis=1)
    feasible = np.minimum(1, n * alphas / np.abs(residuals @ X).max(axis=1))
    dual = feasible[:, None] * residuals
    return primal - (dual @ y - (dual**2).sum(axis=1) / 2) / n


def lasso_path_race(rng, n, p, ratio):
    X = correlated(rng, n, p)
    y = X[:, rng.choice(p, 20, replace=False)] @ rng.normal(size=20) + rng.normal(
        size=n
    )
    # The peer fits no intercept and wants columns contiguous; neither is timed.
    X, y = np.asfortranarray(X - X.mean(axis=0)), y - y.mean()
    alphas = np.abs(y @ X).max() / n * np.geomspace(1, ratio, 100)

    def agree(path, coefs):
        ours, peers = (
            duality_gaps(X, y, alphas, np.asarray(c)).max()
            for c in (esl.check(path).coef, coefs)
        )
        assert ours <= peers, (ours, peers)
        return f"worst gap {ours:.0e} against {peers:.0e}"

    return Race(
        functools.partial(
            esl.lasso_path, jnp.asarray(X), jnp.asarray(y), alphas=alphas
        ),
        lambda: (
            linear_model.lasso_path(X, y, alphas=alphas, tol=1e-6, max_iter=100_000)[
                1
            ].T
        ),
        agree,
    )


@benchmark("Lasso path, 5,000×500", "`lasso_path`", 0.5)
def tall_lasso_path(rng):
    return lasso_path_race(rng, 5000, 500, 1e-3)


@benchmark("Lasso path, 200×10,000", "`lasso_path`", 4)
def wide_lasso_path(rng):
    return lasso_path_race(rng, 200, 10_000, 1e-2)
