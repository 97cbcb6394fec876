"""Ridge regression from the kernel matrix of its rows (ESL 5.8.2).

With W the weights, the fit rests on one Cholesky factor, that of M = √W·K·√W + alpha·I. The
variances are those of a Gaussian process (Rasmussen and Williams, 2006, chapters 2 and 5) whose
constant has a flat prior. All are relative to the variance of the noise.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float

from ..._numerics.floats import diagonal_of, divide, eps, safe_sqrt
from ..._numerics.linalg import large_cholesky

# An alpha below this many roundings of the matrix is lost in it.
_LEAST_ROUNDINGS = 16


def _least_alpha(diagonal: Float[Array, "n"]) -> Float[Array, ""]:
    """For a matrix with this `diagonal`, whose entries are rounded independently of each other."""
    diagonal = lax.stop_gradient(diagonal)
    return _LEAST_ROUNDINGS * eps(diagonal) * safe_sqrt(diagonal.max() * diagonal.sum())


class DualRidge(NamedTuple):
    """`ones` is the intercept's column, √W·1, whitened by `lower`. Without one it is zero."""

    lower: Float[Array, "n n"]
    root: Float[Array, "n"]
    ones: Float[Array, "n"]
    alpha: Float[Array, ""]
    too_small: Bool[Array, ""]

    @classmethod
    def of(
        cls,
        K: Float[Array, "n n"],
        weight: Float[Array, "n"],
        alpha: Array,
        fit_intercept: bool,
    ) -> "DualRidge":
        root, diagonal = safe_sqrt(weight), weight * diagonal_of(K)
        least = _least_alpha(diagonal)
        too_small, alpha = alpha < least, jnp.maximum(alpha, least)
        M = root[:, None] * K * root + alpha * jnp.eye(len(K), dtype=K.dtype)
        lower = large_cholesky(M)
        ones = solve_triangular(lower, root, lower=True) if fit_intercept else 0 * root
        return cls(lower, root, ones, alpha, too_small)

    def _whitened(
        self, columns: Float[Array, "n t"]
    ) -> tuple[Array, Float[Array, "t"]]:
        """Also gives the coefficient of `ones` in each."""
        white = solve_triangular(self.lower, self.root[:, None] * columns, lower=True)
        return white, divide(self.ones @ white, self.ones @ self.ones)

    def solve(self, Y: Float[Array, "n t"]) -> tuple[Array, Array, Float[Array, "t"]]:
        """The dual coefficients, the intercept, and the least value of the penalised RSS."""
        white, level = self._whitened(Y)
        white -= jnp.outer(self.ones, level)
        dual = self.root[:, None] * solve_triangular(
            self.lower, white, lower=True, trans=1
        )
        return dual, level, self.alpha * (white**2).sum(axis=0)

    @property
    def log_determinant(self) -> Float[Array, ""]:
        """That of the covariance of y, plus that of the information in any intercept."""
        information = self.alpha * (self.ones @ self.ones)
        of_intercept = jnp.log(jnp.where(information > 0, information, 1))
        return jnp.log(diagonal_of(self.lower) ** 2 / self.alpha).sum() + of_intercept

    def complements(self) -> Float[Array, "n"]:
        """One minus the leverage of each row, with all its repeats."""
        identity = jnp.eye(len(self.root), dtype=self.root.dtype)
        inverse = solve_triangular(self.lower, identity, lower=True)
        inverse -= jnp.outer(
            self.ones, divide(self.ones @ inverse, self.ones @ self.ones)
        )
        return self.alpha * (inverse**2).sum(axis=0)

    def variances(
        self, cross: Float[Array, "n m"], own: Float[Array, "m"]
    ) -> Float[Array, "m"]:
        """Of the function at rows that have this kernel with the training rows and themselves."""
        white, _ = self._whitened(cross)
        of_intercept = divide((1 - self.ones @ white) ** 2, self.ones @ self.ones)
        return (
            jnp.maximum(own - (white**2).sum(axis=0), 0) + of_intercept
        ) / self.alpha
