"""Additive models, against mgcv."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import esljax as esl

from .harness import Race, benchmark, correlated
from .outside import outside

COMPARED, LOOPED = 5, 50


def signal(X):
    """Curves of several degrees of roughness, and a line."""
    curves = np.sin(2 * X), X, np.tanh(2 * X), X**2 / 4, np.cos(X)
    return sum(curve[..., j] for j, curve in enumerate(curves[: X.shape[-1]])) / 2


def large_race(family, function, rng):
    X = correlated(rng, 100_000, 5)
    eta = signal(X)
    y = rng.normal(eta) if family == "gaussian" else 1.0 * rng.poisson(np.exp(eta))

    def agree(model, answer):
        error = np.abs(esl.check(model).predict(X[:COMPARED]) - answer.values).max()
        # bam takes its knots from a sample of the rows, so its basis is not ours.
        assert error < (0.05 if function == "bam" else 1e-3)
        return f"means within {error:.0e}"

    ours = functools.partial(esl.gam, jnp.asarray(X), jnp.asarray(y), family=family)
    return Race(
        ours, lambda: outside("mgcv.R", X, y, options=[function, family, len(X)]), agree
    )


for family in ("gaussian", "poisson"):
    for function, target in [("gam", 10), ("bam", None)]:
        benchmark(
            f"`gam`, {family.title()}, 100,000×5", f"mgcv's `{function}`", target
        )(functools.partial(large_race, family, function))


@benchmark("1,000 `gam` fits, 500×3", "Loop over mgcv's `gam`", 20)
def gam_batch(rng):
    X = correlated(rng, 1000, 500, 3)
    y = rng.normal(signal(X))
    stacked = X[:LOOPED].reshape(-1, 3), y[:LOOPED].ravel()

    def agree(models, answer):
        means = jax.vmap(lambda model, rows: model.predict(rows))(
            esl.check(models), X[:, :COMPARED]
        )
        errors = np.abs(means[:LOOPED] - answer.values.reshape(LOOPED, -1)).max(axis=1)
        # The criterion can have several minima.
        assert np.quantile(errors, 0.9) < 1e-3
        return f"{(errors < 1e-3).sum()} of {LOOPED} within 1e-3"

    return Race(
        functools.partial(jax.vmap(esl.gam), jnp.asarray(X), jnp.asarray(y)),
        lambda: outside("mgcv.R", *stacked, options=["gam", "gaussian", 500]),
        agree,
        LOOPED / len(X),
    )
