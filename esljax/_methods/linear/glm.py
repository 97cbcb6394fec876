"""Generalised linear models, their path and their cross-validation (ESL 4.4, 9.1)."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..._contract.folds import checked_folds
from ..._contract.labels import as_successes
from ..._contract.linear import SparseRegressor
from ..._contract.path import IterativePath
from ..._contract.sample import Sample, regression_sample, require_one_column
from ..._contract.settings import choice
from ..._contract.status import Status
from ..._contract.table_calls import takes_formula
from ..._objective.binomial import Binomial
from ..._objective.family import Family
from ..._objective.gaussian import GAUSSIAN
from ..._objective.negative_binomial import NegativeBinomial
from ..._objective.objective import Objective
from ..._objective.penalty import Penalty
from ..._objective.poisson import Poisson
from ..._objective.tweedie import Gamma, InverseGaussian
from ..engine.cross_validation import Tuned, fit_tuned
from ..engine.fit import fit_at, fit_path
from ..engine.problem import Fitted, PenaltyGrid, Problem

FAMILIES: dict[str, Family] = {
    "gaussian": GAUSSIAN,
    "binomial": Binomial(),
    "poisson": Poisson(),
    "gamma": Gamma(),
    "inverse_gaussian": InverseGaussian(),
    "negative_binomial": NegativeBinomial(),
}
_WITH_PARAMETERS = {"tweedie": "Tweedie(power)", "huber": "Huber(delta)"}


def require_offset(has_offset: bool, offset: Any) -> None:
    if has_offset and offset is None:
        raise ValueError(
            "This model was fitted with an offset, so it needs offset= here too. To "
            "assess it, give offset= to cross_validate, bootstrap or their like, "
            "and not to the fit alone."
        )


class OffsetModel(SparseRegressor):
    """A subclass has the static field `has_offset`."""

    def _require_offset(self, offset: Any) -> None:
        require_offset(self.has_offset, offset)  # type: ignore[attr-defined]

    def _eta(self, X: Float[Array, "m p"], offset: Any = None) -> Float[Array, "m"]:
        self._require_offset(offset)
        require_one_column("offset", offset)
        return self._scores(X) + (0 if offset is None else offset)


class GLMModel(OffsetModel, kind="glm"):
    """A fit whose mean is `family.mean(X @ coef + intercept + offset)`.

    `deviance` is summed over the training rows. `residual` is as for a logistic fit, relative
    to the loss's curvature, or for the Gaussian family as for the lasso.
    """

    alpha: Float[Array, ""]
    n_iter: Int[Array, ""]
    residual: Float[Array, ""]
    deviance: Float[Array, ""]
    family: Family
    has_offset: bool = eqx.field(static=True)

    _remedies = {
        Status.SEPARATED: (
            "the likelihood has no finite maximum, as when every count in a group is zero, "
            "or every trial a success. "
            "Penalise every column with alpha > 0, or drop those that mark such groups."
        ),
    }

    @property
    def _family(self) -> Family:
        return self.family

    def output(self, X: Float[Array, "m p"], offset: Any = None) -> Float[Array, "m"]:
        return self.family.mean(self._eta(X, offset))

    def linear_predictor(self, X: Any, **per_row: Any) -> Float[Array, "m"]:
        """The prediction on the scale of the link. It takes any `offset=` too."""
        return self._evaluate(GLMModel._eta, X, **per_row)

    @classmethod
    def _of(cls, fitted: Fitted, problem: Problem) -> "GLMModel":
        status, coefficients, alpha, n_iter, residual, _, family, _ = fitted
        data, objective = problem.data, problem.objective
        if family is None:
            family = jax.tree.map(
                lambda leaf: jnp.broadcast_to(leaf, status.shape + leaf.shape),
                objective.family,
            )
        deviance = 2 * data.n * problem.training_loss(fitted)
        linear = *coefficients, objective.fit_intercept
        fields = *linear, alpha, n_iter, residual, deviance
        return cls(status, *fields, family, data.offset is not None)


def family_of(family: Any) -> Family:
    if isinstance(family, type) and issubclass(family, Family):
        raise ValueError(f"family is a class. Call it, as in {family.__name__}().")
    if isinstance(family, str) and family in _WITH_PARAMETERS:
        raise ValueError(
            f"This family has a parameter. Pass esljax.families.{_WITH_PARAMETERS[family]}."
        )
    if not isinstance(family, Family):
        family = FAMILIES[choice("family", family, FAMILIES)]
    # A bad parameter is named before the response is judged by it.
    family.checked()
    return family


def family_sample(
    X: Any, y: Any, sample_weight: Any, family: Any, offset: Any
) -> tuple[Sample, Family]:
    """Rows whose response is in the family's domain, or else is bad input."""
    family = family_of(family)
    numbers = as_successes(y) if isinstance(family, Binomial) else y
    sample = regression_sample(X, numbers, sample_weight).with_offset(offset)
    sample = sample if numbers is y else sample.beside("y", y)
    if isinstance(family, Binomial) and sample.response_shape == (2,):
        raise ValueError(
            "y has two columns. For successes and failures, pass the share of successes as y, "
            "and the number of trials as sample_weight."
        )
    require_one_column("y", sample.y)
    return within_domain(sample, family), family


def within_domain(sample: Sample, family: Family) -> Sample:
    # The default rules out only NaN, which is bad input anyway, so it is not worth a pass over y.
    if type(family).in_domain is Family.in_domain:
        return sample
    return sample.within(family.in_domain, f"{family.domain} for this family")


def glm_objective(
    sample: Sample,
    family: Family,
    factor: Any,
    l1_ratio: Any,
    groups: Any,
    *settings: Any,
) -> Objective:
    """mean deviance/2 + alpha·elastic net."""
    penalty = Penalty.either(sample, factor, l1_ratio).grouped(sample, groups)
    return Objective.checked(sample, family.checked(), penalty, *settings)


@takes_formula
def glm(
    X: Any,
    y: Any,
    *,
    family: str | Family = "gaussian",
    offset: Any = None,
    alpha: Any = 0.0,
    l1_ratio: Any = 0,
    sample_weight: Any = None,
    penalty_factor: Any = None,
    column_groups: Any = None,
    standardize: bool = False,
    fit_intercept: bool = True,
    init: GLMModel | None = None,
    tol: Any = None,
    max_iter: Any = None,
) -> GLMModel:
    """Minimise `mean deviance/2 + alpha·Σ penalty_factor·(l1_ratio·|b| + (1−l1_ratio)·b²/2)`.

    `X` is (n, p), and `y` is (n,). `family` is "gaussian", "binomial", "poisson", "gamma",
    "inverse_gaussian" or "negative_binomial", or one from `esljax.families`. `offset` (n,)
    is a known term of the linear predictor, such as the logarithm of an exposure. A model
    fitted with one needs it in `predict(X, offset=)`, which gives the mean. With
    `column_groups`, an id for each column, the L1 term is the group lasso's
    Σ √size·‖penalty_factor·b‖ (ESL 3.8.4).

    The Gaussian family is solved as `ridge` or `elastic_net` is, and the others as
    `logistic` is, with the same defaults for `tol` and `max_iter`. The fit is
    differentiable in the data, the offset, the weights, the family's parameters and all
    three penalty arguments.

    >>> counts = jax.random.poisson(jax.random.key(0), jnp.exp(2 + X[:, 0]))
    >>> print(esl.glm(X, counts, family="poisson").coef.round() + 0)
    [1. 0. 0.]
    """
    sample, family = family_sample(X, y, sample_weight, family, offset)
    penalty, limits = (penalty_factor, l1_ratio, column_groups), (tol, max_iter)
    objective = glm_objective(
        sample, family, *penalty, fit_intercept, standardize, *limits
    )
    return fit_at(GLMModel, sample, objective, alpha, init)


@takes_formula
def glm_path(
    X: Any,
    y: Any,
    *,
    family: str | Family = "gaussian",
    offset: Any = None,
    alphas: Any = None,
    l1_ratio: Any = 1.0,
    n_alphas: int = 100,
    alpha_min_ratio: Any = None,
    sample_weight: Any = None,
    penalty_factor: Any = None,
    column_groups: Any = None,
    standardize: bool = False,
    fit_intercept: bool = True,
    tol: Any = None,
    max_iter: Any = None,
) -> IterativePath:
    """`glm` at every penalty in `alphas`, in the order given.

    As in glmnet, the default is the L1 path. The default grid is built like that of
    `lasso_path`.

    >>> path = esl.glm_path(X, jnp.exp(y / 2), family="poisson", n_alphas=10)
    >>> print(path.df[0], path.predict(X).shape)
    0 (10, 100)
    """
    sample, family = family_sample(X, y, sample_weight, family, offset)
    penalty, limits = (penalty_factor, l1_ratio, column_groups), (tol, max_iter)
    objective = glm_objective(
        sample, family, *penalty, fit_intercept, standardize, *limits
    )
    grid = PenaltyGrid.checked(alphas, n_alphas, alpha_min_ratio)
    return fit_path(IterativePath, GLMModel, sample, objective, grid)


@takes_formula
def glm_cv(
    X: Any,
    y: Any,
    *,
    family: str | Family = "gaussian",
    offset: Any = None,
    alphas: Any = None,
    folds: Any = 10,
    l1_ratio: Any = 1.0,
    key: Any = None,
    n_folds: int | None = None,
    stratify: Any = False,
    groups: Any = None,
    forward: bool = False,
    gap: int = 0,
    n_alphas: int = 100,
    alpha_min_ratio: Any = None,
    sample_weight: Any = None,
    penalty_factor: Any = None,
    column_groups: Any = None,
    standardize: bool = False,
    fit_intercept: bool = True,
    tol: Any = None,
    max_iter: Any = None,
) -> Tuned:
    """`glm_path`, at the penalty with the least mean held-out deviance (ESL 7.10).

    Folds are as in `lasso_cv`.

    >>> tuned = esl.glm_cv(X, jnp.exp(y / 2), family="poisson", n_alphas=10, folds=5)
    >>> tuned.predict(X).shape
    (100,)
    """
    sample, family = family_sample(X, y, sample_weight, family, offset)
    penalty, limits = (penalty_factor, l1_ratio, column_groups), (tol, max_iter)
    objective = glm_objective(
        sample, family, *penalty, fit_intercept, standardize, *limits
    )
    grid = PenaltyGrid.checked(alphas, n_alphas, alpha_min_ratio)
    split = checked_folds(sample, folds, key, n_folds, stratify, groups, forward, gap)
    return fit_tuned(GLMModel, sample, objective, grid, split)
