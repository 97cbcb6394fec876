"""The elastic net along a sequence of penalties, for one response of unit size."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._core.derivatives import implicit
from .._core.linalg import cholesky, divide, eps, smallest_eigenvalue, unit_diagonal
from .._core.moments import Centered
from .._core.status import Status, flag
from .._core.sums import long_dot
from .._core.tiling import only_if, reduce_rows, select
from .correlations import scaled_gram
from .curvature import Columns, Dense
from .proximal import Quadratic, minimize, relative_violation
from .support import Settled, settle

# A tolerance below this asks for all that float32 can give.
_WORKING_PRECISION = 1e-5
# With no smaller eigenvalue, coefficients are within 100 times the tolerance.
_WELL_CONDITIONED = 0.01


class Solutions(NamedTuple):
    b: Float[Array, "steps p"]
    n_iter: Int[Array, "steps"]
    residual: Float[Array, "steps"]
    status: Int[Array, "steps"]


class SquaredLoss(NamedTuple):
    """½·Σ share·(y − Zb)², and its Hessian in the smaller of the two spaces."""

    columns: Centered
    scale: Float[Array, "p"]
    hessian: Dense | Columns

    @classmethod
    def of(
        cls, columns: Centered, scale: Float[Array, "p"], gram: Array | None = None
    ) -> "SquaredLoss":
        """The loss for Z = columns / scale, whose Gram matrix may be known."""
        fixed = lax.stop_gradient(columns)
        if is_tall(columns.given):
            gram = scaled_gram(fixed, scale) if gram is None else gram
            return cls(columns, scale, Dense.of(gram).with_rough_copy())
        # With the transpose pinned first, the rest is done in place and not in more copies.
        given = lax.optimization_barrier(fixed.given.T)
        center, remainder, unit = (
            a[:, None] for a in (fixed.center, fixed.remainder, scale)
        )
        Z = jnp.where(fixed.share > 0, (given - center - remainder) / unit, 0)
        return cls(columns, scale, Columns.of(Z * jnp.sqrt(fixed.share)))

    def products(self, y: Float[Array, "n"]) -> Float[Array, "p"]:
        """ZᵀWy, without a gradient."""
        columns, y = lax.stop_gradient((self.columns, y))
        if isinstance(self.hessian, Columns):
            return self.hessian.columns @ (jnp.sqrt(columns.share) * y)

        def on_tile(tile: tuple[Array, Array], share: Array) -> Array:
            return long_dot(share * tile[1], columns.tile(tile[0], share) / self.scale)

        return reduce_rows(on_tile, (columns.given, y), columns.share)

    def by_residuals(
        self, y: Float[Array, "n"], b: Float[Array, "steps p"]
    ) -> tuple[Float[Array, "steps p"], Float[Array, "steps"]]:
        """The gradient and the mean squared residual, without the Gram matrix's rounding."""
        columns, scale, y = lax.stop_gradient((self.columns, self.scale, y))
        if isinstance(self.hessian, Columns):
            residual = b @ self.hessian.columns - jnp.sqrt(columns.share) * y
            return residual @ self.hessian.columns.T, (residual**2).sum(axis=1)

        def on_tile(tile: tuple[Array, Array], share: Array) -> tuple[Array, Array]:
            Z = columns.tile(tile[0], share) / scale
            residual = b @ Z.T - tile[1]
            return long_dot(share * residual, Z), long_dot(residual**2, share)

        return reduce_rows(on_tile, (columns.given, y), columns.share)

    def gradient(
        self, y: Float[Array, "n"], b: Float[Array, "... p"]
    ) -> Float[Array, "... p"]:
        Z = self.columns.values / self.scale
        return long_dot(self.columns.share * (b @ Z.T - y), Z)


def is_tall(X: Float[Array, "n p"]) -> bool:
    """Whether the Gram matrix is formed."""
    return X.shape[1] <= max(len(X), 32)


def solve_elastic_net(
    loss: SquaredLoss,
    y: Float[Array, "n"],
    l1: Float[Array, "steps p"],
    l2: Float[Array, "steps p"],
    start: Float[Array, "p"],
    tol: Array,
    max_iter: Array,
) -> Solutions:
    """Minimise loss + Σ l1·|b| + ½·Σ l2·b² at each step, the last solution warming the next."""
    penalties, limits = lax.stop_gradient(((l1, l2), (tol, max_iter)))
    found = _descend(
        loss.hessian, loss.products(y), *penalties, lax.stop_gradient(start), *limits
    )
    if y.dtype == jnp.float32:
        needed = (limits[0] < _WORKING_PRECISION) & _is_correlated(loss.hessian)
        found = only_if(
            needed, lambda: _settled(loss, y, *penalties, limits[0], found), found
        )
    support = (found.b != 0) | (l1 == 0)
    signs = jnp.sign(found.b)

    def equations(b: Array) -> Array:
        return jnp.where(support, loss.gradient(y, b) + l2 * b + l1 * signs, b)

    def inverse(rhs: Array) -> Array:
        def at_step(step: tuple[Array, Array, Array]) -> Array:
            ridge, keep, right = step
            return loss.hessian.plus_diagonal(ridge).solve(keep, right)

        return jnp.where(support, lax.map(at_step, (l2, support, rhs)), rhs)

    b = implicit(found.b, equations, inverse)
    return found._replace(b=jnp.where(support, b, 0))


def _descend(
    hessian: Dense | Columns,
    linear: Array,
    l1: Array,
    l2: Array,
    start: Array,
    tol: Array,
    max_iter: Array,
) -> Solutions:
    single = len(l1) == 1
    # A lone fit aims past `tol`, so that a column on the point of entering is not missed.
    aim = jnp.minimum(tol, jnp.maximum(tol / 1000, 1000 * eps(tol))) if single else tol
    State = tuple[Array, Array, Array]

    def solve_step(
        states: tuple[State, State], penalties: tuple[Array, Array]
    ) -> tuple[tuple[State, State], Solutions]:
        (b, gradient, level), (b_before, gradient_before, level_before) = states
        lasso, ridge = penalties
        # Between knots the lasso is linear in the penalty, so extrapolate the last two.
        reach = jnp.clip(divide(level - lasso.sum(), level_before - level), 0, 2)
        guess = b + reach * (b - b_before)
        guess = jnp.where(jnp.sign(guess) == jnp.sign(b), guess, 0)
        hint = None if single else gradient + reach * (gradient - gradient_before)
        problem = Quadratic(
            hessian.plus_diagonal(ridge),
            linear,
            lasso,
            jnp.ones_like(tol),
            aim,
            max_iter,
        )
        point = minimize(problem, guess, hint, exact=single or len(b) <= 64)
        residual = problem.residual(point)
        # Large coefficients that cancel amplify the Gram matrix's rounding by their square.
        cancels = eps(b) * (point.b @ point.b) > 3e-3
        status = jnp.maximum(
            flag(Status.NOT_CONVERGED, ~(residual <= tol)),
            flag(Status.SINGULAR, cancels),
        )
        solution = Solutions(point.b, point.n_iter, residual, status)
        return ((point.b, point.gradient, lasso.sum()), states[0]), solution

    first = start + jnp.zeros_like(linear), -linear, l1[0].sum()
    return lax.scan(solve_step, (first, first), (l1, l2))[1]


def _is_correlated(hessian: Dense | Columns) -> Array | bool:
    """Whether some support could turn a small violation into a large error."""
    if isinstance(hessian, Columns):
        return True
    unit, _ = unit_diagonal(hessian.gram)
    return ~(smallest_eigenvalue(cholesky(unit)) > _WELL_CONDITIONED)


def _settled(
    loss: SquaredLoss, y: Array, l1: Array, l2: Array, tol: Array, found: Solutions
) -> Solutions:
    """Finish each step that converged, and check it against the rows themselves."""
    converged = found.status == Status.OK.value
    gradient, squares = loss.by_residuals(y, found.b)

    def finish(step: tuple[Array, ...]) -> Settled:
        b, gradient, lasso, ridge, noise = step
        hessian = loss.hessian.plus_diagonal(ridge)
        return settle(hessian, b, gradient + ridge * b, lasso, noise + 0 * b)

    noise = eps(y) * jnp.sqrt(squares) / 2
    settled = lax.map(finish, (found.b, gradient, l1, l2, noise))
    b, weakest = settled.b, settled.weakest
    residual = jax.vmap(relative_violation, (0, 0, 0, 0, None))(
        b, loss.by_residuals(y, b)[0] + l2 * b, l1, loss.hessian.diagonal + l2, 1
    )
    curvature = loss.by_residuals(0 * y, weakest)[1] + (l2 * weakest**2).sum(axis=1)
    status = jnp.maximum(
        flag(Status.NOT_CONVERGED, ~(residual <= tol)),
        flag(Status.SINGULAR, settled.undecided(curvature)),
    )
    finished = Solutions(b, found.n_iter, residual, status)
    return jax.vmap(select)(converged, finished, found)


def null_gradient(
    loss: SquaredLoss, y: Float[Array, "n"], free: Array
) -> Float[Array, "p"]:
    """The gradient after fitting only the `free` columns, which sets the largest penalty."""

    def inverse(rhs: Array) -> Array:
        solved = only_if(
            free.any(), lambda: loss.hessian.solve(free, rhs), jnp.zeros_like(rhs)
        )
        return jnp.where(free, solved, rhs)

    def equations(b: Array) -> Array:
        return jnp.where(free, loss.gradient(y, b), b)

    found = inverse(jnp.where(free, loss.products(y), 0))
    return loss.gradient(y, jnp.where(free, implicit(found, equations, inverse), 0))
