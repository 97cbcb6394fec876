"""Data for a row of `fits/`, and how to call its fit."""

import jax
import numpy as np

import esljax as esl

N, N_FOLDS = 53, 3
N_CLASSES = {"two_classes": 2, "classes": 3}


def inputs(row, seed=0):
    """A fit's differentiable arguments, and the others."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(N, row.columns))
    signal = X[:, 0] - X[:, -1] / 2 + rng.normal(size=N)
    # No weight is 1, where leaving out one repeat and leaving out the row meet in a kink.
    varying = {"X": X, "sample_weight": rng.uniform(0.6, 1.9, N)}
    varying |= {name: np.asarray(value, float) for name, value in row.hyper.items()}
    fixed = {"folds": np.arange(N) % N_FOLDS} if row.folds else {}
    if row.task in N_CLASSES:
        fixed["y"] = signal.argsort().argsort() * N_CLASSES[row.task] // N
    elif row.task == "responses":
        varying["y"] = np.column_stack([signal, X.sum(axis=1) + rng.normal(size=N)])
    elif row.task == "regression":
        varying["y"] = signal
    elif row.task == "survival":
        # Times are tied, as they usually are.
        fixed["y"] = np.column_stack(
            [np.ceil(5 * np.exp(-signal / 2)), rng.random(N) < 0.8]
        )
    elif row.task == "positive":
        varying["y"] = np.exp(signal / 2)
    return varying, fixed


def arguments(row, seed=0):
    varying, fixed = inputs(row, seed)
    return varying | fixed


def queries(row):
    return np.random.default_rng(99).normal(size=(7, row.columns)) / 2


def fit(row, args, declare_classes=True):
    args = dict(args)
    data = [args.pop(name) for name in ("X", "y") if name in args]
    if row.task in N_CLASSES and declare_classes:
        args["n_classes"] = N_CLASSES[row.task]
    if row.folds:
        args["n_folds"] = N_FOLDS
    return row.fit(*data, **args)


def output(row, args):
    return row.output(esl.check(fit(row, args)), queries(row))


def by_row(args, change):
    per_row = ("X", "y", "sample_weight", "folds")
    return {
        name: change(value) if name in per_row else value
        for name, value in args.items()
    }


def changed(args, name, place, value):
    array = args[name].copy()
    array[place] = value
    return args | {name: array}


def stack(members):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *members)
