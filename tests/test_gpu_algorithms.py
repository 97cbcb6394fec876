"""The algorithms that only a GPU takes, run on whatever device there is."""

import jax
import numpy as np
import pytest
from checks import exhaustive
from numpy.testing import assert_allclose, assert_array_equal
from programs import as_on_gpu
from scipy.interpolate import make_smoothing_spline
from sklearn import decomposition, linear_model, model_selection
from sklearn.pipeline import make_pipeline

import esljax as esl
from esljax._numerics.jacobi import jacobi_svd


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(60, 37), (6, 40), (40, 2)])
def test_jacobi_gives_the_singular_values_at_any_rank(shape, dtype):
    rng = np.random.default_rng(0)
    full = rng.normal(size=shape)
    few_rows = full * (np.arange(shape[0]) < 3)[:, None]
    graded = 1e15 * full * np.geomspace(1, 1e-6, shape[1])
    matrices = np.stack([full, few_rows, graded, 0 * full]).astype(dtype)
    tol = 100 * np.finfo(dtype).eps
    found = jax.device_get(jax.jit(jax.vmap(jacobi_svd))(matrices))
    for matrix, U, values, Vt in zip(matrices, *found, strict=True):
        exact = np.linalg.svd(matrix.astype(float), compute_uv=False)
        assert_allclose(values, exact, atol=tol * exact[0])
        assert_allclose(U * values @ Vt, matrix, atol=tol * exact[0])
        kept = exact > tol * exact[0]
        for vectors in (U.T[kept], Vt[kept]):
            assert_allclose(vectors @ vectors.T, np.eye(kept.sum()), atol=tol)


def test_leave_one_out_error_of_ridge_with_and_without_a_far_row():
    rng = np.random.default_rng(0)
    Xs, y = rng.normal(size=(2, 30, 4)), rng.normal(size=30)
    Xs[0, 7, 1] = 1e7
    with as_on_gpu():
        tuned = jax.jit(jax.vmap(lambda X: esl.ridge_cv(X, y, alphas=[2.0])))(Xs)
    peer = linear_model.Ridge(2.0, solver="svd")
    for X, loss in zip(Xs, tuned.mean_loss, strict=True):
        predicted = model_selection.cross_val_predict(peer, X, y, cv=len(X))
        assert_allclose(loss, ((y - predicted) ** 2).mean(), rtol=1e-6)


def test_a_batch_of_pcr():
    rng = np.random.default_rng(0)
    Xs, y = rng.normal(size=(33, 50, 35)), rng.normal(size=50)
    Xs[0, :, 1] = Xs[0, :, 0]
    with as_on_gpu():
        models = jax.jit(jax.vmap(lambda X: esl.pcr(X, y, n_components=5)))(Xs)
    for X, predicted in zip(
        Xs, jax.vmap(type(models).predict)(models, Xs), strict=True
    ):
        peer = make_pipeline(decomposition.PCA(5), linear_model.LinearRegression())
        assert_allclose(predicted, peer.fit(X, y).predict(X), atol=1e-10)


@pytest.mark.exhaustive
def test_a_batch_of_svm_and_its_gradient():
    rng = np.random.default_rng(0)
    X, costs = rng.normal(size=(50, 3)), np.geomspace(0.1, 10, 33)
    y = X[:, 0] + rng.normal(size=50) > 0

    def size(cost):
        return (esl.svm(X, y, C=cost).coef ** 2).sum()

    def both():
        return jax.jit(jax.vmap(jax.value_and_grad(size)))(costs)

    with as_on_gpu():
        found = both()
    assert_allclose(found, both(), atol=1e-9)


@pytest.mark.parametrize(
    ("dtype", "atol"), [exhaustive(np.float64, 1e-8), (np.float32, 2e-4)]
)
def test_spline_by_doubling(dtype, atol):
    rng = np.random.default_rng(0)
    knots = np.cumsum(rng.uniform(0.01, 1, 700) ** 3).astype(dtype)
    rows = rng.integers(700, size=1000)
    x, weight = knots[rows], rng.integers(3, size=1000).astype(dtype)
    y = (np.sin(x / 9) + rng.normal(size=1000) / 3).astype(dtype)
    totals, sums = (
        np.bincount(rows, a, 700) for a in (weight, weight * y.astype(float))
    )
    seen, at = totals > 0, np.linspace(3, x.max() - 3, 50, dtype=dtype)
    alphas = np.array([1e-6, 1e-2, 10, 1e4], dtype)

    def curves():
        def curve(**penalty):
            model = esl.smoothing_spline(x, y, sample_weight=weight, **penalty)
            return model.predict(at), model.std_error(at), model.df

        return jax.jit(lambda: (jax.vmap(lambda a: curve(alpha=a))(alphas), curve()))()

    with as_on_gpu():
        found = curves()
    for alpha, predicted in zip(alphas[1:3], found[0][0][1:3], strict=True):
        peer = make_smoothing_spline(
            knots[seen], sums[seen] / totals[seen], totals[seen], float(alpha)
        )
        assert_allclose(predicted, peer(at), atol=max(atol, 1e-5))
    for ours, by_rows in zip(*map(jax.tree.leaves, (found, curves())), strict=True):
        assert_allclose(ours, by_rows, rtol=10 * atol, atol=atol)


@pytest.mark.exhaustive
def test_spline_by_doubling_has_derivatives():
    rng = np.random.default_rng(0)
    point = rng.normal(size=(3, 40)) ** 2

    def gradient():
        def total(point):
            x, y, weight = point
            return esl.smoothing_spline(x, y, df=5, sample_weight=weight)(np.ones(1))

        return jax.jit(jax.grad(total))(point)

    with as_on_gpu():
        found = gradient()
    assert_allclose(found, gradient(), atol=1e-8)


def test_perceptron_in_long_strides():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 4))
    y, Z = X[:, 0] + rng.normal(size=1500) > 0, (X - X.mean(axis=0)) / X.std(axis=0)
    with as_on_gpu():
        model = jax.jit(lambda: esl.perceptron(X, y, max_iter=3))()
    peer = linear_model.Perceptron(shuffle=False, tol=None, max_iter=3).fit(Z, y)
    assert_allclose(model.decision_function(X), peer.decision_function(Z), atol=1e-8)


def test_tied_neighbours_are_searched_again_a_tile_at_a_time():
    X = np.random.default_rng(0).integers(2, size=(3000, 8)).astype(float)
    with as_on_gpu():
        found = jax.jit(lambda X: esl.nearest_neighbors(X, X[:100], 5))(X)
    squares = ((X[:100, None] - X) ** 2).sum(axis=2)
    assert_array_equal(found.indices, squares.argsort(stable=True)[:, :5])
