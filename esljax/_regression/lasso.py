"""The lasso, the elastic net and their path (ESL 3.4.2, 18.4)."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._core.data import Data, Sample, regression_sample
from .._core.grid import from_largest, grid_ratio, penalty_grid, sparse_grid
from .._core.linear import LinearRegressor, warm_start
from .._core.moments import Centered, Design, centered, mean_deviation, scaled_design
from .._core.path import IterativePath
from .._core.run import run
from .._core.settings import (
    design_options,
    fraction,
    nonnegative,
    penalty_factors,
    stopping,
)
from .._core.status import worst
from .._core.tiling import n_bytes, tile_size, tiled_vmap
from .._solvers.correlations import Correlations
from .._solvers.elastic_net import (
    Solutions,
    SquaredLoss,
    null_gradient,
    solve_elastic_net,
)

T = TypeVar("T")


class SparseModel(LinearRegressor):
    """A lasso or elastic net fit.

    `residual` is the largest violation of the optimality conditions, with the columns
    and the response scaled to unit size.
    """

    alpha: Float[Array, "*t"]
    n_iter: Int[Array, ""]
    residual: Float[Array, ""]

    @property
    def df(self) -> Int[Array, "*t"]:
        """The number of nonzero coefficients."""
        return jnp.count_nonzero(self.coef, axis=self.center.ndim - 1)


class Controls(NamedTuple):
    """What every elastic net fit takes besides its penalties: settings, then arrays."""

    l1_ratio: Any
    factor: Any
    tol: Any
    max_iter: Any


def controls(
    sample: Sample, l1_ratio: Any, penalty_factor: Any, tol: Any, max_iter: Any
) -> Controls:
    return Controls(
        fraction("l1_ratio", l1_ratio),
        penalty_factors(penalty_factor, sample.n_columns, sample.schema.feature_names),
        *stopping(tol, max_iter, sample.dtype, tol32=1e-6, tol64=1e-9),
    )


def elastic_net(
    X: Any,
    y: Any,
    *,
    alpha: Any = 1.0,
    l1_ratio: Any = 0.5,
    sample_weight: Any = None,
    penalty_factor: Any = None,
    standardize: bool = False,
    fit_intercept: bool = True,
    init: LinearRegressor | None = None,
    tol: Any = None,
    max_iter: Any = 10_000,
) -> SparseModel:
    """Minimise `RSS/2n + alpha·Σ penalty_factor·(l1_ratio·|b| + (1−l1_ratio)·b²/2)`.

    `X` is (n, p), and `y` is (n,) or (n, t); `alpha` is a scalar or (t,). Zeros are
    exact. `tol` bounds `residual`; it defaults to 1e-6 in float32 and 1e-9 in float64.
    The fit is differentiable in the data, the weights and all three penalty arguments,
    with the support held fixed (ESL 18.4).

    >>> print(esl.elastic_net(X, y, alpha=0.5, l1_ratio=0.9).df)
    2
    """
    sample = regression_sample(X, y, sample_weight)
    return run(
        fit_elastic_net,
        sample,
        nonnegative("alpha", alpha, {(), sample.response_shape}),
        controls(sample, l1_ratio, penalty_factor, tol, max_iter),
        warm_start(init, sample, (sample.n_columns, *sample.response_shape)),
        **design_options(fit_intercept, standardize),
    )


def lasso(
    X: Any,
    y: Any,
    *,
    alpha: Any = 1.0,
    sample_weight: Any = None,
    penalty_factor: Any = None,
    standardize: bool = False,
    fit_intercept: bool = True,
    init: LinearRegressor | None = None,
    tol: Any = None,
    max_iter: Any = 10_000,
) -> SparseModel:
    """Minimise `RSS/2n + alpha·Σ penalty_factor·|b|` (ESL 3.4.2).

    This is `elastic_net` with `l1_ratio=1`. `alpha` is the book's λ/n.

    >>> print(esl.lasso(X, y, alpha=0.3).coef != 0)
    [ True False  True]
    >>> slope = jax.grad(lambda a: esl.lasso(X, y, alpha=a).coef[0])(0.3)
    >>> print(slope < 0)
    True
    """
    return elastic_net(
        X,
        y,
        alpha=alpha,
        l1_ratio=1.0,
        sample_weight=sample_weight,
        penalty_factor=penalty_factor,
        standardize=standardize,
        fit_intercept=fit_intercept,
        init=init,
        tol=tol,
        max_iter=max_iter,
    )


def lasso_path(
    X: Any,
    y: Any,
    *,
    alphas: Any = None,
    l1_ratio: Any = 1.0,
    n_alphas: int = 100,
    alpha_min_ratio: Any = None,
    sample_weight: Any = None,
    penalty_factor: Any = None,
    standardize: bool = False,
    fit_intercept: bool = True,
    tol: Any = None,
    max_iter: Any = 10_000,
) -> IterativePath:
    """`elastic_net` at every penalty in `alphas`, in the order given (ESL 3.8.6).

    The default is `n_alphas` penalties, evenly spaced in logs, from the least that
    zeroes every penalised coefficient down to `alpha_min_ratio` of it: 1e-3, or 1e-2
    if `X` has more columns than rows. `max_iter` applies to each step.

    >>> path = esl.lasso_path(X, y, n_alphas=20)
    >>> print(path.coef.shape, path.df[0], path.df[-1])
    (20, 3) 0 3
    """
    sample = regression_sample(X, y, sample_weight)
    given, ratio, n_alphas = penalty_grid(alphas, n_alphas, alpha_min_ratio)
    return run(
        _fit_path,
        sample,
        given,
        ratio,
        controls(sample, l1_ratio, penalty_factor, tol, max_iter),
        n_alphas=n_alphas,
        **design_options(fit_intercept, standardize),
    )


class ElasticNet(NamedTuple):
    """The problem with columns and responses scaled to unit size."""

    design: Design
    response: Centered
    y_scale: Float[Array, "*t"]
    loss: SquaredLoss
    control: Controls
    fit_intercept: bool

    @classmethod
    def of(
        cls,
        data: Data,
        control: Controls,
        fit_intercept: bool,
        standardize: bool,
        known: Correlations | None = None,
    ) -> "ElasticNet":
        X, share = data.given_X, data.share
        if known is None:
            columns, scale, gram = centered(X, share, fit_intercept), None, None
        else:
            center, _, scale, gram = known
            remainder = mean_deviation(X, share, center) if fit_intercept else center
            columns = Centered(X, share, center, remainder)
        design = scaled_design(columns, share, standardize, scale)
        response = centered(data.y, share, fit_intercept)
        loss = SquaredLoss.of(columns, design.scale, gram)
        return cls(design, response, response.scale(), loss, control, fit_intercept)

    def default_grid(self, ratio: Array, n_alphas: int) -> Float[Array, "steps"]:
        factor = self.control.factor
        gradient = self._each_response(
            lambda y: null_gradient(self.loss, y, factor == 0), self.response.values.T
        )
        weight = factor * self.design.penalty_unit
        return sparse_grid(gradient, weight, self.control.l1_ratio, ratio, n_alphas)

    def path(self, alphas: Float[Array, "steps"]) -> SparseModel:
        return from_largest(self.models, alphas)

    def models(
        self, alphas: Float[Array, "steps *t"], init: Array | None = None
    ) -> SparseModel:
        """The models at decreasing penalties, stacked."""
        design, response, (l1_ratio, factor, tol, max_iter) = (
            self.design,
            self.response,
            self.control,
        )
        unit, shape = design.penalty_unit, self.y_scale.shape

        def solve(y: Array, y_scale: Array, alphas: Array, coef: Array) -> Solutions:
            l1 = jnp.outer(alphas / y_scale, l1_ratio * factor * unit)
            l2 = jnp.outer(alphas, (1 - l1_ratio) * factor * unit) * unit
            start = jnp.nan_to_num(coef * design.scale / y_scale, posinf=0, neginf=0)
            start = jnp.where(self.loss.hessian.diagonal > 0, start, 0)
            found = solve_elastic_net(
                self.loss, y / y_scale, l1, l2, start, tol, max_iter
            )
            return found._replace(b=found.b * y_scale / design.scale)

        found = self._each_response(
            solve,
            response.values.T,
            self.y_scale,
            jnp.broadcast_to(alphas.T, (*shape, len(alphas))),
            jnp.zeros((*shape, len(unit)), unit.dtype) if init is None else init.T,
        )
        coef = jnp.moveaxis(found.b, 0, -1) if shape else found.b
        n_iter, residual, status = (a.max(axis=0) if shape else a for a in found[1:])
        correction = response.remainder - jnp.tensordot(design.remainder, coef, (0, 1))
        return SparseModel(
            status,
            coef=coef,
            center=jnp.broadcast_to(design.center, coef.shape[:2]),
            level=response.center + correction,
            fit_intercept=self.fit_intercept,
            alpha=alphas,
            n_iter=n_iter,
            residual=residual,
        )

    def _each_response(self, function: Callable[..., T], *args: Array) -> T:
        if not self.y_scale.ndim:
            return function(*args)
        Z = self.design.Z
        tile = tile_size(min(Z.shape) ** 2 * Z.itemsize + n_bytes((Z[0], Z[:, 0])))
        return tiled_vmap(lambda items: function(*items), args, tile)


def fit_elastic_net(
    data: Data,
    alpha: Array,
    control: Controls,
    init: Any = None,
    *,
    fit_intercept: bool,
    standardize: bool,
) -> SparseModel:
    problem = ElasticNet.of(data, control, fit_intercept, standardize)
    models = problem.models(alpha[None], None if init is None else init[0])
    return jax.tree.map(lambda leaf: leaf[0], models)


def _fit_path(
    data: Data,
    alphas: Array | None,
    ratio: Array | None,
    control: Controls,
    *,
    n_alphas: int,
    fit_intercept: bool,
    standardize: bool,
) -> IterativePath:
    problem = ElasticNet.of(data, control, fit_intercept, standardize)
    alphas = (
        problem.default_grid(grid_ratio(ratio, data), n_alphas)
        if alphas is None
        else alphas
    )
    models = problem.path(alphas)
    return IterativePath(worst(models.status), models, alphas)
