"""Half samples, and stability selection over them."""

from functools import partial

import equinox as eqx
import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from checks import linear_data
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Lasso

import esljax as esl
from esljax import extend

KEY = jax.random.key(0)


class Weights(extend.Regressor):
    coef: jax.Array
    n_features = 1

    def output(self, X):
        return X[:, 0]


def weights_of(X, y, sample_weight):
    return Weights(jax.numpy.int32(0), jax.numpy.asarray(sample_weight))


def halves(n, count, **options):
    found = esl.bootstrap(
        weights_of, np.ones(n), np.ones(n), KEY, count, method="subsample", **options
    )
    return np.asarray(found.samples)


def test_halves_repeat_no_row_and_keep_groups_whole():
    live = np.arange(41) > 0
    drawn = halves(41, 400, sample_weight=live)
    assert set(drawn.ravel()) == {0, 1}
    assert_array_equal(drawn.sum(axis=1), 20)
    assert_allclose(drawn.mean(axis=0), live / 2, atol=0.1)
    assert_allclose(
        halves(41, 400, sample_weight=8.0 * live)[:, 1:].var(), 2, rtol=0.05
    )
    pairs = halves(40, 400, groups=np.arange(40) // 2).reshape(400, 20, 2)
    assert_array_equal(pairs[..., 0], pairs[..., 1])
    assert_array_equal(pairs.sum(axis=(1, 2)), 20)


def test_the_spread_of_halves_is_the_standard_error():
    X, y, _ = linear_data(400, 3)
    found = esl.bootstrap(esl.ols, X, y, KEY, 1000, method="subsample")
    assert_allclose(
        found.std_error,
        sm.OLS(y, sm.add_constant(X)).fit(cov_type="HC0").bse[1:],
        rtol=0.08,
    )


def test_stability_selection_counts_the_supports_of_those_halves():
    X, y, _ = linear_data(80, 11)
    alphas, frame = [0.05, 0.8, 0.3], pd.DataFrame(X).add_prefix("gene")
    found = esl.stability_selection(
        partial(esl.lasso_path, alphas=alphas), frame, y, KEY, 30, max_selected=3
    )
    supports = np.array(
        [
            [Lasso(a, tol=1e-12).fit(X[w > 0], y[w > 0]).coef_ != 0 for a in alphas]
            for w in halves(80, 30)
        ]
    )
    assert_allclose(found.path_probability, supports.mean(axis=0))
    entered = np.logical_or.accumulate(supports[:, [1, 2, 0]], axis=1)
    early = (entered & (entered.sum(axis=2, keepdims=True) <= 3)).any(axis=1)
    assert_allclose(found.probability, early.mean(axis=0))
    assert_allclose(found.expected_false(0.75), early.sum(axis=1).mean() ** 2 / 5.5)
    assert found.selected(0.75)[1]
    assert "gene1" in str(found)
    with pytest.raises(ValueError, match="threshold"):
        found.selected(0.5)


def test_stability_takes_a_pipelines_grid_from_all_rows_and_a_least_angle_path():
    rng, key = np.random.default_rng(3), jax.random.key(0)
    rows = rng.normal(size=(60, 4))
    response = 3 * rows[:, 1] + rng.normal(size=60)
    scaled = esl.pipeline(esl.standardize, esl.lasso_path)
    found = esl.stability_selection(scaled, rows, response, key, n_resamples=4)
    standard = (rows - rows.mean(axis=0)) / rows.std(axis=0)
    assert_allclose(
        found.alphas[0], np.abs(standard.T @ response).max() / 60, rtol=1e-5
    )
    found = esl.stability_selection(esl.lars_path, rows, response, key, n_resamples=4)
    assert found.probability.tolist() == [0, 1, 0, 0]


def test_a_step_that_fails_after_the_selection_loses_no_resample():
    X, y, _ = linear_data(80, 11)
    alphas = [0.8, 0.3, 0.05, 0.01]

    def failing_at(step):
        def fit(X, y, sample_weight, alphas=alphas):
            path = esl.lasso_path(X, y, alphas=alphas, sample_weight=sample_weight)
            status = (sample_weight[0] == 0) * jax.numpy.int32(esl.Status.SINGULAR)
            changed = status, path.models.status.at[step].set(status)
            return eqx.tree_at(lambda p: (p.status, p.models.status), path, changed)

        return esl.stability_selection(fit, X, y, KEY, 30, max_selected=3)

    kept = np.asarray(halves(80, 30)) > 0
    supports = np.array(
        [[Lasso(a, tol=1e-12).fit(X[w], y[w]).coef_ != 0 for a in alphas] for w in kept]
    )
    late = failing_at(-1)
    assert late.n_failed == 0
    assert_allclose(late.path_probability[:-1], supports[:, :-1].mean(axis=0))
    assert_allclose(late.path_probability[-1], supports[kept[:, 0], -1].mean(axis=0))
    with pytest.warns(esl.FitWarning, match="resamples failed"):
        assert failing_at(0).n_failed == (~kept[:, 0]).sum()
