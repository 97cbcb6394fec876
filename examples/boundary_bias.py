"""Four local fits, their bias at the boundary, and their equivalent kernels (ESL 6.1)."""

import functools
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import esljax as esl

FITS = {
    "kNN average": functools.partial(esl.knn_regression, k=30),
    "Nadaraya-Watson": functools.partial(esl.nadaraya_watson, bandwidth=0.25),
    "Local linear": functools.partial(esl.local_regression, bandwidth=0.25),
    "Local quadratic": functools.partial(
        esl.local_regression, bandwidth=0.25, degree=2
    ),
}
GRID = np.linspace(0, 1, 201)
# The equivalent kernels are drawn at these places in the grid: an end, and the middle.
MARKED = {0: "tab:red", 100: "tab:purple"}


def truth(x):
    return np.sin(4 * x)


def equivalent_kernel(fit, x):
    """Each row's weight at each point of the grid: the fits to the unit vectors."""
    return np.asarray(fit(x, np.eye(len(x))).predict(GRID))


def main(file=Path("out/boundary_bias.png")):
    rng = np.random.default_rng(0)
    x = np.sort(rng.uniform(0, 1, 100))
    y = truth(x) + rng.normal(size=100) / 3
    figure, axes = plt.subplots(
        3, 4, figsize=(14, 8.5), sharex=True, sharey="row", layout="constrained"
    )
    biases = {}
    for (name, fit), (top, middle, bottom) in zip(FITS.items(), axes.T, strict=True):
        model = fit(x, y)
        if name == "kNN average":
            weights = equivalent_kernel(fit, x)
        else:
            weights = np.asarray(model.equivalent_kernel(GRID))
        bias = weights @ truth(x) - truth(GRID)
        deviation = np.linalg.norm(weights, axis=1) / 3
        biases[name] = bias[0]
        print(f"{name:16} at x = 0: bias {bias[0]:+.3f}, deviation {deviation[0]:.3f}")

        esl.plot.smooth(model, x, y, ax=top).set(title=name, xlabel="", ylabel="")
        top.plot(GRID, truth(GRID), "k--", label="truth")
        middle.axhline(0, color="0.7")
        middle.plot(GRID, bias, color="tab:orange", label="bias")
        middle.plot(GRID, deviation, color="tab:green", label="standard deviation")
        for place, color in MARKED.items():
            bottom.plot(
                x, weights[place], ".", color=color, label=f"at {GRID[place]:g}"
            )
        bottom.set_xlabel("x")
    for axis, label in zip(
        axes[:, 0], ("y", "error", "equivalent kernel"), strict=True
    ):
        axis.set_ylabel(label)
        axis.legend()
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=100)
    plt.close(figure)
    print(f"Saved {file}")
    return biases


if __name__ == "__main__":
    main()
