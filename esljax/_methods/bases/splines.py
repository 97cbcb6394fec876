"""B-spline and natural cubic spline bases, one for each column (ESL 5.2)."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ..._contract.arrays import AnyArray
from ..._contract.data import Data
from ..._contract.run import run_light
from ..._contract.sample import Sample, unlabelled_sample
from ..._contract.settings import Setting, bounded, size
from ..._contract.status import Status, flag, is_traced, ok_status, worst
from ..._contract.tables.expressions import in_formulas
from ..._contract.tables.schema import Schema
from ..._contract.tables.terms import Term
from ..._numerics.floats import divide, live_order
from ..._numerics.tiling import tile_size, tiled_vmap
from .some_columns import on_columns
from .step import Step, require_room

_HIGHEST_DEGREE = 20


class SplineBasis(Step, kind="spline_basis"):
    """Piecewise polynomials between `origin + breaks`, whose ends are the boundary.

    Knots are kept relative to `origin`, so that a large offset does not round them.
    """

    origin: Float[Array, "p"]
    breaks: Float[Array, "k+2 p"]
    degree: int = eqx.field(static=True)
    natural: bool = eqx.field(static=True)

    _remedies = {
        Status.TOO_FEW_ROWS: (
            "too few rows inside the boundary to place knots among. Widen the "
            "boundary, or pass knots."
        ),
    }

    @property
    def n_features(self) -> int:
        return self.origin.shape[-1]

    @property
    def knots(self) -> Float[Array, "k *p"]:
        """The interior knots: (k,) for one column, and otherwise (k, p)."""
        return self._placed(self.breaks[..., 1:-1, :])

    @property
    def boundary(self) -> Float[Array, "2 *p"]:
        """The boundary knots: (2,) for one column, and otherwise (2, p)."""
        return self._placed(self.breaks[..., [0, -1], :])

    @property
    def _df(self) -> int:
        return self.breaks.shape[-2] - 2 + (1 if self.natural else self.degree)

    @property
    def _outputs(self) -> Schema:
        kind = "natural_spline" if self.natural else "bspline"
        bases = [
            f"{kind}({name})" for name in self.schema.column_names(self.n_features)
        ]
        names = tuple(f"{basis}[{k + 1}]" for basis in bases for k in range(self._df))
        return Schema(
            names, terms=tuple(Term((basis,), (self._df,)) for basis in bases)
        )

    def _placed(self, breaks: Array) -> Array:
        places = self.origin[..., None, :] + breaks
        return places[..., 0] if self.n_features == 1 else places

    def output(self, X: Float[Array, "m p"]) -> Float[Array, "m q"]:
        _require_room(X.shape, self._df)

        def basis(x: Array, breaks: Array) -> Array:
            # In units of the range, derivatives neither overflow nor underflow.
            width = lax.stop_gradient(breaks[-1] - breaks[0])
            unit = 2 ** jnp.round(jnp.log2(jnp.where(width > 0, width, 1)))
            x, breaks = x / unit, breaks / unit
            if self.natural:
                return _natural_splines(x, breaks)[1:]
            return _b_splines(x, breaks, self.degree)[1:]

        def of_row(row: Array) -> Array:
            return jax.vmap(basis, (0, 1))(row - self.origin, self.breaks).ravel()

        return tiled_vmap(of_row, X, tile_size(self.breaks.size * 8 * X.dtype.itemsize))


def _b_splines(
    x: Float[Array, ""], breaks: Array, degree: int
) -> Float[Array, "basis"]:
    """All B-splines at `x`, by the recursion of ESL 5.78. The end pieces extend outward."""
    first, last = (breaks == breaks[0]).sum() - 1, (breaks < breaks[-1]).sum() - 1
    piece = jnp.clip((breaks <= x).sum() - 1, first, last)
    knots = jnp.concatenate([breaks[:1]] * degree + [breaks] + [breaks[-1:]] * degree)
    values = (jnp.arange(len(knots) - 1) == piece + degree).astype(x.dtype)
    for order in range(1, degree + 1):
        left, right = knots[:-order], knots[order:]
        spread = divide(values, right - left)
        values = ((x - left) * spread)[:-1] + ((right - x) * spread)[1:]
    return values


def _natural_splines(x: Float[Array, ""], breaks: Array) -> Float[Array, "basis"]:
    """Cubic B-splines combined to have no curvature at the boundary, or beyond it."""
    low, high = breaks[0], breaks[-1]
    if len(breaks) == 2:
        return divide(jnp.stack([high - x, x - low]), high - low)
    inside = jnp.where(x < low, low, jnp.where(x > high, high, x))
    values, change = jax.jvp(
        lambda at: _b_splines(at, breaks, 3), (inside,), (x - inside,)
    )
    values += change

    def inward(near: Array, far: Array) -> Array:
        """How much of the second B-spline from an end goes to the third."""
        return divide(near, near + far)

    left = inward(breaks[1] - low, breaks[2] - low)
    right = inward(high - breaks[-2], high - breaks[-3])
    middle = values[2:-2]
    place = jnp.arange(len(middle))
    middle += jnp.where(place == 0, left * values[1], 0)
    middle += jnp.where(place == len(middle) - 1, right * values[-2], 0)
    first = values[0] + (1 - left) * values[1]
    last = values[-1] + (1 - right) * values[-2]
    return jnp.hstack([first, middle, last])


@in_formulas
def bspline(
    X: Any,
    df: int | None = None,
    *,
    degree: int = 3,
    knots: Any = None,
    boundary: Any = None,
    columns: Any = None,
    sample_weight: Any = None,
) -> SplineBasis:
    """A B-spline basis for each column, without the constant, as R's `bs` (ESL 5.2).

    Give `df`, which puts `df - degree` interior knots at quantiles, or `knots`, of shape
    (k,) or (k, p). `boundary`, (2,) or (2, p), defaults to the range of the data and the
    knots; beyond it the end polynomials continue. `transform` gives `df = k + degree`
    columns for each column of `X`. The step is differentiable in `X`, `sample_weight`,
    `knots` and `boundary`.

    `columns` lists the names or indices to expand, by default all but factors. Their features
    come first, and the other columns follow unchanged.

    >>> step = esl.bspline(X[:, 0], df=6)
    >>> step.knots.shape, step.transform(X[:, 0]).shape
    ((3,), (100, 6))
    """
    degree = size("degree", degree, least=0, most=_HIGHEST_DEGREE)
    learn = functools.partial(_spline_basis, df, knots, boundary, degree, False)
    return on_columns(learn, unlabelled_sample(X, sample_weight), columns)


@in_formulas
def natural_spline(
    X: Any,
    df: int | None = None,
    *,
    knots: Any = None,
    boundary: Any = None,
    columns: Any = None,
    sample_weight: Any = None,
) -> SplineBasis:
    """A natural cubic spline basis for each column, without the constant (ESL 5.2.1).

    With an intercept it spans the same functions as R's `ns`: cubic splines that are
    linear beyond the boundary. Give `df`, which puts `df - 1` interior knots at quantiles,
    or `knots`. Shapes, `columns` and derivatives are as in `bspline`.

    >>> step = esl.natural_spline(X, df=4)
    >>> step.knots.shape, step.transform(X).shape
    ((3, 3), (100, 12))
    """
    learn = functools.partial(_spline_basis, df, knots, boundary, 3, True)
    return on_columns(learn, unlabelled_sample(X, sample_weight), columns)


def _spline_basis(
    df: Any, knots: Any, boundary: Any, degree: int, natural: bool, sample: Sample
) -> SplineBasis:
    p, without_knots = sample.n_columns, 1 if natural else degree
    if (df is None) == (knots is None):
        raise ValueError("Give one of df and knots.")
    if isinstance(knots, list | tuple | AnyArray) and np.shape(knots) == (0,):
        df, knots = without_knots, None
    if knots is None:
        df = size("df", df, least=max(without_knots, 1))
    else:
        knots = bounded("knots", knots, [(None,), (None, p)])
        df = len(knots.value) + without_knots
    _require_room(sample.X.shape, df)
    if boundary is not None:
        boundary = bounded("boundary", boundary, [(2,), (2, p)])
        _require_order(knots, boundary)
    options = {"n_knots": df - without_knots, "degree": degree, "natural": natural}
    return run_light(_fit, sample, knots, boundary, **options)


def _require_room(shape: tuple[int, ...], df: int) -> None:
    require_room(shape[0], shape[1] * df, "Lower df, expand fewer columns")


def _require_order(knots: Setting | None, boundary: Setting) -> None:
    if is_traced(boundary):
        return
    low, high = boundary.value
    if not np.all(low < high):
        raise ValueError(f"boundary must be increasing, not from {low} to {high}.")
    if knots is not None and not is_traced(knots):
        places = knots.value.reshape(len(knots.value), -1)
        if np.any((places < low) | (places > high)):
            raise ValueError(f"knots must lie within the boundary, {low} to {high}.")


def _fit(
    data: Data,
    knots: Array | None,
    boundary: Array | None,
    *,
    n_knots: int,
    degree: int,
    natural: bool,
) -> SplineBasis:
    X, live, status = data.X, data.live[:, None], ok_status()

    def by_column(values: Array) -> Array:
        return jnp.broadcast_to(
            values.reshape(len(values), -1), (len(values), X.shape[1])
        )

    if knots is not None:
        knots = jnp.sort(by_column(knots), axis=0)
    if boundary is None:
        spanned = jnp.where(live, X, X[data.weight.argmax()])
        spanned = spanned if knots is None else jnp.concatenate([spanned, knots])
        low, high = spanned.min(axis=0), spanned.max(axis=0)
    else:
        low, high = by_column(boundary)
        valid = low < high
        if knots is not None:
            valid &= (low <= knots[0]) & (knots[-1] <= high)
        status = flag(Status.BAD_INPUT, ~valid)
    # The point of the range that is nearest zero rounds no row more than it already is.
    origin = lax.stop_gradient(jnp.clip(0, low, high))
    if knots is not None:
        interior = knots - origin
    elif n_knots:
        weight = jnp.where((low <= X) & (high >= X), data.weight[:, None], 0)
        levels = jnp.arange(1, n_knots + 1, dtype=X.dtype) / (n_knots + 1)
        interior = jax.vmap(_quantiles, (1, 1, None), 1)(X - origin, weight, levels)
        status = worst(status, flag(Status.TOO_FEW_ROWS, weight.sum(axis=0) < 1.5))
    else:
        interior = X[:0]
    breaks = jnp.vstack([low - origin, interior, high - origin])
    return SplineBasis(worst(status), origin, breaks, degree, natural)


def _quantiles(
    x: Float[Array, "n"], weight: Float[Array, "n"], levels: Float[Array, "k"]
) -> Float[Array, "k"]:
    """The mean of one unit of the sorted weight: for whole weights, NumPy's quantile."""
    order = live_order(x, weight)
    x, weight = x[order], weight[order]
    edges = jnp.concatenate([jnp.zeros_like(weight[:1]), jnp.cumsum(weight)])
    last = (weight > 0).sum() - 1

    def at(level: Array) -> Array:
        start = level * (edges[-1] - 1)
        covered = jnp.where(weight > 0, jnp.diff(jnp.clip(edges - start, 0, 1)), 0)
        # Measured from the first row covered, a knot among tied rows is exactly the tie.
        first = x[jnp.minimum((edges[1:] <= start).sum(), last)]
        return first + (covered * (x - first)).sum()

    return tiled_vmap(at, levels, tile_size(len(x) * x.dtype.itemsize))
