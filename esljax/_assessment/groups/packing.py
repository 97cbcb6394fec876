"""The rows of groups of uneven size, laid out as a few rectangular batches."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..._contract.compiling import program
from ..._numerics.aligned import ALIGNED_ROWS

# From this size, groups are padded so that XLA reads any part of their batch with no copy.
_LEAST_ALIGNED = 16 * ALIGNED_ROWS


class Pack(NamedTuple):
    """Some `groups`, each of `counts` rows, which lie in `order` from its place in `starts`.

    A group is padded to `size` by repeating its last row.
    """

    groups: Int[np.ndarray, "G"]
    starts: Int[np.ndarray, "G"]
    counts: Int[np.ndarray, "G"]
    order: Int[np.ndarray, "n"]
    size: int

    @property
    def real(self) -> Bool[np.ndarray, "G size"]:
        return np.arange(self.size) < self.counts[:, None]

    @property
    def rows(self) -> Int[np.ndarray, "G size"]:
        return self.order[_places(self.starts, self.counts, np.arange(self.size))]

    def take(
        self, arrays: PyTree, weight: Any = None
    ) -> tuple[PyTree, Float[Array, "G size"] | None]:
        """The rows of each group, and any weights, which are zero in the padding.

        A scalar weight stands for that of every row.
        """
        layout = self.starts, self.counts, self.order
        return _gathered(arrays, weight, *layout, size=self.size)


def _places(starts: Any, counts: Any, steps: Any) -> Any:
    return starts[:, None] + steps.clip(max=counts[:, None] - 1)


@program(light=False)
def _gathered(
    arrays: PyTree,
    weight: Float[Array, "*n"] | None,
    starts: Int[Array, "G"],
    counts: Int[Array, "G"],
    order: Int[Array, "n"],
    *,
    size: int,
) -> tuple[PyTree, Float[Array, "G size"] | None]:
    def take(index: Array, values: Array) -> Array:
        return values.at[index].get(mode="promise_in_bounds")

    steps = jnp.arange(size, dtype=counts.dtype)
    rows = take(_places(starts, counts, steps), order)
    if weight is not None:
        own = take(rows, weight) if weight.ndim else weight
        weight = jnp.where(steps < counts[:, None], own, 0)
    return jax.tree.map(functools.partial(take, rows), arrays), weight


def packs(codes: Int[np.ndarray, "n"]) -> Iterator[Pack]:
    """For the groups that have rows. A row with a negative code is in none.

    Each pack takes the largest groups that are left, for as long as padding at most doubles
    its rows. So the size more than halves from one pack to the next, and few are compiled.
    """
    sizes = np.bincount(codes[codes >= 0])
    # NumPy sorts narrow integers in linear time.
    narrow = codes.astype(np.min_scalar_type(-len(sizes) - 1))
    order = np.argsort(narrow, stable=True)
    order = order.astype(np.promote_types(np.int32, np.min_scalar_type(-len(codes))))
    starts = np.count_nonzero(codes < 0) + sizes.cumsum() - sizes
    left = np.argsort(-sizes, stable=True)[: np.count_nonzero(sizes)]
    while len(left):
        size = int(sizes[left[0]])
        size += -size % ALIGNED_ROWS * (size >= _LEAST_ALIGNED)
        fits = size * np.arange(1, len(left) + 1) <= 2 * sizes[left].cumsum()
        groups, left = np.split(left, [np.count_nonzero(fits)])
        yield Pack(groups, starts[groups], sizes[groups], order, size)
