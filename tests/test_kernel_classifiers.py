"""Kernel densities against SciPy and scikit-learn, and local logits against statsmodels."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from sklearn.neighbors import KernelDensity

import esljax as esl
from benchmarks.peers import sklearn_logistic

RNG = np.random.default_rng(0)
X = RNG.normal(size=(90, 2))
CODES = np.digitize(X[:, 0] + RNG.normal(size=90), [-0.5, 0.5])
X_NEW = np.array([[-1.0, 0.5], [0.0, 0.0], [1.2, -0.7], [30.0, 0.0]])


def laplace(t):
    return np.e ** (-t)


def test_default_bandwidth_is_silvermans_rule():
    counts = np.random.default_rng(1).integers(0, 3, 90)
    model = esl.kernel_density(X[:, 0], sample_weight=counts)
    peer = stats.gaussian_kde(X[:, 0].repeat(counts), "silverman")
    assert_allclose(model.log_density(X_NEW[:, 0]), peer.logpdf(X_NEW[:, 0]))


@pytest.mark.parametrize(
    ("kernel", "name"), [("epanechnikov", "epanechnikov"), (laplace, "exponential")]
)
def test_density_matches_scikit_learn(kernel, name):
    model = esl.kernel_density(X, bandwidth=0.8, kernel=kernel)
    peer = KernelDensity(bandwidth=0.8, kernel=name).fit(X)
    assert_allclose(model.density(X_NEW), np.exp(peer.score_samples(X_NEW)), rtol=1e-6)


def test_default_compact_density_has_unit_mass_and_the_gaussian_variance():
    x, grid = X[:, 0], np.linspace(-6, 6, 2001)
    density = np.asarray(esl.kernel_density(x, kernel="tricube").density(grid))
    added = (x.std(ddof=1) * (4 / 3 / 90) ** 0.2) ** 2
    assert_allclose(np.trapezoid(density, grid), 1, rtol=1e-6)
    assert_allclose(
        np.trapezoid(density * grid**2, grid), np.mean(x**2) + added, rtol=1e-6
    )


def test_constant_column_has_no_default_bandwidth():
    with pytest.warns(esl.FitWarning, match="Pass bandwidth"):
        esl.kernel_density(np.full(90, 0.7), kernel="tricube")


@pytest.mark.quick
@pytest.mark.parametrize("naive", [False, True])
def test_classifier_is_bayes_rule_and_an_absent_class_gets_zero(naive):
    priors, p = np.array([0.2, 0.3, 0.4, 0.1]), 1 if naive else 2

    def log_density(rows):
        width = rows.std(axis=0, ddof=1) * (4 / (p + 2) / len(rows)) ** (1 / (p + 4))
        terms = stats.norm.logpdf(X_NEW[:, None], rows, width)
        terms = terms if naive else terms.sum(axis=2, keepdims=True)
        return special.logsumexp(terms, axis=1, b=1 / len(rows)).sum(axis=1)

    scores = [np.log(priors[k]) + log_density(X[k == CODES]) for k in range(3)]
    expected = np.pad(special.softmax(scores, axis=0).T, [(0, 0), (0, 1)])
    model = esl.kernel_density_classifier(
        X, CODES, naive=naive, priors=priors, n_classes=4
    )
    assert_allclose(model.predict_proba(X_NEW), expected, atol=1e-12)


def test_classifier_ignores_a_constant_column_and_has_no_class_out_of_reach():
    model = esl.kernel_density_classifier(
        np.c_[X[:, 0], np.ones(90)], CODES, kernel="epanechnikov"
    )
    assert_array_equal(model.predict_index(X_NEW)[np.array([0, 2, 3])], [0, 2, -1])


def test_two_class_local_logistic_is_a_weighted_glm():
    x, y, at = X[:, 0], CODES > 0, X_NEW[:3, 0]

    def logit(x0):
        distance = np.abs(x - x0)
        weights = np.maximum(1 - (distance / np.sort(distance)[71]) ** 3, 0) ** 3
        design, family = np.vander(x - x0, 3), sm.families.Binomial()
        return sm.GLM(y, design, family, var_weights=weights).fit(tol=1e-13).params[-1]

    model = esl.local_logistic(x, y, span=0.8, degree=2)
    assert_allclose(model.decision_function(at), [logit(x0) for x0 in at], rtol=1e-8)


def test_multinomial_local_logistic_matches_scikit_learn():
    def proba(x0):
        weights = np.exp(-((X - x0) ** 2).sum(axis=1) / 2)
        peer = sklearn_logistic(0, solver="newton-cholesky", tol=1e-12)
        return peer.fit(X, CODES, weights).predict_proba(x0[None])[0]

    model = esl.local_logistic(X, CODES, bandwidth=1.0, kernel="gaussian")
    assert_allclose(
        model.predict_proba(X_NEW[:3]), [proba(x) for x in X_NEW[:3]], atol=1e-8
    )


@pytest.mark.usefixtures("x32")
def test_each_window_has_its_own_status():
    x = np.arange(30.0)
    y = np.where(x < 20, x >= 10, x % 2 == 0)
    at = [2.0, 8.5, 25.0, 50.0, np.nan]
    model = esl.local_logistic(x, y, bandwidth=4.0)
    names = ["ONE_CLASS", "SEPARATED", "OK", "TOO_FEW_ROWS", "BAD_INPUT"]
    assert_array_equal(model.local_status(at), [esl.Status[name] for name in names])
    weights = (1 - (np.abs(np.arange(-3, 4)) / 4) ** 3) ** 3
    expected = [0, 0, weights[::2].sum() / weights.sum(), np.nan, np.nan]
    assert_allclose(model.predict_proba(at)[:, 1], expected, atol=1e-5)
    penalised = esl.local_logistic(x, y, bandwidth=4.0, alpha=0.01)
    assert penalised.local_status(at)[1] == esl.Status.OK
    hurried = esl.local_logistic(x, y, bandwidth=4.0, alpha=0.01, max_iter=1)
    assert hurried.local_status(at)[1] == esl.Status.NOT_CONVERGED
