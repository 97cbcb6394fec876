"""The fit of a family with no columns: its closed form, or else Newton-Raphson."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..._numerics.centering import root_mean_square
from ..._numerics.derivatives import implicit, with_derivative_of
from ..._numerics.floats import divide, eps, finite, in_one_kernel
from ..._numerics.sums import long_dot
from ..._objective.family import Family
from .newton import Step, moved, newton_raphson

# An intercept that recedes by one at each step must not underflow before it is given up.
_MOST_STEPS = 60


class _Null(NamedTuple):
    family: Family
    y: Array
    share: Float[Array, "n"]
    offset: Float[Array, "n"]

    def value(self, level: Array) -> Array:
        return long_dot(self.share, self.family.loss(level + self.offset, self.y))

    def slope(self, level: Array) -> Array:
        return long_dot(self.share, self.family.gradient(level + self.offset, self.y))

    def start(self) -> Float[Array, ""]:
        """The link is unknown, so the usual ones are tried."""
        mean, shift = long_dot(jnp.stack([self.y, self.offset]), self.share)
        guesses = finite(jnp.stack([0 * mean, mean, jnp.log(mean), 1 / mean])) - shift
        values = jax.vmap(self.value)(guesses)
        return guesses[jnp.where(jnp.isnan(values), jnp.inf, values).argmin()]

    def step_from(self, state: tuple[Array, Array], _: Array) -> Step:
        level, (family, y, share, offset) = state[0], self
        eta = level + offset
        each = in_one_kernel(family.gradient(eta, y), family.working_weight(eta, y))
        slope, curvature = long_dot(jnp.stack(each), share)
        step = -divide(slope, curvature)
        size = jnp.abs(level) + root_mean_square(offset, share)
        size += divide(root_mean_square(each[0], share), curvature)
        # The whole step counts. One that the search cuts short is far from the minimum.
        change = divide(jnp.abs(step), size)
        return Step(
            lambda length: (moved(level, length, step), change),
            lambda length: self.value(level + length * step),
            before=None,
            slope=slope * step,
        )

    def at_root(self, level: Array) -> Array:
        return implicit(finite(level), self.slope)


def null_fit(family: Family, y: Array, share: Array, offset: Array | None) -> Array:
    """The intercept, which is infinite if the loss has no minimum."""
    if (level := family.null_fit(y, share, offset)) is not None:
        return level
    null = _Null(family, y, share, jnp.zeros_like(share) if offset is None else offset)
    frozen = lax.stop_gradient(null)
    (level, change), _ = newton_raphson(
        frozen.step_from,
        lambda state, stuck: stuck | (state[1] < eps(share) ** 0.75),
        (frozen.start(), jnp.ones((), share.dtype)),
        jnp.int32(_MOST_STEPS),
    )
    level = jnp.where(change < eps(share) ** 0.4, level, jnp.inf)
    return with_derivative_of(_Null.at_root, level, null, level)
