"""Float32 with XLA's optimiser on, which the other tests switch off: so in new processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from campaign.table import ENTRIES
from checks import exhaustive
from fits import all_rows

TESTS = Path(__file__).parent
# These neither iterate nor decide a rank.
CLOSED_FORM = {
    "kernel_density",
    "kernel_density_classifier",
    "knn_classifier",
    "knn_regression",
    "nadaraya_watson",
    "naive_bayes",
    "pipeline",
    "select_bandwidth",
}


def run(*arguments):
    environment = os.environ | {"XLA_FLAGS": "", "PYTHONPATH": str(TESTS)}
    command = [sys.executable, "-m", *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.quick
def test_every_fit_is_in_the_campaign():
    entered = {entry.name.split(":")[0] for entry in ENTRIES}
    assert {row.name.split(":")[0] for row in all_rows()} - entered == CLOSED_FORM


@pytest.mark.parametrize(
    "name", ["lasso", "logistic:multinomial", *map(exhaustive, ["ridge", "svm", "lda"])]
)
def test_a_slice_of_the_campaign(name):
    """80 problems take in every design and weighting, at two shapes."""
    right = run("campaign", name, "--problems", "80").splitlines()[-1].split("|")[2]
    assert int(right) >= 70


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "file",
    [
        "known_faults.py",
        pytest.param("large_units.py", marks=pytest.mark.quick),
        "dependent_columns.py",
        "extreme_values.py",
    ],
)
def test_problems_that_once_went_wrong(file):
    options = "--noconftest", "-q", "-p", "no:cacheprovider"
    assert " passed" in run("pytest", str(TESTS / "campaign" / file), *options)
