"""Minimise the mean of any smooth function of each row, free of the parameters' units."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._core.linalg import divide, eps, rounding_level, safe_sqrt
from .._core.sharding import varying_alike
from .._core.sums import long_dot
from .._core.tiling import sum_tiles

_MAX_HALVINGS = 60
# Within this many standard deviations of one row, a Newton step needs no line search.
_NEAR = 0.01

Vector = Float[Array, "d"]
Matrix = Float[Array, "d d"]


class MeanLoss(NamedTuple):
    """Σ shareᵢ·row_loss(θ, i), in tiles of rows. Every row must be safe to evaluate."""

    row_loss: Callable[[Vector, Int[Array, ""]], Float[Array, ""]]
    share: Float[Array, "n"]
    tile: int

    def _total(self, function: Callable[[Array, Array], Array]) -> Array:
        rows = varying_alike((jnp.arange(len(self.share)), self.share))
        return sum_tiles(lambda tile: function(*tile), rows, self.tile)

    def _mean(self, function: Callable[[Array], Array]) -> Array:
        return self._total(
            lambda rows, share: long_dot(share, jax.vmap(function)(rows))
        )

    def value(self, theta: Vector) -> Float[Array, ""]:
        return self._mean(lambda row: self.row_loss(theta, row))

    def magnitude(self, theta: Vector) -> Float[Array, ""]:
        return self._mean(lambda row: jnp.abs(self.row_loss(theta, row)))

    def gradient(self, theta: Vector) -> Vector:
        return jax.grad(self.value)(theta)

    def hessian(self, theta: Vector) -> Matrix:
        def part(rows: Array, share: Array) -> Array:
            each = jax.vmap(self.row_loss, (None, 0))
            return jax.hessian(lambda point: long_dot(share, each(point, rows)))(theta)

        return self._total(part)

    def score_squares(self, theta: Vector) -> Vector:
        return self._mean(lambda row: jax.grad(self.row_loss)(theta, row) ** 2)

    def score_products(self, theta: Vector) -> Matrix:
        def part(rows: Array, share: Array) -> Array:
            scores = jax.vmap(jax.grad(self.row_loss), (None, 0))(theta, rows)
            return long_dot(scores.T * share, scores)

        return self._total(part)


class Solution(NamedTuple):
    theta: Vector
    n_iter: Int[Array, ""]
    residual: Float[Array, ""]


def newton_step(
    theta: Vector, gradient: Vector, hessian: Matrix
) -> tuple[Vector, Array]:
    """A step downhill even where the loss is not convex, and its Newton decrement.

    Parts of the step that θ is too coarse to take do not count in the decrement.
    """
    scale = safe_sqrt(jnp.abs(jnp.diagonal(hessian)))
    scale = jnp.where(scale > 0, scale, jnp.where(gradient != 0, jnp.abs(gradient), 1))
    values, vectors = jnp.linalg.eigh(hessian / scale / scale[:, None])
    size = jnp.maximum(jnp.abs(values).max(), 1)
    values = jnp.maximum(jnp.abs(values), rounding_level(theta) * size)
    step = -vectors @ ((gradient / scale) @ vectors / values) / scale
    felt = jnp.where(jnp.abs(step) <= eps(theta) * jnp.abs(theta), 0, step)
    return step, jnp.sqrt(values @ ((felt * scale) @ vectors) ** 2)


def newton(loss: MeanLoss, start: Vector, tol: Array, max_iter: Array) -> Solution:
    """Newton-Raphson with step halving. The residual is the decrement of the last step."""

    def advance(state: tuple[Solution, Array]) -> tuple[Solution, Array]:
        theta, n_iter, _ = state[0]
        value, gradient = jax.value_and_grad(loss.value)(theta)
        step, decrement = newton_step(theta, gradient, loss.hessian(theta))
        # Rounding in the loss can hide the gain of a short step, but not a great loss.
        slack = jnp.where(decrement < _NEAR, 64, 4) * eps(value) * loss.magnitude(theta)

        def too_long(length: Array) -> Array:
            trial = loss.value(theta + length * step)
            gain = 1e-4 * length * (gradient @ step)
            descends = jnp.isfinite(trial) & (trial <= value + slack + gain)
            return ~descends & (length > 2.0**-_MAX_HALVINGS)

        length = lax.while_loop(too_long, lambda t: t / 2, jnp.ones_like(value))
        stuck = length <= 2.0**-_MAX_HALVINGS
        moved = jnp.where(stuck, theta, theta + length * step)
        return Solution(moved, n_iter + 1, decrement), stuck

    def unfinished(state: tuple[Solution, Array]) -> Array:
        solution, stuck = state
        return (solution.residual > tol) & (solution.n_iter < max_iter) & ~stuck

    first = Solution(start, jnp.zeros_like(tol, jnp.int32), jnp.full_like(tol, jnp.inf))
    return lax.while_loop(unfinished, advance, (first, jnp.zeros_like(tol, bool)))[0]


def first_order(
    loss: MeanLoss,
    start: Vector,
    optimizer: optax.GradientTransformation,
    unravel: Callable[[Vector], Any],
    tol: Array,
    max_iter: Array,
) -> Solution:
    """Descend by optax, which sees the parameters as `unravel` arranges them.

    The residual is the largest mean score, relative to its root mean square.
    """
    update = optax.with_extra_args_support(optimizer).update

    def flat(tree: Any) -> Vector:
        return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(tree)])

    def evaluate(theta: Vector, n_iter: Array) -> tuple[Solution, Array, Array]:
        value, gradient = jax.value_and_grad(loss.value)(theta)
        relative = divide(jnp.abs(gradient), jnp.sqrt(loss.score_squares(theta)))
        return Solution(theta, n_iter, relative.max()), value, gradient

    def advance(state: Any) -> Any:
        ((theta, n_iter, _), value, gradient), memory = state
        slope = unravel(gradient)
        extra = {
            "value": value,
            "grad": slope,
            "value_fn": lambda p: loss.value(flat(p)),
        }
        change, new = update(slope, memory, unravel(theta), **extra)
        theta = theta + flat(change).astype(theta.dtype)
        return evaluate(theta, n_iter + 1), optax.tree.cast_like(new, memory)

    def unfinished(state: Any) -> Array:
        solution = state[0][0]
        return (solution.residual > tol) & (solution.n_iter < max_iter)

    first = evaluate(start, jnp.zeros((), jnp.int32)), optimizer.init(unravel(start))
    first = varying_alike(first)
    return lax.while_loop(unfinished, advance, first)[0][0]


def flattens_out(loss: MeanLoss, theta: Vector, hessian: Matrix) -> Bool[Array, ""]:
    """Whether one more step loses much of the curvature, as on the way to infinity."""
    step, _ = newton_step(theta, loss.gradient(theta), hessian)
    before, after = (step @ h @ step for h in (hessian, loss.hessian(theta + step)))
    return (before > 0) & (after < 0.6 * before)
