"""A model with the data that it was fitted on, and what their weights mean."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ..._contract.arrays import warn_if_misaligned
from ..._contract.data import Data, weight_beyond
from ..._contract.linear import Linear
from ..._contract.model import with_schema
from ..._contract.sample import Sample, classification_sample, regression_sample
from ..._contract.settings import Setting, bounded, choice
from ..._contract.status import Result, Status, flag, is_traced, worst
from ..._contract.tables.schema import Schema
from ..._numerics.sums import long_dot
from ..additive.model import AdditiveModel
from ..bases.pipeline import PipelineModel
from ..linear.glm import GLMModel, family_sample
from ..linear.least_squares import LeastSquaresModel
from ..linear.logistic import LogisticModel
from ..survival.model import CoxModel
from .maximum_likelihood import MaximumLikelihood

Body = Callable[..., Any]

_USE_BOOTSTRAP = (
    "Its usual standard errors and p-values would be wrong. Use esljax.bootstrap, or "
    "refit with ols, or with logistic, glm or cox at alpha=0."
)
ADD_ROWS = (
    "too few rows to leave any degrees of freedom. Add rows, or raise a Huber loss's delta, "
    "which has the units of y."
)


class Inference(Result):
    """A result that rests on a fit being the unpenalised optimum for the data."""

    _remedies = {Status.TOO_FEW_ROWS: ADD_ROWS}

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
    model: Any,
    X: Any,
    y: Any,
    sample_weight: Any,
    offset: Any = None,
    strata: Any = None,
) -> tuple[Any, Sample]:
    """Check that classical inference applies. The sample takes over the model's schema."""
    warn_if_misaligned(X=X, y=y, sample_weight=sample_weight, offset=offset)
    model, X = after_steps(model, X)
    name = type(model).__name__
    if not isinstance(model, Result):
        raise ValueError(
            f"model must be a fit from ols, logistic, glm or cox, not {name}."
        )
    if isinstance(model, AdditiveModel):
        raise ValueError(
            "For a gam, use summary, or the model's std_error and partial_effects."
        )
    if isinstance(model, MaximumLikelihood):
        raise ValueError(
            "A result of maximum_likelihood has no fitted values or residuals. Use summary, "
            "or esljax.bootstrap for an interval about a function of its params."
        )
    if not isinstance(model, LeastSquaresModel | LogisticModel | GLMModel | CoxModel):
        raise ValueError(
            f"A {name} is penalised, selected, or not a single ols, logistic, glm or cox fit. "
            + _USE_BOOTSTRAP
        )
    if model.status.ndim:
        raise ValueError(
            f"model is a batch, of shape {model.status.shape}. Map over it with jax.vmap."
        )
    if not is_traced(alpha := getattr(model, "alpha", 0)) and np.asarray(alpha) > 0:
        raise ValueError(
            f"This model is penalised, with alpha={alpha:g}. {_USE_BOOTSTRAP}"
        )
    if isinstance(model, CoxModel):
        sample = model._sample(X, y, sample_weight, strata, offset)
        return with_schema(model, Schema()), sample
    if strata is not None:
        raise ValueError("strata needs a model from cox.")
    if isinstance(model, GLMModel):
        model._require_offset(offset)
        rows = model._rows(X)
        sample, _ = family_sample(rows, y, sample_weight, model.family, offset)
    elif offset is not None:
        raise ValueError("offset needs a model from glm or cox.")
    elif isinstance(model, LogisticModel):
        sample = classification_sample(model._rows(X), y, sample_weight, model.classes)
    else:
        sample = regression_sample(model._rows(X), y, sample_weight)
        if sample.response_shape != model.level.shape:
            raise ValueError(
                f"y must have shape {(len(sample.X), *model.level.shape)}, as when the "
                f"model was fitted, not {(len(sample.X), *sample.response_shape)}."
            )
    sample = dataclasses.replace(sample, schema=model.schema)
    return with_schema(model, Schema()), sample


def body_for(model: Any, least_squares: Body, likelihood: Body, hazards: Body) -> Body:
    """The one that suits a model which `fitted_sample` has passed."""
    if isinstance(model, CoxModel):
        return hazards
    squared = isinstance(model, LeastSquaresModel) or model._family.constant_curvature
    return least_squares if squared else likelihood


def model_status(model: Linear) -> Int[Array, ""]:
    """A penalty that was traced, and so could not be refused, is bad input."""
    return worst(model.status, flag(Status.BAD_INPUT, getattr(model, "alpha", 0) > 0))


def estimates(model: Linear) -> Float[Array, "q t"]:
    """The coefficients, after the intercept if there is one."""
    coef = model.coef.reshape(model.n_features, -1)
    return jnp.vstack([model.intercept, coef]) if model.fit_intercept else coef


def confidence_level(level: Any) -> Setting:
    return bounded("level", level, low=0, high=1, open_below=True)


def are_precisions(weighting: Any) -> bool:
    return choice("weighting", weighting, ("repeats", "precision")) == "precision"


def cluster_covariance(scores: Float[Array, "n k"], data: Data) -> Float[Array, "k k"]:
    """G/(G − 1) times the sum of squares of each cluster's total. It is NaN for one cluster."""
    codes, n = data.per_row["cluster"].astype(jnp.int32), len(scores)
    totals = jax.ops.segment_sum(scores, codes, n)
    count = (jax.ops.segment_sum(data.live.astype(jnp.int32), codes, n) > 0).sum()
    inflation = jnp.where(count > 1, count / jnp.maximum(count - 1, 1), jnp.nan)
    return inflation.astype(scores.dtype) * long_dot(totals.T, totals)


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
