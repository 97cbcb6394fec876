"""Which coefficients have no finite estimate, when a likelihood has no maximum.

The solver has by then gone far along each direction of recession, where almost no
information is left. So the variance of an unbounded coefficient is set by whatever damping
is added to the information, and that of a finite one is not.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..._contract.linear import Coefficients
from ..._numerics.floats import diagonal_of, eps
from ..._numerics.linalg import cholesky_inverse, unit_diagonal
from ..._numerics.sums import gram
from ..._solvers.penalized.hessians import Dense
from .likelihood import Likelihood

# Dampings, as powers of eps. The light one is above the information's rounding, and the heavy
# one above what is left along a recession. The middling one gives the inverse.
_LIGHT, _MIDDLING, _HEAVY = 0.75, 0.5, 0.4


def damped_inverse(
    information: Float[Array, "d d"],
    reference: Float[Array, "d d"],
    variances: Callable[[Array], Array],
) -> tuple[Float[Array, "d d"], Bool[Array, "k"]]:
    """The inverse, and which of its `variances` are unbounded.

    `reference` is what the information would be if every row had an equal part in it.
    """
    size = jnp.trace(information) / jnp.trace(reference)

    def inverse(power: float) -> Array:
        unit, factor = unit_diagonal(
            information + size * eps(information) ** power * reference
        )
        return cholesky_inverse(unit) * factor * factor[:, None]

    unbounded = ~(variances(inverse(_LIGHT)) <= 2 * variances(inverse(_HEAVY)))
    # The finite variances cancel out of entries as large as one over the damping. So they
    # take a middling one, and a step of refinement that squares its bias.
    middling = inverse(_MIDDLING)
    damping = size * eps(information) ** _MIDDLING * reference
    return middling + middling @ damping @ middling, unbounded


def unbounded_columns(
    problem: Likelihood, alpha: Array, fit: Coefficients
) -> Bool[Array, "p"]:
    """If every row is separated, the solver stops early, and the strongest column is marked."""
    loss, theta, p = problem.penalized(alpha), problem.packed(fit), len(fit.center)
    sizes = jnp.abs(theta[:p]).max(axis=1)
    strongest = (sizes == sizes.max()) & (sizes > 0)
    if not isinstance(hessian := loss.hessian(loss.scores(theta)), Dense):
        return strongest
    plain = gram(loss.A, loss.share)
    plain += eps(plain) ** _HEAVY * jnp.diag(diagonal_of(plain))
    reference = jnp.kron(plain, jnp.eye(theta.shape[1], dtype=theta.dtype))
    _, unbounded = damped_inverse(hessian.matrix, reference, diagonal_of)
    found = (unbounded.reshape(theta.shape) & loss.movable)[:p].any(axis=1)
    return jnp.where(found.any(), found, strongest)
