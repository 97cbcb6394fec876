"""Every fit of the battery, batched and lowered for CUDA. No GPU is needed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from battery import by_row, fit, inputs
from fits import all_rows
from jax.extend.core import Jaxpr
from programs import as_on_gpu, nested

import esljax as esl

BATCH, N, P = 64, 300, 40
# The largest matrices for which CUDA has a batched kernel.
BATCHED_UP_TO = {"svd": 32, "qr": 128}


@pytest.fixture(autouse=True)
def gpu_tiles():
    with as_on_gpu():
        yield


def loops(jaxpr):
    """The factorisations with no batched kernel, except in branches taken on demand."""
    used = {id(value) for equation in jaxpr.eqns for value in equation.invars}
    used |= set(map(id, jaxpr.outvars))
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name in BATCHED_UP_TO:
            shape = equation.invars[0].aval.shape
            # Without Q, a QR factorisation stays batched.
            needed = name == "svd" or id(equation.outvars[0]) in used
            many = np.prod(shape[:-2]) > 1
            if needed and many and max(shape[-2:]) > BATCHED_UP_TO[name]:
                yield name, shape
        for value in () if name == "cond" else equation.params.values():
            if isinstance(inner := getattr(value, "jaxpr", value), Jaxpr):
                yield from loops(inner)


@pytest.mark.parametrize("row", all_rows(), ids=lambda row: row.name)
def test_batch_and_gradient_lower_for_cuda(row):
    p = P if row.wide else row.columns
    varying, fixed = (
        by_row(part, lambda values: np.resize(values, (N, *values.shape[1:])))
        for part in inputs(row)
    )
    varying.pop("penalty_factor", None)
    varying["X"] = np.zeros((N, p))
    batch = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct((BATCH, *a.shape), np.float32), varying
    )

    def loss(args):
        return row.output(fit(row, args | fixed), jnp.ones((7, p))).sum()

    assert list(loops(jax.make_jaxpr(jax.vmap(loss))(batch).jaxpr)) == []

    traced = jax.jit(jax.vmap(jax.value_and_grad(loss))).trace(batch)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert [line for line in products if "HIGHEST, HIGHEST" not in line] == []
    for on_the_host in ("callback", "lapack", "hybrid"):
        assert on_the_host not in text


INFERENCE = {
    "summary": lambda X, y: esl.summary(esl.ols(X, y), X, y, covariance="HC3"),
    "logistic summary": lambda X, y: esl.summary(esl.logistic(X, y > 0), X, y > 0),
    "diagnostics": lambda X, y: esl.diagnostics(esl.ols(X, y), X, y),
    "predict_interval": lambda X, y: esl.predict_interval(esl.ols(X, y), X, y, X),
    "f_test": lambda X, y: esl.f_test(X, y, [0, 1]),
    "likelihood_ratio_test": lambda X, y: esl.likelihood_ratio_test(X, y > 0, [0, 1]),
}


@pytest.mark.parametrize("name", INFERENCE)
def test_a_batch_of_inferences_does_not_loop(name):
    program = jax.make_jaxpr(jax.vmap(INFERENCE[name]))(
        *shapes((BATCH, N, P), (BATCH, N))
    )
    assert list(loops(program.jaxpr)) == []


def shapes(*each):
    return [jax.ShapeDtypeStruct(shape, np.float32) for shape in each]


def sequential(jaxpr):
    """The steps of fixed loops, and the waits for the host, if every `while` takes one trip."""
    total = np.zeros(2, int)
    for equation in jaxpr.eqns:
        name, inner = equation.primitive.name, [*map(sequential, nested(equation))]
        if name == "scan":
            length, unroll = equation.params["length"], equation.params["unroll"]
            # Written out in full, a scan leaves no loop.
            trips = 0 if 1 < length <= unroll else -(-length // (unroll or length))
            total += length * inner[0] + [trips, 0]
        elif name == "cond":
            total += np.max(inner, axis=0) + [0, 1]
        else:
            total += sum(inner) + np.array([0, name == "while"])
    return total


def fits(fit, *sizes, as_type=float, **options):
    """One fit of data with these shapes, or a batch of them."""

    def one(X, y):
        return fit(X, y.astype(as_type), **options)

    X, y = sizes if len(sizes) == 2 else (sizes[0], sizes[0][:-1])
    return jax.vmap(one) if len(X) == 3 else one, shapes(X, y)


def classifies(fit, size, n_classes=2):
    return fits(fit, size, as_type=np.int32, n_classes=n_classes)


def mixture(X):
    return esl.gaussian_mixture(X, 5, key=jax.random.key(0))


def neighbours(p):
    return lambda X, Q: esl.nearest_neighbors(X, Q, 10), shapes((100_000, p), (4000, p))


def smoother(**options):
    def curve(x, y, at):
        return esl.local_regression(x, y, **options).predict(at)

    return curve, shapes((20_000,), (20_000,), (2000,))


def reweighted(X, y, weights):
    return jax.vmap(lambda w: esl.ols(X, y, sample_weight=w))(weights)


def scan(X, Ys):
    def table(y):
        model = esl.ols(X, y, sample_weight=y == y)
        return esl.summary(model, X, y, sample_weight=y == y)

    return jax.vmap(table)(Ys)


def score_scan(X, y, markers):
    return esl.association_scan(X, y, markers, "binomial")


def lasso_slope(X, y):
    return jax.grad(lambda alpha: esl.lasso(X, y, alpha=alpha).coef.sum())(0.1)


def clusters(X):
    return esl.kmeans(X, 4, jax.random.key(0), n_starts=1)


GROUPS = {"column_groups": np.arange(10_000) // 10}
PER_TARGET = {"n_alphas": 20, "folds": 12, "per_target": True}
# The rows of the benchmarks, with the most steps and waits. A path has 100 penalties, and a
# cross-validation 11 paths.
STEPS = {
    "ridge batch": (fits(esl.ridge, (10_000, 200, 10)), 0, 4),
    "logistic batch": (classifies(esl.logistic, (2000, 500, 10)), 0, 10),
    "lasso batch": (fits(esl.lasso, (256, 40, 300)), 2, 15),
    "reweighted ols": ((reweighted, shapes((1000, 20), (1000,), (5000, 1000))), 0, 4),
    "association scan": ((scan, shapes((1000, 25), (20_000, 1000))), 4, 16),
    "tall lasso path": (fits(esl.lasso_path, (5000, 500)), 200, 1200),
    "wide lasso path": (fits(esl.lasso_path, (200, 10_000)), 200, 1200),
    "lasso_cv": (fits(esl.lasso_cv, (5000, 500)), 2300, 13_000),
    "wide lasso_cv": (fits(esl.lasso_cv, (200, 4000), l1_ratio=0.5), 2300, 13_000),
    "logistic path": (classifies(esl.logistic_path, (2000, 500)), 200, 2200),
    "ridge_cv": (fits(esl.ridge_cv, (2000, 500), (2000, 1000), n_alphas=20), 0, 2),
    "wide ridge_cv": (
        fits(esl.ridge_cv, (600, 1700), (600, 2000), **PER_TARGET),
        12,
        12,
    ),
    "ols": (fits(esl.ols, (200_000, 100)), 0, 2),
    "logistic": (classifies(esl.logistic, (200_000, 100)), 0, 10),
    "many classes": (classifies(esl.logistic, (10_000, 10), 200), 0, 10),
    "best subsets": (fits(esl.best_subset, (300, 30)), 60, 2),
    "lda": (classifies(esl.lda, (200_000, 100), 10), 5, 2),
    "qda": (classifies(esl.qda, (200_000, 100), 10), 5, 2),
    "svm": (classifies(esl.svm, (20_000, 50)), 15, 8),
    "perceptron": (classifies(esl.perceptron, (20_000, 50)), 64, 2),
    "mixture": ((mixture, shapes((50_000, 10))), 10, 2),
    "gam": (fits(esl.gam, (100_000, 5)), 5, 4),
    "Poisson gam": (fits(esl.gam, (100_000, 5), family="poisson"), 10, 16),
    "kernel ridge": (fits(esl.kernel_ridge, (5000, 20)), 10, 2),
    "kernel svm": (classifies(esl.kernel_svm, (5000, 20)), 80, 4),
    "pca": ((lambda X: esl.pca(X, 10), shapes((200_000, 100))), 100, 2),
    "kmeans": (
        (lambda X: esl.kmeans(X, 50, jax.random.key(0)), shapes((200_000, 20))),
        60,
        6,
    ),
    "neighbours": (neighbours(64), 150, 1),
    "neighbours in 3 dimensions": (neighbours(3), 10, 0),
    "local linear": (smoother(bandwidth=0.05, kernel="gaussian"), 4, 2),
    "loess": (smoother(span=0.1), 20, 2),
    "spline": (fits(esl.smoothing_spline, (50_000,), (50_000,), alpha=1.0), 20, 0),
    "spline by GCV": (fits(esl.smoothing_spline, (10_000,), (10_000,)), 60, 1),
    "spline batch": (fits(esl.smoothing_spline, (2000, 200, 1)), 40, 1),
    "lasso's gradient": (fits(lasso_slope, (1000, 200)), 20, 16),
    "Poisson batch": (fits(esl.glm, (2000, 500, 10), family="poisson"), 0, 12),
    "Poisson": (fits(esl.glm, (200_000, 100), family="poisson"), 0, 12),
    "Tweedie": (fits(esl.glm, (200_000, 100), family=esl.families.Tweedie(1.5)), 0, 12),
    "Poisson path": (fits(esl.glm_path, (2000, 500), family="poisson"), 200, 2200),
    "group lasso path": (fits(esl.glm_path, (200, 10_000), **GROUPS), 200, 1200),
    "Cox batch": (fits(esl.cox, (2000, 500, 10), (2000, 500, 2)), 0, 24),
    "median": (fits(esl.quantile_regression, (20_000, 20)), 70, 6),
    "score scan": (
        (score_scan, shapes((10_000, 12), (10_000,), (10_000, 50_000))),
        20,
        16,
    ),
    "gam batch": (fits(esl.gam, (1000, 500, 3)), 5, 4),
    "pca batch": ((jax.vmap(lambda X: esl.pca(X, 3)), shapes((5000, 200, 10))), 12, 2),
    "kmeans batch": ((jax.vmap(clusters), shapes((5000, 200, 10))), 6, 2),
}


@pytest.mark.parametrize("name", STEPS)
def test_benchmark_rows_take_few_sequential_steps(name, x32):
    (function, arguments), most_steps, most_waits = STEPS[name]
    steps, waits = sequential(jax.make_jaxpr(function)(*arguments).jaxpr)
    assert steps <= most_steps
    assert waits <= most_waits
