"""Steps and a fit as one fit, so that every refit learns the steps anew (ESL 7.10.2)."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..._contract.arrays import Names
from ..._contract.compiling import program
from ..._contract.forwarding import QUERIES, Forwarding
from ..._contract.model import is_scalar
from ..._contract.path import IterativePath, Path
from ..._contract.sample import unlabelled_sample
from ..._contract.status import Result, Status, check, is_traced, worst
from ..._contract.table_calls import takes_formula
from ..._contract.tables.schema import Schema, described, schema_of
from ..._numerics.floats import with_live_stand_in
from ..._numerics.sharding import partitioned
from .step import Step


class PipelineModel(Result, Forwarding, kind="pipeline"):
    """The fitted `steps`, and the `model` fitted on their features.

    It has the model's methods, for rows as the first step takes them. Attributes such as
    `coef` are the model's, and so refer to the features.
    """

    steps: tuple[Any, ...]
    model: Any

    trainable_fields = ("steps", "model")
    _attributes = (*IterativePath._attributes, "alpha", "alphas")

    @property
    def _inner(self) -> Any:
        return self.model

    @property
    def feature_names(self) -> Names:
        return self._schema.feature_names

    @property
    def _schema(self) -> Schema:
        return schema_of((*self.steps, self.model)[0])

    @property
    def n_dropped(self) -> int:
        return self._schema.n_dropped

    @property
    def n_features(self) -> int:
        return (*self.steps, self.model)[0].n_features

    def features(self, X: Any) -> Float[Array, "m q"]:
        """What the steps make of each row of `X`."""
        self._require_single()
        for step in self.steps:
            X = step.transform(X)
        return X

    def _query(self, name: str, X: Any, *args: Any, **kwargs: Any) -> Any:
        X = self._schema.row(X) if name == "__call__" else X
        wanted = (
            ("offset", "strata") if name in ("survival", "concordance") else ("offset",)
        )
        read = self._schema.arguments(X, kwargs, *wanted)
        if name == "__call__":
            kwargs |= {k: np.asarray(v)[0] for k, v in read.items() if k not in kwargs}
            return super()._query(name, self.features(X)[0], *args, **kwargs)
        if not is_scalar(X):
            return super()._query(name, self.features(X), *args, **read)
        found = super()._query(name, self.features(X)[None], *args, **kwargs)
        return found[:, 0] if isinstance(self.model, Path) else found[0]

    def _advice(self, status: Status) -> str:
        for part in (*self.steps, self.model):
            if isinstance(part, Result) and (part.status == status.value).any():
                return part._advice(status)
        return super()._advice(status)


class PipelinePath(Path, kind="pipeline_path"):
    """A path of pipelines. `outline` is the last fit's path, less its models."""

    outline: Any

    @property
    def _whole(self) -> PipelineModel:
        """The steps, which all the models share, before the whole path."""
        first = (slice(None),) * self.status.ndim + (0,)
        steps = jax.tree.map(lambda leaf: leaf[first], self.models.steps)
        path = dataclasses.replace(self.outline, models=self.models.model)
        return PipelineModel(self.status, steps, path)

    def _query(self, name: str, X: Any, *args: Any, **kwargs: Any) -> Any:
        return self._whole._query(name, X, *args, **kwargs)

    def at(self, alpha: Any) -> PipelineModel:
        """The pipeline at any penalty, where the path has such a method."""
        whole = self._whole
        return _assemble(whole.steps, whole.model.at(alpha))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("models", "outline", "status"):
            raise AttributeError(name)
        if name in (*QUERIES, *self._attributes):
            return super().__getattr__(name)
        return getattr(self._whole if name == "features" else self._whole.model, name)


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """A fit. Keywords other than `sample_weight` go to the last fit alone."""

    steps: tuple[Callable[..., Any], ...]
    fit: Callable[..., Any]

    @takes_formula
    def __call__(
        self, X: Any, y: Any = None, *, sample_weight: Any = None, **options: Any
    ) -> Any:
        sample = unlabelled_sample(X, sample_weight).beside("y", y)
        fitted: list[Any] = []
        schema = sample.schema
        X = X if schema.encoding is None else sample.X
        for learn in self.steps:
            with described(X, schema):
                step = learn(X, sample_weight=sample_weight)
            if not hasattr(step, "transform"):
                raise ValueError(
                    f"Step {len(fitted)} gave a {type(step).__name__}, which has no "
                    "transform. Only the last function of a pipeline may be a fit."
                )
            status = _status(step)
            if not is_traced(status) and status >= Status.TOO_FEW_ROWS.value:
                check(step)
            X = X if fitted else sample.X
            X = step.transform(X if sample.weight is None else _live(X, sample.weight))
            fitted.append(step)
            named = schema.feature_names is not None and isinstance(step, Step)
            outputs = step._outputs if named else Schema()
            schema = dataclasses.replace(outputs, n_dropped=schema.n_dropped)
        data = (X,) if y is None else (X, y)
        with described(X, schema):
            model = self.fit(*data, sample_weight=sample_weight, **options)
        return _assemble(tuple(fitted), model)


def pipeline(
    *steps: Callable[..., Any], fit: Callable[..., Any] | None = None
) -> Pipeline:
    """Join steps and a fit into one fit, `(X, y, *, sample_weight, ...) -> model`.

    A step is `step(X, *, sample_weight)`, and gives something with a `transform`. The fit
    is `fit=`, or else the last argument. Cross-validation then learns the steps inside
    each fold, as it must (ESL 7.10.2). Fix a step's settings with `functools.partial`;
    other keywords of the joined fit go to the last one. The model is differentiable in
    whatever its parts are.

    >>> cubic = esl.pipeline(functools.partial(esl.polynomial_features, degree=3), esl.ridge)
    >>> model = cubic(X, y, alpha=0.1)
    >>> model.coef.shape, model.predict(X).shape
    ((19,), (100,))
    """
    parts = steps if fit is None else (*steps, fit)
    if not parts:
        raise ValueError("pipeline needs a fit, after any steps.")
    for part in parts:
        if not callable(part) or hasattr(part, "status"):
            raise ValueError(
                "pipeline takes functions, such as esljax.standardize and esljax.ridge, "
                f"not a {type(part).__name__}. Fix their settings with functools.partial."
            )
    return Pipeline(parts[:-1], parts[-1])


class LastFit(NamedTuple):
    """The model that owns the coefficients, and the map from rows to its columns."""

    model: Any
    features: Callable[[Any], Any]


def last_fit(model: Any) -> LastFit:
    """Inside any pipelines, searches and paths. That of a path is a batch of its steps."""
    steps: list[Any] = []
    while isinstance(model, Forwarding) and model._inner is not None:
        steps += model.steps if isinstance(model, PipelineModel) else ()
        model = model._inner
    return LastFit(
        model, lambda X: functools.reduce(lambda Z, s: s.transform(Z), steps, X)
    )


@program("n")
def _live(X: Float[Array, "n p"], weight: Float[Array, "n"]) -> Float[Array, "n p"]:
    """Rows of no weight could overflow in a basis, so a live one stands in for them."""
    return partitioned(with_live_stand_in, X, weight, like_rows_of=X)


def _status(part: Any) -> Any:
    return getattr(part, "status", Status.OK.value)


@program()
def _overall(of_steps: tuple[Array, ...], of_model: Array) -> Array:
    """The worst status, except that a failed step is the cause of whatever follows it."""
    status = of_model
    for earlier in map(worst, reversed(of_steps)):
        failed = earlier >= Status.TOO_FEW_ROWS
        status = jnp.where(failed, earlier, jnp.maximum(earlier, status))
    return status.astype(jnp.int32)


def _assemble(steps: tuple[Any, ...], model: Any) -> Any:
    of_steps = tuple(map(_status, steps))
    status = _overall(of_steps, _status(model))
    if not isinstance(model, Path):
        return PipelineModel(status, steps, model)
    each = jax.tree.map(
        lambda leaf: jnp.broadcast_to(leaf, (len(model), *jnp.shape(leaf))), steps
    )
    models = PipelineModel(_overall(of_steps, model.models.status), each, model.models)
    return PipelinePath(status, models, dataclasses.replace(model, models=None))
