"""Least squares on 50 million float32 rows, of which 100,000 exist at any time.

The columns sit 10,000 standard deviations from zero. The answer is compared with normal
equations summed in float64 by NumPy. Peak memory is read on Linux and macOS.
"""

import resource
import sys
import time

import numpy as np

import esljax as esl

N_COLUMNS, CHUNK, OFFSET = 10, 100_000, 10_000


def chunks(n_rows):
    """Stands for a reader of files: correlated columns, and a noisy response."""
    rng = np.random.default_rng(0)
    coef = np.linspace(-1, 1, N_COLUMNS, dtype=np.float32)
    for _ in range(n_rows // CHUNK):
        draws = rng.standard_normal((CHUNK, N_COLUMNS + 2), np.float32)
        X = draws[:, 2:] + draws[:, :1] / 2
        yield X + OFFSET, 3 + X @ coef + draws[:, 1]


def peak_megabytes():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def main(n_rows=50_000_000):
    moments, seconds = esl.Moments.empty(N_COLUMNS, dtype=np.float32), 0.0
    products = np.zeros((N_COLUMNS + 2, N_COLUMNS + 2))
    for count, (X, y) in enumerate(chunks(n_rows), 1):
        start = time.perf_counter()
        moments = moments.update(X, y)
        seconds += time.perf_counter() - start

        rows = np.column_stack([np.ones(CHUNK), X.astype(float) - OFFSET, y])
        products += rows.T @ rows
        if count % 100 == 0:
            print(f"{count * CHUNK:>10,} rows, peak memory {peak_megabytes():.0f} MB")

    model = moments.ols()
    exact = np.linalg.solve(products[:-1, :-1], products[:-1, -1])
    coef_error = np.abs(np.asarray(model.coef) - exact[1:]).max()
    fitted_error = np.abs(np.asarray(model.predict(X)) - rows[:, :-1] @ exact).max()
    print(f"{float(moments.n):,.0f} rows took {seconds:.1f} s in Moments.update")
    print(f"Largest difference from float64: coefficients {coef_error:.1e}, ", end="")
    print(f"fitted values {fitted_error:.1e}")
    return max(coef_error, fitted_error)


if __name__ == "__main__":
    main()
