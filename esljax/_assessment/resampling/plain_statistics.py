"""A plain statistic of the data, such as a median, made to look like a fit."""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PyTree

from ..._contract.arrays import tabular
from ..._contract.status import Status, flag, is_traced, worst
from ..._numerics.floats import all_finite, fill, finite_rows
from ..refits import Fit


class Value(eqx.Module):
    status: Int[Array, ""]
    value: PyTree


def giving_status(function: Fit) -> Fit:
    """`function`, which takes `sample_weight`, with a status for any result that has none."""

    def fit(*data: Any, **options: Any) -> Any:
        found = function(*data, **options)
        if hasattr(found, "status"):
            return found
        if not all(map(eqx.is_array_like, jax.tree.leaves(found))):
            raise ValueError(
                f"fit gave a {type(found).__name__}, but must give a model with a status, or "
                "else numbers or arrays."
            )
        # Traced rows have no fit to check them.
        weight = options["sample_weight"]
        known = finite_rows((weight, [rows for rows in data if is_traced(rows)]))
        bad = (~(known & (weight > 0)) & (weight != 0)).any()
        status = worst(
            flag(Status.NOT_FINITE, ~all_finite(found)), flag(Status.BAD_INPUT, bad)
        )
        return Value(status, fill(found, bad, jnp.nan))

    fit.keywords = getattr(function, "keywords", {})  # type: ignore[attr-defined]
    return fit


def on_repeated_rows(statistic: Fit, *data: Any) -> Fit:
    """A fit that ignores its rows, and gives `statistic` the `data` repeated by the weights."""

    def fit(*_: Any, sample_weight: Any) -> Any:
        if is_traced(sample_weight) or np.any(np.asarray(sample_weight) % 1):
            raise ValueError(
                "A statistic with no sample_weight argument is given repeated rows, so it needs "
                'whole weights, method="pairs" or "subsample", and no jit or vmap.'
            )
        rows = np.repeat(np.arange(len(sample_weight)), np.asarray(sample_weight, int))
        found = statistic(*(_taken(values, rows) for values in data))
        # A Series is an array of values, and not a leaf that JAX can hold.
        return jax.tree.map(lambda v: v if eqx.is_array(v) else np.asarray(v), found)

    return fit


def _taken(values: Any, rows: np.ndarray) -> Any:
    if isinstance(values, Mapping):
        return {name: _taken(column, rows) for name, column in values.items()}
    if (table := tabular("X", values)) is not None:
        return table[rows].to_native()
    return values[rows] if isinstance(values, jnp.ndarray) else np.asarray(values)[rows]
