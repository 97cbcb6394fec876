"""Cox regression against R's survival and glmnet, and the definitions."""

import jax
import numpy as np
import pytest
from checks import exhaustive
from numpy.testing import assert_allclose, assert_array_equal
from statsmodels.duration.hazard_regression import PHReg

import esljax as esl

N = 60
rng = np.random.default_rng(0)
X = rng.normal(size=(N, 3))
TIME = np.ceil(rng.exponential(np.exp(-X @ [0.8, 0, -0.5])) * 5)
EVENT = rng.random(N) < 0.75
Y, STRATA = np.column_stack([TIME, EVENT]), np.resize(["a", "b"], N)

# From coxph(Surv(TIME, EVENT) ~ X + strata(STRATA)) and its methods. Clusters are three rows.
# The last two are glmnet's with no strata, alpha = 0.7 and lambda = 0.2, 0.05 and 0.01.
R_COEF = [1.0287954, 0.27500146, -0.78130891]
R_ERROR = [0.21399537, 0.24614796, 0.25335391]
R_LOG_LIKELIHOODS = [-99.159621, -83.118287]
R_CONCORDANCE = [0.80550459]
R_MARTINGALE = [-0.93827234, -1.0676126, 0.71859623, 0.81381533]
R_DEVIANCE = [-0.7436065, -1.4612409, 1.0482066, 1.3169669]
R_ROBUST = [0.17837592, 0.2880321, 0.28852346]
R_CLUSTERED = [0.13164709, 0.29689709, 0.29062132]
R_SURVIVAL = [1, 0.96684238, 0.77812035, 0.38723012, 1, 1, 0.6925775, 0.40635472]
R_SMALLER = [-88.434398]
R_PATH = [
    0.50076159,
    0,
    -0.076242169,
    0.79326978,
    0.043924099,
    -0.40470361,
    0.89866279,
    0.13752281,
    -0.53947433,
]
R_LARGEST = [0.64559346]


@pytest.fixture(scope="module")
def model():
    return esl.cox(X, Y, strata=STRATA)


@pytest.mark.quick
def test_a_stratified_fit_and_its_curves_match_r(model):
    assert_allclose(model.coef, R_COEF, rtol=1e-6)
    assert_allclose(model.log_likelihood, R_LOG_LIKELIHOODS[1])
    curves = model.survival(X[:2], [0.5, 1, 4.5, 9], strata=STRATA[:2])
    assert_allclose(curves.ravel(), R_SURVIVAL, rtol=1e-6)
    assert_allclose(model.survival(X[1:2], 9, strata="b"), R_SURVIVAL[-1:], rtol=1e-6)
    assert_allclose(model.concordance(X, Y, strata=STRATA), R_CONCORDANCE)


def test_inference_matches_r(model):
    def table(**options):
        return esl.summary(model, X, Y, strata=STRATA, **options)

    assert_allclose(table().std_error, R_ERROR, rtol=1e-6)
    assert_allclose(table().null_deviance, -2 * R_LOG_LIKELIHOODS[0])
    assert str(table()).startswith("Cox regression")
    assert_allclose(table(covariance="HC0").std_error, R_ROBUST, rtol=1e-6)
    clustered = table(covariance="cluster", groups=np.arange(N) // 3).std_error
    assert_allclose(clustered / np.sqrt(20 / 19 * 59 / 57), R_CLUSTERED, rtol=1e-6)
    rows = esl.diagnostics(model, X, Y, strata=STRATA)
    assert_allclose(rows.residual[:4], R_MARTINGALE, rtol=1e-6)
    assert_allclose(rows.standardized_residual[:4], R_DEVIANCE, rtol=1e-6)
    test = esl.likelihood_ratio_test(X, Y, [1, 2], family="cox", strata=STRATA)
    assert_allclose(
        test.statistic, 2 * (R_LOG_LIKELIHOODS[1] - R_SMALLER[0]), rtol=1e-5
    )
    band = esl.predict_interval(model, X, Y, X.mean(axis=0) + np.eye(3), strata=STRATA)
    assert_allclose(band.std_error, R_ERROR, rtol=1e-6)


def test_a_path_matches_glmnet():
    options = {"ties": "breslow", "l1_ratio": 0.7}
    path = esl.cox_path(X, Y, alphas=[0.2, 0.05, 0.01], **options)
    assert_allclose(path.coef.ravel(), R_PATH, atol=1e-6)
    assert_allclose(
        esl.cox_path(X, Y, n_alphas=3, **options).alphas[0], R_LARGEST, rtol=1e-6
    )
    assert path.survival(X, [1, 2]).shape == (3, N, 2)


@pytest.mark.parametrize("ties", ["efron", exhaustive("breslow")])
def test_held_out_deviance_is_what_a_fold_adds(ties):
    def deviance(rows, coef):
        model = PHReg(TIME[rows], X[rows], EVENT[rows], offset=offset[rows], ties=ties)
        # At best, the events at each time hold all the risk that is left.
        order = np.unique(TIME[rows] + ~EVENT[rows] / 2, return_inverse=True)[1]
        perfect = PHReg(TIME[rows], order[:, None], EVENT[rows], ties=ties)
        return 2 * (perfect.loglike(np.array([-20.0])) - model.loglike(coef))

    ids, offset = np.arange(N) % 3, X[:, 1] ** 2 / 3
    total = 0
    for train in ids != np.arange(3)[:, None]:
        part = PHReg(
            TIME[train], X[train], EVENT[train], offset=offset[train], ties=ties
        )
        coef = part.fit().params
        total += deviance(slice(None), coef) - deviance(train, coef)
    options = {"l1_ratio": 0, "folds": ids, "offset": offset, "ties": ties}
    tuned = esl.cox_cv(X, Y, alphas=[1.0, 0.0], **options)
    assert_allclose(tuned.mean_loss[1], total / N, rtol=1e-6)


@pytest.mark.parametrize("ties", ["efron", exhaustive("breslow")])
def test_a_wide_fit_meets_its_conditions(ties):
    wide = np.column_stack([X, np.random.default_rng(1).normal(size=(N, 150))])
    coef = np.asarray(esl.cox(wide, Y, ties=ties, alpha=0.03, l1_ratio=1.0).coef)
    score = PHReg(TIME, wide, EVENT, ties=ties).score(coef) / N
    assert_allclose(score[coef != 0], 0.03 * np.sign(coef[coef != 0]), atol=1e-6)
    assert abs(score).max() < 0.03 + 1e-6


def test_concordance_counts_weighted_pairs_and_ties(model):
    rows, weight = X.round(), np.random.default_rng(2).integers(0, 4, N)
    scores = rows @ np.asarray(model.coef)
    later = (TIME[:, None] < TIME) | ((TIME[:, None] == TIME) & ~EVENT)
    pairs = np.outer(weight * EVENT, weight) * later * (STRATA[:, None] == STRATA)
    expected = (pairs * (1 + np.sign(scores[:, None] - scores))).sum() / 2 / pairs.sum()
    assert_allclose(
        model.concordance(rows, Y, strata=STRATA, sample_weight=weight), expected
    )


def test_float32_with_heavy_weights_and_a_column_that_follows_the_strata():
    rows = X + np.outer(STRATA == "a", [300, 0, 0])
    options = {"strata": STRATA, "sample_weight": np.full(N, 1e6)}
    expected = esl.cox(X, Y, **options).coef
    assert_allclose(esl.cox(rows.astype("f4"), Y, **options).coef, expected, atol=1e-4)
    rows[:, 0] = STRATA == "a"
    with pytest.warns(esl.FitWarning, match="SINGULAR"):
        esl.cox(rows.astype("f4"), Y, **options)


def test_bad_input_is_named_and_fails_alone(model):
    for y, message in [
        (Y * [1, 2], r"y\[\d+, 1\]"),
        (Y - [2, 0], r"y\[\d+, 0\]"),
        (TIME, r"\(n, 2\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            esl.cox(X, y)
    with pytest.raises(ValueError, match="cox_cv"):
        esl.cross_validate(esl.cox, X, Y, 3)
    with pytest.raises(ValueError, match="needs strata"):
        model.survival(X, 1)
    with pytest.raises(ValueError, match="among.*is c"):
        model.survival(X, 1, strata="c")
    models = jax.vmap(esl.cox, (None, 0))(X, np.stack([Y, Y * [1, 2], Y * [1, 0]]))
    assert_array_equal(
        models.status, [0, esl.Status.BAD_INPUT, esl.Status.TOO_FEW_ROWS]
    )


def test_predictions_and_their_gradient_follow_the_mean_row():
    rng = np.random.default_rng(0)
    rows, direction = rng.normal(size=(2, 60, 2))
    y = np.column_stack([rng.exponential(np.exp(-rows[:, 0])), rng.random(60) < 0.8])

    def risk(rows):
        return esl.cox(rows, y).predict(np.ones((1, 2)))[0]

    step = 1e-6 * direction
    expected = (risk(rows + step) - risk(rows - step)) / 2
    assert_allclose(np.vdot(jax.grad(risk)(rows), step), expected, rtol=1e-6)
    # Float32 cannot hold the mean of these, which must still be the point of reference.
    far = (rows + 1e5).astype("f4")
    assert_allclose(np.mean(esl.cox(far, y).predict(far)), 0, atol=1e-5)


def test_a_numbered_stratum_may_have_no_weight():
    strata, kept = np.arange(N) % 3, np.arange(N) % 3 < 2
    rows = {"strata": strata, "sample_weight": 1.0 * kept}
    model = esl.cox(X, Y, **rows)
    expected = PHReg(
        TIME[kept], X[kept], EVENT[kept], strata=strata[kept], ties="efron"
    ).fit()
    assert_allclose(esl.summary(model, X, Y, **rows).std_error, expected.bse, 1e-5)
    with pytest.raises(ValueError, match=r"among those of the fit.*strata\[2\]"):
        esl.summary(model, X, Y, strata=strata)


def test_steps_that_overflow_float32_spoil_no_others():
    rng = np.random.default_rng(2)
    rows = rng.normal(size=(50, 40)).astype("f4")
    time, event = (
        rng.exponential(np.exp(-rows[:, :3] @ [1, -1, 1])),
        rng.random(50) < 0.7,
    )
    with pytest.warns(esl.FitWarning, match="NOT_FINITE"):
        path = esl.cox_path(rows, np.column_stack([time, event]), n_alphas=20)
    assert path.models.ok[:10].all()
    assert not path.models.ok[-1]
    coef = np.asarray(path.coef[9], float)
    score = PHReg(time, rows.astype(float), event).score(coef)[coef != 0] / 50
    assert_allclose(score, path.alphas[9] * np.sign(coef[coef != 0]), atol=1e-5)
