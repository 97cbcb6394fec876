"""Times esljax and a peer in turns, after checking that their answers agree."""

import dataclasses
import os
import platform
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

ROUNDS = 5
BENCHMARKS = []


@dataclasses.dataclass
class Race:
    """`agree(ours, peers)` raises unless the answers match, and may return a remark.

    A peer that loops does `peer_share` of the members, and its time is scaled up.
    """

    ours: Callable
    peer: Callable
    agree: Callable
    peer_share: float = 1.0


class SelfTimed(NamedTuple):
    """The answer of a peer in another process, and the time that its fit alone took."""

    values: np.ndarray
    seconds: float


class MissingPeer(Exception):
    """Raised while setting up a race whose peer is not installed."""


def benchmark(work, peer, target=None):
    """Register a function that sets up a `Race`. `target` is the least ratio wanted."""

    def register(setup):
        BENCHMARKS.append((work, peer, target, setup))
        return setup

    return register


def correlated(rng, *shape):
    """Standard normal columns, each correlated 0.5 with its neighbours."""
    X = rng.normal(size=shape)
    for j in range(1, shape[-1]):
        X[..., j] = 0.5 * X[..., j - 1] + 0.75**0.5 * X[..., j]
    return X


def timed(function):
    # The other side's worker threads spin for a while after their last job.
    time.sleep(0.2)
    start = time.perf_counter()
    result = jax.block_until_ready(function())
    return time.perf_counter() - start, result


def measure(race):
    """Median seconds for us and the peer, our first call's extra time, and a remark."""
    first, ours = timed(race.ours)
    remark = race.agree(ours, race.peer())
    our_times, peer_times = [], []
    while len(our_times) < ROUNDS and sum(peer_times) < 30:
        our_times.append(timed(race.ours)[0])
        seconds, answer = timed(race.peer)
        peer_times.append(answer.seconds if isinstance(answer, SelfTimed) else seconds)
    warm = statistics.median(our_times)
    return (
        warm,
        statistics.median(peer_times) / race.peer_share,
        max(first - warm, 0),
        remark,
    )


def main(words):
    print(
        f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, Python "
        f"{platform.python_version()}, JAX {jax.__version__}, NumPy {np.__version__}\n"
    )
    print(
        "| Work | Peer | Ours (s) | Peer (s) | Ratio | Target | Compile (s) | Remark |"
    )
    print("| --- | --- | --- | --- | --- | --- | --- | --- |")
    for work, peer, target, setup in BENCHMARKS:
        if words and not any(
            word.lower() in f"{work} {peer}".lower() for word in words
        ):
            continue
        jax.clear_caches()
        try:
            ours, theirs, compiling, remark = measure(setup(np.random.default_rng(0)))
        except (ImportError, MissingPeer) as error:
            print(f"| {work} | {peer} | | | | | | peer missing: {error} |", flush=True)
            continue
        ratio = theirs / ours
        goal = (
            "" if target is None else f"{target:g}×" + " missed" * bool(ratio < target)
        )
        print(
            f"| {work} | {peer} | {ours:.3g} | {theirs:.3g} | {ratio:.3g}× | {goal} "
            f"| {compiling:.1f} | {remark or ''} |",
            flush=True,
        )
