"""Best subsets of 30 columns, beside R's leaps."""

import functools

import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

import esljax as esl

from .harness import Race, benchmark, correlated
from .outside import outside


def leaps_race(rng, coef):
    X = correlated(rng, 300, len(coef))
    y = X @ coef + 2.5 * rng.normal(size=len(X))

    def agree(path, answer):
        assert_allclose(esl.check(path).rss[1:], answer.values, rtol=1e-9)
        return f"{path.n_iter} nodes"

    return Race(
        functools.partial(esl.best_subset, jnp.asarray(X), jnp.asarray(y)),
        functools.partial(outside, "leaps.R", X, y),
        agree,
    )


@benchmark("Best subsets, 300×30, 10 real effects", "R's `leaps`")
def sparse_effects(rng):
    return leaps_race(rng, rng.permutation(np.r_[rng.normal(size=10), np.zeros(20)]))


@benchmark("Best subsets, 300×30, 30 equal effects", "R's `leaps`")
def equal_effects(rng):
    return leaps_race(rng, np.ones(30))
