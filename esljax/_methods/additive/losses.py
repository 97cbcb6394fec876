"""The loss of an additive model on its design, for the search among its penalties.

θ holds the coefficients of the scaled columns, and last the intercept.
"""

import abc
import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Float

from ..._contract.data import Data
from ..._contract.linear import Coefficients
from ..._contract.status import ok_status
from ..._numerics.floats import divide, eps, mask_rows
from ..._numerics.serial_lapack import cholesky
from ..._numerics.sums import long_dot, tall_times_column
from ..._objective.design import Design, Response
from ..._objective.family import Family
from ..._objective.gaussian import GAUSSIAN
from ..._objective.negative_binomial import NegativeBinomial
from ..._objective.objective import Objective
from ..._objective.penalty import Penalty
from ..._solvers.smooth.restricted import Bounds, PenalizedLoss, Theta, regular
from ..._solvers.solution import Solution
from ..engine.likelihood import Likelihood
from ..engine.overdispersed import Overdispersed, at_log_theta, log_theta_range

# The sums of squares are taken about a fit with this small ridge, so that they do not cancel.
_ANCHOR_RIDGE = 1e-4
_LEAST_CORRECTION = 0.1


class Measures(NamedTuple):
    """At a fit: the family, the expected Hessian of the loss, and means over the rows.

    `dispersion` has not yet been corrected for the degrees of freedom.
    """

    family: Family
    information: Float[Array, "q q"]
    deviance: Float[Array, ""]
    dispersion: Float[Array, ""]


class AdditiveLoss(PenalizedLoss):
    """Half the mean deviance is `unit` times this loss, and a score is `eta_unit` times Aθ.

    `spare` is n less the number of coefficients that no penalty touches.
    """

    design: Design
    n: Float[Array, ""]
    spare: Float[Array, ""]
    unit: Float[Array, ""]
    eta_unit: Float[Array, ""]
    null: Theta

    @abc.abstractmethod
    def finished(
        self, l2: Theta, extra: Array, theta: Theta
    ) -> tuple[Coefficients, Measures]:
        """The fit at the minimum `theta`, with its derivatives."""

    def extra_bounds(self) -> Bounds:
        return Bounds(*jnp.zeros((3, 0), self.n.dtype))


def _solved(matrix: Float[Array, "q q"], rhs: Theta) -> Theta:
    unit, factor = regular(matrix)
    return factor * cho_solve((cholesky(unit), True), factor * rhs)


class Squares(AdditiveLoss):
    """Squared loss needs the rows only once: for its value and slope at `null`, and its Hessian."""

    response: Response
    value: Float[Array, ""]
    slope: Theta
    products: Float[Array, "q q"]

    @classmethod
    def of(cls, data: Data, spare: Array) -> "Squares":
        data = data.less_offset()
        design, response = Design.of(data), Response.of(data, True)
        A, y, unit = design.Z_and_ones, response.values, response.scale
        products = long_dot(data.share * A.T, A)
        damped = products + _ANCHOR_RIDGE * jnp.eye(len(products), dtype=A.dtype)
        anchor = _solved(*lax.stop_gradient((damped, long_dot(data.share * y, A))))
        miss = A @ anchor - y
        sums = long_dot(data.share, miss**2) / 2, long_dot(data.share * miss, A)
        return cls(
            design, data.n, spare, unit**2, unit, anchor, response, *sums, products
        )

    def solve(self, l2: Theta, extra: Array, start: Theta) -> Solution:
        theta = self.at_minimum(l2, extra, start)
        return Solution(
            theta,
            n_iter=jnp.int32(0),
            residual=jnp.zeros_like(self.n),
            status=ok_status(),
        )

    def at_minimum(self, l2: Theta, extra: Array, theta: Theta) -> Theta:
        return _solved(
            self.products + jnp.diag(l2), self.products @ self.null - self.slope
        )

    def hessian(self, extra: Array, theta: Theta) -> Float[Array, "q q"]:
        return self.products

    def precision(self, l2: Theta, extra: Array, theta: Theta) -> Float[Array, ""]:
        step = theta - self.null
        loss = self.value + step @ (self.slope + self.products @ step / 2)
        return self.spare / jnp.maximum(2 * loss + l2 @ theta**2, eps(l2) ** 1.5)

    def precision_df(self) -> Array:
        return self.spare

    def finished(
        self, l2: Theta, extra: Array, theta: Theta
    ) -> tuple[Coefficients, Measures]:
        A, y, share = self.design.Z_and_ones, self.response.values, self.design.share
        theta = self.at_minimum(l2, extra, theta)
        # One step of refinement wins back the digits that the normal equations lose.
        gradient = long_dot(share * (A @ theta - y), A) + l2 * theta
        theta -= _solved(self.products + jnp.diag(l2), gradient)
        squares = self.unit * long_dot(share, (A @ theta - y) ** 2)
        _, _, center, remainder = self.response.columns
        b = theta * self.eta_unit
        coefficients = self.design.in_user_units(b[:-1], b[-1] + remainder, center)
        return coefficients, Measures(GAUSSIAN, self.products, squares, squares)


def _skewness(family: Family, eta: Float[Array, "n"], y: Array) -> Float[Array, "n"]:
    """V′(μ)·(y − μ)/V(μ), by which Fletcher (2012) corrects Pearson's estimate, as mgcv does."""
    ones = jnp.ones_like(eta)

    def variance(eta: Array) -> tuple[Array, tuple[Array, Array]]:
        mean, slope = jax.jvp(family.mean, (eta,), (ones,))
        return divide(slope**2, family.information(eta, y)(ones)), (mean, slope)

    value, change, (mean, slope) = jax.jvp(variance, (eta,), (ones,), has_aux=True)
    return divide(change, value) * divide(y - mean, slope)


class Deviances(AdditiveLoss):
    """Any other family, by the engine of `glm`. An unknown theta is `extra`, as its logarithm."""

    problem: Likelihood

    @classmethod
    def of(cls, data: Data, spare: Array, objective: Objective) -> "Deviances":
        family = objective.family
        if isinstance(family, NegativeBinomial) and family.theta is None:
            problem = Overdispersed.of(data, objective).first
        else:
            problem = Likelihood.of(data, objective)
        eta_unit = problem.loss.eta_unit
        units = problem.unit, jnp.ones_like(data.n) if eta_unit is None else eta_unit
        return cls(problem.design, data.n, spare, *units, problem.null[:, 0], problem)

    def _family(self, extra: Array) -> Family:
        family: Any = self.problem.loss.family
        return family._at_log_theta(extra[0]) if len(extra) else family

    def _at(self, l2: Theta, extra: Array) -> Likelihood:
        """Its penalty at an alpha of one is `l2`."""
        problem = self.problem
        if len(extra):
            problem = at_log_theta(problem, self._mean(problem.loss.y), extra[0])
        factor = l2[:-1] * self.unit * (self.design.scale / self.eta_unit) ** 2
        objective = dataclasses.replace(problem.objective, penalty=Penalty(factor))
        return dataclasses.replace(problem, objective=objective)

    def _eta(self, theta: Theta) -> Float[Array, "n"]:
        loss = self.problem.loss
        return loss.eta(loss.plus_offset(tall_times_column(loss.A, theta)[:, None]))

    def _gram(self, weight: Float[Array, "n"]) -> Float[Array, "q q"]:
        loss = self.problem.loss
        return long_dot(loss.share * weight * self.eta_unit**2 * loss.A.T, loss.A)

    def _mean(self, values: Float[Array, "n"]) -> Float[Array, ""]:
        return long_dot(self.design.share, mask_rows(self.design.share > 0, values))

    def solve(self, l2: Theta, extra: Array, start: Theta) -> Solution:
        found = self._at(l2, extra).solve(
            jnp.ones_like(self.n), start[:, None], self.problem.null
        )
        status = jnp.maximum(found.status, self.problem.status)
        return found._replace(point=found.point[:, 0], status=status)

    def at_minimum(self, l2: Theta, extra: Array, theta: Theta) -> Theta:
        loss = self._at(l2, extra).penalized(jnp.ones_like(self.n))
        return loss.at_minimum(theta[:, None])[:, 0]

    def hessian(self, extra: Array, theta: Theta) -> Float[Array, "q q"]:
        eta, y = self._eta(theta), self.problem.loss.y
        return self._gram(self._family(extra).laplace_weight(eta, y))

    def precision(self, l2: Theta, extra: Array, theta: Theta) -> Float[Array, ""]:
        family, total = self._family(extra), self.n * self.unit
        if not family.free_dispersion:
            return total
        loss = (
            self._mean(family.loss(self._eta(theta), self.problem.loss.y)) / self.unit
        )
        deviance = total * jnp.maximum(2 * loss + l2 @ theta**2, eps(l2) ** 1.5)
        dispersion = family.restricted_dispersion(
            jnp.where(total > 0, deviance, 1), self.n, self.spare
        )
        return total / dispersion

    def precision_df(self) -> Array | None:
        return self.spare if self.problem.loss.family.free_dispersion else None

    def extra_slope(self, extra: Array, theta: Theta) -> Array:
        if not len(extra):
            return extra
        family: Any = self._family(extra)
        return (
            -self.n
            * self._mean(family.theta_score(self._eta(theta), self.problem.loss.y))[
                None
            ]
        )

    def extra_bounds(self) -> Bounds:
        if not self.problem.loss.family._fits_parameter:
            return super().extra_bounds()
        low, high = log_theta_range(lax.stop_gradient(self._mean(self.problem.loss.y)))
        return Bounds(low[None], 0 * low[None], high[None])

    def finished(
        self, l2: Theta, extra: Array, theta: Theta
    ) -> tuple[Coefficients, Measures]:
        theta, family = self.at_minimum(l2, extra, theta), self._family(extra)
        eta, y = self._eta(theta), self.problem.loss.y
        dispersion = jnp.ones_like(self.n)
        if family.free_dispersion:
            pearson = self._mean(family.pearson_squares(eta, y, self.design.share))
            correction = 1 + self._mean(_skewness(family, eta, y))
            dispersion = pearson / jnp.maximum(correction, _LEAST_CORRECTION)
        return self.problem.unpacked(theta[:, None]), Measures(
            family,
            self._gram(family.information(eta, y)(jnp.ones_like(eta))),
            2 * self._mean(family.loss(eta, y)),
            dispersion,
        )
