"""A least squares summary that still lacks its p-values and intervals.

They need no rows, and are half of the time to compile. So a job that has several numbers of
rows can add them once, for all its fits.
"""

import contextlib
import contextvars
import dataclasses
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..._contract.compiling import program
from ..._contract.contexts import temporarily
from ..._contract.routes import Routes
from ..._numerics.chunks import Members
from ..._numerics.tiling import n_bytes, tile_size
from .inputs import Inference
from .table import Summary
from .wald import wald

# A tail is an integral over many nodes, of which a few arrays are alive at once.
_TAIL_COPIES = 400

are_tests_deferred = contextvars.ContextVar("are_tests_deferred", default=False)


def deferred_tests() -> contextlib.AbstractContextManager[None]:
    """Inside, `summary` gives an `Untested` for least squares."""
    return temporarily(are_tests_deferred, True)


class Untested(Inference):
    """`known` marks the coefficients that are determined, and `noise` those lost in rounding."""

    table: Summary
    known: Bool[Array, "q *t"]
    noise: Bool[Array, "q *t"]
    n_slopes: Float[Array, ""]

    def tested(self, routes: Routes) -> Summary:
        table = self.table
        assert table.f_statistic is not None
        columns: dict[str, Any] = wald(
            table.estimate,
            table.std_error,
            self.known,
            table.level,
            table.df_residual,
            routes,
            (table.f_statistic.ravel(), self.n_slopes),
        )
        for name in ("statistic", "p_value", "log_p_value"):
            columns[name] = jnp.where(self.noise, jnp.nan, columns[name])
        columns["f_log_p_value"] = columns["f_log_p_value"].reshape(table.sigma.shape)
        return dataclasses.replace(table, status=self.status, **columns)


def _chunk_size(members: Members, mapped: tuple[Untested]) -> int:
    estimate = mapped[0].table.estimate
    return members.affordable(
        tile_size(_TAIL_COPIES * n_bytes(estimate) // members.size)
    )


@program(light=False, chunk_size=_chunk_size)
def with_tests(untested: Untested) -> Summary:
    return untested.tested(Routes.BOTH)
