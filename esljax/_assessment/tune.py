"""Hyperparameters tuned by the gradient of a held-out loss."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int, PyTree

from .._contract.arrays import as_numbers, cast, require, warn_if_misaligned
from .._contract.folds import refuse_fold_options
from .._contract.forwarding import Selected
from .._contract.held_out import HeldOut
from .._contract.kinds import saved_as
from .._contract.settings import checked_optimizer, size
from .._contract.status import Status, is_traced, or_not_finite, report, warn, worst
from .._contract.table_calls import as_fitted, takes_formula
from .._contract.tables.columns import Table
from .._numerics.branches import select
from .._numerics.floats import in_standard_arithmetic, standard_arithmetic
from .._numerics.sharding import varying_alike, varying_like
from .._solvers.smooth.gradient_descent import optax_step
from .batching import Batching
from .cross_validation import Split
from .losses import (
    AUC,
    Loss,
    Scored,
    checked_sample,
    cleaned,
    is_classifier,
    score,
    weighted_mean,
)
from .refits import Fit, Refits, require_one_model, unless_too_few

# Gradients in a logarithm fade fast, so Adam must soon forget the early ones.
_ADAM = optax.adam(0.1, b2=0.9)

Objective = Callable[[PyTree], tuple[Float[Array, ""], Int[Array, ""]]]


@saved_as("tuning_history")
class History(NamedTuple):
    """Each point tried, from the start on. The loss is NaN where a fit failed."""

    loss: Float[Array, "steps"]
    params: PyTree
    status: Int[Array, "steps"]


class Tuning(Selected, HeldOut, kind="tuning"):
    """The point of least `loss` in `history`, and `model`, refitted at it."""

    params: PyTree
    loss: Float[Array, ""]
    history: History

    @property
    def n_failed(self) -> Int[Array, ""]:
        return jnp.count_nonzero(self.history.status, axis=-1)


@takes_formula
@in_standard_arithmetic
def tune(
    fit: Fit,
    X: Any,
    y: Any,
    init: Mapping[str, PyTree],
    folds: Any = None,
    loss: Loss = None,
    *,
    validation: tuple[Any, ...] | None = None,
    criterion: Callable[[Any], Array] | None = None,
    positive: Any = True,
    optimizer: optax.GradientTransformation | None = None,
    n_steps: int = 100,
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
) -> Tuning:
    """Minimise the held-out loss of `fit(X, y, **params)` by gradient, from `init`.

    `init` maps keyword arguments of `fit` to numbers, arrays or pytrees of them. The
    loss is that on `validation`, `(X, y)` or `(X, y, sample_weight)`, or else that of
    `cross_validate` with `folds` (10), `offset` and `per_row`. For a classifier it
    defaults to "log_loss". In place of either, `criterion(model)` may give a number to minimise
    from the fit on all rows, such as a leave-one-out error or minus a marginal likelihood.

    `positive` is a bool, or a dict of them like `init`. Positive values are tuned as
    logarithms. `optimizer` (Adam at 0.1) takes `n_steps` steps on the loss divided by
    its starting size. After a step at which a fit fails, it returns to the best point
    and takes steps of half the length. Each call compiles its own loop.

    >>> tuned = esl.tune(esl.ridge, X, y, {"alpha": 100.0}, folds=5, n_steps=30)
    >>> print(tuned.params["alpha"] < 100, tuned.loss < tuned.history.loss[0])
    True True
    """
    refits = Refits.of(fit, X, y, sample_weight, offset, per_row)
    start, logged = _checked_start(init, positive, refits.X.dtype)
    optimizer = checked_optimizer(optimizer) or _ADAM
    n_steps, first = size("n_steps", n_steps), refits.at(start).on_all_rows()
    require_one_model("tune", first)
    given_loss, loss = loss, _smooth_loss(first, loss, method)
    if criterion is not None:
        if not callable(criterion):
            raise ValueError(
                f"criterion must be a function of the model, not {criterion!r}."
            )
        reason = (
            "criterion takes the place of folds, validation and loss: pass only one."
        )
        options = key, n_folds, stratify, groups, forward, gap
        refuse_fold_options(reason, folds, validation, given_loss, *options)

        def objective(params: PyTree) -> tuple[Array, Array]:
            model = refits.at(params)(refits.weight)
            if jnp.shape(value := criterion(model)):
                raise ValueError(
                    f"criterion must give one number, not shape {value.shape}."
                )
            return value, model.status

    elif validation is None:
        count = 10 if folds is None else folds
        split = Split.of(refits, count, key, n_folds, stratify, groups, forward, gap)

        def objective(params: PyTree) -> tuple[Array, Array]:
            cv = split.validate(refits.at(params), loss, method, Batching(batch_size))
            return cv.mean_loss, cv.status

    else:
        reason = "validation takes the place of folds: pass one or the other."
        refuse_fold_options(reason, folds, key, n_folds, stratify, groups, forward, gap)
        rows = _validation_rows(validation, first, refits)

        def objective(params: PyTree) -> tuple[Array, Array]:
            model = refits.at(params)(refits.weight)
            values, _ = score(model, rows, loss, method)
            return weighted_mean(values, rows.weight), worst(model.status, rows.status)

    @jax.jit
    def search(start: PyTree) -> tuple[Array, PyTree, Array, History, dict[str, Array]]:
        with standard_arithmetic():
            history, sloped = _descend(objective, start, logged, optimizer, n_steps)
        best = jnp.nan_to_num(history.loss, nan=jnp.inf).argmin()
        params = jax.tree.map(lambda leaf: leaf[best], history.params)
        status = unless_too_few(history.status, 1)
        return status, params, history.loss[best], history, sloped

    status, params, least, history, sloped = search(
        varying_like(start, lambda: objective(start))
    )
    _warn_if_flat(status, sloped)
    report(Tuning(status, None, params, least, history))
    model = refits.at(params).on_all_rows()
    return Tuning(worst(status, model.status), model, params, least, history)


def _warn_if_flat(status: Array, sloped: dict[str, Array]) -> None:
    if is_traced(status, sloped) or status != Status.OK:
        return
    if flat := [name for name, steps in sloped.items() if not np.any(steps)]:
        warn(
            f"The loss has no gradient in {flat}, so nothing was tuned there. Start "
            "where it changes the fit, or use grid_search if it acts in jumps, as span does."
        )


def _checked_start(init: Any, positive: Any, dtype: np.dtype) -> tuple[PyTree, PyTree]:
    """`init` in floating arrays, and for each of them whether it must stay positive."""
    if not isinstance(init, Mapping) or not jax.tree.leaves(dict(init)):
        raise ValueError(
            'init must map argument names to values, as in {"alpha": 1.0}.'
        )

    def number_list(node: Any) -> bool:
        return isinstance(node, list) and all(map(np.isscalar, node))

    start = jax.tree.map(
        lambda leaf: cast(as_numbers("init", leaf), dtype),
        dict(init),
        is_leaf=number_list,
    )
    try:
        logged = jax.tree.map(
            lambda mark, part: jax.tree.map(lambda _: bool(mark), part), positive, start
        )
    except ValueError:
        raise ValueError(
            f"positive must be a bool, or a dict of them with the keys {list(init)}."
        ) from None
    leaves = jax.tree.leaves_with_path(start)
    for (path, leaf), mark in zip(leaves, jax.tree.leaves(logged), strict=True):
        if not is_traced(leaf):
            valid = np.isfinite(leaf) & ((np.asarray(leaf) > 0) | (not mark))
            rule = "positive, unless positive=False" if mark else "finite"
            require(f"init{jax.tree_util.keystr(path)}", leaf, valid, rule)
    return jax.tree.map(jnp.asarray, start), logged


def _smooth_loss(model: Any, loss: Loss, method: str) -> Loss:
    if not is_classifier(model) and loss != AUC:
        return loss
    if loss in ("error_rate", AUC) or (callable(loss) and method == "predict"):
        raise ValueError(
            'A loss of predicted classes or of ranks has no gradient. Use "log_loss", '
            '"brier_score", or a function with method="decision_function".'
        )
    return loss or "log_loss"


def _validation_rows(validation: Any, model: Any, refits: Refits) -> Scored:
    schema = refits.sample.schema
    if (
        schema.encoding
        and schema.encoding.response
        and Table.of("validation", validation)
    ):
        read = as_fitted(schema, {"X": validation})
        validation = read["X"], read["y"], read.get("sample_weight")
    if not isinstance(validation, tuple | list) or len(validation) not in (2, 3):
        raise ValueError("validation must be (X, y) or (X, y, sample_weight).")
    if refits.sample.per_row:
        raise ValueError("offset and per_row need folds, and not validation.")
    X, y, weight = (*validation, None)[:3]
    warn_if_misaligned(X=X, y=y, sample_weight=weight)
    try:
        X = cast(schema.rows("X", X), refits.X.dtype)
        sample = checked_sample(model, X, y, weight)
    except ValueError as error:
        raise ValueError(f"In validation: {error}") from None
    return cleaned(sample.X, sample.y, sample.weight_or_ones)


class _State(NamedTuple):
    point: PyTree
    memory: optax.OptState
    best: tuple[PyTree, optax.OptState]
    least: Float[Array, ""]
    unit: Float[Array, ""]
    length: Float[Array, ""]


def _descend(
    objective: Objective,
    start: PyTree,
    logged: PyTree,
    optimizer: optax.GradientTransformation,
    n_steps: int,
) -> tuple[History, dict[str, Array]]:
    """The history, and for each argument the steps at which it had any gradient."""

    def where_logged(function: Callable[[Array], Array], tree: PyTree) -> PyTree:
        return jax.tree.map(lambda x, mark: function(x) if mark else x, tree, logged)

    def evaluate(point: PyTree) -> tuple[Array, Array]:
        return objective(where_logged(jnp.exp, point))

    def advance(state: _State, _: None) -> tuple[_State, Any]:
        (value, status), slope = jax.value_and_grad(evaluate, has_aux=True)(state.point)
        status = or_not_finite(status, jnp.isfinite(value + optax.tree.sum(slope)))
        ok, here = status == 0, (state.point, state.memory)
        best = select(ok & (value < state.least), here, state.best)
        unit = jnp.where(jnp.isinf(state.least) & (value != 0), abs(value), state.unit)
        slope = jax.tree.map(lambda leaf: leaf / unit, slope)
        scaled = value / unit, slope
        following = optax_step(
            optimizer, lambda x: evaluate(x)[0] / unit, here, scaled, state.length
        )
        point, memory = select(ok, following, best)
        least = jnp.where(ok, jnp.minimum(value, state.least), state.least)
        length = jnp.where(ok, state.length, state.length / 2)
        tried = where_logged(jnp.exp, state.point)
        record = History(jnp.where(ok, value, jnp.nan), tried, status)
        sloped = {name: ravel_pytree(part)[0].any() for name, part in slope.items()}
        return _State(point, memory, best, least, unit, length), (record, sloped)

    point = where_logged(jnp.log, start)
    memory, one = optimizer.init(point), jnp.ones((), jax.tree.leaves(start)[0].dtype)
    first = _State(point, memory, (point, memory), one * jnp.inf, one, one)
    return lax.scan(advance, varying_alike(first), length=n_steps + 1)[1]
