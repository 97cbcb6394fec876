"""Routes that only larger data take: tiles of rows, working sets, subtracted folds."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from programs import largest_array
from scipy.special import expit
from sklearn import linear_model
from sklearn.model_selection import PredefinedSplit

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


@pytest.mark.parametrize("n_cores", [2, 4, 64])
def test_folds_that_are_shared_among_cores_keep_their_order(n_cores, monkeypatch):
    monkeypatch.setattr("esljax._numerics.threads._n_cores", lambda: n_cores)
    # The folds differ in weight, so one in the wrong place would change the mean.
    ids = np.minimum(np.arange(N) // 9000, 3)
    options = {"folds": ids, "n_alphas": 4}
    tuned = esl.lasso_cv(HOLED, NOISY, sample_weight=WEIGHT, **options)
    peer = linear_model.LassoCV(
        alphas=np.asarray(tuned.alphas), cv=PredefinedSplit(ids), tol=1e-13
    ).fit(X, NOISY, WEIGHT)
    expected = np.average(peer.mse_path_, axis=1, weights=np.bincount(ids, WEIGHT))
    assert_allclose(tuned.mean_loss, expected, rtol=1e-8)
    assert_allclose(tuned.model.coef, peer.coef_, atol=1e-7)
    with pytest.raises(ValueError, match=rf"X\[{WEIGHT.argmin()}, 0\]"):
        esl.lasso_cv(HOLED, NOISY, sample_weight=WEIGHT + 1, **options)


def test_a_tuned_glm_over_cores_is_that_of_one_program(monkeypatch):
    monkeypatch.setattr("esljax._numerics.threads._n_cores", lambda: 3)
    counts = np.random.default_rng(1).poisson(np.exp(SIGNAL / 10))
    options = {"family": "poisson", "folds": 3, "n_alphas": 3, "l1_ratio": 1.0}

    def tune(X):
        return esl.glm_cv(X, counts, offset=X[:, 0] / 100, **options)

    found, whole = tune(X), jax.jit(tune)(X)
    assert found.ok
    for name in ("alphas", "mean_loss", "std_error", "alpha_1se", "path_coef"):
        assert_allclose(getattr(found, name), getattr(whole, name), atol=1e-9)
    assert_allclose(found.model.deviance, whole.model.deviance)


@pytest.mark.parametrize("correlation", [0, 0.999])
def test_a_tall_logistic_path_that_keeps_its_hessian_is_optimal(correlation, x32):
    rng = np.random.default_rng(2)
    X = rng.normal(size=(8000, 20))
    X[:, 1] = correlation * X[:, 0] + (1 - correlation**2) ** 0.5 * X[:, 1]
    X, y = X.astype(np.float32), X[:, :5].sum(axis=1) + rng.logistic(size=8000) > 0
    path = esl.check(esl.logistic_path(X, y, n_alphas=40))
    coef, alphas = np.asarray(path.coef, float), np.asarray(path.alphas)[:, None]
    slope = (y - expit(np.asarray(path.intercept)[:, None] + coef @ X.T)) @ X / len(X)
    expected = np.where(coef == 0, slope.clip(-alphas, alphas), alphas * np.sign(coef))
    # This is the rounding of the coefficients. The solver's `tol` is thirty times as large.
    assert_allclose(slope, expected, rtol=0, atol=8 * np.finfo(np.float32).eps)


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
