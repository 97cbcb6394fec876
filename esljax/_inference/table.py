"""Summaries and tests as text."""

import decimal
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import equinox as eqx
import numpy as np

from .._core.status import Result, Status, is_traced

if TYPE_CHECKING:
    from .hypotheses import HypothesisTest
    from .summary import Summary


def is_printable(result: Result) -> bool:
    """Whether this is one result, whose values are known."""
    return eqx.is_array(result.status) and not (is_traced(result) or result.status.ndim)


def hypothesis_lines(test: "HypothesisTest") -> str:
    """A line for each response."""
    df = f"{test.df:g}" + f", {test.df_residual:.10g}" * (test.law == "F")
    pairs = zip(
        np.ravel(test.statistic), np.ravel(test.log_p_value).tolist(), strict=True
    )
    lines = [
        f"{test.law}({df}) = {_number(x)}, p = {_probability(p)}" for x, p in pairs
    ]
    return "\n".join(lines + _failure(test))


def _failure(result: Result) -> list[str]:
    status = Status(int(result.status))
    return [f"{status.name}: {result._advice(status)}"] if status else []


def summary_table(summary: "Summary") -> str:
    """A block of coefficients for each response or class, with the measures of the fit."""
    kind, labels = summary.covariance_type, summary.schema.labels
    method = "Least squares" if labels is None else "Logistic regression"
    lines = [
        f"{method}: n = {summary.n:.10g}, {summary.df_residual:.10g} residual degrees "
        f"of freedom, {kind} standard errors"
    ]
    if labels is None:
        for k in range(summary.sigma.size):
            lines += ["", f"Response {k}"] if summary.sigma.ndim else [""]
            lines += [*_coefficients(summary, k), "", _measures(summary, k)]
    else:
        others = list(labels.values)
        baseline = others.pop(summary.baseline_index or 0)
        for k, label in enumerate(others):
            lines += ["", f"Log odds of {label!r} against {baseline!r}"]
            lines += _coefficients(summary, k)
        lines += ["", _measures(summary, 0)]
    if summary.ok and np.isnan(summary.estimate).any():
        lines.append("NaN marks a coefficient that these data do not determine.")
    return "\n".join(lines + _failure(summary))


def _coefficients(summary: "Summary", k: int) -> list[str]:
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
    lines = [name.ljust(max(map(len, terms))) for name in ("", *terms)]
    for title, values, show in columns:
        numbers = np.asarray(values).reshape(len(terms), -1)[:, k].tolist()
        cells = [title, *map(show, numbers)]
        width = max(map(len, cells)) + 2
        lines = [a + b.rjust(width) for a, b in zip(lines, cells, strict=True)]
    return lines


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
