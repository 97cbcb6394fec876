"""Check the families whose names hold one of the given words, or all, and time the batches."""

import os
import subprocess
import sys
import tempfile
import warnings

import jax
import numpy as np

from . import answers, batches

# As shares of the largest entry. A gradient has lost more of float32's digits.
TOLERANCES = {"answer": 1e-3, "gradient": 1e-2}


def compared(found, expected):
    """A row's cells, and whether it passed."""
    errors = {
        part: np.abs(found[part] - expected[part]).max() / np.abs(expected[part]).max()
        for part in TOLERANCES
    }
    failed = np.count_nonzero(found["status"] | expected["status"])
    passed = not failed and all(errors[part] <= TOLERANCES[part] for part in errors)
    cells = (*(f"{error:.0e}" for error in errors.values()), str(failed))
    return " | ".join([*cells, "yes" if passed else "**no**"]), passed


def check(names):
    """Float32 on the device, against float64 in a process that sees only the CPU."""
    on_cpu = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_X64": "1"}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", answers.__name__, folder, *names]
        with subprocess.Popen(command, env=on_cpu) as reference:
            found = answers.evaluated(names)
        if reference.returncode:
            sys.exit("The fits on the CPU failed.")
        print("\n| Family | Answer's error | Gradient's error | Failed fits | Passed |")
        print("| --- " * 5 + "|")
        rows = {n: compared(found[n], np.load(f"{folder}/{n}.npz")) for n in names}
    for name, (cells, _) in rows.items():
        print(f"| `{name}` | {cells} |", flush=True)
    return all(passed for _, passed in rows.values())


def main(words):
    warnings.simplefilter("ignore", FutureWarning)
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, float32")
    passed = check(
        [n for n in answers.FAMILIES if not words or any(w in n for w in words)]
    )
    print("\n| Work | Ours (s) | scikit-learn loop (s) | Ratio | Compile (s) |")
    print("| --- " * 5 + "|")
    for setup in batches.ROWS:
        print(batches.row(setup), flush=True)
    return not passed


sys.exit(main(sys.argv[1:]))
