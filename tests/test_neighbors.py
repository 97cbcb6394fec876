import jax
import jax.numpy as jnp
import numpy as np
import pytest
import shared
from numpy.testing import assert_allclose, assert_array_equal
from programs import largest_array
from scipy.spatial.distance import cdist

import esljax as esl

K = 3


def brute_force(X, queries, k, metric="euclidean", hidden=False):
    name = {"manhattan": "cityblock"}.get(metric, metric)
    distances = np.nan_to_num(cdist(queries, X, name), nan=1.0)
    distances = np.where(hidden, np.inf, distances)
    indices = np.argsort(distances, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(distances, indices, axis=1), indices


def assert_exact(X, queries, metric="euclidean", k=K):
    found = esl.nearest_neighbors(X, queries, k, metric=metric)
    distances, indices = brute_force(X, queries, k, metric)
    assert_array_equal(found.indices, indices)
    assert_allclose(found.distances, distances, rtol=2e-5)


def cloud(kind, n=7040, p=9):
    rng = np.random.default_rng(0)
    Z = rng.normal(size=(n, p))
    far_row = np.arange(n)[:, None] == 100
    rows = {
        "plain": Z,
        "distant clusters": Z + 2e4 * rng.choice([-1, 1], size=(n, 1)),
        "tiny": 1e-30 * Z,
        "huge": 1e30 * Z,
        "outlier": np.where(far_row, 1e25, Z),
        "ties": Z > 0,
        "pixels": rng.integers(0, 256, size=(n, p)),
    }[kind].astype(np.uint8 if kind == "pixels" else np.float32)
    return rows[40:], rows[:40]


@pytest.mark.quick
@pytest.mark.usefixtures("x32")
@pytest.mark.parametrize(
    "kind", ["plain", "distant clusters", "tiny", "huge", "outlier", "ties", "pixels"]
)
def test_search_is_exact(kind):
    assert_exact(*cloud(kind))


@pytest.mark.usefixtures("x32")
@pytest.mark.parametrize(("offset", "gap"), [(0, 0), (10**6, 0), (0, 400), (0, 10**5)])
def test_whole_numbers_that_tie(offset, gap):
    rng = np.random.default_rng(0)
    # Across a wide gap, their products are no longer exact.
    rows = (
        rng.integers(3, size=(7040, 9)) + gap * rng.integers(2, size=(7040, 1)) + offset
    )
    X, queries = rows[40:].astype(np.float32), rows[:40].astype(np.float32)
    queries[::3] += 0.5
    assert_exact(X, queries, k=20)


def test_queries_that_are_shared_among_cores_keep_their_order(monkeypatch):
    monkeypatch.setattr("esljax._numerics.threads._n_cores", lambda: 3)
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(3001, 50)), rng.normal(size=3001)
    queries, exclude = X[:1601] + 0.01, np.arange(1601)
    found = esl.nearest_neighbors(X, queries, K, exclude=exclude)
    _, indices = brute_force(X, queries, K + 1)
    assert_array_equal(found.indices, indices[:, 1:])
    queries[1500, 0] = np.nan
    expected = np.where(exclude == 1500, np.nan, y[indices[:, :K]].mean(axis=1))
    assert_allclose(esl.knn_regression(X, y, k=K).predict(queries), expected)
    with pytest.raises(ValueError, match=r"queries\[1500, 0\]"):
        esl.nearest_neighbors(X, queries, K)


@pytest.mark.usefixtures("x32")
def test_query_alone_gets_the_same_bits():
    X, queries = cloud("plain")
    # Permuted columns are equally far from a constant query, but for rounding.
    X[::7] = np.random.default_rng(1).permuted(np.tile(X[0] / 9, (1000, 1)), axis=1)
    queries[:2] = 0.01
    together = esl.nearest_neighbors(X, queries, K)
    for i in (0, 5):
        alone = esl.nearest_neighbors(X, queries[i : i + 1], K)
        assert_array_equal(alone.indices[0], together.indices[i])
        assert_array_equal(alone.distances[0], together.distances[i])


def test_manhattan_with_ties():
    assert_exact(*(rows.astype(float) // 32 for rows in cloud("pixels")), "manhattan")


def test_cosine_with_zero_rows():
    X, queries = (np.abs(rows).astype(float) for rows in cloud("plain", 640, 6))
    X[[3, 500]], queries[1], queries[2] = 0, 0, -1
    assert_exact(X, queries, "cosine")


@pytest.mark.parametrize("p", [1, 2])
def test_rows_are_left_out_of_their_own_search(p):
    rng = np.random.default_rng(2)
    X = rng.integers(0, 40, size=(600, p)).astype(float)
    mask = rng.random(600) < 0.8
    distances, indices = brute_force(X, X, 13, hidden=np.eye(600, dtype=bool) | ~mask)
    X[~mask] = np.nan
    found = esl.nearest_neighbors(X, k=13, mask=mask)
    assert_array_equal(found.indices[mask], indices[mask])
    assert_allclose(found.distances[mask], distances[mask])
    assert np.isnan(found.distances[~mask]).all()


def test_gradient_is_a_unit_vector_or_zero_at_distance_zero():
    X = np.array([[0.0, 0.0], [3.0, 4.0], [9.0, 9.0]])

    def total(X, queries):
        found = esl.nearest_neighbors(X, queries, 2, exclude=np.array([-1, 1]))
        return found.distances.sum()

    by_X, by_query = jax.jit(jax.grad(total, (0, 1)))(X, X[[0, 0]])
    half = 0.5**0.5
    assert_allclose(by_X, [[0, 0], [0.6, 0.8], [half, half]])
    assert_allclose(by_query, [[-0.6, -0.8], [-half, -half]])


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_search_memory_is_bounded_backward_too(metric):
    X, queries = (jax.ShapeDtypeStruct((n, 16), float) for n in (200_003, 100_003))

    def total(X, queries):
        return esl.nearest_neighbors(X, queries, 10, metric=metric).distances.sum()

    assert largest_array(jax.grad(total, (0, 1)), X, queries) < 2e7


def test_bad_input_raises_or_is_nan_under_a_transform():
    X = np.arange(8.0).reshape(4, 2)
    spoiled = np.where(X == 5, np.nan, X)
    for args, options, message in [
        ((spoiled, X, 2), {}, r"X\[2, 1\]"),
        ((X, spoiled, 2), {}, r"queries\[2, 1\]"),
        ((X, X[:, :1], 2), {}, "queries has 1 column, but X has 2"),
        ((X, X, 5), {}, "k is 5"),
        ((X, None, 4), {}, "only 3 rows"),
        ((X, X, 2), {"metric": "l2"}, "metric"),
        ((X, X, 2), {"exclude": [0, 1, 2, 4]}, r"exclude\[3\]"),
        ((X, X, 2), {"mask": np.ones(4)}, "mask must be boolean"),
    ]:
        with pytest.raises(ValueError, match=message):
            esl.nearest_neighbors(*args, **options)
    found = jax.jit(lambda Q: esl.nearest_neighbors(X, Q, 2))(spoiled)
    assert_array_equal(found.indices, [[0, 1], [1, 0], [-1, -1], [3, 2]])
    assert_array_equal(np.isnan(found.distances), found.indices == -1)


@pytest.mark.parametrize("k", [1, 15])
def test_votes_match_r(k):
    case = shared.reference("knn", f"k_{k}")
    table, grid = shared.columns("mixture.csv"), shared.columns("mixture_grid.csv")
    X, X_new = (np.column_stack([t["x1"], t["x2"]]) for t in (table, grid))
    model = esl.knn_classifier(X, table["y"], k=k)
    shares = model.predict_proba(np.vstack([X, X_new]))
    assert_allclose(k * np.asarray(shares)[200:, 1], case.outputs["votes_for_1"])
    wrong = np.argmax(np.asarray(shares)[:200], axis=1) != table["y"]
    assert wrong.mean() == pytest.approx(case.outputs["train_error"])


def test_hard_inputs():
    shared.assert_hard_input(esl.knn_regression, "knn_distant_clusters")
    shared.assert_hard_input(esl.knn_classifier, "knn_duplicate_rows_tied_vote")
    case = shared.hard_input("knn_query_with_one_column")
    with pytest.raises(ValueError, match=r"1 column, but .* 3"):
        shared.fit_hard_input(esl.knn_regression, case).predict(case["X_new"])


def test_leave_one_out_error_rate_for_every_k():
    rng = np.random.default_rng(3)
    X, codes = rng.integers(0, 6, size=(60, 2)).astype(float), rng.integers(0, 3, 60)
    model = esl.knn_classifier(X, np.array(["a", "b", "c"])[codes], k=60)
    _, indices = brute_force(X, X, 59, hidden=np.eye(60, dtype=bool))
    winners = np.eye(3)[codes[indices]].cumsum(axis=1).argmax(axis=2)
    expected = (winners != codes[:, None]).mean(axis=0)
    assert_allclose(model.loo_error(), [*expected, np.nan])


@pytest.mark.parametrize("lightest", [1, 1 / 8])
def test_k_counts_weight(lightest):
    """Cutting each row into repeats of the lightest weight gives a plain average."""
    rng = np.random.default_rng(4)
    X, y, repeats = (
        rng.normal(size=(60, 2)),
        rng.normal(size=60),
        rng.integers(0, 3, 60),
    )
    model = esl.knn_regression(X, y, k=4, sample_weight=lightest * repeats)
    rows, per_unit = np.arange(60).repeat(repeats), round(1 / lightest)
    near = rows[brute_force(X[rows], X, len(rows))[1]]
    assert_allclose(model.predict(X), y[near[:, : 4 * per_unit]].mean(axis=1))
    others = np.array([near[i, min(repeats[i], per_unit) :][:32] for i in rows])
    expected = [
        np.mean((y[others[:, : k * per_unit]].mean(axis=1) - y[rows]) ** 2)
        for k in range(1, 5)
    ]
    assert_allclose(model.loo_error(), expected)


def test_too_few_rows_and_one_class_are_reported():
    X, labels = jnp.arange(6.0), np.arange(6) > 2
    with pytest.raises(ValueError, match="k is 7"):
        esl.knn_classifier(X, labels, k=7)
    with pytest.warns(esl.FitWarning, match="TOO_FEW_ROWS: k is 2"):
        esl.knn_classifier(X, labels, k=2, sample_weight=np.full(6, 1 / 6))
    with pytest.warns(esl.FitWarning, match="ONE_CLASS"):
        esl.knn_classifier(X, labels, k=2, sample_weight=labels)


@pytest.mark.parametrize(
    ("p", "metric", "dtype"),
    [
        (2, "manhattan", np.float64),
        (3, "euclidean", np.float32),
        (4, "euclidean", np.float64),
    ],
)
def test_boxes_lose_no_neighbour_to_ties_clusters_or_masked_rows(p, metric, dtype):
    rng = np.random.default_rng(0)
    # Multiples of 1/64 have exact distances, so that ties are ties for NumPy too.
    X = np.round(64 * np.clip(rng.standard_t(2, size=(17_001, p)), -15, 15)) / 64
    X[:3000], mask = X[:3000].round(), rng.random(len(X)) < 0.9
    queries = np.vstack([X[2700:3200], X[:100] + 0.25])
    holed = np.where(mask[:, None], X, np.nan).astype(dtype)
    found = esl.nearest_neighbors(holed, queries, 7, metric=metric, mask=mask)
    for query, indices in zip(queries, np.asarray(found.indices), strict=True):
        sums = (np.abs(X - query) ** (1 if metric == "manhattan" else 2)).sum(axis=1)
        assert_array_equal(
            indices, np.where(mask, sums, np.inf).argsort(stable=True)[:7]
        )
