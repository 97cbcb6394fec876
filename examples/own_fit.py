"""A fit of your own: Huber regression, by iteratively reweighted least squares."""

import functools
import tempfile

import jax
import jax.numpy as jnp

import esljax as esl
from esljax import extend


@extend.register("example.huber")
class Huber(extend.Regressor):
    coef: jax.Array
    intercept: jax.Array

    trainable_fields = ("coef", "intercept")

    @property
    def n_features(self):
        return self.coef.shape[-1]

    def output(self, X):
        return self.intercept + X @ self.coef


def huber(X, y, *, delta=1.0, sample_weight=None):
    """Minimise a loss that is squared within `delta` of the fit, and linear beyond."""
    sample = extend.regression_sample(X, y, sample_weight)
    delta = extend.bounded("delta", delta, low=0, open_below=True)
    return extend.run(fit_huber, sample, delta)


def fit_huber(data, delta):
    A = jnp.column_stack([data.X, jnp.ones_like(data.y)])

    def reweighted(theta):
        weight = data.share * delta / jnp.maximum(jnp.abs(data.y - A @ theta), delta)
        return jnp.linalg.solve((A.T * weight) @ A, (A.T * weight) @ data.y)

    def gradient(theta):
        return data.share * jnp.clip(A @ theta - data.y, -delta, delta) @ A

    theta = jax.lax.fori_loop(0, 50, lambda _, t: reweighted(t), jnp.zeros_like(A[0]))
    moving = jnp.abs(reweighted(theta) - theta).max() > 1e-4 * jnp.abs(theta).max()
    theta = extend.implicit(theta, gradient)
    return Huber(extend.flag(esl.Status.NOT_CONVERGED, moving), theta[:-1], theta[-1])


def main():
    keys = jax.random.split(jax.random.key(0), 3)
    X = jax.random.normal(keys[0], (200, 2))
    y = 1 + X @ jnp.array([2.0, -1.0]) + jax.random.t(keys[1], 2, (200,))
    model = huber(X, y)
    print(model)

    deltas = jnp.array([0.5, 1.0, 2.0, 8.0])
    print("A fit for each delta:", esl.batched(huber, None)(X, y, delta=deltas).coef)
    print("Their slope:", jax.jacobian(lambda d: huber(X, y, delta=d).coef)(1.0))
    fit = functools.partial(huber, delta=2.0)
    print("Held out:", esl.cross_validate(fit, X, y, 5, "absolute_error").mean_loss)
    print("Standard errors:", esl.bootstrap(fit, X, y, keys[2], 200).std_error)
    with tempfile.TemporaryDirectory() as folder:
        esl.save(f"{folder}/huber.npz", model)
        print("Loaded:", esl.load(f"{folder}/huber.npz").coef)


if __name__ == "__main__":
    main()
