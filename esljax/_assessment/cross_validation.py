"""K-fold cross-validation of any fit, with folds as weights (ESL 7.10)."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, Shaped

from .._contract.compiling import program
from .._contract.folds import Layout, checked_folds, warn_of_absent_classes
from .._contract.held_out import HeldOut, pool_folds
from .._contract.labels import NO_CLASS, Labels, as_labels, encode
from .._contract.path import Path
from .._contract.status import Status, is_traced, worst
from .._contract.table_calls import takes_formula
from .._numerics.floats import (
    fill,
    in_standard_arithmetic,
    mask_rows,
    standard_arithmetic,
    take_rows,
)
from .batching import Batching, takes_mesh
from .host_losses import fold_losses
from .losses import (
    Loss,
    Scored,
    UntraceableLoss,
    cleaned,
    labels_of,
    score,
    targets,
    weighted_mean,
)
from .refits import Fit, Refits


class CrossValidation(HeldOut, kind="cross_validation"):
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
        return f"in folds {np.unique(failed).tolist()}: " * bool(len(failed)) + advice


@takes_formula
@takes_mesh
@in_standard_arithmetic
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
    offset: Any = None,
    per_row: Mapping[str, Any] | None = None,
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

    A regression's `loss` is "squared_error" (the default) or "absolute_error". `glm` and `gam`
    also take "deviance", as in `glm_cv`. A classifier's is "error_rate" (the default), "log_loss",
    "brier_score" or "one_minus_auc". Any fit with a response also takes a function
    `loss(y, predicted)` with a value per row. Outside transforms, it may be one that
    JAX cannot trace, such as a scikit-learn metric, and give one number a fold. `method` names
    the classifier's output that such a function gets and that `predictions` holds. The function
    gets class codes as `y` if the labels are text, or if `method` is not "predict". With
    `y=None` the fit must be a density, and the loss is minus its `log_density`.

    `offset`, and any other arrays in `per_row`, have an entry for each row. The fit gets them
    by name, and `predict` gets those of the rows that it is asked about.

    `mean_loss` weights each fold by its rows, and is differentiable in the data and in
    whatever `fit` closes over. `batch_size`, `mesh` and `progress` are as in `batched`.

    >>> fit = functools.partial(esl.ridge, alpha=1.0)
    >>> cv = esl.cross_validate(fit, X, y, folds=5)
    >>> cv.fold_loss.shape, cv.predictions.shape
    ((5,), (100,))
    """
    refits = Refits.of(fit, X, y, sample_weight, offset, per_row)
    split = Split.of(refits, folds, key, n_folds, stratify, groups, forward, gap)
    batching = Batching(batch_size, mesh, progress)
    return refits.reported(split.validate(refits, loss, method, batching))


@dataclasses.dataclass(frozen=True)
class Split:
    """The folds of one data set, on which any number of fits can be compared."""

    layout: Layout
    # A search validates many fits, and should warn of each set of classes once.
    checked: set[Labels] = dataclasses.field(default_factory=set)

    @classmethod
    def of(cls, refits: Refits, *options: Any) -> "Split":
        """`options` are the arguments of `cross_validate` that describe folds."""
        refits.warn_of_fixed_offset()
        return cls(checked_folds(refits.sample, *options).lay_out(refits.weight))

    def validate(
        self, refits: Refits, loss: Loss, method: str, batching: Batching
    ) -> CrossValidation:
        """The cross-validation, with no warning or error for what failed."""
        try:
            assessed = self._assess(refits, loss, method, batching)
        except UntraceableLoss:
            assessed = self._assess(refits, _no_loss, method, batching)
            if is_traced(assessed):
                raise
            parts = assessed.target, assessed.predicted, assessed.weight, assessed.loss
            values = fold_losses(loss, *parts, assessed.labels)
            assessed = dataclasses.replace(assessed, loss=values)  # type: ignore[arg-type]
        result, held_out = _collect(
            dataclasses.replace(assessed, target=None), self.layout
        )
        held_out = held_out.swapaxes(0, 1) if result.mean_loss.ndim else held_out
        return dataclasses.replace(result, held_out=held_out)

    def _assess(
        self, refits: Refits, loss: Loss, method: str, batching: Batching
    ) -> "_Fold":
        layout, per_row = self.layout, refits.sample.per_row

        def assess(fold: Array, rows: Array) -> _Fold:
            model = refits(_training_weight(layout, fold, refits.weight))
            self._check_classes(labels_of(model), refits.y)
            target = targets(model, refits.y, refits.X.dtype)
            test = _gather((refits.X, target, refits.weight, per_row), rows)

            def losses(single: Any) -> tuple[Array, Array, Array]:
                values, predicted = score(single, test, loss, method)
                return values, predicted, single.status

            scores = (
                jax.vmap(losses)(model.models)
                if isinstance(model, Path)
                else losses(model)
            )
            labels = labels_of(model) if method == "predict" else None
            return _Fold(*scores, test.weight, test.status, test.target, labels)

        with standard_arithmetic():
            return batching.map(assess, np.arange(len(layout.rows)), layout.rows)

    def _check_classes(self, labels: Labels | None, y: Any) -> None:
        forward = self.layout.start is not None
        if labels is None or y is None or forward or labels in self.checked:
            return
        self.checked.add(labels)
        codes, _ = encode(as_labels(y), labels.array)
        warn_of_absent_classes(self.layout.ids, codes, labels.array)


def _no_loss(y: Array, _predicted: Array) -> Array:
    return jnp.zeros(len(y))


class _Fold(eqx.Module):
    loss: Float[Array, "*steps m"]
    predicted: Array
    status: Int[Array, "*steps"]
    weight: Float[Array, "m"]
    rows_status: Int[Array, ""]
    target: Array | None
    labels: Labels | None = eqx.field(static=True)


@program("n")
def _training_weight(
    layout: Layout, fold: Int[Array, ""], weight: Float[Array, "n"]
) -> Float[Array, "n"]:
    return jnp.where(layout.trains(fold), weight, 0)


@program("n")
def _gather(arrays: Shaped[Array, "n ..."], rows: Int[Array, "m"]) -> Scored:
    """The held-out rows of each array. Padding has no weight."""
    return cleaned(*take_rows(arrays, rows))


@program("n")
def _collect(
    folds: _Fold, layout: Layout
) -> tuple[CrossValidation, Shaped[Array, "n ..."]]:
    """The result, and apart from it the predictions, with their rows first."""
    # A fold of nothing but bad rows has no weight left, yet is not an empty fold.
    bad_rows = mask_rows(folds.rows_status == Status.BAD_INPUT.value, folds.rows_status)
    status, is_path = worst(layout.status, bad_rows), folds.status.ndim > 1
    own = jnp.maximum(folds.status.T, folds.rows_status).T
    mean_of = jax.vmap(weighted_mean, (0, None)) if is_path else weighted_mean
    pooled, fold_loss, fold_status = pool_folds(
        jax.vmap(mean_of)(folds.loss, folds.weight),
        jnp.maximum(own, status),
        folds.weight.sum(axis=1),
    )
    missing = jnp.nan if folds.labels is None else NO_CLASS

    def scatter(predicted: Array, ok: Array) -> Array:
        shape = (len(layout.ids), *predicted.shape[2:])
        blank = jnp.full(shape, missing, predicted.dtype)
        return blank.at[layout.rows].set(mask_rows(ok, predicted, missing), mode="drop")

    each_step = jax.vmap(scatter, 1, 1) if is_path else scatter
    held_out = each_step(folds.predicted, own == Status.OK.value)
    mean, error = fill(pooled, status != 0, jnp.nan)
    by_fold: Any = fold_loss, fold_status, layout.ids, None, folds.labels
    return CrossValidation(worst(status, fold_status), mean, error, *by_fold), held_out
