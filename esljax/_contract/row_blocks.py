"""Large concrete data on a CPU, as a block of rows for each core.

XLA divides each kernel among the cores, which then wait for each other at every tile. Sums over
rows need no such waiting, so the host gives each core its own rows.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Float

from .._numerics.aligned import ALIGNED_ROWS
from .._numerics.threads import threads_for
from .._numerics.tiling import row_tile
from .compiling import is_plain
from .concrete import side_by_side
from .programs import Form, Plan, Task
from .run import are_good_weights
from .sample import Sample

T = TypeVar("T")


class RowBlocks(NamedTuple):
    """`share` holds weights that sum to one, and `n` their sum as given. X is not checked."""

    X: Float[np.ndarray, "n p"]
    share: Float[np.ndarray, "n"]
    n: Float[np.ndarray, ""]
    n_blocks: int

    @classmethod
    def of(cls, sample: Sample) -> "RowBlocks | None":
        """None unless the sample is tall, large and concrete, and its weights are good."""
        X, (n, p) = sample.X, sample.X.shape
        n_blocks = threads_for(n * p, n // max(p, ALIGNED_ROWS))
        plain = n_blocks > 1 and is_plain(jax.tree.leaves(sample.arrays))
        if not plain or row_tile(X) == n:
            return None
        weight = np.asarray(sample.weight_or_ones)
        with np.errstate(all="ignore"):
            total = np.asarray(weight.sum())
        if not (np.isfinite(total) and are_good_weights(weight, X.dtype)):
            return None
        return cls(np.asarray(X), weight / total, total, n_blocks)

    def map(self, function: Callable[..., T], *shared: Any) -> list[T]:
        """`function(rows, share, *shared)` for each block, compiled once."""
        step = len(self.X) // (self.n_blocks * ALIGNED_ROWS) * ALIGNED_ROWS
        last = (self.n_blocks - 1) * step
        size = len(self.X) - last

        def arguments(start: int) -> tuple[Any, ...]:
            # The blocks overlap, so that all have one shape. A row counts in the later one.
            share = self.share[start : start + size].copy()
            share[size if start == last else step :] = 0
            return self.X[start : start + size], share, *shared

        calls = [arguments(start) for start in range(0, last + 1, step)]
        task = Task(function, Plan(), (), jax.tree.structure(calls[0]))
        form = Form(levels=(), gram_bound=True, one_core=True)
        return side_by_side(task, form, [*map(jax.tree.leaves, calls)])
