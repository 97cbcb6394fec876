"""The exact solution of the hinge problem, and its derivatives.

    minimise  Σ penalty·θ²/2 + Σ cost·max(0, 1 − Aθ)

The last iterate of an interior point method suggests which rows lie on the margin, and an
active set method corrects it where rounding misled. A linear solve on those rows makes the
answer exact and gives its derivatives.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..._numerics.branches import only_if, select
from ..._numerics.centering import root_mean_square
from ..._numerics.derivatives import implicit
from ..._numerics.floats import divide, eps, take_rows
from ..._numerics.linalg import (
    arbitrary_vector,
    graded_basis,
    pseudo_solve,
    rounding_level,
    svd,
    unspanned,
)
from ..._numerics.sums import long_dot
from .interior_point import InteriorPoint, Margin, Products

# A row within this many roundings of the margin may count as on either side of it.
_ROUNDINGS = 8
# Where the best plane is flat, θ is rounding error, which must not be resolved further.
_LEAST_TERM = 0.05
# So large a share of the rows is not within `tol` of the margin by chance.
_CROWD = 0.01
# Rounding may move a score by this share of its size.
_MOST_DRIFT = 5e-3
# Ties apart, no more rows lie on the margin than there are columns. Among many rows, picking out
# those few saves most of an SVD.
_ROWS_PER_COLUMN, _MANY_ROWS = 2, 2**11

# θ, and the multipliers of the rows on the margin, each over the root of its cost.
Unknowns = tuple[Float[Array, "q"], Float[Array, "n"]]


def slopes_of(theta: Float[Array, "q"]) -> Float[Array, "q"]:
    """With zero for the intercept. Leaving out its column would copy all the others."""
    return theta.at[-1].set(0)


def _doubted(
    found: Margin, scores: Float[Array, "n"], expected: Float[Array, "n"]
) -> Margin:
    """Not converged, if two ways to find the scores disagree."""
    drift = (jnp.abs(scores - expected) / (1 + jnp.abs(expected))).max()
    return found._replace(
        residual=jnp.maximum(found.residual, drift * (drift > _MOST_DRIFT))
    )


class Hinge(NamedTuple):
    """Rows of `A` carry their label's sign. Those of no cost are zero."""

    A: Float[Array, "n q"]
    cost: Float[Array, "n"]
    penalty: Float[Array, "q"]

    @property
    def _interior(self) -> InteriorPoint:
        return InteriorPoint(Products.of(self.A), self.cost, self.penalty)

    def solve(self, start: Float[Array, "q"], tol: Array, max_iter: Array) -> Margin:
        """Find θ. Call it on values that carry no gradient."""
        return self._settled(self._interior.solve(start, tol, max_iter), tol, max_iter)

    def _shortfall(self, theta: Float[Array, "q"]) -> Float[Array, "n"]:
        """1 − Aθ. Beside a rare class the intercept nearly cancels the 1, so it goes first."""
        return (1 - self.A[:, -1] * theta[-1]) - self.A @ slopes_of(theta)

    def _depths(self, theta: Array, on: Bool[Array, "n"]) -> tuple[Array, Array]:
        """The shortfalls without the intercept's rounding, and the size of their terms."""
        signs, shortfall = self.A[:, -1], self._shortfall(theta)
        level = jnp.abs(theta[-1])
        shift = divide(long_dot(signs * shortfall, on), on.sum())
        shift = jnp.clip(shift, -eps(theta) * level, eps(theta) * level)
        terms = jnp.abs(self.A) @ jnp.abs(slopes_of(theta))
        size = jnp.abs(1 - signs * theta[-1]) + terms + _LEAST_TERM
        return jnp.where(self.cost > 0, shortfall - signs * shift, 0), size

    def _settled(self, found: Margin, tol: Array, max_iter: Array) -> Margin:
        """Exchange rows until each is in its place. If that fails, keep the interior θ."""
        State = tuple[Margin, Margin, Array, Array]

        def advance(state: State) -> State:
            places, best, _, count = state
            solved, following, optimal = self._exchange(places)
            better = optimal | (solved.residual < best.residual)
            return following, select(better, solved, best), optimal, count + 1

        # Rounding scatters the places of a whole class that lies on a flat plane's margin.
        live = self.cost > 0
        near = live & (jnp.abs(self._shortfall(found.theta)) < tol)
        crowd = (near & ~found.on).sum() > len(found.theta) + _CROWD * live.sum()
        on = found.on | (near & crowd)
        inside = found.inside & ~on
        dual, far = jnp.where(on, found.dual, inside), found.residual + jnp.inf
        start = found._replace(dual=dual, on=on, inside=inside, residual=far)
        zero = jnp.zeros_like(found.n_iter)
        _, best, _, count = lax.while_loop(
            lambda state: ~state[2] & (state[3] < max_iter),
            advance,
            (start, start, zero != 0, zero),
        )
        theta = jnp.where(best.residual <= tol, best.theta, found.theta)
        # A flat plane has a whole class on its margin, though a few rows suffice to hold it.
        shortfall, size = self._depths(theta, best.on)
        touching = live & (jnp.abs(shortfall) < 4 * _ROUNDINGS * eps(theta) * size)
        on = best.on | (touching & ((touching & ~best.on).sum() > len(theta)))
        return best._replace(
            theta=theta,
            on=on,
            inside=best.inside & ~on,
            n_iter=jnp.maximum(found.n_iter, count),
        )

    def _exchange(self, places: Margin) -> tuple[Margin, Margin, Bool[Array, ""]]:
        """A step of the dual active set method: one row joins the margin, or leaves it.

        Gives the solution for these places, the next places, and whether these are optimal.
        """
        on, inside, live = places.on, places.inside, self.cost > 0
        theta, target, moved = self._on_margin(places)
        (shortfall, size), rounding = self._depths(theta, on), _ROUNDINGS * eps(theta)
        misplaced = jnp.where(inside, -shortfall, shortfall)
        misplaced = jnp.where(on, jnp.abs(shortfall), misplaced) / size
        dual = jnp.clip(target, 0, 1)
        imbalance = self._interior.imbalance(theta, dual) / long_dot(self.cost, dual)
        residual = jnp.maximum(misplaced.max(), jnp.abs(imbalance).max())

        # Multipliers move toward their target until one meets a bound. If the rows cannot
        # all be on the margin, they move on along the shortfalls, which leaves θ alone.
        feasible = (dual == target).all()
        crowded = (on & (misplaced > rounding)).any()
        origin = jnp.where(feasible, dual, places.dual)
        change = jnp.where(feasible, shortfall, target - places.dual) * on
        reach = jnp.where(change != 0, divide((change > 0) - origin, change), jnp.inf)
        blocked = ~feasible | crowded
        dual_next = jnp.where(blocked, origin + reach.min() * change, dual)
        leaves = blocked & on & (reach <= reach.min())
        # A lone row that is not needed for balance does not fix the intercept.
        negligible = rounding * long_dot(self.cost, dual)
        idle = self.cost * jnp.minimum(dual, 1 - dual) <= negligible
        leaves |= on & idle & (on.sum() == 1)

        # With no row on the margin, the next must be one that can restore the balance.
        unbalanced = ~on.any() & (jnp.abs(imbalance[-1]) > rounding)
        restores = (self.A[:, -1] * imbalance[-1] < 0) == inside
        need = jnp.where(live & ~on & (restores | ~unbalanced), misplaced, -jnp.inf)
        joins = jnp.arange(len(on)) == need.argmax()
        joins &= ~leaves.any() & (unbalanced | (need.max() > rounding))
        inside = jnp.where(leaves, dual_next > 0.5, inside & ~joins)
        on = (on & ~leaves) | joins
        following = places._replace(
            theta=theta,
            dual=jnp.where(on, jnp.clip(dual_next, 0, 1), inside),
            on=on,
            inside=inside,
        )
        solved = places._replace(theta=theta, dual=dual, residual=residual)
        solved = _doubted(solved, self.A @ moved, self.A @ theta)
        return solved, following, ~(leaves | joins).any()

    def _on_margin(self, places: Margin) -> tuple[Array, Array, Array]:
        """θ and each row's `dual`, if every row keeps its place, and θ as rounding could move it.

        A column in huge units has a penalty below rounding. Unless rows on the margin hold its
        slope, any value looks optimal. A second solution, from no slopes, shows that.
        """
        root = jnp.where(places.on, jnp.sqrt(self.cost), 0)
        inverse = self._inverse(places.on)

        def solution(start: Array, error: Array) -> Unknowns:
            def refine(_: Array, unknowns: Unknowns) -> Unknowns:
                gradient, offset = self._equations(places, root, unknowns)
                step = inverse((gradient + error, offset))
                return jax.tree.map(jnp.subtract, unknowns, step)

            return lax.fori_loop(0, 3, refine, (start, root * places.dual))

        # The mean rounding error is a quarter of eps.
        rounding = eps(root) / 4 * jnp.linalg.norm(self.cost * places.dual)
        error = rounding * arbitrary_vector(places.theta)
        (theta, moved), (multipliers, _) = jax.vmap(solution)(
            jnp.stack([places.theta, places.theta - slopes_of(places.theta)]),
            jnp.stack([0 * error, error]),
        )
        dual = jnp.where(places.on, divide(multipliers, root), places.inside)
        return theta, dual, moved

    def _equations(self, found: Margin, root: Array, unknowns: Unknowns) -> Unknowns:
        """What is zero at the solution, if every row keeps its place."""
        theta, multipliers = unknowns
        weights = jnp.where(found.inside, self.cost, root * multipliers)
        gradient = self.penalty * theta - long_dot(weights, self.A)
        return gradient, root * self._shortfall(theta)

    def _margin_svd(self, on: Bool[Array, "n"]) -> tuple[Array, Array, Array]:
        """Of the rows on the margin, each times the root of its cost, and zeros for the rest."""
        n, q = self.A.shape
        root, room = jnp.where(on, jnp.sqrt(self.cost), 0), _ROWS_PER_COLUMN * q

        def of_all_rows() -> tuple[Array, Array, Array]:
            rows = jnp.pad(root[:, None] * self.A, ((0, max(q - n, 0)), (0, 0)))
            U, values, Vt = svd(rows)
            return U[:n], values, Vt

        if n < max(4 * room, _MANY_ROWS):
            return of_all_rows()
        (chosen,) = jnp.nonzero(on, size=room, fill_value=n)
        few_roots, few_rows = take_rows((root, self.A), chosen)
        few, values, Vt = svd(few_roots[:, None] * few_rows)
        U = jnp.zeros_like(self.A).at[chosen].set(few, mode="drop")
        return only_if(on.sum() > room, of_all_rows, (U, values, Vt))

    def _inverse(self, on: Bool[Array, "n"]) -> Callable[[Unknowns], Unknowns]:
        """The pseudo-inverse Jacobian of `_equations`: rows on the margin may be dependent."""
        U, values, Vt = self._margin_svd(on)
        free = values <= 4 * rounding_level(values) * values[0]
        gains = jnp.where(free, 0, divide(1, values))
        curvature = (Vt * self.penalty) @ Vt.T

        def inverse(rhs: Unknowns) -> Unknowns:
            gradient, offset = rhs
            theta = -(gains * long_dot(jnp.where(on, offset, 0), U)) @ Vt
            left = Vt @ (gradient - self.penalty * theta)
            theta += pseudo_solve(curvature, free, left) @ Vt
            multipliers = U @ (gains * (Vt @ (self.penalty * theta - gradient)))
            return theta, jnp.where(on, multipliers, 0)

        return inverse

    def minimum(self, start: Float[Array, "q"], tol: Array, max_iter: Array) -> Margin:
        """The solution, whose θ has derivatives. The last column is the intercept's.

        With more columns than rows, the others must share one penalty: θ then lies in
        the span of the rows, and is found there.
        """
        frozen, start, tol, max_iter = lax.stop_gradient((self, start, tol, max_iter))
        if self.A.shape[1] - 1 > len(self.A):
            found, inverse = frozen._in_row_space(start, tol, max_iter)
        else:
            found = frozen.solve(start, tol, max_iter)

            def inverse(rhs: Unknowns) -> Unknowns:
                return frozen._inverse(found.on)(rhs)

        root = jnp.where(found.on, jnp.sqrt(frozen.cost), 0)
        theta, _ = implicit(
            (found.theta, root * found.dual),
            lambda unknowns: self._equations(found, root, unknowns),
            inverse,
        )
        return found._replace(theta=theta)

    def _in_row_space(
        self, start: Float[Array, "q"], tol: Array, max_iter: Array
    ) -> tuple[Margin, Callable[[Unknowns], Unknowns]]:
        """`solve` and `_inverse`, along axes that span the rows and give them one size."""
        rows = self.A[:, :-1]
        basis = graded_basis(rows.T, jnp.abs(rows).max(axis=0))
        share = divide(self.cost, self.cost.sum())
        sizes = jnp.append(jnp.maximum(root_mean_square(rows @ basis, share), 1), 1)

        def rotate(values: Array) -> Array:
            return jnp.concatenate([values[..., :-1] @ basis, values[..., -1:]], -1)

        def expand(theta: Array) -> Array:
            return jnp.append(basis @ (theta / sizes)[:-1], theta[-1])

        penalty = self.penalty[-len(sizes) :] / sizes**2
        small = Hinge(rotate(self.A) / sizes, self.cost, penalty)
        found = small.solve(rotate(start) * sizes, tol, max_iter)

        def inverse(rhs: Unknowns) -> Unknowns:
            gradient, offset = rhs
            reduced = rotate(gradient) / sizes, offset
            theta, multipliers = small._inverse(found.on)(reduced)
            outside = jnp.append(unspanned(basis, gradient[:-1]), 0)
            return expand(theta) + divide(outside, self.penalty), multipliers

        # Among huge columns that depend on each other, the rotation can lose the small ones.
        theta = expand(found.theta)
        found = _doubted(found, self.A @ theta, small.A @ found.theta)
        return found._replace(theta=theta), inverse
