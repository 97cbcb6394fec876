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
from ..._contract.settings import bounded, nonnegative, size
from ..._numerics.floats import mask_rows, with_live_stand_in
from ..._numerics.tiling import n_bytes, tile_size, tiled_vmap
from ..._objective.family import Family
from ..._objective.objective import Objective
from ..._solvers.solution import Solution

# The end of a default grid over its start. A wide fit interpolates, and so stops, sooner.
_TALL_RATIO, _WIDE_RATIO = 1e-3, 1e-2


class Fitted(NamedTuple):
    """A fit in the user's units, or a stack of them.

    Only a closed form gives `df`, and only a fit that estimates its parameter gives a `family`.
    One by Newton's method gives its solver's `point`, with the scores there if they are known.
    """

    status: Int[Array, "*steps"]
    coefficients: Coefficients
    alpha: Float[Array, "..."]
    n_iter: Int[Array, "*steps"]
    residual: Float[Array, "*steps"]
    df: Float[Array, "..."] | None = None
    family: Family | None = None
    point: tuple[Float[Array, "q K"], Float[Array, "n K"] | None] | None = None


class Fold(NamedTuple):
    """`rows` places those `held` among all the rows, or is None if others are left out too.

    `both` has the weights of the rows that are held or trained on.
    """

    held: Data
    train: Data
    rows: Int[Array, "m"] | None
    both: Float[Array, "n"]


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
        return path, part.mean_loss(path, fold.held), path.status

    def alphas(self, grid: PenaltyGrid) -> Float[Array, "steps"]:
        if grid.alphas is not None:
            return grid.alphas
        largest, ratio = self.largest_alpha(), grid.ratio
        if ratio is None:
            wide = self.data.n_columns > self.data.n
            ratio = jnp.where(wide, _WIDE_RATIO, _TALL_RATIO).astype(largest.dtype)
        return largest * ratio ** jnp.linspace(0, 1, grid.count, dtype=largest.dtype)

    def training_loss(self, fitted: Fitted) -> Float[Array, "..."]:
        """Half the mean deviance on the rows that were fitted."""
        return self.mean_loss(fitted, self.data, "loss")

    def mean_loss(
        self, fitted: Fitted, rows: Data, name: str = "held_out_loss"
    ) -> Float[Array, "..."]:
        """The family's loss of this `name`, for a fit or for each in a stack, on any rows."""
        coefficients = fitted.coefficients
        if coefficients.center.ndim > 1:
            # The steps share a centre. Mapping over it would copy the rows for each.
            def one(step: Fitted) -> Array:
                shared = step.coefficients._replace(center=coefficients.center[0])
                return self.mean_loss(step._replace(coefficients=shared), rows, name)

            # Each tile reads all of X, so its scores may as well be that large.
            K = rows.n_classes or 1
            at_once = rows.given_X.size // (rows.y.size * K)
            cacheful = tile_size(n_bytes(rows.y) * 2 * K)
            return tiled_vmap(one, fitted, max(at_once, cacheful))
        family = self.objective.family if fitted.family is None else fitted.family
        eta = coefficients.scores(rows.X) + (0 if rows.offset is None else rows.offset)
        if family.constant_curvature:
            eta, y = mask_rows(rows.live, eta), rows.y
        else:
            eta, y = with_live_stand_in(eta, rows.weight), family.response(rows)
        loss = mask_rows(rows.live, getattr(family, name)(eta, y))
        # Over a stack of fits, a product with the shares is several times slower than this sum.
        mean = (rows.share * jnp.where(jnp.isinf(loss), 0, loss).T).sum(axis=-1)
        return jnp.where(jnp.isinf(loss).any(axis=0), jnp.inf, mean)


def from_largest(
    solve: Callable[[Array], Solution], alphas: Float[Array, "steps"]
) -> Solution:
    """Solve in decreasing order, for warm starts, and return in the order given."""
    order = jnp.argsort(-alphas)
    return jax.tree.map(lambda leaf: leaf[jnp.argsort(order)], solve(alphas[order]))
