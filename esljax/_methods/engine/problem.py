"""An `Objective` on some data, ready for the solver that suits it."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..._contract.data import Data
from ..._contract.linear import Coefficients
from ..._contract.path import each_step
from ..._contract.settings import bounded, nonnegative, size
from ..._numerics.floats import mask_rows
from ..._numerics.sums import long_dot
from ..._numerics.tiling import n_bytes, tile_size
from ..._objective.objective import Objective
from ..._solvers.solution import Solution

# The end of a default grid over its start. A wide fit interpolates, and so stops, sooner.
_TALL_RATIO, _WIDE_RATIO = 1e-3, 1e-2


class Fitted(NamedTuple):
    """A fit in the user's units, or a stack of them. Only a closed form gives `df`."""

    status: Int[Array, "*steps"]
    coefficients: Coefficients
    alpha: Float[Array, "..."]
    n_iter: Int[Array, "*steps"]
    residual: Float[Array, "*steps"]
    df: Float[Array, "..."] | None = None


class Fold(NamedTuple):
    """`rows` places those `held` among all the rows, or is None if others are left out too."""

    held: Data
    train: Data
    rows: Int[Array, "m"] | None


class PenaltyGrid(eqx.Module):
    """The user's `alphas`, or else `count` of them, down to `ratio` of the largest."""

    alphas: Any
    ratio: Any
    count: int = eqx.field(static=True)

    @classmethod
    def checked(cls, alphas: Any, n_alphas: Any, ratio: Any = None) -> "PenaltyGrid":
        if alphas is not None:
            alphas = nonnegative("alphas", alphas, [(None,)])
        if ratio is not None:
            ratio = bounded("alpha_min_ratio", ratio, low=0, high=1, open_below=True)
        return cls(alphas, ratio, size("n_alphas", n_alphas))


class Problem(eqx.Module):
    data: Data
    objective: Objective

    @abc.abstractmethod
    def fit(self, alpha: Float[Array, "*t"], init: Coefficients | None) -> Fitted:
        """The fit at one penalty."""

    @abc.abstractmethod
    def path(self, alphas: Float[Array, "steps"]) -> Fitted:
        """The fits at each penalty, stacked."""

    @abc.abstractmethod
    def largest_alpha(self) -> Float[Array, ""]:
        """The least penalty that zeroes every penalised coefficient."""

    @classmethod
    @abc.abstractmethod
    def of(cls, data: Data, objective: Objective) -> Self:
        """Prepare whatever the penalties share."""

    def without(self, held: Data, train: Data) -> Self:
        """The problem on `train`, which is all the rows but those `held` out."""
        return self.of(train, self.objective)

    def validate(
        self, alphas: Float[Array, "steps"], fold: Fold
    ) -> tuple[Fitted, Float[Array, "steps *t"], Int[Array, "steps"]]:
        """The path on a fold's training rows, its losses on those held, and its statuses."""
        if fold.rows is None:
            part = self.of(fold.train, self.objective)
        else:
            part = self.without(fold.held, fold.train)
        path = part.path(alphas)
        return path, part.mean_loss(path.coefficients, fold.held), path.status

    def alphas(self, grid: PenaltyGrid) -> Float[Array, "steps"]:
        if grid.alphas is not None:
            return grid.alphas
        largest, ratio = self.largest_alpha(), grid.ratio
        if ratio is None:
            wide = self.data.n_columns > self.data.n
            ratio = jnp.where(wide, _WIDE_RATIO, _TALL_RATIO).astype(largest.dtype)
        return largest * ratio ** jnp.linspace(0, 1, grid.count, dtype=largest.dtype)

    def mean_loss(self, coefficients: Coefficients, rows: Data) -> Float[Array, "..."]:
        """The family's `held_out_loss` of a fit, or of each in a stack, on any rows."""
        if coefficients.center.ndim > 1:
            tile = tile_size(n_bytes(rows.y) * 2 * (rows.n_classes or 1))
            return each_step(
                lambda step: self.mean_loss(step, rows), coefficients, tile
            )
        eta = coefficients.scores(rows.X) + (0 if rows.offset is None else rows.offset)
        loss = self.objective.family.held_out_loss(mask_rows(rows.live, eta), rows.y)
        loss = mask_rows(rows.live, loss)
        mean = long_dot(rows.share, jnp.where(jnp.isinf(loss), 0, loss))
        return jnp.where(jnp.isinf(loss).any(axis=0), jnp.inf, mean)


def from_largest(
    solve: Callable[[Array], Solution], alphas: Float[Array, "steps"]
) -> Solution:
    """Solve in decreasing order, for warm starts, and return in the order given."""
    order = jnp.argsort(-alphas)
    return jax.tree.map(lambda leaf: leaf[jnp.argsort(order)], solve(alphas[order]))
