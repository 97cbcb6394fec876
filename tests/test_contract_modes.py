"""Every fit inside a user's `shard_map`, and under JAX's strict promotion rules.

Both kinds of fault show while tracing, so nothing here is compiled.
"""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from battery import N, fit, inputs, queries
from fits import all_rows
from jax.sharding import AxisType, PartitionSpec
from numpy.testing import assert_allclose
from own_fits import own_ridge, regression
from sklearn.linear_model import Ridge

import esljax as esl


@pytest.fixture(scope="module", params=all_rows(), ids=lambda row: row.name)
def row(request):
    return request.param


@contextlib.contextmanager
def strict():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


QUERIES = """
    predict predict_proba decision_function linear_predictor transform std_error density
    local_status
"""


def use(result, X):
    """Read every public property, and call every method that takes rows."""
    for name in dir(type(result)):
        if not name.startswith("_") and type(getattr(type(result), name)) is property:
            getattr(result, name)
    for name in QUERIES.split():
        if callable(method := getattr(result, name, None)):
            method(X)
    return result


def trace_sharded_and_strict(function, values):
    """`function` of each device's own `values`, with all else shared."""
    mesh = jax.make_mesh((1,), ("fits",), axis_types=(AxisType.Auto,))
    own = PartitionSpec("fits")
    many = jax.shard_map(
        lambda values: function(values[0])[None], mesh=mesh, in_specs=own, out_specs=own
    )
    with strict():
        return jax.eval_shape(many, np.float32(values[None]))


def test_a_fit_and_its_gradient(row, x32):
    varying, fixed = inputs(row)

    def total(weight):
        model = fit(row, varying | fixed | {"sample_weight": weight})
        return jax.vmap(use(model, queries(row)))(queries(row)).sum()

    slopes = trace_sharded_and_strict(jax.grad(total), varying["sample_weight"])
    assert slopes.shape == (1, N)


X, Y = regression()
CODES, KEY, WIDE = np.arange(40) % 3, jax.random.key(0), np.tile(X, 20)
three = {"n_classes": 3}


def with_support(y):
    model = esl.svm(X, jnp.digitize(y, jnp.array([0.0, 2.0])), **three)
    model.support(X, CODES)
    return model


def with_interval(y):
    boot = esl.bootstrap(own_ridge, X, y, KEY, 9, bca=True, out_of_bag=True)
    boot.interval(0.9, "bca")
    return boot


def with_draws(y):
    model = esl.gaussian_mixture(X * y[:, None], 2, KEY)
    model.sample(KEY, 3)
    return model


def logistic_summary(y):
    return esl.summary(esl.logistic(X, y > 1), X, y > 1, covariance="HC3")


CALLS = {
    "svm": with_support,
    "mixture": with_draws,
    "multinomial": lambda y: esl.logistic(X * y[:, None], CODES),
    "optax": lambda y: esl.logistic(X, y > 1, optimizer=optax.adam(0.1)),
    "optax likelihood": lambda y: esl.maximum_likelihood(
        lambda m, v: -((m - v * y[0]) ** 2), 0.0, Y, optimizer=optax.adam(0.1)
    ),
    "lda": lambda y: esl.lda(X, y > 1, shrinkage="auto"),
    "wide ridge": lambda y: esl.ridge(WIDE, y),
    "wide lasso": lambda y: esl.lasso(WIDE, y),
    "wide logistic": lambda y: esl.logistic(WIDE, y > 1, alpha=0.1, l1_ratio=0.5),
    "lars": lambda y: esl.lars_path(X, jnp.stack([y, -y], axis=1)).at(0.1),
    "spline by GCV": lambda y: esl.smoothing_spline(X[:, 0], y),
    "summary": lambda y: esl.summary(esl.ols(X, y), X, y),
    "logistic summary": logistic_summary,
    "diagnostics": lambda y: esl.diagnostics(esl.ols(X, y), X, y),
    "intervals": lambda y: esl.predict_interval(esl.ols(X, y), X, y, X),
    "f_test": lambda y: esl.f_test(X, y, [0]),
    "ratio test": lambda y: esl.likelihood_ratio_test(X, y > 1, [0]),
    "moments": lambda y: esl.Moments.of(X, y).update(X, y).ridge(),
    "class moments": lambda y: esl.Moments.of(X, y > 1, classes=[False, True]).lda(),
    "cross_validate": lambda y: esl.cross_validate(esl.lda, X, y > 1, 4, stratify=True),
    "grid_search": lambda y: esl.grid_search(own_ridge, X, y, {"alpha": [1.0, 2.0]}, 4),
    "tune": lambda y: esl.tune(own_ridge, X, y, {"alpha": 1.0}, 4),
    "bootstrap": with_interval,
    "residuals": lambda y: esl.bootstrap(own_ridge, X, y, KEY, 9, method="residual"),
    "groups": lambda y: esl.bootstrap(own_ridge, X, y, KEY, 9, groups=CODES),
    "permutations": lambda y: esl.permutation_test(own_ridge, X, y, KEY, 9),
    "bag": lambda y: esl.bag(own_ridge, X, y, KEY, 9),
    "stack": lambda y: esl.stack([own_ridge, esl.ols], X, y, 4),
    "influence": lambda y: esl.influence(own_ridge, X, y, prediction_error=True),
    "criteria": lambda y: esl.information_criteria(own_ridge, X, y),
    "bias_variance": lambda y: esl.bias_variance(
        own_ridge, lambda key, _: y + jax.random.normal(key, (40,)), X, X, KEY, truth=Y
    ),
    "likelihood": lambda y: esl.maximum_likelihood(
        lambda m, v: -((m - v) ** 2), 0.0, y
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_everything_else(name, x32):
    def status(y):
        result = CALLS[name](y)
        return use(result, np.ones((2, getattr(result, "n_features", 3)))).status

    assert trace_sharded_and_strict(status, Y).shape == (1,)


def test_neighbours(x32):
    found = trace_sharded_and_strict(lambda x: esl.nearest_neighbors(X, x, 2)[0], X)
    assert found.shape == (1, 40, 2)


@pytest.mark.quick
def test_values(x32):
    mesh = jax.make_mesh((1,), ("fits",), axis_types=(AxisType.Auto,))
    own, fits = PartitionSpec("fits"), jax.vmap(lambda y: esl.ridge(X, y).coef)
    with strict():
        coef = jax.shard_map(fits, mesh=mesh, in_specs=own, out_specs=own)(
            np.stack([Y, -Y])
        )
    assert_allclose(coef, Ridge().fit(X, np.column_stack([Y, -Y])).coef_, atol=1e-5)
