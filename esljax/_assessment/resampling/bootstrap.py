"""The bootstrap of any fit, with resamples as weights (ESL 7.11, 8.2, 8.4)."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..._contract.compiling import program
from ..._contract.folds import row_codes
from ..._contract.linear import Linear
from ..._contract.model import with_schema
from ..._contract.settings import choice, size, split_key, switch
from ..._contract.status import Status, flag, is_traced, report, worst
from ..._contract.table_calls import accepts, takes_formula
from ..._contract.tables.columns import Table
from ..._contract.tables.schema import Schema
from ..._contract.tables.terms import Levels
from ..._methods.additive.model import AdditiveModel
from ..._methods.bases.pipeline import last_fit
from ..._numerics.floats import (
    fill,
    in_standard_arithmetic,
    mask_rows,
)
from ..batching import Batching, takes_mesh
from ..losses import Loss
from ..refits import (
    Fit,
    Refits,
    Statistic,
    mean_and_deviation,
    measure,
    unless_too_few,
    warn_of_failures,
)
from .distribution import Bootstrap
from .intervals import jackknife_acceleration
from .out_of_bag import with_out_of_bag
from .plain_statistics import Value, giving_status, on_repeated_rows
from .resamples import (
    draw_half,
    draw_weights,
    live_groups,
    simulator,
    warn_if_self_tuned,
)

_SCHEMES = ("pairs", "bayesian", "subsample", "residual", "parametric")


@takes_formula
@takes_mesh
@in_standard_arithmetic
def bootstrap(
    fit: Fit,
    X: Any,
    y: Any = None,
    key: Any = None,
    n_resamples: int = 1000,
    statistic: Statistic = None,
    *,
    method: str = "pairs",
    groups: Any = None,
    bca: bool = False,
    out_of_bag: bool = False,
    loss: Loss = None,
    sample_weight: Any = None,
    offset: Any = None,
    per_row: Mapping[str, Any] | None = None,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
    progress: bool = False,
) -> Bootstrap:
    """Refit on resampled data, and collect `statistic(model)` (ESL 8.2).

    `statistic` gives an array or a pytree of them, and defaults to `model.coef`. Leave
    out `y` for a fit that takes no response. `fit` may also be a plain statistic of the data,
    such as `np.median`. Unless that takes `sample_weight`, it gets the resampled rows, one
    resample at a time. `method` is one of:

    - "pairs": rows drawn with replacement, as many as the weights sum to.
    - "bayesian": Dirichlet weights on the rows (ESL 8.4).
    - "subsample": half of the rows, drawn without replacement. Such halves vary about the
      estimate as it varies itself, and repeat no row, so they suit a fit that tunes itself.
    - "residual": fitted values plus centred residuals drawn with replacement.
    - "parametric": fitted values plus Gaussian noise of variance RSS/n, or labels drawn
      from a classifier's probabilities.

    With `groups`, an id for each row, the first three draw whole groups. With "pairs",
    `bca=True` adds the jackknife that BCa intervals need, one fit per row or group, and
    `out_of_bag=True` adds `error`: estimates of the prediction `loss` (ESL 7.11).

    The same `key` gives the same resamples at any `batch_size` and on any `mesh`, which
    are as in `batched`. Results are differentiable in `X`, `y` and whatever `fit` closes
    over, with the draws held fixed. `offset` and `per_row` are as in `cross_validate`.

    >>> boot = esl.bootstrap(esl.ols, X, y, key=jax.random.key(0), n_resamples=200)
    >>> low, high = boot.interval(0.95)
    >>> print(boot.samples.shape, boot.n_failed, (low < boot.estimate).all())
    (200, 3) 0 True
    """
    plain = (
        callable(fit)
        and not hasattr(fit, "status")
        and not accepts(fit, "sample_weight")
    )
    refits = _refits(fit, plain, X, y, sample_weight, offset, per_row)
    keys = split_key(key, size("n_resamples", n_resamples, least=2))
    bca, out_of_bag = switch("bca", bca), switch("out_of_bag", out_of_bag)
    by_weights = choice("method", method, _SCHEMES) in _SCHEMES[:3]
    if (bca or out_of_bag) and method != "pairs":
        raise ValueError('bca and out_of_bag need method="pairs".')
    if plain and (out_of_bag or not by_weights):
        asked = "out_of_bag" if out_of_bag else f'method="{method}"'
        raise ValueError(
            f"{asked} needs a fit with a sample_weight argument, which this lacks."
        )
    if groups is not None and not by_weights:
        raise ValueError('groups needs method="pairs", "bayesian" or "subsample".')
    if loss is not None and not out_of_bag:
        raise ValueError("loss applies only with out_of_bag=True.")
    groups = None if groups is None else row_codes("groups", groups, refits.sample)
    batching = Batching(batch_size, mesh, progress, in_turn=plain)
    # What the fit turns out to be, if the statistic is the coefficients of a linear model.
    linear: dict[str, Any] = {}

    def measured(model: Any) -> tuple[PyTree, Array]:
        if isinstance(model, Value):
            own = statistic or (lambda value: value)
            return measure(model.value, own, refits.X.dtype), model.status
        last = last_fit(model).model
        has_coef = isinstance(last, Linear | AdditiveModel) and not last.status.ndim
        if statistic is not None or not has_coef:
            return measure(model, statistic, refits.X.dtype, out_of_bag), model.status
        if isinstance(last, AdditiveModel):
            columns, names = last.basis.layout.linear_columns, last.coef_names
        else:
            columns = np.arange(last.n_features)
            names = last.schema.column_names(last.n_features)
        linear.update(columns=columns, names=names, terms=last.schema.terms)
        return (last.coef, _intercept(with_schema(last, Schema()))), model.status

    def weights(key: Array) -> Array:
        if method == "subsample":
            return draw_half(key, refits.weight, groups)
        return draw_weights(key, refits, groups, method == "bayesian")

    error = acceleration = None
    # The fit on all rows joins the batch, unless a bar, mesh or batch size would count it.
    if by_weights and not out_of_bag and batching == Batching():
        (estimate, status), (samples, statuses) = _with_all_rows(
            refits, weights, measured, keys
        )
    else:
        model = refits.on_all_rows()
        estimate, status = measured(model)
        if out_of_bag:
            (samples, statuses), error = with_out_of_bag(
                refits, model, weights, measured, keys, loss, batching
            )
        else:
            refit = (
                (lambda key: refits(weights(key)))
                if by_weights
                else simulator(refits, model, method == "parametric")
            )
            samples, statuses = batching.map(lambda key: measured(refit(key)), keys)
    if by_weights and method != "subsample" and not plain:
        warn_if_self_tuned(refits)
    if bca:
        acceleration = jackknife_acceleration(refits, measured, groups, batching)
    result = Bootstrap(status, estimate, samples, None, statuses, acceleration, error)
    if linear and by_weights and not plain and (levels := Levels.of(linear["terms"])):
        rows = refits.X
        if linear["terms"] != refits.sample.schema.terms:
            rows = last_fit(refits.on_all_rows()).features(rows)
        found = batching.map(
            lambda key: _undetermined(
                levels, rows, weights(key), linear["columns"], estimate
            ),
            keys,
        )
        result = dataclasses.replace(result, undetermined=found)
    result = _summarize(result, refits.weight, groups)
    if linear:
        intercept = None if estimate[1] is None else _part(result, 1)
        result = dataclasses.replace(
            _part(result, 0),
            error=result.error,
            intercept=intercept,
            names=linear["names"],
        )
    if not is_traced(status) and int(status):
        # A fit has warned already, but a plain statistic that is not finite has not.
        return report(result) if status == Status.NOT_FINITE.value else result
    warn_of_failures(result, statuses, "resamples")
    return report(result)


def _refits(fit: Fit, plain: bool, X: Any, y: Any, *rest: Any) -> Refits:
    if not plain:
        refits = Refits.of(fit, X, y, *rest).named()
        return dataclasses.replace(refits, fit=giving_status(fit))
    if any(argument is not None for argument in rest[1:]):
        raise ValueError(
            "offset and per_row need a fit with a sample_weight argument, which this lacks."
        )
    # Only the statistic knows what its rows may hold, so the refits get a blank column.
    function = giving_status(on_repeated_rows(fit, *((X,) if y is None else (X, y))))
    return Refits.of(function, np.zeros(len(Table.of("X", X) or X)), y, rest[0])


@program()
def _intercept(model: Linear | AdditiveModel) -> Array | None:
    return model.intercept if model.fit_intercept else None


@program()
def _undetermined(
    levels: Levels,
    X: Float[Array, "n p"],
    weight: Float[Array, "n"],
    columns: Array,
    estimate: PyTree,
) -> PyTree:
    (first, each), (coef, intercept) = levels.undetermined(X, weight > 0), estimate
    return (
        jnp.broadcast_to(each[columns], coef.T.shape).T,
        None if intercept is None else jnp.broadcast_to(first, intercept.shape),
    )


def _part(both: Bootstrap, index: int) -> Bootstrap:
    """The coefficients or the intercept, from a bootstrap of the pair."""
    fields = "estimate", "samples", "std_error", "acceleration", "undetermined"
    parts = {name: (pair := getattr(both, name)) and pair[index] for name in fields}
    return Bootstrap(both.status, resample_status=both.resample_status, **parts)


def _with_all_rows(
    refits: Refits, weights: Any, measured: Any, keys: Array
) -> tuple[Any, Any]:
    """The fit on all rows is one more member of the batch, so that it compiles nothing."""
    refits.sample.raise_if_bad()

    def member(key: Array, whole: Array) -> Any:
        return measured(refits(_unless(whole, weights(key), refits.weight)))

    first, rest = _first_and_rest(Batching().map(member, *_with_extra(keys)))
    if is_traced(first[1]) or not int(first[1]):
        return first, rest
    # The fit itself says what went wrong.
    return measured(refits.on_all_rows()), rest


@program()
def _with_extra(keys: Array) -> tuple[Array, Bool[Array, "B"]]:
    return jnp.concatenate([keys[:1], keys]), jnp.arange(len(keys) + 1) == 0


@program("n")
def _unless(
    whole: Bool[Array, ""], drawn: Float[Array, "n"], weight: Float[Array, "n"]
) -> Float[Array, "n"]:
    return jnp.where(whole, weight, drawn)


@program()
def _first_and_rest(members: PyTree) -> tuple[PyTree, PyTree]:
    return jax.tree.map(lambda a: a[0], members), jax.tree.map(lambda a: a[1:], members)


@program("n")
def _summarize(
    result: Bootstrap, weight: Float[Array, "n"], groups: Int[Array, "n"] | None
) -> Bootstrap:
    ok = result.resample_status == Status.OK.value
    units = weight if groups is None else live_groups(weight, groups)
    lacking = worst(
        unless_too_few(result.resample_status, 2),
        flag(Status.TOO_FEW_ROWS, units.sum() < 1.5),
    )
    status = worst(result.status, lacking)
    unusable = (lacking != 0) | (status >= Status.NOT_FINITE)
    if result.undetermined is None:
        samples = result.samples
        std_error = jax.tree.map(lambda v: mean_and_deviation(v, ok)[1], samples)
    else:
        pairs = result.samples, result.undetermined
        samples = jax.tree.map(
            lambda v, skipped: jnp.where(skipped, jnp.nan, v), *pairs
        )
        std_error = jax.tree.map(functools.partial(_deviation_of_each, ok), *pairs)
    return dataclasses.replace(
        result,
        status=status,
        samples=jax.tree.map(lambda v: mask_rows(ok & ~unusable, v, jnp.nan), samples),
        std_error=fill(std_error, unusable, jnp.nan),
        error=fill(result.error, unusable, jnp.nan),
    )


def _deviation_of_each(ok: Bool[Array, "B"], values: Array, skipped: Array) -> Array:
    counted = ok[:, None] & ~skipped.reshape(len(ok), -1)
    _, spread = jax.vmap(mean_and_deviation, 1)(values.reshape(counted.shape), counted)
    return jnp.where(counted.sum(axis=0) > 1, spread, jnp.nan).reshape(values.shape[1:])
