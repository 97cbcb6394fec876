"""A few rows with the moments of many, on which the ordinary regressions are run."""

import dataclasses
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float

from ..._contract.compiling import program
from ..._contract.linear import LinearRegressor
from ..._contract.status import Status, flag
from ..._numerics.floats import diagonal_of, divide, eps, mask_rows, safe_sqrt
from ..._numerics.linalg import RESOLVED, rounding_level, unit_diagonal
from ..._numerics.serial_lapack import cholesky
from ..._solvers.least_squares.null_space import NullSpace
from ..._solvers.penalized.elastic_net import cancels
from .totals import Totals

ModelT = TypeVar("ModelT", bound=LinearRegressor)


class StandIn(NamedTuple):
    """`sizes` holds the standard deviation of each column of X, then the size of each y.

    `doubtful` is whether the sums are too coarse to determine the fit.
    """

    X: Float[Array, "m p"]
    y: Float[Array, "m *t"]
    weight: Float[Array, "m"]
    sizes: Float[Array, "q"]
    doubtful: Bool[Array, ""]


@program(light=False, partitioned=True)
def stand_in(
    totals: Totals,
    alpha: Array,
    factor: Array,
    *,
    shape: tuple[int, ...],
    fit_intercept: bool,
    standardize: bool,
) -> StandIn:
    """Rows in pairs about the mean, for a fit with at least this ridge penalty.

    With an intercept they are about zero instead, which costs no digits.
    """
    p, (n,) = totals.n_features, totals.counts.value
    products, squares = totals.products.value, totals.squares.value
    unit, inverse_length = unit_diagonal(products[:, :p])
    lengths = safe_sqrt(jnp.append(diagonal_of(products), squares))
    cross = divide(inverse_length[:, None] * products[:, p:], lengths[p:])
    deviation = totals.scale * lengths * divide(1, safe_sqrt(n))
    penalty = jnp.full(p, divide(jnp.min(alpha) * factor, n), unit.dtype)
    if not standardize:
        penalty = divide(divide(penalty, deviation[:p]), deviation[:p])

    root, doubtful = _square_root(unit, cross, lax.stop_gradient(penalty))
    rows = jnp.vstack([root, -root]) * (len(root) ** 0.5 * deviation)
    sizes = lax.stop_gradient(deviation)
    if not fit_intercept:
        rows = rows + totals.means.value
        sizes = sizes.at[p:].add(jnp.abs(totals.means.value[0, p:]))
    weight = jnp.full(len(rows), n / len(rows))
    X, y = rows[:, :p], rows[:, p:].reshape(-1, *shape)
    return StandIn(X, y, weight, sizes, doubtful)


def _square_root(
    unit: Float[Array, "p p"], cross: Float[Array, "p t"], penalty: Float[Array, "p"]
) -> tuple[Float[Array, "p+1 p+t"], Bool[Array, ""]]:
    """Columns of length one that have these correlations, among X and with y."""
    frozen = lax.stop_gradient(unit)
    values, vectors = jnp.linalg.eigh(frozen)
    level = rounding_level(values) + 2 * eps(values) * values[-1]
    real = _is_real(values, vectors.T @ lax.stop_gradient(cross), level)
    order = jnp.argsort(real)
    real, values = real[order], (values * real)[order]
    penalty = jnp.minimum(penalty, 1)
    vectors = _graded(values, vectors[:, order], real, level, penalty)

    # A small penalty would magnify any rounding that was left along a dependence.
    projected = vectors.T @ cross
    projected -= mask_rows(~real, lax.stop_gradient(projected))
    # Under a penalty it stays, since the fit has derivatives along it.
    held = values + penalty @ vectors**2 > RESOLVED * level
    kept = real | held
    size = kept * jnp.sqrt(jnp.maximum(values, eps(values)))
    whitener = divide(vectors, size).T

    # `change` is zero. It carries the derivatives, which `eigh` loses at tied values.
    change = whitener @ (unit - frozen)
    lower = cholesky(jnp.eye(len(unit), dtype=unit.dtype) + change @ whitener.T)
    rows = jnp.hstack([(vectors * size).T + change, divide(projected, size[:, None])])
    rows = solve_triangular(lower, rows, lower=True)
    explained = lax.stop_gradient((rows[:, len(unit) :] ** 2).sum(axis=0))
    residual = jnp.pad(safe_sqrt(1 - explained), (len(unit), 0))
    return jnp.vstack([rows, residual]), (kept & ~held).any()


def _is_real(
    values: Float[Array, "p"], along: Float[Array, "p t"], level: Float[Array, ""]
) -> Bool[Array, "p"]:
    """Whether X or y shows anything in each direction. If not, it is an exact dependence."""
    # Rounding tilts a null direction toward those of small variance.
    solution = divide(along, jnp.where(values > RESOLVED * level, values, 0)[:, None])
    noise = level * (1 + jnp.linalg.norm(solution, axis=0))
    return (values > level) | (jnp.abs(along) > noise).any(axis=1)


def _graded(
    values: Float[Array, "p"],
    vectors: Float[Array, "p p"],
    real: Bool[Array, "p"],
    level: Float[Array, ""],
    penalty: Float[Array, "p"],
) -> Float[Array, "p p"]:
    """The eigenvectors, with the dependences told apart, the least penalised first."""
    tilt = divide(vectors, real * jnp.maximum(values, level))
    error = level * jnp.linalg.norm(tilt, axis=1)
    null = NullSpace.of(vectors, real, error, jnp.sqrt(penalty))
    return jnp.linalg.qr(jnp.where(real, vectors, null.vectors[:, ::-1]))[0]


@program(light=False, partitioned=True)
def relocated(model: ModelT, totals: Totals, rows: StandIn) -> tuple[ModelT, Array]:
    """The model about the true means, and the status that the sums add to its own."""
    p, shape = totals.n_features, model.level.shape
    coef = model.coef.reshape(p, -1)
    scaled = divide(coef * rows.sizes[:p, None], rows.sizes[p:])
    status = flag(Status.SINGULAR, rows.doubtful | cancels(scaled).any())
    status = jnp.where(status > model.status, status, 0)
    model = dataclasses.replace(model, status=jnp.maximum(model.status, status))
    if not model.fit_intercept:
        return model, status
    (mean,), (remainder,) = totals.means
    shift = remainder[p:] - (remainder[:p] + model.center) @ coef
    level = mean[p:].reshape(shape) + (model.level + shift.reshape(shape))
    center = jnp.where(jnp.isnan(model.center), jnp.nan, mean[:p])
    return dataclasses.replace(model, center=center, level=level), status
