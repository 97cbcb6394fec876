"""A penalised linear model, as a public function states it."""

import dataclasses
from typing import Any

import jax

from .._contract.sample import Sample
from .._contract.settings import design_options, stopping
from .._contract.tables.terms import Levels
from .family import Family
from .penalty import Penalty


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Objective:
    """Minimise `mean(family.loss(intercept + X @ coef, y)) + alpha·penalty(coef)`.

    If `summed`, the loss is a sum over the rows and not their mean. `limits` holds `tol`
    and `max_iter`. An `optimizer` takes the place of Newton's method. `levels` describes any
    factors, to a solver that needs a design of full rank.
    """

    family: Family
    penalty: Penalty
    limits: Any
    fit_intercept: bool = dataclasses.field(metadata={"static": True})
    standardize: bool = dataclasses.field(metadata={"static": True})
    summed: bool = dataclasses.field(default=False, metadata={"static": True})
    optimizer: Any = dataclasses.field(default=None, metadata={"static": True})
    levels: Levels | None = None

    @classmethod
    def checked(
        cls,
        sample: Sample,
        family: Family,
        penalty: Penalty,
        fit_intercept: Any,
        standardize: Any,
        tol: Any,
        max_iter: Any,
    ) -> "Objective":
        """With its solver's default limits. Newton's `tol` is looser, since a step follows."""
        squared = family.constant_curvature
        tol32, tol64, steps = (1e-6, 1e-9, 10_000) if squared else (3e-5, 1e-7, 100)
        max_iter = steps if max_iter is None else max_iter
        limits = stopping(tol, max_iter, sample.dtype, tol32=tol32, tol64=tol64)
        options: dict[str, Any] = design_options(fit_intercept, standardize)
        levels = None if squared else Levels.of(sample.schema.terms)
        return cls(family, penalty, limits, **options, levels=levels)

    @property
    def has_closed_form(self) -> bool:
        return self.penalty.l1_ratio is None and self.family.constant_curvature
