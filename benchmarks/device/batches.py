"""The batch rows of the benchmarks in float32, with as many members as suit the device."""

import functools
import statistics

import jax
import numpy as np
from numpy.testing import assert_allclose
from sklearn import linear_model

import esljax as esl

from ..harness import timed

LOOPED = 200


def n_members(entries):
    """The data takes an eighth of the device's memory, or 128 MB if that is the host's."""
    limit = (jax.devices()[0].memory_stats() or {}).get("bytes_limit", 2**30)
    return min(limit // 32, 2**31 - 1) // entries


def draws(*shape):
    """Made on the device, since the host may have less memory."""
    first, second = jax.random.split(jax.random.key(0))
    X = jax.random.normal(first, shape)
    return X, X.mean(axis=-1) * 3 + jax.random.normal(second, shape[:-1])


def ridge():
    X, y = draws(n_members(200 * 10), 200, 10)
    return "ridge fits, 200×10", esl.ridge, linear_model.Ridge().fit, (X, y)


def logistic():
    X, y = draws(n_members(500 * 10), 500, 10)
    ours = functools.partial(esl.logistic, alpha=1 / 500)
    peer = linear_model.LogisticRegression(solver="newton-cholesky")
    return "logistic fits, 500×10", ours, peer.fit, (X, y > 0)


def reweighted():
    X, y = map(np.asarray, draws(1000, 20))
    weights = jax.random.exponential(jax.random.key(1), (n_members(1000), 1000))
    peer = functools.partial(linear_model.LinearRegression().fit, X, y)
    return (
        "reweighted OLS fits, 1,000×20",
        lambda w: esl.ols(X, y, sample_weight=w),
        peer,
        (weights,),
    )


def row(setup):
    work, fit, peer, members = setup()
    ours, count = functools.partial(esl.batched(fit), *members), len(members[0])
    first, models = timed(ours)
    warm = statistics.median(timed(ours)[0] for _ in range(3))
    few = [np.asarray(array[:LOOPED]) for array in members]
    seconds, coefs = timed(
        lambda: [peer(*m).coef_.ravel() for m in zip(*few, strict=True)]
    )
    assert_allclose(esl.check(models).coef[:LOOPED], coefs, rtol=0, atol=5e-3)
    loop = seconds * count / LOOPED
    times = f"{warm:.3g} | {loop:.3g} | {loop / warm:.3g}×"
    return f"| {count:,} {work} | {times} | {first - warm:.1f} |"


ROWS = (ridge, logistic, reweighted)
