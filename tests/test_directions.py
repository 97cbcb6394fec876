import json

import jax
import numpy as np
import pytest
import shared
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.cross_decomposition import PLSRegression

import esljax as esl


def problem(n, p, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p)) + rng.normal(size=(n, 1))
    return X, X @ rng.normal(size=p) + rng.normal(size=n)


def least_squares(X, y):
    X = X - X.mean(axis=0)
    scale = np.linalg.norm(X, axis=0)
    return np.linalg.lstsq(X / scale, y)[0] / scale


def pcr_by_svd(X, y, k):
    U, d, Vt = np.linalg.svd(X - X.mean(axis=0), full_matrices=False)
    return Vt[:k].T @ (U[:, :k].T @ y / d[:k])


def pls_by_sklearn(X, y, k):
    return PLSRegression(k, scale=False).fit(X, y).coef_[0]


ORACLES = {"pcr": pcr_by_svd, "pls": pls_by_sklearn}


@pytest.mark.quick
@pytest.mark.parametrize(("name", "k"), [("pcr", 7), ("pls", 2)])
def test_agrees_with_r_and_the_book(name, k):
    case = shared.reference("pcr_pls", f"prostate_{name}")
    model = getattr(esl, name)(case.data.X, case.data.y, n_components=k)
    predictions = model.predict(case.data.X_new)
    assert_allclose(predictions, case.outputs["predict"][k - 1], rtol=1e-10)
    book = json.loads(shared.path("reference", "book.json").read_text())
    standard = book[f"table_3_3_{name}"]["standard"]
    assert_allclose(np.append(model.intercept, model.coef), standard["coef"])


def test_components_beyond_the_rank_add_nothing():
    shared.assert_hard_input(esl.pcr, "pcr_components_beyond_rank")
    shared.assert_hard_input(esl.pls, "pcr_components_beyond_rank")


@pytest.mark.parametrize("name", ORACLES)
def test_all_components_give_least_squares_in_any_units(name):
    X, y = problem(25, 5)
    X = (X * [1, 1e6, 1e-3, 1e3, 1e-6]).astype(np.float32)
    with jax.enable_x64(False):
        model = getattr(esl, name)(X, y.astype(np.float32), n_components=5)
    assert_allclose(model.coef, least_squares(X.astype(float), y), rtol=1e-3)


@pytest.mark.parametrize("name", ORACLES)
def test_wide_fit_and_its_derivative(name):
    (X, y), (change, _) = problem(12, 40), problem(12, 40, seed=1)

    def coef(X):
        return getattr(esl, name)(X, y, n_components=3).coef

    value, slope = jax.jit(lambda X: jax.jvp(coef, (X,), (change,)))(X)
    here, ahead, behind = (
        ORACLES[name](X + h * change, y, 3) for h in (0, 1e-6, -1e-6)
    )
    assert_allclose(value, here, atol=1e-10)
    assert_allclose(slope, (ahead - behind) / 2e-6, atol=1e-6)


def test_pls_stops_after_one_direction_on_orthonormal_columns():
    X, y = problem(67, 8)
    X = np.linalg.qr(X - X.mean(axis=0))[0]
    model = esl.pls(X, y, n_components=2)
    assert model.rank == 1
    assert_allclose(model.coef, y @ X)


@pytest.mark.parametrize("n_components", [0, 4, 1.5])
def test_impossible_component_counts_are_refused(n_components):
    with pytest.raises(ValueError, match="n_components"):
        esl.pcr(*problem(10, 3), n_components=n_components)


def test_gram_schmidt_gives_the_qr_factors():
    X, y = problem(31, 5)
    model, design = esl.gram_schmidt(X, y), np.column_stack([np.ones(31), X])
    Q, R = np.linalg.qr(design)
    signs, Z = np.sign(np.diag(R)), np.asarray(model.Z)
    assert_allclose(model.Q, Q * signs, atol=1e-13)
    assert_allclose(model.R, signs[:, None] * R, atol=1e-13)
    assert_allclose(Z @ np.asarray(model.gamma), design, atol=1e-13)
    assert_allclose(model.coef, least_squares(X, y))
    # ESL 3.28: the last coefficient is a simple regression on the last residual.
    assert_allclose(np.asarray(model.coef)[-1], Z[:, -1] @ y / (Z[:, -1] @ Z[:, -1]))


def test_gram_schmidt_skips_a_dependent_column():
    X, y = problem(31, 5)
    X[:, 2] = X[:, 0] - 2 * X[:, 1]
    model = esl.gram_schmidt(X, y)
    assert model.rank == 4
    assert_array_equal(np.asarray(model.Z)[:, 3], 0)
    assert_allclose(np.dot(model.Z, model.gamma)[:, 1:], X, atol=1e-13)
    assert_allclose(model.coef, np.insert(least_squares(np.delete(X, 2, 1), y), 2, 0))


def test_gram_schmidt_resolves_many_near_copies():
    X, y = problem(31, 5)
    X[:, 1:4:2] = X[:, 0:3:2] + 1e-11 * X[:, 1:4:2]
    model = esl.gram_schmidt(X, y)
    assert model.rank == 5
    assert_allclose(np.dot(model.Q.T, model.Q), np.eye(6), atol=1e-4)
    assert_allclose(model.coef, least_squares(X, y), rtol=1e-2)


def test_gram_schmidt_resolves_raw_polynomials():
    shared.assert_hard_input(esl.gram_schmidt, "ols_raw_polynomial")
