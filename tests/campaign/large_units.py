"""A few columns in far larger units than the rest. `test_campaign.py` runs this file."""

import dataclasses
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

import esljax as esl

from . import problems
from .answers import classification
from .table import ENTRIES
from .trial import judge


def with_large_columns(unit, rng, n, p):
    X = rng.normal(size=(n, p))
    X[:, rng.permutation(p)[:3]] *= unit
    return X


@pytest.mark.parametrize(
    ("name", "unit", "penalty"),
    [("pca", 1e4, 1), ("ridge", 1e6, 1), ("ridge_path", 1e6, [10, 1]), ("svm", 1e4, 1)],
)
def test_wide_fits_and_their_gradients(name, unit, penalty, monkeypatch):
    def design(rng, n, p):
        return with_large_columns(unit, rng, n, p)

    monkeypatch.setattr(problems, "DESIGNS", {str(i): design for i in range(8)})
    (entry,) = (entry for entry in ENTRIES if entry.name == name)
    wide = dataclasses.replace(entry, shapes=((30, 80),), setting=lambda *_: penalty)
    assert [judge(wide, seed).verdict for seed in range(10)] == ["right"] * 10


def test_small_variances_among_many_columns():
    X = problems.rounded(with_large_columns(1e8, np.random.default_rng(0), 200, 40))
    expected = np.linalg.svd(X - X.mean(axis=0), compute_uv=False) ** 2 / 199
    assert_allclose(esl.pca(X, n_components=10).variances, expected[:10], rtol=1e-3)


@pytest.mark.parametrize("shape", [(150, 10), (30, 60)])
@pytest.mark.parametrize(("unit", "least_decided"), [(1e3, 10), (1e4, 3), (1e6, 0)])
def test_svm_with_a_large_column_in_one_class_is_right_or_says_not(
    shape, unit, least_decided
):
    """Almost any slope is then optimal, since only its tiny penalty bounds it."""
    decided, n = 0, shape[0]
    for seed in range(10):
        rng = np.random.default_rng(seed)
        X = problems.rounded(rng.normal(size=shape))
        y = 1 * (X[:, 3] + X[:, 4] + rng.logistic(size=n) > 0)
        X[:, 0] = unit * y * (rng.random(n) < 0.2)
        with warnings.catch_warnings(action="ignore", category=esl.FitWarning):
            model = esl.svm(X, y)
        if model.ok:
            decided += 1
            case = problems.Problem("", "", X, y, np.ones(n), X)
            expected, _ = classification.svm(case)
            error = abs(model.decision_function(X) - expected).max()
            assert error < 5e-3 * abs(expected).max(), seed
    assert decided >= least_decided
