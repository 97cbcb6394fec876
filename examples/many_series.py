"""Smooth 10,000 series of unequal length in one call, each at its own GCV bandwidth."""

import operator
import time
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np

import esljax as esl

GRID = np.linspace(0, 1, 50)
SHORTEST, LONGEST = 30, 100


def simulate(n_series):
    """Sine waves of different speeds and noise levels, padded with NaN at weight zero."""
    rng = np.random.default_rng(0)
    speed, noise = (
        rng.uniform(2, 16, (n_series, 1)),
        rng.uniform(0.1, 0.4, (n_series, 1)),
    )
    present = np.arange(LONGEST) < rng.integers(SHORTEST, LONGEST + 1, (n_series, 1))
    x = np.where(present, rng.uniform(0, 1, present.shape), np.nan)
    y = np.sin(speed * x) + noise * rng.normal(size=x.shape)
    return x, y, present, speed


@jax.jit
@jax.vmap
def smooth(x, y, present):
    tuned = esl.select_bandwidth(
        x, y, sample_weight=present, criterion="gcv", kernel="gaussian", n_bandwidths=20
    )
    return tuned, tuned.predict(GRID), tuned.model.std_error(GRID)


def draw(x, y, present, speed, tuned, file):
    figure, axes = plt.subplots(2, 4, figsize=(14, 6.5), layout="constrained")
    shown = np.argsort(speed[:, 0])[np.linspace(0, len(x) - 1, 4).astype(int)]
    for i, (top, bottom) in zip(shown, axes.T, strict=True):
        member = jax.tree.map(operator.itemgetter(i), tuned)
        esl.plot.smooth(member, x[i], y[i], sample_weight=present[i], ax=top)
        top.plot(GRID, np.sin(speed[i] * GRID), "k--", label="truth")
        top.set_title(f"Series {i}: {present[i].sum()} points")
        esl.plot.cv_curve(member, ax=bottom).set_ylabel("GCV")
    axes[0, 0].legend()
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=100)
    plt.close(figure)
    print(f"Saved {file}")


def main(n_series=10_000, file=Path("out/many_series.png")):
    x, y, present, speed = simulate(n_series)
    start = time.perf_counter()
    tuned, fitted, error = jax.device_get(smooth(x, y, present))
    print(f"{n_series:,} series in {time.perf_counter() - start:.1f} s, with compiling")
    esl.check(tuned)
    coverage = np.mean(np.abs(fitted - np.sin(speed * GRID)) <= 2 * error)
    print(
        f"The bands, which leave out the bias, cover the truth at {coverage:.0%} of points"
    )
    draw(x, y, present, speed, tuned, file)
    return speed[:, 0], tuned.bandwidth, coverage


if __name__ == "__main__":
    main()
