from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest
import shared
from numpy.testing import assert_allclose, assert_array_equal
from scipy.interpolate import BSpline
from scipy.spatial.distance import cdist
from sklearn import linear_model, model_selection, preprocessing
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from test_smoothing_spline import bone

import esljax as esl

RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 3)) * [1, 30, 0.01] + [0, 100, 5]
Y = X[:, 0] ** 2 + X[:, 1] / 30 + RNG.normal(size=40)
REPEATS = RNG.integers(0, 4, size=40)


def test_standardize_matches_scikit_learn():
    rows = np.column_stack([X[:, :2], np.full(40, 0.7)])
    scaler = preprocessing.StandardScaler().fit(rows, sample_weight=REPEATS)
    step = esl.standardize(rows, sample_weight=REPEATS)
    assert_allclose(step.transform(X), scaler.transform(X), atol=1e-12)


def test_raw_polynomial_features_match_scikit_learn():
    expected = preprocessing.PolynomialFeatures(4, include_bias=False).fit_transform(X)
    step = esl.polynomial_features(X, degree=4, standardize=False)
    assert_allclose(step.transform(X), expected)


@pytest.mark.quick
@pytest.mark.parametrize(
    "name", ["ns_df_5", "ns_knots", "bs_df_7", "bs_knots_cubic", "bs_knots_linear"]
)
def test_spline_bases_match_r(name):
    case, (x, y, x_new) = shared.reference("spline_basis", name), bone()
    natural = name.startswith("ns")
    step = (esl.natural_spline if natural else esl.bspline)(x, **case.args)
    assert_allclose(step.knots, case.outputs["knots"])
    assert_allclose(step.boundary, case.outputs["boundary"])
    basis = np.insert(np.asarray(step.transform(np.r_[x, x_new])), 0, 1, axis=1)
    old, new = basis[: len(x)], basis[len(x) :]
    assert_allclose(
        new @ np.linalg.lstsq(old, y)[0], case.outputs["predict"], atol=1e-12
    )
    if not natural:
        assert_allclose(new[:, 1:], case.outputs["basis_new"], atol=1e-12)


def test_each_column_gets_its_own_weighted_knots_even_if_they_tie():
    rows = np.column_stack([X[:, 0], np.maximum(X[:, 1], 110), np.full(40, 0.7)])
    step = esl.bspline(rows, df=5, degree=2, sample_weight=REPEATS)
    repeated = rows.repeat(REPEATS, axis=0)
    knots = np.quantile(repeated, [0, 0, 0, 0.25, 0.5, 0.75, 1, 1, 1], axis=0)
    assert_allclose(step.knots, knots[3:-3])
    basis = np.asarray(step.transform(repeated)).reshape(-1, 3, 5)
    for j in (0, 1):
        expected = BSpline(knots[:, j], np.eye(6), 2)(repeated[:, j])
        assert_allclose(basis[:, j], expected[:, 1:], atol=1e-12)
    assert_array_equal(basis[:, 2], 0)


@pytest.mark.parametrize("normalize", [False, True])
def test_radial_basis_covers_the_live_rows(normalize):
    step = esl.radial_basis(X, n_centers=4, normalize=normalize, sample_weight=REPEATS)
    live, mean = X[REPEATS > 0], np.average(X, axis=0, weights=REPEATS)
    centers = [live[cdist(live, [mean]).argmin()]]
    while len(centers) < 4:
        centers.append(live[cdist(live, centers).min(axis=1).argmax()])
    bandwidth = np.sort(cdist(centers, centers))[:, 1].mean()
    bumps = np.exp(-((cdist(X, centers) / bandwidth) ** 2) / 2)
    total = bumps.sum(axis=1, keepdims=True) if normalize else 1
    assert_allclose(step.transform(X), bumps / total)


def test_bad_settings_and_huge_bases_are_refused():
    wide, tall = np.zeros((10, 500)), np.zeros(100_000)
    for call, message in [
        (partial(esl.polynomial_features, wide, degree=5), "too large"),
        (partial(esl.bspline, tall, df=50_000), "too large"),
        (partial(esl.radial_basis, tall, centers=tall), "too large"),
        (partial(esl.bspline, X), "one of df and knots"),
        (partial(esl.bspline, X, df=2), "df must be"),
        (partial(esl.natural_spline, X, knots=[5], boundary=[0, 1]), "within"),
        (partial(esl.natural_spline, X, df=3, boundary=[1, 0]), "increasing"),
        (partial(esl.radial_basis, X, centers=X[:, :2]), "centers must have shape"),
        (partial(esl.pipeline, "scale", esl.ols), "takes functions"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_cross_validation_refits_the_steps_with_text_labels():
    labels = np.array(["high", "low"])[(np.median(Y) > Y).astype(int)]
    fit = esl.pipeline(esl.standardize, fit=partial(esl.knn_classifier, k=3))
    peer = make_pipeline(preprocessing.StandardScaler(), KNeighborsClassifier(3))
    expected = model_selection.cross_val_predict(
        peer, X, labels, cv=model_selection.KFold(4)
    )
    assert_array_equal(
        esl.cross_validate(fit, X, labels, folds=4).predictions, expected
    )
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    model = fit(frame, labels)
    assert_array_equal(
        model.predict(frame[["c", "a", "b"]]), peer.fit(X, labels).predict(X)
    )


def test_a_pipeline_that_ends_in_a_path_is_a_path():
    alphas = [10.0, 1.0]
    fit = esl.pipeline(esl.standardize, partial(esl.ridge_path, alphas=alphas))
    peers = [
        make_pipeline(preprocessing.StandardScaler(), linear_model.Ridge(alpha))
        for alpha in alphas
    ]
    held_out = [model_selection.cross_val_predict(p, X, Y, cv=4) for p in peers]
    assert_allclose(esl.cross_validate(fit, X, Y, folds=4).predictions, held_out)
    path = fit(X, Y)
    assert_allclose(path.predict(X), [peer.fit(X, Y).predict(X) for peer in peers])
    assert_allclose(path[1].coef, peers[1][-1].coef_)
    assert_array_equal(path.alphas, alphas)


def test_bootstrap_refits_the_steps():
    """A standardiser as the last fit of its own pipeline sees mean zero every time."""
    fit = esl.pipeline(esl.standardize, esl.standardize)
    boot = esl.bootstrap(
        fit, X, None, jax.random.key(0), 200, lambda m: (m.steps[0].mean, m.model.mean)
    )
    assert_allclose(boot.std_error[0], X.std(axis=0) / 40**0.5, rtol=0.2)
    assert_allclose(boot.samples[1], 0, atol=1e-12)
