"""Two association scans, each of thousands of regressions in one call.

The first regresses 20,000 responses, each missing 2% of its values, on one design. The
second tests 2,000 markers against a disease by logistic regression.

    python examples/association_scan.py
"""

import time

import jax
import jax.numpy as jnp
import numpy as np

import esljax as esl

# Small enough that a batch's residuals and factorisations stay in a CPU's cache.
BATCH_SIZE = 250


@jax.jit
def regress_response(X, y):
    """The log p of the first column of X, and a status."""
    observed = ~jnp.isnan(y)
    model = esl.ols(X, y, sample_weight=observed)
    table = esl.summary(model, X, y, sample_weight=observed)
    return table.log_p_value[1], table.status


def scan_responses(X, responses):
    return esl.batched(regress_response, (None, 0), BATCH_SIZE)(X, responses)


@jax.jit
def regress_on_marker(X, disease, start, marker):
    """The log p of a marker, put in the last column of X, and a status."""
    X = X.at[:, -1].set(marker)
    table = esl.summary(esl.logistic(X, disease, init=start), X, disease)
    return table.log_p_value[-1], table.status


def scan_markers(covariates, markers, disease):
    # The fit without a marker starts every other. The penalty holds its empty column at 0.
    X = np.pad(covariates, ((0, 0), (0, 1)))
    is_marker = np.arange(X.shape[1]) == covariates.shape[1]
    start = esl.logistic(X, disease, alpha=1.0, penalty_factor=is_marker)
    scan = esl.batched(regress_on_marker, (None, None, None, 0), BATCH_SIZE)
    return scan(X, disease, start, markers)


def simulate_responses(rng, count=20_000, n=1000, p=25):
    """Every hundredth response depends on the first column, and all on the second."""
    X = rng.standard_normal((n, p), np.float32)
    responses = rng.standard_normal((count, n), np.float32)
    responses += X[:, 1]
    responses[::100] += 0.6 * X[:, 0]
    responses[rng.random((count, n), np.float32) < 0.02] = np.nan
    return X, responses


def simulate_markers(rng, count=2000, n=1000):
    """Marker 0 raises the risk, marker 1 is constant, and only patients carry marker 2."""
    covariates = rng.standard_normal((n, 3), np.float32)
    markers = rng.binomial(2, 0.3, (count, n)).astype(np.float32)
    disease = covariates[:, 0] + markers[0] - 1 + rng.logistic(size=n) > 0
    markers[1] = 0
    markers[2] = disease & (rng.random(n) < 0.1)
    return covariates, markers, disease


def report(noun, scan, *data):
    start = time.perf_counter()
    log_p, status = map(np.asarray, scan(*data))
    print(
        f"{len(status):,} {noun}s in {time.perf_counter() - start:.1f} s with compiling"
    )
    ok = status == esl.Status.OK
    hits = np.flatnonzero(ok & (log_p < np.log(0.05 / len(status))))
    print(f"  {len(hits)} significant at 5% after Bonferroni's correction")
    for i in hits[np.argsort(log_p[hits])][:3]:
        print(f"  {noun} {i}: log10 p = {log_p[i] / np.log(10):.1f}")
    for i in np.flatnonzero(~ok):
        print(f"  {noun} {i}: {esl.Status(status[i]).name}")


def main():
    rng = np.random.default_rng(0)
    report("response", scan_responses, *simulate_responses(rng))
    report("marker", scan_markers, *simulate_markers(rng))


if __name__ == "__main__":
    main()
