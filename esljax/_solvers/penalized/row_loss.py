"""A family's penalised loss of a linear predictor, with its Hessian by autodiff.

Adding a constant to all K > 1 scores of a row changes no loss. So a row of θ with no L1
term has a direction of its own, the gauge, which is fixed by making that row sum to zero.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.branches import only_if
from ..._numerics.derivatives import implicit_on_support
from ..._numerics.floats import divide, safe_sqrt
from ..._numerics.sums import column_sums, gram, long_dot
from ..._objective.family import Family
from ..._objective.gram import block_gram, rough_gram
from ..._objective.penalty import ScaledPenalty
from .hessians import Columns, Dense, Hessian, Operator, is_tall

# Above these sizes, products with the Hessian are cheaper than forming it.
_DENSE_COLUMNS = 2048
DENSE_PARAMETERS = 400

Theta = Float[Array, "q K"]
Scores = Float[Array, "n K"]


class RowLoss(eqx.Module):
    """Σ share·family.loss(Aθ + offset, y) + penalty(θ), for θ with a column per score.

    The penalty has a weight for each row of θ. Entries that are not `movable` stay zero.
    """

    family: Family
    A: Float[Array, "n q"]
    y: Array
    offset: Float[Array, "n"] | None
    share: Float[Array, "n"]
    penalty: ScaledPenalty
    movable: Bool[Array, "q K"]
    has_l1: bool = eqx.field(static=True)

    def every(self, stride: int) -> "RowLoss":
        """On one row in `stride`, which stands for them all."""
        rows = self.A, self.y, self.offset, stride * self.share
        A, y, offset, share = jax.tree.map(lambda values: values[::stride], rows)
        return dataclasses.replace(self, A=A, y=y, offset=offset, share=share)

    def scores(self, theta: Theta) -> Scores:
        return self.A @ theta + (0 if self.offset is None else self.offset[:, None])

    def _data_loss(self, scores: Scores) -> Float[Array, ""]:
        return long_dot(self.share, self.family.loss(_as_eta(scores), self.y))

    def value(self, theta: Theta, scores: Scores | None = None) -> Float[Array, ""]:
        scores = self.scores(theta) if scores is None else scores
        return self._data_loss(scores) + self.penalty.value(theta)

    def gradient(self, theta: Theta, scores: Scores, frozen: bool = False) -> Theta:
        """That of the smooth part: all but the L1 term. If `frozen`, it has no derivative."""
        slopes = jax.grad(self._data_loss)(scores)
        sums = column_sums if frozen else long_dot
        gradient = sums(slopes.T, self.A).T + self.penalty.l2 * theta
        return jnp.where(self.movable, gradient, 0)

    def is_separated(self, scores: Scores) -> Bool[Array, ""]:
        """Whether these scores prove that there is no minimum."""
        no = jnp.zeros_like(scores[0, 0], bool)

        def every_row() -> Array:
            right = self.family.separates(_as_eta(scores), self.y)
            return no if right is None else (right | (self.share == 0)).all()

        return only_if(self.penalty.free.all() & self.movable.any(), every_row, no)

    @property
    def _gauged(self) -> Bool[Array, "q K"]:
        return (self.penalty.l1 == 0) & self.movable

    def gauge(self, theta: Theta) -> Theta:
        """The part of θ along the gauge."""
        if theta.shape[1] == 1:
            return jnp.zeros_like(theta)
        mean = theta.mean(axis=1, keepdims=True, where=self.movable)
        return jnp.where(self._gauged, mean, 0)

    def admissible(self, theta: Theta) -> Theta:
        theta = jnp.where(self.movable, theta, 0)
        return theta - self.gauge(theta)

    @property
    def dense(self) -> bool:
        """Whether the Hessian is formed."""
        q, K = self.movable.shape
        most = _DENSE_COLUMNS if K == 1 else DENSE_PARAMETERS
        return is_tall(self.A) and q * K <= most

    def row_hessians(self, scores: Scores) -> Callable[[Scores], Scores]:
        """The product with the Hessian in the scores."""
        return jax.linearize(jax.grad(self._data_loss), scores)[1]

    def curvature_along(self, scores: Scores, step: Theta, move: Scores) -> Array:
        """stepᵀ·H·step, for a step that changes the scores by `move`."""
        ridge = (self.penalty.l2 * step**2).sum()
        return (move * self.row_hessians(scores)(move)).sum() + ridge

    def diagonal(self, scores: Scores) -> Theta:
        """That of the Hessian in θ, for K > 1."""
        own = self.share[:, None] * self.family.curvatures(scores, self.y)
        return long_dot(own.T, self.A**2).T + self.penalty.l2

    def hessian(self, scores: Scores, rough: bool = False) -> Hessian:
        """The Hessian in flattened θ, plus a term that makes it regular along the gauge.

        If `rough`, it need only be good enough for a Newton step.
        """
        A, l2, (q, K) = self.A, self.penalty.l2, self.movable.shape
        times, ridge = self.row_hessians(scores), jnp.broadcast_to(l2, (q, K)).ravel()
        if K == 1:
            weight = times(jnp.ones_like(scores))[:, 0]
            if self.dense:
                return Dense.of(
                    (rough_gram if rough else gram)(A, weight)
                ).plus_diagonal(ridge)
            return Columns.of(A.T * safe_sqrt(weight)).plus_diagonal(ridge)

        # Each class fixes the gauge in proportion to its own curvature. If they did so
        # equally, the rounding of the common classes would swamp one that is nearly separated.
        diagonal, gauged = self.diagonal(scores), self._gauged.astype(A.dtype)
        added = gauged * diagonal
        added = divide(added, safe_sqrt(added.sum(axis=1, keepdims=True)))
        # The ridge along the gauge is taken out, so that the added term changes no step.
        removed = gauged * safe_sqrt(divide(l2, gauged.sum(axis=1, keepdims=True)))
        if self.dense:
            plus, minus = (v[:, :, None] * v[:, None] for v in (added, removed))
            fixing = plus - minus
            blocks = block_gram(A, lambda k: times(unit_scores(scores, k)), K)
            blocks += jnp.einsum("ij,ikl->ikjl", jnp.eye(q, dtype=A.dtype), fixing)
            return Dense.of(blocks.reshape(q * K, q * K)).plus_diagonal(ridge)

        def product(vector: Array) -> Array:
            theta = vector.reshape(q, K)
            plus, minus = (
                v * (v * theta).sum(1, keepdims=True) for v in (added, removed)
            )
            return (A.T @ times(A @ theta) + l2 * theta + plus - minus).ravel()

        return Operator(product, (diagonal + added**2 - removed**2).ravel())

    def at_minimum(self, theta: Theta) -> Theta:
        """θ, with the derivatives of the minimum that it is."""
        frozen, l1 = lax.stop_gradient(self), self.penalty.l1
        support = self.movable & self.penalty.support(theta)
        scores = frozen.scores(theta)
        # Any weight would fix the gauge. One of the Hessian's size costs no digits.
        weight: Any = 0
        if theta.shape[1] > 1:
            weight = frozen.diagonal(scores).max(axis=1, keepdims=True)

        def gradient(value: Theta) -> Theta:
            smooth = self.gradient(value, self.scores(value))
            return smooth + l1 * jnp.sign(theta) + weight * self.gauge(value)

        def inverse(rhs: Theta) -> Theta:
            along = frozen.gauge(rhs)
            hessian, across = frozen.hessian(scores), (rhs - along).ravel()
            solved = hessian.solve(support.ravel(), across).reshape(rhs.shape)
            on_gauge = divide(along, weight + frozen.penalty.l2)
            return solved - frozen.gauge(solved) + on_gauge

        return implicit_on_support(theta, support, gradient, inverse)


def _as_eta(scores: Scores) -> Float[Array, "n *K"]:
    return scores[:, 0] if scores.shape[1] == 1 else scores


def unit_scores(scores: Scores, k: Int[Array, ""]) -> Scores:
    """A change of one in score k of every row."""
    return jnp.zeros_like(scores) + (jnp.arange(scores.shape[1]) == k)
