"""The hinge problem, by a primal-dual interior point method (Mehrotra, 1992).

    minimise  Σ penalty·θ²/2 + Σ cost·(max(0, r) − tilt·r),  where r = target − Aθ

Each step solves one system the size of θ. It needs only products with A, which need not be held.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.branches import select
from ..._numerics.linalg import damped_cholesky, unit_diagonal
from ..._numerics.sums import gram, long_dot

# How much of the way to the boundary a step goes.
_STEP_SHARE = 0.99
# Going this many times past `tol` makes the rows' places clear.
_OVERSHOOT = 100
# Once the gap is below _NEAR, this many steps with no new best mean rounding has won.
_NEAR, _PATIENCE = 1e-3, 12


class Products(NamedTuple):
    """Aθ, vᵀA and AᵀWA."""

    times: Callable[[Array], Array]
    sums: Callable[[Array], Array]
    gram: Callable[[Array], Array]

    @classmethod
    def of(cls, A: Float[Array, "n q"]) -> "Products":
        return cls(
            lambda theta: A @ theta, lambda v: long_dot(v, A), lambda w: gram(A, w)
        )


class Point(NamedTuple):
    """`Aθ + slack − excess = target`. `dual` is a multiplier over its cost; `spare` is 1 − dual."""

    theta: Float[Array, "q"]
    dual: Float[Array, "n"]
    spare: Float[Array, "n"]
    excess: Float[Array, "n"]
    slack: Float[Array, "n"]


class Margin(NamedTuple):
    """`on` marks rows on the margin, and `inside` those that violate it."""

    theta: Float[Array, "q"]
    dual: Float[Array, "n"]
    on: Bool[Array, "n"]
    inside: Bool[Array, "n"]
    residual: Float[Array, ""]
    n_iter: Int[Array, ""]


class InteriorPoint(NamedTuple):
    """For a classifier, rows of `A` carry their label's sign. A tilt gives the check loss."""

    A: Products
    cost: Float[Array, "n"]
    penalty: Float[Array, "q"]
    target: Float[Array, "n"] | int = 1
    tilt: Float[Array, "n"] | int = 0

    def solve(
        self, start: Float[Array, "q"], tol: Array, max_iter: Array | int
    ) -> Margin:
        """Call it on values that carry no gradient."""
        beyond, half = self.A.times(start) - self.target, jnp.full_like(self.cost, 0.5)
        excess, slack = jnp.maximum(beyond, 0), jnp.maximum(-beyond, 0)
        point = Point(start, half, half, excess + 1, slack + 1)
        never, zero = half < 0, jnp.zeros_like(half[0], jnp.int32)
        unsolved = Margin(start, half, never, never, half[0] * jnp.inf, zero)

        def unfinished(state: tuple[Point, Margin, Array]) -> Array:
            _, best, count = state
            stalled = (count - best.n_iter > _PATIENCE) & (best.residual < _NEAR)
            return (best.residual > tol / _OVERSHOOT) & (count < max_iter) & ~stalled

        def advance(state: tuple[Point, Margin, Array]) -> tuple[Point, Margin, Array]:
            point, best, count = state
            following, on, inside = self._step(point)
            now = Margin(
                point.theta, point.dual, on, inside, self._gap(point), count + 1
            )
            # Far from the solution the gap need not fall, and the latest point is best.
            better = (now.residual < best.residual) | ~(best.residual < _NEAR)
            # A step that overflowed has marked no row's place.
            better &= jnp.isfinite(now.residual + following.theta.sum())
            return following, select(better, now, best), count + 1

        _, best, count = lax.while_loop(unfinished, advance, (point, unsolved, zero))
        return best._replace(n_iter=count)

    def _complementarity(self, point: Point) -> Array:
        products = point.dual * point.excess + point.spare * point.slack
        return long_dot(self.cost, products)

    def imbalance(self, theta: Array, dual: Array) -> Float[Array, "q"]:
        return self.penalty * theta - self.A.sums(self.cost * (dual - self.tilt))

    def _gap(self, point: Point) -> Array:
        """The duality gap or the dual infeasibility, whichever is relatively larger."""
        losses = point.slack + self.tilt * (point.excess - point.slack)
        objective = self.penalty @ point.theta**2 / 2 + long_dot(self.cost, losses)
        imbalance = jnp.abs(self.imbalance(point.theta, point.dual)).max()
        return jnp.maximum(
            self._complementarity(point) / objective,
            imbalance / long_dot(self.cost, point.dual),
        )

    def _step(self, point: Point) -> tuple[Point, Array, Array]:
        """A predictor and a corrector, and where the predictor sends each row."""
        theta, dual, spare, excess, slack = point
        live = self.cost > 0
        row_weight = 1 / (slack / spare + excess / dual)
        matrix = self.A.gram(self.cost * row_weight) + jnp.diag(self.penalty)
        unit, factor = unit_diagonal(matrix)
        lower = damped_cholesky(unit)

        def direction(low: Array, high: Array) -> Point:
            """Newton's step to change dual·excess by `low`, and spare·slack by `high`."""
            wanted = low / dual - high / spare
            rhs = -self.imbalance(theta, dual + row_weight * wanted)
            step = factor * cho_solve((lower, True), factor * rhs)
            change = row_weight * (wanted - self.A.times(step))
            pair = (low - excess * change) / dual, (high + slack * change) / spare
            rows = change, -change, *pair
            return Point(step, *(jnp.where(live, row, 0) for row in rows))

        def along(step: Point, share: float) -> Point:
            pairs = zip(step[1:], point[1:], strict=True)
            fastest = jnp.stack([-change / value for change, value in pairs]).max()
            length = share / jnp.maximum(fastest, share)
            return jax.tree.map(
                lambda value, change: value + length * change, point, step
            )

        guess = direction(-dual * excess, -spare * slack)
        gap = self._complementarity(point)
        target = (self._complementarity(along(guess, 1)) / gap) ** 3 * gap / 2
        step = direction(
            target - dual * excess - guess.dual * guess.excess,
            target - spare * slack - guess.spare * guess.slack,
        )
        # Of each complementary pair, the one that is falling faster goes to zero.
        inside = live & (guess.spare / spare < guess.slack / slack)
        on = live & ~inside & (guess.excess / excess < guess.dual / dual)
        return along(step, _STEP_SHARE), on, inside
