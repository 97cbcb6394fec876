"""Coordinates in which a weighted design is orthonormal, at any rank and in any units.

There (XᵀWX)⁻¹ is a multiple of the identity, so every variance is a sum of squares.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeVar

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float, Int

from ..._contract.data import Data
from ..._contract.routes import Routes
from ..._contract.status import ok_status
from ..._numerics.branches import only_if
from ..._numerics.floats import divide, eps, mask_rows, safe_sqrt
from ..._numerics.linalg import RESOLVED, inverse_root
from ..._numerics.serial_lapack import cholesky
from ..._numerics.sums import long_dot
from ..._objective.gram import Gram, with_ones
from ..._solvers.least_squares.ridge_problem import RidgeProblem
from ..._solvers.least_squares.spectrum import decompose
from ..._solvers.orthogonal.unit_problem import ROUNDINGS

T = TypeVar("T")

# A Gram matrix multiplies rounding by the size of its inverse. Beyond this, use QR.
_LARGEST_INFLATION = 1e3
# However poor the accuracy, a combination this far outside the row space is not estimable.
_FURTHEST_OUTSIDE = 0.01


class Geometry(eqx.Module):
    """The columns of `(X - mean) / scale @ root` are orthonormal under the rows' shares.

    The mean is `center + remainder`, or zero without an intercept, which otherwise comes
    first as one more coordinate. Columns of `root` past the rank are zero. `accuracy` is
    the relative error of a variance. `quick` says that the Gram matrix was enough, and
    `by_gram_alone` that the program has no other route, so that no columns are dependent.
    """

    center: Float[Array, "p"]
    remainder: Float[Array, "p"]
    scale: Float[Array, "p"]
    root: Float[Array, "p m"]
    varies: Bool[Array, "p"]
    accuracy: Float[Array, ""]
    quick: Bool[Array, ""]
    fit_intercept: bool = eqx.field(static=True)
    by_gram_alone: bool = eqx.field(static=True, default=False)

    @classmethod
    def of(cls, data: Data, fit_intercept: bool) -> tuple["Geometry", Int[Array, ""]]:
        frozen = lax.stop_gradient(data)
        careful = functools.partial(_by_decomposition, frozen, fit_intercept)
        if data.given_X.shape[1] > len(data.weight):
            found, status = careful(), ok_status()
        else:
            found = _by_gram(frozen, fit_intercept)
            found, status = data.routes.join_frozen(found, found.quick, careful)
            found = dataclasses.replace(
                found, by_gram_alone=data.routes is not Routes.BOTH
            )
        remainder, root = data.routes.with_derivative_of(
            _following_data, (found.remainder, found.root), found, data
        )
        return dataclasses.replace(found, remainder=remainder, root=root), status

    @property
    def used(self) -> Bool[Array, "r"]:
        """Which coordinates the design spans."""
        return self._after_intercept(True, (self.root != 0).any(axis=0))

    @property
    def rank(self) -> Int[Array, ""]:
        """The rank of the design, with its intercept."""
        return self.used.sum(dtype=jnp.int32)

    @property
    def units(self) -> Float[Array, "q"]:
        """What turns a row of `coefficient_map` into the user's units."""
        return self._after_intercept(1, 1 / self.scale)

    def _after_intercept(self, first: Array | float, rest: Array) -> Array:
        if not self.fit_intercept:
            return rest
        column = jnp.broadcast_to(jnp.asarray(first, rest.dtype), rest.shape[:-1])
        return jnp.concatenate([column[..., None], rest], axis=-1)

    def deviations(
        self, rows: Float[Array, "k p"], constant: Array | float = 1
    ) -> Float[Array, "k p"]:
        """The scaled slopes' part of `constant·intercept + rows @ coef`, about the mean."""
        times = jnp.asarray(constant)[..., None]
        return (rows - times * self.center - times * self.remainder) / self.scale

    def coordinates(
        self, rows: Float[Array, "k p"], constant: Array | float = 1
    ) -> Float[Array, "k r"]:
        """`constant·intercept + rows @ coef`, as a combination of the coordinates."""
        slopes = self.deviations(rows, constant) @ self.root
        return self._after_intercept(constant, slopes)

    def coefficient_map(self) -> Float[Array, "q r"]:
        """Each scaled coefficient as a combination of the coordinates."""
        slopes = self._after_intercept(0, self.root)
        if not self.fit_intercept:
            return slopes
        return jnp.vstack([self.coordinates(jnp.zeros_like(self.center)[None]), slopes])

    def estimable(self, deviations: Float[Array, "k p"]) -> Bool[Array, "k"]:
        """Whether the data determine each combination, which must lie in their row space."""
        this, deviations = lax.stop_gradient((self, deviations))

        def in_row_space() -> Array:
            # Short of full rank, `root` holds singular vectors over their values.
            span = divide(this.root, jnp.linalg.norm(this.root, axis=0))
            tolerance = jnp.minimum(RESOLVED * this.accuracy, _FURTHEST_OUTSIDE)

            def outside(rows: Array) -> Array:
                return jnp.linalg.norm(rows - rows @ span @ span.T, axis=1)

            involved = this.varies
            if span.shape[0] == span.shape[1]:
                # A large offset in an unrelated column must not hide a dependence.
                involved &= outside(jnp.eye(len(span), dtype=span.dtype)) > tolerance
            moving = jnp.where(involved, deviations, 0)
            size = jnp.linalg.norm(moving, axis=1)
            # A row at the mean has no size, but its centring was rounded.
            size = size + this.fit_intercept * (size > 0)
            return outside(moving) <= tolerance * size

        fixed = (this.varies | (deviations == 0)).all(axis=1)
        if self.by_gram_alone:
            return fixed
        dependent = this.rank - this.fit_intercept < this.varies.sum()
        return fixed & only_if(dependent, in_row_space, jnp.ones_like(fixed))

    def estimable_coefficients(self) -> Bool[Array, "q"]:
        slopes = jnp.eye(len(self.center), dtype=self.center.dtype)
        intercept = self.deviations(jnp.zeros_like(slopes[: self.fit_intercept * 1]))
        return self.estimable(jnp.vstack([intercept, slopes]))

    def with_rows(self, data: Data, function: Callable[[Array, Array], T]) -> T:
        """`function(X - origin, origin)`, for an origin among the rows that count.

        Where it is safe that is the first row, which a batch of weights can share.
        """
        X = data.unmasked_X
        first = lax.stop_gradient(X[0]) * self.fit_intercept

        def about_center() -> T:
            return function(mask_rows(data.live, X - self.center), self.center)

        if len(first) > len(X):
            return about_center()
        # `of` has already given the status of this choice.
        return data.routes.join(function(X - first, first), self.quick, about_center)[0]

    def project(self, data: Data, values: Float[Array, "n t"]) -> Float[Array, "r t"]:
        """The coordinates of the weighted least squares fit to `values`."""
        return self.products(data, data.share, values)

    def products(
        self, data: Data, weight: Float[Array, "n"], values: Float[Array, "n t"]
    ) -> Float[Array, "r t"]:
        """The weighted sums of each coordinate times `values`."""

        def sums(rows: Array, origin: Array) -> tuple[Array, Array]:
            # The weights go with whichever has fewer columns.
            if values.shape[1] > rows.shape[1]:
                found = long_dot(with_ones(rows).T * weight, values).T
                slopes, total = found[:, :-1], found[:, -1]
            else:
                weighted = (weight[:, None] * values).T
                slopes, total = long_dot(weighted, rows), weighted.sum(axis=1)
            return slopes + jnp.outer(
                total, origin - self.center - self.remainder
            ), total

        slopes, total = self.with_rows(data, sums)
        return self._after_intercept(total, slopes / self.scale @ self.root).T


def _by_gram(data: Data, fit_intercept: bool) -> Geometry:
    X, (gram, shift) = data.given_X, Gram.about_first_row(data, fit_intercept)
    squares, mean, varies = gram.squares, gram.mean, gram.varies
    scale = jnp.where(varies, jnp.sqrt(squares), 1)
    scatter = gram.matrix / scale / scale[:, None]
    root = inverse_root(scatter + jnp.diag(~varies)) * varies
    inflation = jnp.maximum((root**2).sum(axis=1).max(), 1)
    resolved = ~varies | (squares > jnp.finfo(X.dtype).tiny / eps(X))
    center = shift + mean
    return Geometry(
        center,
        shift - center + mean,
        scale,
        root,
        varies,
        accuracy=ROUNDINGS * eps(X) * inflation,
        quick=(inflation < _LARGEST_INFLATION) & resolved.all(),
        fit_intercept=fit_intercept,
    )


def _by_decomposition(data: Data, fit_intercept: bool) -> Geometry:
    """By the decomposition that `ols` falls back on, so the two agree on the rank."""
    ones = jnp.ones_like(data.unmasked_X[0])
    no_response = Data(data.unmasked_X, jnp.zeros_like(data.weight), data.weight)
    problem = RidgeProblem.of(no_response, ones, fit_intercept, False)
    spectrum, _ = decompose(problem._replace(root_penalty=ones), None)
    design, varies = problem.design, (problem.A != 0).any(axis=0)
    inverse = divide(1, spectrum.values)
    # Rounding of the input, which grows with its offset, blurs the directions left out.
    left_out = safe_sqrt(1 - spectrum.basis**2 @ (inverse > 0)) * varies
    offset = jnp.linalg.norm(left_out * design.offsets)
    of_input = jnp.minimum(eps(ones) * offset, eps(ones) ** 0.5)
    noise = ROUNDINGS * eps(ones) * spectrum.values[0] + of_input
    return Geometry(
        design.columns.center,
        design.columns.remainder,
        design.scale,
        mask_rows(varies, spectrum.basis * inverse),
        varies,
        accuracy=jnp.maximum(noise * inverse.max(), ROUNDINGS * eps(ones)),
        quick=jnp.zeros_like(ones[0], bool),
        fit_intercept=fit_intercept,
    )


def _following_data(found: Geometry, data: Data) -> tuple[Array, Array]:
    """`remainder` and `root` again, by a formula whose derivatives are finite."""
    found, share = lax.stop_gradient(found), data.share
    rows = mask_rows(data.live, data.X - found.center)
    remainder = long_dot(share, rows) * found.fit_intercept
    Z = (rows - remainder) / found.scale @ found.root
    unused = jnp.diag(~found.root.any(axis=0))
    lower = cholesky(long_dot(Z.T * share, Z) + unused)
    return remainder, solve_triangular(lower, found.root.T, lower=True).T
