"""The Hessian of a group lasso on its support.

The term Σ‖l1·b‖ adds diag(across) − Σ along·alongᵀ over the groups, which has no curvature in
a group's own direction.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Array, Bool, Float

from ..._numerics.branches import only_if
from ..._numerics.floats import divide, eps, safe_sqrt
from ..._numerics.jax_versions import row_times, times_column
from ..._numerics.linalg import damped_cholesky, unit_diagonal
from ..._numerics.serial_lapack import whitened_rows
from ..._numerics.sums import symmetric_product
from ..._objective.groups import Groups
from .hessians import Columns, Dense, Hessian, Operator

# The relative error that a Newton step may have.
_STEP_ERROR = 0.01


def plus_group_term(
    hessian: Hessian, groups: Groups | None, b: Array, l1: Array
) -> Hessian:
    """With the curvature of Σ‖l1·b‖ added, which is none along each group's own direction."""
    if groups is None:
        return hessian
    norms = groups.norms(l1 * b)
    across, along = divide(l1**2, norms), divide(groups.slope(b, l1), safe_sqrt(norms))
    # Written so that a group of one gets exactly none.
    own = across * divide(
        jnp.maximum(groups.sums((l1 * b) ** 2) - (l1 * b) ** 2, 0), norms**2
    )
    if isinstance(hessian, Dense):
        together = groups.codes[:, None] == groups.codes
        term = jnp.where(together, -along[:, None] * along, 0)
        term = jnp.where(jnp.eye(len(b), dtype=bool), own, term)
        return Dense.of(hessian.matrix + term)

    def times(vector: Array) -> Array:
        others = groups.sums(along * vector) - along * vector
        return hessian.times(vector) + own * vector - along * others

    return Operator(times, hessian.diagonal + own)


def solve_with_group_term(
    hessian: Hessian,
    groups: Groups | None,
    b: Array,
    l1: Array,
    keep: Array,
    rhs: Array,
) -> Float[Array, "d"]:
    """To working precision, as derivatives need it.

    Across a short group, the term's curvature is so large that its rounding would hide the loss's
    along the group. So Householder's reflection first turns that direction into an axis.
    """
    if groups is None or not isinstance(hessian, Dense):
        return plus_group_term(hessian, groups, b, l1).solve(keep, rhs)
    own = jnp.where(l1 > 0, b, 0)
    axis = groups.leaders(jnp.abs(own))
    normal = divide(own, groups.norms(own)) + axis * jnp.sign(own)
    normal = divide(normal, groups.norms(normal))

    def reflect(vector: Array) -> Array:
        return vector - 2 * normal * groups.sums(normal * vector)

    def on_both_sides(matrix: Array) -> Array:
        return jax.vmap(reflect)(jax.vmap(reflect)(matrix).T)

    term = plus_group_term(Dense.of(jnp.zeros_like(hessian.gram)), groups, b, l1)
    assert isinstance(term, Dense)
    across = jnp.where(axis | axis[:, None], 0, on_both_sides(term.matrix))
    whole = Dense.of(on_both_sides(hessian.matrix) + across)
    return reflect(whole.solve(keep, reflect(rhs)))


def _kernel(rows: Float[Array, "d n"]) -> Float[Array, "n n"]:
    """I + rowsᵀ·rows, well enough for a step. Single precision will do beside the identity."""
    single = rows.astype(jnp.float32)
    product = symmetric_product(single).astype(rows.dtype)
    if rows.dtype != single.dtype:
        fine = eps(single) * jnp.trace(product) < _STEP_ERROR
        product = only_if(~fine, lambda: rows.T @ rows, product)
    return product + jnp.eye(len(product), dtype=rows.dtype)


def wide_inverse(
    hessian: Columns, groups: Groups, b: Array, l1: Array
) -> Callable[[Float[Array, "d"]], Float[Array, "d"]]:
    """The inverse on the support, by Woodbury's identity twice: over the rows, then the groups.

    A free column counts as a group of one. Groups past the n-th keep all of `across`, which
    only shortens the step.
    """
    columns, (d, n) = hessian.columns, hessian.columns.shape
    norms, free = groups.norms(l1 * b), l1 == 0
    kept: Bool[Array, "d"] = free | (norms > 0)
    across = jnp.where(free, hessian.squares, divide(l1**2, norms))
    share = jnp.where(free, 1, divide(l1 * b, norms))
    inverse = jnp.where(kept, divide(1, across + hessian.ridge), 0)
    radial = inverse * share * safe_sqrt(across)

    owner = jnp.where(free, jnp.arange(d), groups.codes + d)
    used = jnp.zeros(2 * d, bool).at[owner].max(inverse > 0)
    place = jnp.where(inverse > 0, jnp.cumsum(used)[owner] - 1, n)

    def by_group(values: Array) -> Array:
        return jax.ops.segment_sum(values, place, n)

    kernel = _kernel(columns * safe_sqrt(inverse)[:, None])
    unit, scale = unit_diagonal(kernel)
    lower = damped_cholesky(unit)
    images = by_group(columns * radial[:, None]) * scale
    # XLA would fold the transpose into the product, which then takes twice as long.
    images = lax.optimization_barrier(whitened_rows(lower, images))
    matrix = images @ images.T + jnp.diag(by_group(share**2 * hessian.ridge * inverse))
    unit, factor = unit_diagonal(matrix)
    over_groups = damped_cholesky(unit)

    def solve(rhs: Array) -> Array:
        fitted = scale * row_times(inverse * rhs, columns)
        fitted = solve_triangular(lower, fitted, lower=True)
        wanted = by_group(radial * rhs) - times_column(images, fitted)
        lengths = factor * cho_solve((over_groups, True), factor * wanted)
        fitted += row_times(lengths, images)
        fitted = scale * solve_triangular(lower, fitted, trans="T", lower=True)
        own = lengths.at[place].get(mode="fill", fill_value=0)
        return inverse * (rhs - times_column(columns, fitted)) + radial * own

    return solve
