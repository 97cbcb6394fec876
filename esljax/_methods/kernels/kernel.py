"""Positive definite kernels of two rows, and the matrices that they give (ESL 5.8.2, 12.3.1)."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ..._contract.arrays import by_label
from ..._contract.data import Data
from ..._contract.kinds import saved_as
from ..._contract.sample import Sample
from ..._contract.settings import positive, size
from ..._contract.status import is_traced
from ..._numerics.branches import batch_max
from ..._numerics.centering import centered, root_mean_square
from ..._numerics.floats import mask_rows
from ..._numerics.sharding import varying_alike
from ..._numerics.tiling import map_tiles, n_bytes, tile_size

_STATIONARY = ("gaussian", "laplacian")
_NAMES = (*_STATIONARY, "polynomial")
# Up to this many columns, differences cost no more than a matrix product.
_FEW_COLUMNS = 4
# Expanding a squared distance loses a rounding of the squared lengths. This many may be lost.
_ROUNDINGS = {4: 64, 8: 2**16}


@saved_as("machine_kernel")
class Kernel(eqx.Module):
    """A `function` of two rows, which are measured from `origin` in units of `bandwidth`."""

    origin: Float[Array, "p"]
    bandwidth: Float[Array, "*p"]
    function: str | Callable[[Array, Array], Array] = eqx.field(static=True)
    degree: int = eqx.field(static=True)

    @classmethod
    def checked(
        cls, sample: Sample, function: Any, bandwidth: Any, degree: Any
    ) -> "Kernel":
        """It has no `origin`, and perhaps no `bandwidth`, until it has been `placed`."""
        p, names = sample.n_columns, sample.schema.feature_names
        if bandwidth is not None:
            given = by_label("bandwidth", bandwidth, names)
            bandwidth = positive("bandwidth", given, [(), (p,)])
        if not (isinstance(function, str) and function in _NAMES):
            _require_function(function, p, sample.dtype)
        return cls(None, bandwidth, function, size("degree", degree))  # type: ignore[arg-type]

    def placed(self, data: Data) -> "Kernel":
        """The default bandwidth is that of scikit-learn's `SVC`, for centred columns."""
        columns, bandwidth = centered(data.given_X, data.share), self.bandwidth
        if bandwidth is None:
            spreads = root_mean_square(columns.values, data.share)
            size = root_mean_square(spreads, jnp.full_like(spreads, 1 / 2))
            bandwidth = jnp.where(size > 0, size, 1)
        origin = lax.stop_gradient(columns.center) * (self.function in _STATIONARY)
        return Kernel(origin, bandwidth, self.function, self.degree)

    def training_rows(self, data: Data) -> Float[Array, "n p"]:
        """Measured from the origin, where rows of no weight are put."""
        return mask_rows(data.live, data.given_X - self.origin)

    def __call__(
        self, A: Float[Array, "m p"], B: Float[Array, "n p"]
    ) -> Float[Array, "m n"]:
        """The rows of both are measured from the origin."""
        A, B = varying_alike((A, B, self.bandwidth))[:2]
        if self.function == "polynomial":
            return (1 + (A / self.bandwidth) @ (B / self.bandwidth).T) ** self.degree
        if self.function != "gaussian" or A.shape[1] <= _FEW_COLUMNS:
            return self._by_pairs(A, B)
        a, b = A / self.bandwidth, B / self.bandwidth
        halves = [(rows**2).sum(axis=1) / 2 for rows in (a, b)]
        # Rows that are not both far out are either accurate, or too far apart to matter.
        far = (
            jnp.minimum(*(half.max() for half in halves)) > _ROUNDINGS[A.dtype.itemsize]
        )
        return lax.cond(
            batch_max(far),
            lambda: self._by_pairs(A, B),
            lambda: jnp.exp(a @ b.T - halves[0][:, None] - halves[1]),
        )

    def _by_pairs(self, A: Array, B: Array) -> Array:
        def on_tile(rows: Array) -> Array:
            if callable(self.function):
                return jax.vmap(jax.vmap(self._of_pair, (None, 0)), (0, None))(rows, B)
            steps = (rows[:, :, None] - B.T) * (1 / self.bandwidth).reshape(-1, 1)
            # The sign gives a row's distance from itself a derivative of zero.
            other = steps / 2 if self.function == "gaussian" else jnp.sign(steps)
            return jnp.exp(-(steps * other).sum(axis=1))

        return map_tiles(on_tile, A, tile_size(n_bytes(B)))

    def _of_pair(self, a: Float[Array, "p"], b: Float[Array, "p"]) -> Float[Array, ""]:
        assert callable(self.function)
        return jnp.asarray(
            self.function(a / self.bandwidth, b / self.bandwidth), a.dtype
        )

    def diagonal(self, A: Float[Array, "m p"]) -> Float[Array, "m"]:
        if self.function in _STATIONARY:
            return jnp.ones_like(A[:, 0])
        return jax.vmap(lambda row: self(row[None], row[None])[0, 0])(A)

    def expansion(
        self,
        X: Float[Array, "m p"],
        rows: Float[Array, "n p"],
        dual: Float[Array, "n *t"],
    ) -> Float[Array, "m *t"]:
        """Σ dual·kernel(x, row) at each x, which is as the user gave it."""
        return map_tiles(
            lambda tile: self(tile - self.origin, rows) @ dual, X, query_tile(rows)
        )


def query_tile(rows: Float[Array, "n p"]) -> int:
    return max(tile_size(len(rows) * rows.dtype.itemsize), 64)


def _require_function(function: Any, p: int, dtype: np.dtype) -> None:
    if not callable(function) or function.__hash__ is None:
        raise ValueError(
            f"kernel must be one of {list(_NAMES)} or a hashable function of two rows, "
            f"not {function!r}."
        )
    row = jax.ShapeDtypeStruct((p,), dtype)
    program = jax.make_jaxpr(function)(row, row)
    if is_traced(program.consts):
        raise ValueError("kernel is static, so it must not close over traced values.")
    if (shapes := [value.shape for value in program.out_avals]) != [()]:
        raise ValueError(
            f"kernel(a, b) must give one number for two rows, not shape {shapes}."
        )
