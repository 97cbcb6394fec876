"""Additive models, kernel machines, components and clusters."""

import numpy as np
from scipy import interpolate, linalg, optimize, spatial

from . import NoAnswer, SeveralOptima, centered, require_full_rank, with_ones

_REACH = 25


def natural_splines(x, count):
    """The splines that are one at a knot and zero at the others, and their ∫f″·g″."""
    distinct = np.unique(x)
    knots = np.quantile(distinct, np.linspace(0, 1, min(count, len(distinct))))
    splines = interpolate.CubicSpline(knots, np.eye(len(knots)), bc_type="natural")

    def basis(at):
        inside = np.clip(at, knots[0], knots[-1])
        return splines(inside) + (at - inside)[:, None] * splines(inside, 1)

    # Two Gauss points to an interval are exact for a product of lines.
    h = np.diff(knots)
    points = knots[:-1] + h * (1 + np.array([[-1], [1]]) / 3**0.5) / 2
    root = splines(points.ravel(), 2) * np.sqrt(np.tile(h, 2) / 2)[:, None]
    return basis, root


def _mixed_model(X, queries, smooth, count):
    """The design at both, with the curves last and of unit penalty, and each column's term."""
    blocks, terms = [with_ones(np.vstack([X, queries]))], [-1] * (X.shape[1] + 1)
    for term, j in enumerate(smooth):
        basis, root = natural_splines(X[:, j], count)
        _, values, right = np.linalg.svd(root, full_matrices=False)
        blocks.append(
            basis(np.append(X[:, j], queries[:, j])) @ right[:-2].T / values[:-2]
        )
        terms += [term] * (len(values) - 2)
    return *np.split(np.hstack(blocks), [len(X)]), np.array(terms)


def additive(family, smooth, count, problem):
    """The linear predictor of a Gaussian or Poisson fit at the best of several REML optima."""
    X, queries, y, share = centered(problem)
    require_full_rank(with_ones(X / X.std(axis=0)))
    A, queries, terms = _mixed_model(
        X / X.std(axis=0), queries / X.std(axis=0), smooth, count
    )
    w, members = (
        share * problem.weight.sum(),
        1.0 * (terms == np.arange(len(smooth))[:, None]),
    )
    spare, counts = w.sum() - (terms < 0).sum(), family == "poisson"

    def fit(logs):
        # The curves' coefficients are in units of their prior spread.
        spread = np.exp(-logs @ members / 2)
        B, S, eta = A * spread, np.diag(terms >= 0), np.log1p(abs(y))
        for _ in range(12 if counts else 1):
            mean = np.exp(eta) if counts else np.ones(len(y))
            H = B.T * w * mean @ B
            factor = linalg.cho_factor(H + S)
            b = linalg.cho_solve(
                factor, w * (mean * eta + y - mean if counts else y) @ B
            )
            eta = B @ b
        inverse, ridge = linalg.cho_solve(factor, np.eye(len(b))), members @ b**2
        slope, volume = (
            -members @ (inverse * H).sum(axis=1),
            2 * np.log(factor[0].diagonal()).sum(),
        )
        if counts:
            value = 2 * w @ (mean - y * eta) + ridge.sum()
            moves = -B @ inverse @ (members * b).T
            slope += ridge + (w * mean * (B @ inverse * B).sum(axis=1)) @ moves
        else:
            squares = w @ (y - eta) ** 2 + ridge.sum()
            value, slope = spare * np.log(squares), slope + spare * ridge / squares
        return value + volume, slope, queries @ (spread * b)

    middle = np.log(members @ (w * (y.mean() if counts else 1) @ A**2))
    limits = list(zip(middle - _REACH, middle + _REACH, strict=True))
    tries = [
        optimize.minimize(lambda z: fit(z)[:2], middle - shift, jac=True, bounds=limits)
        for shift in (8, 4, 0)
    ]
    best = min(tries, key=lambda found: found.fun)
    fits = [fit(found.x)[2] for found in tries]
    if np.ptp(fits, axis=0).max() > 2e-3 * np.abs(fits).max():
        raise SeveralOptima
    logs = best.x
    for _ in range(40):
        slope = fit(logs)[1]
        hessian = np.array(
            [(fit(logs + step)[1] - slope) / 1e-6 for step in 1e-6 * np.eye(len(logs))]
        )
        free = (logs < middle + _REACH) | (slope > 0)
        step = np.zeros(len(logs))
        # Where the criterion is concave, Newton's own step would climb it.
        block = hessian[free][:, free]
        values, V = np.linalg.eigh((block + block.T) / 2)
        step[free] = -V @ (slope[free] @ V / abs(values))
        step = np.where(
            (step > 0.9) & (abs(slope) < 1e-3), 2 * _REACH, np.clip(step, -1, 1)
        )
        logs = np.minimum(logs + step, middle + _REACH)
        if abs(step).max() < 1e-11:
            break
    return [fit(logs)[2]]


def gaussian_kernel(A, B, bandwidth):
    return np.exp(
        -spatial.distance.cdist(A / bandwidth, B / bandwidth, "sqeuclidean") / 2
    )


def kernel_ridge(alpha, problem):
    """From the bordered system. The problem's setting is the bandwidth."""
    X, queries, y, _ = centered(problem)
    K, w = gaussian_kernel(X, X, problem.setting), problem.weight[problem.weight > 0]
    system = np.pad(K + np.diag(alpha / w), (0, 1), constant_values=1)
    system[-1, -1] = 0
    solution = np.linalg.solve(system, np.append(y, 0))
    return [with_ones(gaussian_kernel(queries, X, problem.setting)) @ solution]


def components(count, problem):
    """The variances, and the queries' projections on the span, where no sign is in question."""
    X, queries, _, share = centered(problem)
    _, values, right = np.linalg.svd(np.sqrt(share)[:, None] * X, full_matrices=False)
    n = problem.weight.sum()
    return [
        values[:count] ** 2 * n / (n - 1),
        queries @ right[:count].T @ right[:count],
    ]


def lloyd(count, problem):
    """The distances from the queries to the centres, which start at the first rows."""
    X, queries, _, share = centered(problem)
    centers = problem.X[:count] + (queries[0] - problem.queries[0])
    for _ in range(1000):
        labels = spatial.distance.cdist(X, centers).argmin(axis=1)
        members = share * (labels == np.arange(count)[:, None])
        if not members.any(axis=1).all():
            raise SeveralOptima
        before, centers = centers, members @ X / members.sum(axis=1, keepdims=True)
        if np.array_equal(before, centers):
            return [spatial.distance.cdist(queries, centers)]
    raise NoAnswer
