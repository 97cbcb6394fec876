"""A warning where float32 would merge the values of a column, as it does epoch seconds."""

import numpy as np

from .arrays import AnyArray, Names
from .status import is_traced, warn

# Rounding a column by more than this share of its range visibly changes a fit.
_VISIBLE_ROUNDING = 3e-4
_ROWS_SCREENED = 8
_EPS, _LARGE = float(np.finfo(np.float32).eps), 1e30


def warn_if_collapsed(
    name: str,
    array: AnyArray,
    dtype: np.dtype,
    live: AnyArray | None,
    names: Names = None,
) -> bool:
    """Warn, and return True, if float32 cannot tell a column's values apart, or hold them."""
    if not _is_narrowed(array, dtype) or is_traced(array, live):
        return False
    values = np.asarray(array).reshape(len(array), -1)
    values = values if live is None else values[np.asarray(live)]
    if not values.size or _is_plainly_resolved(values):
        return False
    low = np.fmin.reduce(values).astype(np.float64)
    high = np.fmax.reduce(values).astype(np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        size, visible = np.maximum(-low, high), _VISIBLE_ROUNDING * (high - low)
        limits = np.finfo(np.float32)
        out_of_range = (size > limits.max) | (size < limits.tiny)
        at_risk = (limits.eps * size > visible) | out_of_range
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
                return True
    return False


def _is_plainly_resolved(values: np.ndarray) -> bool:
    """Whether two rows already lie far enough apart. It saves a fifth of a tiny fit's time."""
    if values.dtype.kind != "f" or not -_LARGE < values.min() <= values.max() < _LARGE:
        return False
    apart = _VISIBLE_ROUNDING / _EPS * abs(values[0] - values[-1])
    return bool((apart > abs(values[0]) + 1 / _LARGE).all())


def _is_narrowed(array: AnyArray, dtype: np.dtype) -> bool:
    lossless = array.dtype == dtype or array.dtype.itemsize < dtype.itemsize
    return dtype == np.float32 and not lossless


def warn_if_members_collapsed(
    name: str, batch: np.ndarray, dtype: np.dtype, live: np.ndarray | None
) -> None:
    """`warn_if_collapsed` for each member of a batch, up to the first that needs it.

    A pass over all the rows would cost as much as the fits. So a member is examined
    only if rounding could show in the range of its first few.
    """
    if batch.ndim < 2 or not batch.size or not _is_narrowed(batch, dtype):
        return
    rows = batch.reshape(*batch.shape[:2], -1)
    live = live if live is not None and live.shape == rows.shape[:2] else None
    if live is None:
        head = rows[:, :_ROWS_SCREENED]
    else:
        first = np.argsort(~live, axis=1, stable=True)[:, :_ROWS_SCREENED]
        first = np.where(np.take_along_axis(live, first, 1), first, first[:, :1])
        head = rows[np.arange(len(rows))[:, None], first]
    # NumPy reduces the first axis several times as fast as a short inner one.
    head = np.ascontiguousarray(head.swapaxes(0, 1), float)
    with np.errstate(invalid="ignore", over="ignore"):
        rounding = np.fmax.reduce(np.abs(head.astype(np.float32) - head))
        extent = np.fmax.reduce(head) - np.fmin.reduce(head)
        # Past 2²⁴ even whole numbers are rounded, though the first few may happen not to be.
        size = np.fmax.reduce(np.abs(head))
        rounding = np.where(_EPS * size > 2, _EPS * size, rounding)
        suspects = np.flatnonzero((rounding > _VISIBLE_ROUNDING * extent).any(axis=1))
    for i in suspects:
        own = None if live is None else live[i]
        if warn_if_collapsed(f"member {i} of {name}", rows[i], dtype, own):
            return
