"""Features whose products approximate a kernel, from its values at a few rows.

This is the Nyström method (Williams and Seeger, 2001). A fit on the features is the best among
the sums of the kernel at those rows. The features are formed a tile at a time, and never kept.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ..._contract.data import Data
from ..._contract.sample import Sample
from ..._contract.settings import size
from ..._numerics.binary_search import searchsorted
from ..._numerics.floats import diagonal_of, with_live_stand_in
from ..._numerics.linalg import damped_cholesky, inverse_root, unit_diagonal
from ..._numerics.sums import GRAM_ROWS, LONGEST_SUM
from .kernel import Kernel, query_tile

# An exact fit holds a few matrices with an entry for each pair of rows: 3 GB each in float64.
MOST_EXACT_ROWS, _MOST_CENTERS = 20_000, 5000
_GOLDEN = (math.sqrt(5) - 1) / 2
# The kernel's diagonal is raised by this many times what its factorisation needs.
_MARGIN = 2


def checked_centers(n_centers: Any, sample: Sample) -> int | None:
    """None asks for the exact fit."""
    n = len(sample.X)
    if n_centers is not None:
        return min(size("n_centers", n_centers, most=_MOST_CENTERS), n)
    if n > MOST_EXACT_ROWS:
        raise ValueError(
            f"An exact kernel machine takes at most {MOST_EXACT_ROWS:,} rows, and X has {n:,}. "
            "Pass n_centers, such as 1000, for an approximation whose memory does not grow "
            "with the square of the rows."
        )
    return None


class Features(NamedTuple):
    """`kernel(x, centers) @ whitening`, for rows that are measured from the kernel's origin."""

    kernel: Kernel
    centers: Float[Array, "r p"]
    whitening: Float[Array, "r r"]

    @classmethod
    def of(cls, kernel: Kernel, data: Data, count: int) -> "Features":
        """With a centre from each of `count` stretches of the rows that have equal weight."""
        # The place within a stretch varies, or rows that come in a cycle would all be alike.
        places = np.arange(count) + 0.25 + np.arange(1, count + 1) * _GOLDEN % 1 / 2
        running = jnp.cumsum(lax.stop_gradient(data.share))
        chosen = searchsorted(running, jnp.asarray(places / count, running.dtype))
        rows = with_live_stand_in(kernel.training_rows(data), data.weight)
        centers = rows.at[chosen].get(mode="clip")
        unit, factor = unit_diagonal(kernel(centers, centers))
        damping = diagonal_of(damped_cholesky(lax.stop_gradient(unit)))[0] ** 2 - 1
        damped = unit + _MARGIN * damping * jnp.eye(count, dtype=unit.dtype)
        return cls(kernel, centers, factor[:, None] * inverse_root(damped))

    @property
    def tile(self) -> int:
        return min(max(query_tile(self.centers), GRAM_ROWS), LONGEST_SUM)

    def __call__(self, rows: Float[Array, "m p"]) -> Float[Array, "m r"]:
        return self.kernel(rows, self.centers) @ self.whitening
