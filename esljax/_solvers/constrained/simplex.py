"""Minimise a convex quadratic form over weights that are non-negative and sum to one.

The method is the active set one of Lawson and Hanson (1974), for non-negative least squares.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.derivatives import implicit_on_support
from ..._numerics.floats import diagonal_of, divide, eps
from ..._numerics.linalg import pseudo_solve

_STEPS_PER_WEIGHT = 10


class _State(NamedTuple):
    point: Float[Array, "m"]
    support: Bool[Array, "m"]
    done: Bool[Array, ""]
    n_iter: Int[Array, ""]


def least_on_simplex(
    gram: Float[Array, "m m"], allowed: Bool[Array, "m"]
) -> tuple[Float[Array, "m"], Bool[Array, ""]]:
    """The minimiser of wᵀGw with zeros where not allowed, and whether it was reached.

    It is proportional to the v ≥ 0 that minimises vᵀGv + (Σv − 1)². The support is
    held fixed in derivatives.
    """
    sizes = lax.stop_gradient(diagonal_of(gram))
    unit = jnp.min(sizes, where=allowed & (sizes > 0), initial=jnp.inf)
    matrix = gram / jnp.where(jnp.isfinite(unit), unit, 1) + 1
    frozen = lax.stop_gradient(matrix)
    last = _active_set(frozen, allowed)
    support = last.point > 0
    inverse = functools.partial(pseudo_solve, frozen, support)
    point = implicit_on_support(
        last.point, support, lambda v: matrix @ (support * v) - 1, inverse
    )
    return divide(point, point.sum()), last.done


def _active_set(matrix: Float[Array, "m m"], allowed: Bool[Array, "m"]) -> _State:
    ones, places = jnp.ones_like(matrix[0]), jnp.arange(len(matrix))

    def advance(state: _State) -> _State:
        goal = pseudo_solve(matrix, state.support, ones)
        blocked = state.support & (goal <= 0)
        room = jnp.where(blocked, divide(state.point, state.point - goal), 1)
        point = state.point + room.min() * (goal - state.point)
        point = jnp.where(blocked & (room <= room.min()), 0, jnp.maximum(point, 0))
        descent = 1 - matrix @ point
        rounding = 4 * eps(point) * (1 + jnp.abs(matrix) @ point)
        wanted = allowed & ~state.support & (descent > rounding) & ~blocked.any()
        best = jnp.where(wanted, descent / jnp.sqrt(diagonal_of(matrix)), -1).argmax()
        # A weight that cannot leave zero came in by rounding alone.
        done = jnp.where(blocked.any(), room.min() == 0, ~wanted.any())
        return _State(
            point, (point > 0) | (wanted & (places == best)), done, state.n_iter + 1
        )

    def unfinished(state: _State) -> Array:
        return ~state.done & (state.n_iter < _STEPS_PER_WEIGHT * len(matrix))

    none = jnp.zeros_like(ones, bool)
    first = _State(0 * ones, none, none[0], none[0].astype(jnp.int32))
    return lax.while_loop(unfinished, advance, first)
