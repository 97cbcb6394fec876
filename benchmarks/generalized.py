"""Poisson, Tweedie and Cox fits, and the group lasso."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose
from scipy.special import kl_div
from sklearn import linear_model

import esljax as esl

from .batches import loop_race
from .harness import Race, benchmark, correlated
from .outside import outside
from .paths import grid, outside_race, sparse_problem
from .single import coef_race

GROUP = 10


@benchmark("2,000 Poisson fits, 500×10", "`PoissonRegressor` loop", 25)
def poisson_batch(rng):
    X = correlated(rng, 2000, 500, 10)
    y = 1.0 * rng.poisson(np.exp(1 + X @ rng.normal(size=10) / 6))
    fits = jax.vmap(functools.partial(esl.glm, family="poisson"))
    peer = functools.partial(
        linear_model.PoissonRegressor, alpha=0, solver="newton-cholesky"
    )
    ours = functools.partial(fits, jnp.asarray(X), jnp.asarray(y))
    return loop_race(ours, lambda i: peer().fit(X[i], y[i]), len(X), 1e-3)


def large_race(power, by_glum, rng):
    X = correlated(rng, 200_000, 100)
    y = 1.0 * rng.poisson(np.exp(X @ rng.normal(size=100) / 20))
    family = "poisson" if power == 1 else esl.families.Tweedie(power)
    y = y if power == 1 else rng.gamma(2 * y) / 2
    peer = linear_model.TweedieRegressor(
        power=power, alpha=0, solver="newton-cholesky", tol=1e-7
    )
    if power == 1:
        peer = linear_model.PoissonRegressor(
            alpha=0, solver="newton-cholesky", tol=1e-7
        )
    if by_glum:
        from glum import GeneralizedLinearRegressor, TweedieDistribution

        theirs = TweedieDistribution(power)
        peer = GeneralizedLinearRegressor(
            family=theirs, link="log", alpha=0, gradient_tol=1e-7
        )
    return coef_race(functools.partial(esl.glm, family=family), peer, X, y, 1e-6)


for name, power in [("Poisson", 1), ("Tweedie", 1.5)]:
    for peer in ("`newton-cholesky`", "glum"):
        benchmark(f"{name}, 200,000×100", peer, 1.5)(
            functools.partial(large_race, power, peer == "glum")
        )


def poisson_gap(X, y, alphas, intercepts, coefs):
    means = np.exp(intercepts[:, None] + coefs @ X.T)
    primal = kl_div(y, means).mean(axis=1) + alphas * np.abs(coefs).sum(axis=1)
    means *= y.mean() / means.mean(axis=1, keepdims=True)
    feasible = np.minimum(1, len(y) * alphas / np.abs((y - means) @ X).max(axis=1))
    nearer = y - feasible[:, None] * (y - means)
    dual = (kl_div(y, 1) - kl_div(nearer, 1)).mean(axis=1)
    return (primal - dual).max() / kl_div(y, y.mean()).mean()


@benchmark("Poisson lasso path, 2,000×500", "R's glmnet", 2)
def poisson_path(rng):
    X, signal = sparse_problem(rng, 2000, 500)
    y = 1.0 * rng.poisson(np.exp(1 + signal / 8))
    fit = functools.partial(esl.glm_path, family="poisson")
    return outside_race("glmnet.R", "poisson", fit, poisson_gap, X, y, grid(X, y, 1e-3))


def group_norms(values):
    return np.linalg.norm(values.reshape(*values.shape[:-1], -1, GROUP), axis=-1)


def group_gap(X, y, alphas, intercepts, coefs):
    n, residuals, weights = (
        len(y),
        y - intercepts[:, None] - coefs @ X.T,
        alphas * GROUP**0.5,
    )
    primal = (residuals**2).sum(axis=1) / (2 * n) + weights * group_norms(coefs).sum(
        axis=1
    )
    feasible = np.minimum(1, n * weights / group_norms(residuals @ X).max(axis=1))
    dual = feasible[:, None] * residuals
    return (primal - (dual @ y - (dual**2).sum(axis=1) / 2) / n).max() / (y.var() / 2)


@benchmark("Group lasso path, 200×10,000 in groups of 10", "adelie", 1)
def group_lasso_path(rng):
    X = sparse_problem(rng, 200, 10_000)[0]
    y = X[:, : 4 * GROUP] @ rng.normal(size=4 * GROUP) + rng.normal(size=len(X))
    y -= y.mean()
    alphas = group_norms(y @ X).max() / len(X) / GROUP**0.5 * np.geomspace(1, 1e-2, 100)
    fit = functools.partial(esl.glm_path, column_groups=np.arange(X.shape[1]) // GROUP)
    return outside_race("adelie_path.py", GROUP, fit, group_gap, X, y, alphas)


@benchmark("2,000 Cox fits, 500×10", "R's `coxph.fit` loop", 3)
def cox_batch(rng):
    X = correlated(rng, 2000, 500, 10)
    time = rng.exponential(np.exp(-X @ rng.normal(size=10) / 4))
    censored = rng.exponential(3, time.shape)
    y = np.stack([np.minimum(time, censored), time < censored], axis=-1)
    stacked = (
        np.concatenate([y[..., 1:], X], axis=-1).reshape(-1, 11),
        y[..., 0].ravel(),
    )

    def agree(models, answer):
        assert_allclose(
            esl.check(models).coef.ravel(), answer.values, rtol=0, atol=1e-5
        )

    ours = functools.partial(jax.vmap(esl.cox), jnp.asarray(X), jnp.asarray(y))
    return Race(ours, lambda: outside("coxph.R", *stacked, options=[500]), agree)


@benchmark("Median regression, 20,000×20", "`QuantileRegressor`")
def median_regression(rng):
    X = correlated(rng, 20_000, 20)
    y = X @ rng.normal(size=20) + rng.standard_t(3, len(X))
    peer = linear_model.QuantileRegressor(alpha=0, solver="highs-ipm")
    return coef_race(esl.quantile_regression, peer, X, y, 1e-8)
