"""Minimise the mean of any smooth function of each row (ESL 8.2.2).

The method is Newton-Raphson on the autodiff Hessian. Its eigenvalues are made positive, so
each step goes downhill (Nocedal and Wright, 2006, section 3.4). Nothing depends on the
parameters' units.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..._numerics.floats import diagonal_of, divide, eps, safe_sqrt
from ..._numerics.linalg import rounding_level
from ..._numerics.sharding import varying_alike
from ..._numerics.sums import long_dot
from ..._numerics.tiling import sum_tiles
from ..solution import Solution
from .gradient_descent import descend
from .newton import Step, moved, newton_raphson

# Within this many standard deviations of one row, rounding in the loss can hide the gain
# of a step, so a rise of so many roundings is allowed.
_NEAR, _ROUNDINGS = 0.01, 32
# On the way to infinity along an exponential, a step leaves 1/e of the curvature.
_LEAST_CURVATURE_KEPT = 0.6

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


def newton_step(
    theta: Vector, gradient: Vector, hessian: Matrix
) -> tuple[Vector, Array]:
    """A step downhill even where the loss is not convex, and its Newton decrement.

    Parts of the step that θ is too coarse to take do not count in the decrement.
    """
    scale = safe_sqrt(jnp.abs(diagonal_of(hessian)))
    scale = jnp.where(scale > 0, scale, jnp.where(gradient != 0, jnp.abs(gradient), 1))
    values, vectors = jnp.linalg.eigh(hessian / scale / scale[:, None])
    size = jnp.maximum(jnp.abs(values).max(), 1)
    values = jnp.maximum(jnp.abs(values), rounding_level(theta) * size)
    step = -vectors @ ((gradient / scale) @ vectors / values) / scale
    felt = jnp.where(jnp.abs(step) <= eps(theta) * jnp.abs(theta), 0, step)
    return step, jnp.sqrt(values @ ((felt * scale) @ vectors) ** 2)


def by_newton(loss: MeanLoss, start: Vector, tol: Array, max_iter: Array) -> Solution:
    """The residual is the Newton decrement of the last step."""

    def step_from(state: tuple[Vector, Array], _: Array) -> Step:
        theta = state[0]
        value, gradient = jax.value_and_grad(loss.value)(theta)
        step, decrement = newton_step(theta, gradient, loss.hessian(theta))
        roundings = jnp.where(decrement < _NEAR, _ROUNDINGS, 1)
        return Step(
            lambda length: (moved(theta, length, step), decrement),
            lambda length: loss.value(theta + length * step),
            value,
            gradient @ step,
            slack=roundings * eps(value) * loss.magnitude(theta),
        )

    (theta, residual), n_iter = newton_raphson(
        step_from,
        lambda state, stuck: ~(state[1] > tol) | stuck,
        (start, jnp.full_like(tol, jnp.inf)),
        max_iter,
    )
    return Solution.judged(theta, n_iter, residual, tol)


def by_optax(
    loss: MeanLoss,
    start: PyTree,
    optimizer: optax.GradientTransformation,
    tol: Array,
    max_iter: Array,
) -> Solution:
    """The residual is the largest mean score, relative to its root mean square.

    The optimiser sees the parameters as `start` arranges them.
    """

    def flat(tree: PyTree) -> Vector:
        return ravel_pytree(tree)[0]

    def residual(point: PyTree, gradient: PyTree) -> Array:
        spread = jnp.sqrt(loss.score_squares(flat(point)))
        return divide(jnp.abs(flat(gradient)), spread).max()

    found = descend(
        lambda point: loss.value(flat(point)), residual, start, optimizer, tol, max_iter
    )
    return found._replace(point=flat(found.point))


def flattens_out(loss: MeanLoss, theta: Vector, hessian: Matrix) -> Bool[Array, ""]:
    """Whether one more step loses much of the curvature, as on the way to infinity."""
    step, _ = newton_step(theta, loss.gradient(theta), hessian)
    before, after = (step @ h @ step for h in (hessian, loss.hessian(theta + step)))
    return (before > 0) & (after < _LEAST_CURVATURE_KEPT * before)
