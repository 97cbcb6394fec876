"""The log loss of two classes or many (ESL 4.4.1)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._contract.data import Data
from .._contract.linear import class_scores
from .._contract.status import Status, flag
from .._numerics.sums import long_dot
from .family import Family

# A lead in the scores that rows tied at a boundary cannot reach by rounding.
CLEAR_LEAD = 0.1
# So few classes do not fill a CPU's vectors, so the rows are made the last axis.
_FEW_CLASSES = 8


@jax.custom_jvp
def softplus(x: Array) -> Array:
    return jnp.logaddexp(x, 0)


# The built-in rule evaluates the logarithm, which Newton's steps never need.
softplus.defjvps(lambda dx, _, x: dx * jax.nn.sigmoid(x))


class Multinomial(Family):
    """`y` holds class codes. Two classes have one `eta`, their log odds; more have one each.

    `present` marks the classes that have any weight, once the data are `given`.
    """

    present: Any = None

    title = "Logistic regression"
    free_dispersion = False
    strictly_convex = True
    _zero_is_harmless = True
    # The curvature changes by a factor e at most, while log odds move by one.
    safe_step = 1.0

    def _lead(
        self, eta: Array, y: Array, pooled: Callable[..., Array]
    ) -> Float[Array, "n"]:
        """The score of each row's own class, less the `pooled` scores of its rivals."""
        if eta.ndim == 1:
            return jnp.where(y == 1, eta, -eta)
        own = y[:, None] == jnp.arange(len(self.present))
        rivals = (self.present | (self.present.sum() < 2)) & ~own
        axis = 1 if len(self.present) > _FEW_CLASSES else 0
        eta, own, rivals = (jnp.moveaxis(a, 1, axis) for a in (eta, own, rivals))
        rival = pooled(jnp.where(rivals, eta, -jnp.inf), axis=axis)
        return jnp.where(own, eta, 0).sum(axis=axis) - rival

    def loss(self, eta: Float[Array, "n *K"], y: Array) -> Float[Array, "n"]:
        """−log p = log(1 + odds against), which stays exact as p nears one."""
        return softplus(-self._lead(eta, y, jax.nn.logsumexp))

    def mean(self, eta: Float[Array, "n *K"]) -> Float[Array, "n K"]:
        return jax.nn.softmax(class_scores(eta, self.present))

    def _gradient_and_weight(self, eta: Array, y: Array) -> tuple[Array, Array]:
        """For two classes. Without the barrier, XLA would find each exponential twice."""
        gradient = lax.optimization_barrier(self.gradient(eta, y))
        return gradient, abs(gradient) * (1 - abs(gradient))

    def curvatures(self, eta: Float[Array, "n K"]) -> Float[Array, "n K"]:
        """The diagonal of each row's Hessian, p·(1 − p).

        For the likeliest class, 1 − p would cancel, so the rest are summed.
        """
        p = self.mean(eta)
        rest = jnp.where(p > 0.75, 0, p).sum(axis=1, keepdims=True)
        return p * jnp.where(p > 0.75, rest, 1 - p)

    def null_fit(
        self, y: Array, share: Array, offset: Array | None
    ) -> Float[Array, "*K"]:
        shares = long_dot(
            share, jax.nn.one_hot(y, len(self.present), dtype=share.dtype)
        )
        logs = jnp.log(jnp.where(shares > 0, shares, 1))
        return logs[1] - logs[0] if len(logs) == 2 else logs

    def log_likelihood(
        self, eta: Array, y: Array, dispersion: Array
    ) -> Float[Array, "n"]:
        return -self.held_out_loss(eta, y)

    def given(self, data: Data) -> tuple["Multinomial", Int[Array, ""]]:
        present = data.counts > 0
        return Multinomial(present), flag(Status.ONE_CLASS, present.sum() < 2)

    @property
    def scored(self) -> Bool[Array, "K"]:
        enough = self.present.sum() >= 2
        return enough[None] if len(self.present) == 2 else self.present & enough

    def held_out_loss(self, eta: Float[Array, "n *K"], y: Array) -> Float[Array, "n"]:
        """The log loss, which is half the deviance. It is infinite for an absent class."""
        return jnp.where(self.present[y], self.loss(eta, y), jnp.inf)

    def separates(self, eta: Array, y: Array) -> Bool[Array, "n"]:
        return self._lead(eta, y, jnp.max) > CLEAR_LEAD

    def expected_response(self, eta: Float[Array, "n *K"]) -> Int[Array, "n"]:
        """Any class would do, but the likeliest loses no digits."""
        return class_scores(eta, self.present).argmax(axis=1)

    def pearson_squares(self, eta: Array, y: Array, share: Array) -> Float[Array, "n"]:
        """The odds against each row's class."""
        return jnp.expm1(self.loss(eta, y))

    def loss_unit(self, eta: Array, y: Array, share: Array) -> float:
        return 1.0


MULTINOMIAL = Multinomial()
