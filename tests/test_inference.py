"""Least squares inference against R, statsmodels and NIST.

Made-up data has the shape of the prostate data, so that both share compiled programs.
"""

import jax
import numpy as np
import pandas as pd
import pytest
import shared
import statsmodels.api as sm
from checks import linear_data
from numpy.testing import assert_allclose, assert_array_equal
from programs import equations, largest_array

import esljax as esl

N, P = 67, 8
ONES = np.ones(N)
COLUMNS = "estimate", "std_error", "statistic", "p_value", "conf_low", "conf_high"


def made_up(seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(N, P)) + np.arange(P)
    return X, X[:, 0] - X[:, 3] / 3 + rng.normal(size=N) * np.exp(X[:, 0] / 2)


def repeats():
    return np.random.default_rng(1).integers(0, 4, N)


def infer(function, X, y, *args, w=ONES, fit_intercept=True, **options):
    model = esl.ols(X, y, sample_weight=w, fit_intercept=fit_intercept)
    return function(model, X, y, *args, sample_weight=w, **options)


def peer(X, y, w=None, **options):
    X, y = (a if w is None else np.repeat(a, w, axis=0) for a in (X, y))
    return sm.OLS(y, sm.add_constant(X)).fit(use_t=True, **options)


def columns(table):
    return np.column_stack([getattr(table, name) for name in COLUMNS])


def peer_columns(fit):
    return np.column_stack(
        [fit.params, fit.bse, fit.tvalues, fit.pvalues, fit.conf_int()]
    )


def close(actual, expected, rtol=1e-9):
    assert_allclose(actual, expected, rtol=rtol, atol=1e-13, equal_nan=False)


@pytest.mark.quick
@pytest.mark.parametrize("case_id", ["ols", "precision_weights", "no_intercept"])
def test_summary_matches_r(case_id):
    case = shared.reference("lm", case_id)
    table = infer(
        esl.summary,
        case.data.X,
        case.data.y,
        w=case.args.get("w", ONES),
        fit_intercept=case_id != "no_intercept",
        weighting="precision",
    )
    r = case.outputs
    expected = [r[name] for name in ("coef", "se", "t", "p", "confint_95")]
    close(columns(table), np.column_stack(expected))
    names = {"r_squared": "r2", "adjusted_r_squared": "adj_r2", "deviance": "rss"}
    names |= {"df_residual": "df_resid", "log_likelihood": "loglik"}
    for name in (*names, "sigma", "aic", "bic"):
        close(getattr(table, name), r[names.get(name, name)])


@pytest.mark.parametrize("case_id", ["ols", "precision_weights"])
def test_diagnostics_and_intervals_match_r(case_id):
    case = shared.reference("lm", case_id)
    X, y, r = case.data.X, case.data.y, case.outputs
    options = {"w": case.args.get("w", ONES), "weighting": "precision"}
    rows = infer(esl.diagnostics, X, y, **options)
    close(rows.leverage, r["hat"])
    close(rows.cooks_distance, r["cooks"])
    close(rows.standardized_residual, r["rstandard"])
    close(rows.studentized_residual, r["rstudent"])
    bands = infer(esl.predict_interval, X, y, case.data.X_new, **options)
    close(bands.prediction, r["predict"])
    close(bands.std_error, r["se_fit"])
    close(np.c_[bands.conf_low, bands.conf_high], r["confidence_95"])
    close(np.c_[bands.pred_low, bands.pred_high], r["prediction_95"])


@pytest.mark.parametrize("kind", ["classical", "HC1", "HC2"])
def test_weights_are_repeats_and_zero_hides_nan(kind):
    (X, y), w = made_up(), repeats()
    fit = peer(X, y, w, cov_type=kind.replace("classical", "nonrobust"))
    X[w == 0], y[w == 0] = np.nan, np.inf
    table = infer(esl.summary, X, y, w=w, covariance=kind)
    close(columns(table), peer_columns(fit))
    close(table.covariance, fit.cov_params())
    close(table.bic, fit.bic + np.log(w.sum()))


def test_several_responses_with_precisions_and_hc3():
    X, y = made_up()
    Y, w = np.c_[y, made_up(1)[1]], repeats() + 0.5
    table = infer(esl.summary, X, Y, w=w, weighting="precision", covariance="HC3")
    for k in range(2):
        fit = sm.WLS(Y[:, k], sm.add_constant(X), w).fit(cov_type="HC3", use_t=True)
        close(table.covariance[k], fit.cov_params())
        close(table.p_value[:, k], fit.pvalues)
        close(table.r_squared[k], fit.rsquared)
    assert "Response 1" in str(table)


@pytest.mark.parametrize(
    ("name", "digits"),
    [("Longley", 10), ("Filip", 7), ("Wampler3", 9), ("Wampler5", 9)],
)
def test_nist_certified_standard_errors(name, digits):
    X, y, certified = shared.nist(name)
    # Rows of no weight and columns of zeros bring every set to one shape.
    (n, p), (rows, width) = X.shape, (82, 10)
    X, y = np.pad(X, ((0, rows - n), (0, width - p))), np.pad(y, (0, rows - n))
    table = infer(esl.summary, X, y, w=1.0 * (np.arange(rows) < n))
    close(table.std_error[: p + 1], certified["se"], 10.0**-digits)
    close(table.sigma, certified["sigma"], 10.0**-digits)
    assert np.isnan(table.p_value[p + 1 :]).all()


def dummy_trap():
    X, y = made_up()
    X[:, 5:] = np.arange(N)[:, None] % 3 == np.arange(3)
    return X, y


def test_coefficients_that_cannot_be_estimated_are_nan():
    X, y = dummy_trap()
    table, fit = infer(esl.summary, X, y), peer(X[:, :-1], y)
    assert np.isnan(columns(table)[[0, 6, 7, 8]]).all()
    close(columns(table)[1:6], peer_columns(fit)[1:6])
    assert (table.ok, table.df_residual) == (True, fit.df_resid)
    assert "do not determine" in str(table)

    X, y = made_up()
    X[:, 1], X[:, 2] = 0, X[:, 4] * 1e-9
    lost = np.isnan(infer(esl.summary, X, y).p_value)
    assert_array_equal(np.flatnonzero(lost), [2, 3, 5])


def test_offset_of_another_column_does_not_hide_a_lost_intercept():
    X, y = dummy_trap()
    X[:, 0] += 1e13
    lost = np.isnan(infer(esl.summary, X, y).p_value)
    assert_array_equal(np.flatnonzero(lost), [0, 6, 7, 8])


def test_predictions_that_cannot_be_estimated_are_nan():
    X, y = dummy_trap()
    X_new = X[:30].copy()
    X_new[0, 5:], X_new[1, 0] = 0, np.nan
    bands = infer(esl.predict_interval, X, y, X_new, weighting="precision", level=0.8)
    expected = peer(X[:, :-1], y).get_prediction(sm.add_constant(X[2:30, :-1]))
    assert np.isnan(bands.pred_high[:2]).all()
    close(bands.pred_high[2:], expected.conf_int(obs=True, alpha=0.2)[:, 1])


def test_a_pipeline_is_summarised_on_its_features():
    X, y = made_up()
    model = esl.pipeline(esl.standardize, esl.ols)(X, y, sample_weight=ONES)
    expected = peer((X - X.mean(axis=0)) / X.std(axis=0), y)
    table = esl.summary(model, X, y, sample_weight=ONES)
    close(columns(table), peer_columns(expected))
    bands = esl.predict_interval(model, X, y, X, sample_weight=ONES)
    close(bands.std_error, expected.get_prediction().se_mean)


def test_diagnostics_describe_one_repeat():
    (X, y), w = made_up(), repeats()
    rows, expected = infer(esl.diagnostics, X, y, w=w), peer(X, y, w).get_influence()
    close(np.repeat(rows.leverage, w), expected.hat_matrix_diag)
    close(np.repeat(rows.loo_residual, w), expected.resid_press)
    close(np.repeat(rows.cooks_distance, w), expected.cooks_distance[0])
    close(np.repeat(rows.studentized_residual, w), expected.resid_studentized_external)
    assert not rows.cooks_distance[w == 0].any()


def test_row_of_leverage_one_has_no_left_out_residual():
    X, y = made_up()
    X[:, 2] = np.arange(N) == 5
    rows = infer(esl.diagnostics, X, y)
    assert_array_equal(np.flatnonzero(np.isnan(rows.loo_residual)), [5])
    with pytest.warns(esl.FitWarning, match="leverage 1"):
        assert np.isnan(infer(esl.summary, X, y, covariance="HC2").p_value).all()


def test_f_test_matches_r():
    case = shared.reference("lm", "anova")
    test = esl.f_test(case.data.X, case.data.y, [2, 5, 6, 7], sample_weight=ONES)
    close([test.statistic, test.p_value], [case.outputs["f"], case.outputs["p"]])
    assert str(test) == "F(4, 58) = 1.670, p = 0.169"


def test_f_test_counts_the_rank_that_is_lost():
    (X, y), w = dummy_trap(), repeats()
    frame = pd.DataFrame(X, columns=list("abcdefgh"))
    test = esl.f_test(frame, y, ["f", "g", "h"], sample_weight=w)
    expected = peer(X[:, :-1], y, w).compare_f_test(peer(X[:, :5], y, w))
    close([test.statistic, test.p_value, test.df], expected)
    close(
        esl.f_test(X, y, range(P), sample_weight=w).statistic,
        peer(X[:, :-1], y, w).fvalue,
    )
    with pytest.warns(esl.FitWarning, match="nothing is left to test"):
        assert np.isnan(esl.f_test(X, y, 7, sample_weight=w).p_value)


def test_f_test_of_contrasts():
    (X, y), rng = made_up(), np.random.default_rng(2)
    C, value = rng.normal(size=(3, P + 1)), rng.normal(size=3)

    def check(test, expected):
        close([test.statistic, test.p_value], [expected.fvalue, expected.pvalue])

    check(esl.f_test(X, y, contrast=C, value=value), peer(X, y).f_test((C, value)))
    C[2], value[2] = C[0] - C[1], value[0] - value[1]
    check(
        esl.f_test(X, y, contrast=C, value=value), peer(X, y).f_test((C[:2], value[:2]))
    )
    with pytest.warns(esl.FitWarning, match="contradicts"):
        assert np.isnan(esl.f_test(X, y, contrast=C, value=value + 1).p_value)

    X, y = dummy_trap()
    unit, zeros = np.eye(P + 1), np.zeros(3)
    differences = unit[[6, 7, 6]] - unit[[8, 8, 7]]
    expected = peer(X[:, :-1], y).f_test(unit[6:8, :-1])
    check(esl.f_test(X, y, contrast=differences, value=zeros), expected)
    with pytest.warns(esl.FitWarning, match="collinear"):
        assert np.isnan(esl.f_test(X, y, contrast=unit[6:], value=zeros).p_value)


@pytest.mark.usefixtures("x32")
def test_float32_batch_with_offsets_extreme_units_and_failures():
    X, y = made_up()
    X = (X * np.logspace(-20, 20, P) + 1e4 * np.logspace(-20, 20, P)).astype(np.float32)
    Y = np.float32([y + 1e5, y, y, y, 0 * y])
    W = np.float32([repeats(), 1e6 * ONES, ONES / N, -ONES, ONES])
    tables = jax.jit(jax.vmap(lambda y, w: infer(esl.summary, X, y, w=w)))(Y, W)
    failures = [esl.Status.TOO_FEW_ROWS, esl.Status.BAD_INPUT, esl.Status.NOT_FINITE]
    assert_array_equal(tables.status, [0, 0, *failures])
    assert np.isnan(tables.p_value[2:]).all()
    assert tables.log_p_value.dtype == np.float32

    Z = X.astype(float) / np.logspace(-20, 20, P) - 1e4
    fit = peer(Z, Y[0].astype(float), repeats())
    assert_allclose(
        tables.std_error[0, 1:], fit.bse[1:] / np.logspace(-20, 20, P), 2e-5
    )
    assert_allclose(tables.log_p_value[0, 1:], np.log(fit.pvalues[1:]), 1e-3)
    # With 67 million rows p underflows, and its log is near its limit, −n/2·log(1 + t²/df).
    fit = peer(Z, Y[1].astype(float))
    limit = -1e6 * N / 2 * np.log1p(fit.tvalues[1] ** 2 / fit.df_resid)
    assert_allclose(tables.log_p_value[1, 1], limit, 1e-4)


def test_derivative_matches_finite_differences():
    (X, y), w = made_up(), repeats() + 0.5
    model = esl.ols(X, y, sample_weight=w)
    direction = np.random.default_rng(3).normal(size=X.shape)

    def moved(step):
        weight = w + step * direction[:, 0]
        table = esl.summary(model, X + step * direction, y, sample_weight=weight)
        return table.conf_low.sum() + table.log_p_value.sum()

    close(jax.jit(jax.grad(moved))(0.0), (moved(1e-6) - moved(-1e-6)) / 2e-6, 1e-6)


def test_diagnostics_form_no_hat_matrix_and_keep_standard_arithmetic():
    X, y = np.ones((5000, 3)), np.ones(5000)

    def rows(X, y):
        return infer(esl.diagnostics, X, y, w=None)

    # The fit holds the columns, a column of ones and the response in one array.
    assert largest_array(rows, X, y) <= 5000 * (3 + 2)
    program = equations(jax.make_jaxpr(rows)(X, y).jaxpr)
    products = [e for e in program if e.primitive.name == "dot_general"]
    assert all("HIGHEST" in str(e.params["precision"]) for e in products)


def test_table_names_the_columns_of_a_frame_in_any_order():
    X, y = made_up()
    frame = pd.DataFrame(X, columns=["dose", *"bcdefgh"])
    y = y + 1e7 * X[:, 0]
    model = esl.ols(frame, y, sample_weight=ONES)
    lines = str(esl.summary(model, frame.iloc[:, ::-1], y, sample_weight=ONES)).split(
        "\n"
    )
    assert lines[2].split() == ["estimate", "std", "error", "t", "p", "2.5%", "97.5%"]
    name, *cells = lines[5].split()
    assert name == "b"
    assert_allclose(np.float64(cells), peer_columns(peer(X, y))[2], rtol=5e-3)
    assert lines[4].startswith("dose")
    assert int(lines[4].split()[4].split("e")[1]) < -350


def test_table_becomes_a_frame_and_html_in_which_names_stay_text():
    X, y = made_up()
    frame = pd.DataFrame(X, columns=["<b>dose</b>", *"bcdefgh"])
    table = infer(esl.summary, frame, y)
    for backend in ("pandas", "polars"):
        rows = table.to_frame(backend)
        assert list(rows["term"]) == ["intercept", *frame]
        close(np.asarray(rows["std_error"]), peer(X, y).bse)
    assert "<th>&lt;b&gt;dose&lt;/b&gt;</th>" in table._repr_html_()


def test_other_data_than_the_fit_saw_is_noticed():
    X, y = made_up()
    with pytest.warns(esl.FitWarning, match="sample_weight that it was fitted on"):
        esl.summary(esl.ols(X, y, sample_weight=repeats()), X, y, sample_weight=ONES)


def test_bad_arguments_are_named():
    X, y = made_up()
    model = esl.ols(X, y, sample_weight=ONES)
    batch = jax.tree.map(lambda leaf: leaf[None], model)
    for call, message in [
        (
            lambda: jax.eval_shape(lambda: esl.summary(esl.ridge(X, y), X, y)),
            "bootstrap",
        ),
        (lambda: esl.summary(batch, X, y), "jax.vmap"),
        (lambda: esl.summary(model, X[:, :3], y), "3 columns"),
        (lambda: esl.summary(model, X, y[:, None]), r"y must have shape \(67,\)"),
        (lambda: esl.summary(model, X, y * np.nan, sample_weight=ONES), r"y\[0\]"),
        (lambda: esl.summary(model, X, y, level=95), "level"),
        (lambda: esl.summary(model, X, y, covariance="HC4"), "covariance"),
        (lambda: esl.diagnostics(model, X, y, weighting="inverse"), "weighting"),
        (lambda: esl.f_test(X, y), "either drop"),
        (lambda: esl.f_test(X, y, []), "at least one"),
        (lambda: esl.f_test(X, y, [8]), "not a column"),
        (lambda: esl.f_test(X, y, [True, False]), "not a column"),
        (
            lambda: esl.f_test(X, y, contrast=np.ones((2, 3))),
            "contrast must have shape",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_clustered_errors_and_the_overall_f_test():
    X, y, _ = linear_data(60, 3)
    model, firms = esl.ols(X, y), np.arange(60) // 4
    peer = sm.OLS(y, sm.add_constant(X))
    for options, expected in [
        ({}, peer.fit()),
        (
            {"covariance": "cluster", "groups": firms.astype(str)},
            peer.fit(
                cov_type="cluster", cov_kwds={"groups": firms, "df_correction": False}
            ),
        ),
    ]:
        table = esl.summary(model, X, y, **options)
        assert_allclose(table.std_error, expected.bse)
        assert_allclose(table.f_statistic, expected.fvalue)
        assert_allclose(table.f_p_value, expected.f_pvalue, rtol=1e-6)
        assert f"F(3, 56) = {float(expected.fvalue):#.4g}" in str(table)
    with pytest.raises(ValueError, match="need each other"):
        esl.summary(model, X, y, groups=firms)
    with pytest.raises(ValueError, match="two clusters"):
        esl.summary(model, X, y, covariance="cluster", groups=0 * firms)


def test_a_logistic_fit_has_clustered_errors_and_a_band():
    X, y, _ = linear_data(60, 3)
    labels, firms, design = (
        y + 3 * np.sin(np.arange(60)) > y.mean(),
        np.arange(60) // 4,
        sm.add_constant(X),
    )
    model, peer = (
        esl.logistic(X, labels),
        sm.GLM(1.0 * labels, design, sm.families.Binomial()),
    )
    table = esl.summary(model, X, labels, covariance="cluster", groups=firms)
    expected = peer.fit(tol=1e-13, cov_type="cluster", cov_kwds={"groups": firms})
    assert_allclose(table.std_error, expected.bse, rtol=1e-6)
    band = esl.predict_interval(model, X, labels, X[:4])
    expected = peer.fit(tol=1e-13).get_prediction(design[:4]).conf_int()
    assert_allclose(
        np.column_stack([band.conf_low, band.conf_high]), expected, rtol=1e-6
    )
