"""Exact neighbours, and the smoothing spline."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose
from scipy.interpolate import make_smoothing_spline
from scipy.spatial import KDTree
from sklearn.neighbors import NearestNeighbors

import esljax as esl

from .harness import Race, benchmark

K = 10
WIDE = "10 neighbours of 4,000 among 100,000×64, float32"
LOOP_SHARE = 0.002


def points(rng, p, dtype):
    return (rng.normal(size=(n, p)).astype(dtype) for n in (100_000, 4000))


def search_race(X, queries, peer, peer_power=1, tied=False):
    def agree(ours, theirs):
        # A peer that expands the squares may swap rows that are all but tied.
        assert_allclose(ours.distances**peer_power, theirs[0], rtol=1e-4)
        same = np.mean(ours.indices == theirs[1])
        assert tied or same > 0.999, same

    ours = functools.partial(
        esl.nearest_neighbors, jnp.asarray(X), jnp.asarray(queries), K
    )
    return Race(ours, peer, agree)


def faiss_race(X, queries, **options):
    import faiss

    index = faiss.IndexFlatL2(64)
    index.add(X)
    return search_race(X, queries, lambda: index.search(queries, K), 2, **options)


@benchmark(WIDE, "faiss `IndexFlatL2`", 1)
def beside_faiss(rng):
    return faiss_race(*points(rng, 64, np.float32))


@benchmark(f"{WIDE}, binary columns", "faiss `IndexFlatL2`")
def tied_beside_faiss(rng):
    return faiss_race(*(np.float32(a > 0) for a in points(rng, 64, float)), tied=True)


@benchmark(WIDE, "`NearestNeighbors`", 1)
def beside_scikit_learn(rng):
    X, queries = points(rng, 64, np.float32)
    index = NearestNeighbors(n_neighbors=K, algorithm="brute", n_jobs=-1).fit(X)
    return search_race(X, queries, lambda: index.kneighbors(queries))


@benchmark(
    "10 neighbours of 4,000 among 100,000×3", "`KDTree`, built and searched", 0.4
)
def beside_a_tree(rng):
    X, queries = points(rng, 3, np.float64)
    return search_race(X, queries, lambda: KDTree(X).query(queries, K, workers=-1))


def spline_race(rng, shape, alpha, atol):
    """The peer needs sorted, distinct x, and its GCV search stops at a penalty of n."""
    n = shape[-1]
    x = np.arange(n) + rng.uniform(-0.3, 0.3, shape)
    y = np.sin(x / 4) + rng.normal(size=shape) / 3
    at = np.linspace(1, n - 2, 200)
    count = len(x) if x.ndim > 1 else 1
    looped = max(round(count * LOOP_SHARE), 1)

    def smooth(x, y):
        return esl.smoothing_spline(x, y, alpha=alpha).predict(at)

    def peer():
        pairs = zip(np.atleast_2d(x)[:looped], np.atleast_2d(y)[:looped], strict=True)
        return [make_smoothing_spline(*pair, lam=alpha)(at) for pair in pairs]

    def agree(ours, theirs):
        assert_allclose(np.atleast_2d(ours)[:looped], theirs, rtol=0, atol=atol)

    ours = jax.vmap(smooth) if x.ndim > 1 else smooth
    return Race(
        functools.partial(ours, jnp.asarray(x), jnp.asarray(y)),
        peer,
        agree,
        looped / count,
    )


@benchmark("Smoothing spline, 50,000 rows, given alpha", "`make_smoothing_spline`")
def spline_at_alpha(rng):
    return spline_race(rng, (50_000,), 50.0, 1e-9)


@benchmark("Smoothing spline, 5,000 rows, by GCV", "`make_smoothing_spline`")
def spline_by_gcv(rng):
    return spline_race(rng, (5000,), None, 1e-5)


@benchmark("2,000 smoothing splines, 200 rows, by GCV", "`make_smoothing_spline` loop")
def spline_batch(rng):
    return spline_race(rng, (2000, 200), None, 1e-5)
