"""What a linear model must know about its response."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._contract.data import Data
from .._contract.status import ok_status
from .._numerics.sums import long_dot


class Family(eqx.Module):
    """A loss for each row, as a function of its linear predictor `eta` and its response.

    A subclass gives `loss`, `mean` and `null_fit`. Gradients and Hessians come from
    autodiff. Unless the curvature is constant, the loss must be convex, and `eta` must be
    free of units, as it is under a log or logit link.
    """

    # What a summary is headed.
    title: ClassVar[str]
    # What `in_domain` asks of a response, for an error to quote.
    domain: ClassVar[str] = "finite"
    # Whether the dispersion is estimated from the residuals, or is one.
    free_dispersion: ClassVar[bool] = True
    # Squared loss has closed forms, and needs no Newton steps.
    constant_curvature: ClassVar[bool] = False
    # A Newton step that moves no `eta` further than this is sure to descend.
    safe_step: ClassVar[float] = 0.01

    @abc.abstractmethod
    def loss(self, eta: Float[Array, "n *K"], y: Array) -> Float[Array, "n"]:
        """Half of each row's deviance."""

    @abc.abstractmethod
    def mean(self, eta: Float[Array, "n *K"]) -> Float[Array, "n *K"]:
        """The inverse of the link."""

    @abc.abstractmethod
    def null_fit(self, y: Array, share: Array, offset: Array) -> Float[Array, "*K"]:
        """The intercept of the model with no columns. It is infinite if there is none."""

    def in_domain(self, y: Any) -> Any:
        return y == y

    def log_likelihood(
        self, eta: Array, y: Array, dispersion: Array
    ) -> Float[Array, "n"]:
        """NaN unless the family is a distribution, like R's quasi-likelihoods."""
        return jnp.full_like(eta, jnp.nan)

    def given(self, data: Data) -> tuple["Family", Int[Array, ""]]:
        """The family as it applies to these rows, and the status that they imply."""
        return self, ok_status()

    @property
    def scored(self) -> Bool[Array, "K"]:
        """For each of a row's linear predictors, whether it is fitted."""
        return jnp.ones(1, bool)

    def held_out_loss(
        self, eta: Float[Array, "n *K"], y: Array
    ) -> Float[Array, "n *t"]:
        """What cross-validation averages: each row's deviance, as in glmnet."""
        return 2 * self.loss(eta, y)

    def separates(self, eta: Array, y: Array) -> Bool[Array, "n"] | None:
        """The rows whose loss vanishes as `eta` is scaled up, if the family can tell."""
        return None

    def expected_response(self, eta: Float[Array, "n *K"]) -> Array:
        """One at which the Hessian of the loss is the expected information."""
        return self.mean(eta)

    def loss_unit(self, eta: Array, share: Array) -> Float[Array, ""] | float:
        """The mean curvature at `eta`, against which tolerances are set."""
        y = self.expected_response(eta)
        return long_dot(share, self.hessian(eta, y)(jnp.ones_like(eta)))

    def gradient(self, eta: Float[Array, "n *K"], y: Array) -> Float[Array, "n *K"]:
        """That of each row's loss, in its `eta`."""
        return jax.grad(lambda eta: self.loss(eta, y).sum())(eta)

    def hessian(self, eta: Float[Array, "n *K"], y: Array) -> Callable[[Array], Array]:
        """The product of each row's Hessian with a change in its `eta`."""
        return jax.linearize(lambda eta: self.gradient(eta, y), eta)[1]

    def curvatures(self, eta: Float[Array, "n K"], y: Array) -> Float[Array, "n K"]:
        """The diagonal of each row's Hessian, where a row has several linear predictors."""
        times, places = self.hessian(eta, y), jnp.arange(eta.shape[1])
        return lax.map(lambda k: times(0 * eta + (places == k))[:, k], places).T
