"""The name under which each class is saved. A class may move, but its kind never changes."""

import collections
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx

ClassT = TypeVar("ClassT", bound=type)

# The library's own kinds, and those that users have registered.
KINDS: dict[str, type] = {}
_REGISTERED: dict[str, type] = {}
_NAMES: dict[type, str] = {}
class_of, kind_of = collections.ChainMap(KINDS, _REGISTERED).get, _NAMES.get

# The metadata of a field that the first files of its kind lack. They get its default.
ADDED = {"added": True}


def is_ours(definition: Any) -> bool:
    """Whether a class or function is the library's, under whatever name that was imported."""
    package = __name__.rsplit(".", 2)[0]
    return getattr(definition, "__module__", "").startswith(f"{package}.")


def saved_as(kind: str) -> Callable[[ClassT], ClassT]:
    """For the library's classes. A `Result` passes `kind=` beside its bases instead."""
    return functools.partial(_named, KINDS, kind)


def _named(classes: dict[str, type], kind: str, cls: ClassT) -> ClassT:
    # A notebook cell that is run again defines a new class of the same name.
    taken = classes.get(kind, cls)
    if (taken.__module__, taken.__qualname__) != (cls.__module__, cls.__qualname__):
        raise ValueError(f"The kind {kind!r} already names {taken.__qualname__}.")
    if _NAMES.setdefault(cls, kind) != kind:
        raise ValueError(f"{cls.__name__} already has the kind {_NAMES[cls]!r}.")
    classes[kind] = cls
    return cls


def register(kind: str) -> Callable[[ClassT], ClassT]:
    """A class decorator that lets `save` and `load` take an Equinox module of your own.

    `kind` is its name in files, so never change it. It must hold a dot, as in "mylab.huber",
    which keeps it apart from the library's kinds. A file holds only the kind and the fields:
    `load` imports nothing, so the class must be registered before it is called.
    """
    if not isinstance(kind, str) or "." not in kind:
        raise ValueError(
            f'kind must be a name with a dot, such as "mylab.huber", not {kind!r}.'
        )

    def decorate(cls: ClassT) -> ClassT:
        if not (isinstance(cls, type) and issubclass(cls, eqx.Module)):
            raise ValueError(
                f"register takes a subclass of equinox.Module, not {cls!r}."
            )
        return _named(_REGISTERED, kind, cls)

    return decorate
