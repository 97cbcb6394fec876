"""NumPy arrays that XLA on a CPU can read where they lie, with no copy of its own."""

import ctypes
import math
from typing import Any

import jax
import numpy as np

from .tiling import on_cpu

ALIGNMENT = 64
# So many rows of floats, of any width, take a multiple of that many bytes.
ALIGNED_ROWS = ALIGNMENT // np.dtype(np.float32).itemsize
# From this size NumPy asks Linux for huge pages. XLA never does, so its copies are the slower.
_HUGE_BYTES = 2**22


def aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return _aligned(np.zeros, shape, dtype)


def _aligned(allocate: Any, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    room = allocate(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(room.data)) % ALIGNMENT
    return np.ndarray(shape, dtype, room, start)


def constant(value: float, dtype: type) -> np.ndarray:
    """A scalar for many calls to share."""
    array = aligned_zeros((), np.dtype(dtype))
    array[()], array.flags.writeable = value, False
    return array


def needs_copy(leaf: Any, dtype: np.dtype | None = None) -> bool:
    """Whether `readable` would make one."""
    if type(leaf) is not np.ndarray or leaf.nbytes < _HUGE_BYTES:
        return False
    wanted = jax.dtypes.canonicalize_dtype(leaf.dtype) if dtype is None else dtype
    laid_out = leaf.flags.c_contiguous and leaf.ctypes.data % ALIGNMENT == 0
    return not (laid_out and leaf.dtype == wanted) and on_cpu()


def readable(leaf: Any, dtype: np.dtype | None = None) -> Any:
    """A large NumPy array, aligned and in `dtype` or else JAX's. Any other leaf is unchanged."""
    if not needs_copy(leaf, dtype):
        return leaf
    wanted = jax.dtypes.canonicalize_dtype(leaf.dtype) if dtype is None else dtype
    copy = _aligned(np.empty, leaf.shape, np.dtype(wanted))
    with np.errstate(over="ignore"):
        copy[...] = leaf
    return copy
