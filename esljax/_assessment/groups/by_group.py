"""Any fit, on each group of a long table."""

import dataclasses
import functools
import inspect
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..._contract.arrays import on_device
from ..._contract.batching import batched
from ..._contract.compiling import program, several_shapes
from ..._contract.folds import row_labels
from ..._contract.kinds import is_ours
from ..._contract.labels import Labels, as_successes
from ..._contract.linear import Linear
from ..._contract.model import map_schemas
from ..._contract.run import sealed
from ..._contract.sample import Sample, classification_sample, regression_sample
from ..._contract.settings import switch
from ..._contract.status import Status, flag, is_traced, report
from ..._contract.table_calls import takes_formula
from ..._contract.tables.schema import Schema, described
from ..._contract.tables.terms import Levels
from ..._methods.bases.pipeline import Pipeline, last_fit
from ..._methods.inference.summary import summary as summarize
from ..._methods.inference.untested import Untested, deferred_tests, with_tests
from ..._methods.linear.least_squares import LeastSquaresModel
from ..._objective.binomial import Binomial
from ..batching import joined
from ..refits import Fit, Refits
from .grouped import Grouped, can_join
from .packing import packs


@takes_formula
def by_group(
    fit: Fit,
    X: Any,
    y: Any,
    groups: Any,
    *,
    summary: bool | Mapping[str, Any] = False,
    sample_weight: Any = None,
    offset: Any = None,
    per_row: Mapping[str, Any] | None = None,
    batch_size: int | None = None,
) -> Grouped:
    """Fit `fit(X, y, sample_weight=...)` to the rows of each group, in a few batches.

    `groups` has a concrete label for each row, in any order. Factors, classes and a formula's
    knots are learned from all the rows, so the models have the same columns. `summary=True`, or
    a dict of its options, adds each model's `summary`. `offset` and `per_row` are as in
    `cross_validate`.

    A group that fails gets a status of its own, and a warning names it. That includes one with
    too few rows to determine its least squares coefficients. The models are differentiable in
    the data and in whatever `fit` closes over.

    >>> found = esl.by_group(esl.ols, X, y, labels, summary=True)
    >>> print(found.groups, found.summaries.std_error.shape, found["low"].coef.shape)
    ['high' 'low'] (2, 4) (3,)
    """
    refits = Refits.of(fit, X, y, sample_weight, offset, per_row)
    if is_traced(groups):
        raise ValueError(
            "groups fixes the shapes, so it must be concrete. Close over it."
        )
    distinct, codes = row_labels("groups", groups, refits.sample)
    labels = Labels.of(distinct)
    fit, sample = _with_response(refits)
    sample.raise_if_bad()
    options = dict(summary) if isinstance(summary, Mapping) else None
    if options is None and switch("summary", summary):
        options = {}

    def one(X: Array, y: Array | None, weight: Array, per_row: dict[str, Array]) -> Any:
        data = (X,) if y is None else (X, y)
        with described(X, sample.schema):
            model = fit(*data, sample_weight=weight, **per_row)
        last, features = last_fit(model)
        last = None if jnp.ndim(last.status) else last
        if isinstance(last, LeastSquaresModel):
            model = _unless_too_small(
                model,
                last.rank,
                weight,
                columns=last.n_features,
                constant=last.fit_intercept,
            )
        table = lost = None
        if options is not None:
            with deferred_tests():
                table = summarize(
                    model, *data, sample_weight=weight, **per_row, **options
                )
        if isinstance(last, Linear) and (levels := Levels.of(last.schema.terms)):
            lost = _undetermined(
                levels, features(X), weight, constant=last.fit_intercept
            )
        return model, table, lost

    parts, members = [], []
    arrays = jax.tree.map(on_device, (refits.X, sample.y, sample.per_row))
    given = np.ones((), refits.X.dtype) if sample.weight is None else sample.weight
    for pack in packs(codes):
        (rows, response, extra), weight = pack.take(arrays, given)
        with several_shapes():
            parts.append(batched(one, 0, batch_size)(rows, response, weight, extra))
        members.append(pack.groups)
    return report(
        _collected(parts, np.argsort(np.concatenate(members)), labels, sample.schema)
    )


def _with_response(refits: Refits) -> tuple[Fit, Sample]:
    """A batch cannot hold text, so labels become booleans or codes, which the fit is told of."""
    fit, sample, y = refits.fit, refits.sample, refits.y
    if y is None:
        return fit, sample
    last: Any = fit
    keywords: dict[str, Any] = {}
    while isinstance(last, functools.partial | Pipeline):
        keywords = getattr(last, "keywords", {}) | keywords
        last = last.fit if isinstance(last, Pipeline) else last.func
    classifies = "n_classes" in inspect.signature(last).parameters
    with described(sample.X, sample.schema):
        if not classifies and (is_ours(last) or not _is_text(y)):
            family = keywords.get("family")
            y = (
                as_successes(y)
                if family == "binomial" or isinstance(family, Binomial)
                else y
            )
            kept = (
                y
                if y.dtype == bool
                else regression_sample(sample.X, y, sample.weight).y
            )
            return fit, dataclasses.replace(sample, y=kept)
        known = keywords.get("classes"), keywords.get("n_classes")
        found = classification_sample(sample.X, y, sample.weight, *known)
    found = dataclasses.replace(found, per_row=sample.per_row)
    if classifies or found.n_classes != 2:
        unset = {"classes": None} if "classes" in keywords else {}
        return functools.partial(fit, **unset, n_classes=found.n_classes), found
    found.raise_if_bad()
    return fit, dataclasses.replace(found, y=np.asarray(found.y) == 1)


def _is_text(y: Any) -> bool:
    kind = y.dtype.kind
    return kind in "SU" or (
        kind == "O" and any(isinstance(label, str) for label in y.flat)
    )


@program()
def _unless_too_small(
    model: Any, rank: Array, weight: Float[Array, "n"], *, columns: int, constant: bool
) -> Any:
    """With too few rows `ols` gives the interpolant of least norm, which would mislead here."""
    small = (rank < columns) & (jnp.count_nonzero(weight) <= rank + constant)
    return sealed(model, flag(Status.TOO_FEW_ROWS, small))


@program()
def _undetermined(
    levels: Levels, X: Float[Array, "n p"], weight: Float[Array, "n"], *, constant: bool
) -> Bool[Array, "terms"]:
    intercept, coef = levels.undetermined(X, weight > 0)
    return jnp.append(intercept, coef) if constant else coef


def _collected(
    parts: list[Any], places: np.ndarray, labels: Labels, schema: Schema
) -> Grouped:
    def relabelled(own: Schema) -> Schema:
        return own.with_labels(schema.labels) if own.labels and schema.labels else own

    batches = tuple(map_schemas(model, relabelled) for model, _, _ in parts)
    summaries, undetermined = joined([part[1:] for part in parts], places)
    statuses = joined([batch.status for batch in batches], places)
    if isinstance(summaries, Untested):
        with several_shapes():
            summaries = jax.vmap(with_tests)(summaries)
    if summaries is not None:
        summaries = map_schemas(summaries, relabelled)
        statuses = jnp.maximum(statuses, summaries.status)
    if can_join(batches):
        batches, places = (joined(batches, places),), np.arange(len(places))
    order = jax.device_put(places.astype(np.int32))
    return Grouped(
        statuses.max(),
        statuses,
        summaries,
        batches,
        order,
        undetermined,
        labels,
        schema,
    )
