"""Per-row losses of any model."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from .._contract.arrays import as_numbers, cast, on_device
from .._contract.compiling import program
from .._contract.data import with_stand_ins
from .._contract.labels import NO_CLASS, Labels, as_labels, as_successes, encode
from .._contract.sample import (
    Sample,
    classification_sample,
    regression_sample,
    unlabelled_sample,
)
from .._contract.settings import choice
from .._contract.status import is_traced
from .._numerics.floats import divide
from .._numerics.gaussians import log_weights
from .._objective.binomial import Binomial
from .._objective.family import Family
from .refits import Refits
from .scores import misranked

Loss = str | Callable[[Array, Array], Array] | None

_REGRESSION = {
    "squared_error": lambda y, predicted: (y - predicted) ** 2,
    "absolute_error": lambda y, predicted: jnp.abs(y - predicted),
}
_CLASSIFICATION = ("error_rate", "log_loss", "brier_score")
AUC, _DEVIANCE = "one_minus_auc", "deviance"
_METHODS = ("predict", "predict_proba", "predict_log_proba", "decision_function")


class UntraceableLoss(ValueError):
    """A user's loss could not be given traced arrays."""


def is_classifier(model: Any) -> bool:
    return hasattr(model, "classes")


def is_density(model: Any) -> bool:
    """A mixture predicts too, but its own components, and not a response."""
    clusters = hasattr(model, "predict_proba") and not is_classifier(model)
    return hasattr(model, "log_density") and (clusters or not hasattr(model, "predict"))


def _families(model: Any) -> list[Family]:
    parts = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, Family))
    return [part for part in parts if isinstance(part, Family)]


def is_binomial(model: Any) -> bool:
    return any(isinstance(family, Binomial) for family in _families(model))


def has_squared_loss(model: Any) -> bool:
    """False for a generalised linear model of another family, whatever holds it."""
    return all(family.constant_curvature for family in _families(model))


def has_probabilities(model: Any) -> bool:
    return hasattr(model, "predict_log_proba") or hasattr(model, "predict_proba")


def labels_of(model: Any) -> Labels | None:
    return Labels.of(np.asarray(model.classes)) if is_classifier(model) else None


def log_probabilities(model: Any, X: Array, **per_row: Array) -> Float[Array, "m K"]:
    if hasattr(model, "predict_log_proba"):
        return model.predict_log_proba(X, **per_row)
    if not has_probabilities(model):
        raise ValueError("This loss needs a classifier with probabilities.")
    return log_weights(model.predict_proba(X, **per_row))


class Scored(NamedTuple):
    """Rows to score a model on. Those of no weight are copies of one that has some."""

    X: Float[Array, "m p"]
    target: Shaped[Array, "m ..."]
    weight: Float[Array, "m"]
    status: Int[Array, ""]
    per_row: dict[str, Shaped[Array, "m ..."]]

    @classmethod
    def of(cls, model: Any, refits: Refits) -> "Scored":
        refits.warn_of_fixed_offset()
        target = targets(model, refits.y, refits.X.dtype)
        return cleaned(refits.X, target, refits.weight, refits.sample.per_row)


def checked_sample(model: Any, X: Any, y: Any, sample_weight: Any) -> Sample:
    """Rows that no fit will check. Bad concrete values raise."""
    if is_classifier(model):
        sample = classification_sample(X, y, sample_weight, model.classes)
    elif model is None or is_density(model):
        sample = unlabelled_sample(X, sample_weight)
    else:
        y = as_successes(y) if is_binomial(model) else y
        sample = regression_sample(X, y, sample_weight)
    sample.raise_if_bad()
    return sample


def targets(model: Any, y: Any, dtype: np.dtype) -> Any:
    """`y` as the model sees it: numbers, codes into its classes, or None for a density."""
    if is_density(model):
        return None
    if y is None:
        raise ValueError(
            "Without y there is no loss, unless the model has a log_density."
        )
    if is_classifier(model):
        return on_device(encode(as_labels(y), model.classes)[0])
    y = as_successes(y) if is_binomial(model) else y
    return on_device(cast(as_numbers("y", y), dtype))


@program("m")
def cleaned(
    X: Float[Array, "m p"],
    target: Shaped[Array, "m ..."] | None,
    weight: Float[Array, "m"],
    per_row: dict[str, Shaped[Array, "m ..."]] | None = None,
) -> Scored:
    is_code = target is not None and jnp.issubdtype(target.dtype, jnp.integer)
    known = target != NO_CLASS if is_code else True
    rows, weight, status = with_stand_ins((X, target, per_row or {}), weight, known)
    return Scored(rows[0], rows[1], weight, status, rows[2])


def score(
    model: Any, rows: Scored, loss: Loss, method: str = "predict"
) -> tuple[Float[Array, "m"], Array]:
    """Each row's loss, averaged over responses, and the output of `method`.

    For a classifier, "predict" gives class codes, and for a density its logarithm.
    """
    X, target, per_row = rows.X, rows.target, rows.per_row
    if choice("method", method, _METHODS) != "predict" and not hasattr(model, method):
        raise ValueError(f"This model has no {method}.")
    if is_density(model):
        choice("loss", loss or "log_loss", ("log_loss",))
        log_density = model.log_density(X, **per_row)
        return -log_density.astype(X.dtype), log_density
    if not is_classifier(model):
        output = regression_output(loss, model, rows)
        if loss == AUC and is_binomial(model):
            values = misranked(output, target, rows.weight)
        else:
            values = regression_loss(loss, model, target, output)
        predicted = model.predict(X, **per_row) if _by_link(loss, model) else output
        return values.astype(X.dtype), predicted
    codes = model.predict_index(X, **per_row)
    output = codes if method == "predict" else getattr(model, method)(X, **per_row)
    if loss == AUC:
        values = misranked(_ranking(model, X, per_row), target, rows.weight)
    elif callable(loss) and method != "predict":
        values = _per_row(loss, target, jnp.where(jnp.isnan(output), 1, output))
        values = jnp.where(codes == NO_CLASS, jnp.nan, values)
    else:
        values = class_loss(
            loss, model, target, codes, lambda: log_probabilities(model, X, **per_row)
        )
    return values.astype(X.dtype), output


def _ranking(model: Any, X: Array, per_row: dict[str, Array]) -> Float[Array, "m *K"]:
    """Scores that can be compared between rows. A confident probability would round to a tie."""
    two = len(model.classes) == 2
    if hasattr(model, "decision_function") and (two or not has_probabilities(model)):
        return model.decision_function(X, **per_row)
    logs = log_probabilities(model, X, **per_row)
    return logs[:, 1] - logs[:, 0] if two else logs


def _by_link(loss: Loss, model: Any) -> bool:
    """These losses need the digits that a mean near its bound has lost."""
    return loss in (_DEVIANCE, AUC) and hasattr(model, "linear_predictor")


def regression_output(loss: Loss, model: Any, rows: Scored) -> Float[Array, "m ..."]:
    """What `regression_loss` sets against the response."""
    if hasattr(model, "concordance"):
        raise ValueError(
            "A Cox fit has no loss for a single row. Use cox_cv, or concordance."
        )
    query = model.linear_predictor if _by_link(loss, model) else model.predict
    return query(rows.X, **rows.per_row)


def regression_loss(
    loss: Loss, model: Any, target: Array, output: Array
) -> Float[Array, "m"]:
    if output.shape != target.shape:
        raise ValueError(
            f"predict gave shape {output.shape}, for y of shape {target.shape}."
        )
    if callable(loss):
        return _where_defined(target, output, loss=loss)
    name = choice("loss", loss or "squared_error", (*_REGRESSION, _DEVIANCE))
    if name != _DEVIANCE:
        return _compiled_loss(target, output, loss=_REGRESSION[name])
    if not _by_link(loss, model):
        raise ValueError(
            f'loss="{_DEVIANCE}" needs one model with a family, as from glm or gam. That of '
            'least squares is "squared_error".'
        )
    return _deviances(model.family, target, output)


@program("m")
def _deviances(
    family: Family, target: Float[Array, "m"], eta: Float[Array, "m"]
) -> Float[Array, "m"]:
    defined = family.in_domain(target) & ~jnp.isnan(eta)
    # A row with no loss must not reach the gradient of the others.
    values = family.held_out_loss(*(jnp.where(defined, v, 1) for v in (eta, target)))
    return jnp.where(defined, values, jnp.nan)


def _where_defined(
    target: Float[Array, "m ..."], predicted: Float[Array, "m ..."], *, loss: Any
) -> Float[Array, "m"]:
    # A NaN prediction must not reach the gradient of the rows that have one.
    defined, m = ~jnp.isnan(predicted), len(target)
    values = _per_row(loss, target, jnp.where(defined, predicted, target))
    return jnp.where(defined.reshape(m, -1).all(axis=1), values, jnp.nan)


# A user's loss may close over traced values, so only the library's are compiled.
_compiled_loss = program("m")(_where_defined)


def class_loss(
    loss: Loss,
    model: Any,
    target: Int[Array, "m"],
    predicted: Int[Array, "m"],
    log_proba: Callable[[], Float[Array, "m K"]],
) -> Float[Array, "m"]:
    if callable(loss):
        labels, pair = Labels.of(np.asarray(model.classes)), (target, predicted)
        if labels.fit_on_device:
            table = jnp.asarray(labels.array)
            pair = table[target], table[predicted]
        values = _per_row(loss, *pair)
        return jnp.where(predicted == NO_CLASS, jnp.nan, values)
    if loss == AUC:
        raise ValueError(
            f'"{AUC}" compares rows, so it cannot be used here. Use cross_validate.'
        )
    name = choice("loss", loss or "error_rate", (*_CLASSIFICATION, AUC))
    logs = None if name == "error_rate" else log_proba()
    return _named_loss(target, predicted, logs, name=name)


@program("m")
def _named_loss(
    target: Int[Array, "m"],
    predicted: Int[Array, "m"],
    log_proba: Float[Array, "m K"] | None,
    *,
    name: str,
) -> Float[Array, "m"]:
    if log_proba is None:
        values = target != predicted
    else:
        log_proba = jnp.where(jnp.isnan(log_proba), 0, log_proba)
        own = target[:, None] == jnp.arange(log_proba.shape[1])
        if name == "log_loss":
            values = -jnp.where(own, log_proba, 0).sum(axis=1)
        else:
            values = ((jnp.exp(log_proba) - own) ** 2).sum(axis=1)
    return jnp.where(predicted == NO_CLASS, jnp.nan, values)


def _per_row(
    loss: Callable[..., Array], y: Array, predicted: Array
) -> Float[Array, "m"]:
    try:
        values, n_rows = loss(y, predicted), len(y)
    except Exception as error:
        # Libraries wrap JAX's refusal in errors of their own, so its type says nothing.
        if not is_traced(y, predicted):
            raise
        raise UntraceableLoss(
            f"loss failed on JAX's traced arrays, with a {type(error).__name__}. Write it with "
            "jax.numpy. Only cross_validate and grid_search, outside jit, vmap and grad, also "
            "take one that JAX cannot trace."
        ) from error
    if jnp.shape(values)[:1] != (n_rows,):
        raise ValueError(
            f"loss(y, predicted) must give a value for each row, but gave shape "
            f"{jnp.shape(values)} for {n_rows} rows. Do not take the mean."
        )
    return values.reshape(n_rows, -1).mean(axis=1)


@program("m")
def weighted_mean(
    values: Float[Array, "m"], weight: Float[Array, "m"]
) -> Float[Array, ""]:
    """NaN if a row that has weight is not finite, yet with a finite gradient."""
    finite = jnp.isfinite(values)
    mean = divide((weight * jnp.where(finite, values, 0)).sum(), weight.sum())
    return jnp.where((finite | (weight == 0)).all(), mean, jnp.nan)


def mean_loss(model: Any, rows: Scored, loss: Loss) -> Float[Array, ""]:
    return weighted_mean(score(model, rows, loss)[0], rows.weight)
