import jax
import jax.numpy as jnp
import numpy as np
import pytest
import shared
from checks import assert_derivatives, exhaustive, linear_data
from numpy.testing import assert_allclose
from sklearn.linear_model import ElasticNet, lars_path, lasso_path

import esljax as esl

pytestmark = pytest.mark.quick

TALL, WIDE = linear_data(67, 8), linear_data(40, 300)


def assert_optimal(model, X, y, w, alpha, l1_ratio, factor, atol):
    residual = (
        w / w.sum() * (y - X @ np.asarray(model.coef, float) - float(model.intercept))
    )
    pull = residual @ X - alpha * (1 - l1_ratio) * factor * model.coef
    bound, on = alpha * l1_ratio * factor, np.asarray(model.coef != 0)
    assert model.ok
    assert abs(residual.sum()) < atol
    assert_allclose(pull[on], (bound * np.sign(model.coef))[on], atol=atol)
    assert np.all(np.abs(pull[~on]) <= bound[~on] + atol)


@pytest.mark.parametrize("data", [TALL, WIDE], ids=["tall", "wide"])
@pytest.mark.parametrize(
    ("alpha", "l1_ratio"),
    [(0.1, 1.0), (0.01, 1.0), (0.3, 0.5), (0.5, 0.02), (50.0, 1.0)],
)
def test_matches_scikit_learn(data, alpha, l1_ratio):
    X, y, w = data
    model = esl.elastic_net(X, y, alpha=alpha, l1_ratio=l1_ratio, sample_weight=w)
    peer = ElasticNet(alpha, l1_ratio=l1_ratio, tol=1e-13, max_iter=10**6).fit(X, y, w)
    assert_allclose(model.coef, peer.coef_, atol=1e-7)
    assert_allclose(model.intercept, peer.intercept_, atol=1e-7)
    assert np.array_equal(model.coef == 0, peer.coef_ == 0)


@pytest.mark.parametrize("data", [TALL, WIDE], ids=["tall", "wide"])
def test_optimal_with_free_copied_and_nearly_parallel_columns(data):
    X, y, w = data
    factor = np.r_[0, np.linspace(0.5, 2, X.shape[1] - 1)]
    copies = np.column_stack([X[:, :-3], X[:, 1], X[:, 0], np.ones(len(y))])
    for design in (copies, X[:, :1] + X / 100):
        for alpha in (0.05, 1e-5):
            model = esl.lasso(
                design, y, alpha=alpha, sample_weight=w, penalty_factor=factor
            )
            assert_optimal(model, design, y, w, alpha, 1, factor, 1e-9)


@pytest.mark.parametrize("shape", [(200, 90), (90, 600)])
def test_default_path_starts_at_zero_and_matches_scikit_learn(shape):
    X, y, _ = linear_data(*shape)
    path = esl.lasso_path(X, y, n_alphas=20)
    centered = X - X.mean(axis=0), y - y.mean()
    alphas, coefs, _ = lasso_path(
        *centered,
        alphas=20,
        eps=1e-3 if shape[0] > shape[1] else 1e-2,
        tol=1e-13,
        max_iter=10**6,
    )
    assert_allclose(path.alphas, alphas, rtol=1e-10)
    assert_allclose(path.coef, coefs.T, atol=1e-6)
    assert path.df[0] == 0


def test_default_grid_fits_free_columns_first():
    X, y, w = TALL
    factor = np.r_[0, 0, np.arange(1.0, 7)]
    path = esl.lasso_path(
        X, y, n_alphas=2, alpha_min_ratio=0.999, sample_weight=w, penalty_factor=factor
    )
    assert path.df.tolist() == [2, 3]


def test_wide_derivatives_on_a_block_and_beyond_it():
    X, y, w = WIDE

    def loss(X, y, alpha):
        def fit(l1_ratio):
            return esl.elastic_net(
                X, y, alpha=alpha, l1_ratio=l1_ratio, sample_weight=w
            ).coef

        return jnp.sin(jax.lax.map(fit, jnp.array([1.0, 0.05]))).sum()

    assert_derivatives(loss, X, y, 0.2)


def test_warm_start_saves_steps_and_the_limit_is_reported():
    X, y, w = WIDE
    cold = esl.lasso(X, y, alpha=0.01, sample_weight=w)
    warm = esl.lasso(X, y, alpha=0.01, sample_weight=w, init=cold)
    assert warm.n_iter <= 1 < cold.n_iter
    assert_allclose(warm.coef, cold.coef, atol=1e-9)
    with pytest.warns(esl.FitWarning, match="max_iter"):
        cut = esl.lasso(X, y, alpha=0.01, sample_weight=w, max_iter=1)
    assert cut.status == esl.Status.NOT_CONVERGED
    with pytest.raises(ValueError, match="init"):
        esl.lasso(*TALL[:2], init=cold)


def test_float32_in_extreme_units_and_beyond_its_precision():
    X, y, w = TALL
    units = 10.0 ** np.linspace(-20, 20, 8)
    spread = np.sqrt(np.diag(np.cov(X.T, aweights=w, ddof=0)))
    model = esl.lasso(
        (X * units).astype(np.float32),
        y * 1e9,
        alpha=1e8,
        sample_weight=w,
        standardize=True,
    )
    peer = ElasticNet(0.1, l1_ratio=1, tol=1e-12).fit(X / spread, y, w)
    assert_allclose(model.coef * units * spread / 1e9, peer.coef_, atol=1e-5)
    with pytest.warns(esl.FitWarning):
        esl.lasso(
            (X[:, 2:3] + X / 3000).astype(np.float32),
            y,
            alpha=0.0,
            sample_weight=w,
            standardize=True,
        )


@pytest.mark.parametrize(
    "name", ["lasso", "elastic_net", "lasso_weights", "lasso_penalty_factor"]
)
def test_matches_glmnet(name):
    case = shared.reference("glmnet", name)
    path = esl.lasso_path(
        case.data.X,
        case.data.y,
        alphas=case.args["lambda"],
        l1_ratio=case.args["l1_ratio"],
        sample_weight=case.args["w"],
        penalty_factor=case.outputs["pf_effective"],
    )
    assert_allclose(path.coef, case.outputs["coef"], atol=1e-6)
    assert_allclose(path.predict(case.data.X_new), case.outputs["predict"], atol=1e-6)


def test_cross_validation_matches_glmnet():
    case = shared.reference("glmnet", "cv_gaussian")
    tuned = esl.lasso_cv(
        case.data.X, case.data.y, alphas=case.args["lambda"], folds=case.args["fold"]
    )
    assert_allclose(tuned.mean_loss, case.outputs["cvm"], atol=1e-6)
    assert_allclose(tuned.std_error, case.outputs["cvsd"], atol=1e-6)
    chosen = case.outputs["lambda_min"], case.outputs["lambda_1se"]
    assert_allclose((tuned.alpha, tuned.alpha_1se), chosen, rtol=1e-12)


@pytest.mark.parametrize(
    "name", ["duplicate_and_zero_columns", "nearly_parallel_columns"]
)
def test_hard_input(name):
    shared.assert_hard_input(esl.lasso, f"lasso_{name}")


def test_a_wide_path_that_is_screened_in_float32_is_exact():
    X, y, _ = linear_data(40, 2000)
    X[:, 1000:] = X[:, :1000] * (1 + 1e-8)
    path = esl.lasso_path(X, y, n_alphas=8)
    gradient = np.asarray(y - path.predict(X)) @ X / len(X)
    assert_allclose(np.abs(gradient).max(axis=1), path.alphas, rtol=0, atol=5e-9)


DECADES = np.geomspace(1e-2, 1e-7, 6)


@pytest.mark.parametrize(
    ("shape", "live", "ratios", "right_down_to"),
    [
        ((30, 30, 120), 30, DECADES, 1e-4),
        ((100, 12, 80), 12, [3e-6, 4e-7], 3e-6),
        exhaustive((100, 64, 60), 30, [*DECADES, 4.6e-6, 2.2e-6], 1e-2),
    ],
)
def test_a_float32_lasso_that_nearly_interpolates_is_right_or_flagged(
    shape, live, ratios, right_down_to
):
    rng, n = np.random.default_rng(0), shape[1]
    X = rng.normal(size=shape).astype("f4")
    y = (X[..., :4].sum(axis=-1) + rng.normal(size=X.shape[:2])).astype("f4")
    Z, response = (
        a[:, :live] - a[:, :live].mean(axis=1, keepdims=True, dtype=float)
        for a in (X, y)
    )
    # Scaled up, since `lars_path` stops at an absolute penalty.
    knots = [
        lars_path(*data, method="lasso", alpha_min=0.01)
        for data in zip(Z, 1e6 * response, strict=True)
    ]

    @jax.jit
    @jax.vmap
    def fit(X, y, alpha):
        return esl.lasso(X, y, alpha=alpha, sample_weight=1.0 * (np.arange(n) < live))

    for ratio in ratios:
        models = fit(X, y, np.array([ratio * at[0] / 1e6 for at, *_ in knots], "f4"))
        assert ratio < right_down_to / 2 or models.ok.all()
        for i in np.flatnonzero(models.ok):
            at, _, path = knots[i]
            exact = [np.interp(-ratio * at[0], -at, row / 1e6) for row in path]
            assert_allclose(models.coef[i], exact, atol=5e-3 * np.abs(exact).max())
