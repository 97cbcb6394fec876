"""Three pictures from ESL chapter 4: masking, boundaries and discriminant coordinates."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import esljax as esl


def masking(rng, y, resolution):
    """Three classes in a row. A linear fit to the middle indicator is nearly flat."""
    X = rng.normal(size=(len(y), 2)) + 4.0 * (y[:, None] - 1)
    quadratic = esl.pipeline(esl.polynomial_features, esl.indicator_regression)
    fits = {
        "Indicator regression": esl.indicator_regression,
        "With quadratic terms": quadratic,
        "LDA": esl.lda,
    }
    return compare(fits, X, y, resolution)


def boundaries(rng, y, resolution):
    """Classes of different shapes, which one pooled covariance cannot follow."""
    shapes = np.array(
        [[[1.6, 0.9], [0, 0.5]], [[0.4, 0], [0, 0.4]], [[0.6, -1], [0, 1.2]]]
    )
    centers = np.array([[-1.5, 1.5], [0, -0.5], [2.5, 0]])
    X = centers[y] + np.einsum("ni,nij->nj", rng.normal(size=(len(y), 2)), shapes[y])
    return compare({"LDA": esl.lda, "QDA": esl.qda}, X, y, resolution)


def compare(fits, X, y, resolution):
    count = len(fits)
    figure, panels = plt.subplots(
        1, count, figsize=(4.6 * count, 4.4), layout="constrained"
    )
    errors = {}
    for ax, (title, fit) in zip(panels, fits.items(), strict=True):
        model = fit(X, y)
        errors[title] = np.mean(model.predict(X) != y)
        esl.plot.decision_regions(model, X, y, resolution=resolution, ax=ax)
        ax.set_title(f"{title}: training error {errors[title]:.0%}")
    return figure, errors


def coordinates(rng, n):
    """Five classes in ten columns, hidden by noise that is common to those columns."""
    y = np.arange(n) % 5
    common = 4 * rng.normal(size=(n, 3)) @ rng.normal(size=(3, 10))
    X = 1.5 * rng.normal(size=(5, 10))[y] + common + rng.normal(size=(n, 10))
    model = esl.lda(X, y, n_components=2)
    figure, (raw, fisher) = plt.subplots(1, 2, figsize=(9.2, 4.4), layout="constrained")
    raw.scatter(*X[:, :2].T, c=[f"C{label}" for label in y], s=8)
    raw.set(title="Two of the ten columns", xlabel="x0", ylabel="x1")
    esl.plot.discriminant_coordinates(model, X, y, ax=fisher)
    fisher.set_title("Discriminant coordinates, with class means")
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
