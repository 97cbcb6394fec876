"""Minimise ½·Σ share·(y − Zb)² + Σ l1·|b| + ½·Σ l2·b², along a sequence of penalties.

This is the elastic net (Zou and Hastie, 2005; ESL 18.4), for one response of unit size.
The Hessian is constant, so it is formed once, and each penalty is one `Quadratic`.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..._contract.routes import Routes
from ..._contract.status import Status
from ..._numerics.branches import only_if, select
from ..._numerics.derivatives import implicit_on_support, with_derivative_of
from ..._numerics.floats import eps
from ..._numerics.sharding import varying_alike
from ..._numerics.sums import column_sums, long_dot
from ..._numerics.tiling import reduce_rows
from ..._objective.design import Design
from ..._objective.penalty import Penalty, ScaledPenalty
from ..solution import Solution
from .group_hessians import solve_with_group_term
from .hessians import Columns, Dense, is_tall
from .pivoting import MOST_PIVOTS, by_pivoting
from .proximal import EXACT_COLUMNS, minimize
from .quadratic_problem import Quadratic, relative_violation
from .support import Settled, has_enough_ridge, is_correlated, settle
from .warm_starts import along_path

# A tolerance below this, such as the lasso's default, asks for all that float32 can give.
_WORKING_PRECISION = 1e-5
# A lone fit aims this many times past `tol`, but no nearer to rounding than that, so that
# a column on the point of entering is not missed.
_OVERSHOOT = 1000
# The share of the response's variance that the Gram matrix's rounding may put in doubt.
_MOST_DOUBT = 3e-3


def cancels(b: Float[Array, "p *t"]) -> Bool[Array, "*t"]:
    """Large coefficients that cancel amplify the Gram matrix's rounding by their square."""
    return eps(b) * (b**2).sum(axis=0) > _MOST_DOUBT


class Penalties(NamedTuple):
    """A sequence of penalties. A solver forms each in turn, since a stack of wide ones is large."""

    penalty: Penalty
    alphas: Float[Array, "steps"]
    unit: Float[Array, "p"]
    y_scale: Float[Array, ""]

    def at(self, alpha: Float[Array, ""]) -> ScaledPenalty:
        scaled = self.penalty.at(alpha, self.unit)
        return scaled._replace(l1=scaled.l1 / self.y_scale)

    def stacked(self) -> ScaledPenalty:
        return jax.vmap(self.at)(self.alphas)


class SquaredLoss(NamedTuple):
    """½·Σ share·(y − Zb)², and its Hessian in the smaller of the two spaces.

    `cross` is ZᵀWy, if there is one response and that came with the Hessian.
    """

    design: Design
    hessian: Dense | Columns
    cross: Float[Array, "p"] | None = None

    @classmethod
    def of(
        cls,
        design: Design,
        gram: Float[Array, "p p"] | None = None,
        cross: Float[Array, "p"] | None = None,
    ) -> "SquaredLoss":
        if is_tall(design.columns.given):
            gram = design.gram().matrix if gram is None else gram
            return cls(design, Dense.of(gram).with_rough_copy(), cross)
        (X, share, center, remainder), scale = lax.stop_gradient(
            (design.columns, design.scale)
        )
        # With the transpose pinned first, the rest is done in place and not in more copies.
        Z = lax.optimization_barrier(X.T) - center[:, None] - remainder[:, None]
        Z = jnp.where(share > 0, Z / scale[:, None], 0)
        return cls(design, Columns.of(Z * jnp.sqrt(share)))

    def takes_pivots(self, groups: Any, routes: Routes) -> bool:
        """Whether the quick route is taken, which needs no order among the penalties."""
        few = self.cross is not None and len(self.cross) <= EXACT_COLUMNS
        return few and groups is None and routes is Routes.SCREENED

    def products(self, y: Float[Array, "n"]) -> Float[Array, "p"]:
        """ZᵀWy, without a gradient."""
        if self.cross is not None:
            return self.cross
        design, y = lax.stop_gradient((self.design, y))
        if isinstance(self.hessian, Columns):
            return self.hessian.columns @ (jnp.sqrt(design.share) * y)

        def on_tile(tile: tuple[Array, Array], share: Array) -> Array:
            return column_sums(share * tile[1], design.tile(tile[0], share))

        return reduce_rows(on_tile, (design.columns.given, y), design.share)

    def by_residuals(
        self, y: Float[Array, "n"], b: Float[Array, "steps p"]
    ) -> tuple[Float[Array, "steps p"], Float[Array, "steps"]]:
        """The gradient and the mean squared residual, without the Gram matrix's rounding."""
        design, y = lax.stop_gradient((self.design, y))
        if isinstance(self.hessian, Columns):
            residual = b @ self.hessian.columns - jnp.sqrt(design.share) * y
            return residual @ self.hessian.columns.T, (residual**2).sum(axis=1)

        def on_tile(tile: tuple[Array, Array], share: Array) -> tuple[Array, Array]:
            Z = design.tile(tile[0], share)
            residual = b @ Z.T - tile[1]
            return long_dot(share * residual, Z), long_dot(residual**2, share)

        return reduce_rows(on_tile, (design.columns.given, y), design.share)

    def gradient(self, y: Float[Array, "n"], b: Float[Array, "... p"]) -> Array:
        Z = self.design.Z
        return long_dot(self.design.share * (b @ Z.T - y), Z)

    def null_gradient(self, y: Float[Array, "n"], free: Any) -> Float[Array, "p"]:
        """The gradient after fitting only the `free` columns, if there are any."""
        if free is None:
            return -with_derivative_of(_products, self.products(y), self.design, y)

        def inverse(rhs: Array) -> Array:
            solve = functools.partial(self.hessian.solve, free, rhs)
            return only_if(free.any(), solve, jnp.zeros_like(rhs))

        gradient = functools.partial(self.gradient, y)
        b = inverse(free * self.products(y))
        return gradient(implicit_on_support(b, free, gradient, inverse))


def _products(design: Design, y: Float[Array, "n"]) -> Float[Array, "p"]:
    return long_dot(design.share * y, design.Z)


def solve_elastic_net(
    loss: SquaredLoss,
    y: Float[Array, "n"],
    penalties: Penalties,
    start: Float[Array, "p"],
    tol: Array,
    max_iter: Array,
    routes: Routes,
) -> Solution:
    """The solution at each penalty, stacked."""
    penalty = penalties.stacked()
    frozen, penalties, start, tol, max_iter = lax.stop_gradient(
        (penalty, penalties, start, tol, max_iter)
    )
    if loss.takes_pivots(penalty.groups, routes):
        found, reliable = _pivoted(loss, frozen, start, tol, max_iter)
        return found._replace(status=jax.vmap(routes.status)(reliable))
    found = _descend(loss.hessian, loss.products(y), penalties, start, tol, max_iter)
    if y.dtype == jnp.float32 and penalty.groups is None:
        needed = (tol < _WORKING_PRECISION) & is_correlated(loss.hessian)
        needed &= ~has_enough_ridge(loss.hessian, frozen.l2)
        settled = functools.partial(
            _settled, *lax.stop_gradient((loss, y)), frozen, tol, found
        )
        # A wide lasso always needs it, so it is not worth trying without.
        routes = Routes.BOTH if isinstance(loss.hessian, Columns) else routes
        found, status = routes.join_frozen(found, ~needed, settled)
        found = found._replace(status=jnp.maximum(found.status, status))
    if penalty.groups is not None:
        lost = jax.vmap(lambda step: step.is_lost_to_rounding(loss.design.share))
        found = found.flagged(Status.SINGULAR, lost(frozen))
    if loss.cross is not None and routes is Routes.SCREENED:
        in_range = routes.status(jnp.isfinite(loss.cross).all())
        found = found._replace(status=jnp.maximum(found.status, in_range))
    point = routes.with_derivative_of(
        _at_minimum, found.point, loss, y, penalty, found.point
    )
    return found._replace(point=point)


def _at_minimum(
    loss: SquaredLoss, y: Array, penalty: ScaledPenalty, point: Float[Array, "steps p"]
) -> Float[Array, "steps p"]:
    frozen = lax.stop_gradient(penalty)
    support = jax.vmap(ScaledPenalty.support)(frozen, point)

    def gradient(b: Array) -> Array:
        slope = jax.vmap(ScaledPenalty.l1_slope)(penalty, b, point)
        return loss.gradient(y, b) + penalty.l2 * b + slope

    def solve(step: tuple[ScaledPenalty, Array, Array, Array]) -> Array:
        (l1, l2, groups), b, keep, rhs = step
        hessian = loss.hessian.plus_diagonal(l2)
        return solve_with_group_term(hessian, groups, b, l1, keep, rhs)

    def inverse(rhs: Array) -> Array:
        return lax.map(solve, (frozen, lax.stop_gradient(point), support, rhs))

    return implicit_on_support(point, support, gradient, inverse)


def _pivoted(
    loss: SquaredLoss,
    penalties: ScaledPenalty,
    start: Array,
    tol: Array,
    max_iter: Array,
) -> tuple[Solution, Bool[Array, "steps"]]:
    """Also says which steps can be relied on."""
    hessian, linear = loss.hessian, loss.cross
    assert isinstance(hessian, Dense)
    assert linear is not None
    b, gradient, n_iter = by_pivoting(hessian, linear, penalties, start)
    residual = jax.vmap(relative_violation)(
        b, gradient, penalties.l1, hessian.diagonal + penalties.l2
    )
    # A low `max_iter` asks for the steps of the iterative solver.
    reliable = (residual <= tol) & (n_iter < MOST_PIVOTS) & (max_iter >= MOST_PIVOTS)
    reliable &= ~is_correlated(hessian) & jnp.isfinite(linear).all()
    return Solution(b, n_iter, residual, jnp.zeros_like(n_iter)), reliable


def _descend(
    hessian: Dense | Columns,
    linear: Array,
    penalties: Penalties,
    start: Array,
    tol: Array,
    max_iter: Array,
) -> Solution:
    alphas = penalties.alphas
    single = len(alphas) == 1
    if isinstance(hessian, Columns) and not single:
        hessian = hessian.with_rough_copy()
    finest = jnp.maximum(tol / _OVERSHOOT, _OVERSHOOT * eps(tol))
    aim = jnp.minimum(tol, finest) if single else tol
    exact = single or len(start) <= EXACT_COLUMNS

    def solve(alpha: Array, guess: Any, _: Any) -> tuple[Any, Solution]:
        penalty = penalties.at(alpha)
        problem = Quadratic(
            hessian.plus_diagonal(penalty.l2),
            linear,
            penalty.l1,
            aim,
            max_iter,
            penalty.groups,
        )
        point = minimize(problem, guess[0], None if single else guess[1], exact=exact)
        found = Solution.judged(point.b, point.n_iter, problem.residual(point), tol)
        found = found.flagged(Status.SINGULAR, cancels(point.b))
        return (point.b, point.gradient), found

    start = jnp.where(hessian.diagonal > 0, start, jnp.zeros_like(linear))
    if single:
        found = solve(alphas[0], varying_alike((start, linear)), None)[1]
        return jax.tree.map(lambda leaf: leaf[None], found)
    return along_path(solve, (start, -linear), alphas, alphas)


def _settled(
    loss: SquaredLoss, y: Array, penalty: ScaledPenalty, tol: Array, found: Solution
) -> Solution:
    """Finish each step that converged, and check it against the rows themselves."""
    (l1, l2, _), (gradient, squares) = penalty, loss.by_residuals(y, found.point)

    def finish(step: tuple[Array, ...]) -> Settled:
        b, gradient, lasso, ridge, noise = step
        hessian = loss.hessian.plus_diagonal(ridge)
        return settle(hessian, b, gradient + ridge * b, lasso, noise + 0 * b, most_rank)

    noise = eps(y) * jnp.sqrt(squares) / 2
    most_rank = (loss.design.share > 0).sum() - loss.design.fit_intercept
    settled = lax.map(finish, (found.point, gradient, l1, l2, noise))
    b, weakest = settled.b, settled.weakest
    residual = jax.vmap(relative_violation)(
        b, loss.by_residuals(y, b)[0] + l2 * b, l1, loss.hessian.diagonal + l2
    )
    curvature = loss.by_residuals(0 * y, weakest)[1] + (l2 * weakest**2).sum(axis=1)
    finished = Solution.judged(b, found.n_iter, residual, tol)
    finished = finished.flagged(Status.SINGULAR, settled.undecided(curvature))
    return jax.vmap(select)(found.status == 0, finished, found)
