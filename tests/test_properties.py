"""Properties that hold for any data. Shapes are fixed, so that each fit compiles once."""

import dataclasses
import tempfile
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from checks import linear_data
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal
from saved import FOLDER
from scipy.special import expit

import esljax as esl
from esljax._contract.labels import as_labels, encode
from esljax._contract.tables.schema import Schema

N, P = 24, 3
ONES = np.ones(N)
QUERIES = np.linspace(-2, 2, N * P).reshape(P, N).T * [1, -1, 0.5]
seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    # The first example compiles, on a machine that may be busy.
    suppress_health_check=[HealthCheck.too_slow],
)


def powers_of_ten(low, high):
    return st.floats(low, high).map(lambda exponent: 10**exponent)


problems = st.integers(0, 2**32 - 1).map(partial(linear_data, N, P))
penalties = powers_of_ten(-3, 1)
factors = arrays(float, P, elements=st.floats(0.1, 5))
# N rows drawn with replacement: the even ones for certain, so that a fit has enough.
draws = st.lists(st.integers(0, N - 1), min_size=N // 2, max_size=N // 2).map(
    lambda more: np.array([*range(0, N, 2), *more])
)
elastic_net = partial(esl.elastic_net, standardize=True)
logistic = partial(esl.logistic, standardize=True)


def two_classes(y):
    """Each class has half of the even rows."""
    return y > np.median(y[::2])


# Each gives the same outputs in any units of the columns.
FITS = {
    "ols": esl.ols,
    "ridge": partial(esl.ridge, alpha=3.0, standardize=True),
    "elastic_net": partial(elastic_net, alpha=0.3),
    "logistic": partial(logistic, alpha=0.05),
    "lda": esl.lda,
}
each_fit = pytest.mark.parametrize("name", FITS)


def response(name, y):
    return two_classes(y) if name in ("logistic", "lda") else y


def outputs(name, X, y, w, queries=QUERIES):
    model = FITS[name](X, y, sample_weight=w)
    return getattr(model, "predict_proba", model.predict)(queries)


assert_close = partial(assert_allclose, rtol=1e-6, atol=1e-6, equal_nan=False)


@pytest.mark.quick
@each_fit
@seeded
@given(problems, st.permutations(range(N)))
def test_row_order_changes_nothing(name, problem, order):
    X, y, w = problem
    y = response(name, y)
    assert_close(outputs(name, X[order], y[order], w[order]), outputs(name, X, y, w))


@each_fit
@seeded
@given(
    problems,
    arrays(float, P, elements=powers_of_ten(-12, 12)),
    arrays(float, P, elements=st.sampled_from([-1, 1])),
    arrays(float, P, elements=st.floats(-1e6, 1e6)),
)
def test_units_and_offsets_change_nothing(name, problem, units, signs, offsets):
    X, y, w = problem
    y = response(name, y)
    moved, queries = ((rows + offsets) * units * signs for rows in (X, QUERIES))
    assert_close(outputs(name, moved, y, w, queries), outputs(name, X, y, w))


@each_fit
@seeded
@given(problems, draws, st.sampled_from([np.nan, np.inf, 1e300]))
def test_weights_are_repeats(name, problem, rows, junk):
    X, y, _ = problem
    y, counts = response(name, y), np.bincount(rows, minlength=N).astype(float)
    hidden = np.where(counts[:, None] > 0, X, junk)
    assert_close(
        outputs(name, hidden, y, counts), outputs(name, X[rows], y[rows], ONES)
    )


@jax.jit
@jax.vmap
def batch_of_nets(X, y, w, alpha):
    return elastic_net(X, y, alpha=alpha, sample_weight=w)


@seeded
@given(st.tuples(*[st.tuples(problems, penalties, st.booleans())] * 3))
def test_a_batch_is_a_loop_and_members_fail_alone(members):
    inputs = [(X, y, w, -a if bad else a) for (X, y, w), a, bad in members]
    batch = jax.device_get(batch_of_nets(*map(np.stack, zip(*inputs, strict=True))))
    for i, ((X, y, w), alpha, bad) in enumerate(members):
        assert batch.status[i] == (esl.Status.BAD_INPUT if bad else esl.Status.OK)
        if bad:
            assert np.isnan(batch.coef[i]).all()
        else:
            alone = elastic_net(X, y, alpha=alpha, sample_weight=w)
            assert_close(batch.coef[i], alone.coef)
            assert_close(batch.intercept[i], alone.intercept)


def assert_optimal(model, X, residual, w, l1, l2):
    """The mean score of each standardised column is a subgradient of its penalty."""
    scale = np.sqrt(np.cov(X.T, aweights=w, ddof=0).diagonal())
    coef, share = np.asarray(model.coef) * scale, w / w.sum()
    score = (share * residual) @ (X / scale) - l2 * coef
    assert_close(share @ residual, 0)
    assert_close(score, np.where(coef == 0, score.clip(-l1, l1), l1 * np.sign(coef)))


def linear_predictor(model, X):
    return X @ np.asarray(model.coef) + float(model.intercept)


@seeded
@given(problems, penalties, st.floats(0.01, 1), factors, st.floats(0, 0.999))
def test_penalised_fits_are_optimal(problem, alpha, ratio, factor, overlap):
    X, y, w = problem
    X[:, 2] = overlap * X[:, 0] + (1 - overlap) * X[:, 2]
    options = {"alpha": alpha, "penalty_factor": factor, "sample_weight": w}
    penalty = alpha * factor

    model = esl.ridge(X, y, standardize=True, **options)
    assert_optimal(model, X, y - linear_predictor(model, X), w, 0, penalty / w.sum())

    model = elastic_net(X, y, l1_ratio=ratio, **options)
    residual = y - linear_predictor(model, X)
    assert_optimal(model, X, residual, w, ratio * penalty, (1 - ratio) * penalty)

    model = logistic(X, two_classes(y), **options)
    residual = two_classes(y) - expit(linear_predictor(model, X))
    assert_optimal(model, X, residual, w, 0, penalty)


LABELS = [
    st.text(),
    st.binary(),
    st.integers(-(2**70), 2**70),
    st.floats(allow_nan=False, allow_infinity=False),
    st.decimals(allow_nan=False),
    st.dates(),
    st.datetimes(),
    st.timedeltas(),
    st.tuples(st.text(), st.integers()),
]


@settings(seeded, max_examples=60)
@given(
    st.one_of(st.lists(kind, min_size=3, max_size=3, unique=True) for kind in LABELS),
    st.lists(st.text(), min_size=2, max_size=2, unique=True),
    arrays(np.uint64, (2, 3)),
)
def test_any_labels_names_and_bits_survive_a_file(classes, names, bits):
    _, labels = encode(as_labels(np.fromiter(classes, object)))
    model = dataclasses.replace(
        esl.load(FOLDER / "lda.npz"),
        coef=bits.view(np.float64),
        schema=Schema(tuple(names), labels),
    )
    with tempfile.TemporaryDirectory() as folder:
        esl.save(Path(folder) / "model", model)
        loaded = esl.load(Path(folder) / "model")
    assert loaded.classes.tolist() == sorted(classes)
    assert loaded.classes.dtype == model.classes.dtype
    assert loaded.feature_names == tuple(names)
    assert_array_equal(np.asarray(loaded.coef).view(np.uint64), bits)
