"""The seven rules that every fit keeps. A new fit is one row in `fits/`.

Rule 4 is in `test_contract_derivatives.py`. Compiling is the cost, so each row makes three
programs that the tests share: a float64 fit, a float32 fit and a batch.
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
from battery import (
    N_CLASSES,
    N,
    arguments,
    by_row,
    changed,
    fit,
    inputs,
    output,
    queries,
    stack,
)
from fits import all_rows
from numpy.testing import assert_allclose, assert_array_equal
from programs import compilations, largest_array

import esljax as esl


@pytest.fixture(scope="module", params=all_rows(), ids=lambda row: row.name)
def row(request):
    return request.param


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


def test_fewer_rows_compile_nothing_and_show_no_padding(row):
    fit(row, arguments(row))
    args = by_row(arguments(row), lambda values: values[:-3])
    with compilations() as compiled:
        model = fit(row, args)
    assert compiled == []
    # Under a transform, nothing is padded.
    expected = jax.eval_shape(functools.partial(fit, row), arguments(row))
    for leaf, whole in zip(*map(jax.tree.leaves, (model, expected)), strict=True):
        assert leaf.shape == tuple(size - 3 * (size == N) for size in whole.shape)
        assert leaf.dtype == whole.dtype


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


# 5. Failure is per fit.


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
        size = functools.partial(
            largest_array, jax.grad(loss), args | {"X": X}, labels, X_new
        )
        if row.exact_kernel and n > p:
            with pytest.raises(ValueError, match="at most 20,000 rows.*n_centers"):
                size()
        else:
            assert size() < max(n, p) ** 2 / 200
