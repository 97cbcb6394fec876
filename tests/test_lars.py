import functools

import jax
import numpy as np
import pytest
import shared
from numpy.testing import assert_allclose, assert_array_equal

import esljax as esl

METHODS = {
    "lar": functools.partial(esl.lars_path, lasso=False),
    "lasso": esl.lars_path,
    "forward.stagewise": esl.forward_stagewise,
}


def lars_at(X, y, *, alpha, sample_weight):
    return esl.lars_path(X, y, sample_weight=sample_weight).at(alpha)


def knots(path, name):
    return np.asarray(getattr(path, name))[: int(path.n_steps) + 1]


def assert_lasso_between_knots(X, y, path, factor=1.0, atol=1e-10):
    """The optimality conditions, which need no other solver."""
    X, y = X - X.mean(axis=0, dtype=float), y - y.mean(dtype=float)
    ends = knots(path, "alphas"), knots(path, "coef")
    alphas, coef = ((a[1:] + a[:-1]) / 2 for a in ends)
    correlation, bound = (y - coef @ X.T) @ X / len(y), alphas[:, None] * factor
    nearest = np.where(
        np.abs(coef) > 1e-12, bound * np.sign(coef), correlation.clip(-bound, bound)
    )
    assert_allclose(correlation, nearest, rtol=0, atol=atol)
    assert np.all(np.diff(knots(path, "alphas")) < 0)
    assert knots(path, "alphas")[-1] == 0


@pytest.mark.quick
@pytest.mark.parametrize("method", METHODS)
def test_agrees_with_r(method):
    case = shared.reference("lars", f"diabetes_{method}")
    path, expected = METHODS[method](case.data.X, case.data.y), case.outputs
    assert_allclose(knots(path, "alphas"), expected["alpha"], rtol=1e-10)
    for name in ("coef", "intercept", "rss"):
        assert_allclose(knots(path, name), expected[name], rtol=1e-9, err_msg=name)
    assert_array_equal(np.asarray(path.coef)[-1], knots(path, "coef")[-1])


@pytest.mark.parametrize("name", ["lars_exact_ties", "lars_drop_and_return"])
def test_hard_inputs(name):
    shared.assert_hard_input(lars_at, name)


def test_tied_columns_share_a_knot_and_keep_their_derivative():
    case = shared.hard_input("lars_exact_ties")
    X, y = case["X"], case["y"]
    assert_allclose(knots(esl.lars_path(X, y), "alphas"), [2, 1, 0])
    # On an orthonormal design the lasso is a soft threshold of Xᵀy/n.
    slope = jax.jit(jax.grad(lambda y: esl.lars_path(X, y).at(1.5).coef[2]))(y)
    assert_allclose(slope, X[:, 2] / 16, atol=1e-14)


def test_wide_paths_with_ties_copies_and_free_columns():
    for seed in range(30):
        rng = np.random.default_rng(seed)
        X, y = rng.integers(0, 2, (9, 24)) * 1.0, rng.integers(0, 3, 9) * 1.0
        X[:, 20:] = 1 - X[:, :4]
        factor = np.r_[rng.integers(0, 2, 3), np.ones(21)]
        path = esl.lars_path(X, y, penalty_factor=factor)
        assert_lasso_between_knots(X, y, path, factor)


def test_at_equals_the_lasso():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(9, 24)), rng.normal(size=9)
    path = esl.lars_path(X, y)
    assert path.n_steps > 8
    for alpha in (10.0, 0.2, 0.03, 0.002):
        found, expected = path.at(alpha), esl.lasso(X, y, alpha=alpha)
        assert_allclose(found.coef, expected.coef, atol=1e-9)
        assert_allclose(found.intercept, expected.intercept, atol=1e-9)
        assert found.df == expected.df
    with pytest.raises(ValueError, match="alpha"):
        path.at(-1.0)


@pytest.mark.usefixtures("x32")
def test_near_copies_in_float32():
    for seed in range(10):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(60, 4))
        X[:, 1::2] = X[:, ::2] + 1e-4 * X[:, 1::2]
        X, y = (a.astype(np.float32) for a in (X, X[:, 0] + rng.normal(size=60)))
        assert_lasso_between_knots(X, y, esl.lars_path(X, y), atol=2e-3)


def test_a_path_cut_short_says_so_for_each_response():
    case = shared.reference("lars", "prostate_lasso")
    y, alphas = np.column_stack([case.data.y, 2 * case.data.y]), case.outputs["alpha"]
    with pytest.warns(esl.FitWarning, match="max_steps"):
        path = esl.lars_path(case.data.X, y, max_steps=3)
    assert_allclose(path.alphas, np.outer(alphas[:4], [1, 2]))
    model = path.at(np.array([alphas[2], 2 * alphas[1]]))
    assert_allclose(model.coef, case.outputs["coef"][[2, 1]].T * [1, 2], atol=1e-12)
    with pytest.warns(esl.FitWarning, match="max_steps"):
        assert np.isnan(path.at(np.zeros(2)).coef).all()
