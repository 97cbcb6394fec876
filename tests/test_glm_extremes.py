"""Responses that are huge, tiny, rare or hardly dispersed are fitted right, or flagged."""

import warnings

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from checks import exhaustive
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats

import esljax as esl
from esljax import families

N = 80
rng = np.random.default_rng(0)
X, OFFSET = rng.normal(size=(N, 3)).astype("f4"), rng.normal(size=N) / 2
DESIGN, links = sm.add_constant(X.astype(float)), sm.families.links


def counts(mean, theta, size):
    rng = np.random.default_rng(1)
    return 1.0 * rng.poisson(rng.gamma(theta, mean / theta, (size, N)))


@pytest.mark.filterwarnings("ignore:.*link function does not respect")
@pytest.mark.parametrize(
    ("family", "theirs", "widest"),
    [
        (
            families.InverseGaussian(link="inverse_squared"),
            sm.families.InverseGaussian(),
            6,
        ),
        exhaustive(families.Gaussian("log"), sm.families.Gaussian(links.Log()), 12),
        exhaustive(
            families.InverseGaussian(link="identity"),
            sm.families.InverseGaussian(links.Identity()),
            8,
        ),
        exhaustive(families.Gamma(link="inverse"), sm.families.Gamma(), 12),
    ],
)
def test_inference_does_not_depend_on_the_units_of_the_response(family, theirs, widest):
    y, repeats = np.random.default_rng(1).gamma(50, np.exp(X[:, 0] / 10) / 50), 100
    expected = sm.GLM(y.repeat(repeats), DESIGN.repeat(repeats, 0), theirs).fit()
    cooks = expected.get_influence(observed=False).cooks_distance[0][::repeats]
    rows = {"sample_weight": np.full(N, repeats)}
    for power in range(-20, 21, 2):
        with warnings.catch_warnings(action="ignore", category=esl.FitWarning):
            model = esl.glm(X, y * 10.0**power, family=family, **rows)
            table = esl.summary(model, X, y * 10.0**power, **rows)
            influence = esl.diagnostics(model, X, y * 10.0**power, **rows)
        assert (table.ok and influence.ok) or abs(power) > widest
        if table.ok:
            assert_allclose(table.statistic[1:], expected.tvalues[1:], 5e-3, 5e-3)
        if influence.ok:
            assert_allclose(influence.cooks_distance, cooks, atol=5e-3 * cooks.max())


def test_large_counts_with_a_large_theta_converge_in_float32():
    @jax.jit
    @jax.vmap
    def fit(y):
        return esl.glm(X, y, family="negative_binomial", offset=OFFSET)

    shape = np.exp(OFFSET + X[:, 0] / 3)
    for mean, theta in [(1e4, 1e3), (1e4, 1e12), (1e6, 1e12), (1e8, 1e3), (1e8, 1e12)]:
        y = counts(mean * shape, theta, 50).astype("f4")
        models = fit(y)
        assert_array_equal(models.status, 0)
        family = sm.families.NegativeBinomial(alpha=1 / float(models.family.theta[0]))
        expected = sm.GLM(y[0], DESIGN, family, offset=OFFSET).fit()
        assert_allclose(models.coef[0], expected.params[1:], atol=1e-5)


@pytest.mark.parametrize("signal", [1, 5])
def test_a_path_converges_while_theta_grows_without_bound(signal):
    def path(y):
        return esl.glm_path(
            X, y, family="negative_binomial", n_alphas=30, offset=OFFSET
        )

    X = DESIGN[:, 1:]
    ys = counts(30 * np.exp(signal * X @ [0.5, 0.3, -0.2] + OFFSET), 1e6, 20)
    paths = jax.vmap(path)(ys)
    assert_array_equal(paths.status, 0)
    assert_array_equal(paths.coef[:, 0], 0)
    for step in range(30):
        model = jax.tree.map(lambda leaf: leaf[0], paths)[step]
        mean, theta = (
            np.asarray(model.predict(X, offset=OFFSET)),
            float(model.family.theta),
        )
        score = (ys[0] - mean) / (1 + mean / theta) @ X / N
        assert_allclose(abs(score).max(), paths.alphas[0, step], rtol=1e-4)


def test_the_null_model_of_rare_probit_events_with_an_offset():
    trials, family = np.full(N, 1e4), families.Binomial("probit")

    @jax.vmap
    def null_deviance(y):
        rows = {"offset": OFFSET, "sample_weight": trials}
        model = esl.glm(X, y, family=family, **rows)
        return esl.summary(model, X, y, **rows).null_deviance

    def expected(y):
        def deviance(level):
            p = special.ndtr(level + OFFSET)
            return (
                2 * trials @ (special.rel_entr(y, p) + special.rel_entr(1 - y, 1 - p))
            )

        return optimize.minimize_scalar(deviance, bounds=(-8, 0)).fun

    ys = counts(np.geomspace(0.2, 30, 40)[:, None], 1e6, 40) / trials
    assert_allclose(null_deviance(ys.astype("f4")), [*map(expected, ys)], rtol=5e-3)


@pytest.mark.parametrize("alpha", [exhaustive(0), 0.01])
def test_huber_keeps_its_digits_far_from_zero(alpha):
    noise = np.random.default_rng(1).standard_t(2, N)
    y = (X[:, 0] + noise + 1e5).astype("f4")
    model = esl.glm(X, y, family=families.Huber(0.3), alpha=alpha, l1_ratio=1.0)

    def objective(b):
        miss = DESIGN @ b - (y - 1e5)
        return special.huber(0.3, miss).mean() + alpha * abs(b[1:]).sum()

    options = {"xatol": 1e-9, "fatol": 1e-14, "maxfev": 10**4}
    best = optimize.minimize(
        objective, [0, 1, 0, 0], (), "Nelder-Mead", options=options
    )
    assert_allclose(model.coef, best.x[1:], atol=1e-4)


@pytest.mark.exhaustive
def test_an_additive_model_of_large_counts_converges_in_float32():
    mean = 1e6 * np.exp(X[:, 0] / 3)
    model = esl.gam(X[:, 0], counts(mean, 1e4, 1)[0], family="negative_binomial")
    assert model.ok
    assert_allclose(model.predict(X[:, 0]), mean, rtol=0.02)


def test_the_aic_of_a_gaussian_with_a_link_takes_precisions():
    rng = np.random.default_rng(2)
    weight = rng.uniform(0.1, 9, N)
    y = np.exp(2 + X[:, 0] / 4) + rng.normal(size=N) / np.sqrt(weight)
    mean = (
        sm.GLM(y, DESIGN, sm.families.Gaussian(links.Log()), var_weights=weight)
        .fit()
        .mu
    )
    sigma = np.sqrt(np.mean(weight * (y - mean) ** 2) / weight)
    model = esl.glm(X, y, family=families.Gaussian("log"), sample_weight=weight)
    table = esl.summary(model, X, y, sample_weight=weight, weighting="precision")
    assert_allclose(
        table.aic, 2 * 5 - 2 * stats.norm.logpdf(y, mean, sigma).sum(), 1e-5
    )


def test_huber_gives_no_errors_from_the_few_rows_that_it_interpolates():
    y = 100 * (X[:, 0] + np.random.default_rng(3).normal(size=N))
    narrow = families.Huber(1.345)
    model = esl.glm(X, y, family=narrow)
    for infer in (
        lambda: esl.summary(model, X, y),
        lambda: esl.likelihood_ratio_test(X, y, [1], family=narrow),
    ):
        with pytest.warns(esl.FitWarning, match="raise a Huber loss's delta"):
            assert np.isnan(infer().p_value).all()
    scan = esl.association_scan(X[:, :2], y, X[:, 2:], narrow)
    assert scan.status[0] == esl.Status.TOO_FEW_ROWS
    # The smaller fit may have few such rows, since it gives no dispersion.
    y += 1e4 * X[:, 1]
    assert esl.likelihood_ratio_test(X, y, [1], family=families.Huber(134.5)).ok


@pytest.mark.parametrize("l1_ratio", [1e-3, exhaustive(1e-6)])
def test_a_path_that_is_nearly_a_ridge_meets_its_conditions(l1_ratio):
    y = np.random.default_rng(4).poisson(np.exp(X[:, 0]))
    path = esl.glm_path(
        DESIGN[:, 1:], y, family="poisson", l1_ratio=l1_ratio, n_alphas=5
    )
    score = (y - np.asarray(path.predict(DESIGN[:, 1:]))) @ X / N
    coef, alphas = np.asarray(path.coef), np.asarray(path.alphas)[:, None]
    excess = np.sign(score) * np.maximum(abs(score) - alphas * l1_ratio, 0)
    assert_allclose(alphas * (1 - l1_ratio) * coef, excess, atol=1e-7)


def test_float32_finishes_the_small_steps_that_a_large_ridge_leaves():
    rng = np.random.default_rng(5)
    rows = (rng.normal(size=(40, 60)) * 10 ** rng.uniform(-3, 4, 60)).astype("f4")
    options = {"l1_ratio": 0.9, "n_alphas": 15, "column_groups": np.arange(60) // 4}
    assert esl.glm_path(rows, 1 + rng.poisson(5, 40), family="poisson", **options).ok
