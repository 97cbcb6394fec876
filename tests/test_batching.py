import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_derivatives, linear_data
from numpy.testing import assert_allclose, assert_array_equal
from programs import as_on_gpu, compilations, largest_array
from sklearn.linear_model import Ridge
from sklearn.svm import SVC

import esljax as esl
from esljax._contract.compiling import several_shapes

MANY_OLS = jax.jit(jax.vmap(esl.ols, (0, None)))

X, y, _ = linear_data(30, 3)
Y = np.random.default_rng(1).normal(size=(30, 11))
ALPHAS = np.linspace(1, 50, 11)
EXPECTED = Ridge(ALPHAS).fit(X, Y)


@pytest.mark.quick
@pytest.mark.parametrize("batch_size", [None, 4])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_is_vmap_at_any_batch_size(batch_size, transform):
    models = transform(esl.batched(esl.ridge, (None, 1), batch_size))(
        X, Y, alpha=ALPHAS
    )
    assert_allclose(models.coef, EXPECTED.coef_, atol=1e-12)
    assert_allclose(models.intercept, EXPECTED.intercept_, atol=1e-12)


def test_a_new_closure_is_neither_stale_nor_recompiled():
    state = {"alpha": 1.0}
    fits = esl.batched(lambda y: esl.ridge(X, y, alpha=state["alpha"]), batch_size=4)
    fits(Y.T)
    state["alpha"] = 7.0
    with compilations() as compiled:
        models = fits(Y.T)
    assert compiled == []
    assert_allclose(models.coef, Ridge(7.0).fit(X, Y).coef_, atol=1e-12)


def test_gradient_reaches_what_the_function_closes_over():
    def total(scale):
        return esl.batched(lambda row: jnp.sin(scale * row), batch_size=4)(Y.T).sum()

    assert_allclose(jax.grad(total)(0.7), (Y * np.cos(0.7 * Y)).sum())


def test_memory_does_not_grow_with_the_batch_even_backward():
    def total(shifts, rows):
        return esl.batched(lambda shift: jnp.sin(rows + shift).sum())(shifts).sum()

    shifts, rows = (jax.ShapeDtypeStruct((n,), float) for n in (100_000, 1_000_000))
    assert 8 * largest_array(jax.grad(total, (0, 1)), shifts, rows) <= 2**29


def ridge_coef(X, y):
    return esl.ridge(X, y).coef


@pytest.mark.parametrize(
    ("function", "in_one_call"),
    [
        (ridge_coef, True),
        (lambda X, y: ridge_coef(jnp.sin(X), y), False),
        (jax.grad(lambda X, y: ridge_coef(X, y).sum(), 1), False),
        (lambda X, y: jax.vmap(lambda y: ridge_coef(X, y))(y[None]), False),
    ],
    ids=["fit", "copy", "grad", "vmap"],
)
def test_only_a_plain_fit_is_left_to_bound_its_own_memory(
    function, in_one_call, monkeypatch
):
    rng = np.random.default_rng(0)
    Xs, ys = rng.normal(size=(400, 256, 8)), rng.normal(size=(400, 256))
    monkeypatch.setattr("esljax._numerics.chunks._CPU_BUDGET", 2 * Xs.nbytes)
    calls = []

    def counted(X, y):
        calls.append(None)
        return function(X, y)

    found = esl.batched(counted)(Xs, ys)
    # One call is the sketch that sizes the chunks.
    assert (len(calls) == 2) == in_one_call
    assert_allclose(found[-1], function(Xs[-1], ys[-1]), atol=1e-12)


def test_fits_that_share_their_rows_are_left_to_bound_their_own_memory(monkeypatch):
    rng = np.random.default_rng(0)
    rows, target = rng.normal(size=(256, 16)), rng.normal(size=256)
    weights = rng.exponential(size=(400, 256))
    monkeypatch.setattr("esljax._numerics.chunks._CPU_BUDGET", 5 * weights.nbytes)
    calls = []

    def weighted(weight):
        calls.append(None)
        return esl.ridge(rows, target, sample_weight=weight).coef

    found = esl.batched(weighted)(weights)
    assert len(calls) == 2
    expected = Ridge().fit(rows, target, weights[-1]).coef_
    assert_allclose(found[-1], expected, atol=1e-12)


def test_the_default_size_is_found_once_for_each_shape(monkeypatch):
    monkeypatch.setattr("esljax._numerics.chunks._CPU_BUDGET", 2**15)
    calls = []

    def total(x, z):
        calls.append(None)
        return jnp.outer(x, z).sum()

    many = esl.batched(total, (0, None))

    def n_calls(length):
        calls.clear()
        assert_allclose(many(np.ones((8, 4)), np.ones(length)), 4 * length)
        return len(calls)

    # The budget holds all eight members of the first shape, and four of the second.
    assert n_calls(2) > n_calls(2) == 1
    assert n_calls(64) > n_calls(64) == 2


def test_progress_is_shown_only_outside_transforms(capsys):
    doubled = esl.batched(lambda row: 2 * row, batch_size=4, progress=True)
    assert_allclose(doubled(Y.T), 2 * Y.T)
    assert "11/11" in capsys.readouterr().err
    with pytest.raises(ValueError, match="progress"):
        jax.jit(doubled)(Y.T)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="one batch size"):
        esl.batched(esl.ridge)(X, Y.T)
    with pytest.raises(ValueError, match="functools.partial"):
        esl.batched(esl.ridge, (None, 1))(X, Y, alpha=1.0)
    with pytest.raises(ValueError, match="batch_size"):
        esl.batched(esl.ridge, batch_size=0)
    with jax.enable_x64(False), pytest.raises(ValueError, match="wrap"):
        esl.batched(jnp.sum)(np.full((2, 3), 2**40))


def test_two_batched_factorisations_in_one_program_do_not_deadlock():
    Xs = np.random.default_rng(2).normal(size=(2000, 30, 20))
    fits = jax.vmap(functools.partial(esl.ridge, y=y))
    first, second = jax.jit(lambda Xs: (fits(Xs).coef, fits(2 * Xs).coef))(Xs)
    assert_allclose(first[-1], Ridge().fit(Xs[-1], y).coef_, atol=1e-10)
    assert_allclose(second[-1], Ridge().fit(2 * Xs[-1], y).coef_, atol=1e-10)


def test_a_batch_of_svds_shared_among_cores_does_not_deadlock():
    rng = np.random.default_rng(2)
    Xs, labels = rng.normal(size=(1024, 150, 5)), rng.random(150) < 0.5
    Xs[:, labels] += 1
    for _ in range(3):
        models = jax.vmap(esl.svm, (0, None))(Xs, labels)
    peer = SVC(kernel="linear", tol=1e-9).fit(Xs[-1], labels)
    assert_allclose(models.coef[-1].ravel(), peer.coef_.ravel(), atol=1e-4)


@pytest.mark.parametrize(
    "fit",
    [
        lambda X: esl.ridge_path(X, y, alphas=[1.0, 9.0]),
        lambda X: esl.elastic_net(X, Y[:, :2], alpha=np.array([0.02, 0.05])),
    ],
    ids=["steps", "responses"],
)
def test_gradient_through_a_batch_inside_a_fit(fit):
    assert_derivatives(lambda X: jnp.sin(fit(X).coef).sum(), X)


@pytest.mark.parametrize("depth", [1, 2])
def test_gradient_of_a_vmap_keeps_members_and_steps_apart(depth):
    """There are as many members as steps and classes, so swapped axes would raise nothing."""

    def coefficients(scale):
        path = esl.logistic_path(scale * X, y > 0, alphas=[0.1, 0.01], l1_ratio=0)
        return path.coef

    def total(scales):
        mapped = jax.vmap(jax.vmap(coefficients) if depth == 2 else coefficients)
        return (jnp.sin(mapped(scales)) * np.array([[1], [5]])).sum()

    assert_derivatives(total, np.arange(1.0, 1 + 2**depth).reshape((2,) * depth))


def planned_gigabytes(function, *shapes):
    """XLA's temporaries for float32 arguments. Nothing is allocated."""
    arguments = (jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes)
    compiled = jax.jit(function).lower(*arguments).compile()
    return compiled.memory_analysis().temp_size_in_bytes / 1e9


def reweighted(fit):
    return lambda W, X, y: jax.vmap(lambda w: fit(X, y, sample_weight=w))(W)


def test_memory_of_a_penalty_for_each_of_many_targets(x32):
    def tuned(X, y):
        return esl.ridge_cv(X, y, folds=12, per_target=True)

    assert planned_gigabytes(tuned, (3600, 10_000), (3600, 80_000)) < 6


@pytest.mark.parametrize("fit", [esl.kmeans, esl.gaussian_mixture])
def test_memory_of_ten_starts_is_far_from_a_copy_of_the_rows_for_each(fit, x32):
    clusters = functools.partial(fit, key=jax.random.key(0), n_starts=10)
    # The rows take 0.16 GB, and their number is prime.
    assert planned_gigabytes(lambda X: clusters(X, 3), (1_000_003, 40)) < 1


def test_memory_of_the_gradient_of_a_plain_vmap(x32):
    gradient = jax.grad(
        lambda *data: reweighted(esl.ridge)(*data).coef.sum(), (0, 1, 2)
    )
    assert planned_gigabytes(gradient, (4000, 2000), (2000, 50), (2000,)) < 1


@pytest.mark.parametrize(
    ("fit", "count", "n", "p"),
    [
        (esl.ols, 1000, 100_000, 50),
        (lambda X, y, **w: esl.logistic(X, y > 0, **w), 1000, 100_000, 50),
        (lambda X, y, **w: esl.knn_regression(X, y, **w).predict(X), 200, 20_000, 20),
    ],
    ids=["ols", "logistic", "knn"],
)
def test_memory_of_many_weightings_on_a_gpu(fit, count, n, p, x32):
    with as_on_gpu():
        assert planned_gigabytes(reweighted(fit), (count, n), (n, p), (n,)) < 8


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_gradient_of_a_vmap_that_is_cut_into_chunks(wrap):
    rng = np.random.default_rng(0)
    X, y, W = rng.normal(size=(2000, 9)), rng.normal(size=2000), rng.random((701, 2000))

    def total(y):
        return reweighted(esl.ols)(W, X, y).coef[:, 0].sum()

    design = np.column_stack([X, np.ones(2000)])
    maps = (np.linalg.solve(design.T * w @ design, design.T * w)[0] for w in W)
    assert_allclose(wrap(jax.grad(total))(y), sum(maps), atol=1e-12)


@pytest.mark.parametrize("n_hard", [1, 70])
def test_under_jit_each_member_in_need_takes_the_careful_route(n_hard):
    rng = np.random.default_rng(0)
    Xs, y = rng.normal(size=(100, 20, 3)), rng.normal(size=20)
    hard = rng.permutation(100) < n_hard
    Xs[hard, :, 2] = Xs[hard, :, 0]
    models = MANY_OLS(Xs, y)
    assert (models.rank == 3 - hard).all()
    centered = Xs - Xs.mean(axis=1, keepdims=True)
    assert_allclose(models.coef, np.linalg.pinv(centered) @ y, atol=1e-10)


@pytest.mark.parametrize("context", [contextlib.nullcontext, several_shapes])
def test_a_batch_in_parts_that_overlap_keeps_each_member_its_own(context):
    rng = np.random.default_rng(0)
    Xs, y = rng.normal(size=(701, 400, 4)), rng.normal(size=400)
    Xs[700, :, 2] = Xs[700, :, 1]
    with context():
        models = jax.vmap(esl.ols, (0, None))(Xs, y)
    centered = Xs - Xs.mean(axis=1, keepdims=True)
    assert_allclose(models.coef, np.linalg.pinv(centered, 1e-10) @ y, atol=1e-10)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_batch_shared_among_cores_keeps_each_member_its_own(monkeypatch, dtype):
    monkeypatch.setattr("esljax._numerics.threads._n_cores", lambda: 3)
    monkeypatch.setattr("esljax._numerics.threads._LEAST_ENTRIES", 1)
    rng = np.random.default_rng(0)
    Xs, ys = rng.normal(size=(200, 30, 3)), rng.normal(size=(200, 2, 30))
    Xs[7, :, 2] = Xs[7, :, 1]
    Xs[199, 4, 0] = np.nan
    Xs, ys = Xs.astype(dtype), ys.astype(dtype)
    with jax.enable_x64(dtype == np.float64):
        models = jax.vmap(jax.vmap(esl.ols, (None, 0)))(Xs, ys)
    expected = (
        np.linalg.pinv(Xs[:-1] - Xs[:-1].mean(1, keepdims=True), 1e-5) @ ys[:-1].mT
    )
    assert models.coef.dtype == dtype
    assert_allclose(
        np.asarray(models.coef)[:-1], expected.mT, atol=300 * np.finfo(dtype).eps
    )
    assert np.asarray(models.ok).all(axis=1).tolist() == [True] * 199 + [False]


@pytest.mark.parametrize("fit", [esl.ols, esl.ridge])
@pytest.mark.parametrize("responses", [(), (2,)])
@pytest.mark.parametrize("shape", [(200, 10), (20, 100)])
def test_a_bad_entry_fails_its_member_of_a_large_batch(fit, responses, shape):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(100, *shape)), rng.normal(size=(100, shape[0], *responses))
    X[1, 0, 0], X[2, -1, -1], X[3, 5, 3], X[4, :, 2] = np.nan, np.nan, -np.inf, np.inf
    y[6].flat[0], y[7].flat[-1], y[8].flat[9], y[9] = np.nan, np.nan, np.inf, -np.inf
    models = jax.vmap(fit)(X, y)
    bad = np.isin(np.arange(100), [1, 2, 3, 4, 6, 7, 8, 9])
    assert_array_equal(models.status, bad * esl.Status.BAD_INPUT)
    assert np.isnan(models.coef[bad]).all()
    assert_allclose(models.coef[5], fit(X[5], y[5]).coef, atol=1e-10)
