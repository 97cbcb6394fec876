"""Peak memory of some large jobs, and each family's growth at ten times the size.

    python -m benchmarks.memory [WORD ...]

Each row is a process of its own, in float64. Its peak is the largest resident set, which
counts Python, JAX, the compiler and the data.
"""

import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import jax
import numpy as np

import esljax as esl
from examples.streaming import peak_megabytes

from .harness import timed

LIMIT_MB = 2000


def regression(n, p):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, p))
    return X, X[:, :10].sum(axis=1) + rng.standard_normal(n)


def fitting(fit, n, p, n_classes=None, **settings):
    X, y = regression(n, p)
    if n_classes:
        noisy = y + 3 * np.random.default_rng(1).standard_normal(n)
        y = noisy.argsort().argsort() * n_classes // n
    return lambda: esl.check(fit(X, y, **settings))


def predicting(fit, n, p, n_queries, **settings):
    X, y = regression(n, p)
    queries = np.random.default_rng(1).standard_normal((n_queries, p)).clip(-2, 2)
    return lambda: fit(X, y, **settings).predict(queries)


def bandwidth_gradient(n, n_queries):
    (X, y), queries = regression(n, 1), np.linspace(-2, 2, n_queries)

    def error(bandwidth):
        model = esl.local_regression(X, y, bandwidth=bandwidth, kernel="gaussian")
        return ((model.predict(queries) - queries) ** 2).mean()

    return partial(jax.grad(error), 0.3)


def many_ridges(count):
    X, y = regression(200 * count, 10)
    fits = esl.batched(esl.ridge)
    return lambda: esl.check(fits(X.reshape(count, 200, 10), y.reshape(count, 200)))


def stream(n_chunks):
    X, y = regression(100_000, 10)

    def fit():
        moments = esl.Moments.empty(10)
        for _ in range(n_chunks):
            moments = moments.update(X, y)
        return esl.check(moments.ols())

    return fit


def summary(X, y):
    return esl.summary(esl.ols(X, y), X, y)


def mixture(X, _):
    # Separate clusters take about the same number of steps at any size.
    clusters = X + 8 * (np.arange(len(X)) % 3)[:, None]
    return esl.gaussian_mixture(clusters, 3, key=jax.random.key(0))


def bootstrap(X, y, n_resamples):
    return esl.bootstrap(esl.ols, X, y, jax.random.key(0), n_resamples)


def spline_model(X, y):
    return esl.pipeline(partial(esl.natural_spline, df=5), esl.ridge)(X, y)


LARGE = {
    "`kernel_ridge`, 1,000,000×10, 300 centres": partial(
        fitting, esl.kernel_ridge, 10**6, 10, n_centers=300
    ),
    "`kernel_svm`, 1,000,000×10, 100 centres": partial(
        fitting, esl.kernel_svm, 10**6, 10, 2, n_centers=100
    ),
    "kNN, 300,000×16, 20,000 queries": partial(
        predicting, esl.knn_regression, 300_000, 16, 20_000, k=10
    ),
    "Bandwidth gradient, 50,000 points at 20,000": partial(
        bandwidth_gradient, 50_000, 20_000
    ),
    "Lasso, 300×100,000": partial(fitting, esl.lasso, 300, 100_000, alpha=0.3),
}

# The usual value of the size that grows, and how to set up the job at any value.
FAMILIES = {
    "OLS, n×100": (200_000, partial(fitting, esl.ols, p=100)),
    "Ridge, 200×n": (10_000, partial(fitting, esl.ridge, 200)),
    "`ridge_cv`, n×100": (10_000, partial(fitting, esl.ridge_cv, p=100)),
    "Lasso path, n×500": (5000, partial(fitting, esl.lasso_path, p=500)),
    "Lasso path, 200×n": (10_000, partial(fitting, esl.lasso_path, 200)),
    "LARS, n×100": (10_000, partial(fitting, esl.lars_path, p=100)),
    "Forward stepwise, n×100": (10_000, partial(fitting, esl.forward_stepwise, p=100)),
    "PCR, n×100": (10_000, partial(fitting, esl.pcr, p=100, n_components=10)),
    "`summary`, n×50": (20_000, partial(fitting, summary, p=50)),
    "Logistic, n×100": (200_000, partial(fitting, esl.logistic, p=100, n_classes=2)),
    "LDA, n×100": (200_000, partial(fitting, esl.lda, p=100, n_classes=10)),
    "QDA, n×50": (50_000, partial(fitting, esl.qda, p=50, n_classes=10)),
    "SVM, n×20": (10_000, partial(fitting, esl.svm, p=20, n_classes=2)),
    "Gaussian mixture, n×10": (10_000, partial(fitting, mixture, p=10)),
    "kNN, n×16, 2,000 queries": (
        50_000,
        partial(predicting, esl.knn_regression, p=16, n_queries=2000),
    ),
    "Loess, n points at 2,000": (
        20_000,
        partial(predicting, esl.local_regression, p=1, n_queries=2000, span=0.1),
    ),
    "Smoothing spline, n points": (
        20_000,
        partial(fitting, esl.smoothing_spline, p=1, df=10),
    ),
    "Spline basis and ridge, n×5": (50_000, partial(fitting, spline_model, p=5)),
    "Cross-validated ridge, n×20": (
        50_000,
        partial(fitting, partial(esl.cross_validate, esl.ridge), p=20),
    ),
    "Bootstrap of OLS, n×20, 500 resamples": (
        5000,
        partial(fitting, bootstrap, p=20, n_resamples=500),
    ),
    "n ridge fits, 200×10": (10_000, many_ridges),
    "`Moments`, n chunks of 100,000×10": (10, stream),
}


def large_row(name):
    elapsed, peak = timed(LARGE[name]())[0], peak_megabytes()
    return f"{elapsed:.1f} | {peak:,.0f}" + " over the limit" * (peak > LIMIT_MB)


def growth_row(name):
    (usual, setup), times, peaks = FAMILIES[name], [], []
    for size in (usual, 10 * usual):
        job = setup(size)
        timed(job)
        times.append(timed(job)[0])
        peaks.append(peak_megabytes())
    return (
        f"{usual:,} | {times[0]:.3g} | {times[1]:.3g} | {times[1] / times[0]:.1f}× "
        f"| {peaks[0]:,.0f} | {peaks[1]:,.0f}"
    )


def print_table(columns, row, names, words):
    print(f"\n| {' | '.join(columns)} |\n|" + " --- |" * len(columns))
    for name in names:
        if not words or any(word.lower() in name.lower() for word in words):
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                print(f"| {name} | {process.submit(row, name).result()} |", flush=True)


def main(words):
    os.environ["JAX_ENABLE_X64"] = "1"
    print(f"{os.cpu_count()} cores, JAX {jax.__version__}. Peaks are of host memory.")
    print_table(["Work", "First call (s)", "Peak (MB)"], large_row, LARGE, words)
    columns = "Work", "n", "At n (s)", "At 10n (s)", "Growth"
    peaks = "Peak at n (MB)", "Peak at 10n (MB)"
    print_table(columns + peaks, growth_row, FAMILIES, words)


if __name__ == "__main__":
    main(sys.argv[1:])
