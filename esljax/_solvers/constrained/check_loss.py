"""Minimise Σ above·max(r, 0) + below·max(−r, 0) in the residuals r = y − Aθ, exactly.

This is the simplex method of Barrodale and Roberts (1973). A vertex fits q rows exactly, its
basis. Each step frees the one that descends most steeply, and follows that edge as far as the
loss falls. Further rows that lie on the fit are placed by a symbolic perturbation of y, so
that ties cannot make it cycle.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import lu_factor, lu_solve
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.floats import divide, eps
from ..._numerics.sharding import varying_alike
from ..._numerics.sums import long_dot
from ..solution import Solution
from .first_vertex import near_minimum

# A residual or a slope is zero within this many of its roundings.
_ROUNDINGS = 2
# So is an entry of the tableau within this many. As a pivot, it would make the basis singular.
_LEAST_PIVOT = 30
# Each step sorts the rows. From this many entries, it pays to compile a search for a good start.
_MANY_ENTRIES = 2**12


class Vertex(NamedTuple):
    basis: Int[Array, "q"]
    # The rows that lie on the fit, to within rounding.
    fitted: Bool[Array, "n"]


class _Walk(NamedTuple):
    """`marked` is an earlier basis, and `age` counts the steps under the present `noise`."""

    vertex: Vertex
    following: Int[Array, "q"]
    descent: Float[Array, ""]
    n_steps: Int[Array, ""]
    noise: Float[Array, "n"]
    marked: Int[Array, "q"]
    age: Int[Array, ""]


class CheckLoss(NamedTuple):
    """The last q rows of `A` are the identity. They may cost nothing, and are a basis."""

    A: Float[Array, "n q"]
    y: Float[Array, "n"]
    above: Float[Array, "n"]
    below: Float[Array, "n"]

    def at(self, basis: Int[Array, "q"]) -> Float[Array, "q"]:
        """θ at a vertex. This is also the derivative of the minimum."""
        rows, y = self.A[basis], self.y[basis]
        theta = jnp.linalg.solve(rows, y)
        return theta + jnp.linalg.solve(rows, y - rows @ theta)

    def _pivot(self, basis: Array, noise: Array) -> tuple[Array, Array, Array]:
        """The next basis, the steepest relative descent from this one, and the rows on its fit."""
        A, y, above, below = self
        rounding, factors = _ROUNDINGS * eps(y), lu_factor(A[basis])
        inverse = lu_solve(factors, jnp.eye(len(basis), dtype=y.dtype))
        theta = inverse @ y[basis]
        theta += inverse @ (y[basis] - A[basis] @ theta)
        # How each fitted value moves with that of each row in the basis.
        tableau = A @ inverse
        lengths = jnp.linalg.norm(A, axis=1)
        blur = (
            _LEAST_PIVOT * eps(y) * jnp.outer(lengths, jnp.linalg.norm(inverse, axis=0))
        )
        outside = jnp.ones_like(y, bool).at[basis].set(False)
        tableau = jnp.where(outside[:, None] & (jnp.abs(tableau) > blur), tableau, 0)

        residual, size = y - A @ theta, jnp.abs(y) + lengths * jnp.linalg.norm(theta)
        spread = (
            jnp.sqrt(tableau**2 @ divide(size[basis], size.max()) ** 2) * size.max()
        )
        fitted = ~outside | (jnp.abs(residual) <= rounding * (size + spread))
        residual, perturbed = (
            jnp.where(fitted, 0, residual),
            noise - tableau @ noise[basis],
        )
        side = jnp.where(fitted, perturbed, residual)
        slopes = jnp.where(side > 0, above, -below)

        score = long_dot(slopes, tableau)
        descent = jnp.maximum(score - below[basis], -score - above[basis])
        scale = long_dot(jnp.abs(slopes), jnp.abs(tableau)) + (above + below)[basis]
        descent = jnp.where(descent > rounding * scale, descent, 0)
        leaving = divide(descent, scale).argmax()

        move = jnp.sign(score[leaving]) * tableau[:, leaving]
        crosses = side * jnp.sign(move) > 0
        reach = (
            jnp.where(crosses, divide(residual, move), jnp.inf),
            divide(perturbed, move),
        )
        *_, order = lax.sort(
            (*reach, jnp.arange(len(y), dtype=basis.dtype)), num_keys=2
        )
        rise = jnp.cumsum(jnp.where(crosses, (above + below) * jnp.abs(move), 0)[order])
        needed = jnp.minimum(descent[leaving] - rounding * scale[leaving], rise[-1])
        entering = order[(rise >= needed).argmax()]
        return basis.at[leaving].set(entering), divide(descent, scale).max(), fitted

    def solve(self, max_iter: Array) -> Solution:
        """Its point is the optimal `Vertex`. Call it on values that carry no gradient."""
        n, q = self.A.shape
        noise = jax.random.uniform(
            jax.random.key(0, impl="threefry2x32"), (n,), self.y.dtype
        )
        y, first = self.y, jnp.arange(n - q, n, dtype=jnp.int32)
        if (n - q) * q >= _MANY_ENTRIES:
            residuals, first = near_minimum(*self, noise)
            # Dozens of rows can lie within float32's rounding of y, but not within that of these.
            y = residuals if y.dtype == jnp.float32 else y

        def advance(last: _Walk) -> _Walk:
            basis = last.following
            following, descent, fitted = self._replace(y=y)._pivot(basis, last.noise)
            # Rows at the edge of rounding can still cause a cycle, which another perturbation
            # breaks. Marking a basis at each power of two finds one of any length (Brent, 1980).
            marked = jnp.where(last.age & (last.age - 1), last.marked, basis)
            cycled = (following[:, None] == marked).any(axis=1).all()
            return _Walk(
                Vertex(basis, fitted),
                following,
                descent,
                last.n_steps + 1,
                jnp.where(cycled, jnp.roll(last.noise, 1), last.noise),
                marked,
                jnp.where(cycled, 0, last.age + 1),
            )

        vertex = Vertex(first, self.y > 0)
        one, zero = jnp.ones_like(noise[0]), jnp.int32(0)
        end = lax.while_loop(
            lambda walk: (walk.descent > 0) & (walk.n_steps < max_iter),
            advance,
            varying_alike(_Walk(vertex, first, one, zero - 1, noise, first, zero)),
        )
        return Solution.judged(end.vertex, end.n_steps, end.descent, 0 * one)
