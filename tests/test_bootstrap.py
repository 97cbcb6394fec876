from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from own_fits import classification, own_ridge, positive_only_in, regression, slope
from programs import compilations
from sklearn.linear_model import LogisticRegression, Ridge

import esljax as esl

X, y = regression()
_, labels = classification()
KEY, B = jax.random.key(0), 1000


class Given(eqx.Module):
    """A model that is nothing but what it was fitted on."""

    y: jax.Array
    weight: jax.Array
    status: jax.Array


def record(X, y=None, *, sample_weight):
    return Given(y, jnp.asarray(sample_weight), jnp.int32(0))


def weights(count=B, **options):
    """The weights of each resample."""
    boot = esl.bootstrap(record, X, None, KEY, count, lambda m: m.weight, **options)
    return np.asarray(boot.samples)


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


def test_text_and_traced_labels():
    fit = partial(esl.logistic, alpha=0.05)
    boot = esl.bootstrap(fit, X, labels, KEY, B)
    peer = LogisticRegression(C=1 / (40 * 0.05), tol=1e-12)
    assert_allclose(boot.samples[0], peer.fit(X, labels, weights()[0]).coef_[0], 1e-5)
    traced = jax.jit(lambda y: esl.bootstrap(fit, X, y, KEY, B))(labels == "low")
    assert_allclose(traced.samples, boot.samples, atol=1e-9)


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
        ({"fit": record}, "no coef"),
        ({"y": np.r_[y[1:], np.nan]}, r"y\[39\]"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        esl.bootstrap(**{"fit": esl.ridge, "X": X, "y": y, "key": KEY} | change)
