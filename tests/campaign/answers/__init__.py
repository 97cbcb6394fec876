"""Float64 answers by textbook methods. Nothing here imports esljax or JAX."""

import numpy as np

# Relative to the largest, a singular value below this comes from an exact dependence.
DEPENDENT = 1e-9


class NoAnswer(Exception):
    """The problem has no finite or no unique solution, so a fit must not say OK."""


class SeveralOptima(Exception):
    """The answer depends on how it is sought, so the problem can judge no fit."""


def centered(problem):
    """The live rows and the queries about their mean, and the rows' `y` and shares."""
    live = problem.weight > 0
    X, share = problem.X[live], problem.share[live]
    center = X[0] + share @ (X - X[0])
    return X - center, problem.queries - center, problem.y[live], share


def scaled(problem):
    """`centered`, with columns of unit variance; and each column's unit."""
    X, queries, y, share = centered(problem)
    unit = np.sqrt(share @ X**2)
    unit[unit == 0] = 1
    return X / unit, queries / unit, y, share, unit


def with_ones(X):
    return np.column_stack([X, np.ones(len(X))])


def require_full_rank(A):
    if np.linalg.matrix_rank(A, rtol=DEPENDENT) < A.shape[1]:
        raise NoAnswer
