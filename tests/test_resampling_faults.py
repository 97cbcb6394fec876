"""Ties, uneven draws, and resamples or folds that would mislead."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from own_fits import class_shares, record, regression
from scipy import stats
from sklearn.datasets import load_iris
from sklearn.linear_model import LinearRegression

import esljax as esl

X, Y = regression()
KEY = jax.random.key(0)


def counts(weight, n_resamples, n=None):
    rows = np.zeros(len(weight) if n is None else n, "float32")
    boot = esl.bootstrap(
        record, rows, None, KEY, n_resamples, lambda m: m.weight, sample_weight=weight
    )
    return np.asarray(boot.samples, float)


@pytest.mark.quick
@pytest.mark.parametrize("offset", [0, 100])
def test_permutations_that_tie_give_fishers_p_value(x32, offset):
    arm, y = np.repeat([0.0, 1.0], 20), offset + np.tile(np.arange(20) < 6, 2)
    test = esl.permutation_test(
        esl.ols, arm, y, KEY, 4000, lambda m: m.coef[0], alternative="greater"
    )
    exact = stats.fisher_exact([[6, 14], [6, 14]], alternative="greater").pvalue
    assert_allclose(test.p_value, exact, atol=0.025)
    assert_allclose(
        test.p_value * 4001, 1 + (np.round(20 * test.null) >= 0).sum(), atol=0.01
    )


def test_bca_counts_resamples_that_tie_as_half(x32):
    y = (np.arange(40) < 3) * 1.0
    boot = esl.bootstrap(esl.ols, X, y, KEY, 2000, lambda m: m.level, bca=True)
    whole = np.round(40 * np.asarray(boot.samples))
    bias = stats.norm.ppf(np.mean(whole < 3) + np.mean(whole == 3) / 2)
    z = bias + stats.norm.ppf([0.025, 0.975])
    levels = stats.norm.cdf(bias + z / (1 - stats.skew(y) / (6 * 40**0.5) * z))
    assert_allclose(
        boot.interval(0.95, "bca"), np.quantile(whole, levels) / 40, atol=1e-4
    )


def test_an_undefined_bca_interval_warns():
    def distinct(model):
        return (model.weight > 0).sum()

    boot = esl.bootstrap(record, X, None, KEY, 50, distinct, bca=True)
    with pytest.warns(esl.FitWarning, match="undefined.*percentile"):
        assert np.isnan(boot.interval(0.9, "bca")).all()


@pytest.mark.quick
def test_a_key_keeps_its_resamples_on_small_data(x32):
    """They are JAX's plain draws."""
    n = 2**16
    for key, drawn in zip(jax.random.split(KEY, 2), counts(None, 2, n), strict=True):
        rows = jax.random.randint(key, (n,), 0, n)
        assert_array_equal(drawn, np.bincount(rows, minlength=n))


@pytest.mark.parametrize("weighted", [False, True])
def test_millions_of_rows_are_drawn_evenly(x32, weighted):
    """At this size 2³² / n is half way between integers, so a remainder is at its worst."""
    n = int(2**32 / 400.5) // 2 * 2
    weight = np.tile(np.float32([0.1, 1.9]), n // 2) if weighted else None
    drawn = counts(weight, 2, n).sum(axis=0)
    expected = 2 * (np.ones(n) if weight is None else weight.astype(float))
    for part in (slice(n // 2), slice(0, n, 2), slice(-n // 500, None)):
        mean = expected[part].sum()
        assert abs(drawn[part].sum() - mean) < 4 * np.sqrt(mean * (1 - mean / (2 * n)))


def test_billions_of_repeats_have_the_multinomial_variance(x32):
    weight = np.float32([3, 500, 1e8, 2e8, 3e8, 4e8])
    drawn, share = counts(weight, 4000), weight / weight.sum()
    assert_allclose(drawn.var(axis=0), weight * (1 - share), rtol=0.1)
    assert (
        abs(drawn.mean(axis=0) - weight) < 4 * np.sqrt(weight / 4000) + 1e-7 * weight
    ).all()


def chosen_model(X, y, sample_weight):
    return esl.ridge_cv(X, y, alphas=[1.0, 10.0], sample_weight=sample_weight).model


@pytest.mark.parametrize(
    "fit",
    [
        esl.smoothing_spline,
        partial(esl.select_bandwidth, bandwidths=[5.0, 9.0]),
        esl.pipeline(esl.standardize, jax.jit(chosen_model)),
    ],
    ids=["spline", "bandwidth", "wrapped ridge"],
)
def test_resampling_rows_warns_of_a_fit_that_tunes_itself(fit):
    def call(function, **options):
        return jax.eval_shape(lambda: function(fit, X[:, 0], Y, KEY, 5, **options))

    boot = partial(esl.bootstrap, statistic=lambda model: model.predict(X[:3, 0]))
    for function in (boot, esl.bag):
        with pytest.warns(esl.FitWarning, match="tunes itself.*residual"):
            call(function)
    assert call(boot, method="residual").samples.shape == (5, 3)


def test_resampling_is_quiet_at_a_fixed_penalty_or_with_folds():
    for fit in (partial(esl.smoothing_spline, df=4), partial(esl.ridge_cv, folds=3)):
        bagged = jax.eval_shape(lambda fit=fit: esl.bag(fit, X[:, 0], Y, KEY, 5))
        assert bagged.member_status.shape == (5,)


@pytest.mark.quick
def test_folds_that_hold_a_whole_class_warn():
    rows, y = load_iris(return_X_y=True)

    def fit(X, y, sample_weight, alpha=1.0):
        return class_shares(
            X, jnp.asarray(y), classes=range(3), sample_weight=sample_weight
        )

    for assess in (
        partial(esl.cross_validate, fit, rows, y),
        partial(esl.grid_search, fit, rows, y, {"alpha": [1, 2]}),
    ):
        with pytest.warns(esl.FitWarning, match="classes 0, 1, 2.*stratify") as caught:
            assess(3)
        assert len(caught) == 1
        assert assess(3, stratify=True).ok


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_constant_response_has_no_p_value_under_any_mask(dtype):
    rng = np.random.default_rng(0)
    rows, y = rng.normal(size=(1000, 3)).astype(dtype), np.full(1000, 5.1)

    def tests(w):
        model = esl.ols(rows, y, sample_weight=w)
        return esl.summary(model, rows, y, sample_weight=w)

    tables = jax.vmap(tests)(rng.random((30, 1000)) > 0.02)
    assert np.isnan(tables.p_value[:, 1:]).all()
    assert not tables.ok.any()


def test_rounding_is_no_evidence_in_an_exact_fit(x32):
    rows = np.random.default_rng(0).normal(size=(1000, 3)).astype("float32")
    y = 1 + 2 * rows[:, 0] - rows[:, 2]
    with pytest.warns(esl.FitWarning, match="fitted exactly"):
        table = esl.summary(esl.ols(rows, y), rows, y)
    assert_array_equal(table.p_value, [0, 0, np.nan, 0])
    for hypothesis in ({"drop": [1]}, {"contrast": [1, 0, 2]}):
        with pytest.warns(esl.FitWarning, match="exactly"):
            assert np.isnan(esl.f_test(rows, y, **hypothesis).p_value)


BINOMIAL = partial(esl.glm, family="binomial")
SUCCESS = (np.arange(40) % 3 == 0).astype(int)


def test_validation_rows_of_a_binomial_fit_may_have_any_two_labels():
    def tuned(y):
        rows = X[:30], y[:30], {"alpha": 1.0}
        return esl.tune(BINOMIAL, *rows, validation=(X[30:], y[30:]))

    assert_allclose(tuned(SUCCESS + 1).loss, tuned(SUCCESS).loss)
    with pytest.raises(ValueError, match="no gradient"):
        esl.tune(BINOMIAL, X, SUCCESS, {"alpha": 1.0}, loss="one_minus_auc")


def test_degrees_of_freedom_of_a_binomial_fit_take_any_two_labels():
    assert_allclose(
        *(esl.degrees_of_freedom(BINOMIAL, X, SUCCESS + shift) for shift in (0, 1))
    )


@pytest.mark.parametrize("options", [{"method": "residual"}, {"out_of_bag": True}])
def test_a_fit_that_takes_no_weights_is_only_resampled_by_rows(options):
    with pytest.raises(ValueError, match="needs a fit with a sample_weight"):
        esl.bootstrap(lambda X, y: esl.ols(X, y), X[:, :1], Y, KEY, **options)


def test_a_statistic_that_is_nan_gets_no_standard_error():
    with pytest.warns(esl.FitWarning, match="NaN in the data"):
        boot = esl.bootstrap(np.mean, np.append(Y, np.nan), key=KEY, n_resamples=20)
    assert np.isnan(boot.std_error)


def test_a_plain_statistic_takes_a_dict_of_columns():
    options = {"key": KEY, "n_resamples": 20}
    boot = esl.bootstrap(lambda d: d["y"].mean(), {"y": Y, "x": X[:, 0]}, **options)
    assert_allclose(boot.samples, esl.bootstrap(np.mean, Y, **options).samples)


def test_n_folds_alone_does_not_pass_for_cross_validation():
    with pytest.warns(esl.FitWarning, match="Pass folds=5"):
        esl.permutation_test(esl.ols, X, Y, KEY, n_permutations=9, n_folds=5)


def test_one_forward_fold_with_any_weight_is_too_few():
    period = np.arange(40) // 14
    with pytest.warns(esl.FitWarning, match="TOO_FEW_ROWS"):
        esl.lasso_cv(X, Y, folds=period, forward=True, sample_weight=1.0 * (period < 2))


def test_losses_that_tie_only_by_rounding_are_flagged(x32):
    x, noise = np.random.default_rng(0).normal(size=(2, 150_000))
    # Each response comes with x and with −x, so the observed slope is zero.
    x, noise = np.append(x, -x), np.tile(noise, 2)
    with pytest.warns(esl.FitWarning, match="p-value too large"):
        esl.permutation_test(esl.ols, x, noise, KEY, 19)
    assert esl.permutation_test(esl.ols, x, noise + x / 50, KEY, 19).p_value == 0.05


@pytest.mark.parametrize("held_as", ["arrays", "formula", "frame"])
def test_a_fit_that_assigns_to_its_arguments_changes_no_other_refit(held_as):
    def rescaled(X, y, sample_weight):
        X *= 2
        y *= 6
        sample_weight /= 10
        return esl.ols(X, y, sample_weight=sample_weight)

    rows, target, weight = X.copy(), Y.copy(), np.ones(len(X))
    table = dict(zip("abc", rows.T, strict=True), y=target)
    if held_as == "frame":
        rows, target = pd.DataFrame(rows, columns=[*"abc"]), pd.Series(target)
    data = ("y ~ a + b + c", table) if held_as == "formula" else (rows, target)
    boot = esl.bootstrap(rescaled, *data, KEY, 20, sample_weight=weight)
    drawn = counts(np.ones(len(X)), 20)
    for coef, own in zip(boot.samples, drawn, strict=True):
        assert_allclose(coef, 3 * LinearRegression().fit(X, Y, own).coef_)
    assert_array_equal(np.c_[rows, target, weight], np.c_[X, Y, np.ones(len(X))])
