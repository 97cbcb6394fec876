from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from own_fits import (
    class_shares,
    classification,
    own_ridge,
    positive_only_in,
    regression,
    slope,
)
from scipy.optimize import minimize
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier

import esljax as esl
from esljax._solvers.constrained.simplex import least_on_simplex

X, y = regression()
_, labels = classification()
KEY = jax.random.key(0)
MASKS = np.array([[1.0, 0, 0], [0, 0, 1], [0, 1, 0]])


def on_simplex(gram):
    m = len(gram)
    total = {"type": "eq", "fun": lambda w: w.sum() - 1}
    return minimize(
        lambda w: w @ gram @ w,
        np.ones(m) / m,
        bounds=[(0, 1)] * m,
        constraints=total,
        tol=1e-14,
    )


@pytest.mark.quick
def test_bag_averages_the_resamples_that_succeed():
    rows = positive_only_in([3, 4], X)
    with pytest.warns(esl.FitWarning, match="resamples failed"):
        boot = esl.bootstrap(own_ridge, rows, y, KEY, 50, lambda m: m.predict(X))
    with pytest.warns(esl.FitWarning, match=f"{boot.n_failed} of 50 resamples failed"):
        model = esl.bag(own_ridge, pd.DataFrame(rows, columns=list("abc")), y, KEY, 50)
    reordered = pd.DataFrame(X, columns=list("abc"))[["c", "a", "b"]]
    assert_allclose(model.predict(reordered), np.nanmean(boot.samples, axis=0))


def test_bagged_neighbour_votes_and_names_bad_rows():
    fit = partial(esl.knn_classifier, k=1)
    model, queries = esl.bag(fit, X, labels, KEY, 50), regression(1)[0]
    peers = [
        KNeighborsClassifier(1).fit(X[drawn], labels[drawn]).predict(queries)
        for drawn in np.asarray(model.models.weight) > 0
    ]
    share = np.mean(np.array(peers) == "low", axis=0)
    assert_allclose(model.predict_proba(queries)[:, 1], share, atol=1e-12)
    assert_array_equal(model.predict(queries), np.where(share > 0.5, "low", "high"))
    with pytest.raises(ValueError, match=r"X\[39, 0\]"):
        esl.bag(fit, np.r_[X[1:], [[np.nan] * 3]], labels, KEY, 50)


def only(mask, X, y, sample_weight):
    return own_ridge(X, y, alpha=1 + 1e12 * (1 - mask), sample_weight=sample_weight)


def test_stack_weights_minimise_the_held_out_error():
    fits = [partial(only, mask) for mask in (*MASKS, np.full(3, np.nan))]
    with pytest.warns(esl.FitWarning, match="1 of 4 fits failed"):
        model = esl.stack(fits, X, y, 4)
    errors = np.array(
        [y - cross_val_predict(Ridge(), X * mask, y, cv=4) for mask in MASKS]
    )
    gram = errors @ errors.T / 40
    weights = on_simplex(gram).x
    assert_allclose(model.weights, [*weights, 0], atol=1e-6)
    assert model.weights[2] == 0
    assert_allclose(model.member_loss, [*np.diag(gram), np.nan])
    fitted = [Ridge().fit(X * mask, y).predict(X * mask) for mask in MASKS]
    assert_allclose(model.predict(X), weights @ fitted, atol=1e-5)


def test_stack_of_classifiers_minimises_the_brier_score():
    fits = [
        partial(esl.knn_classifier, k=1),
        partial(class_shares, classes=["high", "low"]),
    ]
    model, low = esl.stack(fits, X, labels, 4), labels == "low"
    nearest = cross_val_predict(KNeighborsClassifier(1), X, low, cv=KFold(4))
    shares = ((low.sum() - low.reshape(4, 10).sum(axis=1)) / 30).repeat(10)
    errors = low - np.array([nearest, shares])
    weights = on_simplex(errors @ errors.T / 40).x
    assert_allclose(model.weights, weights, atol=1e-6)
    assert_allclose(
        model.predict_proba(X)[:, 1],
        weights[0] * low + weights[1] * low.mean(),
        atol=1e-6,
    )


def test_bagged_and_stacked_predictions_are_differentiable():
    @jax.jit
    @jax.value_and_grad
    def prediction(y):
        bagged = partial(esl.bag, partial(only, MASKS[0]), key=KEY, n_resamples=3)
        return esl.stack([bagged, partial(only, MASKS[1])], X, y, 2)(X[0])

    direction = np.random.default_rng(1).normal(size=40)
    expected = slope(lambda y: prediction(y)[0], y, direction)
    assert_allclose(prediction(y)[1] @ direction, expected, rtol=1e-6)


def test_simplex_solver_on_duplicate_perfect_and_awful_members():
    rng = np.random.default_rng(0)
    errors = rng.normal(size=(40, 1, 30)) + rng.normal(size=(40, 8, 30)) * rng.uniform(
        0, 2, (40, 8, 1)
    )
    errors[:10, 1] = errors[:10, 0]
    errors[10:15, 2] = 0
    errors[15:20, 3] *= 30
    grams = errors @ errors.transpose(0, 2, 1) / 30
    weights, done = jax.jit(jax.vmap(least_on_simplex, (0, None)))(
        grams, np.ones(8, bool)
    )
    assert done.all()
    assert weights.min() >= 0
    assert_allclose(weights.sum(axis=1), 1)
    for w, gram in zip(np.asarray(weights), grams, strict=True):
        # At the minimum, no member's slope is below that of the mixture.
        assert (gram @ w).min() >= w @ gram @ w - 1e-9
