"""Which columns of an additive model are smooth, and what its terms are called."""

from typing import Any, NamedTuple

import numpy as np

from ..._contract.kinds import saved_as
from ..._contract.printing import first_few
from ..._contract.sample import Sample
from ..._contract.settings import size
from ..._contract.tables.formulas import SmoothRequest
from ..._contract.tables.schema import Schema
from ..._contract.tables.terms import CONTRASTS, spans
from ..bases.some_columns import column_position
from ..bases.step import require_room

_FEWEST_KNOTS, _MOST_KNOTS, _TENSOR_KNOTS = 3, 200, 5
_MOST_COEFFICIENTS = 2000


@saved_as("smooth_term")
class Smooth(NamedTuple):
    """A spline in one column or two, with `n_knots` in each.

    `by` holds the indicators of a factor's levels but the first. Each level then has a curve.
    """

    columns: tuple[int, ...]
    n_knots: int
    by: tuple[int, ...]

    @property
    def size(self) -> int:
        """The coefficients of one curve, which has no constant."""
        return self.n_knots ** len(self.columns) - 1

    @property
    def n_curves(self) -> int:
        return len(self.by) + 1


@saved_as("additive_layout")
class Layout(NamedTuple):
    """The columns of each `linear` term, and the `smooths`. The design has them in that order."""

    linear: tuple[tuple[int, ...], ...]
    smooths: tuple[Smooth, ...]

    @classmethod
    def checked(cls, sample: Sample, smooth: Any, n_knots: Any) -> "Layout":
        schema, p = sample.schema, sample.n_columns
        requests = _requests(smooth, schema, p)
        counts = list(n_knots) if isinstance(n_knots, list | tuple) else None
        if counts is not None and len(counts) != len(requests):
            raise ValueError(
                f"n_knots must be one number, or one for each of {len(requests)} smooths."
            )
        smooths = []
        for i, request in enumerate(requests):
            own = counts[i] if request.n_knots is None and counts else request.n_knots
            count = size(
                "n_knots",
                n_knots if own is None else own,
                least=_FEWEST_KNOTS,
                most=_MOST_KNOTS,
            )
            found = _resolved(request, count, schema, p)
            narrowed = own is None and len(found.columns) > 1
            smooths.append(
                found._replace(n_knots=min(count, _TENSOR_KNOTS)) if narrowed else found
            )
        used = [j for own in smooths for j in own.columns]
        if twice := [j for j in used if used.count(j) > 1]:
            raise ValueError(
                f"Column {schema.column_names(p)[twice[0]]!r} is in two smooths, which the data "
                "could not tell apart. Keep one: a surface, or a curve for each level, holds the "
                "plain curve too."
            )
        others = (
            tuple(j for j in range(p)[own] if j not in used)
            for _, own in spans(schema.all_terms(p))
        )
        return cls(tuple(filter(None, others)), tuple(smooths))._with_room(
            len(sample.X)
        )

    def _with_room(self, n_rows: int) -> "Layout":
        if (count := sum(self.sizes)) > _MOST_COEFFICIENTS:
            raise ValueError(
                f"gam takes at most {_MOST_COEFFICIENTS:,} coefficients, and these terms have "
                f"{count:,}. Lower n_knots, or use fewer columns."
            )
        require_room(n_rows, count, "Lower n_knots")
        return self

    @property
    def linear_columns(self) -> np.ndarray:
        return np.array([j for term in self.linear for j in term], int)

    @property
    def curves(self) -> list[tuple[Smooth, int]]:
        """Each with its level, which counts from zero."""
        return [(own, level) for own in self.smooths for level in range(own.n_curves)]

    @property
    def sizes(self) -> list[int]:
        """How many coefficients each term has."""
        return [*map(len, self.linear), *(own.size for own, _ in self.curves)]

    @property
    def parts(self) -> list[slice]:
        """Each term's columns of the design."""
        ends = np.cumsum(self.sizes).tolist()
        return [
            slice(end - count, end) for end, count in zip(ends, self.sizes, strict=True)
        ]

    @property
    def n_penalties(self) -> int:
        return sum(len(own.columns) for own, _ in self.curves)

    def names(self, schema: Schema, p: int) -> tuple[str, ...]:
        """One for each term."""
        columns, terms = schema.column_names(p), schema.all_terms(p)
        term_of = [terms[i] for i in schema.term_ids(p)]
        found = [
            term_of[own[0]].name
            if len(own) == term_of[own[0]].size
            else columns[own[0]]
            for own in self.linear
        ]
        for own, level in self.curves:
            name = f"{'s' if len(own.columns) == 1 else 'te'}"
            name += f"({', '.join(columns[j] for j in own.columns)})"
            if own.by:
                name += f":{columns[own.by[level - 1]] if level else term_of[own.by[0]].baseline}"
            found.append(name)
        return tuple(found)


def _requests(smooth: Any, schema: Schema, p: int) -> list[SmoothRequest]:
    if smooth is None:
        by_formula = schema.encoding is not None and bool(schema.encoding.response)
        smooth = [] if by_formula else np.flatnonzero(~schema.factor_columns(p))
    entries = smooth.tolist() if hasattr(smooth, "tolist") else smooth
    entries = entries if isinstance(entries, list | tuple | range) else [entries]
    return [
        entry
        if isinstance(entry, SmoothRequest)
        else _pair(tuple(entry), schema)
        if isinstance(entry, list | tuple)
        else SmoothRequest((entry,))
        for entry in entries
    ]


def _pair(entry: tuple[Any, ...], schema: Schema) -> SmoothRequest:
    if len(entry) != 2:
        raise ValueError(
            f"An entry of smooth must be a column or a pair, not {entry!r}."
        )
    is_factor = _indicators(entry[1], schema)
    return SmoothRequest(entry[:1], entry[1]) if is_factor else SmoothRequest(entry)


def _indicators(name: Any, schema: Schema) -> tuple[int, ...]:
    """The columns of the factor of this name, or none."""
    for term, own in spans(schema.terms or ()):
        if term.variables == (name,) and term.codings == (CONTRASTS,):
            return tuple(range(own.start, own.stop))
    return ()


def _resolved(request: SmoothRequest, n_knots: int, schema: Schema, p: int) -> Smooth:
    names, numeric = schema.column_names(p), ~schema.factor_columns(p)
    columns = tuple(
        column_position("smooth", column, names) for column in request.columns
    )
    for column, j in zip(request.columns, columns, strict=True):
        if not (0 <= j < p and numeric[j]):
            known = first_few([names[k] for k in np.flatnonzero(numeric)])
            raise ValueError(
                f"A smooth needs one of the numeric columns {known}, not {column!r}."
            )
    if not (by := _indicators(request.by, schema)) and request.by is not None:
        raise ValueError(
            f"by must name a factor, and {request.by!r} is not one. Write it in C()."
        )
    return Smooth(columns, n_knots, by)
