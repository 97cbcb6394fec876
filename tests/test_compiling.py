"""What a concrete call compiles, and that none of it shows in the answer."""

import dataclasses
import functools
import gc
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import exhaustive, linear_data
from numpy.testing import assert_allclose, assert_array_equal
from programs import compilations, equations
from sklearn import decomposition, linear_model, model_selection, neighbors
from sklearn.pipeline import make_pipeline

import esljax as esl
from esljax._contract.compiling import program, sketch

KEY = jax.random.key(0)
MAPS = Path("/proc/self/maps")


def names(compiled):
    """Those of the programs compiled, but for one that only cuts the padding off a result."""
    found = (
        message.split()[1].removeprefix("jit(").rstrip(")") for message in compiled
    )
    return [name for name in found if name != "trim"]


def analysis(X, y):
    labels, model = y > 1, esl.ols(X, y)
    return [
        model.predict(X),
        esl.summary(model, X, y),
        esl.diagnostics(model, X, y),
        esl.predict_interval(model, X, y, X[:-3]),
        esl.ridge(X, y, penalty_factor=np.arange(X.shape[1])),
        # Its two routes count different kinds of step.
        dataclasses.replace(esl.lasso(X, y, alpha=0.1), n_iter=None),
        esl.logistic(X, labels).predict_proba(X),
        esl.summary(esl.logistic(X, labels), X, labels),
        esl.pcr(X, y, n_components=2),
    ]


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert isinstance(ours, jax.Array)
        assert_allclose(ours, theirs, rtol=1e-7, atol=1e-10, strict=True)


@pytest.mark.quick
def test_dropping_rows_and_columns_compiles_no_fit_and_shows_no_padding():
    X, y, _ = linear_data(400, 12)
    analysis(X, y)
    X, y = X[:391, :10], y[:391]
    with compilations() as compiled:
        found = analysis(X, y)
    assert names(compiled) == []
    # Under jit, nothing is padded.
    assert_same(found, jax.jit(lambda: analysis(X, y))())


FOLDS = {
    "blocks": lambda n: {},
    "shuffled": lambda n: {"key": KEY},
    "stratified": lambda n: {"key": KEY, "stratify": np.arange(n) % 3},
    "grouped": lambda n: {"key": KEY, "groups": np.arange(n) // 4},
    "forward": lambda n: {"forward": True, "gap": 2},
}


@pytest.mark.parametrize(
    "kind",
    ["shuffled", "forward", *map(exhaustive, ["blocks", "stratified", "grouped"])],
)
def test_padding_changes_no_fold(kind):
    X, y, _ = linear_data(53, 3)

    def assess():
        options = FOLDS[kind](len(X))
        tuned = esl.ridge_cv(X, y, alphas=[1.0, 9.0], folds=4, **options)
        return esl.cross_validate(esl.ridge, X, y, 4, **options), tuned

    assert_same(assess(), jax.jit(assess)())


@pytest.mark.parametrize("method", ["pairs", "bayesian"])
@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_padding_changes_no_resample(method, impl):
    X, y, _ = linear_data(53, 3)
    key = jax.random.key(0, impl=impl)

    def resample():
        return esl.bootstrap(esl.ridge, X, y, key, 9, method=method)

    assert_same(resample(), jax.jit(resample)())


def test_assessments_share_programs_between_nearby_sizes():
    def assess(n):
        X, y, _ = linear_data(n, 3)
        esl.cross_validate(esl.ridge, X, y, 5)
        esl.bootstrap(esl.ridge, X, y, KEY, 20).interval()
        esl.grid_search(esl.ridge, X, y, {"alpha": [1.0, 2.0]}, 5)
        esl.lasso_cv(X, y, folds=5, n_alphas=5)

    assess(120)
    with compilations() as compiled:
        assess(113)
    assert names(compiled) == []


def test_folds_and_weights_share_the_program_of_a_single_fit():
    X, y, weight = linear_data(70, 3)
    esl.ridge(X, y)
    with compilations() as compiled:
        esl.ridge(X, y, sample_weight=weight)
        cv = esl.cross_validate(esl.ridge, X, y, 7)
    assert "fit_model" not in names(compiled)
    predicted = model_selection.cross_val_predict(linear_model.Ridge(), X, y, cv=7)
    assert_allclose(cv.predictions, predicted)


def test_a_users_fit_and_a_message_see_the_true_size():
    X, y, _ = linear_data(53, 3)
    seen = set()

    def fit(X, y, sample_weight):
        seen.add((X.shape, y.shape, sample_weight.shape))
        return esl.knn_regression(X, y, sample_weight=sample_weight)

    boot = esl.bootstrap(fit, X, y, KEY, 5, lambda model: model.weight)
    assert seen == {((53, 3), (53,), (53,))}
    assert_array_equal(boot.samples.sum(axis=1), 53)
    with pytest.raises(ValueError, match=r"X\[52, 2\]"):
        esl.ols(np.where(X[-1, -1] == X, np.nan, X), y)


@pytest.mark.parametrize("shape", [(10, 12), (20, 20), (31, 33), (33, 31), (3, 1)])
def test_wide_and_square_data(shape):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=shape), rng.normal(size=shape[0])
    assert_allclose(esl.ridge(X, y).coef, linear_model.Ridge().fit(X, y).coef_)


def test_padding_and_a_constant_column_keep_a_ridge_path_on_its_quick_route():
    rng = np.random.default_rng(0)
    X, y, alphas = rng.normal(size=(90, 11)), rng.normal(size=90), [900.0, 30.0, 0.1]
    X[:, 4] = 3
    with compilations() as seen:
        path = esl.ridge_path(X, y, alphas=alphas)
    assert sum("fit_path" in message for message in seen) == 1
    assert not np.asarray(path.coef)[:, 4].any()
    expected = [linear_model.Ridge(alpha).fit(X, y).coef_ for alpha in alphas]
    assert_allclose(path.coef, expected, atol=1e-12)


def test_padding_hides_no_singular_design():
    rng = np.random.default_rng(0)
    many_classes, nearly_square = rng.normal(size=(900, 9)), rng.normal(size=(64, 60))
    for X in (many_classes, nearly_square):
        X[:, 1] = X[:, 0]
    with pytest.warns(esl.FitWarning, match="SINGULAR"):
        esl.logistic(many_classes, np.arange(900) % 30)
    with pytest.warns(esl.FitWarning, match="SINGULAR"):
        esl.glm(nearly_square, 1 + rng.poisson(50, 64), family="poisson")


@pytest.mark.quick
@pytest.mark.parametrize("n_hard", [0, 3, 70, 290])
def test_each_member_of_a_batch_takes_the_route_that_it_needs(n_hard):
    rng = np.random.default_rng(0)
    Xs, y = rng.normal(size=(2, 150, 20, 3)), rng.normal(size=20)
    hard = rng.permutation(300).reshape(2, 150) < n_hard
    Xs[hard, :, 2] = Xs[hard, :, 0]
    with compilations() as compiled:
        models = jax.vmap(jax.vmap(lambda X: esl.ols(X, y)))(Xs)
    assert names(compiled).count("fit_ols") <= 1 + bool(n_hard)
    assert_array_equal(models.status, 0)
    assert_array_equal(models.rank, 3 - hard)
    centered = Xs - Xs.mean(axis=2, keepdims=True)
    assert_allclose(models.coef, np.linalg.pinv(centered) @ y, atol=1e-10)


@pytest.mark.parametrize("outlier", [0, 30, 1e3])
def test_outliers_do_not_send_hubers_fit_along_its_careful_route(outlier, x32):
    X, y, _ = linear_data(400, 12)
    family = esl.families.Huber(1.345)
    # With so large a delta it is least squares, which compiles only the quick route.
    esl.glm(X, y, family=esl.families.Huber(1e3))
    with compilations() as compiled:
        model = esl.glm(X, y + outlier * (np.arange(400) % 20 == 0), family=family)
    assert model.ok
    assert names(compiled) == []


@pytest.mark.filterwarnings("ignore:overflow")
def test_what_float32_cannot_hold_is_still_found(x32):
    X, y, weight = linear_data(20, 3)
    Xs = np.stack([np.where(X[0, 0] == X, 1e300, X), X])
    models = jax.vmap(lambda X: esl.knn_regression(X, y))(Xs)
    assert_array_equal(models.status, [esl.Status.BAD_INPUT, 0])
    weights = np.stack([1e-42 * weight, weight])
    models = jax.vmap(lambda w: esl.ridge(X, y, sample_weight=w))(weights)
    assert_array_equal(models.status, [esl.Status.TOO_FEW_ROWS, 0])


@pytest.mark.parametrize("correlation", [0, 0.9, 0.999])
def test_pivoting_solves_a_lasso_path_in_any_order(correlation):
    rng = np.random.default_rng(0)
    alphas = rng.permutation(np.geomspace(1e-3, 2, 12))
    for _ in range(10):
        own, common = rng.normal(size=(60, 14)), rng.normal(size=(60, 1))
        X = (1 - correlation) ** 0.5 * own + correlation**0.5 * common
        y = X @ rng.normal(size=14) + rng.normal(size=60)
        path = esl.lasso_path(X, y, alphas=alphas)
        knots, _, coefs = linear_model.lars_path(
            X - X.mean(axis=0), y - y.mean(), method="lasso"
        )
        exact = np.array([np.interp(alphas, knots[::-1], c[::-1]) for c in coefs]).T
        assert_allclose(path.coef, exact, atol=1e-8)
        assert_array_equal(path.coef == 0, np.abs(exact) < 1e-14)


def test_a_gradient_takes_the_careful_route_when_it_must():
    X, y, _ = linear_data(30, 3)
    X[:, 2] = X[:, 0]
    slopes = jax.grad(lambda y: esl.ols(X, y).predict(X)[0])(y)
    design = np.column_stack([np.ones(30), X])
    assert_allclose(slopes, (design @ np.linalg.pinv(design))[0], atol=1e-10)


def test_a_jitted_fit_never_keeps_the_quick_route_alone():
    X, y, _ = linear_data(30, 3)
    X[:, 2] = X[:, 0]
    fit = jax.jit(lambda y: esl.ols(X, y))
    assert_array_equal(esl.batched(fit)(np.stack([y, -y])).rank, 2)
    assert fit(y).ok


GRIDS = {
    "pcr": (
        esl.pcr,
        "n_components",
        lambda k: make_pipeline(decomposition.PCA(k), linear_model.LinearRegression()),
    ),
    "knn": (esl.knn_regression, "k", neighbors.KNeighborsRegressor),
}


@pytest.mark.parametrize("name", GRIDS)
def test_a_grid_of_sizes_compiles_once(name):
    (fit, argument, peer), sizes = GRIDS[name], [1, 3, 17, 33, 34]
    X, y, _ = linear_data(80, 36)
    with compilations() as compiled:
        search = esl.grid_search(fit, X, y, {argument: sizes}, 4, refit=False)
    assert len(names(compiled)) == len(set(names(compiled)))
    for k, loss in zip(sizes, search.mean_loss, strict=True):
        predicted = model_selection.cross_val_predict(peer(k), X, y, cv=4)
        assert_allclose(loss, np.mean((predicted - y) ** 2))


def test_nearby_sizes_of_pls_and_lda_share_a_program():
    X, y, _ = linear_data(60, 5)
    labels = y.argsort().argsort() // 15
    esl.pls(X, y, n_components=1), esl.lda(X, labels, n_components=1)
    with compilations() as compiled:
        assert esl.pls(X, y, n_components=4).rank == 4
        assert esl.lda(X, labels, n_components=2).scaling.shape == (5, 2)
    assert [name for name in names(compiled) if "fit" in name] == []


@pytest.mark.skipif(not MAPS.exists(), reason="only Linux lists memory maps")
def test_memory_maps_stop_growing():
    def n_maps():
        gc.collect()
        return MAPS.read_bytes().count(b"\n")

    X, y, _ = linear_data(700, 12)
    before = n_maps()
    for n in range(100, 700):
        esl.ridge(X[:n], y[:n]).predict(X[:n])
    assert n_maps() - before < 2000

    # Large data is not padded, so there each shape has a program.
    unpadded = program()(lambda values: jnp.sin(values).cumsum())
    counts = [n_maps()]
    for start in (1, 41, 81):
        for n in range(start, start + 40):
            unpadded(np.ones(n))
        counts.append(n_maps())
    assert counts[3] - counts[2] < (counts[1] - counts[0]) / 2


def test_large_data_is_not_padded_and_placed_data_stays():
    X, y, _ = linear_data(9001, 3)
    with compilations() as compiled:
        model = esl.ridge(jax.device_put(X[:99], jax.devices()[0]), y[:99])
        esl.ridge(X, y)
    assert model.coef.committed
    assert not esl.ridge(X[:99], y[:99]).coef.committed
    assert any("[9001,3]" in message for message in compiled)


SECOND_RUN = """
import collections, jax, numpy as np, esljax as esl
events = collections.Counter()
jax.monitoring.register_event_listener(lambda name, **_: events.update([name]))
X = np.random.default_rng(0).normal(size=(int({}), 3))
y = X[:, 0] + np.sin(9 * X[:, 1])
esl.summary(esl.ols(X, y), X, y), esl.logistic(X, y > 0).predict(X)
esl.cross_validate(esl.ridge, X, y, 3)
prefix = "/jax/compilation_cache/"
print(events[prefix + "cache_hits"], events[prefix + "compile_requests_use_cache"])
"""


def test_a_second_run_finds_every_program_in_the_persistent_cache(tmp_path):
    def run(n, seed):
        environment = os.environ | {
            "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            "PYTHONHASHSEED": str(seed),
        }
        command = [sys.executable, "-c", SECOND_RUN.format(n)]
        return map(int, subprocess.check_output(command, env=environment).split())

    (_, first), (hits, requests) = run(100, 1), run(97, 2)
    assert hits == requests == first > 0


X, Y, _ = linear_data(400, 12)
MODEL = functools.cache(lambda: esl.ols(X, Y))
PROBIT = esl.families.Binomial("probit")
# The most equations in the program for concrete data, and in that for a transform.
BUDGETS = {
    "ols": (lambda: esl.ols(X, Y), 390, 950),
    "ridge": (lambda: esl.ridge(X, Y), 400, 1020),
    "lasso": (lambda: esl.lasso(X, Y), 470, 1460),
    "logistic": (lambda: esl.logistic(X, Y > 0), 590, 1300),
    "logistic, l1_ratio=0.0": (lambda: esl.logistic(X, Y > 0, l1_ratio=0.0), 590, 1300),
    "glm, Poisson": (lambda: esl.glm(X, Y**2, family="poisson"), 590, 1400),
    "glm, binomial": (lambda: esl.glm(X, Y > 0, family="binomial"), 590, 1300),
    "glm, probit": (lambda: esl.glm(X, Y > 0, family=PROBIT), 910, 1900),
    "glm, Huber": (lambda: esl.glm(X, Y, family=esl.families.Huber(1.0)), 590, 1450),
    "glm, Tweedie with an offset": (
        lambda: esl.glm(X, Y**2, family=esl.families.Tweedie(1.5), offset=X[:, 0]),
        760,
        2550,
    ),
    "glm, theta": (lambda: esl.glm(X, Y**2, family="negative_binomial"), 1350, 2700),
    "logistic_path": (lambda: esl.logistic_path(X, Y > 0), 2310, 2570),
    "lda": (lambda: esl.lda(X, Y > 0), 580, 980),
    "pcr": (lambda: esl.pcr(X, Y, n_components=2), 300, 620),
    "lasso_cv": (lambda: esl.lasso_cv(X, Y), 1100, 2400),
    "summary": (lambda: esl.summary(MODEL(), X, Y), 1240, 2250),
    "predict": (lambda: MODEL().predict(X), 20, 40),
    "ridge's gradient": (
        lambda: jax.grad(lambda a: esl.ridge(X, Y, alpha=a).coef[0])(1.0),
        None,
        1400,
    ),
}


def test_weights_that_cannot_be_written_are_still_read_and_checked():
    weight = np.append(np.ones(len(X) - 1), 50)
    expected = linear_model.LinearRegression().fit(X, Y, weight).coef_
    weight.flags.writeable = False
    esl.ols(X, Y)
    assert_allclose(esl.ols(X, Y, sample_weight=weight).coef, expected)
    with pytest.raises(ValueError, match="sample_weight must be finite"):
        esl.ols(X, Y, sample_weight=np.broadcast_to(np.inf, len(X)))


@pytest.mark.quick
def test_a_setting_serves_both_precisions_in_turn():
    def total(scale):
        return scale * esl.ridge(X.copy(), Y.copy(), alpha=0.625).coef.sum()

    expected, compiled = linear_model.Ridge(0.625).fit(X, Y).coef_.sum(), jax.jit(total)
    with jax.enable_x64(False):
        assert_allclose(compiled(1.0), expected, rtol=1e-4)
    assert_allclose(total(1.0), expected)


@pytest.mark.quick
@pytest.mark.parametrize("name", BUDGETS)
def test_programs_keep_to_their_budgets(name, x32):
    """Compile time follows the count of equations, which unlike a time has no noise."""
    (call, concrete, transformed), _ = BUDGETS[name], MODEL()

    def count(jaxpr):
        return sum(1 for _ in equations(jaxpr))

    sizes = (
        concrete is not None and count(sketch(call)),
        count(jax.make_jaxpr(call)().jaxpr),
    )
    print(name, sizes)
    assert sizes[0] <= (concrete or 0)
    assert sizes[1] <= transformed
