"""Kernel ridge regression on the kernel of every pair of rows."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._contract.compiling import program
from ..._contract.model import with_schema
from ..._contract.programs import Plan
from ..._contract.status import Status
from ..._contract.tables.schema import Schema
from ..._numerics.chunks import within_memory
from ..._numerics.floats import divide, fill, mask_rows
from ..._numerics.tiling import map_tiles
from ..._solvers.least_squares.dual_ridge import DualRidge
from .kernel import query_tile
from .ridge_model import KernelRidgeModel, UnitSolution, at_each_alpha, left_out_squares


class ExactKernelRidge(KernelRidgeModel, kind="kernel_ridge"):
    """It keeps its rows, and factors their kernel again for `loo_error`, `df` and `std_error`."""

    rows: Float[Array, "n p"]
    dual: Float[Array, "n *t"]
    weight: Float[Array, "n"]

    _plan = Plan("m n", light=False, chunk_size=within_memory)

    @property
    def loo_error(self) -> Float[Array, "*t"]:
        return self._measures()[0]

    @property
    def df(self) -> Float[Array, "*t"]:
        return self._measures()[1]

    def _measures(self) -> tuple[Array, Array]:
        of_members: Any = _left_out
        for _ in self.status.shape:
            of_members = jax.vmap(of_members)
        return of_members(with_schema(self, Schema()))

    def _solver(self, alpha: Array) -> DualRidge:
        K = self.kernel(self.rows, self.rows)
        return DualRidge.of(K, self.weight, alpha, self.fit_intercept)

    def _variances(
        self, queries: Float[Array, "m p"], alpha: Array
    ) -> Float[Array, "m"]:
        solver = self._solver(alpha)

        def on_tile(tile: Array) -> Array:
            return solver.variances(
                self.kernel(tile, self.rows).T, self.kernel.diagonal(tile)
            )

        return map_tiles(on_tile, queries, query_tile(self.rows))


@program("n", light=False, partitioned=True, chunk_size=within_memory)
def _left_out(model: ExactKernelRidge) -> tuple[Array, Array]:
    failed = model.status >= Status.TOO_FEW_ROWS
    model = model._without_nan(failed)
    weight, shape = model.weight, model.sigma.shape

    def at(alpha: Array, dual: Array) -> tuple[Array, Array]:
        complement = model._solver(alpha).complements()
        residual = divide(alpha * dual, weight[:, None])
        squares = left_out_squares(residual, complement, weight)
        df = mask_rows(weight > 0, 1 - complement).sum() - model.fit_intercept
        return divide(squares, weight.sum()), df

    error, df = at_each_alpha(at, model.alpha, model.dual.reshape(len(weight), -1))
    return fill((error.reshape(shape), df), failed, jnp.nan)


def solve_exactly(
    K: Array, weight: Array, fit_intercept: bool, alpha: Array, Y: Array
) -> UnitSolution:
    solver = DualRidge.of(K, weight, alpha, fit_intercept)
    return UnitSolution(*solver.solve(Y), solver.log_determinant, solver.too_small)
