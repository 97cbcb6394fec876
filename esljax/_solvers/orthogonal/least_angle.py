"""Piecewise linear paths on which each active column's correlation is ±λ·weight.

This is least angle regression (Efron, Hastie, Johnstone and Tibshirani, 2004; ESL 3.4.4).
Between knots the active coefficients are u − λv, where u is their least squares fit
and Gv = signs·weight. Events are taken one at a time. Those that tie make steps of no
length, taken lowest column first, which is a pivoting rule that cannot cycle.
"""

import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Bool, Float, Int

from ..._contract.status import Status, flag, worst
from ..._numerics.branches import only_if
from ..._numerics.derivatives import linear_solve, with_derivative_of
from ..._numerics.floats import divide, eps
from ..._numerics.linalg import damped_cholesky
from ..._numerics.sums import long_dot
from .active_set import ActiveSet
from .unit_problem import compress

Variant = Literal["lar", "lasso", "stagewise"]

# In roundings: penalties this close tie, and correlations this small are zero.
_TIE, _NEGLIGIBLE = 32, 4


class Knots(NamedTuple):
    """Each knot ends a segment, which began at `start`."""

    lam: Float[Array, "knots"]
    b: Float[Array, "knots p"]
    start: Float[Array, "knots p"]
    rss: Float[Array, "knots"]


class _Segment(NamedTuple):
    """Its active signs, the column whose event ends it, and that column's sign."""

    signs: Int[Array, "p"]
    column: Int[Array, ""]
    sign: Int[Array, ""]


class _State(NamedTuple):
    basis: ActiveSet
    signs: Int[Array, "p"]
    barred: Bool[Array, "p"]
    lam: Float[Array, ""]
    b: Float[Array, "p"]
    records: tuple[Array, Array, Array, _Segment]
    violation: Float[Array, ""]
    n_knots: Int[Array, ""]
    n_events: Int[Array, ""]


def follow_path(
    A: Float[Array, "n p"],
    y: Float[Array, "n"],
    weight: Float[Array, "p"],
    noise: Float[Array, "p"],
    variant: Variant,
    max_steps: int,
) -> tuple[Knots, Int[Array, ""], Int[Array, ""]]:
    """The knots, with the last repeated, the number of steps, and the status."""
    last = _descend(
        *compress(A, y), *lax.stop_gradient((weight, noise)), variant, max_steps
    )
    n_steps = jnp.maximum(last.n_knots - 1, 0)
    index = jnp.minimum(jnp.arange(max_steps + 1), n_steps)
    lam, b, rss, segments = jax.tree.map(lambda leaf: leaf[index], last.records)
    knots = Knots(lam, b, jnp.concatenate([b[:1], b[:-1]]), rss)
    status = worst(
        flag(Status.NOT_CONVERGED, last.lam > 0),
        flag(Status.SINGULAR, last.violation > eps(A) ** (1 / 3)),
    )
    formula = functools.partial(_replay, variant)
    return with_derivative_of(formula, knots, A, y, weight, segments), n_steps, status


def _descend(
    A: Float[Array, "m p"],
    y: Float[Array, "m"],
    weight: Float[Array, "p"],
    noise: Float[Array, "p"],
    variant: Variant,
    max_steps: int,
) -> _State:
    p = len(weight)

    def unfinished(state: _State) -> Array:
        within = (state.n_knots <= max_steps) & (state.n_events < 8 * max_steps + 4 * p)
        return (state.lam > 0) & within

    def advance(state: _State) -> _State:
        lam, b, j, sign = _next_event(A, y, weight, state, variant)
        enters, leaves = (lam > 0) & (state.signs[j] == 0), state.signs[j] != 0
        basis, independent = state.basis.adding(A, j, jnp.where(enters, noise, jnp.inf))
        # A dependent column only seems to cross by rounding, so nothing happens there.
        refused = enters & ~independent
        signs = state.signs.at[j].set(jnp.where(independent, sign, 0))
        basis = only_if(leaves, lambda: basis.dropping(A, j, signs != 0), basis)
        moved = (lam < state.lam) & ~refused
        residual = y - A @ b
        violation = jnp.where(moved, jnp.abs(residual @ A) - lam * weight, 0).max()
        record = lam, b, residual @ residual, _Segment(state.signs, j, sign)
        return _State(
            basis,
            signs,
            (state.barred & ~leaves).at[j].set(refused),
            jnp.where(moved, lam, state.lam),
            jnp.where(moved, b, state.b),
            jax.tree.map(
                lambda rows, row: rows.at[state.n_knots].set(row), state.records, record
            ),
            jnp.maximum(state.violation, violation),
            state.n_knots + moved,
            state.n_events + 1,
        )

    b, zero = jnp.zeros_like(A[0] * y[0]), jnp.zeros_like(y[0], jnp.int32)
    signs = b.astype(jnp.int8)
    records = jax.tree.map(
        lambda leaf: jnp.broadcast_to(leaf, (max_steps + 1, *leaf.shape)),
        (b[0], b, b[0], _Segment(signs, zero, signs[0])),
    )
    start = _State(
        ActiveSet.empty(A), signs, b != 0, b[0] + jnp.inf, b, records, b[0], zero, zero
    )
    return lax.while_loop(unfinished, advance, start)


def _next_event(
    A: Float[Array, "m p"],
    y: Float[Array, "m"],
    weight: Float[Array, "p"],
    state: _State,
    variant: Variant,
) -> tuple[Array, Array, Array, Array]:
    """Where this segment ends: λ, the coefficients, the column and its sign."""
    (Q, W, *_), signs, now = state.basis, state.signs, state.lam
    active, tie, negligible = signs != 0, _TIE * eps(A), _NEGLIGIBLE * eps(A)
    held = jnp.where(~active & (variant == "stagewise"), state.b, 0)
    y = y - A @ held if variant == "stagewise" else y
    z, g = Q @ y, W @ (signs * weight)
    residual = y - z @ Q
    residual = residual - (Q @ residual) @ Q

    # An inactive column's correlation is `final + λ·slope`.
    final, slope = residual @ A, (g @ Q) @ A
    sign, waiting = jnp.sign(final), ~active & ~state.barred
    closing = weight - sign * slope
    times = jnp.where(closing > 0, divide(jnp.abs(final), closing), now)
    times = jnp.where(waiting & (jnp.abs(final) > negligible), times, 0)

    if variant == "lar":
        # Plain LAR takes every column that ties, whichever way it would then move.
        ratio = final / now + slope
        tied = waiting & (jnp.abs(ratio) > weight * (1 - tie))
        times = jnp.where(tied, now, times)
        sign = jnp.where(tied, jnp.sign(ratio), sign)
    else:
        u, v = z @ W, g @ W
        lengths, signed = jnp.linalg.norm(W, axis=0), jnp.where(weight > 0, signs, 0)
        if variant == "lasso":
            crossing = jnp.where(signs * v < 0, divide(u, v), now)
            times = jnp.where(signed * u < -negligible * lengths, crossing, times)
        else:
            retreats = signed * v < -tie * lengths * jnp.abs(g).max()
            times = jnp.where(retreats, now, times)

    times = jnp.where(times >= now * (1 - tie), now, times)
    j = times.argmax().astype(jnp.int32)
    lam = times[j]
    coordinates = z - jnp.where(lam < jnp.inf, lam, 0) * g
    leaving = (variant == "lasso") & active & (lam > 0) & (times >= lam * (1 - tie))
    # Projecting before zeroing keeps the fit accurate beside nearly parallel columns.
    own = divide(W[:, j], jnp.linalg.norm(W[:, j])) * leaving[j]
    b = held + (coordinates - own * (own @ coordinates)) @ W
    sign = jnp.where(lam > 0, jnp.where(active, signs, sign)[j], 0)
    return lam, jnp.where(leaving, 0, b), j, sign.astype(jnp.int8)


def _replay(
    variant: Variant,
    A: Float[Array, "n p"],
    y: Float[Array, "n"],
    weight: Float[Array, "p"],
    segments: _Segment,
) -> Knots:
    """The knots as a differentiable formula, given the order of events."""
    capacity, correlation, total = min(A.shape), long_dot(y, A), long_dot(y, y)
    gram = long_dot(A.T, A) if len(A) > capacity else None

    def times(b: Array) -> Array:
        return (A @ b) @ A if gram is None else gram @ b

    def solve(active: Array, rhs: Float[Array, "p 2"]) -> Float[Array, "p 2"]:
        index = jnp.argsort(~active)[:capacity]
        block = A[:, index].T @ A[:, index] if gram is None else gram[index][:, index]
        inside = active[index, None]
        block = jnp.where(inside & inside.T, block, jnp.eye(capacity, dtype=A.dtype))
        lower = damped_cholesky(lax.stop_gradient(block))

        def inverse(right: Array) -> Array:
            x = cho_solve((lower, True), right)
            return x + cho_solve((lower, True), right - block @ x)

        x = linear_solve(lambda x: block @ x, rhs[index] * inside, inverse)
        return jnp.zeros_like(rhs).at[index].set(x, unique_indices=True)

    def advance(before: Knots, segment: _Segment) -> tuple[Knots, Knots]:
        signs, j, sign = segment
        active = signs != 0
        held = jnp.where(~active & (variant == "stagewise"), before.b, 0)
        left = correlation - times(held)
        u, v = solve(active, jnp.column_stack([left, signs * weight])).T
        top = jnp.where(active, u, left - times(u))[j]
        bottom = jnp.where(active, v, sign * weight - times(v))[j]
        lam = divide(top, bottom * (sign != 0))
        b = held + u - lam * v
        rss = total + b @ (times(b) - 2 * correlation)
        knot = Knots(lam, b, held + u - before.lam * v, rss)
        return knot, knot

    zeros = jnp.zeros_like(correlation)
    first = Knots(zeros[0], zeros, zeros, total)
    return lax.scan(jax.checkpoint(advance, prevent_cse=False), first, segments)[1]
