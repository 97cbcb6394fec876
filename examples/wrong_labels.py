"""Planted wrong labels, found by their influence on the loss of a few trusted rows."""

import functools
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from sklearn import datasets

import esljax as esl

N_WRONG, N_TRUSTED = 15, 80


def main(file=Path("out/wrong_labels.png")):
    digits, rng = datasets.load_digits(), np.random.default_rng(0)
    rows = rng.permutation(np.flatnonzero(np.isin(digits.target, (3, 8))))
    X_trusted, X = np.split(digits.data[rows] / 16, [N_TRUSTED])
    y_trusted, y = np.split(digits.target[rows], [N_TRUSTED])
    wrong = rng.permutation(len(y)) < N_WRONG
    y = np.where(wrong, 3 + 8 - y, y)

    def trusted_loss(model):
        own = y_trusted[:, None] == model.classes
        return -(own * model.predict_log_proba(X_trusted)).sum(axis=1).mean()

    # More weight on a row with a wrong label raises that loss.
    fit = functools.partial(esl.logistic, alpha=0.01)
    harm = np.asarray(esl.influence(fit, X, y, trusted_loss).derivative)
    suspects = np.argsort(-harm)[:N_WRONG]
    found = wrong[suspects].sum()
    print(
        f"Of the {N_WRONG} most harmful of {len(y)} rows, {found} have a planted label"
    )

    figure = plt.figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subfigures(1, 2)
    axis = left.subplots()
    for name, part in (("right label", ~wrong), ("planted label", wrong)):
        axis.plot(np.flatnonzero(part), harm[part], ".", label=name)
    axis.set(xlabel="row", ylabel="derivative of the trusted loss in its weight")
    axis.legend()
    right.suptitle("The most harmful rows, with their labels")
    for axis, row in zip(right.subplots(3, 5).flat, suspects, strict=True):
        axis.imshow(X[row].reshape(8, 8), cmap="gray_r")
        axis.set_title(y[row], color="C1" if wrong[row] else "C0")
        axis.set_axis_off()
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=110)
    plt.close(figure)
    return found


if __name__ == "__main__":
    main()
