"""The deviance as the loss of an assessment, against statsmodels."""

from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from own_fits import slope
from scipy import special, stats

import esljax as esl

poisson = partial(esl.glm, family="poisson")
N = 80
rng = np.random.default_rng(0)
X = rng.normal(size=(N, 3))
OFFSET = np.log(rng.uniform(0.1, 20, N))
Y = 1.0 * rng.poisson(np.exp(OFFSET + X @ [0.6, 0.0, -0.3]))
IDS = np.arange(N) % 4
DESIGN = sm.add_constant(X)


def peer_eta(train, y=Y, family=None):
    family = family or sm.families.Poisson()
    fitted = sm.GLM(y[train], DESIGN[train], family, offset=OFFSET[train]).fit(
        tol=1e-13
    )
    return DESIGN @ fitted.params + OFFSET


def held_out_eta(ids, *model):
    by_fold = np.array([peer_eta(ids != fold, *model) for fold in np.unique(ids)])
    return by_fold[ids, np.arange(N)]


def deviances(y, eta):
    return 2 * (stats.poisson.logpmf(y, y) - stats.poisson.logpmf(y, np.exp(eta)))


def test_folds_average_the_deviance_and_still_predict_the_mean():
    y, theirs = Y + 0.5, sm.families.Gamma(sm.families.links.Log())
    mean = np.exp(held_out_eta(IDS, y, theirs))
    gamma = partial(esl.glm, family="gamma")
    cv = esl.cross_validate(gamma, X, y, IDS, "deviance", offset=OFFSET)
    assert_allclose(cv.mean_loss, theirs.deviance(y, mean) / N, rtol=1e-6)
    assert_allclose(cv.predictions, mean, rtol=1e-6)


@pytest.mark.parametrize(
    "fit",
    [
        esl.pipeline(esl.standardize, poisson),
        partial(esl.glm_path, family="poisson", alphas=[0.0], l1_ratio=0),
        partial(esl.glm_cv, family="poisson", alphas=[0.0], l1_ratio=0, folds=2),
    ],
    ids=["pipeline", "path", "tuned"],
)
def test_the_family_is_found_inside_a_larger_model(fit):
    cv = esl.cross_validate(fit, X, Y, IDS, "deviance", offset=OFFSET)
    assert_allclose(cv.mean_loss, deviances(Y, held_out_eta(IDS)).mean(), rtol=1e-7)


def test_a_formula_gives_the_linear_predictor_of_a_glm_and_a_gam():
    table = pd.DataFrame(X, columns=[*"abc"]).assign(y=Y, known=OFFSET)
    expected = peer_eta(IDS >= 0)
    model = poisson("y ~ a + b + c + offset(known)", table)
    assert_allclose(model.linear_predictor(table), expected, atol=1e-8)
    # So large a penalty leaves a straight line.
    straight = partial(esl.gam, family="poisson", alpha=1e9)
    formula = "y ~ s(a) + b + c + offset(known)"
    assert_allclose(
        straight(formula, table).linear_predictor(table), expected, atol=1e-4
    )


def test_resamples_and_influence_take_the_deviance():
    options = {"offset": OFFSET, "loss": "deviance"}
    eta = peer_eta(IDS >= 0)
    boot = esl.bootstrap(
        poisson, X, Y, jax.random.key(0), 20, out_of_bag=True, **options
    )
    assert_allclose(boot.error.training, deviances(Y, eta).mean())
    assert_allclose(boot.error.no_information, deviances(Y[:, None], eta).mean())
    found = esl.influence(poisson, X, Y, prediction_error=True, **options)
    left_out = deviances(Y, held_out_eta(np.arange(N))).mean()
    assert abs(found.loo_error - left_out) < (left_out - boot.error.training) / 4


def test_the_deviance_has_its_gradient_in_the_penalty():
    def loss(alpha):
        fit = partial(poisson, alpha=alpha)
        return esl.cross_validate(fit, X, Y, IDS, "deviance", offset=OFFSET).mean_loss

    assert_allclose(jax.grad(loss)(0.5), slope(loss, 0.5, 1.0), rtol=1e-5)


def test_a_confident_mistake_keeps_its_deviance_in_float32(x32):
    x = np.append(X[:, 0], 30.0)
    y = np.append(X[:, 0] + X[:, 1] > 0, False)
    fitted = sm.Logit(y[:N], sm.add_constant(x[:N])).fit(disp=0)
    expected = -2 * special.log_expit(-fitted.params @ [1, 30])
    fit, periods = partial(esl.glm, family="binomial"), np.append(IDS // 2, 2)
    cv = esl.cross_validate(fit, x, y, periods, "deviance", forward=True)
    assert expected > 50
    assert_allclose(cv.fold_loss[-1], expected, rtol=1e-4)


def test_what_has_no_deviance_says_so():
    with pytest.raises(ValueError, match="needs one model with a family"):
        esl.cross_validate(esl.ols, X, Y, IDS, "deviance")
    negative = np.append(Y[:-1], -1)
    with pytest.raises(ValueError, match="non-negative"):
        esl.cross_validate(poisson, X, negative, IDS, "deviance", forward=True)
