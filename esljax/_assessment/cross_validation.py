"""K-fold cross-validation of any fit, with folds as weights (ESL 7.10)."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._core.batching import batched
from .._core.data import mask_rows
from .._core.labels import NO_CLASS, Labels
from .._core.linalg import divide, full_precision
from .._core.path import Path
from .._core.status import Result, Status, is_traced, report, worst
from .folds import FOLD_ADVICE, Folds, checked_folds, pool_folds
from .losses import Loss, is_classifier, score, targets
from .refits import Fit, Refits


class CrossValidation(Result):
    """Held-out losses. A failed fold has a NaN loss, and makes `mean_loss` NaN.

    For a path, the losses have a last axis, and the predictions a first axis, of steps.
    """

    mean_loss: Float[Array, "*steps"]
    std_error: Float[Array, "*steps"]
    fold_loss: Float[Array, "K *steps"]
    fold_status: Int[Array, "K *steps"]
    held_out: Array
    labels: Labels | None = eqx.field(static=True, repr=False)

    @property
    def predictions(self) -> Any:
        """Each row's prediction from the fit that left it out.

        Rows of no weight, and rows of a failed fold, get NaN, or None among labels.
        `held_out` has the same as class codes, with -1 for those rows.
        """
        if self.labels is None:
            return self.held_out
        if is_traced(self.held_out) or np.all(np.asarray(self.held_out) != NO_CLASS):
            return self.labels.decode(self.held_out)
        return np.array([*self.labels.values, None], object)[np.asarray(self.held_out)]

    def _advice(self, status: Status) -> str:
        advice = FOLD_ADVICE if status == Status.NOT_FINITE else super()._advice(status)
        failed = np.nonzero(np.asarray(self.fold_status) == status)[self.status.ndim]
        return (
            f"in folds {np.unique(failed).tolist()}: {advice}"
            if len(failed)
            else advice
        )


def cross_validate(
    fit: Fit,
    X: Any,
    y: Any,
    folds: Any = 10,
    loss: Loss = None,
    *,
    key: Any = None,
    n_folds: int | None = None,
    sample_weight: Any = None,
    batch_size: int | None = None,
    progress: bool = False,
) -> CrossValidation:
    """Estimate the prediction error of `fit(X, y, sample_weight=...)` (ESL 7.10).

    `folds` is a count, which cuts the rows into consecutive blocks, shuffled first if
    `key` is given; or an id for each row, with `n_folds` if the ids are traced. `loss`
    is "squared_error" (the default) or "absolute_error" for a regression, "error_rate"
    (the default) or "log_loss" for a classifier, or a function `loss(y, predicted)` with
    a value per row. Such a function gets class codes in place of text labels.

    `mean_loss` weights each fold by its rows, and is differentiable in the data and in
    whatever `fit` closes over. `batch_size` and `progress` are as in `batched`.

    >>> fit = functools.partial(esl.ridge, alpha=1.0)
    >>> cv = esl.cross_validate(fit, X, y, folds=5)
    >>> cv.fold_loss.shape, cv.predictions.shape
    ((5,), (100,))
    """
    if y is None:
        raise ValueError("cross_validate needs y, to score the predictions against.")
    refits = Refits.of(fit, X, y, sample_weight)
    split = checked_folds(refits.sample, folds, key, n_folds)
    ids, rows, split_status = _held_out_rows(split, refits.weight)

    def assess(fold: Array, rows: Array) -> _Fold:
        model = refits(jnp.where(ids == fold, 0, refits.weight))
        target = targets(model, refits.y, refits.X.dtype)
        test_X, test_y, weight = _gather(refits.X, target, refits.weight, rows)

        def mean_loss(single: Any) -> tuple[Array, Array, Array]:
            values, predicted = score(single, test_X, test_y, loss)
            return _weighted_mean(values, weight), predicted, single.status

        scores = (
            jax.vmap(mean_loss)(model.models)
            if isinstance(model, Path)
            else mean_loss(model)
        )
        labels = Labels.of(np.asarray(model.classes)) if is_classifier(model) else None
        return _Fold(*scores, weight.sum(), labels)

    with full_precision():
        assessed = batched(assess, 0, batch_size, progress=progress)(
            np.arange(split.count), rows
        )
    result = _collect(assessed, ids, rows, split_status)
    if not is_traced(result.status) and int(result.status) >= Status.TOO_FEW_ROWS:
        refits.on_all_rows()
    return report(result)


class _Fold(eqx.Module):
    loss: Float[Array, "*steps"]
    predicted: Array
    status: Int[Array, "*steps"]
    weight: Float[Array, ""]
    labels: Labels | None = eqx.field(static=True)


@jax.jit
def _held_out_rows(
    folds: Folds, weight: Float[Array, "n"]
) -> tuple[Array, Int[Array, "K m"], Array]:
    """Each row's fold; each fold's rows, padded with the index n; and the status."""
    ids, status = folds.assign(weight != 0)
    order = jnp.argsort(ids)
    edges = jnp.searchsorted(ids[order], jnp.arange(folds.count + 1))
    places = edges[:-1, None] + jnp.arange(folds.capacity)
    rows = jnp.where(
        places < edges[1:, None], order.at[places].get(mode="clip"), len(ids)
    )
    return ids, rows, status


@jax.jit
def _gather(
    X: Array, target: Array, weight: Array, rows: Int[Array, "m"]
) -> tuple[Array, Array, Array]:
    """The held-out rows. Padding repeats the first of them, with no weight."""
    used = rows < len(X)
    X, target, weight = (
        a.at[jnp.where(used, rows, rows[0])].get(mode="clip")
        for a in (X, target, weight)
    )
    valid = used & jnp.isfinite(weight)
    return X, jnp.where(jnp.isfinite(target), target, 0), mask_rows(valid, weight)


@jax.jit
def _weighted_mean(
    values: Float[Array, "m"], weight: Float[Array, "m"]
) -> Float[Array, ""]:
    finite = jnp.isfinite(values)
    mean = divide((weight * jnp.where(finite, values, 0)).sum(), weight.sum())
    return jnp.where((finite | (weight == 0)).all(), mean, jnp.nan)


@jax.jit
def _collect(
    folds: _Fold, ids: Int[Array, "n"], rows: Int[Array, "K m"], status: Array
) -> CrossValidation:
    with full_precision():
        fold_status = jnp.maximum(folds.status, status)
        pooled, fold_loss, fold_status = pool_folds(
            folds.loss, fold_status, folds.weight
        )
    missing = jnp.nan if folds.labels is None else NO_CLASS

    def scatter(predicted: Array, failed: Array) -> Array:
        predicted = jnp.where(failed, missing, predicted.T).T
        blank = jnp.full((len(ids), *predicted.shape[2:]), missing, predicted.dtype)
        return blank.at[rows].set(predicted, mode="drop")

    each_step = jax.vmap(scatter, 1) if fold_status.ndim > 1 else scatter
    held_out = each_step(folds.predicted, folds.status != Status.OK.value)
    mean_loss, std_error = (jnp.where(status == 0, value, jnp.nan) for value in pooled)
    return CrossValidation(
        worst(status, fold_status),
        mean_loss,
        std_error,
        fold_loss,
        fold_status,
        held_out,
        folds.labels,
    )
