"""A built-in family with its loss or mean replaced is fitted by the replacement."""

import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, special

import esljax as esl
from esljax import families

rng = np.random.default_rng(0)
X = rng.normal(size=(80, 3))
DESIGN = sm.add_constant(X)
COUNTS = 1.0 * rng.poisson(np.exp(1 + X @ [0.6, 0.0, -0.3]))
LABELS = 1.0 * (np.median(COUNTS) < COUNTS)
PROBIT = sm.families.Binomial(sm.families.links.Probit())


class Doubled:
    """The same model in a linear predictor of half the size."""

    def loss(self, eta, y):
        return super().loss(2 * eta, y)

    def mean(self, eta):
        return super().mean(2 * eta)


def doubled(family):
    return type(f"Doubled{family.__name__}", (Doubled, family), {})


def parameters(model):
    return np.append(model.intercept, model.coef)


@pytest.mark.parametrize(
    ("family", "theirs", "y"),
    [
        (doubled(families.Binomial)(), sm.families.Binomial(), LABELS),
        (doubled(families.Binomial)("probit"), PROBIT, LABELS),
        (doubled(families.Poisson)(), sm.families.Poisson(), COUNTS),
        (doubled(families.Tweedie)(1.5), sm.families.Tweedie(var_power=1.5), COUNTS),
        (
            doubled(families.NegativeBinomial)(2.0),
            sm.families.NegativeBinomial(alpha=0.5),
            COUNTS,
        ),
    ],
    ids=["logit", "probit", "poisson", "tweedie", "negative_binomial"],
)
def test_a_new_link_changes_the_fit_and_its_errors(family, theirs, y):
    expected = sm.GLM(y, DESIGN, theirs).fit(tol=1e-13)
    model = esl.glm(X, y, family=family)
    assert_allclose(2 * parameters(model), expected.params, rtol=1e-6)
    assert_allclose(model.predict(X), expected.fittedvalues, rtol=1e-6)
    assert_allclose(2 * esl.summary(model, X, y).std_error, expected.bse, rtol=1e-5)


def test_a_subclass_of_huber_may_call_the_loss_that_it_replaces():
    def loss(b):
        return special.huber(1.0, DESIGN @ b - COUNTS).sum()

    def gradient(b):
        return np.clip(DESIGN @ b - COUNTS, -1, 1) @ DESIGN

    expected = optimize.minimize(loss, np.zeros(4), jac=gradient, tol=1e-12).x
    model = esl.glm(X, COUNTS, family=doubled(families.Huber)(1.0))
    assert_allclose(2 * parameters(model), expected, rtol=1e-6)


def test_a_gaussian_with_another_mean_is_not_fitted_by_least_squares():
    class Exponential(families.Gaussian):
        def mean(self, eta):
            return jnp.exp(eta)

    theirs = sm.families.Gaussian(sm.families.links.Log())
    expected = sm.GLM(COUNTS + 1, DESIGN, theirs).fit(tol=1e-14).params
    model = esl.glm(X, COUNTS + 1, family=Exponential())
    assert_allclose(parameters(model), expected, rtol=1e-6)


def test_a_new_loss_keeps_the_range_of_the_response_but_not_the_likelihood():
    family = doubled(families.Poisson)()
    with pytest.raises(ValueError, match="y must be non-negative"):
        esl.glm(X, COUNTS - 1, family=family)
    assert np.isnan(esl.summary(esl.glm(X, COUNTS, family=family), X, COUNTS).aic)


def test_a_subclass_that_replaces_neither_keeps_the_likelihood():
    class Claims(families.Poisson):
        title = "Claims"

    expected = sm.GLM(COUNTS, DESIGN, sm.families.Poisson()).fit().aic
    assert_allclose(
        esl.summary(esl.glm(X, COUNTS, family=Claims()), X, COUNTS).aic, expected
    )


def test_theta_is_not_estimated_under_another_loss():
    with pytest.raises(ValueError, match="theta cannot be estimated"):
        doubled(families.NegativeBinomial)()
