"""Columns centred and scaled for a solver, and the way back to the user's units."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._contract.data import Data
from .._contract.linear import Coefficients
from .._numerics.branches import only_if
from .._numerics.centering import (
    Centered,
    centered,
    mean_deviation,
    rough_mean,
    rough_mean_and_unit,
)
from .._numerics.derivatives import with_derivative_of
from .._numerics.floats import (
    are_in_range,
    diagonal_of,
    divide,
    eps,
    finite,
    mask_rows,
    safe_sqrt,
)
from .._numerics.sums import column_sums, long_dot
from .._numerics.tiling import row_tile, tiled_vmap
from .gram import Gram, with_ones

T = TypeVar("T")

# The bulk of a column lies between the second lowest and highest of this many rows.
_ROWS_SAMPLED = 11
# The centre of a long column comes from one row in this many.
_STRIDE = 16
# Taking rows out by subtraction loses digits as fast as a column loses its variance.
_LEAST_VARIANCE_KEPT = 0.25


class Design(eqx.Module):
    """Columns of unit size, `Z = (X - mean) / scale`.

    A coefficient `b` of `Z` is `b / scale` in the user's units, and is penalised as
    `b * penalty_unit`: with `standardize`, that is per standard deviation.
    """

    columns: Centered
    scale: Float[Array, "p"]
    fit_intercept: bool = eqx.field(static=True, default=True)
    standardize: bool = eqx.field(static=True, default=False)
    # Whether `scale` is known to be the standard deviation.
    unit_variance: bool = eqx.field(static=True, default=False)

    @classmethod
    def of(
        cls, data: Data, fit_intercept: bool = True, standardize: bool = False
    ) -> "Design":
        columns = centered(data.given_X, data.share, fit_intercept)
        return cls(columns, columns.scale(), fit_intercept, standardize, fit_intercept)

    @classmethod
    def with_gram(
        cls, data: Data, y: Float[Array, "n"], fit_intercept: bool, standardize: bool
    ) -> tuple["Design", Gram, Float[Array, "p"]]:
        """`of`, its `gram` and ZᵀWy, by two passes over the rows in place of five."""
        X, share, y = lax.stop_gradient((data.given_X, data.share, y))
        center, unit = rough_mean_and_unit(X, share, fit_intercept)

        def deviations(rows: Array, share: Array) -> Array:
            return mask_rows(share > 0, rows - center) / unit

        rough, products = Gram.with_products(deviations, X, y, share, fit_intercept)
        center, remainder = with_derivative_of(
            lambda X, share: centered(X, share, fit_intercept)[2:],
            (center, unit * rough.mean),
            data.given_X,
            data.share,
        )
        columns = Centered(data.given_X, data.share, center, remainder)
        spread = safe_sqrt(diagonal_of(rough.matrix))
        scale, factor = jnp.where(spread > 0, unit * spread, 1), divide(1, spread)
        matrix = rough.matrix * factor[:, None] * factor
        design = cls(columns, scale, fit_intercept, standardize, fit_intercept)
        return design, Gram.about_mean(matrix, fit_intercept), products * factor

    @classmethod
    def about_mean(
        cls, data: Data, fit_intercept: bool, standardize: bool, emphasis: Array
    ) -> "Design":
        """In few operations, for a quick route. The solver must fit the intercept itself.

        The mean is under the shares `emphasis`, which are the rows' parts in the Hessian.
        A column whose squares leave the dtype's range gets a scale of NaN.
        """
        X, share = lax.stop_gradient((data.given_X, data.share))
        center = rough_mean(X, emphasis) if fit_intercept else jnp.zeros_like(X[0])
        columns = Centered(data.given_X, data.share, center, jnp.zeros_like(center))
        deviations = lax.stop_gradient(columns.values)
        # With this floor, a column that varies cannot underflow to pass for a constant.
        floor = float(jnp.finfo(X.dtype).tiny) / eps(X) ** 2
        each = mask_rows(deviations != 0, jnp.maximum(deviations**2, floor))
        squares = column_sums(share, each)
        scale = _scale(squares * (squares > 2 * floor), squares != 0)
        return cls(columns, scale, fit_intercept, standardize)

    @classmethod
    def about_bulk(
        cls, data: Data, fit_intercept: bool, standardize: bool, emphasis: Array
    ) -> "Design":
        """Centred on the mean, unless an extreme row drags that outside the bulk of a column.

        Such a row may drop out of a likelihood, and its mean would leave the others looking
        like a copy of the intercept. The solver must fit the intercept itself.
        """
        if not fit_intercept:
            return cls.of(data, fit_intercept, standardize)
        X, share = lax.stop_gradient((data.given_X, emphasis))
        marks = (jnp.arange(_ROWS_SAMPLED, dtype=X.dtype) + 0.5) / _ROWS_SAMPLED
        rows = jnp.searchsorted(jnp.cumsum(share), marks, method="compare_all")
        sampled = finite(X.at[rows].get(mode="clip"))
        low, high = _second_lowest(sampled), -_second_lowest(-sampled)
        if row_tile(X) < len(X):
            # Any centre in the bulk will do, since the solver fits the intercept.
            X, share = X[::_STRIDE], divide(share[::_STRIDE], share[::_STRIDE].sum())
        center = jnp.clip(low + mean_deviation(X, share, low), low, high)
        columns = Centered(data.given_X, data.share, center, jnp.zeros_like(center))
        return cls(columns, columns.scale(), fit_intercept, standardize)

    @property
    def share(self) -> Float[Array, "n"]:
        return self.columns.share

    @property
    def Z(self) -> Float[Array, "n p"]:
        return self.columns.values / self.scale

    @property
    def Z_and_ones(self) -> Float[Array, "n q"]:
        """`Z`, and last the intercept's column if there is one. Rows of no weight are zero."""
        if not self.fit_intercept:
            return self.Z
        live = (self.share > 0).astype(self.scale.dtype)
        # Behind a barrier, it is written out once for all its readers.
        return lax.optimization_barrier(jnp.column_stack([self._Z_by_product, live]))

    @property
    def unwritten_Z_and_ones(self) -> Float[Array, "n q"]:
        """In the form that fuses best, for a solver that writes it out in a layout of its own."""
        if not self.fit_intercept:
            return self.Z
        return mask_rows(self.share > 0, with_ones(self._Z_by_product))

    @property
    def _Z_by_product(self) -> Float[Array, "n p"]:
        """Dividing each entry would take longer than all the rest."""
        return self.columns.values * (1 / self.scale)

    @property
    def weighted(self) -> Float[Array, "n p"]:
        """√W·Z, whose columns have length one or zero."""
        return safe_sqrt(self.share)[:, None] * self.Z

    @property
    def penalty_unit(self) -> Float[Array, "p"]:
        if not self.standardize:
            return 1 / self.scale
        X, share = lax.stop_gradient((self.columns.given, self.share))
        sd = self.scale if self.unit_variance else centered(X, share).scale()
        return with_derivative_of(Design._spread, sd / self.scale, self)

    def _spread(self) -> Float[Array, "p"]:
        deviations = centered(self.Z, self.share).values
        spread = safe_sqrt(long_dot(self.share, deviations**2))
        return jnp.where(spread > 0, spread, 1 / self.scale)

    @property
    def offsets(self) -> Float[Array, "p"]:
        """How far each column lies from zero, which multiplies the rounding of its input."""
        return jnp.abs(lax.stop_gradient(self.columns.center / self.scale))

    def tile(self, rows: Array, share: Array) -> Float[Array, "m p"]:
        """`Z`, for some of the rows."""
        return self.columns.tile(rows, share) / self.scale

    def gram(self) -> Gram:
        this = lax.stop_gradient(self)
        return Gram.of(this.tile, this.columns.given, this.share, this.fit_intercept)

    def without(
        self, whole: Gram, held: Data, train: Data
    ) -> tuple["Design", Float[Array, "p p"]]:
        """The design of `train` and its Gram matrix, at the cost of only the `held` rows."""
        this, held, frozen = lax.stop_gradient((self, held, train))
        share, intercept = divide(held.weight, frozen.n), self.fit_intercept
        before = (1 + share.sum()) * whole.moments
        part = Gram.of(this.tile, held.given_X, share, intercept)
        left = Gram(before - part.moments, intercept)
        spread = safe_sqrt(diagonal_of(left.matrix))
        subtracted = (
            this.columns.center + (this.columns.remainder + this.scale * left.mean),
            this.scale * jnp.where(spread > 0, spread, 1),
            left.matrix * divide(1, spread)[:, None] * divide(1, spread),
        )

        def afresh() -> tuple[Array, Array, Array]:
            own = Design.of(frozen, intercept)
            return own.columns.center, own.scale, own.gram().matrix

        reliable = (spread**2 >= _LEAST_VARIANCE_KEPT * diagonal_of(before)[:-1]).all()
        center, scale, matrix = only_if(~reliable, afresh, subtracted)
        X = train.given_X
        remainder = mean_deviation(X, train.share, center) if intercept else center
        columns = Centered(X, train.share, center, remainder)
        return dataclasses.replace(self, columns=columns, scale=scale), matrix

    def in_user_units(
        self, b: Float[Array, "p *t"], level: Any = 0, origin: Any = 0
    ) -> Coefficients:
        """`origin + level + Z @ b`. A large `origin` is added last, so it is rounded once."""
        coef = b.T / self.scale
        # With the remainder first, a stack of wide fits takes ten times as long.
        level = origin + (level - coef @ self.columns.remainder)
        return Coefficients(coef.T, self.columns.center, level)

    def unpack(self, theta: Float[Array, "q K"], origin: Any = 0) -> Coefficients:
        """`origin + Z_and_ones @ theta`, in the user's units. A single score has no axis."""
        p, K = len(self.scale), theta.shape[1]
        level = theta[p] if self.fit_intercept else 0
        found = self.in_user_units(theta[:p], level, origin)
        return found.shaped(() if K == 1 else (K,))

    def pack(self, given: Coefficients) -> Float[Array, "q K"]:
        """The inverse of `unpack`, or zeros for coefficients that are not finite."""
        coef, center, level = given.shaped((given.level.size,))
        level += ((self.columns.center - center) + self.columns.remainder) @ coef
        theta = coef * self.scale[:, None]
        theta = jnp.vstack([theta, level]) if self.fit_intercept else theta
        return jnp.where(jnp.isfinite(theta).all(), theta, 0)


def _scale(squares: Float[Array, "p"], varies: Bool[Array, "p"]) -> Float[Array, "p"]:
    size = mask_rows(are_in_range(squares), jnp.sqrt(squares), jnp.nan)
    return mask_rows(varies, size, 1)


def _second_lowest(rows: Float[Array, "m p"]) -> Float[Array, "p"]:
    lowest = jnp.arange(len(rows))[:, None] == rows.argmin(axis=0)
    return jnp.where(lowest, jnp.inf, rows).min(axis=0)


class Response(NamedTuple):
    """One response or several under squared loss, centred and scaled like the columns."""

    columns: Centered
    scale: Float[Array, "*t"]

    @classmethod
    def of(cls, data: Data, fit_intercept: bool) -> "Response":
        columns = centered(data.y, data.share, fit_intercept)
        return cls(columns, columns.scale())

    @property
    def values(self) -> Float[Array, "n *t"]:
        return self.columns.values / self.scale

    def each(self, solve: Callable[..., T], tile: int, *arrays: Any) -> T:
        """`solve(*arrays)` for `tile` responses at once. Their axis comes last, in and out."""
        if not self.scale.ndim:
            return solve(*arrays)
        items = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), arrays)
        found = tiled_vmap(lambda item: solve(*item), items, tile)
        return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), found)

    def coefficients(self, design: Design, b: Float[Array, "..."]) -> Coefficients:
        """The fit `Z @ b` to `values`, or a stack of such fits, in the user's units."""
        if b.ndim > 1 + self.scale.ndim:
            return jax.vmap(functools.partial(self.coefficients, design))(b)
        _, _, center, remainder = self.columns
        return design.in_user_units(b * self.scale, remainder, center)

    def scaled(
        self, design: Design, coef: Float[Array, "p *t"]
    ) -> Float[Array, "p *t"]:
        """The inverse of `coefficients`, with zero for what is not finite."""
        return finite((coef.T * design.scale).T / self.scale)


def by_one_gram(
    data: Data, fit_intercept: bool, standardize: bool
) -> tuple[Design, Response, Float[Array, "p+1 p+1"]]:
    """For a quick route: the design, one response, and the Gram matrix of both.

    Nothing here has a gradient. A column whose squares leave the dtype's range gets NaN.
    """
    both, share = jnp.column_stack([data.given_X, data.y]), data.share
    center = rough_mean(both, share) if fit_intercept else jnp.zeros_like(both[0])
    deviations = mask_rows(share > 0, both - center)
    gram = Gram.of(lambda rows, _: rows, deviations, share, fit_intercept)
    scale = _scale(diagonal_of(gram.matrix), deviations.any(axis=0))
    columns = Centered(data.given_X, share, center[:-1], gram.mean[:-1])
    response = Response(Centered(data.y, share, center[-1], gram.mean[-1]), scale[-1])
    design = Design(columns, scale[:-1], fit_intercept, standardize, fit_intercept)
    return design, response, gram.matrix / (scale * scale[:, None])
