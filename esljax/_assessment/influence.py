"""How much each row matters to a fit, from derivatives in its weight."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree

from .._contract.compiling import program
from .._contract.settings import switch
from .._contract.status import Result, Status, or_not_finite
from .._contract.table_calls import takes_formula
from .._numerics.centering import centered, root_mean_square
from .._numerics.floats import (
    all_finite,
    divide,
    fill,
    in_standard_arithmetic,
    mask_rows,
    standard_arithmetic,
)
from .._numerics.sharding import varying_like
from .diagonal import along_each_entry, require_affordable
from .losses import (
    Loss,
    Scored,
    class_loss,
    has_probabilities,
    is_classifier,
    log_probabilities,
    regression_loss,
    regression_output,
    weighted_mean,
)
from .refits import Fit, Refits, Statistic, measure, require_one_model, require_response


class Influence(Result, kind="influence"):
    """A statistic (`estimate`), and its `derivative` in each row's weight, rows first.

    `leave_one_out` is the statistic without one repeat of each row, to first order.
    `std_error` is the infinitesimal jackknife's. `loo_loss` and its mean `loo_error` are
    None unless `prediction_error` asked for them.
    """

    estimate: PyTree
    derivative: PyTree
    leave_one_out: PyTree
    std_error: PyTree
    loo_loss: Float[Array, "n"] | None = None
    loo_error: Float[Array, ""] | None = None

    _remedies = {
        Status.NOT_FINITE: "the statistic, a loss or one of their derivatives is not finite."
    }


@takes_formula
@in_standard_arithmetic
def influence(
    fit: Fit,
    X: Any,
    y: Any,
    statistic: Statistic = None,
    *,
    prediction_error: bool = False,
    loss: Loss = None,
    sample_weight: Any = None,
    offset: Any = None,
    per_row: Mapping[str, Any] | None = None,
    batch_size: int | None = None,
) -> Influence:
    """The derivative of `statistic(model)` in each row's weight, from a single fit.

    `statistic` gives an array or a pytree of them, and defaults to `model.coef`. Each of
    its entries costs one backward pass. With dᵢ the derivative, leaving out row i gives
    about `estimate − min(wᵢ, 1)·dᵢ`, and the standard error is √Σwᵢ(dᵢ − d̄)². Discrete
    choices are held fixed, and rows of no weight get a derivative of zero.

    `prediction_error=True` also approximates leave-one-out cross-validation, for at most
    50,000 rows: each row's `loss` at its prediction, moved to first order as if the row
    were left out. Pass `y=None` for a fit that takes no response. `offset` and `per_row` are
    as in `cross_validate`.

    >>> found = esl.influence(esl.ols, X, y.at[7].add(50.0))
    >>> print(found.derivative.shape, jnp.abs(found.derivative).sum(axis=1).argmax())
    (100, 3) 7
    """
    refits = Refits.of(fit, X, y, sample_weight, offset, per_row).named()
    if switch("prediction_error", prediction_error):
        require_response("prediction_error", y)
        require_affordable(len(refits.X), "Use cross_validate.")
    elif loss is not None:
        raise ValueError("loss applies only with prediction_error=True.")

    def measured(weight: Array) -> tuple[PyTree, Any]:
        model = refits(weight)
        return measure(model, statistic, refits.X.dtype, prediction_error), model

    weight = varying_like(refits.weight, lambda: measured(refits.weight))
    refits = dataclasses.replace(refits, weight=weight)
    estimate, backward, model = jax.vjp(measured, refits.weight, has_aux=True)
    flat, unravel = ravel_pytree(estimate)
    gradients = None
    if flat.size:
        gradients = along_each_entry(
            lambda _, unit: backward(unravel(unit))[0], flat, batch_size
        )
    result = Influence(model.status, estimate, None, None, None)
    if prediction_error:
        result = _with_losses(result, refits, model, loss, batch_size)
    return refits.reported(_summarize(result, gradients, refits.weight))


def _with_losses(
    result: Influence, refits: Refits, model: Any, loss: Loss, batch_size: int | None
) -> Influence:
    require_one_model("prediction_error", model)
    rows = Scored.of(model, refits)
    classifier = is_classifier(model)

    def outputs(weight: Array) -> Array:
        model = refits(weight)
        if not classifier:
            return regression_output(loss, model, rows)
        if has_probabilities(model):
            return log_probabilities(model, rows.X, **rows.per_row)
        return jax.vmap(model)(rows.X, **rows.per_row)

    fitted, jacobian = jax.linearize(outputs, refits.weight)
    slopes = along_each_entry(
        lambda row, unit: jacobian(unit)[row], refits.weight, batch_size
    )
    moved = _without_one(fitted, slopes, rows.weight)
    if not classifier:
        values = regression_loss(loss, model, rows.target, moved)
    else:
        if loss in ("log_loss", "brier_score") and not has_probabilities(model):
            raise ValueError(f"loss={loss!r} needs a classifier with probabilities.")
        log_proba = functools.partial(jax.nn.log_softmax, moved)
        values = class_loss(loss, model, rows.target, moved.argmax(axis=1), log_proba)
    values = mask_rows(rows.weight > 0, values.astype(rows.X.dtype), jnp.nan)
    error = weighted_mean(values, rows.weight)
    return dataclasses.replace(result, loo_loss=values, loo_error=error)


@program()
def _without_one(value: Array, slope: Float[Array, "n ..."], weight: Array) -> Array:
    removed = jnp.minimum(weight, 1).reshape(-1, *[1] * (slope.ndim - 1))
    return value - removed.astype(slope.dtype) * mask_rows(weight > 0, slope)


@program()
def _summarize(
    result: Influence, gradients: Float[Array, "entries n"] | None, weight: Array
) -> Influence:
    if gradients is not None:
        flat, unravel = ravel_pytree(result.estimate)
        slopes = mask_rows(weight > 0, gradients.T).astype(flat.dtype)
        share = divide(weight, weight.sum())
        with standard_arithmetic():
            spread = root_mean_square(centered(slopes, share).values, share)
        result = dataclasses.replace(
            result,
            derivative=jax.vmap(unravel)(slopes),
            leave_one_out=jax.vmap(unravel)(_without_one(flat, slopes, weight)),
            std_error=unravel((spread * jnp.sqrt(weight.sum())).astype(flat.dtype)),
        )
    checked = result.estimate, result.derivative, result.loo_error
    status = or_not_finite(result.status, all_finite(checked))
    result = dataclasses.replace(result, status=status)
    return fill(result, status >= Status.TOO_FEW_ROWS, jnp.nan)
