"""Running sums down the rows, which start again wherever `segments` changes.

A segment's rows are adjacent. Blocks of rows are summed by one matrix product, and their
totals likewise, so the work is linear and no sum is long or taken by subtraction.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

_BLOCK = 16

Segments = Int[Array, "n"] | None


def running_sums(
    values: Float[Array, "n *k"], segments: Segments
) -> Float[Array, "n *k"]:
    n, size = len(values), min(len(values), _BLOCK)
    extra, earlier = -n % size, jnp.tri(size, dtype=bool)
    blocks = jnp.pad(values.reshape(n, -1), ((0, extra), (0, 0)))
    blocks = blocks.reshape(-1, size, blocks.shape[1])
    ids = (
        None
        if segments is None
        else jnp.pad(segments, (0, extra), "edge").reshape(-1, size)
    )
    if ids is None:
        sums = jnp.einsum("ij,bjk->bik", earlier.astype(values.dtype), blocks)
    else:
        sums = (earlier & (ids[:, :, None] == ids[:, None])).astype(
            values.dtype
        ) @ blocks
    if len(blocks) > 1:
        ends = running_sums(sums[:-1, -1], None if ids is None else ids[:-1, -1])
        before = jnp.pad(ends, ((1, 0), (0, 0)))[:, None]
        if ids is not None:
            before = jnp.where((ids == jnp.roll(ids[:, -1:], 1))[..., None], before, 0)
        sums += before
    return sums.reshape(n + extra, *values.shape[1:])[:n]


def remaining_sums(
    values: Float[Array, "n *k"], segments: Segments
) -> Float[Array, "n *k"]:
    """The same, up the rows."""
    return running_sums(values[::-1], None if segments is None else segments[::-1])[
        ::-1
    ]


def segment_totals(
    values: Float[Array, "n *k"], segments: Segments
) -> Float[Array, "n *k"]:
    """For each row, the sum over its segment."""
    return running_sums(values, segments) + (remaining_sums(values, segments) - values)


def segments_of(*keys: Array) -> Int[Array, "n"]:
    """A code for each run of rows in which all the keys stay the same."""
    changes = jnp.stack([key != jnp.roll(key, 1) for key in keys]).any(axis=0)
    return jnp.cumsum(changes, dtype=jnp.int32)
