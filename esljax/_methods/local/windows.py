"""Kernel weights around each query, in tiles. On a line, distant rows are skipped."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..._numerics.binary_search import searchsorted
from ..._numerics.branches import batch_max
from ..._numerics.chunks import in_chunks
from ..._numerics.floats import divide, live_order, safe_sqrt
from ..._numerics.tiling import n_bytes, on_cpu, tile_size, tiled_vmap
from .kernels import Kernel, edge_margin, gaussian_cutoff, profile
from .spans import edge_row, edge_rows_on_line, span_count

T = TypeVar("T")

# Each length of slice is one more program to compile, which small problems never repay.
PAIRS_WORTH_A_SHORTCUT = 2**22
_SHORTEST_SLICE = 128
_MOST_SLICES = 5
# A matmul over all rows costs about this much less per value than gathering some.
_MATMUL_ADVANTAGE = 16


class Window(NamedTuple):
    """One query's view of c consecutive rows, from row `start` on.

    `share` is kernel times row weight, summing to one, and `log_mass` is the log of
    its sum before that. `offsets` and `target` place the rows and the query relative to
    the nearest row, so that rows tied with it are exact zeros. `own` is the index,
    among the c, of the row that the query is, if any.
    """

    share: Float[Array, "c"]
    weight: Float[Array, "c"]
    log_mass: Float[Array, ""]
    empty: Bool[Array, ""]
    offsets: Float[Array, "p c"]
    target: Float[Array, "p"]
    start: Int[Array, ""]
    own: Int[Array, ""]


class _Query(NamedTuple):
    """A point, the row that it is or -1, and the rows that anchor its window."""

    x: Float[Array, "p"]
    row: Int[Array, ""]
    nearest: Int[Array, ""] | None = None
    edge: Int[Array, ""] | None = None
    first: Int[Array, ""] | None = None


def line_order(
    X: Float[Array, "n p"], weight: Float[Array, "n"]
) -> Int[Array, "n"] | None:
    """The `live_order` of a single column, and None for more."""
    if X.shape[1] > 1:
        return None
    return live_order(X[:, 0], weight)


def column_range(X: Float[Array, "n p"], live: Bool[Array, "n"]) -> Float[Array, "p"]:
    """The largest minus the smallest value of each column, among the live rows."""
    X = jnp.where(live[:, None], X, X[live.argmax()])
    return X.max(axis=0) - X.min(axis=0)


def row_sum(values: Float[Array, "... c"]) -> Float[Array, "..."]:
    """The sum over a window's rows."""
    # On a CPU a product is faster than `sum`, but in float32 a long one drifts.
    if on_cpu() and values.dtype == jnp.float64:
        return values @ jnp.ones(values.shape[-1], values.dtype)
    return values.sum(axis=-1)


def _reciprocal(width: Array) -> Array:
    """1 / width, with no width⁻² in its derivative to overflow."""
    fixed = lax.stop_gradient(width)
    inverse = 1 / fixed
    return inverse / (1 + (width - fixed) * inverse)


class Windows(eqx.Module):
    """Rows, in `line_order` if there is one column, and the rule that weights them.

    With `leave_out`, a query that is a row loses one repeat of it, or all of it if its
    weight is below one. A span keeps the width that it has with the row in.
    """

    X: Float[Array, "n p"]
    weight: Float[Array, "n"]
    bandwidth: Float[Array, "*p"] | None
    span: Float[Array, ""] | None
    kernel: Kernel = eqx.field(static=True)
    leave_out: bool = eqx.field(static=True, default=False)

    def map(
        self,
        function: Callable[[Window, Any], T],
        queries: Float[Array, "m p"] | None,
        values: PyTree = None,
        arrays: int = 1,
        shared: tuple[Any, ...] = (),
    ) -> T:
        """Stack `function(window, values of its rows, *shared)` over the queries.

        The queries default to the rows, with a live one in place of each that has no
        weight. `function` closes over no traced value, and holds about `arrays`
        numbers per row.
        """
        if queries is None:
            live = self.weight > 0
            rows = jnp.where(live, jnp.arange(len(live)), live.argmax())
            query = _Query(self.X[rows], rows.astype(jnp.int32))
        else:
            query = _Query(queries, jnp.full(len(queries), -1, jnp.int32))
        row_bytes = (arrays + self.X.shape[1]) * self.X.itemsize
        member_bytes = len(query.x) * len(self.X) * row_bytes + n_bytes(values)
        each = functools.partial(_each_query, function, row_bytes)
        # A tile is far larger than the data, so a batch must not hold every member's.
        return in_chunks(each, lambda *_: tile_size(member_bytes))(
            self, query, values, shared
        )

    def _weight_for(self, query: _Query, rows: Array, weight: Array) -> Array:
        if not self.leave_out:
            return weight
        return jnp.where(
            rows == query.row, jnp.where(weight > 1, weight - 1, 0), weight
        )

    def _width(self, query: _Query) -> Float[Array, "*p"]:
        if self.bandwidth is not None:
            return jnp.abs(self.bandwidth)
        assert self.span is not None
        reach = self.X[query.edge] - query.x
        unit = lax.stop_gradient(jnp.abs(reach).max())
        distance = unit * safe_sqrt((divide(reach, unit) ** 2).sum())
        # Past all the rows, loess widens the window by the root of the span.
        return distance * jnp.sqrt(jnp.where(self.span > 1, self.span, 1))

    @property
    def _line(self) -> Float[Array, "n"]:
        return jnp.where(self.weight > 0, self.X[:, 0], jnp.inf)

    def _anchored_on_line(self, queries: _Query) -> _Query:
        line, x = self._line, queries.x[:, 0]
        # The third candidate stands in for a row that is left out.
        rows = searchsorted(line, x) + jnp.arange(-1, 2, dtype=jnp.int32)[:, None]
        rows = jnp.clip(rows, 0, len(line) - 1)
        live = self._weight_for(queries, rows, self.weight[rows]) > 0
        best = jnp.where(live, jnp.abs(line[rows] - x), jnp.inf).argmin(axis=0)
        queries = queries._replace(nearest=jnp.take_along_axis(rows, best[None], 0)[0])
        if self.span is None:
            return queries
        count = span_count(self.span, self.weight)
        return queries._replace(edge=edge_rows_on_line(line, self.weight, count, x))

    def _anchored_in_space(self, query: _Query, unit: Array) -> _Query:
        squared = (((self.X.T - query.x[:, None]) / unit[:, None]) ** 2).sum(axis=0)
        weight = self._weight_for(query, jnp.arange(len(squared)), self.weight)
        nearest = jnp.where(weight > 0, squared, jnp.inf).argmin()
        if self.span is None:
            return query._replace(nearest=nearest)
        edge = edge_row(squared, self.weight, span_count(self.span, self.weight))
        return query._replace(nearest=nearest, edge=edge)

    def _distance_unit(self) -> Float[Array, "p"]:
        """The scale in which distances are ranked, so that their squares stay in range."""
        if self.bandwidth is not None:
            return jnp.broadcast_to(self.bandwidth, self.X.shape[1:])
        live = self.weight > 0
        sizes = jnp.abs(self.X - self.X[live.argmax()]).max(axis=1)
        exponents = jnp.frexp(sizes)[1].astype(sizes.dtype)
        used = live & (sizes > 0)
        typical = divide((exponents * used).sum(), used.sum().astype(sizes.dtype))
        # A power of two changes no rank and breaks no tie.
        return jnp.ldexp(jnp.ones_like(self.X[0]), typical.astype(jnp.int32))

    def _rows_in_reach(self, queries: _Query) -> tuple[Array, Array]:
        """On a line: the first row that can have weight, and how many from there on."""
        x, reach = queries.x[:, 0], jax.vmap(self._width)(queries).reshape(-1)
        if self.kernel == "gaussian":
            tail = reach * math.sqrt(2 * gaussian_cutoff(x.dtype))
            reach = jnp.hypot(self.X[queries.nearest, 0] - x, tail)
        reach = reach * (1 + edge_margin(x))
        first = searchsorted(self._line, x - reach)
        return first, searchsorted(self._line, x + reach, side="right") - first

    def _kernel_weights(
        self, query: _Query, columns: Float[Array, "p c"], live: Bool[Array, "c"]
    ) -> tuple[Float[Array, "c"], Float[Array, ""]]:
        """The kernel at each row, divided by a factor whose log comes second."""
        width, nearest = self._width(query), self.X[query.nearest]
        point = (width == 0).all()
        scale = jnp.reshape(_reciprocal(jnp.where(point, 1, width)), (-1, 1))
        gap = (nearest - query.x)[:, None] * scale
        if self.kernel == "gaussian":
            weights, log_factor = _gaussian(
                (columns - nearest[:, None]) * scale, gap, live
            )
        else:
            squared = (((columns - query.x[:, None]) * scale) ** 2).sum(axis=0)
            weights = profile(self.kernel, squared)
            log_factor = jnp.zeros_like(gap[0, 0])
            if self.span is not None:
                # Ties put all the neighbours on the edge: take the limit from outside.
                on_edge = profile(self.kernel, (gap**2).sum(axis=0))[0] == 0
                weights = jnp.where(on_edge, squared <= 1 + edge_margin(gap), weights)
        if self.span is not None:
            weights = jnp.where(
                point, (columns == query.x[:, None]).all(axis=0), weights
            )
        return jnp.where(live, weights, 0), log_factor

    def _window(
        self,
        query: _Query,
        start: Array,
        X: Array,
        weight: Array,
        extent: Array,
        top: Array,
    ) -> Window:
        """`extent` is each column's range, and `top` the largest weight, of all rows."""
        weight = self._weight_for(query, start + jnp.arange(len(weight)), weight)
        weights, log_factor = self._kernel_weights(query, X.T, weight > 0)
        valid = jnp.array(True)
        if callable(self.kernel):
            valid = (jnp.isfinite(weights) & (weights >= 0)).all()
            weights = jnp.where(valid, weights, 0)
        weights = weights * (weight / top)
        mass = row_sum(weights)
        empty = ~(mass > 0)
        mass = jnp.where(empty, 1, mass)
        log_mass = jnp.log(mass) + jnp.log(top) + log_factor
        unit = lax.stop_gradient(jnp.minimum(self._width(query), extent))
        scale, nearest = divide(1, unit), self.X[query.nearest]
        return Window(
            share=weights * _reciprocal(mass),
            weight=weight,
            log_mass=jnp.where(empty, jnp.where(valid, -jnp.inf, jnp.nan), log_mass),
            empty=empty,
            offsets=jnp.where(weights > 0, X.T - nearest[:, None], 0) * scale[:, None],
            target=jnp.where(empty, 0, query.x - nearest) * scale,
            start=start,
            own=query.row - start,
        )


def _gaussian(
    offsets: Float[Array, "p c"], gap: Float[Array, "p 1"], live: Bool[Array, "c"]
) -> tuple[Float[Array, "c"], Float[Array, ""]]:
    """Weights relative to that of the nearest row, `gap` away, and the log of that weight."""
    # This is (|offset + gap|² − |gap|²) / 2, without cancellation far from the rows.
    excess = (offsets * (offsets / 2 + gap)).sum(axis=0)
    log_peak, cutoff = -(gap**2).sum() / 2, gaussian_cutoff(gap.dtype)
    # Far away, rounding may have taken a slightly more distant row for the nearest.
    if len(gap) > 1:
        least = lax.stop_gradient(excess).min(where=live, initial=0)
        excess, log_peak = excess - least, log_peak - least
    kept = excess < cutoff
    weights = jnp.exp(-jnp.where(kept, jnp.maximum(excess, -1), 0))
    return jnp.where(kept, weights, 0), log_peak


def _slice_lengths(windows: Windows, n_queries: int, values: PyTree) -> list[int]:
    """The numbers of rows that a query may look at, ascending up to all of them."""
    n, p = windows.X.shape
    if p > 1 or callable(windows.kernel) or n * n_queries < PAIRS_WORTH_A_SHORTCUT:
        return [n]
    ratio = max((n / _SHORTEST_SLICE) ** (1 / _MOST_SLICES), 2.5)
    per_row = max(sum(leaf.size for leaf in jax.tree.leaves(values)) // n, 1)
    longest = n / min(per_row, _MATMUL_ADVANTAGE)
    lengths = (math.ceil(n / ratio**k) for k in range(_MOST_SLICES, 0, -1))
    return [*(c for c in lengths if _SHORTEST_SLICE <= c <= longest), n]


def _each_query(
    function: Callable[..., T],
    row_bytes: int,
    windows: Windows,
    queries: _Query,
    values: PyTree,
    shared: tuple[Any, ...],
) -> T:
    n, p = windows.X.shape
    fixed, points = lax.stop_gradient((windows, queries))
    extent = column_range(fixed.X, fixed.weight > 0)
    top = jnp.where(fixed.weight.any(), fixed.weight.max(), 1)
    if p == 1:
        points = fixed._anchored_on_line(points)
        queries = points._replace(x=queries.x)
    unit = None if p == 1 else fixed._distance_unit()

    def one(length: int, query: _Query) -> T:
        if unit is not None:
            anchored = fixed._anchored_in_space(lax.stop_gradient(query), unit)
            query = anchored._replace(x=query.x)
        start, rows = jnp.zeros((), jnp.int32), (windows.X, windows.weight, values)
        if length < n:
            assert query.first is not None
            start = jnp.minimum(query.first, n - length)
            rows = jax.tree.map(
                lambda a: lax.dynamic_slice_in_dim(a, start, length), rows
            )
        window = windows._window(query, start, rows[0], rows[1], extent, top)
        return function(window, rows[2], *shared)

    def all_of(length: int, queries: _Query) -> T:
        gathered = n_bytes(values) // n if length < n else 0
        tile = tile_size(length * (row_bytes + gathered))
        return tiled_vmap(functools.partial(one, length), queries, tile)

    lengths = _slice_lengths(windows, len(queries.x), values)
    if len(lengths) == 1:
        return all_of(n, queries)
    first, counts = fixed._rows_in_reach(points)
    shortest = batch_max((counts.max() > jnp.array(lengths[:-1])).sum())
    branches = [functools.partial(all_of, length) for length in lengths]
    return lax.switch(shortest, branches, queries._replace(first=first))
