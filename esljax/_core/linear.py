"""Models that are linear in their columns, predicting from the centre of the data."""

from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from .data import Sample, finite
from .model import Model, Regressor


class Linear(Model):
    """`level + (X - center) @ coef`. At a large offset `X @ coef + intercept` cancels."""

    coef: Float[Array, "p *t"]
    center: Float[Array, "p"]
    level: Float[Array, "*t"]
    fit_intercept: bool = eqx.field(static=True)

    @property
    def intercept(self) -> Float[Array, "*t"]:
        """The constant in `X @ coef + intercept`."""
        axis = self.center.ndim - 1
        center = (
            self.center
            if self.coef.ndim == self.center.ndim
            else self.center[..., None]
        )
        return self.level - (center * self.coef).sum(axis=axis)

    @property
    def n_features(self) -> int:
        return self.center.shape[-1]

    @property
    def _parameters(self) -> tuple[str, ...]:
        return ("coef", "level") if self.fit_intercept else ("coef",)

    def _without_nan(self, failed: Array) -> Self:
        # The centre must not depend on `failed`, or a path's steps could not share it.
        filled = super()._without_nan(failed)
        return eqx.tree_at(lambda model: model.center, filled, finite(self.center))

    def _output(self, X: Float[Array, "m p"]) -> Float[Array, "m *t"]:
        return self.level + (X - self.center) @ self.coef


class LinearRegressor(Linear, Regressor):
    """A linear model of one response or several."""


def warm_start(
    init: Any, sample: Sample, shape: tuple[int, ...]
) -> tuple[Array, Array, Array] | None:
    """The coefficients, centre and level of `init`, checked against the fit to come."""
    if init is None:
        return None
    if not isinstance(init, Linear):
        raise ValueError(
            f"init must be a fitted linear model, not {type(init).__name__}."
        )
    if init.coef.shape != shape:
        raise ValueError(
            f"init has coef of shape {init.coef.shape}, but this fit needs {shape}."
        )
    coef, center, level = (
        jnp.asarray(a, sample.dtype) for a in (init.coef, init.center, init.level)
    )
    return coef, center, level
