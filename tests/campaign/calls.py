"""What the entries share: their shapes, their hyperparameters, and how they call a fit."""

from functools import partial

import numpy as np

from .answers import centered, regression, scaled

TALL, LONG, WIDE = (300, 12), (2000, 60), (100, 2000)
N_FOLDS = 3


# Hyperparameters, as people choose them: on the scale of the data, over several decades.


def between(low, high):
    return lambda rng, _: 10 ** rng.uniform(np.log10(low), np.log10(high))


def ridge_penalty(rng, problem):
    X, _, _, share = centered(problem)
    typical = np.median(share @ X**2) * problem.weight.sum()
    return typical * 10 ** rng.uniform(-4, 1)


def ridge_grid(rng, problem):
    return ridge_penalty(rng, problem) * np.logspace(5, -1, 7)


def largest_penalty(problem, standardize=False):
    """The least L1 penalty that zeroes every coefficient."""
    X, _, y, share = scaled(problem)[:4] if standardize else centered(problem)
    Y = y[None] if y.dtype == float else y == np.unique(y)[:, None]
    return np.abs((share * Y) @ X).max()


def lasso_penalty(rng, problem, standardize=False):
    decades = 2 if problem.X.shape[1] > len(problem.X) else 3
    return largest_penalty(problem, standardize) * 10 ** rng.uniform(-decades, -0.1)


def lasso_grid(_, problem):
    decades = 2 if problem.X.shape[1] > len(problem.X) else 3
    return largest_penalty(problem) * np.logspace(-0.1, -decades, 8)


def bridge_penalty(rng, problem):
    X, _, y, share = centered(problem)
    typical = np.median(share @ X**2) ** 0.75 * y.std() ** 0.5
    return typical * 10 ** rng.uniform(-3, 0)


def bandwidths(low, high):
    return lambda rng, problem: problem.X.std(axis=0) * rng.uniform(low, high)


# Calls of the library, which give a status and a list of outputs.


def predictions(model, problem):
    return [model.predict(problem.queries)]


def contrasts(model, problem):
    """Each class's score less the first's."""
    scores = model.decision_function(problem.queries)
    if len(model.classes) == 2:
        return [scores[..., None]]
    return [scores[..., 1:] - scores[..., :1]]


def scores(model, problem):
    return [model.decision_function(problem.queries)]


def fields(*names):
    return lambda model, _: [getattr(model, name) for name in names]


def call(fit, setting=None, outputs=predictions, **options):
    """`setting` names the argument that takes the problem's hyperparameter."""

    def run(problem):
        given = options | ({setting: problem.setting} if setting else {})
        if "n_folds" in given:
            given["folds"] = np.arange(len(problem.X)) % N_FOLDS
        model = fit(problem.X, problem.y, sample_weight=problem.weight, **given)
        return model.status, outputs(model, problem)

    return run


def held_out(answer, loss):
    return partial(regression.cross_validated, answer, loss, N_FOLDS)
