"""Values that dwarf the rest, such as 9999 for missing. `test_campaign.py` runs this file."""

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import esljax as esl

from .problems import rounded

N, ROW = 300, 7


def problem(code, n=N, p=5):
    rng = np.random.default_rng(0)
    X = rounded(rng.normal(size=(n, p)))
    y = rounded(X[:, :5].sum(axis=1) + rng.normal(size=n))
    X[ROW, 2] = code
    return X, y


def left_out(X, y, alpha=0.0):
    """Each row's residual under a fit to the others."""
    rows = np.vstack([sm.add_constant(X), alpha**0.5 * np.eye(X.shape[1] + 1)[1:]])
    rows, y = rows / np.linalg.norm(rows, axis=0), np.pad(y, (0, X.shape[1]))
    fits = (
        np.linalg.lstsq(np.delete(rows, i, 0), np.delete(y, i))[0]
        for i in range(len(X))
    )
    return np.array([y[i] - rows[i] @ coef for i, coef in enumerate(fits)])


@pytest.mark.parametrize("code", [999, 9999, 99999])
def test_diagnostics_and_robust_errors(code):
    X, y = problem(code)
    model, expected = esl.ols(X, y), left_out(X, y)
    found = esl.diagnostics(model, X, y)
    assert_allclose(found.loo_residual, expected, rtol=2e-3, atol=1e-4)
    influence = sm.OLS(y, sm.add_constant(X)).fit().get_influence()
    assert_allclose(found.cooks_distance, influence.cooks_distance[0], 5e-3, 1e-6)
    errors = np.sqrt(np.linalg.pinv(sm.add_constant(X)) ** 2 @ expected**2)
    assert_allclose(esl.summary(model, X, y, covariance="HC3").std_error, errors, 2e-3)


@pytest.mark.parametrize("code", [9999, 99999])
def test_diagnostics_of_a_poisson_fit(code):
    X, y = problem(code)
    counts = np.random.default_rng(1).poisson(np.exp(2 + X[:, 0] / 3))
    fit = sm.GLM(counts, sm.add_constant(X), sm.families.Poisson()).fit(tol=1e-14)
    expected = fit.get_influence(observed=False)
    found = esl.diagnostics(esl.glm(X, counts, family="poisson"), X, counts)
    assert_allclose(found.standardized_residual, expected.resid_studentized, atol=5e-3)
    assert_allclose(found.cooks_distance, expected.cooks_distance[0], 1e-2, 1e-6)


@pytest.mark.parametrize("code", [9999, 99999])
@pytest.mark.parametrize("alphas", [(1e-3, 1e-4), (100.0, 1.0)])
def test_leave_one_out_error_of_ridge(code, alphas):
    X, y = problem(code)
    tuned = esl.ridge_cv(X, y, alphas=alphas)
    assert tuned.ok
    expected = [(left_out(X, y, alpha) ** 2).mean() for alpha in alphas]
    assert_allclose(tuned.mean_loss, expected, rtol=2e-3)


def test_gradient_of_the_leave_one_out_error():
    (X, y), step = problem(9999), 1e-4
    change = X * np.random.default_rng(1).normal(size=X.shape)

    def loss(t):
        return (left_out(X + t[0] * change, y, 10 + t[1]) ** 2).mean()

    def ours(t):
        return esl.ridge_cv(X + t[0] * change, y, alphas=10 + t[1:]).mean_loss[0]

    expected = [(loss(t) - loss(-t)) / (2 * step) for t in step * np.eye(2)]
    assert_allclose(jax.jit(jax.grad(ours))(np.zeros(2)), expected, rtol=1e-2)


@pytest.mark.parametrize(("code", "n", "p"), [(1e8, N, 5), (99999, 40, 100)])
def test_leave_one_out_error_that_rounding_hides_is_flagged(code, n, p):
    with pytest.warns(esl.FitWarning, match="far beyond"):
        tuned = esl.ridge_cv(*problem(code, n, p))
    assert tuned.status == esl.Status.SINGULAR


def test_the_only_row_of_a_level_is_not_flagged():
    X, y = problem(1)
    X[:, 2] = np.arange(N) == ROW
    tuned = esl.ridge_cv(X, y, alphas=[1.0, 1e-6])
    assert tuned.ok
    expected = [(left_out(X, y, alpha) ** 2).mean() for alpha in (1.0, 1e-6)]
    assert_allclose(tuned.mean_loss, expected, rtol=1e-4)
    undefined = np.isnan(esl.diagnostics(esl.ols(X, y), X, y).loo_residual)
    assert np.flatnonzero(undefined).tolist() == [ROW]


@pytest.mark.parametrize("covariance", ["HC0", "HC3"])
def test_robust_errors_of_groups_whose_noise_differs_widely(covariance):
    rng = np.random.default_rng(0)
    group = np.arange(N) % 3
    X = np.eye(3)[group, 1:]
    y = rounded(rng.normal(size=N) * np.array([1, 1, 1e4])[group])
    expected = sm.OLS(y, sm.add_constant(X)).fit(cov_type=covariance).bse
    table = esl.summary(esl.ols(X, y), X, y, covariance=covariance)
    assert_allclose(table.std_error, expected, rtol=1e-3)


@pytest.mark.parametrize("fit", [esl.ols, esl.glm])
@pytest.mark.parametrize("repeats", [1, 0.5])
def test_studentized_residual_of_a_code_in_the_response(fit, repeats):
    X, y = problem(0)
    y[ROW] = 999999
    weight = np.where(np.arange(N) == ROW, repeats, 1 + np.arange(N) % 2)
    others, A = np.arange(N) != ROW, sm.add_constant(X)
    rest = sm.OLS(
        *(np.repeat(a[others], weight[others].astype(int), 0) for a in (y, A))
    ).fit()
    variance = rest.scale + repeats * A[ROW] @ rest.cov_params() @ A[ROW]
    expected = (y[ROW] - A[ROW] @ rest.params) / variance**0.5
    found = esl.diagnostics(fit(X, y, sample_weight=weight), X, y, sample_weight=weight)
    assert_allclose(found.studentized_residual[ROW], expected, rtol=2e-3)
