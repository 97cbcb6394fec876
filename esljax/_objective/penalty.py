"""The elastic net penalty, of which ridge and the lasso are the two ends (ESL 3.54)."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._contract.data import Sample
from .._contract.settings import Setting, fraction, is_plain_zero, penalty_factors
from .._numerics.floats import divide, eps

# Pure ridge zeroes nothing, so its grid starts where this much L1 would (as in glmnet).
_LEAST_L1_RATIO = 1e-3
# A grid starts this many roundings high, so that rounding lets no column in.
_MARGIN = 64


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Penalty:
    """`Σ factor·(l1_ratio·|coef| + (1 − l1_ratio)·coef²/2)`.

    Ridge has no `l1_ratio`, and equal penalties have no `factor`, so neither is compiled.
    """

    factor: Float[Array, "p"] | Setting | None
    l1_ratio: Any = None

    _padding: ClassVar = {"factor": "edge"}

    @classmethod
    def ridge(cls, sample: Sample, penalty_factor: Any) -> "Penalty":
        if penalty_factor is None:
            return cls(None)
        names = sample.schema.feature_names
        return cls(penalty_factors(penalty_factor, sample.n_columns, names))

    @classmethod
    def elastic_net(
        cls, sample: Sample, penalty_factor: Any, l1_ratio: Any
    ) -> "Penalty":
        factor = cls.ridge(sample, penalty_factor).factor
        return cls(factor, fraction("l1_ratio", l1_ratio))

    @classmethod
    def either(cls, sample: Sample, penalty_factor: Any, l1_ratio: Any) -> "Penalty":
        """A plain zero compiles no L1 solver. Any other value does, and never recompiles."""
        if is_plain_zero(l1_ratio):
            return cls.ridge(sample, penalty_factor)
        return cls.elastic_net(sample, penalty_factor, l1_ratio)

    def factors(self, like: Float[Array, "p"]) -> Float[Array, "p"]:
        return jnp.ones_like(like) if self.factor is None else jnp.asarray(self.factor)

    def at(self, alpha: Array, unit: Float[Array, "p"]) -> "ScaledPenalty":
        """`alpha` times the penalty, on coefficients `b = coef / unit`."""
        weight = alpha * self.factors(unit) * unit
        if self.l1_ratio is None:
            return ScaledPenalty(jnp.zeros_like(weight), weight * unit)
        return ScaledPenalty(
            self.l1_ratio * weight, (1 - self.l1_ratio) * weight * unit
        )

    def largest_alpha(
        self, gradient: Float[Array, "p *t"], unit: Float[Array, "p"]
    ) -> Float[Array, ""]:
        """The least that zeroes every penalised coefficient, given the loss's gradient there."""
        l1_ratio = jnp.maximum(
            0 if self.l1_ratio is None else self.l1_ratio, _LEAST_L1_RATIO
        )
        largest = (
            divide(jnp.abs(gradient.T), self.factors(unit) * unit).max() / l1_ratio
        )
        return jnp.where(largest > 0, largest, 1) * (1 + _MARGIN * eps(gradient))


class ScaledPenalty(NamedTuple):
    """`Σ l1·|b| + ½·Σ l2·b²`, in a solver's units."""

    l1: Array
    l2: Array

    @property
    def free(self) -> Array:
        """Which coefficients are not penalised."""
        return (self.l1 == 0) & (self.l2 == 0)

    def value(self, b: Array) -> Float[Array, ""]:
        return (self.l1 * jnp.abs(b) + self.l2 * b**2 / 2).sum()

    def support(self, b: Array) -> Array:
        """Where the penalty is smooth about `b`."""
        return (b != 0) | (self.l1 == 0)


def soft_threshold(b: Array, l1: Array) -> Array:
    """The proximal step of Σ l1·|b| (ESL Table 3.4)."""
    return b - jnp.clip(b, -l1, l1)


def violation(b: Array, gradient: Array, l1: Array) -> Array:
    """How far each entry is from its optimality condition, given the smooth part's gradient."""
    at_zero = jnp.maximum(jnp.abs(gradient) - l1, 0)
    return jnp.where(b == 0, at_zero, jnp.abs(gradient + l1 * jnp.sign(b)))
