"""Exact nearest neighbours (ESL 2.3.2, 13.3)."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ..._contract.arrays import (
    AnyArray,
    as_array,
    cast,
    require,
    warn_if_misaligned,
)
from ..._contract.compiling import program
from ..._contract.data import clean
from ..._contract.kinds import saved_as
from ..._contract.sample import Sample, unlabelled_sample
from ..._contract.settings import choice, size
from ..._contract.status import Status, is_traced
from ..._contract.tables.schema import training_rows
from ..._numerics.floats import finite, mask_rows
from ..._numerics.tiling import tile_size, tiled_vmap
from .neighbors_metric import METRICS, distance
from .neighbors_search import NO_ROW, prepare, search


@saved_as("neighbors")
class Neighbors(NamedTuple):
    """Each query's neighbours, nearest first."""

    distances: Float[Array, "m k"]
    indices: Int[Array, "m k"]


def nearest_neighbors(
    X: Any,
    queries: Any = None,
    k: int = 5,
    *,
    metric: str = "euclidean",
    exclude: Any = None,
    mask: Any = None,
) -> Neighbors:
    """The `k` rows of `X` nearest each query, as `(distances, indices)` (ESL 13.3).

    `X` is (n, p), `queries` is (m, p), and both results are (m, k), nearest first, with
    ties going to the lowest index. `metric` is "euclidean", "manhattan" or "cosine"
    (1 - cos, and 1 from a row of zeros). The search is exact, and builds no m×n matrix.

    Without `queries`, each row of `X` is a query and is left out of its own search.
    `exclude`, (m,), gives the row that each query leaves out, or -1 for none. Rows where
    the boolean `mask`, (n,), is false do not exist, and may hold NaN.

    Distances are differentiable in `X` and `queries` with the neighbours held fixed; the
    gradient at distance zero is zero. Under a transform, where nothing can raise, bad
    input gives NaN distances and the index -1.

    >>> distances, indices = esl.nearest_neighbors(X, X[:2], k=3)
    >>> print(distances.shape, indices[:, 0], distances[:, 0])
    (2, 3) [0 1] [0. 0.]
    """
    metric, k = choice("metric", metric, METRICS), size("k", k)
    sample = unlabelled_sample(
        X, None if mask is None else _checked_mask(mask, X)
    ).with_every_level()
    n = len(sample.X)
    rows = None if queries is None else _checked_queries(queries, sample)
    if exclude is not None:
        exclude = _checked_exclusions(exclude, n if rows is None else len(rows), n)
    elif rows is None:
        exclude = np.arange(n, dtype=np.int32)
    _require_enough_rows(sample, exclude, k)
    arrays = (
        sample.X,
        sample.weight_or_ones,
        sample.X if rows is None else rows,
        exclude,
    )
    found, valid = _neighbors(*arrays, k=k, metric=metric)
    if is_traced(valid) or not (valid.size and np.asarray(valid).all()):
        sample.raise_if_bad()
        if rows is not None and not is_traced(rows):
            known = np.isfinite(np.asarray(rows))
            require("queries", rows, known, "finite", sample.schema.feature_names)
    return found


def _checked_mask(mask: Any, X: Any) -> AnyArray:
    warn_if_misaligned(X=X, mask=mask)
    mask, shape = as_array("mask", mask), training_rows(X, 0)[0].shape[:1]
    if mask.dtype != bool or mask.shape != shape:
        raise ValueError(
            f"mask must be boolean, of shape {shape}, not {mask.dtype} of shape {mask.shape}."
        )
    return mask


def _checked_queries(queries: Any, sample: Sample) -> AnyArray:
    rows = sample.schema.rows("queries", queries)
    if (given := rows.shape[1]) != sample.n_columns:
        raise ValueError(
            f"queries has {given} column{'s' * (given != 1)}, but X has "
            f"{sample.n_columns}. (A 1-D array is one column; one query is (1, p).)"
        )
    return cast(rows, sample.dtype)


def _checked_exclusions(exclude: Any, m: int, n: int) -> AnyArray:
    rows = as_array("exclude", exclude)
    if rows.shape != (m,) or not jnp.issubdtype(rows.dtype, jnp.integer):
        raise ValueError(
            f"exclude must hold a row index for each query, of shape ({m},), not "
            f"{rows.dtype} of shape {rows.shape}."
        )
    if not is_traced(rows):
        rows = np.asarray(rows)
        require("exclude", rows, (rows >= NO_ROW) & (rows < n), f"from -1 to {n - 1}")
    return rows.astype(np.int32)


def _require_enough_rows(sample: Sample, exclude: AnyArray | None, k: int) -> None:
    weight = (
        np.ones(len(sample.X)) if is_traced(sample.weight) else sample.weight_or_ones
    )
    live = np.asarray(weight) > 0
    count = int(live.sum())
    if exclude is not None and not is_traced(exclude):
        count -= bool(np.append(live, False)[exclude].any())
    if k > count:
        raise ValueError(f"k is {k}, but a query has only {count} rows to choose from.")


@program("m n", light=False, partitioned=True, searches=True)
def _neighbors(
    X: Float[Array, "n p"],
    weight: Float[Array, "n"],
    queries: Float[Array, "m p"],
    exclude: Int[Array, "m"] | None,
    *,
    k: int,
    metric: str,
) -> tuple[Neighbors, Bool[Array, "m"]]:
    data, status = clean(X, None, weight, {}, None)
    known = jnp.isfinite(queries).all(axis=1)
    queries = mask_rows(known, queries)
    wanted = min(k + (exclude is not None), len(X))
    indices = search(*prepare(X, data.live, queries, metric), wanted, metric)
    usable = known & (status == Status.OK.value)
    if exclude is not None:
        indices = _without(indices, exclude, k)
        usable &= (exclude >= NO_ROW) & (exclude < len(X))
    indices = jnp.where(usable[:, None], indices, NO_ROW)

    def measure(item: tuple[Array, Array]) -> Array:
        query, rows = item
        return distance(finite(X[rows]).T, query[:, None], metric)

    tile = tile_size(4 * k * X.shape[1] * X.dtype.itemsize)
    distances = tiled_vmap(measure, (queries, indices), tile)
    distances = jnp.where(indices == NO_ROW, jnp.nan, distances)
    return Neighbors(distances, indices), usable


def _without(indices: Array, exclude: Int[Array, "m"], k: int) -> Int[Array, "m k"]:
    """The first `k` of each query's rows, closing the gap that its excluded row leaves."""
    padded = jnp.pad(indices, ((0, 0), (0, 1)), constant_values=NO_ROW)
    passed = jnp.cumsum(indices[:, :k] == exclude[:, None], axis=1) > 0
    return jnp.where(passed, padded[:, 1 : k + 1], padded[:, :k])
