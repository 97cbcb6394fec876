"""A bound on what the library keeps compiled.

Each kernel of a compiled program holds memory maps, and Linux ends a process that has
65,530 of them. JAX frees a program when its function is dropped, so each shape gets a
function of its own, and those used least recently are dropped.
"""

import abc
import itertools
import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

# An equation keeps up to half a map, so this leaves half of the maps to the user.
_MOST_EQUATIONS = 60_000
_MOST_PROGRAMS, _MOST_SHAPES = 1024, 32


_uses = itertools.count()


class Cached(abc.ABC):
    last_use = 0

    @property
    @abc.abstractmethod
    def n_equations(self) -> int:
        """How many equations it holds compiled."""

    def mark_used(self) -> None:
        self.last_use = next(_uses)


T = TypeVar("T", bound=Cached)


class ProgramCache(Generic[T]):
    def __init__(self) -> None:
        self._kept: dict[tuple[Hashable, Hashable], T] = {}
        self._lock = threading.Lock()

    def get(self, function: Hashable, shapes: Hashable, make: Callable[[], T]) -> T:
        key = function, shapes
        with self._lock:
            if (program := self._kept.get(key)) is None:
                self._make_room(function)
                program = self._kept[key] = make()
            program.mark_used()
        return program

    def _make_room(self, function: Hashable) -> None:
        by_age = [
            key for key, _ in sorted(self._kept.items(), key=lambda e: e[1].last_use)
        ]
        siblings = [key for key in by_age if key[0] == function]
        if len(siblings) >= _MOST_SHAPES:
            del self._kept[siblings[0]]
            by_age.remove(siblings[0])
        total = sum(program.n_equations for program in self._kept.values())
        while total > _MOST_EQUATIONS or len(self._kept) >= _MOST_PROGRAMS:
            total -= self._kept.pop(by_age.pop(0)).n_equations
