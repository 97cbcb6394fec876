"""Upper tails of the F, t, χ² and normal laws, in logs, and their inverses.

The logarithm of an F or χ² variable has a log-concave density, so a tail is the density
at its edge times a smooth integral, which a fixed Gauss-Legendre rule gives. Every term
is written without cancellation, so float32 holds from 1 to 1e8 degrees of freedom, where
the incomplete beta function fails. Arguments broadcast, and all are differentiable.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import gammaln, log_ndtr, ndtri
from jaxtyping import Array, Float

from .derivatives import implicit, with_derivative_of
from .floats import eps, safe_sqrt

# Past this exponent, 1 is negligible beside the exponential, which float32 still holds.
_LARGE_EXPONENT = 60
_MAX_NEWTON_STEPS = 40
# Bernoulli's B(2k) / (2k·(2k − 1)), the coefficients of Stirling's series.
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)

# From z and half degrees of freedom: the log density at z, and the log of the tail
# that lies away from the mode, which is at zero, over that density.
Law = Callable[..., tuple[Array, Array]]


def _horner(coefficients: Any, x: Array) -> Array:
    return functools.reduce(lambda total, c: total * x + c, reversed(coefficients))


def exp_remainder(v: Array) -> Array:
    """eᵛ − 1 − v."""
    small, terms = jnp.abs(v) < 0.5, 14 if v.dtype == jnp.float64 else 7
    near = jnp.where(small, v, 0)
    series = _horner([1 / math.factorial(k + 2) for k in range(terms)], near)
    return jnp.where(small, near * near * series, jnp.exp(v) - 1 - v)


def stirling_error(a: Array) -> Array:
    """log Γ(a) less Stirling's approximation to it."""
    low, high = jnp.where(a < 10, a, 10), jnp.where(a < 10, 10, a)
    direct = gammaln(low) - (low - 0.5) * jnp.log(low) + low - math.log(math.tau) / 2
    return jnp.where(a < 10, direct, _horner(_STIRLING, 1 / high / high) / high)


def stirling_slope(a: Array) -> Array:
    """The derivative of `stirling_error`, by plain arithmetic: digamma is slow on a CPU."""
    low = jnp.where(a < 10, a, 10)
    high = jnp.where(a < 10, a + 10, a)
    series = [-(2 * k + 1) * c for k, c in enumerate(_STIRLING)]
    inverse_square = (1 / high) ** 2
    # Σ 1/(low + k) for k from 1 to 9, over a common denominator.
    above, below = jnp.ones_like(low), low + 1
    for k in range(2, 10):
        above, below = above * (low + k) + below, below * (low + k)
    shift = jnp.log1p(10 / low) - (1 / low + 1 / (low + 10)) / 2 - above / below
    return _horner(series, inverse_square) * inverse_square + jnp.where(
        a < 10, shift, 0
    )


def _log_integral(
    excess: Callable[[Array], Array], slope: Array, curvature: Array
) -> Array:
    """log ∫₀^∞ exp(−slope·u − excess(u)) du, for a convex excess of this curvature at 0."""
    depth = 2 - math.log(eps(slope))
    root = jnp.hypot(slope / 2, jnp.sqrt(curvature * (depth / 2)))
    guess = depth / (slope / 2 + root)
    # By convexity, the integrand has fallen by at least `depth` at `end`.
    stretch = jnp.maximum(depth / (slope * guess + excess(guess)), 1)
    end = lax.stop_gradient(guess * stretch)
    rule = np.polynomial.legendre.leggauss(80 if slope.dtype == jnp.float64 else 28)
    nodes, weights = (r.astype(slope.dtype).reshape(-1, *[1] * end.ndim) for r in rule)
    u = end * ((nodes + 1) / 2)
    return jnp.log(end / 2 * (weights * jnp.exp(-slope * u - excess(u))).sum(axis=0))


def bernoulli_cumulant(x: Array, y: Array, u: Array) -> Array:
    """log(y·e^(−xu) + x·e^(yu)), for x + y = 1 and u ≥ 0."""
    rise = jnp.minimum(y * u, _LARGE_EXPONENT)
    inner = y * exp_remainder(-x * u) + x * exp_remainder(rise)
    return jnp.log1p(inner) + jnp.maximum(y * u - _LARGE_EXPONENT, 0)


def _log_f_law(z: Array, a: Array, b: Array) -> tuple[Array, Array]:
    total = a + b
    errors = stirling_error(jnp.stack(jnp.broadcast_arrays(total, a, b)))
    at_mode = jnp.log(a / total * b / math.tau) / 2 + (
        errors[0] - errors[1] - errors[2]
    )
    # The lower tail of F is the upper tail of 1/F.
    p, q = jnp.where(z < 0, b, a) / total, jnp.where(z < 0, a, b) / total
    z = jnp.where(z < 0, -z, z)
    ratio = jnp.exp(-z)
    x, y = p / (p + q * ratio), q * ratio / (p + q * ratio)
    spread = _log_integral(
        lambda u: total * bernoulli_cumulant(x, y, u),
        -total * q * x * jnp.expm1(-z),
        total * x * y,
    )
    return at_mode - total * bernoulli_cumulant(p, q, z), spread


def _log_gamma_law(z: Array, a: Array) -> tuple[Array, Array]:
    at_mode = jnp.log(a / math.tau) / 2 - stirling_error(a)
    outward, value = jnp.where(z < 0, -1, 1), a * jnp.exp(z)
    spread = _log_integral(
        lambda u: value * exp_remainder(jnp.minimum(outward * u, _LARGE_EXPONENT)),
        outward * a * jnp.expm1(z),
        value,
    )
    return at_mode - a * exp_remainder(z), spread


def _log_tail(law: Law, z: Array, upper: Any, *halves: Array) -> tuple[Array, Array]:
    """The log of the upper or lower tail at z, and the log of the density over it."""
    density, spread = law(z, *halves)
    outer = (z >= 0) == upper
    rest = jnp.log1p(-jnp.exp(density + spread))
    tail = jnp.where(outer, density + spread, rest)
    return tail, jnp.where(outer, -spread, density - rest)


def _floats(*values: Any) -> list[Array]:
    dtype = jnp.result_type(float, *values)
    return [jnp.asarray(value, dtype) for value in values]


def _log_upper(law: Law, x: Array, log: Callable[[Array], Array], *dfs: Array) -> Array:
    tail, _ = _log_tail(law, log(_off_edges(x)), True, *(df / 2 for df in dfs))
    return _with_edges(x, tail)


def _off_edges(x: Array) -> Array:
    return jnp.where((x > 0) & (x < jnp.inf), x, 1)


def _with_edges(x: Array, tail: Array) -> Array:
    edge = jnp.where(x > 0, -jnp.inf, jnp.where(x <= 0, 0, jnp.nan))
    return jnp.where((x > 0) & (x < jnp.inf), tail, edge)


def _smaller_tail(p: Array) -> tuple[Array, Array]:
    """Whether it is the upper one, and its log."""
    safe = jnp.where((p > 0) & (p < 1), p, 0.5)
    return safe < 0.5, jnp.log(jnp.where(safe < 0.5, safe, 1 - safe))


def _with_extremes(p: Array, z: Array) -> Array:
    edge = jnp.where(p == 0, jnp.inf, jnp.where(p == 1, -jnp.inf, jnp.nan))
    return jnp.where((p > 0) & (p < 1), z, edge)


def _log_quantile(law: Law, p: Array, *dfs: Array) -> Array:
    """The z that leaves probability p above it."""
    p, *halves = jnp.broadcast_arrays(p, *(df / 2 for df in dfs))
    upper, target = _smaller_tail(p)
    start = jnp.zeros_like(target * halves[-1])
    z, _ = _newton(law, *lax.stop_gradient((start, upper, target, halves)))
    z = with_derivative_of(functools.partial(_root, law), z, z, upper, target, halves)
    return _with_extremes(p, z)


def _newton(
    law: Law,
    start: Array,
    upper: Array,
    target: Array,
    halves: list[Array],
    moves: Any = True,
) -> tuple[Array, Array]:
    """Solve in log(−log tail), which is nearly linear for light tails and heavy ones.

    Also gives the log tail before the last step.
    """
    State = tuple[Array, Array, Array, Array]

    def unfinished(state: State) -> Array:
        *_, miss, steps = state
        return (jnp.abs(miss) > eps(miss) ** 0.6).any() & (steps < _MAX_NEWTON_STEPS)

    def advance(state: State) -> State:
        z, *_, steps = state
        tail, hazard = _log_tail(law, z, upper, *halves)
        miss = jnp.where(moves, jnp.log(tail / target), 0)
        step = jnp.where(upper, miss, -miss) * tail / jnp.exp(hazard)
        return jnp.where(moves, z + step, z), tail, miss, steps + 1

    first = start, start, jnp.ones_like(start), jnp.int32(0)
    return lax.while_loop(unfinished, advance, first)[:2]


def _root(law: Law, z: Array, upper: Array, target: Array, halves: Any) -> Array:
    hazard = jnp.exp(lax.stop_gradient(_log_tail(law, z, upper, *halves)[1]))
    return implicit(
        z,
        lambda z: _log_tail(law, z, upper, *halves)[0] - target,
        lambda rhs: jnp.where(upper, -rhs, rhs) / hazard,
    )


@jax.jit
def f_log_tail(x: Any, df_numerator: Any, df_denominator: Any) -> Array:
    """log P(F > x)."""
    x, *dfs = _floats(x, df_numerator, df_denominator)
    return _log_upper(_log_f_law, x, jnp.log, *dfs)


@jax.jit
def t_log_tails(x: Any, df: Any) -> Array:
    """log P(|T| > |x|)."""
    x, *dfs = _floats(x, 1, df)
    return _log_upper(_log_f_law, jnp.abs(x), lambda t: 2 * jnp.log(t), *dfs)


@jax.jit
def t_quantile(p: Any, df: Any) -> Array:
    """The x at which P(|T| > x) = p."""
    return jnp.exp(_log_quantile(_log_f_law, *_floats(p, 1, df)) / 2)


def _as_t(t: Array, f: Float[Array, "k"], count: Array) -> tuple[Array, Array]:
    """The sizes of t statistics and then the roots of F ones, with each one's first df."""
    x = jnp.concatenate([jnp.abs(t).ravel(), safe_sqrt(f)])
    return x, jnp.where(np.arange(len(x)) < t.size, 1, count)


def t_and_f_log_tails(
    t: Array, f: Float[Array, "k"], count: Array, df: Array
) -> tuple[Array, Array]:
    """Both at once, so that the law is compiled once."""
    x, first = _as_t(t, f, count)
    tail = _log_upper(_log_f_law, x, lambda x: 2 * jnp.log(x), first, df)
    return tail[: t.size].reshape(t.shape), tail[t.size :]


def t_and_f_tails_and_quantile(
    t: Array, f: Float[Array, "k"], count: Array, p: Array, df: Array
) -> tuple[Array, Array, Array]:
    """For a quick route: one loop repeats work, but compiles the law once. No derivatives."""
    x, first = (jnp.append(values, 1) for values in _as_t(t, f, count))
    moves, (upper, target) = np.arange(len(x)) == len(x) - 1, _smaller_tail(p)
    halves = [first / 2, df / 2]
    start = 2 * jnp.log(_off_edges(x))
    z, tail = _newton(_log_f_law, start, upper | ~moves, target, halves, moves)
    tail, quantile = _with_edges(x, tail), jnp.exp(_with_extremes(p, z[-1]) / 2)
    return tail[: t.size].reshape(t.shape), tail[t.size : -1], quantile


@jax.jit
def chi_squared_log_tail(x: Any, df: Any) -> Array:
    """log P(χ² > x)."""
    x, df = _floats(x, df)

    def log_ratio(x: Array) -> Array:
        near = jnp.abs(x - df) < df / 2
        change = jnp.where(near, x - df, 0) / df
        return jnp.where(near, jnp.log1p(change), jnp.log(x) - jnp.log(df))

    return _log_upper(_log_gamma_law, x, log_ratio, df)


@jax.jit
def normal_log_tails(x: Any) -> Array:
    """log P(|Z| > |x|)."""
    return jnp.minimum(math.log(2) + log_ndtr(-jnp.abs(x), series_order=7), 0)


@jax.jit
def normal_quantile(p: Any) -> Array:
    """The x at which P(|Z| > x) = p."""
    return -ndtri(p / 2)
