"""The problem ½·bᵀHb − linearᵀb + Σ l1·|b|, and how far a point is from solving it."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.floats import divide, safe_sqrt
from ..._objective.groups import Groups
from ..._objective.penalty import violation
from .hessians import Hessian


class Iterate(NamedTuple):
    b: Float[Array, "d"]
    gradient: Float[Array, "d"]
    n_iter: Int[Array, ""]


def gradient_scale(b: Array, diagonal: Array) -> Float[Array, ""]:
    """The size of the terms in the gradient, whose rounding limits its accuracy."""
    return 1 + jnp.sqrt(b @ (diagonal * b))


def relative_violation(
    b: Array, gradient: Array, l1: Array, diagonal: Array, groups: Groups | None = None
) -> Array:
    """The worst `violation`, in columns of unit curvature and relative to `gradient_scale`."""
    worst = divide(violation(b, gradient, l1, groups), safe_sqrt(diagonal)).max()
    return worst / gradient_scale(b, diagonal)


@dataclasses.dataclass(frozen=True)
class Quadratic:
    """The problem, whose gradient at zero is of size one or less, and when to stop."""

    hessian: Hessian
    linear: Float[Array, "d"]
    l1: Float[Array, "d"]
    tol: Float[Array, ""]
    max_iter: Array
    groups: Groups | None = None

    def at(self, b: Array, n_iter: Array) -> Iterate:
        return Iterate(b, self.hessian.times(b) - self.linear, n_iter)

    def residual(self, point: Iterate) -> Float[Array, ""]:
        diagonal = self.hessian.diagonal
        return relative_violation(
            point.b, point.gradient, self.l1, diagonal, self.groups
        )

    def enters(self, gradient: Array) -> Bool[Array, "d"]:
        """Which coefficients this gradient would move from zero."""
        if self.groups is None:
            return jnp.abs(gradient) > self.l1
        return self.groups.pressure(gradient, self.l1) > 1

    def unfinished(self, point: Iterate) -> Bool[Array, ""]:
        return (self.residual(point) > self.tol) & (point.n_iter < self.max_iter)
