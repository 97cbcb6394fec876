"""Sizes whose fits are prefixes of one computation, so that one program serves many."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from .compiling import is_eager
from .contexts import temporarily
from .padding import SMALL_ENTRIES

_LEAST_CAPACITY = 16

_alternatives: contextvars.ContextVar[tuple[frozenset[int], ...]]
_alternatives = contextvars.ContextVar("alternatives", default=())


def trying(*choices: Iterable[Any]) -> contextlib.AbstractContextManager[None]:
    """Say that the fits inside will be called with each of these values in turn."""
    whole = (frozenset(v for v in values if type(v) is int) for values in choices)
    return temporarily(_alternatives, (*_alternatives.get(), *whole))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Prefix:
    """The first `count` of `capacity` components or neighbours. Only `capacity` is static."""

    count: Any
    capacity: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, count: int, n_entries: int) -> "Prefix":
        """With room for the sizes being tried, and on small data for nearby ones."""
        tried = (max(sizes) for sizes in _alternatives.get() if count in sizes)
        capacity = max([count, *tried])
        if n_entries <= SMALL_ENTRIES and is_eager():
            capacity = max(1 << (capacity - 1).bit_length(), _LEAST_CAPACITY)
        return cls(np.int32(count), capacity)

    def mask(self, most: int) -> Bool[Array, "k"]:
        """Which are wanted, among the first `capacity` of the `most` that exist."""
        return jnp.arange(min(self.capacity, most)) < self.count
