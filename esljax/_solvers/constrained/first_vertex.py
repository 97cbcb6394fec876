"""A vertex at or near the minimum of the check loss, for the simplex method to start from.

An interior point method takes about twenty steps, however many rows there are (Portnoy and Koenker,
1997). The rows nearest its fit make a basis.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.centering import typical_size
from ..._numerics.floats import divide, eps, finite
from ..._numerics.sharding import varying_alike
from ..._numerics.sums import frozen_times_column
from .interior_point import InteriorPoint, Products

# By a float's bytes: the interior point's tolerance, and the relative residual of a tie.
_TOL, _TIED = {4: 1e-4, 8: 1e-7}, {4: 4e-6, 8: 1e-6}
_MOST_STEPS = 100
# So few ties for each column cost the simplex method only a few steps.
_FEW_TIES = 3
# A residual that no perturbation of the ties will bring to zero.
_FAR = 10
# Outliers can leave the interior point far off. Subtracting a longer θ would cost y its digits.
_LONGEST_SHIFT = 30


class _Round(NamedTuple):
    target: Float[Array, "n"]
    residual: Float[Array, "n"]
    basis: Int[Array, "q"]
    n_left: Int[Array, ""]


def near_minimum(
    A: Float[Array, "n q"],
    y: Float[Array, "n"],
    above: Float[Array, "n"],
    below: Float[Array, "n"],
    noise: Float[Array, "n"],
) -> tuple[Float[Array, "n"], Int[Array, "q"]]:
    """The residuals of a `CheckLoss` near its minimum, or else `y`, and a basis there.

    If many rows lie on that fit, their residuals are exactly zero, and a second round places
    them by `noise`.
    """
    cost, squares = above + below, (A**2).sum(axis=1)
    # With unequal costs the interior point takes many short steps, so the rows are scaled instead.
    scale, equal = cost / cost.max(), (cost > 0).astype(y.dtype) / len(y)
    rows, zeros = Products.of(A * scale[:, None]), jnp.zeros_like(A[0])
    tol = jnp.asarray(_TOL[y.dtype.itemsize], y.dtype)

    def advance(last: _Round) -> _Round:
        unit = jnp.abs(scale * last.target).mean()
        target, tilt = divide(scale * last.target, unit), divide(below, cost)
        problem = InteriorPoint(rows, equal, zeros, target, tilt)
        theta = finite(unit * problem.solve(zeros, tol, _MOST_STEPS).theta)
        residual = last.target - A @ theta
        # A row that costs nothing is taken only if no other will do.
        distance = finite(scale * jnp.abs(residual))
        distance = jnp.where(cost > 0, distance, jnp.finfo(y.dtype).max)
        typical, length = typical_size(last.target), jnp.linalg.norm(theta)
        size = jnp.abs(last.target) + jnp.sqrt(squares) * (length + typical)
        tied = _tied(residual, size, cost > 0, len(theta))
        usable = (last.n_left == 2) & (length <= _LONGEST_SHIFT * typical)
        return _Round(
            jnp.where(tied, noise, _FAR * jnp.sign(residual)),
            jnp.where(usable, jnp.where(tied, 0, residual), last.residual),
            _nearest_independent(A, squares, distance),
            jnp.where(tied.any(), last.n_left - 1, 0),
        )

    first = varying_alike(_Round(y, y, zeros.astype(jnp.int32), jnp.int32(2)))
    return lax.while_loop(lambda last: last.n_left > 0, advance, first)[1:3]


def _tied(residual: Array, size: Array, live: Array, q: int) -> Bool[Array, "n"]:
    """The rows on the fit, if they are many, and are not merely the nearest of a crowd."""
    on, near = (
        jnp.abs(residual) <= k * _TIED[size.dtype.itemsize] * size for k in (1, 10)
    )
    count = (on & live).sum()
    return on & (count > _FEW_TIES * q) & (2 * count > (near & live).sum())


def _nearest_independent(
    A: Float[Array, "n q"], squares: Float[Array, "n"], distance: Float[Array, "n"]
) -> Int[Array, "q"]:
    """By Gram-Schmidt on the rows, in order of `distance`, passing over those that add little."""
    q = A.shape[1]
    # Some row of the identity always has 1/q of its square left.
    least = squares * min(3 * eps(A) ** 0.5, 0.5 / q)

    def add_row(state: tuple[Array, Array], k: Array) -> tuple[Any, Array]:
        axes, left = state
        row = lax.argmin(jnp.where(left > least, distance, jnp.inf), 0, jnp.int32)
        new = A[row] - (axes @ A[row]) @ axes
        new -= (axes @ new) @ axes
        new /= jnp.linalg.norm(new)
        return (axes.at[k].set(new), left - frozen_times_column(A, new) ** 2), row

    first = varying_alike((jnp.zeros_like(A[:q]), squares))
    return lax.scan(add_row, first, jnp.arange(q))[1]
