"""Coefficients as a data frame, with a row for each."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from .settings import choice
from .status import Status, is_traced

# The title of a column of keys, and the key of each member, response or class.
Keys = tuple[str, np.ndarray]


def as_frame(columns: Mapping[str, Any], backend: Any) -> Any:
    choice("backend", backend, ("pandas", "polars", "pyarrow"))
    listed = {k: list(v) if v.dtype == object else v for k, v in columns.items()}
    return nw.from_dict(listed, backend=backend).to_native()


def require_values(*arrays: Any) -> None:
    if is_traced(arrays):
        raise ValueError(
            "A data frame needs values: make it outside jit, vmap and grad."
        )


def status_names(status: Any) -> np.ndarray:
    names = {code.value: code.name for code in Status}
    return np.array([names.get(c, str(c)) for c in np.ravel(status).tolist()], object)


def coefficient_columns(
    status: Any,
    terms: Sequence[str],
    values: Mapping[str, Any],
    classes: np.ndarray | None = None,
    members: Keys | None = None,
) -> dict[str, np.ndarray]:
    """A row for each term, within each response or class, within each member.

    Each of the `values` is (*batch, terms, *t), where `status` has the batch's shape.
    """
    require_values(status, dict(values))
    outputs = np.shape(next(iter(values.values())))[status.ndim + 1 :]
    shape = status.size, len(terms), math.prod(outputs)
    member, block, term = np.indices((shape[0], shape[2], shape[1])).reshape(3, -1)
    title, keys = members or ("member", np.arange(status.size))
    columns = {title: keys[member]} if status.ndim else {}
    if outputs:
        columns |= {"response": block} if classes is None else {"class": classes[block]}
    columns["term"] = np.array(terms, object)[term]
    for name, array in values.items():
        columns[name] = np.asarray(array).reshape(shape).swapaxes(1, 2).flatten()
    return columns | ({"status": status_names(status)[member]} if status.ndim else {})
