"""Solve along a sequence of penalties, each from a guess by the last two solutions.

This is pathwise optimisation (Friedman, Hastie and Tibshirani, 2010), with a linear
extrapolation. Between the knots of a lasso path, that guess is exact.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from ..._numerics.floats import divide
from ..._numerics.sharding import varying_alike
from ..solution import Solution

# A guess goes at most this many times as far as the move before it.
_FURTHEST_REACH = 2


def along_path(
    solve: Callable[[Any, Any, Any], tuple[Any, Solution]],
    start: tuple[Any, ...],
    places: Float[Array, "steps"],
    penalties: PyTree,
) -> Solution:
    """Stack the solutions of `solve(penalty, guess, last)`, which also gives its state.

    A state is a tuple that begins with the coefficients. It is taken to be linear in
    `places`, except that no coefficient is guessed to change sign.
    """

    def advance(known: Any, step: Any) -> tuple[Any, Solution]:
        ((last, here), (before, there)), (place, penalty) = known, step
        reach = jnp.clip(divide(place - here, here - there), 0, _FURTHEST_REACH)
        b, *rest = jax.tree.map(lambda a, z: a + reach * (a - z), last, before)
        guess = jnp.where(jnp.sign(b) == jnp.sign(last[0]), b, 0), *rest
        state, solution = solve(penalty, guess, last)
        return ((state, place), known[0]), solution

    start, places = varying_alike((start, places))
    first = start, places[0]
    return lax.scan(advance, (first, first), (places, penalties))[1]
