"""Pictures of classifiers."""

from typing import Any

import matplotlib
import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array

from .._contract.settings import size
from .._methods.bases.pipeline import last_fit
from .._methods.discriminant.lda import LDAModel
from ._shared import Rows, axes_or_new, legend, plain, require_model

_MOST_PIXELS = 4000
_MOST_IN_LEGEND = 20
_MARGIN = 0.05


def decision_regions(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    sample_weight: Any = None,
    resolution: int = 400,
    ax: Axes | None = None,
) -> Axes:
    """The plane shaded by predicted class, under the rows of `X` (ESL Figure 4.1).

    `model` is any classifier of two columns, and is asked at `resolution`² points. Rows
    are coloured by `y`, or grey without it. Where no class is predicted the plane is blank.
    """
    require_model(model, classifier=True)
    rows = Rows.of(model, X, y, sample_weight)
    points = rows.numeric_inputs(2, "decision_regions")
    pixels = size("resolution", resolution, least=2, most=_MOST_PIXELS)
    low, high = points.min(axis=0).astype(float), points.max(axis=0).astype(float)
    margin = _MARGIN * np.where(high > low, high - low, np.maximum(np.abs(low), 1))
    edges = np.linspace(low - margin, high + margin, pixels + 1)
    grid = np.stack(np.meshgrid(*((edges[1:] + edges[:-1]) / 2).T), axis=-1)
    codes = np.asarray(model.predict_index(rows.at(grid.reshape(-1, 2)))).reshape(
        pixels, pixels
    )

    ax, colors = axes_or_new(ax), _class_colors(len(model.classes))
    # The code of no class, -1, takes the last shade, which is transparent.
    shades = np.vstack([colors * [1, 1, 1, 0.2], np.zeros(4)]).astype(np.float32)
    (left, bottom), (right, top) = edges[[0, -1]]
    extent = left, right, bottom, top
    ax.imshow(shades[codes], extent=extent, origin="lower", aspect="auto")
    if rows.y is None:
        ax.scatter(points[:, 0], points[:, 1], s=8, color="0.4")
    _scatter_classes(ax, points, rows.y, model.classes, colors)
    ax.set(xlabel=rows.label(0), ylabel=rows.label(1))
    return ax


def discriminant_coordinates(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    components: tuple[int, ...] | None = None,
    sample_weight: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """The rows and their class means in an `lda` model's coordinates (ESL Figure 4.8).

    `components` holds the indices of two coordinates, by default the first two. A single
    coordinate, which is all that two classes have, is drawn as a histogram for each class.
    """
    require_model(model, classifier=True)
    lda, features = last_fit(model)
    rows = Rows.of(model, X, y, sample_weight)
    if not isinstance(lda, LDAModel) or rows.y is None:
        raise ValueError("discriminant_coordinates takes an lda model, X and y.")
    shares = np.asarray(lda.explained_variance_ratio)
    asked = range(len(shares))[:2] if components is None else np.ravel(components)
    chosen = [size("components", c, least=0, most=len(shares) - 1) for c in asked]
    if len(chosen) not in (1, 2):
        raise ValueError(f"components must hold one or two indices, not {components}.")
    points = np.asarray(lda.transform(features(rows.X)), float)[:, chosen]
    labels = [f"coordinate {c + 1} ({shares[c]:.0%} of separation)" for c in chosen]

    ax, colors = axes_or_new(ax), _class_colors(len(model.classes))
    members = {code: rows.y == code for code in np.unique(rows.y)}
    if len(chosen) == 1:
        edges = np.histogram_bin_edges(points, 30)
        bars = [
            ax.stairs(
                np.histogram(points[own, 0], edges, weights=rows.weight[own])[0],
                edges,
                fill=True,
                alpha=0.5,
                color=colors[code],
                label=plain(model.classes[code]),
            )
            for code, own in members.items()
        ]
        legend(ax, bars[:_MOST_IN_LEGEND])
        ax.set(xlabel=labels[0], ylabel="rows")
        return ax
    _scatter_classes(ax, points, rows.y, model.classes, colors)
    means = [np.average(points[own], 0, rows.weight[own]) for own in members.values()]
    across, up = np.transpose(means)
    ax.scatter(across, up, s=120, c=colors[list(members)], edgecolors="black")
    ax.set(xlabel=labels[0], ylabel=labels[1])
    return ax


def _class_colors(count: int) -> Float[np.ndarray, "K 4"]:
    """The style's own colours, while there are enough for no two classes to share one."""
    cycle = matplotlib.rcParams["axes.prop_cycle"].by_key().get("color", [])
    if count <= len(cycle):
        return to_rgba_array(cycle[:count])
    return matplotlib.colormaps["turbo"](np.linspace(0, 1, count))


def _scatter_classes(
    ax: Axes, points: np.ndarray, codes: Any, classes: np.ndarray, colors: np.ndarray
) -> None:
    """One scatter in row order, so that no class is drawn wholly over another."""
    if codes is not None:
        ax.scatter(points[:, 0], points[:, 1], s=8, c=colors[codes])
    if len(classes) <= _MOST_IN_LEGEND:
        keys = [
            ax.scatter([], [], s=20, color=color, label=plain(label))
            for label, color in zip(classes, colors, strict=True)
        ]
        legend(ax, keys)
