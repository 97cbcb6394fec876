"""The quick route to a small lasso: block principal pivoting (Kim and Park, 2010).

Given the signs, the solution is that of a linear system. So guess them, solve, and mend
those that are wrong. This is exact, and has far less to compile than `proximal`, but it
needs a Hessian that is well conditioned.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.floats import eps
from ..._numerics.linalg import unit_diagonal
from ..._numerics.serial_lapack import cholesky
from ..._objective.penalty import ScaledPenalty
from .hessians import Dense
from .quadratic_problem import Iterate

# Mending every sign at once can cycle, so later pivots mend one each.
_BLOCK_PIVOTS, MOST_PIVOTS = 10, 100
# A column enters if its gradient passes the penalty by this many roundings.
_SLACK = 4


class _State(NamedTuple):
    signs: Float[Array, "p"]
    b: Float[Array, "p"]
    gradient: Float[Array, "p"]
    n_iter: Int[Array, ""]
    wrong: Bool[Array, "p"]


def by_pivoting(
    hessian: Dense,
    linear: Float[Array, "p"],
    penalties: ScaledPenalty,
    start: Float[Array, "p"],
) -> Iterate:
    """The stacked minima of ½·bᵀHb − linearᵀb + penalty, for weights that are (steps, p).

    A step that takes `MOST_PIVOTS` has failed.
    """
    columns = jnp.arange(len(linear))

    def solve(signs: Array, penalty: ScaledPenalty) -> tuple[Array, Iterate]:
        l1, matrix = penalty.l1, hessian.plus_diagonal(penalty.l2).matrix

        def pivot(state: _State) -> _State:
            signs = state.signs
            unit, factor = unit_diagonal(matrix, (signs != 0) | (l1 == 0))
            rhs = factor * (linear - l1 * signs)
            b = factor * cho_solve((cholesky(unit), True), rhs)
            gradient = (matrix * b).sum(axis=1) - linear
            enters = jnp.abs(gradient) - l1 > _SLACK * eps(b)
            wrong = (l1 > 0) & jnp.where(signs == 0, enters, signs * b <= 0)
            last = columns == jnp.where(wrong, columns, 0).max()
            mended = wrong & ((state.n_iter < _BLOCK_PIVOTS) | last)
            other = jnp.where(signs == 0, -jnp.sign(gradient), 0)
            signs = jnp.where(mended, other, signs)
            return _State(signs, b, gradient, state.n_iter + 1, wrong)

        end = lax.while_loop(
            lambda state: state.wrong.any() & (state.n_iter < MOST_PIVOTS),
            pivot,
            _State(signs, signs, signs, jnp.int32(0), jnp.ones_like(signs, bool)),
        )
        return end.signs, Iterate(end.b, end.gradient, end.n_iter)

    return lax.scan(solve, jnp.sign(start), penalties)[1]
