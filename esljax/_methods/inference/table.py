"""A `Summary`, and its tables as text, HTML and data frames."""

import html
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..._contract.coefficient_frames import Keys, as_frame, coefficient_columns
from ..._contract.kinds import ADDED
from ..._contract.printing import aligned, name_columns, number, one_line, probability
from ..._contract.status import Result, Status, advice_lines, is_printable
from ..._contract.tables.schema import Schema
from ..._objective.family import Family
from ..._objective.gaussian import GAUSSIAN
from ..._objective.multinomial import MULTINOMIAL
from ..._objective.risk_sets import Cox
from .inputs import Inference
from .maximum_likelihood import MaximumLikelihood

_COLUMNS = (
    "estimate",
    "std_error",
    "statistic",
    "p_value",
    "log_p_value",
    "conf_low",
    "conf_high",
)


class Summary(Inference, kind="summary"):
    """Coefficients, intercept first, and the measures of a fit. Print it for a table.

    The first seven arrays have a column for each of t responses, or for each class but
    the baseline if there are more than two. Least squares also has `f_statistic`, which tests
    all its slopes at once. With a sandwich covariance, that is Wald's statistic.
    """

    estimate: Float[Array, "q *t"]
    std_error: Float[Array, "q *t"]
    statistic: Float[Array, "q *t"]
    p_value: Float[Array, "q *t"]
    log_p_value: Float[Array, "q *t"]
    conf_low: Float[Array, "q *t"]
    conf_high: Float[Array, "q *t"]
    covariance: Float[Array, "*t q q"]
    sigma: Float[Array, "*t"]
    r_squared: Float[Array, "*t"]
    adjusted_r_squared: Float[Array, "*t"]
    deviance: Float[Array, "*t"]
    null_deviance: Float[Array, "*t"]
    log_likelihood: Float[Array, "*t"]
    aic: Float[Array, "*t"]
    bic: Float[Array, "*t"]
    n: Float[Array, ""]
    df_residual: Float[Array, ""]
    level: Float[Array, ""]
    covariance_type: str = eqx.field(static=True)
    fit_intercept: bool = eqx.field(static=True)
    baseline_index: int | None = eqx.field(static=True, default=None)
    schema: Schema = eqx.field(static=True, default=Schema(), repr=False)
    f_statistic: Float[Array, "*t"] | None = eqx.field(default=None, metadata=ADDED)
    f_log_p_value: Float[Array, "*t"] | None = eqx.field(default=None, metadata=ADDED)

    _remedies = {
        Status.NOT_FINITE: (
            "some statistics are not finite: the response is constant, fitted exactly or "
            "too large for its dtype, or HC2 or HC3 met a row of leverage 1, which HC1 allows."
        ),
    }

    def _advice(self, status: Status) -> str:
        if status != Status.SEPARATED or self.status.ndim:
            return super()._advice(status)
        lost = (
            np.isnan(np.asarray(self.estimate)).reshape(len(self.terms), -1).any(axis=1)
        )
        if lost.all():
            return super()._advice(status)
        return (
            "the likelihood has no finite maximum, so the estimates that are NaN are infinite. "
            "The others are their limits, and can be used."
            + name_columns(lost, self.terms)
        )

    @property
    def _family(self) -> Family:
        return GAUSSIAN if self.schema.labels is None else MULTINOMIAL

    @property
    def _heading(self) -> str:
        return (
            f"{self._family.title}: n = {self.n:.10g}, {self.df_residual:.10g} residual "
            f"degrees of freedom, {self.covariance_type} standard errors"
        )

    @property
    def f_p_value(self) -> Float[Array, "*t"] | None:
        return None if self.f_log_p_value is None else jnp.exp(self.f_log_p_value)

    @property
    def terms(self) -> tuple[str, ...]:
        """The name of each row: a frame's columns, or x0, x1 and so on."""
        p = self.estimate.shape[self.status.ndim] - self.fit_intercept
        return ("intercept",) * self.fit_intercept + self.schema.column_names(p)

    def to_frame(self, backend: str = "pandas") -> Any:
        """The coefficients as a "pandas", "polars" or "pyarrow" frame, a row for each."""
        return as_frame(self._frame_columns(), backend)

    def _frame_columns(self, members: Keys | None = None) -> dict[str, np.ndarray]:
        labels, values = self.schema.labels, {k: getattr(self, k) for k in _COLUMNS}
        classes = labels and np.delete(labels.array, self.baseline_index or 0)
        return coefficient_columns(self.status, self.terms, values, classes, members)  # type: ignore[arg-type]

    def _further_tables(self) -> "list[TextTable]":
        return []

    def _repr_html_(self) -> str | None:
        return _html(self)

    def __repr__(self) -> str:
        return _text(self) if is_printable(self) else super().__repr__()


class GLMSummary(Summary, kind="glm_summary"):
    """A `Summary` whose `sigma` is the root of the dispersion of its `family`."""

    family: Family = eqx.field(kw_only=True)

    @property
    def _family(self) -> Family:
        return self.family


class CoxSummary(Summary, kind="cox_summary"):
    """Its estimates are log hazard ratios, and its deviances those of the partial likelihood."""

    @property
    def _family(self) -> Family:
        return Cox(efron=True)


class ParameterSummary(Summary, kind="parameter_summary"):
    """That of `maximum_likelihood`, which has no null model to be compared with."""

    _remedies = MaximumLikelihood._remedies

    def _advice(self, status: Status) -> str:
        return Result._advice(self, status)

    @property
    def _family(self) -> Family:
        # Any family without a dispersion will do: it makes the statistics z.
        return MULTINOMIAL

    @property
    def _heading(self) -> str:
        return "Maximum likelihood"


class TextTable(NamedTuple):
    """Cells by row. The first row holds the titles, and the first column the terms."""

    caption: str
    cells: list[list[str]]


def _text(summary: Summary) -> str:
    """A block of coefficients for each response or class, with the measures of the fit."""
    lines = []
    for part in _parts(summary):
        lines += [part] if isinstance(part, str) else ["", *_aligned(part)]
    return "\n".join(lines)


def _aligned(table: TextTable) -> list[str]:
    lines = aligned(table.cells)
    return [table.caption, *lines] if table.caption else lines


def _html(summary: Summary) -> str | None:
    """The same for a notebook, or None where there is no table to show."""
    if not is_printable(summary):
        return None
    parts = [
        _element("p", part) if isinstance(part, str) else _html_table(part)
        for part in _parts(summary)
        if part
    ]
    # Without these classes, notebooks typeset what lies between two dollar signs.
    return "\n".join(['<div class="tex2jax_ignore mathjax_ignore">', *parts, "</div>"])


def _html_table(table: TextTable) -> str:
    titles, *rows = table.cells
    head = "".join(_element("th", title) for title in titles)
    body = "\n".join(
        f"<tr>{_element('th', term)}{''.join(_element('td', c) for c in cells)}</tr>"
        for term, *cells in rows
    )
    caption = _element("caption", table.caption) if table.caption else ""
    return (
        f"<table>{caption}<thead><tr>{head}</tr></thead><tbody>\n{body}</tbody></table>"
    )


def _element(tag: str, text: str) -> str:
    return f"<{tag}>{html.escape(text)}</{tag}>"


def _parts(summary: Summary) -> list[str | TextTable]:
    labels = summary.schema.labels
    parts: list[str | TextTable] = [summary._heading]
    if labels is None:
        overall = _overall_lines(summary)
        for k in range(summary.sigma.size):
            caption = f"Response {k}" if summary.sigma.ndim else ""
            parts += [
                TextTable(caption, _coefficients(summary, k)),
                *summary._further_tables(),
            ]
            parts += ["", _measures(summary, k), *overall[k : k + 1]]
    else:
        others = list(labels.values)
        baseline = others.pop(summary.baseline_index or 0)
        for k, label in enumerate(others):
            caption = f"Log odds of {label!r} against {baseline!r}"
            parts += [TextTable(caption, _coefficients(summary, k))]
        parts += ["", _measures(summary, 0)]
    if summary.schema.n_dropped:
        parts.append(summary.schema.dropped_note)
    if not int(summary.status) and np.isnan(np.asarray(summary.estimate)).any():
        parts.append("NaN marks a coefficient that these data do not determine.")
    return [*parts, *advice_lines(summary)]


def _overall_lines(summary: Summary) -> list[str]:
    if summary.f_statistic is None or summary.f_log_p_value is None:
        return []
    df = float(summary.df_residual)
    count = round(float(summary.n) - df) - summary.fit_intercept
    pairs = zip(
        np.ravel(summary.f_statistic), np.ravel(summary.f_log_p_value), strict=True
    )
    return [
        f"F({count}, {df:.10g}) = {number(x)}, p = {probability(float(p))}"
        for x, p in pairs
    ]


def _coefficients(summary: Summary, k: int) -> list[list[str]]:
    terms, tail = summary.terms, 50 * (1 - float(summary.level))
    letter = "t" if summary._family.free_dispersion else "z"
    columns: list[tuple[str, Any, Callable[[float], str]]] = [
        ("estimate", summary.estimate, number),
        ("std error", summary.std_error, number),
        (letter, summary.statistic, number),
        ("p", summary.log_p_value, probability),
        (f"{tail:.4g}%", summary.conf_low, number),
        (f"{100 - tail:.6g}%", summary.conf_high, number),
    ]
    cells = [["", *map(one_line, terms)]]
    for title, values, show in columns:
        numbers = np.asarray(values).reshape(len(terms), -1)[:, k].tolist()
        cells.append([title, *map(show, numbers)])
    return [list(row) for row in zip(*cells, strict=True)]


def _measures(summary: Summary, k: int) -> str:
    shown: dict[str, Any] = {
        "deviance": summary.deviance,
        "null deviance": summary.null_deviance,
    }
    if summary._family.constant_curvature:
        shown = {
            "sigma": summary.sigma,
            "R-squared": summary.r_squared,
            "adjusted": summary.adjusted_r_squared,
        }
    elif isinstance(summary, ParameterSummary):
        shown = {"log likelihood": summary.log_likelihood}
    elif summary._family.free_dispersion:
        shown["dispersion"] = np.square(summary.sigma)
    elif (theta := getattr(summary._family, "theta", None)) is not None:
        shown["theta"] = theta
    if (
        summary._family.constant_curvature
        or not np.isnan(np.asarray(summary.aic)).all()
    ):
        shown |= {"AIC": summary.aic, "BIC": summary.bic}
    return ", ".join(
        f"{name} {number(np.ravel(values)[k], 6)}" for name, values in shown.items()
    )
