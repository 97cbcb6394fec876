from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import shared
from numpy.testing import assert_allclose, assert_array_equal
from own_fits import classification, own_ridge, positive_only_in, regression, slope
from programs import compilations
from sklearn.linear_model import Ridge
from sklearn.model_selection import (
    KFold,
    StratifiedKFold,
    TimeSeriesSplit,
    cross_val_predict,
    cross_val_score,
)
from sklearn.neighbors import KernelDensity

import esljax as esl
from benchmarks.peers import sklearn_logistic

pytestmark = pytest.mark.quick

X, y = regression()
_, labels = classification()
KEY = jax.random.key(0)
RIDGE = partial(esl.ridge, alpha=2.0)
LOGISTIC = partial(esl.logistic, alpha=0.05)
# With 30 rows in each training fold, this is the same penalty.
PEER = sklearn_logistic(30 * 0.05, tol=1e-12)


def looped(X, y, ids, weight=None):
    """Each row's held-out prediction, from scikit-learn's ridge."""
    weight = np.ones(len(y)) if weight is None else weight
    predicted = np.full(len(y), np.nan)
    for fold in np.unique(ids[weight > 0]):
        train, test = (ids != fold) & (weight > 0), (ids == fold) & (weight > 0)
        peer = Ridge(alpha=2.0).fit(X[train], y[train], weight[train])
        predicted[test] = peer.predict(X[test])
    return predicted


def test_ridge_matches_scikit_learn():
    cv = esl.cross_validate(RIDGE, X, y, folds=4)
    peer = Ridge(alpha=2.0), X, y
    losses = -cross_val_score(*peer, cv=4, scoring="neg_mean_squared_error")
    assert_allclose(cv.fold_loss, losses)
    assert_allclose(cv.mean_loss, losses.mean())
    assert_allclose(cv.std_error, losses.std(ddof=1) / 2)
    assert_allclose(cv.predictions, cross_val_predict(*peer, cv=4))


def test_own_fit_and_loss_with_uneven_folds():
    fit = partial(own_ridge, alpha=2.0)
    expected = cross_val_predict(Ridge(alpha=2.0), X, y, cv=KFold(3))
    for loss in ("absolute_error", lambda y, predicted: jnp.abs(y - predicted)):
        cv = esl.cross_validate(fit, X, y, 3, loss)
        assert_allclose(cv.mean_loss, np.abs(y - expected).mean())


def test_text_labels():
    expected = cross_val_predict(PEER, X, labels, cv=KFold(4))
    cv = esl.cross_validate(LOGISTIC, X, labels, folds=4)
    assert_array_equal(cv.predictions, expected)
    assert_allclose(cv.mean_loss, np.mean(expected != labels))
    losses = -cross_val_score(PEER, X, labels, cv=KFold(4), scoring="neg_log_loss")
    cv = esl.cross_validate(LOGISTIC, X, labels, 4, "log_loss")
    assert_allclose(cv.fold_loss, losses, rtol=1e-6)


def test_losses_of_probabilities():
    proba = cross_val_predict(PEER, X, labels, cv=KFold(4), method="predict_proba")
    brier = 2 * np.mean((proba[:, 1] - (labels == "low")) ** 2)
    for loss in ("brier_score", lambda codes, p: 2 * (p[:, 1] - codes) ** 2):
        cv = esl.cross_validate(LOGISTIC, X, labels, 4, loss, method="predict_proba")
        assert_allclose(cv.predictions, proba, atol=1e-6)
        assert_allclose(cv.mean_loss, brier, rtol=1e-6)


def test_stratified_folds_match_scikit_learn():
    cv = esl.cross_validate(LOGISTIC, X, labels, 4, stratify=True)
    for fold, (_, test) in enumerate(StratifiedKFold(4).split(X, labels)):
        assert_array_equal(np.flatnonzero(cv.fold_ids == fold), test)


def test_shuffled_strata_spread_their_live_rows_evenly():
    strata, weight = np.arange(40) // 15, np.arange(40.0) % 3
    cv = esl.cross_validate(
        partial(own_ridge, alpha=2.0),
        X,
        y,
        4,
        key=KEY,
        stratify=strata,
        sample_weight=weight,
    )
    ids = np.asarray(cv.fold_ids)
    assert_array_equal(ids == -1, weight == 0)
    for stratum in range(3):
        held = ids[(strata == stratum) & (weight > 0)]
        assert np.ptp(np.bincount(held, minlength=4)) <= 1
    assert np.any(np.diff(ids[:15][weight[:15] > 0]) < 0)
    assert_allclose(cv.predictions, looped(X, y, ids, weight))


def test_groups_stay_together_in_balanced_folds():
    groups = np.array(list("abcdefg")).repeat([2, 14, 3, 8, 6, 4, 3])
    fit = partial(own_ridge, alpha=2.0)
    cv = esl.cross_validate(fit, X, y, 3, groups=groups)
    assert_array_equal(np.bincount(cv.fold_ids), [14, 13, 13])
    codes = 10 * np.unique(groups, return_inverse=True)[1]
    traced = jax.jit(lambda g: esl.cross_validate(fit, X, y, 3, groups=g, key=KEY))(
        codes
    )
    for result in (cv, traced):
        ids = np.asarray(result.fold_ids)
        assert len(set(zip(groups, ids, strict=True))) == 7
        assert_allclose(result.predictions, looped(X, y, ids))


def test_forward_folds_train_only_on_the_past():
    fit = partial(own_ridge, alpha=2.0)
    peer = TimeSeriesSplit(5, gap=2)
    losses = -cross_val_score(
        Ridge(2.0), X, y, cv=peer, scoring="neg_mean_squared_error"
    )
    years = 2000 + np.maximum(np.arange(40) - 4, 0) // 6
    for folds in (5, years):
        cv = esl.cross_validate(fit, X, y, folds, forward=True, gap=2)
        assert_allclose(cv.fold_loss, losses)
        assert_array_equal(np.isnan(cv.predictions), np.arange(40) < 10)


def test_traced_labels():
    fit = partial(LOGISTIC, n_classes=2)
    codes = (labels == "low").astype(int)
    cv = jax.jit(lambda codes: esl.cross_validate(fit, X, codes, folds=4))(codes)
    assert_array_equal(cv.predictions, cross_val_predict(PEER, X, codes, cv=KFold(4)))


def test_path_matches_cv_glmnet():
    case = shared.reference("glmnet", "cv_gaussian")
    fit = partial(esl.lasso_path, alphas=case.args["lambda"])
    cv = esl.cross_validate(fit, case.data.X, case.data.y, folds=case.args["fold"])
    assert_allclose(cv.mean_loss, case.outputs["cvm"], atol=1e-6)
    assert_allclose(cv.std_error, case.outputs["cvsd"], atol=1e-6)
    assert cv.predictions.shape == (len(case.args["lambda"]), len(case.data.y))


def test_weights_count_repeats_and_zero_hides_nan():
    weight, ids = np.arange(40.0) % 3, np.arange(40) // 10
    holes = np.where(weight[:, None] > 0, X, np.nan), np.where(weight > 0, y, np.nan)
    folds = np.where(weight > 0, ids, np.nan)
    cv = esl.cross_validate(RIDGE, *holes, folds, sample_weight=weight)
    expected = looped(X, y, ids, weight)
    assert_allclose(cv.predictions, expected)
    assert_allclose(
        cv.mean_loss, np.nansum(weight * (y - expected) ** 2) / weight.sum()
    )


def test_a_density_is_scored_by_its_held_out_likelihood():
    cv = esl.cross_validate(partial(esl.kernel_density, bandwidth=0.7), X, None, 4)
    totals = cross_val_score(KernelDensity(bandwidth=0.7), X, cv=4)
    assert_allclose(cv.fold_loss, -totals / 10)
    assert_allclose(cv.predictions.sum(), totals.sum())


@pytest.mark.parametrize("unit", [1e-100, 1e100])
def test_standard_error_needs_no_fourth_power_of_the_units(unit):
    plain, scaled = (esl.cross_validate(RIDGE, X, u * y, folds=4) for u in (1, unit))
    assert_allclose(scaled.std_error, unit**2 * plain.std_error)


def test_failed_fold_makes_the_mean_nan():
    with pytest.warns(esl.FitWarning, match=r"SINGULAR: in folds \[1\]"):
        cv = esl.cross_validate(own_ridge, positive_only_in([12], X), y, folds=4)
    assert np.isnan(cv.mean_loss)
    assert_array_equal(np.isnan(cv.fold_loss), [False, True, False, False])
    assert_array_equal(np.isnan(cv.predictions), np.arange(40) // 10 == 1)


def test_gradients_match_finite_differences_and_skip_failed_members():
    weight = np.r_[0, np.linspace(0.5, 2, 39)]
    point = np.column_stack([X, y, weight, np.full(40, 2.0)])
    point[0, :4] = np.nan
    direction = np.random.default_rng(1).normal(size=point.shape)
    direction[0] = 0

    def loss(table):
        fit = partial(esl.ridge, alpha=table[-1, 5])
        cv = esl.cross_validate(
            fit, table[:, :3], table[:, 3], 4, key=KEY, sample_weight=table[:, 4]
        )
        return jnp.where(cv.ok, cv.mean_loss + cv.std_error, 0)

    bad = point.copy()
    bad[5, 1] = np.nan
    batch = np.stack([point, point + 1e-5 * direction, point - 1e-5 * direction, bad])
    value, gradient = jax.jit(jax.vmap(jax.value_and_grad(loss)))(batch)
    expected = (value[1] - value[2]) / 2e-5
    assert_allclose(np.vdot(gradient[0], direction), expected, rtol=1e-6)
    assert value[3] == 0
    assert_array_equal(gradient[3], 0)


def test_gradient_without_jit_and_in_chunks():
    def loss(alpha):
        fit = partial(own_ridge, alpha=alpha)
        return esl.cross_validate(fit, X, y, folds=4, batch_size=2).mean_loss

    assert_allclose(jax.grad(loss)(2.0), slope(loss, 2.0, 1), rtol=1e-6)


def test_new_lambda_data_and_key_compile_nothing():
    def assess(seed):
        def fit(X, y, sample_weight):
            return esl.ridge(X, y, alpha=1.0 + seed, sample_weight=sample_weight)

        return esl.cross_validate(fit, *regression(seed), 4, key=jax.random.key(seed))

    first = assess(0)
    with compilations() as compiled:
        second = assess(1)
    assert compiled == []
    assert first.mean_loss != second.mean_loss


def test_batch_size_changes_nothing():
    whole, chunked = (
        esl.cross_validate(own_ridge, X, y, 4, key=KEY, batch_size=size)
        for size in (4, 2)
    )
    assert_allclose(chunked.predictions, whole.predictions, rtol=1e-12)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"folds": 1}, "folds must be a whole number"),
        ({"folds": 41}, "folds must be a whole number"),
        ({"folds": np.zeros(40)}, "two different ids"),
        ({"folds": np.arange(39)}, "X has 40 rows"),
        ({"loss": "hinge"}, "loss must be one of"),
        ({"loss": lambda y, predicted: y.sum()}, "a value for each row"),
        ({"X": np.where(np.arange(40)[:, None] == 7, np.nan, X)}, r"X\[7, 0\]"),
        ({"sample_weight": np.r_[np.ones(39), -1]}, r"sample_weight\[39\]"),
        ({"y": np.r_[y[1:], np.nan], "forward": True}, r"y\[39\]"),
        ({"stratify": True}, "needs class labels"),
        ({"groups": np.arange(40) % 3}, "4 folds need as many groups"),
        ({"groups": np.r_[np.arange(39), np.nan]}, r"groups\[39\]"),
        ({"groups": np.arange(40), "forward": True}, "only one of"),
        ({"forward": True, "key": KEY}, "keep their order"),
        ({"gap": 1}, "only with forward"),
        ({"fit": "ridge"}, "fit must be a function"),
        ({"fit": partial(RIDGE, sample_weight=np.ones(40))}, "sample_weight fixed"),
        ({"fit": lambda X, y, sample_weight: X}, "a model with a status"),
        ({"fit": lambda X, sample_weight: RIDGE(X, y), "y": None}, "log_density"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        esl.cross_validate(**{"fit": RIDGE, "X": X, "y": y, "folds": 4} | change)
