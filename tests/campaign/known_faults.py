"""Single problems at the sizes where rounding decides. `test_campaign.py` runs this file."""

import dataclasses
import warnings
from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import esljax as esl

from . import problems
from .answers import classification, regression
from .calls import call
from .generalized import group_lasso
from .table import ENTRIES
from .trial import judge

NAMED = {entry.name: entry for entry in ENTRIES}


def problem(X, y, weight, setting, queries=None):
    X, weight, setting = map(problems.rounded, (X, weight, setting))
    y = problems.rounded(y) if y.dtype == float else y.astype(int)
    return problems.Problem(
        "", "", X, y, weight, X if queries is None else queries, setting
    )


def test_wide_ridge_where_singular_values_cluster():
    """On some machines, LAPACK's divide-and-conquer SVD fails on this problem."""
    rng, n, p = np.random.default_rng(0), 600, 1700
    X = rng.normal(size=(n, 60)) @ rng.normal(size=(60, p)) / 8 + rng.normal(
        size=(n, p)
    )
    y, alphas = X @ rng.normal(size=p) / 20 + rng.normal(size=n), np.logspace(0, 7, 20)
    for fold in range(0, 12, 2):
        case = problem(X, y, np.arange(n) // 50 != fold, alphas)
        path = esl.ridge_path(X, y, alphas=alphas, sample_weight=case.weight)
        (expected,) = regression.ridge(case)
        assert_allclose(path.predict(X), expected, atol=1e-3 * y.std())


def test_wide_lasso_on_nearly_equal_columns_has_the_right_support_or_says_not():
    decided = 0
    for seed in range(30):
        rng = np.random.default_rng(seed)
        X = problems.correlated(0.999, rng, 60, 400)
        y = X[:, :5].sum(axis=1) + rng.normal(size=60) / 3
        alpha = 10 ** rng.uniform(-4, -2)
        origin_and_axes = np.vstack([np.zeros(400), np.eye(400)])
        (values,) = regression.elastic_net(
            1, problem(X, y, np.ones(60), alpha, origin_and_axes)
        )
        expected = values[1:] - values[0]
        with warnings.catch_warnings(action="ignore", category=esl.FitWarning):
            model = esl.lasso(X, y, alpha=alpha)
        if model.ok:
            decided += 1
            assert_array_equal(model.coef != 0, abs(expected) > 1e-9, err_msg=f"{seed}")
            assert_allclose(model.coef, expected, atol=2e-3 * abs(expected).max())
    assert decided >= 15


def test_wide_elastic_net_path_does_not_stall():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 4000))
    for j in range(1, 4000):
        X[:, j] = 0.6 * X[:, j - 1] + 0.8 * X[:, j]
    y = (
        X[:, :5].sum(axis=1)
        + 0.8 * X[:, 100:1100:100].sum(axis=1)
        + rng.normal(size=200)
    )
    for _ in range(4):
        half = rng.permutation(200) < 100
        path = esl.lasso_path(X, y / y.std(), l1_ratio=0.5, sample_weight=half)
        assert path.n_iter.max() < 500
    case = problem(X, y / y.std(), half, path.alphas[-1])
    assert_allclose(
        path[-1].predict(X), regression.elastic_net(0.5, case)[0], atol=1e-4
    )


def test_svm_with_indicators_and_widely_varying_weights():
    for seed in range(200):
        rng = np.random.default_rng(seed)
        X = problems.one_hot(rng, 150, 10)
        y = X @ rng.normal(size=10) + rng.logistic(size=150) > 0
        case = problem(X, y, 10 ** rng.uniform(-2, 2, 150), 1.0)
        model = esl.svm(X, y, sample_weight=case.weight)
        assert_allclose(model.objective, classification.svm(case)[1], rtol=1e-3)


def test_svm_gradient_beside_a_rare_class():
    def length(C, X, y):
        model = esl.svm(X, y, C=C)
        return (model.coef**2).sum(), model.ok

    def exact(C, X, y):
        queries = np.vstack([np.zeros(10), np.eye(10)])
        values, _ = classification.svm(problem(X, y, np.ones(150), C, queries))
        return ((values[1:] - values[0]) ** 2).sum()

    slope, step = jax.jit(jax.grad(length, has_aux=True)), 2.0**-20
    for seed in range(150):
        rng = np.random.default_rng(seed)
        X = problems.heavy_tails(rng, 150, 10)
        score = X[:, :3].sum(axis=1) + rng.logistic(size=150)
        y = score > np.sort(score)[-6]
        ours, ok = slope(0.25, X, y)
        expected = (exact(0.25 + step, X, y) - exact(0.25 - step, X, y)) / (2 * step)
        assert ok
        assert_allclose(ours, expected, rtol=0.02, atol=1e-3, err_msg=f"{seed}")


def test_penalised_logistic_with_a_class_that_is_all_but_separated():
    fit = partial(esl.logistic, alpha=1e-4, n_classes=4)
    for seed in range(40):
        rng = np.random.default_rng(seed)
        Z = rng.normal(size=(300, 12))
        utility = 1.5 * Z[:, :4] + rng.gumbel(size=(300, 4))
        utility[:, 3] -= np.sort(utility[:, 3] - utility[:, :3].max(axis=1))[-5]
        X, y = Z * 10 ** rng.uniform(-1, 4, 12), utility.argmax(axis=1)
        (expected,) = classification.logistic(4, 0, problem(X, y, np.ones(300), 1e-4))
        scores = fit(X, y).decision_function(X)
        tolerance = 1e-3 * abs(expected).max()
        assert_allclose(scores[:, 1:] - scores[:, :1], expected, atol=tolerance)


def test_gradient_in_the_penalty_of_a_bridge_fit_that_nearly_interpolates():
    assert judge(NAMED["bridge"], 132).gradient_error < 1e-3


@pytest.mark.parametrize(
    ("name", "seed"), [("gam:poisson", 160), ("gam:gaussian", 226)]
)
def test_gradient_of_an_additive_model_with_an_almost_linear_term(name, seed):
    assert judge(NAMED[name], seed).verdict == "right"


@pytest.mark.parametrize("seed", [3214, 3903, 3966])
def test_gradient_of_an_additive_model_with_a_far_knot_or_two_close_values(seed):
    assert judge(NAMED["gam:gaussian"], seed).verdict == "right"


@pytest.mark.parametrize(
    ("name", "seed"), [("ols", 219), ("ridge_path", 234), ("ridge_path", 459)]
)
def test_gradient_of_a_wide_fit_whose_weights_vary_widely(name, seed):
    assert judge(NAMED[name], seed).verdict == "right"


def test_kernel_svm_that_ignores_a_rare_class_has_the_right_gradient_or_says_not():
    entry = NAMED["kernel_svm"]
    verdicts = [judge(entry, seed).verdict for seed in (68, 132, 275, 347, 40, 41)]
    assert verdicts == ["flagged"] * 4 + ["right"] * 2


def test_gradient_of_a_group_lasso_with_a_very_short_group():
    entry = NAMED["glm:groups"]
    # The default tolerance is too loose to be sure of finding the group.
    tight = dataclasses.replace(entry, fit=call(group_lasso, "alpha", tol=1e-7))
    assert judge(tight, 99).gradient_error < 2e-3


@pytest.mark.parametrize("alpha", [1e-5, 1e-3])
def test_a_light_penalty_on_nearly_collinear_columns(alpha):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 9)) @ rng.normal(size=(9, 12)) / 3
    X = problems.rounded(X + 3e-4 * rng.normal(size=X.shape))
    y = problems.rounded(X[:, :3].sum(axis=1))
    rows = np.vstack([X - X.mean(axis=0), alpha**0.5 * np.eye(12)])
    expected = np.linalg.lstsq(rows, np.pad(y - y.mean(), (0, 12)))[0]
    for model in (
        esl.ridge(X, y, alpha=alpha),
        esl.ridge_path(X, y, alphas=[alpha, alpha / 10])[0],
    ):
        assert model.ok
        assert_allclose(model.coef, expected, atol=2e-3)
