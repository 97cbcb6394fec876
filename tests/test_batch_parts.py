"""Batches of awkward size, and arrays at awkward addresses, are cut up without loss or copies."""

import itertools
import threading

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import esljax as esl
from esljax._numerics.aligned import aligned_zeros
from esljax._numerics.eager import Level
from esljax._numerics.threads import Parts, in_threads

pytestmark = pytest.mark.quick


def at_offset(values, entries):
    """A copy that starts so many entries past an aligned address."""
    room = aligned_zeros((values.size + entries,), values.dtype)[entries:]
    room[:] = values.ravel()
    return room.reshape(values.shape)


def ridge_coefficients(X, y):
    Z = X - X.mean(axis=-2, keepdims=True)
    return np.linalg.solve(Z.mT @ Z + np.eye(X.shape[-1]), Z.mT @ y[..., None])[..., 0]


def test_parts_give_each_member_once_and_in_order():
    for count, width, largest, n_threads in itertools.product(
        [2, 65, 1023, 2048, 4099], [1, 3, 16], [1, 300, 5000], [1, 3]
    ):
        values = np.arange(count * width, dtype=np.float32).reshape(count, width)
        parts = Parts.of(Level(count, (True,)), [values], largest, n_threads)
        assert parts.size <= 1.125 * largest
        assert_array_equal(parts.map(lambda leaves: leaves)[0], values)


def test_the_caller_takes_the_jobs_that_a_busy_thread_leaves():
    others_done, seen = threading.Event(), []

    def job(number):
        assert number or others_done.wait(60)
        seen.append(number)
        if number == 1:
            others_done.set()
        return [number]

    assert_array_equal(in_threads(job, range(6), 2), np.arange(6)[:, None])
    assert seen == [5, 4, 3, 2, 1, 0]


@pytest.mark.parametrize("failing", [0, 3])
def test_an_error_in_any_thread_reaches_the_caller(failing):
    with pytest.raises(ZeroDivisionError):
        in_threads(lambda number: [1 / (number - failing)], range(4), 2)


@pytest.mark.parametrize(
    ("stored", "n"), [(np.asarray, 40), (np.asarray, 2**18), (pd.DataFrame, 40)]
)
def test_a_function_that_assigns_to_a_shared_argument_changes_no_other_chunk(stored, n):
    def doubled(X, y):
        X *= 2
        return esl.ridge(X, y)

    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(n, 3)), rng.normal(size=(5, n))
    given = stored(at_offset(X, 1))
    models = esl.batched(doubled, (None, 0), 2)(given, y)
    assert_allclose(models.coef, ridge_coefficients(2 * X, y), rtol=0, atol=1e-12)
    assert_array_equal(given, X)


def test_long_parts_of_an_aligned_array_are_aligned():
    values = aligned_zeros((4099, 3), np.dtype(np.float32))
    parts = Parts.of(Level(len(values), (True,)), [values], len(values), 3)
    (offsets,) = parts.map(lambda own: [np.full(parts.size, own[0].ctypes.data % 64)])
    assert not offsets.any()


@pytest.mark.parametrize(
    ("x64", "offset", "atol"), [(True, 0, 1e-12), (True, 2, 1e-12), (False, 0, 1e-5)]
)
def test_a_prime_number_of_members_is_fitted_wherever_it_lies(
    monkeypatch, x64, offset, atol
):
    monkeypatch.setattr("esljax._numerics.threads._n_cores", lambda: 2)
    monkeypatch.setattr("esljax._numerics.threads._COPIED_BYTES", 2**23)
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(4099, 203, 5)), rng.normal(size=(4099, 203))
    given = at_offset(X, offset)
    with jax.enable_x64(x64):
        models = esl.batched(esl.ridge)(given, y)
    assert_allclose(models.coef, ridge_coefficients(X, y), rtol=0, atol=atol)
    assert_array_equal(given, X)


def test_a_prime_number_of_members_needs_no_padded_copy():
    X, y = (jax.ShapeDtypeStruct(s, float) for s in [(50_021, 200, 10), (50_021, 200)])
    compiled = jax.jit(jax.vmap(esl.ridge)).lower(X, y).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * X.size / 4


@pytest.mark.parametrize(("x64", "atol"), [(True, 1e-12), (False, 1e-5)])
@pytest.mark.parametrize("stored", [np.asarray, np.asfortranarray, pd.DataFrame])
def test_one_large_fit_reads_an_array_in_any_layout(x64, atol, stored):
    rng = np.random.default_rng(0)
    X, y = at_offset(rng.normal(size=(60_001, 10)), 1), rng.normal(size=60_001)
    with jax.enable_x64(x64):
        model = esl.ridge(stored(X), y)
        predicted = model.predict(stored(X))
    coef = ridge_coefficients(X, y)
    assert_allclose(model.coef, coef, rtol=0, atol=atol)
    assert_allclose(predicted, y.mean() + (X - X.mean(axis=0)) @ coef, atol=10 * atol)
