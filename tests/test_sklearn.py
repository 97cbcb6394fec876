"""The estimators are the fits, and behave as scikit-learn expects."""

import inspect
import pickle
import unittest
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import (
    cluster,
    decomposition,
    linear_model,
    metrics,
    model_selection,
    naive_bayes,
)
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

from esljax import sklearn as adapter

# Users of scikit-learn will not have turned x64 on.
pytestmark = pytest.mark.usefixtures("x32")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(61, 3)) * [1, 3, 0.3]
y = X @ [2.0, 0.0, -3.0] + RNG.normal(size=len(X))
LABELS = np.array(["low", "mid", "top"])[
    np.digitize(y + 2 * RNG.normal(size=61), [-1, 1])
]
WEIGHT = RNG.integers(1, 4, len(X))

WEIGHTS_CHECK = "check_sample_weight_equivalence_on_dense_data"
# Its 15 rows of 30 columns have no unique fit, unless these parameters are set.
WELL_POSED = {
    "Logistic": {"alpha": 1.0},
    "LocalLogistic": {"alpha": 1.0},
    "GLM": {"alpha": 1.0},
    "QuantileRegression": {"alpha": 0.013, "quantile": 0.37},
    "BestSubset": {"size": 2},
    "ForwardStepwise": {"size": 2},
    "PCA": {"n_components": 3},
}
# With these estimators the check must fail, and in this way.
CANNOT_APPLY = {
    "BackwardStepwise": (ValueError, "too few rows"),
    "GAM": (ValueError, "too few rows"),
    "KMeans": (AssertionError, "not equivalent"),
    "Perceptron": (AssertionError, "not equivalent"),
}
QUICKER = {
    "LogisticCV": {"n_alphas": 5},
    "GAM": {"smooth": [0], "n_knots": 4},
    "KMeans": {"n_clusters": 3, "n_starts": 2},
}
# Checking an estimator takes about a minute. These cover the code that all of them share.
IN_CI = ("Ridge", "LDA")


@pytest.mark.quick
def test_grid_search_over_a_pipeline_agrees_with_scikit_learn():
    ours, theirs = (
        model_selection.GridSearchCV(
            make_pipeline(StandardScaler(), ridge),
            {"ridge__alpha": [0.01, 1.0, 100.0]},
            cv=4,
            error_score="raise",
        ).fit(X, y, ridge__sample_weight=WEIGHT)
        for ridge in (adapter.Ridge(), linear_model.Ridge())
    )
    scores = (search.cv_results_["mean_test_score"] for search in (ours, theirs))
    assert_allclose(*scores, rtol=1e-10)
    assert_allclose(ours.predict(X), theirs.predict(X), rtol=1e-10)


def test_folds_of_unequal_size_share_one_program(caplog):
    adapter.Ridge().fit(X, y).predict(X)
    with jax.log_compiles():
        model_selection.cross_val_score(adapter.Ridge(alpha=3), X, y, cv=7)
    assert not caplog.records


def test_float64_survives_a_pickle_and_x64_stays_off():
    shifted = X + 1e9
    fitted = pickle.loads(pickle.dumps(adapter.Ridge().fit(shifted, y)))
    peer = linear_model.Ridge().fit(shifted - 1e9, y)
    assert_allclose(fitted.coef_, peer.coef_, rtol=1e-9)
    assert_allclose(fitted.predict(shifted), peer.predict(shifted - 1e9), atol=1e-6)
    assert not jax.config.jax_enable_x64


def test_a_classifier_keeps_labels_and_column_names():
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    ours = adapter.NaiveBayes().fit(frame, pd.Series(LABELS, dtype="category"), WEIGHT)
    theirs = naive_bayes.GaussianNB(var_smoothing=0).fit(frame, LABELS, WEIGHT)
    assert_allclose(ours.predict_proba(frame), theirs.predict_proba(frame), rtol=1e-6)
    assert_array_equal(ours.predict(frame), theirs.predict(frame))
    assert ours.model_.feature_names == ("a", "b", "c")


def test_a_size_is_asked_for_where_a_subset_can_fit_every_row():
    wide = np.random.default_rng(0).normal(size=(8, 13))
    with pytest.warns(UserWarning, match="Give size"):
        adapter.ForwardStepwise().fit(wide[:, 1:], wide[:, 0])


def test_a_failed_fit_raises_and_leaves_no_stale_model():
    estimator = adapter.Ridge().fit(X, y)
    with pytest.raises(ValueError, match=r"sample_weight\[0\] is -"):
        estimator.fit(X, y, -WEIGHT)
    with pytest.raises(NotFittedError):
        estimator.predict(X)
    with pytest.raises(ValueError, match="every row once"):
        adapter.LassoCV(cv=model_selection.TimeSeriesSplit()).fit(X, y)


@pytest.mark.parametrize("name", adapter.__all__)
def test_defaults_are_those_of_the_function(name):
    estimator = getattr(adapter, name)()
    arguments = inspect.signature(type(estimator)._function).parameters
    for key, value in estimator.get_params().items():
        if key not in ("cv", "size", "random_state"):
            assert arguments[key].default in (value, inspect.Parameter.empty), key


def test_the_manual_lists_every_estimator_and_exemption():
    page = (Path(__file__).parents[1] / "docs/sklearn.md").read_text(encoding="utf-8")
    assert [name for name in adapter.__all__ if f"`{name}`" not in page] == []
    exemptions = page.split("## Checks")[1]
    assert all(
        f"`{name}`" in exemptions
        for name in [WEIGHTS_CHECK, *WELL_POSED, *CANNOT_APPLY]
    )


def test_tuned_lasso_agrees_with_scikit_learn():
    cv = model_selection.KFold(3, shuffle=True, random_state=0)
    options = {"alphas": np.geomspace(1, 0.01, 100), "cv": cv}
    ours = adapter.LassoCV(**options).fit(X[:60], y[:60])
    theirs = linear_model.LassoCV(**options, tol=1e-12).fit(X[:60], y[:60])
    assert_allclose(ours.mean_loss_, theirs.mse_path_.mean(axis=1), rtol=1e-6)
    assert_allclose(ours.coef_, theirs.coef_, atol=1e-7)


@pytest.mark.timeout(900)
@pytest.mark.filterwarnings("ignore::esljax.FitWarning")
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize(
    "name",
    [
        name if name in IN_CI else pytest.param(name, marks=pytest.mark.exhaustive)
        for name in adapter.__all__
    ],
)
def test_estimator_checks(name):
    estimator, failures = getattr(adapter, name)(**QUICKER.get(name, {})), []
    for instance, check in estimator_checks.estimator_checks_generator(estimator):
        title = check.func.__name__
        if title == WEIGHTS_CHECK:
            if name in CANNOT_APPLY:
                kind, message = CANNOT_APPLY[name]
                with pytest.raises(kind, match=message):
                    check(instance)
                continue
            instance = clone(instance).set_params(**WELL_POSED.get(name, {}))
        try:
            check(instance)
        except unittest.SkipTest:
            continue
        except Exception as error:
            failures.append(f"{title}: {error!r} from {error.__cause__!r}")
    if name == "SmoothingSpline":
        assert all("must have one column" in f or "pandas" in f for f in failures)
    else:
        assert not failures, "\n".join(failures)

    # The estimator must give what its function gives.
    if name.endswith(("CV", "Stepwise", "Subset", "Discriminant", "PCA", "KMeans")):
        return
    rows = X[:, :1] if name == "SmoothingSpline" else X
    target = LABELS if is_classifier(estimator) else y
    method = "decision_function" if is_classifier(estimator) else "predict"
    options = estimator.get_params() | (
        {"span": 0.75} if hasattr(estimator, "span") else {}
    )
    found = getattr(estimator.fit(rows, target), method)(rows)
    with jax.enable_x64(True):
        model = type(estimator)._function(rows, target, **options)
        assert_allclose(found, getattr(model, method)(rows), rtol=1e-6, atol=1e-7)


def test_groups_reach_the_splitter():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(60, 3)), rng.normal(size=60)
    alphas, groups = [0.1, 10.0], np.arange(60) // 5
    split = {"groups": groups, "cv": model_selection.GroupKFold(3)}
    tuned = adapter.RidgeCV(alphas=alphas, cv=split["cv"]).fit(X, y, groups=groups)
    held_out = [
        model_selection.cross_val_predict(linear_model.Ridge(alpha), X, y, **split)
        for alpha in alphas
    ]
    assert_allclose(tuned.mean_loss_, ((held_out - y) ** 2).mean(axis=1))
    with pytest.raises(ValueError, match="splitter"):
        adapter.RidgeCV(cv=3).fit(X, y, groups=groups)


def test_a_glm_takes_an_offset():
    counts, exposure = np.abs(y).round(), WEIGHT / 2
    ours = adapter.GLM(family="poisson", alpha=0.1).fit(
        X, counts, offset=np.log(exposure)
    )
    alpha = 0.1 * len(X) / exposure.sum()
    theirs = linear_model.PoissonRegressor(
        alpha=alpha, solver="newton-cholesky", tol=1e-12
    )
    theirs.fit(X, counts / exposure, exposure)
    assert_allclose(ours.predict(X, offset=0.0), theirs.predict(X))
    with pytest.raises(ValueError, match="offset"):
        ours.predict(X)


def test_the_unsupervised_estimators_agree_with_scikit_learn():
    ours, theirs = adapter.PCA(n_components=2), decomposition.PCA(2)
    assert_allclose(ours.fit_transform(X), theirs.fit_transform(X))
    assert_allclose(ours.explained_variance_, theirs.explained_variance_)
    assert ours.get_feature_names_out().tolist() == ["pca0", "pca1"]
    ours, theirs = (
        adapter.KMeans(n_clusters=2, random_state=0),
        cluster.KMeans(2, n_init=10, random_state=0),
    )
    assert metrics.adjusted_rand_score(ours.fit_predict(X), theirs.fit_predict(X)) == 1
