"""What every fitted model shares: checked queries, labels and trainable leaves."""

import abc
import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree, Shaped

from .._numerics.floats import fill, finite_rows, mask_rows
from .._numerics.sharding import partitioned
from .._numerics.sums import with_blocked_gradient
from .._numerics.tiling import map_symbolic_rows
from .arrays import (
    AnyArray,
    Names,
    are_finite_on_host,
    as_numbers,
    cast,
    warn_if_misaligned,
)
from .compiling import call
from .labels import NO_CLASS, Labels
from .programs import Plan, Screen
from .routes import Routes
from .sample import row_arrays
from .status import Result, Status
from .tables.schema import Schema

T = TypeVar("T")


class Model(Result):
    """A fitted model. Subclasses give `n_features`, `output` and any `trainable_fields`."""

    schema: Schema = eqx.field(static=True, default=Schema(), kw_only=True, repr=False)

    # How queries are compiled.
    _plan: ClassVar[Plan] = Plan("m", light=False)
    # What a query reads from its table beside the columns, if a formula names it.
    _from_formula: ClassVar[tuple[str, ...]] = ("offset",)

    @property
    @abc.abstractmethod
    def n_features(self) -> int:
        """The number of columns that the model takes."""

    @abc.abstractmethod
    def output(self, X: Float[Array, "m p"]) -> Float[Array, "m ..."]:
        """Values or class scores, with no checks: rows must be finite, and in the model's dtype."""

    @property
    def trainable_fields(self) -> tuple[str, ...]:
        """The fields that an optimiser may change."""
        return ()

    @property
    def feature_names(self) -> Names:
        """The name of each column, if the model was fitted on a table. A factor has several."""
        return self.schema.feature_names

    @property
    def n_dropped(self) -> int:
        """How many rows `missing="drop"` left out."""
        return self.schema.n_dropped

    @property
    def _schema(self) -> Schema:
        return self.schema

    def __call__(self, x: Any, **per_row: Any) -> Array:
        """The differentiable output for one row: a value, or a score per class."""
        self._require_single()
        row, rest = self.schema.row(x), jax.tree.map(_one_row, per_row)
        return self._evaluate(type(self).output, row, **rest)[0]

    def _rows(self, X: Any) -> AnyArray:
        """Query rows in the model's dtype, with a frame's columns matched by name."""
        rows = self.schema.rows("X", X)
        if (given := rows.shape[1]) != self.n_features:
            raise ValueError(
                f"X has {given} column{'s' * (given != 1)}, but the model was fitted on "
                f"{self.n_features}. (A 1-D X is one column; model(x) takes one row.)"
            )
        floats = (leaf for leaf in jax.tree.leaves(self) if eqx.is_inexact_array(leaf))
        return cast(rows, jax.dtypes.canonicalize_dtype(next(floats).dtype))

    def _without_nan(self, failed: Array) -> Self:
        return fill(self, failed, 1)

    def _evaluate(self, method: Callable[..., T], X: Any, **per_row: Any) -> T:
        """Run `method(model, rows, **per_row)` compiled. Rows that are not finite give NaN."""
        return _query(self, _evaluate, method, X, per_row)

    def _best(self, scores: Callable[..., Array], X: Any) -> Int[Array, "m"]:
        """The index of each row's highest score, or `NO_CLASS` where they are NaN."""
        return _query(self, _best_index, scores, X, {})

    def _query_arguments(self, X: Any, per_row: dict[str, Any]) -> tuple[Any, ...]:
        type(self)._require_single(self)
        rows = type(self)._rows(self, X)
        if per_row := self.schema.arguments(X, per_row, *self._from_formula):
            warn_if_misaligned(X=X, **per_row)
            per_row = row_arrays(per_row, len(rows), rows.dtype)
        return map_schemas(self, Schema.bare), rows, per_row


def is_scalar(X: Any) -> bool:
    """A model of one column predicts a number at a number."""
    return isinstance(X, int | float) or getattr(X, "ndim", None) == 0


def _has_symbolic_rows(X: Any) -> bool:
    is_rows = isinstance(X, jax.core.Tracer) and X.ndim > 0
    return is_rows and jax.export.is_symbolic_dim(X.shape[0])


def _query(model: Model, function: Any, method: Any, X: Any, per_row: Any) -> Any:
    # Methods are taken from the class, since Equinox binds one as slowly as a query runs.
    cls = type(model)
    if is_scalar(X):
        found = _query(model, function, method, as_numbers("X", X).reshape(1), per_row)
        return jax.tree.map(lambda leaf: leaf[0], found)
    if _has_symbolic_rows(X):
        by_row, shared = eqx.partition(per_row, _has_symbolic_rows)

        def on_tile(tile: tuple[Array, Any]) -> Any:
            return _query(
                model, function, method, tile[0], eqx.combine(tile[1], shared)
            )

        return map_symbolic_rows(on_tile, (X, by_row))
    # The checks are most of a light query's program, and little of any other's.
    plan = cls._plan._replace(screen=_screen if cls._plan.light else None)
    arguments = cls._query_arguments(model, X, per_row)
    return call(function, plan, arguments, {"method": method})


def _one_row(value: Any) -> Array:
    return jnp.asarray(value)[None]


def _evaluate(
    model: Model,
    X: Float[Array, "m p"],
    per_row: dict[str, Shaped[Array, "m ..."]],
    *,
    method: Callable[..., Any],
    routes: Routes,
) -> Shaped[Array, "m ..."]:
    if routes is Routes.SCREENED:
        return method(model, X, **per_row)
    guarded = functools.partial(_guarded, method)
    return partitioned(guarded, model, (X, per_row), like_rows_of=X)


def _guarded(method: Callable[..., Any], model: Model, rows: tuple[Array, Any]) -> Any:
    # NaN goes in last: through a product it would reach the other factor's gradient.
    failed, known = model.status >= Status.TOO_FEW_ROWS, finite_rows(rows)
    output = with_blocked_gradient(
        lambda model, rows: method(model, rows[0], **rows[1]),
        model._without_nan(failed),
        jax.tree.map(functools.partial(mask_rows, known), rows),
    )
    return jax.vmap(functools.partial(fill, value=jnp.nan))(output, failed | ~known)


def _best_index(
    model: Model,
    X: Float[Array, "m p"],
    per_row: dict[str, Shaped[Array, "m ..."]],
    *,
    method: Callable[..., Any],
    routes: Routes,
) -> Int[Array, "m"]:
    return best_index(_evaluate(model, X, per_row, method=method, routes=routes))


def _screen(model: Any, X: int, per_row: dict[str, int]) -> Screen:
    """Whether the model holds a fit, and the rows are finite."""
    status, rows = model.status, (X, *per_row.values())

    def is_usable(leaves: list[Any]) -> bool:
        usable = np.asarray(leaves[status]).max() < Status.TOO_FEW_ROWS
        return bool(usable) and are_finite_on_host([leaves[i] for i in rows])

    return is_usable


def best_index(scores: Float[Array, "m K"]) -> Int[Array, "m"]:
    return jnp.where(jnp.isnan(scores).any(axis=1), NO_CLASS, scores.argmax(axis=1))


class Regressor(Model):
    """A model whose output is its prediction."""

    def predict(self, X: Any, **per_row: Any) -> Float[Array, "m *t"]:
        """The fitted value at each row of `X`. A model with an offset also takes `offset=`."""
        return _query(self, _evaluate, type(self).output, X, per_row)


class Classifier(Model):
    """A model whose output is a score for each class."""

    def _contrasts(self, X: Float[Array, "m p"]) -> Float[Array, "m K"]:
        """The scores less any constant per row that would only cost precision."""
        return self.output(X)

    @property
    def _labels(self) -> Labels:
        assert self.schema.labels is not None
        return self.schema.labels

    @property
    def classes(self) -> np.ndarray:
        """The sorted labels."""
        return self._labels.array

    def decision_function(self, X: Any) -> Float[Array, "m *K"]:
        """Scores, (m, K). Two classes give one, (m,), positive toward `classes[1]`."""
        return self._evaluate(_decision_scores, X)

    def predict_index(self, X: Any) -> Int[Array, "m"]:
        """The index in `classes` of the best class; -1 where the scores are NaN."""
        return self._best(type(self)._contrasts, X)

    def predict(self, X: Any) -> AnyArray:
        """The label of the best class; ties go to the lowest."""
        return self._labels.decode(self.predict_index(X))


def _decision_scores(model: Classifier, X: Array, **per_row: Array) -> Array:
    scores = model.output(X, **per_row)
    return scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 else scores


class ProbabilisticClassifier(Classifier):
    """A classifier whose scores are log probabilities, up to a constant per row."""

    def predict_log_proba(self, X: Any) -> Float[Array, "m K"]:
        """Log probabilities, in the order of `classes`."""
        return self._evaluate(_log_probabilities, X)

    def predict_proba(self, X: Any) -> Float[Array, "m K"]:
        """Probabilities, in the order of `classes`."""
        return self._evaluate(_probabilities, X)


def _log_probabilities(model: Classifier, X: Array, **per_row: Array) -> Array:
    return jax.nn.log_softmax(model._contrasts(X, **per_row))


def _probabilities(model: Classifier, X: Array) -> Array:
    return jax.nn.softmax(model._contrasts(X))


def with_schema(result: T, schema: Schema) -> T:
    """Set the labels and column names of the models in `result`, keeping their arrays."""
    return map_schemas(result, lambda _: schema)


def map_schemas(result: T, change: Callable[[Schema], Schema]) -> T:
    if Result not in type(result).__mro__:  # isinstance is slow for an abstract class.
        return result
    changes: dict[str, Any] = {}
    for name, old in vars(result).items():
        if type(old) is Schema:
            if (schema := change(old)) is not old and schema != old:
                changes[name] = schema
        elif (
            Result in type(old).__mro__ and (new := map_schemas(old, change)) is not old
        ):
            changes[name] = new
    if not changes:
        return result
    # Equinox's constructor would take as long as a small fit.
    changed = object.__new__(type(result))
    vars(changed).update(vars(result), **changes)
    return changed


def trainable(model: PyTree) -> PyTree[bool]:
    """The filter for `eqx.partition` that selects parameters, and not diagnostics.

    `model` may be a larger pytree, such as a network with a fitted layer. Floating
    arrays outside fitted models are selected too.

    >>> model = esl.ridge(X, y, alpha=1.0)
    >>> parameters, rest = eqx.partition(model, esl.trainable(model))
    >>> [leaf.shape for leaf in jax.tree.leaves(parameters)]
    [(3,), ()]
    """

    def mark(node: Any) -> Any:
        if not isinstance(node, Result):
            return eqx.is_inexact_array(node)
        parameters = getattr(node, "trainable_fields", ())
        fields, structure = jax.tree.flatten_with_path(
            node, is_leaf=lambda x: x is not node
        )
        marks = [
            trainable(value)
            if key.name in parameters
            else jax.tree.map(lambda _: False, value)
            for (key,), value in fields
        ]
        return jax.tree.unflatten(structure, marks)

    return jax.tree.map(mark, model, is_leaf=lambda node: isinstance(node, Result))
