"""Two association scans, each of thousands of regressions in one call.

The first regresses 20,000 responses, each missing 2% of its values, on one design. The
second tests 2,000 markers against a disease by logistic regression.

    python examples/association_scan.py
"""

import numpy as np

import esljax as esl


def simulate_responses(rng, count=20_000, n=1000, p=25):
    """Every hundredth response depends on the first column, and all on the second."""
    X = rng.standard_normal((n, p), np.float32)
    responses = rng.standard_normal((count, n), np.float32)
    responses += X[:, 1]
    responses[::100] += 0.6 * X[:, 0]
    responses[rng.random((count, n), np.float32) < 0.02] = np.nan
    return X, responses.T


def simulate_markers(rng, count=2000, n=1000):
    """Marker 0 raises the risk, marker 1 is constant, and only patients carry marker 2."""
    covariates = rng.standard_normal((n, 3), np.float32)
    markers = rng.binomial(2, 0.3, (count, n)).astype(np.int8)
    disease = covariates[:, 0] + markers[0] - 1 + rng.logistic(size=n) > 0
    markers[1] = 0
    markers[2] = disease & (rng.random(n) < 0.1)
    return covariates, markers.T, disease


def report(title, scan):
    log_p, status = np.ravel(scan.log_p_value), np.ravel(scan.status)
    hits = np.flatnonzero(log_p < np.log(0.05 / len(log_p)))
    print(f"{title}: {len(hits)} of {len(log_p):,} pass Bonferroni's bound at 5%")
    for i in hits[np.argsort(log_p[hits])][:3]:
        print(f"  number {i}: log10 p = {log_p[i] / np.log(10):.1f}")
    for i in np.flatnonzero(status):
        print(f"  number {i}: {esl.Status(status[i]).name}")


def main():
    rng = np.random.default_rng(0)
    X, responses = simulate_responses(rng)
    report(
        "Responses", esl.association_scan(X[:, 1:], responses, X[:, :1], test="wald")
    )

    covariates, markers, disease = simulate_markers(rng)
    for test in ("score", "wald"):
        scan = esl.association_scan(covariates, disease, markers, "binomial", test)
        report(f"Markers, by the {test} test", scan)


if __name__ == "__main__":
    main()
