"""The fit and the path of any `Objective`.

`model` is a class whose `_of(fitted, problem)` builds one model, or a stack of them.
"""

from typing import Any

from jaxtyping import Array

from ..._contract.data import Data, Sample
from ..._contract.linear import warm_start
from ..._contract.run import Runner, run_closed_form, run_iterative
from ..._contract.settings import nonnegative
from ..._contract.status import worst
from ..._objective.objective import Objective
from .closed_form import ClosedForm
from .likelihood import Likelihood
from .problem import PenaltyGrid, Problem
from .quadratic import SparseQuadratic


def problem_of(data: Data, objective: Objective) -> Problem:
    if objective.has_closed_form:
        return ClosedForm.of(data, objective)
    solver = SparseQuadratic if objective.family.constant_curvature else Likelihood
    return solver.of(data, objective)


def runner(objective: Objective) -> Runner:
    return run_closed_form if objective.has_closed_form else run_iterative


def fit_at(
    model: type, sample: Sample, objective: Objective, alpha: Any, init: Any = None
) -> Any:
    alpha = nonnegative("alpha", alpha, {(), sample.response_shape})
    start = warm_start(init, sample)
    return runner(objective)._replace(brief=True)(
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
    return runner(objective)(_fit_path, sample, objective, grid, path=path, model=model)


def _fit_path(
    data: Data, objective: Objective, grid: PenaltyGrid, path: Any, model: Any
) -> Any:
    problem = problem_of(data, objective)
    fitted = problem.path(problem.alphas(grid))
    return path(worst(fitted.status), model._of(fitted, problem), fitted.alpha)
