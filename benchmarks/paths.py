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

# Duality gaps are shares of the loss with no columns. No peer is asked for less than this.
LEAST_GAP = 1e-8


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


def path_race(fit, gap, X, y, alphas, peer_at, unpack, tolerances):
    """The peer runs at the tightest of `tolerances` that leaves its gap above ours."""
    ours = functools.partial(fit, jnp.asarray(X), jnp.asarray(y), alphas=alphas)
    path = esl.check(ours())
    our_gap = gap(X, y, alphas, np.asarray(path.intercept), np.asarray(path.coef))
    jax.clear_caches()
    chosen = tolerances[0]
    for tolerance in tolerances[1:]:
        if gap(X, y, alphas, *unpack(peer_at(tolerance))) < max(our_gap, LEAST_GAP):
            break
        chosen = tolerance

    def agree(_path, answer):
        peer_gap = gap(X, y, alphas, *unpack(answer))
        assert our_gap <= peer_gap, (our_gap, peer_gap)
        return f"gap {our_gap:.0e} against {peer_gap:.0e}"

    return Race(ours, functools.partial(peer_at, chosen), agree)


def scikit_learn_race(tolerances, n, p, rng):
    X, y, alphas = lasso_problem(rng, n, p)
    columns = np.asfortranarray(X)

    def peer_at(tol):
        return linear_model.lasso_path(
            columns, y, alphas=alphas, tol=tol, max_iter=10**5
        )

    def unpack(answer):
        return 0 * alphas, answer[1].T

    return path_race(
        esl.lasso_path, lasso_gap, X, y, alphas, peer_at, unpack, tolerances
    )


def outside_race(script, family, fit, gap, X, y, alphas):
    def peer_at(tolerance):
        return outside(script, X, y, alphas, (tolerance, family))

    def unpack(answer):
        table = answer.values.reshape(len(alphas), -1)
        return table[:, 0], table[:, 1:]

    # These peers stop on the square of a step, so the gap follows its root.
    tolerances = 10.0 ** -np.arange(12, 23, 2)
    return path_race(fit, gap, X, y, alphas, peer_at, unpack, tolerances)


def lasso_race(script, n, p, rng):
    problem = lasso_problem(rng, n, p)
    return outside_race(script, "gaussian", esl.lasso_path, lasso_gap, *problem)


for n, p, at_fixed_tol, beside_scikit_learn, beside_others in [
    (5000, 500, 1, 1, 3),
    (200, 10_000, 6, 8, 2),
]:
    work = f"Lasso path, {n:,}×{p:,}"
    benchmark(work, "`lasso_path`, `tol=1e-6`", at_fixed_tol)(
        functools.partial(scikit_learn_race, [1e-6], n, p)
    )
    benchmark(work, "`lasso_path`, equal gap", beside_scikit_learn)(
        functools.partial(scikit_learn_race, [1e-7, 3e-8, 1e-8], n, p)
    )
    for peer, script in [("R's glmnet", "glmnet.R"), ("adelie", "adelie_path.py")]:
        benchmark(work, peer, beside_others)(
            functools.partial(lasso_race, script, n, p)
        )


@benchmark("`lasso_cv`, 10 folds, 5,000×500", "`LassoCV`", 1.5)
def lasso_cv(rng):
    X, y, alphas = lasso_problem(rng, 5000, 500)
    peer = linear_model.LassoCV(alphas=alphas, cv=10, tol=3e-8, max_iter=100_000)

    def agree(tuned, fitted):
        assert_allclose(esl.check(tuned).mean_loss, fitted.mse_path_.mean(axis=1), 1e-4)

    ours = functools.partial(
        esl.lasso_cv, jnp.asarray(X), jnp.asarray(y), alphas=alphas
    )
    return Race(ours, lambda: peer.fit(X, y), agree)


@benchmark(
    "`lasso_cv`, `l1_ratio=0.5`, 10 folds, 200×4,000, float32", "R's `cv.glmnet`", 1
)
def wide_elastic_net_cv(rng):
    X, y, alphas = lasso_problem(rng, 200, 4000)
    alphas, data = 2 * alphas, (jnp.asarray(a, jnp.float32) for a in (X, y))
    ours = functools.partial(esl.lasso_cv, *data, alphas=alphas, l1_ratio=0.5)
    # glmnet divides its ridge term by the response's standard deviation, and at this
    # threshold its coefficients are as accurate as float32's.
    lambdas, options = alphas * (1 + y.std()) / 2, [1e-12, 1 / (1 + y.std())]

    def agree(tuned, answer):
        assert_allclose(esl.check(tuned).mean_loss, answer.values, rtol=1e-2)

    return Race(ours, lambda: outside("cv_glmnet.R", X, y, lambdas, options), agree)


def logistic_path(n, p, rng):
    X, signal = sparse_problem(rng, n, p)
    y = signal / 2 + rng.logistic(size=len(X)) > 0
    problem = X, y, grid(X, y, 1e-3)
    return outside_race(
        "glmnet.R", "binomial", esl.logistic_path, logistic_gap, *problem
    )


for n, p in [(2000, 500), (50_000, 40)]:
    benchmark(f"L1 logistic path, {n:,}×{p:,}", "R's glmnet", 1)(
        functools.partial(logistic_path, n, p)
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
