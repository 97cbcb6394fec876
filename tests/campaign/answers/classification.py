"""Class scores at the queries, each less that of the first class."""

import numpy as np
from scipy import linalg, special, stats

from . import (
    DEPENDENT,
    NoAnswer,
    centered,
    require_full_rank,
    scaled,
    sparse,
    with_ones,
)


def _indicators(y, n_classes):
    Y = np.eye(n_classes)[y]
    if not Y.any(axis=0).all():
        raise NoAnswer
    return Y


def _contrasts(scores):
    return scores[..., 1:] - scores[..., :1]


def logistic(n_classes, l1_ratio, problem):
    """Proximal Newton steps, halved until they descend. The setting is `alpha`."""
    Z, queries, y, share, unit = scaled(problem)
    A, Y = with_ones(Z), _indicators(y, n_classes)
    # Two classes have one score. More have one each.
    spread = np.eye(2)[:, 1:] if n_classes == 2 else np.eye(n_classes)
    K = spread.shape[1]
    inverse_unit = np.append(1 / unit, 0).repeat(K)
    theta, path = np.zeros(len(inverse_unit)), []
    for alpha in np.ravel(problem.setting):
        if alpha == 0:
            require_full_rank(A)
        l1, l2 = (
            alpha * l1_ratio * inverse_unit,
            alpha * (1 - l1_ratio) * inverse_unit**2,
        )
        theta = _logistic_minimum(A, Y, share, spread, l1, l2, theta)
        path.append(_contrasts(with_ones(queries) @ theta.reshape(-1, K) @ spread.T))
    return [np.reshape(path, (*np.shape(problem.setting), len(queries), -1))]


def _logistic_minimum(A, Y, share, spread, l1, l2, theta):
    def log_proba(theta):
        return special.log_softmax(A @ theta.reshape(A.shape[1], -1) @ spread.T, axis=1)

    def objective(theta):
        loss = -share @ (Y * log_proba(theta)).sum(axis=1)
        return loss + l1 @ np.abs(theta) + l2 @ theta**2 / 2

    for _ in range(200):
        proba = np.exp(log_proba(theta))
        rivals = proba @ (1 - np.eye(Y.shape[1]))
        residual = share[:, None] * np.where(Y, -rivals, proba)
        gradient = (A.T @ residual @ spread).ravel() + l2 * theta
        # RᵀR is the covariance of each row's indicators, times its share.
        R = np.sqrt(share[:, None] * proba)[..., None] * (
            np.eye(Y.shape[1]) - proba[:, None]
        )
        R = R @ spread
        R = np.linalg.norm(R, axis=1, keepdims=True) if R.shape[2] == 1 else R
        rows = np.einsum("nj,nak->najk", A, R).reshape(-1, len(theta))
        if spread.shape[1] > 1:
            # A constant added to every intercept changes nothing, so it is held fixed.
            rows = np.vstack([rows, np.arange(len(theta)) >= len(theta) - len(spread)])
        if l1.any():
            step = sparse.minimize(rows, l1, l2, theta, gradient) - theta
        else:
            step = -_ridge_solve(rows, l2, gradient)
        if np.abs(log_proba(theta + step) - log_proba(theta)).max() < 1e-7:
            return theta + step
        while objective(theta + step) > objective(theta) + 1e-14:
            step /= 2
        theta = theta + step
        if not (l1.any() or l2.any()) and np.abs(theta).max() > 1e3:
            break
    raise NoAnswer


def _ridge_solve(rows, l2, rhs):
    """(rowsᵀrows + diag(l2))⁻¹·rhs, of least norm. If wide, only the last l2 is zero."""
    if len(rows) >= len(l2):
        hessian = rows.T @ rows + np.diag(l2)
        return np.linalg.solve(hessian + 1e-13 * np.diag(np.diag(hessian) + 1e-30), rhs)
    last, rest = rows[:, -1], rows[:, :-1]
    mean = last @ rest / (last @ last)
    rest = (rest - np.outer(last, mean)) / np.sqrt(l2[:-1])
    right = (rhs[:-1] - mean * rhs[-1]) / np.sqrt(l2[:-1])
    Q, R = np.linalg.qr(rest.T)
    inside = np.linalg.solve(R @ R.T + np.eye(len(R)), right @ Q)
    step = (right - Q @ (right @ Q) + Q @ inside) / np.sqrt(l2[:-1])
    return np.append(step, rhs[-1] / (last @ last) - mean @ step)


def svm(problem):
    """The scores and the objective, at the end of the central path. The setting is `C`."""
    Z, queries, y, share, unit = scaled(problem)
    sign = 2 * _indicators(y, 2)[:, 1] - 1
    A, total = sign[:, None] * with_ones(Z), problem.setting * problem.weight.sum()
    penalty = np.append(1 / unit**2, 0) / total
    theta, pull = _central_path(A, share, penalty)
    shortfall = 1 - A @ theta
    inside = (shortfall > 0) & (shortfall > 1 - pull)
    on = ~inside & (-shortfall < pull)
    if on.any():
        # The rows on the margin stay there, and the rest of θ is free.
        theta = theta + np.linalg.lstsq(A[on], shortfall[on], rcond=DEPENDENT)[0]
        free = linalg.null_space(A[on], rcond=DEPENDENT)
    else:
        free = np.eye(len(theta))[:, :-1]
    gradient = penalty * theta - (share * inside) @ A
    exact = theta - free @ np.linalg.solve((free.T * penalty) @ free, gradient @ free)

    def objective(theta):
        return penalty @ theta**2 / 2 + share @ np.maximum(1 - A @ theta, 0)

    theta = exact if objective(exact) <= objective(theta) * (1 + 1e-9) else theta
    if not on.any():
        touching, below = sign - Z @ theta[:-1], (sign > 0) != inside
        theta[-1] = (touching[below].max() + touching[~below].min()) / 2
    return [with_ones(queries) @ theta, total * objective(theta)]


def _central_path(A, cost, penalty):
    """θ, and each multiplier over its cost, by primal-dual steps on the unreduced system."""
    theta, state = np.zeros(A.shape[1]), np.ones((4, len(A))) * [[0.5], [0.5], [1], [2]]
    for _ in range(300):
        pull, spare, excess, slack = state
        gap = cost @ (pull * excess + spare * slack)
        if gap < 1e-13 * (penalty @ theta**2 / 2 + cost @ slack):
            return theta, pull
        low, high = gap / 10 - pull * excess, gap / 10 - spare * slack
        gain = 1 / (slack / spare + excess / pull)
        push = low / pull - high / spare + 1 - A @ theta - slack + excess
        root = np.sqrt(cost * gain)
        # Least squares by QR, since the normal equations run out of digits.
        R = np.linalg.qr(
            np.vstack([root[:, None] * A, np.diag(penalty**0.5)]), mode="r"
        )
        rhs = (cost * (pull + gain * push)) @ A - penalty * theta
        step = linalg.cho_solve((R, False), rhs)
        change = gain * (push - A @ step)
        changes = np.array(
            [
                change,
                -change,
                (low - excess * change) / pull,
                (high + slack * change) / spare,
            ]
        )
        length = 0.95 / max((-changes / state).max(), 0.95)
        theta, state = theta + length * step, state + length * changes
    raise AssertionError("The interior point method did not finish.")


def perceptron(problem):
    """Rosenblatt's rule. A row of weight w comes up w times, the last perhaps in part."""
    Z, queries, y, _, _ = scaled(problem)
    A = (2 * _indicators(y, 2)[:, 1:] - 1) * with_ones(Z)
    theta = np.zeros(A.shape[1])
    for _ in range(1000):
        if (A @ theta > 0).all():
            return [with_ones(queries) @ theta]
        for row, weight in zip(A, problem.weight[problem.weight > 0], strict=True):
            while weight > 0 and row @ theta <= 0:
                theta, weight = theta + min(weight, 1) * row, weight - 1
    raise NoAnswer


def _class_moments(problem, X, y, share):
    Y = _indicators(y, 3) * share[:, None]
    priors = Y.sum(axis=0)
    means = Y.T @ X / priors[:, None]
    rows = np.sqrt(share * problem.weight.sum())[:, None] * (X - means[y])
    return priors, means, rows


def lda(shrunk, problem):
    """If `shrunk`, the setting is the shrinkage."""
    X, queries, y, share = centered(problem) if shrunk else scaled(problem)[:4]
    priors, means, rows = _class_moments(problem, X, y, share)
    _, d, Vt = np.linalg.svd(
        rows / np.sqrt(problem.weight.sum() - 3), full_matrices=False
    )
    if shrunk:
        ridge = problem.setting * (d**2).sum() / X.shape[1]
        gains = 1 / ((1 - problem.setting) * d**2 + ridge) - 1 / ridge
        coef = means / ridge + (means @ Vt.T * gains) @ Vt
    else:
        Vt, d = Vt[d > DEPENDENT * d[0]], d[d > DEPENDENT * d[0]]
        if np.abs(means - means @ Vt.T @ Vt).max() > 1e-6:
            raise NoAnswer
        coef = (means @ Vt.T / d**2) @ Vt
    scores = queries @ coef.T - (means * coef).sum(axis=1) / 2 + np.log(priors)
    return [_contrasts(scores)]


def rda(pooled, problem):
    """If `pooled`, the setting is the pooling."""
    Z, queries, y, share, _ = scaled(problem)
    priors, means, rows = _class_moments(problem, Z, y, share)
    n, pooling, scores = problem.weight.sum(), problem.setting * pooled, []
    for k, (prior, mean) in enumerate(zip(priors, means, strict=True)):
        own = rows[y == k] * np.sqrt(
            (1 - pooling) / (n * prior - 1) if n * prior > 1 else 0
        )
        root = np.vstack([own, rows * np.sqrt(pooling / (n - 3))])
        require_full_rank(root)
        R = np.linalg.qr(root, mode="r")
        white = linalg.solve_triangular(R, (queries - mean).T, trans=1)
        scores.append(
            np.log(prior / np.abs(np.diag(R)).prod()) - (white**2).sum(axis=0) / 2
        )
    return [_contrasts(np.transpose(scores))]


def indicator_regression(problem):
    Z, queries, y, share, _ = scaled(problem)
    root = np.sqrt(share)[:, None]
    coef = np.linalg.lstsq(root * with_ones(Z), root * np.eye(3)[y], rcond=DEPENDENT)[0]
    return [_contrasts(with_ones(queries) @ coef)]


def mixture(floor, problem):
    """The log density at the queries, by EM from the clusters in `y`."""
    Z, queries, y, share, unit = scaled(problem)
    return [
        _mixture_density(Z, queries, np.eye(2)[y], share, floor) - np.log(unit).sum()
    ]


def mixture_discriminant(floor, problem):
    """`mixture` for each of two classes, between which the rows alternate."""
    Z, queries, y, share, unit = scaled(problem)
    classes = np.flatnonzero(problem.weight) % 2
    densities = [
        _mixture_density(Z[own], queries, np.eye(2)[y[own]], share[own], floor)
        for own in (classes == 0, classes == 1)
    ]
    return [np.array(densities) - np.log(unit).sum()]


def _mixture_density(Z, queries, responsibility, share, floor):
    for _ in range(5000):
        rows, logs, held_open = np.vstack([Z, queries]), [], []
        for weight in responsibility.T * share:
            mean = weight @ Z / weight.sum()
            covariance = np.cov(Z.T, aweights=weight, bias=True) + floor * np.eye(
                len(mean)
            )
            density = stats.multivariate_normal.logpdf(rows, mean, covariance)
            logs.append(np.log(weight.sum() / share.sum()) + density)
            held_open.append(floor * np.trace(np.linalg.inv(covariance)))
        if max(held_open) > 0.5:
            raise NoAnswer
        joint, at_queries = np.split(np.transpose(logs), [len(Z)])
        before = responsibility
        responsibility = special.softmax(joint - np.divide(held_open, 2), axis=1)
        if np.abs(responsibility - before).max() < 1e-12:
            return special.logsumexp(at_queries, axis=1)
    raise AssertionError("EM did not finish.")
