"""Additive models against mgcv, and against SciPy's smoothing spline."""

import json
from functools import partial

import jax
import numpy as np
import pytest
import shared
import statsmodels.api as sm
from checks import assert_derivatives, exhaustive
from numpy.testing import assert_allclose
from scipy import interpolate, stats
from tables import wages

import esljax as esl
from examples import heart_disease

DATA = wages()
DATA = DATA.assign(cost=(DATA.claims + 0.5) / DATA.hours, spread=DATA.claims**2 // 2)
BY_LEVEL = "wage ~ s(age, by=education) + education + site"


@pytest.mark.parametrize("dtype", ["f4", exhaustive("f8")])
@pytest.mark.parametrize("name", ["gam_one_term", "gam_three_terms", "gam_binomial"])
def test_matches_r(name, dtype):
    file = json.loads(shared.path("reference", "models.json").read_text())
    (case,) = (case for case in file["cases"] if case["id"] == name)
    data = {k: np.array(v, dtype) for k, v in file["data"][case["data"]].items()}
    model, expect = esl.gam(data["X"], data["y"], **case["args"]), case["expect"]
    rtol = 5e-3 if dtype == "f4" else 1e-3
    assert_allclose(model.predict(data["X_new"]), expect["predict"], rtol=rtol)
    assert_allclose(
        model.std_error(data["X_new"]), expect["predict_std_error"], rtol=rtol
    )
    assert_allclose(model.df, expect["df"], rtol=rtol)


# From mgcv 1.8-41 with bs="cr" and method="REML": means and errors at three rows, and df.
MGCV = {
    "surface": (
        "wage ~ te(age, hours) + s(year) + education",
        "gaussian",
        [7.89236, 6.102308, 5.380118, 0.2032491, 0.1140191, 0.1459772, 15.55796],
    ),
    "offset": (
        "claims ~ s(age) + education + offset(log(hours))",
        "poisson",
        [2.018552, 4.274643, 3.547008, 0.1385838, 0.3441184, 0.383988, 5.949264],
    ),
    "gamma": (
        "cost ~ s(age) + s(hours, k=5)",
        "gamma",
        [1.992633, 1.51607, 1.404752, 0.1654736, 0.09274948, 0.1250481, 4.537205],
    ),
    "theta": (
        "spread ~ s(age) + s(hours, k=5)",
        "negative_binomial",
        [1.733311, 11.17509, 8.436488, 0.4807498, 1.687896, 1.756878, 6.209835],
    ),
    "probit": (
        "insured ~ s(age) + education",
        esl.families.Binomial("probit"),
        [0.7833766, 0.4890815, 0.3144967, 0.04911273, 0.06868023, 0.07779532, 4.715977],
    ),
    "inverse_gaussian": (
        "cost ~ s(age)",
        "inverse_gaussian",
        [1.734492, 1.589565, 1.472676, 0.09840998, 0.08675001, 0.1189453, 3.170724],
    ),
}


@pytest.mark.parametrize(
    "name",
    [
        "surface",
        "theta",
        *map(exhaustive, ["offset", "gamma", "probit", "inverse_gaussian"]),
    ],
)
def test_other_terms_and_families_match_mgcv(name):
    """`year` has seven distinct values, for which mgcv was given seven knots."""
    formula, family, expected = MGCV[name]
    model = esl.gam(formula, DATA, family=family)
    found = np.hstack([model.predict(DATA[:3]), model.std_error(DATA[:3]), model.df])
    assert_allclose(found, expected, rtol=1e-3)
    if name == "theta":
        assert_allclose(model.family.theta, 0.9177312, rtol=1e-4)


@pytest.mark.quick
def test_a_curve_for_each_level_with_its_summary_and_picture(tmp_path):
    esl.save(tmp_path / "model", esl.gam(BY_LEVEL, DATA))
    model = esl.load(tmp_path / "model")
    table = esl.summary(model, DATA)
    assert_allclose(model.predict(DATA[:3]), [7.016609, 6.222149, 5.349324], rtol=1e-5)
    assert table.terms == (
        "intercept",
        "education[College]",
        "education[Advanced]",
        "site[west]",
    )
    assert_allclose(table.estimate, [4.668495, 1.023099, 2.011950, 0.518198], rtol=1e-5)
    assert_allclose(
        table.std_error, [0.0756782, 0.0939697, 0.0890844, 0.0742157], rtol=1e-5
    )
    assert_allclose(
        [table.log_likelihood, table.sigma**2], [-194.0372, 0.31147], rtol=1e-4
    )
    terms = table.terms_to_frame()
    assert terms.term[1:3].tolist() == ["site", "s(age):education[School]"]
    assert_allclose(terms.df, [2, 1, 3.378919, 3.736703, 1.600410], rtol=1e-4)
    assert_allclose(model.reference_df[2:], [4.198415, 4.599676, 1.983329], rtol=1e-4)
    # The last three are mgcv's testStat with type=1, which rounds the rank.
    assert_allclose(
        terms.statistic[1:], [6.98233**2, 25.06789, 28.0797, 39.85028], rtol=1e-4
    )
    assert "s(age):education[Advanced]  1.60" in str(table)

    effects, _ = model.partial_effects(DATA)
    linear = np.asarray(effects[:, :2])
    assert_allclose(linear.mean(axis=0), 0, atol=1e-12)
    assert np.ptp(model.predict(DATA) - effects.sum(axis=1)) < 1e-12
    axes = esl.plot.partial_effects(model, DATA)
    assert [tick.get_text() for tick in axes[0].get_xticklabels()] == [
        "School",
        "College",
        "Advanced",
    ]
    age, curve = axes[2].lines[0].get_data()
    rows = {"age": age, "education": ["School"] * len(age), "site": ["east"] * len(age)}
    assert_allclose(curve, model.predict(rows) - model.intercept, atol=1e-10)
    with pytest.warns(esl.FitWarning, match="not converged on these data"):
        esl.summary(model, DATA[:-9])


def test_a_level_with_no_rows_harms_no_other():
    kept = DATA.education != "School"
    model = esl.gam(BY_LEVEL, DATA, sample_weight=kept)
    assert model.term_df[2] == 0
    table = esl.summary(model, DATA, sample_weight=kept)
    assert np.isnan(table.estimate).tolist() == [True, True, True, False]
    # With its knots in the same places, the fit without that level is the same.
    rest = DATA[kept].assign(
        education=DATA.education[kept].cat.remove_unused_categories()
    )
    assert_allclose(
        model.predict(rest), esl.gam(BY_LEVEL, rest).predict(rest), rtol=1e-6
    )


def test_a_given_alpha_with_a_knot_at_each_value_is_the_smoothing_spline():
    x = np.sort(np.random.default_rng(0).uniform(0, 30, 12))
    y = np.sin(x / 4) + np.cos(x**2) / 3
    model = esl.gam(x, y, n_knots=15, alpha=7.0)
    grid = np.linspace(x[0], x[-1], 20)
    assert_allclose(
        model.predict(grid),
        interpolate.make_smoothing_spline(x, y, lam=7.0)(grid),
        atol=1e-9,
    )


@pytest.mark.usefixtures("x32")
def test_lines_end_at_one_degree_of_freedom_and_null_terms_are_seldom_significant():
    rng = np.random.default_rng(0)
    X = np.column_stack(
        [rng.normal(size=(200, 2)), np.arange(200) % 2, np.full(200, 3.0)]
    )
    Y = 2 * X[:, 0] + X[:, 2] + rng.normal(size=(200, 200))

    def fit(y):
        model = esl.gam(X, y, n_knots=6)
        return model, esl.summary(model, X, y).term_p_value

    models, p_values = jax.vmap(fit)(Y)
    assert models.ok.all()
    # REML finds a line about two times in three. Two values allow nothing else, and one nothing.
    straight = np.abs(models.term_df[:, :2] - 1).max(axis=1) < 1e-4
    assert 0.3 < straight.mean() < 0.6
    assert_allclose(models.term_df[:, 2:], np.tile([1, 0], (200, 1)), atol=1e-3)
    first = int(straight.argmax())
    line = sm.OLS(Y[first], sm.add_constant(X[:, :3])).fit()
    assert_allclose(models[first].predict(X), line.fittedvalues, atol=1e-4)
    assert_allclose(p_values[first, 1], line.pvalues[2], rtol=1e-2)
    assert stats.binomtest(int((p_values[:, 1] < 0.05).sum()), 200, 0.05).pvalue > 0.01


@pytest.mark.parametrize(
    "family",
    [
        *map(
            exhaustive,
            ["negative_binomial", esl.families.Tweedie(1.5), esl.families.Huber(1.0)],
        )
    ],
)
def test_derivatives_pass_through_the_choice_of_smoothness(family):
    def total(x, y):
        model = esl.gam(x, y, family=family, n_knots=5, tol=1e-10)
        return model.predict(x[:3]).sum() + model.df

    x = DATA.age.to_numpy()
    y = (
        DATA.wage if isinstance(family, esl.families.Huber) else DATA.spread + 0.5
    ).to_numpy()
    assert esl.gam(x, y, family=family, n_knots=5).term_df[0] > 1.5
    assert_derivatives(total, x, y)


@pytest.mark.parametrize(
    ("family", "hard"),
    [("gaussian", [97, 522, 1212]), exhaustive("poisson", [80, 237, 590, 603])],
)
def test_a_flat_criterion_is_searched_to_its_minimum(family, hard):
    """These responses give a flat minimum, one that a jump passes, or an almost linear term."""
    rng, n = np.random.default_rng(0), 400
    X = rng.uniform(-1, 1, size=(n, 4)).astype(np.float32)
    X[:, 1], X[:, 2] = X[:, 1] + 0.7 * X[:, 3], np.exp(X[:, 2] * 1.5)
    eta = np.sin(3 * X[:, 0]) + 0.5 * X[:, 1] + 0.2 * X[:, 2] + 0.3 * X[:, 3]
    if family == "gaussian":
        Y = eta + 0.3 * rng.normal(size=(1500, n))
    else:
        Y = rng.poisson(np.exp(eta + 1), size=(1500, n))
    direction = rng.normal(size=n).astype(np.float32)
    fit = partial(esl.gam, family=family, smooth=(0, 1, 2), n_knots=8)

    @jax.jit
    def slope(y):
        return jax.jvp(lambda y: fit(X, y).predict(X), (y,), (direction * y,))[1]

    for y in Y[hard].astype(np.float32):
        ahead, behind = (
            fit(X.astype(float), y + step * (direction * y).astype(float), tol=1e-10)
            for step in (1e-7, -1e-7)
        )
        assert ahead.ok
        expected = (ahead.predict(X) - behind.predict(X)) / 2e-7
        assert_allclose(slope(y), expected, atol=0.02 * np.abs(expected).max())


def test_an_assessment_passes_the_smooth_terms_on():
    folds = np.arange(len(DATA)) % 2
    found = esl.cross_validate(esl.gam, BY_LEVEL, DATA, folds)
    held_out = esl.gam(BY_LEVEL, DATA, sample_weight=folds).predict(DATA[::2])
    assert_allclose(found.predictions[::2], held_out, rtol=1e-8)


@pytest.mark.exhaustive
def test_a_bootstrap_names_the_linear_coefficients():
    boot = esl.bootstrap(esl.gam, "wage ~ s(age) + site", DATA, jax.random.key(0), 200)
    table = esl.summary(esl.gam("wage ~ s(age) + site", DATA), DATA)
    assert tuple(boot.to_frame().term) == table.terms
    assert_allclose(boot.std_error, table.std_error[1:], rtol=0.2)


@pytest.mark.exhaustive
@pytest.mark.usefixtures("x32")
def test_knots_too_uneven_for_float32_are_flagged():
    with pytest.warns(esl.FitWarning, match="extremely skewed"):
        esl.gam(np.exp(DATA.age.to_numpy() / 1.5), DATA.wage)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (partial(esl.ols, "wage ~ s(age)"), "which this fit lacks. Use gam"),
        (partial(esl.gam, "wage ~ s(education)"), "numeric columns.*not 'education'"),
        (partial(esl.gam, "wage ~ s(age):site"), "a term by itself"),
        (partial(esl.gam, "wage ~ s(age, bs='tp')"), r"look like s\(age\)"),
        (partial(esl.gam, "wage ~ s(age, by=hours)"), "'hours' is not one"),
        (partial(esl.gam, "wage ~ s(age) + te(age, hours)"), "'age' is in two smooths"),
        (partial(esl.gam, "wage ~ s(age, k=2)"), "n_knots must be a whole number"),
        (partial(esl.gam, "wage ~ te(age, hours, k=60)"), "at most 2,000 coefficients"),
        (partial(esl.gam, "wage ~ s(age)", smooth=["age"]), "not both"),
        (partial(esl.gam, "wage ~ s(age)", alpha=[1.0, 2.0]), "alpha must have shape"),
        (partial(esl.gam, "wage ~ age", smooth=["height"]), "not 'height'"),
    ],
)
def test_terms_that_cannot_work_say_why(call, message):
    with pytest.raises(ValueError, match=message):
        call(DATA)


@pytest.mark.usefixtures("x32")
def test_the_heart_disease_example(tmp_path, capsys):
    model = heart_disease.main(shared.path("data"), tmp_path / "heart.png")
    assert model.ok
    # The book's Table 4.2 has 0.94 for a family history.
    assert 0.8 < model.coef[0] < 1.1
    assert "s(tobacco)" in capsys.readouterr().out


def test_the_summary_of_a_separated_gam_offers_no_estimate():
    X = np.random.default_rng(0).normal(size=(40, 3))
    labels = X[:, 0] > 0
    with pytest.warns(esl.FitWarning, match="SEPARATED"):
        table = esl.summary(
            esl.gam(X, labels, family="binomial", smooth=[1]), X, labels
        )
    assert np.isnan(table.estimate).all()
    assert np.isnan(table.term_log_p_value).all()
