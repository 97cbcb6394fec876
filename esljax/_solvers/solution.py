"""What an iterative solver gives."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._contract.status import Status, flag


class Solution(NamedTuple):
    """`residual` measures how far `point` is from its optimality conditions."""

    point: Any
    n_iter: Int[Array, "..."]
    residual: Float[Array, "..."]
    status: Int[Array, "..."]

    @classmethod
    def judged(
        cls, point: Any, n_iter: Array, residual: Array, tol: Array
    ) -> "Solution":
        status = flag(Status.NOT_CONVERGED, ~(residual <= tol))
        return cls(point, n_iter, residual, status)

    def flagged(self, status: Status, where: Array) -> "Solution":
        return self._replace(status=jnp.maximum(self.status, flag(status, where)))
