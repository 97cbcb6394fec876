"""Rao's score test of a further column: least squares on the null fit's working residual."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ..._contract.data import Data
from ..._contract.status import Status, flag, worst
from ..._numerics.branches import in_groups, only_if
from ..._numerics.derivatives import with_derivative_of
from ..._numerics.floats import divide, eps, heaviest_row, mask_rows, safe_sqrt
from ..._numerics.sums import long_dot
from ..._numerics.tiling import column_sums_by_tiles, map_columns, n_bytes, tile_size
from .gaussian import GaussianFit
from .geometry import Geometry
from .inputs import Counts
from .likelihood import linear_predictor, pearson_total

# A candidate that keeps less of its variance than this is projected row by row.
_LEAST_KEPT = 0.01
# One that keeps fewer roundings of its size than this lies in the span of X.
_ROUNDINGS = 100
_MOST_REPEATED = 64

# For each candidate: its score, its variance given the other columns, and a status.
_Sums = tuple[Float[Array, "m"], Float[Array, "m"], Int[Array, "m"]]


def finite_candidates(
    tile: Array, data: Data
) -> tuple[Float[Array, "n c"], Int[Array, "c"]]:
    tile = tile.astype(data.weight.dtype)
    known = jnp.isfinite(tile)
    return jnp.where(known, tile, 0), flag(
        Status.BAD_INPUT, (data.live[:, None] & ~known).any(axis=0)
    )


class ScoreTest(NamedTuple):
    """`weighted` is `data` with each row's information in its weight.

    `slopes` are minus those of the loss, over that total weight. `own_score` is their product
    with the design, which is not quite zero, since the null fit has a tolerance.
    """

    data: Data
    weighted: Data
    counts: Counts
    geometry: Geometry
    slopes: Float[Array, "n"]
    own_score: Float[Array, "r"]
    pearson: Float[Array, ""] | None
    status: Int[Array, ""]

    @classmethod
    def of(cls, data: Data, null: Any) -> "ScoreTest":
        pearson, family = None, getattr(null, "family", None)
        if family is None:
            fit = GaussianFit.of(data, null, False)
            weighted, geometry, status = data, fit.geometry, fit.status
            # A residual that is only rounding gives no test.
            rms = jnp.where(fit.rms > fit.rounding, fit.rms, 0)
            residual, pearson = fit.residual[:, 0], data.n * rms[0] ** 2
        else:
            eta, y = linear_predictor(data, null), family.response(data)
            information = jnp.maximum(family.information(eta, y)(jnp.ones_like(eta)), 0)
            weighted, residual = (
                data.reweighted(data.weight * information),
                -family.gradient(eta, y),
            )
            geometry, status = Geometry.of(weighted, null.fit_intercept)
            if family.free_dispersion:
                pearson, measured = pearson_total(data, family, eta, y, geometry.rank)
                status = worst(status, measured)
        slopes = divide(data.weight * residual, weighted.n)
        own_score = geometry.products(data, slopes, jnp.ones_like(slopes)[:, None])[
            :, 0
        ]
        return cls(
            data,
            weighted,
            Counts.of(data, False),
            geometry,
            slopes,
            own_score,
            pearson,
            status,
        )

    def test(
        self, columns: Float[Array, "n m"], refit: bool
    ) -> tuple[Array, Array, Array]:
        """Each one-step estimate, its standard error and a status.

        With `refit`, the dispersion is that of least squares with the candidate in.
        """
        if columns.shape[1] <= self._tile:
            score, variance, status = self._of_tile(columns)
        else:
            *sums, status = lax.stop_gradient(self)._in_one_pass(
                lax.stop_gradient(columns)
            )
            score, variance = with_derivative_of(
                ScoreTest._of_tiles, tuple(sums), self, columns
            )
        estimate, total = score / variance, self.weighted.n
        dispersion: Any = 1
        if self.pearson is not None:
            df, _ = self.counts.spare(self.geometry.rank + refit)
            dispersion = (self.pearson - refit * total * score * estimate) / df
        return estimate, safe_sqrt(divide(dispersion, total * variance)), status

    @property
    def _tile(self) -> int:
        return tile_size(n_bytes(self.slopes))

    def _of_tiles(self, columns: Float[Array, "n m"]) -> tuple[Array, Array]:
        return map_columns(self._of_tile, columns, self._tile)[:2]

    def _of_tile(self, tile: Float[Array, "n c"]) -> _Sums:
        (tile, bad), geometry, share = (
            finite_candidates(tile, self.data),
            self.geometry,
            self.weighted.share,
        )
        origin = heaviest_row(tile, share) * geometry.fit_intercept
        tile = mask_rows(self.data.live, tile - origin)

        def sums(rows: Array) -> tuple[Array, Array, Array, Array]:
            along, squares = (
                geometry.project(self.weighted, rows),
                long_dot(share, rows**2),
            )
            score = long_dot(self.slopes, rows) - self.own_score @ along
            return score, squares - (along**2).sum(axis=0), along, squares

        def of_residuals() -> tuple[Array, Array]:
            return sums(
                mask_rows(
                    self.data.live, tile - geometry.coordinates(self.data.X) @ along
                )
            )[:2]

        score, variance, along, squares = sums(tile)
        score, variance = only_if(
            (variance < _LEAST_KEPT * squares).any(), of_residuals, (score, variance)
        )
        singular = variance <= eps(share) ** 2 * (_ROUNDINGS**2 * squares + origin**2)
        return (
            score,
            jnp.where(singular, 1, variance),
            jnp.maximum(bad, flag(Status.SINGULAR, singular)),
        )

    def _in_one_pass(self, columns: Float[Array, "n m"]) -> _Sums:
        """Then `_of_tile` takes the few candidates that cancel or are not finite."""
        data, share = self.data, self.weighted.share
        Z = share[:, None] * mask_rows(data.live, self.geometry.coordinates(data.X))
        left = jnp.column_stack([Z, self.slopes - Z @ self.own_score])
        origin = (
            heaviest_row(columns, share).astype(Z.dtype) * self.geometry.fit_intercept
        )

        def on_tile(
            tile: Array, rows: tuple[Array, ...], origin: Array
        ) -> tuple[Array, Array]:
            left, share, live = rows
            tile = mask_rows(live, tile.astype(Z.dtype) - origin)
            return long_dot(left.T, tile), (share[:, None] * tile * tile).sum(axis=0)

        products, squares = column_sums_by_tiles(
            on_tile, columns, (left, share, data.live), origin
        )
        variance = squares - (products[:-1] ** 2).sum(axis=0)
        resolved = variance > _LEAST_KEPT * squares + (eps(share) * origin) ** 2
        quick = products[-1], variance, jnp.zeros_like(variance, jnp.int32)
        places, group = jnp.arange(len(variance)), min(self._tile, _MOST_REPEATED)
        return in_groups(
            lambda some: self._of_tile(columns[:, some]),
            places,
            ~resolved,
            quick,
            group,
        )
