"""Poisson fits against statsmodels, with their offsets."""

import itertools
from functools import partial

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from own_fits import slope
from scipy import stats

import esljax as esl

poisson = partial(esl.glm, family="poisson")
N = 80
rng = np.random.default_rng(0)
X = rng.normal(size=(N, 3))
OFFSET = np.log(rng.uniform(0.1, 20, N))
Y = 1.0 * rng.poisson(np.exp(OFFSET + X @ [0.6, 0.0, -0.3]))
WEIGHT = rng.integers(0, 4, N).astype(float)
IDS = np.arange(N) % 4


def peer(rows=slice(None), y=Y, family=None, **options):
    family = family or sm.families.Poisson()
    design = sm.add_constant(X[rows])
    return sm.GLM(y[rows], design, family, offset=OFFSET[rows]).fit(
        tol=1e-13, **options
    )


def parameters(model):
    return np.append(model.intercept, model.coef)


def deviances(y, mean):
    return 2 * (stats.poisson.logpmf(y, y) - stats.poisson.logpmf(y, mean))


@pytest.mark.quick
def test_summary_matches_statsmodels_on_repeated_rows():
    rows = {"offset": OFFSET, "sample_weight": WEIGHT}
    repeated, model = np.arange(N).repeat(WEIGHT.astype(int)), poisson(X, Y, **rows)
    table, expected = esl.summary(model, X, Y, **rows), peer(repeated)
    for ours, theirs in {
        "estimate": "params",
        "std_error": "bse",
        "p_value": "pvalues",
        "deviance": "deviance",
        "null_deviance": "null_deviance",
        "log_likelihood": "llf",
        "aic": "aic",
        "bic": "bic_llf",
    }.items():
        assert_allclose(getattr(table, ours), getattr(expected, theirs), rtol=1e-7)
    assert str(table).startswith("Poisson regression")
    assert " z " in str(table)
    robust = esl.summary(model, X, Y, **rows, covariance="HC0")
    assert_allclose(robust.std_error, peer(repeated, cov_type="HC0").bse, rtol=1e-7)


def test_path_meets_its_conditions_and_starts_at_the_null_fit():
    path = esl.glm_path(X, Y, family="poisson", offset=OFFSET, n_alphas=8)
    null = np.exp(OFFSET) * Y.sum() / np.exp(OFFSET).sum()
    assert_allclose(path.alphas[0], abs((Y - null) @ X).max() / N)
    mean = np.asarray(path.predict(X, offset=OFFSET))
    assert_allclose(mean[0], null)
    score, coef = (Y - mean) @ X / N / path.alphas[:, None], np.asarray(path.coef)
    assert_allclose(score[coef != 0], np.sign(coef[coef != 0]), atol=1e-6)
    assert (abs(score[coef == 0]) <= 1).all()
    assert_allclose(path.models.deviance, deviances(Y, mean).sum(axis=1))


@pytest.mark.quick
def test_the_offset_goes_through_folds():
    held = np.zeros(N)
    for fold in range(4):
        fitted, test = peer(fold != IDS), fold == IDS
        held[test] = fitted.predict(sm.add_constant(X[test]), offset=OFFSET[test])
    cv = esl.cross_validate(poisson, X, Y, IDS, offset=OFFSET)
    assert_allclose(cv.predictions, held, rtol=1e-8)
    tuned = esl.glm_cv(
        X, Y, family="poisson", offset=OFFSET, alphas=[5.0, 0.0], l1_ratio=0, folds=IDS
    )
    assert_allclose(tuned.mean_loss[1], deviances(Y, held).mean(), rtol=1e-8)
    assert_allclose(tuned.predict(X, offset=OFFSET), peer().fittedvalues, rtol=1e-8)


def test_the_offset_goes_through_searches_pipelines_and_resamples():
    expected = esl.cross_validate(poisson, X, Y, IDS, offset=OFFSET).mean_loss
    fit = esl.pipeline(esl.standardize, poisson)
    search = esl.grid_search(fit, X, Y, {"alpha": [0.0, 50.0]}, IDS, offset=OFFSET)
    assert_allclose(search.mean_loss[0], expected)
    assert_allclose(search(X[0], offset=OFFSET[0]), peer().fittedvalues[0])
    tuned = esl.tune(poisson, X, Y, {"alpha": 1e-9}, IDS, offset=OFFSET, n_steps=1)
    assert_allclose(tuned.history.loss[0], expected, rtol=1e-6)
    key = jax.random.key(0)
    boot = esl.bootstrap(poisson, X, Y, key, 300, offset=OFFSET, out_of_bag=True)
    assert_allclose(boot.std_error, peer(cov_type="HC0").bse[1:], rtol=0.25)
    assert_allclose(boot.error.training, (peer().resid_response ** 2).mean())


@pytest.mark.quick
def test_an_offset_cannot_be_forgotten():
    model, fixed = poisson(X, Y, offset=OFFSET), partial(poisson, offset=OFFSET)
    for forgetful in (
        lambda: model.predict(X),
        lambda: model(X[0]),
        lambda: esl.summary(model, X, Y),
        lambda: esl.cross_validate(lambda *a, **k: fixed(*a, **k), X, Y, IDS),
    ):
        with pytest.raises(ValueError, match="fitted with an offset"):
            forgetful()
    with pytest.raises(esl.FitWarning, match="Pass offset="):
        esl.cross_validate(fixed, X, Y, IDS)


def test_gradients_in_the_offset_and_in_counts_of_zero():
    def total(y, offset):
        return poisson(X, y, offset=offset).coef.sum()

    expected = peer()
    influence = (sm.add_constant(X) @ expected.normalized_cov_params)[:, 1:].sum(axis=1)
    by_count, by_offset = jax.grad(total, (0, 1))(Y, OFFSET)
    assert (Y == 0).any()
    assert_allclose(by_count, influence, rtol=1e-6)
    assert_allclose(by_offset, -influence * expected.fittedvalues, rtol=1e-6)
    assert_allclose(by_offset @ X[:, 0], slope(partial(total, Y), OFFSET, X[:, 0]))


@pytest.mark.parametrize("level", [-3, 8, 18])
def test_float32_counts_of_any_size(level):
    y = np.random.default_rng(1).poisson(np.exp(level + OFFSET + X[:, 0] / 2))
    y = y.astype("f4")
    model = poisson(X.astype("f4"), y, offset=OFFSET)
    expected = peer(y=y.astype(float))
    assert_allclose(parameters(model), expected.params, rtol=2e-6, atol=2e-5)
    table = esl.summary(model, X, y, offset=OFFSET)
    assert_allclose(table.std_error, expected.bse, rtol=1e-3)


def test_bad_rows_are_named_and_fail_alone():
    negative, unknown = (np.where(np.arange(N) == 7, v, Y) for v in (-1, np.nan))
    with pytest.raises(ValueError, match=r"non-negative.*y\[7\]"):
        poisson(X, negative)
    with pytest.raises(ValueError, match=r"offset\[7\] is NaN"):
        poisson(X, Y, offset=unknown)
    with pytest.raises(ValueError, match="offset has shape"):
        poisson(X, Y, offset=OFFSET[1:])
    with pytest.raises(ValueError, match="family"):
        esl.glm(X, Y, family="Poison")
    with pytest.raises(ValueError, match=r"Call it, as in Poisson\(\)"):
        esl.glm(X, Y, family=esl.families.Poisson)
    each = jax.vmap(lambda y, o, w: poisson(X, y, offset=o, sample_weight=w))
    ys, offsets = [Y, negative, Y, negative], [OFFSET, OFFSET, unknown, unknown * 0]
    weights = [np.ones(N)] * 3 + [1.0 * (np.arange(N) != 7)]
    models = each(*map(np.stack, (ys, offsets, weights)))
    assert_array_equal(models.status == esl.Status.BAD_INPUT, [0, 1, 1, 0])
    assert_array_equal(models.ok, [1, 0, 0, 1])
    model = poisson(X, Y, offset=OFFSET)
    assert_array_equal(np.isnan(model.predict(X, offset=unknown)), np.isnan(unknown))


@pytest.mark.parametrize("dtype", [float, "f4"])
@pytest.mark.parametrize("marked", ["group", "baseline", "all"])
def test_a_group_with_no_counts_has_no_finite_maximum(marked, dtype):
    group = IDS == 0
    column = ~group if marked == "baseline" else group
    y = np.where(group | (marked == "all"), 0, Y)
    with pytest.warns(esl.FitWarning, match="SEPARATED.*every count"):
        poisson(np.column_stack([X[:, :2], column]).astype(dtype), y, offset=OFFSET)


def test_what_assumes_gaussian_noise_refuses_counts():
    with pytest.raises(ValueError, match="pairs"):
        esl.bootstrap(poisson, X, Y, jax.random.key(0), 5, method="parametric")
    with pytest.raises(ValueError, match="summary"):
        esl.information_criteria(poisson, X, Y)


def test_the_gaussian_family_is_least_squares_on_what_the_offset_leaves():
    model, expected = esl.glm(X, Y, offset=OFFSET), peer(family=sm.families.Gaussian())
    table = esl.summary(model, X, Y, offset=OFFSET)
    assert_allclose(table.estimate, expected.params)
    assert_allclose(table.std_error, expected.bse)
    assert_allclose(model.deviance, expected.deviance)
    for l1_ratio in (0, 0.5):
        path = esl.glm_path(X, Y, offset=OFFSET, l1_ratio=l1_ratio, n_alphas=4)
        plain = esl.lasso_path(X, Y - OFFSET, l1_ratio=l1_ratio, n_alphas=4)
        assert_allclose(path.alphas, plain.alphas)
        assert_allclose(path.coef, plain.coef, rtol=1e-6, atol=1e-9)


def test_the_offset_goes_through_ensembles_and_influence():
    bagged = esl.bag(poisson, X, Y, jax.random.key(0), 300, offset=OFFSET)
    stacked = esl.stack([poisson], X, Y, IDS, offset=OFFSET)
    assert_allclose(bagged.predict(X, offset=OFFSET), peer().fittedvalues, rtol=0.03)
    assert_allclose(stacked.predict(X, offset=OFFSET), peer().fittedvalues)
    found = esl.influence(poisson, X, Y, offset=OFFSET)
    assert_allclose(found.std_error, peer(cov_type="HC0").bse[1:], rtol=1e-6)


@pytest.mark.parametrize("shape", ["trend", "groups"])
def test_float32_counts_from_zero_to_a_billion_in_one_table(shape):
    x = np.linspace(0, 1, N) if shape == "trend" else 1.0 * (IDS < 2)
    y = np.random.default_rng(0).poisson(np.exp(20.7 * x)).astype("f4")
    rows = np.column_stack([x, X[:, 1:]]).astype("f4")
    expected = sm.GLM(
        y.astype(float), sm.add_constant(rows), sm.families.Poisson()
    ).fit()
    assert (y == 0).any()
    for fit in (poisson, jax.jit(poisson)):
        assert_allclose(parameters(esl.check(fit(rows, y))), expected.params, atol=1e-4)


@pytest.mark.parametrize(("dtype", "atol"), [(np.float64, 1e-8), (np.float32, 2e-5)])
def test_a_path_that_keeps_its_hessian_meets_the_optimality_conditions(dtype, atol):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 120)) + rng.normal(size=(600, 1))
    # A rare level with large counts, whose curvature changes while the other rows stand still.
    X[:, 0] = np.arange(600) < 3
    y = rng.poisson(np.exp(4 * X[:, 0] + X[:, 1] / 2 - X[:, 2] / 3))
    path = esl.check(esl.glm_path(X.astype(dtype), y, family="poisson", n_alphas=40))
    coef, alphas = np.asarray(path.coef, float), np.asarray(path.alphas)[:, None]
    residual = y - np.exp(np.asarray(path.intercept)[:, None] + coef @ X.T)
    score = residual @ X / len(X)
    assert_allclose(residual.mean(axis=1), 0, atol=atol)
    expected = np.where(
        coef == 0, np.clip(score, -alphas, alphas), alphas * np.sign(coef)
    )
    assert_allclose(score, expected, atol=atol)


def test_a_permutation_keeps_each_offset_with_its_count():
    # With one column that marks a half of the rows, the fit is the log of their ratio of rates.
    marked, key = np.array([1.0, 1, 0, 0]), jax.random.key(0)
    y, exposure = np.array([3.0, 9, 4, 20]), np.array([1.0, 2, 3, 5])
    test = esl.permutation_test(
        poisson,
        marked,
        y,
        key,
        40,
        lambda model: model.coef[0],
        offset=np.log(exposure),
    )
    halves = np.array(sorted(set(itertools.permutations(marked))))
    rates = [half @ y / (half @ exposure) for half in (halves, 1 - halves)]
    possible = np.log(rates[0] / rates[1])
    assert_allclose(test.statistic, possible[-1])
    assert_allclose(np.unique(np.round(test.null, 6)), np.sort(possible), atol=1e-6)


def test_the_deviance_has_the_derivative_of_statsmodels():
    direction = np.cos(np.arange(N))

    def theirs(step):
        offset = OFFSET + step * direction
        model = sm.GLM(Y, sm.add_constant(X), sm.families.Poisson(), offset=offset)
        return model.fit(tol=1e-13).deviance

    def ours(step):
        return poisson(X, Y, offset=OFFSET + step * direction).deviance

    expected = (theirs(1e-5) - theirs(-1e-5)) / 2e-5
    assert_allclose(jax.grad(ours)(0.0), expected, rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("family", "value"),
    [("poisson", 0), ("binomial", 0), (esl.families.Binomial("probit"), 1)],
)
def test_a_response_at_its_bound_has_no_maximum_at_any_penalty(family, value, dtype):
    fit = partial(esl.glm, X.astype(dtype), np.full(N, value, dtype), family=family)
    statuses = jax.vmap(lambda alpha: fit(alpha=alpha).status)(np.array([0.0, 1.0]))
    assert_array_equal(statuses, esl.Status.SEPARATED)


def test_successes_and_failures_are_told_how_to_pass_trials():
    counts = np.array([[1, 2], [3, 0], [2, 2]])
    with pytest.raises(ValueError, match="trials as sample_weight"):
        esl.glm(np.arange(3.0), counts, family="binomial")
