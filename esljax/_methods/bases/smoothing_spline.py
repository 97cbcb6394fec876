"""The cubic smoothing spline (ESL 5.4)."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..._contract.data import Data, weight_beyond
from ..._contract.model import Regressor
from ..._contract.programs import Plan
from ..._contract.run import run_optimized
from ..._contract.sample import regression_sample
from ..._contract.settings import bounded
from ..._contract.status import Status, flag
from ..._contract.table_calls import takes_formula
from ..._numerics.binary_search import searchsorted
from ..._numerics.floats import divide, live_order, safe_sqrt
from ..._numerics.jaxprs import self_tuned
from ..._objective.design import Response
from .spline_evidence import Evidence, join, value
from .spline_filter import sweep_noise
from .spline_penalty import Series, for_df, for_gcv


class _Place(NamedTuple):
    """The knot to the left of each query, and the query's distances in the fit's units."""

    knot: Array
    from_left: Array
    from_right: Array
    beyond: Array


class SmoothingSpline(Regressor, kind="smoothing_spline"):
    """A natural cubic spline with a knot at every row.

    `df` is the trace of the smoother matrix, and `sigma` is `sqrt(RSS / (n - df))`. `gcv`
    and `loo` are the generalised and the leave-one-out mean squared errors. Each has
    an entry per response. The remaining fields are the solution in the fit's own units.
    """

    alpha: Float[Array, "*t"]
    df: Float[Array, "*t"]
    sigma: Float[Array, "*t"]
    gcv: Float[Array, "*t"]
    loo: Float[Array, "*t"]
    knots: Float[Array, "n"]
    weight: Float[Array, "n"]
    x_unit: Float[Array, ""]
    y_center: Float[Array, "*t"]
    y_unit: Float[Array, "*t"]
    freedom: Float[Array, "*t"]
    left: Float[Array, "5 n *t"]
    right: Float[Array, "5 n *t"]

    _plan, _padding = Plan("m n", light=False), {"knots": "edge", "left": "edge"}
    _remedies = {
        Status.TOO_FEW_ROWS: (
            "too few rows. A spline needs two distinct x, and no fewer than its df. "
            "For GCV the weights must sum to more than 2."
        ),
    }

    @property
    def n_features(self) -> int:
        return 1

    def std_error(self, X: Any) -> Float[Array, "m *t"]:
        """`sigma·‖l(x)‖`, the standard deviation of the fit `l(x)·y` (ESL 5.23).

        It takes the penalty as fixed, and leaves out the bias of smoothing.
        """
        return self._evaluate(type(self)._std_error, X)

    def _place(self, X: Float[Array, "m 1"]) -> _Place:
        x, low, high = X[:, 0], self.knots[0], self.knots[-1]
        inside = jnp.where(x < low, low, jnp.where(x > high, high, x))
        after = searchsorted(self.knots, inside, side="right")
        knot = jnp.clip(after - 1, 0, len(self.knots) - 2)
        gaps = inside - self.knots[knot], self.knots[knot + 1] - inside, x - inside
        return _Place(knot, *(gap / self.x_unit for gap in gaps))

    def _each_response(self, function: Callable[..., Array]) -> Float[Array, "m *t"]:
        each = jax.vmap(function, -1, -1) if self.freedom.ndim else function
        return each(self.left, self.right, self.freedom)

    def output(self, X: Float[Array, "m 1"]) -> Float[Array, "m *t"]:
        at = self._place(X)

        def fitted(left: Array, right: Array, freedom: Array) -> Array:
            whole = join(
                Evidence(*left[:, at.knot]).advance(at.from_left, freedom),
                Evidence(*right[:, at.knot + 1]).advance(at.from_right, freedom),
            )
            return value(whole, at.beyond)

        return self.y_center + self.y_unit * self._each_response(fitted)

    def _std_error(self, X: Float[Array, "m 1"]) -> Float[Array, "m *t"]:
        at, gaps = self._place(X), jnp.diff(self.knots) / self.x_unit
        weight_unit = _weight_unit(gaps, self.weight)

        def variance(left: Array, right: Array, freedom: Array) -> Array:
            noises = sweep_noise(gaps, self.weight / weight_unit, freedom)
            places = (at.knot, at.from_left), (at.knot + 1, at.from_right)
            sides, spreads = [], []
            for stored, noise, (knot, gap) in zip(
                (left, right), noises, places, strict=True
            ):
                evidence = Evidence(*stored[:, knot])
                there = type(noise)(*(part[knot] for part in noise))
                sides.append(evidence.advance(gap, freedom))
                spreads.append(there.advance(evidence, gap, freedom))
            # The fit is linear in each side's level and score, whose noises are independent.
            slopes = jax.grad(lambda s: value(join(*s), at.beyond).sum())(sides)
            parts = [
                n.of(s.level, s.score) for n, s in zip(spreads, slopes, strict=True)
            ]
            return parts[0] + parts[1]

        return self.sigma * safe_sqrt(self._each_response(variance) / weight_unit)


@takes_formula
def smoothing_spline(
    X: Any, y: Any, *, df: Any = None, alpha: Any = None, sample_weight: Any = None
) -> SmoothingSpline:
    """Minimise `RSS + alpha·∫f″²` over all functions of one column (ESL 5.9).

    `X` is (n,) or (n, 1), in any order and with ties; `y` is (n,) or (n, t). Give `alpha`,
    or `df`, the trace of the smoother matrix, from 2 to the number of distinct x; either
    is a scalar or (t,). With neither, each response gets the penalty of least generalised
    cross-validation error (ESL 7.52). The solution is exact, takes O(n) time after
    sorting, and is linear beyond the data. It is differentiable in the data, the weights,
    `alpha` and `df`, and through the choice by GCV.

    >>> model = esl.smoothing_spline(X[:, 0], y, df=5)
    >>> print(f"{model.df:.2f}", model.predict([0.0, 9.0]).shape)
    5.00 (2,)
    """
    sample = regression_sample(X, y, sample_weight)
    if sample.n_columns != 1:
        raise ValueError(
            f"X must have one column, not {sample.n_columns}. For an additive model of "
            "several, use gam."
        )
    if (n := len(sample.X)) < 2:
        raise ValueError("X must have at least two rows.")
    if df is not None and alpha is not None:
        raise ValueError("Give df or alpha, not both. With neither, GCV chooses.")
    shapes = {(), sample.response_shape}
    if df is not None:
        df = bounded("df", df, shapes, low=2, high=n)
    if alpha is not None:
        alpha = bounded("alpha", alpha, shapes, low=0, allow_inf=True)
    return run_optimized(_fit, sample, df, alpha)


def _weight_unit(gaps: Array, weight: Array) -> Float[Array, ""]:
    """The mean weight at a distinct x."""
    total = lax.stop_gradient(weight.sum())
    return jnp.where(total > 0, total, 1) / (1 + (gaps > 0).sum()).astype(total.dtype)


def _fit(data: Data, df: Array | None, alpha: Array | None) -> SmoothingSpline:
    # Rows of no weight go last, tied with the last live row, where they change nothing.
    x = data.X[:, 0]
    order = live_order(x, data.weight)
    x, weight = x[order], data.weight[order]
    knots = jnp.where(weight > 0, x, x[data.live.sum() - 1])
    gaps = jnp.diff(knots)
    apart = gaps > 0
    logs = jnp.log(jnp.where(apart, lax.stop_gradient(gaps), 1))
    x_unit = jnp.exp(divide(logs.sum(), apart.sum().astype(x.dtype)))
    weight_unit = _weight_unit(gaps, weight)
    response, y_unit = Response.of(data, fit_intercept=True)
    scaled_y = ((response.values + response.remainder) / y_unit)[order]

    def one(y: Array, df: Array | None, alpha: Array | None) -> dict[str, Any]:
        series = Series(gaps / x_unit, weight / weight_unit, y, weight)
        return _smooth(series, df, alpha, jnp.log(weight_unit) + 3 * jnp.log(x_unit))

    shape = scaled_y.shape[1:]
    settings = jax.tree.map(
        functools.partial(jnp.broadcast_to, shape=shape), (df, alpha)
    )
    fields = (jax.vmap(one, -1, -1) if shape else one)(scaled_y, *settings)
    for name, power in ("sigma", 1), ("gcv", 2), ("loo", 2):
        defined = jnp.isfinite(fields[name])
        rescaled = jnp.where(defined, fields[name], 0) * y_unit**power
        fields[name] = jnp.where(defined, rescaled, jnp.nan)
    too_few = (1 + apart.sum() < (2 if df is None else df.max())) | (
        (weight_beyond(data.n, 2) <= 0) & (df is None and alpha is None)
    )
    return SmoothingSpline(
        flag(Status.TOO_FEW_ROWS, too_few),
        knots=knots,
        weight=weight,
        x_unit=x_unit,
        y_center=response.center,
        y_unit=y_unit,
        **fields,
    )


def _smooth(
    series: Series, df: Array | None, alpha: Array | None, log_unit: Array
) -> dict[str, Any]:
    """The fields of one response. `log_unit` takes a log penalty to the user's units."""
    if alpha is None:
        log_penalty = self_tuned(for_gcv(series)) if df is None else for_df(series, df)
        line = jnp.isinf(log_penalty)
        alpha = jnp.where(
            line, jnp.inf, jnp.exp(jnp.where(line, 0, log_penalty) + log_unit)
        )
    else:
        given = jnp.log(jnp.where(alpha > 0, alpha, 1)) - log_unit
        log_penalty = jnp.maximum(
            jnp.where(alpha > 0, given, -jnp.inf), series.roughest
        )
    sides = series.sides(log_penalty)
    scores = series.scores(sides)
    left, right = (jnp.stack(side.observe(series.weight, series.y)) for side in sides)
    sigma = safe_sqrt(divide(scores.rss, scores.residual_df))
    return {
        "alpha": alpha,
        "df": scores.df,
        "sigma": jnp.where(scores.residual_df > 0, sigma, jnp.nan),
        "gcv": series.gcv(scores),
        "loo": scores.loo,
        "freedom": jnp.exp(-log_penalty),
        "left": left,
        "right": right,
    }
