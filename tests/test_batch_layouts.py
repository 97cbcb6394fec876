"""Batches of small designs, which a CPU with AVX-512 copies by columns or into wider rows."""

import functools

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression

import esljax as esl


@pytest.fixture(autouse=True)
def wide_vectors(monkeypatch):
    monkeypatch.setattr("esljax._numerics.jax_versions._has_avx512", lambda: True)


def fit(X, y, weight):
    return esl.ols(X, y, sample_weight=weight).coef


OVER_DESIGNS, OVER_THE_REST = (0, None, None), (None, 0, 0)


@pytest.mark.parametrize(
    ("dtype", "distinct", "atol"), [(np.float32, 0.2, 5e-6), (np.float64, 2e-3, 1e-12)]
)
@pytest.mark.parametrize("order", [1, -1], ids=["designs outside", "designs inside"])
def test_correlated_columns_are_refined_to_working_precision(
    dtype, distinct, atol, order
):
    """One solve from the Gram matrix would leave at least eight times this error."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(203, 1)) + distinct * rng.normal(size=(203, 9))
    X[0] = X.mean(axis=0)
    ys, weights = X.sum(axis=1) + np.arange(3)[:, None], rng.poisson(2, (3, 203))
    Xs = X * (1 + np.arange(5)[:, None, None] / 8)
    Xs, ys, weights = (array.astype(dtype) for array in (Xs, ys, weights))
    outer, inner = (OVER_DESIGNS, OVER_THE_REST)[::order]
    with jax.enable_x64(dtype == np.float64):
        found = jax.jit(jax.vmap(jax.vmap(fit, inner), outer))(Xs, ys, weights)
    for i, j in np.ndindex(5, 3):
        given = (a.astype(float) for a in (Xs[i], ys[j], weights[j]))
        expected = LinearRegression(tol=0).fit(*given).coef_
        assert_allclose(found[(i, j)[::order]], expected, rtol=0, atol=atol)


@pytest.mark.parametrize(("n", "p"), [(19, 7), (500, 13), (600, 9), (50, 4)])
def test_each_layout_leaves_out_rows_of_no_weight_and_fails_a_bad_member_alone(
    n, p, x32
):
    rng = np.random.default_rng(0)
    Xs = np.float32(100 + rng.normal(size=(6, n, p)))
    ys, weights = np.float32(Xs.sum(axis=2) + rng.normal(size=(6, n))), np.ones((6, n))
    Xs[0, 3], ys[0, 3], weights[0, 3], ys[1, -1] = np.nan, np.inf, 0, np.nan
    found = jax.jit(jax.vmap(fit))(Xs, ys, weights)
    assert np.isnan(found[1]).all()
    for i in (0, 5):
        X, y = (array[i, weights[i] > 0].astype(float) for array in (Xs, ys))
        assert_allclose(found[i], LinearRegression().fit(X, y).coef_, atol=1e-5)


@pytest.mark.parametrize("method", ["logistic", "poisson", "cox"])
def test_a_batch_of_widened_designs_takes_newtons_own_steps(method, x32):
    """A wrong Hessian would still reach the answer, but in more steps."""
    rng = np.random.default_rng(0)
    Xs, strata = rng.normal(size=(20, 305, 10)), rng.integers(3, size=305)
    means = np.exp(Xs.sum(axis=2) / 5)
    if method == "cox":
        times, events = (
            np.ceil(rng.exponential(20 / means)),
            rng.random(means.shape) < 0.7,
        )
        fit, ys = functools.partial(esl.cox, strata=strata), np.dstack([times, events])
        peer = sm.PHReg(times[7], Xs[7], events[7], strata=strata, ties="efron")
    elif method == "poisson":
        fit, ys = functools.partial(esl.glm, family="poisson"), rng.poisson(means)
        peer = sm.Poisson(ys[7], sm.add_constant(Xs[7]))
    else:
        fit, ys = esl.logistic, rng.random(means.shape) < means / (1 + means)
        peer = sm.Logit(ys[7], sm.add_constant(Xs[7]))
    models = jax.vmap(fit)(Xs, ys)
    assert models.ok.all()
    assert models.n_iter.max() <= 6
    assert_allclose(models.coef[7], peer.fit(disp=False).params[-10:], atol=1e-5)
