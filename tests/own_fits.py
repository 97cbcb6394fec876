"""Fits as a user would write them, from JAX and Equinox alone. They compile quickly."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import esljax as esl


class Line(eqx.Module):
    coef: jax.Array
    intercept: jax.Array
    status: jax.Array

    def predict(self, X):
        return X @ self.coef + self.intercept

    def __call__(self, x):
        return self.predict(x)


@jax.jit
def own_ridge(X, y, *, alpha=1.0, sample_weight=None):
    """Ridge by the normal equations. It fails unless some row has X[:, 0] > 0."""
    w = jnp.ones(len(X), X.dtype) if sample_weight is None else sample_weight
    X, y = jnp.where(w[:, None] > 0, X, 0), jnp.where(w > 0, y, 0)
    center, level = w @ X / w.sum(), w @ y / w.sum()
    Z = X - center[None]
    gram = (Z.T * w[None]) @ Z + alpha * jnp.eye(X.shape[1], dtype=X.dtype)
    coef = jnp.linalg.solve(gram, (Z.T * w[None]) @ (y - level))
    status = jnp.where((X[:, 0] > 0).any(), 0, esl.Status.SINGULAR.value)
    return Line(coef, level - center @ coef, status.astype(jnp.int32))


class Shares(eqx.Module):
    shares: jax.Array
    status: jax.Array
    classes: tuple = eqx.field(static=True)

    def predict_proba(self, X):
        return jnp.tile(self.shares, (len(X), 1))

    def predict_index(self, X):
        return self.predict_proba(X).argmax(axis=1)


def class_shares(X, y, *, classes, sample_weight):
    """A classifier that ignores `X`."""
    shares = sample_weight @ (y[:, None] == np.array(classes)) / sample_weight.sum()
    return Shares(shares, jnp.int32(0), tuple(classes))


class Given(eqx.Module):
    """A model that is nothing but what it was fitted on."""

    y: jax.Array
    weight: jax.Array
    status: jax.Array


def record(X, y=None, *, sample_weight):
    return Given(y, jnp.asarray(sample_weight), jnp.int32(0))


def regression(seed=0, n=40):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 3))
    return X, 1 + X @ [2.0, 0.0, -1.0] + rng.normal(size=n)


def classification(seed=0, n=40):
    X, y = regression(seed, n)
    noise = 2 * np.random.default_rng(seed + 100).normal(size=n)
    return X, np.where(y + noise > 1, "high", "low")


def positive_only_in(rows, X):
    """`X` changed so that `own_ridge` fails without one of these rows."""
    X = X.copy()
    X[:, 0] = -np.abs(X[:, 0])
    X[rows, 0] *= -1
    return X


def slope(function, point, direction, step=1e-5):
    """A central difference."""
    ahead, behind = (function(point + s * direction) for s in (step, -step))
    return (ahead - behind) / (2 * step)
