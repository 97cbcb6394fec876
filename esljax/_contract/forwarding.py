"""Results that stand in for a model that they hold."""

import abc
import functools
from typing import Any, ClassVar

import equinox as eqx
from jaxtyping import Array

from .status import Result
from .tables.schema import Schema, schema_of

# The methods of a model that take rows.
QUERIES = """
    predict predict_index predict_proba predict_log_proba decision_function transform
    linear_predictor std_error partial_effects equivalent_kernel density log_density survival
    concordance
""".split()  # noqa: SIM905


class Forwarding(eqx.Module):
    """It has those `QUERIES` and `_attributes` that `_inner` has.

    They are looked up late, so that `hasattr` tells a classifier from a regression.
    """

    _attributes: ClassVar[tuple[str, ...]] = (
        "classes",
        "coef",
        "intercept",
        "family",
        "feature_names",
        "n_dropped",
        "to_frame",
    )

    @property
    @abc.abstractmethod
    def _inner(self) -> Any:
        """The model."""

    @property
    def _schema(self) -> Schema:
        return schema_of(self._inner)

    def __dir__(self) -> list[str]:
        forwarded = {*QUERIES, *self._attributes} & {*dir(self._inner)}
        return sorted({*super().__dir__(), *forwarded})

    def _query(self, name: str, X: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._inner, name)(X, *args, **kwargs)

    def __call__(self, x: Any, **per_row: Any) -> Array:
        """The differentiable output for one row."""
        return self._query("__call__", x, **per_row)

    def __getattr__(self, name: str) -> Any:
        if name not in (*QUERIES, *self._attributes):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")
        if self._inner is None:
            raise AttributeError(f"{name} needs a model, but refit=False left none.")
        found = getattr(self._inner, name)
        is_query = name in QUERIES and callable(found)
        return functools.partial(self._query, name) if is_query else found


class Selected(Result, Forwarding):
    """It has the methods of the `model` that it selected, so a search can itself be assessed."""

    model: Any

    trainable_fields = ("model",)
    _attributes = (*Forwarding._attributes, "n_features")

    @property
    def _inner(self) -> Any:
        return self.model
