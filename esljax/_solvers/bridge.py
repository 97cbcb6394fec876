"""Minimise ½‖y − Ab‖² + Σ c·|b|^q, for columns of length one.

A sweep of exact coordinate minimisations decides which coefficients are zero. A Newton
step on the others handles correlated columns. The two alternate, and neither goes uphill.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._core.derivatives import implicit
from .._core.linalg import divide, eps
from .._core.status import Status, flag, worst
from .._core.tiling import only_if
from .curvature import Columns, Dense
from .elastic_net import Solutions, SquaredLoss
from .proximal import Quadratic, minimize

# Below this power the lasso is a better start than zero.
_NEAR_LASSO = 1.5
_LASSO_STEPS = 2000
_MAX_ROOT_STEPS = 60
_MAX_HALVINGS = 30
_HALVINGS_PAST_ZERO = 4
_NEWTON_ACCURACY = 1e-4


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
        bend = jnp.where(self.size(b) > jnp.abs(b), 1, self.q - 1)
        exact = self.c * self.q * bend * self.size(b) ** (self.q - 2)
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
            pull = c * q * jnp.where(x > 0, x, 1) ** (q - 1)
            excess = jnp.where(x > 0, x + pull - size, 0)
            x = x * jnp.exp(-divide(excess, x + (q - 1) * pull))
            return x, (excess > 4 * eps(z) * size).any(), count + 1

        x = lax.while_loop(
            lambda state: state[1] & (state[2] < _MAX_ROOT_STEPS),
            advance,
            (x, (x > 0).any(), jnp.zeros_like(x, jnp.int32, ())),
        )[0]
        return jnp.sign(z) * jnp.where(q == 1, jnp.maximum(size - c, 0), x)


def solve_bridge(
    loss: SquaredLoss,
    y: Float[Array, "n"],
    penalty: Power,
    start: Float[Array, "p"] | None,
    tol: Array,
    max_iter: Array,
) -> Solutions:
    """A point that no change in one coefficient improves: for q ≥ 1, the minimum."""
    hessian = loss.hessian
    found = _descend(
        hessian, *lax.stop_gradient((loss.products(y), penalty, start, tol, max_iter))
    )
    smooth = (penalty.q > 1) | (penalty.c == 0)
    support = ((found.b != 0) | smooth) & (hessian.diagonal > 0)

    # Dividing by this one moves the derivative in alpha from the penalty to the loss, whose
    # rounding has no part along the directions that only a faint penalty determines.
    largest = penalty.c.max()
    one = 1 + divide(largest - lax.stop_gradient(largest), lax.stop_gradient(largest))
    relative = Power(penalty.c / one, penalty.q)

    def equations(b: Array) -> Array:
        return jnp.where(support, loss.gradient(y, b) / one + relative.slope(b), b)

    def inverse(rhs: Array) -> Array:
        bent = hessian.plus_diagonal(jnp.where(support, penalty.curvature(found.b), 0))
        return jnp.where(support, bent.solve(support, rhs), rhs)

    return found._replace(
        b=jnp.where(support, implicit(found.b, equations, inverse), 0)
    )


def _descend(
    hessian: Dense | Columns,
    linear: Float[Array, "p"],
    penalty: Power,
    start: Float[Array, "p"] | None,
    tol: Array,
    max_iter: Array,
) -> Solutions:
    if start is None:
        one, zeros = jnp.ones_like(tol), jnp.zeros_like(linear)
        lasso = Quadratic(hessian, linear, penalty.c, one, tol, _LASSO_STEPS * one)
        near = penalty.q < _NEAR_LASSO
        start = only_if(near, lambda: minimize(lasso, zeros).b, zeros)
    State = tuple[Array, Array, Array, Array, Array]

    def advance(state: State) -> State:
        b, moving, residual, _, n_iter = state
        b = _sweep(hessian, linear, penalty, b, moving)
        b = _newton(hessian, hessian.times(b) - linear, penalty, b, n_iter % 3 == 2)
        moves = penalty.proximal(b + linear - hessian.times(b)) - b
        smaller = jnp.abs(moves).max() / (1 + jnp.linalg.norm(b))
        return b, moves != 0, smaller, residual, n_iter + 1

    def unfinished(state: State) -> Array:
        # One round past the tolerance leaves only rounding error.
        return (jnp.maximum(state[2], state[3]) > tol) & (state[4] < max_iter)

    b = jnp.where(hessian.diagonal > 0, start + jnp.zeros_like(linear), 0)
    far, zero = jnp.full_like(b[0], jnp.inf), jnp.zeros_like(b[0], jnp.int32)
    b, _, residual, _, n_iter = lax.while_loop(
        unfinished, advance, (b, jnp.ones_like(b, bool), far, far, zero)
    )
    flat = jnp.zeros_like(b[0], bool)
    if isinstance(hessian, Columns):
        bent = hessian.plus_diagonal(penalty.curvature(b))
        flat = (penalty.q > 1) & bent.is_singular(penalty.c > 0)
    status = worst(
        flag(Status.SINGULAR, flat),
        flag(Status.NOT_CONVERGED, ~(residual <= tol)),
        # Large coefficients that cancel amplify the Gram matrix's rounding by their square.
        flag(Status.SINGULAR, eps(b) * (b @ b) > 3e-3),
    )
    return Solutions(b, n_iter, residual, status)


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


def _newton(
    hessian: Dense | Columns, gradient: Array, penalty: Power, b: Array, convex: Array
) -> Array:
    """A step on the nonzero coefficients, shortened until it descends.

    Newton's model is no guide near a saddle, so with `convex` it takes a concave penalty
    as its tangent.
    """
    keep = (penalty.size(b) == jnp.abs(b)) | (penalty.c == 0) | (penalty.q == 2)
    bend = jnp.where(keep & ~(convex & (penalty.q < 1)), penalty.curvature(b), 0)
    slope = gradient + penalty.slope(b)
    direction = -hessian.plus_diagonal(bend).step(keep, slope, _NEWTON_ACCURACY)
    # Below q = 2 the curvature is infinite at zero, so the model fails beyond it.
    stops = (penalty.q < 2) & (penalty.c > 0) & (jnp.sign(b) * direction < 0)
    reach = jnp.where(stops, divide(-b, direction), jnp.inf)
    State = tuple[Array, Array, Array, Array]

    def attempt(state: State) -> State:
        _, _, length, count = state
        step = jnp.where(reach <= length, -b, length * direction)
        rise = step @ (gradient + hessian.times(step) / 2) + penalty.change(b, step)
        # Halving alone would only ever approach the first zero.
        shorter = jnp.where(count < _HALVINGS_PAST_ZERO, length / 2, 0)
        first = reach.min()
        length = jnp.where(length > first, jnp.maximum(shorter, first), length / 2)
        return step, rise <= 0, length, count + 1

    one = jnp.ones_like(b[0])
    step, descends, *_ = lax.while_loop(
        lambda state: ~state[1] & (state[3] < _MAX_HALVINGS),
        attempt,
        (jnp.zeros_like(b), one == 0, one, jnp.zeros_like(one, jnp.int32)),
    )
    return jnp.where(descends, b + step, b)
