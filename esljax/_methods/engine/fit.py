"""The fit and the path of any `Objective`.

`model` is a class whose `_of(fitted, problem)` builds one model, or a stack of them.
"""

from typing import Any

from jaxtyping import Array

from ..._contract.data import Data, Sample
from ..._contract.linear import warm_start
from ..._contract.padding import FREE_COLUMNS
from ..._contract.run import Runner, run_closed_form, run_iterative
from ..._contract.settings import nonnegative
from ..._contract.status import worst
from ..._objective.objective import Objective
from ..._solvers.penalized.row_loss import DENSE_PARAMETERS
from .closed_form import ClosedForm
from .likelihood import Likelihood
from .problem import PenaltyGrid, Problem
from .quadratic import SparseQuadratic


def problem_of(data: Data, objective: Objective) -> Problem:
    if objective.has_closed_form:
        return ClosedForm.of(data, objective)
    solver = SparseQuadratic if objective.family.constant_curvature else Likelihood
    return solver.of(data, objective)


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
    return runner(objective, sample)._replace(brief=True)(
        fit_model, sample, objective, alpha, start, model=model
    )


def fit_model(
    data: Data, objective: Objective, alpha: Array, init: Any, model: Any
) -> Any:
    problem = problem_of(data, objective)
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
    return path(worst(fitted.status), model._of(fitted, problem), fitted.alpha)
