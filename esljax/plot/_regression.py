"""Pictures of regressions: the fit in one column, and what it leaves over."""

from statistics import NormalDist
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from .._contract.settings import choice
from .._methods.inference.diagnostics import diagnostics
from .._methods.inference.inputs import are_precisions, confidence_level
from .._methods.inference.intervals import predict_interval
from .._methods.linear.least_squares import LeastSquaresModel
from ._shared import Rows, axes_or_new, last_fit, legend, one_output, require_model

_GRID_POINTS = 400
_NUMBERED_ROWS = 3
_KINDS = ("fitted", "qq", "scale", "leverage")


def smooth(
    model: Any,
    X: Any,
    y: Any,
    *,
    level: float | None = 0.95,
    sample_weight: Any = None,
    weighting: str = "repeats",
    output: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A regression on one column over its rows, with a pointwise band (ESL Figure 5.9).

    Pass the data that `model` was fitted on. A smoother's band comes from its `std_error`
    and the normal law, and a least squares fit's, alone or on a basis, from
    `predict_interval`. Both leave out bias. Other models get none, as does `level=None`.
    """
    require_model(model, classifier=False)
    rows = Rows.of(model, X, y, sample_weight)
    rows.require_columns(1, "smooth")
    response = one_output(rows.y, 1, output)
    grid = np.linspace(float(rows.X.min()), float(rows.X.max()), _GRID_POINTS)
    fitted = one_output(model.predict(grid[:, None]), 1, output)
    fit, features = last_fit(model)
    band = None
    if level is not None:
        confidence_level(level)
        if isinstance(fit, LeastSquaresModel):
            found = predict_interval(
                fit,
                features(rows.X),
                rows.y,
                features(grid[:, None]),
                sample_weight=rows.weight,
                weighting=weighting,
                level=level,
            )
            band = [one_output(b, 1, output) for b in (found.conf_low, found.conf_high)]
        elif callable(getattr(fit, "std_error", None)):
            error = one_output(fit.std_error(features(grid[:, None])), 1, output)
            margin = NormalDist().inv_cdf((1 + float(level)) / 2) * error
            band = [fitted - margin, fitted + margin]

    ax = axes_or_new(ax)
    ax.scatter(rows.X[:, 0], response, s=8, color="0.6")
    (line,) = ax.plot(grid, fitted, label="fit")
    if level is not None and band is not None:
        shade = ax.fill_between(
            grid, band[0], band[1], color=line.get_color(), alpha=0.25, linewidth=0
        )
        shade.set_label(f"{100 * float(level):.4g}% band")
        legend(ax, [line, shade])
    ax.set(xlabel=rows.label(0), ylabel="y")
    return ax


def residuals(
    model: Any,
    X: Any,
    y: Any,
    *,
    kind: str = "fitted",
    sample_weight: Any = None,
    weighting: str = "repeats",
    output: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """One of the four diagnostic pictures of R's `plot.lm`.

    - "fitted": residuals against fitted values, for any regression.
    - "qq": standardised residuals against normal quantiles.
    - "scale": the root of their size against fitted values.
    - "leverage": standardised residuals against leverage.

    The last three need a model that `diagnostics` takes. A two-class logistic fit shows
    standardised Pearson residuals, and log odds as fitted values. The three rows with
    the largest residual, or for "leverage" the largest Cook's distance, are numbered.
    """
    choice("kind", kind, _KINDS)
    classifier = hasattr(model, "classes")
    require_model(model, classifier=classifier)
    rows = Rows.of(model, X, y, sample_weight)
    repeats = np.ones(len(rows.X)) if are_precisions(weighting) else rows.weight
    if kind == "fitted" and not classifier:
        across = one_output(model.predict(rows.X), 1, output)
        up, y_label = one_output(rows.y, 1, output) - across, "residual"
    else:
        fit, features = last_fit(model)
        found = diagnostics(
            fit,
            features(rows.X),
            model.classes[rows.y] if classifier else rows.y,
            sample_weight=rows.weight,
            weighting=weighting,
        )
        up = one_output(found.standardized_residual, 1, output)
        predict = model.decision_function if classifier else model.predict
        across = one_output(predict(rows.X), 1, output)
        y_label = "standardised residual"
    x_label, extremity = "log odds" if classifier else "fitted value", np.abs(up)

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
    for i in np.argsort(-extremity)[:_NUMBERED_ROWS]:
        ax.annotate(
            str(rows.index[i]),
            (across[i], up[i]),
            xytext=(3, 2),
            textcoords="offset points",
            fontsize="small",
        )
    ax.margins(0.08)
    ax.set(xlabel=x_label, ylabel=y_label)
    return ax


def _normal_scores(values: np.ndarray, repeats: np.ndarray) -> np.ndarray:
    """The normal quantile at the middle of each row's share of the weight."""
    (defined,) = np.nonzero(np.isfinite(values))
    order = defined[np.argsort(values[defined])]
    weight, scores = repeats[order].astype(float), np.full(len(values), np.nan)
    shares = (weight.cumsum() - weight / 2) / weight.sum()
    inside = np.clip(shares, np.finfo(float).tiny, 1 - np.finfo(float).eps)
    scores[order] = list(map(NormalDist().inv_cdf, inside))
    return scores
