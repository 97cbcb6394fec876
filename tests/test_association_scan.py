import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal

import esljax as esl
from examples import association_scan as scan

pytestmark = pytest.mark.usefixtures("x32")


def test_responses_agree_with_statsmodels_and_an_empty_one_is_flagged():
    X, responses = scan.simulate_responses(np.random.default_rng(0), 40, 300, 4)
    responses[-1] = np.nan
    log_p, status = scan.scan_responses(X, responses)
    design = sm.add_constant(X.astype(float))
    fits = (
        sm.OLS(y, design, missing="drop").fit() for y in responses[:-1].astype(float)
    )
    expected = np.log([fit.pvalues[1] for fit in fits])
    assert_allclose(log_p[:-1], expected, rtol=1e-5, atol=1e-5)
    assert_array_equal(status, [0] * 39 + [esl.Status.TOO_FEW_ROWS])


def test_constant_and_separating_markers_are_flagged_and_harm_no_others():
    covariates, markers, disease = scan.simulate_markers(
        np.random.default_rng(0), 8, 300
    )
    log_p, status = map(np.asarray, scan.scan_markers(covariates, markers, disease))
    assert_array_equal(status, [0, esl.Status.SINGULAR, esl.Status.SEPARATED, *[0] * 5])
    assert np.isnan(log_p[1:3]).all()
    designs = (
        np.c_[np.ones(300), covariates, marker] for marker in markers[status == 0]
    )
    expected = [sm.Logit(disease, X).fit(disp=False).pvalues[-1] for X in designs]
    assert_allclose(log_p[status == 0], np.log(expected), rtol=1e-5, atol=1e-5)
