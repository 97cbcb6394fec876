"""A ridge penalty for each of 200 columns, tuned by gradient, beside the best single one."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import esljax as esl

N_COLUMNS, N_USEFUL, N_ROWS = 200, 10, 300


def simulate(rng, n_rows):
    X = rng.normal(size=(n_rows, N_COLUMNS))
    return X, X[:, :N_USEFUL].sum(axis=1) + rng.normal(size=n_rows)


def main(n_steps=30, folds=5, file=Path("out/feature_penalties.png")):
    rng = np.random.default_rng(0)
    (X, y), (X_test, y_test) = simulate(rng, N_ROWS), simulate(rng, 5000)
    single = esl.grid_search(
        esl.ridge, X, y, {"alpha": np.geomspace(1, 1000, 13)}, folds
    )
    alpha = float(single.params["alpha"])
    start = {"penalty_factor": np.full(N_COLUMNS, alpha)}
    tuned = esl.tune(esl.ridge, X, y, start, folds, n_steps=n_steps)
    errors = [
        np.mean((y_test - np.asarray(m.predict(X_test))) ** 2) for m in (single, tuned)
    ]
    print("Test error, where the noise alone gives 1:")
    print(f"  best single penalty ({alpha:.0f}): {errors[0]:.2f}")
    print(f"  {N_COLUMNS} tuned penalties: {errors[1]:.2f}")
    print(
        f"Their cross-validated error, {tuned.loss:.2f}, is optimistic: they were fitted to it."
    )

    penalties = np.asarray(tuned.params["penalty_factor"])
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    left.plot(tuned.history.loss, label="cross-validated")
    left.axhline(
        errors[0], color="C1", linestyle="--", label="test, best single penalty"
    )
    left.axhline(errors[1], color="C2", linestyle="--", label="test, tuned penalties")
    left.set(xlabel="step", ylabel="squared error")
    left.legend()
    columns = np.arange(N_COLUMNS)
    for name, part in (("useful", columns < N_USEFUL), ("noise", columns >= N_USEFUL)):
        right.semilogy(columns[part], penalties[part], ".", label=name)
    right.axhline(alpha, color="gray", label="best single penalty")
    right.set(xlabel="column", ylabel="penalty")
    right.legend()
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=110)
    plt.close(figure)
    return *errors, penalties


if __name__ == "__main__":
    main()
