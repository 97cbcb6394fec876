"""Minimise ½‖y − Ab‖² + Σ c·|b|^q, for columns of length one.

This is bridge regression (Frank and Friedman, 1993; ESL 3.4.3).
A sweep of exact coordinate minimisations decides which coefficients are zero. A Newton
step on the others handles correlated columns. The two alternate, and neither goes uphill.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..._contract.status import Status
from ..._numerics.branches import only_if
from ..._numerics.derivatives import implicit_on_support
from ..._numerics.floats import divide, eps
from ..smooth.newton import Step, newton_raphson
from ..solution import Solution
from .elastic_net import SquaredLoss, cancels
from .hessians import Columns, Dense
from .proximal import minimize
from .quadratic_problem import Quadratic
from .support_steps import NEWTON_ACCURACY

# Below this power the lasso is a better start than zero.
_NEAR_LASSO = 1.5
_LASSO_STEPS = 2000
_MAX_ROOT_STEPS = 60
# After this many halvings, a step stops at the first coefficient that reaches zero.
_HALVINGS_PAST_ZERO = 4


class Power(NamedTuple):
    """The penalty Σ c·|b|^q."""

    c: Float[Array, "p"]
    q: Float[Array, ""]

    def size(self, b: Array) -> Array:
        """|b|, held far enough from zero that its negative powers are finite."""
        return jnp.maximum(jnp.abs(b), jnp.finfo(b.dtype).tiny ** 0.25)

    def slope(self, b: Array) -> Array:
        return self.c * self.q * b * self.size(b) ** (self.q - 2)

    def curvature(self, b: Array) -> Array:
        factor = jnp.where(self.size(b) > jnp.abs(b), 1, self.q - 1)
        exact = self.c * self.q * factor * self.size(b) ** (self.q - 2)
        return jnp.minimum(exact, jnp.finfo(b.dtype).max ** 0.9)

    def change(self, b: Array, step: Array) -> Array:
        """The rise in the penalty, without cancellation when the step is small."""
        ratio, before = divide(step, b), jnp.abs(b) ** self.q
        small = (b != 0) & (jnp.abs(ratio) < 0.5)
        nearby = before * jnp.expm1(self.q * jnp.log1p(jnp.where(small, ratio, 0)))
        return self.c @ jnp.where(small, nearby, jnp.abs(b + step) ** self.q - before)

    def proximal(self, z: Array) -> Array:
        """The global minimum of ½(x − z)² + c·|x|^q, for each entry."""
        (c, q), size = self, jnp.abs(z)
        # For q < 1 the minimum jumps from zero to `jump` as |z| passes `threshold`.
        gap = jnp.maximum(1 - q, eps(z))
        jump = (2 * c * gap) ** (1 / (1 + gap))
        threshold = jnp.where(q < 1, jump * (1 + gap) / (2 * gap), 0)
        bound = divide(size, c * q) ** (1 / jnp.maximum(q - 1, eps(z)))
        x = jnp.where((q > 1) & (c > 0), jnp.minimum(size, bound), size)
        x = jnp.where((size > threshold) & (q != 1), x, 0)

        # x + cq·x^(q−1) is convex in log x, so Newton there descends to the root.
        def advance(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            x, _, count = state
            slope = c * q * jnp.where(x > 0, x, 1) ** (q - 1)
            excess = jnp.where(x > 0, x + slope - size, 0)
            x = x * jnp.exp(-divide(excess, x + (q - 1) * slope))
            return x, (excess > 4 * eps(z) * size).any(), count + 1

        x = lax.while_loop(
            lambda state: state[1] & (state[2] < _MAX_ROOT_STEPS),
            advance,
            (x, (x > 0).any(), jnp.zeros_like(x, jnp.int32, ())),
        )[0]
        return jnp.sign(z) * jnp.where(q == 1, jnp.maximum(size - c, 0), x)


class _State(NamedTuple):
    b: Float[Array, "p"]
    moving: Bool[Array, "p"]
    residual: Float[Array, ""]
    residual_before: Float[Array, ""]


def solve_bridge(
    loss: SquaredLoss,
    y: Float[Array, "n"],
    penalty: Power,
    start: Float[Array, "p"] | None,
    tol: Array,
    max_iter: Array,
) -> Solution:
    """A point that no change in one coefficient improves: for q ≥ 1, the minimum."""
    hessian = loss.hessian
    found = _descend(
        hessian, *lax.stop_gradient((loss.products(y), penalty, start, tol, max_iter))
    )
    smooth = (penalty.q > 1) | (penalty.c == 0)
    support = ((found.point != 0) | smooth) & (hessian.diagonal > 0)

    # Dividing by this one moves the derivative in alpha from the penalty to the loss, whose
    # rounding has no part along the directions that only a faint penalty determines.
    largest = penalty.c.max()
    one = 1 + divide(largest - lax.stop_gradient(largest), lax.stop_gradient(largest))
    relative = Power(penalty.c / one, penalty.q)

    def gradient(b: Array) -> Array:
        return loss.gradient(y, b) / one + relative.slope(b)

    def inverse(rhs: Array) -> Array:
        curvature = jnp.where(support, penalty.curvature(found.point), 0)
        return hessian.plus_diagonal(curvature).solve(support, rhs)

    point = implicit_on_support(found.point, support, gradient, inverse)
    return found._replace(point=point)


def _descend(
    hessian: Dense | Columns,
    linear: Float[Array, "p"],
    penalty: Power,
    start: Float[Array, "p"] | None,
    tol: Array,
    max_iter: Array,
) -> Solution:
    if start is None:
        one, zeros = jnp.ones_like(tol), jnp.zeros_like(linear)
        lasso = Quadratic(hessian, linear, penalty.c, tol, _LASSO_STEPS * one)
        near = penalty.q < _NEAR_LASSO
        start = only_if(near, lambda: minimize(lasso, zeros).b, zeros)

    def step_from(state: _State, n_iter: Array) -> Step:
        b = _sweep(hessian, linear, penalty, state.b, state.moving)
        step = _newton_step(
            hessian, hessian.times(b) - linear, penalty, b, n_iter % 3 == 2
        )

        def after(length: Array) -> _State:
            b = step.state(length)
            moves = penalty.proximal(b + linear - hessian.times(b)) - b
            residual = jnp.abs(moves).max() / (1 + jnp.linalg.norm(b))
            return _State(b, moves != 0, residual, state.residual)

        return step._replace(state=after)

    def finished(state: _State, _stuck: Array) -> Array:
        # One round past the tolerance leaves only rounding error.
        return ~(jnp.maximum(state.residual, state.residual_before) > tol)

    b = jnp.where(hessian.diagonal > 0, start + jnp.zeros_like(linear), 0)
    far = jnp.full_like(b[0], jnp.inf)
    first = _State(b, jnp.ones_like(b, bool), far, far)
    last, n_iter = newton_raphson(step_from, finished, first, max_iter)
    whole = hessian.plus_diagonal(penalty.curvature(last.b))
    singular = cancels(last.b) | (penalty.q > 1) & whole.is_singular(penalty.c > 0)
    found = Solution.judged(last.b, n_iter, last.residual, tol)
    return found.flagged(Status.SINGULAR, singular)


def _sweep(
    hessian: Dense | Columns, linear: Array, penalty: Power, b: Array, moving: Array
) -> Array:
    """Minimise over each of the moving coefficients in turn."""
    dense, order = isinstance(hessian, Dense), jnp.argsort(~moving)
    rows = hessian.matrix if isinstance(hessian, Dense) else hessian.columns

    def advance(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        # `fitted` is Ab for a wide problem, and just b beside a Gram matrix.
        (b, fitted), j = state, order[i]
        z = b[j] + linear[j] - rows[j] @ (b if dense else fitted)
        new = Power(penalty.c[j], penalty.q).proximal(z)
        return b.at[j].set(new), fitted if dense else fitted + (new - b[j]) * rows[j]

    return lax.fori_loop(0, moving.sum(), advance, (b, b if dense else b @ rows))[0]


def _newton_step(
    hessian: Dense | Columns, gradient: Array, penalty: Power, b: Array, convex: Array
) -> Step:
    """A step on the nonzero coefficients.

    Newton's model is no guide near a saddle, so with `convex` it takes a concave penalty
    as its tangent.
    """
    keep = (penalty.size(b) == jnp.abs(b)) | (penalty.c == 0) | (penalty.q == 2)
    curvature = jnp.where(keep & ~(convex & (penalty.q < 1)), penalty.curvature(b), 0)
    slope = gradient + penalty.slope(b)
    direction = -hessian.plus_diagonal(curvature).step(keep, slope, NEWTON_ACCURACY)
    # Below q = 2 the curvature is infinite at zero, so the model fails beyond it.
    stops = (penalty.q < 2) & (penalty.c > 0) & (jnp.sign(b) * direction < 0)
    reach = jnp.where(stops, divide(-b, direction), jnp.inf)

    def change(length: Array) -> Array:
        return jnp.where(reach <= length, -b, length * direction)

    def rise(length: Array) -> Array:
        step = change(length)
        return step @ (gradient + hessian.times(step) / 2) + penalty.change(b, step)

    def shorten(length: Array, count: Array) -> Array:
        # Halving alone would only ever approach the first zero.
        shorter = jnp.where(count <= _HALVINGS_PAST_ZERO, length / 2, 0)
        first = reach.min()
        return jnp.where(length > first, jnp.maximum(shorter, first), length / 2)

    def after(length: Array) -> Array:
        return jnp.where(length > 0, b + change(length), b)

    zero = jnp.zeros_like(b[0])
    return Step(after, rise, before=zero, slope=zero, shorten=shorten)
