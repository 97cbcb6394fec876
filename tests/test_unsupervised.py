"""Principal components and k-means, against scikit-learn."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from checks import assert_derivatives, linear_data
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import cluster, decomposition, linear_model, metrics
from tables import dummies, wages

import esljax as esl
from esljax._contract.row_blocks import RowBlocks
from esljax._contract.sample import unlabelled_sample

KEY = jax.random.key(0)
X, y, _ = linear_data(50, 4)
COUNTS = np.random.default_rng(0).integers(3, size=50)


@pytest.mark.parametrize(
    "rows",
    [
        pytest.param(X, marks=pytest.mark.quick),
        linear_data(50, 80)[0],
        X * [1e6, 1, 1e-3, 1],
    ],
    ids=["tall", "wide", "graded"],
)
def test_components_are_those_of_scikit_learn(rows):
    step = esl.pca(rows, 3, sample_weight=COUNTS)
    peer = decomposition.PCA(3, svd_solver="full").fit(rows.repeat(COUNTS, axis=0))
    assert_allclose(step.variances, peer.explained_variance_, rtol=1e-8)
    assert_allclose(
        step.explained_variance_ratio, peer.explained_variance_ratio_, rtol=1e-8
    )
    assert_allclose(step.loadings.T, peer.components_, atol=1e-9)
    scores = peer.transform(rows)
    assert_allclose(step.transform(rows), scores, atol=1e-7)
    assert_allclose(
        step.inverse_transform(scores), peer.inverse_transform(scores), atol=1e-7
    )


@pytest.mark.usefixtures("x32")
def test_float32_resolves_a_small_variance_beside_a_large_one_and_drops_a_copy():
    rows = np.float32(np.column_stack([X * [1e4, 1, 1e-2, 1], X[:, 1]]))
    step = esl.pca(rows)
    peer = decomposition.PCA(4, svd_solver="full").fit(np.float64(rows))
    assert_allclose(step.variances, [*peer.explained_variance_, 0], rtol=1e-4)
    with pytest.warns(esl.FitWarning, match="lost in the rounding"):
        esl.Moments.of(rows).pca()


@pytest.fixture
def large_rows(monkeypatch):
    """Enough for three cores to take a block each, in a number that does not divide."""
    monkeypatch.setattr("esljax._numerics.threads._n_cores", lambda: 3)
    monkeypatch.setattr("esljax._numerics.threads._LEAST_ENTRIES", 1)
    rng = np.random.default_rng(0)
    rows = 100 + rng.normal(size=(70_013, 53)) * np.linspace(3, 1, 53) ** 2
    counts = rng.integers(3, size=len(rows))
    rows[counts == 0, 7] = np.nan
    assert RowBlocks.of(unlabelled_sample(rows, counts)).n_blocks == 3
    return rows, counts


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(np.float64, 1e-9), pytest.param(np.float32, 1e-4, marks=pytest.mark.quick)],
)
def test_blocks_of_rows_give_the_components_of_the_whole(large_rows, dtype, tolerance):
    rows, counts = large_rows[0].astype(dtype), large_rows[1]
    step = esl.pca(rows, 3, sample_weight=counts)
    peer = decomposition.PCA(3, svd_solver="full").fit(
        np.float64(rows).repeat(counts, axis=0)
    )
    assert_allclose(step.variances, peer.explained_variance_, rtol=tolerance / 10)
    assert_allclose(step.mean, peer.mean_, rtol=tolerance / 100)
    assert_allclose(step.loadings.T, peer.components_, atol=tolerance)


@pytest.mark.exhaustive
def test_blocks_of_rows_leave_hard_or_bad_data_to_the_whole_fit(large_rows):
    rows, counts = large_rows
    graded = rows * np.logspace(8, 0, 53)
    peer = decomposition.PCA(svd_solver="full").fit(graded.repeat(counts, axis=0))
    step = esl.pca(graded, sample_weight=counts)
    assert_allclose(step.variances, peer.explained_variance_, rtol=1e-6)
    with pytest.raises(ValueError, match=r"X\[\d+, 7\].*NaN"):
        esl.pca(rows, sample_weight=counts + 1)
    with pytest.raises(ValueError, match="non-negative"):
        esl.pca(rows, sample_weight=-counts)


@pytest.mark.parametrize("response", ["none", "classes"])
def test_a_stream_gives_the_components_of_the_correlations(response):
    labels = None if response == "none" else y > 1
    first, second = (None, None) if labels is None else np.split(labels, [20])
    options = {} if labels is None else {"classes": [False, True]}
    stream = esl.Moments.of(X[:20], first, **options).update(X[20:], second)
    values, vectors = np.linalg.eigh(np.corrcoef(X.T))
    expected = np.abs((X - X.mean(axis=0)) / X.std(axis=0, ddof=1) @ vectors[:, ::-1])
    for step in (stream.pca(standardize=True), esl.pca(X, standardize=True)):
        assert_allclose(step.variances, values[::-1])
        assert_allclose(np.abs(step.transform(X)), expected)
    with pytest.raises(ValueError, match="fit only.*pca"):
        stream.ols()


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("fit", "rows"),
    [
        (partial(esl.pca, standardize=True), X),
        (esl.pca, linear_data(6, 9)[0]),
        (lambda rows, k: esl.Moments.of(rows).pca(k), X),
    ],
)
def test_derivatives_of_components(fit, rows):
    def total(rows):
        step = fit(rows, 2)
        return jnp.sin(step.transform(rows[:3])).sum() + step.variances.sum()

    assert_derivatives(total, rows, second=True)


def test_components_of_a_table_feed_a_regression_and_are_drawn():
    data = wages()
    table = data[["age", "hours", "site"]]
    model = esl.pipeline(partial(esl.pca, n_components=2), esl.ols)(table, data.wage)
    peer = decomposition.PCA(2).fit(dummies(table, drop_first=False))
    scores = peer.transform(dummies(table, drop_first=False))
    assert (esl.pca(table[["age", "hours"]], standardize=True).loadings[0] > 0).all()
    assert model.to_frame().term.tolist() == ["intercept", "PC1", "PC2"]
    assert_allclose(
        model.coef, linear_model.LinearRegression().fit(scores, data.wage).coef_
    )
    (step,) = model.steps
    heights = [bar.get_height() for bar in esl.plot.scree(step).patches]
    assert_allclose(heights, peer.explained_variance_ratio_)
    ax = esl.plot.biplot(step, table)
    assert_allclose(ax.collections[0].get_offsets(), scores, atol=1e-9)
    assert {text.get_text() for text in ax.texts} == {
        "age",
        "hours",
        "site[east]",
        "site[west]",
    }


def blobs(count, n, p, spread=4):
    rng = np.random.default_rng(0)
    labels = np.arange(n) % count
    return spread * rng.normal(size=(count, p))[labels] + rng.normal(
        size=(n, p)
    ), labels


@pytest.mark.parametrize(
    "count", [pytest.param(4, marks=pytest.mark.quick), 12, 30, 70]
)
def test_lloyds_steps_end_where_scikit_learns_do(count):
    rows, _ = blobs(count, 5000, 3, spread=2)
    weight = np.random.default_rng(1).uniform(0, 2, 5000)
    model = esl.kmeans(rows, count, init=rows[:count], sample_weight=weight)
    peer = cluster.KMeans(count, init=rows[:count], tol=0).fit(
        rows, sample_weight=weight
    )
    assert_allclose(model.centers, peer.cluster_centers_)
    assert_allclose(model.inertia, peer.inertia_)
    assert_allclose(model.sizes, np.bincount(peer.labels_, weight))
    assert_array_equal(model.predict(rows), peer.labels_)
    assert_allclose(model.transform(rows[:5]), peer.transform(rows[:5]))


@pytest.mark.usefixtures("x32")
def test_keyed_starts_find_close_clusters_far_from_the_others():
    rows, labels = blobs(6, 300, 2, spread=30)
    rows = pd.DataFrame(rows + 1e6 * (labels[:, None] < 3), columns=["a", "b"])
    model = esl.kmeans(rows, 6, KEY)
    assert metrics.adjusted_rand_score(model.predict(rows[["b", "a"]]), labels) == 1
    assert (np.diff(model.centers[:, 0]) > 0).all()
    assert model.predict(np.array([[np.nan, 0]]))[0] == -1


def test_no_cluster_is_left_empty_while_rows_differ():
    start = np.vstack([X[0], np.full((2, 4), 99.0)])
    model = esl.kmeans(X, 3, init=start)
    labels = np.asarray(model.predict(X))
    assert_allclose(model.centers, [X[labels == k].mean(axis=0) for k in range(3)])
    with pytest.warns(esl.FitWarning, match="fewer distinct rows than clusters"):
        esl.kmeans(X[np.arange(50) % 2], 3, init=start)
    with pytest.raises(ValueError, match="key must be one JAX key"):
        esl.kmeans(X, 3)


def test_a_prime_number_of_rows_is_clustered_in_tiles_and_an_empty_cluster_refilled():
    n = 70_001
    rows = np.random.default_rng(0).normal(size=(n, 10))
    labels = np.arange(n) % 2
    rows[:, 0] += 30 * labels
    rows[-1, 1], labels[-1] = 200, 2
    start = np.vstack([rows[:2], np.full(10, 1e3)])

    def inertia(rows):
        model = esl.kmeans(rows, 3, init=start)
        return model.inertia, model

    gradient, model = jax.grad(inertia, has_aux=True)(rows)
    means = np.stack([rows[labels == k].mean(axis=0) for k in range(3)])
    assert_allclose(model.centers, means, rtol=0, atol=1e-10)
    assert_allclose(model.sizes, np.bincount(labels))
    assert_allclose(gradient, 2 * (rows - means[labels]), rtol=0, atol=1e-9)
