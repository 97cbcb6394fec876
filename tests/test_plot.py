"""What is drawn is what was computed. The expected numbers come from other libraries."""

import functools

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn import discriminant_analysis, linear_model

import esljax as esl
from examples import overview

RNG = np.random.default_rng(0)
N = 40
# Names that matplotlib would otherwise hide, or fail to parse as a formula.
FRAME = pd.DataFrame(RNG.normal(size=(N, 2)), columns=["_hidden", r"$\cost$ in $$"])
X, x = FRAME.to_numpy(), FRAME.to_numpy()[:, 0]
y = X @ [2.0, -1.0] + RNG.normal(size=N)
LABELS = np.array(["a", "b", "c"])[np.digitize(y, [-1, 1])]
ALPHAS = np.array([1.0, 300.0, 0.1, 30.0])


@pytest.fixture
def ax():
    """Axes that must render at the end of the test."""
    figure, axes = plt.subplots(figsize=(4, 3), dpi=40)
    yield axes
    figure.canvas.draw()
    plt.close("all")


def legend(ax):
    return [text.get_text().replace(r"\$", "$") for text in ax.get_legend().get_texts()]


def lines(ax):
    return {line.get_label(): line.get_xydata() for line in ax.lines}


def band(ax, at):
    """The lower and upper edges of the last band, at one of its points."""
    points = ax.collections[-1].get_paths()[0].vertices
    return np.unique(points[points[:, 0] == at, 1])


def test_path_is_sorted_and_named_by_the_frame(ax):
    path = esl.ridge_path(FRAME, y, alphas=ALPHAS)
    assert esl.plot.coefficient_path(path, ax=ax) is ax
    alphas = np.sort(ALPHAS)[::-1]
    expected = [linear_model.Ridge(alpha).fit(X, y).coef_[0] for alpha in alphas]
    assert_allclose(lines(ax)["_hidden"], np.c_[alphas, expected])
    assert legend(ax) == list(FRAME.columns)
    assert ax.get_xscale() == "log"

    squares = np.linalg.svd(X - X.mean(axis=0), compute_uv=False) ** 2
    df = (squares / (squares + alphas[:, None])).sum(axis=1)
    by_df = esl.plot.coefficient_path(path, against="df")
    assert by_df is not ax
    assert_allclose(by_df.lines[1].get_xdata(), df)


def test_wide_path_names_only_the_largest_columns(ax):
    wide = np.random.default_rng(1).normal(size=(N, 12))
    responses = np.c_[y, wide[:, 2:] @ np.arange(5, 15)]
    path = esl.ridge_path(wide, responses, alphas=ALPHAS / 100)
    with pytest.raises(ValueError, match="2 responses or classes.*output="):
        esl.plot.coefficient_path(path)
    esl.plot.coefficient_path(path, output=1, ax=ax)
    assert legend(ax) == [f"x{j}" for j in range(2, 12)]
    assert len(ax.collections[0].get_segments()) == 2


@pytest.mark.quick
def test_cv_curve_marks_both_penalties(ax):
    esl.plot.cv_curve(esl.ridge_cv(X, y, alphas=ALPHAS), ax=ax)
    alphas = np.sort(ALPHAS)
    errors = linear_model.RidgeCV(alphas, store_cv_results=True).fit(X, y).cv_results_
    mean, error = errors.mean(axis=0), stats.sem(errors)
    curve, least, one_se = ax.lines
    assert_allclose(curve.get_xydata(), np.c_[alphas, mean])
    assert_allclose(band(ax, alphas[1]), mean[1] + error[1] * np.array([-1, 1]))
    assert least.get_xdata()[0] == alphas[mean.argmin()]
    within = mean <= mean.min() + error[mean.argmin()]
    assert one_se.get_xdata()[0] == alphas[within].max() > least.get_xdata()[0]


def test_grid_has_a_curve_for_each_other_setting(ax):
    def fit(X, y, *, shift, scale, sample_weight):
        return esl.ols(X, scale * y + shift, sample_weight=sample_weight)

    grid = {"shift": [3.0, 0.0, -1.0], "scale": [1.0, 2.0]}
    search = esl.grid_search(fit, X, y, grid, folds=2, refit=False)
    esl.plot.cv_curve(search, ax=ax)
    assert legend(ax) == ["scale = 1", "scale = 2", "least loss at 0, 1"]
    expected = np.c_[[-1, 0, 3], search.mean_loss[::-1, 1]]
    assert_allclose(lines(ax)["scale = 2"], expected)


def test_regions_have_the_colour_of_their_class(ax):
    model = esl.lda(FRAME, LABELS)
    esl.plot.decision_regions(model, FRAME.iloc[:, ::-1], LABELS, resolution=8, ax=ax)
    left, right, bottom, top = ax.images[0].get_extent()
    centers = (np.arange(8) + 0.5) / 8
    across, up = left + centers * (right - left), bottom + centers * (top - bottom)
    peer = discriminant_analysis.LinearDiscriminantAnalysis().fit(X, LABELS)
    points = np.array([(a, b) for b in up for a in across])
    # The peer's pooled variance divides by n, which can move a point on a boundary.
    sure = peer.predict_proba(points).max(axis=1) > 0.6
    rows = ax.collections[0]
    color = dict(zip(LABELS, rows.get_facecolors()[:, :3], strict=True))
    expected = [color[label] for label in peer.predict(points[sure])]
    assert_allclose(ax.images[0].get_array().reshape(-1, 4)[sure, :3], expected, 1e-6)
    assert_allclose(rows.get_offsets(), X)
    assert (ax.get_xlabel(), legend(ax)) == ("_hidden", ["a", "b", "c"])


def test_coordinates_are_spherical_within_classes(ax):
    model = esl.lda(X, LABELS)
    esl.plot.discriminant_coordinates(model, X, LABELS, ax=ax)
    points, means = (np.array(ax.collections[i].get_offsets()) for i in (0, -1))
    within = points - means[np.unique(LABELS, return_inverse=True)[1]]
    assert_allclose(within.T @ within / (N - 3), np.eye(2), atol=1e-10)

    one = esl.plot.discriminant_coordinates(model, X, LABELS, components=(1,))
    counts = [bars.get_data().values.sum() for bars in one.patches]
    assert_array_equal(counts, np.unique(LABELS, return_counts=True)[1])


def test_band_on_a_basis_is_statsmodels_and_skips_rows_of_no_weight(ax):
    weight = (np.arange(N) > 0).astype(float)
    holed = np.where(weight, x, np.nan)
    fit = esl.pipeline(esl.polynomial_features, esl.ols)
    model = fit(holed, y, sample_weight=weight)
    esl.plot.smooth(model, holed, y, sample_weight=weight, level=0.9, ax=ax)
    grid, fitted = lines(ax)["fit"].T
    peer = sm.OLS(y[1:], np.vander(x[1:], 3)).fit().get_prediction(np.vander(grid, 3))
    assert_allclose(fitted, peer.predicted_mean)
    assert_allclose(band(ax, grid[7]), peer.conf_int(alpha=0.1)[7])
    assert len(ax.collections[0].get_offsets()) == N - 1


def test_band_of_a_flat_smoother_is_that_of_a_mean(ax):
    model = esl.nadaraya_watson(x, y, bandwidth=1e6)
    esl.plot.smooth(model, x, y, ax=ax)
    assert_allclose(
        band(ax, x.min()), stats.norm.interval(0.95, y.mean(), stats.sem(y))
    )


@pytest.mark.parametrize("kind", ["fitted", "qq", "scale", "leverage"])
def test_residuals_are_statsmodels(ax, kind):
    esl.plot.residuals(esl.ols(X, y), X, y, kind=kind, ax=ax)
    peer = sm.OLS(y, sm.add_constant(X)).fit()
    rows = peer.get_influence()
    scaled = rows.resid_studentized_internal
    across, up, extremity = {
        "fitted": (peer.fittedvalues, peer.resid, peer.resid),
        "qq": (stats.norm.ppf((stats.rankdata(scaled) - 0.5) / N), scaled, scaled),
        "scale": (peer.fittedvalues, np.abs(scaled) ** 0.5, scaled),
        "leverage": (rows.hat_matrix_diag, scaled, rows.cooks_distance[0]),
    }[kind]
    assert_allclose(ax.collections[0].get_offsets(), np.c_[across, up])
    numbered = [int(text.get_text()) for text in ax.texts]
    assert_array_equal(numbered, np.argsort(-np.abs(extremity))[:3])


def test_residuals_take_an_offset(ax):
    counts, offset = np.round(np.exp(y / 2)), np.linspace(0, 1, N)
    model = esl.glm(X, counts, family="poisson", offset=offset)
    esl.plot.residuals(model, X, counts, offset=offset, ax=ax)
    peer = sm.GLM(counts, sm.add_constant(X), sm.families.Poisson(), offset).fit()
    expected = np.c_[peer.fittedvalues, peer.resid_response]
    assert_allclose(ax.collections[0].get_offsets(), expected, atol=1e-7)
    with pytest.raises(ValueError, match="offset has shape"):
        esl.plot.residuals(model, X, counts, offset=offset[1:])


def test_a_cox_fit_shows_its_deviance_residuals(ax):
    time, site = np.exp(-y), np.resize(["a", "b"], N)
    data = {"time": time, "event": np.ones(N), "x": x, "site": site}
    model = esl.cox("Surv(time, event) ~ x + strata(site)", data)
    esl.plot.residuals(model, data, ax=ax)
    score = (x - x.mean()) * sm.PHReg(time, x, strata=site).fit().params
    at_risk = (time >= time[:, None]) & (site == site[:, None])
    expected = np.exp(score) * (1 / (at_risk @ np.exp(score)) @ at_risk)
    deviance = np.sign(1 - expected) * np.sqrt(2 * (expected - 1 - np.log(expected)))
    assert_allclose(ax.collections[0].get_offsets(), np.c_[score, deviance], atol=1e-6)
    with pytest.raises(ValueError, match="no leverage"):
        esl.plot.residuals(model, data, kind="leverage")


def test_bootstrap_shows_every_resample_and_its_interval(ax):
    def statistic(model):
        return {"coef": model.coef, "zero": 0 * model.intercept}

    boot = esl.bootstrap(esl.ols, X, y, jax.random.key(0), 50, statistic)
    esl.plot.bootstrap(boot, level=0.8, ax=ax)
    assert [t.get_text() for t in ax.get_yticklabels()] == [
        "coef[0]",
        "coef[1]",
        "zero",
    ]
    ends = np.array(ax.collections[0].get_segments())[..., 0]
    assert_allclose(ends[:2].T, np.quantile(boot.samples["coef"], [0.1, 0.9], axis=0))
    assert_array_equal(ax.patches[2].get_data().edges, 0)

    one = esl.plot.bootstrap(boot, select="b", names=["a", "b", "c"])
    counts, edges, _ = one.patches[0].get_data()
    assert_array_equal(counts, np.histogram(boot.samples["coef"][:, 1], edges)[0])
    assert counts.sum() == 50
    with pytest.raises(ValueError, match="select names"):
        esl.plot.bootstrap(boot, select="b")


def test_bias_and_variance_add_up_along_a_path(ax):
    def simulate(key, X):
        return X[:, 0] + jax.random.normal(key, (len(X),))

    fit = functools.partial(esl.ridge_path, alphas=ALPHAS)
    found = esl.bias_variance(fit, simulate, X, X, jax.random.key(0), 20)
    drawn = lines(esl.plot.bias_variance(found, ALPHAS, ax=ax))
    assert_array_equal(drawn["variance"][:, 0], np.sort(ALPHAS))
    assert np.all(np.diff(drawn["variance"][:, 1]) < 0)
    parts = sum(drawn[name][:, 1] for name in ("squared bias", "variance", "noise"))
    assert_allclose(drawn["expected error"][:, 1], parts)
    with pytest.raises(ValueError, match="one value for each"):
        esl.plot.bias_variance(found, ALPHAS[:3])


def test_what_cannot_be_drawn_is_refused_before_a_figure_opens():
    line, classes = esl.ols(X, y), esl.lda(X, LABELS)
    path = esl.ridge_path(X, y, alphas=ALPHAS)
    batch = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), line)
    refusals = {
        "Expected a path": lambda: esl.plot.coefficient_path(line),
        "names must have 2": lambda: esl.plot.coefficient_path(path, names=["a"]),
        "Expected the result of ridge_cv": lambda: esl.plot.cv_curve(path),
        "Expected a fitted classifier": lambda: esl.plot.decision_regions(line, X),
        "resolution": lambda: esl.plot.decision_regions(classes, X, resolution=10**6),
        "one of the classes": lambda: esl.plot.decision_regions(classes, X, ["d"] * N),
        "model of 1 column": lambda: esl.plot.smooth(line, X, y),
        "This is a path": lambda: esl.plot.residuals(path, X, y),
        "This is a batch": lambda: esl.plot.residuals(batch, X, y),
        r"y\[0\] is NaN": lambda: esl.plot.residuals(line, X, y * np.nan),
    }
    figures = plt.get_fignums()
    for message, draw in refusals.items():
        with pytest.raises(ValueError, match=message):
            draw()
    assert plt.get_fignums() == figures


@pytest.mark.usefixtures("x32")
@pytest.mark.exhaustive
def test_overview_is_drawn(tmp_path):
    overview.main(tmp_path)
    assert plt.imread(tmp_path / "overview.png").shape[:2] == (350, 1400)


def test_a_tuned_path_is_standardised_and_names_the_first_to_enter(ax):
    rng = np.random.default_rng(2)
    wide = rng.normal(size=(N, 14))
    response = wide @ np.r_[9, np.ones(13)] + rng.normal(size=N)
    units, alphas = np.r_[1000, np.ones(13)], np.geomspace(5, 0.01, 6)
    tuned = esl.lasso_cv(
        wide * units, response, alphas=alphas, standardize=True, folds=4
    )
    esl.plot.coefficient_path(tuned, ax=ax)
    standard = (wide - wide.mean(axis=0)) / wide.std(axis=0)
    expected = linear_model.lasso_path(standard, response, alphas=alphas, tol=1e-12)[1][
        0
    ]
    assert_allclose(lines(ax)["x0"], np.c_[alphas, expected], rtol=1e-6)
    assert ax.get_ylabel() == "standardised coefficient"
    assert legend(ax)[-2] == f"least loss at {tuned.alpha:.3g}"
    ax.figure.canvas.draw()
    assert ax.get_legend().get_window_extent().x0 >= ax.get_window_extent().x1


def test_formulas_and_logistic_pipelines_are_drawn_against_their_column(ax):
    data = pd.DataFrame({"dose": x, "pay": y, "sick": np.where(y > 1, "yes", "no")})
    esl.plot.smooth(esl.ols("pay ~ dose + I(dose^2)", data), data, ax=ax)
    grid, curve = lines(ax)["fit"].T
    assert_allclose(curve, np.polyval(np.polyfit(x, y, 2), grid))
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("dose", "pay")
    model = esl.pipeline(esl.standardize, esl.logistic)(data[["dose"]], data.sick)
    ax = esl.plot.smooth(model, data[["dose"]], data.sick)
    expected = sm.GLM(y > 1, sm.add_constant(x), sm.families.Binomial()).fit()
    bands = expected.get_prediction(sm.add_constant(grid)).conf_int()
    assert_allclose(band(ax, grid[200]), bands[200], rtol=1e-5)
    assert ax.get_ylabel() == "probability that sick is yes"


def test_roc_curves_and_confusion_matrices(ax):
    esl.plot.roc_curve(esl.roc_curve([0, 0, 1, 1], [1, 3, 2, 4]), label="$a$", ax=ax)
    assert legend(ax) == ["$a$, AUC 0.750"]
    assert_allclose(
        ax.lines[1].get_xydata(), [[0, 0], [0, 0.5], [0.5, 0.5], [0.5, 1], [1, 1]]
    )
    ax = esl.plot.confusion_matrix(esl.confusion_matrix([*"aab"], [*"abb"]))
    assert [(*t.get_position(), t.get_text()) for t in ax.texts][1:3] == [
        (1, 0, "1"),
        (0, 1, "0"),
    ]
