"""Quadratic problems with an L1 term, by an active set (Osborne, Presnell and Turlach, 2000)."""

import numpy as np


def minimize(A, l1, l2, start, gradient):
    """Minimise a quadratic plus Σ l1·|b|, given its `gradient` at `start`.

    Its Hessian is AᵀA + diag(l2). The loop ends only on the conditions for a minimum.
    """
    b, signs = start.copy(), np.sign(start)
    slack = 1e-12 * (np.abs(gradient).max() + 1e-3)
    for _ in range(20_000):
        active = np.flatnonzero((signs != 0) | (l1 == 0))
        slope = (gradient + l1 * signs)[active]
        if np.abs(slope).max(initial=0) <= slack:
            excess = np.where(signs == 0, np.abs(gradient) - l1, 0)
            if excess.max() <= 10 * slack:
                return b
            # Under a ridge term the support can be large, so many enter at once.
            entering = np.argsort(-excess)[: 1 + l2.any() * len(active)]
            entering = entering[excess[entering] > 10 * slack]
            signs[entering] = -np.sign(gradient[entering])
            continue
        block = A[:, active]
        hessian = block.T @ block + np.diag(l2[active] + 1e-13)
        step = -np.linalg.solve(hessian, slope)
        crosses = (l1[active] > 0) & (signs[active] * (b[active] + step) < 0)
        reach = np.where(crosses, -b[active] / np.where(crosses, step, 1), 1)
        step *= reach.min()
        b[active] += step
        gradient = gradient + (block @ step) @ A
        gradient[active] += l2[active] * step
        leaving = active[crosses & (reach == reach.min())]
        b[leaving] = signs[leaving] = 0
    raise AssertionError("The active set method did not finish.")
