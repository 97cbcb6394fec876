"""One decomposition that solves ridge at every penalty, at any rank and in any units.

The plain SVD of X would do if columns shared a unit and a penalty. This is its
generalisation: a basis in which both the data and the penalty are diagonal.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float, Int

from .._core.linalg import cholesky, divide, eps, gram, svd
from .._core.sharding import sharded_qr
from .._core.sums import long_dot
from .._core.tiling import only_if
from .ridge_problem import Inverse, RidgeProblem, Unknowns

# Singular values below this many roundings of the largest are noise. It must not grow
# with n, or many rows would discard directions that they determine well.
_NOISE = 10


class Spectrum(NamedTuple):
    """A·basis = U·diag(strength), and basisᵀ·diag(penalty)·basis = diag(cost).

    For a wide problem, `spread` is penalty^(-1/2) and `row_space` is an orthonormal
    basis for the rows of A·diag(spread).
    """

    U: Float[Array, "n m"]
    basis: Float[Array, "p m"]
    strength: Float[Array, "m"]
    cost: Float[Array, "m"]
    rank: Int[Array, ""]
    spread: Float[Array, "p"] | None
    row_space: Float[Array, "p m"] | None

    def _total(self, lam: Array) -> Float[Array, "m t"]:
        return self.strength[:, None] ** 2 + self._shrinkage(lam)

    def _shrinkage(self, lam: Array) -> Float[Array, "m t"]:
        return jnp.where(lam > 0, lam * self.cost[:, None], 0)

    def kept_share(self, lam: Array) -> Float[Array, "m t"]:
        """The hat matrix's eigenvalues: the book's d² / (d² + λ)."""
        return divide(self.strength[:, None] ** 2, self._total(lam))

    def lost_share(self, lam: Array) -> Float[Array, "m t"]:
        """One minus `kept_share`, without the cancellation."""
        return divide(self._shrinkage(lam), self._total(lam))

    def unresolved(self, lam: Array) -> Bool[Array, ""]:
        """Whether λ is too far below the reference penalty for the dtype."""
        floor = (_NOISE * eps(self.U) * self.strength[0]) ** 2
        kept = jnp.arange(len(self.strength)) < self.rank
        return (kept[:, None] & (self._total(lam) < floor)).any()

    def solution(
        self, problem: RidgeProblem, lam: Array, projected: Float[Array, "m t"]
    ) -> Unknowns:
        """The solution at λ, given `projected` = Uᵀy."""
        a = self._multipliers(problem, lam, problem.y, 0) if problem.wide else None
        return a, self.coefficients(lam, projected)

    def coefficients(self, lam: Array, projected: Float[Array, "m t"]) -> Array:
        return self.basis @ (
            divide(self.strength[:, None], self._total(lam)) * projected
        )

    def inverse(self, problem: RidgeProblem, lam: Array) -> Inverse:
        """The inverse Jacobian of `problem.equations` at λ."""
        total, strength = self._total(lam), self.strength[:, None]

        def tall(rhs: Unknowns) -> Unknowns:
            return None, self.basis @ divide(self.basis.T @ rhs[1], total)

        def wide(rhs: Unknowns) -> Unknowns:
            assert self.spread is not None
            assert self.row_space is not None
            top, bottom = rhs
            pull = self.basis.T @ bottom
            inside = jnp.where(
                strength > 0,
                divide(strength * (self.U.T @ top) - lam * pull, total),
                -divide(pull, self.cost[:, None]),
            )
            scaled = self.spread[:, None] * bottom
            outside = scaled - self.row_space @ (self.row_space.T @ scaled)
            b = self.basis @ inside - self.spread[:, None] * outside
            return self._multipliers(problem, lam, top, strength * pull), b

        return problem.refined(lam, wide) if problem.wide else tall

    def _multipliers(
        self, problem: RidgeProblem, lam: Array, top: Array, pull: Array | int
    ) -> Array:
        projected, stiff = self.U.T @ top, problem.unreachable(top)
        fitted = self.U @ divide(
            self.cost[:, None] * projected + pull, self._total(lam)
        )
        # Only repeated or dependent rows leave anything else; otherwise it is rounding.
        rest = jnp.where(
            self.rank < problem.most_rank, top - self.U @ projected - stiff, 0
        )
        return fitted + stiff / (lam + problem.stiffness) + divide(rest, lam)


def decompose(problem: RidgeProblem, largest: Float[Array, ""] | None) -> Spectrum:
    """Decompose for penalties up to `largest`, or for no penalty at all."""
    problem, largest = lax.stop_gradient((problem, largest))
    if problem.wide or largest is None:
        return _by_qr(problem, largest)
    quick = _by_gram(problem, largest)
    drift = jnp.abs(
        long_dot(quick.U.T, quick.U) - jnp.eye(len(quick.cost), dtype=quick.U.dtype)
    )
    accurate = drift.max() < eps(drift) ** 0.75
    return only_if(~accurate, lambda: _by_qr(problem, largest), quick)


def _by_gram(problem: RidgeProblem, largest: Float[Array, ""]) -> Spectrum:
    """Several times faster, but U is orthonormal only if the problem is well conditioned."""
    A, root = problem.A, problem.root_penalty
    scatter = gram(A, jnp.ones_like(A[:, 0]))
    lower = cholesky(scatter + jnp.diag(largest * root**2))
    whitener = solve_triangular(lower, jnp.eye(len(root), dtype=A.dtype), lower=True).T
    _, turn = jnp.linalg.eigh(jnp.nan_to_num(whitener.T @ scatter @ whitener))
    basis = whitener @ turn[:, ::-1]
    image = A @ basis
    strength = jnp.linalg.norm(image, axis=0)
    cost = ((root[:, None] * basis) ** 2).sum(axis=0)
    # A direction that is only rounding error can be orthogonal to the rest by chance.
    faint = strength < eps(A) ** 0.25 * jnp.linalg.norm(basis, axis=0)
    U = jnp.where(faint, 0, image / strength)
    return Spectrum(U, basis, strength, cost, (~faint).sum(dtype=jnp.int32), None, None)


def _by_qr(problem: RidgeProblem, largest: Float[Array, ""] | None) -> Spectrum:
    A, root = problem.A, problem.root_penalty
    spread = row_space = None
    frame = jnp.eye(min(A.shape), dtype=A.dtype)
    if problem.wide:
        spread, row_space = _row_space(problem, largest)
        frame = spread[:, None] * row_space
        root = divide(1, jnp.linalg.norm(frame, axis=0))
        A, frame = A @ (frame * root), frame * root

    # Rank is decided here, on columns of unit size, before the penalty plays a part.
    Q, R = sharded_qr(A)
    left, singular, right = svd(R)
    # Written so that NaN is kept, and shows, instead of passing for a rank of zero.
    lost = singular <= _noise_level(problem, singular[0], frame @ right.T)
    lost |= jnp.arange(len(lost)) >= problem.most_rank
    kept = jnp.cumsum(lost) == 0
    singular, rank = jnp.where(kept, singular, 0), kept.sum(dtype=jnp.int32)
    if largest is None:
        ones = jnp.ones_like(singular)
        return Spectrum(
            Q @ (left * kept), frame @ right.T, singular, ones, rank, spread, row_space
        )

    if problem.wide:
        # The multipliers need `cost` to be diagonal even as the penalty vanishes.
        largest = jnp.maximum(largest, divide(1, root.max() ** 2))
    data = singular[:, None] * right
    whitener = _whitener(data, jnp.sqrt(largest) * root)
    turn, strength, back = svd(data @ whitener)
    basis = whitener @ back.T
    cost = jnp.where(
        kept, ((root[:, None] * basis) ** 2).sum(axis=0), divide(1, largest)
    )
    U = Q @ (left @ (turn * kept))
    return Spectrum(U, frame @ basis, strength * kept, cost, rank, spread, row_space)


def _row_space(problem: RidgeProblem, largest: Array | None) -> tuple[Array, Array]:
    """Reduce a wide problem to a square one: its solution lies in this space."""
    varies = (problem.A != 0).any(axis=0)
    spread = jnp.where(varies, divide(1, problem.root_penalty), 0)
    # An unpenalised column gets a penalty that is negligible at this precision.
    usual = (
        spread.max()
        if largest is None
        else jnp.maximum(spread.max(), jnp.sqrt(largest))
    )
    free = jnp.where(usual > 0, usual, 1) / eps(spread) ** 0.5
    spread = jnp.where(varies & (problem.root_penalty == 0), free, spread)
    # Householder QR keeps small rows accurate if the large ones come first.
    order = jnp.argsort(-spread)
    Q, _ = jnp.linalg.qr((problem.A * spread).T[order])
    return spread, jnp.zeros_like(Q).at[order].set(Q, unique_indices=True)


def _noise_level(
    problem: RidgeProblem, largest: Array, directions: Float[Array, "p m"]
) -> Array:
    """Our own rounding, and that of the input, which grows with a column's offset."""
    epsilon = eps(directions)
    offset = problem.design.center / problem.design.scale * (problem.A != 0).any(axis=0)
    rounding = epsilon * jnp.linalg.norm(offset[:, None] * directions, axis=0)
    return _NOISE * epsilon * largest + jnp.minimum(rounding, epsilon**0.5)


def _whitener(
    data: Float[Array, "m m"], root: Float[Array, "m"]
) -> Float[Array, "m m"]:
    """W such that WWᵀ is the pseudo-inverse of dataᵀdata + diag(root²)."""
    size = jnp.hypot(1, root)
    stacked = jnp.concatenate([data, jnp.diag(root)]) / size
    _, singular, right = svd(jnp.linalg.qr(stacked, mode="r"))
    lost = singular <= _NOISE / 2 * eps(data) * singular[0]
    return divide(right.T, jnp.where(lost, 0, singular)) / size[:, None]
