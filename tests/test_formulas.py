"""Formulas, against statsmodels' own."""

import inspect
import json
import pickle
import zipfile
from functools import partial

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from tables import dummies, wages

import esljax as esl

DATA, NEW = wages(), wages(20, seed=1).assign(age=np.linspace(30, 50, 20))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (
            "wage ~ bspline(age, df=5) + education * year",
            "wage ~ bs(age, df=5) + education * year",
        ),
        ("log(wage) ~ education * site - 1", "np.log(wage) ~ education * site - 1"),
        ("wage ~ site / age + education:hours", None),
        ("wage ~ (age + site + education)^2", "wage ~ (age + site + education)**2"),
        ("wage ~ C(year) + I((age + 1)^2 / 3)", "wage ~ C(year) + I((age + 1)**2 / 3)"),
        ("wage ~ . - claims - insured", "wage ~ age + year + education + site + hours"),
        (
            "wage ~ I(center(age)^2) + sqrt(hours)",
            "wage ~ I(center(age)**2) + np.sqrt(hours)",
        ),
        ("wage ~ I((age > 40) & (site == 'east'))", None),
        ("wage ~ age:hours + age:site", None),
    ],
)
def test_fits_and_predictions_are_those_of_statsmodels(ours, theirs):
    model, expected = esl.ols(ours, DATA), smf.ols(theirs or ours, DATA).fit()
    assert len(model.coef) + model.fit_intercept == len(expected.params)
    assert_allclose(model.predict(NEW), expected.predict(NEW), rtol=1e-8)
    assert_allclose(esl.summary(model, DATA).sigma, expected.scale**0.5, rtol=1e-8)


@pytest.mark.quick
def test_an_analysis_names_its_terms_and_keeps_its_knots(tmp_path):
    formula = "wage ~ natural_spline(age, df=4) + education * year"
    knots = np.quantile(DATA.age, [0.25, 0.5, 0.75]).tolist()
    basis = f"cr(age, knots={knots}, constraints='center')"
    model = esl.ols(formula, DATA)
    expected = smf.ols(f"wage ~ {basis} + education * year", DATA).fit()
    table = esl.summary(model, DATA).to_frame().set_index("term")
    assert table.index[1] == "natural_spline(age, df=4)[1]"
    for term in ("education[College]", "education[Advanced]:year", "year"):
        row = expected.summary2().tables[1].loc[term.replace("[", "[T.")]
        assert_allclose(table.loc[term, ["estimate", "std_error"]], row[:2], rtol=1e-6)
    esl.save(tmp_path / "model", model)
    for copy in (esl.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert jax.tree.structure(copy) == jax.tree.structure(model)
        assert_allclose(
            copy.predict(pl.from_pandas(NEW)), expected.predict(NEW), rtol=1e-8
        )
    bands = esl.predict_interval(model, DATA, NEW)
    assert_allclose(bands.std_error, expected.get_prediction(NEW).se_mean, rtol=1e-6)
    leverage = expected.get_influence().hat_matrix_diag
    assert_allclose(esl.diagnostics(model, DATA).leverage, leverage, rtol=1e-6)


@pytest.mark.usefixtures("x32")
def test_an_interaction_with_the_year_is_right_in_float32():
    formula = "wage ~ age + education * year"
    table = esl.summary(esl.ols(formula, DATA), DATA).to_frame().set_index("term")
    expected = smf.ols(formula, DATA).fit()
    order = [
        term.replace("[", "[T.").replace("intercept", "Intercept")
        for term in table.index
    ]
    assert_allclose(table.std_error, expected.bse[order], rtol=5e-3)
    assert_allclose(table.statistic, expected.tvalues[order], atol=5e-3)


def test_names_may_hold_spaces_accents_dots_and_signs():
    names = {"wage": "pay ($)", "age": "âge réel", "hours": "dose.µg", "site": "a^b"}
    model = esl.ols(
        "`pay ($)` ~ log(`âge réel`) + sqrt(dose.µg) + `a^b`",
        DATA.rename(columns=names),
    )
    expected = smf.ols("wage ~ np.log(age) + np.sqrt(hours) + site", DATA).fit()
    assert_allclose(model.coef, expected.params.iloc[[2, 3, 1]])
    assert model.feature_names[2] == "a^b[west]"


def test_an_offset_reaches_predictions_folds_and_inference():
    formula, poisson = (
        "claims ~ education + offset(log(hours))",
        partial(esl.glm, family="poisson"),
    )
    model = poisson(formula, DATA)
    expected = smf.poisson("claims ~ education", DATA, exposure=DATA.hours).fit(disp=0)
    assert_allclose(
        model.predict(NEW), expected.predict(NEW, exposure=NEW.hours), rtol=1e-7
    )
    assert_allclose(model(NEW.iloc[0]), model.predict(NEW)[0])
    assert_allclose(esl.summary(model, DATA).std_error, expected.bse, rtol=1e-6)
    assert_allclose(
        esl.predict_interval(model, DATA, NEW).prediction, model.predict(NEW)
    )
    cv = esl.cross_validate(poisson, formula, DATA, folds=2)
    assert_allclose(
        cv.predictions[:120], poisson(formula, DATA[120:]).predict(DATA[:120])
    )
    piped = esl.pipeline(esl.standardize, poisson)(formula, DATA)
    assert_allclose(piped.predict(NEW), model.predict(NEW))


def test_a_cox_model_takes_its_response_and_strata():
    data = DATA.assign(event=DATA.insured == "yes")
    model = esl.cox("Surv(hours, event) ~ age + education + strata(site)", data)
    columns = dummies(data[["age", "education"]])
    expected = sm.PHReg(data.hours, columns, data.event, strata=data.site).fit()
    assert_allclose(esl.summary(model, data).std_error, expected.bse, rtol=1e-6)
    assert_allclose(model.survival(NEW, 2.0), model.survival(NEW, 2.0, strata=NEW.site))
    assert 0.5 < model.concordance(data) < 0.7


def test_strata_reach_the_fits_of_groups_and_resamples(tmp_path):
    data = DATA.assign(event=DATA.insured == "yes", half=np.arange(len(DATA)) % 2)
    formula, odd = "Surv(hours, event) ~ age + strata(site)", data[data.half == 1]
    expected = sm.PHReg(odd.hours, odd[["age"]], odd.event, strata=odd.site).fit()
    groups = esl.by_group(esl.cox, formula, data, "half", summary=True)
    assert_allclose(groups.summaries.std_error[1], expected.bse, rtol=1e-6)
    esl.save(tmp_path / "groups.npz", groups)
    model, new = esl.load(tmp_path / "groups.npz")[1], NEW[NEW.site == NEW.site.max()]
    assert_allclose(model.survival(new, 40), esl.cox(formula, odd).survival(new, 40))
    with pytest.raises(ValueError, match="elsewhere"):
        model.survival(new.assign(site="elsewhere"), 40)
    boot = esl.bootstrap(esl.cox, formula, odd, jax.random.key(0), 5)
    assert_allclose(boot.estimate, expected.params, rtol=1e-6)
    with pytest.raises(ValueError, match="strata"):
        esl.by_group(esl.ols, "hours ~ age + strata(site)", data, "half")


def test_a_groups_summary_drops_the_rows_whose_strata_were_null():
    data = DATA.assign(event=DATA.insured == "yes", half=np.arange(len(DATA)) % 2)
    data["site"] = data.site.mask(np.arange(len(data)) % 25 == 1)
    formula, odd = "Surv(hours, event) ~ age + strata(site)", data[data.half == 1]
    whole = odd[odd.site.notna()]
    expected = sm.PHReg(
        whole.hours, whole[["age"]], whole.event, strata=whole.site
    ).fit()
    model = esl.by_group(esl.cox, formula, data, "half", missing="drop")[1]
    assert_allclose(esl.summary(model, odd).std_error, expected.bse, rtol=1e-6)
    assert_allclose(model.concordance(odd), model.concordance(whole))


def test_strata_reach_influence_and_permutations():
    data = DATA.assign(event=DATA.insured == "yes")
    formula = "Surv(hours, event) ~ age + strata(site)"
    cox = partial(esl.cox, ties="breslow")

    def peer(rows):
        return sm.PHReg(rows.hours, rows[["age"]], rows.event, strata=rows.site).fit()

    # Among 20 copies of the table, one row more or less is a twentieth of its weight.
    copies = pd.concat([data] * 20, ignore_index=True)
    change = peer(pd.concat([copies, data[:1]])).params - peer(copies[1:]).params
    found = esl.influence(cox, formula, data)
    assert_allclose(found.derivative[0], 10 * change, rtol=1e-4)
    test = esl.permutation_test(
        cox, formula, data, jax.random.key(0), 200, lambda m: m.coef, within="site"
    )
    assert_allclose(test.statistic, peer(data).params, rtol=1e-6)
    assert_allclose(test.null.std(), peer(data).bse, rtol=0.2)
    with pytest.raises(ValueError, match="no loss for a single row"):
        esl.influence(cox, formula, data, prediction_error=True)


def test_dropped_rows_are_counted_and_stay_dropped():
    data = DATA.assign(
        age=DATA.age.where(DATA.index % 10 > 0),
        insured=DATA.insured.where(DATA.index != 1).where(DATA.index != 10, "unknown"),
        site=DATA.site.where(DATA.index != 20, "north"),
        claims=np.nan,
    )
    with pytest.raises(ValueError, match="'insured'.*row 1.*missing=.drop."):
        esl.logistic("insured ~ age + site", data)
    model = esl.logistic("insured ~ age + site", data, missing="drop")
    kept = data.dropna(subset=["age", "insured"])
    expected = smf.logit("I(1 * (insured == 'yes')) ~ age + site", kept).fit(disp=0)
    table = esl.summary(model, data)
    assert_allclose(table.std_error, expected.bse.iloc[[0, 2, 1]], rtol=1e-6)
    assert "25 rows with missing values" in repr(table)


def test_columns_may_be_named_for_weights_and_clusters():
    data = DATA[["wage", "age", "hours", "year"]]
    model = esl.ols("wage ~ . - year", data=data, sample_weight="hours")
    options = {"sample_weight": "hours", "weighting": "precision", "groups": "year"}
    table = esl.summary(model, data, covariance="cluster", **options)
    expected = smf.wls("wage ~ age", data, weights=data.hours).fit(
        cov_type="cluster", cov_kwds={"groups": data.year}
    )
    assert_allclose(table.std_error, expected.bse)


@pytest.mark.parametrize(("kind", "number"), [("sequential", 1), ("marginal", 2)])
def test_anova_tests_each_term(kind, number):
    data, formula = DATA, "wage ~ education + site + age + education:age"
    table = esl.anova(formula, data, kind=kind)
    expected = sm.stats.anova_lm(smf.ols(formula, data).fit(), typ=number)
    found = table.to_frame().set_index("term")[
        ["df", "sum_of_squares", "statistic", "p_value"]
    ]
    assert_allclose(
        found, expected.loc[found.index, ["df", "sum_sq", "F", "PR(>F)"]], rtol=1e-7
    )
    assert_allclose(table.rss, expected.sum_sq["Residual"])
    assert "education:age" in repr(table)
    assert repr(esl.anova(esl.ols(formula, data), data, kind=kind)) == repr(table)


def test_tests_and_penalties_know_the_terms():
    whole, part = (
        smf.ols(f"wage ~ age{rest}", DATA).fit() for rest in (" + education", "")
    )
    for data in [
        ("wage ~ age + education", DATA),
        (DATA[["age", "education"]], DATA.wage),
    ]:
        test = esl.f_test(*data, drop="education")
        assert_allclose(
            [test.statistic, test.p_value, test.df], whole.compare_f_test(part)
        )
    fit, columns = (
        partial(esl.glm, alpha=0.05, l1_ratio=1),
        ["education", "age", "site"],
    )
    expected = fit(
        dummies(DATA[columns]).iloc[:, [1, 2, 0, 3]],
        DATA.wage,
        column_groups=[0, 0, 1, 2],
    )
    assert_allclose(
        fit(DATA[columns], DATA.wage, column_groups="terms").coef, expected.coef
    )


@pytest.mark.quick
@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("wage ~ agee", r"lacks \['agee'\]"),
        ("wage ~ age +", "Cannot read"),
        ("age + site", "needs a response"),
        ("wage ~ 1", "needs a term"),
        ("wage ~ ns(age, 3)", "not one of .*natural_spline"),
        ("wage ~ eval('1')", "not one of"),
        ("wage ~ I(age.__class__)", "lacks"),
        ("wage ~ I([age for age in age])", "may hold only"),
        ("wage ~ I((lambda: age)())", "may hold only"),
        ("wage ~ log(site)", "'site'.*'(east|west)', not numbers"),
        ("wage ~ log(age - 30)", r"column 'log\(age - 30\)'"),
        ("wage ~ I(age > 30 & hours > 2)", "own brackets"),
        ("wage ~ I(site == 'north')", "'north', which is not among"),
        ("wage ~ C(site, levels=['east'])", "does not list the level 'west'"),
        ("wage ~ age + offset(hours)", "Use glm"),
        ("wage ~ C(age):C(hours):C(wage)", "too large"),
    ],
)
def test_a_formula_that_cannot_work_says_why(formula, message):
    with pytest.raises(ValueError, match=message):
        esl.ols(formula, DATA)


def test_an_expression_in_a_file_runs_nothing(tmp_path):
    esl.save(tmp_path / "model", esl.ols("wage ~ log(age)", DATA))
    text = json.dumps(f"open({str(tmp_path / 'made')!r}, 'w')")
    with (
        zipfile.ZipFile(tmp_path / "model") as old,
        zipfile.ZipFile(tmp_path / "new", "w") as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b'"log(age)"', text.encode()))
    with pytest.raises(ValueError, match="calls a function that is not one of"):
        esl.load(tmp_path / "new").predict(NEW)
    assert not (tmp_path / "made").exists()


@pytest.mark.quick
def test_every_function_of_rows_and_a_response_takes_a_formula():
    tried = 0
    for name, function in vars(esl).items():
        names = (
            list(inspect.signature(function).parameters)
            if inspect.isfunction(function)
            else []
        )
        if "X" in names and "y" in names and names[0] != "model" and name[0] != "_":
            tried += 1
            with pytest.raises(ValueError, match=r"lacks \['absent'\]"):
                function(
                    *[esl.ols] * names.index("X"), "wage ~ absent", DATA
                ) if name != "stack" else function([esl.ols], "wage ~ absent", DATA)
    assert tried > 50


def test_a_formula_is_read_under_transforms():
    def loss(alpha):
        model = esl.ridge("wage ~ bspline(age, df=4) + site", DATA, alpha=alpha)
        return ((model.predict(NEW) - NEW.wage.to_numpy()) ** 2).mean()

    assert_allclose(
        jax.jit(jax.grad(loss))(2.0), (loss(2.001) - loss(1.999)) / 0.002, rtol=1e-5
    )
