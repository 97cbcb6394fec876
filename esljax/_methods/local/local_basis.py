"""Polynomials that are orthonormal under one window's weights.

Each is a coordinate times an earlier one, made orthogonal to all before it. Raw powers
are never formed, so any degree is stable, and a term that the window's rows cannot
tell from earlier ones comes out as zero.
"""

import itertools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..._contract.settings import size
from ..._numerics.floats import eps
from .windows import Window, row_sum

MOST_TERMS = 500
# Up to this many terms are written out, which is faster than a loop over them.
_UNROLLED = 2


class Terms(NamedTuple):
    """Polynomials of mean zero, at a window's rows and at its query."""

    values: Float[Array, "k c"]
    target: Float[Array, "k"]


def n_terms(p: int, degree: int) -> int:
    """The size of a polynomial in p columns, with its constant and cross terms."""
    return math.comb(p + degree, min(p, degree))


def checked_degree(degree: Any, p: int) -> int:
    degree = size("degree", degree, least=0, most=MOST_TERMS - 1)
    if n_terms(p, degree) > MOST_TERMS:
        raise ValueError(
            f"degree {degree} in {p} columns makes more than {MOST_TERMS} terms to fit "
            "at every query. Lower the degree, or use fewer columns."
        )
    return degree


def _recipe(p: int, degree: int) -> list[tuple[int, int]]:
    """Each term's column, and the earlier term that it multiplies; -1 is the constant."""
    index: dict[tuple[int, ...], int] = {(): -1}
    recipe: list[tuple[int, int]] = []
    for power in range(1, degree + 1):
        for term in itertools.combinations_with_replacement(range(p), power):
            index[term] = len(recipe)
            recipe.append((term[-1], index[term[:-1]]))
    return recipe


def _orthonormal(
    values: Float[Array, "c"], target: Array, earlier: list[Terms], share: Array
) -> Terms:
    removed = jnp.zeros_like(target)
    # Weights can span many orders of magnitude, and then one sweep is not enough.
    for _ in range(2):
        mean = row_sum(share * values)
        values, target, removed = values - mean, target - mean, removed + mean**2
        for block in earlier:
            coef = row_sum(block.values * (share * values))
            values = values - (coef[:, None] * block.values).sum(axis=0)
            target = target - (coef * block.target).sum()
            removed = removed + (coef**2).sum()
    left = row_sum(share * values * values)
    kept = left > eps(share) ** (4 / 3) * removed
    scale = jnp.where(kept, lax.rsqrt(jnp.where(kept, left, 1)), 0)
    return Terms((scale * values)[None], (scale * target)[None])


def local_terms(window: Window, degree: int) -> list[Terms]:
    """Blocks of terms that, with the constant, span the polynomials of this degree."""
    share, offsets, target = window.share, window.offsets, window.target
    recipe = _recipe(len(offsets), degree)
    if len(recipe) <= _UNROLLED:
        blocks: list[Terms] = []
        for column, parent in recipe:
            values, at = offsets[column], target[column]
            if parent >= 0:
                values = values * blocks[parent].values[0]
                at = at * blocks[parent].target[0]
            blocks.append(_orthonormal(values, at, blocks, share))
        return blocks

    def add_term(terms: Terms, step: Array) -> tuple[Terms, None]:
        index, column, parent = step
        values = offsets[column] * jnp.where(parent < 0, 1, terms.values[parent])
        at = target[column] * jnp.where(parent < 0, 1, terms.target[parent])
        new = _orthonormal(values, at, [terms], share)
        # A select, since under vmap an indexed update would be a slow scatter.
        here = jnp.arange(len(recipe)) == index
        return Terms(
            jnp.where(here[:, None], new.values, terms.values),
            jnp.where(here, new.target, terms.target),
        ), None

    blank = jnp.zeros_like(share, shape=(len(recipe), len(share)))
    steps = jnp.array([(index, *step) for index, step in enumerate(recipe)])
    return [lax.scan(add_term, Terms(blank, blank[:, 0]), steps)[0]]


def equivalent_weights(window: Window, degree: int) -> Float[Array, "c"]:
    """The l(x₀) for which the local least-squares fit at x₀ is l·y (ESL 6.8–6.9)."""
    reproducing = sum(
        (block.target[:, None] * block.values).sum(axis=0)
        for block in local_terms(window, degree)
    )
    return window.share * (1 + reproducing)
