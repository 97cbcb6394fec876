"""Stacking: the best average of several fits, judged on held-out rows (ESL 8.8)."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._contract.compiling import program
from ..._contract.held_out import HeldOut
from ..._contract.status import Status, flag, report, worst
from ..._contract.table_calls import takes_formula
from ..._numerics.floats import (
    diagonal_of,
    divide,
    fill,
    in_standard_arithmetic,
    mask_rows,
    standard_arithmetic,
)
from ..._numerics.sums import long_dot
from ..._solvers.constrained.simplex import least_on_simplex
from ..batching import Batching
from ..cross_validation import Split
from ..losses import Scored, has_probabilities, is_classifier, labels_of
from ..refits import (
    Fit,
    require_one_model,
    supervised,
    unless_too_few,
    warn_of_failures,
)
from .ensemble import (
    Ensemble,
    EnsembleClassifier,
    EnsembleRegressor,
    contribution,
    description,
    votes,
)


class Stacked(Ensemble, HeldOut):
    """`models` holds each fit on all rows. `member_loss` is each one's held-out loss."""

    weights: Float[Array, "members"]
    member_loss: Float[Array, "members"]

    def _average(
        self, X: Float[Array, "m p"], **per_row: Array
    ) -> Float[Array, "m ..."]:
        values = jnp.stack(
            [contribution(m, X, self.n_classes, **per_row) for m in self.models]
        )
        values = mask_rows(self.weights != 0, values)
        mean = jnp.tensordot(self.weights, jnp.where(jnp.isnan(values), 0, values), 1)
        undefined = jnp.isnan(values).any(axis=0) | ~self.weights.any()
        return jnp.where(undefined, jnp.nan, mean)


class StackedRegressor(Stacked, EnsembleRegressor, kind="stacked_regressor"):
    """A weighted mean of the members' predictions."""


class StackedClassifier(Stacked, EnsembleClassifier, kind="stacked_classifier"):
    """A weighted mean of the members' probabilities."""


@takes_formula
@in_standard_arithmetic
def stack(
    fits: Sequence[Fit],
    X: Any,
    y: Any,
    folds: Any = 10,
    *,
    key: Any = None,
    n_folds: int | None = None,
    stratify: Any = False,
    groups: Any = None,
    forward: bool = False,
    gap: int = 0,
    sample_weight: Any = None,
    offset: Any = None,
    batch_size: int | None = None,
) -> Stacked:
    """Average `fits` with the weights of least held-out squared error (ESL 8.59).

    The weights are non-negative and sum to one. For classifiers the error is the Brier
    score of their probabilities, or of their votes. A fit that fails on all rows or in
    any fold gets no weight. The fold arguments are those of `cross_validate`. The result
    is a model like any other, differentiable with the zero weights held fixed.

    >>> fits = [functools.partial(esl.ridge, alpha=alpha) for alpha in (1.0, 1000.0)]
    >>> model = esl.stack(fits, X, y, folds=5)
    >>> print(model.weights.round(1), model.predict(X).shape)
    [1. 0.] (100,)
    """
    if not isinstance(fits, Sequence) or not fits:
        raise ValueError("fits must be a list of one or more functions that fit.")
    each = [supervised("stack", fit, X, y, sample_weight, offset) for fit in fits]
    data = each[0]
    split = Split.of(data, folds, key, n_folds, stratify, groups, forward, gap)
    models = tuple(refits.on_all_rows() for refits in each)
    if len({labels_of(model) for model in models}) > 1:
        raise ValueError(
            "fits must be all regressions, or classifiers of the same classes."
        )
    fields, held_out, statuses = description(data, models[0]), [], []
    for refits, model in zip(each, models, strict=True):
        require_one_model("stack", model)
        method = "predict_proba" if has_probabilities(model) else "predict"
        cv = split.validate(refits, None, method, Batching(batch_size))
        predicted = cv.held_out
        if cv.labels is not None:
            predicted = votes(predicted, fields["n_classes"], data.X.dtype)
        held_out.append(predicted)
        statuses.append((model.status, cv.status))
    rows = Scored.of(models[0], data)
    status, member_status, *weighed = _weigh(held_out, statuses, rows, split.layout.ids)
    kind = StackedClassifier if is_classifier(models[0]) else StackedRegressor
    weights, losses = weighed
    stacked = kind(
        status, models, member_status, weights=weights, member_loss=losses, **fields
    )
    warn_of_failures(stacked, member_status, "fits")
    return report(stacked)


@program()
def _weigh(
    held_out: list[Array], statuses: list[tuple[Array, Array]], rows: Scored, ids: Array
) -> tuple[Array, Array, Array, Array]:
    """The status of the whole and of each member, the weights, and each member's loss."""
    predicted, member_status = jnp.stack(held_out), jnp.array(statuses).max(axis=1)
    ok, target = member_status == Status.OK.value, rows.target
    if jnp.issubdtype(target.dtype, jnp.integer):
        target, per_row = votes(target, predicted.shape[-1], predicted.dtype), 1
    else:
        per_row = target.size // len(target)
    weight = mask_rows(ids >= 0, rows.weight)
    errors = mask_rows(ok[:, None] & (weight > 0), target - predicted)
    errors = errors.reshape(len(ok), len(weight), -1)
    # The size of the errors cancels in the weights, and its square could overflow.
    unit = jax.lax.stop_gradient(jnp.abs(errors).max())
    errors = divide(errors, unit)
    with standard_arithmetic():
        weighted = errors * divide(weight, weight.sum())[:, None]
        gram = long_dot(weighted.reshape(len(ok), -1), errors.reshape(len(ok), -1).T)
        weights, converged = least_on_simplex(gram, ok)
    status = worst(
        rows.status,
        unless_too_few(member_status, 1),
        flag(Status.NOT_CONVERGED, ~converged),
    )
    losses = mask_rows(ok, diagonal_of(gram) * unit**2 / per_row, jnp.nan)
    weights, losses = fill((weights, losses), status >= Status.TOO_FEW_ROWS, jnp.nan)
    return status, member_status, weights, losses
