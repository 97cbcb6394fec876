"""Grids of penalties: the user's, or a default one that starts where all is zero."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .data import Data
from .linalg import divide, eps
from .settings import Setting, bounded, nonnegative, size

T = TypeVar("T")

# Pure ridge zeroes nothing, so its grid starts where this much L1 would (as in glmnet).
_LEAST_L1_RATIO = 1e-3


def penalty_grid(
    alphas: Any, n_alphas: int, alpha_min_ratio: Any
) -> tuple[Setting | None, Setting | None, int]:
    """Check the three arguments that describe a grid."""
    given = None if alphas is None else nonnegative("alphas", alphas, [(None,)])
    ratio = None
    if alpha_min_ratio is not None:
        ratio = bounded(
            "alpha_min_ratio", alpha_min_ratio, low=0, high=1, open_below=True
        )
    return given, ratio, size("n_alphas", n_alphas)


def grid_ratio(ratio: Array | None, data: Data) -> Float[Array, ""]:
    """The last penalty over the first. A wide fit interpolates sooner, so it stops sooner."""
    if ratio is not None:
        return ratio
    return jnp.where(data.X.shape[1] > data.n, 1e-2, 1e-3).astype(data.n.dtype)


def sparse_grid(
    gradient: Float[Array, "... p"],
    factor: Float[Array, "p"],
    l1_ratio: Array,
    ratio: Array,
    n_alphas: int,
) -> Float[Array, "steps"]:
    """Log-spaced penalties down from the least that zeroes every penalised coefficient."""
    largest = divide(jnp.abs(gradient), factor).max() / jnp.maximum(
        l1_ratio, _LEAST_L1_RATIO
    )
    # The margin keeps rounding from letting the first column in.
    largest = jnp.where(largest > 0, largest, 1) * (1 + 64 * eps(gradient))
    return largest * ratio ** jnp.linspace(0, 1, n_alphas, dtype=gradient.dtype)


def from_largest(
    solve: Callable[[Float[Array, "steps"]], T], alphas: Float[Array, "steps"]
) -> T:
    """Solve in decreasing order, for warm starts, and return in the order given."""
    order = jnp.argsort(-alphas)
    return jax.tree.map(lambda leaf: leaf[jnp.argsort(order)], solve(alphas[order]))
