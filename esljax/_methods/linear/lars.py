"""Least angle regression, its lasso modification and forward stagewise (ESL 3.4.4, 3.8.1)."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..._contract.compiling import program
from ..._contract.data import Data
from ..._contract.linear import SparseRegressor
from ..._contract.model import with_schema
from ..._contract.path import PenaltyPath
from ..._contract.run import run_light
from ..._contract.sample import Sample, regression_sample
from ..._contract.settings import (
    Setting,
    design_options,
    nonnegative,
    penalty_factors,
    size,
    switch,
)
from ..._contract.status import Status, flag, report, worst
from ..._contract.table_calls import takes_formula
from ..._contract.tables.schema import Schema
from ..._numerics.floats import divide, fill
from ..._solvers.orthogonal.least_angle import Variant, follow_path
from ..._solvers.orthogonal.unit_problem import UnitProblem
from ..engine.fit import column_scale

# The default number of steps for each column that can be active at once.
_STEPS_PER_COLUMN = {"lar": 1, "lasso": 4, "stagewise": 16}
_CUT_SHORT = (
    "the path stopped before alpha reached 0. Its knots are exact, but nothing is known "
    "below the last. Raise max_steps."
)


class LarsModel(SparseRegressor, kind="lars"):
    """A point on a piecewise linear path."""

    _remedies = {Status.NOT_CONVERGED: _CUT_SHORT}


class LarsPath(PenaltyPath, kind="lars_path"):
    """The knots of a piecewise linear path. Those past `n_steps` repeat the last.

    With several responses, each has its own knots, and `alphas` is (steps, t).
    """

    n_steps: Int[Array, "*t"]
    rss: Float[Array, "steps *t"]
    # Where each segment starts. That equals the knot before, but a knot at which
    # several events tie has one derivative on each side.
    _start_coef: Float[Array, "steps p *t"]
    _start_level: Float[Array, "steps *t"]

    _remedies = {Status.NOT_CONVERGED: _CUT_SHORT}
    _takes_grid = False

    def at(self, alpha: Any) -> LarsModel:
        """The model at a penalty, a scalar or (t,). Below a path cut short it is NaN."""
        self._require_single()
        alpha = nonnegative("alpha", alpha, {(), self.n_steps.shape})
        model = _interpolate(with_schema(self, Schema()), alpha)
        return report(with_schema(model, self.models.schema))


@program()
def _interpolate(path: LarsPath, setting: Setting) -> LarsModel:
    alpha, valid = setting.cleaned(path.alphas.dtype)
    status = worst(path.models.status, flag(Status.BAD_INPUT, ~valid))
    path = fill(path, status >= Status.TOO_FEW_ROWS, 0)
    models, alphas = path.models, path.alphas
    reached = alphas <= alpha
    end = reached.argmax(axis=0)

    def pick(values: Array, step: Array = end) -> Array:
        steps = jnp.broadcast_to(step, (1, *values.shape[1:]))
        return jnp.take_along_axis(values, steps, axis=0)[0]

    share = divide(
        alpha - pick(alphas), pick(alphas, jnp.maximum(end - 1, 0)) - pick(alphas)
    )
    missing = ~reached[-1].all()
    model = LarsModel(
        worst(status, flag(Status.NOT_CONVERGED, missing)),
        coef=pick(models.coef) + share * (pick(path._start_coef) - pick(models.coef)),
        center=models.center[0],
        level=pick(models.level)
        + share * (pick(path._start_level) - pick(models.level)),
        fit_intercept=models.fit_intercept,
        alpha=alpha,
    )
    return fill(model, missing | (status >= Status.TOO_FEW_ROWS), jnp.nan)


@takes_formula
def lars_path(
    X: Any,
    y: Any,
    *,
    lasso: bool = True,
    max_steps: int | None = None,
    sample_weight: Any = None,
    penalty_factor: Any = None,
    standardize: bool = False,
    fit_intercept: bool = True,
) -> LarsPath:
    """Every knot of least angle regression (ESL Algorithms 3.2 and 3.2a).

    With `lasso`, a coefficient that reaches zero leaves, and `path.at(alpha)` minimises
    `RSS/2n + alpha·Σ penalty_factor·|b|`. `X` is (n, p), and `y` is (n,) or (n, t). The
    path has `max_steps + 1` entries: by default min(n, p) steps for plain LAR, and four
    times as many for the lasso. If they run out, the status is `NOT_CONVERGED`. It is
    differentiable in the data, the weights and the penalties, with the order of events
    held fixed.

    >>> path = esl.lars_path(X, y)
    >>> print(path.n_steps, path.df[:4], path.at(0.3).coef != 0)
    3 [0 1 2 3] [ True False  True]
    """
    sample = regression_sample(X, y, sample_weight)
    variant: Variant = "lasso" if switch("lasso", lasso) else "lar"
    return _run(sample, variant, max_steps, penalty_factor, fit_intercept, standardize)


@takes_formula
def forward_stagewise(
    X: Any,
    y: Any,
    *,
    max_steps: int | None = None,
    sample_weight: Any = None,
    penalty_factor: Any = None,
    standardize: bool = False,
    fit_intercept: bool = True,
) -> LarsPath:
    """Forward stagewise regression in the limit of small steps (ESL Algorithm 3.2b).

    Each step nudges the coefficient of the column most correlated with the residual.
    The limit is piecewise linear, and is found exactly; `alphas` holds the largest
    |xᵀr|/n at each knot. Shapes, status and derivatives are as for `lars_path`, and
    `max_steps` defaults to 16·min(n, p).

    >>> path = esl.forward_stagewise(X, y)
    >>> print(path.n_steps, path.at(0.0).coef.round() + 0)
    3 [ 2.  0. -1.]
    """
    sample = regression_sample(X, y, sample_weight)
    options = fit_intercept, standardize
    return _run(sample, "stagewise", max_steps, penalty_factor, *options)


def _run(
    sample: Sample, variant: Variant, max_steps: Any, factor: Any, *options: Any
) -> LarsPath:
    if max_steps is None:
        max_steps = _STEPS_PER_COLUMN[variant] * min(sample.X.shape)
    return run_light(
        _fit,
        sample,
        penalty_factors(factor, sample.n_columns, sample.schema.feature_names),
        variant=variant,
        max_steps=size("max_steps", max_steps),
        **design_options(*options),
    )


def _fit(
    data: Data,
    factor: Array,
    *,
    variant: Variant,
    max_steps: int,
    fit_intercept: bool,
    standardize: bool,
) -> LarsPath:
    problem = UnitProblem.of(data, fit_intercept, standardize)
    A, y_scale = problem.A, problem.response.scale
    # Penalties relative to the longest column's keep λ near one in any units.
    unit = problem.design.penalty_unit
    reference = jax.lax.stop_gradient((problem.sizes * unit).max())
    reference = jnp.where(reference > 0, reference, 1)
    weight = factor * jnp.where(problem.sizes > 0, unit / reference, 1)

    knots, n_steps, status = problem.each_response(
        lambda y: follow_path(A, y, weight, problem.noise, variant, max_steps)
    )
    status = worst(status)
    alphas, start = knots.lam * y_scale / reference, problem.coefficients(knots.start)
    models = LarsModel(
        # The knots of a path cut short are sound.
        jnp.full(max_steps + 1, flag(Status.SINGULAR, status == Status.SINGULAR)),
        *problem.coefficients(knots.b),
        fit_intercept=fit_intercept,
        alpha=alphas,
    )
    rss = knots.rss * y_scale * y_scale * data.n
    return LarsPath(
        status,
        models,
        alphas,
        n_steps,
        rss,
        start.coef,
        start.level,
        column_scale=column_scale(data, standardize),
    )
