"""The README's picture, and four diagnostic pictures of a least squares fit."""

import functools
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
from sklearn import datasets

import esljax as esl


def overview(X, y, names):
    figure, (path, spread, regions, curve) = plt.subplots(
        1, 4, figsize=(14, 3.5), layout="constrained"
    )
    esl.plot.coefficient_path(esl.lasso_path(X, y), names=names, ax=path)
    path.set(title="A lasso path", ylim=(-45, None))

    fit = functools.partial(esl.lasso, alpha=2.0)
    boot = esl.bootstrap(fit, X, y, jax.random.key(0), 2000)
    esl.plot.bootstrap(boot, names=names, ax=spread)
    spread.set(title="2,000 bootstrap refits in one call", xlabel="coefficient")

    iris = datasets.load_iris()
    sepals, species = iris.data[:, :2], iris.target_names[iris.target]
    esl.plot.decision_regions(esl.qda(sepals, species), sepals, species, ax=regions)
    regions.set(title="QDA", xlabel="sepal length", ylabel="sepal width")

    rng = np.random.default_rng(0)
    x = rng.uniform(size=120)
    wave = np.sin(12 * (x + 0.2)) / (x + 0.2) + rng.normal(size=len(x))
    esl.plot.smooth(esl.smoothing_spline(x, wave), x, wave, ax=curve)
    curve.set_title("A smoothing spline, tuned by GCV")
    return figure


def diagnostics(X, y):
    figure, axes = plt.subplots(2, 2, figsize=(9, 7), layout="constrained")
    model, kinds = esl.ols(X, y), ("fitted", "qq", "scale", "leverage")
    for kind, ax in zip(kinds, axes.flat, strict=True):
        esl.plot.residuals(model, X, y, kind=kind, ax=ax)
    return figure


def main(out=Path("out")):
    diabetes = datasets.load_diabetes()
    X, y = diabetes.data / diabetes.data.std(axis=0), diabetes.target
    figures = {
        "overview": overview(X, y, diabetes.feature_names),
        "residuals": diagnostics(X, y),
    }
    out.mkdir(parents=True, exist_ok=True)
    for name, figure in figures.items():
        figure.savefig(out / f"{name}.png", dpi=100)
        plt.close(figure)
        print(f"Saved {out / name}.png")


if __name__ == "__main__":
    main()
