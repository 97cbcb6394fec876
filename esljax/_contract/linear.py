"""Models that are linear in their columns, predicting from the centre of the data."""

from typing import Any, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._numerics.floats import finite
from .coefficient_frames import Keys, as_frame, coefficient_columns
from .forwarding import Selected
from .model import Classifier, Model, Regressor
from .programs import Plan
from .sample import Sample


class Coefficients(NamedTuple):
    """The first fields of a `Linear` model."""

    coef: Float[Array, "p *t"]
    center: Float[Array, "p"]
    level: Float[Array, "*t"]

    def shaped(self, shape: tuple[int, ...]) -> "Coefficients":
        """With this shape of response or score, where a solver always has one axis."""
        coef, center, level = self
        coef = coef.reshape(len(center), *shape)
        return Coefficients(coef, center, level.reshape(shape))

    def scores(self, X: Float[Array, "m p"]) -> Float[Array, "m *t"]:
        return self.level + (X - self.center) @ self.coef


class Linear(Model):
    """`level + (X - center) @ coef`. At a large offset `X @ coef + intercept` cancels."""

    coef: Float[Array, "p *t"]
    center: Float[Array, "p"]
    level: Float[Array, "*t"]
    fit_intercept: bool = eqx.field(static=True)

    _plan = Plan("m n p", brief=True)

    @property
    def intercept(self) -> Float[Array, "*t"]:
        """The constant in `X @ coef + intercept`."""
        axis, single = self.center.ndim - 1, self.coef.ndim == self.center.ndim
        center = self.center if single else self.center[..., None]
        return self.level - (center * self.coef).sum(axis=axis)

    @property
    def n_features(self) -> int:
        return self.center.shape[-1]

    @property
    def trainable_fields(self) -> tuple[str, ...]:
        return ("coef", "level") if self.fit_intercept else ("coef",)

    def to_frame(self, backend: str = "pandas") -> Any:
        """The coefficients as a "pandas", "polars" or "pyarrow" frame, a row for each."""
        return as_frame(self._frame_columns(), backend)

    def _frame_columns(self, members: Keys | None = None) -> dict[str, np.ndarray]:
        axis, terms = self.status.ndim, self.schema.column_names(self.n_features)
        estimate = self.coef
        if self.fit_intercept:
            first = jnp.expand_dims(self.intercept, axis)
            estimate, terms = (
                jnp.concatenate([first, estimate], axis),
                ("intercept", *terms),
            )
        classes = getattr(self, "classes", None)
        return coefficient_columns(
            self.status, terms, {"estimate": estimate}, classes, members
        )

    def _without_nan(self, failed: Array) -> Self:
        # The centre must not depend on `failed`, or a path's steps could not share it.
        filled = super()._without_nan(failed)
        return eqx.tree_at(lambda model: model.center, filled, finite(self.center))

    def _scores(self, X: Float[Array, "m p"]) -> Float[Array, "m *t"]:
        return Coefficients(self.coef, self.center, self.level).scores(X)

    def output(self, X: Float[Array, "m p"]) -> Float[Array, "m *t"]:
        return self._scores(X)


class LinearRegressor(Linear, Regressor):
    """A linear model of one response or several."""


class SparseRegressor(LinearRegressor):
    """A lasso, elastic net, LAR or GLM fit, whose penalty can set coefficients to zero."""

    alpha: Float[Array, "*t"]

    @property
    def df(self) -> Int[Array, "*t"]:
        """The number of nonzero coefficients."""
        return jnp.count_nonzero(self.coef, axis=self.center.ndim - 1)


class Hyperplanes(Linear, Classifier):
    """One score for two classes, or one for each. `present` marks those that had any weight."""

    present: Bool[Array, "K"]

    @property
    def intercept(self) -> Float[Array, "*K"]:
        """The constant in `X @ coef + intercept`. For K > 2 classes these sum to zero."""
        return super().intercept - self._common_intercept()

    def _common_intercept(self) -> Float[Array, "*K"]:
        if self.coef.ndim == self.center.ndim:
            return jnp.zeros_like(self.level)
        mean = super().intercept.mean(axis=-1, keepdims=True, where=self.present)
        return jnp.where(self.present, mean, 0)

    def _contrasts(self, X: Float[Array, "m p"]) -> Float[Array, "m K"]:
        return class_scores(self._scores(X), self.present)

    def output(self, X: Float[Array, "m p"]) -> Float[Array, "m K"]:
        return self._contrasts(X) - self._common_intercept()


def class_scores(
    scores: Float[Array, "m *K"], present: Bool[Array, "K"]
) -> Float[Array, "m K"]:
    """A score for every class. Of two, the first has zero; one that is absent has −inf."""
    if scores.ndim == 1:
        scores = jnp.stack([jnp.zeros_like(scores), scores], axis=1)
    return jnp.where(present, scores, -jnp.inf)


def warm_start(init: Any, sample: Sample) -> Coefficients | None:
    """The coefficients of `init`, checked against the fit to come."""
    if init is None:
        return None
    init = init.model if isinstance(init, Selected) else init
    if not isinstance(init, Linear):
        raise ValueError(
            f"init must be a fitted linear model, not {type(init).__name__}."
        )
    if init.coef.shape != (shape := (sample.n_columns, *sample.score_shape)):
        raise ValueError(
            f"init has coef of shape {init.coef.shape}, but this fit needs {shape}."
        )
    fields = init.coef, init.center, init.level
    return Coefficients(*(jnp.asarray(field, sample.dtype) for field in fields))
