"""Lasso and L1 logistic paths, their cross-validation, and a gradient in the penalty."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose
from scipy.special import entr, expit
from sklearn import linear_model

import esljax as esl

from .harness import Race, benchmark, correlated
from .outside import outside

# The duality gap that a peer must reach, as a share of the loss with no columns.
GAP = 2e-6


def sparse_problem(rng, n, p):
    """Centred columns, since scikit-learn's path fits no intercept, and their signal."""
    X = correlated(rng, n, p)
    X -= X.mean(axis=0)
    return X, X[:, rng.choice(p, 20, replace=False)] @ rng.normal(size=20)


def lasso_problem(rng, n, p):
    X, signal = sparse_problem(rng, n, p)
    y = signal + rng.normal(size=n)
    return X, y - y.mean(), grid(X, y, 1e-3 if n > p else 1e-2)


def grid(X, y, ratio):
    return np.abs(y @ X).max() / len(X) * np.geomspace(1, ratio, 100)


def lasso_gap(X, y, alphas, intercepts, coefs):
    """The worst duality gap along a path, relative to the loss with no columns."""
    n, residuals = len(y), y - intercepts[:, None] - coefs @ X.T
    primal = (residuals**2).sum(axis=1) / (2 * n) + alphas * np.abs(coefs).sum(axis=1)
    feasible = np.minimum(1, n * alphas / np.abs(residuals @ X).max(axis=1))
    dual = feasible[:, None] * residuals
    return (primal - (dual @ y - (dual**2).sum(axis=1) / 2) / n).max() / (y.var() / 2)


def logistic_gap(X, y, alphas, intercepts, coefs):
    scores = intercepts[:, None] + coefs @ X.T
    loss = (np.logaddexp(0, scores) - y * scores).mean(axis=1)
    residuals = y - expit(scores)
    feasible = np.minimum(1, len(y) * alphas / np.abs(residuals @ X).max(axis=1))
    dual = y - feasible[:, None] * residuals
    entropy = (entr(dual) + entr(1 - dual)).mean(axis=1)
    gaps = loss + alphas * np.abs(coefs).sum(axis=1) - entropy
    return gaps.max() / (entr(y.mean()) + entr(1 - y.mean()))


def path_race(fit, gap, X, y, alphas, peer, unpack):
    def agree(path, answer):
        ours = gap(
            X, y, alphas, *map(np.asarray, (esl.check(path).intercept, path.coef))
        )
        peers = gap(X, y, alphas, *unpack(answer))
        assert ours <= peers, (ours, peers)
        return f"gap {ours:.0e} against {peers:.0e}"

    ours = functools.partial(fit, jnp.asarray(X), jnp.asarray(y), alphas=alphas)
    return Race(ours, peer, agree)


def scikit_learn_race(n, p, rng):
    X, y, alphas = lasso_problem(rng, n, p)
    peer = functools.partial(
        linear_model.lasso_path,
        np.asfortranarray(X),
        y,
        alphas=alphas,
        tol=GAP / 2,
        max_iter=100_000,
    )
    return path_race(
        esl.lasso_path, lasso_gap, X, y, alphas, peer, lambda a: (0 * alphas, a[1].T)
    )


def outside_race(script, family, fit, gap, X, y, alphas):
    """These peers stop on the size of a step, so find the loosest that reaches `GAP`."""

    def unpack(answer):
        table = answer.values.reshape(len(alphas), -1)
        return table[:, 0], table[:, 1:]

    for tolerance in 10.0 ** -np.arange(7, 21):
        peer = functools.partial(outside, script, X, y, alphas, (tolerance, family))
        if gap(X, y, alphas, *unpack(peer())) <= GAP:
            break
    return path_race(fit, gap, X, y, alphas, peer, unpack)


def lasso_race(script, n, p, rng):
    problem = lasso_problem(rng, n, p)
    return outside_race(script, "gaussian", esl.lasso_path, lasso_gap, *problem)


for n, p, beside_scikit_learn, beside_others in [
    (5000, 500, 1, 3),
    (200, 10_000, 8, 2),
]:
    work = f"Lasso path, {n:,}×{p:,}"
    benchmark(work, "`lasso_path`", beside_scikit_learn)(
        functools.partial(scikit_learn_race, n, p)
    )
    for peer, script in [("R's glmnet", "glmnet.R"), ("adelie", "adelie_path.py")]:
        benchmark(work, peer, beside_others)(
            functools.partial(lasso_race, script, n, p)
        )


@benchmark("`lasso_cv`, 10 folds, 5,000×500", "`LassoCV`", 2)
def lasso_cv(rng):
    X, y, alphas = lasso_problem(rng, 5000, 500)
    peer = linear_model.LassoCV(alphas=alphas, cv=10, tol=GAP / 2, max_iter=100_000)

    def agree(tuned, fitted):
        assert_allclose(esl.check(tuned).mean_loss, fitted.mse_path_.mean(axis=1), 1e-4)

    ours = functools.partial(
        esl.lasso_cv, jnp.asarray(X), jnp.asarray(y), alphas=alphas
    )
    return Race(ours, lambda: peer.fit(X, y), agree)


@benchmark("L1 logistic path, 2,000×500", "R's glmnet", 1)
def logistic_path(rng):
    X, signal = sparse_problem(rng, 2000, 500)
    y = signal / 2 + rng.logistic(size=len(X)) > 0
    problem = X, y, grid(X, y, 1e-3)
    return outside_race(
        "glmnet.R", "binomial", esl.logistic_path, logistic_gap, *problem
    )


@benchmark("Gradient in the lasso's penalty, 1,000×200", "jaxopt `ProximalGradient`", 3)
def penalty_gradient(rng):
    import jaxopt

    X, y, alphas = lasso_problem(rng, 2000, 200)
    data = jax.device_put((X[:1000], y[:1000], X[1000:], y[1000:]))
    solver = jaxopt.ProximalGradient(
        lambda b, X, y: ((y - X @ b) ** 2).mean() / 2,
        jaxopt.prox.prox_lasso,
        tol=1e-8,
        maxiter=10_000,
    )

    def slope(fit):
        def loss(alpha, X, y, X_new, y_new):
            return ((y_new - X_new @ fit(alpha, X, y)) ** 2).mean()

        return functools.partial(jax.jit(jax.grad(loss)), alphas[60], *data)

    return Race(
        slope(lambda a, X, y: esl.lasso(X, y, alpha=a, fit_intercept=False).coef),
        slope(lambda a, X, y: solver.run(jnp.zeros(200), a, X, y).params),
        lambda ours, theirs: assert_allclose(ours, theirs, rtol=1e-3),
    )
