"""Models under `eqx.filter_jit`, and under `jax.export` with any number of rows."""

import equinox as eqx
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from saved import FOLDER
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.neighbors import KNeighborsClassifier

import esljax as esl

FILES = sorted(path.stem for path in FOLDER.glob("*.npz"))
METHODS = ("predict_proba", "decision_function", "predict", "transform", "log_density")
# CI exports one model of each way of predicting.
SAMPLED = ("ols_float32", "lasso_path", "pipeline", "smoothing_spline", "gam", "pca")
(ANY_NUMBER,) = jax.export.symbolic_shape("m")

rng = np.random.default_rng(0)
X, queries = rng.normal(size=(400, 6)), rng.normal(size=(130, 6))
labels = np.array(["a", "b", "c"])[
    (X[:, :3] + rng.normal(size=(400, 3))).argmax(axis=1)
]


def any_rows(*shape, dtype=float):
    return jax.ShapeDtypeStruct((ANY_NUMBER, *shape), dtype)


def reloaded(function, *arguments):
    exported = jax.export.export(jax.jit(function))(*arguments)
    return jax.export.deserialize(exported.serialize()).call


@pytest.mark.quick
def test_exported_neighbours_take_another_model_and_any_number_of_rows():
    fitted = esl.knn_classifier(X, labels, k=7)
    serve = reloaded(lambda model, rows: model.predict_proba(rows), fitted, any_rows(6))
    refitted = esl.knn_classifier(-X, labels, k=7)
    expected = KNeighborsClassifier(7).fit(-X, labels).predict_proba(queries)
    for m in (1, 130):
        assert_allclose(serve(refitted, queries[:m]), expected[:m], atol=1e-12)


@pytest.mark.quick
def test_exported_qda_holds_its_model_and_marks_a_bad_row():
    model = esl.qda(X, labels)
    serve = reloaded(lambda rows: model.predict_index(rows), any_rows(6))
    # scikit-learn's divisor differs, which changes none of these classes.
    expected = QuadraticDiscriminantAnalysis().fit(X, labels).predict(queries[:64])
    rows = np.vstack([queries[:64], np.full(6, np.nan)])
    *codes, last = serve(rows).tolist()
    assert_array_equal(model.classes[codes], expected)
    assert last == -1


def test_an_offset_is_exported_for_each_row_or_for_all():
    model = esl.glm(X, np.exp(X[:, 0]), family="poisson", offset=X[:, 1])

    def both(rows, offset):
        return model.predict(rows, offset=offset), model.predict(rows, offset=1.0)

    each, shared = reloaded(both, any_rows(6), any_rows())(queries, queries[:, 1])
    assert_allclose(each, np.exp(queries[:, 0]), rtol=1e-6)
    assert_allclose(shared, np.exp(queries[:, 0] - queries[:, 1] + 1), rtol=1e-6)


def test_filter_jit_compiles_a_method_once_for_all_models_of_a_shape():
    traces = []

    @eqx.filter_jit
    def serve(predict, rows):
        traces.append(None)
        return predict(rows)

    for column in (0, 1):
        predicted = serve(esl.ols(X, X[:, column]).predict, queries)
        assert_allclose(predicted, queries[:, column], atol=1e-10)
    assert len(traces) == 1


@pytest.mark.quick
def test_the_structure_of_every_kind_is_serialised():
    results = [esl.load(FOLDER / f"{name}.npz") for name in FILES]
    exported = jax.export.export(jax.jit(lambda tree: tree))(results)
    again = jax.export.deserialize(exported.serialize())
    assert again.out_tree == jax.tree.structure(results)


def saved_models():
    for name in FILES:
        model = esl.load(FOLDER / f"{name}.npz")
        methods = [method for method in METHODS if hasattr(model, method)]
        if methods and not model.status.ndim and name != "by_group":
            marks = () if name in SAMPLED else pytest.mark.exhaustive
            yield pytest.param(model, methods[0], id=name, marks=marks)


@pytest.mark.parametrize(("model", "method"), list(saved_models()))
def test_an_exported_method_gives_what_the_model_does(model, method):
    columns = len(getattr(model, "feature_names", None) or "ab")
    rows = queries[:70, :1].repeat(columns, axis=1) * np.linspace(0.2, 0.4, columns)
    rows = rows.astype(jax.numpy.result_type(float, *jax.tree.leaves(model)))
    per_row = {"offset": 0.5} if getattr(model, "has_offset", False) else {}

    def apply(model, rows):
        return getattr(model, method)(rows, **per_row)

    serve = reloaded(apply, model, any_rows(rows.shape[1], dtype=rows.dtype))
    assert_allclose(serve(model, rows), apply(model, rows), rtol=1e-6, atol=1e-9)
