"""Time the rows whose names hold one of the given words, beside the first release."""

import io
import json
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import jax
from numpy.testing import assert_allclose

from . import work

RELEASE = "c18ef3d"
ROUNDS, FAMILY_ROUNDS = 3, 9
ROOT = Path(__file__).resolve().parents[2]
TARGETS = {work.ANALYSIS: 5, work.GRID: 10}
FIRST_CALL_TARGET, MOST_MAPS = 2.5, 10_000


def in_new_process(name, package, side=0, **variables):
    inherited = {
        key: value
        for key, value in os.environ.items()
        if not key.startswith(("JAX_", "XLA_", "OPENBLAS_"))
    }
    done = subprocess.run(
        [sys.executable, "-P", work.__file__, name, str(side)],
        env=inherited | {"PYTHONPATH": str(package)} | variables,
        stdout=subprocess.PIPE,
        check=True,
    )
    figures = json.loads(done.stdout)
    assert figures["package"] == str(package)
    return figures


def with_cache(name):
    """The second of two processes that share a persistent cache."""
    with tempfile.TemporaryDirectory() as folder:
        cache = {
            "JAX_COMPILATION_CACHE_DIR": folder,
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        return [in_new_process(name, ROOT, **cache) for _ in range(2)][1]["seconds"]


def judged(ratio, target):
    return f"{ratio:.1f}× | " + (
        "" if target is None else f"{target:g}×" + " missed" * (ratio < target)
    )


def compare(name, release):
    """Print a row, and give its ratio."""
    ours, theirs = [], []
    while len(ours) < ROUNDS and sum(theirs) < 60:
        now, before = (in_new_process(name, folder) for folder in (ROOT, release))
        assert_allclose(now["answer"], before["answer"], rtol=1e-3, atol=1e-4)
        ours.append(now["seconds"])
        theirs.append(before["seconds"])
    now, before = statistics.median(ours), statistics.median(theirs)
    peer = work.WORK[name][1] and f"{in_new_process(name, ROOT, 1)['seconds']:.2g}"
    print(
        f"| {name} | {now:.2f} | {before:.2f} | {judged(before / now, TARGETS.get(name))} "
        f"| {with_cache(name):.2f} | {peer or ''} |",
        flush=True,
    )
    return before / now


def compare_families(names):
    """Each beside `logistic`. They differ little, so they get more rounds."""
    times = {name: [] for name in [work.LOGISTIC, *names]}
    for _ in range(FAMILY_ROUNDS):
        for name, own in times.items():
            own.append(in_new_process(name, ROOT)["seconds"])
    medians = {name: statistics.median(own) for name, own in times.items()}
    print(
        "\n| Work | First call (s) | As a multiple of `logistic`'s |\n"
        + "| --- " * 3
        + "|"
    )
    for name, seconds in medians.items():
        print(f"| {name} | {seconds:.2f} | {seconds / medians[work.LOGISTIC]:.2f} |")


def main(words):
    chosen = [n for n in work.WORK if not words or any(word in n for word in words)]
    print(
        f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, JAX {jax.__version__}"
    )
    print(
        f"\n| Work | Now (s) | {RELEASE} (s) | Ratio | Target | From the cache (s) "
        "| scikit-learn (s) |\n" + "| --- " * 7 + "|"
    )
    with tempfile.TemporaryDirectory() as folder:
        release = Path(folder).resolve()
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(release, filter="data")
        ratios = [compare(name, release) for name in chosen if name in work.FIRST_CALLS]
        if len(ratios) == len(work.FIRST_CALLS):
            mean = judged(statistics.geometric_mean(ratios), FIRST_CALL_TARGET)
            print(f"| Geometric mean of the rows above | | | {mean} | | |")
        for name in TARGETS:
            if name in chosen:
                compare(name, release)
    if families := [name for name in chosen if name.startswith("`glm`")]:
        compare_families(families)
    if work.ROW_COUNTS in chosen:
        # The release would run out of memory maps.
        ours, peer = (in_new_process(work.ROW_COUNTS, ROOT, side) for side in (0, 1))
        print(
            f"\n{work.ROW_COUNTS}: {ours['seconds']:.1f} s (scikit-learn "
            f"{peer['seconds']:.1f} s), leaving {ours['maps']} memory maps. The target is "
            f"under {MOST_MAPS}."
        )


main(sys.argv[1:])
