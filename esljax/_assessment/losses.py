"""Per-row losses of any model, for `cross_validate`."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.arrays import as_numbers, cast
from .._core.labels import NO_CLASS, Labels, as_labels, encode
from .._core.settings import choice

Loss = str | Callable[[Array, Array], Array] | None

_REGRESSION = {
    "squared_error": lambda y, predicted: (y - predicted) ** 2,
    "absolute_error": lambda y, predicted: jnp.abs(y - predicted),
}


def is_classifier(model: Any) -> bool:
    return hasattr(model, "classes")


def targets(model: Any, y: Any, dtype: np.dtype) -> Array:
    """`y` as the model sees it: numbers, or codes into its classes."""
    if is_classifier(model):
        return jnp.asarray(encode(as_labels(y), model.classes)[0])
    return jnp.asarray(cast(as_numbers("y", y), dtype))


def score(
    model: Any, X: Float[Array, "m p"], target: Array, loss: Loss
) -> tuple[Float[Array, "m"], Array]:
    """Each row's loss, averaged over responses, and its prediction or class code."""
    if is_classifier(model):
        predicted = model.predict_index(X)
        values = jnp.where(
            predicted == NO_CLASS,
            jnp.nan,
            _class_loss(model, X, target, predicted, loss),
        )
    else:
        predicted = model.predict(X)
        if predicted.shape != target.shape:
            raise ValueError(
                f"predict gave shape {predicted.shape}, for y of shape {target.shape}."
            )
        measure = (
            loss
            if callable(loss)
            else _REGRESSION[choice("loss", loss or "squared_error", _REGRESSION)]
        )
        # A NaN prediction must not reach the gradient of the rows that have one.
        defined = ~jnp.isnan(predicted)
        values = _per_row(
            measure(target, jnp.where(defined, predicted, target)), len(X)
        )
        values = jnp.where(defined.reshape(len(X), -1).all(axis=1), values, jnp.nan)
    return values.astype(X.dtype), predicted


def _class_loss(
    model: Any, X: Array, codes: Array, predicted: Array, loss: Loss
) -> Array:
    if callable(loss):
        labels = Labels.of(np.asarray(model.classes))
        pair = (
            map(labels.decode, (codes, predicted))
            if labels.fit_on_device
            else (codes, predicted)
        )
        return _per_row(loss(*pair), len(X))
    if choice("loss", loss or "error_rate", ("error_rate", "log_loss")) == "error_rate":
        return codes != predicted
    if not hasattr(model, "predict_log_proba"):
        raise ValueError('loss="log_loss" needs a classifier with probabilities.')
    return -jnp.take_along_axis(model.predict_log_proba(X), codes[:, None], axis=1)[
        :, 0
    ]


def _per_row(values: Array, n_rows: int) -> Float[Array, "m"]:
    if jnp.shape(values)[:1] != (n_rows,):
        raise ValueError(
            f"loss(y, predicted) must give a value for each row, but gave shape "
            f"{jnp.shape(values)} for {n_rows} rows. Leave the mean to cross_validate."
        )
    return values.reshape(n_rows, -1).mean(axis=1)
