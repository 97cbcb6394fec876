"""Regression by successive orthogonalisation (ESL 3.2.3)."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._contract.data import Data
from ..._contract.run import run_light
from ..._contract.sample import regression_sample
from ..._contract.settings import switch
from ..._contract.status import ok_status
from ..._contract.table_calls import takes_formula
from ..._numerics.floats import divide, safe_sqrt
from ..._numerics.sums import long_dot
from ..._solvers.orthogonal.orthogonalize import orthogonalize, orthonormal_basis
from ..._solvers.orthogonal.unit_problem import UnitProblem, compress
from .least_squares import LeastSquaresModel


class GramSchmidtModel(LeastSquaresModel, kind="gram_schmidt"):
    """Least squares, with its design factored as `Z @ gamma` and as `Q @ R`.

    The design has d columns, of which the intercept's ones come first. With W the
    weights, ZᵀWZ is diagonal and QᵀWQ is the identity. Rows of no weight are zero.
    """

    Q: Float[Array, "n d"]
    R: Float[Array, "d d"]

    @property
    def Z(self) -> Float[Array, "n d"]:
        """Each column's residual from those before it."""
        return self.Q * jnp.diagonal(self.R, axis1=-2, axis2=-1)[..., None, :]

    @property
    def gamma(self) -> Float[Array, "d d"]:
        """The book's Γ: upper triangular, with the coefficients of each column on `Z`."""
        lengths = jnp.diagonal(self.R, axis1=-2, axis2=-1)[..., None]
        diagonal = jnp.eye(self.R.shape[-1], dtype=bool)
        return jnp.where(diagonal, 1, divide(self.R, lengths))


@takes_formula
def gram_schmidt(
    X: Any, y: Any, *, sample_weight: Any = None, fit_intercept: bool = True
) -> GramSchmidtModel:
    """Minimise the RSS by orthogonalising the columns in turn (ESL Algorithm 3.1).

    `X` is (n, p), and `y` is (n,) or (n, t). The model adds `Z`, `gamma`, `Q` and `R`.
    A column that depends on earlier ones is zero in `Z` and `Q`, and so is its
    coefficient. All are differentiable in the data and the weights.

    >>> model = esl.gram_schmidt(X, y)
    >>> print(model.Z.shape, np.allclose(np.dot(model.Z, model.gamma)[:, 1:], X, atol=1e-4))
    (100, 4) True
    """
    sample = regression_sample(X, y, sample_weight)
    return run_light(_fit, sample, fit_intercept=switch("fit_intercept", fit_intercept))


def _fit(data: Data, *, fit_intercept: bool) -> GramSchmidtModel:
    problem = UnitProblem.of(data, fit_intercept)
    A, design = problem.A, problem.design
    factors = orthogonalize(*compress(A, problem.y), problem.noise, A.shape[1])
    basis, W = orthonormal_basis(A, factors.W)
    # The basis carries each row's root share, and Q must not.
    Q, R = divide(basis, safe_sqrt(data.share)[:, None]), jnp.triu(long_dot(basis.T, A))
    R = R * design.scale
    if fit_intercept:
        Q = jnp.column_stack([data.live, Q])
        first_row = jnp.pad(design.columns.center, (1, 0), constant_values=1)
        R = jnp.vstack([first_row, jnp.pad(R, ((0, 0), (1, 0)))])
    root_n = safe_sqrt(data.n)
    return GramSchmidtModel(
        ok_status(),
        *problem.coefficients(W @ long_dot(basis.T, problem.y)),
        fit_intercept=fit_intercept,
        rank=factors.used.sum(dtype=jnp.int32),
        Q=divide(Q, root_n),
        R=R * root_n,
    )
