"""Gaussian mixtures, alone and as class densities."""

import jax
import numpy as np
import pytest
import shared
from numpy.testing import assert_allclose
from scipy import special, stats
from sklearn.mixture import GaussianMixture

import esljax as esl

KEY = jax.random.key(0)


def clusters():
    rng = np.random.default_rng(0)
    member = np.arange(240) % 4 % 3
    centers = np.array([[0.0, 0], [4, 3], [8, -1]])
    noise = rng.normal(size=(240, 2)) @ [[1, 0.5], [0, 0.8]]
    return (centers[member] + noise * (1 + member[:, None] / 4)) * [1, 30]


def peer_fit(X, count, kind="full", tol=1e-14, max_iter=2000):
    options = {"tol": tol, "reg_covar": 0, "max_iter": max_iter, "random_state": 0}
    peer = GaussianMixture(count, covariance_type=kind, **options)
    return peer.fit(X), np.argsort(peer.means_[:, 0])


@pytest.mark.quick
@pytest.mark.parametrize("covariance", ["full", "diagonal", "tied"])
def test_mixture_matches_scikit_learn_and_samples_from_itself(covariance):
    X = clusters()
    model = esl.gaussian_mixture(
        X, 3, key=KEY, covariance=covariance, variance_floor=1e-12
    )
    peer, order = peer_fit(X, 3, covariance[:4])
    expected = peer.covariances_
    expected = np.stack([expected] * 3) if covariance == "tied" else expected[order]
    assert_allclose(model.covariances, expected, rtol=1e-5)
    assert_allclose(model.log_density(X), peer.score_samples(X), atol=1e-5)
    assert_allclose(
        model.responsibilities(X), peer.predict_proba(X)[:, order], atol=1e-5
    )
    assert_allclose(model.predict_proba(X), peer.predict_proba(X)[:, order], atol=1e-5)
    assert (order[model.predict(X)] == peer.predict(X)).all()
    assert_allclose([model.bic, model.aic], [peer.bic(X), peer.aic(X)])

    # At a maximum the mixture has the mean and the variances of the data.
    drawn = np.asarray(model.sample(KEY, 40_000))
    assert_allclose((drawn.mean(axis=0) - X.mean(axis=0)) / X.std(axis=0), 0, atol=0.02)
    assert_allclose(drawn.std(axis=0), X.std(axis=0), rtol=0.02)
    assert_allclose(peer.score(drawn), peer.score(peer.sample(40_000)[0]), atol=0.03)


def test_a_prime_number_of_rows_is_fitted_in_tiles():
    n = 70_001
    X = np.random.default_rng(0).normal(size=(n, 10))
    X[:, 0] += 30 * (np.arange(n) % 2)
    model = esl.gaussian_mixture(X, 2, key=KEY, variance_floor=1e-12)
    peer, order = peer_fit(X, 2)
    assert_allclose(model.covariances, peer.covariances_[order], rtol=0, atol=1e-8)
    assert_allclose(model.bic, peer.bic(X))


def test_units_change_only_the_jacobian():
    X = clusters()
    plain, scaled = (
        esl.gaussian_mixture(X * u, 3, key=KEY) for u in (1, [1e-90, 1e200])
    )
    actual = scaled.log_density(X * [1e-90, 1e200])
    assert_allclose(actual, plain.log_density(X) - np.log(1e110), atol=1e-6)


def test_restarts_escape_a_poor_maximum():
    rng = np.random.default_rng(1)
    centers = np.array([[i, j] for i in range(3) for j in range(3)]) * 8.0
    X = centers[np.arange(270) % 9] + rng.normal(size=(270, 2))
    model = esl.gaussian_mixture(X, 9, key=KEY, covariance="tied", n_starts=20)
    assert_allclose(model.weights, 1 / 9, atol=1e-3)


def test_collapse_is_flagged_and_stays_finite(x32):
    case = shared.hard_input("gaussian_mixture_collapse")
    with pytest.warns(esl.FitWarning, match="COLLAPSED"):
        model = esl.gaussian_mixture(case["X"], key=KEY, **case["args"])
    assert np.isfinite(model.log_density(case["X_new"])).all()
    assert_allclose(model.weights, [0.8, 0.2], atol=1e-6)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_tied_mixture_from_a_warm_start_has_the_gradient_of_its_maximum():
    X = clusters()
    options = {"covariance": "tied", "variance_floor": 1e-12}
    start = esl.gaussian_mixture(X, 3, key=KEY, **options)
    direction = np.random.default_rng(1).normal(size=X.shape)

    def density(step):
        model = esl.gaussian_mixture(X + step * direction, 3, init=start, **options)
        return model(X[0]), model.n_iter

    slope, n_iter = jax.jit(jax.grad(density, has_aux=True))(0.0)
    # The peer's own rule, on the likelihood, stops 1e-7 short: too far for a difference.
    ahead, behind = (
        peer_fit(X + step * direction, 3, "tied", tol=0, max_iter=200)[0].score(X[:1])
        for step in (1e-3, -1e-3)
    )
    assert n_iter == 1
    assert_allclose(slope, (ahead - behind) / 2e-3, rtol=1e-5)


def test_mixture_discriminant_is_bayes_rule_over_a_mixture_for_each_class():
    X = clusters()
    X, y = (
        np.vstack([X, X[:120] * [1, -1] + 1, [[0, 0]]]),
        np.repeat([0, 1, 2], [240, 120, 1]),
    )
    options = {"n_components": 3, "key": KEY, "variance_floor": 1e-12, "n_classes": 4}
    with pytest.warns(esl.FitWarning, match="COLLAPSED: in class 2,"):
        model = esl.mixture_discriminant(X, y, **options)
    scores = [
        np.log(np.sum(y == k)) + peer_fit(X[y == k], 3)[0].score_samples(X[:50])
        for k in (0, 1)
    ]
    expected = np.pad(special.softmax(scores, axis=0).T, ((0, 0), (0, 2)))
    assert_allclose(model.predict_proba(X[:50]), expected, atol=1e-5)
    lone = stats.norm.logpdf(0, scale=1e-6 * X.std(axis=0)).sum()
    assert_allclose(model.mixtures.log_likelihood[2], lone)


def test_bad_arguments_are_named():
    X = clusters()
    for name, value in [
        ("n_components", 241),
        ("covariance", "spherical"),
        ("key", None),
        ("n_starts", 0),
        ("variance_floor", 0),
        ("init", X),
    ]:
        with pytest.raises(ValueError, match=name):
            esl.gaussian_mixture(X, **{"n_components": 2, "key": KEY, name: value})
    with pytest.raises(ValueError, match="too wide"):
        esl.gaussian_mixture(np.zeros((4, 5000)), 2, key=KEY)
