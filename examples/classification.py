"""Three pictures from ESL chapter 4: masking, boundaries and discriminant coordinates."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.colors import ListedColormap

import esljax as esl

COLORS = np.array(["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#555555"])


def quadratic(X):
    return np.column_stack([X, X**2, X[:, 0] * X[:, 1]])


def draw_regions(axes, title, X, y, predict, resolution):
    """Shade the plane by predicted class, under the training rows."""
    edges = np.linspace(X.min(axis=0) - 0.5, X.max(axis=0) + 0.5, resolution)
    across, up = np.meshgrid(*edges.T)
    grid = np.column_stack([across.ravel(), up.ravel()])
    predicted = np.asarray(predict(np.vstack([X, grid])))
    error = np.mean(predicted[: len(X)] != y)
    regions = predicted[len(X) :].reshape(across.shape)
    shading = {"cmap": ListedColormap(COLORS), "vmin": -0.5, "vmax": len(COLORS) - 0.5}
    axes.imshow(
        regions,
        extent=edges[[0, -1]].T.ravel(),
        origin="lower",
        aspect="auto",
        alpha=0.2,
        **shading,
    )
    axes.scatter(*X.T, c=COLORS[y], s=8)
    axes.set(
        title=f"{title}: training error {error:.0%}", xlabel="$x_1$", ylabel="$x_2$"
    )
    return error


def masking(rng, y, resolution):
    """Three classes in a row. A linear fit to the middle indicator is nearly flat."""
    X = rng.normal(size=(len(y), 2)) + 4.0 * (y[:, None] - 1)
    curved = esl.indicator_regression(quadratic(X), y)
    classifiers = {
        "Indicator regression": esl.indicator_regression(X, y).predict,
        "With quadratic terms": lambda rows: curved.predict(quadratic(rows)),
        "LDA": esl.lda(X, y).predict,
    }
    return compare(classifiers, X, y, resolution)


def boundaries(rng, y, resolution):
    """Classes of different shapes, which one pooled covariance cannot follow."""
    shapes = np.array(
        [[[1.6, 0.9], [0, 0.5]], [[0.4, 0], [0, 0.4]], [[0.6, -1], [0, 1.2]]]
    )
    centers = np.array([[-1.5, 1.5], [0, -0.5], [2.5, 0]])
    X = centers[y] + np.einsum("ni,nij->nj", rng.normal(size=(len(y), 2)), shapes[y])
    classifiers = {"LDA": esl.lda(X, y).predict, "QDA": esl.qda(X, y).predict}
    return compare(classifiers, X, y, resolution)


def compare(classifiers, X, y, resolution):
    count = len(classifiers)
    figure, panels = plt.subplots(
        1, count, figsize=(4.6 * count, 4.4), layout="constrained"
    )
    errors = {
        title: draw_regions(axes, title, X, y, predict, resolution)
        for axes, (title, predict) in zip(panels, classifiers.items(), strict=True)
    }
    return figure, errors


def coordinates(rng, n):
    """Five classes in ten columns, hidden by noise that is common to those columns."""
    y = np.arange(n) % 5
    common = 4 * rng.normal(size=(n, 3)) @ rng.normal(size=(3, 10))
    X = 1.5 * rng.normal(size=(5, 10))[y] + common + rng.normal(size=(n, 10))
    model = esl.lda(X, y, n_components=2)
    first, second = model.explained_variance_ratio
    figure, (raw, fisher) = plt.subplots(1, 2, figsize=(9.2, 4.4), layout="constrained")
    raw.scatter(*X[:, :2].T, c=COLORS[y], s=8)
    raw.set(title="Two of the ten columns", xlabel="$x_1$", ylabel="$x_2$")
    fisher.scatter(*model.transform(X).T, c=COLORS[y], s=8)
    fisher.scatter(*model.transform(model.means).T, c=COLORS, s=130, edgecolors="black")
    fisher.set(
        title="Discriminant coordinates, with class means",
        xlabel=f"First: {first:.0%} of between-class variance",
        ylabel=f"Second: {second:.0%}",
    )
    return figure, {"LDA in two coordinates": np.mean(model.predict(X) != y)}


def main(out="out", n=600, resolution=500):
    """Save the pictures, and return the training errors in each."""
    rng, y = np.random.default_rng(0), np.arange(n) % 3
    pictures = {
        "masking": masking(rng, y, resolution),
        "lda_qda_boundaries": boundaries(rng, y, resolution),
        "discriminant_coordinates": coordinates(rng, n),
    }
    Path(out).mkdir(parents=True, exist_ok=True)
    for name, (figure, errors) in pictures.items():
        file = Path(out) / f"{name}.png"
        figure.savefig(file, dpi=110)
        plt.close(figure)
        print(
            file, *(f"{title} {error:.2f}" for title, error in errors.items()), sep="; "
        )
    return {name: errors for name, (_, errors) in pictures.items()}


if __name__ == "__main__":
    main()
