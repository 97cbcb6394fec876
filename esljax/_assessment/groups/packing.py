"""The rows of groups of uneven size, laid out as a few rectangular batches."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Int, PyTree

from ..._contract.compiling import program


class Pack(NamedTuple):
    """Some `groups`, with the `rows` of each. Where those are not `real`, they repeat its last."""

    groups: Int[np.ndarray, "G"]
    rows: Int[np.ndarray, "G size"]
    real: Bool[np.ndarray, "G size"]

    def take(self, arrays: PyTree) -> PyTree:
        return _gathered(arrays, self.rows)


@program(light=False)
def _gathered(arrays: PyTree, rows: Int[Array, "G size"]) -> PyTree:
    return jax.tree.map(
        lambda values: values.at[rows].get(mode="promise_in_bounds"), arrays
    )


def packs(codes: Int[np.ndarray, "n"]) -> Iterator[Pack]:
    """For the groups that have rows. A row with a negative code is in none.

    Each pack takes the largest groups that are left, for as long as padding at most doubles
    its rows. So the size more than halves from one pack to the next, and few are compiled.
    """
    sizes = np.bincount(codes[codes >= 0])
    # NumPy sorts narrow integers in linear time.
    narrow = codes.astype(np.min_scalar_type(-len(sizes) - 1))
    by_group = np.argsort(narrow, stable=True)[np.count_nonzero(codes < 0) :]
    starts = sizes.cumsum() - sizes
    left = np.argsort(-sizes, stable=True)[: np.count_nonzero(sizes)]
    while len(left):
        size = sizes[left[0]]
        fits = size * np.arange(1, len(left) + 1) <= 2 * sizes[left].cumsum()
        groups, left = np.split(left, [np.count_nonzero(fits)])
        places, own = np.arange(size), sizes[groups, None]
        rows = by_group[starts[groups, None] + np.minimum(places, own - 1)]
        yield Pack(groups, rows, places < own)
