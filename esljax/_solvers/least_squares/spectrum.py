"""One decomposition that solves ridge at every penalty, at any rank and in any units.

The plain SVD of X would do if columns shared a unit and a penalty. This is its
generalisation: a basis in which both the data and the penalty are diagonal (Van Loan,
1976; ESL 3.47). The quick route to it is through the Gram matrix, and the careful one is
through a QR factorisation.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._contract.routes import Routes
from ..._contract.status import ok_status
from ..._numerics.floats import diagonal_of, divide, eps, mask_rows
from ..._numerics.leverage import is_near_one
from ..._numerics.linalg import RESOLVED, graded_basis, inverse_root, svd, unspanned
from ..._numerics.long_qr import orthogonal_factors
from ..._numerics.sums import gram, long_dot
from .null_space import NullSpace
from .ridge_problem import Inverse, RidgeProblem, Unknowns

# Singular values below this many roundings of the largest are noise. It must not grow
# with n, or many rows would discard directions that they determine well.
_NOISE = 10
# The quick route stands if U is orthonormal to this share of the dtype's digits.
DIGITS_KEPT = 0.75


class Spectrum(NamedTuple):
    """A·basis = U·diag(values), and basisᵀ·diag(penalty)·basis = diag(penalties).

    For a wide problem, `spread` is penalty^(-1/2) and `row_space` is an orthonormal
    basis for the rows of A·diag(spread).
    """

    U: Float[Array, "n m"]
    basis: Float[Array, "p m"]
    values: Float[Array, "m"]
    penalties: Float[Array, "m"]
    rank: Int[Array, ""]
    spread: Float[Array, "p"] | None
    row_space: Float[Array, "p m"] | None

    def _total(self, lam: Array) -> Float[Array, "m t"]:
        return self.values[:, None] ** 2 + self._shrinkage(lam)

    def _shrinkage(self, lam: Array) -> Float[Array, "m t"]:
        return jnp.where(lam > 0, lam * self.penalties[:, None], 0)

    def _curvature(self, lam: Array) -> Float[Array, "m t"]:
        """`_total`, or zero along a dependence whose faint penalty would magnify rounding."""
        total = self._total(lam)
        if self.row_space is not None:
            return total
        rounding = RESOLVED * eps(total) * (self.basis**2).sum(axis=0)
        least = jnp.where(self.values > 0, 0, rounding)
        return jnp.where(total < least[:, None], 0, total)

    def leverage(self, problem: RidgeProblem) -> Float[Array, "n"]:
        """With no penalty, and with the intercept's."""
        return problem.intercept_direction**2 + (self.U**2).sum(axis=1)

    def kept_share(self, lam: Array) -> Float[Array, "m t"]:
        """The hat matrix's eigenvalues: the book's d² / (d² + λ)."""
        return divide(self.values[:, None] ** 2, self._total(lam))

    def lost_share(self, lam: Array) -> Float[Array, "m t"]:
        """One minus `kept_share`, without the cancellation."""
        return divide(self._shrinkage(lam), self._total(lam))

    def unresolved(self, lam: Array) -> Bool[Array, ""]:
        """Whether λ is too far below the reference penalty for the dtype."""
        floor = (_NOISE * eps(self.U) * self.values[0]) ** 2
        kept = jnp.arange(len(self.values)) < self.rank
        return (kept[:, None] & (self._total(lam) < floor)).any()

    def solution(
        self, problem: RidgeProblem, lam: Array, projected: Float[Array, "m t"]
    ) -> Unknowns:
        """The solution at λ, given `projected` = Uᵀy."""
        a = self._multipliers(problem, lam, problem.y, 0) if problem.wide else None
        return a, self.coefficients(lam, projected)

    def coefficients(self, lam: Array, projected: Float[Array, "m t"]) -> Array:
        return self.basis @ (self.gains(lam) * projected)

    def gains(self, lam: Array) -> Float[Array, "m t"]:
        """The book's d / (d² + λ)."""
        return divide(self.values[:, None], self._total(lam))

    def root(self, lam: Float[Array, ""]) -> Float[Array, "p m"]:
        """W, such that WWᵀ is the inverse Jacobian of a tall problem."""
        return divide(self.basis, jnp.sqrt(self._curvature(lam)).T)

    def solve(self, lam: Array, rhs: Float[Array, "p t"]) -> Float[Array, "p t"]:
        """The normal equations at λ, in the span of `basis`."""
        return self.basis @ divide(self.basis.T @ rhs, self._curvature(lam))

    def inverse(self, problem: RidgeProblem, lam: Array) -> Inverse:
        """The inverse Jacobian of `problem.equations` at λ."""
        total, values = self._total(lam), self.values[:, None]

        def tall(rhs: Unknowns) -> Unknowns:
            return None, self.solve(lam, rhs[1])

        def wide(rhs: Unknowns) -> Unknowns:
            assert self.spread is not None
            assert self.row_space is not None
            top, bottom = rhs
            gradient = self.basis.T @ bottom
            inside = jnp.where(
                values > 0,
                divide(values * (self.U.T @ top) - lam * gradient, total),
                -divide(gradient, self.penalties[:, None]),
            )
            outside = unspanned(self.row_space, self.spread[:, None] * bottom)
            b = self.basis @ inside - self.spread[:, None] * outside
            return self._multipliers(problem, lam, top, values * gradient), b

        return problem.refined(lam, wide) if problem.wide else tall

    def _multipliers(
        self, problem: RidgeProblem, lam: Array, top: Array, gradient: Array | int
    ) -> Array:
        projected, unreachable = self.U.T @ top, problem.unreachable(top)
        fitted = self.U @ divide(
            self.penalties[:, None] * projected + gradient, self._total(lam)
        )
        # Only repeated or dependent rows leave anything else; otherwise it is rounding.
        rest = jnp.where(
            self.rank < problem.most_rank, top - self.U @ projected - unreachable, 0
        )
        return fitted + unreachable / (lam + problem.dual_scale) + divide(rest, lam)


def decompose(
    problem: RidgeProblem,
    largest: Float[Array, ""] | None,
    routes: Routes = Routes.BOTH,
    leaves_out: bool = False,
) -> tuple[Spectrum, Int[Array, ""]]:
    """Decompose for penalties up to `largest`, or for no penalty at all.

    A fit that `leaves_out` each row needs every digit of U where a leverage is near one.
    """
    problem, largest = lax.stop_gradient((problem, largest))
    if problem.wide or largest is None:
        return decompose_by_qr(problem, largest), ok_status()
    largest = _above_rounding(largest, problem.root_penalty)
    quick, reliable = _by_gram(problem, largest)
    if leaves_out:
        reliable &= ~is_near_one(quick.leverage(problem)).any()
    return routes.join_frozen(
        quick, reliable, lambda: decompose_by_qr(problem, largest)
    )


def _above_rounding(largest: Float[Array, ""], root: Float[Array, "m"]) -> Array:
    """Multipliers and leverages need `penalties` to be diagonal, even as the penalty vanishes."""
    return jnp.maximum(largest, divide(1, root.max() ** 2))


def _by_gram(
    problem: RidgeProblem, largest: Float[Array, ""]
) -> tuple[Spectrum, Bool[Array, ""]]:
    """Several times faster. Also says if U is orthonormal, which takes good conditioning."""
    A, root = problem.A, problem.root_penalty
    scatter = gram(A, jnp.ones_like(A[:, 0]))
    whitener = inverse_root(scatter + jnp.diag(largest * root**2))
    _, turn = jnp.linalg.eigh(jnp.nan_to_num(whitener.T @ scatter @ whitener))
    # Constant columns, which include any padding, take the last directions and no others.
    varies = diagonal_of(scatter) != 0
    rank = varies.sum(dtype=jnp.int32)
    kept = jnp.arange(len(varies)) < rank
    basis = jnp.where(varies[:, None] == kept, whitener @ turn[:, ::-1], 0)
    image = A @ basis
    values = jnp.linalg.norm(image, axis=0)
    penalties = ((root[:, None] * basis) ** 2).sum(axis=0)
    # A direction that is only rounding error can be orthogonal to the rest by chance.
    faint = values < eps(A) ** 0.25 * jnp.linalg.norm(basis, axis=0)
    U = jnp.where(faint, 0, image / values)
    error = jnp.abs(long_dot(U.T, U) - jnp.diag(kept)).max()
    spectrum = Spectrum(U, basis, values, penalties, rank, None, None)
    return spectrum, error < eps(U) ** DIGITS_KEPT


def decompose_by_qr(
    problem: RidgeProblem, largest: Float[Array, ""] | None
) -> Spectrum:
    """The careful route alone, for a problem without derivatives."""
    A, root = problem.A, problem.root_penalty
    spread = row_space = None
    frame = jnp.eye(min(A.shape), dtype=A.dtype)
    if problem.wide:
        spread, row_space = _row_space(problem, largest)
        frame = spread[:, None] * row_space
        root = divide(1, jnp.linalg.norm(frame, axis=0))
        A, frame = A @ (frame * root), frame * root

    # Rank is decided here, on columns of unit size, before the penalty plays a part.
    Q, R = orthogonal_factors(A)
    left, singular, right = svd(R)
    # Written so that NaN is kept, and shows, instead of passing for a rank of zero.
    noise = _noise_level(problem, singular[0], frame @ right.T)
    lost = singular <= noise
    lost |= jnp.arange(len(lost)) >= problem.most_rank
    kept = jnp.cumsum(lost) == 0
    singular, rank = jnp.where(kept, singular, 0), kept.sum(dtype=jnp.int32)
    if largest is None:
        ones = jnp.ones_like(singular)
        return Spectrum(
            Q @ (left * kept), frame @ right.T, singular, ones, rank, spread, row_space
        )

    data = singular[:, None] * right
    if problem.wide:
        largest = _above_rounding(largest, root)
        whitener = _whitener(data, jnp.sqrt(largest) * root)
        whitened = data @ whitener
    else:
        error = noise[-1] * jnp.linalg.norm(divide(right.T, singular), axis=1)
        null = NullSpace.of(right.T, kept, error, jnp.sqrt(largest) * root)
        whitener, whitened = _full_whitener(
            data + null.constraints(), null.root_penalty
        )
    turn, values, back = svd(mask_rows(kept, whitened))
    basis = whitener @ back.T
    if not problem.wide:
        basis = jnp.where(kept, basis, null.basis())
    penalties = jnp.where(
        kept, ((root[:, None] * basis) ** 2).sum(axis=0), divide(1, largest)
    )
    U = Q @ (left @ (turn * kept))
    return Spectrum(U, frame @ basis, values * kept, penalties, rank, spread, row_space)


def _row_space(problem: RidgeProblem, largest: Array | None) -> tuple[Array, Array]:
    """Reduce a wide problem to a square one: its solution lies in this space."""
    varies = (problem.A != 0).any(axis=0)
    spread = jnp.where(varies, divide(1, problem.root_penalty), 0)
    # An unpenalised column gets a penalty that is negligible at this precision.
    usual = spread.max()
    usual = usual if largest is None else jnp.maximum(usual, jnp.sqrt(largest))
    free = jnp.where(usual > 0, usual, 1) / eps(spread) ** 0.5
    spread = jnp.where(varies & (problem.root_penalty == 0), free, spread)
    return spread, graded_basis((problem.A * spread).T, spread)


def _noise_level(
    problem: RidgeProblem, largest: Array, directions: Float[Array, "p m"]
) -> Array:
    """Our own rounding, and that of the input, which grows with a column's offset."""
    epsilon = eps(directions)
    offset = problem.design.offsets * (problem.A != 0).any(axis=0)
    rounding = epsilon * jnp.linalg.norm(offset[:, None] * directions, axis=0)
    return _NOISE * epsilon * largest + jnp.minimum(rounding, epsilon**0.5)


def _full_whitener(
    data: Float[Array, "m m"], root: Float[Array, "m"]
) -> tuple[Float[Array, "m m"], Float[Array, "m m"]]:
    """W such that WWᵀ is the inverse of dataᵀdata + diag(root²), and data·W.

    That product is read from Q, since forming it would square the condition number. The
    penalty comes first, so that a heavy one does not round the data's share away.
    """
    Q, upper = jnp.linalg.qr(jnp.concatenate([jnp.diag(root), data]))
    identity = jnp.eye(len(root), dtype=root.dtype)
    return lax.linalg.triangular_solve(upper, identity, left_side=True), Q[len(root) :]


def _whitener(
    data: Float[Array, "m m"], root: Float[Array, "m"]
) -> Float[Array, "m m"]:
    """W such that WWᵀ is the pseudo-inverse of dataᵀdata + diag(root²)."""
    size = jnp.hypot(1, root)
    stacked = jnp.concatenate([data, jnp.diag(root)]) / size
    _, singular, right = svd(jnp.linalg.qr(stacked, mode="r"))
    lost = singular <= _NOISE / 2 * eps(data) * singular[0]
    return divide(right.T, jnp.where(lost, 0, singular)) / size[:, None]
