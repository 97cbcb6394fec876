"""Places in a sorted array."""

import jax.numpy as jnp
from jaxtyping import Array, Int, Real

from .tiling import on_cpu


def searchsorted(
    ordered: Real[Array, "n"],
    values: Real[Array, "*m"],
    side: str = "left",
    few: bool = False,
) -> Int[Array, "*m"]:
    """`jnp.searchsorted`, unrolled on a GPU, which pays for each step of a loop.

    A `few` values are compared with every entry, which takes no loop to compile.
    """
    method = "compare_all" if few else "scan" if on_cpu() else "scan_unrolled"
    return jnp.searchsorted(ordered, values, side=side, method=method)
