"""The exact search: rows in order of direct distance, then of index.

Rows are cut into small groups. The k nearest rows lie in the k groups with the least
minima, so only those groups are ranked. For Euclidean distance one matmul gives a lower
bound on each minimum; a query whose answer that bound cannot prove is searched again
by direct differences. Nothing here has a derivative.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.branches import in_groups
from ..._numerics.floats import eps, mask_rows
from ..._numerics.tiling import map_tiles, on_cpu, tile_size, tiled_vmap
from .neighbors_boxes import Boxes
from .neighbors_metric import directions, power_of_two, separation

NO_ROW = -1

_GROUP = 16
# Groups ranked beyond the k-th, which open the gap that the error bound must fit in.
_SPARE_GROUPS = 3
# With no more columns than this, differences are as cheap as a matmul.
_FEW_COLUMNS = 4
_CPU_RETRY = 16
# Rows are scaled to about 2^40: in float32 that leaves their squares most room both ways.
_SCALED_EXPONENT = 40
# Queries up to this many times the size of the rows share the rows' scale.
_HEADROOM = 256


class Points(NamedTuple):
    """Rows in the space that is searched, and the largest of their entries."""

    X: Float[Array, "n p"]
    live: Bool[Array, "n"]
    size: Float[Array, ""]


class Queries(NamedTuple):
    """Queries in that space, each with the factor that keeps its squares in range."""

    X: Float[Array, "*m p"]
    factor: Float[Array, "*m"]


def prepare(
    X: Float[Array, "n p"], live: Bool[Array, "n"], Q: Float[Array, "m p"], metric: str
) -> tuple[Points, Queries]:
    X, Q = lax.stop_gradient((mask_rows(live, X), Q))
    counts = jnp.ones_like(Q[:, 0], bool)
    if metric == "cosine":
        # A zero row is at right angles to all else, and a zero query ties every row.
        counts = Q.any(axis=1)
        X = jnp.column_stack([directions(X.T).T, (~X.any(axis=1)).astype(X.dtype)])
        Q = jnp.pad(directions(Q.T).T, ((0, 0), (0, 1)))
    size = jnp.abs(X).max()
    reach = jnp.maximum(size, jnp.abs(Q).max(axis=1) / _HEADROOM)
    factor = jnp.where(counts, power_of_two(reach, _SCALED_EXPONENT), 0)
    return Points(X, live, size), Queries(Q, factor)


def search(points: Points, queries: Queries, k: int, metric: str) -> Int[Array, "m k"]:
    """The `k` nearest live rows, padded with `NO_ROW`. `k` is at most n."""
    (n, p), itemsize = points.X.shape, points.X.dtype.itemsize
    if p == 1:
        return _on_a_line(points, queries.X[:, 0], k)
    screened = metric != "manhattan" and p > _FEW_COLUMNS
    count = k + _SPARE_GROUPS * screened
    group = min(_GROUP, 2 ** int(math.log2(max(n / (8 * count), 1))))
    if group == 1 or n <= 16 * _GROUP:
        everything = functools.partial(ranking, points, k=k, metric=metric)
        return tiled_vmap(everything, queries, tile_size(4 * n * itemsize))
    tile = min(tile_size(2048 * itemsize), tile_size(n * itemsize // (16 * group)))
    tile = min(tile, max(len(queries.X), 1))
    groups = _Groups.of(points, group, _rows_per_tile(tile, itemsize))
    direct = functools.partial(groups.direct, k=k, metric=metric)
    if screened:
        screen = _Screen.of(points, groups)
        found, proven = map_tiles(lambda some: screen.search(some, k), queries, tile)
    elif p <= _FEW_COLUMNS and _boxes_pay(n, len(queries.X), k):
        boxes = Boxes.of(points.X, points.live)
        size = tile_size(len(boxes.X) * itemsize)
        found, proven = map_tiles(lambda q: boxes.search(q, k, metric), queries, size)
    else:
        return map_tiles(direct, queries, tile)
    # A GPU waits for the host at each trip, and has the room for a whole tile.
    size = min(_CPU_RETRY if on_cpu() else tile, len(found))
    return in_groups(direct, queries, ~proven, found, size)


def _boxes_pay(n: int, n_queries: int, k: int) -> bool:
    """Packing the boxes costs a few hundred queries. A GPU is better off with all rows."""
    return on_cpu() and n_queries >= 512 and n >= max(2**14, 512 * k)


def ranking(points: Points, query: Queries, k: int, metric: str) -> Int[Array, "k"]:
    """The `k` nearest rows to one query, from its distance to every row."""
    return _rank(points.X, points.live, jnp.arange(len(points.X)), query, k, metric)[0]


def _rank(
    X: Array, live: Array, indices: Array, query: Queries, k: int, metric: str
) -> tuple[Int[Array, "k"], Float[Array, ""]]:
    """The nearest of rows given in order of index, and the separation of the last."""
    keys = jnp.where(live, separation(X.T, query.X, query.factor, metric), jnp.inf)
    negated, places = lax.top_k(-keys, k)
    found = jnp.where(live[places], indices[places], NO_ROW)
    return found.astype(jnp.int32), -negated.min()


def _rows_per_tile(n_queries: int, itemsize: int) -> int:
    return max(tile_size((2 if on_cpu() else 1) * n_queries * itemsize), _GROUP)


def _group_minima(values: Float[Array, "n m"], group: int) -> Float[Array, "groups m"]:
    grouped = values.reshape(-1, group, values.shape[1])
    # Written out, this fuses with whatever makes the values and runs along the queries.
    return functools.reduce(jnp.minimum, [grouped[:, i] for i in range(group)])


def _least(values: Float[Array, "n m"], count: int) -> tuple[Array, Array]:
    """The places of each column's least values, in order of place, and their largest."""
    n = len(values)
    if n <= 4 * _GROUP * count:
        places, candidates = None, values.T
    else:
        padding = ((0, -n % _GROUP), (0, 0))
        values = jnp.pad(values, padding, constant_values=jnp.inf)
        best, _ = _least(_group_minima(values, _GROUP), count)
        places = lax.collapse(_members(best, _GROUP), 1)
        candidates = jnp.take_along_axis(values, places.T, axis=0).T
    negated, chosen = lax.top_k(-candidates, count)
    if places is not None:
        chosen = jnp.take_along_axis(places, chosen, axis=1)
    return jnp.sort(chosen, axis=1), -negated.min(axis=1)


def _members(groups: Array, group: int) -> Array:
    return groups[..., None] * group + jnp.arange(group, dtype=groups.dtype)


class _Groups(NamedTuple):
    """Rows, padded with dead ones to whole tiles of whole groups."""

    X: Float[Array, "tiles groups group p"]
    live: Bool[Array, "tiles groups group"]

    @classmethod
    def of(cls, points: Points, group: int, rows_per_tile: int) -> "_Groups":
        n = len(points.X)
        tiles = math.ceil(n / rows_per_tile)
        shape = tiles, math.ceil(n / (tiles * group)), group
        extra = math.prod(shape) - n
        return cls(
            jnp.pad(points.X, ((0, extra), (0, 0))).reshape(*shape, -1),
            jnp.pad(points.live, (0, extra)).reshape(shape),
        )

    def minima(self, scores: Callable[..., Array], *rows: Array) -> Array:
        """Each group's least score for each query, a tile of `rows` at a time."""

        def of_tile(tile: tuple[Array, ...]) -> Array:
            values = scores(*(lax.collapse(part, 0, 2) for part in tile))
            return _group_minima(values, self.X.shape[2])

        return lax.collapse(lax.map(of_tile, rows), 0, 2)

    def rank(
        self, chosen: Int[Array, "m count"], queries: Queries, k: int, metric: str
    ) -> tuple[Int[Array, "m k"], Float[Array, "m"]]:
        X, live = (lax.collapse(part, 0, 2) for part in self)

        def one(item: tuple[Array, Queries]) -> tuple[Array, Array]:
            groups, query = item
            parts = X[groups], live[groups], _members(groups, X.shape[1])
            rows, alive, indices = (lax.collapse(part, 0, 2) for part in parts)
            return _rank(rows, alive, indices, query, k, metric)

        gathered = chosen.shape[1] * X[0].size * X.dtype.itemsize
        return tiled_vmap(one, (chosen, queries), tile_size(4 * gathered))

    def direct(self, queries: Queries, k: int, metric: str) -> Int[Array, "m k"]:
        def scores(X: Array, live: Array) -> Array:
            keys = separation(X.T[:, :, None], queries.X.T, queries.factor, metric)
            return jnp.where(live[:, None], keys, jnp.inf)

        chosen, _ = _least(self.minima(scores, *self), k)
        return self.rank(chosen, queries, k, metric)[0]


class _Screen(NamedTuple):
    """Lower bounds on squared distances: `(1 - slack)·(|x|² + |q|²) - 2x·q`.

    The slack covers the rounding of the centring, the norms, the product and the direct
    distance that the bound is compared with.
    """

    groups: _Groups
    center: Float[Array, "p"]
    factor: Float[Array, ""]
    # The squared norm comes last, so that the product adds it.
    X: Float[Array, "tiles groups group p+1"]

    @classmethod
    def of(cls, points: Points, groups: _Groups) -> "_Screen":
        factor = power_of_two(points.size, _SCALED_EXPONENT)
        live = points.live.astype(points.X.dtype)
        center = (live / jnp.maximum(live.sum(), 1)) @ points.X
        X = (groups.X - center) * factor
        norms = jnp.where(groups.live, _shrunk_norms(X), jnp.inf)
        return cls(groups, center, factor, jnp.concatenate([X, norms[..., None]], -1))

    def search(self, queries: Queries, k: int) -> tuple[Array, Bool[Array, "m"]]:
        """The nearest rows among the likeliest groups, and whether no other is nearer."""
        Q = (queries.X - self.center) * self.factor
        doubled = jnp.pad(-2 * Q.T, ((0, 1), (0, 0)), constant_values=1)
        minima = self.groups.minima(lambda X: X @ doubled, self.X)
        chosen, bound = _least(minima, k + _SPARE_GROUPS)
        found, last = self.groups.rank(chosen, queries, k, "euclidean")
        underflow = 4 * Q.shape[1] * jnp.finfo(Q.dtype).tiny
        proven = (last + underflow < bound + _shrunk_norms(Q)) | (bound == jnp.inf)
        in_range = (queries.factor == self.factor) & jnp.isfinite(Q).all(axis=1)
        return found, proven & in_range


def _shrunk_norms(X: Float[Array, "... p"]) -> Float[Array, "..."]:
    slack = (2 * X.shape[-1] + 16) * eps(X)
    return (1 - slack) * (X * X).sum(axis=-1)


def _on_a_line(points: Points, at: Float[Array, "m"], k: int) -> Int[Array, "m k"]:
    """With one column the nearest rows are among the next `k` on each side."""
    x, n = points.X[:, 0], len(points.X)
    indices = jnp.arange(n, dtype=jnp.int32)
    # A sort in each direction puts the lowest index of tied rows first on both sides.
    rising, falling = (
        lax.sort((jnp.where(points.live, signed, jnp.inf), indices), num_keys=1)
        for signed in (x, -x)
    )

    def beyond(ordered: tuple[Array, ...], query: Array, side: str) -> list[Array]:
        values, order = ordered
        places = jnp.searchsorted(values, query, side=side) + indices[:k]
        near = values.at[places].get(mode="fill", fill_value=math.inf)
        gap = jnp.minimum(near - query, jnp.finfo(x.dtype).max)
        exists, rows = jnp.isfinite(near), order.at[places].get(mode="clip")
        return [jnp.where(exists, gap, jnp.inf), jnp.where(exists, rows, NO_ROW)]

    def one(query: Array) -> Array:
        sides = beyond(rising, query, "left"), beyond(falling, -query, "right")
        both = tuple(jnp.concatenate(pair) for pair in zip(*sides, strict=True))
        return lax.sort(both, num_keys=2)[1][:k]

    return tiled_vmap(one, at, tile_size(8 * k * x.dtype.itemsize))
