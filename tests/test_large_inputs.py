"""Routes that only larger data take: tiles of rows, working sets, subtracted folds."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from programs import largest_array
from sklearn import linear_model

import esljax as esl
from benchmarks.peers import sklearn_logistic

rng = np.random.default_rng(0)

# A prime number of rows, so that the last tile overlaps the one before.
N = 70_001
X = rng.normal(size=(N, 9)) * np.geomspace(0.3, 3, 9) + 50
SIGNAL = (X - 50) @ rng.normal(size=9)
WEIGHT = rng.integers(3, size=N).astype(float)
HOLED = np.where(WEIGHT[:, None] > 0, X, np.nan)
NOISY = SIGNAL + rng.logistic(size=N)


@pytest.mark.parametrize(
    ("fit", "settings", "peer", "y"),
    [
        (esl.ols, {}, linear_model.LinearRegression(), NOISY),
        (esl.lasso, {"alpha": 0.2}, linear_model.Lasso(0.2, tol=1e-13), NOISY),
        (
            esl.logistic,
            {},
            sklearn_logistic(0, solver="newton-cholesky", tol=1e-12),
            NOISY > 0,
        ),
    ],
    ids=["ols", "lasso", "logistic"],
)
def test_every_row_counts_once(fit, settings, peer, y):
    model = fit(HOLED, y, sample_weight=WEIGHT, **settings)
    peer.fit(X, y, WEIGHT)
    assert_allclose(model.coef, peer.coef_.ravel(), atol=1e-9)
    assert_allclose(model.intercept, np.ravel(peer.intercept_)[0], atol=1e-7)
    with pytest.raises(ValueError, match=rf"X\[{WEIGHT.argmin()}, 0\]"):
        fit(HOLED, y, sample_weight=WEIGHT + 1, **settings)


def test_tiled_means_carry_their_gradient():
    def intercept(weight):
        return esl.lasso(HOLED, NOISY, alpha=0.2, sample_weight=weight).intercept

    change = WEIGHT * np.sign(X[:, 0] - 50) * 1e-5
    difference = (intercept(WEIGHT + change) - intercept(WEIGHT - change)) / 2
    assert_allclose(jax.grad(intercept)(WEIGHT) @ change, difference, rtol=1e-5)


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_a_standardized_path_in_float32_keeps_extreme_units(fit_intercept, x32):
    units = np.array([1e-25, 1e25, 1, 1e-8, 1e8, 1, 1, 1, 0])
    shifted = X - 50 + 1000 * fit_intercept * (np.arange(9) == 2)
    given = (shifted * units).astype(np.float32)
    path = esl.lasso_path(
        np.where(WEIGHT[:, None] > 0, given, np.nan),
        NOISY,
        n_alphas=5,
        standardize=True,
        fit_intercept=fit_intercept,
        sample_weight=WEIGHT,
    )
    rows = np.repeat(np.arange(N), WEIGHT.astype(int))
    Z, y = given[rows, :-1].astype(float), NOISY[rows]
    sd = Z.std(axis=0)
    Z, y = (Z - fit_intercept * Z.mean(axis=0)) / sd, y - fit_intercept * y.mean()
    alphas, coef, _ = linear_model.lasso_path(Z, y, alphas=5, tol=1e-12)
    assert_allclose(path.alphas, alphas, rtol=1e-5)
    assert_allclose(np.asarray(path.coef)[:, :-1] * sd, coef.T, atol=2e-4)
    assert not path.coef[:, -1].any()


def test_a_default_grid_and_its_scales_carry_their_gradient():
    def total(X):
        path = esl.lasso_path(X, NOISY, n_alphas=3, standardize=True)
        return path.alphas.sum() + path.coef[1:].sum() + path.intercept[1:].sum()

    change = 1e-6 * (np.sin(X) + NOISY[:, None])
    difference = (total(X + change) - total(X - change)) / 2
    assert_allclose((jax.grad(total)(X) * change).sum(), difference, rtol=1e-5)


def test_path_outgrows_its_working_set():
    X = rng.normal(size=(600, 400))
    X -= X.mean(axis=0)
    y = X[:, :10].sum(axis=1) + rng.normal(size=600)
    path = esl.lasso_path(X, y, n_alphas=15)
    assert path.df[3] < 400 // 6 < path.df[-1]
    _, coef, _ = linear_model.lasso_path(
        X, y - y.mean(), alphas=np.asarray(path.alphas), tol=1e-12, max_iter=10**5
    )
    assert_allclose(path.coef, coef.T, atol=1e-6)


@pytest.mark.parametrize("lone_value", [1.0, 1e9])
def test_a_fold_that_holds_a_columns_whole_variance(lone_value):
    X = rng.normal(size=(60, 4))
    X[:, 3] *= lone_value > 1
    y = X.sum(axis=1) + rng.normal(size=60)
    X[0, 3] = lone_value
    alphas = np.array([0.5, 0.05])
    peer = linear_model.LassoCV(alphas=alphas, cv=5, tol=1e-9, precompute=False).fit(
        X, y
    )
    tuned = esl.lasso_cv(X, y, alphas=alphas, folds=5)
    assert_allclose(tuned.mean_loss, peer.mse_path_.mean(axis=1), rtol=1e-7)


def test_path_predictions_do_not_copy_the_rows_for_each_step():
    rows = jax.ShapeDtypeStruct((5000, 400), float)
    path = jax.eval_shape(esl.ridge_path, rows, jax.ShapeDtypeStruct((5000,), float))
    assert largest_array(lambda path, X: path.predict(X), path, rows) <= 5000 * 400


def test_broad_gaussian_smoother_matches_weighted_lines():
    x = rng.uniform(size=5000) + 1000
    y, weight = np.sin(9 * x) + rng.normal(size=5000), rng.integers(3, size=5000)
    grid = np.linspace(999.9, 1001.1, 1000)

    def lines(queries, bandwidth):
        roots = (
            np.exp(-(((x - q) / bandwidth) ** 2) / 4) * weight**0.5 for q in queries
        )
        return np.array(
            [
                np.polyfit(x - q, y, 1, w=w)[1]
                for q, w in zip(queries, roots, strict=True)
            ]
        )

    def smooth(queries, bandwidth):
        return esl.local_regression(
            x, y, bandwidth=bandwidth, kernel="gaussian", sample_weight=weight
        ).predict(queries)[::111]

    # The narrower kernel, and the distant queries, are past what shared sums can do.
    for queries, bandwidth in [(grid, 0.1), (grid, 0.008), (grid + 1, 0.1)]:
        expected = lines(queries[::111], bandwidth)
        assert_allclose(smooth(queries, bandwidth), expected, rtol=1e-8)
    slope = jax.grad(lambda bandwidth: smooth(grid, bandwidth).sum())(0.1)
    ahead, behind = (lines(grid[::111], 0.1 + h).sum() for h in (1e-6, -1e-6))
    assert_allclose(slope, (ahead - behind) / 2e-6, rtol=1e-5)


def test_a_rough_hessian_hides_no_collinearity():
    close = np.column_stack([X, X[:, 0] + 1e-4 * np.sin(np.arange(N))])
    peer = sklearn_logistic(0, solver="newton-cholesky", tol=1e-12)
    peer.fit(np.column_stack([X - 50, np.sin(np.arange(N))]), NOISY > 0)
    assert_allclose(
        esl.logistic(close, NOISY > 0).coef[-1], 1e4 * peer.coef_[0, -1], 1e-6
    )
    with pytest.warns(esl.FitWarning, match="SINGULAR"):
        esl.logistic(np.column_stack([X, X[:, 0]]), NOISY > 0)
