"""Float32 sums over millions of rows. Added in turn, their terms drift by several per cent."""

from functools import partial

import equinox as eqx
import jax
import numpy as np
import pytest
from battery import by_row, fit, inputs, queries
from fits import all_rows
from numpy.testing import assert_allclose
from programs import equations
from scipy import special

import esljax as esl
from esljax._numerics import sums, tiling
from esljax._numerics.centering import centered

MANY = 20_000_003
# So many equal terms lose about 1e-4 of their sum.
LONGEST = 2**15


def longest_sum(function, *args):
    """The most terms that a matmul or a scatter adds in turn. Nothing is computed."""
    lengths = [0]
    for equation in equations(jax.make_jaxpr(function)(*args).jaxpr):
        name, operands = equation.primitive.name, [v.aval for v in equation.invars]
        if name == "dot_general":
            (axes, _), _ = equation.params["dimension_numbers"]
            lengths.append(np.prod([operands[0].shape[axis] for axis in axes]))
        elif name == "scatter-add" and operands[0].dtype == np.float32:
            lengths.append(operands[2].size // operands[0].size)
    return max(lengths)


@pytest.mark.parametrize("row", all_rows(), ids=lambda row: row.name)
def test_no_fit_adds_many_terms_in_turn(row, x32):
    n = 20_000 if row.exact_kernel else MANY  # The most that the fit takes.

    def many(values):
        dtype = jax.dtypes.canonicalize_dtype(values.dtype)
        return jax.ShapeDtypeStruct((n, *values.shape[1:]), dtype)

    def output(varying, fixed):
        return row.output(fit(row, varying | fixed), queries(row))

    assert longest_sum(output, *(by_row(part, many) for part in inputs(row))) <= LONGEST


KEY = jax.random.key(0)
OTHERS = {
    "summary": lambda X, y: esl.summary(esl.ols(X, y), X, y, covariance="HC3"),
    "logistic summary": lambda X, y: esl.summary(esl.logistic(X, y > 0), X, y > 0),
    "moments": esl.Moments.of,
    "standardize": lambda X, _: esl.standardize(X),
    "criteria": partial(esl.information_criteria, esl.ols, df=3),
    "bootstrap": partial(
        esl.bootstrap, esl.ols, key=KEY, n_resamples=2, out_of_bag=True
    ),
    "stack": partial(esl.stack, [esl.ols], folds=2),
    "likelihood": lambda _, y: esl.maximum_likelihood(
        lambda m, v: -((m - v) ** 2), 0.0, y
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_nor_does_inference_or_assessment(name, x32):
    X, y = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(MANY, 3), (MANY,)])
    assert longest_sum(OTHERS[name], X, y) <= LONGEST


@pytest.mark.quick
def test_the_gradient_of_millions_of_predictions(x32):
    rng, n = np.random.default_rng(0), 4_000_037
    X = (rng.random((n, 2)) < 0.3).astype("float32")
    model = esl.ols(X[:50], rng.normal(size=50))

    def total(model):
        fitted = model.predict(X)
        return (fitted * X[:, 0] / n).sum(), fitted

    gradient, fitted = eqx.filter_grad(total, has_aux=True)(model)
    deviations = X - np.asarray(model.center, float)
    assert_allclose(gradient.coef, X[:, 0] @ deviations / n, atol=2e-5)
    assert_allclose(fitted, model.level + deviations @ model.coef, atol=1e-6)


@pytest.mark.quick
def test_the_compiler_does_not_join_tiles_into_one_long_sum(x32):
    rng, n = np.random.default_rng(0), 4_000_037
    X = (rng.random((n, 10)) < 0.3).astype("float32")
    y = X[:, 0] + (rng.random(n) < 0.2)
    slopes = np.linalg.lstsq(np.c_[X, np.ones(n)], y)[0][:-1]
    assert_allclose(esl.lasso(X, y, alpha=1e-8).coef, slopes, atol=2e-4)
    weight = np.full(n, 1 / n, "float32")
    total = tiling.sum_tiles(lambda tile: tile[1] @ tile[0], (X, weight), 2**13)
    assert_allclose(total, X.mean(axis=0, dtype=float), rtol=1e-4)


@pytest.mark.quick
def test_small_terms_are_summed_before_they_meet_a_large_one(x32):
    X = (1e4 + np.random.default_rng(0).normal(size=(30_000, 3))).astype("float32")
    found = jax.jit(centered)(X, np.full(len(X), 1 / len(X), "float32"))
    assert_allclose(found.center, X.mean(axis=0, dtype=float), rtol=1e-7)


@pytest.mark.quick
def test_moments_of_millions_of_rows(x32):
    rng, n = np.random.default_rng(0), 4_000_037
    x, y = (rng.random(n) < 0.3).astype("float32"), rng.random(n) < 0.1
    exact = x.astype(float)
    variances = [exact[y == k].var() for k in (0, 1)]
    assert_allclose(esl.naive_bayes(x, y).variances.ravel(), variances, rtol=1e-4)
    one = esl.standardize(x).transform([1.0])
    assert_allclose(one, (1 - exact.mean()) / exact.std(), rtol=1e-4)
    table = esl.summary(esl.logistic(x, y), x, y)
    counts = np.bincount(2 * (x > 0) + y)
    assert_allclose(table.std_error[1], np.sqrt((1 / counts).sum()), rtol=1e-3)
    null = 2 * n * special.entr([y.mean(), 1 - y.mean()]).sum()
    assert_allclose(table.null_deviance, null, rtol=1e-4)


@pytest.mark.quick
@pytest.mark.parametrize("halves", [False, True])
def test_products_are_right_in_the_form_for_any_processor(halves, monkeypatch):
    monkeypatch.setattr(sums, "HALVES_ARE_FASTER", halves)
    rng = np.random.default_rng(0)
    for n in (40_000, 40_001):
        rows, weight = rng.normal(size=(n, 20)), rng.random(n)
        gram, total = jax.jit(
            lambda X, w: (sums.gram(X, w), sums.column_sums(w[None], X)[0])
        )(rows, weight)
        assert_allclose(gram, (rows.T * weight) @ rows, atol=1e-8)
        assert_allclose(sums.symmetric_product(rows), rows.T @ rows, atol=1e-8)
        assert_allclose(total, weight @ rows, atol=1e-8)


@pytest.mark.parametrize("vector_first", [True, False])
@pytest.mark.parametrize(
    ("axes", "size"),
    [((0, 0), 2), ((0, None), 2), ((None, 0), 2), ((0, None), 1), ((None, 0), 1)],
)
def test_a_long_product_with_a_vector_in_any_batch(axes, size, vector_first, x32):
    rng = np.random.default_rng(0)
    vectors, rows = rng.random((size, 300_007)), rng.random((size, 300_007, 3))
    factors = (vectors, rows) if vector_first else (rows.mT, vectors)
    given = [x[0] if axis is None else x for x, axis in zip(factors, axes, strict=True)]
    a, b = (x[0 if axis is None else -1] for x, axis in zip(factors, axes, strict=True))
    found = jax.jit(jax.vmap(sums.long_dot, axes))(*given)
    assert_allclose(found[-1], a @ b, rtol=5e-6)
    assert_allclose(jax.jit(sums.long_dot)(a, b), a @ b, rtol=5e-6)


@pytest.mark.parametrize("p", [239, 241, 503])
def test_a_gram_matrix_in_bands_is_the_whole_product(p):
    rows = np.random.default_rng(0).normal(size=(600, p))
    assert_allclose(jax.jit(sums.symmetric_product)(rows), rows.T @ rows, atol=1e-9)


@pytest.mark.parametrize("row", all_rows(), ids=lambda row: row.name)
def test_nor_does_the_gradient_of_many_predictions(row, x32):
    varying, fixed = inputs(row)
    model = jax.eval_shape(lambda varying: fit(row, varying | fixed), varying)
    X = jax.ShapeDtypeStruct((MANY, *queries(row).shape[1:]), "float32")
    names = "decision_function", "transform", "log_density", "predict"
    query = next(name for name in names if hasattr(model, name))
    gradient = eqx.filter_grad(lambda model, X: getattr(model, query)(X).sum())
    assert longest_sum(gradient, model, X) <= LONGEST


@pytest.mark.parametrize(("n", "n_weightings"), [(2500, 2), (300, 500)])
def test_a_wide_gram_matrix_is_whole_over_tiles_and_in_a_batch(n, n_weightings):
    rng = np.random.default_rng(0)
    X, weights = rng.normal(size=(n, 245)), rng.random((n_weightings, n))
    found = jax.jit(jax.vmap(sums.gram, (None, 0)))(X, weights)
    assert_allclose(found[-1], X.T * weights[-1] @ X, atol=1e-10)
