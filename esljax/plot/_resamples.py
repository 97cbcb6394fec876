"""Bootstrap distributions."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from .._assessment.resampling.distribution import Bootstrap, entries
from .._contract.settings import size
from ._shared import axes_or_new, given_names, legend, plain, require_drawable

_MOST_ENTRIES = 60
_BINS = 40


def bootstrap(
    result: Bootstrap,
    *,
    select: int | str | Sequence[int | str] | None = None,
    names: Sequence[str] | None = None,
    level: float = 0.95,
    method: str = "percentile",
    ax: Axes | None = None,
) -> Axes:
    """The histogram of each entry of a statistic, with its estimate and its interval.

    Entries are counted through the flattened statistic, and `names` renames them all.
    `select` picks at most 60, by index or by name. One entry fills the axes, and several
    get a row each. `level` and `method` go to `result.interval`.
    """
    require_drawable(result, Bootstrap, "the result of esljax.bootstrap")
    estimate = entries(result.estimate)
    labels = result.terms if names is None else names
    labels = given_names(labels, len(estimate))
    chosen = _chosen(select, labels, dataclasses.replace(result, names=None).terms)
    samples = entries(result.samples, len(result.resample_status))
    samples = samples[np.asarray(result.resample_status) == 0][:, chosen]
    low, high = (entries(end)[chosen] for end in result.interval(level, method))
    estimate, ticks = estimate[chosen], [plain(labels[j]) for j in chosen]
    interval = f"{100 * float(level):.4g}% interval"

    ax = axes_or_new(ax)
    marks: list[Any]
    if len(chosen) == 1:
        ax.stairs(*_histogram(samples[:, 0]), fill=True, alpha=0.5)
        marks = [ax.axvline(estimate[0], color="0.1", label="estimate")]
        marks.append(ax.axvline(low[0], color="0.1", linestyle="--", label=interval))
        ax.axvline(high[0], color="0.1", linestyle="--")
        ax.set(xlabel=ticks[0], ylabel="resamples")
    else:
        places = np.arange(len(chosen))
        for place, column in zip(places, samples.T, strict=True):
            counts, edges = _histogram(column)
            top = place - 0.8 * counts / max(counts.max(), 1)
            ax.stairs(top, edges, baseline=place, fill=True, color="C0", alpha=0.5)
        marks = [*ax.plot(estimate, places, "o", color="0.1", ms=4, label="estimate")]
        marks.append(ax.hlines(places, low, high, color="0.1", label=interval))
        ax.set_yticks(places, ticks)
        ax.set(xlabel="statistic", ylim=(len(chosen) - 0.6, -1))
    legend(ax, marks)
    return ax


def _chosen(select: Any, labels: list[str], indices: Sequence[str]) -> list[int]:
    """An entry goes by its label, or by its index as text, such as "[2]"."""
    places = {
        name: j for own in (indices, labels) for j, name in reversed([*enumerate(own)])
    }
    if select is None:
        select = range(len(labels))
    asked = [select] if np.ndim(select) == 0 else list(select)
    if not 0 < len(asked) <= _MOST_ENTRIES:
        raise ValueError(
            f"{len(asked)} entries cannot be drawn. Choose from 1 to {_MOST_ENTRIES} "
            "with select=."
        )
    if unknown := [a for a in asked if isinstance(a, str) and a not in places]:
        raise ValueError(f"select names {unknown}, but the entries are {labels[:20]}.")
    return [
        places[a]
        if isinstance(a, str)
        else size("select", a, least=0, most=len(labels) - 1)
        for a in asked
    ]


def _histogram(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """NumPy would spread a constant, such as a coefficient never selected, over ±0.5."""
    values = values[np.isfinite(values)]
    if not values.size:
        return np.zeros(1), np.zeros(2)
    return np.histogram(values, np.linspace(values.min(), values.max(), _BINS + 1))
