"""Weights count repeats, so weights that sum to one are too few rows, however they round."""

from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from own_fits import regression
from sklearn import discriminant_analysis
from sklearn.datasets import load_iris
from sklearn.ensemble import AdaBoostClassifier
from sklearn.linear_model import Ridge

import esljax as esl

X, Y = regression()
CODES = np.arange(40) % 2


def normalized(groups, count=50):
    """Weights that sum to one in each group, as float32 rounds them."""
    weights = np.random.default_rng(0).uniform(0.5, 2, (count, 40)).astype("float32")
    totals = weights @ (groups[:, None] == groups).astype("float32")
    return weights / totals


@pytest.mark.parametrize(
    ("fit", "groups"),
    [
        (partial(esl.kernel_density, X), 0 * CODES),
        (partial(esl.ridge_cv, X, Y, alphas=[1.0]), 0 * CODES),
        (partial(esl.smoothing_spline, X[:, 0], Y), CODES),
        (partial(esl.lda, X, CODES), CODES),
        (partial(esl.qda, X, CODES), CODES),
        (partial(esl.naive_bayes, X, CODES, ddof=1), CODES),
        (partial(esl.kernel_density_classifier, X, CODES), CODES),
        (partial(esl.kernel_density_classifier, X, CODES), 0 * CODES),
    ],
    ids=lambda value: value.func.__name__ if callable(value) else f"{value.max() + 1}",
)
def test_too_few_rows_whatever_the_rounding(fit, groups):
    weights = normalized(groups)
    totals = weights.sum(axis=1, dtype=float)
    assert totals.min() < groups.max() + 1 < totals.max()
    for weight in weights:
        with pytest.warns(esl.FitWarning, match=r"TOO_FEW_ROWS.*w \* len\(w\) / w.sum"):
            fit(sample_weight=weight)


def test_one_neighbour_is_always_there_in_weights_that_sum_to_one():
    for fit in (
        partial(esl.knn_regression, k=1),
        partial(esl.nadaraya_watson, span=1.0),
    ):
        models = jax.vmap(partial(fit, X, Y))(sample_weight=normalized(0 * CODES))
        assert models.ok.all()


@pytest.mark.parametrize(
    "estimator",
    [
        esl.sklearn.LDA(),
        esl.sklearn.QDA(),
        esl.sklearn.RDA(),
        esl.sklearn.NaiveBayes(ddof=1),
        esl.sklearn.KernelDensityClassifier(),
        esl.sklearn.KNNClassifier(),
        esl.sklearn.Logistic(alpha=0.01),
    ],
    ids=repr,
)
def test_adaboost(estimator):
    rows, y = load_iris(return_X_y=True)
    boosted = AdaBoostClassifier(estimator, n_estimators=8).fit(rows, y)
    assert len(boosted.estimators_) > 1
    assert boosted.score(rows, y) > 0.9


def test_the_adapter_rescales_only_where_n_must_count_rows():
    rows, y = load_iris(return_X_y=True)
    ours = esl.sklearn.LDA().fit(rows, y, np.full(150, 1 / 150))
    theirs = discriminant_analysis.LinearDiscriminantAnalysis().fit(rows, y)
    assert_array_equal(ours.predict(rows), theirs.predict(rows))
    for weight in (np.full(40, 1 / 40), 2.0):
        expected = Ridge().fit(X, Y, weight).coef_
        assert_allclose(esl.sklearn.Ridge().fit(X, Y, weight).coef_, expected)
