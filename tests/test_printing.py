"""Results as text. The models come from saved files, so that nothing is fitted."""

import dataclasses
from xml.etree import ElementTree

import equinox as eqx
import jax
import narwhals as nw
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from saved import FOLDER
from saved.make import X, three, y

import esljax as esl
from esljax._contract.labels import Labels
from esljax._contract.status import Result
from esljax._contract.tables.schema import Schema

pytestmark = pytest.mark.quick


def saved(name):
    """On the host, where a property compiles nothing."""
    return jax.device_get(esl.load(FOLDER / f"{name}.npz"))


def rows(result):
    return dict(line.split(maxsplit=1) for line in str(result).splitlines()[1:])


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.npz")))
def test_every_result_is_short_alone_and_in_a_large_batch(name):
    result = saved(name)
    batch = jax.tree.map(lambda leaf: np.stack([leaf] * 200), result)
    if isinstance(result, Result):
        assert str(batch).startswith("Batch of 200 ")
        for text in map(str, (result, batch)):
            lines = [line for line in text.splitlines() if " in member" not in line]
            assert len(lines) <= 20
            assert max(map(len, lines)) <= 120
            assert "Array" not in text
    else:
        assert len(str(result)) < 200


def test_a_model_shows_its_coefficients_by_name():
    a, b = np.linalg.lstsq(X, y)[0]
    model = saved("ols_float32")
    assert str(model).splitlines()[0] == "LeastSquaresModel: 2 columns, OK"
    assert rows(model)["coef"] == f"{{âge: {a:.4g}, dose: {b:.4g}}}"
    assert rows(saved("lda"))["classes"] == "[high, low, mid]"
    assert rows(saved("pipeline_path"))["alphas"] == "[1, 0.1, 0.01]"


def test_a_wide_model_shows_its_nonzero_coefficients_on_one_line():
    coef, names = np.zeros(5000), [f"g{j}" for j in range(5000)]
    coef[[7, 4000]], names[7] = (1.5, -2), "two\nlines"
    model = dataclasses.replace(
        saved("ols_float32"), coef=coef, center=0 * coef, schema=Schema(tuple(names))
    )
    assert rows(model)["coef"] == r"{two\nlines: 1.5, g4000: -2} and 4998 zeros"
    assert rows(dataclasses.replace(model, coef=coef + 1))["coef"].endswith(
        "..., g4998: 1, g4999: 1} (5000 values)"
    )


def test_failures_are_counted_and_explained():
    batch = saved("ols_batch_with_failure")
    title, *_, advice = str(batch).splitlines()
    assert title == "Batch of 3 LeastSquaresModel: 2 columns, 2 OK, 1 BAD_INPUT"
    assert advice.startswith("BAD_INPUT in member 1: bad input")
    assert rows(batch)["coef"].endswith(", 2 NaN")
    assert rows(jax.tree.map(lambda leaf: leaf[1], batch))["coef"].count("NaN") == 2


@pytest.mark.parametrize("name", ["lasso_path", "logistic_cv", "pipeline", "bootstrap"])
def test_what_transforms_make_of_a_result_still_prints(name):
    result, texts = saved(name), []
    shapes = jax.eval_shape(lambda traced: texts.append(str(traced)) or traced, result)
    trainable = esl.trainable(result)
    texts += map(str, (shapes, trainable, *eqx.partition(result, trainable)))
    texts.append(str(jax.tree.map(lambda leaf: np.stack([leaf])[:0], result)))
    assert all(type(result).__name__ in text for text in texts)


def test_html_holds_the_table_and_names_stay_text():
    names, classes = ("<script>a</script>", 'b & "c"'), ("</caption>", "<i>", "z")
    summary = dataclasses.replace(
        saved("summary_logistic"), schema=Schema(names, Labels(classes, "|O"))
    )
    page = ElementTree.fromstring(summary._repr_html_())
    assert not {"script", "i"} & {element.tag for element in page.iter()}
    first, _ = page.findall("table")
    assert first.findtext("caption") == "Log odds of '<i>' against '</caption>'"
    cells = [[cell.text for cell in row] for row in first.find("tbody")]
    assert [row[0] for row in cells] == ["intercept", *names]
    peer = sm.MNLogit(three, sm.add_constant(X.to_numpy())).fit(disp=0)
    assert_allclose([float(row[1]) for row in cells], peer.params[:, 0], rtol=1e-3)
    assert jax.tree.map(lambda leaf: np.stack([leaf]), summary)._repr_html_() is None


@pytest.mark.parametrize("backend", ["pandas", "polars", "pyarrow"])
def test_summary_becomes_a_frame(backend):
    design = sm.add_constant(X.to_numpy())
    table = saved("summary").to_frame(backend)
    assert type(table).__module__.startswith(backend)
    table, peer = nw.from_native(table), sm.OLS(y, design).fit()
    assert table.columns[0] == "term"
    assert table["term"].to_list() == ["intercept", *X]
    assert_allclose(table["p_value"], peer.pvalues)
    assert_allclose(table["conf_low"], peer.conf_int()[:, 0])

    batch = jax.tree.map(lambda leaf: np.stack([leaf] * 2), saved("summary_logistic"))
    table = nw.from_native(batch.to_frame(backend))
    assert table.select("member", "class", "term").row(10) == (1, "mid", "âge")
    peer = sm.MNLogit(three, design).fit(disp=0)
    assert_allclose(table["std_error"][6:], peer.bse.T.ravel(), rtol=1e-6)


def test_assessment_shows_a_bar_only_on_request(capsys):
    esl.bootstrap(esl.ols, X, y, jax.random.key(0), 6, batch_size=3)
    assert capsys.readouterr().err == ""
    esl.bootstrap(esl.ols, X, y, jax.random.key(0), 6, batch_size=3, progress=True)
    assert "6/6" in capsys.readouterr().err
