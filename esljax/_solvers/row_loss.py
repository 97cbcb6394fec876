"""Any smooth loss of a linear predictor, with derivatives by autodiff one row at a time."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._core.linalg import divide, gram, safe_sqrt
from .._core.sums import LONGEST_SUM, long_dot
from .._core.tiling import sum_tiles, tile_size
from .curvature import Columns, Curvature, Dense, Operator

# Above these sizes, products with the Hessian are cheaper than forming it.
_DENSE_COLUMNS = 2048
_DENSE_PARAMETERS = 400


@dataclasses.dataclass(frozen=True)
class RowLoss:
    """Σ share·loss(Aθ) + ½·Σ l2·θ², for θ with a column per score.

    `losses` maps scores (n, K) to each row's loss. Adding a constant to all K > 1 scores
    must not change it. Rows of θ marked `pinned` are then free to drift, so they are
    held to a sum of zero over their `movable` entries.
    """

    losses: Callable[[Float[Array, "n K"]], Float[Array, "n"]]
    A: Float[Array, "n q"]
    share: Float[Array, "n"]
    l2: Float[Array, "q 1"]
    movable: Bool[Array, "q K"]
    pinned: Bool[Array, "q 1"]

    def data_loss(self, scores: Float[Array, "n K"]) -> Float[Array, ""]:
        return long_dot(self.share, self.losses(scores))

    def value(
        self, theta: Float[Array, "q K"], scores: Float[Array, "n K"]
    ) -> Float[Array, ""]:
        return self.data_loss(scores) + (self.l2 * theta**2).sum() / 2

    def gradient(
        self, theta: Float[Array, "q K"], scores: Float[Array, "n K"]
    ) -> Float[Array, "q K"]:
        slopes = jax.grad(self.data_loss)(scores)
        return jnp.where(
            self.movable, long_dot(slopes.T, self.A).T + self.l2 * theta, 0
        )

    def drift(self, theta: Float[Array, "q K"]) -> Float[Array, "q K"]:
        """The part of θ that changes no probability and is held at zero."""
        if theta.shape[1] == 1:
            return jnp.zeros_like(theta)
        mean = theta.mean(axis=1, keepdims=True, where=self.movable)
        return jnp.where(self.pinned & self.movable, mean, 0)

    def admissible(self, theta: Float[Array, "q K"]) -> Float[Array, "q K"]:
        theta = jnp.where(self.movable, theta, 0)
        return theta - self.drift(theta)

    @property
    def dense(self) -> bool:
        """Whether the Hessian is formed."""
        n, (q, K) = len(self.A), self.movable.shape
        return q <= max(n, 32) and q * K <= (
            _DENSE_COLUMNS if K == 1 else _DENSE_PARAMETERS
        )

    def bend(self, scores: Float[Array, "n K"]) -> Callable[[Array], Array]:
        """The product with the Hessian in the scores."""
        return jax.linearize(jax.grad(self.data_loss), scores)[1]

    def curvature(self, scores: Float[Array, "n K"]) -> "LocalModel":
        """The Hessian in θ, from each row's curvature in its scores."""
        A, K, q = self.A, scores.shape[1], self.A.shape[1]
        bend, ridge = self.bend(scores), jnp.broadcast_to(self.l2, (q, K)).ravel()
        if K == 1:
            weight = bend(jnp.ones_like(scores))[:, 0]
            whole = (
                Dense.of(gram(A, weight))
                if self.dense
                else Columns.of(A.T * safe_sqrt(weight))
            )
            return LocalModel(whole.plus_diagonal(ridge), jnp.zeros_like(self.l2))

        def toward(k: Array) -> Float[Array, "n K"]:
            return bend(jnp.zeros_like(scores) + jax.nn.one_hot(k, K, dtype=A.dtype))

        own = lax.map(lambda k: toward(k)[:, k], jnp.arange(K))
        diagonal = long_dot(own, A**2).T + self.l2
        # Drift is held by each class in proportion to its own curvature. Held equally, the
        # rounding of the common classes would swamp one that is nearly separated.
        held = (self.pinned & self.movable).astype(A.dtype)
        shares = divide(
            held * diagonal, safe_sqrt((held * diagonal).sum(axis=1, keepdims=True))
        )
        # The ridge along the drift is taken out, so that holding it changes no step.
        equal = held * safe_sqrt(divide(self.l2, held.sum(axis=1, keepdims=True)))
        stiffness = diagonal.max(axis=1, keepdims=True)
        if self.dense:
            holding = (
                shares[:, :, None] * shares[:, None]
                - equal[:, :, None] * equal[:, None]
            )
            blocks = self._contract(toward, K) + jnp.einsum(
                "ij,ikl->ikjl", jnp.eye(q, dtype=A.dtype), holding
            )
            return LocalModel(
                Dense.of(blocks.reshape(q * K, q * K)).plus_diagonal(ridge), stiffness
            )

        def times(vector: Array) -> Array:
            theta = vector.reshape(q, K)
            added, removed = (
                v * (v * theta).sum(axis=1, keepdims=True) for v in (shares, equal)
            )
            return (A.T @ bend(A @ theta) + self.l2 * theta + added - removed).ravel()

        return LocalModel(
            Operator(times, (diagonal + shares**2 - equal**2).ravel()), stiffness
        )

    def _contract(
        self, toward: Callable[[Array], Array], K: int
    ) -> Float[Array, "q K q K"]:
        q = self.A.shape[1]

        def tile_sum(tile: tuple[Array, Array]) -> Array:
            rows, bends = tile
            return jnp.einsum("nl,ni,nj->ijl", bends, rows, rows)

        size = min(tile_size(q * min(q, K) * self.A.itemsize), LONGEST_SUM)
        blocks = lax.map(
            lambda k: sum_tiles(tile_sum, (self.A, toward(k)), size), jnp.arange(K)
        )
        return blocks.transpose(1, 0, 2, 3)


@dataclasses.dataclass(frozen=True)
class LocalModel:
    """The Hessian over flattened θ, right but for drift, and the size of each row's curvature."""

    hessian: Curvature
    stiffness: Float[Array, "q 1"]
