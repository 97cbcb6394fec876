"""A large concrete batch on a CPU, worked through in parts by the host.

XLA divides each kernel among the cores, but a cacheful of small fits makes kernels too short for
that to pay. Members are independent, so each core can take parts of its own.
"""

import itertools
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from .aligned import ALIGNMENT, needs_copy, readable
from .eager import Leaves, Level, on_numpy
from .jax_versions import RUNS_OUTSIDE_POOL

# A thread has at least this many entries and members, which outweigh starting it.
_LEAST_ENTRIES, _LEAST_MEMBERS = 2**21, 64
# Each thread has its own working memory.
_MOST_THREADS = 16
# A part is aligned only if it is this many times the members that doing so may repeat.
_LEAST_STEPS = 16
# Copies up to this size reuse each other's memory, where larger ones get fresh pages.
_COPIED_BYTES = 30 * 2**20
# Fewer members than this might be too few to share the work on their common design.
_LEAST_COPIED = 256
# A complex product of this size is handed to the pool. Whichever thread ends it carries on, and
# that is nearly always one of the pool's within this many tries.
_POOLED_SIZE, _POOLED_TRIES = 96, 6


def _n_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def usable_threads(wanted: int) -> int:
    return min(wanted, _MOST_THREADS, _n_cores()) if wanted > 1 else 1


def threads_for(entries: int, members: int, n_chunks: int = 0) -> int:
    """How many are worth starting. A whole chunk is work enough, however few its entries."""
    shares = max(entries // _LEAST_ENTRIES, n_chunks)
    return usable_threads(min(shares, members // _LEAST_MEMBERS))


def deal_out(n_jobs: int, most_threads: int) -> np.ndarray:
    """A row of jobs for each thread worth starting. Job 0 is repeated to fill the first row."""
    each = math.ceil(n_jobs / usable_threads(most_threads))
    jobs = np.arange(n_jobs - math.ceil(n_jobs / each) * each, n_jobs, dtype=np.int32)
    return np.maximum(jobs, 0).reshape(-1, each)


def in_threads(
    compiled: Callable[[int], Leaves], starts: Sequence[int], n_threads: int
) -> list[Leaves]:
    """The outputs of each call, on the host."""
    # A new thread does not inherit the caller's settings.
    x64 = jax.dtypes.canonicalize_dtype(np.float64) == np.float64

    def run(start: int) -> Leaves:
        with jax.enable_x64(x64):
            return [np.asarray(leaf) for leaf in compiled(start)]

    if n_threads == 1:
        return [*map(run, starts)]
    # The caller is one of the threads. Starting and joining one more would take a millisecond.
    pool = ThreadPoolExecutor(n_threads - 1)
    try:
        handed = [pool.submit(run, start) for start in starts[:-1]]
        own = [run(starts[-1])]
        while handed and handed[-1].cancel():
            handed.pop()
            own.append(run(starts[len(handed)]))
        return [job.result() for job in handed] + own[::-1]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def in_pool(function: Callable[[Leaves], Leaves], leaves: Leaves) -> Leaves:
    """`function`, run by a thread of XLA's pool, for a program that has one core to itself.

    If every core's program runs there, no idle thread is left for their products to wake. Such
    helpers only interrupt the other cores, and add a third to the time of a batch. XLA has no
    option for this, so the program first waits for products that take under a millisecond.
    """
    if not RUNS_OUTSIDE_POOL:
        return function(leaves)
    function = jax.jit(function)
    outputs = jax.eval_shape(function, leaves)
    zeros = lax.optimization_barrier(lax.full((_POOLED_SIZE,) * 2, 0, np.complex64))
    zeros = lax.fori_loop(0, _POOLED_TRIES, lambda _, zeros: zeros @ zeros, zeros)

    def never(_: Leaves) -> Leaves:
        return [lax.empty(leaf.shape, leaf.dtype) for leaf in outputs]

    return lax.cond(zeros[0, 0] == 0, function, never, leaves)


class Parts(NamedTuple):
    """The members of `level`, `size` at a time. The parts overlap, so that all have one shape."""

    level: Level
    values: Leaves
    size: int
    stride: int
    n_threads: int

    @classmethod
    def of(cls, level: Level, values: Leaves, largest: int, n_threads: int) -> "Parts":
        own = max(itertools.compress(values, level.mapped), key=lambda x: x.nbytes)
        member_bytes = own.nbytes // level.size
        if needs_copy(own):
            largest = min(largest, max(_COPIED_BYTES // member_bytes, _LEAST_COPIED))
        count = n_threads * math.ceil(level.size / (n_threads * largest))
        size = math.ceil(level.size / count)
        # A part needs no copy if it starts at a multiple of this many members.
        step = ALIGNMENT // math.gcd(ALIGNMENT, member_bytes)
        if count == 1 or size < _LEAST_STEPS * step:
            return cls(level, values, size, size, n_threads)
        stride = math.ceil(level.size // step / count) * step
        return cls(level, values, stride + level.size % step, stride, n_threads)

    @property
    def fill_cores(self) -> bool:
        return self.n_threads == _n_cores()

    def on_host(self) -> "Parts":
        """Slices of NumPy's arrays copy nothing. What the members share is moved once."""
        pairs = zip(self.values, self.level.mapped, strict=True)
        values = [
            on_numpy(x) if own else jax.device_put(readable(x)) for x, own in pairs
        ]
        return self._replace(values=values)

    def at(self, start: int) -> Leaves:
        pairs = zip(self.values, self.level.mapped, strict=True)
        return [leaf[start : start + self.size] if own else leaf for leaf, own in pairs]

    def map(self, compiled: Callable[[Leaves], Leaves]) -> Leaves:
        """The outputs for all the members, on the host."""
        last = self.level.size - self.size
        starts = [*range(0, last, self.stride), last]

        def joined(*leaves: np.ndarray) -> np.ndarray:
            unseen = np.diff([*starts, self.level.size])
            return np.concatenate([x[:n] for x, n in zip(leaves, unseen, strict=True)])

        parts = in_threads(lambda at: compiled(self.at(at)), starts, self.n_threads)
        return jax.tree.map(joined, *parts)
