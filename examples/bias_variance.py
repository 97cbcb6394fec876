"""The bias-variance curves of kNN and ridge (ESL 7.3), and the curse of dimensionality."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import esljax as esl

N_ROWS, N_COLUMNS = 60, 30
ALPHAS = np.geomspace(0.1, 1000, 25)


def truth(X):
    return 2 * X[:, 0] + X[:, 1] + X[:, 2:].sum(axis=1) / 10


def simulate(key, X):
    return truth(X) + jax.random.normal(key, (len(X),))


def design(key, n_columns=N_COLUMNS):
    return jax.random.uniform(key, (N_ROWS, n_columns), minval=-1, maxval=1)


def decompose(fit, n_columns, n_simulations):
    draw = functools.partial(design, n_columns=n_columns)
    points, key = draw(jax.random.key(0)), jax.random.key(1)
    return esl.bias_variance(
        fit, simulate, draw, points, key, n_simulations, truth=truth
    )


def simulated_nearest(n_rows, dimensions, n_simulations):
    """The median distance to the nearest of `n_rows` points uniform in the unit ball."""
    # The volume within a point's radius is uniform, whatever the dimension.
    volumes = jax.random.uniform(jax.random.key(2), (n_simulations, n_rows)).min(axis=1)
    return jnp.median(volumes[:, None] ** (1 / dimensions), axis=0)


def main(
    ks=(1, 2, 3, 5, 8, 13, 21, 34, 55),
    n_simulations=400,
    file=Path("out/bias_variance.png"),
):
    fits = [functools.partial(esl.knn_regression, k=k) for k in ks]
    by_k = [decompose(fit, 2, n_simulations) for fit in fits]
    path = functools.partial(esl.ridge_path, alphas=ALPHAS)
    by_alpha = decompose(path, N_COLUMNS, n_simulations)
    knn, ridge = (
        np.array([found.average for found in by_k]).T,
        np.array(by_alpha.average),
    )
    dimensions = np.arange(1, 51)
    formula = esl.median_nearest_distance(500, dimensions)
    simulated = simulated_nearest(500, dimensions, n_simulations)
    print(f"kNN: least error {knn[3].min():.2f}, at k = {ks[knn[3].argmin()]}")
    print(
        f"Ridge: least error {ridge[3].min():.2f}, at alpha = {ALPHAS[ridge[3].argmin()]:.1f}"
    )
    print(
        f"In 10 dimensions, the nearest of 500 points is {formula[9]:.2f} of the way out"
    )

    figure, axes = plt.subplots(1, 3, figsize=(13, 4), layout="constrained")
    esl.plot.bias_variance(by_k, ks, label="k", ax=axes[0])
    axes[0].set_title("Nearest neighbours, 2 columns")
    esl.plot.bias_variance(by_alpha, ALPHAS, label="alpha", ax=axes[1])
    axes[1].set_title(f"Ridge, {N_COLUMNS} columns")
    axes[2].plot(dimensions, formula, label="formula")
    axes[2].plot(dimensions[::3], simulated[::3], "o", label="simulation")
    axes[2].set(
        title="Nearest of 500 points in the unit ball",
        xlabel="dimensions",
        ylabel="median distance",
    )
    axes[2].legend()
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=110)
    plt.close(figure)
    return knn, ridge, formula, simulated


if __name__ == "__main__":
    main()
