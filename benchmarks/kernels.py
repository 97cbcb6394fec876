"""Local linear regression, with a Gaussian kernel and as loess."""

import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

import esljax as esl

from .harness import Race, benchmark

N_ROWS, N_QUERIES = 20_000, 2000


def noisy_curve(rng):
    x = rng.uniform(0, 1, N_ROWS)
    return x, np.sin(12 * x) + rng.normal(size=N_ROWS) / 3, np.linspace(0, 1, N_QUERIES)


def smoother_race(x, y, at, peer, **settings):
    x, y, at = map(jnp.asarray, (x, y, at))
    return Race(
        lambda: esl.local_regression(x, y, **settings).predict(at),
        peer,
        lambda ours, theirs: assert_allclose(ours, theirs, rtol=0, atol=1e-9),
    )


@benchmark("Local linear, Gaussian kernel, 20,000 points at 2,000", "`KernelReg`", 5)
def gaussian_local_linear(rng):
    from statsmodels.nonparametric.kernel_regression import KernelReg

    # At this bandwidth every row has weight at every query, so none is skipped.
    (x, y, at), bandwidth = noisy_curve(rng), 0.05

    def peer():
        return KernelReg(y, x, "c", "ll", bw=[bandwidth]).fit(at)[0]

    return smoother_race(x, y, at, peer, bandwidth=bandwidth, kernel="gaussian")


@benchmark("Loess, span 0.1, 20,000 points at 2,000", "statsmodels `lowess`")
def loess(rng):
    from statsmodels.nonparametric.smoothers_lowess import lowess

    x, y, at = noisy_curve(rng)
    return smoother_race(x, y, at, lambda: lowess(y, x, 0.1, it=0, xvals=at), span=0.1)
