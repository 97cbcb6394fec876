"""Linear predictors at the queries, from other families, Cox models, quantiles and groups."""

import numpy as np
from scipy import optimize, special

from . import NoAnswer, require_full_rank, scaled, sparse, with_ones


def _newton(A, share, derivatives, theta):
    """`derivatives(eta)` gives each row's slope and a positive curvature."""
    for _ in range(2000):
        slope, curvature = derivatives(A @ theta)
        step = np.linalg.solve((A.T * share * curvature) @ A, (share * slope) @ A)
        theta = theta - step / max(np.abs(A @ step).max(), 1)
        if np.abs(step).max() < 1e-12:
            return theta
    raise NoAnswer


def _design(problem):
    Z, queries, y, share, _ = scaled(problem)
    require_full_rank(with_ones(Z))
    return with_ones(Z), with_ones(queries), y, share


def tweedie(problem):
    """With a power of 1.5."""
    A, queries, y, share = _design(problem)

    def derivatives(eta):
        root = np.exp(eta / 2)
        return root - y / root, (root + y / root) / 2

    return [queries @ _newton(A, share, derivatives, np.zeros(A.shape[1]))]


def probit(problem):
    A, queries, y, share = _design(problem)

    def derivatives(eta):
        lead = (2 * y - 1) * eta
        hazard = np.exp(-(lead**2) / 2 - special.log_ndtr(lead)) / np.sqrt(2 * np.pi)
        if lead.min() > 0:
            raise NoAnswer
        return (1 - 2 * y) * hazard, hazard * (hazard + lead)

    try:
        return [queries @ _newton(A, share, derivatives, np.zeros(A.shape[1]))]
    except np.linalg.LinAlgError:
        raise NoAnswer from None


def huber(problem):
    """The setting is `delta`. Reweighting finds the outliers, and one solve is then exact."""
    A, queries, y, share = _design(problem)
    weight, delta = share, problem.setting
    for _ in range(5000):
        residual = y - A @ np.linalg.solve((A.T * weight) @ A, (weight * y) @ A)
        weight, inside = (
            share * delta / np.maximum(abs(residual), delta),
            abs(residual) <= delta,
        )
        target = np.where(inside, y, delta * np.sign(residual))
        theta = np.linalg.lstsq((A.T * share * inside) @ A, (share * target) @ A)[0]
        if (
            np.abs((share * np.clip(y - A @ theta, -delta, delta)) @ A).max()
            < 1e-11 * delta
        ):
            return [queries @ theta]
    raise NoAnswer


def negative_binomial(problem):
    A, queries, y, share = _design(problem)
    start = np.append(np.zeros(A.shape[1] - 1), np.log(share @ y))

    def coefficients(theta):
        def derivatives(eta):
            mean = np.exp(eta)
            return theta * (mean - y) / (mean + theta), theta * mean * (y + theta) / (
                mean + theta
            ) ** 2

        return _newton(A, share, derivatives, start)

    def score(log_theta):
        theta = np.exp(log_theta)
        mean = np.exp(A @ coefficients(theta))
        gain = (
            special.digamma(y + theta) - special.digamma(theta) - np.log1p(mean / theta)
        )
        return share @ (gain + (mean - y) / (mean + theta))

    theta = (
        1e12 if score(10) > 0 else np.exp(optimize.brentq(score, -3, 10, xtol=1e-13))
    )
    return [queries @ coefficients(theta)]


def cox(l1_ratio, problem):
    """Breslow's partial likelihood. The setting is `alpha`."""
    Z, queries, y, share, unit = scaled(problem)
    if l1_ratio is None:
        require_full_rank(with_ones(Z))
    times = np.unique(y[y[:, 1] == 1, 0])
    at_risk, deaths = (
        y[:, 0] >= times[:, None],
        (y[:, 0] == times[:, None]) @ (share * y[:, 1]),
    )
    theta, path = np.zeros(len(unit)), []
    for alpha in np.ravel(problem.setting):
        l1 = (l1_ratio or 0) * alpha / unit
        for _ in range(200):
            chances = at_risk * share * np.exp(Z @ theta)
            chances /= chances.sum(axis=1, keepdims=True)
            expected, means = deaths @ chances, chances @ Z
            values, vectors = np.linalg.eigh(
                (Z.T * expected) @ Z - (means.T * deaths) @ means
            )
            root, gradient = (
                (vectors * np.sqrt(values.clip(0))).T,
                (expected - share * y[:, 1]) @ Z,
            )
            step = sparse.minimize(root, l1, 0 * l1, theta, gradient) - theta
            theta = theta + step / max(np.abs(Z @ step).max(), 1)
            if np.abs(Z @ step).max() < 1e-8:
                break
        else:
            raise NoAnswer
        path.append(queries @ theta)
    return [np.reshape(path, (*np.shape(problem.setting), -1))]


def partial_deviance(eta, y, weight):
    risk = (y[:, 0] >= y[:, :1]) @ (weight * np.exp(eta)).T
    # In a perfect fit, the events at each time hold all the risk that is left.
    tied = (y[:, 0] == y[:, :1]) @ (weight * y[:, 1])
    perfect = special.xlogy(weight * y[:, 1], tied).sum()
    logs = np.log(np.where(risk > 0, risk, 1))
    return 2 * ((weight * y[:, 1]) @ (logs - eta.T) - perfect)


def quantile(level, problem):
    """The least mean check loss, which is unique even where the solution is not."""
    Z, _, y, share, _ = scaled(problem)
    A, unit = with_ones(Z), y.std()
    bounds = np.outer(share * len(y), [level - 1, level])
    dual = optimize.linprog(
        (y.mean() - y) / unit,
        A_eq=A.T,
        b_eq=np.zeros(A.shape[1]),
        bounds=bounds,
        method="highs-ds",
    )
    return [np.array(-dual.fun * unit / len(y))]


def group_lasso(size, problem):
    """Each group is a ridge whose weight is found by Newton's method. The setting is `alpha`."""
    Z, queries, y, share, unit = scaled(problem)
    level, penalty = share @ y, problem.setting * np.sqrt(size)
    A, y = np.sqrt(share)[:, None] * Z * unit / penalty, np.sqrt(share) * (y - level)
    if len(A) > A.shape[1]:
        basis, A = np.linalg.qr(A)
        y = y @ basis
    scale = np.linalg.norm(y)
    A, y = A * scale, y / scale
    blocks = A.T.reshape(-1, size, len(A))

    def at(t):
        kernel = np.eye(len(A)) + (A * t.repeat(size)) @ A.T
        residual = np.linalg.solve(kernel, y)
        return y @ residual + t.sum(), blocks @ residual, kernel

    t = np.zeros(len(blocks))
    for _ in range(3000):
        value, products, kernel = at(t)
        slope = 1 - (products**2).sum(axis=1)
        free = t > 0
        if np.abs(slope[free]).max(initial=0) < 1e-9:
            if slope.min() > -1e-8:
                return [
                    level
                    + (queries * unit)
                    @ (t[:, None] * products).ravel()
                    * scale**2
                    / penalty
                ]
            free[slope.argmin()] = True
        images = np.einsum("gkn,gk->ng", blocks[free], products[free])
        hessian, step = 2 * images.T @ np.linalg.solve(kernel, images), np.zeros_like(t)
        step[free] = -np.linalg.solve(
            hessian + 1e-13 * np.diag(np.diag(hessian)), slope[free]
        )
        length = np.min(-t[step < 0] / step[step < 0], initial=1)
        while at(t + length * step)[0] > value * (1 + 1e-11):
            length /= 2
        t = np.where(t + length * step > 1e-12 * t, t + length * step, 0)
    raise AssertionError("The group lasso did not finish.")
