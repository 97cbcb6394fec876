"""Running sums down the rows, which start again wherever `segments` changes.

A segment's rows are adjacent. Blocks of rows are summed by one matrix product, and their
totals likewise, so the work is linear and no sum is long or taken by subtraction.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

_BLOCK = 16

Segments = Int[Array, "n"] | None


def running_sums(
    values: Float[Array, "n *k"], segments: Segments
) -> Float[Array, "n *k"]:
    return _along_rows(values, segments, False)


def remaining_sums(
    values: Float[Array, "n *k"], segments: Segments
) -> Float[Array, "n *k"]:
    """The same, up the rows."""
    return _along_rows(values, segments, True)


def earlier_sums(
    columns: Float[Array, "k n"], segments: Segments
) -> Float[Array, "k n"]:
    """For rows that run along the last axis, the sum of those before each."""
    return _sums(columns, segments, False, inclusive=False)


def _along_rows(values: Array, segments: Segments, upward: bool) -> Array:
    columns = values.reshape(len(values), -1).T
    return _sums(columns, segments, upward).T.reshape(values.shape)


def _sums(
    columns: Float[Array, "k n"],
    segments: Segments,
    upward: bool,
    inclusive: bool = True,
) -> Float[Array, "k n"]:
    k, n = columns.shape
    size = min(n, _BLOCK)
    extra = -n % size
    blocks = jnp.pad(columns, ((0, 0), (0, extra))).reshape(k, -1, size)
    lower = np.tri(size, k=0 if inclusive else -1, dtype=bool)
    counted = lower if upward else lower.T
    ids = None
    if segments is None:
        sums = blocks @ counted.astype(columns.dtype)
    else:
        ids = jnp.pad(segments, (0, extra), "edge").reshape(-1, size)
        alike = counted & (ids[:, :, None] == ids[:, None])
        sums = jnp.einsum("kbj,bji->kbi", blocks, alike.astype(columns.dtype))
    if n > size:
        # Each block hands on the sum at its `end` to its neighbour.
        end, givers = (0, slice(1, None)) if upward else (-1, slice(-1))
        end_ids = None if ids is None else ids[givers, end]
        room = (0, 1) if upward else (1, 0)
        given = sums[:, givers, end]
        given += 0 if inclusive else columns[:, size - 1 : n - 1 : size]
        ends = _sums(given, end_ids, upward)
        handed = jnp.pad(ends, ((0, 0), room))[..., None]
        if ids is not None and end_ids is not None:
            handed = jnp.where(ids == jnp.pad(end_ids, room)[:, None], handed, 0)
        # Fused into its readers, this would need a division to find each entry's block.
        sums = lax.optimization_barrier(sums + handed)
    return sums.reshape(k, -1)[:, :n]


def segment_totals(
    values: Float[Array, "n *k"], segments: Segments
) -> Float[Array, "n *k"]:
    """For each row, the sum over its segment."""
    return running_sums(values, segments) + (remaining_sums(values, segments) - values)


def segments_of(*keys: Array) -> Int[Array, "n"]:
    """A code for each run of rows in which all the keys stay the same."""
    changes = jnp.stack([key != jnp.roll(key, 1) for key in keys]).any(axis=0)
    return jnp.cumsum(changes, dtype=jnp.int32)
