"""Print the campaign's table. The exit status is 1 if a target is missed."""

import argparse
import collections
import sys

import jax

from .table import ENTRIES
from .trial import judge

MOST_FLAGGED = 0.01


def main():
    parser = argparse.ArgumentParser(prog="python -m campaign", description=__doc__)
    parser.add_argument("fits", nargs="*", help="names from the table; all by default")
    parser.add_argument("--problems", type=int, default=240, help="for each fit")
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    entries = {entry.name: entry for entry in ENTRIES}
    if unknown := set(arguments.fits) - set(entries):
        parser.error(f"{sorted(unknown)} are not among {list(entries)}")
    if jax.config.jax_enable_x64:
        parser.error("the campaign runs in float32, so unset JAX_ENABLE_X64")
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.problems)

    print("| Fit | Right | Flagged | Wrong | Ordinary | Ordinary and flagged |")
    print("| --- " * 6 + "|")
    total = collections.Counter()
    for name in arguments.fits or entries:
        counts = count(entries[name], seeds)
        print(line(f"`{name}`", counts), flush=True)
        total += counts
        jax.clear_caches()
    print(line("All", total))
    return total["wrong"] or total["false alarms"] >= MOST_FLAGGED * total["ordinary"]


def count(entry, seeds):
    counts = collections.Counter()
    for seed in seeds:
        trial = judge(entry, seed)
        false_alarm = trial.ordinary and trial.verdict == "flagged"
        counts.update(
            {trial.verdict: 1, "ordinary": trial.ordinary, "false alarms": false_alarm}
        )
        if false_alarm or trial.verdict == "wrong":
            print(
                f"{entry.name}, {trial.verdict}: {trial.description}; errors "
                f"{trial.value_error:.1e} and, in the gradient, {trial.gradient_error:.1e}",
                file=sys.stderr,
            )
    return counts


def line(title, counts):
    columns = "right", "flagged", "wrong", "ordinary", "false alarms"
    return f"| {title} | " + " | ".join(f"{counts[c]:,}" for c in columns) + " |"


if __name__ == "__main__":
    sys.exit(int(bool(main())))
