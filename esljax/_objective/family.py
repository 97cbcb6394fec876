"""What a linear model must know about its response."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._contract.data import Data
from .._contract.settings import bounded
from .._contract.status import ok_status
from .._numerics.centering import root_mean_square
from .._numerics.floats import divide, safe_sqrt, with_live_stand_in
from .._numerics.sums import weighted_sum

# Where the loss is flat or concave, a Newton step takes this share of its usual curvature.
LEAST_CURVATURE = 1e-3
# A tolerance in smaller units than this share of `eta` would be lost to float32's rounding.
_LEAST_UNIT = 0.02
# A subclass that replaces one of `_MODEL` gets the general form of every other method, except
# those in `_ANY_MODEL`.
_MODEL = "loss", "mean"
_ANY_MODEL = "domain", "in_domain", "free_dispersion", "checked"


class Family(eqx.Module):
    """A loss for each row, as a function of its linear predictor `eta` and its response.

    A subclass gives `loss` and `mean`, and autodiff does the rest. Its fields must be
    numbers or arrays, in which a fit is then differentiable, or be static. A summary
    estimates the dispersion, unless the class sets `free_dispersion = False`.

    >>> class LogCosh(esl.families.Family):
    ...     def loss(self, eta, y):
    ...         return jnp.logaddexp(y - eta, eta - y) - jnp.log(2)
    ...     def mean(self, eta):
    ...         return eta
    >>> print(esl.glm(X, y, family=LogCosh()).ok)
    True
    """

    # The arguments of `bounded` for each parameter.
    _ranges: ClassVar[dict[str, dict[str, Any]]] = {}

    def __init_subclass__(cls, **options: Any) -> None:
        """Closed forms that were worked out for another loss or mean are not inherited."""
        super().__init_subclass__(**options)
        for name, general in _FROM_THE_MODEL.items():
            if has_another_model(cls, _definer(cls, name)):
                setattr(cls, name, general)

    @abc.abstractmethod
    def loss(self, eta: Float[Array, "n *K"], y: Array) -> Float[Array, "n"]:
        """Half of each row's deviance."""

    @abc.abstractmethod
    def mean(self, eta: Float[Array, "n *K"]) -> Float[Array, "n *K"]:
        """The inverse of the link."""

    @property
    def title(self) -> str:
        """What a summary is headed."""
        return f"{type(self).__name__} regression"

    @property
    def domain(self) -> str:
        """What `in_domain` asks of a response, for an error to quote."""
        return "finite"

    @property
    def free_dispersion(self) -> bool:
        """Whether the dispersion is estimated from the residuals, or is one."""
        return True

    @property
    def _zero_is_harmless(self) -> bool:
        """Whether a response of zero has a finite loss at every `eta`, in any units."""
        return False

    @property
    def _fits_parameter(self) -> bool:
        """Whether a parameter of the family was estimated beside the coefficients."""
        return False

    @property
    def constant_curvature(self) -> bool:
        """Squared loss has closed forms, and needs no Newton steps."""
        return False

    @property
    def strictly_convex(self) -> bool:
        return False

    @property
    def safe_step(self) -> float:
        """A Newton step that moves no `eta` further than this is sure to descend."""
        return 0.0

    @property
    def _unitless(self) -> bool:
        """Whether `eta` has no units and no bounds, as it must for any step to be safe."""
        return self.safe_step > 0

    @property
    def _is_robust(self) -> bool:
        """Whether the loss is of `eta − y` alone, with a curvature that falls from one at zero.

        The parabola of curvature `laplace_weight` must then lie above it.
        """
        return False

    @property
    def recession_step(self) -> float:
        """Where there is no minimum, each Newton step moves some `eta` at least this far."""
        return 0.5

    def checked(self) -> Self:
        """With each parameter as a `Setting`, for `run` to turn back into an array."""

        def setting(path: Any, value: Any) -> Any:
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            if name in self._ranges:
                return bounded(name, value, **self._ranges[name])
            return bounded(name, value, [np.shape(value)])

        return jax.tree.map_with_path(setting, self)

    def null_fit(self, y: Array, share: Array, offset: Array | None) -> Array | None:
        """The intercept of the model with no columns, if it has a closed form.

        It is infinite if the loss has no minimum.
        """
        return None

    def _rough_null_fit(self, y: Array, share: Array) -> Array | None:
        """Near `null_fit` with no offset, if that has a formula which is quicker to compile."""
        return None

    def first_guess(self, y: Array, share: Array) -> Float[Array, "n"] | None:
        """An `eta` for each row from its own response, if that is a better start."""
        return None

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
        """What cross-validation averages: each row's deviance, unless a family overrides it."""
        return 2 * self.loss(eta, y)

    def separates(self, eta: Array, y: Array) -> Bool[Array, "n"] | None:
        """The rows whose loss vanishes as `eta` is scaled up, if the family can tell."""
        return None

    def expected_response(self, eta: Float[Array, "n *K"]) -> Array:
        """One at which the Hessian of the loss is the expected information."""
        return self.mean(eta)

    def information(self, eta: Array, y: Array) -> Callable[[Array], Array]:
        """`hessian`, as standard errors take it: at its expected value, as in R."""
        return self.hessian(eta, self.expected_response(eta))

    def pearson_squares(self, eta: Array, y: Array, share: Array) -> Float[Array, "n"]:
        """Each row's squared Pearson residual. Their mean estimates the dispersion."""
        information = self.information(eta, y)(jnp.ones_like(eta))
        return divide(self.gradient(eta, y), safe_sqrt(information)) ** 2

    def working_weight(self, eta: Float[Array, "n"], y: Array) -> Float[Array, "n"]:
        """The positive curvature that a Newton step assumes in each row."""
        ones = jnp.ones_like(eta)
        least = 0 if self.strictly_convex else self.information(eta, y)(ones)
        return jnp.maximum(self.hessian(eta, y)(ones), LEAST_CURVATURE * jnp.abs(least))

    def _gradient_and_weight(self, eta: Array, y: Array) -> tuple[Array, Array]:
        """`gradient` and `working_weight`, which may share their work."""
        return self.gradient(eta, y), self.working_weight(eta, y)

    def laplace_weight(self, eta: Float[Array, "n"], y: Array) -> Float[Array, "n"]:
        """Each row's curvature in Laplace's approximation. It must be continuous in `eta`."""
        return self.hessian(eta, y)(jnp.ones_like(eta))

    def restricted_dispersion(self, deviance: Array, n: Array, df: Array) -> Array:
        """The one that maximises the restricted likelihood, given the penalised deviance."""
        return deviance / df

    def loss_unit(self, eta: Array, y: Array, share: Array) -> Array | float:
        """The mean curvature at `eta`, against which tolerances are set."""
        return weighted_sum(share, self.information(eta, y)(jnp.ones_like(eta)))

    def eta_unit(self, eta: Array, y: Array, share: Array) -> Float[Array, ""]:
        """If `eta` has units, about how far a fit will move it from here."""
        slope = root_mean_square(self.gradient(eta, y), share)
        size = divide(slope, jnp.asarray(self.loss_unit(eta, y, share)))
        size = jnp.maximum(size, _LEAST_UNIT * root_mean_square(eta, share))
        return jnp.where(size > 0, size, 1)

    def response(self, data: Data) -> Array:
        """`y`, with a harmless value in each row that has no weight or is bad input."""
        y = (
            data.y
            if self._zero_is_harmless
            else with_live_stand_in(data.y, data.weight)
        )
        return jnp.where(self.in_domain(y), y, 1)

    def gradient(self, eta: Float[Array, "n *K"], y: Array) -> Float[Array, "n *K"]:
        """That of each row's loss, in its `eta`."""
        return jax.grad(lambda eta: self.loss(eta, y).sum())(eta)

    def hessian(self, eta: Float[Array, "n *K"], y: Array) -> Callable[[Array], Array]:
        """The product of each row's Hessian with a change in its `eta`."""
        return jax.linearize(lambda eta: self.gradient(eta, y), eta)[1]


_FROM_THE_MODEL = {
    name: general
    for name, general in vars(Family).items()
    if isinstance(general, property) or callable(general)
    if name not in _MODEL + _ANY_MODEL and not name.startswith("__")
}


def _definer(cls: type, name: str) -> type:
    return next((base for base in cls.__mro__ if name in vars(base)), Family)


def has_another_model(cls: type, base: type) -> bool:
    """Whether `cls` replaces a `loss` or a `mean` that its `base` has."""
    return any(
        _definer(base, name) not in (Family, _definer(cls, name)) for name in _MODEL
    )
