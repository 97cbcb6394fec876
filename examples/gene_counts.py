"""Negative binomial regressions of 20,000 simulated genes, each with its own theta, in one call.

Samples differ in sequencing depth, which enters as an offset. A tenth of the genes respond to
the treatment, and the p-values of the others should be uniform.

    python examples/gene_counts.py
"""

import numpy as np

import esljax as esl


def simulate(rng, n_genes=20_000, n=400):
    X = np.column_stack([np.arange(n) % 2, rng.normal(size=n)])
    log_depth, affected = rng.normal(scale=0.5, size=n), np.arange(n_genes) % 10 == 0
    coef = np.column_stack([0.5 * affected, rng.normal(scale=0.3, size=n_genes)])
    mean = np.exp(rng.uniform(0, 8, (n_genes, 1)) + coef @ X.T + log_depth)
    theta = rng.uniform(1, 20, (n_genes, 1))
    return X, rng.negative_binomial(theta, theta / (theta + mean)), log_depth, affected


def fit_genes(X, counts, log_depth):
    """Each gene's p-value for the treatment, and its status."""

    def fit(y):
        model = esl.glm(X, y, family="negative_binomial", offset=log_depth)
        table = esl.summary(model, X, y, offset=log_depth)
        return table.p_value[1], table.status

    return esl.batched(fit)(counts)


def main():
    X, counts, log_depth, affected = simulate(np.random.default_rng(0))
    p_values, status = map(np.asarray, fit_genes(X, counts, log_depth))
    print(f"{np.count_nonzero(status)} of {len(status):,} fits failed")
    shares, _ = np.histogram(p_values[~affected], np.linspace(0, 1, 11))
    print(
        "With no effect, the share of p-values in each tenth:",
        (shares / shares.sum()).round(3),
    )
    for name, genes in [("no effect", ~affected), ("an effect", affected)]:
        print(f"With {name}, p < 0.01 for {(p_values[genes] < 0.01).mean():.1%}")


if __name__ == "__main__":
    main()
