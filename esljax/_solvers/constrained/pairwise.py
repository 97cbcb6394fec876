"""The dual of the hinge problem, by sequential minimal optimisation (Platt, 1998).

    minimise  aᵀKa/2 − signs·a,  with Σa = 0 and each signs·a between 0 and its cost

Each step moves the pair of multipliers that promises the largest fall (Fan, Chen and Lin, 2005).
The derivatives come from the linear system that keeps the rows on the margin there.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.derivatives import implicit, with_derivative_of
from ..._numerics.floats import diagonal_of, divide, eps, finite
from ..._numerics.jax_versions import times_column
from ..._numerics.linalg import pseudo_solve
from ..._numerics.sharding import varying_alike

# Steps go in runs of this many, so that a GPU seldom waits for the host.
_RUN = 64
# Updates gather rounding, so the scores are formed anew after this many runs.
_MOST_RUNS = 64
# Within `tol`, rounding has won once so many such rounds have left this share of the violation.
_MOST_STALLS, _PROGRESS = 6, 0.9
# Going this many times past `tol` makes the rows' places clear.
_OVERSHOOT = 1000
# A multiplier within this many roundings of its bound is on it.
_ROUNDINGS = 8


class Multipliers(NamedTuple):
    """`residual` is the most by which a row is on the wrong side of the margin."""

    dual: Float[Array, "n"]
    intercept: Float[Array, ""]
    residual: Float[Array, ""]
    n_iter: Int[Array, ""]


class _State(NamedTuple):
    dual: Float[Array, "n"]
    # The intercept that would put each row on its margin, less any constant.
    touching: Float[Array, "n"]
    n_iter: Int[Array, ""]


def _first_largest(values: Float[Array, "n"]) -> Int[Array, ""]:
    """An argmax, as two plain reductions, which run on a CPU's vectors."""
    places = jnp.arange(len(values), dtype=jnp.float32)
    return jnp.where(values == values.max(), places, places[-1]).min().astype(jnp.int32)


def score_rounding(
    dual: Float[Array, "n"], diagonal: Float[Array, "n"]
) -> Float[Array, ""]:
    """That of a row's distance from the margin, for a kernel with this diagonal."""
    return eps(dual) * (1 + jnp.linalg.norm(dual * diagonal))


class DualHinge(NamedTuple):
    K: Float[Array, "n n"]
    signs: Float[Array, "n"]
    cost: Float[Array, "n"]

    def _room(self, dual: Array) -> tuple[Array, Array]:
        """How far each multiplier can rise, and fall."""
        bound = self.signs * self.cost
        return jnp.maximum(bound, 0) - dual, dual - jnp.minimum(bound, 0)

    def _ends(self, dual: Array, touching: Array) -> tuple[Array, Array]:
        """Each row's lower bound on the intercept, and its upper one."""
        rise, fall = self._room(dual)
        return jnp.where(rise > 0, touching, -jnp.inf), jnp.where(
            fall > 0, touching, jnp.inf
        )

    def _violation(self, state: _State) -> Float[Array, ""]:
        low, high = self._ends(state.dual, state.touching)
        return jnp.maximum(low.max() - high.min(), 0)

    def _step(self, diagonal: Array, state: _State) -> _State:
        dual, touching, n_iter = state
        low, high = self._ends(dual, touching)
        i = _first_largest(low)
        gaps = jnp.maximum(low[i] - high, 0)
        sizes = diagonal[i] + diagonal
        curvatures = jnp.maximum(sizes - 2 * self.K[i], eps(dual) * sizes)
        j = _first_largest(divide(gaps**2, curvatures))
        rise, fall = self._room(dual)
        length = jnp.where(curvatures[j] > 0, divide(gaps[j], curvatures[j]), jnp.inf)
        length = jnp.where(
            gaps[j] > 0, jnp.minimum(length, jnp.minimum(rise[i], fall[j])), 0
        )
        places, bound = jnp.arange(len(dual)), self.signs * self.cost
        raised = jnp.where(length == rise[i], jnp.maximum(bound, 0), dual + length)
        lowered = jnp.where(length == fall[j], jnp.minimum(bound, 0), dual - length)
        moved = jnp.where(places == i, raised, jnp.where(places == j, lowered, dual))
        # The scores follow the changes as they were rounded.
        up, down = (moved[k] - dual[k] for k in (i, j))
        return _State(moved, touching - (up * self.K[i] + down * self.K[j]), n_iter + 1)

    def solve(self, tol: Array, max_iter: Array) -> Multipliers:
        """Call it on values that carry no gradient."""
        diagonal = diagonal_of(self.K)

        def unfinished(state: _State) -> Array:
            rounding = score_rounding(state.dual, diagonal)
            return self._violation(state) > jnp.maximum(tol / _OVERSHOOT, rounding)

        def run(state: _State) -> _State:
            # Measured from the intercept, the rows near the margin keep all their digits.
            low, _ = self._ends(state.dual, state.touching)
            state = state._replace(touching=state.touching - finite(low.max()))
            return lax.fori_loop(
                0, _RUN, lambda _, now: self._step(diagonal, now), state
            )

        def runs(both: tuple[_State, Array]) -> tuple[_State, Array]:
            state, stalls = both
            limit = jnp.minimum(state.n_iter + _RUN * _MOST_RUNS, max_iter)
            last = lax.while_loop(
                lambda now: unfinished(now) & (now.n_iter < limit), run, state
            )
            fresh = last._replace(touching=self.signs - times_column(self.K, last.dual))
            before, after = self._violation(state), self._violation(fresh)
            stalled = ~unfinished(last) | (
                (after <= tol) & (after > _PROGRESS * before)
            )
            return fresh, stalls + stalled

        start = (
            _State(jnp.zeros_like(self.cost), self.signs, jnp.int32(0)),
            jnp.int32(0),
        )
        last, _ = lax.while_loop(
            lambda s: (
                unfinished(s[0]) & (s[0].n_iter < max_iter) & (s[1] < _MOST_STALLS)
            ),
            runs,
            varying_alike((start, self, tol, max_iter))[0],
        )
        intercept = self._middle(last.dual, last.touching)
        return Multipliers(last.dual, intercept, self._violation(last), last.n_iter)

    def _middle(self, dual: Array, touching: Array) -> Float[Array, ""]:
        """With no row on the margin a range of intercepts is optimal; take its middle."""
        on, inside = self.places(dual)
        below = on | ((self.signs > 0) != inside)
        lower, upper = (self.cost > 0) & below, (self.cost > 0) & (on | ~below)
        low = touching[jnp.where(lower, touching, -jnp.inf).argmax()]
        high = touching[jnp.where(upper, touching, jnp.inf).argmin()]
        return (low + high) / 2

    def places(self, dual: Array) -> tuple[Bool[Array, "n"], Bool[Array, "n"]]:
        """The rows on the margin, and those inside it."""
        size = jnp.abs(dual)
        rounding = _ROUNDINGS * eps(dual) * size.max()
        inside = (size > 0) & (size >= self.cost - rounding)
        return (size > rounding) & ~inside, inside

    def minimum(self, tol: Array, max_iter: Array) -> Multipliers:
        """The solution, with derivatives."""
        frozen, tol, max_iter = lax.stop_gradient((self, tol, max_iter))
        found = frozen.solve(tol, max_iter)
        dual, intercept = with_derivative_of(_moving, found[:2], self, *found[:2])
        return found._replace(dual=dual, intercept=intercept)


def _moving(problem: DualHinge, dual: Array, intercept: Array) -> tuple[Array, Array]:
    """The multipliers and the intercept, if every row keeps its place."""
    frozen, dual, intercept = lax.stop_gradient((problem, dual, intercept))
    on, inside = frozen.places(dual)
    held = jnp.where(inside, problem.signs * problem.cost, 0)

    def whole(free: Array) -> Array:
        return jnp.where(on, free, held)

    def equations(unknowns: tuple[Array, Array]) -> tuple[Array, Array]:
        free, level = unknowns
        misses = problem.K @ whole(free) + level - problem.signs
        return jnp.where(on, misses, free), jnp.where(
            on.any(), whole(free).sum(), level
        )

    def inverse(rhs: tuple[Array, Array]) -> tuple[Array, Array]:
        misses, total = rhs
        # Adding a constant to K changes no solution, and makes it regular along the intercept.
        shift = diagonal_of(frozen.K).max()
        sides = jnp.stack([misses + shift * total, jnp.ones_like(misses)])
        first, second = jax.vmap(lambda side: pseudo_solve(frozen.K + shift, on, side))(
            sides
        )
        level = divide(first.sum() - total, second.sum())
        return jnp.where(on, first - level * second, misses), jnp.where(
            on.any(), level, total
        )

    start = jnp.where(on, dual, 0), jnp.where(on.any(), intercept, 0)
    free, level = implicit(start, equations, inverse)
    middle = frozen._middle(dual, problem.signs - problem.K @ whole(free))
    return whole(free), jnp.where(on.any(), level, middle)
