"""The information in a fit of any family whose curvature varies (ESL 4.4.1, 8.2.2)."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._contract.data import Data
from ..._contract.linear import Linear
from ..._contract.routes import Routes
from ..._contract.status import Status, flag, ok_status, worst
from ..._numerics.floats import (
    diagonal_of,
    divide,
    eps,
    finite,
    is_out_of_range,
    mask_rows,
    safe_sqrt,
    with_live_stand_in,
)
from ..._numerics.linalg import cholesky_inverse, unit_diagonal
from ..._numerics.sums import long_dot
from ..._numerics.tiling import n_bytes, tile_size, tiled_vmap
from ..._objective.family import Family
from ..._objective.gaussian import Gaussian
from ..._objective.gram import block_gram
from ..._solvers.penalized.row_loss import unit_scores
from ..._solvers.smooth.intercept import null_fit
from ..engine.separation import damped_inverse
from .gaussian import FIT_ROUNDINGS, OFF_OPTIMUM
from .geometry import Geometry
from .inputs import Counts, cluster_covariance, estimates, model_status
from .leverage import Leverage, unless_rounding

# Past this relative error in a variance, the information is singular.
_MOST_ERROR = 0.01
# With fewer for each coefficient, the errors of a robust fit are a third too small, or more.
_CURVED_ROWS = 3


def linear_predictor(data: Data, model: Linear) -> Float[Array, "n *K"]:
    """Rows of no weight get that of the heaviest row."""
    eta = model._scores(jnp.where(data.live[:, None], data.X, model.center))
    return with_live_stand_in(
        eta if data.offset is None else eta + data.offset, data.weight
    )


def informative_geometry(
    data: Data, family: Family, eta: Array, fit_intercept: bool, plain: Any = False
) -> tuple[Geometry, Int[Array, ""]]:
    """Rows count by their information. One that is all but certain has none, however extreme."""
    of_row = _row_information(family, eta, family.response(data))
    trace = lax.map(lambda k: of_row(k)[:, k], jnp.arange(eta[0].size)).sum(axis=0)
    trace = jnp.where(plain, 1, jnp.maximum(trace, 0))
    # With the weights themselves, the total could overflow.
    return Geometry.of(data.reweighted(data.share * trace), fit_intercept)


def pearson_total(
    data: Data, family: Family, eta: Array, y: Array, rank: Int[Array, ""]
) -> tuple[Float[Array, ""], Int[Array, ""]]:
    """The sum of the squared Pearson residuals, and whether it can give the dispersion."""
    total = long_dot(data.weight, family.pearson_squares(eta, y, data.share))
    status = flag(Status.NOT_FINITE, is_out_of_range(total, data.n))
    if family._is_robust:
        # The fit draws `rank` rows to where the loss curves, however narrow that part is.
        curved = data.live & (family.information(eta, y)(jnp.ones_like(eta)) > 0)
        few = curved.sum() < jnp.minimum(_CURVED_ROWS * rank, data.live.sum() // 2)
        status = worst(status, flag(Status.TOO_FEW_ROWS, few))
    return total, status


def _row_information(family: Family, eta: Array, y: Array) -> Callable[[Any], Array]:
    """A function of k, which gives row k of each observation's information."""
    times = family.information(eta, y)
    scores, shape = eta.reshape(len(eta), -1), eta.shape
    return lambda k: times(unit_scores(scores, k).reshape(shape)).reshape(len(eta), -1)


class Inverse(NamedTuple):
    """That of an information matrix, and the coefficients that are `unbounded` by separation.

    It is `usable` unless the fit is separated and these could not be told from the rest.
    """

    matrix: Float[Array, "d d"]
    unbounded: Bool[Array, "k"]
    usable: Bool[Array, ""]
    status: Int[Array, ""]

    @classmethod
    def of(
        cls,
        matrix: Array,
        kept: Array,
        T: Float[Array, "k d"],
        given: Array,
        routes: Routes,
    ) -> "Inverse":
        """The coordinates that are `kept` are orthonormal, and `T` maps them to coefficients."""
        unit, factor = unit_diagonal(matrix, kept)
        separated = given == Status.SEPARATED.value
        inverse = cholesky_inverse(
            jnp.where(separated, jnp.eye(len(unit), dtype=unit.dtype), unit)
        )
        singular = ~(diagonal_of(inverse).max() * eps(unit) < _MOST_ERROR)
        quick = inverse * factor * factor[:, None], jnp.zeros(len(T), bool)

        def damped() -> tuple[Array, Array]:
            held, reference = kept & kept[:, None], jnp.diag(kept).astype(unit.dtype)
            own = jnp.where(held, jnp.where(separated, matrix, reference), 0)
            return damped_inverse(own, reference, lambda V: (T @ V * T).sum(axis=1))

        (inverse, unbounded), route = routes.join(quick, ~separated, damped)
        usable = (given < Status.SEPARATED) | unbounded.any()
        status = worst(route, flag(Status.SINGULAR, singular))
        return cls(jnp.where(singular, jnp.nan, inverse), unbounded, usable, status)


def sandwich_of(
    influence: Float[Array, "n d"], data: Data, counts: Counts
) -> Float[Array, "d d"]:
    """The robust covariance, from how far one observation in each row moves the estimate."""
    if "cluster" in data.per_row:
        return cluster_covariance(data.weight[:, None] * influence, data)
    return long_dot(influence.T * (data.weight * counts.precision), influence)


class LikelihoodFit(NamedTuple):
    """J linear predictors in a geometry's coordinates: one, or log odds against a baseline.

    `residual` is minus the gradient of each row's loss, and `information` is its curvature
    if J is one. `inverse` is that of the total information, over each predictor in turn.
    """

    data: Data
    counts: Counts
    family: Family
    geometry: Geometry
    eta: Float[Array, "n *K"]
    Z: Float[Array, "n r"]
    estimate: Float[Array, "q J"]
    others: Int[Array, "J"]
    compared: Bool[Array, "J"]
    residual: Float[Array, "n J"]
    information: Float[Array, "n"]
    inverse: Float[Array, "Jr Jr"]
    dispersion: Float[Array, ""]
    n_coefficients: Int[Array, ""]
    df: Float[Array, ""]
    status: Int[Array, ""]
    unbounded: Bool[Array, "J q"]
    usable: Bool[Array, ""]

    @classmethod
    def of(cls, data: Data, model: Any, precisions: bool, baseline: int = 0) -> Self:
        given = model_status(model)
        model = model._without_nan(model.status > Status.SEPARATED)
        family, eta = model._family, linear_predictor(data, model)
        y, separated = family.response(data), given == Status.SEPARATED.value
        data = dataclasses.replace(data, unmasked_y=y)
        geometry, route = informative_geometry(
            data, family, eta, model.fit_intercept, separated
        )
        Z = mask_rows(data.live, geometry.coordinates(data.X))
        estimate = estimates(model)
        free = compared = scored = family.scored
        others = jnp.zeros(1, int)
        if eta.ndim > 1:
            others = jnp.asarray(np.delete(np.arange(len(scored)), baseline))
            estimate = (estimate - estimate[:, baseline, None])[:, others]
            compared = scored[others] & scored[baseline]
            # If the baseline is absent, the first class that is present stands in for it.
            free = scored[others] & (scored[baseline] | (scored[others].cumsum() > 1))
        elif baseline:
            estimate = -estimate
        gradient = family.gradient(eta, y).reshape(len(Z), -1)
        residual = mask_rows(data.live, -gradient[:, others])

        of_row, share = _row_information(family, eta, y), data.share[:, None]
        blocks = block_gram(
            Z, lambda j: share * of_row(others[j])[:, others], len(others)
        )
        kept = (free[:, None] & geometry.used).ravel()
        matrix = blocks.transpose(1, 0, 3, 2).reshape(len(kept), -1)
        T = jnp.kron(jnp.eye(len(others), dtype=Z.dtype), geometry.coefficient_map())
        inverse, unbounded, usable, inverted = Inverse.of(
            matrix, kept, T, given, data.routes
        )

        counts, information = Counts.of(data, precisions), of_row(0)[:, 0]
        df, too_few = counts.spare(geometry.rank)
        dispersion = jnp.ones_like(df)
        if family.free_dispersion:
            pearson, measured = pearson_total(data, family, eta, y, geometry.rank)
            lost = is_out_of_range(diagonal_of(inverse).max(), data.n)
            inverted = worst(inverted, measured, flag(Status.NOT_FINITE, lost))
            dispersion = pearson / df
        score = long_dot(residual.T * data.share, Z).ravel()
        rounding = geometry.accuracy + FIT_ROUNDINGS * eps(score)
        allowed = OFF_OPTIMUM * jnp.sqrt(dispersion / df)
        allowed += rounding * jnp.sqrt(family.loss_unit(eta, y, data.share))
        if not family._unitless:
            allowed += (
                rounding
                * jnp.sqrt(long_dot(data.share, information * eta**2))
                / FIT_ROUNDINGS
            )
        impossible = (data.live & jnp.isinf(family.held_out_loss(eta, y))).any()
        far = score @ inverse @ score > allowed**2
        astray = flag(Status.NOT_CONVERGED, far | impossible)
        status = worst(given, route, too_few, astray, inverted)
        if (right := family.separates(eta, y)) is not None:
            # If every row is separated, nothing is left to estimate.
            usable &= ~(separated & (right | ~data.live).all())
        usable &= ~(separated & far) & (status <= Status.SEPARATED)
        inverse = divide(inverse, data.n)
        rows = eta, Z, estimate, others, compared, residual, information
        totals = inverse, dispersion, kept.sum(dtype=jnp.int32), df, status
        return cls(
            data,
            counts,
            family,
            geometry,
            *rows,
            *totals,
            unbounded.reshape(len(others), -1),
            usable,
        )

    @property
    def y(self) -> Array:
        """With a harmless response in rows of no weight."""
        assert self.data.unmasked_y is not None
        return self.data.unmasked_y

    @property
    def sigma(self) -> Float[Array, ""]:
        return safe_sqrt(self.dispersion)

    @property
    def error_unit(self) -> Float[Array, ""] | int:
        """About the size of a standard error, whose square may underflow if `eta` has units."""
        if not self.family.free_dispersion:
            return 1
        unit = self.sigma * jnp.sqrt(diagonal_of(self.inverse).max())
        return lax.stop_gradient(jnp.where(unit > 0, unit, 1))

    def std_error(self, Z: Float[Array, "... r"]) -> Float[Array, "..."]:
        """That of the linear predictor at these coordinates, if J is one."""
        return self.sigma * safe_sqrt((Z @ self.inverse * Z).sum(axis=-1))

    def deviance(self, eta: Float[Array, "n *K"]) -> Float[Array, ""]:
        each = self.family.loss(eta, self.y)
        return 2 * long_dot(self.data.weight, mask_rows(self.data.live, each))

    def log_likelihood(self, deviance: Float[Array, ""]) -> Float[Array, ""]:
        """As in R, the dispersion is the mean deviance, and only Gaussian rows have precisions."""
        family, dispersion = self.family, self.dispersion
        counts = (
            self.counts if isinstance(family, Gaussian) else Counts.of(self.data, False)
        )
        if family.free_dispersion:
            dispersion = deviance / counts.n / counts.precision
        each = family.log_likelihood(self.eta, self.y, dispersion)
        return long_dot(counts.copies, mask_rows(self.data.live, each))

    def null_deviance(self) -> Float[Array, ""]:
        data, eta = self.data, jnp.zeros_like(self.eta)
        if self.geometry.fit_intercept:
            eta += finite(null_fit(self.family, self.y, data.share, data.offset))
        if data.offset is not None:
            eta = with_live_stand_in(eta + data.offset, data.weight)
        return self.deviance(eta)

    def sandwich(
        self, T: Float[Array, "k Jr"], power: float
    ) -> tuple[Float[Array, "k k"], Int[Array, ""]]:
        """The covariance of T times the coordinates, in `error_unit`s, and a status.

        Residuals are divided by this power of I − H.
        """
        residual, status = (
            self._inflated(power) if power else (self.residual, ok_status())
        )
        scores = (residual[:, :, None] * self.Z[:, None]).reshape(len(self.Z), -1)
        influence = scores @ (self.inverse @ T.T) / self.error_unit
        return sandwich_of(influence, self.data, self.counts), status

    def leverage(self) -> Leverage:
        """J must be one."""
        rows = self.Z, self.Z @ self.inverse, self.information, self.residual
        return Leverage.of(*rows, self.data, self.counts, self.geometry.accuracy)

    def _inflated(self, power: float) -> tuple[Float[Array, "n J"], Int[Array, ""]]:
        J, r = len(self.others), self.Z.shape[1]
        if J == 1:
            leverage = self.leverage()
            residual = self.residual - self.information[:, None] * leverage.shift
            return residual / leverage.rest[:, None] ** power, leverage.status
        blocks = self.inverse.reshape(J, r, J, r)

        def one_row(row: tuple[Array, ...]) -> Array:
            # The leverage is the matrix CCᵀL, where CCᵀ is the variance of the indicators
            # and L is that of the scores. Its powers come from the symmetric CᵀLC.
            z, proba, residual, weight = row
            L = weight * jnp.einsum("a,jakb,b->jk", z, blocks, z)
            root = jnp.sqrt(jnp.append(proba, jnp.maximum(1 - proba.sum(), 0)))
            C = (jnp.eye(J, J + 1, dtype=z.dtype) - proba[:, None]) * root
            leverage, vectors = jnp.linalg.eigh(C.T @ L @ C)
            rest = unless_rounding(1 - leverage, self.geometry.accuracy)
            gain = 1 / (rest if power == 1 else rest + jnp.sqrt(rest))
            turned = C @ vectors
            return residual + turned @ (gain * (turned.T @ (L @ residual)))

        proba = self.family.mean(self.eta)[:, self.others]
        rows = self.Z, proba, self.residual, self.counts.left_out
        return tiled_vmap(one_row, rows, tile_size(n_bytes(blocks) // r)), ok_status()
