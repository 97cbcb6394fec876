"""A ridge fit as the last layer of an Equinox network, fine-tuned with the rest of it."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from sklearn import datasets

import esljax as esl


class Network(eqx.Module):
    body: eqx.nn.MLP
    head: eqx.Module

    def __call__(self, x):
        return self.head(self.body(x))


@eqx.filter_jit
def squared_error(network, X, y):
    return jnp.mean((jax.vmap(network)(X) - y) ** 2)


def fine_tune(network, X, y, n_steps):
    # The filter selects the head's coefficients, and not its alpha, df or status.
    parameters, rest = eqx.partition(network, esl.trainable(network))
    optimizer = optax.adam(0.01)

    @jax.jit
    def step(parameters, state):
        gradient = jax.grad(lambda p: squared_error(eqx.combine(p, rest), X, y))(
            parameters
        )
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(parameters, updates), state

    state = optimizer.init(parameters)
    for _ in range(n_steps):
        parameters, state = step(parameters, state)
    return eqx.combine(parameters, rest)


def main(n_steps=1000):
    X, y = datasets.make_friedman1(2000, n_features=5, noise=1.0, random_state=0)
    X, X_test = jnp.split(jnp.asarray(2 * X - 1), 2)
    y, y_test = jnp.split(jnp.asarray(y), 2)
    body = eqx.nn.MLP(5, 16, 32, 1, jax.nn.tanh, key=jax.random.key(0))
    fitted = Network(body, esl.ridge(jax.vmap(body)(X), y, alpha=1.0))
    tuned = fine_tune(fitted, X, y, n_steps)
    before, after = (squared_error(n, X_test, y_test) for n in (fitted, tuned))
    print(f"Test error of ridge on random features: {before:.2f}")
    print(f"After fine-tuning both layers: {after:.2f} (the noise alone gives 1)")
    return fitted, tuned, before, after


if __name__ == "__main__":
    main()
