"""The diagonal of the Jacobian of fitted values in something that each row has."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._contract.batching import batched

# The work grows as the square of this.
MOST_ENTRIES = 50_000


def require_affordable(entries: int, remedy: str) -> None:
    if entries > MOST_ENTRIES:
        raise ValueError(
            f"This takes a derivative for each of {entries:,} values, and the limit is "
            f"{MOST_ENTRIES:,}. {remedy}"
        )


def along_each_entry(
    function: Callable[[Array, Array], Any], like: Array, batch_size: int | None
) -> Any:
    """`function(entry, direction)` for each entry of `like` and its unit direction."""

    def one(entry: Array) -> Any:
        unit = (jnp.arange(like.size) == entry).reshape(like.shape)
        return function(entry, jnp.zeros_like(like) + unit)

    return batched(one, 0, batch_size)(np.arange(like.size))
