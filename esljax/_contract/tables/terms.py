"""Which columns of a design form a term, such as the indicators of one factor."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ..arrays import AnyArray
from ..kinds import saved_as

# How a variable enters a term. Contrasts are the indicators of all levels but the first.
NUMBERS, CONTRASTS, INDICATORS = "numbers", "contrasts", "indicators"


@saved_as("term")
@dataclasses.dataclass(frozen=True)
class Term:
    """Every product of one column from each variable, with the first varying fastest.

    A lone factor with contrasts names the column that it leaves out in `baseline`. Fits that
    measure distance put that column back, first, and the term is then `restored`.
    """

    variables: tuple[str, ...]
    widths: tuple[int, ...] = (1,)
    codings: tuple[str, ...] = (NUMBERS,)
    baseline: str | None = None
    restored: bool = False

    @property
    def name(self) -> str:
        return ":".join(self.variables)

    @property
    def size(self) -> int:
        return math.prod(self.widths) + self.restored

    @property
    def has_factor(self) -> bool:
        return set(self.codings) != {NUMBERS}


def spans(terms: Sequence[Term]) -> Iterator[tuple[Term, slice]]:
    """Each term, with its columns."""
    start = 0
    for term in terms:
        yield term, slice(start, start + term.size)
        start += term.size


def with_baselines(rows: AnyArray, terms: Sequence[Term]) -> AnyArray:
    """`rows`, with the column of each `restored` baseline put back."""
    xp: Any = np if isinstance(rows, np.ndarray) else jnp
    blocks, start = [], 0
    for term in terms:
        block = rows[:, start : (start := start + term.size - term.restored)]
        blocks += [1 - block.sum(axis=1, keepdims=True)] * term.restored + [block]
    return xp.concatenate(blocks, axis=1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Levels:
    """The factors of a design, for compiled code to find the levels that have no rows.

    For each factor with a baseline, `codes` counts its level in each column from one, and is
    zero in columns without it. `main` marks its own indicators.
    """

    codes: Int[Array, "factors p"]
    main: Bool[Array, "factors p"]
    categorical: Bool[Array, "p"]

    @classmethod
    def of(cls, terms: Sequence[Term] | None) -> "Levels | None":
        if terms is None or not any(term.has_factor for term in terms):
            return None
        factors = [t.variables[0] for t in terms if t.baseline and not t.restored]
        places = {name: f for f, name in enumerate(factors)}
        codes: Any = np.zeros(
            (max(len(factors), 1), sum(t.size for t in terms)), np.int32
        )
        main: Any = np.zeros(codes.shape, bool)
        for term, columns in spans(terms):
            levels = np.indices(term.widths).reshape(len(term.widths), -1, order="F")
            for name, coding, level in zip(
                term.variables, term.codings, levels, strict=True
            ):
                if coding == CONTRASTS and name in places:
                    codes[places[name], columns] = level + 1
                    main[places[name], columns] = term.baseline is not None
        categorical: Any = np.repeat(
            [t.has_factor for t in terms], [t.size for t in terms]
        )
        return cls(codes, main, categorical)

    def _gaps(
        self, X: Float[Array, "n p"], live: Bool[Array, "n"]
    ) -> tuple[Bool[Array, "p"], Bool[Array, "factors 1"]]:
        """The empty columns, and the factors whose baseline has no rows."""
        marked = live[:, None] & (X != 0)
        elsewhere = marked.astype(X.dtype) @ jnp.asarray(self.main.T, X.dtype) > 0
        no_baseline = (elsewhere | ~live[:, None]).all(axis=0)
        return self.categorical & ~marked.any(axis=0), no_baseline[:, None]

    def redundant(
        self, X: Float[Array, "n p"], live: Bool[Array, "n"], has_constant: bool
    ) -> Bool[Array, "p"]:
        """Columns to hold at zero. The first level with rows replaces a baseline with none."""
        empty, no_baseline = self._gaps(X, live)
        first = jnp.where(self.main & ~empty, self.codes, X.shape[1] + 1).min(axis=1)
        rebased = (no_baseline & (self.codes == first[:, None])).any(axis=0)
        return empty | (rebased & has_constant)

    def undetermined(
        self, X: Float[Array, "n p"], live: Bool[Array, "n"]
    ) -> tuple[Bool[Array, ""], Bool[Array, "p"]]:
        """Whether the intercept, and each coefficient, has lost its meaning on these rows."""
        empty, no_baseline = self._gaps(X, live)
        affected = no_baseline & (self.codes > 0)
        # In an interaction, the baseline also gives the other variable its meaning.
        interacts = (affected & ~self.main).any()
        return no_baseline.any(), empty | affected.any(axis=0) | interacts
