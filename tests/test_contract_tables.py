"""The contract, for what takes a table or scores one, and so fits no row of `fits/`.

Each case is a function of a numeric response and the weights. Its peer has no weights, and is
given the rows repeated.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from checks import assert_derivatives
from numpy.testing import assert_allclose, assert_array_equal
from programs import compilations
from scipy import stats
from sklearn import linear_model, metrics
from tables import dummies, wages

import esljax as esl

DATA, KEY = wages(), jax.random.key(0)
COLUMNS = ["age", "year", "education", "site"]
TABLE, Y = DATA[COLUMNS], DATA.wage.to_numpy()
TERMS = "wage ~ age + year + education + site"
COUNTS = np.random.default_rng(1).integers(4, size=len(DATA))
WEIGHT, DEAD, LIVE = 1.0 * COUNTS, COUNTS.argmin(), COUNTS.argmax()


class Case(NamedTuple):
    call: Callable
    output: Callable
    peer: Callable
    is_smooth_in_y: bool = True


def anova_by_columns(rows):
    # statsmodels would put the factors first.
    fits = [
        sm.OLS(rows.wage, dummies(rows[COLUMNS[:k] + ["one"]])).fit() for k in range(5)
    ]
    return sm.stats.anova_lm(*fits).ss_diff[1:]


def errors_by_site(rows):
    groups = rows.groupby("site")
    fits = [smf.ols("wage ~ year + education", own).fit() for _, own in groups]
    order = [0, 3, 1, 2]
    return [[fit.params.iloc[order], fit.bse.iloc[order]] for fit in fits]


def weighted_mean(y, sample_weight):
    live = sample_weight > 0
    return jnp.average(jnp.where(live, y[:, 0], 0), weights=sample_weight)


def guesses(y):
    return jnp.where(jnp.isfinite(y), y > 6, jnp.nan)


INSURED = (DATA.insured == "yes").to_numpy()
CASES = {
    "factors": Case(
        lambda y, w: esl.glm(TABLE, y, family="gamma", sample_weight=w),
        lambda model: model.predict(TABLE),
        lambda rows: (
            smf.glm(TERMS, rows, family=sm.families.Gamma(sm.families.links.Log()))
            .fit(tol=1e-12)
            .predict(DATA)
        ),
    ),
    "penalised factors": Case(
        lambda y, w: esl.lasso(TABLE, y, alpha=0.02, sample_weight=w),
        lambda model: model.coef,
        lambda rows: (
            linear_model.Lasso(0.02, tol=1e-12)
            .fit(dummies(rows[COLUMNS]), rows.wage)
            .coef_
        ),
    ),
    "anova": Case(
        lambda y, w: esl.anova(TABLE, y, sample_weight=w),
        lambda table: table.sum_of_squares,
        anova_by_columns,
    ),
    "by_group": Case(
        lambda y, w: esl.by_group(
            esl.ols, TABLE[COLUMNS[1:3]], y, DATA.site, summary=True, sample_weight=w
        ),
        lambda found: jnp.stack(
            [found.summaries.estimate, found.summaries.std_error], 1
        ),
        errors_by_site,
    ),
    "roc_curve": Case(
        lambda y, w: esl.roc_curve(INSURED, y, sample_weight=w),
        lambda curve: curve.auc,
        lambda rows: metrics.roc_auc_score(rows.insured, rows.wage),
        is_smooth_in_y=False,
    ),
    "confusion_matrix": Case(
        lambda y, w: esl.confusion_matrix(
            1 * INSURED, guesses(y), sample_weight=w, n_classes=2
        ),
        lambda table: table.counts,
        lambda rows: metrics.confusion_matrix(rows.insured == "yes", rows.wage > 6),
        is_smooth_in_y=False,
    ),
    "bootstrap": Case(
        lambda y, w: esl.bootstrap(weighted_mean, y, None, KEY, 50, sample_weight=w),
        lambda boot: boot.estimate,
        lambda rows: rows.wage.mean(),
    ),
}


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


def expected(case):
    return case.peer(DATA.assign(one=1.0).loc[DATA.index.repeat(COUNTS)])


def with_nan(row):
    return np.where(np.arange(len(Y)) == row, np.nan, Y)


@pytest.mark.usefixtures("x32")
def test_in_float32_it_matches_its_peer_compiles_once_and_is_saved(case, tmp_path):
    result = esl.check(case.call(Y, WEIGHT))
    assert case.output(result).dtype == np.float32
    assert_allclose(case.output(result), expected(case), rtol=1e-3, atol=1e-5)
    with compilations() as compiled:
        case.call(Y + 0.5, WEIGHT[::-1])
    assert compiled == []
    with pytest.raises(ValueError, match=rf"\[{LIVE}\b"):
        case.call(with_nan(LIVE), WEIGHT)
    esl.save(tmp_path / "result", result)
    assert_array_equal(case.output(esl.load(tmp_path / "result")), case.output(result))


def test_under_jit_weights_count_repeats_and_a_bad_member_fails_alone(case):
    def member(y, weight):
        result = case.call(y, weight)
        return result.status, case.output(result)

    responses = np.stack([with_nan(DEAD), with_nan(LIVE)])
    status, outputs = jax.jit(jax.vmap(member))(responses, np.stack([WEIGHT] * 2))
    assert_array_equal(status, [esl.Status.OK, esl.Status.BAD_INPUT])
    assert_allclose(outputs[0], expected(case), rtol=1e-6)
    assert np.isnan(outputs[1]).any()


def test_derivatives_match_finite_differences(case):
    def total(y, weight):
        return jnp.log1p(case.output(case.call(y, weight)) ** 2).sum()

    if case is CASES["bootstrap"]:
        assert_derivatives(lambda y: total(y, WEIGHT), Y)
    elif case.is_smooth_in_y:
        assert_derivatives(total, Y, WEIGHT + 0.5)
    else:
        assert_derivatives(lambda weight: total(Y, weight), WEIGHT + 0.5)


@pytest.mark.usefixtures("x32")
def test_a_plain_statistic_has_the_errors_of_scipys_bootstrap_in_float32():
    ours = esl.bootstrap(np.median, Y, key=KEY, n_resamples=1000)
    theirs = stats.bootstrap((Y,), np.median, method="percentile", rng=0)
    assert_allclose(ours.std_error, theirs.standard_error, rtol=0.1)
    assert_allclose(ours.interval(), theirs.confidence_interval, atol=0.03)
