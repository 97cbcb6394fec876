"""What the perceptron and the support vector classifier share (ESL 4.5)."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._core.data import Sample
from .._core.linear import Linear, warm_start
from .._core.model import Classifier
from .._core.moments import Design


class Hyperplanes(Linear, Classifier):
    """One plane for two classes, and one for each class otherwise.

    `present` marks the classes that had any weight.
    """

    present: Bool[Array, "K"]
    n_iter: Int[Array, ""]
    residual: Float[Array, ""]

    def _output(self, X: Float[Array, "m p"]) -> Float[Array, "m K"]:
        scores = super()._output(X)
        if scores.ndim == 1:
            scores = jnp.stack([jnp.zeros_like(scores), scores], axis=1)
        return jnp.where(self.present, scores, -jnp.inf)


def starting_planes(init: Any, sample: Sample) -> Any:
    """`init`, checked against the planes that `sample` needs."""
    planes = () if sample.n_classes == 2 else (sample.n_classes or 0,)
    return warm_start(init, sample, (sample.n_columns, *planes))


def scaled_planes(init: Any, design: Design, count: int) -> Float[Array, "planes q"]:
    """The planes of `init` in scaled columns, intercept last; zeros without one."""
    if init is None:
        return jnp.zeros_like(design.scale, shape=(count, len(design.scale) + 1))
    coef, center, level = init
    coef = coef.reshape(len(center), -1)
    level = level + ((design.center - center) + design.remainder) @ coef
    planes = jnp.vstack([coef * design.scale[:, None], level]).T
    return jnp.where(jnp.isfinite(planes).all(), planes, 0)


def plane_fields(planes: Float[Array, "planes q"], design: Design) -> dict[str, Any]:
    """Scaled planes, as the fields of a linear model."""
    coef = (planes[:, :-1] / design.scale).T
    level = planes[:, -1] - design.remainder @ coef
    if len(planes) == 1:
        coef, level = coef[:, 0], level[0]
    return {
        "coef": coef,
        "center": design.center,
        "level": level,
        "fit_intercept": True,
    }
