"""The quick route to the minimum of a smooth `RowLoss`: full Newton steps (ESL 4.26).

Most fits need no line search, damping or test for separation, which are most of what
`proximal_newton` has to compile. This takes the same steps, and stops by the same rule. A
point at which it stops is a minimum, however it was reached.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._contract.status import ok_status
from ..._numerics.floats import fill, mask_rows
from ..._numerics.inverses import frozen_inverse_root
from ..._numerics.linalg import rounding_level, unit_diagonal
from ..._numerics.newton_products import Layouts, score_change
from ..._numerics.sharding import varying_alike
from ..solution import Solution
from .hessians import Dense
from .proximal_newton import is_moving
from .row_loss import RowLoss, Scores, Theta

# An ordinary fit takes fewer steps. In this many, scores that grow for ever still show it.
_MOST_STEPS = 12
# The least eigenvalue of the Hessian must be this many times its rounding.
_MARGIN = 100
# Above this decrement, too few residuals may be small for a robust loss's Hessian to be of use.
_FAR = 0.3


class Start(NamedTuple):
    """`scores` are those of `theta`, if they are known.

    With a `guess`, the first step takes the loss's derivatives at those scores.
    """

    theta: Theta
    scores: Scores | None = None
    guess: Scores | None = None


class _State(NamedTuple):
    theta: Theta
    # With the rows last, XLA vectorises a batch's exponentials.
    scores: Float[Array, "K n"]
    n_iter: Int[Array, ""]
    # The largest gradient, the decrement, whether the scores still move, and the condition.
    measures: Float[Array, "4"]


def full_newton(
    loss: RowLoss, start: Start, tol: Array, max_iter: Array | int
) -> tuple[Solution, Bool[Array, ""], Scores]:
    """Also gives whether the solution can be relied on, and its scores.

    The Hessian must be dense.
    """
    movable, design = loss.movable.ravel(), Layouts.of(loss.A)
    theta, scores, guess = start
    own = loss.scores(theta) if scores is None else scores
    first_gap = None if guess is None else guess - own

    def advance(state: _State) -> _State:
        theta, scores, n_iter, measures = state
        gap = None if first_gap is None else mask_rows(n_iter == 0, first_gap)
        far = measures[1] > _FAR
        gradient, hessian = loss.newton_system(theta, scores.T, design, gap, far)
        assert isinstance(hessian, Dense)
        unit, factor = unit_diagonal(hessian.matrix, movable)
        root = frozen_inverse_root(unit)
        whitened = (factor * gradient.ravel()) @ root
        step = -(factor * (root @ whitened)).reshape(theta.shape)
        step -= loss.gauge(theta + step)
        if loss.family._is_robust:
            # Outliers may drag the first steps far, and their rounding must not stay behind.
            after = loss.scores(theta + step).T
            move = after - scores
        else:
            move = score_change(design, step) - (0 if gap is None else gap.T)
            after = scores + move
        # A column without curvature is left out of the step, and must not pass for solved.
        inflation = fill(root**2, movable & (factor == 0), jnp.inf).sum()
        steepest, decrement = jnp.abs(gradient).max(), jnp.linalg.norm(whitened)
        moving = is_moving(move, scores, tol)
        measures = jnp.stack([steepest, decrement, moving, inflation])
        return _State(theta + step, after, n_iter + 1, measures)

    def converged(state: _State) -> Array:
        return (state.measures[:2] <= tol).all() & (state.measures[2] == 0)

    unknown = jnp.full(4, jnp.inf, theta.dtype)
    last = lax.while_loop(
        lambda state: (
            ~converged(state) & (state.n_iter < jnp.minimum(max_iter, _MOST_STEPS))
        ),
        advance,
        varying_alike(
            _State(theta, (own if guess is None else guess).T, jnp.int32(0), unknown)
        ),
    )
    residual, inflation = last.measures[:2].max(), last.measures[3]
    reliable = converged(last) & (
        _MARGIN * rounding_level(movable * tol) * inflation < 1
    )
    return (
        Solution(last.theta, last.n_iter, residual, ok_status()),
        reliable,
        last.scores.T,
    )
