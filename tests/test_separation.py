"""A level that separates is named, and the other coefficients are still reported."""

from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from checks import exhaustive
from numpy.testing import assert_allclose, assert_array_equal

import esljax as esl

N = 120
rng = np.random.default_rng(0)
LEVEL, dose = np.arange(N) % 3, rng.normal(size=N) + 5
X = pd.DataFrame({"dose": dose, "b": 1.0 * (LEVEL == 1), "c": 1.0 * (LEVEL == 2)})
COUNTS, TIME = rng.poisson(np.exp(dose / 2 - 2.5)), rng.exponential(np.exp(5 - dose))
links = sm.families.links


def binomial(link, theirs):
    family = esl.families.Binomial(link)
    return partial(esl.glm, family=family), COUNTS > 0, sm.families.Binomial(theirs)


FITS = {
    "logistic": (esl.logistic, COUNTS > 0, sm.families.Binomial()),
    "poisson": (partial(esl.glm, family="poisson"), COUNTS, sm.families.Poisson()),
    "probit": binomial("probit", links.Probit()),
    "cloglog": binomial("cloglog", links.CLogLog()),
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("logistic", "f4"),
        ("poisson", float),
        *(exhaustive(name, dtype) for name in FITS for dtype in (float, "f4")),
    ],
)
@pytest.mark.parametrize("level", [2, 0])
def test_the_finite_coefficients_are_those_of_the_other_rows(name, dtype, level):
    (fit, y, family), rest = FITS[name], level != LEVEL
    y = np.where(rest, y, name == "cloglog")
    lost = [False, False, False, True] if level else [True, False, True, True]
    with pytest.warns(
        esl.FitWarning, match="column 'c'" if level else "columns 'b', 'c'"
    ):
        model = fit(X.astype(dtype), y)
    with pytest.warns(esl.FitWarning, match="can be used.*'c'"):
        table = esl.summary(model, X, y)
    assert_array_equal(np.isnan(table.std_error), lost)
    expected = sm.GLM(
        y[rest] * 1.0, sm.add_constant(X[rest][["dose", "b"]]), family
    ).fit(tol=1e-12, tol_criterion="params")
    kept, rtol = ~np.array(lost), 1e-5 if dtype is float else 5e-3
    assert_allclose(table.estimate[kept], expected.params[kept[:3]], rtol=rtol)
    assert_allclose(table.std_error[kept], expected.bse[kept[:3]], rtol=rtol)


@pytest.mark.parametrize(("mean", "dtype"), [(1e4, "f4"), exhaustive(3, float)])
def test_a_group_of_zero_counts_is_named_when_theta_is_estimated(mean, dtype):
    rest = LEVEL < 2
    y = rest * np.random.default_rng(1).negative_binomial(2, 2 / (2 + mean), N)
    with pytest.warns(esl.FitWarning, match="column 'c'"):
        model = esl.glm(X.astype(dtype), y, family="negative_binomial")
    assert model.status == esl.Status.SEPARATED
    peer = sm.NegativeBinomial(y[rest], sm.add_constant(X[rest][["dose", "b"]]))
    *coef, alpha = peer.fit([np.log(mean), 0, 0, 0.5], disp=0).params
    assert_allclose(model.coef[:2], coef[1:], atol=1e-4)
    assert_allclose(model.family.theta, 1 / alpha, rtol=1e-3)


def test_a_group_with_no_events():
    y, rest = np.column_stack([TIME, LEVEL < 2]), LEVEL < 2
    with pytest.warns(esl.FitWarning, match="no events.*column 'c'"):
        model = esl.cox(X, y)
    with pytest.warns(esl.FitWarning, match="column 'c'"):
        table = esl.summary(model, X, y)
    expected = sm.PHReg(TIME[rest], X[rest][["dose", "b"]]).fit()
    assert_allclose(table.estimate, [*expected.params, np.nan], rtol=1e-5)
    assert_allclose(table.std_error, [*expected.bse, np.nan], rtol=1e-5)


@pytest.mark.exhaustive
def test_a_level_that_lacks_one_of_three_classes():
    y = np.random.default_rng(1).integers(3, size=N)
    y = np.where(LEVEL == 2, y % 2, y)
    with pytest.warns(esl.FitWarning, match="column 'c'"):
        table = esl.summary(esl.logistic(X, y), X, y)
    assert_array_equal(np.argwhere(np.isnan(table.estimate)), [[3, 1]])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_group_with_no_events_is_found_however_its_column_is_rounded(dtype):
    y, rest = np.column_stack([TIME, LEVEL < 2]).astype(dtype), LEVEL < 2
    units = np.arange(1, 25, dtype=dtype)
    models = jax.vmap(lambda unit: esl.cox(unit * X.to_numpy(dtype), y))(units)
    assert set(np.asarray(models.status)) == {esl.Status.SEPARATED}
    expected = sm.PHReg(TIME[rest], X[rest][["dose", "b"]]).fit().params
    assert_allclose(models.coef[:, :2] * units[:, None] / expected, 1, rtol=1e-3)
