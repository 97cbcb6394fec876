"""Products that skip a vector's zeros, and the large lassos that use them."""

import jax
import numpy as np
import pytest
from checks import linear_data
from numpy.testing import assert_allclose
from sklearn.linear_model import lasso_path

import esljax as esl
from esljax._numerics.sparse_products import sparse_times


def symmetric(d, dtype="float64"):
    half = np.random.default_rng(0).normal(size=(d, d))
    return (half + half.T).astype(dtype)


@pytest.mark.parametrize("d", [3, 16, 37])
@pytest.mark.parametrize(("dtype", "atol"), [("float64", 1e-13), ("float32", 1e-5)])
def test_any_number_of_zeros(d, dtype, atol):
    matrix, rng = symmetric(d, dtype), np.random.default_rng(1)
    times = jax.jit(sparse_times)
    for count in range(d + 1):
        vector = (rng.normal(size=d) * (rng.permutation(d) < count)).astype(dtype)
        assert_allclose(times(matrix, vector), matrix @ vector, rtol=0, atol=atol)
    vector[-1] = np.nan
    assert np.isnan(times(matrix, vector)).all()


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("axes", [(0, 0), (None, 0), (0, None)])
def test_batches(count, axes):
    matrices = symmetric(11) + np.arange(count)[:, None, None]
    vectors = np.tril(matrices[0], 4)[:count]
    matrix, vector = (
        x[0] if axis is None else x
        for x, axis in zip((matrices, vectors), axes, strict=True)
    )
    expected = (matrix @ vector[..., None])[..., 0]
    assert_allclose(jax.vmap(sparse_times, axes)(matrix, vector), expected, atol=1e-13)


def test_a_large_path_and_its_gradient():
    X, y, _ = linear_data(900, 390)
    X, y = X - X.mean(axis=0), y - y.mean()
    alphas = np.abs(y @ X).max() / len(X) * np.geomspace(1, 1e-4, 12)
    expected = lasso_path(X, y, alphas=alphas, tol=1e-13, max_iter=10**5)[1].T
    coef, pull_back = jax.vjp(lambda a: esl.lasso_path(X, y, alphas=a).coef, alphas)
    assert_allclose(coef, expected, rtol=0, atol=1e-6)
    # On a support S with signs s, the coefficients move by −(XₛᵀXₛ/n)⁻¹s.
    slopes = [
        -np.linalg.solve(X[:, b != 0].T @ X[:, b != 0] / len(X), np.sign(b[b != 0]))
        for b in expected[1:]
    ]
    found = pull_back(np.ones_like(coef))[0][1:]
    assert_allclose(found, [slope.sum() for slope in slopes], rtol=1e-8)
