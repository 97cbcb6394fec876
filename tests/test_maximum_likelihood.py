from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import statsmodels.api as sm
from jax.scipy.stats import norm, poisson
from numpy.testing import assert_allclose, assert_array_equal
from own_fits import regression
from programs import compilations, largest_array

import esljax as esl

X, y = regression()
COUNTS = np.random.default_rng(1).poisson(np.exp(y / 4))
START = {"coef": np.zeros(3), "level": 0.0}


def log_linear(params, row):
    x, count = row
    return poisson.logpmf(count, jnp.exp(params["level"] + x @ params["coef"]))


def gaussian(params, value):
    return norm.logpdf((value - params[0]) / params[1]) - jnp.log(params[1])


def flat(tree):
    return np.r_[tree["level"], tree["coef"]]


def glm(rows=slice(None), **options):
    return sm.Poisson(COUNTS[rows], sm.add_constant(X[rows])).fit(
        disp=False, tol=1e-12, **options
    )


@pytest.mark.quick
def test_poisson_regression_matches_statsmodels_in_any_units():
    fit, peer = esl.maximum_likelihood(log_linear, START, (X, COUNTS)), glm()
    assert_allclose(flat(fit.params), peer.params)
    assert_allclose(flat(fit.std_error), peer.bse)
    assert_allclose(fit.covariance[:3, :3], peer.cov_params()[1:, 1:])
    assert_allclose(
        [fit.log_likelihood, fit.aic, fit.bic], [peer.llf, peer.aic, peer.bic]
    )
    units = np.array([1e-9, 1, 1e9])
    with compilations() as compiled:
        fit = esl.maximum_likelihood(log_linear, START, (X * units, COUNTS), tol=1e-9)
    assert compiled == []
    assert_allclose(flat(fit.params)[1:] * units, peer.params[1:])


def test_optimiser_sandwich_and_weights():
    weight = np.arange(40.0) % 3
    fit = esl.maximum_likelihood(
        log_linear,
        START,
        (np.where(weight[:, None] > 0, X, np.nan), COUNTS),
        sample_weight=weight,
        covariance="sandwich",
        optimizer=optax.adam(0.05),
    )
    peer = glm(np.arange(40).repeat(weight.astype(int)), cov_type="HC0")
    assert_allclose(flat(fit.params), peer.params, atol=1e-6)
    assert_allclose(flat(fit.std_error), peer.bse, rtol=1e-5)


def test_failures_are_named():
    fit = partial(esl.maximum_likelihood, log_linear, START)
    with pytest.warns(esl.FitWarning, match="SINGULAR"):
        assert np.isnan(fit((X[:, [0, 1, 0]], COUNTS)).std_error["coef"]).all()
    with pytest.warns(esl.FitWarning, match="NOT_CONVERGED"):
        fit((X, COUNTS), max_iter=1)
    with pytest.warns(esl.FitWarning, match="no regular maximum"):
        fit((np.c_[X[:, :2], COUNTS == 0], COUNTS))
    with pytest.warns(esl.FitWarning, match="NOT_FINITE"):
        fit((X, COUNTS - 1))
    with pytest.raises(ValueError, match=r"data\[0\]\[39, 0\]"):
        fit((np.r_[X[1:], [[np.nan] * 3]], COUNTS))
    with pytest.raises(ValueError, match="share their rows"):
        fit((X, COUNTS[1:]))
    with pytest.raises(ValueError, match="one number for one row"):
        esl.maximum_likelihood(gaussian, [0, 1], X)


@pytest.mark.usefixtures("x32")
def test_float32_from_far_away_where_the_likelihood_is_not_concave():
    values = (1e4 + y).astype(np.float32)
    fit = esl.maximum_likelihood(gaussian, [9e3, 1e4], values)
    deviation = values.astype(float).std()
    assert fit.params.dtype == np.float32
    assert_allclose(fit.params, [values.astype(float).mean(), deviation], rtol=1e-5)
    assert_allclose(fit.std_error, deviation / np.sqrt([40, 80]), rtol=1e-4)


def test_implicit_derivatives_match_those_of_the_closed_form():
    def by_fit(values, shift):
        fit = esl.maximum_likelihood(
            lambda p, v: gaussian(p, v * shift), [0, 1], values
        )
        return jnp.where(fit.ok, fit.params.prod() + fit.std_error[0], 0)

    def by_formula(values, shift):
        return (values * shift).std() * ((values * shift).mean() + 40**-0.5)

    def gradients(function):
        return jax.jit(jax.vmap(jax.grad(function, (0, 1)), (0, None)))

    batch = np.stack([y, np.r_[np.nan, y[1:]]])
    for found, expected in zip(
        *(gradients(f)(batch, 2.0) for f in (by_fit, by_formula)), strict=True
    ):
        assert_allclose(found[0], expected[0], rtol=1e-7)
        assert_array_equal(found[1], 0)


def test_rows_are_taken_in_tiles():
    def fit(X):
        start = {"coef": np.zeros(100), "level": 0.0}
        return esl.maximum_likelihood(log_linear, start, (X, X[:, 0])).std_error

    assert largest_array(fit, jax.ShapeDtypeStruct((10**6, 100), float)) <= 10**8


def test_a_table_and_a_test_between_nested_fits():
    y = np.random.default_rng(0).normal(size=(40, 2)) + [0.3, 0]

    def log_density(params, row):
        return -((row - params["mean"]) ** 2).sum() / 2

    larger, smaller = (
        esl.maximum_likelihood(log_density, {"mean": start}, y)
        for start in (np.zeros(2), 0.0)
    )
    table = esl.summary(larger)
    assert table.terms == ("mean[0]", "mean[1]")
    assert_allclose(table.statistic, y.mean(axis=0) * 40**0.5)
    assert "log likelihood" in str(table)
    test = esl.likelihood_ratio_test(smaller, larger)
    assert_allclose(
        [test.statistic, test.df], [20 * np.diff(y.mean(axis=0))[0] ** 2, 1]
    )
    on_fewer_rows = esl.maximum_likelihood(log_density, {"mean": 0.0}, y[:10])
    with pytest.warns(esl.FitWarning, match="same rows"):
        esl.likelihood_ratio_test(on_fewer_rows, larger)
    with pytest.raises(ValueError, match="neither is nested"):
        esl.likelihood_ratio_test(larger, larger)
    with pytest.raises(ValueError, match="no clustered errors"):
        esl.summary(larger, groups=np.arange(40) // 2)
