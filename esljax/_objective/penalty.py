"""The elastic net penalty, of which ridge and the lasso are the two ends (ESL 3.54)."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._contract.arrays import as_array, by_label, require
from .._contract.labels import NO_CLASS, distinct_codes
from .._contract.sample import Sample
from .._contract.settings import (
    Setting,
    choice,
    fraction,
    is_plain_zero,
    penalty_factors,
)
from .._contract.status import is_traced
from .._numerics.floats import divide, eps
from .groups import Groups

# Pure ridge zeroes nothing, so its grid starts where this much L1 would (as in glmnet).
_LEAST_L1_RATIO = 1e-3
# A grid starts this many roundings high, so that rounding lets no column in.
_MARGIN = 64
# Among correlated columns, a group that is left out by a hair can have a large coefficient. So
# its violation counts this many times.
_ENTRY_WEIGHT = 10
# A weight of fewer roundings than this decides a wide fit's coefficients to under three digits.
_FAINT = 1000


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Penalty:
    """`Σ factor·(l1_ratio·|coef| + (1 − l1_ratio)·coef²/2)`.

    Ridge has no `l1_ratio`, and equal penalties have no `factor`, so neither is compiled.
    With `groups`, the L1 term is Σ √size·‖factor·coef‖ over them.
    """

    factor: Float[Array, "p"] | Setting | None
    l1_ratio: Any = None
    groups: Groups | None = None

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

    def grouped(self, sample: Sample, column_groups: Any) -> "Penalty":
        """With an id for each column, with "terms", or with None."""
        if column_groups is None:
            return self
        names, p = sample.schema.feature_names, sample.n_columns
        if isinstance(column_groups, str):
            choice("column_groups", column_groups, ["terms"])
            column_groups = sample.schema.term_ids(p)
        ids = as_array("column_groups", by_label("column_groups", column_groups, names))
        if ids.shape != (p,):
            raise ValueError(
                f"column_groups must hold an id for each of {p} columns, not shape {ids.shape}."
            )
        if self.l1_ratio is None:
            raise ValueError(
                "column_groups applies to the L1 term, so pass l1_ratio above 0."
            )
        if is_traced(ids):
            _, first, codes = jnp.unique(ids, True, True, size=p)
            return dataclasses.replace(
                self, groups=Groups(first[codes].astype(jnp.int32))
            )
        _, known = distinct_codes("column_groups", np.asarray(ids))
        require("column_groups", ids, known != NO_CLASS, "given for every column")
        places: Any = np.unique(known, return_index=True)[1][known].astype(np.int32)
        alone = known.max() + 1 == p
        return self if alone else dataclasses.replace(self, groups=Groups(places))

    def _root_sizes(self, like: Float[Array, "p"]) -> Array | int:
        return 1 if self.groups is None else self.groups.norms(jnp.ones_like(like))

    def factors(self, like: Float[Array, "p"]) -> Float[Array, "p"]:
        return jnp.ones_like(like) if self.factor is None else jnp.asarray(self.factor)

    def at(self, alpha: Array, unit: Float[Array, "p"]) -> "ScaledPenalty":
        """`alpha` times the penalty, on coefficients `b = coef / unit`."""
        weight = alpha * self.factors(unit) * unit
        if self.l1_ratio is None:
            return ScaledPenalty(jnp.zeros_like(weight), weight * unit)
        l1, l2 = self.l1_ratio * weight, (1 - self.l1_ratio) * weight * unit
        if self.groups is None:
            return ScaledPenalty(l1, l2)
        return ScaledPenalty(l1 * self._root_sizes(unit), l2, self.groups)

    def largest_alpha(
        self, gradient: Float[Array, "p *t"], unit: Float[Array, "p"]
    ) -> Float[Array, ""]:
        """The least that zeroes every penalised coefficient, given the loss's gradient there."""
        l1_ratio = jnp.maximum(
            0 if self.l1_ratio is None else self.l1_ratio, _LEAST_L1_RATIO
        )
        needed = divide(jnp.abs(gradient.T), self.factors(unit) * unit)
        if self.groups is not None:
            needed = self.groups.norms(needed.ravel()) / self._root_sizes(unit)
        largest = needed.max() / l1_ratio
        return jnp.where(largest > 0, largest, 1) * (1 + _MARGIN * eps(gradient))


class ScaledPenalty(NamedTuple):
    """`Σ l1·|b| + ½·Σ l2·b²`, in a solver's units. `groups` change the first term."""

    l1: Array
    l2: Array
    groups: Groups | None = None

    @property
    def free(self) -> Array:
        """Which coefficients are not penalised."""
        return (self.l1 == 0) & (self.l2 == 0)

    def is_lost_to_rounding(self, share: Float[Array, "n"]) -> Bool[Array, ""]:
        """Whether it is too faint for more columns than these rows could determine."""
        weight = self.l1 + self.l2
        faint = (weight > 0) & (weight < _FAINT * eps(weight))
        return faint.sum() >= (share > 0).sum()

    def value(self, b: Array) -> Float[Array, ""]:
        first = self.l1 * jnp.abs(b) if self.groups is None else b * self.l1_slope(b, b)
        return (first + self.l2 * b**2 / 2).sum()

    def l1_change(self, b: Array, new: Array) -> Float[Array, ""]:
        if self.groups is not None:
            return self.groups.change(b, new, self.l1)
        return (self.l1 * (jnp.abs(new) - jnp.abs(b))).sum()

    def support(self, b: Array) -> Array:
        """Where the penalty is smooth about `b`."""
        if self.groups is not None:
            return self.groups.support(b, self.l1)
        return (b != 0) | (self.l1 == 0)

    def l1_slope(self, b: Array, minimum: Array) -> Array:
        """The first term's gradient on the support, for a `b` near the `minimum`."""
        if self.groups is not None:
            return self.groups.slope(b, self.l1)
        return self.l1 * jnp.sign(minimum)


def soft_threshold(b: Array, l1: Array) -> Array:
    """The proximal step of Σ l1·|b| (ESL Table 3.4)."""
    return b - jnp.clip(b, -l1, l1)


def violation(
    b: Array, gradient: Array, l1: Array, groups: Groups | None = None
) -> Array:
    """How far each entry is from its optimality condition, given the smooth part's gradient."""
    if groups is None:
        at_zero = jnp.maximum(jnp.abs(gradient) - l1, 0)
        return jnp.where(b == 0, at_zero, jnp.abs(gradient + l1 * jnp.sign(b)))
    excess = 1 - 1 / jnp.maximum(groups.pressure(gradient, l1), 1)
    at_zero = _ENTRY_WEIGHT * excess * jnp.abs(gradient)
    return jnp.where(
        groups.support(b, l1), jnp.abs(gradient + groups.slope(b, l1)), at_zero
    )
