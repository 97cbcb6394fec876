"""A bound on what the library keeps compiled.

Each kernel of a compiled program holds memory maps, and Linux ends a process that has
65,530 of them. JAX frees a program when its function is dropped, so each shape gets a
function of its own, and those used least recently are dropped.
"""

import collections
import threading
from collections.abc import Callable, Hashable
from typing import Generic, Protocol, TypeVar


class Sized(Protocol):
    @property
    def n_equations(self) -> int: ...


T = TypeVar("T", bound=Sized)

# An equation keeps up to half a map, so this leaves half of the maps to the user.
_MOST_EQUATIONS = 60_000
_MOST_PROGRAMS, _MOST_SHAPES = 1024, 32


class ProgramCache(Generic[T]):
    def __init__(self) -> None:
        self._kept: collections.OrderedDict[tuple[Hashable, Hashable], T]
        self._kept, self._lock = collections.OrderedDict(), threading.Lock()

    def get(self, function: Hashable, shapes: Hashable, make: Callable[[], T]) -> T:
        key = function, shapes
        with self._lock:
            if (program := self._kept.get(key)) is None:
                self._make_room(function)
                program = self._kept[key] = make()
            else:
                self._kept.move_to_end(key)
        return program

    def _make_room(self, function: Hashable) -> None:
        siblings = [key for key in self._kept if key[0] == function]
        if len(siblings) >= _MOST_SHAPES:
            del self._kept[siblings[0]]
        total = sum(program.n_equations for program in self._kept.values())
        while total > _MOST_EQUATIONS or len(self._kept) >= _MOST_PROGRAMS:
            total -= self._kept.popitem(last=False)[1].n_equations
