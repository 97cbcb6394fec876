"""Pictures of a classifier's scores and mistakes."""

import numpy as np
from matplotlib.axes import Axes

from .._assessment.scores import ConfusionMatrix, RocCurve
from .._contract.status import check
from ._shared import axes_or_new, legend, plain, require_drawable

# With more classes, the counts would not fit their cells.
_MOST_NUMBERED = 15


def roc_curve(result: RocCurve, *, label: str = "", ax: Axes | None = None) -> Axes:
    """The curve from `esljax.roc_curve`, with its area (ESL Figure 9.6).

    Draw several on one `ax`, each with a `label`, to compare them.
    """
    require_drawable(result, RocCurve, "the result of esljax.roc_curve")
    check(result)
    ax = axes_or_new(ax)
    if not ax.lines:
        ax.plot([0, 1], [0, 1], color="0.7", linewidth=0.8, gid="chance")
    name = f"{plain(label)}, " * bool(label) + f"AUC {result.auc:.3f}"
    ax.plot(
        result.false_positive_rate, result.true_positive_rate, label=name, gid="roc"
    )
    legend(ax, [line for line in ax.lines if line.get_gid() == "roc"])
    ax.set(xlabel="false positive rate", ylabel="true positive rate", aspect="equal")
    return ax


def confusion_matrix(result: ConfusionMatrix, *, ax: Axes | None = None) -> Axes:
    """The counts from `esljax.confusion_matrix`, shaded by their share of each true class."""
    require_drawable(result, ConfusionMatrix, "the result of esljax.confusion_matrix")
    counts, names = np.asarray(result.counts, float), [*map(plain, result.classes)]
    totals = counts.sum(axis=1, keepdims=True)
    shares = counts / np.where(totals > 0, totals, 1)
    ax = axes_or_new(ax)
    ax.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for (row, column), count in (
        np.ndenumerate(counts) if len(names) <= _MOST_NUMBERED else ()
    ):
        color = "white" if shares[row, column] > 0.55 else "black"
        ax.text(column, row, f"{count:.6g}", ha="center", va="center", color=color)
    crowded = sum(map(len, names)) > 40
    ax.set_xticks(range(len(names)), names, rotation=90 * crowded)
    ax.set_yticks(range(len(names)), names)
    ax.set(xlabel="predicted", ylabel="true")
    return ax
