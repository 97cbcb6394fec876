"""Checks on several CPU devices. `test_sharding` runs this, as the count is set at start-up.

Arguments: the axis type, a check's name and, for one of two processes, a port and a rank.
"""

import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import linear_data
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal
from programs import collectives
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Lasso, LinearRegression, LogisticRegression, Ridge

import esljax as esl

# Several tiles on each device, the last of them padded.
N, P = 4 * 10_007, 20
X, y, weight = linear_data(N, P)


def cases(X, y, weight):
    """A fit, its response and weights, and the coefficients that it must find."""
    n, codes = len(X), np.digitize(y, [0, 2])
    lasso, logistic = (partial(fit, alpha=0.01) for fit in (esl.lasso, esl.logistic))
    # Under weights that sum to 100, the peer's default penalty is our 0.01.
    newton = LogisticRegression(solver="newton-cholesky", tol=1e-12)
    scaled = 100 * weight / weight.sum()
    # This peer takes no weights, and divides by n, not n − K.
    lda = LinearDiscriminantAnalysis(solver="lsqr").fit(X, y > 0)
    return [
        (esl.ols, y, weight, LinearRegression().fit(X, y, weight).coef_),
        (esl.ridge, y, weight, Ridge().fit(X, y, weight).coef_),
        (lasso, y, weight, Lasso(0.01, tol=1e-14).fit(X, y, weight).coef_),
        (logistic, y > 0, weight, newton.fit(X, y > 0, scaled).coef_[0]),
        (
            partial(logistic, n_classes=3),
            codes,
            weight,
            newton.fit(X, codes, scaled).coef_.T,
        ),
        (esl.lda, y > 0, np.ones(n), lda.coef_[0] * (n - 2) / n),
    ]


def by_rows(mesh, *arrays):
    sharding = NamedSharding(mesh, PartitionSpec("d"))
    return [
        jax.make_array_from_callback(a.shape, sharding, a.__getitem__) for a in arrays
    ]


def rows_stay_on_their_devices(mesh):
    for fit, response, weights, expected in cases(X, y, weight):
        *data, weights = by_rows(mesh, X, response, weights)
        program = jax.jit(fit).lower(*data, sample_weight=weights).compile()
        model = esl.check(program(*data, sample_weight=weights))
        assert_allclose(model.coef, expected, atol=1e-7, err_msg=str(fit))
        # One number a row may move, but not X.
        size, line = max(collectives(program))
        assert size <= N, f"{fit} moves rows between devices: {line}"


def eager_fits(mesh):
    X, y, weight = linear_data(200, 3)
    for fit, response, weights, expected in cases(X, y, weight):
        *data, weights = by_rows(mesh, X, response, weights)
        model = fit(*data, sample_weight=weights)
        assert_allclose(model.coef, expected, atol=1e-7, err_msg=str(fit))

    # A repeated column takes the solver off its ordinary path.
    twice = np.column_stack([X[:, :-1], X[:, 0]])
    rows, response, weights = by_rows(mesh, twice, y, weight)
    model = esl.ols(rows, response, sample_weight=weights)
    assert model.rank == 2
    expected = LinearRegression().fit(X[:, :-1], y, weight).predict(X[:, :-1])
    predicted = model.predict(rows)
    assert predicted.sharding.is_equivalent_to(response.sharding, 1)
    for shard in predicted.addressable_shards:
        assert_allclose(shard.data, expected[shard.index], atol=1e-9)

    spoiled = np.where(np.arange(200) == 199, np.nan, y)
    refused = (
        pytest.warns(esl.FitWarning, match="BAD_INPUT")
        if jax.process_count() > 1
        else pytest.raises(ValueError, match=r"y\[199\]")
    )
    with refused:
        esl.ols(rows, *by_rows(mesh, spoiled), sample_weight=weights)


def moments_of_sharded_rows(mesh):
    rows, response, labels, weights = by_rows(mesh, X, y, y > 0, weight)
    start = esl.Moments.empty(P)
    add = jax.jit(esl.Moments.update).lower(
        start, rows, response, sample_weight=weights
    )
    assert max(collectives(add.compile()))[0] <= N
    model = start.update(rows, response, sample_weight=weights).ridge()
    assert_allclose(model.coef, Ridge().fit(X, y, weight).coef_, atol=1e-9)
    model = esl.Moments.of(rows, labels, classes=[False, True]).lda()
    peer = LinearDiscriminantAnalysis(solver="lsqr").fit(X, y > 0)
    assert_allclose(model.coef, peer.coef_[0] * (N - 2) / N, atol=1e-9)


def gradient_over_sharded_rows(mesh):
    def first(alpha, rows, response):
        return esl.ridge(rows, response, alpha=alpha).coef.sum()

    data = by_rows(mesh, X, y)
    program = jax.jit(jax.grad(first)).lower(500.0, *data).compile()
    ahead, behind = (Ridge(a).fit(X, y).coef_.sum() for a in (501, 499))
    assert_allclose(program(500.0, *data), (ahead - behind) / 2, rtol=1e-6)
    assert max(collectives(program))[0] <= N


def a_batch_on_one_device_goes_in_chunks(mesh):
    fits = jax.jit(jax.vmap(esl.ols))

    def compiled(sharding):
        shapes = (4000, 1000, 20), (4000, 1000)
        arrays = (jax.ShapeDtypeStruct(s, float, sharding=sharding) for s in shapes)
        return fits.lower(*arrays).compile()

    alone = compiled(None).memory_analysis()
    assert alone.temp_size_in_bytes < alone.argument_size_in_bytes / 10
    spread = compiled(NamedSharding(mesh, PartitionSpec(mesh.axis_names)))
    assert [line for size, line in collectives(spread) if size > 4000] == []


def members_over_devices(mesh):
    rows, response, alphas = X[:50, :3], y[:50], np.linspace(0.1, 1, 11)
    expected = [Lasso(a, tol=1e-12).fit(rows, response).coef_ for a in alphas]
    fits = esl.batched(
        lambda alpha: esl.lasso(rows, response, alpha=alpha), batch_size=2, mesh=mesh
    )
    program = jax.jit(fits).lower(alphas).compile()
    assert_allclose(program(alphas).coef, expected, atol=1e-9)
    assert "while(" in program.as_text()
    # Only the padding of an uneven batch is undone across devices, after the solvers.
    assert [line for _, line in collectives(program) if "shard_map/" in line] == []


def members_in_any_number(mesh):
    grid = jax.make_mesh((2, 2), ("a", "b"), axis_types=2 * mesh.axis_types)
    for devices, count in [(mesh, 1), (mesh, 8), (grid, 7)]:
        values = np.arange(3.0 * count).reshape(count, 3)

        def waves(scale, values, devices=devices):
            return esl.batched(lambda v: jnp.sin(scale * v), 0, 1, mesh=devices)(values)

        assert_allclose(waves(0.7, values), np.sin(0.7 * values), atol=1e-12)
        slope = jax.jit(jax.grad(lambda *args, f=waves: f(*args).sum()))
        with jax.set_mesh(devices):
            assert_allclose(slope(0.7, values), (values * np.cos(0.7 * values)).sum())

    responses = y[:160].reshape(8, 20).copy()
    responses[5, 0] = np.nan
    fits = esl.batched(partial(esl.ridge, X[:20, :3]), mesh=mesh)
    program = jax.jit(fits).lower(*by_rows(mesh, responses)).compile()
    assert list(collectives(program)) == []
    assert_array_equal(program(*by_rows(mesh, responses)).ok, np.arange(8) != 5)


if __name__ == "__main__":
    axis_type, check, *process = sys.argv[1:]
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", 1 if process else 4)
    if process:
        address = f"127.0.0.1:{process[0]}"
        jax.distributed.initialize(
            address,
            num_processes=2,
            process_id=int(process[1]),
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
    shape, types = (jax.device_count(),), (AxisType[axis_type],)
    globals()[check](jax.make_mesh(shape, ("d",), axis_types=types))
