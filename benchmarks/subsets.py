"""Best subsets of 30 columns, beside R's leaps."""

import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

import esljax as esl

from .harness import MissingPeer, Race, benchmark, correlated

# Prints the seconds that the search alone takes, then the RSS at each size.
LEAPS = """
data <- as.matrix(read.table(commandArgs(TRUE)))
X <- data[, -1]
invisible(loadNamespace("leaps"))
start <- Sys.time()
fit <- leaps::regsubsets(X, data[, 1], nvmax = ncol(X))
seconds <- as.numeric(Sys.time() - start, units = "secs")
cat(sprintf("%.17g", c(seconds, summary(fit)$rss)))
"""


def leaps(X, y):
    with tempfile.TemporaryDirectory() as folder:
        data, script = Path(folder, "data.txt"), Path(folder, "leaps.R")
        np.savetxt(data, np.column_stack([y, X]))
        script.write_text(LEAPS)
        done = subprocess.run(["Rscript", script, data], capture_output=True, text=True)
    if done.returncode:
        raise MissingPeer(" ".join(done.stderr.split()))
    return np.array(done.stdout.split(), float)


def leaps_race(rng, coef):
    if shutil.which("Rscript") is None:
        raise MissingPeer("Rscript is not on PATH")
    X = correlated(rng, 300, len(coef))
    y = X @ coef + 2.5 * rng.normal(size=len(X))

    def agree(path, answer):
        assert_allclose(esl.check(path).rss[1:], answer[1:], rtol=1e-9)
        return f"{path.n_iter} nodes"

    return Race(
        functools.partial(esl.best_subset, jnp.asarray(X), jnp.asarray(y)),
        functools.partial(leaps, X, y),
        agree,
        peer_seconds=lambda answer: answer[0],
    )


@benchmark("Best subsets, 300×30, 10 real effects", "R's `leaps`")
def sparse_effects(rng):
    return leaps_race(rng, rng.permutation(np.r_[rng.normal(size=10), np.zeros(20)]))


@benchmark("Best subsets, 300×30, 30 equal effects", "R's `leaps`")
def equal_effects(rng):
    return leaps_race(rng, np.ones(30))
