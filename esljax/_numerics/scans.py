"""Recurrences in few sequential steps, for a GPU, which launches kernels at every step."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from .floats import mask_rows

T = TypeVar("T")


def doubling_scan(combine: Callable[[T, T], T], items: T) -> T:
    """`lax.associative_scan` as a loop of log₂ n steps, so that `combine` compiles once."""
    n = len(jax.tree.leaves(items)[0])

    def double(items: T, span: Array) -> tuple[T, None]:
        earlier = jax.tree.map(lambda leaf: jnp.roll(leaf, span, axis=0), items)
        joined, exists = combine(earlier, items), jnp.arange(n) >= span
        return jax.tree.map(lambda *both: mask_rows(exists, *both), joined, items), None

    spans = 2 ** jnp.arange((n - 1).bit_length())
    return lax.scan(jax.checkpoint(double, prevent_cse=False), items, spans)[0]


def affine_scan(step: Callable[..., Array], width: int, *rows: PyTree) -> Array:
    """The states of `state = step(state, *row)` from zero, for a step that is affine."""
    zero = jnp.zeros(width, jax.tree.leaves(rows)[0].dtype)

    def as_matrix(*row: Array) -> tuple[Array, Array]:
        return jax.jacfwd(step)(zero, *row), step(zero, *row)

    def compose(
        first: tuple[Array, Array], second: tuple[Array, Array]
    ) -> tuple[Array, Array]:
        return second[0] @ first[0], second[0] @ first[1] + second[1]

    return doubling_scan(jax.vmap(compose), jax.vmap(as_matrix)(*rows))[1]
