"""Fits at the queries, from smoothers."""

import numpy as np
from scipy import linalg, optimize, special

from . import NoAnswer, centered, with_ones


def _local_problems(problem):
    """Each query's linear design and Gaussian weights. The setting is the bandwidth."""
    X, queries, y, share = centered(problem)
    for query in queries:
        offsets = (X - query) / problem.setting
        weight = special.softmax(np.log(share) - (offsets**2).sum(axis=1) / 2)
        yield with_ones(offsets), y, weight


def local_regression(problem):
    def level(A, y, weight):
        return np.linalg.lstsq(A * weight[:, None] ** 0.5, y * weight**0.5)[0][-1]

    return [np.array([level(*local) for local in _local_problems(problem)])]


def local_logistic(problem):
    def level(A, y, weight):
        theta = np.zeros(A.shape[1])
        for _ in range(300):
            proba = special.expit(A @ theta)
            hessian = (A.T * weight * proba * (1 - proba)) @ A
            step = np.linalg.lstsq(hessian, (weight * (y - proba)) @ A)[0]
            theta += step / max(np.sqrt(weight @ (A @ step) ** 2), 1)
            if np.abs(step).max() < 1e-9:
                return theta[-1]
        raise NoAnswer

    return [np.array([level(*local) for local in _local_problems(problem)])]


def smoothing_spline(problem):
    """Kernel ridge with the kernel |s − t|³ (Wahba, 1990). The setting is `df`."""
    X, queries, y, share = centered(problem)
    x, new = (values[:, 0] / np.abs(X).max() for values in (X, queries))
    root = np.sqrt(share)
    lines = root[:, None] * with_ones(x)
    kernel = root[:, None] * np.abs(x - x[:, None]) ** 3 * root
    rest = linalg.null_space(lines.T)
    values, vectors = np.linalg.eigh(rest.T @ kernel @ rest)
    values, vectors = np.maximum(values, 0), rest @ vectors

    def surplus(log_penalty):
        return 2 + (values / (values + np.exp(log_penalty))).sum() - problem.setting

    penalty = np.exp(optimize.brentq(surplus, -35, 10, xtol=1e-14))
    dual = vectors @ ((root * y) @ vectors / (values + penalty))
    line = np.linalg.lstsq(lines, root * y - kernel @ dual)[0]
    return [np.abs(new[:, None] - x) ** 3 @ (root * dual) + with_ones(new) @ line]
