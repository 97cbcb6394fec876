"""Labels, frames and bad arguments, through `ridge` and `logistic`."""

import equinox as eqx
import jax
import numpy as np
import optax
import pandas as pd
import polars as pl
import pytest
from checks import linear_data
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.linear_model import Ridge

import esljax as esl
from benchmarks.peers import sklearn_logistic

pytestmark = pytest.mark.quick

X, y, w = linear_data(40, 3)
codes = (y + 2 * np.sin(np.arange(40)) > np.median(y)).astype(int)
predicted = sklearn_logistic(4).fit(X, codes).predict(X)
table = dict(zip("abc", X.T, strict=True))


@pytest.mark.parametrize(
    "classes",
    [
        np.array(["no", "yes"]),
        np.array(["no", "yes"], object),
        np.array([False, True]),
        np.array([0, 1]),
        np.array([-1, 1], np.int8),
        np.array([0.1, 0.7]),
        np.array([2**40, 2**40 + 1]),
    ],
    ids=str,
)
def test_labels_come_back_as_they_went_in(classes):
    model = esl.logistic(X, classes[codes], alpha=0.1)
    assert_array_equal(jax.jit(lambda m: m)(model).classes, classes, strict=True)
    assert_array_equal(model.predict(X), classes[predicted], strict=True)
    assert_array_equal(model.predict_index(X), predicted)


@pytest.mark.parametrize(
    "labels",
    [["a", None], ["a", float("nan")], [1.0, float("nan")]],
    ids=str,
)
@pytest.mark.parametrize(
    "container", [list, pd.Series, lambda v: pd.Series(v).convert_dtypes()]
)
def test_a_missing_label_is_never_a_class(labels, container):
    other = "b" if labels[0] == "a" else 2.0
    values = container([(labels[0], other)[c] for c in codes[:-1]] + labels[1:])
    with pytest.raises(ValueError, match=r"y\[39\]"):
        esl.logistic(X, values, alpha=0.1, sample_weight=w)
    model = esl.logistic(X, values, alpha=0.1, sample_weight=np.arange(40) < 39)
    assert model.classes.tolist() == [labels[0], other]


def test_labels_that_cannot_work_say_why():
    model = esl.logistic(X, np.array(["no", "yes"])[codes], alpha=0.1)
    with pytest.raises(ValueError, match="predict_index"):
        jax.jit(lambda rows: model.predict(rows))(X)
    with pytest.raises(ValueError, match="Row 1 of X"):
        model.predict(X * np.where(np.arange(40) == 1, np.nan, 1)[:, None])
    with pytest.raises(ValueError, match="n_classes"):
        jax.jit(esl.logistic)(X, codes)
    with pytest.raises(ValueError, match="continuous"):
        esl.logistic(X, y)
    with pytest.raises(ValueError, match="two classes"):
        esl.logistic(X, np.ones(40))
    with pytest.raises(ValueError, match=r"y\[\d+\] is 0"):
        esl.logistic(X, codes, classes=[1, 2])


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_frames_match_columns_by_name(frame):
    model = esl.ridge(frame(table), frame({"y": y})["y"])
    shuffled = frame(
        {"c": table["c"], "note": ["text"] * 40, "a": table["a"], "b": table["b"]}
    )
    assert model.feature_names == ("a", "b", "c")
    assert_allclose(model.predict(shuffled), Ridge().fit(X, y).predict(X))
    with pytest.raises(ValueError, match="'b'"):
        model.predict(shuffled[["a", "c"]])
    with pytest.raises(ValueError, match="'note'"):
        esl.ridge(shuffled, y)
    with pytest.raises(ValueError, match="row 0, column 'b'"):
        esl.ridge(frame(table | {"b": [None, *X[1:, 1]]}), y)


def test_lists_and_any_layout_give_the_same_fit():
    for rows in (
        X.tolist(),
        np.asfortranarray(X),
        np.repeat(X, 2, axis=1)[:, ::2],
        X.astype(object),
        X.astype(">f8"),
    ):
        assert_allclose(esl.ridge(rows, y.tolist()).coef, Ridge().fit(X, y).coef_)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": X.astype(complex)}, "real numbers"),
        ({"X": X.astype(str)}, "real numbers"),
        ({"X": jax.random.key(0)}, "real numbers"),
        ({"X": sparse.csr_array(X)}, "dense"),
        ({"X": X[:0], "y": y[:0]}, "a row and a column"),
        ({"X": [[1.0, 2.0], [3.0]]}, "rectangular"),
        ({"X": np.ma.masked_array(X, X[2, 1] == X)}, r"X\[2, 1\]"),
        ({"y": None}, "y"),
        ({"alpha": [1.0, 2.0]}, "alpha must have shape"),
        ({"alpha": float("nan")}, "alpha"),
        ({"penalty_factor": [1.0, 1.0]}, "penalty_factor"),
        ({"sample_weight": np.zeros(40)}, "zero for every row"),
        ({"standardize": "yes"}, "standardize"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        esl.ridge(**({"X": X, "y": y} | change))


@pytest.mark.usefixtures("x32")
def test_a_column_that_float32_collapses_is_named():
    seconds = np.column_stack([X[:, :2], 1.7e9 + 10 * np.arange(40)])
    with pytest.warns(esl.FitWarning, match="Column 2 of X.*x64") as caught:
        esl.ridge(seconds, y)
    assert caught[0].filename == __file__
    assert esl.ridge(X + 100, y).ok


def test_an_optimiser_moves_only_the_parameters():
    model = esl.ridge(X, y, alpha=100.0)
    parameters, rest = eqx.partition(model, esl.trainable(model))
    optimizer = optax.sgd(0.2)

    def step(parameters, _):
        gradient = jax.grad(
            lambda p: ((eqx.combine(p, rest).predict(X) - y) ** 2).mean()
        )(parameters)
        return optax.apply_updates(
            parameters, optimizer.update(gradient, optimizer.init(parameters))[0]
        ), None

    trained = eqx.combine(jax.lax.scan(step, parameters, length=300)[0], rest)
    assert_allclose(trained.predict(X), Ridge(1e-12).fit(X, y).predict(X), atol=1e-6)
    assert trained.df == model.df
