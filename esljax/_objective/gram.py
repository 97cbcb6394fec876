"""Weighted Gram matrices of a design."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._contract.data import Data
from .._numerics.branches import only_if
from .._numerics.floats import (
    diagonal_of,
    divide,
    finite,
    mask_rows,
    safe_sqrt,
)
from .._numerics.linalg import smallest_eigenvalue, unit_diagonal
from .._numerics.response_sums import gram_beside, weighted_copy
from .._numerics.serial_lapack import cholesky
from .._numerics.sums import (
    GRAM_ROWS,
    LONGEST_SUM,
    column_sums,
    from_bands,
    gram,
    gram_bands,
    symmetric_product,
    upper_bands,
)
from .._numerics.tiling import on_cpu, reduce_rows, sum_tiles, tile_size

# The least eigenvalue of a correlation matrix, and the least sum of squares, for float32.
_DISTINCT, _LEAST_SQUARES = 1e-3, 1e-20
# With fewer products than this, float32 saves less than checking it costs.
_ROUGH_PRODUCTS = 2**27
# Bands this narrow pay only where no product is divided among the cores.
_NARROW_BAND, _MOST_BANDS = 24, 4
# A tile of this size stays in one core's own cache, beside the bands that are cut from it.
_CORE_BYTES = 2**18


def with_ones(rows: Float[Array, "n p"]) -> Float[Array, "n p+1"]:
    return jnp.pad(rows, ((0, 0), (0, 1)), constant_values=1)


class Gram(eqx.Module):
    """The weighted mean of zzᵀ, for rows z that end in a one. It has no gradient.

    The rows may have any origin, since centring is done here. But the further the origin
    is from their mean, the more digits that costs.
    """

    moments: Float[Array, "p+1 p+1"]
    fit_intercept: bool = eqx.field(static=True)

    @classmethod
    def of(
        cls,
        deviations: Callable[[Array, Array], Array],
        X: Float[Array, "n p"],
        share: Float[Array, "n"],
        fit_intercept: bool,
    ) -> "Gram":
        """For the rows `deviations(X, share)`, which are formed a tile at a time."""

        def on_tile(rows: Array, share: Array) -> list[Array]:
            return gram_bands(with_ones(deviations(rows, share)), share)

        bands = reduce_rows(on_tile, X, share, least=GRAM_ROWS)
        return cls(from_bands(bands), fit_intercept)

    @classmethod
    def with_products(
        cls,
        deviations: Callable[[Array, Array], Array],
        X: Float[Array, "n p"],
        y: Float[Array, "n"],
        share: Float[Array, "n"],
        fit_intercept: bool,
    ) -> tuple["Gram", Float[Array, "p"]]:
        """`of`, and from the same pass the products of its centred rows with a response."""

        def on_tile(
            tile: tuple[Array, Array], share: Array
        ) -> tuple[Array, list[Array]]:
            rows = with_ones(deviations(tile[0], share))
            return column_sums(share * tile[1], rows), gram_bands(rows, share)

        products, bands = reduce_rows(on_tile, (X, y), share, least=GRAM_ROWS)
        found = cls(from_bands(bands), fit_intercept)
        return found, products[:-1] - found.mean * products[-1]

    @classmethod
    def about_mean(cls, matrix: Float[Array, "p p"], fit_intercept: bool) -> "Gram":
        """The one whose `matrix` this is, with its `mean` as the origin."""
        return cls(jnp.pad(matrix, (0, 1)).at[-1, -1].set(1), fit_intercept)

    @classmethod
    def on_one_core(
        cls, X: Float[Array, "n p"], share: Float[Array, "n"], origin: Float[Array, "p"]
    ) -> "Gram":
        """For one of the `RowBlocks`, about `origin` and with an intercept."""
        p = X.shape[1]
        n_bands = min(max(p // _NARROW_BAND, 1), _MOST_BANDS)

        def on_tile(rows: Array, root: Array) -> list[Array]:
            scaled = with_ones(mask_rows(root > 0, rows - origin)) * root[:, None]
            scaled = lax.optimization_barrier(scaled)
            return upper_bands(scaled.T, scaled, n_bands)

        size = max(_CORE_BYTES // (p * X.itemsize), p)
        bands = reduce_rows(on_tile, X, jnp.sqrt(share), least=size, most=size)
        return cls(from_bands(bands), fit_intercept=True)

    @classmethod
    def about_first_row(
        cls, data: Data, fit_intercept: bool
    ) -> tuple["Gram", Float[Array, "p"]]:
        """Also gives that origin. It does not depend on the weights, so a batch shares it."""
        X = data.given_X
        origin = finite(X[0]) * fit_intercept
        found = cls.of(
            lambda rows, _: data.unmasked(rows) - origin, X, data.share, fit_intercept
        )
        return found, origin

    @classmethod
    def with_response(
        cls, data: Data, fit_intercept: bool
    ) -> tuple["Gram", Float[Array, "p"], "ResponseSums"]:
        """`about_first_row`, and from the same pass the sums of a single response."""
        assert data.unmasked_y is not None
        X, y = data.given_X, data.unmasked_y.ravel()
        origin, y_origin = finite(X[0]) * fit_intercept, y[0] * fit_intercept

        def on_tile(tile: tuple[Array, Array], share: Array) -> tuple[Any, ...]:
            own = with_ones(data.unmasked(tile[0]) - origin), tile[1] - y_origin, share
            copy = weighted_copy(*own) if len(share) == len(X) else None
            return *gram_beside(*own, copy), copy

        moments, products, square, copy = reduce_rows(
            on_tile, (X, y), data.share, least=GRAM_ROWS
        )
        return (
            cls(moments, fit_intercept),
            origin,
            ResponseSums(y_origin, products, square, copy),
        )

    @property
    def _sums(self) -> Float[Array, "p"]:
        return self.moments[-1, :-1]

    @property
    def squares(self) -> Float[Array, "p"]:
        """About the origin. They set the size of the rounding in `matrix`."""
        return diagonal_of(self.moments)[:-1]

    @property
    def varies(self) -> Bool[Array, "p"]:
        """A tiny column's squares underflow and its sum may cancel, but other products remain."""
        return (self.moments[:-1] != 0).any(axis=1)

    @property
    def variances(self) -> Float[Array, "p"]:
        return self.squares - self._sums * divide(self._sums, self.moments[-1, -1])

    @property
    def mean(self) -> Float[Array, "p"]:
        """Zero without an intercept."""
        return divide(self._sums, self.moments[-1, -1]) * self.fit_intercept

    @property
    def matrix(self) -> Float[Array, "p p"]:
        """ZᵀWZ, about `mean`."""
        return self.moments[:-1, :-1] - jnp.outer(self._sums, self.mean)


class ResponseSums(NamedTuple):
    """A response about `origin`: its products with the columns and a one, and with itself."""

    origin: Float[Array, ""]
    products: Float[Array, "p+1"]
    square: Float[Array, ""]
    # The `weighted_copy` that they came from, if the rows were one tile.
    copy: Float[Array, "_ _"] | None


def rough_gram(
    A: Float[Array, "n q"], weight: Float[Array, "n"]
) -> Float[Array, "q q"]:
    """AᵀWA, for columns of unit size, such that its inverse has three good digits.

    On many float64 rows that takes half the time in float32, if the columns are distinct.
    """
    if (
        A.dtype != jnp.float64
        or len(A) * A.shape[1] ** 2 < _ROUGH_PRODUCTS
        or not on_cpu()
    ):
        return gram(A, weight)

    def on_tile(rows: Array, weight: Array) -> Array:
        single = (rows * safe_sqrt(weight)[:, None]).astype(jnp.float32)
        return symmetric_product(single).astype(A.dtype)

    rough = reduce_rows(on_tile, A, weight, least=GRAM_ROWS)
    distinct = smallest_eigenvalue(cholesky(unit_diagonal(rough)[0])) > _DISTINCT
    in_range = (diagonal_of(rough) > _LEAST_SQUARES).all()
    return only_if(~(distinct & in_range), lambda: gram(A, weight), rough)


def block_gram(
    A: Float[Array, "n q"], weights: Callable[[Array], Float[Array, "n K"]], K: int
) -> Float[Array, "q K q K"]:
    """Σ aaᵀ ⊗ W over the rows, where `weights(k)` gives row k of each one's K×K matrix W."""

    def on_tile(tile: tuple[Array, Array]) -> Array:
        return jnp.einsum("nl,ni,nj->ijl", tile[1], tile[0], tile[0])

    size = min(tile_size(A.shape[1] * min(A.shape[1], K) * A.itemsize), LONGEST_SUM)
    one_row = jax.checkpoint(lambda k: sum_tiles(on_tile, (A, weights(k)), size))
    return lax.map(one_row, jnp.arange(K)).transpose(1, 0, 2, 3)
