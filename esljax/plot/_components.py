"""Pictures of principal components."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from .._contract.settings import size
from .._methods.bases.pipeline import last_fit
from .._methods.unsupervised.pca import PrincipalComponents
from ._shared import axes_or_new, legend, plain, require_drawable

_MOST_ARROWS = 15
# Names lie this far apart, as a share of the half-height of the picture.
_NAME_GAP = 0.08


def scree(model: Any, *, ax: Axes | None = None) -> Axes:
    """Each principal component's share of the variance, and their running total."""
    model = last_fit(model).model
    require_drawable(model, PrincipalComponents, "the result of esljax.pca")
    shares, ax = np.asarray(model.explained_variance_ratio), axes_or_new(ax)
    places = np.arange(1, len(shares) + 1)
    bars = ax.bar(places, shares, label="each")
    (line,) = ax.plot(
        places, shares.cumsum(), "o-", color="C1", markersize=4, label="in all"
    )
    legend(ax, [line, bars])
    ax.set(xlabel="component", ylabel="share of the variance", ylim=(0, 1.03))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    return ax


def biplot(
    model: Any, X: Any, *, components: tuple[int, int] = (0, 1), ax: Axes | None = None
) -> Axes:
    """The rows of `X` in two principal components, with an arrow for each column's loadings.

    The arrows share one scale, which is chosen to fill the picture. Only the 15 longest are drawn.
    """
    model, features = last_fit(model)
    require_drawable(model, PrincipalComponents, "the result of esljax.pca")
    shares = np.asarray(model.explained_variance_ratio)
    if np.shape(components) != (2,) or len(shares) < 2:
        raise ValueError("biplot needs two components, such as components=(0, 1).")
    chosen = [size("components", c, least=0, most=len(shares) - 1) for c in components]
    scores = np.asarray(model.transform(features(X)), float)[:, chosen]
    loadings = np.asarray(model.loadings, float)[:, chosen]
    lengths, reach = np.hypot(*loadings.T), np.nanmax(np.abs(scores), initial=0) or 1
    longest = np.argsort(-lengths)[:_MOST_ARROWS]
    tips = loadings[longest] * 0.8 * reach / (lengths.max() or 1)

    ax, names = axes_or_new(ax), model.schema.column_names(model.n_features)
    ax.scatter(scores[:, 0], scores[:, 1], s=8, color="0.65")
    ax.quiver(
        *(0 * tips.T),
        *tips.T,
        angles="xy",
        scale_units="xy",
        scale=1,
        color="C3",
        width=0.004,
    )
    # The names stand in two columns beside the data, so that none can hide another.
    for side in (-1, 1):
        (own,) = np.nonzero(np.where(tips[:, 0] < 0, -1, 1) == side)
        own = own[np.argsort(tips[own, 1])]
        for j, height in zip(
            own, _spread(tips[own, 1], _NAME_GAP * reach), strict=True
        ):
            ax.annotate(
                plain(names[longest[j]]),
                tuple(tips[j]),
                (side * 1.1 * reach, height),
                ha="left" if side > 0 else "right",
                va="center",
                color="C3",
                fontsize="small",
                arrowprops={
                    "arrowstyle": "-",
                    "color": "C3",
                    "alpha": 0.25,
                    "relpos": (side < 0, 0.5),
                },
            )
    labels = [f"PC{c + 1} ({shares[c]:.0%} of the variance)" for c in chosen]
    ax.set(xlabel=labels[0], ylabel=labels[1], aspect="equal")
    ax.set(xlim=(-1.7 * reach, 1.7 * reach), ylim=(-1.1 * reach, 1.1 * reach))
    return ax


def _spread(heights: np.ndarray, gap: float) -> np.ndarray:
    """Rising heights, moved to lie at least `gap` apart about the same mean."""
    steps = gap * np.arange(len(heights))
    moved = np.maximum.accumulate(heights - steps) + steps
    return moved - (moved - heights).sum() / max(len(heights), 1)
