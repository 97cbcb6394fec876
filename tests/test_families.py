"""Every family against R and statsmodels, and one that is written here."""

import itertools
import json
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import shared
import statsmodels.api as sm
from checks import assert_derivatives, exhaustive
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats

import esljax as esl
from esljax import families

N = 80
rng = np.random.default_rng(0)
X = rng.normal(size=(N, 3))
OFFSET = rng.normal(size=N) / 3
MEAN = np.exp(1 + OFFSET + X @ [0.6, 0.0, -0.3])
POSITIVE = rng.gamma(4, MEAN / 4)
COUNTS = 1.0 * rng.poisson(rng.gamma(2, MEAN / 2))
SUCCESS = 1.0 * (rng.random(N) < MEAN / (3 + MEAN))
WEIGHT = rng.integers(0, 4, N).astype(float)
ROWS = {"offset": OFFSET, "sample_weight": WEIGHT}
REPEATED = np.arange(N).repeat(WEIGHT.astype(int))
DESIGN, links = sm.add_constant(X), sm.families.links

CASES = """
    poisson_offset poisson_weighted poisson_lasso poisson_elastic_net gamma_log gamma_inverse
    inverse_gaussian_log probit cloglog tweedie negative_binomial_given negative_binomial
    cox_efron cox_breslow cox_efron_weighted median ninth_decile clustered
""".split()  # noqa: SIM905


def parameters(model):
    return np.append(model.intercept, model.coef)


def peer(y, family, columns=slice(None), **options):
    rows = DESIGN[REPEATED][:, columns]
    model = sm.GLM(y[REPEATED], rows, family, offset=OFFSET[REPEATED])
    return model.fit(tol=1e-14, atol=0, rtol=1e-14, maxiter=500, **options)


@pytest.mark.parametrize("dtype", [pytest.param(float, id="f8"), "f4"])
@pytest.mark.parametrize("name", CASES)
def test_matches_r(name, dtype):
    file = json.loads(shared.path("reference", "models.json").read_text())
    (case,) = (case for case in file["cases"] if case["id"] == name)
    data = {k: np.array(v, dtype) for k, v in file["data"][case["data"]].items()}
    rows = {"sample_weight": data.get("weight")}
    rows |= {"offset": data["offset"]} if "offset" in data else {}
    args, expect = dict(case["args"]), case["expect"]
    if isinstance(args.get("family"), dict):
        ((family, options),) = args["family"].items()
        args["family"] = getattr(families, family)(**options)
    model = getattr(esl, case["fit"])(data["X"], data["y"], **rows, **args)
    table = partial(esl.summary, model, data["X"], data["y"], **rows)
    found = {
        "estimate": lambda: parameters(model),
        "coef": lambda: model.coef,
        "deviance": lambda: model.deviance,
        "theta": lambda: model.family.theta,
        "predict": lambda: model.predict(data["X_new"], offset=data.get("offset_new")),
        "std_error": lambda: table().std_error,
        "p_value": lambda: table().p_value,
        "cluster_std_error": lambda: (
            table(covariance="cluster", groups=data["cluster"]).std_error
        ),
    }
    rtol, atol = (1e-5, 1e-300) if dtype is float else (5e-3, 1e-30)
    for key, expected in expect.items():
        assert_allclose(found[key](), expected, rtol=rtol, atol=atol, err_msg=key)


class OwnGamma(families.Family):
    def loss(self, eta, y):
        return y * jnp.exp(-eta) - 1 + eta - jnp.log(y)

    def mean(self, eta):
        return jnp.exp(eta)


PEERS = {
    "gamma": (families.Gamma(), POSITIVE, sm.families.Gamma(links.Log())),
    "probit": (
        families.Binomial("probit"),
        SUCCESS,
        sm.families.Binomial(links.Probit()),
    ),
    "own": (OwnGamma(), POSITIVE, sm.families.Gamma(links.Log())),
    "cloglog": (
        families.Binomial("cloglog"),
        SUCCESS,
        sm.families.Binomial(links.CLogLog()),
    ),
    "inverse_gaussian": (
        families.InverseGaussian(),
        POSITIVE,
        sm.families.InverseGaussian(links.Log()),
    ),
    "tweedie": (families.Tweedie(1.3), COUNTS, sm.families.Tweedie(var_power=1.3)),
    "negative_binomial": (
        families.NegativeBinomial(2.0),
        COUNTS,
        sm.families.NegativeBinomial(alpha=0.5),
    ),
    "log_gaussian": (
        families.Gaussian("log"),
        POSITIVE,
        sm.families.Gaussian(links.Log()),
    ),
    "root_poisson": (
        families.Poisson(link="sqrt"),
        COUNTS + 3,
        sm.families.Poisson(links.Sqrt()),
    ),
}


@pytest.mark.filterwarnings("ignore:.*link function does not respect")
@pytest.mark.parametrize(
    "name", [*list(PEERS)[1:3], *map(exhaustive, ["gamma", *list(PEERS)[3:]])]
)
def test_inference_matches_statsmodels(name):
    family, y, theirs = PEERS[name]
    expected = peer(y, theirs, use_t=family.free_dispersion)
    model = esl.glm(X, y, family=family, **ROWS)
    table = esl.summary(model, X, y, **ROWS)
    assert_allclose(table.estimate, expected.params, rtol=1e-5)
    assert_allclose(table.std_error, expected.bse, rtol=1e-5)
    assert_allclose(table.p_value, expected.pvalues, rtol=1e-3)
    assert_allclose(table.sigma**2, expected.scale, rtol=1e-5)
    assert_allclose([model.deviance, table.deviance], expected.deviance)
    assert_allclose(table.null_deviance, peer(y, theirs, [0]).deviance)
    if name in ("gamma", "probit", "inverse_gaussian", "negative_binomial"):
        scale = expected.deviance / WEIGHT.sum() if family.free_dispersion else 1
        assert_allclose(
            table.log_likelihood, theirs.loglike(y[REPEATED], expected.mu, scale=scale)
        )
    assert "residual degrees" in str(table)

    test = esl.likelihood_ratio_test(X, y, [1, 2], family=family, **ROWS)
    rise = (peer(y, theirs, [0, 1]).deviance - expected.deviance) / expected.scale
    assert_allclose(test.p_value, stats.chi2.sf(rise, 2), rtol=1e-4)

    rows, influence = (
        esl.diagnostics(model, X, y, **ROWS),
        expected.get_influence(observed=False),
    )
    assert_allclose(rows.leverage[REPEATED], influence.hat_matrix_diag, rtol=1e-4)
    assert_allclose(
        rows.standardized_residual[REPEATED], influence.resid_studentized, atol=1e-5
    )
    assert_allclose(
        rows.cooks_distance[REPEATED], influence.cooks_distance[0], atol=1e-6
    )

    band = esl.predict_interval(model, X, y, X[:5], **ROWS, offset_new=OFFSET[:5])
    eta = DESIGN[:5] @ expected.params + OFFSET[:5]
    error = np.sqrt((DESIGN[:5] @ expected.cov_params() * DESIGN[:5]).sum(axis=1))
    law = stats.t(expected.df_resid) if family.free_dispersion else stats.norm
    assert_allclose(
        band.conf_low, theirs.link.inverse(eta - law.isf(0.025) * error), rtol=1e-5
    )
    assert_allclose(band.std_error, error * theirs.link.inverse_deriv(eta), rtol=1e-5)


@pytest.mark.filterwarnings("ignore:The .* link function does not respect")
@pytest.mark.parametrize("link", ["identity", "inverse"])
def test_a_band_stops_where_a_power_link_ends(link):
    x, y, new = X[:12, 1:2], POSITIVE[:12], np.linspace(-6, 6, 25)[:, None]
    model = esl.glm(x, y, family=families.Gamma(link=link))
    band = esl.predict_interval(model, x, y, new)

    links = sm.families.links
    theirs = links.Identity() if link == "identity" else links.InversePower()
    fit = sm.GLM(y, sm.add_constant(x), sm.families.Gamma(theirs)).fit(tol=1e-14)
    design = sm.add_constant(new)
    eta = design @ fit.params
    half = stats.t.isf(0.025, 10) * np.sqrt((design @ fit.cov_params() * design).sum(1))
    assert ((eta > 0) & (eta < half)).any()
    with np.errstate(divide="ignore"):
        ends = theirs.inverse(np.maximum([eta - half, eta + half], 0))
    expected = np.where(eta > 0, np.sort(ends, axis=0), np.nan)
    assert_allclose([band.conf_low, band.conf_high], expected, rtol=1e-4)


def test_a_family_of_two_methods_gets_a_path_and_cross_validation():
    options = {"folds": np.arange(N) % 4, "n_alphas": 4, **ROWS}
    own, known = (
        esl.glm_cv(X, POSITIVE, family=f, **options) for f in (OwnGamma(), "gamma")
    )
    assert_allclose(own.alphas, known.alphas)
    assert_allclose(own.mean_loss, known.mean_loss, rtol=1e-6)


@pytest.mark.parametrize("dtype", [float, exhaustive("f4")])
def test_huber_meets_its_conditions_in_any_units(dtype):
    y = X @ [1.0, 0, -2] + np.random.default_rng(1).standard_cauchy(N)
    for unit, delta, alpha in [
        (1, 1.3, 0),
        (1e-6, 1.3, 0.1),
        (1e6, 0.05, 0.005),
        (1, 1e3, 0),
    ]:
        model = esl.glm(
            X.astype(dtype),
            unit * (y + 50),
            family=families.Huber(delta * unit),
            alpha=alpha * unit,
            l1_ratio=1.0,
            sample_weight=WEIGHT,
        )
        coef = np.asarray(model.coef, float) / unit
        slopes = np.clip(y + 50 - X @ coef - model.intercept / unit, -delta, delta)
        score, atol = (
            (WEIGHT * slopes) @ DESIGN / WEIGHT.sum(),
            1e-7 if dtype is float else 1e-4,
        )
        assert_allclose(
            score[1:][coef != 0], alpha * np.sign(coef[coef != 0]), atol=atol
        )
        assert (abs(score) <= np.r_[0, [alpha] * 3] + atol).all()


@pytest.mark.parametrize("dtype", ["f8", "f4"])
def test_unpenalised_huber_meets_its_conditions_whatever_the_outliers(dtype):
    noise = np.random.default_rng(1).normal(size=N)
    for unit, shift, outlier, delta in itertools.product(
        [1, 1e-6], [0, 300], [0, 30, 1e4, 1e8], [0.3, 1.345, 1e3]
    ):
        y = (
            X @ [1.0, 0, -2]
            + shift
            + noise
            + OFFSET
            + outlier * (np.arange(N) % 19 == 0)
        )
        model = esl.glm(
            X.astype(dtype),
            unit * y,
            family=families.Huber(delta * unit),
            offset=unit * OFFSET,
            sample_weight=WEIGHT,
        )
        fit = np.append(model.intercept, model.coef).astype(float) / unit
        slopes = np.clip(y - OFFSET - DESIGN @ fit, -delta, delta)
        score = (WEIGHT * slopes) @ DESIGN / (WEIGHT @ abs(slopes))
        assert_allclose(score, 0, atol=1e-7 if dtype == "f8" else 3e-4)


@pytest.mark.parametrize("dtype", ["f8", "f4"])
def test_probits_loss_and_derivatives_hold_far_into_both_tails(dtype):
    eta = np.r_[np.linspace(-12, 12, 97), -30, -300].astype(dtype)
    family, ones, exact = (
        families.Binomial("probit"),
        np.ones_like(eta),
        eta.astype(float),
    )
    hazard = np.sqrt(2 / np.pi) / special.erfcx(-exact / np.sqrt(2))
    rtol = 1e-10 if dtype == "f8" else 3e-5
    for sign, y in (1, ones), (-1, 0 * ones):
        assert_allclose(family.loss(sign * eta, y), -special.log_ndtr(exact), rtol)
        assert_allclose(family.gradient(sign * eta, y), -sign * hazard, rtol)
        curvature = family.hessian(sign * eta, y)(ones)
        assert_allclose(curvature, hazard * (hazard + exact), rtol)
        by_autodiff = jax.grad(lambda eta, y=y: family.loss(eta, y).sum())(sign * eta)
        assert_allclose(by_autodiff, -sign * hazard, rtol)


def test_hubers_errors_are_those_of_an_m_estimate():
    y = X @ [1.0, 0, -2] + np.random.default_rng(1).standard_t(2, N)
    model = esl.glm(X, y, family=families.Huber(1.0))
    residual = y - np.asarray(model.predict(X))
    slopes, inside = residual.clip(-1, 1), abs(residual) <= 1
    bread = np.linalg.inv(DESIGN[inside].T @ DESIGN[inside])
    classical = (slopes**2).sum() / (N - 4) / inside.mean() * bread
    assert_allclose(esl.summary(model, X, y).covariance, classical, rtol=1e-6)
    robust = bread @ (DESIGN.T * slopes**2) @ DESIGN @ bread
    assert_allclose(
        esl.summary(model, X, y, covariance="HC0").covariance, robust, rtol=1e-6
    )


def negative_binomial_fit(columns):
    def loss(values):
        mean, theta = (
            np.exp(DESIGN[:, columns] @ values[1:] + OFFSET),
            np.exp(values[0]),
        )
        return -WEIGHT @ stats.nbinom.logpmf(COUNTS, theta, theta / (theta + mean))

    return optimize.minimize(loss, np.zeros(len(columns) + 1), jac="3-point", tol=1e-9)


def test_an_estimated_theta_counts_in_likelihoods_and_follows_a_path():
    larger, smaller = negative_binomial_fit([0, 1, 2, 3]), negative_binomial_fit([0])
    options = {"family": "negative_binomial", **ROWS}
    path = esl.glm_path(X, COUNTS, n_alphas=3, alpha_min_ratio=1e-9, **options)
    assert_allclose(
        np.log(path.models.family.theta[::2]), [smaller.x[0], larger.x[0]], atol=1e-5
    )
    assert_array_equal(path.df[::2], [0, 3])
    test = esl.likelihood_ratio_test(X, COUNTS, [0, 1, 2], **options)
    assert_allclose(test.statistic, 2 * (smaller.fun - larger.fun))
    table = esl.summary(esl.glm(X, COUNTS, **options), X, COUNTS, **ROWS)
    assert_allclose(table.aic, 2 * larger.fun + 10)
    assert "theta" in str(table)


@pytest.mark.parametrize("dtype", [float, "f4"])
def test_counts_with_no_extra_variance_get_the_poisson_fit(dtype):
    y, rows = MEAN.round(), X.astype(dtype)
    model = esl.glm(rows, y, family="negative_binomial", **ROWS)
    assert model.family.theta > 1e5
    assert_allclose(parameters(model), peer(y, sm.families.Poisson()).params, atol=1e-4)


@pytest.mark.parametrize(
    ("make", "value", "y"),
    [
        (families.Tweedie, 2.6, POSITIVE),
        exhaustive(families.Tweedie, 2.0, POSITIVE),
        exhaustive(families.NegativeBinomial, 2.0, COUNTS),
        exhaustive(families.Huber, 0.8, POSITIVE),
        exhaustive(lambda _: families.Gamma(link="inverse"), 0.0, POSITIVE / 9),
    ],
)
def test_derivatives_in_a_familys_parameter(make, value, y):
    def total(value, X, offset):
        model = esl.glm(
            X, y, family=make(value), offset=offset / 9, sample_weight=WEIGHT
        )
        return jnp.sin(model.coef).sum() + model.deviance / N

    assert_derivatives(total, value, X, OFFSET, second=True)


def test_binomial_takes_labels_and_proportions():
    expected = sm.Logit(SUCCESS, DESIGN).fit(disp=False, tol=1e-12).params
    fit = partial(esl.glm, family="binomial")
    text = np.where(SUCCESS, "yes", "no")
    for y in (text, SUCCESS > 0, 2 * SUCCESS - 1, list(text)):
        assert_allclose(parameters(fit(X, y)), expected)
    losses = [esl.cross_validate(fit, X, y, 3).mean_loss for y in (text, SUCCESS)]
    assert_allclose(*losses)
    trials = WEIGHT + 1
    wins = np.random.default_rng(1).binomial(trials.astype(int), MEAN / (3 + MEAN))
    pairs = sm.GLM(np.c_[wins, trials - wins], DESIGN, sm.families.Binomial()).fit(
        tol=1e-13
    )
    model = fit(X, wins / trials, sample_weight=trials)
    table = esl.summary(model, X, wins / trials, sample_weight=trials)
    assert_allclose(table.std_error, pairs.bse, rtol=1e-6)
    assert_allclose(model.deviance, pairs.deviance)


@pytest.mark.quick
def test_bad_responses_and_parameters_are_named():
    for family, y in [("gamma", 0), ("binomial", 2), (families.Tweedie(2.5), 0)]:
        with pytest.raises(ValueError, match=r"y\[7\]"):
            esl.glm(X, np.where(np.arange(N) == 7, y, 0.5), family=family)
    for family, message in [
        (families.Tweedie(0.5), "power must be"),
        (families.Huber(0), "delta must be"),
        ("tweedie", r"Tweedie\(power\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            esl.glm(X, POSITIVE, family=family)
    with pytest.raises(ValueError, match="link"):
        families.Gamma(link="logit")
    with pytest.raises(ValueError, match="two labels"):
        esl.glm(X, np.resize(["a", "b", "c"], N), family="binomial")


def test_a_member_out_of_range_fails_alone_and_adds_no_gradient():
    ys, powers = np.stack([POSITIVE, COUNTS, POSITIVE]), np.array([2.5, 2.5, 0.5])

    def total(X):
        models = jax.vmap(lambda y, p: esl.glm(X, y, family=families.Tweedie(p)))(
            ys, powers
        )
        return jnp.where(models.ok, models.coef[:, 0], 0).sum(), models.status

    gradient, status = jax.jit(jax.grad(total, has_aux=True))(X)
    assert_array_equal(status, [0, esl.Status.BAD_INPUT, esl.Status.BAD_INPUT])
    assert np.isfinite(gradient).all()
