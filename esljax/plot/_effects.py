"""Pictures of the terms of an additive model."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes

from .._contract.printing import first_few
from .._contract.tables.columns import Table
from .._methods.additive.layout import Smooth
from .._methods.additive.model import AdditiveModel
from .._methods.bases.pipeline import last_fit
from .._methods.inference.inputs import confidence_level
from ._shared import plain, require_drawable

_POINTS, _SURFACE_POINTS, _MOST_TICKS, _MOST_PANELS = 200, 40, 1000, 36
_PANELS_ACROSS, _PANEL_INCHES = 3, (3.6, 2.9)

Rows = Float[np.ndarray, "n p"]


def partial_effects(
    model: Any,
    X: Any,
    *,
    terms: str | Sequence[str] | None = None,
    level: float = 0.95,
    axes: Sequence[Axes] | None = None,
) -> list[Axes]:
    """A panel for each term of a `gam`, on the scale of its linear predictor (ESL Figure 5.4).

    A curve has a pointwise band, and ticks at the rows of `X`. A surface is drawn as contours, and
    a factor as an interval for each level, against the first. `terms` picks some of `model.terms`.
    """
    model, features = last_fit(model)
    require_drawable(model, AdditiveModel, "a model from gam")
    rows = np.asarray(model.schema.rows("X", features(X), _complete(model, X)), float)
    if not len(rows := rows[np.isfinite(rows).all(axis=1)]):
        raise ValueError("X has no complete row to draw.")
    chosen = (
        model.terms if terms is None else [terms] if isinstance(terms, str) else terms
    )
    if not 0 < len(chosen) <= _MOST_PANELS or not set(chosen) <= set(model.terms):
        raise ValueError(
            f"terms must list 1 to {_MOST_PANELS} of the terms {first_few(list(model.terms))}."
        )
    width = NormalDist().inv_cdf((1 + float(confidence_level(level).value)) / 2)
    panels = _new_panels(len(chosen)) if axes is None else list(np.ravel(axes))  # type: ignore[arg-type]
    if len(panels) < len(chosen):
        raise ValueError(f"axes must have one for each of {len(chosen)} terms.")
    layout = model.basis.layout
    for ax, name in zip(panels, chosen, strict=False):
        term = model.terms.index(name)
        if term < len(layout.linear):
            _linear(ax, model, rows, term, width)
        else:
            _smooth(ax, model, rows, term, width)
    return panels[: len(chosen)]


def _complete(model: AdditiveModel, X: Any) -> np.ndarray | None:
    """The `live` mask for `Schema.rows`: if the fit dropped rows, any row may hold nulls."""
    return np.array(False) if model.n_dropped and Table.of("X", X) else None


def _new_panels(count: int) -> list[Axes]:
    across = 2 if count == 4 else min(count, _PANELS_ACROSS)
    down = math.ceil(count / across)
    size = np.multiply(_PANEL_INCHES, (across, down))
    figure = plt.figure(figsize=tuple(size), layout="constrained")
    return [figure.add_subplot(down, across, i + 1) for i in range(count)]


def _effect(
    model: AdditiveModel, rows: Rows, term: int
) -> tuple[np.ndarray, np.ndarray]:
    effects, errors = model.partial_effects(rows)
    return np.asarray(effects)[:, term], np.asarray(errors)[:, term]


def _grid(rows: Rows, columns: Sequence[int], count: int) -> Rows:
    """The first row, with these columns running over their ranges."""
    ranges = [np.linspace(rows[:, j].min(), rows[:, j].max(), count) for j in columns]
    grid = np.repeat(rows[:1], count ** len(columns), axis=0)
    grid[:, list(columns)] = np.stack(np.meshgrid(*ranges), axis=-1).reshape(
        len(grid), -1
    )
    return grid


def _curve(
    ax: Axes, model: AdditiveModel, rows: Rows, term: int, column: int, width: float
) -> None:
    grid = _grid(rows, [column], _POINTS)
    x, (effect, error) = grid[:, column], _effect(model, grid, term)
    ax.fill_between(
        x, effect - width * error, effect + width * error, alpha=0.25, linewidth=0
    )
    ax.plot(x, effect, gid="effect")
    ticks = rows[:: math.ceil(len(rows) / _MOST_TICKS), column]
    floor = ax.get_xaxis_transform()
    ax.plot(
        ticks, 0 * ticks, "|", color="0.3", alpha=0.5, markersize=8, transform=floor
    )
    ax.set_xlabel(plain(model.schema.column_names(model.n_features)[column]))


def _smooth(
    ax: Axes, model: AdditiveModel, rows: Rows, term: int, width: float
) -> None:
    layout = model.basis.layout
    smooth, level = layout.curves[term - len(layout.linear)]
    title = f"{plain(model.terms[term])}, {model.term_df[term]:.1f} df"
    ax.set_title(title, fontsize="medium")
    if not len(rows := _of_level(rows, smooth, level)):
        return
    if len(smooth.columns) == 1:
        _curve(ax, model, rows, term, smooth.columns[0], width)
        return
    grid, shape = _grid(rows, smooth.columns, _SURFACE_POINTS), (_SURFACE_POINTS,) * 2
    across, up = (grid[:, j].reshape(shape) for j in smooth.columns)
    shades = ax.contourf(across, up, _effect(model, grid, term)[0].reshape(shape), 12)
    ax.figure.colorbar(shades, ax=ax)
    some = rows[:: math.ceil(len(rows) / _MOST_TICKS), list(smooth.columns)]
    ax.scatter(some[:, 0], some[:, 1], s=2, color="white", alpha=0.6, linewidths=0)
    names = model.schema.column_names(model.n_features)
    ax.set(
        xlabel=plain(names[smooth.columns[0]]), ylabel=plain(names[smooth.columns[1]])
    )


def _of_level(rows: Rows, smooth: Smooth, level: int) -> Rows:
    return rows[rows[:, list(smooth.by)] @ np.arange(1, smooth.n_curves) == level]


def _linear(
    ax: Axes, model: AdditiveModel, rows: Rows, term: int, width: float
) -> None:
    layout, schema, p = model.basis.layout, model.schema, model.n_features
    columns, part = layout.linear[term], layout.parts[term]
    ax.set_title(plain(model.terms[term]), fontsize="medium")
    if len(columns) == 1 and not schema.factor_columns(p)[columns[0]]:
        _curve(ax, model, rows, term, columns[0], width)
        return
    whole = schema.all_terms(p)[schema.term_ids(p)[columns[0]]]
    names = [whole.baseline] * bool(whole.baseline) + [
        schema.column_names(p)[j] for j in columns
    ]
    values = model.basis_coef[part], np.linalg.norm(model.covariance_root[part], axis=1)
    coef, error = (np.pad(v, (len(names) - len(columns), 0)) for v in values)
    ax.errorbar(
        range(len(names)), coef, width * error, fmt="o", capsize=4, gid="effect"
    )
    labels = [
        plain(name[len(whole.name) + 1 : -1] if whole.baseline else name)
        for name in names
    ]
    ax.set_xticks(range(len(names)), labels, rotation=90 * (sum(map(len, labels)) > 36))
    ax.set_xlim(-0.5, len(names) - 0.5)
