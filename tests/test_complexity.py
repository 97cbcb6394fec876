"""Degrees of freedom, the criteria built on them, and the bias-variance decomposition."""

from functools import partial

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from own_fits import class_shares, classification, own_ridge, regression
from scipy.spatial import KDTree
from sklearn.linear_model import Lasso

import esljax as esl

X, y = regression()
KEY = jax.random.key(0)
OLS = partial(own_ridge, alpha=0.0)


def hat_trace(X, alpha):
    squares = np.linalg.svd(X - X.mean(axis=0), compute_uv=False) ** 2
    return 1 + np.sum(squares / (squares + alpha))


@pytest.mark.quick
def test_exact_degrees_of_freedom():
    df = partial(esl.degrees_of_freedom, X=X, y=y)
    assert_allclose(df(partial(esl.ridge, alpha=20.0)), hat_trace(X, 20))
    nonzero = np.count_nonzero(Lasso(0.3).fit(X, y).coef_)
    assert nonzero == 2
    assert_allclose(df(partial(esl.lasso, alpha=0.3)), 1 + nonzero)
    assert_allclose(df(partial(esl.knn_regression, k=5)), 40 / 5)


def test_probes_and_covariance_agree_with_the_trace_under_weights():
    weight = np.arange(40.0) % 3
    holes = np.where(weight[:, None] > 0, X, np.nan), np.where(weight > 0, y, np.nan)
    expected = hat_trace(X.repeat(weight.astype(int), axis=0), 20)
    df = partial(
        esl.degrees_of_freedom,
        partial(own_ridge, alpha=20.0),
        *holes,
        sample_weight=weight,
    )
    assert_allclose(df(), expected)
    for options in ({"method": "probes"}, {"method": "covariance", "noise_std": 3.0}):
        found = df(key=KEY, n_draws=2000, full_output=True, **options)
        assert abs(found.df - expected) < 3 * found.std_error < 0.2


def test_covariance_counts_the_search_of_best_subset():
    # Among orthonormal columns and pure noise, size k keeps the k largest χ² values.
    design = np.linalg.qr(X - X.mean(axis=0))[0]
    found = esl.degrees_of_freedom(
        esl.best_subset,
        design,
        0 * y,
        method="covariance",
        key=KEY,
        noise_std=1.0,
        full_output=True,
    )
    squares = -np.sort(-np.random.default_rng(0).chisquare(1, (200_000, 3)))
    expected = 1 + np.r_[0, squares.mean(axis=0).cumsum()]
    assert np.all(np.abs(found.df - expected) < 3 * found.std_error)
    assert found.df[1] > 2.8


def test_degrees_of_freedom_under_transforms():
    def df(alpha, y):
        return esl.degrees_of_freedom(partial(own_ridge, alpha=alpha), X, y)

    responses = np.stack([y, np.r_[np.nan, y[1:]]])
    value, slope = jax.jit(jax.vmap(jax.value_and_grad(df), (None, 0)))(20.0, responses)
    assert_allclose(value, [hat_trace(X, 20), np.nan])
    expected = (hat_trace(X, 20.001) - hat_trace(X, 19.999)) / 0.002
    assert_allclose(slope, [expected, 0], rtol=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"method": "probes"}, "key must be"),
        ({"key": KEY}, "need method"),
        ({"method": "covariance", "key": KEY}, "noise_std"),
        ({"y": np.r_[y[1:], np.nan]}, r"y\[39\]"),
        ({"fit": esl.lda, "y": y > 1}, "needs a regression"),
        ({"X": np.ones((50_001, 1)), "y": np.ones(50_001)}, "probes"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        esl.degrees_of_freedom(**{"fit": own_ridge, "X": X, "y": y} | change)


def test_criteria_match_statsmodels_and_the_book():
    peer = sm.OLS(y, sm.add_constant(X)).fit()
    found = esl.information_criteria(OLS, X, y)
    # R counts σ as a parameter, and statsmodels does not.
    assert_allclose([found.aic, found.bic], [peer.aic + 2, peer.bic + np.log(40)])
    assert_allclose(found.gcv, peer.ssr / 40 / (1 - 4 / 40) ** 2)
    assert_allclose(found.cp, (peer.ssr + 8 * peer.scale) / 40)
    known = esl.information_criteria(OLS(X, y), X, y, df=4, noise_variance=2.0)
    assert_allclose(known.cp, (peer.ssr + 16) / 40)
    assert_allclose(known.bic, peer.ssr / 2 + 40 * np.log(4 * np.pi) + 4 * np.log(40))
    with pytest.warns(esl.FitWarning, match="TOO_FEW_ROWS"):
        assert np.isnan(esl.information_criteria(OLS, X, y, df=40).cp)


def test_cp_along_a_path_takes_its_variance_from_the_largest_model():
    peers = [
        sm.OLS(y, sm.add_constant(X[:, kept])).fit()
        for kept in ([0], [0, 2], [0, 1, 2])
    ]
    found = esl.information_criteria(esl.best_subset, X, y, df=[1, 2, 3, 4])
    expected = [
        (peer.ssr + 2 * len(peer.params) * peers[-1].scale) / 40 for peer in peers
    ]
    assert_allclose(found.cp[1:], expected)


def test_criteria_of_a_classifier():
    _, labels = classification()
    fit = partial(class_shares, classes=["high", "low"])
    found = esl.information_criteria(fit, X, labels, df=1)
    peer = sm.Logit(labels == "low", np.ones(40)).fit(disp=False)
    assert_allclose([found.aic, found.bic], [peer.aic, peer.bic])


def truth(X):
    return X[:, 0] ** 2 - X[:, 1]


def simulate(key, X):
    return truth(X) + jax.random.normal(key, (len(X),)) / 2


POINTS = regression(1)[0][:6]


def assert_closed_form(found, smoother):
    bias = (smoother @ truth(X) - truth(POINTS)) ** 2
    terms = [bias, (smoother**2).sum(axis=1) / 4, np.full(6, 1 / 4)]
    estimates = found.squared_bias, found.variance, found.noise, found.error
    z = (np.array(estimates) - [*terms, sum(terms)]) / np.array(found.std_error)
    assert np.abs(z).max() < 3.5
    assert z.std() > 0.4
    off = np.array(found.average) - np.mean([*terms, sum(terms)], axis=1)
    assert np.all(np.abs(off) < 3.5 * np.array(found.average_std_error))


def test_bias_variance_of_neighbours_has_its_closed_form():
    found = esl.bias_variance(
        partial(esl.knn_regression, k=5), simulate, X, POINTS, KEY
    )
    assert_closed_form(found, np.eye(40)[KDTree(X).query(POINTS, 5)[1]].mean(axis=1))


def test_bias_variance_of_least_squares_has_its_closed_form():
    found = esl.bias_variance(OLS, simulate, X, POINTS, KEY, truth=truth)
    assert_closed_form(
        found, sm.add_constant(POINTS) @ np.linalg.pinv(sm.add_constant(X))
    )


def test_median_nearest_distance_matches_simulation():
    rng = np.random.default_rng(0)
    cube = rng.uniform(-1, 1, (400_000, 3))
    radii = np.linalg.norm(cube, axis=1)
    nearest = radii[radii < 1][:200_000].reshape(-1, 20).min(axis=1)
    distances = esl.median_nearest_distance([20, 500], [3, 10])
    assert_allclose(distances, [np.median(nearest), 0.52], rtol=0.015)
    with pytest.raises(ValueError, match="n must be"):
        esl.median_nearest_distance(0, 3)
