"""ROC curves, confusion matrices, losses from other libraries, and plain statistics."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import metrics
from tables import wages

import esljax as esl

DATA, KEY = wages(), jax.random.key(0)
X, WEIGHT = (
    DATA[["age", "wage"]],
    np.random.default_rng(0).integers(4, size=len(DATA)) / 2,
)
FOLDS = np.arange(len(DATA)) % 3


def by_fold(metric, y, predicted):
    parts = [(k == FOLDS) & (WEIGHT > 0) for k in range(3)]
    return [
        metric(y[p], np.asarray(predicted)[p], sample_weight=WEIGHT[p]) for p in parts
    ]


@pytest.mark.quick
def test_roc_curve_with_ties_and_weights():
    scores = np.where(WEIGHT > 0, DATA.wage.round(), np.nan)
    curve, live = esl.roc_curve(DATA.insured, scores, sample_weight=WEIGHT), WEIGHT > 0
    data = {
        "y_true": DATA.insured[live] == "yes",
        "y_score": scores[live],
        "sample_weight": WEIGHT[live],
    }
    points = np.unique(
        [curve.false_positive_rate, curve.true_positive_rate, curve.thresholds], axis=1
    )
    assert_allclose(points, metrics.roc_curve(**data, drop_intermediate=False))
    assert_allclose(curve.auc, metrics.roc_auc_score(**data))
    both = jax.vmap(esl.roc_curve, (0, None))(
        np.array([[0, 1, 1], [1, 1, 1]]) > 0, np.arange(3.0)
    )
    assert_allclose(both.auc, [1, np.nan])
    assert both.status[1] == esl.Status.ONE_CLASS


@pytest.mark.quick
def test_confusion_matrix_with_weights_and_a_class_that_is_only_predicted():
    predicted = np.where(DATA.age > 60, "Other", DATA.education[::-1])
    found = esl.confusion_matrix(DATA.education, predicted, sample_weight=WEIGHT)
    expected = metrics.confusion_matrix(DATA.education, predicted, sample_weight=WEIGHT)
    assert_allclose(np.asarray(found), expected)
    assert_allclose(found.error_rate, 1 - np.trace(expected) / expected.sum())
    assert repr(found).split()[3:7] == ["Advanced", "College", "Other", "School"]
    with pytest.raises(ValueError, match=r"predicted\[1\] is None"):
        esl.confusion_matrix(["a", "b"], ["a", None])


@pytest.mark.parametrize("response", ["insured", "education"])
def test_cross_validated_auc_is_weighted(response):
    options = {"folds": FOLDS, "method": "predict_proba", "sample_weight": WEIGHT}
    y = DATA[response].astype(str)
    cv = esl.cross_validate(esl.lda, X, y, loss="one_minus_auc", **options)
    metric = partial(metrics.roc_auc_score, multi_class="ovr", average="weighted")
    predicted = cv.predictions[:, 1] if response == "insured" else cv.predictions
    assert_allclose(1 - cv.fold_loss, by_fold(metric, y, predicted))
    on_host = esl.cross_validate(esl.lda, X, y, loss=metric, **options)
    assert_allclose(on_host.mean_loss, 1 - cv.mean_loss)


def test_auc_of_a_binomial_glm_and_of_a_fold_with_one_class():
    fit, options = (
        partial(esl.glm, family="binomial"),
        {"loss": "one_minus_auc", "sample_weight": WEIGHT},
    )
    cv = esl.cross_validate(fit, X, DATA.insured, FOLDS, **options)
    assert_allclose(
        1 - cv.fold_loss, by_fold(metrics.roc_auc_score, DATA.insured, cv.predictions)
    )
    with pytest.warns(esl.FitWarning, match="all or none of a class"):
        cv = esl.cross_validate(
            fit,
            X,
            DATA.insured,
            np.where(DATA.insured == "no", FOLDS % 2, FOLDS),
            **options,
        )
    assert np.isnan(cv.mean_loss)


def test_a_metric_that_jax_cannot_trace():
    rows, y, metric = DATA[["age", "year"]], DATA.wage, metrics.median_absolute_error
    options = {"folds": FOLDS, "loss": metric, "sample_weight": WEIGHT}
    cv = esl.cross_validate(partial(esl.ridge, alpha=900.0), rows, y, **options)
    assert_allclose(cv.fold_loss, by_fold(metric, y, cv.predictions))
    search = esl.grid_search(esl.ridge, rows, y, {"alpha": [1.0, 900.0]}, **options)
    assert_allclose(search.mean_loss[1], cv.mean_loss)
    path = esl.cross_validate(
        partial(esl.ridge_path, alphas=np.array([1.0, 900.0])), rows, y, **options
    )
    assert_allclose(path.mean_loss, search.mean_loss)
    with pytest.raises(ValueError, match="outside jit, vmap and grad"):
        jax.grad(
            lambda a: (
                esl.cross_validate(
                    partial(esl.ridge, alpha=a), rows, y, **options
                ).mean_loss
            )
        )(1.0)
    with pytest.raises(ValueError, match="take any weights"):
        esl.cross_validate(
            esl.ridge,
            rows,
            y,
            **options | {"loss": lambda y, p: np.asarray(y - p).max()},
        )


def test_the_bootstrap_of_a_plain_statistic():
    x = DATA.wage.to_numpy()
    plain = esl.bootstrap(np.mean, x, key=KEY, n_resamples=400, bca=True)
    weighted = esl.bootstrap(
        lambda x, sample_weight: jnp.average(x[:, 0], weights=sample_weight),
        x,
        None,
        KEY,
        400,
        bca=True,
    )
    assert_allclose(plain.std_error, x.std() / len(x) ** 0.5, rtol=0.1)
    assert_allclose(plain.samples, weighted.samples)
    assert_allclose(plain.interval(0.9, "bca"), weighted.interval(0.9, "bca"))
    medians = esl.bootstrap(
        lambda rows: rows.groupby("site").wage.median(), DATA, key=KEY, n_resamples=5
    )
    assert_allclose(medians.estimate, DATA.groupby("site").wage.median())
    with pytest.raises(ValueError, match="whole weights"):
        esl.bootstrap(np.median, x, key=KEY, method="bayesian")


def test_a_bootstrap_keeps_the_intercept_and_the_names():
    boot = esl.bootstrap(esl.ols, "wage ~ age + site", DATA, KEY, 50)
    expected = esl.bootstrap(
        esl.ols, "wage ~ age + site", DATA, KEY, 50, lambda m: m.intercept
    )
    assert boot.samples.shape == (50, 2)
    assert_allclose(boot.intercept.samples, expected.samples)
    frame = boot.to_frame(level=0.9)
    assert frame.term.tolist() == ["intercept", "age", "site[west]"]
    assert_allclose(frame.conf_low[0], np.quantile(expected.samples, 0.05))
    assert [
        line.split()[0] for line in repr(boot).splitlines()[2:]
    ] == frame.term.tolist()


def test_printing_and_scalars():
    rows = np.random.default_rng(0).normal(size=(len(DATA), 20))
    model = esl.ols(rows, DATA.wage)
    assert all(f"{value:.4g}" in repr(model) for value in np.asarray(model.coef))
    tuned = esl.ridge_cv(rows, DATA.wage)
    assert f"best_loss  {np.min(tuned.mean_loss):.4g}" in repr(tuned)
    assert {"coef", "predict", "alpha_1se"} <= set(dir(tuned))
    assert "predict_proba" not in dir(tuned)
    for fit in (
        partial(esl.smoothing_spline, df=4),
        esl.pipeline(esl.polynomial_features, esl.ols),
    ):
        smoother = fit(DATA.age, DATA.wage)
        assert smoother.predict(35).shape == ()
        assert smoother.predict(35) == smoother.predict([35])[0]
