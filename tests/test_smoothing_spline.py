import functools

import jax
import numpy as np
import pytest
import shared
from numpy.testing import assert_allclose, assert_array_equal
from scipy.interpolate import CubicSpline, make_smoothing_spline
from scipy.optimize import minimize_scalar

import esljax as esl

# One size throughout, that of the bone data, so that programs are shared.
N = 259
AT = np.linspace(0.5, 9.5, 35)


def bone():
    table = shared.columns("bone.data", "\t")
    female = table["gender"] == "female"
    return table["age"][female], table["spnbmd"][female], np.arange(9, 26.1, 0.5)


def series(seed=0, n=N):
    rng = np.random.default_rng(seed)
    x = np.linspace(0, 10, n) + rng.uniform(-3, 3, n) / n
    return x, np.sin(x) + rng.normal(size=n) / 3


def smoother_matrix(x, alpha):
    """(I + alpha·K)⁻¹, with K from the curvature of the natural interpolants."""
    curvature, gaps = (
        CubicSpline(x, np.eye(len(x)), bc_type="natural")(x, 2),
        np.diff(x),
    )
    a, b = curvature[:-1], curvature[1:]
    K = (a.T * gaps) @ (2 * a + b) / 6 + (b.T * gaps) @ (a + 2 * b) / 6
    return np.linalg.inv(np.eye(len(x)) + alpha * K)


@pytest.mark.quick
@pytest.mark.parametrize("name", ["df_4", "df_12", "df_25", "lambda_1"])
def test_matches_r_on_tied_unsorted_rows(name):
    case, (x, y, x_new) = shared.reference("smooth_spline", f"exact_{name}"), bone()
    setting = case.args if "df" in case.args else {"alpha": case.args["lambda"]}
    model = esl.smoothing_spline(x, y, **setting)
    assert_allclose(model.predict(x_new), case.outputs["predict"], atol=1e-10)
    assert_allclose(
        [model.alpha, model.df, model.gcv, model.loo],
        [case.outputs[key] for key in ("lambda", "df", "gcv", "loo_mse")],
        rtol=1e-8,
    )


def test_fit_and_standard_errors_match_the_smoother_matrix():
    x, y = series()
    model, S = esl.smoothing_spline(x, y, alpha=0.3), smoother_matrix(x, 0.3)
    at = np.linspace(-3, 13, 35)
    inside = np.clip(at, x[0], x[-1])
    weights = CubicSpline(x, S, bc_type="natural")
    kernel = weights(inside) + (at - inside)[:, None] * weights(inside, 1)
    sigma = np.sqrt(((y - S @ y) ** 2).sum() / (N - np.trace(S)))
    assert_allclose(model.predict(at), kernel @ y, atol=1e-8)
    assert_allclose(model.std_error(at), sigma * np.linalg.norm(kernel, axis=1), 1e-7)


def test_many_rows_are_swept_in_blocks_with_the_same_fit_and_gradient():
    x, y = series(n=4099)
    alpha, peer = 0.5, functools.partial(make_smoothing_spline, x)

    def total(y):
        fitted = esl.smoothing_spline(x, y, alpha=alpha).predict(AT)
        return fitted.sum(), fitted

    gradient, fitted = jax.grad(total, has_aux=True)(y)
    assert_allclose(fitted, peer(y, lam=alpha)(AT), atol=1e-6)
    # The fit is linear in y.
    change = series(1, len(x))[1]
    assert_allclose(gradient @ change, peer(change, lam=alpha)(AT).sum(), atol=1e-5)


def test_the_limits_are_the_interpolant_and_the_line():
    x, y = series()
    limits = {
        (0, N): CubicSpline(x, y, bc_type="natural")(AT),
        (np.inf, 2): np.polyval(np.polyfit(x, y, 1), AT),
    }
    for (alpha, df), expected in limits.items():
        for setting in ({"alpha": alpha}, {"df": df}):
            model = esl.smoothing_spline(x, y, **setting)
            assert_allclose(model.predict(AT), expected, atol=1e-10)
            assert model.df == pytest.approx(df)


def test_alpha_follows_df_at_the_right_rate():
    x, y = series(n=40)
    alpha, rate = jax.jvp(
        lambda df: esl.smoothing_spline(x, y, df=df).alpha, (6.0,), (1.0,)
    )
    S = smoother_matrix(x, float(alpha))
    assert rate == pytest.approx(float(alpha) / np.trace(S @ S - S))


def test_gcv_chooses_for_each_response_and_has_a_derivative():
    x, y = series(n=40)
    Y = np.column_stack([y, np.sin(2 * x) + (y - np.sin(x)) / 3])
    direction = np.random.default_rng(1).normal(size=Y.shape)

    def best_alpha(y):
        def gcv(t):
            S = smoother_matrix(x, np.exp(t))
            return np.mean((y - S @ y) ** 2) / (1 - np.trace(S) / len(x)) ** 2

        return np.exp(minimize_scalar(gcv, bracket=(-3, -2), tol=1e-12).x)

    alphas, change = jax.jvp(
        lambda Y: esl.smoothing_spline(x, Y).alpha, (Y,), (direction,)
    )
    here, ahead, behind = (
        np.array([best_alpha(y) for y in (Y + step * direction).T])
        for step in (0, 1e-3, -1e-3)
    )
    assert_allclose(alphas, here, rtol=1e-5)
    assert_allclose(change, (ahead - behind) / 2e-3, rtol=5e-3)


@pytest.mark.usefixtures("x32")
@pytest.mark.parametrize(("x_unit", "y_unit"), [(1, 1), (1e-20, 1e25), (1e20, 1e-25)])
def test_float32_holds_on_many_rows_in_any_units(x_unit, y_unit):
    """SciPy solves the same problem on 200 distinct x, with the ties pooled."""
    rng = np.random.default_rng(2)
    distinct, which = np.linspace(0, 10, 200), rng.integers(0, 200, 50_000)
    y = np.sin(distinct[which]) + rng.normal(size=len(which))
    counts = np.bincount(which)
    means = np.bincount(which, y) / counts
    alpha = 40.0
    eigenvalues = 1 / np.linalg.eigvals(
        (np.linalg.inv(smoother_matrix(distinct, alpha)) - np.eye(200)) / counts
        + np.eye(200)
    )
    model = esl.smoothing_spline(
        distinct[which] * x_unit, y * y_unit, df=eigenvalues.real.sum()
    )
    expected = make_smoothing_spline(distinct, means, counts, lam=alpha)(AT)
    assert_allclose(
        np.asarray(model.predict(AT * x_unit)) / y_unit, expected, atol=2e-4
    )


def test_bad_settings_and_too_few_distinct_rows():
    x, y = series()
    for args, options, message in [
        ((x, y), {"df": 4, "alpha": 1}, "not both"),
        ((x, y), {"df": 1.5}, "df must be"),
        ((x, y), {"df": N + 1}, "df must be"),
        ((np.column_stack([x, x]), y), {}, "one column"),
    ]:
        with pytest.raises(ValueError, match=message):
            esl.smoothing_spline(*args, **options)
    with pytest.warns(esl.FitWarning, match="no fewer than its df"):
        model = esl.smoothing_spline(x.round(), y, df=12)
    assert_array_equal(model.predict(AT), np.nan)


def test_loo_is_nan_if_a_row_cannot_be_left_out():
    assert np.isnan(
        esl.smoothing_spline([0.0, 0, 0, 1], series()[1][:4], alpha=1.0).loo
    )
