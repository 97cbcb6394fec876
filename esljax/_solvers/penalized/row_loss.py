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

from ..._numerics.branches import only_if, select
from ..._numerics.derivatives import implicit_on_support
from ..._numerics.floats import divide, safe_sqrt
from ..._numerics.jax_versions import times_column
from ..._numerics.newton_products import Layouts, newton_sums
from ..._numerics.sums import column_sums, gram, long_dot
from ..._objective.family import Family
from ..._objective.gram import block_gram, rough_gram
from ..._objective.multinomial import Multinomial
from ..._objective.penalty import ScaledPenalty
from .group_hessians import solve_with_group_term
from .hessians import Columns, Dense, Hessian, Operator, is_tall

# Above these sizes, products with the Hessian are cheaper than forming it.
_DENSE_COLUMNS = 2048
DENSE_PARAMETERS = 400
# Smaller designs come in batches, where a plain product is the faster.
_LONG_PRODUCT = 2**17

Theta = Float[Array, "q K"]
Scores = Float[Array, "n K"]


class RowLoss(eqx.Module):
    """Σ share·family.loss(Aθ + offset, y) + penalty(θ), for θ with a column per score.

    The penalty has a weight for each row of θ. Entries that are not `movable` stay zero.
    Where the family's `eta` has units, scores are in multiples of `eta_unit`.
    """

    family: Family
    A: Float[Array, "n q"]
    y: Any
    offset: Float[Array, "n"] | None
    share: Float[Array, "n"]
    penalty: ScaledPenalty
    movable: Bool[Array, "q K"]
    has_l1: bool = eqx.field(static=True)
    eta_unit: Float[Array, ""] | None = None

    def every(self, stride: int) -> "RowLoss":
        """On one row in `stride`, which stands for them all."""
        rows = self.A, self.y, self.offset, stride * self.share
        A, y, offset, share = jax.tree.map(lambda values: values[::stride], rows)
        return dataclasses.replace(self, A=A, y=y, offset=offset, share=share)

    def scores(self, theta: Theta) -> Scores:
        return self.plus_offset(self.times(theta))

    def intercept_scores(self, theta: Theta) -> Scores:
        """`scores`, if θ is zero but for an intercept."""
        return self.plus_offset((self.share > 0)[:, None] * theta[-1:])

    def plus_offset(self, scores: Scores) -> Scores:
        return scores if self.offset is None else scores + self.offset[:, None]

    def times(self, theta: Theta) -> Scores:
        """Aθ, which is what a step adds to the scores."""
        if theta.shape[1] > 1 or self.A.size < _LONG_PRODUCT:
            return self.A @ theta
        return times_column(self.A, theta[:, 0])[:, None]

    def move(self, step: Theta) -> Scores:
        """`times`, less what a row's scores share, whose rounding would pass for a change."""
        change = self.times(step)
        if step.shape[1] == 1:
            return change
        scored = self.family.scored
        shared = divide(change.sum(axis=1, keepdims=True), scored.sum(dtype=step.dtype))
        return change - scored * shared

    @property
    def ridge(self) -> Float[Array, "d"]:
        """The penalty's curvature in each entry of θ."""
        return jnp.broadcast_to(self.penalty.l2, self.movable.shape).ravel()

    def _per_score(self, values: Array, power: int = 1) -> Array:
        return values if self.eta_unit is None else values * self.eta_unit**power

    def eta(self, scores: Scores) -> Float[Array, "n *K"]:
        return self._per_score(scores[:, 0] if scores.shape[1] == 1 else scores)

    def slopes(self, scores: Scores) -> Scores:
        """The gradient in the scores."""
        each = self.family.gradient(self.eta(scores), self.y).reshape(scores.shape)
        return self._per_score(self.share)[:, None] * each

    def value(self, theta: Theta, scores: Scores | None = None) -> Float[Array, ""]:
        scores = self.scores(theta) if scores is None else scores
        each = self.family.loss(self.eta(scores), self.y)
        return long_dot(self.share, each) + self.penalty.value(theta)

    def lower_of(self, first: Theta, second: Theta) -> tuple[Theta, Scores]:
        """`first` only if it has the lower value, and its scores. Both share one product."""
        scores = jnp.split(self.scores(jnp.hstack([first, second])), 2, axis=1)
        lower = self.value(first, scores[0]) < self.value(second, scores[1])
        return select(lower, (first, scores[0]), (second, scores[1]))

    def gradient(self, theta: Theta, scores: Scores) -> Theta:
        """That of the smooth part: all but the L1 term."""
        return self._in_theta(theta, long_dot(self.slopes(scores).T, self.A))

    def frozen_gradient(self, theta: Theta, scores: Scores) -> Theta:
        """With no derivative."""
        return self._in_theta(theta, column_sums(self.slopes(scores).T, self.A))

    def newton_system(
        self,
        theta: Theta,
        scores: Scores,
        design: Layouts,
        gap: Scores | None,
        far: Array,
    ) -> tuple[Theta, Hessian]:
        """`frozen_gradient` and a dense `hessian`. For one score they share a product, as in IRLS.

        `design` holds A, and a `gap` is how far the scores are from θ's. While
        they are `far` from a robust loss's minimum, the step is one that must descend.
        """
        if scores.shape[1] > 1:
            return self.frozen_gradient(theta, scores), self.hessian(scores)
        eta = self.eta(scores)
        slopes, weight = self.family._gradient_and_weight(eta, self.y)
        if self.family._is_robust:
            weight = jnp.where(far, self.family.laplace_weight(eta, self.y), weight)
        slopes *= self._per_score(self.share)
        weight *= self._per_score(self.share, 2)
        slopes -= 0 if gap is None else weight * gap[:, 0]
        matrix, sums = newton_sums(design, slopes, weight)
        hessian = Dense.of(matrix).plus_diagonal(self.ridge)
        return self._in_theta(theta, sums[None]), hessian

    def _in_theta(self, theta: Theta, sums: Float[Array, "K q"]) -> Theta:
        return jnp.where(self.movable, sums.T + self.penalty.l2 * theta, 0)

    def is_separated(self, scores: Scores) -> Bool[Array, ""]:
        """Whether these scores prove that there is no minimum."""
        no = jnp.zeros_like(scores[0, 0], bool)

        def every_row() -> Array:
            own = scores if self.offset is None else scores - self.offset[:, None]
            right = self.family.separates(self.eta(own), self.y)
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

    def about_median(self, theta: Theta) -> Theta:
        """Of the minima that differ by a constant in a row, the middle one, as in glmnet.

        With an even number of scores, an L1 term is level between the two middle entries.
        """
        if theta.shape[1] == 1 or not self.has_l1:
            return theta
        ordered = jnp.where(self.family.scored, theta, jnp.inf).sort(axis=1)
        count = jnp.maximum(self.family.scored.sum(), 1)
        median = (ordered[:, (count - 1) // 2] + ordered[:, count // 2])[:, None] / 2
        level = self.movable & (self.penalty.l1 > 0) & (self.penalty.l2 == 0)
        return theta - jnp.where(level, median, 0)

    @property
    def dense(self) -> bool:
        """Whether the Hessian is formed."""
        q, K = self.movable.shape
        most = _DENSE_COLUMNS if K == 1 else DENSE_PARAMETERS
        return is_tall(self.A) and q * K <= most

    def row_hessians(self, scores: Scores) -> Callable[[Scores], Scores]:
        """The product with the Hessian in the scores."""
        return jax.linearize(self.slopes, scores)[1]

    def curvature_along(self, scores: Scores, step: Theta, move: Scores) -> Array:
        """stepᵀ·H·step, for a step that changes the scores by `move`."""
        ridge = (self.penalty.l2 * step**2).sum()
        return (move * self.row_hessians(scores)(move)).sum() + ridge

    def cancelled_curvature(self, scores: Scores, move: Scores) -> Array | None:
        """The size of the terms in `curvature_along`, for a loss in which they cancel."""
        return None

    def diagonal(self, scores: Scores) -> Theta:
        """The diagonal of the Hessian in θ. Only for K > 1, and so for `Multinomial`."""
        assert isinstance(self.family, Multinomial)
        own = self.share[:, None] * self.family.curvatures(scores)
        return long_dot(own.T, self.A**2).T + self.penalty.l2

    def _weighted_rows(
        self, scores: Scores
    ) -> tuple[Float[Array, "n q"], Float[Array, "n"]]:
        """For one score, the rows and weights whose Gram matrix a Newton step takes."""
        weight = self.family.working_weight(self.eta(scores), self.y)
        return self.A, self._per_score(self.share, 2) * weight

    def exact_hessian(self, scores: Scores) -> Hessian:
        """`hessian`, with nothing added to make a step descend."""
        working = self.hessian(scores)
        if self.family.strictly_convex:
            return working
        A, l2, times = self.A, self.penalty.l2[:, 0], self.row_hessians(scores)
        if self.dense:
            images = jax.vmap(lambda column: times(column[:, None])[:, 0])(A.T)
            return Dense.of(long_dot(images, A)).plus_diagonal(l2)
        return Operator(
            lambda v: times(A @ v[:, None])[:, 0] @ A + l2 * v, working.diagonal
        )

    def hessian(self, scores: Scores, rough: bool = False) -> Hessian:
        """The Hessian in flattened θ, plus a term that makes it regular along the gauge.

        If `rough`, it need only be good enough for a Newton step.
        """
        A, l2, (q, K) = self.A, self.penalty.l2, self.movable.shape
        ridge = self.ridge
        if K == 1:
            rows, weight = self._weighted_rows(scores)
            if self.dense:
                matrix = (rough_gram if rough else gram)(rows, weight)
                return Dense.of(matrix).plus_diagonal(ridge)
            return Columns.of(rows.T * safe_sqrt(weight)).plus_diagonal(ridge)

        times = self.row_hessians(scores)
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
        frozen = lax.stop_gradient(self)
        support = self.movable & frozen.penalty.support(theta)
        scores = frozen.scores(theta)
        # Any weight would fix the gauge. One of the Hessian's size costs no digits.
        weight: Any = 0
        if theta.shape[1] > 1:
            weight = frozen.diagonal(scores).max(axis=1, keepdims=True)

        def gradient(value: Theta) -> Theta:
            smooth = self.gradient(value, self.scores(value))
            return (
                smooth
                + self.penalty.l1_slope(value, theta)
                + weight * self.gauge(value)
            )

        def inverse(rhs: Theta) -> Theta:
            along = frozen.gauge(rhs)
            hessian, across = frozen.exact_hessian(scores), (rhs - along).ravel()
            l1, _, groups = jax.tree.map(jnp.ravel, frozen.penalty)
            b, keep = lax.stop_gradient(theta).ravel(), support.ravel()
            solved = solve_with_group_term(hessian, groups, b, l1, keep, across)
            solved = solved.reshape(rhs.shape)
            on_gauge = divide(along, weight + frozen.penalty.l2)
            return solved - frozen.gauge(solved) + on_gauge

        return implicit_on_support(theta, support, gradient, inverse)


def unit_scores(scores: Scores, k: Int[Array, ""]) -> Scores:
    """A change of one in score k of every row."""
    return jnp.zeros_like(scores) + (jnp.arange(scores.shape[1]) == k)
