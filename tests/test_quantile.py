"""Quantile regression against a linear programme."""

import jax
import numpy as np
import pytest
from checks import assert_derivatives, linear_data
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import linprog
from sklearn.linear_model import QuantileRegressor

import esljax as esl


def objective(X, y, weight, quantile, alpha, coef, intercept):
    residual = y - X @ np.asarray(coef, float) - float(intercept)
    return (
        weight @ (residual * (quantile - (residual < 0))) / weight.sum()
        + alpha * abs(coef).sum()
    )


@pytest.mark.parametrize("shape", [(300, 6), (30, 60)])
def test_the_solution_is_exact_with_exact_zeros(shape):
    X, y, weight = linear_data(*shape)
    for quantile, alpha in [(0.5, 0.02), (0.1, 0.05), (0.97, 0.001)]:
        peer = QuantileRegressor(quantile=quantile, alpha=alpha).fit(
            X, y, weight / weight.mean()
        )
        model = esl.quantile_regression(
            X, y, quantile=quantile, alpha=alpha, sample_weight=weight
        )
        assert_allclose(model.coef, peer.coef_, atol=1e-9)
        assert_array_equal(model.coef == 0, abs(peer.coef_) < 1e-10)
        assert_allclose(model.intercept, peer.intercept_, atol=1e-9)


@pytest.mark.parametrize("dtype", [float, "f4"])
def test_ties_collinear_columns_and_outliers_reach_the_minimum(dtype):
    for seed in [*range(24), 39, 55, 87, 179]:
        X, y, weight = linear_data(300, 6, seed)
        X, y = (X.mean(axis=0) < X) * 1.0, y.round() * (seed != 5)
        X[:, 5] = [X[:, 5], X[:, 0], 1, 1 - X[:, 1]][seed % 4]
        y[0] += 1e7 * (seed % 3 == 0)
        quantile, alpha = [0.5, 0.25, 0.9][seed % 3], 0.01 * (seed % 24 > 16)
        weight = weight.round() if seed % 2 else np.ones(300)
        options = {"quantile": quantile, "alpha": alpha}
        peer = QuantileRegressor(**options).fit(X, y, weight / weight.mean())
        model = esl.quantile_regression(
            X.astype(dtype), y, sample_weight=weight, **options
        )
        ours, theirs = (
            objective(X, y, weight, quantile, alpha, *fit)
            for fit in [
                (np.asarray(model.coef), model.intercept),
                (peer.coef_, peer.intercept_),
            ]
        )
        assert ours <= theirs + (1e-9 if dtype is float else 1e-5), seed


def least_loss(X, y, weight, quantile, alpha):
    """By the dual linear programme, which is quick on many rows."""
    (n, p), weight = X.shape, weight / weight.mean()
    balance = np.c_[np.c_[X - X.mean(axis=0), np.ones(n)].T, np.eye(p + 1, p)]
    bounds = np.r_[
        np.outer(weight, [quantile - 1, quantile]), [[-alpha * n, alpha * n]] * p
    ]
    found = linprog(
        np.r_[-y, np.zeros(p)], A_eq=balance, b_eq=np.zeros(p + 1), bounds=bounds
    )
    return -found.fun / n


@pytest.mark.parametrize("dtype", [float, "f4"])
def test_many_rows_reach_the_minimum_in_few_simplex_steps(dtype):
    X, y, weight = linear_data(3000, 8)
    zeros = np.random.default_rng(0).random(len(y)) < 0.6
    for X_, y_, weight_, quantile, alpha in [
        (X, y, weight, 0.5, 0),
        (X, y, weight, 0.99, 0),
        (X, y, weight**8, 0.3, 0.03),
        ((X > 0) * 1.0, y.round(), weight.round(), 0.5, 0),
        (X, np.where(zeros, 0, abs(y)), weight, 0.5, 0),
    ]:
        problem = X_, y_, weight_, quantile, alpha
        model = esl.quantile_regression(
            X_.astype(dtype), y_, sample_weight=weight_, quantile=quantile, alpha=alpha
        )
        ours = objective(*problem, np.asarray(model.coef), model.intercept)
        assert_allclose(
            ours, least_loss(*problem), rtol=1e-9 if dtype is float else 1e-5
        )
        # From the origin, it takes a step for each coefficient and usually several.
        assert model.n_iter < 9


@pytest.mark.parametrize("dtype", [float, "f4"])
@pytest.mark.parametrize("n", [300, 3000])
def test_a_column_that_only_rounding_sets_apart_gets_zero(n, dtype):
    X, y, weight = linear_data(n, 8)
    X[:, 4] = X[:, 1] - X[:, 2]
    rest = np.delete(X, 4, axis=1)
    options = {"sample_weight": weight, "quantile": 0.9}
    start = esl.ridge((X + 1000).astype(dtype), y)
    for init in None, start:
        model = esl.quantile_regression(
            (X + 1000).astype(dtype), y, init=init, **options
        )
        assert model.coef[4] == 0
        level = model.predict(np.full((1, 8), 1000, dtype))[0]
        ours = objective(X, y, weight, 0.9, 0, np.asarray(model.coef), level)
        best = least_loss(rest, y, weight, 0.9, 0)
        assert_allclose(ours, best, rtol=1e-9 if dtype is float else 1e-4)


def test_many_rows_under_transforms():
    X, y, weight = linear_data(1000, 8)
    ys = np.stack([y, -y, np.where(y > 2, np.nan, y)])
    models = jax.jit(jax.vmap(lambda y: esl.quantile_regression(X, y)))(ys)
    peer = QuantileRegressor(alpha=0).fit(X, y)
    assert_allclose(models.coef[:2], [peer.coef_, -peer.coef_], atol=1e-9)
    assert models.status.tolist() == [0, 0, esl.Status.BAD_INPUT]
    assert_derivatives(
        lambda X, y: esl.quantile_regression(X, y, sample_weight=weight).coef[0], X, y
    )


def test_float32_resolves_small_noise_beside_a_large_signal():
    X, y, _ = linear_data(20_000, 30)
    X, signal = X.astype("f4"), np.arange(30)
    model = esl.quantile_regression(X, y + X @ signal, max_iter=30)
    # The fit moves with the signal. Its standard errors are about 0.01.
    alone = esl.quantile_regression(X.astype(float), y)
    assert_allclose(model.coef - signal, alone.coef, atol=1e-3)


def test_rows_at_the_edge_of_rounding_cause_no_cycle():
    for seed in range(40):
        X, y, _ = linear_data(250, 12, seed)
        assert esl.quantile_regression(X.astype("f4"), y + X @ np.arange(12) * 50).ok


@pytest.mark.parametrize("dtype", [float, "f4"])
def test_outliers_of_any_size_count_only_by_their_side(dtype):
    X, y, _ = linear_data(3000, 8)
    y[:10] = 100
    best = least_loss(X, y, weight := np.ones(len(y)), 0.5, 0)
    for size in 1e6, 1e15, 1e30:
        model = esl.quantile_regression(X.astype(dtype), np.where(y == 100, size, y))
        ours = objective(X, y, weight, 0.5, 0, np.asarray(model.coef), model.intercept)
        assert_allclose(ours, best, rtol=1e-9 if dtype is float else 1e-6)


@pytest.mark.parametrize("alpha", [0, 0.01])
@pytest.mark.parametrize("n_coded", [2, 4])
def test_a_row_of_huge_codes_is_named_in_float32(n_coded, alpha):
    X, y, _ = linear_data(200, 4)
    X[7, :n_coded] = 999_999_999
    for divisor in 1, 100:
        coded = np.where(X > 1e6, X / divisor, X).astype("f4")
        with pytest.warns(esl.FitWarning, match="extreme row"):
            esl.quantile_regression(coded, y, alpha=alpha)
    model = esl.quantile_regression(X, y)
    # In the limit, that row only makes its coefficients add up to zero.
    rest = np.c_[X[:, 1:n_coded] - X[:, :1], X[:, n_coded:]]
    peer = QuantileRegressor(alpha=0).fit(np.delete(rest, 7, 0), np.delete(y, 7))
    assert_allclose(model.coef[1:], peer.coef_, atol=1e-6)


@pytest.mark.quick
def test_limits_are_named():
    X, y, _ = linear_data(20, 3)
    for quantile in (0, 1):
        with pytest.raises(ValueError, match="quantile must be"):
            esl.quantile_regression(X, y, quantile=quantile)
    with pytest.raises(ValueError, match="at most 1,000 columns"):
        esl.quantile_regression(np.ones((20, 1001)), y)
