"""One minus a leverage, where that is too near one for the subtraction to leave any digits.

A code for a missing value, such as 9999, gives its row such a leverage.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .floats import divide, eps
from .sums import long_dot


def is_near_one(share: Float[Array, "..."]) -> Bool[Array, "..."]:
    """Whether one minus it would lose a third of its digits."""
    return share > 1 - eps(share) ** (1 / 3)


def complement(
    rows: Float[Array, "n m"],
    solved: Float[Array, "n m"],
    penalty: Float[Array, "m"] | None = None,
) -> Float[Array, "n"]:
    """The diagonal of I − H, for H = rows·solvedᵀ and solved = rows·(rowsᵀrows + diag(penalty))⁻¹.

    With no penalty H² = H, so h(1 − h) is the sum of squares of the rest of h's column. Its
    error is the square of that in H. Leverages sum to at most m, so only m can be near one.
    """
    leverage = (rows * solved).sum(axis=1)
    _, top = lax.top_k(lax.stop_gradient(leverage), min(rows.shape))
    own, highest = solved[top], leverage[top]
    others = jnp.where(jnp.arange(len(rows))[:, None] == top, 0, rows @ own.T)
    squares = long_dot(jnp.ones_like(leverage), others**2)
    if penalty is not None:
        squares += own**2 @ penalty
    exact = jnp.where(highest > 0.5, divide(squares, highest), 1 - highest)
    return (1 - leverage).at[top].set(exact, unique_indices=True)
