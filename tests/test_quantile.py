"""Quantile regression against a linear programme."""

import numpy as np
import pytest
from checks import linear_data
from numpy.testing import assert_allclose, assert_array_equal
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


@pytest.mark.quick
def test_limits_are_named():
    X, y, _ = linear_data(20, 3)
    for quantile in (0, 1):
        with pytest.raises(ValueError, match="quantile must be"):
            esl.quantile_regression(X, y, quantile=quantile)
    with pytest.raises(ValueError, match="at most 1,000 columns"):
        esl.quantile_regression(np.ones((20, 1001)), y)
