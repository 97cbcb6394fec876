"""Tests of a smaller model against a larger one (ESL 3.2, 4.4.2)."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._contract.arrays import AnyArray, as_numbers
from ..._contract.data import Data
from ..._contract.printing import number, probability
from ..._contract.run import run_closed_form
from ..._contract.sample import Sample, regression_sample
from ..._contract.settings import bounded, switch
from ..._contract.status import (
    Result,
    Status,
    advice_lines,
    flag,
    is_printable,
    is_traced,
    worst,
)
from ..._contract.table_calls import takes_formula
from ..._numerics import tails
from ..._numerics.centering import root_mean_square
from ..._numerics.floats import divide, eps, fill
from ..._numerics.linalg import cholesky_inverse, svd
from ..bases.some_columns import column_position
from ..linear.least_squares import fit_ols
from .gaussian import FIT_ROUNDINGS, GaussianFit, Noise
from .inputs import ADD_ROWS, are_precisions

# A singular value of a contrast within this many roundings of the largest is zero.
_ROUNDINGS = 30
# A contrast may or may not have a column for the intercept, so columns are not padded.
_run = run_closed_form._replace(padded="n")


class HypothesisTest(Result, kind="hypothesis_test"):
    """A statistic, its upper tail, and the number of restrictions tested, `df`.

    `df_residual` belongs to the larger model; it is the denominator's in an F test.
    """

    statistic: Float[Array, "*t"]
    p_value: Float[Array, "*t"]
    log_p_value: Float[Array, "*t"]
    df: Float[Array, ""]
    df_residual: Float[Array, ""]
    law: str = eqx.field(static=True)

    _remedies = {
        Status.NOT_CONVERGED: (
            "a fit is not at its maximum. Raise max_iter, or loosen tol. Two results of "
            "maximum_likelihood must also be nested, and be fitted to the same rows."
        ),
        Status.SINGULAR: (
            "singular: columns are constant or collinear, or the contrast is empty or "
            "contradicts itself. If nothing is left to test, the p-value is NaN. Or "
            "rounding blurs a likelihood ratio on so many rows, which float64 mends."
        ),
        Status.NOT_FINITE: "the statistic is not finite: both models fit the response exactly.",
        Status.TOO_FEW_ROWS: ADD_ROWS,
    }

    def __repr__(self) -> str:
        """A line for each response."""
        if not is_printable(self):
            return super().__repr__()
        df = f"{self.df:g}" + f", {self.df_residual:.10g}" * (self.law == "F")
        pairs = zip(np.ravel(self.statistic), np.ravel(self.log_p_value), strict=True)
        lines = [
            f"{self.law}({df}) = {number(x)}, p = {probability(float(p))}"
            for x, p in pairs
        ]
        return "\n".join(lines + advice_lines(self))


@takes_formula
def f_test(
    X: Any,
    y: Any,
    drop: Any = None,
    *,
    contrast: Any = None,
    value: Any = None,
    sample_weight: Any = None,
    weighting: str = "repeats",
    fit_intercept: bool = True,
) -> HypothesisTest:
    """Test that the columns in `drop` add nothing to a least squares fit (ESL 3.13).

    `F = ((RSS₀ − RSS₁) / df) / (RSS₁ / df_residual)`, where `df` is the rank that is lost.
    `drop` holds column indices, or the names of columns, factors or terms, or is a boolean mask
    (p,), which may be traced. An integer is an index if it can be one. Instead of `drop`, pass
    `contrast` to test `contrast @ estimate = value` (zero by default): it has a row for each
    restriction and a column for each coefficient, intercept first, or for the slopes
    alone. A `y` of shape (n, t) gives t tests. They are differentiable in the data, the
    weights and the contrast.

    >>> print(esl.f_test(X, y, drop=[0, 1]).p_value < 0.001)
    True
    """
    sample = regression_sample(X, y, sample_weight)
    options = {
        "precisions": are_precisions(weighting),
        "fit_intercept": switch("fit_intercept", fit_intercept),
    }
    if (drop is None) == (contrast is None) or (contrast is None and value is not None):
        raise ValueError("Pass either drop, or contrast and optionally its value.")
    if contrast is None:
        return _run(_nested_f, sample, dropped_columns(drop, sample), **options)
    widths = sample.n_columns + options["fit_intercept"], sample.n_columns
    shapes = dict.fromkeys([*((None, w) for w in widths), *((w,) for w in widths)])
    rows = bounded("contrast", contrast, shapes)
    count = len(rows.value) if rows.value.ndim == 2 else 1
    target = bounded("value", 0 if value is None else value, [(), (count,)])
    return _run(_contrast_f, sample, rows, target, **options)


def dropped_columns(drop: Any, sample: Sample) -> AnyArray:
    """A mask of columns, so that a new choice of them compiles nothing."""
    names = sample.schema.column_names(p := sample.n_columns)
    if is_traced(drop):
        mask = as_numbers("drop", drop)
        if mask.dtype != bool or mask.shape != (p,):
            raise ValueError(
                f"drop is traced, so it must be a boolean mask of shape ({p},). Close over "
                "indices, or build the mask as jnp.arange(p) == index."
            )
        return mask
    given = np.array(list(drop) if isinstance(drop, set) else drop, object, ndmin=1)
    columns = [c.item() if isinstance(c, np.generic) else c for c in given.tolist()]
    if len(columns) == p and all(isinstance(c, bool) for c in columns):
        mask = np.array(columns)
    else:
        mask = np.zeros(p, bool)
        for column in columns:
            term = sample.schema.columns_of(column) if isinstance(column, str) else None
            if (place := term or column_position("drop", column, names)) == p:
                raise ValueError(
                    f"drop holds {column!r}, which is not a column of X, nor a term. Give "
                    f"indices below {p}, a boolean mask of that length, or a frame's names."
                )
            mask[place] = True
    if not mask.any():
        raise ValueError("drop must name at least one column.")
    return mask


def none_then(dropped: Bool[Array, "p"]) -> Bool[Array, "2 p"]:
    """The masks of the larger and the smaller model, which one loop body fits."""
    return jnp.stack([jnp.zeros_like(dropped), dropped])


def fit_without(
    data: Data, masks: Bool[Array, "k p"], *, precisions: bool, fit_intercept: bool
) -> tuple[Any, ...]:
    """The residuals, noise, rank, degrees of freedom and status, without each mask's columns."""

    def one(mask: Array) -> tuple[Any, ...]:
        part = data.without(mask)
        model = fit_ols(part, fit_intercept=fit_intercept)
        fit = GaussianFit.of(part, model, precisions)
        return fit.residual, fit.noise, fit.geometry.rank, fit.df, fit.status

    return lax.map(one, masks)


def _nested_f(data: Data, dropped: Array, **options: bool) -> HypothesisTest:
    residual, noise, rank, df, status = fit_without(data, none_then(dropped), **options)
    larger = Noise(*(values[0] for values in noise))
    # The distance between the two fits is RSS₀ − RSS₁, without the cancellation.
    distance = root_mean_square(residual[1] - residual[0], data.share)
    squares = jnp.where(larger.hides(distance), jnp.nan, (distance / larger.error) ** 2)
    squares = squares.reshape(data.y.shape[1:])
    return outcome(worst(status), squares, rank[0] - rank[1], df[0], law="F")


def _contrast_f(
    data: Data, contrast: Array, value: Array, *, precisions: bool, fit_intercept: bool
) -> HypothesisTest:
    model = fit_ols(data, fit_intercept=fit_intercept)
    fit, p = GaussianFit.of(data, model, precisions), model.n_features
    contrast = jnp.atleast_2d(contrast)
    value = jnp.broadcast_to(value, len(contrast))[:, None]
    slopes, constant = contrast[:, -p:], contrast[:, :-p].sum(axis=1)
    miss = (
        constant[:, None] * model.level
        - value
        + (slopes - jnp.outer(constant, model.center)) @ model.coef.reshape(p, -1)
    )
    M = fit.geometry.coordinates(slopes, constant)

    # Combine the restrictions into `count` that are orthonormal in these coordinates.
    count = _rank(contrast)
    size = lax.stop_gradient(jnp.abs(M).max(axis=1, keepdims=True))
    U, singular, _ = svd(divide(M, size))
    resolved = singular > FIT_ROUNDINGS * eps(M) * singular[0]
    kept = (jnp.arange(len(singular)) < count) & resolved
    combine = divide(U, jnp.where(kept, singular, 0)).T
    M, miss = combine @ divide(M, size), combine @ divide(miss, size)
    hidden = fit.noise.hides(jnp.abs(miss).max(axis=0))
    miss = miss / fit.coordinate_error
    squares = (miss * (cholesky_inverse(M @ M.T + jnp.diag(~kept)) @ miss)).sum(axis=0)

    testable = (
        fit.geometry.estimable(fit.geometry.deviations(slopes, constant)).all()
        & (_rank(jnp.hstack([contrast, value])) == count)
        & (kept.sum() == count)
    )
    squares = jnp.where(hidden, jnp.nan, squares).reshape(data.y.shape[1:])
    return outcome(fit.status, squares, count * testable, fit.df, law="F")


def _rank(matrix: Float[Array, "k q"]) -> Int[Array, ""]:
    """The rank, whatever the units of the rows and the columns."""
    matrix = lax.stop_gradient(matrix)
    for axis in (1, 0):
        matrix = divide(matrix, jnp.abs(matrix).max(axis=axis, keepdims=True))
    singular = jnp.linalg.svd(matrix, compute_uv=False)
    return jnp.sum(singular > _ROUNDINGS * eps(matrix) * singular[0], dtype=jnp.int32)


def outcome(
    status: Array,
    squares: Array,
    count: Array,
    df_residual: Array,
    *,
    law: str,
) -> HypothesisTest:
    """Refer a sum of `count` squares to F if its scale was estimated, and else to χ²."""
    df = jnp.maximum(count, 1).astype(squares.dtype)
    if law == "F":
        statistic, log_p = squares / df, tails.f_log_tail(squares / df, df, df_residual)
    else:
        statistic, log_p = squares, tails.chi_squared_log_tail(squares, df)
    undefined = (count < 1) | (status >= Status.SEPARATED)
    status = worst(
        status,
        flag(Status.SINGULAR, count < 1),
        flag(Status.NOT_FINITE, ~undefined & jnp.isnan(statistic)),
    )
    statistic, p, log_p = fill((statistic, jnp.exp(log_p), log_p), undefined, jnp.nan)
    df = jnp.where(count < 1, 0, df)
    return HypothesisTest(status, statistic, p, log_p, df, df_residual, law)
