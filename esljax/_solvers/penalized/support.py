"""Settle which coefficients of a lasso are zero, more finely than its solver can.

On correlated columns a violation of 1e-6, which is all that a float32 gradient shows,
can hide a large coefficient. But the error is mostly that of rounding the coefficients.
So this active set method (Osborne, Presnell and Turlach, 2000) starts from one accurate
gradient, and updates it by each step before that step is rounded.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.branches import batch_max
from ..._numerics.floats import divide, eps
from ..._numerics.linalg import (
    cholesky,
    damped_cholesky,
    rounding_level,
    smallest_eigenvalue,
    unit_diagonal,
    weakest_direction,
)
from .hessians import Columns, Dense, Hessian
from .support_steps import NEWTON_ACCURACY

_MAX_STEPS = 100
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

    The Hessian's own rounding amounts to a curvature of `resolution`.
    """

    b: Float[Array, "d"]
    finished: Bool[Array, ""]
    weakest: Float[Array, "d"]
    resolution: Float[Array, ""]

    def undecided(self, curvature: Array) -> Bool[Array, "..."]:
        """Whether rounding decides the solution, given the data's curvature along `weakest`.

        Exactly dependent columns are no failure: any split between them is a minimum.
        """
        weak = (curvature > _DEPENDENT * eps(curvature)) & (curvature < self.resolution)
        return weak | ~self.finished


class _State(NamedTuple):
    b: Float[Array, "d"]
    gradient: Float[Array, "d"]
    signs: Float[Array, "d"]
    # Consecutive full steps that left the support alone.
    quiet: Int[Array, ""]
    # Whether the last step left a gradient that it should have removed.
    stalled: Bool[Array, ""]
    n_steps: Int[Array, ""]


def settle(
    hessian: Hessian,
    b: Float[Array, "d"],
    gradient: Float[Array, "d"],
    l1: Float[Array, "d"],
    noise: Float[Array, "d"],
) -> Settled:
    """Finish from a near solution `b`, whose `gradient` is right to within `noise`."""
    if not isinstance(hessian, Columns):
        return _active_set(hessian, b, gradient, l1, noise)
    capacity, active = hessian.capacities[-1], (b != 0) | (l1 == 0)

    def on_block() -> Settled:
        nearness = jnp.where(active, jnp.inf, divide(jnp.abs(gradient), l1))
        _, index = lax.top_k(nearness, capacity)
        parts = (values[index] for values in (b, gradient, l1, noise))
        times = hessian.subset(index).times
        found = _active_set(hessian.block(index), *parts, exact_times=times)
        zeros = jnp.zeros_like(b)
        after = zeros.at[index].set(found.b, unique_indices=True)
        # The columns that were left out must still not enter, beyond any doubt from rounding.
        doubt = eps(b) * jnp.sqrt(hessian.diagonal * (after**2 @ hessian.diagonal))
        excess = jnp.abs(gradient + hessian.times(after - b)) - l1
        missed = (excess > doubt) | (l1 < doubt)
        return found._replace(
            b=after,
            finished=found.finished & ~missed.at[index].set(False).any(),
            weakest=zeros.at[index].set(found.weakest, unique_indices=True),
        )

    def on_all() -> Settled:
        found = _active_set(hessian.whole(), b, gradient, l1, noise)
        singular = hessian.is_singular((found.b != 0) & (hessian.ridge > 0))
        return found._replace(finished=found.finished & ~singular)

    return lax.cond(batch_max(active.sum() > capacity), on_all, on_block)


def _active_set(
    hessian: Hessian,
    b: Array,
    gradient: Array,
    l1: Array,
    noise: Array,
    *,
    exact_times: Callable[[Array], Array] | None = None,
) -> Settled:
    """Newton steps on the support, which columns enter and leave.

    On a support of dependent columns the loss has a flat direction, along which the penalty may
    fall until one leaves. Following it takes `exact_times`, a product that is free of the Gram
    matrix's rounding.
    """
    noise = noise + 2 * eps(b) * l1

    def advance(state: _State) -> _State:
        b, gradient, signs, quiet, _, n_steps = state
        active = (signs != 0) | (l1 == 0)
        step = -hessian.step(active, gradient + l1 * signs, NEWTON_ACCURACY)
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
        step, leaving = reach.min() * step, crosses & (reach <= reach.min())
        gradient = gradient + reach.min() * change
        slope = jnp.where(active, jnp.abs(gradient + l1 * signs), 0)
        # A copy of an active column shares its slope, and must not enter by that.
        entering = ~active & (jnp.abs(gradient) - l1 > noise + 2 * slope.max())
        entering &= ~crosses.any()
        settled = 1 + (slope <= noise).all().astype(quiet.dtype)
        changed = (leaving | entering).any() | (reach.min() > 1)
        unbalanced = (l1 > 0) & (slope > _CLEAR * noise + _MOST_UNBALANCED * l1)
        return _State(
            jnp.where(leaving, 0, b + step),
            gradient,
            jnp.where(entering, -jnp.sign(gradient), jnp.where(leaving, 0, signs)),
            jnp.where(changed, 0, quiet + settled),
            flat | unbalanced.any(),
            n_steps + 1,
        )

    zero = jnp.zeros_like(b[0], jnp.int32)
    last = lax.while_loop(
        lambda state: (state.quiet < 2) & (state.n_steps < _MAX_STEPS),
        advance,
        _State(b, gradient, jnp.sign(b), zero, zero != 0, zero),
    )
    weakest, resolution = jnp.zeros_like(b), jnp.zeros_like(b[0])
    if isinstance(hessian, Dense):
        unit, factor = unit_diagonal(hessian.matrix, (last.b != 0) | (l1 == 0))
        weakest = factor * weakest_direction(damped_cholesky(unit), factor > 0)
        resolution = 3 * (rounding_level(b) + eps(b) * jnp.linalg.norm(unit))
    return Settled(last.b, (last.quiet >= 2) & ~last.stalled, weakest, resolution)
