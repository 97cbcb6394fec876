"""From what users hold (lists, frames, arrays of any type) to floating arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import narwhals.stable.v2 as nw
import numpy as np

from .status import is_traced, warn

AnyArray = np.ndarray | jax.Array
Names = tuple[str, ...] | None

# Rounding a column by more than this share of its range visibly changes a fit.
_VISIBLE_ROUNDING = 3e-4


def _tabular(values: Any) -> nw.DataFrame | nw.Series | None:
    if isinstance(values, AnyArray | list | tuple | int | float):
        return None
    table = nw.from_native(values, pass_through=True, allow_series=True)
    return table if isinstance(table, nw.DataFrame | nw.Series) else None


def column_names(values: Any) -> Names:
    """The names of a data frame's columns, and None for anything else."""
    table = _tabular(values)
    return tuple(map(str, table.columns)) if isinstance(table, nw.DataFrame) else None


def as_array(name: str, values: Any) -> AnyArray:
    """An array of any type. Nulls become NaN, or None among text."""
    table = _tabular(values)
    if isinstance(table, nw.Series) and table.null_count():
        return _with_none(np.array(table.to_list(), object), table.is_null().to_numpy())
    if table is not None:
        return table.to_numpy()
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        return _with_none(values.data.astype(object), values.mask)
    if isinstance(values, jax.Array):
        return values
    if is_traced(values):
        return jnp.asarray(values)
    try:
        return np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name} is not rectangular: {error}") from None


def _with_none(objects: np.ndarray, missing: Any) -> np.ndarray:
    objects[missing] = None
    return objects


def as_numbers(name: str, values: Any, select: Names = None) -> AnyArray:
    """A real array. A frame gives the columns named in `select`, or all of them."""
    table = _tabular(values)
    if isinstance(table, nw.DataFrame):
        return _frame_numbers(name, table, select)
    array = as_array(name, values)
    if array.dtype == object:
        try:
            return array.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{name} must be a dense array of numbers, but it is a "
                f"{type(values).__name__} that holds something else: {error}"
            ) from None
    kinds = jnp.floating, jnp.integer, jnp.bool_
    if array.dtype.kind == "m" or not any(
        jnp.issubdtype(array.dtype, k) for k in kinds
    ):
        raise ValueError(f"{name} must hold real numbers, not {array.dtype}.")
    return array


def _frame_numbers(name: str, frame: nw.DataFrame, select: Names) -> np.ndarray:
    columns = {str(column.name): column for column in frame.iter_columns()}
    if missing := [label for label in select or () if label not in columns]:
        raise ValueError(
            f"{name} lacks columns that the model was fitted on: {missing}."
        )
    chosen = [columns[label] for label in select or columns]
    for column in chosen:
        if not (column.dtype.is_numeric() or column.dtype == nw.Boolean):
            raise ValueError(
                f"Column {column.name!r} of {name} holds {column.dtype}, not numbers. "
                "Encode it, or drop it."
            )
    floats = {column.dtype for column in chosen if column.dtype.is_float()}
    numbers = np.empty(
        (len(frame), len(chosen)), np.float32 if floats == {nw.Float32()} else float
    )
    for j, column in enumerate(chosen):
        numbers[:, j] = column.cast(nw.Float64).to_numpy()
    return numbers


def as_matrix(name: str, values: Any, select: Names = None) -> AnyArray:
    """A real (n, p) array; a 1-D one is a single column."""
    array = as_numbers(name, values, select)
    if array.ndim not in (1, 2):
        raise ValueError(
            f"{name} must have shape (n, p) or (n,), not {array.shape}. "
            "For a batch, use jax.vmap or esljax.batched."
        )
    return array[:, None] if array.ndim == 1 else array


def working_dtype(array: AnyArray) -> np.dtype:
    """The floating type of `array`, at least float32; JAX's default for integers."""
    if not jnp.issubdtype(array.dtype, jnp.floating) or array.dtype.itemsize >= 8:
        return jax.dtypes.canonicalize_dtype(np.float64)
    return np.dtype(np.float32)


def cast(array: AnyArray, dtype: np.dtype) -> AnyArray:
    """Convert on the host where possible: JAX would wrap 64-bit integers first."""
    if array.dtype == dtype:
        return array
    with np.errstate(over="ignore"):
        return array.astype(dtype)


def warn_if_collapsed(
    name: str,
    array: AnyArray,
    dtype: np.dtype,
    live: AnyArray | None,
    names: Names = None,
) -> None:
    """Warn where float32 cannot hold a column's values apart, or hold them at all."""
    lossless = array.dtype == dtype or array.dtype.itemsize < dtype.itemsize
    if lossless or dtype != np.float32 or is_traced(array, live):
        return
    values = np.asarray(array).reshape(len(array), -1)
    values = values if live is None else values[np.asarray(live)]
    if not values.size:
        return
    low = np.fmin.reduce(values).astype(np.float64)
    high = np.fmax.reduce(values).astype(np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        size, visible = np.maximum(-low, high), _VISIBLE_ROUNDING * (high - low)
        limits = np.finfo(np.float32)
        at_risk = (
            (limits.eps * size > visible) | (size > limits.max) | (size < limits.tiny)
        )
        for j in np.flatnonzero(at_risk & (visible > 0)):
            column = values[:, j].astype(np.float64)
            rounding = np.fmax.reduce(np.abs(column.astype(np.float32) - column))
            if rounding > visible[j] or size[j] < limits.tiny:
                where = f"Column {names[j]!r}" if names else f"Column {j}"
                warn(
                    f"{where} of {name} spans {low[j]:.10g} to {high[j]:.10g}, which "
                    "float32 cannot resolve. Centre or rescale it first, or enable x64 "
                    "(JAX_ENABLE_X64=1) and pass float64."
                )
                return


def require(name: str, values: Any, valid: Any, rule: str, names: Names = None) -> None:
    """Raise a `ValueError` that gives the first place where `valid` is false."""
    if np.all(valid):
        return
    values, place = (
        np.asarray(values),
        tuple(np.argwhere(~np.asarray(valid))[0].tolist()),
    )
    entry = f"{name}[{', '.join(map(str, place))}]" if place else name
    where = f" (row {place[0]}, column {names[place[1]]!r})" if names else ""
    if not names and len(place) == 2:
        where = f" (row {place[0]}, column {place[1]})"
    value = values[place]
    shown = "NaN" if value != value else value
    raise ValueError(f"{name} must be {rule}, but {entry}{where} is {shown}.")
