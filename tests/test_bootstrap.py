from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.stats
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from own_fits import (
    class_shares,
    classification,
    own_ridge,
    positive_only_in,
    record,
    regression,
    slope,
)
from programs import compilations
from sklearn.linear_model import Ridge

import esljax as esl

X, y = regression()
_, labels = classification()
KEY, B = jax.random.key(0), 1000


def weights(count=B, **options):
    """The weights of each resample."""
    boot = esl.bootstrap(record, X, None, KEY, count, lambda m: m.weight, **options)
    return np.asarray(boot.samples)


@pytest.mark.quick
def test_each_sample_is_a_fit_on_rows_drawn_with_replacement():
    counts = weights()
    assert_array_equal(counts.sum(axis=1), 40)
    assert_allclose((counts == 0).mean(), (1 - 1 / 40) ** 40, atol=0.01)
    boot = esl.bootstrap(esl.ridge, X, y, KEY, B)
    for b in range(3):
        rows = np.arange(40).repeat(counts[b].astype(int))
        assert_allclose(boot.samples[b], Ridge().fit(X[rows], y[rows]).coef_)
    assert_allclose(boot.estimate, Ridge().fit(X, y).coef_)
    assert_allclose(boot.std_error, np.std(boot.samples, axis=0, ddof=1))
    assert_allclose(boot.interval(0.9), np.quantile(boot.samples, [0.05, 0.95], axis=0))
    robust = sm.OLS(y, sm.add_constant(X)).fit(cov_type="HC1").bse[1:]
    assert_allclose(boot.std_error, robust, rtol=0.15)


@pytest.mark.parametrize("scale", [1, 100])
def test_weights_are_drawn_as_repeats(scale):
    weight = scale * (np.arange(40.0) % 4)
    counts, total = weights(sample_weight=weight), weight.sum()
    assert_array_equal(counts.sum(axis=1), total)
    assert_array_equal(counts[:, ::4], 0)
    assert_allclose(counts.mean(axis=0), weight, atol=0.25 * scale**0.5)
    assert_allclose(counts.var(axis=0), weight * (1 - weight / total), rtol=0.25)


def test_zero_weight_hides_nan():
    weight = np.arange(40.0) % 4
    holes = np.where(weight[:, None] > 0, X, np.nan), np.where(weight > 0, y, np.nan)
    full, holed = (
        esl.bootstrap(esl.ridge, *data, KEY, B, sample_weight=weight)
        for data in ((X, y), holes)
    )
    assert_allclose(holed.samples, full.samples, equal_nan=False)


def test_failed_resamples_are_left_out():
    failed = weights()[:, [3, 4]].sum(axis=1) == 0
    with pytest.warns(esl.FitWarning, match=f"{failed.sum()} of {B} .* SINGULAR"):
        boot = esl.bootstrap(own_ridge, positive_only_in([3, 4], X), y, KEY, B)
    assert boot.ok
    assert boot.n_failed == failed.sum()
    assert_array_equal(np.isnan(boot.samples[:, 0]), failed)
    assert_allclose(boot.std_error, np.nanstd(boot.samples, axis=0, ddof=1))
    assert_allclose(boot.interval(), np.nanquantile(boot.samples, [0.025, 0.975], 0))


def test_statistic_may_be_a_pytree():
    def statistic(model):
        return {"sum": model.coef.sum(), "outer": jnp.outer(model.coef, model.coef[1:])}

    boot = esl.bootstrap(own_ridge, X, y, KEY, B, statistic)
    assert_allclose(boot.std_error["outer"], np.std(boot.samples["outer"], 0, ddof=1))
    assert_allclose(
        boot.interval(0.5)[1]["sum"], np.quantile(boot.samples["sum"], 0.75)
    )


def test_bayesian_weights_are_dirichlet():
    for weight in (None, np.arange(40.0) % 4):
        drawn = weights(method="bayesian", sample_weight=weight)
        weight = np.ones(40) if weight is None else weight
        total = weight.sum()
        assert_allclose(drawn.sum(axis=1), total)
        assert_array_equal(drawn > 0, np.tile(weight > 0, (B, 1)))
        marginal = scipy.stats.beta(weight[3], total - weight[3])
        assert scipy.stats.kstest(drawn[:, 3] / total, marginal.cdf).pvalue > 0.01


@pytest.mark.parametrize("method", ["pairs", "bayesian"])
def test_groups_are_drawn_whole(method):
    groups, weight = np.array(list("abcdefghij")).repeat(4), np.arange(40.0) // 4
    drawn = weights(method=method, groups=groups, sample_weight=weight)
    assert_array_equal(drawn[:, :4], 0)
    counts = (drawn[:, 4:] / weight[4:]).reshape(B, 9, 4)
    assert_allclose(np.ptp(counts, axis=2), 0, atol=1e-12)
    assert_allclose(counts[..., 0].sum(axis=1), 9)
    assert_allclose(counts.var(), 8 / 9 if method == "pairs" else 8 / 10, rtol=0.1)


@pytest.mark.parametrize("method", ["residual", "parametric"])
def test_model_based_resamples_give_the_least_squares_errors(method):
    weight, fit = np.arange(40.0) % 4, partial(own_ridge, alpha=0.0)
    boot = esl.bootstrap(fit, X, y, KEY, B, method=method, sample_weight=weight)
    rows = np.arange(40).repeat(weight.astype(int))
    peer = sm.OLS(y[rows], sm.add_constant(X[rows])).fit()
    # The book divides the residual sum of squares by n.
    assert_allclose(boot.std_error, peer.bse[1:] * (56 / 60) ** 0.5, rtol=0.07)
    assert_allclose(boot.samples.mean(axis=0), peer.params[1:], atol=0.02)


def test_parametric_bootstrap_draws_labels():
    fit, weight = partial(class_shares, classes=["high", "low"]), np.arange(40.0) % 4
    boot = esl.bootstrap(
        fit,
        X,
        labels,
        KEY,
        B,
        lambda m: m.shares[1],
        method="parametric",
        sample_weight=weight,
    )
    share = np.average(labels == "low", weights=weight)
    assert_allclose(boot.samples.mean(), share, atol=0.01)
    assert_allclose(boot.std_error, (share * (1 - share) / 60) ** 0.5, rtol=0.07)


def test_statistic_matches_columns_by_name_where_rows_are_rearranged():
    frame = pd.DataFrame(X, columns=list("abc"))

    def both(model):
        return [model.predict_proba(rows) for rows in (frame[["c", "a", "b"]], X)]

    arguments = esl.naive_bayes, frame, labels, KEY, 4, both
    assert_allclose(*esl.bootstrap(*arguments, method="parametric").samples)
    assert_allclose(*esl.permutation_test(*arguments).null)


def test_intervals_match_scipy_on_the_same_samples():
    skewed = np.exp(y / 2)

    def mean(model):
        return model.weight @ model.y / model.weight.sum()

    boot = esl.bootstrap(record, X, skewed, KEY, B, mean, bca=True)
    earlier = SimpleNamespace(bootstrap_distribution=np.asarray(boot.samples))
    for method in ("percentile", "basic", "bca"):
        peer = scipy.stats.bootstrap(
            (skewed,), np.mean, n_resamples=0, bootstrap_result=earlier, method=method
        )
        assert_allclose(boot.interval(0.95, method), peer.confidence_interval)
    weight = np.arange(40.0) % 4
    boot = esl.bootstrap(
        record, X, skewed, KEY, B, mean, bca=True, sample_weight=weight
    )
    skewness = scipy.stats.skew(skewed.repeat(weight.astype(int)))
    assert_allclose(boot.acceleration, skewness / (6 * 60**0.5))


@pytest.mark.parametrize(("loss", "power"), [(None, 2), ("absolute_error", 1)])
def test_out_of_bag_errors_match_their_definitions(loss, power, monkeypatch):
    # Three blocks and a remainder, as for a large n.
    monkeypatch.setattr(
        "esljax._assessment.resampling.out_of_bag._BLOCK_ENTRIES", 40 * 400
    )
    boot = esl.bootstrap(
        own_ridge, X, y, KEY, B, lambda m: m.predict(X), out_of_bag=True, loss=loss
    )
    fitted = Ridge().fit(X, y).predict(X)
    training = np.mean(np.abs(y - fitted) ** power)
    out = np.mean(
        np.abs(y - np.asarray(boot.samples)) ** power, axis=0, where=weights() == 0
    ).mean()
    chance = np.mean(np.abs(y[:, None] - fitted) ** power)
    w = 0.632 / (1 - 0.368 * (out - training) / (chance - training))
    blends = [(1 - share) * training + share * out for share in (0.632, w)]
    assert_allclose(boot.error, [training, out, chance, *blends])


def test_632_plus_is_not_fooled_by_one_neighbour():
    noise = np.array(["a", "b"])[np.random.default_rng(4).permutation(40) % 2]
    fit = partial(esl.knn_classifier, k=1)
    error = esl.bootstrap(fit, X, noise, KEY, 50, out_of_bag=True).error
    assert_allclose([error.training, error.no_information], [0, 0.5])
    assert_allclose(error.point632, 0.632 * error.out_of_bag)
    assert_allclose(error.point632_plus, 0.5, atol=0.12)
    assert error.point632_plus > error.point632 + 0.05


def test_same_key_gives_the_same_result_at_any_batch_size():
    assert_array_equal(weights(batch_size=300), weights())


def test_gradient_matches_finite_differences_with_failed_resamples():
    def spread(y):
        rows = positive_only_in([3, 4], X)
        boot = esl.bootstrap(own_ridge, rows, y, KEY, 30, batch_size=10)
        return boot.std_error.sum() + boot.interval(0.8)[0].sum()

    both = jax.jit(jax.vmap(jax.value_and_grad(spread)))
    direction = np.random.default_rng(1).normal(size=40)
    expected = slope(lambda y: both(y[None])[0][0], y, direction)
    assert_allclose(both(y[None])[1][0] @ direction, expected, rtol=1e-6)


def test_bad_data_masked_by_ok_adds_nothing_to_a_gradient():
    def masked(alpha, y):
        fit = partial(esl.ridge, alpha=alpha)
        boot = esl.bootstrap(fit, X, y, KEY, 20, bca=True, out_of_bag=True)
        low, _ = boot.interval(0.5, "bca")
        return jnp.where(boot.ok, low.sum() + boot.error.point632_plus, 0)

    gradient = jax.jit(jax.value_and_grad(masked))
    assert gradient(2.0, np.r_[np.nan, y[1:]]) == (0, 0)
    expected = slope(lambda alpha: gradient(alpha, y)[0], 2.0, 1)
    assert_allclose(gradient(2.0, y)[1], expected, rtol=1e-6)


def test_new_lambda_data_and_key_compile_nothing():
    def resample(seed):
        fit, key = partial(esl.ridge, alpha=1.0 + seed), jax.random.key(seed)
        return esl.bootstrap(fit, *regression(seed), key, B, lambda m: m.coef)

    first = resample(0)
    with compilations() as compiled:
        second = resample(1)
    assert compiled == []
    assert first.samples[0, 0] != second.samples[0, 0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key": 0}, "key must be one JAX key"),
        ({"n_resamples": 1}, "n_resamples"),
        ({"statistic": "coef"}, "statistic must be a function"),
        ({"method": "wild"}, "method must be one of"),
        ({"method": "residual", "bca": True}, "need method"),
        ({"method": "residual", "groups": np.arange(40)}, "groups needs"),
        ({"loss": "squared_error"}, "only with out_of_bag"),
        ({"fit": record}, "no coef"),
        ({"y": np.r_[y[1:], np.nan]}, r"y\[39\]"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        esl.bootstrap(**{"fit": esl.ridge, "X": X, "y": y, "key": KEY} | change)
