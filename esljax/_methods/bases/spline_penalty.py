"""The log penalty that gives a smoothing spline its df, or its least GCV (ESL 5.5)."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..._contract.held_out import left_out_margin
from ..._numerics.derivatives import implicit
from ..._numerics.floats import divide, eps
from ..._numerics.jax_versions import LONGEST_FUSED_LOOP, LONGEST_LOOP_OF_LONG_STEPS
from ..._numerics.tiling import n_bytes, on_cpu, tile_size, tiled_vmap
from .spline_evidence import Evidence, join, misfit
from .spline_filter import sweep

_GRID_POINTS = 32
_MAX_STEPS = 100
# On evenly spaced rows this leaves df within 2% of their number.
_ROUGHEST_FOR_GCV = math.log(1e-3)


class Scores(NamedTuple):
    df: Float[Array, ""]
    residual_df: Float[Array, ""]
    rss: Float[Array, ""]
    loo: Float[Array, ""]


class Series(NamedTuple):
    """Sorted rows, in units of a typical gap and of a distinct x's mean weight."""

    gaps: Float[Array, "n-1"]
    weight: Float[Array, "n"]
    y: Float[Array, "n"]
    repeats: Float[Array, "n"]

    @property
    def n_distinct(self) -> Float[Array, ""]:
        return 1 + (self.gaps > 0).sum().astype(self.y.dtype)

    @property
    def roughest(self) -> float:
        """A log penalty at which the spline interpolates, to rounding."""
        return 2 * math.log(eps(self.y))

    @property
    def smoothest(self) -> Float[Array, ""]:
        """A log penalty at which df is within 0.001 of a line's."""
        length = jnp.maximum(lax.stop_gradient(self.gaps.sum()), 1)
        return jnp.log(10 * self.n_distinct) + 3 * jnp.log(length)

    def sides(
        self, log_penalty: Array, block: int = LONGEST_FUSED_LOOP
    ) -> tuple[Evidence, Evidence]:
        return sweep(self.gaps, self.weight, self.y, jnp.exp(-log_penalty), block)

    def scores(self, sides: tuple[Evidence, Evidence]) -> Scores:
        residual, leverage, rest = misfit(join(*sides), self.weight, self.y)
        live = self.repeats > 0
        margin = left_out_margin(self.repeats, rest)
        loo_rss = (self.repeats * divide(residual, margin) ** 2).sum()
        loo = divide(loo_rss, self.repeats.sum())
        return Scores(
            leverage.sum(),
            jnp.where(live, self.repeats - 1 + rest, 0).sum(),
            (self.repeats * residual**2).sum(),
            jnp.where((live & (margin == 0)).any(), jnp.nan, loo),
        )

    def gcv(self, scores: Scores) -> Float[Array, ""]:
        """Mean squared residual over (1 - df / n)², or infinity where df reaches n."""
        n, enough = self.repeats.sum(), scores.residual_df > 0
        share = jnp.where(enough, divide(scores.residual_df, n), 1)
        return jnp.where(enough, divide(scores.rss, n) / share**2, jnp.inf)


def for_df(series: Series, df: Float[Array, ""]) -> Float[Array, ""]:
    """The log penalty at which the smoother's trace is `df`."""

    def shortfall(series: Series, df: Array, t: Array) -> Array:
        # On this scale the trace is close to linear in the log penalty.
        trace = series.scores(series.sides(t)).df
        floor = eps(df)
        return jnp.log(jnp.maximum(df - 2, floor) / jnp.maximum(trace - 2, floor))

    fixed, target = lax.stop_gradient((series, df))
    line, through_all = target <= 2, target >= fixed.n_distinct
    interior = ~(line | through_all)
    low = jnp.full_like(target, fixed.roughest)
    high = jnp.where(interior, fixed.smoothest - math.log(eps(df)), low)
    guess = jnp.clip(4 * jnp.log(fixed.n_distinct / (8**0.5 * (target - 1))), low, high)
    found = _root(lambda t: shortfall(fixed, target, t), low, guess, high)
    found = _following(lambda t: shortfall(series, df, t), found, interior)
    return jnp.where(line, jnp.inf, found)


def for_gcv(series: Series) -> Float[Array, ""]:
    """The log penalty of least GCV: the best on a grid, then a zero of the slope there."""

    def gcv(series: Series, block: int, t: Array) -> Array:
        return series.gcv(series.scores(series.sides(t, block)))

    def slope(series: Series, t: Array) -> Array:
        curve = functools.partial(gcv, series, LONGEST_LOOP_OF_LONG_STEPS)
        score, change = jax.jvp(curve, (t,), (jnp.ones_like(t),))
        return jnp.where(score < jnp.inf, change, -1)

    fixed = lax.stop_gradient(series)
    # From smooth to rough, so that a tie goes to the smoother fit.
    grid = jnp.linspace(fixed.smoothest, _ROUGHEST_FOR_GCV, _GRID_POINTS)
    score = functools.partial(gcv, fixed, LONGEST_FUSED_LOOP)
    if on_cpu():
        best = lax.map(score, grid).argmin()
    else:
        best = tiled_vmap(score, grid, tile_size(n_bytes(fixed))).argmin()
    high, guess, low = grid[jnp.clip(best + jnp.arange(-1, 2), 0, _GRID_POINTS - 1)]
    found = _root(lambda t: slope(fixed, t), low, guess, high)
    interior = (grid[-1] < found) & (found < grid[0]) & (fixed.n_distinct > 2)
    return _following(lambda t: slope(series, t), found, interior)


class _Bracket(NamedTuple):
    low: Array
    high: Array
    point: Array
    last_point: Array
    last_value: Array
    last_move: Array
    steps: Array


def _root(
    rising: Callable[[Array], Array], low: Array, guess: Array, high: Array
) -> Float[Array, ""]:
    """A zero of `rising`, or the end nearest one, by secant steps guarded by bisection."""
    tolerance = eps(guess) ** (2 / 3)

    def unfinished(state: _Bracket) -> Array:
        moved = jnp.abs(state.point - state.last_point)
        return (state.steps == 0) | ((moved > tolerance) & (state.steps < _MAX_STEPS))

    def advance(state: _Bracket) -> _Bracket:
        point, value = state.point, rising(state.point)
        low = jnp.where(value <= 0, point, state.low)
        high = jnp.where(value >= 0, point, state.high)
        move = point - state.last_point
        secant = point - value * move / (value - state.last_value)
        trusted = (low <= secant) & (secant <= high) & (state.steps > 0)
        trusted &= jnp.abs(secant - point) <= state.last_move / 2
        # The first step only probes: the guess is usually far nearer than either end.
        reach = jnp.where(state.steps == 0, 0.5, jnp.inf)
        halfway = point + jnp.clip((low + high) / 2 - point, -reach, reach)
        earlier = jnp.where(state.steps == 0, jnp.inf, jnp.abs(move))
        following = jnp.where(trusted, secant, halfway)
        return _Bracket(low, high, following, point, value, earlier, state.steps + 1)

    zero = jnp.zeros_like(guess)
    start = _Bracket(low, high, guess, guess, zero, zero + jnp.inf, zero)
    return lax.while_loop(unfinished, advance, start).point


def _following(
    equation: Callable[[Array], Array], root: Array, interior: Bool[Array, ""]
) -> Float[Array, ""]:
    """`root`, with the derivatives of a zero of `equation` unless it is stuck at an end."""

    def equations(t: Array) -> Array:
        return jnp.where(interior, equation(jnp.where(interior, t, 0)), t - root)

    def inverse(rhs: Array) -> Array:
        return divide(rhs, rate)

    rate = lax.stop_gradient(jax.jvp(equations, (root,), (jnp.ones_like(root),))[1])
    return implicit(root, equations, inverse)
