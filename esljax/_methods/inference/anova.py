"""The analysis of variance: an F test for each term of a least squares fit (ESL 3.2)."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from ..._contract.coefficient_frames import as_frame, coefficient_columns
from ..._contract.data import Data
from ..._contract.printing import aligned, number, one_line, probability
from ..._contract.run import run_closed_form
from ..._contract.sample import Sample, regression_sample, require_one_column
from ..._contract.settings import choice, switch
from ..._contract.status import Result, Status, advice_lines, is_printable, worst
from ..._contract.table_calls import as_fitted, takes_formula
from ..._contract.tables.schema import Schema, described, schema_of
from ..._numerics.centering import root_mean_square
from ..linear.least_squares import LeastSquaresModel
from .hypotheses import fit_without, outcome
from .inputs import are_precisions

_COLUMNS = "df", "sum_of_squares", "statistic", "p_value", "log_p_value"
# Each term takes two fits.
_MOST_TERMS = 1000


class Anova(Result, kind="anova"):
    """An F test for each of the `terms`. Print it for a table.

    A term that adds no rank has a `df` of zero, and NaN for its test.
    """

    df: Float[Array, "terms"]
    sum_of_squares: Float[Array, "terms"]
    statistic: Float[Array, "terms"]
    p_value: Float[Array, "terms"]
    log_p_value: Float[Array, "terms"]
    df_residual: Float[Array, ""]
    rss: Float[Array, ""]
    sequential: bool = eqx.field(static=True)
    schema: Schema = eqx.field(static=True, default=Schema(), repr=False)

    _remedies = {
        Status.NOT_FINITE: "a statistic is not finite: the response is fitted exactly."
    }

    @property
    def terms(self) -> tuple[str, ...]:
        return tuple(term.name for term in self.schema.all_terms(self.df.shape[-1]))

    @property
    def n_dropped(self) -> int:
        """How many rows `missing="drop"` left out."""
        return self.schema.n_dropped

    def to_frame(self, backend: str = "pandas") -> Any:
        """The tests as a "pandas", "polars" or "pyarrow" frame, a row for each."""
        values = {name: getattr(self, name) for name in _COLUMNS}
        return as_frame(coefficient_columns(self.status, self.terms, values), backend)

    def __repr__(self) -> str:
        if not is_printable(self):
            return super().__repr__()
        columns = (self.df, self.sum_of_squares, self.statistic, self.log_p_value)
        rows = zip(self.terms, *(np.asarray(c).tolist() for c in columns), strict=True)
        cells = [
            ["", "df", "sum of squares", "F", "p"],
            *(
                [one_line(t), f"{d:g}", number(s), number(f), probability(p)]
                for t, d, s, f, p in rows
            ),
            ["residual", f"{self.df_residual:.10g}", number(float(self.rss)), "", ""],
        ]
        given = "those before it" if self.sequential else "those that do not contain it"
        lines = [
            f"Analysis of variance: each term, given {given}",
            *map(str.rstrip, aligned(cells)),
        ]
        if self.n_dropped:
            lines.append(self.schema.dropped_note)
        return "\n".join(lines + advice_lines(self))


@takes_formula
def anova(
    X: Any,
    y: Any,
    *,
    kind: str = "sequential",
    sample_weight: Any = None,
    weighting: str = "repeats",
    fit_intercept: bool = True,
) -> Anova:
    """Test each term of a least squares fit, against the error of the fit with them all.

    A term is a column, a factor, or a term of a formula. The "sequential" kind adds them in
    order, as R's `anova` does (type I). The "marginal" kind adds each to all the others that
    do not contain it (type II). The tests are differentiable in the data and the weights.

    In place of a formula, you may pass the `ols` model that it gave.

    >>> print(esl.anova(X, y, kind="marginal").p_value < 0.001)
    [ True False  True]
    """
    if isinstance(X, Result):
        schema = schema_of(X)
        if not (
            isinstance(X, LeastSquaresModel)
            and schema.encoding
            and schema.encoding.response
        ):
            raise ValueError(
                "anova takes X and y, a formula, or an ols model of a formula."
            )
        read = as_fitted(schema, {"X": y, "sample_weight": sample_weight})
        with described(read["X"], schema):
            return anova(
                **read, kind=kind, weighting=weighting, fit_intercept=X.fit_intercept
            )
    sample = regression_sample(X, y, sample_weight)
    require_one_column("y", sample.y)
    sequential = choice("kind", kind, ("sequential", "marginal")) == "sequential"
    return run_closed_form(
        _tests,
        sample,
        _Pairs.of(sample, sequential),
        sequential=sequential,
        precisions=are_precisions(weighting),
        fit_intercept=switch("fit_intercept", fit_intercept),
    )


class _Pairs(eqx.Module):
    """The columns that a larger and a smaller model drop. The first pair drops none."""

    dropped: Bool[Array, "pairs 2 p"]

    @classmethod
    def of(cls, sample: Sample, sequential: bool) -> "_Pairs":
        terms = [
            set(term.variables) for term in sample.schema.all_terms(sample.n_columns)
        ]
        if len(terms) > _MOST_TERMS:
            raise ValueError(
                f"anova takes at most {_MOST_TERMS:,} terms, not {len(terms):,}. Use summary."
            )
        own = np.eye(len(terms), dtype=bool)
        later = (
            np.triu(~own)
            if sequential
            else np.array([[a < b for b in terms] for a in terms])
        )
        pairs = np.pad(np.stack([later, later | own], axis=1), ((1, 0), (0, 0), (0, 0)))
        return cls(pairs[..., sample.schema.term_ids(sample.n_columns)])  # type: ignore[arg-type]


def _tests(data: Data, pairs: _Pairs, *, sequential: bool, **options: bool) -> Anova:
    def compare(dropped: Array) -> tuple[Any, ...]:
        residual, noise, rank, df, status = fit_without(data, dropped, **options)
        sizes = root_mean_square(
            jnp.hstack([residual[1] - residual[0], residual[0]]), data.share
        )
        return (
            sizes,
            rank[0] - rank[1],
            jax.tree.map(lambda a: a[0], (noise, df)),
            worst(status),
        )

    sizes, counts, errors, status = lax.map(jax.checkpoint(compare), pairs.dropped)
    (noise, df), distance, counts = (
        jax.tree.map(lambda a: a[0], errors),
        sizes[1:, 0],
        counts[1:],
    )
    squares = jnp.where(noise.hides(distance), jnp.nan, (distance / noise.error) ** 2)
    tests = jax.vmap(lambda x, count: outcome(worst(status), x, count, df, law="F"))(
        squares, counts
    )
    return Anova(
        worst(status, jnp.where(counts > 0, tests.status, 0)),
        tests.df,
        jnp.where(counts > 0, data.n * distance**2, 0),
        tests.statistic,
        tests.p_value,
        tests.log_p_value,
        df,
        data.n * sizes[0, 1] ** 2,
        sequential,
    )
