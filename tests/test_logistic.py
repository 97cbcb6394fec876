import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import shared
from checks import assert_derivatives, linear_data
from numpy.testing import assert_allclose
from programs import largest_array
from scipy.special import expit, softmax

import esljax as esl
from benchmarks.peers import sklearn_logistic
from esljax import Status

pytestmark = pytest.mark.quick


def class_data(n, p, K):
    X, y, w = linear_data(n, p)
    noisy = y + 2 * np.random.default_rng(5).normal(size=n)
    return X, noisy.argsort().argsort() * K // n, w


X, y, w = class_data(120, 4, 2)
_, y4, _ = class_data(120, 4, 4)


def peer_fit(X, y, w, alpha, **options):
    return sklearn_logistic(
        alpha * w.sum(), solver="newton-cholesky", tol=1e-13, **options
    ).fit(X, y, w)


@pytest.mark.parametrize("labels", [y, y4], ids=["two", "four"])
@pytest.mark.parametrize("alpha", [0, 0.05])
def test_matches_scikit_learn(labels, alpha):
    model, peer = (
        esl.logistic(X, labels, alpha=alpha, sample_weight=w),
        peer_fit(X, labels, w, alpha),
    )
    assert_allclose(model.coef, peer.coef_.T.squeeze(), atol=1e-9)
    assert_allclose(model.intercept, peer.intercept_.squeeze(), atol=1e-9)
    assert_allclose(model.decision_function(X), peer.decision_function(X), atol=1e-8)
    assert_allclose(model.predict_proba(X), peer.predict_proba(X), atol=1e-9)


def test_without_intercept():
    model = esl.logistic(X, y, alpha=0.05, sample_weight=w, fit_intercept=False)
    assert_allclose(
        model.coef, peer_fit(X, y, w, 0.05, fit_intercept=False).coef_[0], atol=1e-9
    )
    assert model.intercept == 0


@pytest.mark.parametrize(("shape", "K"), [((40, 300), 2), ((40, 300), 3)])
def test_optimal_when_the_hessian_is_too_large_to_form(shape, K):
    X, y, w = class_data(*shape, K)
    for alpha, l1_ratio in [(0.01, 0.0), (0.01, 1.0), (0.05, 0.1)]:
        model = esl.logistic(X, y, alpha=alpha, l1_ratio=l1_ratio, sample_weight=w)
        coef = np.reshape(model.coef, (shape[1], -1))
        scores = X @ coef + np.asarray(model.intercept)
        proba = softmax(np.pad(scores, ((0, 0), (K - scores.shape[1], 0))), axis=1)
        residual = (w / w.sum())[:, None] * (np.eye(K)[y] - proba)[:, -coef.shape[1] :]
        pull = X.T @ residual - alpha * (1 - l1_ratio) * coef
        assert_allclose(residual.sum(axis=0), 0, atol=1e-8)
        assert_allclose(
            pull[coef != 0], alpha * l1_ratio * np.sign(coef[coef != 0]), atol=1e-8
        )
        assert np.all(np.abs(pull[coef == 0]) <= alpha * l1_ratio + 1e-8)
        assert K == 2 or abs(model.intercept.sum()) < 1e-10


def test_derivatives_by_conjugate_gradients():
    X, y, w = class_data(40, 300, 3)
    assert_derivatives(
        lambda X, a: jnp.sin(esl.logistic(X, y, alpha=a, sample_weight=w).coef).sum(),
        X,
        0.05,
    )


def test_many_classes_and_features_need_no_square_hessian():
    shapes = (
        jax.ShapeDtypeStruct((5000, 512), float),
        jax.ShapeDtypeStruct((5000,), int),
    )
    gradient = jax.grad(
        lambda X, y: esl.logistic(X, y, alpha=0.1, n_classes=100).coef.sum()
    )
    assert largest_array(gradient, *shapes) <= 5000 * 513


def designs():
    """Variants of the data, each with the status that an unpenalised fit must have."""
    marker = (np.arange(120) < 5).astype(float)
    carriers, side = np.where(marker == 1, 1, y), 2 * y[:, None] - 1
    tied = np.where(np.arange(120)[:, None] < 10, 0, side * np.abs(X[:, :1]))

    def with_last(column):
        return np.column_stack([X[:, :3], column])

    def extreme(size, sign, columns):
        far = X.copy()
        far[7, columns] = (size * sign * side[7] * np.array([1, -1, 0.3, 0.2]))[columns]
        return far

    yield X, (X[:, 0] > X[:, 1]).astype(int), Status.SEPARATED
    yield with_last(marker), carriers, Status.SEPARATED
    yield with_last(1 - marker), carriers, Status.SEPARATED
    yield (
        with_last(marker + np.round(X[:, 0])) * [0, 1, 1, 1]
        + np.round(X) * [1, 0, 0, 0],
        carriers,
        Status.SEPARATED,
    )
    yield with_last(tied), y, Status.SEPARATED
    for size in (50, 1e4, 1e7):
        yield extreme(size, 1, [0]), y, Status.OK
        yield extreme(size, -1, [0]), y, Status.OK
        yield extreme(size, 1, [0, 1, 2, 3]), y, Status.OK
    yield with_last(X[:, 0]), y, Status.SINGULAR
    yield with_last(np.full(120, 0.3)), y, Status.SINGULAR
    yield X, np.ones(120, int), Status.ONE_CLASS


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_separation_is_flagged_and_an_extreme_row_is_not(dtype):
    Xs, ys, expected = map(np.array, zip(*designs(), strict=True))
    models = jax.vmap(esl.logistic)(Xs.astype(dtype), ys == 1)
    assert models.status.tolist() == expected.tolist()
    assert np.isfinite(models.coef).all()
    for i in np.flatnonzero(expected == Status.OK):
        scores = Xs[i] @ np.asarray(models.coef[i], float) + float(models.intercept[i])
        proba, A = expit(scores), np.column_stack([Xs[i], np.ones(120)])
        gradient = (ys[i] - proba) @ A / 120
        hessian = (A.T * proba * expit(-scores)) @ A / 120
        assert gradient @ np.linalg.solve(hessian, gradient) < 1e-10


def test_one_separated_class_among_several_is_flagged():
    apart = X + 50 * (y4 == 3)[:, None]
    with pytest.warns(esl.FitWarning, match="separated.*alpha"):
        esl.logistic(apart, y4, sample_weight=w)


def test_class_with_no_weight_has_probability_zero():
    weight, kept = w * (y4 != 1), y4 != 1
    model, peer = (
        esl.logistic(X, y4, alpha=0.05, sample_weight=weight),
        peer_fit(X[kept], y4[kept], w[kept], 0.05),
    )
    assert_allclose(
        model.predict_proba(X),
        np.insert(peer.predict_proba(X), 1, 0, axis=1),
        atol=1e-9,
    )
    assert_allclose(model.intercept, np.insert(peer.intercept_, 1, 0), atol=1e-9)


@pytest.mark.parametrize(
    "optimizer", [optax.adam(0.05), optax.lbfgs()], ids=["adam", "lbfgs"]
)
def test_gradient_descent_reaches_the_same_fit(optimizer):
    fit = functools.partial(esl.logistic, sample_weight=w, optimizer=optimizer)
    assert_allclose(
        fit(X, y, alpha=0.05).coef, peer_fit(X, y, w, 0.05).coef_[0], atol=1e-5
    )
    with pytest.warns(esl.FitWarning, match="separated"):
        fit(X, X[:, 0] > X[:, 1])
    with pytest.raises(ValueError, match="l1_ratio"):
        fit(X, y, l1_ratio=0.5)


def test_warm_start_saves_steps_and_a_wild_one_is_harmless():
    cold = esl.logistic(X, y, sample_weight=w)
    assert esl.logistic(X, y, sample_weight=w, init=cold).n_iter == 1
    wild = jax.tree.map(lambda leaf: -300 * leaf if leaf.dtype == float else leaf, cold)
    assert_allclose(
        esl.logistic(X, y, sample_weight=w, init=wild).coef, cold.coef, atol=1e-9
    )


def test_default_grid_starts_where_the_first_penalised_column_enters():
    path = esl.logistic_path(
        X, y, n_alphas=2, alpha_min_ratio=0.999, penalty_factor=[0, 1, 2, 1]
    )
    assert path.df.tolist() == [1, 2]


@pytest.mark.parametrize("name", ["table_4_2", "table_4_3", "frequency_weights"])
def test_matches_glm(name):
    case = shared.reference("logistic", name)
    model = esl.logistic(
        case.data.X, case.data.y, sample_weight=case.args.get("w", np.ones(462))
    )
    assert_allclose(np.r_[model.intercept, model.coef], case.outputs["coef"], atol=1e-8)


def test_vowel_matches_multinom_and_the_book():
    case = shared.reference("logistic", "multinom")
    data = case.data
    model = esl.logistic(data.X, data.y)
    assert_allclose(
        model.predict_proba(data.X_new[:22]), case.outputs["proba"], atol=1e-7
    )
    assert round(np.mean(model.predict(data.X) != data.y).item(), 2) == 0.22
    assert round(np.mean(model.predict(data.X_new) != data.y_new).item(), 2) == 0.51


@pytest.mark.parametrize("name", ["lasso", "elastic_net", "ridge", "weights"])
def test_binomial_path_matches_glmnet(name):
    case = shared.reference("glmnet", f"binomial_{name}")
    path = esl.logistic_path(
        case.data.X,
        case.data.y,
        alphas=case.args["lambda"],
        l1_ratio=float(case.args["l1_ratio"]),
        sample_weight=case.args["w"],
    )
    assert_allclose(path.coef, case.outputs["coef"], atol=1e-6)
    assert_allclose(path.intercept, case.outputs["intercept"], atol=1e-6)


@pytest.mark.parametrize("name", ["lasso", "elastic_net"])
def test_multinomial_path_matches_glmnet(name):
    case = shared.reference("glmnet", f"multinomial_{name}")
    path = esl.logistic_path(
        case.data.X,
        case.data.y,
        alphas=case.args["lambda"],
        l1_ratio=case.args["l1_ratio"],
    )
    assert_allclose(path.coef, case.outputs["coef"].transpose(0, 2, 1), atol=2e-5)
    assert_allclose(path.intercept, case.outputs["intercept"], atol=1e-4)
    assert_allclose(
        path.predict_proba(case.data.X_new[:22]), case.outputs["proba"], atol=2e-6
    )


def test_cross_validation_matches_glmnet():
    case = shared.reference("glmnet", "cv_binomial")
    tuned = esl.logistic_cv(
        case.data.X, case.data.y, alphas=case.args["lambda"], folds=case.args["fold"]
    )
    assert_allclose(2 * tuned.mean_loss, case.outputs["cvm"], atol=1e-6)
    assert_allclose(2 * tuned.std_error, case.outputs["cvsd"], atol=1e-6)
    chosen = case.outputs["lambda_min"], case.outputs["lambda_1se"]
    assert_allclose((tuned.alpha, tuned.alpha_1se), chosen, rtol=1e-12)


@pytest.mark.usefixtures("x32")
@pytest.mark.parametrize("name", ["complete_separation", "quasi_separation"])
def test_hard_separation(name):
    case = shared.hard_input(f"logistic_{name}")
    with pytest.warns(esl.FitWarning, match="separated"):
        model = shared.fit_hard_input(esl.logistic, case)
    assert np.isfinite(model.predict_proba(case["X_new"])).all()


def test_hard_separable_with_penalty():
    shared.assert_hard_input(esl.logistic, "logistic_separable_with_penalty")


def four_classes(n, tails=None):
    rng = np.random.default_rng(0)
    X = rng.standard_t(tails, (n, 3)) if tails else rng.normal(size=(n, 3))
    return X, np.argmax(X @ rng.normal(size=(3, 4)) + rng.gumbel(size=(n, 4)), axis=1)


def test_a_lasso_with_four_classes_takes_glmnets_minimum():
    # From glmnet(X, y, "multinomial", standardize = FALSE), at lambda = 0.005.
    expected = [
        [-0.177533, -0.383479, 0.177533, 2.876095],
        [-0.038835, 0.431233, -0.084698, 0.038835],
        [-0.936689, 0.0, 0.110867, 0.0],
    ]
    X, y = four_classes(200)
    assert_allclose(esl.logistic(X, y, alpha=0.005, l1_ratio=1.0).coef, expected, 1e-4)


def test_float32_takes_no_level_penalty_for_a_failure():
    X, y = four_classes(2000, tails=2.5)
    single, double = (esl.logistic_path(X.astype(t), y, n_alphas=25) for t in "fd")
    assert single.ok
    assert single.models.n_iter.max() < 10
    assert_allclose(single.coef, double.coef, atol=1e-4)
