"""Summaries and tests as text, and summaries as HTML and data frames."""

import decimal
import html
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from .._core.printing import one_line
from .._core.settings import choice
from .._core.status import Result, advice_lines, is_readable

if TYPE_CHECKING:
    from .hypotheses import HypothesisTest
    from .summary import Summary

_COLUMNS = (
    "estimate",
    "std_error",
    "statistic",
    "p_value",
    "log_p_value",
    "conf_low",
    "conf_high",
)


def is_printable(result: Result) -> bool:
    """Whether this is one result, whose values are known."""
    return is_readable(result) and not result.status.ndim


def hypothesis_lines(test: "HypothesisTest") -> str:
    """A line for each response."""
    df = f"{test.df:g}" + f", {test.df_residual:.10g}" * (test.law == "F")
    pairs = zip(
        np.ravel(test.statistic), np.ravel(test.log_p_value).tolist(), strict=True
    )
    lines = [
        f"{test.law}({df}) = {_number(x)}, p = {_probability(p)}" for x, p in pairs
    ]
    return "\n".join(lines + advice_lines(test))


class _Table(NamedTuple):
    """Cells by row. The first row holds the titles, and the first column the terms."""

    caption: str
    cells: list[list[str]]


def summary_table(summary: "Summary") -> str:
    """A block of coefficients for each response or class, with the measures of the fit."""
    lines = []
    for part in _parts(summary):
        lines += [part] if isinstance(part, str) else ["", *_aligned(part)]
    return "\n".join(lines)


def _aligned(table: _Table) -> list[str]:
    first, *widths = (max(map(len, c)) for c in zip(*table.cells, strict=True))
    lines = [
        term.ljust(first)
        + "".join(cell.rjust(w + 2) for cell, w in zip(cells, widths, strict=True))
        for term, *cells in table.cells
    ]
    return [table.caption, *lines] if table.caption else lines


def summary_html(summary: "Summary") -> str | None:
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


def _html_table(table: _Table) -> str:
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


def summary_frame(summary: "Summary", backend: Any) -> Any:
    """A row for each term, within each response or class, within each member."""
    choice("backend", backend, ("pandas", "polars", "pyarrow"))
    if not is_readable(summary):
        raise ValueError(
            "A data frame needs values: make it outside jit, vmap and grad."
        )
    blocks = math.prod(summary.estimate.shape[summary.status.ndim + 1 :])
    shape = summary.status.size, len(summary.terms), blocks
    columns = {
        name: np.asarray(getattr(summary, name)).reshape(shape).swapaxes(1, 2)
        for name in _COLUMNS
    }
    member, block, term = np.indices(columns["estimate"].shape).reshape(3, -1)
    keys: dict[str, Any] = {"member": member} if summary.status.ndim else {}
    if summary.estimate.ndim > summary.status.ndim + 1:
        if (labels := summary.schema.labels) is None:
            keys["response"] = block
        else:
            classes = np.delete(labels.array, summary.baseline_index or 0)[block]
            keys["class"] = list(classes) if classes.dtype == object else classes
    keys["term"] = np.array(summary.terms, object)[term].tolist()
    values = {name: column.flatten() for name, column in columns.items()}
    return nw.from_dict(keys | values, backend=backend).to_native()


def _parts(summary: "Summary") -> list[str | _Table]:
    kind, labels = summary.covariance_type, summary.schema.labels
    method = "Least squares" if labels is None else "Logistic regression"
    parts: list[str | _Table] = [
        f"{method}: n = {summary.n:.10g}, {summary.df_residual:.10g} residual degrees "
        f"of freedom, {kind} standard errors"
    ]
    if labels is None:
        for k in range(summary.sigma.size):
            caption = f"Response {k}" if summary.sigma.ndim else ""
            parts += [_Table(caption, _coefficients(summary, k))]
            parts += ["", _measures(summary, k)]
    else:
        others = list(labels.values)
        baseline = others.pop(summary.baseline_index or 0)
        for k, label in enumerate(others):
            caption = f"Log odds of {label!r} against {baseline!r}"
            parts += [_Table(caption, _coefficients(summary, k))]
        parts += ["", _measures(summary, 0)]
    if summary.ok and np.isnan(summary.estimate).any():
        parts.append("NaN marks a coefficient that these data do not determine.")
    return [*parts, *advice_lines(summary)]


def _coefficients(summary: "Summary", k: int) -> list[list[str]]:
    terms, tail = summary.terms, 50 * (1 - float(summary.level))
    letter = "t" if summary.schema.labels is None else "z"
    columns: list[tuple[str, Any, Callable[[float], str]]] = [
        ("estimate", summary.estimate, _number),
        ("std error", summary.std_error, _number),
        (letter, summary.statistic, _number),
        ("p", summary.log_p_value, _probability),
        (f"{tail:.4g}%", summary.conf_low, _number),
        (f"{100 - tail:.6g}%", summary.conf_high, _number),
    ]
    cells = [["", *map(one_line, terms)]]
    for title, values, show in columns:
        numbers = np.asarray(values).reshape(len(terms), -1)[:, k].tolist()
        cells.append([title, *map(show, numbers)])
    return [list(row) for row in zip(*cells, strict=True)]


def _measures(summary: "Summary", k: int) -> str:
    shown = {"deviance": summary.deviance, "null deviance": summary.null_deviance}
    if summary.schema.labels is None:
        shown = {
            "sigma": summary.sigma,
            "R-squared": summary.r_squared,
            "adjusted": summary.adjusted_r_squared,
        }
    shown |= {"AIC": summary.aic, "BIC": summary.bic}
    return ", ".join(
        f"{name} {_number(np.ravel(values)[k], 6)}" for name, values in shown.items()
    )


def _number(value: float, digits: int = 4) -> str:
    return "NaN" if math.isnan(value) else f"{value:#.{digits}g}".rstrip(".")


def _probability(log_p: float) -> str:
    """From the logarithm, so that a p-value too small for a float still prints."""
    if not log_p < -700 or math.isinf(log_p):
        return _number(math.exp(log_p), 3)
    if log_p < -1e6:
        return f"exp({log_p:.3g})"
    return f"{decimal.Decimal(log_p).exp():.2e}"
