"""A regression in which every column and response has length one, or is zero."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._core.data import Data
from .._core.linalg import eps, safe_sqrt
from .._core.moments import Centered, Design, centered, column_scale, scaled_design
from .._core.sums import long_dot
from .._core.tiling import n_bytes, tile_size, tiled_vmap

T = TypeVar("T")

# Orthogonalising a column leaves an error of up to this many roundings.
ROUNDINGS = 10


class UnitProblem(NamedTuple):
    """Minimise ‖y − Ab‖², with rows centred and scaled by their root share.

    `noise` is the length of each column's rounding error, ours and the input's.
    """

    A: Float[Array, "n p"]
    y: Float[Array, "n *t"]
    noise: Float[Array, "p"]
    design: Design
    response: Centered
    y_scale: Float[Array, "*t"]

    @classmethod
    def of(
        cls, data: Data, fit_intercept: bool, standardize: bool = False
    ) -> "UnitProblem":
        share, root = data.share, safe_sqrt(data.share)
        design = scaled_design(
            centered(data.given_X, share, fit_intercept), share, standardize
        )
        response = centered(data.y, share, fit_intercept)
        y_scale = column_scale(response.values, share)
        epsilon = eps(share)
        offset = jnp.abs(lax.stop_gradient(design.center)) / design.scale
        noise = ROUNDINGS * epsilon + jnp.minimum(epsilon * offset, epsilon**0.5)
        y = (root * (response.values / y_scale).T).T
        return cls(root[:, None] * design.Z, y, noise, design, response, y_scale)

    @property
    def sizes(self) -> Float[Array, "p"]:
        """The columns' lengths as the method sees them, relative to the longest."""
        sizes = jnp.where(self.A.any(axis=0), 1 / self.design.penalty_unit, 0)
        longest = lax.stop_gradient(sizes.max())
        return sizes / jnp.where(longest > 0, longest, 1)

    def each_response(self, solve: Callable[..., T], *others: Array) -> T:
        """`solve(y, *others)`, where any axis of responses comes last, in and out."""
        if self.y.ndim == 1:
            return solve(self.y, *others)
        items = [jnp.moveaxis(a, -1, 0) for a in (self.y, *others)]
        found = tiled_vmap(lambda item: solve(*item), items, tile_size(n_bytes(self.A)))
        return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), found)

    def coef(self, b: Float[Array, "..."]) -> Float[Array, "..."]:
        """Coefficients, (*steps, p, *t), in the user's units."""
        scale = self.design.scale
        return b * self.y_scale / (scale if self.y.ndim == 1 else scale[:, None])

    def fields(self, b: Float[Array, "..."]) -> dict[str, Any]:
        """The fields of a linear model, or of a stack of them."""
        coef, axis = self.coef(b), b.ndim - self.y.ndim
        shift = jnp.tensordot(self.design.remainder, coef, (0, axis))
        return {
            "coef": coef,
            "center": jnp.broadcast_to(self.design.center, b.shape[: axis + 1]),
            "level": self.response.center + (self.response.remainder - shift),
        }


def compress(
    A: Float[Array, "n p"], y: Float[Array, "n *t"]
) -> tuple[Float[Array, "m p"], Float[Array, "m *t"]]:
    """At most p + 1 rows that give every b the same ‖y − Ab‖. They have no gradient."""
    A, y = lax.stop_gradient((A, y))
    if len(A) <= A.shape[1] + 1:
        return A, y
    p = A.shape[1]
    if y[0].size <= p:
        # A GPU forms Q one member of a batch at a time, and few responses do not need it.
        R = jnp.linalg.qr(jnp.column_stack([A, y]), mode="r")
        rest = jnp.linalg.norm(R[p:], axis=0, keepdims=True)
        R = jnp.vstack([R[:p], rest])
        return R[:, :p], R[:, p:].reshape(p + 1, *y.shape[1:])
    Q, R = jnp.linalg.qr(A)
    inside = long_dot(Q.T, y)
    outside = jnp.linalg.norm(y - Q @ inside, axis=0, keepdims=True)
    return jnp.pad(R, ((0, 1), (0, 0))), jnp.concatenate([inside, outside])
