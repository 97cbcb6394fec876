"""A large concrete batch, shared out among a CPU's cores.

XLA divides each kernel among the cores, but a cacheful of small fits makes kernels too
short for that to pay. Members are independent, so each core can take a part of its own.
"""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from .eager import Leaves, Level, on_numpy
from .tiling import on_cpu

# A part has at least this many entries and members, which outweigh starting a thread.
_LEAST_ENTRIES, _LEAST_MEMBERS = 2**21, 64
# Each part has its own working memory.
_MOST_PARTS = 16


def part_size(level: Level, values: Leaves) -> int:
    """How many of the members each core should take."""
    entries = sum(
        np.size(x) for x, own in zip(values, level.mapped, strict=True) if own
    )
    worthwhile = min(entries // _LEAST_ENTRIES, level.size // _LEAST_MEMBERS)
    count = min(worthwhile, _n_cores(), _MOST_PARTS) if on_cpu() else 1
    return math.ceil(level.size / max(count, 1))


def _n_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def parts_of(level: Level, values: Leaves, size: int) -> list[Leaves]:
    """The last part overlaps the one before, so that all have one shape."""

    def part(start: int) -> Leaves:
        return [
            on_numpy(leaf)[start : start + size] if own else leaf
            for leaf, own in zip(values, level.mapped, strict=True)
        ]

    starts = range(0, level.size, size)
    return [jax.device_put(part(min(start, level.size - size))) for start in starts]


def in_threads(
    compiled: Callable[[Leaves], Leaves], parts: list[Leaves], size: int
) -> Leaves:
    """The outputs for all `size` members, on the host."""
    # A new thread does not inherit the caller's settings.
    x64 = jax.dtypes.canonicalize_dtype(np.float64) == np.float64

    def run(part: Leaves) -> Leaves:
        with jax.enable_x64(x64):
            return [np.asarray(leaf) for leaf in compiled(part)]

    def joined(*leaves: np.ndarray) -> np.ndarray:
        overlap = sum(map(len, leaves)) - size
        return np.concatenate([*leaves[:-1], leaves[-1][overlap:]])

    with ThreadPoolExecutor(len(parts)) as pool:
        return jax.tree.map(joined, *pool.map(run, parts))
