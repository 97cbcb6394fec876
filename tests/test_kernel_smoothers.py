"""Local regression against R, exact arithmetic and the smoother matrix written out."""

import functools
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import shared
from numpy.testing import assert_allclose, assert_array_equal
from programs import largest_array
from sklearn.preprocessing import PolynomialFeatures

import esljax as esl
from examples import boundary_bias, many_series

PROFILES = {
    "epanechnikov": lambda t: np.maximum(1 - t**2, 0),
    "tricube": lambda t: np.maximum(1 - t**3, 0) ** 3,
    "gaussian": lambda t: np.exp(-(t**2) / 2),
}
RNG = np.random.default_rng(0)
X1 = RNG.uniform(0, 1, 40)
Y1 = np.sin(5 * X1) + RNG.normal(size=40) / 4
AT = np.linspace(0, 1, 5)


def smoother_rows(X, X_new, bandwidth=None, span=None, degree=1, kernel="tricube"):
    """ESL 6.8 for each query, by a pseudo-inverse."""
    X, X_new = (np.reshape(a, (len(a), -1)) for a in (X, X_new))

    def row(x):
        distance = np.linalg.norm(X - x, axis=1)
        width = bandwidth or np.sort(distance)[int(span * len(X) + 1e-9) - 1]
        root = np.sqrt(PROFILES[kernel](distance / width))
        basis = PolynomialFeatures(degree).fit_transform((X - x) / width)
        return np.linalg.pinv(root[:, None] * basis)[0] * root

    return np.array([row(x) for x in X_new])


def bone():
    table = shared.columns("bone.data", "\t")
    female = table["gender"] == "female"
    return table["age"][female], table["spnbmd"][female], np.arange(9, 26.1, 0.5)


@pytest.mark.parametrize(
    "case_id",
    [f"bone_female_span_{s}_degree_{d}" for d in range(3) for s in (0.3, 0.75)]
    + [f"prostate_2d_span_0.6_degree_{d}" for d in (1, 2)],
)
def test_loess_matches_r(case_id):
    case = shared.reference("loess", case_id)
    X, y, X_new = (case.data.X, case.data.y, case.data.X_new) if case.data else bone()
    model = esl.local_regression(X, y, **case.args)
    assert_allclose(model.predict(X_new), case.outputs["predict"], atol=1e-11)
    if case.args["degree"] == 1:
        assert_allclose(model.std_error(X_new), case.outputs["se"], rtol=1e-10)
        assert_allclose(model.df, case.outputs["trace_hat"], rtol=1e-10)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("kernel", "degree"), [("epanechnikov", 1), ("tricube", 0), ("gaussian", 2)]
)
def test_fixed_bandwidth_matches_r(kernel, degree):
    case = shared.reference("kernel", f"{kernel}_degree_{degree}")
    x, y, x_new = bone()
    model = esl.local_regression(
        x, y, bandwidth=case.args["width"], degree=degree, kernel=kernel
    )
    rows = np.asarray(model.equivalent_kernel(x_new))
    assert_allclose(rows @ y, case.outputs["predict"], atol=1e-12)
    assert_allclose(
        np.linalg.norm(rows, axis=1), case.outputs["weight_norm"], rtol=1e-10
    )
    assert_allclose(model.df, case.outputs["trace_hat"], rtol=1e-10)
    assert_allclose(model.loo, case.outputs["loo_mse"], rtol=1e-10)


@pytest.mark.parametrize("name", ["gaussian_underflow", "tied_x"])
def test_hard_inputs(name):
    shared.assert_hard_input(esl.local_regression, f"local_regression_{name}")


@pytest.mark.usefixtures("x32")
def test_empty_window_is_nan_alone_and_adds_no_gradient():
    case = shared.hard_input("local_regression_empty_window")
    model = shared.fit_hard_input(esl.local_regression, case)
    assert model.ok
    assert_allclose(model.predict(case["X_new"]), [3.5, np.nan, 7.5], rtol=1e-6)
    slopes = jax.grad(lambda at: jnp.nansum(model.predict(at)))(case["X_new"])
    assert_allclose(slopes[:, 0], [1, 0, 1], atol=1e-5)


def test_statistics_are_those_of_the_repeated_rows():
    counts = np.random.default_rng(1).integers(0, 4, 40)
    Y = np.column_stack([Y1, X1**2])
    hidden = np.where(counts == 0, np.nan, X1)
    model = esl.local_regression(hidden, Y, span=0.4, sample_weight=counts)
    x, y = X1.repeat(counts), Y.repeat(counts, axis=0)
    S, rows = smoother_rows(x, x, span=0.4), smoother_rows(x, AT, span=0.4)
    residuals = y - S @ y
    sigma = np.sqrt((residuals**2).sum(axis=0) / ((np.eye(len(x)) - S) ** 2).sum())
    assert_allclose(model.sigma, sigma)
    assert_allclose(model.std_error(AT), np.outer(np.linalg.norm(rows, axis=1), sigma))
    assert_allclose(model.gcv, np.mean((residuals / (1 - S.trace() / len(x))) ** 2, 0))
    assert_allclose(model.loo, np.mean((residuals.T / (1 - S.diagonal())) ** 2, 1))


def test_leave_one_out_of_an_isolated_row_does_not_cancel():
    x = np.r_[X1[:-1], 2.0]
    model = esl.nadaraya_watson(x, Y1, bandwidth=0.05, kernel="gaussian")
    exponents = -(((x[:, None] - x) / 0.05) ** 2) / 2 - np.diag(np.full(40, np.inf))
    weights = np.exp(exponents - exponents.max(axis=1, keepdims=True))
    assert_allclose(model.loo, np.mean((Y1 - weights @ Y1 / weights.sum(axis=1)) ** 2))


@pytest.mark.parametrize(("p", "degree"), [(1, 9), (3, 3)])
def test_polynomials_are_reproduced_at_and_past_the_boundary(p, degree):
    rng = np.random.default_rng(2)
    X, X_new = (
        rng.uniform(0, 1, (90, p)),
        np.outer([-0.05, 0, 0.5, 1, 1.05], np.ones(p)),
    )
    features = PolynomialFeatures(degree).fit(X)
    coef = rng.normal(size=features.n_output_features_)
    model = esl.local_regression(
        X, features.transform(X) @ coef, span=0.5, degree=degree
    )
    assert_allclose(model.predict(X_new), features.transform(X_new) @ coef, rtol=1e-8)


def test_steeply_falling_weights_match_exact_arithmetic():
    x, at, bandwidth = np.arange(8.0), [-6.0, -2.5, 3.2, 12.0], 0.4

    def exact(x0):
        weights = [Fraction(w) for w in PROFILES["gaussian"]((x - x0) / bandwidth)]
        u = [Fraction(a) - Fraction(x0) for a in x]
        s0, s1, s2 = (
            sum(w * a**k for w, a in zip(weights, u, strict=True)) for k in range(3)
        )
        entries = (
            w * (s2 - a * s1) / (s0 * s2 - s1**2)
            for w, a in zip(weights, u, strict=True)
        )
        return [float(entry) for entry in entries]

    model = esl.local_regression(x, x, bandwidth=bandwidth, kernel="gaussian")
    assert_allclose(model.equivalent_kernel(at), [exact(x0) for x0 in at], atol=1e-12)


def test_ties_lower_the_degree_and_may_fill_a_span():
    x, at = np.arange(4.0).repeat(10), [1.0, 1.2, 1.5, 2.9, -1.0]
    means = Y1.reshape(4, 10).mean(axis=1)
    narrow = esl.local_regression(x, Y1, span=0.1, degree=2)
    assert_allclose(
        narrow.predict(at), [*means[[1, 1]], means[1:3].mean(), *means[[3, 0]]]
    )
    two_levels = esl.local_regression(x, Y1, span=0.6, degree=2)
    assert_allclose(two_levels.predict(at)[1], 0.8 * means[1] + 0.2 * means[2])


def test_span_counts_rows_as_written_and_widens_past_one():
    x = np.arange(100.0)

    def reach(span):
        model = esl.nadaraya_watson(x, x, span=span)
        return np.asarray(model.equivalent_kernel([0.0])[0])

    assert np.count_nonzero(reach(0.29)) == 28
    weights = PROFILES["tricube"](x / (99 * 2))
    assert_allclose(reach(4.0), weights / weights.sum())
    with pytest.warns(esl.FitWarning, match="span·n"):
        assert np.isnan(reach(0.005)).all()


@pytest.mark.parametrize(
    "settings", [{"span": 0.03}, {"bandwidth": 0.004, "kernel": "gaussian"}]
)
def test_skipping_distant_rows_changes_nothing(settings):
    x, at = np.random.default_rng(3).uniform(0, 1, 500), np.linspace(0, 1, 8401)
    rows = esl.nadaraya_watson(x, x, **settings).equivalent_kernel(at)
    expected = smoother_rows(x, at[::700], degree=0, **settings)
    assert_allclose(np.asarray(rows)[::700], expected, atol=1e-12)


@pytest.mark.usefixtures("x32")
def test_float32_survives_extreme_units_and_levels():
    X, X_new = np.column_stack([X1, Y1]), np.column_stack([AT, np.sin(5 * AT)])
    y = (1e5 + Y1**2).astype(np.float32)
    expected = smoother_rows(X, X_new, span=0.5) @ y.astype(float)
    for unit in (1, 1e-25, 1e25):
        model = esl.local_regression(np.float32(unit * X), y, span=0.5)
        assert_allclose(model.predict(np.float32(unit * X_new)), expected, rtol=1e-7)


def test_a_function_can_be_the_kernel():
    model = esl.nadaraya_watson(X1, Y1, span=0.25, kernel=lambda t: t <= 1)
    nearest = np.argsort(np.abs(AT[:, None] - X1), axis=1)[:, :10]
    assert_allclose(model.predict(AT), Y1[nearest].mean(axis=1))


def test_a_batch_keeps_its_axes_and_its_memory_bounded():
    fit = jax.vmap(functools.partial(esl.nadaraya_watson, bandwidth=0.3))
    models = fit(np.stack([X1, X1 + np.nan]), np.stack([Y1, Y1]))
    df = smoother_rows(X1, X1, 0.3, degree=0).trace()
    assert_allclose(models.df, [df, np.nan])
    series = jax.ShapeDtypeStruct((10_000, 200), float)
    assert largest_array(lambda x, y: fit(x, y).gcv, series, series) <= 4 * series.size


@pytest.mark.parametrize("criterion", ["loo", "gcv"])
def test_selection_follows_the_scores(criterion):
    tuned = esl.select_bandwidth(X1, Y1, criterion=criterion)
    widths, scores = np.asarray(tuned.bandwidths), np.asarray(tuned.mean_loss)
    assert_allclose(np.diff(np.log(widths), 2), 0, atol=1e-12)

    def score(width):
        S = smoother_rows(X1, X1, width)
        leverage = S.diagonal() if criterion == "loo" else S.trace() / 40
        return np.mean(((Y1 - S @ Y1) / (1 - leverage)) ** 2)

    assert_allclose(scores[6::6], [score(width) for width in widths[6::6]])
    assert widths[0] < tuned.bandwidth == widths[np.nanargmin(scores)] < widths[-1]
    assert tuned.span is None


def test_selection_passes_over_candidates_that_cannot_be_scored():
    tuned = esl.select_bandwidth(X1, Y1, spans=[0.01, 0.3, 1.0], degree=0)
    assert_array_equal(np.isnan(tuned.mean_loss), [True, False, False])
    assert (tuned.status, tuned.span, tuned.bandwidth) == (0, 0.3, None)
    with pytest.warns(esl.FitWarning, match="no candidate"):
        esl.select_bandwidth(X1, Y1, spans=[0.001, 0.01, 0.02], degree=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "either bandwidth"),
        ({"bandwidth": 1.0, "span": 0.5}, "either bandwidth"),
        ({"bandwidth": 0.0}, "bandwidth must be finite and positive"),
        ({"bandwidth": [1.0, 2.0]}, "bandwidth must have shape"),
        ({"bandwidth": 1e-60}, "when X is float32"),
        ({"span": 0.5, "degree": 1.5}, "degree"),
        ({"span": 0.5, "kernel": "box"}, "kernel must be one of"),
        ({"span": 0.5, "kernel": lambda t: 1 - t}, "non-negative"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        esl.local_regression(np.float32(X1), Y1, **settings)


def test_too_many_terms_are_refused():
    with pytest.raises(ValueError, match="more than 500 terms"):
        esl.local_regression(np.eye(40), Y1, span=0.5, degree=2)


@pytest.mark.usefixtures("x32")
def test_example_shows_that_a_slope_removes_boundary_bias(tmp_path):
    knn, constant, line, quadratic = boundary_bias.main(tmp_path / "bias.png").values()
    assert min(knn, constant) > 0.2
    assert max(abs(line), abs(quadratic)) < 0.02


@pytest.mark.usefixtures("x32")
def test_example_gives_faster_series_narrower_windows(tmp_path):
    speed, bandwidth, coverage = many_series.main(40, tmp_path / "series.png")
    assert np.corrcoef(np.log(speed), np.log(bandwidth))[0, 1] < -0.5
    assert 0.8 < coverage < 0.97
