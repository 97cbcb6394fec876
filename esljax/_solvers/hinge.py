"""The hinge problem, by a primal-dual interior point method (Mehrotra, 1992).

    minimise  Σ penalty·θ²/2 + Σ cost·max(0, 1 − Aθ)

Each step solves one system the size of θ. The last iterate says which rows lie on the
margin, and one linear solve on those makes the answer exact and gives its derivatives.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Bool, Float, Int

from .._core.derivatives import implicit
from .._core.linalg import (
    damped_cholesky,
    divide,
    eps,
    gram,
    pseudo_solve,
    rounding_level,
    unit_diagonal,
)
from .._core.tiling import select

# How much of the way to the boundary a step goes.
_STEP_SHARE = 0.99
# Once the gap is below _NEAR, this many steps with no new best mean rounding has won.
_NEAR, _PATIENCE = 1e-3, 12

# θ, and the multipliers of the rows on the margin, each over the root of its cost.
Unknowns = tuple[Float[Array, "q"], Float[Array, "n"]]


class Point(NamedTuple):
    """`Aθ + slack − excess = 1`. `pull` is a multiplier over its cost; `spare` is 1 − pull."""

    theta: Float[Array, "q"]
    pull: Float[Array, "n"]
    spare: Float[Array, "n"]
    excess: Float[Array, "n"]
    slack: Float[Array, "n"]


class Solution(NamedTuple):
    """`on` marks rows on the margin, and `inside` those that violate it."""

    theta: Float[Array, "q"]
    pull: Float[Array, "n"]
    on: Bool[Array, "n"]
    inside: Bool[Array, "n"]
    residual: Float[Array, ""]
    n_iter: Int[Array, ""]


class Hinge(NamedTuple):
    """Rows of `A` carry their label's sign. Those of no cost are zero."""

    A: Float[Array, "n q"]
    cost: Float[Array, "n"]
    penalty: Float[Array, "q"]

    def solve(self, start: Float[Array, "q"], tol: Array, max_iter: Array) -> Solution:
        """Find θ. Call it on values that carry no gradient."""
        margins, half = self.A @ start, jnp.full_like(self.cost, 0.5)
        shortfall = 1 - margins
        point = Point(
            start,
            half,
            half,
            jnp.maximum(-shortfall, 0) + 1,
            jnp.maximum(shortfall, 0) + 1,
        )
        never, zero = half < 0, jnp.zeros_like(half[0], jnp.int32)
        unsolved = Solution(start, half, never, never, half[0] * jnp.inf, zero)

        def unfinished(state: tuple[Point, Solution, Array]) -> Array:
            _, best, count = state
            stalled = (count - best.n_iter > _PATIENCE) & (best.residual < _NEAR)
            # Going well past `tol` makes the rows' places clear.
            return (best.residual > tol / 100) & (count < max_iter) & ~stalled

        def advance(
            state: tuple[Point, Solution, Array],
        ) -> tuple[Point, Solution, Array]:
            point, best, count = state
            following, on, inside = self._step(point)
            now = Solution(
                point.theta, point.pull, on, inside, self._gap(point), count + 1
            )
            # Far from the solution the gap need not fall, and the latest point is best.
            better = (now.residual < best.residual) | ~(best.residual < _NEAR)
            better &= jnp.isfinite(now.residual)
            return following, select(better, now, best), count + 1

        _, best, count = lax.while_loop(unfinished, advance, (point, unsolved, zero))
        # Among many ties, the last and worst conditioned step can misplace a row.
        touching = jnp.abs(self._shortfall(best.theta)) < 30 * eps(half)
        on = best.on | (touching & (self.cost > 0) & ~best.inside)
        return self._polished(best._replace(on=on, n_iter=count))

    def _shortfall(self, theta: Float[Array, "q"]) -> Float[Array, "n"]:
        """How far each row is inside the margin, relative to the terms of its score."""
        shortfall = (1 - self.A @ theta) / (1 + jnp.abs(self.A) @ jnp.abs(theta))
        return jnp.where(self.cost > 0, shortfall, 0)

    def _complementarity(self, point: Point) -> Array:
        return self.cost @ (point.pull * point.excess + point.spare * point.slack)

    def _imbalance(self, theta: Array, pull: Array) -> Float[Array, "q"]:
        return self.penalty * theta - (self.cost * pull) @ self.A

    def _gap(self, point: Point) -> Array:
        """The duality gap or the dual infeasibility, whichever is relatively larger."""
        objective = self.penalty @ point.theta**2 / 2 + self.cost @ point.slack
        imbalance = jnp.abs(self._imbalance(point.theta, point.pull)).max()
        return jnp.maximum(
            self._complementarity(point) / objective,
            imbalance / (self.cost @ point.pull),
        )

    def _step(self, point: Point) -> tuple[Point, Array, Array]:
        """A predictor and a corrector, and where the predictor sends each row."""
        theta, pull, spare, excess, slack = point
        live = self.cost > 0
        stiffness = 1 / (slack / spare + excess / pull)
        matrix = gram(self.A, self.cost * stiffness) + jnp.diag(self.penalty)
        unit, factor = unit_diagonal(matrix)
        lower = damped_cholesky(unit)

        def direction(low: Array, high: Array) -> Point:
            """Newton's step to change pull·excess by `low`, and spare·slack by `high`."""
            push = low / pull - high / spare
            rhs = -self._imbalance(theta, pull + stiffness * push)
            step = factor * cho_solve((lower, True), factor * rhs)
            change = stiffness * (push - self.A @ step)
            rows = (
                change,
                -change,
                (low - excess * change) / pull,
                (high + slack * change) / spare,
            )
            return Point(step, *(jnp.where(live, row, 0) for row in rows))

        def along(step: Point, share: float) -> Point:
            pairs = zip(step[1:], point[1:], strict=True)
            fastest = jnp.stack([-change / value for change, value in pairs]).max()
            length = share / jnp.maximum(fastest, share)
            return jax.tree.map(
                lambda value, change: value + length * change, point, step
            )

        guess = direction(-pull * excess, -spare * slack)
        gap = self._complementarity(point)
        target = (self._complementarity(along(guess, 1)) / gap) ** 3 * gap / 2
        step = direction(
            target - pull * excess - guess.pull * guess.excess,
            target - spare * slack - guess.spare * guess.slack,
        )
        # Of each complementary pair, the one that is falling faster goes to zero.
        inside = live & (guess.spare / spare < guess.slack / slack)
        on = live & ~inside & (guess.excess / excess < guess.pull / pull)
        return along(step, _STEP_SHARE), on, inside

    def _polished(self, found: Solution) -> Solution:
        """Solve exactly for the rows' places, and keep that if it is more nearly optimal."""
        root = jnp.where(found.on, jnp.sqrt(self.cost), 0)
        inverse = self._inverse(found.on)
        unknowns = found.theta, root * found.pull
        for _ in range(2):
            step = inverse(self._equations(found, root, unknowns))
            unknowns = jax.tree.map(jnp.subtract, unknowns, step)
        theta, multipliers = unknowns
        pull = jnp.where(found.on, divide(multipliers, root), found.inside)
        pull = jnp.clip(pull, 0, 1)
        shortfall = self._shortfall(theta)
        misplaced = jnp.where(found.inside, -shortfall, shortfall)
        misplaced = jnp.where(found.on, jnp.abs(shortfall), misplaced)
        residual = jnp.maximum(
            misplaced.max(),
            jnp.abs(self._imbalance(theta, pull)).max() / (self.cost @ pull),
        )
        exact = found._replace(theta=theta, pull=pull, residual=residual)
        return select(
            residual < jnp.maximum(found.residual, 30 * eps(root)), exact, found
        )

    def _equations(self, found: Solution, root: Array, unknowns: Unknowns) -> Unknowns:
        """What is zero at the solution, if every row keeps its place."""
        theta, multipliers = unknowns
        force = jnp.where(found.inside, self.cost, root * multipliers)
        return self.penalty * theta - force @ self.A, root * (1 - self.A @ theta)

    def _inverse(self, on: Bool[Array, "n"]) -> Callable[[Unknowns], Unknowns]:
        """The pseudo-inverse Jacobian of `_equations`: rows on the margin may be dependent."""
        n, q = self.A.shape
        rows = jnp.where(on, jnp.sqrt(self.cost), 0)[:, None] * self.A
        U, values, Vt = jnp.linalg.svd(
            jnp.pad(rows, ((0, max(q - n, 0)), (0, 0))), full_matrices=False
        )
        U, free = U[:n], values <= 4 * rounding_level(values) * values[0]
        gains = jnp.where(free, 0, divide(1, values))
        curvature = (Vt * self.penalty) @ Vt.T

        def inverse(rhs: Unknowns) -> Unknowns:
            force, offset = rhs
            theta = -(gains * (jnp.where(on, offset, 0) @ U)) @ Vt
            theta += (
                pseudo_solve(curvature, free, Vt @ (force - self.penalty * theta)) @ Vt
            )
            multipliers = U @ (gains * (Vt @ (self.penalty * theta - force)))
            return theta, jnp.where(on, multipliers, 0)

        return inverse

    def minimum(
        self, start: Float[Array, "q"], tol: Array, max_iter: Array
    ) -> Solution:
        """The solution, whose θ has derivatives. The last column is the intercept's.

        With more columns than rows, the others must share one penalty: θ then lies in
        the span of the rows, and is found there.
        """
        frozen, start, tol, max_iter = lax.stop_gradient((self, start, tol, max_iter))
        n, q = self.A.shape
        basis = jnp.linalg.qr(frozen.A[:, :-1].T)[0] if q - 1 > n else None

        def reduce(values: Array) -> Array:
            if basis is None:
                return values
            return jnp.concatenate(
                [values[..., :-1] @ basis, values[..., -1:]], axis=-1
            )

        def expand(values: Array) -> Array:
            return (
                values if basis is None else jnp.append(basis @ values[:-1], values[-1])
            )

        small = Hinge(reduce(frozen.A), frozen.cost, frozen.penalty[-min(q, n + 1) :])
        found = small.solve(reduce(start), tol, max_iter)

        def inverse(rhs: Unknowns) -> Unknowns:
            force, offset = rhs
            theta, multipliers = small._inverse(found.on)((reduce(force), offset))
            unspanned = divide(force - expand(reduce(force)), frozen.penalty)
            return expand(theta) + unspanned, multipliers

        root = jnp.where(found.on, jnp.sqrt(frozen.cost), 0)
        theta, _ = implicit(
            (expand(found.theta), root * found.pull),
            lambda unknowns: self._equations(found, root, unknowns),
            inverse,
        )
        return found._replace(theta=theta)
