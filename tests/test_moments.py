import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from checks import assert_derivatives, linear_data
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import ElasticNet, Lasso, LinearRegression, Ridge

import esljax as esl
from examples import streaming

N, P, CHUNK = 120, 4, 30
X, y, weight = linear_data(N, P)
LABELS = np.array(["a", "c", "d"])[np.digitize(y, [0, 2])]


def streamed(X, y, weight=weight, **start):
    moments = esl.Moments.empty(P, dtype=X.dtype, **start)
    for first in range(0, len(X), CHUNK):
        rows = slice(first, first + CHUNK)
        moments = moments.update(X[rows], y[rows], sample_weight=weight[rows])
    return moments


def scanned(X, y, weight, **start):
    def add(moments, chunk):
        return moments.update(*chunk[:2], sample_weight=chunk[2]), None

    chunks = [a.reshape(-1, CHUNK, *a.shape[1:]) for a in (X, y, weight)]
    return jax.lax.scan(add, esl.Moments.empty(P, dtype=X.dtype, **start), chunks)[0]


def assert_same_fit(model, peer, X=X, y=y, weight=weight, atol=1e-9):
    peer.fit(X.astype(float), y.astype(float), weight)
    assert_allclose(model.coef, peer.coef_.T, atol=atol)
    assert_allclose(model.predict(X), peer.predict(X.astype(float)), atol=atol)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("fit", "peer"),
    [
        (lambda m: m.ols(), LinearRegression()),
        (lambda m: m.ridge(alpha=30.0), Ridge(30.0)),
        (lambda m: m.lasso(alpha=0.2), Lasso(0.2, tol=1e-14)),
        (lambda m: m.elastic_net(alpha=0.2), ElasticNet(0.2, tol=1e-14)),
        (lambda m: m.ols(fit_intercept=False), LinearRegression(fit_intercept=False)),
    ],
)
def test_regressions_match_scikit_learn(fit, peer):
    assert_same_fit(fit(streamed(X, y)), peer)


def test_several_responses_with_standardised_penalties():
    Y, alpha = np.column_stack([y, X[:, 2] ** 2]), np.array([5.0, 50.0])
    model = streamed(X, Y, n_responses=2).ridge(alpha=alpha, standardize=True)
    deviation = np.cov(X.T, aweights=weight, ddof=0).diagonal() ** 0.5
    peer = Ridge(alpha).fit(X / deviation, Y, weight)
    assert_allclose(model.predict(X), peer.predict(X / deviation), atol=1e-9)


def test_a_standardised_lasso():
    model = streamed(X, y).lasso(alpha=0.2, standardize=True)
    deviation = np.cov(X.T, aweights=weight, ddof=0).diagonal() ** 0.5
    peer = Lasso(0.2, tol=1e-14).fit(X / deviation, y, weight)
    assert_allclose(model.predict(X), peer.predict(X / deviation), atol=1e-7)


def test_lda_with_classes_that_come_late_or_never():
    order, counts = LABELS.argsort(), np.arange(N) % 3
    rows, labels = X[order], LABELS[order]
    model = streamed(rows, labels, 1.0 * counts, classes=["a", "b", "c", "d"]).lda()
    peer = LinearDiscriminantAnalysis(solver="lsqr")
    peer.fit(rows.repeat(counts, axis=0), labels.repeat(counts))
    # The peer divides the scatter by n, not n − K.
    logs = np.log(peer.priors_)
    scores = (peer.decision_function(X) - logs) * (1 - 3 / counts.sum()) + logs
    expected = np.insert(jax.nn.softmax(scores), 1, 0, axis=1)
    assert_allclose(model.predict_proba(X), expected, atol=1e-10)
    assert_array_equal(model.predict(X), model.classes[expected.argmax(axis=1)])


def test_merging_in_any_order_with_chunks_that_hold_nothing():
    first, second = streamed(X[:30], y[:30]), streamed(X[30:], y[30:], weight[30:])
    hidden = esl.Moments.of(X[:30] * np.nan, y[:30], sample_weight=np.zeros(30))
    for moments in (
        hidden.merge(first).merge(second),
        second.merge(hidden).update(X[:0], y[:0]).merge(first),
    ):
        assert_allclose(moments.n, weight.sum())
        assert_same_fit(moments.ols(), LinearRegression())


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_dependent_and_constant_columns_are_no_failure(dtype):
    group = y > 1
    design = np.column_stack([X[:, 0], group, ~group, np.full(N, 0.7)]).astype(dtype)
    model = streamed(design, y).ols()
    assert (model.rank, model.coef[3]) == (2, 0)
    atol = 1e3 * np.finfo(dtype).eps
    assert_same_fit(model, LinearRegression(), design, atol=atol)
    assert_same_fit(
        streamed(design, y).ridge(alpha=0.01), Ridge(0.01), design, atol=atol
    )


def test_a_small_penalty_does_not_magnify_rounding_along_dependent_columns():
    for seed in range(4):
        x, noise = np.random.default_rng(seed).normal(size=(2, 20_000))
        y = np.float32(x + noise)
        design = np.column_stack([x, y > 1, y <= 1]).astype(np.float32)
        moments = esl.Moments.empty(3, dtype=np.float32).update(design, y)
        assert_same_fit(moments.ridge(alpha=0.5), Ridge(0.5), design, y, None, 3e-5)


def test_columns_too_close_for_float32_sums_are_reported():
    close = np.column_stack([X[:, 0], X[:, 0] + 3e-4 * X[:, 1], X[:, 2:]])
    with pytest.warns(esl.FitWarning, match="SINGULAR"):
        assert not streamed(close.astype(np.float32), y).ols().ok
    assert_same_fit(streamed(close, y).ols(), LinearRegression(), close, atol=1e-3)


def test_float32_in_extreme_units():
    units = np.array([1e-25, 1e25, 1, 1e-10])
    # The first column is constant in the first chunk, where it has no unit yet.
    design = np.column_stack([np.where(np.arange(N) < CHUNK, 1, X[:, 0]), X[:, 1:]])
    model = streamed((design * units).astype(np.float32), y).ols()
    expected = LinearRegression().fit(design, y, weight).coef_
    assert_allclose(model.coef * units, expected, atol=1e-5)


def test_float32_keeps_counting_after_a_huge_chunk_at_a_large_offset():
    rows, response, _ = linear_data(20_000 * CHUNK, P)
    rows, response = (rows + 1e5).astype(np.float32), response.astype(np.float32)
    # Each later chunk is under half a rounding of the totals, and follows another law.
    weights = np.where(np.arange(len(rows)) < CHUNK, 2.0**25, 1).astype(np.float32)
    response[CHUNK:] += 300 * (rows[CHUNK:, 2] - 1e5)
    moments = jax.jit(scanned)(rows, response, weights)
    assert_allclose(moments.n, weights.sum(dtype=float), rtol=1e-7)
    peer = LinearRegression().fit(rows.astype(float), response, weights.astype(float))
    model = moments.ols()
    assert model.coef.dtype == np.float32
    assert_allclose(model.coef, peer.coef_, atol=1e-5)
    assert_allclose(
        model.predict(rows[:N]), peer.predict(rows[:N].astype(float)), atol=1e-4
    )


@pytest.mark.parametrize("task", ["ridge", "lda"])
def test_derivatives_reach_the_rows_through_a_scan(task):
    def loss(X, weight, amount):
        if task == "lda":
            model = scanned(X, y > 0, weight, classes=[False, True]).lda(
                shrinkage=amount
            )
        else:
            model = scanned(X, y, weight).ridge(alpha=30 * amount)
        return jnp.sin(model.coef).sum() + model.intercept

    assert_derivatives(loss, X, weight, 0.3, second=True)


def test_a_bad_chunk_is_named_or_else_remembered():
    spoiled = np.where(np.arange(N) == 37, np.nan, y)
    with pytest.raises(ValueError, match=r"y\[7\]"):
        streamed(X, spoiled)

    def both(response):
        moments = scanned(X, response, weight)
        return moments, moments.ols()

    moments, models = jax.jit(jax.vmap(both))(np.stack([y, spoiled]))
    assert_array_equal(models.status, [esl.Status.OK, esl.Status.BAD_INPUT])
    assert_allclose(models.coef[0], LinearRegression().fit(X, y, weight).coef_)
    assert np.isnan(models.coef[1]).all()
    with pytest.raises(ValueError, match="a chunk held NaN"):
        jax.tree.map(lambda leaf: leaf[1], moments).ridge()
    with pytest.raises(ValueError, match="jax.vmap"):
        moments.ols()


def test_frames_are_matched_by_name():
    frame, moments = pd.DataFrame(X, columns=list("abcd")), esl.Moments.empty(P)
    for first in range(0, N, CHUNK):
        rows = slice(first, first + CHUNK)
        chunk = frame.iloc[rows, :: -1 if first else 1]
        moments = moments.update(chunk, y[rows], sample_weight=weight[rows])
    assert moments.ols().feature_names == tuple("abcd")
    assert_same_fit(moments.ols(), LinearRegression())
    other = esl.Moments.of(chunk, y[rows], sample_weight=weight[rows])
    with pytest.raises(ValueError, match="column names"):
        moments.merge(other)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda m, c: m.update(X[:, :3], y), "4 columns"),
        (lambda m, c: m.merge(c), "classes"),
        (lambda m, c: m.merge(esl.Moments.empty(P, n_responses=2)), "response shape"),
        (lambda m, c: m.merge(esl.Moments.empty(P, dtype=np.float32)), "dtype"),
        (lambda m, c: m.ols(), "no rows"),
        (lambda m, c: m.lda(), "classes="),
        (lambda m, c: c.ols(), "only lda"),
        (lambda m, c: c.lda(shrinkage="auto"), "must be a number"),
        (lambda m, c: streamed(X, LABELS, classes=list("abce")), "one of the classes"),
    ],
)
def test_misuse_is_named(misuse, message):
    with pytest.raises(ValueError, match=message):
        misuse(esl.Moments.empty(P), esl.Moments.empty(P, classes=["a", "b"]))


@pytest.mark.usefixtures("x32")
def test_the_example_agrees_with_float64():
    assert streaming.main(n_rows=300_000) < 1e-5
