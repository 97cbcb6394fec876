"""The columns of a table, read as numbers or as categories."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from jaxtyping import Bool, Int
from narwhals.dependencies import get_pandas

from ..arrays import (
    as_array,
    as_numbers,
    category_order,
    column_names,
    column_numbers,
    is_single_precision,
    require_distinct,
    tabular,
    warn_if_misaligned,
    without_masks,
)
from ..labels import NO_CLASS, distinct_codes, missing
from ..printing import first_few
from ..status import warn

UNSEEN = -2

_FACTOR_TYPES = nw.String, nw.Categorical, nw.Enum
# Digits as people write them: with a sign, a currency, separators, an exponent or a percent.
_NUMBER = re.compile(r"\s*[-+−(]?[$€£]?\s*[.,]?\d[\d.,'\s]*([eE][-+]?\d+)?[%$€£)]?\s*")
_PLAIN_NUMBER = re.compile(r"[-+]?\d*\.?\d+")
# A column with more than so many levels, and a level for this share of its rows, holds ids.
_FEW_LEVELS, _ID_SHARE = 5, 0.8


def as_level(value: Any) -> Any:
    """A value that a file can hold. Intervals and dates are matched by their text."""
    if isinstance(value, np.datetime64 | date) and not getattr(value, "tzinfo", None):
        # A date has one spelling, whichever type its column holds it in.
        return str(np.datetime_as_string(np.datetime64(value), "auto"))
    value = value.item() if isinstance(value, np.number | np.bool_ | np.str_) else value
    return value if isinstance(value, str | int | float) else str(value)


def is_null(values: np.ndarray) -> np.ndarray:
    """An infinite number is a bad value, and not a missing one."""
    return np.isnan(values) if values.dtype.kind == "f" else missing(values)


class Categories(NamedTuple):
    """Each row's place among the `levels`, or `NO_CLASS` for a null."""

    codes: Int[np.ndarray, "n"]
    levels: tuple[Any, ...]

    @classmethod
    def of(cls, name: str, values: np.ndarray) -> "Categories":
        distinct, codes = distinct_codes(name, values)
        return cls(codes, tuple(map(as_level, distinct)))

    @property
    def values(self) -> np.ndarray:
        return np.array([*self.levels, None], object)[self.codes]

    def codes_in(self, levels: Sequence[Any]) -> Int[np.ndarray, "n"]:
        """Matched by value, with `UNSEEN` for one that is not among them."""
        places = {level: code for code, level in enumerate(levels)}
        found = [places.get(level, UNSEEN) for level in self.levels]
        return np.array([*found, NO_CLASS])[self.codes]

    def ordered_as(self, levels: Sequence[Any]) -> "Categories":
        return Categories(self.codes_in(levels), tuple(levels))

    def levels_in(self, rows: Bool[np.ndarray, "n"]) -> tuple[Any, ...]:
        used = np.unique(self.codes[rows & (self.codes >= 0)])
        return tuple(self.levels[code] for code in used)


@dataclasses.dataclass(frozen=True)
class Table:
    """`name` is the argument that it was passed as. A column is a Series or an array."""

    name: str
    columns: dict[str, Any]
    _categories: dict[str, Categories] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, name: str, values: Any) -> "Table | None":
        """From a frame, a named Series or a dict of columns, and None for anything else."""
        if isinstance(values, Mapping):
            return cls._of_mapping(name, values)
        table = tabular(name, values)
        if table is None or (names := column_names(table)) is None:
            return None
        require_distinct(name, names)
        columns = [table] if isinstance(table, nw.Series) else table.iter_columns()
        return cls(name, dict(zip(names, columns, strict=True)))

    @classmethod
    def _of_mapping(cls, name: str, values: Mapping[Any, Any]) -> "Table":
        columns: dict[str, Any] = {}
        warn_if_misaligned(**{str(key): column for key, column in values.items()})
        pandas = get_pandas()
        for key, given in values.items():
            # NumPy would lose the type of a bare Categorical, and the order of its levels.
            bare = pandas and isinstance(given, pandas.Categorical)
            column = pandas.Series(given) if bare else given
            if (series := tabular(name, column)) is None:
                kind = object if isinstance(column, list | tuple) else None
                series = np.array(without_masks(column), kind, ndmin=1)  # type: ignore[assignment]
            columns[str(key)] = series
        shapes = {column.shape for column in columns.values()}
        if len(shapes) != 1 or len(*shapes) != 1:
            raise ValueError(
                f"{name} must hold columns of one length, not of shapes {sorted(shapes)}."
            )
        return cls(name, columns)

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def place(self, column: str) -> str:
        return f"Column {column!r} of {self.name}"

    def _column(self, column: str) -> Any:
        if column not in self.columns:
            raise ValueError(
                f"{self.name} is matched by name, and lacks {[column]}. It has "
                f"{first_few(list(self.columns))}."
            )
        return self.columns[column]

    def given(self, column: str) -> Any:
        """As its own library holds it."""
        values = self._column(column)
        return values.to_native() if isinstance(values, nw.Series) else values

    @property
    def has_factor(self) -> bool:
        return any(map(self.is_factor, self.columns))

    def is_factor(self, column: str) -> bool:
        if isinstance(values := self._column(column), nw.Series):
            return values.dtype in _FACTOR_TYPES
        return values.dtype.kind in "OUT" and any(isinstance(v, str) for v in values)

    def is_single_precision(self, columns: Sequence[str]) -> bool:
        numeric = [self._column(c) for c in columns if not self.is_factor(c)]
        typed = all(isinstance(column, nw.Series) for column in numeric)
        return typed and is_single_precision({column.dtype for column in numeric})

    def numbers(self, column: str) -> np.ndarray:
        if isinstance(values := self._column(column), nw.Series):
            return np.asarray(column_numbers(self.name, values), float)
        return np.asarray(as_numbers(self.place(column), values), float)

    def categories(self, column: str) -> Categories:
        """In their declared order, or else sorted."""
        if column not in self._categories:
            given = self.given(column)
            values = np.asarray(as_array(self.name, given))
            found = Categories.of(self.place(column), values)
            # pandas keeps an order even for categories that it calls unordered.
            declared = getattr(getattr(given, "dtype", None), "categories", None)
            if not hasattr(given, "iloc") or declared is None:
                declared = category_order(given)
            if declared is not None:
                found = found.ordered_as([*map(as_level, declared)])
            self._categories[column] = found
        return self._categories[column]

    def is_missing(self, column: str) -> Bool[np.ndarray, "n"]:
        if self.is_factor(column):
            return self.categories(column).codes == NO_CLASS
        return is_null(np.asarray(as_array(self.name, self.given(column))))

    def require_true_factor(self, column: str) -> None:
        """Text that is really numbers, or ids, would become a column for each value."""
        (codes, levels), place = self.categories(column), self.place(column)
        counts = np.bincount(codes[codes >= 0], minlength=len(levels))
        used = [level for level, n in zip(levels, counts, strict=True) if n]
        values = self._column(column)
        if not isinstance(values, nw.Series) or values.dtype == nw.String:
            numeric = [bool(_NUMBER.fullmatch(str(level))) for level in levels]
            if 2 * counts[numeric].sum() > counts.sum():
                odd = (v for v in used if not _PLAIN_NUMBER.fullmatch(str(v)))
                raise ValueError(
                    f"{place} is text that looks like numbers, such as "
                    f"{next(odd, used[0])!r}. Convert it to numbers. If these are levels, "
                    "make it categorical, or write it in C() in a formula."
                )
        if len(used) > max(_FEW_LEVELS, _ID_SHARE * counts.sum()):
            raise ValueError(
                f"{place} looks like ids: it has {len(used):,} different values in "
                f"{counts.sum():,} rows, such as {used[0]!r}. Leave it out."
            )
        _warn_of_misspelling(place, [v for v in used if isinstance(v, str)])


def _warn_of_misspelling(place: str, levels: list[str]) -> None:
    seen: dict[str, str] = {}
    for level in levels:
        if not (key := level.strip().casefold()):
            warn(
                f"{place} has the blank level {level!r}. If it is missing, make it null."
            )
            return
        if (other := seen.setdefault(key, level)) != level:
            warn(
                f"{place} has both {other!r} and {level!r}, which count as two levels. "
                "If they are one, spell them alike."
            )
            return
