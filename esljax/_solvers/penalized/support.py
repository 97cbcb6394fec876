"""Settle which coefficients of a lasso are zero, more finely than its solver can.

On correlated columns a violation of 1e-6, which is all that a float32 gradient shows,
can hide a large coefficient. But the error is mostly that of rounding the coefficients.
So this active set method (Osborne, Presnell and Turlach, 2000) starts from one accurate
gradient, and updates it by each step before that step is rounded.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.branches import batch_max
from ..._numerics.floats import divide, eps
from ..._numerics.linalg import (
    rounding_level,
    smallest_eigenvalue,
    unit_diagonal,
    weakest_direction,
)
from ..._numerics.serial_lapack import cholesky
from .hessians import Columns, Dense, Hessian, has_faint_ridge
from .support_steps import NEWTON_ACCURACY

_MAX_STEPS, _MAX_ROUNDS = 100, 20
# With no smaller eigenvalue, coefficients are good to 1e-4 in float32 and 1e-9 in float64.
_WELL_CONDITIONED = {"float32": 0.01, "float64": 1e-6}
# Below this many roundings, a curvature is that of columns which are exactly dependent.
_DEPENDENT = 0.01
# A gradient is in no doubt at this many times its noise.
_CLEAR = 4
# A solution leaves no more than this share of a penalty unbalanced.
_MOST_UNBALANCED = 0.01


def is_correlated(hessian: Dense | Columns) -> Array | bool:
    """Whether some support could turn a small violation into a large error."""
    if isinstance(hessian, Columns):
        return True
    unit, _ = unit_diagonal(hessian.gram)
    least = _WELL_CONDITIONED[unit.dtype.name]
    return ~(smallest_eigenvalue(cholesky(unit)) > least)


def has_enough_ridge(hessian: Dense | Columns, l2: Float[Array, "steps p"]) -> Array:
    """Whether the penalty alone keeps every support well conditioned."""
    least = _WELL_CONDITIONED[l2.dtype.name]
    return (l2 >= least * (hessian.diagonal + l2)).all()


class Settled(NamedTuple):
    """`weakest` is the unit direction of least curvature on the support.

    The Hessian's own rounding amounts to a curvature of `resolution`. A `saturated` support has
    more distinct columns than the rows can tell apart.
    """

    b: Float[Array, "d"]
    finished: Bool[Array, ""]
    weakest: Float[Array, "d"]
    resolution: Float[Array, ""]
    saturated: Bool[Array, ""]

    def undecided(self, curvature: Array) -> Bool[Array, "..."]:
        """Whether rounding decides the solution, given the data's curvature along `weakest`.

        Exactly dependent columns are no failure: any split between them is a minimum. But a
        saturated support is dependent only because a near tie has kept a column from leaving.
        """
        tied = (curvature <= _DEPENDENT * eps(curvature)) & ~self.saturated
        return (~tied & (curvature < self.resolution)) | ~self.finished


class _State(NamedTuple):
    b: Float[Array, "d"]
    gradient: Float[Array, "d"]
    signs: Float[Array, "d"]
    # Consecutive full steps that left the support alone.
    quiet: Int[Array, ""]
    # Whether the last step left a gradient that it should have removed.
    stalled: Bool[Array, ""]
    n_steps: Int[Array, ""]
    # The sum of the steps, which keeps digits that `b` loses.
    move: Float[Array, "d"]
    # The last step's Cholesky factor, which is that of the final support.
    lower: Float[Array, "d d"] | None


def settle(
    hessian: Hessian,
    b: Float[Array, "d"],
    gradient: Float[Array, "d"],
    l1: Float[Array, "d"],
    noise: Float[Array, "d"],
    most_rank: Int[Array, ""],
) -> Settled:
    """Finish from a near solution `b`, whose `gradient` is right to within `noise`.

    `most_rank` is the rank that the loss's Hessian would have if its live rows were independent.
    """
    noise = noise + 2 * eps(b) * l1
    if not isinstance(hessian, Columns):
        return _active_set(hessian, b, gradient, l1, noise, most_rank)[0]

    def on_all() -> Settled:
        found, _ = _active_set(hessian.whole(), b, gradient, l1, noise, most_rank)
        singular = hessian.is_singular((found.b != 0) & (hessian.ridge > 0))
        return found._replace(finished=found.finished & ~singular)

    too_many = ((b != 0) | (l1 == 0)).sum() > hessian.capacities[-1]
    by_blocks = functools.partial(
        _by_blocks, hessian, b, gradient, l1, noise, most_rank
    )
    return lax.cond(batch_max(too_many), on_all, by_blocks)


class _Round(NamedTuple):
    found: Settled
    gradient: Float[Array, "d"]
    # Whether a column outside the block might enter.
    missed: Bool[Array, ""]
    n_rounds: Int[Array, ""]


def _by_blocks(
    hessian: Columns,
    b: Array,
    gradient: Array,
    l1: Array,
    noise: Array,
    most_rank: Array,
) -> Settled:
    """Settle the columns that are nearest to entering, until none of the others would."""
    zeros = jnp.zeros_like(b)

    def advance(last: _Round) -> _Round:
        b, gradient = last.found.b, last.gradient
        nearness = jnp.where(
            (b != 0) | (l1 == 0), jnp.inf, divide(jnp.abs(gradient), l1)
        )
        _, index = lax.top_k(nearness, hessian.capacities[-1])
        parts = b[index], gradient[index], l1[index], noise[index]
        block, times = hessian.block(index), hessian.subset(index).times
        found, move = _active_set(block, *parts, most_rank, exact_times=times)
        b, weakest, move = (
            zeros.at[index].set(values, unique_indices=True)
            for values in (found.b, found.weakest, move)
        )
        gradient += hessian.times(move)
        # Copies can fill a block, and then what the rounding of `b` would hide has to pass.
        hidden = jnp.minimum(_rounding(hessian, b), _MOST_UNBALANCED * l1)
        allowed = _CLEAR * noise + (found.b != 0).all() * hidden
        # A long move rounds the gradient, so that only a further round can clear a column.
        missed = jnp.abs(gradient) - l1 + _rounding(hessian, move) > allowed
        found = found._replace(b=b, weakest=weakest)
        return _Round(
            found, gradient, missed.at[index].set(False).any(), last.n_rounds + 1
        )

    count = jnp.zeros_like(b[0], jnp.int32)
    first = _Round(
        Settled(b, count == 0, zeros, zeros[0], count != 0), gradient, count == 0, count
    )
    last = lax.while_loop(
        lambda last: last.missed & last.found.finished & (last.n_rounds < _MAX_ROUNDS),
        advance,
        first,
    )
    return last.found._replace(finished=last.found.finished & ~last.missed)


def _rounding(hessian: Hessian, move: Float[Array, "d"]) -> Float[Array, "d"]:
    """What a product with the Hessian leaves in a gradient."""
    diagonal = hessian.diagonal
    return eps(move) * jnp.sqrt(diagonal * (move**2 @ diagonal))


def _n_distinct(unit: Float[Array, "d d"], keep: Bool[Array, "d"]) -> Int[Array, ""]:
    """How many kept columns are not a multiple of an earlier one, given their correlations."""
    first = lax.argmax(jnp.abs(unit) > 1 - rounding_level(unit), 1, jnp.int32)
    return (keep & (first == lax.iota(jnp.int32, len(unit)))).sum()


def _active_set(
    hessian: Hessian,
    b: Array,
    gradient: Array,
    l1: Array,
    noise: Array,
    most_rank: Array,
    *,
    exact_times: Callable[[Array], Array] | None = None,
) -> tuple[Settled, Float[Array, "d"]]:
    """Newton steps on the support, which columns enter and leave. Also gives their sum.

    On a support of dependent columns the loss has a flat direction, along which the penalty may
    fall until one leaves. Following it takes `exact_times`, a product that is free of the Gram
    matrix's rounding.
    """

    def advance(state: _State) -> _State:
        b, gradient, signs, quiet, _, n_steps, move, lower = state
        active = (signs != 0) | (l1 == 0)
        downhill = -(gradient + l1 * signs)
        if isinstance(hessian, Dense):
            step, lower = hessian.step_and_factor(active, downhill)
        else:
            step = hessian.step(active, downhill, NEWTON_ACCURACY)
        change = (exact_times or hessian.times)(step)
        terms = -gradient, -l1 * signs, change, noise * jnp.sign(step)
        gain, saving, rise, doubt = (jnp.stack(terms) * step).sum(axis=1)
        # To first order, the loss falls by `gain` and the penalty by `saving`. Unless damping
        # held the step back, their sum equals the second-order `rise`.
        fall = gain + saving
        flat = (rise < fall / 2) & (jnp.minimum(fall, saving) > _CLEAR * doubt)
        length: Array | int = 1
        if exact_times is not None:
            length = jnp.where(flat, fall / jnp.maximum(rise, eps(b) * fall), 1)
        crosses = (l1 > 0) & (signs * (b + length * step) < 0)
        reach = jnp.where(crosses, divide(-b, step), length)
        taken = reach.min()
        step, leaving = taken * step, crosses & (reach <= taken)
        gradient = gradient + taken * change
        slope = jnp.where(active, jnp.abs(gradient + l1 * signs), 0)
        # A copy of an active column shares its slope, and must not enter by that.
        entering = ~active & (jnp.abs(gradient) - l1 > noise + 2 * slope.max())
        entering &= ~crosses.any()
        settled = 1 + (slope <= noise).all().astype(quiet.dtype)
        changed = (leaving | entering).any() | (taken > 1)
        unbalanced = (l1 > 0) & (slope > _CLEAR * noise + _MOST_UNBALANCED * l1)
        return _State(
            jnp.where(leaving, 0, b + step),
            gradient,
            jnp.where(entering, -jnp.sign(gradient), jnp.where(leaving, 0, signs)),
            jnp.where(changed, 0, quiet + settled),
            flat | unbalanced.any(),
            n_steps + 1,
            move + step,
            lower,
        )

    zeros, zero = jnp.zeros_like(b), jnp.zeros_like(b[0], jnp.int32)
    never = zero != 0
    blank = jnp.zeros_like(b, shape=2 * b.shape) if isinstance(hessian, Dense) else None
    last = lax.while_loop(
        lambda state: (state.quiet < 2) & (state.n_steps < _MAX_STEPS),
        advance,
        _State(b, gradient, jnp.sign(b), zero, never, zero, zeros, blank),
    )
    finished = (last.quiet >= 2) & ~last.stalled
    if not isinstance(hessian, Dense):
        return Settled(last.b, finished, zeros, zeros[0], never), last.move
    assert last.lower is not None
    unit, factor = unit_diagonal(hessian.matrix, (last.signs != 0) | (l1 == 0))
    kept = factor > 0
    weakest = factor * weakest_direction(last.lower, kept)
    resolution = 3 * (rounding_level(b) + eps(b) * jnp.linalg.norm(unit))
    saturated = _n_distinct(unit, kept) > most_rank
    # Among more columns than rows, a penalty that is lost to rounding decides nothing.
    doubt = noise if exact_times else noise + _rounding(hessian, last.move)
    lost = (l1 > 0) & (l1 < _CLEAR / _MOST_UNBALANCED * doubt)
    finished &= (lost & has_faint_ridge(hessian)).sum() <= most_rank
    return Settled(last.b, finished, weakest, resolution, saturated), last.move
