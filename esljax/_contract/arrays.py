"""From what users hold (lists, frames, arrays of any type) to floating arrays."""

import copy
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import narwhals.stable.v2 as nw
import numpy as np
from narwhals.dependencies import is_into_dataframe, is_into_series

from .._numerics.aligned import needs_copy, readable
from .printing import first_few
from .status import is_traced, warn

AnyArray = np.ndarray | jax.Array
Names = tuple[str, ...] | None

_NOT_TABLES = np.ndarray | list | tuple | int | float | None | jax.Array
_WORKING_DTYPES = np.dtype(np.float64), np.dtype(np.float32)
_WITHOUT_INDEX = frozenset([np.ndarray, type(None)])
_EXACT_IN_FLOAT32 = (nw.Float32, nw.Boolean, nw.Int8, nw.Int16, nw.UInt8, nw.UInt16)
_SHORT_PRODUCT = 2**12


def tabular(name: str, values: Any) -> nw.DataFrame | nw.Series | None:
    if isinstance(values, _NOT_TABLES):
        return None
    try:
        table = nw.from_native(values, pass_through=True, allow_series=True)
    except nw.exceptions.DuplicateError:
        require_distinct(name, getattr(values, "column_names", values.columns))
        raise
    if isinstance(table, nw.LazyFrame):
        raise ValueError(f"{name} is a lazy frame. Collect it first.")
    if isinstance(table, nw.DataFrame | nw.Series):
        return table
    # NumPy would take an Arrow record batch too, but without its names.
    is_batch = hasattr(values, "column_names") and hasattr(values, "__arrow_c_stream__")
    return nw.from_arrow(values, backend="pyarrow") if is_batch else None


def require_distinct(name: str, labels: Iterable[Any]) -> None:
    if twice := [label for label, n in Counter(map(str, labels)).items() if n > 1]:
        raise ValueError(
            f"{name} has duplicate names: {first_few(twice)}. Rename them, or drop the copies."
        ) from None


def _require_present(name: str, wanted: Iterable[Any], found: Mapping) -> None:
    if missing := [label for label in wanted if label not in found]:
        raise ValueError(
            f"{name} is matched by name, and lacks {first_few(missing)}. It has "
            f"{first_few(list(found))}. To go by position, pass an array."
        )


def _own_name(series: nw.Series) -> Names:
    return None if series.name in (None, "") else (str(series.name),)


def column_names(values: Any) -> Names:
    """The names of a data frame's columns, or of a Series; None for anything else."""
    if (table := tabular("X", values)) is None:
        return None
    if isinstance(table, nw.Series):
        return _own_name(table)
    return tuple(map(str, table.columns))


def index_labels(name: str, values: Any) -> list[Any] | None:
    """The index of a pandas Series, and None for anything else."""
    table = tabular(name, values)
    index = nw.maybe_get_index(table) if isinstance(table, nw.Series) else None
    return None if index is None else index.tolist()


def row_index(values: Any) -> Any:
    """The index of a pandas frame or Series, and None for anything else."""
    table = tabular("X", values)
    return None if table is None else nw.maybe_get_index(table)


def warn_if_misaligned(**arguments: Any) -> None:
    """pandas would match these rows by index, and a fit matches them by position."""
    if _WITHOUT_INDEX.issuperset(map(type, arguments.values())):
        return
    indexed = [
        (name, index)
        for name, values in arguments.items()
        if (index := row_index(values)) is not None
    ]
    for (first, expected), (name, index) in itertools.pairwise(indexed):
        if len(index) == len(expected) and not index.equals(expected):
            warn(
                f"The index of {name} differs from that of {first}, and rows are matched "
                f"by position. To match them by index, pass {name}.loc[{first}.index]. "
                f"If the order is right, pass {name}.to_numpy()."
            )
            return


def category_order(values: Any) -> list[Any] | None:
    """The levels of an ordered categorical, and None for anything else."""
    table = tabular("y", values)
    if not isinstance(table, nw.Series):
        ordered = table is None and getattr(values, "ordered", False)
        return list(values.categories) if ordered else None
    in_arrow = hasattr(getattr(values, "dtype", 0), "pyarrow_dtype")
    if table.dtype == nw.Categorical and in_arrow:
        # pandas has no `.cat` for an Arrow dictionary.
        return category_order(table.to_frame().to_arrow().column(0))
    ordered = nw.is_ordered_categorical(table)
    return table.cat.get_categories().to_list() if ordered else None


def take_labels(values: Any, rows: np.ndarray) -> Any:
    """These entries, with no index. An ordered categorical stays one."""
    if category_order(values) is None:
        return np.asarray(as_array("y", values))[rows]
    if not isinstance(series := tabular("y", values), nw.Series):
        return values[rows]
    if hasattr(getattr(values, "dtype", 0), "pyarrow_dtype"):
        return series[rows].to_frame().to_arrow().column(0)
    taken = series[rows].to_native()
    return getattr(taken, "array", taken)


def category_ranks(values: Any) -> np.ndarray | None:
    """Each entry's place among the levels of an ordered categorical. A null's is NaN."""
    if (levels := category_order(values)) is None:
        return None
    table, ranks = tabular("y", values), {level: i for i, level in enumerate(levels)}
    entries = table.to_list() if isinstance(table, nw.Series) else values
    return np.array([ranks.get(entry, np.nan) for entry in entries])


def by_label(name: str, values: Any, labels: Sequence[Any] | None) -> Any:
    """A dict's or a pandas Series' entries in the order of `labels`; else `values`."""
    is_dict = isinstance(values, Mapping)
    keys = list(values) if is_dict else index_labels(name, values)
    if keys is None or labels is None:
        return values
    require_distinct(name, keys)
    found = dict(zip(keys, values.values() if is_dict else values, strict=True))
    if all(isinstance(label, str) for label in labels):
        # Column names are kept as text, whatever they were.
        found = {str(key): entry for key, entry in found.items()}
    has_default_index = not is_dict and keys == list(range(len(keys)))
    if has_default_index and not found.keys() & set(labels):
        return values
    _require_present(name, labels, found)
    return [found[label] for label in labels]


def as_array(name: str, values: Any) -> AnyArray:
    """An array of any type. Nulls become NaN, or None among text."""
    if type(values) is np.ndarray:
        return _plain(values)
    table = tabular(name, values)
    if isinstance(table, nw.Series):
        # NumPy's dates have no time zone.
        as_objects = table.null_count() or getattr(table.dtype, "time_zone", None)
        return _objects(table) if as_objects else _plain(table.to_numpy())
    if table is not None:
        if table.shape[1] == 1:
            return as_array(name, table[:, 0])[:, None]
        return _plain(table.to_numpy())
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        return _with_none(values.data.astype(object), values.mask)
    if isinstance(values, jax.Array):
        return values
    if is_traced(values):
        return jnp.asarray(values)
    try:
        array = _plain(np.asarray(without_masks(values)))
    except ValueError as error:
        raise ValueError(f"{name} is not rectangular: {error}") from None
    if isinstance(values, list | tuple) and array.dtype.kind == "U":
        # NumPy would spell a NaN among text as "nan".
        objects = np.array(values, object)
        return objects if (objects != objects).any() else array
    return array


def _plain(array: np.ndarray) -> np.ndarray:
    """In this machine's byte order, which JAX needs, and with variable text as objects."""
    if array.dtype.kind == "T":
        return array.astype(object)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def without_masks(values: Any) -> Any:
    """Nested lists with None for each masked entry. NumPy would read what is under it."""
    if np.ma.isMaskedArray(values):
        return values.tolist()
    if not isinstance(values, list | tuple):
        return values
    nested = (np.ma.MaskedArray, list, tuple)
    if not any(issubclass(kind, nested) for kind in set(map(type, values))):
        return values
    return list(map(without_masks, values))


def _objects(series: nw.Series) -> np.ndarray:
    objects = np.fromiter(series.to_list(), object, len(series))
    return _with_none(objects, series.is_null().to_numpy())


def _with_none(objects: np.ndarray, missing: Any) -> np.ndarray:
    objects[missing] = None
    return objects


def as_numbers(name: str, values: Any, select: Names = None) -> AnyArray:
    """A real array. A frame gives the columns named in `select`, or all of them."""
    if type(values) is np.ndarray and values.dtype in _WORKING_DTYPES:
        return values
    table = tabular(name, values)
    if isinstance(table, nw.DataFrame):
        return _frame_numbers(name, table, select)
    if table is not None:
        if select and (own := _own_name(table)):
            _require_present(name, select, dict.fromkeys(own))
        return column_numbers(name, table)
    array = as_array(name, values)
    if array.dtype == object:
        return _object_numbers(name, np.asarray(array))
    kinds = jnp.floating, jnp.integer, jnp.bool_
    is_real = any(jnp.issubdtype(array.dtype, kind) for kind in kinds)
    if not is_real or array.dtype.kind == "m":
        raise ValueError(f"{name} must hold real numbers, not {array.dtype}.")
    return array


def _object_numbers(name: str, objects: np.ndarray) -> np.ndarray:
    # NumPy would read the text "1" as a number.
    kinds = set(map(type, objects.flat))
    if any(issubclass(kind, str | bytes) for kind in kinds):
        text = next(entry for entry in objects.flat if isinstance(entry, str | bytes))
        raise ValueError(f"{name} must hold real numbers, not text such as {text!r}.")
    if kinds & {np.datetime64, np.timedelta64}:
        # It would read NaT, which alone with NaN differs from itself, as -9e18.
        objects = _with_none(objects.copy(), objects != objects)
    try:
        return objects.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} must be a dense array of numbers, but it holds something else: "
            f"{error}"
        ) from None


def column_numbers(name: str, column: nw.Series) -> np.ndarray:
    """A column in its own type, or in floats if it has nulls or NumPy lacks the type."""
    dtype = column.dtype
    where = f"Column {own[0]!r} of {name}" if (own := _own_name(column)) else name
    if dtype in (nw.Object, nw.Unknown):
        return _object_numbers(where, _objects(column))
    if not (dtype.is_numeric() or dtype == nw.Boolean):
        example = "".join(
            f", such as {v!r}" for v in column.drop_nulls().head(1).to_list()
        )
        raise ValueError(
            f"{where} holds {dtype}{example}, not numbers. Encode it, or drop it."
        )
    in_numpy = dtype not in (nw.Decimal, nw.Int128, nw.UInt128)
    if in_numpy and (array := column.to_numpy()).dtype != object:
        return _plain(array)
    return column.cast(nw.Float64).to_numpy()


def is_single_precision(dtypes: set[Any]) -> bool:
    """Whether columns of these types are fitted in float32."""
    return nw.Float32() in dtypes and all(d in _EXACT_IN_FLOAT32 for d in dtypes)


def _frame_numbers(name: str, frame: nw.DataFrame, select: Names) -> np.ndarray:
    require_distinct(name, frame.columns)
    names = map(str, frame.columns)
    columns: dict[str, Any] = dict(zip(names, frame.iter_columns(), strict=True))
    _require_present(name, select or (), columns)
    chosen = [columns[label] for label in select or columns]
    single = is_single_precision({column.dtype for column in chosen})
    numbers = np.empty((len(chosen), len(frame)), np.float32 if single else float)
    for j, column in enumerate(chosen):
        numbers[j] = column_numbers(name, column)
    return numbers.T


def as_row(x: Any, names: Names) -> AnyArray:
    """One row, (1, p). A dict, or a row of a pandas frame, is matched by name."""
    row = as_numbers("x", by_label("x", x, names))
    if row.ndim > 1:
        raise ValueError(
            f"model(x) takes one row, but x has shape {row.shape}. For many rows "
            "use model.predict, or jax.vmap(model)."
        )
    return row.reshape(1, -1)


def as_matrix(name: str, values: Any, select: Names = None) -> AnyArray:
    """A real (n, p) array; a 1-D one is a single column."""
    array = as_numbers(name, values, select)
    if array.ndim not in (1, 2):
        remedy = "For a batch, use jax.vmap or esljax.batched."
        raise ValueError(
            f"{name} must have shape (n, p) or (n,), not {array.shape}. "
            + (remedy if array.ndim else "Put a single number in a list.")
        )
    return array[:, None] if array.ndim == 1 else array


def working_dtype(array: AnyArray) -> np.dtype:
    """The floating type of `array`, at least float32; JAX's default for integers."""
    if array.dtype.itemsize >= 8 or not jnp.issubdtype(array.dtype, jnp.floating):
        return jax.dtypes.canonicalize_dtype(np.float64)
    return np.dtype(np.float32)


def is_whole(array: AnyArray) -> bool:
    """Whether these are booleans, or integers that JAX can hold without wrapping."""
    if array.dtype.kind not in "iu" or isinstance(array, jax.Array) or not array.size:
        return array.dtype.kind in "biu"
    limits = np.iinfo(jax.dtypes.canonicalize_dtype(array.dtype))
    return bool(limits.min <= array.min() and array.max() <= limits.max)


def cast(array: AnyArray, dtype: np.dtype) -> AnyArray:
    """Convert on the host where possible: JAX would wrap 64-bit integers first."""
    if array.dtype == dtype:
        return array
    if needs_copy(array, dtype):
        return readable(array, dtype)
    with np.errstate(over="ignore"):
        return array.astype(dtype)


def are_finite_on_host(arrays: Iterable[AnyArray]) -> bool:
    for values in map(np.asarray, arrays):
        # A sum of squares takes half the time, while it is too short for BLAS to start threads.
        sure = values.size <= _SHORT_PRODUCT and math.isfinite(np.vdot(values, values))
        if not (sure or np.isfinite(values).all()):
            return False
    return True


def on_device(array: AnyArray) -> jax.Array:
    """`jnp.asarray`, without the program that it compiles for each shape."""
    return array if isinstance(array, jax.Array) else jax.device_put(readable(array))


def unshared(values: Any) -> Any:
    """For a user's function that is called many times, whose `y -= 1` would change the next call's.

    A JAX array cannot be changed, and so needs no copy.
    """
    if not isinstance(values, np.ndarray):
        is_table = is_into_dataframe(values) or is_into_series(values)
        return copy.copy(values) if is_table else values
    # A large array may need a copy anyway, before XLA can read it.
    aligned = values.dtype.kind == "f" and needs_copy(values, values.dtype)
    return readable(values, values.dtype) if aligned else copy.copy(values)


def require(
    name: str, values: Any, valid: Any, rule: str, names: Names = None, if_nan: str = ""
) -> None:
    """Raise a `ValueError` that gives the first place where `valid` is false."""
    if np.all(valid):
        return
    values = np.asarray(values)
    place = tuple(np.argwhere(~np.asarray(valid))[0].tolist())
    entry = f"{name}[{', '.join(map(str, place))}]" if place else name
    where = f" (row {place[0]}, column {names[place[1]]!r})" if names else ""
    if not names and len(place) == 2:
        where = f" (row {place[0]}, column {place[1]})"
    value = values[place]
    shown = "NaN" if value != value else value
    advice = f" {if_nan}" if if_nan and (value is None or value != value) else ""
    raise ValueError(f"{name} must be {rule}, but {entry}{where} is {shown}.{advice}")
