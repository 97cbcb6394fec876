"""A test of whether the response depends on the columns at all (ESL 18.7)."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree, Shaped

from ..._contract.arrays import as_array, require
from ..._contract.compiling import program
from ..._contract.folds import row_codes, warn_if_unused
from ..._contract.labels import NO_CLASS
from ..._contract.settings import choice, size, split_key
from ..._contract.status import Result, Status, flag, is_traced, report, worst
from ..._contract.table_calls import takes_formula
from ..._contract.tables.schema import described
from ..._numerics.floats import (
    eps,
    fill,
    in_standard_arithmetic,
    mask_rows,
)
from ..batching import Batching
from ..cross_validation import Split
from ..losses import Loss, Scored, is_classifier, mean_loss, targets
from ..refits import (
    Fit,
    Refits,
    Statistic,
    measure,
    require_one_model,
    supervised,
    unless_too_few,
    warn_of_failures,
)
from .ties import TIED_ROUNDINGS, at_most_and_at_least

_ALTERNATIVES = ("two-sided", "less", "greater")
_MOST_REPEATS = 10**7
# Ties may span this share of the spread of a loss, or make up this share of a p-value.
_MOST_BLUR = 0.1


class PermutationTest(Result, kind="permutation_test"):
    """The `statistic`, its values under permutation (`null`), and its `p_value`.

    Failed permutations are NaN in `null`, and are left out of `p_value`.
    """

    statistic: PyTree
    null: PyTree
    p_value: PyTree
    permutation_status: Int[Array, "B"]

    _remedies = {
        Status.SINGULAR: (
            "the fit is singular, or so many rows leave the losses within float32's rounding "
            "of each other, which makes the p-value too large. Use float64, or test a "
            "statistic such as the coefficients."
        ),
    }

    @property
    def n_failed(self) -> Int[Array, ""]:
        return jnp.count_nonzero(self.permutation_status, axis=-1)


@takes_formula
@in_standard_arithmetic
def permutation_test(
    fit: Fit,
    X: Any,
    y: Any,
    key: Any,
    n_permutations: int = 1000,
    statistic: Statistic = None,
    *,
    alternative: str | None = None,
    loss: Loss = None,
    folds: Any = None,
    n_folds: int | None = None,
    within: Any = None,
    sample_weight: Any = None,
    offset: Any = None,
    per_row: Mapping[str, Any] | None = None,
    batch_size: int | None = None,
    progress: bool = False,
) -> PermutationTest:
    """Test that `y` is independent of `X`, by refitting with `y` permuted (ESL 18.7).

    The default statistic is the mean `loss` on the training rows, or cross-validated if
    `folds` is given, and is tested for being "less" than by chance. `statistic(model)`
    may give any pytree, and is tested "two-sided", by doubling the smaller tail; or set
    `alternative`. A one-sided p-value is (1 + permutations as extreme)/(1 + B).

    `within`, an id for each row, permutes only among rows of the same id. Weights must
    be whole numbers, since each repeat is permuted alone, and zero or one if traced. An
    `offset` stays with its response, and so do the arrays in `per_row`.

    >>> test = esl.permutation_test(esl.ols, X, y, jax.random.key(0), n_permutations=99)
    >>> print(f"{test.p_value:.2f}")
    0.01
    """
    refits = supervised("permutation_test", fit, X, y, sample_weight, offset, per_row)
    keys = split_key(key, size("n_permutations", n_permutations))
    if statistic is not None and not (loss is None and folds is None):
        raise ValueError("loss and folds apply only to the default statistic.")
    if folds is None:
        warn_if_unused(n_folds, None)
    default = "less" if statistic is None else "two-sided"
    alternative = choice("alternative", alternative or default, _ALTERNATIVES)
    model = refits.on_all_rows()
    with_names = functools.partial(refits.name_like, model)
    within = None if within is None else row_codes("within", within, refits.sample)
    if (rows := _repeats(refits)) is not None:
        with described(repeated := refits.X[rows], refits.sample.schema):
            per_row = {name: a[rows] for name, a in refits.sample.per_row.items()}
            refits = Refits.of(fit, repeated, refits.y[rows], None, per_row=per_row)
        within = None if within is None else within[rows]
        folds = folds if np.ndim(folds) == 0 else as_array("folds", folds)[rows]
    split = None if folds is None else Split.of(refits, folds, None, n_folds)
    if statistic is None:
        require_one_model("The default statistic", model)

    def measured(data: Refits) -> tuple[PyTree, Array]:
        if split is not None:
            cv = split.validate(data, loss, "predict", Batching())
            return cv.mean_loss, cv.status
        refitted = data(data.weight)
        if statistic is not None:
            value = measure(with_names(refitted), statistic, data.X.dtype)
            return value, refitted.status
        scored = Scored.of(refitted, data)
        return mean_loss(refitted, scored, loss), refitted.status

    numbers = None if is_classifier(model) else targets(model, refits.y, refits.X.dtype)

    def permuted(key: Array) -> tuple[PyTree, Array]:
        order = _permutation(key, refits.weight, within)
        if numbers is None or refits.sample.per_row:
            # Labels must stay concrete, and an offset in its place, so the rows move instead.
            return measured(dataclasses.replace(refits, X=_reordered(refits.X, order)))
        return measured(dataclasses.replace(refits, y=_reordered(numbers, order)))

    observed, status = measured(refits)
    null, statuses = Batching(batch_size, None, progress).map(permuted, keys)
    test = PermutationTest(status, observed, null, None, statuses)
    # An error rate is a count, whose ties are real.
    smooth = statistic is None and not (is_classifier(model) and loss is None)
    test = _compare(test, refits.weight, within, alternative=alternative, smooth=smooth)
    warn_of_failures(test, statuses, "permutations")
    return report(test)


def _repeats(refits: Refits) -> np.ndarray | None:
    """Each row as often as its weight says, or None if none repeats."""
    if refits.sample.weight is None or is_traced(refits.sample.weight):
        return None
    weight = np.asarray(refits.sample.weight)
    whole = (weight % 1 == 0) & (weight >= 0)
    require("sample_weight", weight, whole, "whole numbers in a permutation test")
    if weight.max() <= 1:
        return None
    if weight.sum() > _MOST_REPEATS:
        raise ValueError(f"sample_weight must sum to at most {_MOST_REPEATS:,} here.")
    return np.arange(len(weight)).repeat(weight.astype(int))


@program()
def _permutation(key: Array, weight: Array, within: Array | None) -> Int[Array, "n"]:
    """A random order that exchanges only live rows of the same block."""
    block = jnp.where(weight > 0, 0 if within is None else within, NO_CLASS)
    shuffled = jax.random.permutation(key, len(weight))
    shuffled = shuffled[jnp.argsort(block[shuffled], stable=True)]
    return jnp.zeros_like(shuffled).at[jnp.argsort(block, stable=True)].set(shuffled)


@program("n")
def _reordered(
    rows: Shaped[Array, "n ..."], order: Int[Array, "n"]
) -> Shaped[Array, "n ..."]:
    return rows[order]


@program("n")
def _compare(
    test: PermutationTest,
    weight: Float[Array, "n"],
    within: Int[Array, "n"] | None,
    *,
    alternative: str,
    smooth: bool,
) -> PermutationTest:
    ok = test.permutation_status == Status.OK.value
    placed = True if within is None else within != NO_CLASS
    bad = flag(Status.BAD_INPUT, (weight != 0) & ~((weight == 1) & placed))
    status = worst(test.status, bad, unless_too_few(test.permutation_status, 1))

    def tail(as_extreme: Bool[Array, "B ..."], like: Array) -> Array:
        count = mask_rows(ok, as_extreme).sum(axis=0)
        return ((1 + count) / (1 + ok.sum())).astype(like.dtype)

    def p_value(observed: Array, null: Array) -> Array:
        sides = at_most_and_at_least(mask_rows(ok, null, jnp.nan), observed)
        less, greater = (tail(side, null) for side in sides)
        both = jnp.minimum(2 * jnp.minimum(less, greater), 1)
        value = {"two-sided": both, "less": less, "greater": greater}[alternative]
        undefined = jnp.isnan(observed) | jnp.isnan(mask_rows(ok, null)).any(axis=0)
        return jnp.where(undefined, jnp.nan, value)

    p_values = jax.tree.map(p_value, test.statistic, test.null)
    blurred = smooth and _is_blurred(test, ok, p_values, weight.sum())
    return dataclasses.replace(
        test,
        status=worst(status, flag(Status.SINGULAR, blurred)),
        null=jax.tree.map(lambda values: mask_rows(ok, values, jnp.nan), test.null),
        p_value=fill(p_values, status != 0, jnp.nan),
    )


def _is_blurred(
    test: PermutationTest, ok: Bool[Array, "B"], p_value: Array, n: Float[Array, ""]
) -> Bool[Array, "..."]:
    """Whether rounding ties too many losses, which under permutation differ by about 1/n."""
    sides = at_most_and_at_least(mask_rows(ok, test.null, jnp.nan), test.statistic)
    tied = jnp.logical_and(*sides).sum(axis=0)
    coarse = TIED_ROUNDINGS * eps(test.null) * n > _MOST_BLUR
    return coarse & (tied > _MOST_BLUR * p_value * (1 + ok.sum()))
