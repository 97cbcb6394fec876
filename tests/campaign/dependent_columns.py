"""Exactly dependent columns on many rows. `test_campaign.py` runs this file."""

import warnings

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg

import esljax as esl

N = 60_000


def columns(name, rng):
    """Some dependent columns, and the combinations of them that are constant."""
    if name == "levels":
        return np.eye(5)[rng.integers(5, size=N)], [[1, 1, 1, 1, 1]]
    if name == "total":
        scores = rng.integers(100, size=(N, 2))
        return np.column_stack([scores, scores.sum(axis=1)]), [[1, 1, -1]]
    income = rng.integers(20_000, 80_000, size=(N, 1))
    return income * [1, 2**-10, 64], [[1, -(2**10), 0], [64, 0, -1]]


def problem(*names):
    """X, y and the null space of X. Three more columns are independent."""
    rng = np.random.default_rng(0)
    blocks, nulls = zip(*(columns(name, rng) for name in names), strict=True)
    X = np.float32(np.hstack([*blocks, rng.normal(size=(N, 3))])).astype(float)
    y = (X / X.std(axis=0)) @ rng.normal(size=X.shape[1]) + rng.normal(size=N)
    return X, np.float32(y).astype(float), linalg.block_diag(*nulls, np.zeros((0, 3)))


def ridge(X, y, null, alpha):
    """The solution is orthogonal to the null space, and in the rest X has full rank."""
    span = linalg.null_space(null)
    rows = np.vstack([(X - X.mean(axis=0)) @ span, alpha**0.5 * np.eye(span.shape[1])])
    return span @ linalg.lstsq(rows, np.pad(y - y.mean(), (0, span.shape[1])))[0]


def assert_same_effects(X, coef, expected, share=1e-3):
    spread = X.std(axis=0)
    assert_allclose(
        coef * spread, expected * spread, atol=share * abs(expected * spread).max()
    )


@pytest.mark.parametrize(
    "names", [["levels"], ["total"], ["units"], ["units", "levels", "total"]]
)
def test_a_faint_penalty_still_decides_the_coefficients(names):
    X, y, null = problem(*names)
    for model in (
        esl.ridge(X, y),
        jax.jit(esl.ridge)(X, y),
        esl.ridge_path(X, y, alphas=[100.0, 1.0])[1],
    ):
        assert model.ok
        assert_same_effects(X, model.coef, ridge(X, y, null, 1))


@pytest.mark.parametrize("alpha", [0.01, 1.0, 100.0, 10_000.0])
def test_moments_tell_apart_dependences_in_different_units(alpha):
    X, y, null = problem("units", "levels", "total")
    model = esl.Moments.of(X, y).ridge(alpha=alpha)
    assert model.ok
    assert_same_effects(X, model.coef, ridge(X, y, null, alpha), 5e-3)


@pytest.mark.parametrize("names", [["total"], ["units", "levels"]])
def test_gradient_of_a_faintly_penalised_coefficient_in_the_response(names):
    X, y, null = problem(*names)
    # The fit is linear in the response, so its derivative along y is the fit itself.
    gradient = jax.grad(lambda y: esl.ridge(X, y).coef[2])(y)
    assert_allclose(gradient @ y, ridge(X, y, null, 1)[2], rtol=1e-2)


@pytest.mark.parametrize(
    "fit",
    [
        esl.ols,
        esl.gram_schmidt,
        lambda X, y: esl.backward_stepwise(X, y)[-1],
        lambda X, y: esl.pcr(X, y, n_components=X.shape[1]),
    ],
)
def test_all_levels_of_a_factor_add_no_direction(fit):
    X, y, null = problem("levels", "levels")
    model, expected = fit(X, y), ridge(X, y, null, 0)
    assert model.ok
    # Each method shares the intercept among the levels in its own way.
    assert abs(model.coef).max() < 3 * abs(expected).max()
    assert_allclose(
        model.predict(X), (X - X.mean(axis=0)) @ expected + y.mean(), atol=1e-3
    )


def test_bridge_says_when_rounding_would_decide_between_copies():
    X, y, _ = problem("units")
    with warnings.catch_warnings(action="ignore", category=esl.FitWarning):
        assert esl.bridge(X, y, alpha=1.0, q=1.5).status == esl.Status.SINGULAR
    assert esl.bridge(X, y, alpha=0.01, q=1.5, standardize=True).ok


@pytest.mark.parametrize("offset", [0, 1000])
def test_lda_tells_a_faint_direction_from_a_rounded_total(offset):
    rng = np.random.default_rng(0)
    X = offset + rng.normal(size=(1000, 4))
    labels = X[:, 0] + rng.normal(size=len(X)) > offset
    total = X[:, 0] + X[:, 1]
    model = esl.lda(np.column_stack([X, total]), labels)
    assert model.ok
    scores = model.decision_function(np.column_stack([X, total]))
    assert_allclose(scores, esl.lda(X, labels).decision_function(X), atol=2e-3)
    noise = 1e-3 * rng.normal(size=len(X))
    # With the same mean in each class, only the rows show that it is there.
    noise -= np.where(labels, noise[labels].mean(), noise[~labels].mean())
    with pytest.warns(esl.FitWarning, match="singular"):
        esl.lda(np.column_stack([X, total + noise]), labels)
