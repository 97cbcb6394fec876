"""From a model to JSON nodes and named arrays, and back. docs/saving.md has the grammar."""

import dataclasses
import datetime
import decimal
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from .._contract.arrays import cast
from .._contract.kinds import class_of, kind_of
from .._contract.labels import Labels
from .._contract.status import is_traced
from .archive import Archive
from .consistency import require_consistent

_NUMBERS = "biufc"
_LABELS = _NUMBERS + "mMSU"
_MICROSECOND = datetime.timedelta(microseconds=1)


class _Spelling(NamedTuple):
    type: type
    write: Callable[[Any], str]
    read: Callable[[str], Any]


# Scalars that JSON lacks. A datetime is also a date, so it comes first.
_SCALARS = {
    "float": _Spelling(float, repr, float),
    "bytes": _Spelling(bytes, bytes.hex, bytes.fromhex),
    "decimal": _Spelling(decimal.Decimal, str, decimal.Decimal),
    "datetime": _Spelling(datetime.datetime, str, datetime.datetime.fromisoformat),
    "date": _Spelling(datetime.date, str, datetime.date.fromisoformat),
    "time": _Spelling(datetime.time, str, datetime.time.fromisoformat),
    "microseconds": _Spelling(
        datetime.timedelta,
        lambda span: str(span // _MICROSECOND),
        lambda text: int(text) * _MICROSECOND,
    ),
}


class Field(NamedTuple):
    attribute: str
    static: bool = False


def saved_fields(cls: Any) -> dict[str, Field]:
    """The fields of a registered class, by their names in a file."""
    if not dataclasses.is_dataclass(cls):
        return {name: Field(name) for name in cls._fields}
    fields = {
        field.name.lstrip("_"): Field(field.name, field.metadata.get("static", False))
        for field in dataclasses.fields(cls)
    }
    if len(fields) < len(dataclasses.fields(cls)):
        raise ValueError(
            f"Two fields of {cls} differ only by a leading underscore, which a file "
            "leaves out. Rename one."
        )
    return fields


def _added_defaults(cls: Any) -> dict[str, Any]:
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    return {f.name: f.default for f in fields if f.metadata.get("added")}


class Writer:
    """Describes values, and collects their `arrays`. A `place` is also an array's name."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}

    def node(self, value: Any, place: str) -> Any:
        if isinstance(value, np.str_ | np.bytes_):
            value = value.item()
        cls = type(value)
        if cls in (type(None), bool, int, str) or cls is float and math.isfinite(value):
            return value
        if isinstance(value, jax.Array | np.ndarray | np.generic):
            return self._array(value, place, _NUMBERS)
        if kind_of(cls):
            return self._instance(value, place)
        if cls is Labels:
            return {"labels": self._labels(value, place)}
        if cls in (tuple, list):
            items = [self.node(item, f"{place}.{i}") for i, item in enumerate(value)]
            return {cls.__name__: items}
        if cls is dict:
            pairs = [
                [self.node(key, f"{place}.key{i}"), self.node(item, f"{place}.{i}")]
                for i, (key, item) in enumerate(value.items())
            ]
            return {"dict": pairs}
        for tag, spelling in _SCALARS.items():
            # A subclass may hold more than its spelling does, such as nanoseconds.
            if isinstance(value, spelling.type):
                text = spelling.write(value)
                if cls is spelling.type or spelling.read(text) == value:
                    return {tag: text}
        raise ValueError(_refusal(value, place))

    def _instance(self, value: Any, place: str) -> dict[str, Any]:
        fields = {
            name: self.node(getattr(value, field.attribute), f"{place}.{name}")
            for name, field in saved_fields(type(value)).items()
        }
        # Whatever load would refuse is refused now, while the model still exists.
        require_consistent(value, place)
        return {"kind": kind_of(type(value)), "fields": fields}

    def _labels(self, labels: Labels, place: str) -> Any:
        if labels.array.dtype != object:
            return self._array(labels.array, place, _LABELS)
        try:
            return self.node(labels.values, place)
        except ValueError:
            raise ValueError(
                f"its labels are {type(labels.values[0]).__name__} objects, which a "
                "file cannot hold. Fit on text, numbers or dates, as from y.astype(str)."
            ) from None

    def _array(self, value: Any, place: str, kinds: str) -> dict[str, Any]:
        if is_traced(value):
            raise ValueError(f"{place} is traced. Save outside jit, vmap and grad.")
        if not isinstance(value.dtype, np.dtype) or value.dtype.kind not in kinds:
            raise ValueError(
                f"{place} is an array of {value.dtype}, which a file cannot hold. "
                "Convert it to one of NumPy's own numeric types."
            )
        array = self.arrays[place] = np.asarray(value)
        return {"array": place, "dtype": array.dtype.str, "shape": list(array.shape)}


def _refusal(value: Any, place: str) -> str:
    if callable(value) and not hasattr(value, "status"):
        return (
            f"{place} is a function, {getattr(value, '__name__', type(value).__name__)}, "
            "and a file holds data, never code. Save a fitted model, and give its kernel "
            "or other choice by name."
        )
    return (
        f"{place} is a {type(value).__name__}, which load could not rebuild without "
        "running its code. A file holds this library's models and results, and arrays, "
        "numbers and text in tuples, lists and dicts. Add a class of your own with "
        "esljax.extend.register."
    )


def built(cls: Any, values: dict[str, Any]) -> Any:
    """An instance with these fields. A user's `__init__` may take others, and is not run."""
    if issubclass(cls, tuple):
        return cls(**values)
    instance = object.__new__(cls)
    vars(instance).update(values)
    return instance


class Reader:
    """Builds values from nodes. Floating arrays take `dtype`, if there is one."""

    def __init__(self, archive: Archive, dtype: np.dtype | None) -> None:
        self._archive, self._dtype = archive, dtype

    def value(self, node: Any, place: str, static: bool = False) -> Any:
        """Arrays go to the device, unless they are part of a `static` field."""
        match node:
            case None | bool() | int() | float() | str():
                return node
            case {"array": _}:
                array = self._array(node, _NUMBERS)
                return array if static else self._on_device(array, place)
            case {"kind": str(kind), "fields": dict(fields)}:
                return self._instance(kind, fields, place, static)
            case {"labels": {"array": _} as array}:
                return Labels.of(self._array(array, _LABELS).ravel())
            case {"labels": {"tuple": _} as values}:
                return Labels(self.value(values, place, True), np.dtype(object).str)
            case {"tuple": list(items)}:
                return tuple(self._items(items, place, static))
            case {"list": list(items)}:
                return self._items(items, place, static)
            case {"dict": list(pairs)}:
                keys = self._items([key for key, _ in pairs], place, True)
                items = self._items([item for _, item in pairs], place, static)
                return dict(zip(keys, items, strict=True))
            case dict() if len(node) == 1 and node.keys() <= _SCALARS.keys():
                ((tag, text),) = node.items()
                return _SCALARS[tag].read(text)
        raise ValueError(
            f"the header's entry for {place} is damaged, or from a newer release."
        )

    def _items(self, nodes: list[Any], place: str, static: bool) -> list[Any]:
        return [self.value(n, f"{place}.{i}", static) for i, n in enumerate(nodes)]

    def _instance(
        self, kind: str, nodes: dict[str, Any], place: str, static: bool
    ) -> Any:
        if (cls := class_of(kind)) is None:
            remedy = "If a newer release saved it, upgrade esljax."
            if "." in kind:
                remedy = "Import the module that registers it first."
            raise ValueError(f"{place} is of the unknown kind {kind!r}. {remedy}")
        fields = saved_fields(cls)
        nodes = _added_defaults(cls) | nodes
        if odd := sorted(nodes.keys() ^ fields.keys()):
            raise ValueError(f"{place} differs from a {kind} in the fields {odd}.")
        values = {
            attribute: self.value(nodes[name], f"{place}.{name}", static or is_static)
            for name, (attribute, is_static) in fields.items()
        }
        instance = built(cls, values)
        require_consistent(instance, place)
        return instance

    def _array(self, node: dict[str, Any], kinds: str) -> np.ndarray:
        if np.dtype(node["dtype"]).kind not in kinds:
            raise ValueError(f"{node['array']} cannot be of dtype {node['dtype']}.")
        array = self._archive.array(node["array"], node["dtype"], node["shape"])
        return array.astype(array.dtype.newbyteorder("="), copy=False)

    def _on_device(self, array: np.ndarray, place: str) -> jax.Array:
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        if array.dtype.kind == "f" and self._dtype is not None:
            converted = cast(array, self._dtype)
            if np.any(np.isinf(np.asarray(converted)) & np.isfinite(np.asarray(array))):
                raise ValueError(f"{place} is too large for {self._dtype}.")
            return jax.device_put(converted)
        converted = cast(array, dtype)
        if dtype != array.dtype and (dtype.kind in "fc" or np.any(converted != array)):
            raise ValueError(
                f"{place} is {array.dtype}, and x64 is off. Enable it (JAX_ENABLE_X64=1)"
                + ', or pass dtype="float32" to round the model.' * (dtype.kind == "f")
            )
        return jax.device_put(converted)
