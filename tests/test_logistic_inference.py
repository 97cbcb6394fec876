"""Logistic inference against R and statsmodels, on data of the book's shapes."""

import jax
import numpy as np
import pytest
import shared
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, stats

import esljax as esl

N, P = 462, 7
ONES = np.ones(N)


def made_up(n_classes=2, n=N, p=P):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p)) + np.arange(p)
    scores = np.outer(X[:, 0], np.arange(n_classes)) / n_classes
    return X, (scores + rng.gumbel(size=scores.shape)).argmax(axis=1)


def infer(function, X, y, w=ONES, classes=None, **options):
    model = esl.logistic(X, y, sample_weight=w, classes=classes)
    return function(model, X, y, sample_weight=w, **options)


def peer(X, y, **options):
    family = sm.families.Binomial()
    return sm.GLM(y, sm.add_constant(X), family, **options).fit(tol=1e-13)


def close(actual, expected, rtol=1e-6):
    assert_allclose(actual, expected, rtol=rtol, atol=1e-10, equal_nan=False)


@pytest.mark.quick
@pytest.mark.parametrize("case_id", ["table_4_2", "frequency_weights"])
def test_summary_matches_r(case_id):
    case = shared.reference("logistic", case_id)
    table = infer(esl.summary, case.data.X, case.data.y, case.args.get("w", ONES))
    names = {"estimate": "coef", "std_error": "se", "statistic": "z", "p_value": "p"}
    for name in (*names, "deviance", "null_deviance", "aic"):
        close(getattr(table, name), case.outputs[names.get(name, name)])


def test_many_classes_match_r():
    case = shared.reference("logistic", "multinom")
    table = infer(esl.summary, case.data.X, case.data.y, None)
    close(table.estimate.T, case.outputs["coef"], 1e-5)
    close(table.std_error.T, case.outputs["se"], 1e-5)
    close(table.aic, case.outputs["deviance"] + 2 * 110)


def test_absent_class_harms_no_other():
    X, y = made_up(10, 528, 10)
    fit = sm.MNLogit(y, sm.add_constant(X)).fit(disp=False, tol=1e-12)
    table = infer(esl.summary, X, y, None, range(11))
    assert np.isnan(table.p_value[:, -1]).all()
    close(table.p_value[:, :-1], fit.pvalues)
    close(table.covariance[:99, :99], fit.cov_params())
    close([table.bic, table.r_squared], [fit.bic, fit.prsquared])
    assert "Log odds of 9 against 0" in str(table)

    no_baseline = infer(esl.summary, X, y + 1, None, range(11))
    assert np.isnan(no_baseline.estimate).all()
    close(no_baseline.aic, fit.aic)


def test_sandwich_for_three_classes_against_another_baseline():
    X, y = made_up(3, 60, 2)
    names = np.array(["a", "b", "c"])[y]
    table = infer(esl.summary, X, names, None, covariance="HC2", baseline="c")
    fit = sm.MNLogit((y + 1) % 3, sm.add_constant(X)).fit(disp=False, tol=1e-12)
    bread, scores = fit.cov_params(), []
    for x, proba, label in zip(fit.model.exog, fit.predict()[:, 1:], y, strict=True):
        D = np.kron(np.eye(2), x)
        H = (np.diag(proba) - np.outer(proba, proba)) @ D @ bread @ D.T
        residual = (np.arange(2) == label) - proba
        scores.append(
            linalg.fractional_matrix_power(np.eye(2) - H, -0.5) @ residual @ D
        )
    close(table.estimate, fit.params)
    close(table.covariance, bread @ np.transpose(scores) @ scores @ bread)


def test_diagnostics_match_statsmodels():
    X, y = made_up()
    rows, expected = infer(esl.diagnostics, X, y), peer(X, y).get_influence()
    close(rows.leverage, expected.hat_matrix_diag)
    close(rows.standardized_residual, expected.resid_studentized)
    close(rows.cooks_distance, expected.cooks_distance[0])


def test_a_separating_column_gets_no_p_value():
    X, y = made_up()
    X[:, 1] = (y == 1) & (np.arange(N) < 50)
    with pytest.warns(esl.FitWarning, match="SEPARATED"):
        table = infer(esl.summary, X, y)
    assert table.status == esl.Status.SEPARATED
    assert np.flatnonzero(np.isnan(table.p_value)).tolist() == [2]


def test_duplicate_columns_are_nan_and_harm_no_others():
    X, y = made_up()
    X[:, -1] = X[:, -2]
    with pytest.warns(esl.FitWarning, match="SINGULAR"):
        table = infer(esl.summary, X, y)
    assert np.isnan(table.p_value[-2:]).all()
    close(table.p_value[:-2], peer(X[:, :-1], y).pvalues[:-1])


def test_penalised_model_is_refused_or_flagged_if_traced():
    X, y = made_up()
    model = esl.logistic(X, y, alpha=0.1, sample_weight=ONES)
    with pytest.raises(ValueError, match="bootstrap"):
        esl.summary(model, X, y)
    table = jax.jit(lambda m: esl.summary(m, X, y, sample_weight=ONES))(model)
    assert table.status == esl.Status.BAD_INPUT
    assert np.isnan(table.p_value).all()


def test_likelihood_ratio_over_a_batch_of_masks():
    X, y = made_up(3, 60, 3)
    w = np.arange(60) % 4
    masks = np.array([[0, 1, 1], [1, 0, 0], [1, 1, 1], [0, 0, 0]], bool)
    tests = jax.vmap(lambda m: esl.likelihood_ratio_test(X, y, m, sample_weight=w))(
        masks
    )
    X, y = np.repeat(X, w, axis=0), np.repeat(y, w)

    def deviance(columns):
        design = np.c_[np.ones(len(y)), columns]
        return -2 * sm.MNLogit(y, design).fit(disp=False, tol=1e-12).llf

    rise = [deviance(X[:, ~mask]) - deviance(X) for mask in masks[:3]]
    assert_array_equal(tests.df, [4, 2, 6, 0])
    assert_array_equal(tests.status, [0, 0, 0, esl.Status.SINGULAR])
    close(tests.statistic[:3], rise)
    close(tests.log_p_value[:3], stats.chi2.logsf(rise, [4, 2, 6]))
