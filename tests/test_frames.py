"""pandas, Polars and Arrow, as rows, responses, labels, weights and ids."""

from decimal import Decimal
from functools import partial

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from checks import linear_data
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Ridge
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.naive_bayes import GaussianNB

import esljax as esl

pytestmark = pytest.mark.quick

X, y, w = linear_data(24, 3)
X[:, 1], X[:, 2] = X[:, 1].round(), X[:, 2] > np.median(X[:, 2])
w[-1] = 0
labels = np.array(["b", "c", "a"])[np.arange(24) % 3]
COLUMNS = ["dose", "count", "treated"]
TABLE = pa.table(
    {
        "y": y,
        "treated": X[:, 2].astype(bool),
        "label": pa.array(labels).dictionary_encode(),
        "count": X[:, 1].astype(int),
        "site": np.array(["north", "south"])[np.arange(24) // 12],
        "dose": X[:, 0],
        "w": w,
    }
)
# The same, with a null in every column of the row of no weight.
HOLES = pa.concat_tables(
    [TABLE[:-1], pa.Table.from_pylist([{"w": 0.0, "site": "south"}], TABLE.schema)]
)
frame = TABLE.to_pandas()
LIBRARIES = {
    "pandas": lambda table: table.to_pandas().set_axis(range(50, 26, -1)),
    "pandas-nullable": lambda table: table.to_pandas().convert_dtypes(),
    "pandas-arrow": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.from_arrow,
    "arrow": lambda table: table,
    "arrow-batch": lambda table: table.combine_chunks().to_batches()[0],
}
each_library = pytest.mark.parametrize("make", LIBRARIES.values(), ids=LIBRARIES)
ridge = Ridge().fit(X, y, w)


@each_library
@pytest.mark.parametrize("table", [TABLE, HOLES], ids=["whole", "nulls"])
def test_rows_responses_labels_and_weights(make, table):
    rows, data = make(table.select(COLUMNS)), make(table)
    model = esl.ridge(rows, data["y"], sample_weight=data["w"])
    assert model.feature_names == tuple(COLUMNS)
    assert_allclose(model.predict(make(TABLE)), ridge.predict(X))
    for given in (data["label"], make(table.select(["label"]))):
        bayes = esl.naive_bayes(rows, given, sample_weight=data["w"])
        peer = GaussianNB().fit(X, labels, w)
        assert_array_equal(bayes.predict(make(TABLE)), peer.predict(X))
        assert_allclose(bayes.means, peer.theta_)


@each_library
def test_assessment_takes_series_as_response_weights_and_folds(make):
    rows, data = make(HOLES.select(COLUMNS)), make(HOLES)
    cv = esl.cross_validate(
        esl.ridge, rows, data["y"], data["site"], sample_weight=data["w"]
    )
    split = PredefinedSplit(np.arange(24) // 12)
    peer = cross_val_predict(Ridge(), X, y, cv=split, params={"sample_weight": w})
    assert_allclose(cv.predictions[:-1], peer[:-1])


@each_library
def test_text_and_categories_are_factors(make):
    for column in ("site", "label"):
        rows = TABLE.select(["dose", column])
        expected = pd.get_dummies(
            rows.to_pandas().astype({column: str}), drop_first=True
        )
        given = make(rows)
        assert_allclose(
            esl.ols(given, y).predict(given),
            Ridge(0).fit(expected, y).predict(expected),
        )


@each_library
def test_faults_name_their_column(make):
    model = esl.ridge(frame[COLUMNS], y, sample_weight=w)
    with pytest.raises(ValueError, match=r"lacks \['count'\]"):
        model.predict(make(TABLE.drop_columns("count")))
    for column in COLUMNS:
        rows = TABLE.select(COLUMNS).drop_columns(column)
        rows = make(rows.append_column(column, HOLES[column]))
        with pytest.raises(ValueError, match=f"row 23, column '{column}'"):
            esl.ridge(rows, y, sample_weight=w + 1)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (pd.DataFrame(X, columns=["a", "b", "a"]), r"duplicate names: \['a'\]"),
        (pd.DataFrame(X, columns=[1, "b", "1"]), r"duplicate names: \['1'\]"),
        (pa.table(list(X.T), names=["a", "b", "a"]), r"duplicate names: \['a'\]"),
        (pl.from_arrow(TABLE).lazy(), "Collect"),
        (
            frame["count"].astype(str),
            "Column 'count' of X is text that looks like numbers",
        ),
        (X.astype(str).astype(object), "not text"),
        (pd.DataFrame({"a": [1.0] * 23 + ["2"]}), "Column 'a' of X"),
        (pd.DataFrame({"day": pd.date_range("2020", periods=24)}), "Column 'day'"),
    ],
)
def test_frames_that_cannot_work_say_why(rows, message):
    with pytest.raises(ValueError, match=message):
        esl.ridge(rows, y)


@pytest.mark.parametrize(
    "rows",
    [
        frame[COLUMNS].astype(object),
        frame[COLUMNS].astype(pd.SparseDtype(float, 0)),
        frame[COLUMNS].assign(count=[Decimal(v) for v in X[:, 1]]),
        pl.from_arrow(TABLE.select(COLUMNS)).cast({"count": pl.Decimal(9, 2)}),
        pd.DataFrame(X, columns=pd.MultiIndex.from_product([["x"], [2, 0, 1]])),
        pd.DataFrame(X, columns=[2, 0, 1]),
    ],
)
def test_unusual_columns_of_numbers(rows):
    model = esl.ridge(rows, y, sample_weight=w)
    assert_allclose(model.predict(rows[list(rows.columns)[::-1]]), ridge.predict(X))


def test_a_float32_column_does_not_round_the_integers_beside_it():
    rows = frame[COLUMNS].astype({"dose": "float32"})
    model = esl.ridge(rows.assign(count=rows["count"] + 10**9), y, sample_weight=w)
    assert_allclose(model.coef, ridge.coef_, rtol=1e-5)


def test_one_row_is_matched_by_name():
    model = esl.ridge(frame[COLUMNS], y, sample_weight=w)
    for row in (frame.iloc[3], TABLE.to_pylist()[3], pd.Series(X[3])):
        assert_allclose(model(row), ridge.predict(X)[3])
    with pytest.raises(ValueError, match=r"lacks \['dose'\]"):
        model(frame.iloc[3].drop("dose"))
    numbered = pd.DataFrame(X, columns=[2, 0, 1])
    model = esl.ridge(numbered, y, sample_weight=w)
    assert_allclose(model(numbered.iloc[3].sort_index()), ridge.predict(X)[3])


def test_a_series_is_a_column_with_a_name():
    model = esl.standardize(frame["dose"])
    expected = (X[:, :1] - X[:, 0].mean()) / X[:, 0].std()
    for rows in (frame, frame["dose"], pd.Series(X[:, 0]), pl.Series(X[:, 0])):
        assert_allclose(model.transform(rows), expected)
    with pytest.raises(ValueError, match=r"lacks \['dose'\]"):
        model.transform(frame["count"])


@pytest.mark.parametrize(
    "given",
    [
        pd.array([*labels[:-1], None], "string"),
        pd.Categorical([*labels[:-1], None], ["c", "unused", "a", "b"], ordered=True),
        pl.Series([*labels[:-1], None], dtype=pl.Enum(["c", "unused", "a", "b"])),
        [*labels[:-1], pd.NA],
    ],
    ids=lambda given: type(given).__name__,
)
def test_classes_are_the_sorted_labels_that_occur(given):
    model = esl.naive_bayes(X, given, sample_weight=w)
    assert model.classes.tolist() == ["a", "b", "c"]
    assert_allclose(model.means, GaussianNB().fit(X, labels, w).theta_)


def test_a_setting_in_an_order_of_its_own_is_not_taken_by_position():
    with pytest.raises(ValueError, match="alphas goes by position"):
        esl.ridge_path(X, y, alphas=pd.Series({"b": 1.0, "a": 2.0}))


@pytest.mark.parametrize("make", [dict, pd.Series])
def test_penalty_factors_and_priors_are_matched_by_name(make):
    factor = make({"treated": 9.0, "dose": 1.0, "count": 4.0})
    model = esl.ridge(frame[COLUMNS], y, penalty_factor=factor, sample_weight=w)
    assert_allclose(model.coef, Ridge().fit(X / [1, 2, 3], y, w).coef_ / [1, 2, 3])
    for classes in (np.array(["a", "b", "c"]), np.arange(3)):
        given = classes[np.arange(24) % 3]
        priors = make(dict(zip(classes[::-1], [0.5, 0.3, 0.2], strict=True)))
        model = esl.naive_bayes(X, given, priors=priors, sample_weight=w)
        assert_allclose(model.priors, [0.2, 0.3, 0.5])
    with pytest.raises(
        ValueError, match=r"priors is matched by name, and lacks \['c'\]"
    ):
        esl.naive_bayes(X, labels, priors=make({"a": 0.5, "b": 0.5}))


def test_names_pass_through_a_pipeline_a_batch_and_jit():
    fit = partial(esl.pipeline(esl.standardize, esl.ridge), sample_weight=w)
    models = jax.jit(jax.vmap(lambda a: fit(frame[COLUMNS], frame.y, alpha=a)))(w[:2])
    model = jax.tree.map(lambda leaf: leaf[1], models)
    scale = np.sqrt(np.cov(X.T, aweights=w, ddof=0).diagonal())
    peer = Ridge(w[1]).fit(X / scale, y, w)
    assert_allclose(model.predict(frame), peer.predict(X / scale))
    assert_allclose(model(frame.iloc[3]), peer.predict(X / scale)[3])
