"""The equations of weighted ridge regression (ESL 3.4.1), and so of least squares."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._contract.data import Data
from ..._contract.linear import Coefficients
from ..._numerics.centering import Centered, centered, root_mean_square
from ..._numerics.derivatives import implicit, linear_solve
from ..._numerics.floats import diagonal_of, eps, safe_sqrt
from ..._numerics.leverage import complement
from ..._numerics.sums import long_dot
from ..._objective.design import Design

# A solution is accepted within this many times √eps of the normal equations.
_SOLVED = 10

# (a, b): b holds the scaled coefficients, and a is None unless the problem is wide.
Unknowns = tuple[Any, Float[Array, "p t"]]
Inverse = Callable[[Unknowns], Unknowns]


class Estimate(NamedTuple):
    """A fit, with one axis of responses, and the trace of its hat matrix."""

    coefficients: Coefficients
    df: Float[Array, "*t"]


class RidgeProblem(NamedTuple):
    """Minimise ‖y − Ab‖² + λ·Σ penalty·b², with rows scaled by their root share.

    A tall problem is the normal equations in b. A wide one adds the multipliers
    a = residual / λ, which stay finite as λ → 0 and need only an n×n system:

        λa + Ab = y,    Aᵀa = penalty·b.
    """

    A: Float[Array, "n p"]
    y: Float[Array, "n t"]
    penalty: Float[Array, "p"]
    root_penalty: Float[Array, "p"]
    intercept_direction: Float[Array, "n"]
    live: Bool[Array, "n"]
    design: Design
    response: Centered

    @classmethod
    def of(
        cls,
        data: Data,
        factor: Float[Array, "p"],
        fit_intercept: bool,
        standardize: bool,
    ) -> "RidgeProblem":
        design = Design.of(data, fit_intercept, standardize)
        root, unit = safe_sqrt(data.share), design.penalty_unit
        response = centered(data.y.reshape(len(root), -1), data.share, fit_intercept)
        return cls(
            A=design.weighted,
            y=root[:, None] * response.values,
            penalty=factor * unit**2,
            root_penalty=lax.stop_gradient(jnp.sqrt(factor) * unit),
            intercept_direction=root * fit_intercept,
            live=data.live,
            design=design,
            response=response,
        )

    @property
    def wide(self) -> bool:
        return self.A.shape[1] > self.A.shape[0]

    @property
    def most_rank(self) -> Int[Array, ""]:
        """The rank of `A` if its live rows were independent."""
        return self.live.sum(dtype=jnp.int32) - self.intercept_direction.any()

    def is_solved(self, lam: Array, b: Float[Array, "p"], y: Array) -> Bool[Array, ""]:
        """Whether b meets the normal equations for one response, to a few digits."""
        shrinkage = jnp.where(b == 0, 0, lam * self.penalty * b)
        gradient = long_dot(self.A @ b - y, self.A) + shrinkage
        size = root_mean_square(y, jnp.ones_like(y)) + jnp.abs(b).max()
        return jnp.abs(gradient).max() <= _SOLVED * eps(b) ** 0.5 * size

    @property
    def dual_scale(self) -> Float[Array, ""]:
        """A typical eigenvalue of the dual system, not led by its n freest columns."""
        n, penalty = len(self.A), lax.stop_gradient(self.penalty)
        least = jnp.sort(penalty)[n]
        least = jnp.where(least > 0, least, jnp.where(penalty.any(), penalty.mean(), 1))
        return (1 / jnp.maximum(penalty, least)).sum() / n

    def unreachable(self, a: Float[Array, "n t"]) -> Float[Array, "n t"]:
        """The part of `a` along the intercept or in rows of no weight.

        It is zero at the solution, so the equations may hold it there with any weight.
        Left to a tiny λ, it would make the system singular.
        """
        along = self.intercept_direction
        return jnp.outer(along, along @ a) + jnp.where(self.live[:, None], 0, a)

    def equations(self, lam: Array, unknowns: Unknowns, y: Any) -> Unknowns:
        """What is zero at the solution for response `y`."""
        a, b = unknowns
        shrinkage = self.penalty[:, None] * b
        if not self.wide:
            return None, long_dot(self.A.T, self.A @ b - y) + lam * shrinkage
        held = lam * a + self.dual_scale * self.unreachable(a)
        return held + self.A @ b - y, self.A.T @ a - shrinkage

    def attainable(
        self,
        lam: Array,
        rank: Array,
        b: Float[Array, "p t"],
        solve: Callable[[Array], Array],
    ) -> Float[Array, "n t"]:
        """The response for a wide problem's `equations`, of which b is the fit.

        With no penalty, they hold only for a response that can be met exactly. Dependent rows
        rule that out, so the fitted values stand in. `solve` inverts AᵀA as far as it can.
        """
        A, y = self.A, self.y
        b = implicit(b, lambda b: A.T @ (A @ b - y), solve)
        return jnp.where((lam == 0) & (rank < self.most_rank), A @ b, y)

    def refined(self, lam: Array, inverse: Inverse) -> Inverse:
        """`inverse` for a wide problem, followed by a step of iterative refinement."""

        def solve(rhs: Unknowns) -> Unknowns:
            a, b = inverse(rhs)
            top, bottom = self.equations(lam, (a, b), rhs[0])
            da, db = inverse((top, bottom - rhs[1]))
            return a - da, b - db

        return solve

    def leverage(self, lam: Float[Array, ""], inverse: Inverse) -> Float[Array, "n"]:
        """The diagonal of the hat matrix without the intercept, differentiably."""
        return (self.A * self._solved_rows(lam, inverse)).sum(axis=1)

    def _solved_rows(self, lam: Array, inverse: Inverse) -> Float[Array, "n p"]:
        A = self.A
        if self.wide:
            rhs = jnp.eye(len(A), dtype=A.dtype), jnp.zeros_like(A.T)
            _, b = linear_solve(lambda x: self.equations(lam, x, 0), rhs, inverse)
        else:
            matrix = long_dot(A.T, A) + jnp.diag(lam * self.penalty)
            _, b = linear_solve(lambda x: (None, matrix @ x[1]), (None, A.T), inverse)
        return b.T

    def unexplained(self, lam: Float[Array, ""], inverse: Inverse) -> Float[Array, "n"]:
        """One minus the leverage, with the intercept's. A wide fit's nears zero with λ."""
        if not self.wide:
            both = self.A, self._solved_rows(lam, inverse)
            rows, solved = (
                jnp.column_stack([x, self.intercept_direction]) for x in both
            )
            return complement(rows, solved, jnp.pad(lam * self.penalty, (0, 1)))
        identity = jnp.eye(len(self.A), dtype=self.A.dtype)
        rhs = identity - self.unreachable(identity), jnp.zeros_like(self.A.T)
        a, _ = linear_solve(lambda x: self.equations(lam, x, 0), rhs, inverse)
        return lam * diagonal_of(a)

    def estimate(self, b: Float[Array, "p t"], df: Array) -> Estimate:
        _, _, center, remainder = self.response
        return Estimate(self.design.in_user_units(b, remainder, center), df)
