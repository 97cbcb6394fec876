"""A regression in which every column and response has length one, or is zero."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..._contract.data import Data
from ..._contract.linear import Coefficients
from ..._numerics.floats import eps, safe_sqrt
from ..._numerics.long_qr import orthogonal_factors, triangular_factor
from ..._numerics.sums import long_dot
from ..._numerics.tiling import n_bytes, tile_size
from ..._objective.design import Design, Response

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
    response: Response

    @classmethod
    def of(
        cls, data: Data, fit_intercept: bool, standardize: bool = False
    ) -> "UnitProblem":
        design, epsilon = Design.of(data, fit_intercept, standardize), eps(data.weight)
        response = Response.of(data, fit_intercept)
        of_input = jnp.minimum(epsilon * design.offsets, epsilon**0.5)
        noise = ROUNDINGS * epsilon + of_input
        y = (safe_sqrt(data.share) * response.values.T).T
        return cls(design.weighted, y, noise, design, response)

    @property
    def sizes(self) -> Float[Array, "p"]:
        """The columns' lengths as the method sees them, relative to the longest."""
        sizes = jnp.where(self.A.any(axis=0), 1 / self.design.penalty_unit, 0)
        longest = lax.stop_gradient(sizes.max())
        return sizes / jnp.where(longest > 0, longest, 1)

    def each_response(self, solve: Callable[[Array], T]) -> T:
        return self.response.each(solve, tile_size(n_bytes(self.A)), self.y)

    def coefficients(self, b: Float[Array, "..."]) -> Coefficients:
        return self.response.coefficients(self.design, b)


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
        R = triangular_factor(jnp.column_stack([A, y]))
        rest = jnp.linalg.norm(R[p:], axis=0, keepdims=True)
        R = jnp.vstack([R[:p], rest])
        return R[:, :p], R[:, p:].reshape(p + 1, *y.shape[1:])
    Q, R = orthogonal_factors(A)
    inside = long_dot(Q.T, y)
    outside = jnp.linalg.norm(y - Q @ inside, axis=0, keepdims=True)
    return jnp.pad(R, ((0, 1), (0, 0))), jnp.concatenate([inside, outside])
