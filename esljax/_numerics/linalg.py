"""Linear algebra on symmetric positive semi-definite matrices, free of units."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Array, Bool, Float

from .branches import only_if
from .derivatives import with_derivative_of
from .floats import diagonal_of, divide, eps
from .jacobi import jacobi_svd
from .jax_versions import CHOLESKY_IS_SERIAL
from .serial_lapack import cholesky, whitened_rows
from .sharding import varying_alike
from .tiling import on_cpu

# A value this many times its rounding has one good digit.
RESOLVED = 10
# Each failed factorisation raises the damping this many times.
_DAMPING_GROWTH = 30
# Up to this size, LAPACK's SVD uses QR iteration anyway.
_LARGEST_UNDIVIDED = 25
_LARGEST_CONSTANT = 64
_LEAST_IN_PANELS, _PANELS = 3000, 14
_MANY_MATRICES = 32
# A projection leaves a rounding's share of what it removes. This many span float32's range.
_PROJECTIONS = 6
# CUDA decomposes larger matrices one at a time, and up to 128 columns Jacobi takes few steps.
_LARGEST_BATCHED_SVD, _LARGEST_JACOBI = 32, 128


def unit_diagonal(
    matrix: Float[Array, "p p"], keep: Bool[Array, "p"] | bool = True
) -> tuple[Float[Array, "p p"], Float[Array, "p"]]:
    """Rescale to a unit diagonal, with the identity in place of dropped or zero rows.

    Also returns the factor applied to each row, which is zero for those.
    """
    diagonal = diagonal_of(matrix)
    # A choice after the root would be made again for each entry of the matrix.
    factor = lax.rsqrt(jnp.where(keep & ~(diagonal <= 0), diagonal, jnp.inf))
    scaled = matrix * factor[:, None] * factor
    return jnp.where(jnp.eye(len(matrix), dtype=bool), 1, scaled), factor


def large_cholesky(matrix: Float[Array, "p p"]) -> Float[Array, "p p"]:
    """`cholesky`, with most of the work in matrix products where only those use every core."""
    if not (CHOLESKY_IS_SERIAL and on_cpu() and len(matrix) >= _LEAST_IN_PANELS):
        # It is symmetric, and LAPACK reads its transpose with no copy.
        return cholesky(matrix.T)
    fixed, width = lax.stop_gradient(matrix), math.ceil(len(matrix) / _PANELS)
    # The factor is built as its transpose, by rows, which is how LAPACK reads it.
    upper = jnp.zeros_like(fixed)
    for start in range(0, len(matrix), width):
        own = slice(start, start + width)
        panel = fixed[own, start:] - upper[:start, own].T @ upper[:start, start:]
        corner = cholesky(panel[:, :width])
        rest = solve_triangular(corner, panel[:, width:], lower=True)
        upper = upper.at[own, start:].set(jnp.hstack([corner.T, rest]))
    return with_derivative_of(cholesky, upper.T, matrix)


def inverse_root(matrix: Float[Array, "p p"]) -> Float[Array, "p p"]:
    """The upper triangular W for which Wᵀ·matrix·W is the identity."""
    # A small constant needs no kernel to make it.
    eye: Any = np.eye if len(matrix) <= _LARGEST_CONSTANT else jnp.eye
    identity = eye(len(matrix), dtype=matrix.dtype)
    return whitened_rows(cholesky(matrix), identity)


def cholesky_inverse(matrix: Float[Array, "p p"]) -> Float[Array, "p p"]:
    root = inverse_root(matrix)
    return root @ root.T


def svd(
    matrix: Float[Array, "n p"], exact: Bool[Array, "k"] | None = None
) -> tuple[Array, Array, Array]:
    """The thin SVD, without derivatives.

    LAPACK's divide and conquer can fail, with NaN, on clustered singular values. It also loses
    those below the rounding of the largest, which a graded matrix does determine. If that befalls
    a leading value that is marked `exact`, or if it fails, the slower QR iteration takes over.
    """
    matrix = lax.stop_gradient(matrix)

    def by(algorithm: lax.linalg.SvdAlgorithm | None) -> Any:
        return lax.linalg.svd(matrix, full_matrices=False, algorithm=algorithm)

    if not on_cpu():
        return _svd_on_gpu(matrix)
    quick = by(None)
    if min(matrix.shape) <= _LARGEST_UNDIVIDED:
        return quick
    values = quick[1]
    failed = jnp.isnan(values[0])
    if exact is not None:
        lost = values[: len(exact)] < RESOLVED * eps(values) * values[0]
        failed |= (exact & lost).any()
    return only_if(failed, lambda: by(lax.linalg.SvdAlgorithm.QR), quick)


def graded_basis(
    columns: Float[Array, "p m"], sizes: Float[Array, "p"]
) -> Float[Array, "p m"]:
    """An orthonormal basis for `columns`, whose rows have about these `sizes`.

    Householder QR keeps small rows accurate if the large ones come first, and its first columns
    take those up. A rotation sees to that, since a GPU has no QR with pivots. It mixes the
    columns, so they are first given one length, or the short ones would lose their digits.
    """
    order = jnp.argsort(-sizes)
    lengths = jnp.linalg.norm(divide(columns, sizes[:, None]), axis=0)
    ordered = divide(columns, lengths)[order]
    rotation, _ = jnp.linalg.qr(ordered[: columns.shape[1]].T)
    Q, _ = jnp.linalg.qr(ordered @ rotation)
    return jnp.zeros_like(Q).at[order].set(Q, unique_indices=True)


def unspanned(
    basis: Float[Array, "p m"], vectors: Float[Array, "p *t"]
) -> Float[Array, "p *t"]:
    """The part of `vectors` outside an orthonormal `basis`, even where the rest dwarfs it."""

    def project(_: Array, part: Array) -> Array:
        return part - basis @ (basis.T @ part)

    return lax.fori_loop(0, _PROJECTIONS, project, varying_alike((vectors, basis))[0])


def symmetric_eigen(matrix: Float[Array, "p p"]) -> tuple[Array, Array]:
    """The eigenvalues, largest first, and their vectors, without derivatives.

    On a GPU, a matrix of more than 32 rows gives the absolute values of its eigenvalues.
    """
    if not on_cpu() and len(matrix) > _LARGEST_BATCHED_SVD:
        _, values, vectors = svd(matrix)
        return values, vectors.T
    vectors, values = lax.linalg.eigh(lax.stop_gradient(matrix), symmetrize_input=False)
    return values[::-1], vectors[:, ::-1]


@custom_vmap
def _svd_on_gpu(matrices: Float[Array, "... n p"]) -> Any:
    shorter, longer = sorted(matrices.shape[-2:])
    many = math.prod(matrices.shape[:-2]) > _MANY_MATRICES
    if many and longer > _LARGEST_BATCHED_SVD and shorter <= _LARGEST_JACOBI:
        return jnp.vectorize(jacobi_svd, signature="(n,p)->(n,k),(k),(k,p)")(matrices)
    return tuple(lax.linalg.svd(matrices, full_matrices=False))


@_svd_on_gpu.def_vmap
def _svd_rule(_size: int, _batched: Any, matrices: Array) -> tuple[Any, Any]:
    return _svd_on_gpu(matrices), (True,) * 3


def rounding_level(values: Array) -> float:
    """The size of a zero eigenvalue, in a unit-diagonal matrix with `len(values)` rows."""
    return 4 * eps(values) * len(values) ** 0.5


def damped_cholesky(unit: Float[Array, "p p"]) -> Float[Array, "p p"]:
    """Factor a unit-diagonal matrix plus the least damping that rounding demands."""
    identity = jnp.eye(len(unit), dtype=unit.dtype)

    def failed(state: tuple[Array, Array]) -> Array:
        return jnp.isnan(state[0][-1, -1]) & (state[1] < 1)

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        return cholesky(unit + state[1] * identity), _DAMPING_GROWTH * state[1]

    damping = jnp.full_like(unit[0, 0], rounding_level(unit))
    return lax.while_loop(failed, attempt, (jnp.full_like(unit, jnp.nan), damping))[0]


def smallest_eigenvalue(lower: Float[Array, "p p"]) -> Float[Array, ""]:
    """An estimate, from above, by inverse iteration on a Cholesky factor."""
    once = cho_solve((lower, True), arbitrary_vector(lower))
    twice = cho_solve((lower, True), once)
    return jnp.sqrt((once @ once) / (twice @ twice))


def weakest_direction(
    lower: Float[Array, "p p"], keep: Bool[Array, "p"]
) -> Float[Array, "p"]:
    """A unit vector near the last eigenvector of the kept coordinates, by inverse iteration."""
    vector = jnp.where(keep, arbitrary_vector(lower), 0)
    for _ in range(4):
        vector = cho_solve((lower, True), vector)
        vector = divide(vector, jnp.linalg.norm(vector))
    return vector


def arbitrary_vector(like: Float[Array, "p ..."]) -> Float[Array, "p"]:
    return jnp.asarray(np.cos(np.arange(len(like), dtype=float) ** 2), like.dtype)


def pseudo_solve(
    matrix: Float[Array, "p p"],
    keep: Bool[Array, "p"],
    rhs: Float[Array, "p"],
    times: Callable[[Array], Array] | None = None,
) -> Float[Array, "p"]:
    """Solve on the kept coordinates, leaving out directions lost to rounding.

    Nearly singular systems are refined, by `times` if that is a more accurate product.
    """
    unit, factor = unit_diagonal(matrix, keep)
    lower, level = cholesky(unit), rounding_level(unit)

    def by_eigenvalues() -> Array:
        values, vectors = jnp.linalg.eigh(unit)
        kept = jnp.where(values > level + eps(unit) * values[-1], values, 0)

        def refine(_: Array, x: Array) -> Array:
            product = matrix @ (factor * x) if times is None else times(factor * x)
            return x + vectors @ divide(vectors.T @ (factor * (rhs - product)), kept)

        # A loop is the quicker to compile, but a GPU pays for each of its steps.
        start = jnp.zeros_like(factor * rhs)
        return lax.fori_loop(0, 3, refine, start, unroll=not on_cpu())

    singular = ~(smallest_eigenvalue(lower) > RESOLVED * level)
    quick = cho_solve((lower, True), factor * rhs)
    return factor * only_if(singular, by_eigenvalues, quick)


_Descent = tuple[Array, Array, Array, Array, Array, Array]


def conjugate_gradient(
    times: Callable[[Array], Array],
    inverse_diagonal: Float[Array, "p"],
    rhs: Float[Array, "p"],
    tolerance: Any,
    max_steps: int,
) -> tuple[Float[Array, "p"], Float[Array, ""]]:
    """Solve where `inverse_diagonal` is nonzero; also give the relative residual left."""
    size = jnp.abs(rhs * jnp.sqrt(inverse_diagonal)).max()
    rhs = divide(rhs, size)
    first = rhs @ (inverse_diagonal * rhs)

    def unfinished(state: _Descent) -> Array:
        *_, squared, flat, step = state
        return (squared > tolerance**2 * first) & ~flat & (step < max_steps)

    def advance(state: _Descent) -> _Descent:
        x, residual, direction, squared, _, step = state
        image = times(direction)
        curvature = direction @ image
        # Along a direction with no curvature, any step would be rounding error.
        flat = curvature <= eps(rhs) * divide(direction**2, inverse_diagonal).sum()
        length = jnp.where(flat & (step > 0), 0, divide(squared, curvature))
        residual = residual - length * image
        smaller = residual @ (inverse_diagonal * residual)
        turned = inverse_diagonal * residual + smaller / squared * direction
        return x + length * direction, residual, turned, smaller, flat, step + 1

    never = jnp.zeros_like(first, bool)
    x, direction = jnp.zeros_like(rhs), inverse_diagonal * rhs
    start = x, rhs, direction, first, never, never.astype(int)
    x, _, _, squared, _, _ = lax.while_loop(unfinished, advance, start)
    return size * x, jnp.sqrt(divide(squared, first))
