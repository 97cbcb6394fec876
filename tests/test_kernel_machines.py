"""Kernel ridge regression and the kernel SVM, against scikit-learn and dense algebra."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_derivatives, exhaustive
from numpy.testing import assert_allclose
from sklearn import gaussian_process, kernel_ridge, svm
from sklearn.metrics import pairwise

import esljax as esl
from examples import kernel_machines

RNG = np.random.default_rng(0)
X, QUERIES = RNG.normal(size=(60, 5)), RNG.normal(size=(9, 5))
Y = (
    np.column_stack([np.sin(2 * X[:, 0]), X[:, 1] * X[:, 2]])
    + RNG.normal(size=(60, 2)) / 4
)
COUNTS, WIDTHS = RNG.integers(3, size=60), np.array([1.0, 2, 2, 3, 5])


def cauchy(a, b):
    return 1 / (1 + ((a - b) ** 2).sum())


KERNELS = {
    "gaussian": partial(pairwise.rbf_kernel, gamma=0.5),
    "laplacian": partial(pairwise.laplacian_kernel, gamma=1),
    "polynomial": partial(pairwise.polynomial_kernel, gamma=1),
    cauchy: partial(pairwise.pairwise_kernels, metric=cauchy),
}


@pytest.mark.parametrize("kernel", KERNELS)
def test_each_kernel_with_a_penalty_for_each_response(kernel):
    options = {"alpha": np.array([0.1, 2.0]), "fit_intercept": False}
    model = esl.kernel_ridge(
        X, Y, bandwidth=WIDTHS, kernel=kernel, sample_weight=COUNTS, **options
    )
    peer = kernel_ridge.KernelRidge(options["alpha"], kernel="precomputed")
    peer.fit(KERNELS[kernel](X / WIDTHS), Y, COUNTS)
    assert_allclose(
        model.predict(QUERIES),
        peer.predict(KERNELS[kernel](QUERIES / WIDTHS, X / WIDTHS)),
    )


@pytest.mark.quick
@pytest.mark.parametrize("n_centers", [None, 60])
def test_it_is_a_gaussian_process_with_a_flat_prior_on_its_constant(n_centers):
    y, alpha, vague = Y[:, 0] + 3, 0.3, 1e6
    model = esl.kernel_ridge(X, y, alpha=alpha, bandwidth=WIDTHS, n_centers=n_centers)
    kernels = gaussian_process.kernels

    def process(variance):
        prior = variance / alpha * kernels.RBF(WIDTHS) + vague
        return gaussian_process.GaussianProcessRegressor(
            prior, alpha=variance, optimizer=None
        ).fit(X, y)

    variance = float(model.sigma**2)
    mean, error = process(variance).predict(QUERIES, return_std=True)
    assert_allclose(model.predict(QUERIES), mean, rtol=1e-6)
    assert_allclose(model.std_error(QUERIES), error, rtol=1e-6)
    below, best, above = (
        process(variance * r).log_marginal_likelihood_value_ for r in (0.99, 1, 1.01)
    )
    assert best > max(below, above)
    assert_allclose(
        model.log_likelihood, best + np.log(2 * np.pi * vague) / 2, rtol=1e-6
    )

    system = np.pad(KERNELS["gaussian"](X / WIDTHS), (0, 1), constant_values=1)
    system[-1, -1], misses = 0, []
    penalized = system + np.diag([alpha] * 60 + [0])
    for i in range(60):
        rest = np.arange(61) != i
        fitted = np.linalg.solve(penalized[rest][:, rest], np.append(y, 0)[rest])
        misses.append(y[i] - system[i, rest] @ fitted)
    assert_allclose(model.loo_error, np.mean(np.square(misses)))
    assert_allclose(
        model.df + 1, np.trace((system @ np.linalg.inv(penalized))[:60, :60])
    )


@pytest.mark.usefixtures("x32")
def test_float32_with_thousands_of_rows_that_span_a_thousand_bandwidths():
    rng = np.random.default_rng(1)
    rows = np.float32(np.outer(rng.uniform(0, 1000, 3000), np.ones(5)) / 5**0.5).astype(
        float
    )
    y = np.sin(rows[:, 0]) + rng.normal(size=3000) / 5
    model = esl.kernel_ridge(rows, y, alpha=0.1, bandwidth=1.0, fit_intercept=False)
    peer = kernel_ridge.KernelRidge(0.1, kernel="rbf", gamma=0.5).fit(rows, y)
    assert_allclose(model.predict(rows[:50]), peer.predict(rows[:50]), atol=1e-3)


@pytest.mark.usefixtures("x32")
def test_an_alpha_that_rounding_would_hide_is_flagged():
    with pytest.warns(esl.FitWarning, match="alpha is too small"):
        esl.kernel_ridge(X, Y[:, 0], alpha=1e-7, bandwidth=30.0)


@pytest.mark.quick
def test_svm_sets_each_class_against_the_rest():
    codes = np.digitize(Y[:, 0], [-0.5, 0.5])
    model = esl.kernel_svm(
        X,
        np.array(["a", "b", "c"])[codes],
        C=5.0,
        bandwidth=WIDTHS,
        sample_weight=COUNTS,
    )
    rows, K = np.arange(60).repeat(COUNTS), KERNELS["gaussian"](X / WIDTHS)
    for k in range(3):
        peer = svm.SVC(C=5.0, gamma=0.5, tol=1e-9).fit(
            X[rows] / WIDTHS, codes[rows] == k
        )
        expected = peer.decision_function(QUERIES / WIDTHS)
        assert_allclose(model.decision_function(QUERIES)[:, k], expected, atol=1e-5)
        (dual,), support = peer.dual_coef_, rows[peer.support_]
        least = np.abs(dual).sum() - dual @ K[support][:, support] @ dual / 2
        assert_allclose(model.objective[k], least, rtol=1e-6)
    assert set(model.predict(X)) == {"a", "b", "c"}


@pytest.mark.exhaustive
def test_the_derivative_of_an_svm_with_no_row_on_its_margin():
    labels = np.arange(60) % 2 == 0

    def scores(rows, C):
        return esl.kernel_svm(rows, labels, C=C).decision_function(QUERIES).sum()

    assert_allclose(np.abs(esl.kernel_svm(X, labels, C=0.01).dual), 0.01)
    assert_derivatives(scores, X, 0.01)


@pytest.mark.parametrize(("dtype", "atol"), [("f4", 1e-2), exhaustive("f8", 1e-4)])
def test_an_svm_on_more_rows_than_it_holds_is_still_the_minimum(dtype, atol):
    rng = np.random.default_rng(2)
    rows = rng.normal(size=(6000, 2)).astype(dtype)
    labels = (rows**2).sum(axis=1) + rng.normal(size=6000) / 2 > 1.5
    model = esl.kernel_svm(rows, labels, C=0.2, bandwidth=1.0, n_centers=12)
    centers = np.float64(model.rows) + np.float64(model.kernel.origin)
    values, vectors = np.linalg.eigh(KERNELS["gaussian"](centers))
    features = (
        KERNELS["gaussian"](np.float64(rows), centers) @ vectors / np.sqrt(values)
    )
    peer = svm.SVC(C=0.2, kernel="linear", tol=1e-9).fit(features, labels)
    assert_allclose(
        model.decision_function(rows), peer.decision_function(features), atol=atol
    )


@pytest.mark.parametrize("fit", [esl.kernel_ridge, esl.kernel_svm])
def test_a_million_rows_need_no_matrix_of_their_features(fit, x32):
    n, count = 1_000_000, 500
    program = jax.jit(lambda X, y: fit(X, y, n_centers=count).dual)
    shapes = jax.ShapeDtypeStruct((n, 10), "f4"), jax.ShapeDtypeStruct((n,), bool)
    assert (
        program.lower(*shapes).compile().memory_analysis().temp_size_in_bytes
        < n * count
    )


def test_a_batch_holds_the_matrices_of_only_a_few_members(x32):
    def member(x, y):
        model = esl.kernel_ridge(x, y)
        return model.loo_error, model.std_error(x[:3])

    rows = jax.ShapeDtypeStruct((500, 2000), "f4")
    program = jax.jit(jax.vmap(member)).lower(rows, rows).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**30


@pytest.mark.quick
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel": "rbf"}, "kernel must be one of"),
        ({"kernel": lambda a, b: a * b}, "one number for two rows"),
        ({"bandwidth": [1.0, 2.0]}, "bandwidth must have shape"),
        ({"alpha": 0.0}, "alpha must be finite and positive"),
        ({"n_centers": 10**6}, "n_centers must be a whole number"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        esl.kernel_ridge(X, Y, **options)


def test_a_kernel_that_is_not_positive_definite_is_flagged():
    with pytest.warns(esl.FitWarning, match="not positive definite"):
        esl.kernel_ridge(X, Y[:, 0], kernel=lambda a, b: jnp.sin(9 * a @ b))


@pytest.mark.usefixtures("x32")
def test_learned_bandwidths_switch_off_the_planted_columns(tmp_path):
    learned, errors = kernel_machines.main(tmp_path / "machines.png")
    assert learned[2:].min() > 5 * learned[:2].max()
    assert errors["learned"] < 0.8 * errors["equal"]
    with pytest.raises(ValueError, match="criterion takes the place of folds"):
        esl.tune(
            esl.kernel_ridge,
            X,
            Y[:, 0],
            {"alpha": 1.0},
            5,
            criterion=lambda m: m.loo_error,
        )


def test_weights_that_sum_to_one_give_predictions_but_no_standard_errors():
    model = esl.kernel_ridge(X, Y[:, 0], sample_weight=np.full(60, 1 / 60))
    assert np.isfinite(model.predict(X)).all()
    assert np.isnan(model.std_error(X)).all()
