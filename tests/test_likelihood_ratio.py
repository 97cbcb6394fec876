"""In float32, the statistic is far smaller than the rounding of the likelihoods behind it."""

import numpy as np
import pytest
import statsmodels.api as sm
from checks import exhaustive
from numpy.testing import assert_allclose
from statsmodels.duration.hazard_regression import PHReg

import esljax as esl

# A row's repeats share its rounding, so a few rows with large weights stand for many.
N, REPEATS = 200, 5000
rng = np.random.default_rng(0)
X = rng.normal(size=(N, 1)).astype("f4")
MEAN = np.exp(X[:, 0].astype(float))


def paired(y):
    """Each row twice, with a column to drop whose effect is nearly nil."""
    dropped = np.repeat([1.0, -1.0], N) + np.tile(np.cos(np.arange(N)), 2) / 200
    rows = np.column_stack([np.tile(X, (2, 1)), dropped]).astype("f4")
    return rows, np.concatenate([y, y]).astype("f4")


def statistic(rows, y, family):
    options = {"ties": "breslow"} if family == "cox" else {}
    options["sample_weight"] = np.full(len(y), REPEATS, "f4")
    return esl.likelihood_ratio_test(rows, y, [1], family=family, **options).statistic


def poisson(rows, y):
    return sm.GLM(y, sm.add_constant(rows), sm.families.Poisson()).fit(tol=1e-10).llf


def negative_binomial(rows, y):
    model = sm.NegativeBinomial(y, sm.add_constant(rows))
    return model.fit(model.fit(disp=0).params, method="newton", disp=0).llf


def cox(rows, y):
    return PHReg(y[:, 0], rows, y[:, 1], ties="breslow").fit().llf


@pytest.mark.parametrize(
    ("family", "maximum", "y"),
    [
        ("poisson", poisson, rng.poisson(1000 * MEAN)),
        exhaustive(
            "negative_binomial", negative_binomial, rng.poisson(rng.gamma(3, MEAN))
        ),
        exhaustive("cox", cox, np.column_stack([rng.exponential(MEAN), np.ones(N)])),
    ],
)
def test_a_small_effect_in_many_rows(family, maximum, y):
    rows, y = paired(y)
    larger, smaller = (
        maximum(rows[:, :p].astype(float), y.astype(float)) for p in (2, 1)
    )
    expected = 2 * REPEATS * (larger - smaller)
    assert expected < 100
    assert_allclose(statistic(rows, y, family), expected, atol=5e-3)


def test_coefficients_that_are_rounded_by_a_standard_error_are_flagged():
    rows, y = paired(np.round(1e7 * MEAN))
    with pytest.warns(esl.FitWarning, match="rounding blurs"):
        statistic(rows, y, "poisson")


def test_two_totals_that_rounding_blurs_are_flagged():
    def log_density(mean, row):
        return -((row - mean) ** 2).sum() / 2

    y = np.column_stack([X, X[::-1]])
    larger, smaller = (
        esl.maximum_likelihood(
            log_density, start, y, sample_weight=np.full(N, 1e5, "f4")
        )
        for start in (np.zeros(2, "f4"), np.float32(0))
    )
    with pytest.warns(esl.FitWarning, match="rounding blurs"):
        esl.likelihood_ratio_test(larger, smaller)
