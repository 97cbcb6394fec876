"""Principal components regression and partial least squares (ESL 3.5)."""

from collections.abc import Callable
from typing import Any

from jaxtyping import Array, Int

from ..._contract.data import Data
from ..._contract.linear import LinearRegressor
from ..._contract.prefixes import Prefix
from ..._contract.run import Runner, run_closed_form, run_light
from ..._contract.sample import Sample, regression_sample
from ..._contract.settings import design_options, size
from ..._contract.status import ok_status
from ..._contract.table_calls import takes_formula
from ..._solvers.orthogonal.directions import (
    partial_least_squares,
    principal_components,
)
from ..._solvers.orthogonal.unit_problem import UnitProblem


class DirectionsModel(LinearRegressor, kind="directions"):
    """Least squares on `rank` derived directions: those asked for, or all that exist."""

    rank: Int[Array, "*t"]


@takes_formula
def pcr(
    X: Any,
    y: Any,
    *,
    n_components: int,
    sample_weight: Any = None,
    standardize: bool = False,
    fit_intercept: bool = True,
) -> DirectionsModel:
    """Minimise the RSS on the first `n_components` principal components (ESL 3.5.1).

    `X` is (n, p), and `y` is (n,) or (n, t). Columns are centred, and scaled only with
    `standardize`. Components past the rank of `X` add nothing. The fit is differentiable
    in the data and the weights; a tie between the last component kept and the next is
    broken arbitrarily and held fixed.

    >>> model = esl.pcr(X, y, n_components=2)
    >>> print(model.coef.shape, model.rank)
    (3,) 2
    """
    sample = regression_sample(X, y, sample_weight)
    return _run(
        run_closed_form, _fit_pcr, sample, n_components, fit_intercept, standardize
    )


@takes_formula
def pls(
    X: Any,
    y: Any,
    *,
    n_components: int,
    sample_weight: Any = None,
    standardize: bool = False,
    fit_intercept: bool = True,
) -> DirectionsModel:
    """Minimise the RSS on `n_components` partial least squares directions (ESL 3.5.2).

    `X` is (n, p), and `y` is (n,) or (n, t); each response has its own directions.
    Columns are centred, and scaled only with `standardize`. Directions stop once they
    reach the least squares fit. The fit is differentiable in the data and the weights.

    >>> print(esl.pls(X, y, n_components=2).coef.round() + 0)
    [ 2.  0. -1.]
    """
    sample = regression_sample(X, y, sample_weight)
    return _run(run_light, _fit_pls, sample, n_components, fit_intercept, standardize)


def _run(
    run: Runner,
    body: Callable[..., DirectionsModel],
    sample: Sample,
    n_components: Any,
    fit_intercept: Any,
    standardize: Any,
) -> DirectionsModel:
    count = size("n_components", n_components, most=sample.n_columns)
    k, options = (
        Prefix.of(count, sample.X.size),
        design_options(fit_intercept, standardize),
    )
    return run._replace(padded="n p")(body, sample, k, **options)


def _fit_pcr(
    data: Data, k: Prefix, *, fit_intercept: bool, standardize: bool
) -> DirectionsModel:
    problem = UnitProblem.of(data, fit_intercept, standardize)
    A, y = problem.A, problem.y
    wanted = k.mask(min(A.shape))
    b, rank, status = principal_components(
        A, y.reshape(len(y), -1), problem.sizes, problem.noise, wanted, data.routes
    )
    fields = problem.coefficients(b.reshape(-1, *y.shape[1:]))
    return DirectionsModel(status, *fields, fit_intercept, rank)


def _fit_pls(
    data: Data, k: Prefix, *, fit_intercept: bool, standardize: bool
) -> DirectionsModel:
    problem = UnitProblem.of(data, fit_intercept, standardize)
    A, wanted = problem.A, k.mask(min(problem.A.shape))
    b, rank = problem.each_response(
        lambda y: partial_least_squares(A, y, problem.sizes, problem.noise, wanted)
    )
    fields = problem.coefficients(b)
    return DirectionsModel(ok_status(), *fields, fit_intercept, rank)
