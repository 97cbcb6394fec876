"""Association scans: of many responses, and of many markers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose
from scipy.special import expit, log_ndtr

import esljax as esl
from examples.association_scan import simulate_responses

from .harness import Race, benchmark
from .peers import sklearn_logistic

LOOP_SHARE = 0.05


def planned_gigabytes(scan):
    """What XLA sets aside beyond the data, which must be under two."""
    use = jax.jit(scan.func).lower(*scan.args).compile().memory_analysis()
    size = (use.temp_size_in_bytes + use.output_size_in_bytes) / 1e9
    assert size < 2
    return f"{size:.2f} GB beyond the data"


@benchmark(
    "Association scan, 20,000 responses, 1,000×25, float32",
    "statsmodels `OLS` loop",
    20,
)
def many_responses(rng):
    from statsmodels.regression.linear_model import OLS

    X, responses = simulate_responses(rng)
    design = np.column_stack([np.ones(len(X)), X])
    looped = responses.T[: int(responses.shape[1] * LOOP_SHARE)].astype(float)
    data = jax.device_put((X[:, 1:], responses, X[:, :1]))
    ours = functools.partial(
        lambda *data: esl.association_scan(*data, test="wald"), *data
    )

    def loop():
        present = zip(looped, ~np.isnan(looped), strict=True)
        return [OLS(y[keep], design[keep]).fit().pvalues[1] for y, keep in present]

    def agree(scan, p_values):
        log_p = esl.check(scan).log_p_value[0, : len(looped)]
        assert_allclose(log_p, np.log(p_values), rtol=1e-4, atol=1e-4)
        return planned_gigabytes(ours)

    return Race(ours, loop, agree, LOOP_SHARE)


@benchmark(
    "Logistic score scan, 50,000 markers, 10,000×12, float32", "NumPy, in chunks", 1.5
)
def many_markers(rng):
    X = rng.standard_normal((10_000, 12), np.float32)
    y = X[:, 0] + rng.logistic(size=len(X)) > 0
    markers = jnp.asarray(rng.integers(0, 3, (len(X), 50_000), np.int8), jnp.float32)
    ours = functools.partial(
        lambda *data: esl.association_scan(*data, "binomial"),
        jnp.asarray(X),
        y,
        markers,
    )

    def by_numpy():
        null = sklearn_logistic(0, solver="newton-cholesky", tol=1e-7).fit(X, y)
        mean = expit(null.decision_function(X))
        weight, root = mean * (1 - mean), np.sqrt(mean * (1 - mean))[:, None]
        basis = root * np.linalg.qr(root * np.column_stack([np.ones_like(mean), X]))[0]
        left, statistics = np.column_stack([y - mean, basis]).T.astype(np.float32), []
        for chunk in np.split(np.asarray(markers), 100, axis=1):
            products = left @ chunk
            variance = weight @ (chunk * chunk) - (products[1:] ** 2).sum(axis=0)
            statistics.append(products[0] / np.sqrt(variance))
        return np.log(2) + log_ndtr(-np.abs(np.concatenate(statistics)))

    def agree(scan, log_p):
        assert_allclose(esl.check(scan).log_p_value, log_p, rtol=2e-3, atol=2e-3)
        return planned_gigabytes(ours)

    return Race(ours, by_numpy, agree)
