from functools import partial

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from own_fits import own_ridge, record, regression
from sklearn.model_selection import KFold, cross_val_score
from sklearn.neighbors import KNeighborsClassifier

import esljax as esl

X, y = regression()
KEY, B = jax.random.key(0), 2000
OLS = partial(own_ridge, alpha=0.0)
WEAK = y / 8 + np.random.default_rng(5).normal(size=40)


@pytest.mark.quick
def test_p_values_are_near_those_of_the_f_and_t_tests():
    peer = sm.OLS(WEAK, sm.add_constant(X)).fit()
    test = esl.permutation_test(OLS, X, WEAK, KEY, B)
    assert_allclose(test.statistic, peer.ssr / 40)
    assert_allclose(test.p_value, (1 + np.sum(test.null <= test.statistic)) / (B + 1))
    assert_allclose(test.p_value, peer.f_pvalue, atol=0.03)
    test = esl.permutation_test(OLS, X, WEAK, KEY, B, lambda model: model.coef)
    assert_allclose(test.p_value, peer.pvalues[1:], atol=0.06)


def test_rows_move_only_within_blocks_and_ties_count():
    weight, blocks, rows = np.arange(40) % 5 > 0, np.arange(40) % 2, np.arange(40.0)
    test = esl.permutation_test(
        record, X, rows, KEY, B, lambda m: m.y, within=blocks, sample_weight=weight
    )
    null = np.asarray(test.null)[:, weight]
    assert_array_equal(np.sort(null), np.tile(rows[weight], (B, 1)))
    assert_array_equal(null % 2, np.tile(blocks[weight], (B, 1)))
    # Row 1 holds the least of the 16 values in its block.
    assert_allclose(test.p_value[1], 2 / 16, atol=0.03)


def test_weights_are_repeats():
    weight = np.tile([0, 2], 20)
    rows = np.arange(40).repeat(weight)
    weighted = esl.permutation_test(OLS, X, WEAK, KEY, B, sample_weight=weight)
    assert_allclose(
        weighted.null, esl.permutation_test(OLS, X[rows], WEAK[rows], KEY, B).null
    )
    with pytest.raises(ValueError, match="whole numbers"):
        esl.permutation_test(OLS, X, y, KEY, sample_weight=weight / 4)


def test_cross_validated_error_of_text_labels():
    labels = np.where(y > 1, "high", "low")
    fit = partial(esl.knn_classifier, k=1)
    test = esl.permutation_test(fit, X, labels, KEY, 99, folds=4)
    accuracy = cross_val_score(KNeighborsClassifier(1), X, labels, cv=KFold(4))
    assert_allclose(test.statistic, 1 - accuracy.mean())
    assert_allclose(test.null.mean(), 0.5, atol=0.05)
    assert test.p_value <= 0.02
