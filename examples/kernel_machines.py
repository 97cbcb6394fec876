"""A kernel SVM's boundary between two overlapping classes (ESL 12.3), and bandwidths by gradient.

Six columns of noise are planted beside the two that matter. Tuning a bandwidth for each column
widens theirs until they no longer count.

    python examples/kernel_machines.py
"""

import functools
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import esljax as esl

N_NOISE = 6


def simulate(rng, n):
    """A ring around a disc, which overlap."""
    inner = np.arange(n) % 2 == 0
    angle = rng.uniform(0, 2 * np.pi, n)
    ring = 2.2 * np.column_stack([np.cos(angle), np.sin(angle)]) * ~inner[:, None]
    X = np.hstack(
        [ring + 0.7 * rng.normal(size=(n, 2)), 1.4 * rng.normal(size=(n, N_NOISE))]
    )
    return X, np.where(inner, "disc", "ring")


def main(file=Path("out/kernel_machines.png"), n_steps=80):
    rng = np.random.default_rng(0)
    (X, labels), (X_test, labels_test) = simulate(rng, 300), simulate(rng, 4000)
    equal = np.full(X.shape[1], 2.0)
    # Regression on the signs has a smooth marginal likelihood, where the hinge loss has none.
    tuned = esl.tune(
        esl.kernel_ridge,
        X,
        np.where(labels == "ring", 1.0, -1.0),
        {"bandwidth": equal, "alpha": 1.0},
        criterion=lambda model: -model.log_likelihood,
        n_steps=n_steps,
    )
    learned, svm = tuned.params["bandwidth"], functools.partial(esl.kernel_svm, C=1.0)
    errors = {}
    for name, bandwidth in {"equal": equal, "learned": learned}.items():
        errors[name] = np.mean(
            svm(X, labels, bandwidth=bandwidth).predict(X_test) != labels_test
        )
        print(f"With {name} bandwidths, the test error is {errors[name]:.1%}")

    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.5), layout="constrained")
    plane = svm(X[:, :2], labels, bandwidth=learned[:2])
    esl.plot.decision_regions(plane, X[:, :2], labels, ax=left).set_title(
        "The SVM's boundary"
    )
    paths = np.asarray(tuned.history.params["bandwidth"])
    signal, noise = (
        right.semilogy(paths[:, :2], color="C3"),
        right.plot(paths[:, 2:], color="0.6"),
    )
    right.legend([noise[0], signal[0]], ["planted noise", "x0 and x1"])
    right.set(title="Learning the bandwidths", xlabel="step", ylabel="bandwidth")
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=100)
    plt.close(figure)
    print(f"Saved {file}")
    return learned, errors


if __name__ == "__main__":
    main()
