"""Principal components and k-means: one large fit, and a batch of small ones."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA

import esljax as esl

from .harness import Race, benchmark, correlated

STEPS, MEMBERS, LOOPED = 20, 5000, 500


@benchmark("`pca`, 200,000×100, 10 components", "`PCA`", 1)
def large_pca(rng):
    X = correlated(rng, 200_000, 100)

    def agree(step, peer):
        assert_allclose(esl.check(step).loadings, peer.components_.T, atol=1e-9)

    ours = functools.partial(esl.pca, jnp.asarray(X), 10)
    return Race(ours, lambda: PCA(10).fit(X), agree)


@benchmark("5,000 `pca` fits, 200×10, 3 components", "`PCA` loop", 20)
def pca_batch(rng):
    X = correlated(rng, MEMBERS, 200, 10)

    def agree(steps, loadings):
        assert_allclose(esl.check(steps).loadings[:LOOPED], loadings, atol=1e-9)

    return Race(
        functools.partial(jax.vmap(lambda X: esl.pca(X, 3)), jnp.asarray(X)),
        lambda: [PCA(3).fit(rows).components_.T for rows in X[:LOOPED]],
        agree,
        LOOPED / MEMBERS,
    )


def clustered(rng, count, *shape):
    centers = 2 * rng.normal(size=(count, shape[-1]))
    return centers[rng.integers(count, size=shape[:-1])] + rng.normal(size=shape)


@benchmark(f"`kmeans`, 200,000×20, 50 clusters, {STEPS} steps", "`KMeans`", 1)
def large_kmeans(rng):
    X = clustered(rng, 50, 200_000, 20)
    rows, start = jnp.asarray(X), X[:50]

    def ours():
        # One more step follows the loop.
        with warnings.catch_warnings(action="ignore", category=esl.FitWarning):
            return esl.kmeans(rows, 50, init=start, tol=0, max_iter=STEPS - 1)

    def agree(model, peer):
        assert peer.n_iter_ == STEPS
        assert_allclose(model.centers, peer.cluster_centers_, atol=1e-9)

    peer = KMeans(50, init=start, n_init=1, tol=0, max_iter=STEPS)
    return Race(ours, lambda: peer.fit(X), agree)


@benchmark("5,000 `kmeans` fits, 200×10, 4 clusters, one start", "`KMeans` loop", 20)
def kmeans_batch(rng):
    X = clustered(rng, 4, MEMBERS, 200, 10)
    fits = jax.vmap(lambda X: esl.kmeans(X, 4, init=X[:4]))

    def agree(models, inertias):
        # A cluster that empties is refilled differently.
        same = np.isclose(esl.check(models).inertia[:LOOPED], inertias, rtol=1e-9)
        assert same.mean() > 0.98

    return Race(
        functools.partial(fits, jnp.asarray(X)),
        lambda: [
            KMeans(4, init=x[:4], n_init=1, tol=0).fit(x).inertia_ for x in X[:LOOPED]
        ],
        agree,
        LOOPED / MEMBERS,
    )
