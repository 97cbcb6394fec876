"""How well a classifier's predictions and scores match the labels (ESL 9.2.5)."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Shaped

from .._contract.arrays import as_numbers, require, warn_if_misaligned
from .._contract.compiling import program
from .._contract.data import Data
from .._contract.labels import NO_CLASS, as_labels, distinct_codes, encode
from .._contract.printing import aligned, one_line
from .._contract.run import Runner, run_light
from .._contract.sample import classification_sample
from .._contract.status import Result, Status, flag, is_printable, is_traced, ok_status
from .._contract.tables.schema import Schema, live_rows
from .._numerics.binary_search import searchsorted
from .._numerics.floats import divide, fill
from .._numerics.sums import long_dot

_MOST_PRINTED = 20


class Scores(Result):
    """A result that is about labels."""

    schema: Schema = eqx.field(static=True, default=Schema(), kw_only=True, repr=False)

    @property
    def classes(self) -> np.ndarray:
        """The sorted labels."""
        assert self.schema.labels is not None
        return self.schema.labels.array


class ConfusionMatrix(Scores, kind="confusion_matrix"):
    """`counts[j, k]` is the weight of the rows of class j that were predicted to be class k."""

    counts: Float[Array, "K K"]

    @property
    def error_rate(self) -> Float[Array, ""]:
        """The share of the weight that lies off the diagonal."""
        wrong = jnp.where(np.eye(len(self.classes), dtype=bool), 0, self.counts)
        return wrong.sum(axis=(-2, -1)) / self.counts.sum(axis=(-2, -1))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.counts, dtype)

    def __repr__(self) -> str:
        if (
            not is_printable(self)
            or int(self.status)
            or len(self.counts) > _MOST_PRINTED
        ):
            return super().__repr__()
        names, counts = [*map(one_line, self.classes)], np.asarray(self.counts).tolist()
        rows = [
            [name, *(f"{c:.7g}" for c in row)]
            for name, row in zip(names, counts, strict=True)
        ]
        table = aligned([["true \\ predicted", *names], *rows])
        return "\n".join([*table, f"error rate {self.error_rate:.4g}"])


def confusion_matrix(
    y: Any,
    predicted: Any,
    *,
    sample_weight: Any = None,
    classes: Any = None,
    n_classes: int | None = None,
) -> ConfusionMatrix:
    """Count each pair of a true and a predicted label.

    The classes are the labels that occur in either, unless `classes` or `n_classes` fixes them.
    The counts are differentiable in `sample_weight`.

    >>> print(esl.confusion_matrix(["no", "no", "yes"], ["no", "yes", "yes"]).counts)
    [[1. 1.]
     [0. 1.]]
    """
    warn_if_misaligned(y=y, predicted=predicted, sample_weight=sample_weight)
    true, guess = as_labels(y), as_labels(predicted)
    if len(true) != len(guess):
        raise ValueError(f"y has {len(true)} rows, but predicted has {len(guess)}.")
    if classes is None and n_classes is None and not is_traced(true, guess):
        kind = (
            None if true.dtype.kind in "biuf" and guess.dtype.kind in "biuf" else object
        )
        classes = distinct_codes(
            "y or predicted", np.concatenate([true, guess], dtype=kind)
        )[0]
    codes, labels = encode(guess, classes, n_classes)
    if not is_traced(codes):
        known = (codes != NO_CLASS) | ~live_rows(sample_weight, len(codes))
        require("predicted", guess, known, f"one of the classes {labels.array}")
    where: Any = jnp.where if is_traced(codes) else np.where
    column = where(codes == NO_CLASS, np.nan, codes)
    return run_light(
        _count, classification_sample(column, true, sample_weight, labels.array)
    )


def _count(data: Data) -> ConfusionMatrix:
    predicted = jnp.arange(data.indicators.shape[1]) == data.X
    counts = long_dot(
        data.indicators.T * data.weight, predicted.astype(data.weight.dtype)
    )
    return ConfusionMatrix(ok_status(), counts)


class RocCurve(Scores, kind="roc_curve"):
    """The rates at which rows of each class score at least as much as each threshold.

    There is a point for each row, after one at the origin. Tied rows repeat a point, as do rows
    of no weight. `auc` is the area under the curve: the chance that a row of `classes[1]` scores
    above one of `classes[0]`, with a tie counting a half.
    """

    false_positive_rate: Float[Array, "points"]
    true_positive_rate: Float[Array, "points"]
    thresholds: Float[Array, "points"]
    auc: Float[Array, ""]


def roc_curve(
    y: Any, scores: Any, *, sample_weight: Any = None, classes: Any = None
) -> RocCurve:
    """The receiver operating characteristic of two classes, and its area (ESL Figure 9.6).

    `scores` is (n,) and rises toward the label that sorts last, as from `decision_function`. It
    may also be the (n, 2) result of `predict_proba`. A traced `y` must be boolean, or come with
    `classes`. The rates are differentiable in `sample_weight`.

    >>> print(esl.roc_curve([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8]).auc)
    0.75
    """
    warn_if_misaligned(y=y, scores=scores, sample_weight=sample_weight)
    values, true = as_numbers("scores", scores), as_labels(y)
    values = values[:, 1] if values.shape[1:] == (2,) else values
    if values.shape != true.shape:
        n = len(true)
        raise ValueError(
            f"scores must have shape {(n,)} or {(n, 2)}, not {values.shape}."
        )
    if not is_traced(values):
        require(
            "scores",
            values,
            np.isfinite(np.asarray(values)) | ~live_rows(sample_weight, len(true)),
            "finite",
        )
    sample = classification_sample(values, true, sample_weight, classes)
    if sample.n_classes != 2:
        raise ValueError(
            f"roc_curve takes two classes, but y has {sample.n_classes}. Set one against the "
            "rest, as in y == label."
        )
    return Runner(light=True)(_curve, sample)


def _curve(data: Data) -> RocCurve:
    score = lax.stop_gradient(data.X[:, 0])
    score = jnp.where(data.live, score, jnp.where(data.live, score, jnp.inf).min())
    order = jnp.argsort(-score)
    falling, weights = score[order], (data.indicators.T * data.weight)[:, order]
    last_tied = searchsorted(-falling, -falling, side="right") - 1
    sums = jnp.pad(jnp.cumsum(weights, axis=1)[:, last_tied], ((0, 0), (1, 0)))
    false, true = divide(sums, sums[:, -1:])
    auc = long_dot(jnp.diff(false), true[1:] + true[:-1]) / 2
    alone = (data.counts == 0).any()
    false, true, auc = fill((false, true, auc), alone, jnp.nan)
    thresholds = jnp.pad(falling, (1, 0), constant_values=jnp.inf)
    return RocCurve(flag(Status.ONE_CLASS, alone), false, true, thresholds, auc)


@program("m")
def misranked(
    scores: Float[Array, "m *K"], target: Shaped[Array, "m"], weight: Float[Array, "m"]
) -> Float[Array, "m"]:
    """For each row, the share of the other classes that outscore it for its own class.

    Its weighted mean is one minus the area under the ROC curve. With more than two classes,
    that area is each one's against the rest, weighted by its size. A `target` may be a proportion.
    """
    scores, share = lax.stop_gradient(scores), target.astype(weight.dtype)
    if scores.ndim == 1:
        scores, members = jnp.stack([-scores, scores]), jnp.stack([1 - share, share])
    else:
        scores, members = (
            scores.T,
            jax.nn.one_hot(target, scores.shape[1], dtype=share.dtype).T,
        )

    def of_class(score: Array, member: Array) -> Array:
        order = jnp.argsort(score)
        below = jnp.pad(jnp.cumsum((weight * (1 - member))[order]), (1, 0))
        low, high = (
            searchsorted(score[order], score, side=s) for s in ("left", "right")
        )
        above = 1 - divide(below[low] + below[high], 2 * below[-1])
        return jnp.where(jnp.isnan(score) | ~(below[-1] > 0), jnp.nan, member * above)

    return jax.vmap(of_class)(scores, members).sum(axis=0)
