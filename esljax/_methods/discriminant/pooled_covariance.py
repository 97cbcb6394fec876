"""The within-class covariance of LDA: shrinking it, and solving with it at any shape."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._contract.routes import Routes
from ..._contract.status import Status, flag, worst
from ..._numerics.derivatives import implicit, linear_solve
from ..._numerics.floats import diagonal_of, divide, eps, safe_sqrt
from ..._numerics.linalg import (
    RESOLVED,
    arbitrary_vector,
    inverse_root,
    rounding_level,
    svd,
    unit_diagonal,
)
from ..._numerics.sharding import varying_alike
from ..._numerics.sums import long_dot
from ..._numerics.tiling import on_cpu, reduce_rows
from .class_moments import ClassMoments

# Multiples of rounding: at which a singular value, once squared, has two good digits, and
# below which an eigenvalue gives a solution with fewer than three.
_RESOLVED_SQUARE, _THREE_DIGITS = 1e4, 200
# Each leaves at most a tenth of what lay outside the directions that were dropped.
_PROJECTIONS = 3


class PooledCovariance(NamedTuple):
    """S, in units of `moments.scale`. It is `matrix`, or `matrix.T @ matrix` if p > n."""

    moments: ClassMoments
    matrix: Float[Array, "m p"]

    @classmethod
    def of(cls, moments: ClassMoments) -> "PooledCovariance":
        n, p = moments.data.given_X.shape
        divisor = moments.degrees_of_freedom
        if p <= n:
            return cls(moments, divide(moments.pooled_scatter(), divisor))
        root = safe_sqrt(divide(moments.data.weight, divisor))
        return cls(moments, root[:, None] * moments.residuals())

    @property
    def wide(self) -> bool:
        return len(self.matrix) < self.matrix.shape[1]

    @property
    def variances(self) -> Float[Array, "p"]:
        return (self.matrix**2).sum(axis=0) if self.wide else diagonal_of(self.matrix)

    def ledoit_wolf(self) -> Float[Array, ""]:
        """The shrinkage of Ledoit and Wolf (2004), for the within-class residuals."""
        data, ratio = self.moments.data, self.moments.relative_scale(self.variances)
        ratio = jnp.where(self.variances > 0, ratio, 0)
        if self.wide:
            rows = self.matrix * ratio
            S = rows @ rows.T
        else:
            S = self.matrix * ratio[:, None] * ratio
        S = S * divide(self.moments.degrees_of_freedom, data.n)
        squares = (S**2).sum()
        lengths = ((self.moments.residuals() * ratio) ** 2).sum(axis=1)
        noise = divide(long_dot(data.share, lengths**2) - squares, data.n)
        distance = jnp.maximum(squares - jnp.trace(S) ** 2 / len(ratio), 0)
        return jnp.clip(divide(noise, distance), 0, 1)

    def solve(
        self,
        shrinkage: Float[Array, ""],
        rhs: Float[Array, "p K"],
        has_rows: bool,
        shrinks: bool,
    ) -> tuple[Float[Array, "p K"], Int[Array, ""]]:
        """Σ⁺·rhs for Σ = (1 − shrinkage)·S + shrinkage·σ̂²I, and a status.

        Directions with no variance are left out. That is harmless unless `rhs` has a part
        along them. If the moments still have their rows, those refine the solution.
        """
        target = self.moments.spherical if shrinks else jnp.zeros_like
        ridge = shrinkage * target(self.variances)
        routes = self.moments.data.routes
        if routes is Routes.SCREENED and not self.wide:
            shrunk = (1 - shrinkage) * self.matrix + jnp.diag(ridge)
            solution, reliable = _by_cholesky(shrunk, rhs)
            return solution, routes.status(reliable)

        def times(b: Array) -> Array:
            product = self.matrix @ b
            product = self.matrix.T @ product if self.wide else product
            return (1 - shrinkage) * product + ridge[:, None] * b

        frozen, *values = lax.stop_gradient((self, shrinkage, ridge, rhs))
        inverse, doubtful, rough, deficient = frozen._inverse(*values)
        if self.wide or not has_rows:
            doubtful |= rough & (not has_rows)
            return linear_solve(times, rhs, inverse), flag(Status.SINGULAR, doubtful)

        def improved(b: Array) -> Array:
            x = inverse(b)
            product = (1 - values[0]) * frozen._by_rows(x) + values[1][:, None] * x
            return x + inverse(b - product)

        def refined(b: Array) -> Array:
            return routes.join(inverse(b), ~rough, lambda: improved(b))[0]

        def by_rows() -> tuple[Array, Array]:
            hidden = deficient & frozen._hides_variance(inverse)
            return improved(values[2]), doubtful | hidden

        quick = inverse(values[2]), doubtful
        (x, singular), route = routes.join(quick, ~(rough | deficient), by_rows)
        status = worst(flag(Status.SINGULAR, singular), route)
        return implicit(x, lambda x: times(x) - rhs, refined), status

    def _by_rows(self, b: Float[Array, "p K"]) -> Float[Array, "p K"]:
        """S·b, without the rounding of S."""

        def on_tile(rows: tuple[Array, Array], weight: Array) -> Array:
            deviations = self.moments.deviations(*rows, weight)
            return long_dot(deviations.T, weight[:, None] * (deviations @ b))

        data = self.moments.data
        total = reduce_rows(on_tile, (data.given_X, data.y), data.weight)
        return divide(total, self.moments.degrees_of_freedom)

    def _hides_variance(self, inverse: Callable[[Array], Array]) -> Bool[Array, ""]:
        """Whether the rows vary in a direction that `inverse` leaves out, as S is too coarse."""
        spread = safe_sqrt(self.variances)

        def project(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            direction = state[0] - inverse(state[1])
            return direction, self._by_rows(direction)

        start = divide(arbitrary_vector(spread), spread)[:, None]
        first = varying_alike((start, self.matrix @ start))
        direction, image = lax.fori_loop(
            0, _PROJECTIONS, project, first, unroll=not on_cpu()
        )
        # The input's own rounding grows with its offset.
        offset = jnp.abs(self.moments.anchors).max(axis=0) / self.moments.scale
        rounding = RESOLVED * rounding_level(spread) * spread + eps(spread) * offset
        return (direction * image).sum() > ((rounding * direction.T) ** 2).sum()

    def _inverse(
        self, shrinkage: Array, ridge: Array, rhs: Array
    ) -> tuple[Callable[[Array], Array], Array, Array, Array]:
        """Σ⁺, and whether it is doubtful, has fewer than three digits, or drops a direction."""
        diagonal = (1 - shrinkage) * self.variances + ridge
        if self.wide:
            # In these units the ridge is the same in every direction, so an SVD takes it.
            diagonal = jnp.where(shrinkage > 0, divide(ridge, shrinkage), diagonal)
        factor = divide(1, safe_sqrt(diagonal))[:, None]
        if self.wide:
            vectors, roots, _ = svd(factor * self.matrix.T)
            values, elsewhere = (1 - shrinkage) * roots**2 + shrinkage, shrinkage
            level = rounding_level(roots) ** 2 * values.max()
            resolved = _RESOLVED_SQUARE * level
        else:
            shrunk = (1 - shrinkage) * self.matrix + jnp.diag(ridge)
            values, vectors = jnp.linalg.eigh(factor * shrunk * factor.T)
            level = rounding_level(values) + 2 * eps(values) * values.max()
            elsewhere, resolved = jnp.zeros_like(level), RESOLVED * level
        values = jnp.where(values > level, values, 0)

        def apply(gains: Array, gain_elsewhere: Array, b: Array) -> Array:
            along = vectors.T @ b
            image = vectors @ (gains[:, None] * along)
            if not self.wide:
                return image
            rest = b - vectors @ along
            return image + gain_elsewhere * (rest - vectors @ (vectors.T @ rest))

        def inverse(b: Array) -> Array:
            return factor * apply(divide(1, values), divide(1, elsewhere), factor * b)

        lost = apply(values == 0, elsewhere == 0, factor * rhs)
        # Rounding tilts the null directions toward those of small variance.
        solution = apply(divide(1, values), jnp.zeros_like(level), factor * rhs)
        size = 1 + jnp.abs(solution).max() * values.max()
        noise = RESOLVED * rounding_level(rhs) * size
        doubtful = (
            (jnp.abs(lost).max() > noise)
            | ((factor == 0) & (rhs != 0)).any()
            | ((values > 0) & (values < resolved)).any()
        )
        rough = ((values > 0) & (values < _THREE_DIGITS * level)).any()
        return inverse, doubtful, rough, (values > 0).sum() < (factor > 0).sum()


def _by_cholesky(
    matrix: Float[Array, "p p"], rhs: Float[Array, "p K"]
) -> tuple[Float[Array, "p K"], Bool[Array, ""]]:
    """The quick route, which is reliable if every eigenvalue is well clear of rounding."""
    unit, factor = unit_diagonal(matrix)
    root = inverse_root(unit)
    # No eigenvalue of the matrix is above p, and none of its inverse is above this.
    inflation = (root**2).sum()
    level = rounding_level(factor) + 2 * eps(factor) * len(factor)
    left_out = (factor[:, None] == 0) & (rhs != 0)
    reliable = (_THREE_DIGITS * level * inflation < 1) & ~left_out.any()
    root = factor[:, None] * root
    return root @ (root.T @ rhs), reliable
