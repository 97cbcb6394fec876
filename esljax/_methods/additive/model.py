"""A fitted additive model."""

from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..._contract.model import Regressor
from ..._contract.programs import Plan
from ..._contract.sample import require_one_column
from ..._contract.status import Status
from ..._numerics.floats import safe_sqrt
from ..._objective.family import Family
from ..._objective.gram import with_ones
from ..linear.glm import require_offset
from .basis import AdditiveBasis


class AdditiveModel(Regressor, kind="gam"):
    """A fit whose mean is `family.mean(intercept + the terms + offset)`.

    `df` is the trace of the hat matrix, intercept included, and `term_df` has each term's part of
    it. `alpha` holds the penalty on each curve, and two for a surface. `deviance` is summed over
    the training rows. `residual` is the largest slope of the restricted likelihood, relative to
    how large it could be.
    """

    basis: AdditiveBasis
    basis_coef: Float[Array, "q"]
    center: Float[Array, "q"]
    level: Float[Array, ""]
    # Its product with its transpose is the covariance of `basis_coef`, and last of `level`.
    covariance_root: Float[Array, "q+1 q+1"]
    alpha: Float[Array, "penalties"]
    df: Float[Array, ""]
    term_df: Float[Array, "terms"]
    # Each term's part of tr(2F − F²), for the F whose trace is `df`. Tests take it as their rank.
    reference_df: Float[Array, "terms"]
    dispersion: Float[Array, ""]
    deviance: Float[Array, ""]
    n_iter: Int[Array, ""]
    residual: Float[Array, ""]
    family: Family
    has_offset: bool = eqx.field(static=True)
    n_columns: int = eqx.field(static=True)

    fit_intercept: ClassVar[bool] = True
    trainable_fields = ("basis_coef", "level")
    _plan = Plan("m")
    _remedies = {
        Status.NOT_CONVERGED: (
            "the smoothing parameters did not settle. Raise max_iter, lower n_knots, give "
            "alpha, or use float64."
        ),
        Status.SINGULAR: (
            "singular at this precision: the linear parts of the terms are collinear, a smooth "
            "column is extremely skewed, or a given alpha is too small. Drop a column, take the "
            "logarithm of a skewed one, or use float64."
        ),
        Status.SEPARATED: (
            "the likelihood has no finite maximum: the linear parts of the terms separate the "
            "classes, or mark a group whose counts are all zero. Drop the columns that do."
        ),
    }

    @property
    def n_features(self) -> int:
        return self.n_columns

    @property
    def terms(self) -> tuple[str, ...]:
        """The name of each term: first the linear ones, and then each curve or surface."""
        return self.basis.layout.names(self.schema, self.n_columns)

    @property
    def coef(self) -> Float[Array, "linear"]:
        """The coefficients of the columns that are not smooth, in their order."""
        return self.basis_coef[..., : len(self.basis.layout.linear_columns)]

    @property
    def coef_names(self) -> tuple[str, ...]:
        """The name of each entry of `coef`."""
        names = self.schema.column_names(self.n_columns)
        return tuple(names[j] for j in self.basis.layout.linear_columns)

    @property
    def intercept(self) -> Float[Array, ""]:
        """The constant beside the linear columns, and beside curves that sum to zero."""
        return self.level - (self.center * self.basis_coef).sum(axis=-1)

    def _deviations(self, X: Float[Array, "m p"]) -> Float[Array, "m q"]:
        return self.basis(X) - self.center

    def _eta(self, deviations: Float[Array, "m q"], offset: Any) -> Float[Array, "m"]:
        require_offset(self.has_offset, offset)
        require_one_column("offset", offset)
        return (
            self.level
            + deviations @ self.basis_coef
            + (0 if offset is None else offset)
        )

    def output(self, X: Float[Array, "m p"], offset: Any = None) -> Float[Array, "m"]:
        return self.family.mean(self._linear_predictor(X, offset))

    def linear_predictor(self, X: Any, **per_row: Any) -> Float[Array, "m"]:
        """The prediction on the scale of the link. It takes any `offset=` too."""
        return self._evaluate(AdditiveModel._linear_predictor, X, **per_row)

    def _linear_predictor(
        self, X: Float[Array, "m p"], offset: Any = None
    ) -> Float[Array, "m"]:
        return self._eta(self._deviations(X), offset)

    def std_error(self, X: Any, **per_row: Any) -> Float[Array, "m"]:
        """That of each prediction, on the scale of the mean. It takes any `offset=` too."""
        return self._evaluate(AdditiveModel._std_error, X, **per_row)

    def _std_error(
        self, X: Float[Array, "m p"], offset: Any = None
    ) -> Float[Array, "m"]:
        deviations = self._deviations(X)
        error = row_lengths(with_ones(deviations) @ self.covariance_root)
        return jnp.abs(
            jax.jvp(self.family.mean, (self._eta(deviations, offset),), (error,))[1]
        )

    def partial_effects(
        self, X: Any
    ) -> tuple[Float[Array, "m terms"], Float[Array, "m terms"]]:
        """Each term's part of the linear predictor at each row, and its standard error.

        A linear term is measured from its mean. The curve of a level is zero in the other rows.
        """
        return self._evaluate(AdditiveModel._partial_effects, X)

    def _partial_effects(
        self, X: Float[Array, "m p"], offset: Any = None
    ) -> tuple[Array, Array]:
        layout = self.basis.layout
        linear = jnp.arange(len(self.center)) < len(layout.linear_columns)
        columns = self.basis(X) - self.center * linear
        effects = [columns[:, part] @ self.basis_coef[part] for part in layout.parts]
        errors = [
            row_lengths(columns[:, part] @ self.covariance_root[part])
            for part in layout.parts
        ]
        return jnp.stack(effects, axis=1), jnp.stack(errors, axis=1)


def row_lengths(rows: Float[Array, "m r"]) -> Float[Array, "m"]:
    return safe_sqrt((rows**2).sum(axis=1))
