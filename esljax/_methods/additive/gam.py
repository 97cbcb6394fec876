"""Generalised additive models, with their smoothness chosen by REML (ESL 5.6, 9.1)."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..._contract.data import Data, weight_beyond
from ..._contract.routes import Routes
from ..._contract.run import run_light
from ..._contract.settings import nonnegative, stopping
from ..._contract.status import Status, flag, worst
from ..._contract.table_calls import takes_formula
from ..._contract.tables.terms import Levels
from ..._numerics.floats import diagonal_of, divide, eps, safe_sqrt
from ..._numerics.gaussians import log_weights
from ..._numerics.linalg import inverse_root, rounding_level, smallest_eigenvalue
from ..._numerics.serial_lapack import cholesky
from ..._objective.family import Family
from ..._objective.objective import Objective
from ..._solvers.smooth.restricted import Bounds, Restricted, Theta, regular
from ..._solvers.solution import Solution
from ..linear.glm import family_sample, glm_objective
from .basis import Expansion
from .layout import Layout
from .losses import AdditiveLoss, Deviances, Measures, Squares
from .model import AdditiveModel

# The least eigenvalue of the penalised Hessian must be this many times its rounding.
_MARGIN = 30
# Rounding in a penalty may move the degrees of freedom by this much.
_MOST_BLUR = 0.01


@takes_formula
def gam(
    X: Any,
    y: Any,
    *,
    family: str | Family = "gaussian",
    smooth: Any = None,
    n_knots: Any = 10,
    offset: Any = None,
    alpha: Any = None,
    sample_weight: Any = None,
    tol: Any = None,
    max_iter: Any = 100,
) -> AdditiveModel:
    """Minimise `deviance + Σ alpha·∫f″²` over a cubic spline f for each smooth column (ESL 9.1).

    `X` is (n, p) and `y` is (n,). `family` and `offset` are as in `glm`. `smooth` lists names or
    indices, by default those of all numeric columns, and the other columns enter linearly. A pair
    in it gives a surface, or a curve for each level if its second entry names a factor. In a
    formula, write `s(age)`, `te(age, year)` or `s(age, by=education)`, each with any `k=` knots.

    `n_knots` is one number, of which a surface takes at most five a side, or a list like `smooth`.
    `alpha` is one number, or one for each curve and two for each surface. By default they are
    chosen together by restricted maximum likelihood, as in mgcv. `tol` bounds `residual`, and
    defaults to 1e-3 in float32 and 1e-7 in float64. The fit is differentiable in the data, the
    weights, the offset and the family's parameters, through that choice, and in a given `alpha`.

    >>> model = esl.gam(X, y + X[:, 1] ** 2, smooth=[0, 1])
    >>> print(model.terms, model.term_df > 3)
    ('x2', 's(x0)', 's(x1)') [False False  True]
    """
    sample, family = family_sample(X, y, sample_weight, family, offset)
    layout = Layout.checked(sample, smooth, n_knots)
    if alpha is not None:
        alpha = nonnegative("alpha", alpha, [(), (layout.n_penalties,)])
    objective = glm_objective(sample, family, None, 0, None, True, False, None, None)
    objective = dataclasses.replace(objective, levels=Levels.of(sample.schema.terms))
    limits = stopping(tol, max_iter, sample.dtype, tol32=1e-3, tol64=1e-7)
    return run_light(_fit, sample, objective, alpha, limits, layout=layout)


def _fit(
    data: Data,
    objective: Objective,
    alpha: Array | None,
    limits: tuple[Array, Array],
    *,
    layout: Layout,
) -> AdditiveModel:
    expansion = Expansion.of(data, layout)
    loss, too_few = _loss(data, objective, expansion)
    # A weight on a part is alpha in the units of the loss and of the scaled columns.
    parts = jnp.pad(
        expansion.roughness / loss.design.scale[:, None] ** 2, ((0, 1), (0, 0))
    )
    log_unit = jnp.log(jnp.where(loss.n > 0, loss.n, 1) * loss.unit / loss.eta_unit**2)
    log_unit += 3 * jnp.log(expansion.width)
    given = None if alpha is None else log_weights(alpha) - log_unit
    point, found = _smoothness(loss, parts, given, limits, data.routes)
    count = parts.shape[1]
    l2, extra = parts @ jnp.exp(point[:count]), point[count:]
    coefficients, measures = loss.finished(l2, extra, found.point)

    unit, factor = regular(measures.information + jnp.diag(l2))
    least = smallest_eigenvalue(cholesky(lax.stop_gradient(unit)))
    root = factor[:, None] * inverse_root(unit)
    F = root @ (root.T @ measures.information)
    freedom, df = diagonal_of(F), diagonal_of(F).sum()
    reference = 2 * freedom - (F * F.T).sum(axis=1)
    dispersion, spare = jnp.ones_like(df), weight_beyond(data.n, df)
    if measures.family.free_dispersion:
        dispersion, too_few = (
            divide(data.n * measures.dispersion, spare),
            too_few | (spare <= 0),
        )
    units = loss.eta_unit / jnp.append(loss.design.scale, 1)
    return AdditiveModel(
        worst(
            found.status,
            flag(Status.SINGULAR, least < _MARGIN * rounding_level(unit)),
            flag(
                Status.SINGULAR,
                _is_blurred(expansion, loss, point[:count], l2, measures),
            ),
            flag(Status.TOO_FEW_ROWS, too_few),
        ),
        expansion.basis,
        *coefficients,
        covariance_root=units[:, None]
        * root
        * safe_sqrt(divide(dispersion, data.n * loss.unit)),
        alpha=jnp.exp(point[:count] + log_unit)
        if alpha is None
        else alpha + 0 * log_unit,
        df=df,
        term_df=jnp.stack([freedom[part].sum() for part in layout.parts]),
        reference_df=jnp.stack([reference[part].sum() for part in layout.parts]),
        dispersion=dispersion,
        deviance=data.n * measures.deviance,
        n_iter=found.n_iter,
        residual=found.residual,
        family=measures.family,
        has_offset=data.offset is not None,
        n_columns=data.given_X.shape[1],
    )


def _is_blurred(
    expansion: Expansion, loss: AdditiveLoss, logs: Array, l2: Theta, measures: Measures
) -> Bool[Array, "q"]:
    """Among very uneven knots, the least roughness is lost in the rounding of the greatest."""
    roughness, curvature = expansion.roughness, diagonal_of(measures.information)[:-1]
    rounding = (roughness > 0) * eps(l2) ** 2 * roughness.max(axis=0)
    blur = rounding @ jnp.exp(logs) / loss.design.scale**2
    total = curvature + l2[:-1]
    return divide(blur, total) * divide(curvature, total) > _MOST_BLUR


def _loss(
    data: Data, objective: Objective, expansion: Expansion
) -> tuple[AdditiveLoss, Array]:
    """Also says whether there are too few rows for the coefficients that are not penalised."""
    design, linear = expansion.design, expansion.basis.layout.linear_columns
    # A constant column, or a level that a fold lacks, is left out, and harms no other term.
    absent: Bool[Array, "q"] = (design == design[data.weight.argmax()]).all(axis=0)
    if objective.levels is not None:
        redundant = objective.levels.redundant(data.given_X, data.live, True)[linear]
        absent |= jnp.pad(redundant, (0, len(absent) - len(linear)))
    rows = dataclasses.replace(data, given_X=design, routes=Routes.BOTH).without(absent)
    spare = weight_beyond(
        data.n, 1 + (~absent & ~expansion.roughness.any(axis=1)).sum()
    )
    safe = jnp.where(spare > 0, spare, 1)
    if objective.family.constant_curvature:
        return Squares.of(rows, safe), spare <= 0
    return Deviances.of(
        rows, safe, dataclasses.replace(objective, levels=None)
    ), spare <= 0


def _smoothness(
    loss: AdditiveLoss,
    parts: Float[Array, "q m"],
    given: Float[Array, "m"] | None,
    limits: tuple[Array, Array],
    routes: Routes,
) -> tuple[Float[Array, "z"], Solution]:
    """The log weights, followed by the loss's own parameters, and the minimum there."""
    frozen, fixed_parts = lax.stop_gradient((loss, parts))
    extra = frozen.extra_bounds()
    if not len(extra.start) and (given is not None or not parts.shape[1]):
        point = extra.start if given is None else given
        l2: Theta = fixed_parts @ jnp.exp(lax.stop_gradient(point))
        return point, frozen.solve(l2, extra.start, frozen.null)
    bounds = Bounds.of(
        fixed_parts, diagonal_of(frozen.hessian(extra.start, frozen.null))
    )
    if given is not None:
        bounds = Bounds(*[jnp.maximum(given, bounds.low)] * 3)
    problem = Restricted(loss, parts, Bounds(*map(jnp.append, bounds, extra)))
    found = lax.stop_gradient(problem).search(frozen.null, *lax.stop_gradient(limits))
    point, theta, moves = found.point
    point = routes.with_derivative_of(
        Restricted.at_optimum, point, problem, point, theta, moves
    )
    return point, found._replace(point=theta)
