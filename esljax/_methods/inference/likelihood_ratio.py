"""The test of a smaller model against a larger one by their likelihoods (ESL 4.4.2)."""

from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from ..._contract.compiling import program
from ..._contract.data import Data
from ..._contract.linear import Coefficients
from ..._contract.run import run_light
from ..._contract.sample import classification_sample
from ..._contract.status import Result, Status, flag, report, worst
from ..._contract.table_calls import takes_formula
from ..._numerics.floats import divide, eps
from ..._objective.objective import Objective
from ..._objective.risk_sets import Cox
from ..engine.fit import fit_model
from ..linear.glm import GLMModel, family_sample, glm_objective
from ..linear.logistic import LogisticModel, logistic_objective
from ..survival.cox import cox_objective
from ..survival.inputs import survival_sample
from ..survival.model import CoxModel
from .hazards import HazardsFit
from .hypotheses import (
    HypothesisTest,
    dropped_columns,
    none_then,
    outcome,
)
from .inputs import Counts, are_precisions
from .likelihood import informative_geometry, linear_predictor, pearson_total
from .loss_rise import RowFit, loss_rise
from .maximum_likelihood import MaximumLikelihood

# The solver's tolerance and rounding may leave the larger fit's deviance this much the higher.
_SLACK, _ROUNDINGS = 0.01, 100
# Rounding may move a statistic by this many times its square root, or by this much below one.
_MOST_BLUR = 0.05


@takes_formula
def likelihood_ratio_test(
    X: Any,
    y: Any,
    drop: Any = None,
    *,
    family: Any = None,
    offset: Any = None,
    strata: Any = None,
    ties: str = "efron",
    sample_weight: Any = None,
    weighting: str = "repeats",
    fit_intercept: bool = True,
    classes: Any = None,
    n_classes: int | None = None,
    tol: Any = None,
    max_iter: Any = 100,
) -> HypothesisTest:
    """Test that the columns in `drop` add nothing to a fit (ESL 4.4.2).

    The fit is `logistic` by default, `cox` with `family="cox"`, or else `glm` with that
    `family`, and takes that function's arguments. `drop` is as in `f_test`. The statistic is the
    rise in deviance, over the larger model's dispersion. It is compared with χ² on `df`: the
    rank that is lost, times one less than the number of classes. Separation gives NaN. The
    statistic is differentiable in the data and the weights.

    Two nested results of `maximum_likelihood` may be passed in place of `X` and `y`.

    >>> print(esl.likelihood_ratio_test(X, labels, drop=[0, 1]).p_value < 0.001)
    True
    """
    if isinstance(X, MaximumLikelihood) and isinstance(y, MaximumLikelihood):
        X._require_single()
        y._require_single()
        if len(X.covariance) == len(y.covariance):
            raise ValueError(
                f"Both fits have {len(X.covariance)} parameters, so neither is nested in the "
                "other. Compare the aic of their summaries."
            )
        return report(_between(*sorted((X, y), key=lambda fit: -len(fit.covariance))))
    if isinstance(X, Result):
        raise ValueError(
            "Pass X, y and drop=. Only two results of maximum_likelihood can be compared here."
        )
    if drop is None:
        raise ValueError("drop must name at least one column.")
    settings, is_cox = (
        (False, tol, max_iter),
        isinstance(family, str) and family == "cox",
    )
    if not is_cox and (strata is not None or ties != "efron"):
        raise ValueError(
            f'{"ties" if strata is None else "strata"} needs family="cox".'
        )
    if family is not None and not (classes is None and n_classes is None):
        raise ValueError(
            "classes and n_classes are for a logistic fit. Leave out family."
        )
    if is_cox:
        sample, _ = survival_sample(X, y, sample_weight, strata, offset)
        objective = cox_objective(sample, ties, None, 0, None, *settings)
    elif family is not None:
        sample, family = family_sample(X, y, sample_weight, family, offset)
        objective = glm_objective(
            sample, family, None, 0, None, fit_intercept, *settings
        )
    elif offset is not None:
        raise ValueError('offset needs a family, such as family="binomial".')
    else:
        sample = classification_sample(X, y, sample_weight, classes, n_classes)
        objective = logistic_objective(sample, None, 0, fit_intercept, *settings)
    dropped, precisions = dropped_columns(drop, sample), are_precisions(weighting)
    return run_light(_nested, sample, dropped, objective, precisions=precisions)


def fit_with_zeros(
    data: Data, zeros: Bool[Array, "p"], objective: Objective, init: Any = None
) -> Any:
    """The unpenalised fit, with these columns taken to be zero."""
    kind: Any = GLMModel if data.n_classes is None else LogisticModel
    kind = CoxModel if isinstance(objective.family, Cox) else kind
    alpha = jnp.zeros_like(data.n)
    return fit_model(data.without(zeros), objective, alpha, init, model=kind)


def _nested(
    data: Data, dropped: Array, objective: Objective, *, precisions: bool
) -> HypothesisTest:
    def fit_without(mask: Array) -> tuple[Any, ...]:
        part, model = data.without(mask), fit_with_zeros(data, mask, objective)
        family, pearson = model._family, jnp.zeros_like(data.n)
        coefficients = Coefficients(model.coef, model.center, model.level)
        if isinstance(model, CoxModel):
            fit = HazardsFit.of(part, model, precisions)
            rows = RowFit(coefficients, family, fit.eta), fit.sets
            return rows, pearson, fit.geometry.rank, fit.status
        eta, y = linear_predictor(part, model), family.response(data)
        frozen = lax.stop_gradient((part, family, eta))
        geometry, route = informative_geometry(*frozen, objective.fit_intercept)
        if family.free_dispersion:
            pearson, measured = pearson_total(data, family, eta, y, geometry.rank)
            # Only the larger fit gives the dispersion.
            route = worst(route, jnp.where(mask.any(), 0, measured))
        rows = RowFit(coefficients, family, eta), y
        return rows, pearson, geometry.rank, worst(model.status, route)

    rows, pearson, rank, status = lax.map(fit_without, none_then(dropped))
    (larger, y), (smaller, _) = (jax.tree.map(itemgetter(i), rows) for i in (0, 1))
    if isinstance(objective.family, Cox):
        ordered, rounding = data.take(y.order), jnp.zeros_like(data.n)
    else:
        ordered, rounding = data, larger.rounding(y, data.weight)
    rise = jnp.maximum(2 * loss_rise(larger, smaller, ordered.X, y, ordered.weight), 0)
    df, too_few = Counts.of(data, precisions).spare(rank[0])
    if objective.family.free_dispersion:
        rise = jnp.where(pearson[0] > 0, divide(rise * df, pearson[0]), jnp.nan)
        rounding = divide(rounding * df, pearson[0])
    status = worst(status, too_few, _blurred(rise, rounding))
    odds = (
        1 if data.n_classes is None else jnp.sum(data.counts > 0, dtype=jnp.int32) - 1
    )
    return outcome(status, rise, odds * (rank[0] - rank[1]), df, law="chi-squared")


def _blurred(statistic: Array, rounding: Array) -> Array:
    allowed = _MOST_BLUR * jnp.sqrt(jnp.maximum(statistic, 1))
    return flag(Status.SINGULAR, rounding > allowed)


@program()
def _between(larger: MaximumLikelihood, smaller: MaximumLikelihood) -> HypothesisTest:
    rise = 2 * (larger.log_likelihood - smaller.log_likelihood)
    rounding = eps(rise) * jnp.abs(larger.log_likelihood)
    worse = flag(Status.NOT_CONVERGED, rise < -_SLACK - _ROUNDINGS * rounding)
    count = jnp.int32(len(larger.covariance) - len(smaller.covariance))
    status = worst(larger.status, smaller.status, worse, _blurred(rise, rounding))
    return outcome(
        status,
        jnp.maximum(rise, 0),
        count,
        jnp.full_like(rise, jnp.nan),
        law="chi-squared",
    )
