"""What the exact kernel ridge fit and its approximation share."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..._contract.held_out import left_out_margin
from ..._contract.model import Regressor
from ..._contract.status import Status
from ..._numerics.floats import divide, safe_sqrt
from ..._numerics.sums import long_dot
from .machine import KernelMachine


class KernelRidgeModel(KernelMachine, Regressor):
    """A kernel ridge fit, with what it gives as a Gaussian process.

    That process has noise of variance `sigma²`, and a prior covariance of `sigma²/alpha` times
    the kernel. `log_likelihood` is its marginal likelihood at the best `sigma`, with a flat
    prior on any intercept. `loo_error` is the mean squared error when each row in turn is left
    out, and `df` is the trace of the hat matrix, without the intercept.
    """

    alpha: Float[Array, "*t"]
    sigma: Float[Array, "*t"]
    log_likelihood: Float[Array, "*t"]
    fit_intercept: bool = eqx.field(static=True)

    _remedies = {
        Status.SINGULAR: (
            "alpha is too small beside the kernel for this precision. Raise alpha, narrow the "
            "bandwidth, or use float64."
        ),
        Status.NOT_FINITE: (
            "the kernel overflows, or is not positive definite. Standardise the columns, or "
            "check a kernel of your own."
        ),
    }

    def output(self, X: Float[Array, "m p"]) -> Float[Array, "m *t"]:
        return self._scores(X)

    def std_error(self, X: Any) -> Float[Array, "m *t"]:
        """The posterior standard deviation of the function at each row, without the noise."""
        return self._evaluate(KernelRidgeModel._std_error, X)

    def _std_error(self, X: Float[Array, "m p"]) -> Float[Array, "m *t"]:
        relative = at_each_alpha(
            lambda alpha: self._variances(X - self.kernel.origin, alpha), self.alpha
        )
        return (safe_sqrt(relative).reshape(len(X), -1) * self.sigma).reshape(
            -1, *self.sigma.shape
        )

    @abc.abstractmethod
    def _variances(
        self, queries: Float[Array, "m p"], alpha: Array
    ) -> Float[Array, "m"]:
        """Over that of the noise, at rows measured from the kernel's origin."""


def at_each_alpha(
    function: Callable[..., Any], alpha: Array, *responses: Float[Array, "n t"]
) -> Any:
    """`function(alpha, *responses)`. With an alpha for each response, they go one at a time."""
    if not alpha.ndim:
        return function(alpha, *responses)
    found = lax.map(
        lambda own: function(*own), (alpha, *(Y.T[:, :, None] for Y in responses))
    )
    return jax.tree.map(
        lambda a: jnp.moveaxis(a[..., 0] if responses and a.ndim > 1 else a, 0, -1),
        found,
    )


def left_out_squares(
    residual: Float[Array, "n t"],
    complement: Float[Array, "n"],
    weight: Float[Array, "n"],
) -> Float[Array, "t"]:
    margin = left_out_margin(weight, complement)
    return long_dot(weight, divide(residual, margin[:, None]) ** 2)


class UnitSolution(NamedTuple):
    """For responses of unit size. `squares` is the least penalised RSS."""

    dual: Float[Array, "n t"]
    level: Float[Array, "t"]
    squares: Float[Array, "t"]
    log_determinant: Float[Array, ""]
    singular: Array
    left_out: Float[Array, "t"] | None = None
    df: Float[Array, ""] | None = None
