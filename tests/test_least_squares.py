import jax
import jax.numpy as jnp
import numpy as np
import pytest
import shared
from checks import assert_derivatives, linear_data
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression

import esljax as esl

pytestmark = pytest.mark.quick

X, y, w = linear_data(67, 8)
NIST = ["Norris", "Pontius", "NoInt1", "NoInt2", "Longley", "Filip"] + [
    f"Wampler{i}" for i in range(1, 6)
]


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_matches_scikit_learn(fit_intercept):
    model = esl.ols(X, y, sample_weight=w, fit_intercept=fit_intercept)
    peer = LinearRegression(fit_intercept=fit_intercept).fit(X, y, sample_weight=w)
    assert_allclose(model.coef, peer.coef_, atol=1e-12)
    assert_allclose(model.intercept, peer.intercept_, atol=1e-12)
    assert model.rank == 8


@pytest.mark.parametrize("name", ["ols", "no_intercept", "precision_weights"])
def test_matches_r(name):
    case, intercept = shared.reference("lm", name), name != "no_intercept"
    model = esl.ols(
        case.data.X,
        case.data.y,
        sample_weight=case.args.get("w", np.ones(67)),
        fit_intercept=intercept,
    )
    assert_allclose(
        np.r_[model.intercept, model.coef][1 - intercept :],
        case.outputs["coef"],
        atol=1e-12,
    )
    assert_allclose(model.predict(case.data.X_new), case.outputs["predict"], atol=1e-12)


@pytest.mark.parametrize("name", NIST)
def test_nist_to_five_digits(name):
    X, y, certified = shared.nist(name)
    model = esl.ols(X, y, fit_intercept=certified["intercept"])
    assert model.rank == X.shape[1]
    assert_allclose(
        np.r_[model.intercept, model.coef][1 - certified["intercept"] :],
        certified["coef"],
        rtol=1e-5,
    )


@pytest.mark.parametrize(
    "name",
    [
        "dummy_trap",
        "large_offset",
        "many_rows_close_columns",
        "raw_polynomial",
        "masked_rows_hold_nan",
        "column_vector_response",
        "integer_timestamps",
    ],
)
@pytest.mark.filterwarnings("error")
def test_hard_input(name):
    shared.assert_hard_input(esl.ols, f"ols_{name}")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_dependent_columns_lower_the_rank_and_keep_the_fit(dtype):
    groups = np.eye(3)[np.arange(67) % 3]
    free = np.column_stack([X[:, :2] + 100, groups[:, 1:]])
    design = np.column_stack(
        [
            free,
            groups[:, 0],
            free[:, 0] + free[:, 1],
            np.full(67, 0.1),
            1e6 * free[:, 0],
        ]
    )
    model = esl.ols(design.astype(dtype), y, sample_weight=w)
    assert (model.rank, model.status, model.coef[6]) == (4, 0, 0)
    expected = LinearRegression().fit(free, y, sample_weight=w).predict(free)
    assert_allclose(model.predict(design), expected, atol=3000 * np.finfo(dtype).eps)


def test_a_tiny_column_that_is_balanced_about_its_first_row_is_not_constant():
    levels = np.tile([0, 1, 0, -1], 16)
    design, units = np.c_[X[:64, 0], levels], np.array([1, 1e-25])
    model = esl.ols((design * units).astype(np.float32), y[:64] + levels)
    expected = LinearRegression().fit(design, y[:64] + levels).coef_
    assert_allclose(model.coef * units, expected, rtol=1e-3)


def test_units_do_not_matter_even_where_squares_overflow():
    units = 10.0 ** np.array([-25, -12, -4, 0, 0, 5, 13, 25])
    model = esl.ols((X * units).astype(np.float32), y, sample_weight=w)
    assert_allclose(
        model.coef * units,
        LinearRegression().fit(X, y, sample_weight=w).coef_,
        atol=1e-5,
    )


def test_wide_design_gives_the_least_norm_standardized_solution():
    X, y, _ = linear_data(10, 25)
    model = esl.ols(X, y)
    expected = (
        np.linalg.pinv((X - X.mean(axis=0)) / X.std(axis=0), rcond=1e-10)
        @ y
        / X.std(axis=0)
    )
    assert model.rank == 9
    assert_allclose(model.coef, expected, atol=1e-10)
    assert_derivatives(lambda X, y: jnp.sin(esl.ols(X, y).coef).sum(), X, y)


@pytest.mark.parametrize(("dtype", "atol"), [(float, 1e-12), ("f4", 1e-5)])
def test_repeated_rows_leave_a_wide_fit_through_the_origin_least(dtype, atol):
    X, y, _ = linear_data(10, 25)
    X = (X + np.arange(25))[[0, 0, 2, 3, 2, 5, 6, 7, 8, 9]]
    expected = np.linalg.pinv(X / X.std(axis=0), rcond=1e-10) @ y / X.std(axis=0)
    model = esl.ols(X.astype(dtype), y, fit_intercept=False)
    assert_allclose(model.coef, expected, atol=atol)


@pytest.mark.parametrize(
    "fit",
    [
        esl.ols,
        lambda *data, **weights: esl.ridge_path(*data, alphas=[1.0, 0.0], **weights)[1],
    ],
    ids=["ols", "ridge_path"],
)
def test_a_wide_fit_that_leaves_residuals_has_derivatives(fit):
    scores, y, weight = linear_data(8, 3)
    loadings = np.cos(np.arange(36.0) ** 2).reshape(3, 12)

    def measured(scores, weight):
        return jnp.sin(fit(scores @ loadings, y, sample_weight=weight).coef).sum()

    assert_derivatives(measured, scores, weight + 1.0, second=fit is esl.ols)


def test_ill_conditioned_derivative_is_the_hat_matrix():
    x = np.linspace(2, 3, 67)
    powers = x[:, None] ** np.arange(1, 9)
    Q = np.linalg.qr(np.polynomial.legendre.legvander(2 * x - 5, 8))[0]
    row = jax.jit(jax.grad(lambda y: esl.ols(powers, y)(powers[0])))(y)
    assert_allclose(row, Q @ Q[0], atol=1e-4)


def test_many_weight_vectors_in_chunks_with_a_few_rank_deficient():
    X, y, _ = linear_data(1000, 8)
    X[:, 0] = np.arange(1000) < 3
    weights = np.random.default_rng(1).poisson(size=(1009, 1000)).astype(float)
    models = jax.vmap(lambda w: esl.ols(X, y, sample_weight=w))(weights)
    assert np.array_equal(models.rank, 7 + weights[:, :3].any(axis=1))
    for i in (0, int(models.rank.argmin()), 1008):
        peer = LinearRegression().fit(X, y, sample_weight=weights[i])
        assert_allclose(models.coef[i], peer.coef_, atol=1e-10)
        assert_allclose(models.intercept[i], peer.intercept_, atol=1e-10)


def test_a_first_response_far_from_the_rest_costs_no_digits():
    """It is the origin of the quick route, whether or not it has any weight."""
    X, y, weight = linear_data(300, 130)
    y[0], weight[0] = 1e9, 0
    expected = LinearRegression().fit(X[1:], y[1:], weight[1:]).coef_
    for dtype, atol in [(float, 1e-11), ("f4", 1e-4)]:
        assert_allclose(
            esl.ols(X.astype(dtype), y, sample_weight=weight).coef, expected, atol=atol
        )


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_an_interpolant_has_derivatives_though_weightless_rows_make_it_tall(
    fit_intercept,
):
    def prediction(X, weight):
        model = esl.ols(X, y, sample_weight=weight, fit_intercept=fit_intercept)
        return model.predict(X)[-1]

    assert_derivatives(prediction, X, w * (np.arange(len(w)) < 6), second=True)
