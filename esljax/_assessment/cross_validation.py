"""K-fold cross-validation of any fit, with folds as weights (ESL 7.10)."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from .._core.labels import NO_CLASS, Labels, as_labels, encode
from .._core.linalg import standard_arithmetic
from .._core.path import Path
from .._core.settings import size, switch
from .._core.status import Status, is_traced, worst
from .batching import Batching, takes_mesh
from .folds import (
    Folds,
    HeldOut,
    arranged,
    checked_folds,
    periods_in_order,
    pool_folds,
    warn_of_absent_classes,
)
from .losses import Loss, Scored, cleaned, labels_of, score, targets, weighted_mean
from .refits import Fit, Refits, keep


class CrossValidation(HeldOut):
    """Held-out losses. A failed fold has a NaN loss, and makes `mean_loss` NaN.

    For a path, the losses have a last axis, and the predictions a first axis, of steps.
    `fold_ids` gives the fold that held out each row, or -1 if none did.
    """

    mean_loss: Float[Array, "*steps"]
    std_error: Float[Array, "*steps"]
    fold_loss: Float[Array, "K *steps"]
    fold_status: Int[Array, "K *steps"]
    fold_ids: Int[Array, "n"]
    held_out: Array
    labels: Labels | None = eqx.field(static=True, repr=False)

    @property
    def predictions(self) -> Any:
        """Each row's prediction from the fit that left it out.

        Rows never held out, and rows of a failed fold, get NaN, or None among labels.
        `held_out` has the same as class codes, with -1 for those rows.
        """
        if self.labels is None:
            return self.held_out
        if is_traced(self.held_out) or np.all(np.asarray(self.held_out) != NO_CLASS):
            return self.labels.decode(self.held_out)
        return np.array([*self.labels.values, None], object)[np.asarray(self.held_out)]

    def _advice(self, status: Status) -> str:
        advice = super()._advice(status)
        failed = np.nonzero(np.asarray(self.fold_status) == status)[self.status.ndim]
        return (
            f"in folds {np.unique(failed).tolist()}: {advice}"
            if len(failed)
            else advice
        )


@takes_mesh
@standard_arithmetic()
def cross_validate(
    fit: Fit,
    X: Any,
    y: Any,
    folds: Any = 10,
    loss: Loss = None,
    *,
    key: Any = None,
    n_folds: int | None = None,
    stratify: Any = False,
    groups: Any = None,
    forward: bool = False,
    gap: int = 0,
    method: str = "predict",
    sample_weight: Any = None,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
    progress: bool = False,
) -> CrossValidation:
    """Estimate the prediction error of `fit(X, y, sample_weight=...)` (ESL 7.10).

    `folds` is a count, which cuts the rows into consecutive blocks, shuffled first if
    `key` is given; or an id for each row, with `n_folds` if the ids are traced.
    `stratify` spreads each class (True), or each of the given strata, evenly over the
    folds. `groups` keeps rows with the same id in one fold. `forward` takes the rows to
    be in order of time, or the ids to be periods, and trains only on what came before
    each fold, less the last `gap` rows.

    `loss` is "squared_error" (the default) or "absolute_error" for a regression;
    "error_rate" (the default), "log_loss" or "brier_score" for a classifier; or a
    function `loss(y, predicted)` with a value per row. `method` names the classifier's
    output that such a function gets and that `predictions` holds. The function gets
    class codes as `y` if the labels are text, or if `method` is not "predict". With
    `y=None` the fit must be a density, and the loss is minus its `log_density`.

    `mean_loss` weights each fold by its rows, and is differentiable in the data and in
    whatever `fit` closes over. `batch_size`, `mesh` and `progress` are as in `batched`.

    >>> fit = functools.partial(esl.ridge, alpha=1.0)
    >>> cv = esl.cross_validate(fit, X, y, folds=5)
    >>> cv.fold_loss.shape, cv.predictions.shape
    ((5,), (100,))
    """
    refits = Refits.of(fit, X, y, sample_weight)
    split = Split.of(refits, folds, key, n_folds, stratify, groups, forward, gap)
    batching = Batching(batch_size, mesh, progress)
    return refits.reported(split.validate(refits, loss, method, batching))


class _Layout(NamedTuple):
    """Each row's fold, and each fold's rows, padded with the index n.

    A fold that runs forward trains on the rows whose `place` is before its `start`.
    """

    ids: Int[Array, "n"]
    rows: Int[Array, "K m"]
    place: Int[Array, "n"]
    start: Int[Array, "K"]
    status: Int[Array, ""]


@dataclasses.dataclass(frozen=True)
class Split:
    """The folds of one data set, on which any number of fits can be compared."""

    layout: _Layout
    forward: bool
    # A search validates many fits, and should warn of each set of classes once.
    checked: set[Labels] = dataclasses.field(default_factory=set)

    @classmethod
    def of(
        cls,
        refits: Refits,
        folds: Any,
        key: Any = None,
        n_folds: int | None = None,
        stratify: Any = False,
        groups: Any = None,
        forward: bool = False,
        gap: int = 0,
    ) -> "Split":
        if switch("forward", forward):
            folds = periods_in_order(folds, refits.sample)
        plain = checked_folds(refits.sample, folds, key, n_folds)
        split = arranged(plain, refits.sample, refits.y, stratify, groups, forward)
        if size("gap", gap, least=0) and not forward:
            raise ValueError("gap applies only with forward=True.")
        return cls(_lay_out(split, refits.weight, gap), split.forward)

    def validate(
        self, refits: Refits, loss: Loss, method: str, batching: Batching
    ) -> CrossValidation:
        """The cross-validation, with no warning or error for what failed."""
        ids, rows, place, start, _ = self.layout

        def assess(fold: Array, rows: Array, start: Array) -> _Fold:
            trains = place < start if self.forward else ids != fold
            model = refits(jnp.where(trains, refits.weight, 0))
            self._check_classes(labels_of(model), refits.y)
            target = targets(model, refits.y, refits.X.dtype)
            test = _gather(refits.X, target, refits.weight, rows)

            def mean_loss(single: Any) -> tuple[Array, Array, Array]:
                values, predicted = score(single, test.X, test.target, loss, method)
                status = jnp.maximum(single.status, test.status)
                return weighted_mean(values, test.weight), predicted, status

            scores = (
                jax.vmap(mean_loss)(model.models)
                if isinstance(model, Path)
                else mean_loss(model)
            )
            labels = labels_of(model) if method == "predict" else None
            return _Fold(*scores, test.weight.sum(), test.status, labels)

        with standard_arithmetic():
            assessed = batching.map(assess, np.arange(len(rows)), rows, start)
        return _collect(assessed, self.layout)

    def _check_classes(self, labels: Labels | None, y: Any) -> None:
        if labels is None or y is None or self.forward or labels in self.checked:
            return
        self.checked.add(labels)
        codes, _ = encode(as_labels(y), labels.array)
        warn_of_absent_classes(self.layout.ids, codes, labels.array)


class _Fold(eqx.Module):
    loss: Float[Array, "*steps"]
    predicted: Array
    status: Int[Array, "*steps"]
    weight: Float[Array, ""]
    rows_status: Int[Array, ""]
    labels: Labels | None = eqx.field(static=True)


@jax.jit
def _lay_out(folds: Folds, weight: Float[Array, "n"], gap: int) -> _Layout:
    ids, status = folds.assign(weight != 0)
    order = jnp.lexsort((weight != 0, ids))
    edges = jnp.searchsorted(ids[order], jnp.arange(folds.count + 1))
    places = edges[:-1, None] + jnp.arange(folds.capacity)
    rows = jnp.where(
        places < edges[1:, None], order.at[places].get(mode="clip"), len(ids)
    )
    place = jnp.zeros_like(order).at[order].set(jnp.arange(len(ids), dtype=order.dtype))
    return _Layout(ids, rows, place, edges[:-1] - gap, status)


@jax.jit
def _gather(
    X: Array, target: Array | None, weight: Array, rows: Int[Array, "m"]
) -> Scored:
    """The held-out rows. Padding has no weight."""
    return cleaned(
        *jax.tree.map(
            lambda a: a.at[rows].get(mode="fill", fill_value=0), (X, target, weight)
        )
    )


@jax.jit
def _collect(folds: _Fold, layout: _Layout) -> CrossValidation:
    # A fold of nothing but bad rows has no weight left, yet is not an empty fold.
    bad_rows = keep(folds.rows_status == Status.BAD_INPUT.value, folds.rows_status)
    status = worst(layout.status, bad_rows)
    with standard_arithmetic():
        pooled, fold_loss, fold_status = pool_folds(
            folds.loss, jnp.maximum(folds.status, status), folds.weight
        )
    missing = jnp.nan if folds.labels is None else NO_CLASS

    def scatter(predicted: Array, ok: Array) -> Array:
        shape = (len(layout.ids), *predicted.shape[2:])
        blank = jnp.full(shape, missing, predicted.dtype)
        return blank.at[layout.rows].set(keep(ok, predicted, missing), mode="drop")

    each_step = jax.vmap(scatter, 1) if fold_status.ndim > 1 else scatter
    held_out = each_step(folds.predicted, folds.status == Status.OK.value)
    mean_loss, std_error = (jnp.where(status == 0, value, jnp.nan) for value in pooled)
    return CrossValidation(
        worst(status, fold_status),
        mean_loss,
        std_error,
        fold_loss,
        fold_status,
        layout.ids,
        held_out,
        folds.labels,
    )
