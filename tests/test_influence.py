from functools import partial

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from own_fits import classification, own_ridge, regression
from sklearn.model_selection import LeaveOneOut, cross_val_predict

import esljax as esl
from benchmarks.peers import sklearn_logistic

X, y = regression()
OLS = partial(own_ridge, alpha=0.0)


@pytest.mark.quick
def test_least_squares_has_its_closed_forms():
    peer = sm.OLS(y, sm.add_constant(X)).fit(cov_type="HC0")
    deleted = peer.get_influence()
    leverage = deleted.hat_matrix_diag
    found = esl.influence(OLS, X, y, prediction_error=True)
    change = peer.params - deleted.params_not_obsi
    assert_allclose(found.derivative, change[:, 1:] * (1 - leverage[:, None]))
    assert_allclose(found.leave_one_out, peer.params[1:] - found.derivative)
    assert_allclose(found.std_error, peer.bse[1:])
    assert_allclose(found.loo_loss, (peer.resid * (1 + leverage)) ** 2)
    assert_allclose(found.loo_error, np.mean(deleted.resid_press**2), rtol=0.05)


def test_logistic_regression_is_near_real_refits():
    X, labels = classification(n=200)
    peer = sklearn_logistic(0, solver="newton-cholesky", tol=1e-10)
    found = jax.jit(
        lambda X: esl.influence(
            esl.logistic, X, labels, prediction_error=True, loss="log_loss"
        )
    )(X)
    refits = [
        peer.fit(np.delete(X, i, 0), np.delete(labels, i)).coef_[0] for i in range(20)
    ]
    change = np.array(refits) - found.estimate
    assert_allclose(
        found.leave_one_out[:20] - found.estimate,
        change,
        atol=0.1 * np.abs(change).max(),
    )
    proba = cross_val_predict(peer, X, labels, cv=LeaveOneOut(), method="predict_proba")
    losses = -np.log(np.where(labels == "low", proba[:, 1], proba[:, 0]))
    assert_allclose(found.loo_loss, losses, rtol=0.03)


def test_weights_count_repeats_for_any_statistic():
    weight = np.arange(40.0) % 3
    holes = np.where(weight[:, None] > 0, X, np.nan), np.where(weight > 0, y, np.nan)
    found = esl.influence(
        OLS,
        *holes,
        lambda m: {"all": m.coef, "level": m.intercept},
        sample_weight=weight,
    )
    rows = np.arange(40).repeat(weight.astype(int))
    peer = sm.OLS(y[rows], sm.add_constant(X[rows])).fit(cov_type="HC0")
    assert_allclose([found.std_error["level"], *found.std_error["all"]], peer.bse)
    assert_array_equal(found.derivative["all"][::3], 0)


def test_undefined_statistic_is_reported():
    with pytest.warns(esl.FitWarning, match="NOT_FINITE"):
        assert not esl.influence(OLS, X, y, lambda model: model.coef / 0).ok
