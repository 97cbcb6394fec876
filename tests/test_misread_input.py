"""Input that could be misread in silence gets the meaning intended, a warning or an error."""

import copy
import pickle
from functools import partial

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from own_fits import class_shares, own_ridge, record, regression

import esljax as esl

X, Y = regression()
KEY = jax.random.key(0)
LEVELS = ["low", "mid", "high"]
LABELS = np.array(LEVELS)[np.arange(40) % 3]
MONTHS = ["Jan", "Feb", "Mar", "Apr"]
PERIODS = np.arange(40) // 10
ARROW_MONTHS = pa.DictionaryArray.from_arrays(PERIODS, MONTHS, ordered=True)

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    "folds",
    [
        pd.Categorical.from_codes(PERIODS, MONTHS, ordered=True),
        pd.Series(
            pd.Categorical.from_codes(PERIODS + 1, ["Dec", *MONTHS], ordered=True)
        ),
        pl.Series(np.array(MONTHS)[PERIODS], dtype=pl.Enum(MONTHS)),
        pa.chunked_array([ARROW_MONTHS]),
        pd.Series(pd.arrays.ArrowExtensionArray(ARROW_MONTHS)),
    ],
    ids=["categorical", "pandas", "polars", "arrow", "pandas-arrow"],
)
def test_forward_folds_follow_the_order_of_the_categories(folds):
    cv = esl.cross_validate(own_ridge, X, Y, folds, forward=True)
    assert_array_equal(cv.fold_ids, PERIODS - 1)


def test_forward_folds_warn_of_text_that_sorts_against_the_rows():
    with pytest.warns(esl.FitWarning, match="alphabetical"):
        esl.cross_validate(own_ridge, X, Y, np.array(MONTHS)[PERIODS], forward=True)
    quarters = np.array(["Q1", "Q2", "Q3", "Q4"])[PERIODS[::-1]]
    cv = esl.cross_validate(own_ridge, X, Y, quarters, forward=True)
    assert_array_equal(cv.fold_ids, PERIODS[::-1] - 1)


def reversed_index(values):
    return pd.Series(values, index=np.arange(40)[::-1])


FRAME, REVERSED = pd.DataFrame(X), reversed_index(Y)
MISALIGNED = {
    "y": lambda: esl.ols(FRAME, REVERSED),
    "labels": lambda: esl.lda(FRAME, reversed_index(LABELS)),
    "weights": lambda: esl.ols(
        X, pd.Series(Y), sample_weight=reversed_index(np.ones(40))
    ),
    "summary": lambda: esl.summary(esl.ols(X, Y), FRAME, REVERSED),
    "pipeline": lambda: esl.pipeline(esl.standardize, esl.ols)(FRAME, REVERSED),
    "refits": lambda: esl.cross_validate(own_ridge, FRAME, REVERSED, 4),
    "folds": lambda: esl.cross_validate(own_ridge, FRAME, Y, reversed_index(PERIODS)),
    "groups": lambda: esl.cross_validate(
        own_ridge, FRAME, Y, 4, groups=reversed_index(PERIODS)
    ),
    "stream": lambda: esl.Moments.empty(3).update(FRAME, REVERSED),
    "adapter": lambda: esl.sklearn.OLS().fit(FRAME, REVERSED),
    "likelihood": lambda: esl.maximum_likelihood(
        lambda mean, row: -((row[0] - mean) ** 2), 0.0, (pd.Series(Y), REVERSED)
    ),
}


@pytest.mark.parametrize("route", MISALIGNED)
def test_indexes_that_disagree_warn(route):
    with pytest.warns(esl.FitWarning, match="index"):
        MISALIGNED[route]()


def test_rows_go_by_position_and_a_shared_index_is_quiet():
    expected = np.linalg.lstsq(X - X.mean(axis=0), Y)[0]
    with pytest.warns(esl.FitWarning, match="index"):
        assert_allclose(esl.ols(FRAME, REVERSED).coef, expected)
    assert_allclose(esl.ols(FRAME.set_index(REVERSED.index), REVERSED).coef, expected)


def test_priors_follow_the_sorted_classes_and_say_so():
    priors, ordered = [0.7, 0.2, 0.1], pd.Series(pd.Categorical(LABELS, LEVELS, True))
    for fit in (
        partial(esl.lda, X, LABELS, classes=LEVELS),
        partial(esl.lda, X, ordered),
        esl.Moments.of(X, LABELS, classes=LEVELS).lda,
    ):
        with pytest.warns(esl.FitWarning, match="sorted"):
            assert_allclose(fit(priors=priors).priors, priors)
        by_name = dict(zip(LEVELS, priors, strict=True))
        assert_allclose(fit(priors=by_name).priors, [0.1, 0.7, 0.2])
        assert_allclose(fit(priors=[1, 1, 1]).priors, 1 / 3)
    assert esl.lda(X, LABELS, classes=sorted(LEVELS), priors=priors).ok


def test_dropping_rows_keeps_the_declared_order_of_the_classes():
    gappy = np.where(np.arange(len(X))[:, None] == 3, np.nan, X)
    ordered = pd.Series(pd.Categorical(LABELS, LEVELS, True))
    in_arrow = pa.chunked_array([pa.array(ordered)])
    for y in (
        ordered,
        ordered.array,
        in_arrow,
        in_arrow.to_pandas(types_mapper=pd.ArrowDtype),
    ):
        with pytest.warns(esl.FitWarning, match="sorted"):
            model = esl.lda(gappy, y, priors=[0.7, 0.2, 0.1], missing="drop")
        kept = np.delete(np.arange(len(X)), 3)
        means = pd.DataFrame(X[kept]).groupby(np.asarray(LABELS)[kept]).mean()
        assert_allclose(model.means, means)


def test_a_likelihood_ratio_test_refuses_the_arguments_of_another_family():
    with pytest.raises(ValueError, match="ties needs"):
        esl.likelihood_ratio_test(X, LABELS, drop=0, ties="breslow")
    with pytest.raises(ValueError, match="Leave out family"):
        esl.likelihood_ratio_test(X, Y, drop=0, family="gaussian", n_classes=2)


def test_an_integer_is_a_position_if_it_can_be_and_a_name_otherwise():
    def statistic(names, drop):
        return esl.f_test(pd.DataFrame(X, columns=names), Y, drop=drop).statistic

    def rss(columns):
        return np.linalg.lstsq(np.column_stack([X[:, columns], np.ones(40)]), Y)[1][0]

    expected = (rss([0, 1]) / rss([0, 1, 2]) - 1) * 36
    with pytest.warns(esl.FitWarning, match="position"):
        assert_allclose(statistic([1, 2, 3], [2]), expected)
    assert_allclose(statistic([1, 2, 3], [3]), expected)
    assert_allclose(statistic([2019, 2020, 2021], [2021]), expected)
    assert_allclose(statistic([0, 1, 2], [2]), expected)


MASKED_Y = np.ma.masked_array(Y, np.arange(40) == 7)
MASKED_X = np.ma.masked_array(X, np.arange(120) == 22)
WITH_NAT = [*Y[:7], np.timedelta64("NaT", "s"), *Y[8:]]


@pytest.mark.parametrize(
    ("rows", "y"),
    [
        (list(MASKED_X), Y),
        (X, list(MASKED_Y)),
        (X, WITH_NAT),
        (X, np.array(WITH_NAT, object)),
    ],
    ids=["masked rows", "masked entries", "NaT in a list", "NaT among objects"],
)
def test_masks_and_nat_are_missing_values(rows, y):
    with pytest.raises(ValueError, match=r"\[7.*NaN"):
        esl.ols(rows, y)
    kept = np.arange(40) != 7
    expected = np.linalg.lstsq(X[kept] - X[kept].mean(axis=0), Y[kept])[0]
    assert_allclose(esl.ols(rows, y, sample_weight=kept).coef, expected)


def test_a_masked_label_in_a_list_is_no_class():
    with pytest.raises(ValueError, match=r"y\[7\]"):
        esl.lda(X, list(np.ma.masked_array(LABELS, MASKED_Y.mask)))


def test_the_adapter_refuses_masks_and_nat():
    days = np.arange(40).astype("datetime64[D]")
    days[7] = np.datetime64("NaT", "D")
    estimator = esl.sklearn.OLS()
    for arguments in [
        (MASKED_X, Y),
        (list(MASKED_X), Y),
        (X, MASKED_Y),
        (X, Y, abs(MASKED_Y)),
        (days[:, None], Y),
        (pd.DataFrame({"day": days}), Y),
        (X, days - days[0]),
    ]:
        with pytest.raises(ValueError, match=r"masks, NaN and NaT.*\[7"):
            estimator.fit(*arguments)
    with pytest.raises(ValueError, match="masks"):
        estimator.fit(X, Y).predict(MASKED_X)


def test_batched_fails_the_member_with_a_mask():
    models = esl.batched(esl.ols, (None, 0))(X, np.ma.stack([Y, MASKED_Y]))
    assert_array_equal(models.status, [esl.Status.OK, esl.Status.BAD_INPUT])


@pytest.mark.parametrize("dtype", [float, int])
def test_batched_warns_of_a_member_that_float32_collapses(x32, dtype):
    steps = np.arange(600, dtype=dtype)
    times, live = np.stack([steps, 1_700_000_000 + steps]), np.tile(steps > 20, (2, 1))
    with pytest.warns(esl.FitWarning, match="member 1 of argument 0.*x64"):
        esl.batched(lambda t: t[0])(times)
    with pytest.warns(esl.FitWarning, match="member 1 of argument 0.*x64"):
        esl.batched(record)(times * live, sample_weight=live)
    assert esl.batched(lambda t: t[0])(times * [[1], [0]] + 0.1).shape == (2,)


def test_labels_that_are_nearly_all_distinct():
    prices = np.random.default_rng(0).permutation(50_000)
    with pytest.warns(esl.FitWarning, match="40 distinct values in 40 rows"):
        esl.knn_classifier(X, prices[:40])
    assert esl.knn_classifier(X, prices[:40], classes=prices[:40]).ok
    for fit in (esl.lda, esl.logistic, esl.sklearn.LDA().fit):
        with pytest.raises(ValueError, match="5,000 classes"):
            fit(prices[:, None], prices)
    with pytest.raises(ValueError, match="at most 10,000"):
        esl.lda(prices, prices // 4)


def test_unpickling_says_when_it_rounds_a_model():
    model = esl.ols(X, Y)
    stored = pickle.dumps(model)
    for twin in (pickle.loads(stored), copy.deepcopy(model)):
        assert_array_equal(twin.predict(X), model.predict(X), strict=True)
    with jax.enable_x64(False), pytest.warns(esl.FitWarning, match="x64"):
        assert pickle.loads(stored).coef.dtype == np.float32


STAMPS = pd.date_range("2020-03-28", periods=3, tz="Europe/Paris")


@pytest.mark.parametrize(
    "classes",
    [
        np.array(["a", "b", "c"], np.dtypes.StringDType()),
        np.array([1, 2, 300], ">i4"),
        np.array([1, 2, 300], ">f8"),
        np.array(["a", "b", "c"], ">U1"),
        pd.Series(np.array([1, 2, 300], ">i4")),
        pd.Series(STAMPS),
        pd.Series(STAMPS.as_unit("ns")),
        pl.Series(list(STAMPS)),
        STAMPS,
    ],
    ids=lambda classes: f"{type(classes).__name__} of {classes.dtype}",
)
def test_unusual_labels_fit_predict_validate_and_save(classes, tmp_path):
    codes = np.arange(40) % 3
    if isinstance(classes, pd.Series):
        y = pd.concat([classes] * 14, ignore_index=True)[:40]
    else:
        y = classes[codes]
    rows = X + 100 * codes[:, None] * [1, 0, 0]
    for declared in (None, classes, list(classes)):
        model = esl.lda(rows, y, classes=declared)
        assert list(model.predict(rows)) == list(y)
    esl.save(tmp_path / "model.npz", model)
    assert list(esl.load(tmp_path / "model.npz").classes) == list(classes)
    assert esl.cross_validate(esl.lda, rows, y, 4).mean_loss == 0


def test_big_endian_numbers():
    expected = np.linalg.lstsq(X - X.mean(axis=0), Y)[0]
    for rows in (X.astype(">f8"), pd.DataFrame(X.astype(">f8"))):
        assert_allclose(esl.ols(rows, Y.astype(">f8")).coef, expected)
    responses = Y[None].astype(">f8")
    assert_allclose(esl.batched(esl.ols, (None, 0))(X, responses).coef[0], expected)


def test_check_names_the_failure_of_a_users_model():
    model = class_shares(X, PERIODS, classes=range(4), sample_weight=np.ones(40))
    assert esl.check(model) is model
    batch = type(model)(model.shares, np.array([0, esl.Status.SINGULAR, 3]), ())
    with pytest.raises(ValueError, match="status 3 in member 2.*SINGULAR in member 1"):
        esl.check(batch)


def test_nan_in_a_list_of_text_is_missing_on_every_route():
    rows = np.arange(12.0)
    texts = [np.nan, *"abababbaabb"]
    assert esl.lda(rows, texts, missing="drop").n_dropped == 1
    with pytest.raises(ValueError, match=r"y\[0\]"):
        esl.cross_validate(esl.lda, rows, texts, folds=2)


def test_a_mask_in_a_dict_of_columns_marks_missing_values():
    x = np.ma.array([0.0, 1, 2, 3, 99], mask=[0, 0, 0, 0, 1])
    model = esl.ols("y ~ x", {"x": x, "y": 2 * np.arange(5.0)}, missing="drop")
    assert model.n_dropped == 1
    assert_allclose(model.coef, [2])


def test_dates_are_the_same_levels_with_or_without_nulls_or_categories():
    days = pd.Series(pd.to_datetime(["2020-01-01", "2020-01-02"] * 3))
    data = pd.DataFrame({"day": days, "y": [1.0, 3.0] * 3})
    gaps = data.assign(day=days.where(days.index > 0))
    for table in (gaps, data.astype({"day": "category"})):
        model = esl.ols("y ~ C(day)", table, missing="drop")
        assert_allclose(model.predict(data), data.y)


@pytest.mark.usefixtures("x32")
def test_a_quantile_that_rounds_to_one_is_not_fitted():
    with pytest.warns(esl.FitWarning, match="BAD_INPUT"):
        esl.quantile_regression(np.arange(5.0), np.arange(5.0), quantile=1 - 1e-9)


@pytest.mark.parametrize("fit", [esl.ridge_cv, esl.lasso_cv])
def test_n_folds_in_place_of_folds_warns(fit):
    rows = np.arange(20.0)
    with pytest.warns(esl.FitWarning, match="Pass folds=5"):
        fit(rows, np.sin(rows), n_folds=5)


def test_moments_match_penalty_factors_by_name_and_refuse_a_factor():
    # The columns are orthogonal, so each coefficient shrinks by 4 / (4 + its penalty).
    frame = pd.DataFrame({"a": [1.0, 1, -1, -1], "b": [1.0, -1, 1, -1]})
    moments = esl.Moments.of(frame, frame.a + frame.b)
    factors = pd.Series({"b": 1.0, "a": 0.0})
    assert_allclose(moments.ridge(alpha=4, penalty_factor=factors).coef, [1, 0.5])
    assert_allclose(moments.lasso(alpha=0.25, penalty_factor=factors).coef, [1, 0.75])
    with pytest.raises(ValueError, match="only numbers"):
        esl.Moments.of(frame.assign(site=list("ssnn")), frame.a)


def test_components_and_clusters_drop_missing_rows():
    rows = np.array([0.0, 2, 10, 12, np.nan])
    assert_allclose(esl.pca(rows, missing="drop").variances, [np.var(rows[:4], ddof=1)])
    clusters = esl.kmeans(rows, 2, jax.random.key(0), missing="drop")
    assert_allclose(clusters.centers[:, 0], [1, 11])


def test_a_frames_factor_keeps_every_level_without_an_intercept():
    frame, y = pd.DataFrame({"g": LABELS}), pd.Series(Y)
    means = y.groupby(LABELS).transform("mean")
    for options in {}, {"missing": "drop"}:
        model = esl.ols(frame, y, fit_intercept=False, **options)
        assert_allclose(model.predict(frame), means)
    with_one, without = (
        esl.cross_validate(partial(esl.ols, fit_intercept=own), frame, y, folds=4)
        for own in (True, False)
    )
    assert_allclose(without.mean_loss, with_one.mean_loss)


def test_a_response_cannot_be_given_a_reference_level():
    data = {"x": X[:, 0], "y": np.where(np.median(Y) < Y, "yes", "no")}
    with pytest.raises(ValueError, match="classes are sorted"):
        esl.glm("C(y, reference='yes') ~ x", data, family="binomial")


def test_a_bare_categorical_in_a_dict_is_a_factor_in_its_own_order():
    g = pd.Categorical(np.arange(40) % 3, categories=[2, 0, 1])
    assert esl.ols("y ~ g", {"y": Y, "g": g}).feature_names == ("g[0]", "g[1]")


def test_series_in_a_dict_warn_if_their_indexes_disagree():
    data = {"y": pd.Series(Y), "x": pd.Series(X[:, 0]).sort_values()}
    with pytest.warns(esl.FitWarning, match="index of x"):
        esl.ols("y ~ x", data)


def test_a_response_may_be_called_ordered():
    model = esl.lda(X, pd.DataFrame({"ordered": LABELS}))
    assert list(model.classes) == sorted(LEVELS)


def test_an_undefined_expression_is_not_called_missing():
    with pytest.raises(ValueError, match=r"'log\(x\)' is undefined"):
        esl.ols("y ~ log(x)", {"y": Y, "x": X[:, 0]}, missing="drop")


def test_a_fit_with_no_response_says_that_it_takes_no_formula():
    with pytest.raises(ValueError, match="pca takes no formula"):
        esl.pca("~ a", pd.DataFrame({"a": Y}))


def test_a_batch_warns_of_rounding_that_its_first_rows_escape(x32):
    times = 1.7e9 + np.repeat(np.arange(0, 250, 50), 8)
    with pytest.warns(esl.FitWarning, match="cannot resolve"):
        esl.batched(esl.ols)(times[None, :, None], Y[None])


def test_an_integer_may_name_the_column_of_a_basis():
    frame = pd.DataFrame(X[:, :2], columns=[2020, 2021])
    basis = esl.polynomial_features(frame, 2, columns=[2021], standardize=False)
    expected = np.column_stack([X[:, 0], X[:, 1], X[:, 1] ** 2])
    assert_allclose(np.sort(basis.transform(frame)), np.sort(expected))
    with pytest.warns(esl.FitWarning, match="taken as a position"):
        esl.polynomial_features(frame.set_axis([1, 0], axis=1), 2, columns=[0])


def test_strata_may_be_too_large_for_int32():
    outcome = np.column_stack([np.argsort(Y[::-1]) + 1.0, np.ones(40)])
    large, small = (
        esl.cox(X, outcome, strata=ids).survival(X, [9.0], strata=ids)
        for ids in (10**10 + np.arange(40) % 2, np.arange(40) % 2)
    )
    assert_allclose(large, small)
