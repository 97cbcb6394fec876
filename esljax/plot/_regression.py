"""Pictures of regressions: the fit in one column, and what it leaves over."""

from statistics import NormalDist
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from .._contract.settings import choice
from .._methods.bases.pipeline import last_fit
from .._methods.inference.diagnostics import diagnostics
from .._methods.inference.inputs import are_precisions, confidence_level
from .._methods.inference.intervals import predict_interval
from .._methods.linear.glm import GLMModel
from .._methods.linear.least_squares import LeastSquaresModel
from .._methods.linear.logistic import LogisticModel
from .._methods.survival.model import CoxModel
from ._shared import Rows, axes_or_new, legend, one_output, plain, require_model

_GRID_POINTS = 400
_NUMBERED_ROWS = 3
# Where a row's number may go, and about how far off its middle is, as shares of the axes.
_SIDES, _LABEL_SIZE = (
    np.array([(1, 0), (-1, 0), (0, 1), (0, -1)]),
    np.array([0.035, 0.03]),
)
_WITH_INTERVALS = LeastSquaresModel, LogisticModel, GLMModel
_KINDS = ("fitted", "qq", "scale", "leverage")


def smooth(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    level: float | None = 0.95,
    sample_weight: Any = None,
    weighting: str = "repeats",
    output: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A regression on one column over its rows, with a pointwise band (ESL Figure 5.9).

    Pass the data that `model` was fitted on. A classifier of two classes shows the probability
    of the second. A smoother's band comes from its `std_error` and the normal law. That of an
    unpenalised linear model, alone or on a basis, comes from `predict_interval`. Both leave out
    bias. Other models get none, as does `level=None`.
    """
    binary = len(getattr(model, "classes", ())) == 2 and hasattr(model, "predict_proba")
    require_model(model, classifier=binary)
    rows = _with_response(model, X, y, sample_weight)
    x, response = rows.numeric_inputs(1, "smooth")[:, 0], one_output(rows.y, 1, output)
    grid = np.linspace(float(x.min()), float(x.max()), _GRID_POINTS)
    queries, (fit, features) = rows.at(grid[:, None]), last_fit(model)
    fitted = model.predict_proba(queries)[:, 1] if binary else model.predict(queries)
    fitted, band = one_output(fitted, 1, output), None
    if level is not None:
        confidence_level(level)
        if isinstance(fit, _WITH_INTERVALS) and not getattr(fit, "alpha", 0):
            found = predict_interval(
                fit,
                features(rows.X),
                model.classes[rows.y] if binary else rows.y,
                features(queries),
                sample_weight=rows.weight,
                weighting=weighting,
                level=level,
            )
            band = [one_output(b, 1, output) for b in (found.conf_low, found.conf_high)]
        elif callable(getattr(fit, "std_error", None)) and not binary:
            error = one_output(fit.std_error(features(queries)), 1, output)
            margin = NormalDist().inv_cdf((1 + float(level)) / 2) * error
            band = [fitted - margin, fitted + margin]

    ax = axes_or_new(ax)
    ax.scatter(x, response, s=8, color="0.6")
    (line,) = ax.plot(grid, fitted, label="fit")
    if level is not None and band is not None:
        shade = ax.fill_between(
            grid, band[0], band[1], color=line.get_color(), alpha=0.25, linewidth=0
        )
        shade.set_label(f"{100 * float(level):.4g}% band")
        legend(ax, [line, shade])
    name = rows.response or "y"
    name = f"probability that {name} is {plain(model.classes[1])}" if binary else name
    ax.set(xlabel=rows.label(0), ylabel=name)
    return ax


def _with_response(
    model: Any, X: Any, y: Any, sample_weight: Any, **per_row: Any
) -> Rows:
    if (rows := Rows.of(model, X, y, sample_weight, **per_row)).y is None:
        raise ValueError(
            "This picture needs y, unless the model was fitted by a formula."
        )
    return rows


def residuals(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    kind: str = "fitted",
    sample_weight: Any = None,
    weighting: str = "repeats",
    offset: Any = None,
    strata: Any = None,
    output: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """One of the four diagnostic pictures of R's `plot.lm`.

    - "fitted": residuals against fitted values, for any regression.
    - "qq": standardised residuals against normal quantiles.
    - "scale": the root of their size against fitted values.
    - "leverage": standardised residuals against leverage.

    The last three need a model that `diagnostics` takes. A two-class logistic fit shows
    standardised Pearson residuals, and log odds as fitted values. A Cox fit shows deviance
    residuals and log hazard ratios, and has no leverage. The three rows with the largest
    residual, or for "leverage" the largest Cook's distance, are numbered.
    """
    choice("kind", kind, _KINDS)
    classifier = hasattr(model, "classes")
    require_model(model, classifier=classifier)
    is_cox = isinstance(last_fit(model).model, CoxModel)
    if is_cox and kind == "leverage":
        raise ValueError("A Cox fit has no leverage. Choose another kind.")
    rows = _with_response(model, X, y, sample_weight, offset=offset, strata=strata)
    repeats = np.ones(len(rows.X)) if are_precisions(weighting) else rows.weight
    if kind == "fitted" and not (classifier or is_cox):
        across = one_output(model.predict(rows.X, **rows.per_row), 1, output)
        up, y_label = one_output(rows.y, 1, output) - across, "residual"
    else:
        fit, features = last_fit(model)
        found = diagnostics(
            fit,
            features(rows.X),
            model.classes[rows.y] if classifier else rows.y,
            sample_weight=rows.weight,
            weighting=weighting,
            **rows.per_row,
        )
        up = one_output(found.standardized_residual, 1, output)
        predict = model.decision_function if classifier else model.predict
        across = one_output(predict(rows.X, **rows.per_row), 1, output)
        y_label = "deviance residual" if is_cox else "standardised residual"
    x_label = "log hazard ratio" if is_cox else f"fitted {rows.response or 'value'}"
    x_label, extremity = "log odds" if classifier else x_label, np.abs(up)

    ax = axes_or_new(ax)
    if kind == "qq":
        across, x_label = _normal_scores(up, repeats), "normal quantile"
        ax.axline((0, 0), slope=1, color="0.3", linewidth=0.8)
    elif kind == "scale":
        up, y_label = np.sqrt(extremity), f"√|{y_label}|"
    else:
        ax.axhline(0, color="0.3", linewidth=0.8)
    if kind == "leverage":
        across, x_label = np.asarray(found.leverage, float), "leverage"
        extremity = one_output(found.cooks_distance, 1, output)
    ax.scatter(across, up, s=10)
    ax.margins(0.12)
    _number_rows(ax, np.column_stack([across, up]), np.argsort(-extremity), rows.index)
    ax.set(xlabel=x_label, ylabel=y_label)
    return ax


def _number_rows(
    ax: Axes, points: np.ndarray, order: np.ndarray, index: np.ndarray
) -> None:
    """Each number goes on the side of its point that is furthest from the others."""
    ax.autoscale_view()
    taken = ax.transLimits.transform(points)
    for i in order[:_NUMBERED_ROWS]:
        places = taken[i] + _SIDES * _LABEL_SIZE
        gaps = np.linalg.norm(
            (places[:, None] - np.delete(taken, i, 0)) / _LABEL_SIZE, axis=2
        )
        room = np.fmin.reduce(gaps, axis=1, initial=np.inf)
        side = np.where(
            ((places > 0.02) & (places < 0.98)).all(axis=1), room, 0
        ).argmax()
        across, up = _SIDES[side]
        ax.annotate(
            str(index[i]),
            tuple(points[i]),
            xytext=(4 * across, 4 * up),
            textcoords="offset points",
            ha=("center", "left", "right")[across],
            va=("center", "bottom", "top")[up],
            fontsize="small",
        )
        taken = np.vstack([taken, places[side]])


def _normal_scores(values: np.ndarray, repeats: np.ndarray) -> np.ndarray:
    """The normal quantile at the middle of each row's share of the weight."""
    (defined,) = np.nonzero(np.isfinite(values))
    order = defined[np.argsort(values[defined])]
    weight, scores = repeats[order].astype(float), np.full(len(values), np.nan)
    shares = (weight.cumsum() - weight / 2) / weight.sum()
    inside = np.clip(shares, np.finfo(float).tiny, 1 - np.finfo(float).eps)
    scores[order] = list(map(NormalDist().inv_cdf, inside))
    return scores
