"""What the host knows about a model's data: names, labels, terms and how to read a table."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..arrays import (
    AnyArray,
    Names,
    as_matrix,
    as_numbers,
    as_row,
    column_names,
    index_labels,
)
from ..contexts import temporarily
from ..kinds import ADDED, saved_as
from ..labels import Labels
from ..status import is_traced
from .columns import Table
from .encoding import Encoding, Mask, Variable, coded_terms, require_room
from .terms import Term, spans, with_baselines


@saved_as("schema")
@dataclasses.dataclass(frozen=True)
class Schema:
    """Names, labels and terms, kept on the host. Compiled queries get only its `bare` form.

    Without `terms`, each column is one. Without an `encoding`, a frame's columns are numbers.
    `n_dropped` counts the training rows that were left out for missing values.
    """

    feature_names: Names = None
    labels: Labels | None = None
    terms: tuple[Term, ...] | None = dataclasses.field(default=None, metadata=ADDED)
    encoding: Encoding | None = dataclasses.field(default=None, metadata=ADDED)
    n_dropped: int = dataclasses.field(default=0, metadata=ADDED)

    @classmethod
    def learned(
        cls,
        table: Table,
        products: Sequence[Sequence[Variable]],
        weight: np.ndarray,
        rows: Mask,
        has_intercept: bool = True,
    ) -> "Schema":
        """For terms that are `products` of variables. Levels are those that occur in `rows`."""
        variables = dict.fromkeys(v for product in products for v in product)
        trained = {v: v.trained(table, weight, rows) for v in variables}
        terms = coded_terms([[trained[v] for v in p] for p in products], has_intercept)
        require_room(len(table), terms)
        encoding = Encoding(tuple(trained.values()))
        return cls(encoding.names(terms), None, terms, encoding)

    @property
    def dropped_note(self) -> str:
        return f"{self.n_dropped:,} rows with missing values were left out."

    def with_labels(self, labels: Labels | None) -> "Schema":
        return dataclasses.replace(self, labels=labels)

    def column_names(self, p: int) -> tuple[str, ...]:
        return self.feature_names or tuple(f"x{j}" for j in range(p))

    def all_terms(self, p: int) -> tuple[Term, ...]:
        return self.terms or tuple(Term((name,)) for name in self.column_names(p))

    def term_ids(self, p: int) -> np.ndarray:
        sizes = [term.size for term in self.all_terms(p)]
        return np.repeat(np.arange(len(sizes)), sizes)

    def factor_columns(self, p: int) -> np.ndarray:
        """Whether each column belongs to a term with a factor."""
        return np.array([term.has_factor for term in self.all_terms(p)])[
            self.term_ids(p)
        ]

    def columns_of(self, name: str) -> slice | None:
        """Those of the term of this name, however its spaces and factors are arranged."""

        def key(text: str) -> list[str]:
            return sorted("".join(text.replace("^", "**").split()).split(":"))

        terms = list(spans(self.terms or ()))
        exact = [own for term, own in terms if term.name == name]
        alike = [own for term, own in terms if key(term.name) == key(name)]
        return next(iter(exact + alike), None)

    @property
    def _n_restored(self) -> int:
        return sum(term.restored for term in self.terms or ())

    def with_every_level(self) -> "Schema":
        """With an indicator for each level, so that all levels lie equally far apart."""
        if self.terms is None or self.feature_names is None or self._n_restored:
            return self
        terms, names = [], []
        for term, columns in spans(self.terms):
            terms.append(dataclasses.replace(term, restored=term.baseline is not None))
            names += [term.baseline] if term.baseline else []
            names += self.feature_names[columns]
        return dataclasses.replace(self, feature_names=tuple(names), terms=tuple(terms))

    def bare(self) -> "Schema":
        """What compiled code needs of it, so that new names seldom compile anything."""
        return Schema(terms=self.terms) if self._n_restored else NO_SCHEMA

    def rows(self, name: str, X: Any, live: Mask | None = None) -> AnyArray:
        """Any rows as the fit saw its own. Only those that are `live` must have known levels."""
        if self.encoding is None or (table := Table.of(name, X)) is None:
            rows = as_matrix(name, X, self.feature_names)
        else:
            nulls = live is None and self.n_dropped > 0
            live = np.ones(len(table), bool) if live is None else live
            rows = self.encoding.matrix(table, self.terms or (), live, nulls)
        if not (self.terms and self._n_restored):
            return rows
        # Folds and resamples hand every fit the same columns, which have contrasts.
        narrow = sum(term.size - term.restored for term in self.terms)
        return with_baselines(rows, self.terms) if rows.shape[1] == narrow else rows

    def row(self, x: Any) -> Any:
        """One row, as a table or a matrix. A dict, or a pandas row, is matched by name."""
        if self.encoding is not None and (isinstance(x, dict) or index_labels("x", x)):
            return {key: [value] for key, value in x.items()}
        return as_row(x, self.feature_names)

    def arguments(
        self, X: Any, given: dict[str, Any], *wanted: str, live: Any = True
    ) -> dict[str, Any]:
        """`given`, and whichever of those `wanted` it lacks and the formula reads from `X`."""
        if self.encoding is None or not self.encoding.per_row:
            return given
        lacking = [(k, v) for k, v in self.encoding.per_row if given.get(k) is None]
        lacking = [(k, v) for k, v in lacking if k in wanted]
        if not lacking or (table := Table.of("X", X)) is None:
            return given
        return given | Encoding((), (), tuple(lacking)).arguments(table, live)


NO_SCHEMA = Schema()

_described: contextvars.ContextVar[tuple[tuple[Any, Schema], ...]]
_described = contextvars.ContextVar("described", default=())


def described(rows: Any, schema: Schema) -> contextlib.AbstractContextManager[None]:
    """Inside, a fit that is given this very array takes it to have this schema.

    So it stays a plain array, traced or not, on its way through a user's function.
    """
    return temporarily(_described, ((rows, schema), *_described.get()))


def live_rows(weight: Any, n: int) -> Mask:
    """The rows in which a bad value is known to be an error."""
    weight = None if weight is None else as_numbers("sample_weight", weight)
    if weight is None or is_traced(weight) or np.shape(weight) != (n,):
        return np.full(n, weight is None)
    return np.asarray(weight) != 0


def training_rows(
    X: Any, weight: Any, rows: Mask | None = None, has_intercept: bool = True
) -> tuple[AnyArray, Schema]:
    """`X` as numbers, with its factors encoded. Levels are those in `rows`, or in any."""
    for known, schema in _described.get():
        if known is X and schema != NO_SCHEMA:
            return as_matrix("X", X), schema.with_labels(None)
    if (names := column_names(X)) is None:
        return as_matrix("X", X), NO_SCHEMA
    table = Table.of("X", X)
    if not (table and table.has_factor):
        return as_matrix("X", X), Schema(names)
    rows = np.ones(len(table), bool) if rows is None else rows
    schema = Schema.learned(
        table, [[Variable(name)] for name in names], 1.0 * rows, rows, has_intercept
    )
    return schema.rows("X", X, live_rows(weight, len(table))), schema


def schema_of(model: Any) -> Schema:
    """That of the rows which `model` takes. It may be a pipeline, or the user's own."""
    found = getattr(model, "_schema", None)
    return Schema(getattr(model, "feature_names", None)) if found is None else found
