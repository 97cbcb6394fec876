"""Whether the parts of a result fit each other, by the shapes in its annotations."""

import contextlib
import dataclasses
import typing
from types import UnionType
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, Shaped, jaxtyped

from .._contract.kinds import KINDS
from .._contract.model import Classifier, Model
from .._contract.path import Path
from .._contract.status import Result, Status
from .._contract.tables.schema import Schema
from .._methods.bases.splines import SplineBasis
from .._methods.inference.table import Summary
from .._methods.linear.lars import LarsPath

# Annotations that are written for readers, in the form that can be checked.
_CHECKABLE: dict[tuple[type, str], Any] = {
    (LarsPath, "alphas"): Float[Array, "steps *t"],
    (SplineBasis, "breaks"): Float[Array, "breaks p"],
    (Summary, "covariance"): Float[Array, "... coefficients coefficients"],
}


def require_consistent(value: Any, place: str) -> None:
    """Raise a `ValueError` that names the first part of `value` that does not fit."""
    if isinstance(value, Schema):
        _require_fields(value, {}, place)
        if not all(isinstance(name, str) for name in value.feature_names or ()):
            raise ValueError(f"{place} has column names that are not text.")
    if not isinstance(value, Result):
        return
    status = value.status
    if not eqx.is_array(status) or not np.isin(status, list(Status)).all():
        raise ValueError(f"{place}.status does not hold codes of esljax.Status.")
    for path, leaf in jax.tree.leaves_with_path(value):
        if eqx.is_array(leaf) and leaf.shape[: status.ndim] != status.shape:
            raise ValueError(
                f"{place}{jax.tree_util.keystr(path)} has shape {leaf.shape}, which "
                f"does not fit a batch of shape {status.shape}."
            )
    if type(value) not in KINDS.values():
        return  # A user's annotations need not follow the library's conventions.
    member = {
        field.name: jax.ShapeDtypeStruct(array.shape[status.ndim :], array.dtype)
        for field in dataclasses.fields(value)
        if eqx.is_array(array := getattr(value, field.name))
    }

    def check(arrays: dict[str, Array]) -> None:
        with jaxtyped("context"):
            _require_fields(value, arrays, place)
            _require_sizes(value, place)

    # Tracers stand for one member of the batch, and cost no memory.
    jax.eval_shape(check, member)


def _require_fields(value: Any, arrays: dict[str, Array], place: str) -> None:
    parameters = getattr(value, "trainable_fields", ())
    for field in dataclasses.fields(value):
        part = arrays.get(field.name, getattr(value, field.name))
        annotation = _CHECKABLE.get((type(value), field.name), field.type)
        # One number, such as a penalty, may serve every response.
        shared = getattr(part, "shape", None) == () and field.name not in parameters
        with jaxtyped("context") if shared else contextlib.nullcontext():
            matches = _matches(part, annotation)
        if not matches:
            found = type(part).__name__
            if field.name in arrays:
                found = f"{part.dtype} of shape {getattr(value, field.name).shape}"
            raise ValueError(
                f"{place}.{field.name} is {found}, which does not fit the rest of this "
                f"{type(value).__name__}."
            )


def _matches(part: Any, annotation: Any) -> bool:
    origin = typing.get_origin(annotation)
    if origin in (UnionType, typing.Union):
        return any(_matches(part, option) for option in typing.get_args(annotation))
    return annotation is Any or isinstance(part, origin or annotation)


def _require_sizes(result: Any, place: str) -> None:
    """Set the axes that the arrays have bound against the names, labels and members."""
    fitting = {}
    if isinstance(result, Model):
        p, names = result.n_features, result.feature_names
        fitting["column names"] = names is None or len(names) == p
        fitting["columns"] = _absent_or("*p", p)
    if isinstance(result, Classifier):
        K = len(result.schema.labels.values) if result.schema.labels else 0
        axes = ("*K", "*t")
        fitting["labels"] = (
            K >= 2
            and vars(result).get("n_classes", K) == K
            and _binds("K", K)
            and all(_binds(axis, K) or K == 2 and _binds(axis) for axis in axes)
        )
    if isinstance(result, Path) and result.models is not None:
        steps = np.shape(getattr(result.models, "status", 0))[result.status.ndim :]
        fitting["steps"] = _binds("steps", *steps)
    for what, fits in fitting.items():
        if not fits:
            raise ValueError(f"the {what} of {place} do not fit its arrays.")


def _binds(axes: str, *shape: int) -> bool:
    return _matches(np.broadcast_to(False, shape), Shaped[np.ndarray, axes])


def _absent_or(axes: str, size: int) -> bool:
    return _binds(axes) or _binds(axes, size)
