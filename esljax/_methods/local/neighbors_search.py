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

from ..._numerics.binary_search import searchsorted
from ..._numerics.branches import in_groups
from ..._numerics.floats import divide, eps, mask_rows
from ..._numerics.sums import column_sums
from ..._numerics.tiling import map_tiles, on_cpu, reduce_rows, tile_size, tiled_vmap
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
    """Rows that are not `live` may hold anything."""
    X, Q = lax.stop_gradient((X, Q))
    counts = jnp.ones_like(Q[:, 0], bool)
    if metric == "cosine":
        # A zero row is at right angles to all else, and a zero query ties every row.
        X, counts = mask_rows(live, X), Q.any(axis=1)
        X = jnp.column_stack([directions(X.T).T, (~X.any(axis=1)).astype(X.dtype)])
        Q = jnp.pad(directions(Q.T).T, ((0, 0), (0, 1)))
    size = reduce_rows(_largest, X, live.astype(X.dtype), jnp.maximum)
    reach = jnp.maximum(size, jnp.abs(Q).max(axis=1) / _HEADROOM)
    factor = jnp.where(counts, power_of_two(reach, _SCALED_EXPONENT), 0)
    return Points(mask_rows(live, X), live, size), Queries(Q, factor)


def _largest(rows: Float[Array, "n p"], weight: Float[Array, "n"]) -> Float[Array, ""]:
    return jnp.abs(mask_rows(weight > 0, rows)).max()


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
        # Fused with the transpose that follows, the minima would take far longer.
        best, _ = _least(lax.optimization_barrier(_group_minima(values, _GROUP)), count)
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
        X = jnp.pad(points.X, ((0, extra), (0, 0))).reshape(*shape, -1)
        # Behind a barrier, it is written out once for all its readers.
        X = lax.optimization_barrier(X)
        return cls(X, jnp.pad(points.live, (0, extra)).reshape(shape))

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
    distance that the bound is compared with. Small whole numbers, such as indicators, have no
    rounding. They need no slack, and so no proof, which their many ties would defeat.
    """

    groups: _Groups
    center: Float[Array, "p"]
    factor: Float[Array, ""]
    norms: Float[Array, "tiles groups group"]
    exact: Bool[Array, ""]

    @classmethod
    def of(cls, points: Points, groups: _Groups) -> "_Screen":
        factor = power_of_two(points.size, _SCALED_EXPONENT)
        X, live = (lax.collapse(part, 0, 3) for part in groups)
        share = divide(live.astype(X.dtype), live.sum(dtype=X.dtype))

        def totals(rows: Array, share: Array) -> tuple[Array, Array]:
            return column_sums(share, rows), (~_is_whole(rows)).sum()

        center, n_fractional = reduce_rows(totals, X, share)
        center = jnp.where(n_fractional == 0, jnp.round(center), center)
        # On a CPU, a centred copy of all the rows would cost more than this loop.
        at_once = 1 if on_cpu() else len(groups.X)
        norms = map_tiles(lambda X: _norms((X - center) * factor), groups.X, at_once)
        exact = (n_fractional == 0) & (_is_small(norms, factor) | ~groups.live).all()
        return cls(
            groups, center, factor, jnp.where(groups.live, norms, jnp.inf), exact
        )

    def search(self, queries: Queries, k: int) -> tuple[Array, Bool[Array, "m"]]:
        """The nearest rows among the likeliest groups, and whether no other is nearer."""
        Q = (queries.X - self.center) * self.factor
        norms, slack = _norms(Q), (2 * Q.shape[1] + 16) * eps(Q)
        exact = self.exact & _is_whole(queries.X) & _is_small(norms, self.factor)
        shrink = 1 - slack * (~exact).astype(Q.dtype)
        doubled = jnp.vstack([-2 * Q.T, shrink])

        def scores(X: Array, norms: Array) -> Array:
            # The squared norm comes last, so that the product adds it.
            return jnp.column_stack([(X - self.center) * self.factor, norms]) @ doubled

        minima = self.groups.minima(scores, self.groups.X, self.norms)
        chosen, bound = _least(minima, k + _SPARE_GROUPS)
        found, last = self.groups.rank(chosen, queries, k, "euclidean")
        underflow = 4 * Q.shape[1] * jnp.finfo(Q.dtype).tiny
        proven = (
            exact | (last + underflow < bound + shrink * norms) | (bound == jnp.inf)
        )
        in_range = (queries.factor == self.factor) & jnp.isfinite(Q).all(axis=1)
        return found, proven & in_range


def _norms(X: Float[Array, "*n p"]) -> Float[Array, "*n"]:
    return (X * X).sum(axis=-1)


def _is_whole(X: Float[Array, "n p"]) -> Bool[Array, "n"]:
    return (jnp.floor(X) == X).all(axis=1)


def _is_small(norms: Float[Array, "..."], factor: Array) -> Bool[Array, "..."]:
    """Whether sums of whole numbers, up to four times these scaled norms, are held exactly."""
    return (factor >= 1) & (jnp.sqrt(4 * eps(norms) * norms) < factor)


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
        places = searchsorted(values, query, side=side) + indices[:k]
        near = values.at[places].get(mode="fill", fill_value=math.inf)
        gap = jnp.minimum(near - query, jnp.finfo(x.dtype).max)
        exists, rows = jnp.isfinite(near), order.at[places].get(mode="clip")
        return [jnp.where(exists, gap, jnp.inf), jnp.where(exists, rows, NO_ROW)]

    def one(query: Array) -> Array:
        sides = beyond(rising, query, "left"), beyond(falling, -query, "right")
        both = tuple(jnp.concatenate(pair) for pair in zip(*sides, strict=True))
        return lax.sort(both, num_keys=2)[1][:k]

    return tiled_vmap(one, at, tile_size(8 * k * x.dtype.itemsize))
