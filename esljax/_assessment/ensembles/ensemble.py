"""Models that average other models."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..._contract.labels import NO_CLASS
from ..._contract.model import Model, ProbabilisticClassifier, Regressor
from ..._numerics.floats import mask_rows
from ..._numerics.gaussians import log_weights
from ..losses import has_probabilities, is_classifier, labels_of, log_probabilities
from ..refits import Refits


class Ensemble(Model):
    """Members whose status is not OK have no part in the average."""

    models: Any
    member_status: Int[Array, "members"]
    n_columns: int = eqx.field(static=True)
    n_classes: int | None = eqx.field(static=True)

    trainable_fields = ("models",)

    @property
    def n_features(self) -> int:
        return self.n_columns

    @property
    def n_failed(self) -> Int[Array, ""]:
        return jnp.count_nonzero(self.member_status, axis=-1)

    @abc.abstractmethod
    def _average(
        self, X: Float[Array, "m p"], **per_row: Array
    ) -> Float[Array, "m ..."]:
        """The mean of the members' values or class probabilities."""


class EnsembleRegressor(Ensemble, Regressor):
    def output(self, X: Float[Array, "m p"], **per_row: Array) -> Float[Array, "m *t"]:
        return self._average(X, **per_row)


class EnsembleClassifier(Ensemble, ProbabilisticClassifier):
    """A member without probabilities gives all of its share to the class it predicts."""

    def output(self, X: Float[Array, "m p"]) -> Float[Array, "m K"]:
        return log_weights(self._average(X))


def description(refits: Refits, member: Any) -> dict[str, Any]:
    """The static fields of an ensemble of models like `member`."""
    return {
        "n_columns": refits.sample.n_columns,
        "n_classes": len(member.classes) if is_classifier(member) else None,
        "schema": refits.sample.schema.with_labels(labels_of(member)),
    }


def contribution(
    member: Any, X: Array, n_classes: int | None, **per_row: Array
) -> Array:
    """What is averaged: values, class probabilities or a vote."""
    if n_classes is None:
        return member.predict(X, **per_row)
    if has_probabilities(member):
        return jnp.exp(log_probabilities(member, X))
    return votes(member.predict_index(X), n_classes, X.dtype)


def votes(codes: Int[Array, "m"], n_classes: int, dtype: Any) -> Float[Array, "m K"]:
    return mask_rows(
        codes != NO_CLASS, jax.nn.one_hot(codes, n_classes, dtype=dtype), jnp.nan
    )
