"""Indicator regression, LDA, QDA, RDA and naive Bayes."""

import json

import jax
import numpy as np
import pytest
import shared
from checks import assert_derivatives, linear_data
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from sklearn import covariance, discriminant_analysis

import esljax as esl
from examples import classification

GAUSSIAN_FITS = [esl.lda, esl.qda, esl.naive_bayes]


def blobs(n=60, p=4):
    rng = np.random.default_rng(0)
    y = np.arange(n) % 3
    X = rng.normal(size=(n, p)) * (1 + y[:, None] / 2) + rng.normal(size=(3, p))[y]
    return X * np.linspace(1, 3, p), y


def residuals(X, y):
    return X - np.array([X[y == k].mean(axis=0) for k in range(3)])[y]


def posterior(X, y, pooling=1.0, shrinkage=0.0):
    """The book's (4.13) and (4.14), with SciPy's densities."""
    pooled = residuals(X, y).T @ residuals(X, y) / (len(X) - 3)
    sphere = np.diag(pooled).mean() * np.eye(len(pooled))
    pooled = (1 - shrinkage) * pooled + shrinkage * sphere
    scores = [
        np.log(len(rows))
        + stats.multivariate_normal.logpdf(
            X, rows.mean(axis=0), (1 - pooling) * np.cov(rows.T) + pooling * pooled
        )
        for rows in (X[y == k] for k in range(3))
    ]
    return special.log_softmax(np.column_stack(scores), axis=1)


def book(entry):
    return json.loads(shared.path("reference", "book.json").read_text())[entry]


def mistakes(model, data):
    pairs = (data.X, data.y), (data.X_new, data.y_new)
    return [int(np.sum(model.predict(X) != y)) for X, y in pairs]


def assert_classifies_as(model, case):
    proba = case.outputs["proba"]
    actual = model.predict_proba(case.data.X_new)
    assert_allclose(actual[: len(proba)], proba, atol=1e-11)
    assert_array_equal(model.predict(case.data.X_new), case.outputs["class"])


@pytest.mark.quick
@pytest.mark.parametrize(
    "name",
    ["vowel", "vowel_dimen_2", "vowel_prior_dimen_3", "saheart", "saheart_prior"],
)
def test_lda_matches_mass(name):
    case = shared.reference("discriminant", f"lda_{name}")
    data, expected, rank = case.data, case.outputs, case.args["dimen"]
    model = esl.lda(data.X, data.y, priors=case.args["prior"], n_components=rank)
    assert_classifies_as(model, case)
    signs = np.sign((model.scaling * expected["scaling"]).sum(axis=0))
    assert_allclose(model.scaling * signs, expected["scaling"], atol=1e-8)
    scores = model.transform(data.X_new)[: len(expected["scores"])]
    assert_allclose(scores * signs, expected["scores"], atol=1e-8)
    shares = expected["svd"] ** 2 / (expected["svd"] ** 2).sum()
    assert_allclose(model.explained_variance_ratio, shares[:rank], atol=1e-12)
    assert_allclose(
        data.X_new @ model.coef + model.intercept, model.decision_function(data.X_new)
    )


@pytest.mark.parametrize("name", ["vowel", "saheart", "saheart_prior"])
def test_qda_matches_mass(name):
    case = shared.reference("discriminant", f"qda_{name}")
    model = esl.qda(case.data.X, case.data.y, priors=case.args["prior"])
    assert_classifies_as(model, case)


@pytest.mark.parametrize("name", ["vowel", "saheart"])
def test_naive_bayes_matches_e1071(name):
    case = shared.reference("naive_bayes", name)
    model = esl.naive_bayes(case.data.X, case.data.y, ddof=1)
    assert_classifies_as(model, case)
    assert_allclose(model.means, case.outputs["mean"])
    assert_allclose(model.variances, case.outputs["sd"] ** 2)


def test_vowel_errors_are_those_of_table_4_1():
    data, expected = shared.dataset("vowel"), book("table_4_1")["misclassified"]
    model = esl.indicator_regression(data.X, data.y)
    assert mistakes(model, data) == expected["linear_regression"]
    for fit in (esl.lda, esl.qda):
        model = fit(data.X, data.y, priors=np.ones(11))
        assert mistakes(model, data) == expected[fit.__name__]


def test_rda_matches_r_and_is_best_at_the_books_alpha():
    case = shared.reference("discriminant", "rda_vowel")
    data, alphas = case.data, np.arange(11) / 10
    models = [
        esl.rda(data.X, data.y, pooling=1 - a, priors=np.ones(11)) for a in alphas
    ]
    assert_classifies_as(models[5], case)
    errors = [mistakes(model, data)[1] for model in models]
    assert errors == book("figure_4_7")["curve"]["test_misclassified"][::10]
    assert alphas[np.argmin(errors)] == 0.9


def test_two_discriminant_coordinates_classify_vowels_best():
    data = shared.dataset("vowel")
    model = esl.lda(data.X, data.y, priors=np.ones(11))
    Z, centroids = np.asarray(model.transform(data.X_new)), model.transform(model.means)
    distances = ((Z[:, None] - np.asarray(centroids)) ** 2).cumsum(axis=2)
    errors = (distances.argmin(axis=1) + 1 != data.y_new[:, None]).sum(axis=0)
    assert_array_equal(errors, book("figure_4_10")["curve"]["test_misclassified"])
    assert errors.argmin() + 1 == 2


def test_hard_inputs(x32):
    shared.assert_hard_input(esl.lda, "lda_class_absent_from_resample")
    shared.assert_hard_input(esl.naive_bayes, "naive_bayes_mixed_units_and_constant")
    with pytest.warns(esl.FitWarning, match="singular covariance in class 1:.*rda"):
        model = shared.fit_hard_input(esl.qda, shared.hard_input("qda_singular_class"))
    assert model.singular.tolist() == [False, True]


@pytest.mark.parametrize(("pooling", "shrinkage"), [(0, 0), (0.4, 0.3), (1, 0.3)])
def test_rda_follows_the_formula(pooling, shrinkage):
    X, y = blobs()
    model = esl.rda(X, y, pooling=pooling, shrinkage=shrinkage)
    assert_allclose(
        model.predict_log_proba(X), posterior(X, y, pooling, shrinkage), atol=1e-10
    )


@pytest.mark.parametrize("shape", [(60, 4), (18, 40)])
def test_ledoit_wolf_shrinkage(shape):
    X, y = blobs(*shape)
    amount = covariance.ledoit_wolf_shrinkage(residuals(X, y), assume_centered=True)
    model = esl.lda(X, y, shrinkage="ledoit_wolf")
    assert 0 < amount < 1
    assert_allclose(model.shrinkage, amount)
    assert_allclose(model.predict_log_proba(X), posterior(X, y, 1, amount), atol=1e-9)


def test_wide_lda_without_shrinkage_is_flagged_and_uses_the_pseudo_inverse():
    X, y = blobs(18, 40)
    with pytest.warns(esl.FitWarning, match="shrinkage"):
        model = esl.lda(X, y)
    peer = discriminant_analysis.LinearDiscriminantAnalysis().fit(X, y)
    ratio = np.asarray(model.coef) / peer.coef_.T
    # scikit-learn's divisor has been both n and n − K.
    assert_allclose(ratio, 1 if ratio[0, 0] > 0.9 else 15 / 18)


def test_many_rows_in_unequal_classes_go_through_tiles():
    X, y = blobs(70_001, 4)
    y[:50_000] = 0
    for fit, pooling in [(esl.lda, 1), (esl.qda, 0)]:
        actual = fit(X, y).predict_log_proba(X)
        assert_allclose(actual, posterior(X, y, pooling), atol=1e-9)


@pytest.mark.parametrize("fit", GAUSSIAN_FITS)
def test_units_and_constant_columns_change_nothing(fit):
    X, y = blobs()
    X[:, 3] = 0.7
    expected = fit(X[:, :3], y).predict_proba(X[:, :3])
    X *= [1e-200, 1e200, 1, 1e30]
    assert_allclose(fit(X, y).predict_proba(X), expected, atol=1e-12)


def test_lda_takes_collinear_columns_unless_they_tell_the_classes_apart():
    X, y = blobs()
    X[:, 3] = X[:, 0] - 2 * X[:, 1]
    assert_allclose(esl.lda(X, y).predict_log_proba(X), posterior(X[:, :3], y))
    for column in (X[:, 3] + 1e-6 * y, 1e-30 * y):
        with pytest.warns(esl.FitWarning, match="pooled covariance is singular"):
            esl.lda(np.column_stack([X[:, :3], column]), y)


@pytest.mark.filterwarnings("ignore:SINGULAR. singular covariance in class 1")
@pytest.mark.parametrize("fit", GAUSSIAN_FITS)
def test_a_class_with_no_row_or_one_harms_no_other(fit):
    X, y = blobs()
    weight = (y != 1).astype(float)
    absent = np.asarray(fit(X, y, sample_weight=weight).predict_log_proba(X))
    weight[1] = 1
    lonely = fit(X, y, sample_weight=weight)
    logs = np.asarray(lonely.predict_log_proba(X))
    assert np.all(absent[:, 1] == -np.inf)
    assert np.isfinite(logs).all()
    assert lonely.ok == (fit is not esl.qda)
    assert_allclose(logs[:, 0] - logs[:, 2], absent[:, 0] - absent[:, 2], atol=1e-9)
    with pytest.warns(esl.FitWarning, match="ONE_CLASS"):
        model = fit(X, y, sample_weight=(y == 2).astype(float))
    assert np.all(model.predict(X) == 2)


def test_wide_lda_has_the_gradient_of_the_formula_with_a_class_absent():
    X, y = blobs(18, 40)
    direction = np.random.default_rng(1).normal(size=X.shape)

    def ours(step):
        moved = X + step * direction
        model = esl.lda(moved, y, shrinkage=0.3 + step, n_classes=5, n_components=3)
        return model.predict_log_proba(moved)[0, 1]

    ahead, behind = (
        posterior(X + step * direction, y, 1, 0.3 + step)[0, 1]
        for step in (1e-6, -1e-6)
    )
    assert_allclose(jax.jit(jax.grad(ours))(0.0), (ahead - behind) / 2e-6, rtol=1e-6)


def test_bad_arguments_are_named():
    X, y = blobs()
    for name, value in [
        ("n_components", 3),
        ("shrinkage", 1.5),
        ("shrinkage", "oas"),
        ("priors", [0.5, 0.5]),
        ("priors", [0, 0, 0]),
    ]:
        with pytest.raises(ValueError, match=name):
            esl.lda(X, y, **{name: value})
    with pytest.raises(ValueError, match="too wide"):
        esl.qda(np.zeros((4, 10_000)), [0, 0, 1, 1])
    with pytest.warns(esl.FitWarning, match="TOO_FEW_ROWS"):
        esl.lda(X, y, sample_weight=np.full(60, 1 / 60))


@pytest.mark.parametrize("fit", [esl.lda, esl.qda])
def test_many_columns_give_the_formula_and_its_gradient(fit):
    X, y = blobs(240, 33)
    direction, pooling = np.random.default_rng(1).normal(size=X.shape), fit is esl.lda

    def ours(step):
        moved = X + step * direction
        return fit(moved, y).predict_log_proba(moved)[0, 1]

    behind, here, ahead = (
        posterior(X + step * direction, y, pooling)[0, 1] for step in (-1e-6, 0, 1e-6)
    )
    actual = jax.jit(jax.value_and_grad(ours))(0.0)
    assert_allclose(actual, [here, (ahead - behind) / 2e-6], rtol=1e-6)


def test_example_shows_masking_and_its_cures(tmp_path):
    errors = classification.main(tmp_path, n=150, resolution=20)
    masked, *cured = errors["masking"].values()
    assert masked > 0.2 > 0.05 > max(cured)
    assert len(list(tmp_path.glob("*.png"))) == 3


def test_lda_over_many_uneven_tiles_and_its_gradient():
    X, y, _ = linear_data(14_009, 40)
    X[0], weight = np.nan, np.minimum(np.arange(len(X)), 1.0)
    peer = discriminant_analysis.LinearDiscriminantAnalysis(solver="lsqr").fit(
        X[1:], y[1:] > 0
    )
    coef = esl.lda(X, y > 0, sample_weight=weight).coef
    # The peer divides the scatter by n, not n − K.
    assert_allclose(coef, peer.coef_[0] * (1 - 2 / weight.sum()), atol=1e-10)
    clean = np.nan_to_num(X)
    assert_derivatives(lambda X: esl.lda(X, y > 0).coef @ clean[1], clean)
