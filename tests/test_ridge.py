import jax.numpy as jnp
import numpy as np
import pytest
import shared
from checks import assert_derivatives, linear_data
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.model_selection import KFold, cross_val_score

import esljax as esl

pytestmark = pytest.mark.quick

TALL, WIDE = linear_data(67, 8), linear_data(15, 40)
ALPHAS = np.array([1.0, 0.1, 1000.0, 10.0, 24.0])
both_shapes = pytest.mark.parametrize("data", [TALL, WIDE], ids=["tall", "wide"])


def by_added_rows(X, y, w, penalty):
    """Coefficients and df, from least squares on rows that stand for the penalty."""
    A = np.sqrt(w)[:, None] * (X - np.average(X, axis=0, weights=w))
    stacked = np.vstack([A, np.diag(np.sqrt(penalty))])
    norms = np.linalg.norm(stacked, axis=0)
    solver = np.linalg.pinv(stacked / norms, rcond=1e-13)[:, : len(A)] / norms[:, None]
    return solver @ (np.sqrt(w) * (y - np.average(y, weights=w))), np.trace(A @ solver)


@both_shapes
def test_matches_scikit_learn(data):
    X, y, w = data
    model, peer = esl.ridge(X, y, alpha=2.5, sample_weight=w), Ridge(2.5).fit(X, y, w)
    assert_allclose(model.coef, peer.coef_, atol=1e-12)
    assert_allclose(model.intercept, peer.intercept_, atol=1e-12)


@both_shapes
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_mixed_units_free_columns_and_repeated_rows(data, dtype):
    X, y, w = data
    p = X.shape[1]
    units = np.r_[1e6, 1e-6, 1e3, np.ones(p - 3)]
    repeated = np.vstack([X[:-2], X[:2]])
    free = np.r_[np.ones(p - 2), 0, 0]
    for design, factor, alpha in [
        (X * units, np.ones(p), 2.0),
        (X, free, 2.0),
        (repeated, np.ones(p), 1e-7),
        (repeated * units, free, 0.5),
    ]:
        design = design.astype(dtype)
        model = esl.ridge(
            design, y, alpha=alpha, sample_weight=w, penalty_factor=factor
        )
        coef, df = by_added_rows(design.astype(float), y, w, alpha * factor)
        size, atol = design.std(axis=0), 1e-4 if dtype == np.float32 else 1e-6
        assert_allclose(model.coef * size, coef * size, atol=atol)
        assert_allclose(model.df, df, atol=atol)


@both_shapes
def test_path_keeps_the_order_given_and_standardizes(data):
    X, y, w = data
    path = esl.ridge_path(X * 50, y, alphas=ALPHAS, sample_weight=w, standardize=True)
    variance = np.diag(np.cov(X.T * 50, aweights=w, ddof=0))
    coefs, dfs = zip(
        *(by_added_rows(X * 50, y, w, alpha * variance) for alpha in ALPHAS),
        strict=True,
    )
    assert_allclose(path.coef, coefs, atol=1e-12)
    assert_allclose(path.df, dfs, atol=1e-10)
    assert_allclose(
        path.predict(X), path.coef @ X.T + path.intercept[:, None], atol=1e-10
    )
    assert_allclose(
        esl.ridge(X * 50, y, alpha=10.0, sample_weight=w, standardize=True).coef,
        coefs[3],
        atol=1e-12,
    )
    assert len(list(path)) == 5
    with pytest.raises(IndexError):
        path[5]


def test_wide_derivatives_on_both_routes():
    X, y, w = WIDE

    def loss(X, y, w, alpha, factor):
        # The second has unpenalised columns and a repeated row, so it needs the decomposition.
        awkward = jnp.vstack([X[:-1], WIDE[0][:1]])
        models = [
            esl.ridge(design, y, alpha=alpha, sample_weight=w, penalty_factor=scale)
            for design, scale in [(X, factor), (awkward, factor * (np.arange(40) > 1))]
        ]
        return sum(jnp.sin(m.coef).sum() + m.df + m.intercept for m in models)

    assert_derivatives(loss, X, y, w, 0.7, np.linspace(0.5, 2, 40), second=True)


@pytest.mark.parametrize(
    "name", ["alpha_0.1", "alpha_1", "alpha_10", "df_5", "alpha_1000"]
)
def test_matches_r(name):
    case = shared.reference("ridge", name)
    X, y, alpha = case.data.X, case.data.y, case.args["alpha"]
    model = esl.ridge(X, y, alpha=alpha, sample_weight=np.ones(67))
    for field in ("coef", "intercept", "df"):
        assert_allclose(getattr(model, field), case.outputs[field], atol=1e-11)
    for criterion, field in [("loo", "loo_mse"), ("gcv", "gcv")]:
        tuned = esl.ridge_cv(X, y, alphas=[alpha], criterion=criterion)
        assert_allclose(tuned.mean_loss[0], case.outputs[field], atol=1e-11)


def test_hard_input():
    shared.assert_hard_input(esl.ridge, "ridge_wide_tiny_penalty")


@both_shapes
def test_leave_one_out_picks_a_penalty_for_each_response(data):
    X, y, _ = data
    Y = np.column_stack([y, np.random.default_rng(1).normal(size=len(y))])
    tuned = esl.ridge_cv(X, Y, alphas=ALPHAS, per_target=True)
    peer = RidgeCV(ALPHAS, alpha_per_target=True, store_cv_results=True).fit(X, Y)
    assert_allclose(tuned.mean_loss, peer.cv_results_.mean(axis=0).T, rtol=1e-9)
    assert_allclose(
        tuned.std_error,
        peer.cv_results_.std(axis=0, ddof=1).T / len(y) ** 0.5,
        rtol=1e-9,
    )
    assert_allclose(tuned.alpha, peer.alpha_)
    assert_allclose(tuned.predict(X), peer.predict(X), atol=1e-10)


@pytest.mark.parametrize("shape", [(60, 4), (12, 30)])
def test_leave_one_out_pools_many_responses(shape):
    X, y, _ = linear_data(*shape)
    Y = y[:, None] + np.random.default_rng(1).normal(size=(len(y), 70))
    alphas = np.geomspace(1e-3, 1e3, 8)
    peer = RidgeCV(alphas, store_cv_results=True).fit(X, Y)
    for dtype, rtol in (float, 1e-8), ("f4", 1e-4):
        tuned = esl.ridge_cv(X.astype(dtype), Y, alphas=alphas)
        assert_allclose(tuned.mean_loss, peer.cv_results_.mean(axis=(0, 1)), rtol)
    assert_derivatives(
        lambda X, Y: esl.ridge_cv(X, Y, alphas=alphas).mean_loss[3], X, Y
    )


def test_a_penalty_for_each_response():
    X, y, _ = TALL
    Y = np.column_stack([y, y**2])
    assert_allclose(
        esl.ridge(X, Y, alpha=[1.0, 90.0]).coef.T,
        Ridge(np.array([1.0, 90.0])).fit(X, Y).coef_,
        atol=1e-11,
    )


def test_folds_on_the_default_grid():
    X, y, _ = TALL
    tuned = esl.ridge_cv(X[:65], y[:65], folds=5, n_alphas=9)
    scores = [
        cross_val_score(
            Ridge(float(a)),
            X[:65],
            y[:65],
            cv=KFold(5),
            scoring="neg_mean_squared_error",
        )
        for a in tuned.alphas
    ]
    assert_allclose(tuned.mean_loss, -np.mean(scores, axis=1), rtol=1e-9)
    assert tuned.alphas[-1] < tuned.alpha < tuned.alphas[0]


@pytest.mark.parametrize("kind", ["plain", "repeated rows", "standardize", "forward"])
def test_folds_of_a_wide_problem(kind):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(40, 90)) + 5, rng.normal(size=(40, 3))
    weight, alphas = rng.integers(3, size=40) * 1.5, [1e-3, 10.0, 1e4]
    X[1] = X[30] if kind == "repeated rows" else X[1]
    weight[[1, 30]] = 1
    options = {kind: True} if kind in ("standardize", "forward") else {}
    ids = np.arange(40) // 10
    tuned = esl.ridge_cv(
        X, y, alphas=alphas, folds=ids, per_target=True, sample_weight=weight, **options
    )
    total, first = np.zeros((3, 3)), kind == "forward"
    for fold in range(first, 4):
        held, w = ids == fold, weight * (ids < fold if first else ids != fold)
        variances = np.diag(np.cov(X.T, aweights=w, ddof=0))
        Z = X / variances**0.5 if kind == "standardize" else X
        for i, alpha in enumerate(alphas):
            predicted = Ridge(alpha).fit(Z, y, w).predict(Z[held])
            total[i] += weight[held] @ (y[held] - predicted) ** 2
    assert_allclose(tuned.mean_loss, total / weight[ids >= first].sum(), rtol=1e-8)
