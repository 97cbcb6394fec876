"""Data and assertions that several test files use."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose


def linear_data(n, p, seed=0):
    """Correlated columns off the origin, a response with noise, and uneven weights."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p)) + rng.normal(size=(n, 1)) / 2
    y = 1 + X[:, 0] - 2 * X[:, 1] + rng.normal(size=n)
    return X + rng.normal(size=p), y, rng.uniform(0.5, 2, n)


def assert_derivatives(function, *args, rtol=1e-4, second=False):
    """Compare the gradient along a random direction, and its slope, with differences."""
    rng, step = np.random.default_rng(0), 1e-6
    direction = tuple(
        rng.normal(size=np.shape(a)) * np.minimum(np.abs(a), 1) for a in args
    )

    def along(t):
        return function(*(a + t * d for a, d in zip(args, direction, strict=True)))

    both = jax.value_and_grad(along)
    program = jax.jit(
        (lambda t: jax.jvp(both, (t,), (1.0,))) if second else lambda t: (both(t), None)
    )
    (_, slope), tangents = program(0.0)
    difference = np.subtract(program(step)[0], program(-step)[0]) / (2 * step)
    assert slope != 0
    assert_allclose(slope, difference[0], rtol=rtol)
    if second:
        assert_allclose(tangents, difference, rtol=rtol)


def exhaustive(*values):
    """A case that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)
