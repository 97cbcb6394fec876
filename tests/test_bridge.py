import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model

import esljax as esl

SHAPES = [(40, 6), (15, 45)]


def problem(n, p):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p)) / 3 + rng.normal(size=(n, 1))
    y = X[:, :3] @ [3.0, -2.0, 0.5] + rng.normal(size=n) / 3
    return X - X.mean(axis=0), y - y.mean()


@pytest.mark.quick
@pytest.mark.parametrize("shape", SHAPES)
def test_powers_one_and_two_are_the_lasso_and_ridge(shape):
    X, y = problem(*shape)
    lasso = linear_model.Lasso(0.03, tol=1e-14, max_iter=10**6).fit(X, y)
    model = esl.bridge(X, y, alpha=0.03, q=1.0)
    assert_allclose(model.coef, lasso.coef_, atol=1e-9)
    assert_array_equal(np.asarray(model.coef) == 0, lasso.coef_ == 0)
    ridge = linear_model.Ridge(2 * len(y) * 0.03).fit(X, y)
    assert_allclose(esl.bridge(X, y, alpha=0.03, q=2.0).coef, ridge.coef_, atol=1e-9)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("q", [1.1, 1.5, 4.0])
def test_convex_powers_leave_no_gradient(shape, q):
    X, y = problem(*shape)
    b = np.asarray(esl.bridge(X, y, alpha=0.03, q=q).coef)
    pull = 0.03 * q * np.sign(b) * np.abs(b) ** (q - 1)
    assert_allclose((y - X @ b) @ X / len(y), pull, atol=1e-8)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("q", [0.1, 0.5, 0.9])
def test_no_one_coefficient_can_improve_a_concave_fit(shape, q):
    X, y = problem(*shape)
    b = np.asarray(esl.bridge(X, y, alpha=0.02, q=q).coef)

    def objective(b):
        return ((y - b @ X.T) ** 2).mean(axis=-1) / 2 + 0.02 * (abs(b) ** q).sum(-1)

    assert 0 < np.count_nonzero(b) < len(b)
    for j in range(len(b)):
        others = np.tile(b, (2001, 1))
        others[:, j] = np.arange(-1000, 1001) / 200
        assert objective(others).min() >= objective(b) - 1e-12


def test_a_warm_start_descends_and_an_early_stop_warns():
    X, y = problem(*SHAPES[0])
    cold = esl.bridge(X, y, alpha=0.03, q=4.0)
    warm = esl.bridge(X, y, alpha=0.03, q=4.0, init=cold)
    assert warm.n_iter < cold.n_iter
    assert_allclose(warm.coef, cold.coef)
    with pytest.warns(esl.FitWarning, match="NOT_CONVERGED"):
        esl.bridge(X, y, alpha=0.03, q=4.0, max_iter=1)


@pytest.mark.parametrize("q", [0.0, 11.0, np.nan])
def test_powers_out_of_range_are_refused(q):
    with pytest.raises(ValueError, match="q must be"):
        esl.bridge(*problem(*SHAPES[0]), q=q)
