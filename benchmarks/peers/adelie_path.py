"""adelie's lasso path, for benchmarks/outside.py. The options are its tolerance, and the size
of a group or else "gaussian".
"""

import sys
import time
from pathlib import Path

import adelie
import numpy as np

folder, n, tol = Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])
data, alphas = (
    np.fromfile(folder / "data").reshape(-1, n),
    np.fromfile(folder / "alphas"),
)
size = int(sys.argv[4]) if sys.argv[4].isdigit() else 1
for _ in range(2):  # The first call loads code.
    start = time.perf_counter()
    state = adelie.grpnet(
        data[1:].T,
        adelie.glm.gaussian(data[0]),
        groups=np.arange(0, len(data) - 1, size),
        lmda_path=alphas,
        tol=tol,
        early_exit=False,
        progress_bar=False,
    )
    seconds = time.perf_counter() - start
coefs = np.column_stack([state.intercepts, state.betas.toarray()])
np.r_[seconds, coefs.ravel()].tofile(folder / "answer")
