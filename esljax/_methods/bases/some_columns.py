"""A basis for some of the columns, with the others passed through."""

import itertools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..._contract.printing import first_few
from ..._contract.sample import Sample
from ..._contract.status import warn
from ..._contract.tables.schema import Schema
from ..._contract.tables.terms import Term, spans
from .step import Step


class SomeColumns(Step, kind="some_columns"):
    """The features that `basis` makes of the `chosen` columns, and then the other columns.

    It has the `knots`, `boundary` and `degree` of its basis.
    """

    basis: Any
    chosen: tuple[int, ...] = eqx.field(static=True)
    n_columns: int = eqx.field(static=True)

    @property
    def n_features(self) -> int:
        return self.n_columns

    def __getattr__(self, name: str) -> Any:
        if name not in ("knots", "boundary", "degree"):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")
        return getattr(self.basis, name)

    @property
    def _passed(self) -> np.ndarray:
        return np.setdiff1d(np.arange(self.n_columns), self.chosen)

    @property
    def _outputs(self) -> Schema:
        made, names = self.basis._outputs, self.schema.column_names(self.n_columns)
        passed, terms = np.isin(np.arange(self.n_columns), self._passed), []
        for term, own in spans(self.schema.all_terms(self.n_columns)):
            rest = itertools.compress(names[own], passed[own])
            terms += [term] if passed[own].all() else [Term((name,)) for name in rest]
        return Schema(
            (*made.feature_names, *itertools.compress(names, passed)),
            terms=(*made.all_terms(len(made.feature_names)), *terms),
        )

    def output(self, X: Float[Array, "m p"]) -> Float[Array, "m q"]:
        made = self.basis.output(X[:, np.array(self.chosen)])
        return jnp.concatenate([made, X[:, self._passed]], axis=1)


def on_columns(learn: Callable[[Sample], Any], sample: Sample, columns: Any) -> Any:
    """`learn` of the `columns`, by default all that hold no factor."""
    p, names = sample.n_columns, sample.schema.column_names(sample.n_columns)
    numeric = np.flatnonzero(~sample.schema.factor_columns(p)).tolist()
    chosen = numeric
    if columns is not None:
        asked = np.array(columns, object, ndmin=1).tolist()
        chosen = [column_position("columns", column, names) for column in asked]
    if not chosen or len(set(chosen)) < len(chosen) or not set(chosen) <= set(numeric):
        known = first_few([names[j] for j in numeric])
        raise ValueError(
            f"columns must list some of the numeric columns {known}, each once."
        )
    if chosen == list(range(p)):
        return learn(sample)
    sample.raise_if_bad()
    schema = Schema(tuple(names[j] for j in chosen))
    basis = learn(Sample(sample.X[:, np.array(chosen)], None, sample.weight, schema))
    return SomeColumns(basis.status, basis, tuple(chosen), p, schema=sample.schema)


def column_position(argument: str, column: Any, names: tuple[str, ...]) -> int:
    """Past the last column, if there is no such one.

    Names are kept as text, so an integer may be a name, a position or both.
    """
    p = len(names)
    named = names.index(str(column)) if str(column) in names else p
    is_integer = isinstance(column, int | np.integer) and not isinstance(column, bool)
    if not (is_integer and -p <= column < p):
        return named
    if named not in (p, column % p):
        warn(
            f"{argument} holds {column}, which is taken as a position: the column named "
            f"{names[column]}. For the column named {column}, pass the text '{column}'."
        )
    return int(column) % p
