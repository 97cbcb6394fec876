"""The fit and the path of any `Objective`.

`model` is a class whose `_of(fitted, problem)` builds one model, or a stack of them.
"""

from typing import Any, NamedTuple

import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._contract.data import Data
from ..._contract.linear import Coefficients, warm_start
from ..._contract.padding import FREE_COLUMNS
from ..._contract.printing import name_columns
from ..._contract.run import Runner, reported, run_closed_form, run_iterative
from ..._contract.sample import Sample
from ..._contract.settings import nonnegative
from ..._contract.status import Status, ok_status, worst
from ..._objective.design import Design
from ..._objective.negative_binomial import NegativeBinomial
from ..._objective.objective import Objective
from ..._objective.risk_sets import Cox
from ..._solvers.penalized.hessians import is_tall
from ..._solvers.penalized.row_loss import DENSE_PARAMETERS
from .closed_form import ClosedForm
from .likelihood import Likelihood
from .overdispersed import Overdispersed
from .problem import PenaltyGrid, Problem
from .quadratic import SparseQuadratic
from .separation import unbounded_columns
from .survival import Survival


def problem_of(data: Data, objective: Objective, cold: bool = False) -> Problem:
    """If `cold`, it need serve only one `fit`, with no `init`."""
    if objective.has_closed_form:
        return ClosedForm.of(data, objective)
    if isinstance(family := objective.family, Cox):
        return Survival.of(data, objective, cold)
    if isinstance(family, NegativeBinomial) and family.theta is None:
        return Overdispersed.of(data, objective, cold)
    if family.constant_curvature:
        return SparseQuadratic.of(data, objective)
    return Likelihood.of(data, objective, cold)


def runner(objective: Objective, sample: Sample) -> Runner:
    run = run_closed_form if objective.has_closed_form else run_iterative
    # Padded columns must not make the Hessian too large to form, and so to check.
    K = sample.n_classes or 1
    crowded = K > 2 and K * (sample.n_columns + FREE_COLUMNS + 1) > DENSE_PARAMETERS
    return run._replace(padded="n") if crowded else run


def fit_at(
    model: type, sample: Sample, objective: Objective, alpha: Any, init: Any = None
) -> Any:
    alpha = nonnegative("alpha", alpha, {(), sample.response_shape})
    start = warm_start(init, sample)
    has_l1 = objective.penalty.l1_ratio is not None
    is_lasso = has_l1 and objective.family.constant_curvature
    # Newton's method forms the Hessian of one score, and otherwise multiplies vectors by it.
    forms_gram = not has_l1 and is_tall(sample.X) and not sample.score_shape
    by_cholesky = objective.has_closed_form and not np.ndim(alpha.value)
    run = runner(objective, sample)
    run = run._replace(
        brief=True,
        tight=is_lasso,
        gram_bound=run.gram_bound or forms_gram,
        notices_nan=by_cholesky and objective.levels is None,
    )
    found: Any = run.unreported(fit_model, sample, objective, alpha, start, model=model)

    def detail() -> str:
        if int(found.status) != Status.SEPARATED:
            return ""
        fit = Coefficients(found.coef, found.center, found.level)
        marked = Runner(light=True).unreported(
            _separating, sample, objective, alpha, fit
        )
        return name_columns(np.asarray(marked.columns), sample.schema.feature_names)

    return reported(found, sample, detail)


class _Separating(NamedTuple):
    status: Int[Array, ""]
    columns: Bool[Array, "p"]


def _separating(
    data: Data, objective: Objective, alpha: Array, fit: Coefficients
) -> Any:
    problem = problem_of(_without_empty_levels(data, objective, alpha), objective)
    problem = problem.first if isinstance(problem, Overdispersed) else problem
    assert isinstance(problem, Likelihood)
    return _Separating(ok_status(), unbounded_columns(problem, alpha, fit))


def _without_empty_levels(data: Data, objective: Objective, alpha: Array) -> Data:
    """A level that a fold or a resample lacks would make an unpenalised fit singular."""
    if objective.levels is None:
        return data
    constant = objective.fit_intercept or isinstance(objective.family, Cox)
    redundant = objective.levels.redundant(data.given_X, data.live, constant)
    return data.without(
        redundant & (alpha * objective.penalty.factors(data.given_X[0]) == 0)
    )


def column_scale(data: Data, standardize: bool) -> Float[Array, "p"] | None:
    """What turns a coefficient into that of the standardised column, if the fit saw that."""
    return lax.stop_gradient(Design.of(data).scale) if standardize else None


def fit_model(
    data: Data, objective: Objective, alpha: Array, init: Any, model: Any
) -> Any:
    data = _without_empty_levels(data, objective, alpha)
    problem = problem_of(data, objective, cold=init is None)
    return model._of(problem.fit(alpha, init), problem)


def fit_path(
    path: type, model: type, sample: Sample, objective: Objective, grid: PenaltyGrid
) -> Any:
    return runner(objective, sample)(
        _fit_path, sample, objective, grid, path=path, model=model
    )


def _fit_path(
    data: Data, objective: Objective, grid: PenaltyGrid, path: Any, model: Any
) -> Any:
    problem = problem_of(data, objective)
    fitted = problem.path(problem.alphas(grid))
    return path(
        worst(fitted.status),
        model._of(fitted, problem),
        fitted.alpha,
        column_scale=column_scale(data, objective.standardize),
    )
