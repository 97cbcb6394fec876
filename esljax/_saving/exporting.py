"""Lets `jax.export` serialise a function that takes or returns one of the library's models.

JAX writes the arrays' shapes itself. Each class's static fields go as in a saved file.
"""

import functools
import io
from typing import Any

import equinox as eqx
import jax
from jax.tree_util import PyTreeDef, default_registry

from .._contract.kinds import KINDS
from . import archive
from .nodes import Reader, Writer, built, saved_fields


def register_kinds() -> None:
    """Call it once, when every class has been defined."""
    for kind, cls in KINDS.items():
        name = f"esljax.{kind}"
        if issubclass(cls, tuple):
            jax.export.register_namedtuple_serialization(cls, serialized_name=name)
        elif issubclass(cls, eqx.Module):
            jax.export.register_pytree_node_serialization(
                cls,
                serialized_name=name,
                serialize_auxdata=functools.partial(_write_static, cls),
                deserialize_auxdata=_read_static,
                from_children=functools.partial(_joined, cls),
            )


def _attributes(cls: type, *, static: bool) -> list[str]:
    return [f.attribute for f in saved_fields(cls).values() if f.static == static]


def _write_static(cls: type, auxiliary: Any) -> bytes:
    # How Equinox packs static fields is its own affair, so an empty instance unpacks them.
    children = [jax.tree.structure(None)] * len(_attributes(cls, static=False))
    empty = PyTreeDef.from_node_data_and_children(
        default_registry, (cls, auxiliary), children
    ).unflatten([])
    fields = {name: getattr(empty, name) for name in _attributes(cls, static=True)}
    file, writer = io.BytesIO(), Writer()
    archive.write_to(file, writer.node(fields, cls.__name__), writer.arrays)
    return file.getvalue()


def _read_static(content: bytes) -> dict[str, Any]:
    source = archive.Archive(io.BytesIO(content))
    return Reader(source, None).value(source.root(), "model", static=True)


def _joined(cls: type, static: dict[str, Any], children: Any) -> Any:
    names = _attributes(cls, static=False)
    return built(cls, static | dict(zip(names, children, strict=True)))
