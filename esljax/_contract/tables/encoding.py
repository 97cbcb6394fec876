"""How a table becomes a matrix: learned from the training rows, and reused on any others."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from ..._numerics.aligned import aligned_zeros
from ..kinds import saved_as
from ..labels import NO_CLASS
from ..printing import first_few
from .columns import UNSEEN, Categories, Table
from .expressions import Evaluation
from .terms import CONTRASTS, INDICATORS, NUMBERS, Term, spans

Mask = Bool[np.ndarray, "n"]

DROP_ADVICE = 'To leave such rows out, give them weight zero, or in most fits pass missing="drop".'
# 8 GiB in float64. A design past this is far more often a mistake than a model.
_MOST_ENTRIES, _MOST_COLUMNS = 2**30, 2**20


@saved_as("variable")
@dataclasses.dataclass(frozen=True)
class Variable:
    """A column by its name, or an expression. `learned` holds its knots and centres."""

    text: str
    is_column: bool = True
    levels: tuple[Any, ...] | None = None
    learned: tuple[Any, ...] = ()
    width: int = 1

    @property
    def is_coded(self) -> bool:
        """Whether it is a column whose labels are read as their `levels`."""
        return self.is_column and bool(self.levels)

    def columns(self, table: Table) -> list[str]:
        return (
            [self.text]
            if self.is_column
            else Evaluation(self.text, table, []).columns()
        )

    def trained(self, table: Table, weight: np.ndarray, rows: Mask) -> "Variable":
        """With its bases learned under `weight`, and the levels that occur in `rows`."""
        learned: list[Any] = []
        if not self.is_column:
            found = Evaluation(self.text, table, learned, weight).value()
        elif table.is_factor(self.text):
            table.require_true_factor(self.text)
            found = table.categories(self.text)
        else:
            return self
        if not isinstance(found, Categories):
            return dataclasses.replace(
                self, learned=tuple(learned), width=found[0].size
            )
        if len(levels := found.levels_in(rows)) < 2:
            raise ValueError(
                f"{self.place(table)} needs two levels, but has {list(levels)}. Leave it out."
            )
        return dataclasses.replace(self, learned=tuple(learned), levels=levels)

    def place(self, table: Table) -> str:
        return (
            table.place(self.text) if self.is_column else f"The formula's {self.text!r}"
        )

    def value(self, table: Table) -> np.ndarray | Categories:
        if not self.is_column:
            return Evaluation(self.text, table, list(self.learned)).value()
        return (table.numbers if self.levels is None else table.categories)(self.text)

    def block(self, table: Table, live: Mask, nulls: bool) -> Float[np.ndarray, "n k"]:
        """Its numbers, or an indicator for each level. Only `live` rows need be known."""
        found = self.value(table)
        if isinstance(found, Categories) != (self.levels is not None):
            raise ValueError(f"{self.place(table)} has changed its type since the fit.")
        if not isinstance(found, Categories):
            return found.reshape(len(found), self.width)
        codes, count = self._codes(table, found, live, nulls), len(self.levels or ())
        indicators = (codes[:, None] == np.arange(count)).astype(np.float32)
        indicators[codes < 0] = np.nan
        return indicators

    def as_strata(self, table: Table, live: Mask) -> Int[np.ndarray, "n"]:
        """A whole number stands for itself, and any other label for its place in `levels`."""
        levels = self.levels or ()
        whole = all(
            not isinstance(v, str) and v % 1 == 0 and abs(v) < 2**30 for v in levels
        )
        numbers = np.array(levels if whole else range(len(levels)), np.int32)
        return numbers[self._codes(table, table.categories(self.text), live, False)]

    def _codes(
        self, table: Table, found: Categories, live: Mask, nulls: bool
    ) -> Int[np.ndarray, "n"]:
        levels = self.levels or ()
        codes = found.codes_in(levels)
        if (unseen := live & (codes == UNSEEN)).any():
            raise ValueError(
                f"{self.place(table)} holds {found.values[unseen][0]!r} in row "
                f"{unseen.argmax()}, a level that the fit never saw. It knows "
                f"{first_few(list(levels))}."
            )
        if not nulls and (null := live & (codes == NO_CLASS)).any():
            raise ValueError(
                f"{self.place(table)} is null in row {null.argmax()}. Fill it in, or leave "
                'the row out, as missing="drop" does in a fit.'
            )
        return codes

    def names(self, coding: str) -> list[str]:
        if self.levels is not None:
            shown = [_shown(level) for level in self.levels[coding == CONTRASTS :]]
        elif self.width > 1:
            shown = [str(k + 1) for k in range(self.width)]
        else:
            return [self.text]
        return [f"{self.text}[{suffix}]" for suffix in shown]


def _shown(level: Any) -> str:
    return str(int(level) if isinstance(level, float) and level.is_integer() else level)


def coded_terms(
    products: Sequence[Sequence[Variable]], has_intercept: bool
) -> tuple[Term, ...]:
    """A factor gets contrasts where the terms before it already span the rest of its term.

    Otherwise it gets an indicator for each level (Chambers and Hastie, 1992, section 2.4).
    """
    earlier: list[frozenset[Variable]] = [frozenset()] * has_intercept
    terms = []

    def is_spanned(rest: frozenset[Variable]) -> bool:
        return any(rest <= e and all(v.levels for v in e - rest) for e in earlier)

    for product in products:
        whole, codings, widths = frozenset(product), [], []
        for variable in product:
            if variable.levels is None:
                codings.append(NUMBERS)
                widths.append(variable.width)
            else:
                spanned = is_spanned(whole - {variable})
                codings.append(CONTRASTS if spanned else INDICATORS)
                widths.append(len(variable.levels) - spanned)
        baseline = product[0].names(INDICATORS)[0] if codings == [CONTRASTS] else None
        names = tuple(variable.text for variable in product)
        terms.append(Term(names, tuple(widths), tuple(codings), baseline))
        earlier.append(whole)
    return tuple(terms)


@saved_as("encoding")
@dataclasses.dataclass(frozen=True)
class Encoding:
    """A formula also has a `response`, and may give `per_row` arguments such as an offset."""

    variables: tuple[Variable, ...]
    response: tuple[Variable, ...] = ()
    per_row: tuple[tuple[str, Variable], ...] = ()

    def columns(self, table: Table) -> list[str]:
        """Those that the matrix is made from."""
        return list(dict.fromkeys(c for v in self.variables for c in v.columns(table)))

    def names(self, terms: Sequence[Term]) -> tuple[str, ...]:
        variables, names = {v.text: v for v in self.variables}, []
        for term in terms:
            pairs = zip(term.variables, term.codings, strict=True)
            parts = [variables[text].names(coding) for text, coding in pairs]
            names += [":".join(p[::-1]) for p in itertools.product(*parts[::-1])]
        return tuple(names)

    def matrix(
        self, table: Table, terms: Sequence[Term], live: Mask, nulls: bool
    ) -> Float[np.ndarray, "n p"]:
        """With no baseline restored. A null that is allowed makes its term NaN."""
        terms = [dataclasses.replace(term, restored=False) for term in terms]
        n, p = len(table), require_room(len(table), terms)
        blocks = {v.text: v.block(table, live, nulls) for v in self.variables}
        single = table.is_single_precision(self.columns(table))
        matrix = aligned_zeros((n, p), np.dtype(np.float32 if single else float))

        def times(left: np.ndarray, right: np.ndarray) -> np.ndarray:
            width = left.shape[1] * right.shape[1]
            return (right[:, :, None] * left[:, None]).reshape(n, width)

        with np.errstate(invalid="ignore", over="ignore"):
            for term, columns in spans(terms):
                pairs = zip(term.variables, term.codings, strict=True)
                parts = [
                    blocks[text][:, coding == CONTRASTS :] for text, coding in pairs
                ]
                matrix[:, columns] = functools.reduce(times, parts)
        return matrix

    def y(self, table: Table) -> Any:
        """One response is left as it is, since it may hold labels."""
        if len(self.response) == 1:
            return _as_argument(self.response[0], table)
        return np.column_stack(
            [v.block(table, np.array(True), True) for v in self.response]
        )

    def arguments(self, table: Table, live: Any = True) -> dict[str, Any]:
        """Several offsets are added up. Only `live` rows need have known strata."""
        found: dict[str, Any] = {}
        for name, variable in self.per_row:
            values = (
                variable.as_strata(table, live)
                if variable.is_coded
                else _as_argument(variable, table)
            )
            found[name] = found[name] + values if name in found else values
        return found

    def null_strata(self, table: Table) -> Mask:
        """The rows in which a column of coded strata has a gap."""
        coded = (v.text for _, v in self.per_row if v.is_coded)
        return np.any([table.is_missing(column) for column in coded], axis=0)

    def with_coded_strata(self, table: Table) -> "Encoding":
        """A batch cannot hold labels, so a column of them is read as integers."""

        def coded(variable: Variable) -> Variable:
            if not variable.is_column:
                return variable
            levels = table.categories(variable.text).levels
            return dataclasses.replace(variable, levels=levels)

        per_row = [(k, coded(v) if k == "strata" else v) for k, v in self.per_row]
        return dataclasses.replace(self, per_row=tuple(per_row))


def _as_argument(variable: Variable, table: Table) -> Any:
    if variable.is_column:
        return table.given(variable.text)
    found = variable.value(table)
    return found.values if isinstance(found, Categories) else found


def require_room(n_rows: int, terms: Sequence[Term]) -> int:
    """The number of columns, unless the design is too large to hold."""
    p, widest = sum(t.size for t in terms), max(terms, key=lambda term: term.size)
    if p > _MOST_COLUMNS or n_rows * p > _MOST_ENTRIES:
        raise ValueError(
            f"A design of {n_rows:,} rows and {p:,} columns is too large to hold: the limits "
            f"are {_MOST_COLUMNS:,} columns and {_MOST_ENTRIES:,} entries. The term "
            f"{widest.name!r} alone has {widest.size:,} columns."
        )
    return p
