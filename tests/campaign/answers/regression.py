"""Predictions at the queries, from linear models of a response."""

import dataclasses
import itertools

import numpy as np
from scipy import optimize

from . import (
    DEPENDENT,
    NoAnswer,
    centered,
    require_full_rank,
    scaled,
    sparse,
    with_ones,
)


def _rooted(X, y, share):
    """The design and response of the same problem without weights, and the mean of `y`."""
    root, level = np.sqrt(share), share @ y
    return root[:, None] * X, root * (y - level), level


def _least_squares(A, y):
    return np.linalg.lstsq(A, y, rcond=DEPENDENT)[0]


def ols(problem):
    Z, queries, y, share, _ = scaled(problem)
    A, y, level = _rooted(Z, y, share)
    return [level + queries @ _least_squares(A, y)]


def ols_errors(problem):
    """The standard errors of the slopes, in units of each column's spread."""
    Z, _, y, share, _ = scaled(problem)
    A, y, _ = _rooted(Z, y, share)
    inverse = np.linalg.pinv(A, rcond=DEPENDENT)
    df = problem.weight.sum() - 1 - round(np.trace(inverse @ A))
    estimable = np.diagonal(inverse @ A) > 1 - 1e-6
    sigma = np.linalg.norm(y - A @ (inverse @ y)) / np.sqrt(df)
    return [estimable * sigma * np.linalg.norm(inverse, axis=1)]


def sequential_squares(problem):
    """What each column takes from the residual sum of squares, in turn."""
    Z, _, y, share, _ = scaled(problem)
    A, y, _ = _rooted(Z, y, share)
    fits = [A[:, :k] @ _least_squares(A[:, :k], y) for k in range(A.shape[1] + 1)]
    return [problem.weight.sum() * (np.diff(fits, axis=0) ** 2).sum(axis=1)]


def by_group(groups, problem):
    """The least squares predictions of each group."""
    masks = groups == np.unique(groups)[:, None]
    own = (dataclasses.replace(problem, weight=problem.weight * mask) for mask in masks)
    return [np.stack([ols(part)[0] for part in own])]


def _spectrum(problem):
    X, queries, y, share = centered(problem)
    A, y, level = _rooted(X, y, share)
    U, d, Vt = np.linalg.svd(A, full_matrices=False)
    kept = d > 1e-13 * d[0]
    return U[:, kept], d[kept], queries @ Vt[kept].T, y, level


def ridge(problem):
    U, d, queries, y, level = _spectrum(problem)
    penalty = problem.setting[..., None] / problem.weight.sum()
    return [level + (d / (d**2 + penalty) * (y @ U)) @ queries.T]


def ridge_leave_one_out(problem):
    U, d, _, y, _ = _spectrum(problem)
    weight, n = problem.weight[problem.weight > 0], problem.weight.sum()
    penalty = problem.setting[:, None] / n
    lost = penalty / (d**2 + penalty)
    unspanned = 1 - weight / n - (U**2).sum(axis=1)
    spanned = unspanned < 1e-11
    residual = ~spanned * (y - U @ (y @ U)) + (lost * (y @ U)) @ U.T
    complement = ~spanned * unspanned + lost @ U.T**2
    repeats = np.maximum(weight, 1)
    return [((residual * repeats / (repeats - 1 + complement)) ** 2).sum(axis=1)]


def elastic_net(l1_ratio, problem):
    Z, queries, y, share, unit = scaled(problem)
    A, y, level = _rooted(Z, y, share)
    size, b, path = np.linalg.norm(y), np.zeros(len(unit)), []
    for alpha in np.ravel(problem.setting):
        l1, l2 = alpha * l1_ratio / unit / size, alpha * (1 - l1_ratio) / unit**2
        b = sparse.minimize(A, l1, l2, b, (A @ b - y / size) @ A + l2 * b)
        path.append(level + size * queries @ b)
    return [np.reshape(path, (*np.shape(problem.setting), -1))]


def bridge(power, problem):
    """Minimise the dual, in which a power between one and two is smooth."""
    Z, queries, y, share, unit = scaled(problem)
    A, y, level = _rooted(Z, y, share)
    size = np.linalg.norm(y)
    cost = problem.setting * power / unit**power * size ** (power - 2)
    y, exponent = y / size, 1 / (power - 1)

    def coef(residual):
        correlation = residual @ A
        return np.sign(correlation) * (np.abs(correlation) / cost) ** exponent

    def dual(residual):
        return residual @ (residual / 2 - y + A @ coef(residual) / (exponent + 1))

    if len(A) > A.shape[1]:
        Q, A = np.linalg.qr(A)
        y = y @ Q
    residual = np.zeros_like(y)
    for _ in range(500):
        rate = exponent / cost * (np.abs(residual @ A) / cost) ** (exponent - 1)
        hessian = np.eye(len(y)) + (A * rate) @ A.T
        step = np.linalg.solve(hessian, y - residual - A @ coef(residual))
        while dual(residual + step) > dual(residual) + 1e-15:
            step /= 2
        before, residual = coef(residual), residual + step
        if np.abs(coef(residual) - before).max() < 1e-8 * np.abs(before).max():
            return [level + size * queries @ coef(residual)]
    raise AssertionError("Newton's method did not finish.")


def forward_stagewise(problem):
    """Each direction is a non-negative least squares fit (ESL Algorithm 3.2b)."""
    Z, queries, y, share, _ = scaled(problem)
    A, y, level = _rooted(Z, y, share)
    b = np.zeros(A.shape[1])
    while True:
        residual = y - A @ b
        correlation = residual @ A
        top = np.abs(correlation).max()
        if top <= problem.setting * (1 + 1e-12):
            return [level + queries @ b]
        tied = np.abs(correlation) >= top * (1 - 1e-10)
        signs, direction = np.sign(correlation[tied]), np.zeros_like(b)
        direction[tied] = signs * optimize.nnls(A[:, tied] * signs, residual)[0]
        rate = (A @ direction) @ A
        with np.errstate(divide="ignore", invalid="ignore"):
            meets = np.array(
                [(top - s * correlation) / (top - s * rate) for s in (1, -1)]
            )
        b += meets[meets > 1e-9].min(initial=1 - problem.setting / top) * direction


def pcr(n_components, problem):
    U, d, queries, y, level = _spectrum(problem)
    return [level + (queries * (y @ U) / d)[:, :n_components].sum(axis=1)]


def pls(n_components, problem):
    """NIPALS."""
    X, queries, y, share = centered(problem)
    A, y, level = _rooted(X, y, share)
    for _ in range(n_components):
        direction = y @ A
        score, new = A @ direction, queries @ direction
        loading, slope = score @ A / (score @ score), score @ y / (score @ score)
        A, queries = A - np.outer(score, loading), queries - np.outer(new, loading)
        y, level = y - slope * score, level + slope * new
    return [level]


def _subset_rss(problem):
    Z, _, y, share, _ = scaled(problem)
    A, y, _ = _rooted(Z, y, share)

    def rss(columns):
        part = A[:, list(columns)]
        return problem.weight.sum() * ((y - part @ _least_squares(part, y)) ** 2).sum()

    return A, y, rss


def best_subset(max_size, problem):
    A, _, rss = _subset_rss(problem)
    sizes = (itertools.combinations(range(A.shape[1]), k) for k in range(max_size + 1))
    return [np.array([min(map(rss, subsets)) for subsets in sizes])]


def _forward(A, y, max_size):
    """The independent columns in the order taken, the first of any tie, and each RSS."""
    order, path = [], [y @ y]
    while len(order) < max_size:
        lengths = np.linalg.norm(A, axis=0)
        if lengths.max() < DEPENDENT:
            break
        units = A / np.where(lengths > DEPENDENT, lengths, np.inf)
        gains = np.abs(y @ units)
        order.append(np.argmax(gains >= gains.max() * (1 - 1e-8)))
        best = units[:, order[-1]]
        A, y = A - np.outer(best, best @ A), y - best * (best @ y)
        path.append(y @ y)
    return order, np.array(path)


def forward_stepwise(max_size, problem):
    A, y, _ = _subset_rss(problem)
    return [problem.weight.sum() * _forward(A, y, max_size)[1]]


def backward_stepwise(problem):
    """Dependent columns cost nothing to drop. Those go that a forward search leaves out."""
    A, y, rss = _subset_rss(problem)
    kept = set(_forward(A, y, A.shape[1])[0])
    path = [rss(kept)] * (1 + A.shape[1] - len(kept))
    while kept:
        kept = min((kept - {j} for j in kept), key=rss)
        path.append(rss(kept))
    return [np.array(path[::-1])]


def poisson(problem):
    Z, queries, y, share, _ = scaled(problem)
    A, theta = with_ones(Z), np.append(np.zeros(Z.shape[1]), np.log(share @ y))
    require_full_rank(A)
    for _ in range(100):
        mean = np.exp(A @ theta)
        step = np.linalg.solve((A.T * share * mean) @ A, (share * (y - mean)) @ A)
        theta += step / max(np.abs(A @ step).max(), 1)
        if np.abs(step).max() < 1e-9:
            return [with_ones(queries) @ theta]
    raise NoAnswer


def penalized_poisson(l1_ratio, offset, problem):
    """Proximal Newton steps that move no log mean by more than one. The setting is `alpha`."""
    Z, queries, y, share, unit = scaled(problem)
    A, inverse_unit = with_ones(Z), np.append(1 / unit, 0)
    offset = offset(problem)[problem.weight > 0]
    theta, path = np.append(np.zeros(len(unit)), np.log(share @ y)), []
    for alpha in np.ravel(problem.setting):
        l1, l2 = (
            alpha * l1_ratio * inverse_unit,
            alpha * (1 - l1_ratio) * inverse_unit**2,
        )
        for _ in range(200):
            mean = np.exp(A @ theta + offset)
            rows, gradient = (
                np.sqrt(share * mean)[:, None] * A,
                (share * (mean - y)) @ A,
            )
            step = sparse.minimize(rows, l1, l2, theta, gradient + l2 * theta) - theta
            theta = theta + step / max(np.abs(A @ step).max(), 1)
            if np.abs(A @ step).max() < 1e-8:
                break
        else:
            raise NoAnswer
        path.append(with_ones(queries) @ theta)
    return [np.reshape(path, (*np.shape(problem.setting), -1))]


def cross_validated(answer, loss, n_folds, problem):
    """The mean held-out loss of a path. Row i is in fold i mod `n_folds`."""
    folds, total = np.arange(len(problem.X)) % n_folds, 0
    for held in folds == np.arange(n_folds)[:, None]:
        train = dataclasses.replace(
            problem, weight=problem.weight * ~held, queries=problem.X[held]
        )
        total += loss(answer(train)[0], problem.y[held]) @ problem.share[held]
    return [total]
