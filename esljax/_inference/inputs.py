"""A model with the data that it was fitted on, and what their weights mean."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._classification.logistic_problem import LogisticModel
from .._core.arrays import warn_if_misaligned
from .._core.data import (
    Data,
    Sample,
    Schema,
    classification_sample,
    regression_sample,
    weight_beyond,
)
from .._core.model import with_schema
from .._core.settings import Setting, bounded, choice
from .._core.status import Result, Status, flag, is_traced
from .._features.pipeline import PipelineModel
from .._regression.least_squares import LeastSquaresModel

_USE_BOOTSTRAP = (
    "Its usual standard errors and p-values would be wrong. Use esljax.bootstrap, or "
    "refit with ols, or with logistic at alpha=0."
)


class Inference(Result):
    """A result that rests on a fit being the unpenalised optimum for the data."""

    def _advice(self, status: Status) -> str:
        if status == Status.NOT_CONVERGED:
            return (
                "the fit is not converged on these data. Pass the X, y and "
                "sample_weight that it was fitted on, or raise max_iter."
            )
        if status == Status.BAD_INPUT:
            return (
                f"{super()._advice(status)} A penalised model also gives this: use "
                "esljax.bootstrap for it."
            )
        return super()._advice(status)


def after_steps(model: Any, X: Any) -> tuple[Any, Any]:
    """A pipeline's last model, and its features. Steps never see y, so they select nothing."""
    while isinstance(model, PipelineModel):
        model, X = model.model, model.features(X)
    return model, X


def fitted_sample(
    model: Any, X: Any, y: Any, sample_weight: Any
) -> tuple[LeastSquaresModel | LogisticModel, Sample]:
    """Check that classical inference applies. The sample takes over the model's schema."""
    warn_if_misaligned(X=X, y=y, sample_weight=sample_weight)
    model, X = after_steps(model, X)
    name = type(model).__name__
    if not isinstance(model, Result):
        raise ValueError(f"model must be a fit from ols or logistic, not {name}.")
    if not isinstance(model, LeastSquaresModel | LogisticModel):
        raise ValueError(
            f"A {name} is penalised, selected, or not a single ols or logistic fit. "
            + _USE_BOOTSTRAP
        )
    if model.status.ndim:
        raise ValueError(
            f"model is a batch, of shape {model.status.shape}. Map over it with jax.vmap."
        )
    if isinstance(model, LogisticModel):
        if not is_traced(model.alpha) and np.asarray(model.alpha) > 0:
            raise ValueError(
                f"This model is penalised, with alpha={model.alpha:g}. {_USE_BOOTSTRAP}"
            )
        sample = classification_sample(model._rows(X), y, sample_weight, model.classes)
    else:
        sample = regression_sample(model._rows(X), y, sample_weight)
        if sample.response_shape != model.level.shape:
            raise ValueError(
                f"y must have shape {(len(sample.X), *model.level.shape)}, as when the "
                f"model was fitted, not {(len(sample.X), *sample.response_shape)}."
            )
    return with_schema(model, Schema()), dataclasses.replace(
        sample, schema=model.schema
    )


def confidence_level(level: Any) -> Setting:
    return bounded("level", level, low=0, high=1, open_below=True)


def are_precisions(weighting: Any) -> bool:
    return choice("weighting", weighting, ("repeats", "precision")) == "precision"


class Counts(NamedTuple):
    """Each row stands for `copies` observations, each of this `precision`."""

    copies: Float[Array, "n"]
    precision: Float[Array, "n"]

    @classmethod
    def of(cls, data: Data, precisions: bool) -> "Counts":
        if precisions:
            live = data.live.astype(data.weight.dtype)
            return cls(live, jnp.where(data.live, data.weight, 1))
        return cls(data.weight, jnp.ones_like(data.weight))

    @property
    def n(self) -> Float[Array, ""]:
        return self.copies.sum()

    @property
    def left_out(self) -> Float[Array, "n"]:
        """The weight that goes with one observation: a copy, or a row that is less."""
        return jnp.where(self.copies < 1, self.copies, 1) * self.precision

    def spare(self, rank: Int[Array, ""]) -> tuple[Float[Array, ""], Int[Array, ""]]:
        """The residual degrees of freedom, or 1 and a status where there are none."""
        df = weight_beyond(self.n, rank)
        enough = df > 0
        return jnp.where(enough, df, 1), flag(Status.TOO_FEW_ROWS, ~enough)
