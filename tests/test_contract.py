"""The seven rules that every fit keeps. A new fit is one row in `fits/`.

Compiling is the cost, so each row makes four programs that the tests share: a float64
fit, a float32 fit, a batch, and a batch of first and second derivatives.
"""

import dataclasses
import functools
import re
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fits import all_rows
from numpy.testing import assert_allclose, assert_array_equal
from programs import compilations, largest_array

import esljax as esl

N, N_FOLDS = 53, 3
N_CLASSES = {"two_classes": 2, "classes": 3}
STEP = 1e-5


@pytest.fixture(scope="module", params=all_rows(), ids=lambda row: row.name)
def row(request):
    yield request.param
    derivatives.cache_clear()
    jax.clear_caches()


def inputs(row, seed=0):
    """A fit's differentiable arguments, and the others."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(N, row.columns))
    signal = X[:, 0] - X[:, -1] / 2 + rng.normal(size=N)
    # No weight is 1, where leaving out one repeat and leaving out the row meet in a kink.
    varying = {"X": X, "sample_weight": rng.uniform(0.6, 1.9, N)}
    varying |= {name: np.asarray(value, float) for name, value in row.hyper.items()}
    fixed = {"folds": np.arange(N) % N_FOLDS} if row.folds else {}
    if row.task in N_CLASSES:
        fixed["y"] = signal.argsort().argsort() * N_CLASSES[row.task] // N
    elif row.task == "responses":
        varying["y"] = np.column_stack([signal, X.sum(axis=1) + rng.normal(size=N)])
    elif row.task == "regression":
        varying["y"] = signal
    return varying, fixed


def arguments(row, seed=0):
    varying, fixed = inputs(row, seed)
    return varying | fixed


def queries(row):
    return np.random.default_rng(99).normal(size=(7, row.columns)) / 2


def fit(row, args, declare_classes=True):
    args = dict(args)
    data = [args.pop(name) for name in ("X", "y") if name in args]
    if row.task in N_CLASSES and declare_classes:
        args["n_classes"] = N_CLASSES[row.task]
    if row.folds:
        args["n_folds"] = N_FOLDS
    return row.fit(*data, **args)


def output(row, args):
    return row.output(esl.check(fit(row, args)), queries(row))


def by_row(args, change):
    per_row = ("X", "y", "sample_weight", "folds")
    return {
        name: change(value) if name in per_row else value
        for name, value in args.items()
    }


def changed(args, name, place, value):
    array = args[name].copy()
    array[place] = value
    return args | {name: array}


def stack(members):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *members)


# 1. Pure and compiled.


def test_new_values_compile_nothing(row):
    first = fit(row, arguments(row))
    other = arguments(row, seed=1)
    other |= {name: 0.9 * other[name] for name in row.hyper}
    if row.task in N_CLASSES:
        other["y"] = np.array(["a", "b", "c"])[other["y"]]
    with compilations() as compiled:
        fit(row, other, declare_classes=False)
        again = fit(row, arguments(row))
    assert compiled == []
    assert eqx.tree_equal(first, again)


def test_program_has_full_precision_and_no_callbacks(row):
    text = derivatives(row)["program"]
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert [line for line in products if "HIGHEST, HIGHEST" not in line] == []
    assert "callback" not in text


# 2. A model is a frozen module of arrays.


def test_model_is_a_frozen_module_of_arrays(row):
    model = fit(row, arguments(row))
    leaves = jax.tree.leaves(model)
    assert isinstance(model, eqx.Module)
    assert all(isinstance(leaf, jax.Array) for leaf in leaves)
    assert jnp.issubdtype(model.status.dtype, jnp.integer)
    with pytest.raises(dataclasses.FrozenInstanceError):
        model.status = 1
    if row.parametric:
        assert all(N not in leaf.shape for leaf in leaves)
        parameters = jax.tree.leaves(eqx.filter(model, esl.trainable(model)))
        assert parameters
        assert all(eqx.is_inexact_array(leaf) for leaf in parameters)


def test_model_is_saved_whole_and_prints(row, tmp_path):
    model = fit(row, arguments(row))
    esl.save(tmp_path / "model.npz", model)
    loaded = esl.load(tmp_path / "model.npz")
    assert jax.tree.structure(loaded) == jax.tree.structure(model)
    jax.tree.map(np.testing.assert_array_equal, loaded, model)
    assert "Array" not in str(jax.device_get(model))


def test_queries_are_checked(row):
    model = fit(row, arguments(row))
    with pytest.raises(ValueError, match="column"):
        model(np.ones(row.columns + 1))
    if row.task in N_CLASSES:
        assert_array_equal(model.classes, np.arange(N_CLASSES[row.task]))
        best = np.argmax(jax.vmap(model)(queries(row)), axis=-1)
        assert_array_equal(model.predict(queries(row)), best.T)


# 3. Weights count repeats.


def test_weights_count_repeats_and_zero_hides_anything(row):
    counts = np.random.default_rng(2).permutation(
        [0] * 9 + [2] * 5 + [3] * 2 + [1] * (N - 16)
    )
    args = arguments(row) | {"sample_weight": counts.astype(float)}
    repeated = by_row(args, lambda values: values.repeat(counts, axis=0)) | {
        "sample_weight": np.ones(N)
    }
    dead = np.flatnonzero(counts == 0)
    args = changed(changed(args, "X", dead[:3], np.nan), "X", dead[3], 1e200)
    if "y" in args:
        args = changed(args, "y", dead[2:6], -7 if row.task in N_CLASSES else np.inf)
    assert_allclose(output(row, args), output(row, repeated), rtol=1e-6, atol=1e-7)


# 4. Differentiable, and 5. failure is per fit.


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

    def loss(args):
        # The queries depend on the arguments, as features from a shared network would.
        model = fit(row, args | fixed)
        shift = sum(args[name].sum() for name in row.hyper) / 1000
        values = row.output(model, queries(row) + shift)
        return jnp.sin(jnp.where(model.ok, values, 0)).sum()

    def differentiate(args):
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


@pytest.mark.slow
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


def spoiled(row):
    """Bad arguments, each with the start of the place that its error must name."""
    args = arguments(row)
    cases = [
        (changed(args, "X", (5, 0), np.inf), "X[5, 0]"),
        (changed(args, "sample_weight", 6, -1.0), "sample_weight[6]"),
    ]
    if "y" in args:
        cases.append(
            (changed(args, "y", 7, 9 if row.task in N_CLASSES else np.nan), "y[7")
        )
    return cases + [(args | {name: -1 - args[name]}, name) for name in row.hyper]


def test_bad_concrete_input_raises_and_names_its_place(row):
    for args, place in spoiled(row):
        with pytest.raises(ValueError, match=re.escape(place)):
            fit(row, args)
    args = arguments(row)
    for name in {"y", "sample_weight"} & set(args):
        with pytest.raises(ValueError, match=name):
            fit(row, args | {name: args[name][1:]})
    with pytest.raises(ValueError, match="X"):
        fit(row, args | {"X": args["X"][..., None]})


def test_batch_equals_loop_and_bad_members_fail_alone(row):
    good = [arguments(row, seed) for seed in (0, 1)]
    bad = [args for args, _ in spoiled(row)]
    empty = good[0] | {"sample_weight": np.zeros(N)}
    models = jax.vmap(functools.partial(fit, row))(stack([*good, *bad, empty]))
    expected = (
        [esl.Status.OK] * 2
        + [esl.Status.BAD_INPUT] * len(bad)
        + [esl.Status.TOO_FEW_ROWS]
    )
    assert_array_equal(models.status, expected)
    assert_array_equal(models.ok, np.equal(expected, 0))
    outputs = jax.vmap(lambda model: row.output(model, queries(row)))(models)
    assert_allclose(
        outputs[:2], [output(row, args) for args in good], rtol=1e-6, atol=1e-7
    )
    assert np.isnan(outputs[2:]).all()
    with pytest.raises(ValueError, match="BAD_INPUT in members 2, 3"):
        esl.check(models)
    with pytest.raises(ValueError, match=r"jax\.vmap"):
        models(queries(row)[0])


# 6. float32 is first class.


def test_float32_agrees_with_float64_at_a_large_offset(row):
    offset = 1e5 * row.shift_invariant
    args = arguments(row)
    X, X_new = (
        (values + offset).astype(np.float32) for values in (args["X"], queries(row))
    )
    model = esl.check(fit(row, args | {"X": X}))
    floats = [leaf for leaf in jax.tree.leaves(model) if eqx.is_inexact_array(leaf)]
    assert {leaf.dtype for leaf in floats} == {np.dtype(np.float32)}
    exact = fit(row, args | {"X": X.astype(float) - offset})
    expected = row.output(exact, X_new.astype(float) - offset)
    actual = row.output(model, X_new)
    assert actual.dtype == np.float32
    assert_allclose(actual, expected, rtol=1e-3, atol=1e-3)


def test_half_precision_and_integers_are_widened_first(row):
    args = arguments(row)
    for narrow, wide in [
        (args["X"].astype(jnp.bfloat16), np.float32),
        ((40 * args["X"]).astype(np.int8), float),
    ]:
        with warnings.catch_warnings():
            # Hyperparameters suit the usual scale. Only equality matters here.
            warnings.simplefilter("ignore", esl.FitWarning)
            models = [fit(row, args | {"X": X}) for X in (narrow, narrow.astype(wide))]
        for actual, expected in zip(*map(jax.tree.leaves, models), strict=True):
            assert_array_equal(actual, expected, strict=True)


# 7. Memory is bounded.


def test_no_quadratic_array_forward_or_backward(row):
    point, fixed = inputs(row)
    point = {name: value for name, value in point.items() if name != "penalty_factor"}
    shapes = [(200_003, row.columns, 100_003)] + [(N, 200_003, 7)] * row.wide

    def loss(args, fixed, X_new):
        return row.output(fit(row, args | fixed), X_new).sum()

    for n, p, m in shapes:
        args, labels = (
            by_row(
                part, lambda a, n=n: jax.ShapeDtypeStruct((n, *a.shape[1:]), a.dtype)
            )
            for part in (point, fixed)
        )
        X, X_new = (jax.ShapeDtypeStruct((rows, p), float) for rows in (n, m))
        assert (
            largest_array(jax.grad(loss), args | {"X": X}, labels, X_new)
            < max(n, p) ** 2 / 200
        )
