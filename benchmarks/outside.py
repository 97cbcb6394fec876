"""Peers that cannot share our process: R, and adelie, which needs an older NumPy.

Each is a script in `peers/`. It takes a folder, the number of rows and its options. It
reads `data`, which holds y and then the columns of X, and `alphas`; it writes `answer`,
which holds the seconds that the fit took and then the result. All are raw doubles.
"""

import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from .harness import MissingPeer, SelfTimed

PEERS = Path(__file__).with_name("peers")


def outside(script, X, y, alphas=(), options=()):
    """Run a script in `peers/` on these data."""
    program = (
        "Rscript" if script.endswith(".R") else os.getenv("ADELIE_PYTHON", "python")
    )
    with tempfile.TemporaryDirectory() as folder:
        np.vstack([y, X.T]).tofile(Path(folder, "data"))
        np.asarray(alphas, float).tofile(Path(folder, "alphas"))
        command = [program, script, folder, str(len(X)), *map(str, options)]
        try:
            done = subprocess.run(command, cwd=PEERS, capture_output=True, text=True)
        except FileNotFoundError:
            raise MissingPeer(f"{program} was not found") from None
        if done.returncode:
            raise MissingPeer(" ".join(done.stderr.split())[-120:])
        answer = np.fromfile(Path(folder, "answer"))
    return SelfTimed(answer[1:], answer[0])
