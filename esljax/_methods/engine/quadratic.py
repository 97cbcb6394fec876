"""Squared loss with an L1 term, by proximal gradient on one Gram matrix."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._contract.data import Data
from ..._contract.linear import Coefficients
from ..._contract.routes import Routes
from ..._numerics.tiling import tile_size
from ..._objective.design import Design, Response, by_one_gram
from ..._objective.gram import Gram
from ..._objective.objective import Objective
from ..._solvers.penalized.elastic_net import Penalties, SquaredLoss, solve_elastic_net
from ..._solvers.penalized.hessians import is_tall
from ..._solvers.solution import Solution
from .problem import Fitted, Problem, from_largest


class SparseQuadratic(Problem):
    """Folds are subtracted from `gram`. It is None for a wide design, and for a small one."""

    response: Response
    loss: SquaredLoss
    gram: Gram | None

    @classmethod
    def of(cls, data: Data, objective: Objective) -> "SparseQuadratic":
        options = objective.fit_intercept, objective.standardize
        tall, single = is_tall(data.given_X), data.y.ndim == 1
        if tall and single and data.routes is Routes.SCREENED:
            design, response, matrix = by_one_gram(data.less_offset(), *options)
            loss = SquaredLoss.of(design, matrix[:-1, :-1], matrix[-1, :-1])
            return cls(data, objective, response, loss, None)
        response = Response.of(data.less_offset(), objective.fit_intercept)
        gram: Gram | None
        if tall and single:
            design, gram, cross = Design.with_gram(data, response.values, *options)
        else:
            design, cross = Design.of(data, *options), None
            gram = design.gram() if tall else None
        loss = SquaredLoss.of(design, None if gram is None else gram.matrix, cross)
        return cls(data, objective, response, loss, gram)

    def without(self, held: Data, train: Data) -> "SparseQuadratic":
        if self.gram is None:
            return self.of(train, self.objective)
        loss = SquaredLoss.of(*self.loss.design.without(self.gram, held, train))
        response = Response.of(train.less_offset(), self.objective.fit_intercept)
        return SparseQuadratic(train, self.objective, response, loss, None)

    def _each_response(self, function: Callable[..., Any], *arrays: Any) -> Any:
        X = self.data.given_X
        tile = tile_size((min(X.shape) ** 2 + sum(X.shape)) * X.itemsize)
        return self.response.each(function, tile, *arrays)

    def _solve(
        self, alphas: Float[Array, "steps *t"], init: Coefficients | None
    ) -> Solution:
        design, response, objective = self.loss.design, self.response, self.objective
        unit, shape = design.penalty_unit, response.scale.shape

        def solve(y: Array, y_scale: Array, alphas: Array, start: Array) -> Solution:
            penalties = Penalties(objective.penalty, alphas, unit, y_scale)
            (tol, max_iter), routes = objective.limits, self.data.routes
            return solve_elastic_net(
                self.loss, y, penalties, start, tol, max_iter, routes
            )

        start = jnp.zeros((len(unit), *shape), unit.dtype)
        start = start if init is None else response.scaled(design, init.coef)
        each = jnp.broadcast_to(alphas.T, (*shape, len(alphas))).T
        b, *rest = self._each_response(
            solve, response.values, response.scale, each, start
        )
        return Solution(b, *(a.max(axis=-1) if shape else a for a in rest))

    def _fitted(self, found: Solution, alpha: Array) -> Fitted:
        coefficients = self.response.coefficients(self.loss.design, found.point)
        return Fitted(found.status, coefficients, alpha, found.n_iter, found.residual)

    def fit(self, alpha: Float[Array, "*t"], init: Coefficients | None) -> Fitted:
        found = self._solve(alpha[None], init)
        return self._fitted(jax.tree.map(lambda leaf: leaf[0], found), alpha)

    def path(self, alphas: Float[Array, "steps"]) -> Fitted:
        solve = functools.partial(self._solve, init=None)
        unordered = self.loss.takes_pivots(
            self.objective.penalty.groups, self.data.routes
        )
        found = solve(alphas) if unordered else from_largest(solve, alphas)
        return self._fitted(found, alphas)

    def largest_alpha(self) -> Float[Array, ""]:
        penalty, y = self.objective.penalty, self.response.values
        free = None if penalty.factor is None else penalty.factor == 0
        at_null = functools.partial(self.loss.null_gradient, free=free)
        gradient = self._each_response(at_null, y) * self.response.scale
        return penalty.largest_alpha(gradient, self.loss.design.penalty_unit)
