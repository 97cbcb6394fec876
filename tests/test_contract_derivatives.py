"""Every fit is differentiable. A row's tests share one batch of derivatives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from battery import N, changed, fit, inputs, queries, stack
from fits import all_rows
from numpy.testing import assert_allclose, assert_array_equal

STEP = 1e-5


@pytest.fixture(scope="module", params=all_rows(), ids=lambda row: row.name)
def row(request):
    yield request.param
    derivatives.cache_clear()


def summed_output(row, fixed, args):
    # The queries depend on the arguments, as features from a shared network would.
    model = fit(row, args | fixed)
    shift = sum(args[name].sum() for name in row.hyper) / 1000
    values = row.output(model, queries(row) + shift)
    return jnp.sin(jnp.where(model.ok, values, 0)).sum()


@functools.cache
def derivatives(row):
    """Value, gradient, and both differentiated forward, for each member of one batch."""
    point, fixed = inputs(row)
    rng = np.random.default_rng(3)

    def along(*names):
        return {
            name: rng.normal(size=value.shape)
            * (name in names)
            * (value if name in row.hyper else 1)
            for name, value in point.items()
        }

    def moved(direction, step):
        return jax.tree.map(
            lambda value, change: value + step * change, point, direction
        )

    directions = {name: along(name) for name in point} | {"all": along(*point)}
    members = {"point": point}
    for name, direction in directions.items():
        members |= {(name, sign): moved(direction, sign * STEP) for sign in (1, -1)}
    X = point["X"]
    members |= {
        "orthonormal": point
        | {
            "X": np.linalg.qr(X - X.mean(axis=0))[0] * N**0.5,
            "sample_weight": np.ones(N),
        },
        "duplicate": changed(point, "X", np.s_[:, -1], X[:, 0]),
        "constant": changed(point, "X", np.s_[:, -1], 0.7),
        "masked": changed(changed(point, "X", 4, np.nan), "sample_weight", 4, 0),
        "bad": changed(point, "X", 4, np.nan),
        "empty": point | {"sample_weight": np.zeros(N)},
    }

    def differentiate(args):
        loss = functools.partial(summed_output, row, fixed)
        return jax.jvp(jax.value_and_grad(loss), (args,), (directions["all"],))

    batch = stack(members.values())
    lowered = jax.jit(jax.vmap(differentiate)).lower(batch)
    (value, gradient), (slope, curvature) = jax.device_get(lowered.compile()(batch))
    results = {
        "value": value,
        "gradient": gradient,
        "slope": slope,
        "curvature": curvature,
    }
    found = {
        name: jax.tree.map(lambda leaf, i=i: leaf[i], results)
        for i, name in enumerate(members)
    }
    return found | {"directions": directions, "program": lowered.as_text()}


def difference(found, name, quantity):
    ahead, behind = found[name, 1][quantity], found[name, -1][quantity]
    return jax.tree.map(lambda a, b: (a - b) / (2 * STEP), ahead, behind)


def test_a_concrete_call_gives_the_same_value(row):
    """It has a program of its own, with padding and quick routes."""
    point, fixed = inputs(row)
    value = summed_output(row, fixed, point)
    assert_allclose(value, derivatives(row)["point"]["value"], rtol=1e-7)


def test_a_concrete_call_gives_the_same_gradient(row):
    """Outside jit, a quick route is differentiated alone."""
    point, fixed = inputs(row)
    gradient = jax.grad(functools.partial(summed_output, row, fixed))(point)
    for name, expected in derivatives(row)["point"]["gradient"].items():
        assert_allclose(gradient[name], expected, rtol=1e-5, atol=1e-7, err_msg=name)


def test_first_derivatives_match_finite_differences(row):
    found = derivatives(row)
    assert found["point"]["value"] != 0
    for name, direction in found["directions"].items():
        reverse = sum(
            np.vdot(found["point"]["gradient"][k], v) for k, v in direction.items()
        )
        assert_allclose(
            reverse,
            difference(found, name, "value"),
            rtol=1e-4,
            atol=1e-6,
            err_msg=name,
        )
    assert_allclose(
        found["point"]["slope"], difference(found, "all", "value"), rtol=1e-4, atol=1e-6
    )


def test_second_derivatives_match_finite_differences(row):
    found = derivatives(row)
    for name, expected in difference(found, "all", "gradient").items():
        assert_allclose(
            found["point"]["curvature"][name],
            expected,
            rtol=1e-3,
            atol=1e-5,
            err_msg=name,
        )


def test_gradient_of_a_batch_is_the_batch_of_gradients(row):
    """Three members, as there are three columns, steps and classes: swapped axes would fit."""
    point, fixed = inputs(row)
    members = stack([point, point | {"X": point["X"] * 1.1}, point])

    def loss(args):
        models = jax.vmap(lambda member: fit(row, member | fixed))(args)
        shifts = sum(args[name].reshape(3, -1).sum(axis=1) for name in row.hyper) / 1000
        points = queries(row) + jnp.reshape(shifts + np.zeros(3), (3, 1, 1))
        return jnp.sin(jax.vmap(row.output)(models, points)[2]).sum()

    gradients = jax.jit(jax.grad(loss))(members)
    for name, expected in derivatives(row)["point"]["gradient"].items():
        assert_allclose(gradients[name][2], expected, rtol=1e-6, atol=1e-8)
        assert not gradients[name][:2].any()


def test_gradients_stay_finite_on_awkward_designs(row):
    for design in ("orthonormal", "duplicate", "constant", "masked"):
        for name, gradient in derivatives(row)[design]["gradient"].items():
            assert np.all(np.abs(gradient) < 1e6), (design, name)


def test_failed_member_adds_nothing_to_a_gradient(row):
    for member in ("bad", "empty"):
        for name, gradient in derivatives(row)[member]["gradient"].items():
            assert_array_equal(gradient, 0, err_msg=f"{member}: {name}")


def test_program_has_standard_arithmetic_and_no_callbacks(row):
    text = derivatives(row)["program"]
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert [line for line in products if "HIGHEST, HIGHEST" not in line] == []
    assert "callback" not in text
