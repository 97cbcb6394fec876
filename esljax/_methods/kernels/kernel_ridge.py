"""Kernel ridge regression, which is also the mean of a Gaussian process (ESL 5.8)."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Array, Float

from ..._contract.compiling import program
from ..._contract.data import Data, regression_sample, weight_beyond
from ..._contract.model import Regressor, with_schema
from ..._contract.programs import Plan
from ..._contract.settings import positive, switch
from ..._contract.status import Status, flag
from ..._contract.table_calls import takes_formula
from ..._contract.tables.schema import Schema
from ..._numerics.chunks import within_memory
from ..._numerics.floats import diagonal_of, divide, eps, fill, mask_rows, safe_sqrt
from ..._numerics.gaussians import log_weights
from ..._numerics.linalg import cholesky, rounding_level
from ..._numerics.sums import long_dot
from ..._numerics.tiling import map_tiles, sum_tiles
from ..._objective.design import Response
from ..._solvers.least_squares.dual_ridge import DualRidge
from .kernel import Kernel, query_tile
from .machine import KernelMachine, runner
from .nystrom import Features, checked_centers

# Rounding the kernel may move a prediction by this share of the response's spread.
_MOST_NOISE = 1e-3


class KernelRidgeModel(KernelMachine, Regressor):
    """A kernel ridge fit, with what it gives as a Gaussian process.

    That process has noise of variance `sigma²`, and a prior covariance of `sigma²/alpha` times
    the kernel. `log_likelihood` is its marginal likelihood at the best `sigma`, with a flat
    prior on any intercept. `loo_error` is the mean squared error when each row in turn is left
    out, and `df` is the trace of the hat matrix, without the intercept.
    """

    alpha: Float[Array, "*t"]
    sigma: Float[Array, "*t"]
    log_likelihood: Float[Array, "*t"]
    fit_intercept: bool = eqx.field(static=True)

    _remedies = {
        Status.SINGULAR: (
            "alpha is too small beside the kernel for this precision. Raise alpha, narrow the "
            "bandwidth, or use float64."
        ),
        Status.NOT_FINITE: (
            "the kernel overflows, or is not positive definite. Standardise the columns, or "
            "check a kernel of your own."
        ),
    }

    def output(self, X: Float[Array, "m p"]) -> Float[Array, "m *t"]:
        return self._scores(X)

    def std_error(self, X: Any) -> Float[Array, "m *t"]:
        """The posterior standard deviation of the function at each row, without the noise."""
        return self._evaluate(KernelRidgeModel._std_error, X)

    def _std_error(self, X: Float[Array, "m p"]) -> Float[Array, "m *t"]:
        relative = _at_each(
            lambda alpha: self._variances(X - self.kernel.origin, alpha), self.alpha
        )
        return (safe_sqrt(relative).reshape(len(X), -1) * self.sigma).reshape(
            -1, *self.sigma.shape
        )

    @abc.abstractmethod
    def _variances(
        self, queries: Float[Array, "m p"], alpha: Array
    ) -> Float[Array, "m"]:
        """Over that of the noise, at rows measured from the kernel's origin."""


def _at_each(
    function: Callable[..., Any], alpha: Array, *responses: Float[Array, "n t"]
) -> Any:
    """`function(alpha, *responses)`. With an alpha for each response, they go one at a time."""
    if not alpha.ndim:
        return function(alpha, *responses)
    found = lax.map(
        lambda own: function(*own), (alpha, *(Y.T[:, :, None] for Y in responses))
    )
    return jax.tree.map(
        lambda a: jnp.moveaxis(a[..., 0] if responses and a.ndim > 1 else a, 0, -1),
        found,
    )


class ExactKernelRidge(KernelRidgeModel, kind="kernel_ridge"):
    """It keeps its rows, and factors their kernel again for `loo_error`, `df` and `std_error`."""

    rows: Float[Array, "n p"]
    dual: Float[Array, "n *t"]
    weight: Float[Array, "n"]

    _plan = Plan("m n", light=False, chunk_size=within_memory)

    @property
    def loo_error(self) -> Float[Array, "*t"]:
        return self._measures()[0]

    @property
    def df(self) -> Float[Array, "*t"]:
        return self._measures()[1]

    def _measures(self) -> tuple[Array, Array]:
        of_members: Any = _left_out
        for _ in self.status.shape:
            of_members = jax.vmap(of_members)
        return of_members(with_schema(self, Schema()))

    def _solver(self, alpha: Array) -> DualRidge:
        K = self.kernel(self.rows, self.rows)
        return DualRidge.of(K, self.weight, alpha, self.fit_intercept)

    def _variances(
        self, queries: Float[Array, "m p"], alpha: Array
    ) -> Float[Array, "m"]:
        solver = self._solver(alpha)

        def on_tile(tile: Array) -> Array:
            return solver.variances(
                self.kernel(tile, self.rows).T, self.kernel.diagonal(tile)
            )

        return map_tiles(on_tile, queries, query_tile(self.rows))


@program("n", light=False, partitioned=True, chunk_size=within_memory)
def _left_out(model: ExactKernelRidge) -> tuple[Array, Array]:
    failed = model.status >= Status.TOO_FEW_ROWS
    model = model._without_nan(failed)
    weight, shape = model.weight, model.sigma.shape

    def at(alpha: Array, dual: Array) -> tuple[Array, Array]:
        complement = model._solver(alpha).complements()
        residual = divide(alpha * dual, weight[:, None])
        squares = _left_out_squares(residual, complement, weight)
        df = mask_rows(weight > 0, 1 - complement).sum() - model.fit_intercept
        return divide(squares, weight.sum()), df

    error, df = _at_each(at, model.alpha, model.dual.reshape(len(weight), -1))
    return fill((error.reshape(shape), df), failed, jnp.nan)


def _left_out_squares(
    residual: Float[Array, "n t"],
    complement: Float[Array, "n"],
    weight: Float[Array, "n"],
) -> Float[Array, "t"]:
    """As in `ridge_cv`, one repeat of a row is left out, or all of a row that is less."""
    removed = 1 / jnp.maximum(weight, 1)
    margin = 1 - removed + removed * complement
    return long_dot(weight, divide(residual, margin[:, None]) ** 2)


class NystromKernelRidge(KernelRidgeModel, kind="nystrom_kernel_ridge"):
    """It keeps `n_centers` rows, and the mean and the centred products of their features."""

    rows: Float[Array, "r p"]
    dual: Float[Array, "r *t"]
    whitening: Float[Array, "r r"]
    mean: Float[Array, "r"]
    products: Float[Array, "r r"]
    n: Float[Array, ""]
    loo_error: Float[Array, "*t"]
    df: Float[Array, "*t"]

    def _without_nan(self, failed: Array) -> Any:
        model = super()._without_nan(failed)
        return dataclasses.replace(model, products=jnp.where(failed, 0, model.products))

    def _variances(
        self, queries: Float[Array, "m p"], alpha: Array
    ) -> Float[Array, "m"]:
        features = Features(self.kernel, self.rows, self.whitening)
        moments = _Moments(self.mean, self.products, self.n, self.fit_intercept)
        lower, alpha = moments.factor(alpha)

        def on_tile(tile: Array) -> Array:
            own = features(tile)
            # Far from the centres, the features miss part of the prior's variance.
            missed = jnp.maximum(self.kernel.diagonal(tile) - (own**2).sum(axis=1), 0)
            return moments.leverage(lower, own) + missed / alpha

        return map_tiles(on_tile, queries, features.tile)


@takes_formula
def kernel_ridge(
    X: Any,
    y: Any,
    *,
    alpha: Any = 1.0,
    bandwidth: Any = None,
    kernel: Any = "gaussian",
    degree: int = 3,
    n_centers: int | None = None,
    sample_weight: Any = None,
    fit_intercept: bool = True,
) -> KernelRidgeModel:
    """Minimise `RSS + alpha·‖f‖²` over the functions f that `kernel` generates (ESL 5.8).

    `X` is (n, p), and `y` is (n,) or (n, t); `alpha` is positive, and a scalar or (t,). Rows are
    divided by `bandwidth`, a scalar or (p,). The kernel of two such rows is then exp(−‖a − b‖²/2)
    for "gaussian", exp(−Σ|a − b|) for "laplacian", (1 + a·b)^degree for "polynomial", or your own
    `kernel(a, b)`. By default `bandwidth²` is half the sum of the columns' variances.

    The exact fit takes at most 20,000 rows. With `n_centers`, f is a sum of the kernel at that
    many of the rows, and any number of rows can be fitted. The fit and its measures are
    differentiable in the data, the weights, `alpha` and `bandwidth`.

    >>> model = esl.kernel_ridge(X[:, 0], jnp.sin(X[:, 0]), alpha=0.01, bandwidth=1.0)
    >>> print(f"{model.predict(1.0):.2f}", model.loo_error < 1e-3)
    0.84 True
    """
    sample = regression_sample(X, y, sample_weight).with_every_level()
    count = checked_centers(n_centers, sample)
    return runner(sample, count)(
        _fit,
        sample,
        Kernel.checked(sample, kernel, bandwidth, degree),
        positive("alpha", alpha, {(), sample.response_shape}),
        count=count,
        fit_intercept=switch("fit_intercept", fit_intercept),
    )


class _Solution(NamedTuple):
    """For responses of unit size. `squares` is the least penalised RSS."""

    dual: Float[Array, "n t"]
    level: Float[Array, "t"]
    squares: Float[Array, "t"]
    log_determinant: Float[Array, ""]
    singular: Array
    left_out: Float[Array, "t"] | None = None
    df: Float[Array, ""] | None = None


def _fit(
    data: Data, kernel: Kernel, alpha: Array, *, count: int | None, fit_intercept: bool
) -> KernelRidgeModel:
    kernel, response = kernel.placed(data), Response.of(data, fit_intercept)
    rows, shape, scale = kernel.training_rows(data), data.y.shape[1:], response.scale
    Y = response.values.reshape(len(rows), -1)
    model: Any
    if count is None:
        solve = functools.partial(
            _exactly, kernel(rows, rows), data.weight, fit_intercept
        )
        found = _at_each(solve, alpha, Y)
        model = functools.partial(ExactKernelRidge, rows=rows, weight=data.weight)
        sizes = kernel.diagonal(rows) * data.live
    else:
        features = Features.of(kernel, data, count)
        moments = _Moments.of(features, rows, data.weight, fit_intercept)
        solve = functools.partial(_approximately, features, moments, rows, data.weight)
        found = _at_each(solve, alpha, Y)
        model = functools.partial(
            NystromKernelRidge,
            rows=features.centers,
            whitening=features.whitening,
            mean=moments.mean,
            products=moments.products,
            n=data.n,
            loo_error=divide(found.left_out, data.n).reshape(shape) * scale**2,
            df=found.df,
        )
        sizes = kernel.diagonal(features.centers)
    noise = eps(Y) * jnp.linalg.norm(sizes[:, None] * found.dual, axis=0)
    spare = weight_beyond(data.n, int(fit_intercept))
    variance = jnp.where(spare > 0, divide(found.squares, spare), 0).reshape(shape)
    log_variance = log_weights(variance) + 2 * jnp.log(scale)
    _, _, center, remainder = response.columns
    return model(
        flag(Status.SINGULAR, (found.singular | (noise > _MOST_NOISE)).any()),
        kernel,
        intercept=center + (remainder + found.level.reshape(shape) * scale),
        dual=found.dual.reshape(-1, *shape) * scale,
        alpha=alpha,
        sigma=safe_sqrt(variance) * scale,
        log_likelihood=-(
            spare * (jnp.log(2 * jnp.pi) + 1 + log_variance) + found.log_determinant
        )
        / 2,
        fit_intercept=fit_intercept,
    )


def _exactly(
    K: Array, weight: Array, fit_intercept: bool, alpha: Array, Y: Array
) -> _Solution:
    solver = DualRidge.of(K, weight, alpha, fit_intercept)
    return _Solution(*solver.solve(Y), solver.log_determinant, solver.too_small)


class _Moments(NamedTuple):
    """The mean of the features, which is zero with no intercept, and their products about it."""

    mean: Float[Array, "r"]
    products: Float[Array, "r r"]
    n: Float[Array, ""]
    fit_intercept: bool

    @classmethod
    def of(
        cls, features: Features, rows: Array, weight: Array, fit_intercept: bool
    ) -> "_Moments":
        def summed(function: Callable[[Array, Array], Array]) -> Array:
            return sum_tiles(
                lambda tile: function(*tile), (rows, weight), features.tile
            )

        def products(tile: Array, weight: Array) -> Array:
            deviations = features(tile) - mean
            return (weight * deviations.T) @ deviations

        totals = summed(
            lambda tile, weight: weight @ features.kernel(tile, features.centers)
        )
        mean = divide(totals @ features.whitening, weight.sum()) * fit_intercept
        return cls(mean, summed(products), weight.sum(), fit_intercept)

    def factor(self, alpha: Array) -> tuple[Float[Array, "r r"], Array]:
        """Also gives alpha, raised to the least that rounding leaves in the products."""
        diagonal = lax.stop_gradient(diagonal_of(self.products))
        alpha = jnp.maximum(alpha, rounding_level(diagonal) * diagonal.max())
        return cholesky(
            self.products + alpha * jnp.eye(len(diagonal), dtype=alpha.dtype)
        ), alpha

    def leverage(
        self, lower: Array, features: Float[Array, "m r"]
    ) -> Float[Array, "m"]:
        """For each unit of weight."""
        white = solve_triangular(lower, (features - self.mean).T, lower=True)
        return (white**2).sum(axis=0) + divide(self.fit_intercept, self.n)


def _approximately(
    features: Features,
    moments: _Moments,
    rows: Array,
    weight: Array,
    alpha: Array,
    Y: Array,
) -> _Solution:
    lower, used = moments.factor(alpha)

    def summed(function: Callable[..., Array]) -> Array:
        def on_tile(tile: tuple[Array, Array, Array]) -> Array:
            return function(features(tile[0]), *tile[1:])

        return sum_tiles(on_tile, (rows, weight, Y), features.tile)

    coef = cho_solve(
        (lower, True), summed(lambda F, w, Y: (w * (F - moments.mean).T) @ Y)
    )

    def squares(F: Array, w: Array, Y: Array) -> Array:
        residual, leverage = (
            Y - (F - moments.mean) @ coef,
            w * moments.leverage(lower, F),
        )
        trace = jnp.broadcast_to(leverage.sum(), Y.shape[1:])
        return jnp.stack(
            [w @ residual**2, _left_out_squares(residual, 1 - leverage, w), trace]
        )

    rss, left_out, trace = summed(squares)
    of_intercept = (
        jnp.log(jnp.where(moments.n > 0, moments.n, 1)) * moments.fit_intercept
    )
    return _Solution(
        dual=features.whitening @ coef,
        level=-moments.mean @ coef,
        squares=rss + used * (coef**2).sum(axis=0),
        log_determinant=jnp.log(diagonal_of(lower) ** 2 / used).sum() + of_intercept,
        singular=used > alpha,
        left_out=left_out,
        df=trace[0] - moments.fit_intercept,
    )
