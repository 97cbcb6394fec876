"""Nadaraya-Watson averages and local polynomial regression (ESL 6.1–6.3)."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..._contract.compiling import program
from ..._contract.data import Data
from ..._contract.model import Regressor, with_schema
from ..._contract.run import run_light
from ..._contract.sample import regression_sample
from ..._contract.status import Status
from ..._contract.table_calls import takes_formula
from ..._contract.tables.schema import Schema
from ..._numerics.branches import only_if
from ..._numerics.centering import root_mean_square
from ..._numerics.derivatives import with_derivative_of
from ..._numerics.floats import (
    divide,
    eps,
    fill,
    mask_rows,
    safe_sqrt,
    with_live_stand_in,
)
from ..._numerics.sums import long_dot
from . import broad_gaussian
from .kernel_model import KernelModel, kernel_fields, window_settings
from .kernels import Kernel, checked_kernel
from .local_basis import checked_degree, equivalent_weights, n_terms
from .windows import Window, row_sum


class _KernelRows(NamedTuple):
    """It names both axes, so that each is trimmed of its padding."""

    weights: Float[Array, "m n"]


class _Local(NamedTuple):
    """One local fit l·y. `variance` is |l|², and `leverage` l's entry for the query's row."""

    value: Float[Array, "*t"]
    variance: Float[Array, ""]
    leverage: Float[Array, ""]
    empty: Bool[Array, ""]


class Estimate(NamedTuple):
    """A finite value, and whether it is to be reported as NaN."""

    value: Float[Array, "*t"]
    undefined: Bool[Array, ""]


def _combine(weights: Float[Array, "c"], y: Float[Array, "c *t"]) -> Float[Array, "*t"]:
    return row_sum(weights * y) if y.ndim == 1 else long_dot(weights, y)


def _fitted(degree: int, window: Window, y: Array) -> tuple[Array, Array]:
    return _combine(equivalent_weights(window, degree), y), window.empty


def _local_fit(degree: int, window: Window, y: Array) -> _Local:
    weights = equivalent_weights(window, degree)
    # A row of weight w is w rows, each with a w-th of its entry.
    variance = row_sum(weights**2 * divide(1, window.weight))
    return _Local(_combine(weights, y), variance, weights[window.own], window.empty)


def _kernel_row(n: int, degree: int, window: Window, _: None) -> tuple[Array, Array]:
    weights = equivalent_weights(window, degree)
    if len(weights) < n:
        blank = jnp.zeros_like(weights, shape=n)
        weights = lax.dynamic_update_slice_in_dim(blank, weights, window.start, 0)
    return weights, window.empty


class KernelSmoother(KernelModel, Regressor, kind="kernel_smoother"):
    """A linear smoother: its fit at x₀ is l(x₀)·y, and S stacks l at the training rows.

    `df`, `sigma`, `loo` and `gcv` each make a pass over all rows when they are read, and
    never form S. On a batch of models they keep the batch axes.
    """

    y: Float[Array, "n *t"]
    degree: int = eqx.field(static=True)

    def equivalent_kernel(self, X: Any) -> Float[Array, "m n"]:
        """The weight l(x₀) of each training row, in the order given, for each query."""
        return self._evaluate(KernelSmoother._equivalent_kernel, X).weights

    def std_error(self, X: Any) -> Float[Array, "m *t"]:
        """`sigma`·|l(x₀)|: the standard error of each prediction, under constant noise."""
        return self._evaluate(KernelSmoother._std_error, X)

    @property
    def df(self) -> Float[Array, ""]:
        """The effective degrees of freedom, trace(S) (ESL 6.2)."""
        return self._statistic(KernelSmoother._df)

    @property
    def sigma(self) -> Float[Array, "*t"]:
        """The noise level: the root of RSS / trace((I − S)(I − S)ᵀ), as in loess."""
        return self._statistic(KernelSmoother._sigma)

    @property
    def loo(self) -> Float[Array, "*t"]:
        """The mean squared leave-one-out error; NaN if some row is alone in its window."""
        return self._statistic(KernelSmoother._loo)

    @property
    def gcv(self) -> Float[Array, "*t"]:
        """(RSS / n) / (1 − df / n)² (ESL 7.52); NaN if the fit interpolates."""
        return self._statistic(KernelSmoother._gcv)

    def _statistic(self, method: Callable[..., Estimate]) -> Array:
        return _statistic(with_schema(self, Schema()), method=method)

    def _response(self) -> tuple[Float[Array, "n *t"], Float[Array, "*t"]]:
        """y less a level, and that level: the point of its range that is nearest zero.

        That removes a large offset, and unlike a mean it makes no value larger.
        """
        live = self.sample_weight > 0
        y = with_live_stand_in(lax.stop_gradient(self.y), self.sample_weight)
        level = jnp.clip(0, y.min(axis=0), y.max(axis=0))
        return self._in_order(mask_rows(live, self.y - level)), level

    def _each(
        self,
        function: Callable[..., Any],
        X: Array | None,
        y: Any,
        leave_out: bool = False,
    ) -> Any:
        local = functools.partial(function, self.degree)
        arrays = n_terms(self.n_features, self.degree)
        return self._windows(leave_out).map(local, X, y, arrays)

    def output(self, X: Float[Array, "m p"]) -> Float[Array, "m *t"]:
        y, level = self._response()
        shortcut = broad_gaussian.may_apply(self._windows(), X, y, self.degree)
        values, empty = self._by_sums(X, y) if shortcut else self._by_windows(X, y)
        return mask_rows(~empty, level + values, jnp.nan)

    def _by_windows(self, X: Array, y: Array) -> tuple[Array, Bool[Array, "m"]]:
        return self._each(_fitted, X, y)

    def _by_sums(self, X: Array, y: Array) -> tuple[Array, Bool[Array, "m"]]:
        fixed, points, response = lax.stop_gradient((self, X, y))
        values, accurate = broad_gaussian.fitted_by_sums(
            fixed._windows(), points, response
        )
        found = only_if(
            ~accurate,
            lambda: fixed._by_windows(points, response),
            (values, jnp.zeros_like(values, bool)),
        )
        return with_derivative_of(KernelSmoother._by_windows, found, self, X, y)

    def _equivalent_kernel(self, X: Float[Array, "m p"]) -> _KernelRows:
        rows, empty = self._each(functools.partial(_kernel_row, len(self.X)), X, None)
        if self.order is not None:
            rows = rows[:, jnp.argsort(self.order)]
        return _KernelRows(mask_rows(~empty, rows, jnp.nan))

    def _std_error(self, X: Float[Array, "m p"]) -> Float[Array, "m *t"]:
        fits, sigma = self._each(_local_fit, X, self._response()[0]), self._sigma()
        errors = jnp.multiply.outer(safe_sqrt(fits.variance), sigma.value)
        return mask_rows(~(fits.empty | sigma.undefined), errors, jnp.nan)

    def _at_rows(self) -> tuple[_Local, Array, Float[Array, "n"]]:
        """The fits at the live rows, their residuals, and the weights, all in order."""
        y, weight = self._response()[0], self._in_order(self.sample_weight)
        fits = self._each(_local_fit, None, y)
        fits = _Local(*(mask_rows(weight > 0, part) for part in fits))
        return fits, y - fits.value, weight

    def _df(self) -> Estimate:
        fits, _, _ = self._at_rows()
        return Estimate(fits.leverage.sum(), fits.empty.any())

    def _sigma(self) -> Estimate:
        fits, residuals, weight = self._at_rows()
        n = weight.sum()
        left = (weight * (1 + fits.variance) - 2 * fits.leverage).sum() / n
        undefined = fits.empty.any() | _interpolates(left) | (fits.leverage.sum() >= n)
        size = root_mean_square(residuals, weight / n)
        return Estimate(size * lax.rsqrt(jnp.where(undefined, 1, left)), undefined)

    def _gcv(self) -> Estimate:
        fits, residuals, weight = self._at_rows()
        share = divide(weight, weight.sum())
        left = divide((weight - fits.leverage).sum(), weight.sum())
        undefined = fits.empty.any() | _interpolates(left)
        return Estimate(
            long_dot(share, (residuals / jnp.where(undefined, 1, left)) ** 2), undefined
        )

    def _loo(self) -> Estimate:
        # Refitting costs no more than residual / (1 − leverage), and cannot cancel.
        y, weight = self._response()[0], self._in_order(self.sample_weight)
        values, empty = self._each(_fitted, None, y, leave_out=True)
        errors = mask_rows(weight > 0, y - values)
        return Estimate(long_dot(divide(weight, weight.sum()), errors**2), empty.any())


def _interpolates(left: Float[Array, ""]) -> Bool[Array, ""]:
    """Whether the share of degrees of freedom left is too near rounding to divide by."""
    return left <= eps(left) ** 0.5


@program("n", light=False)
def _statistic(model: KernelSmoother, *, method: Callable[..., Estimate]) -> Array:
    if model.status.ndim:
        return jax.vmap(functools.partial(_statistic, method=method))(model)
    failed = model.status >= Status.TOO_FEW_ROWS
    value, undefined = method(fill(model, failed, 1))
    return jnp.where(failed | undefined, jnp.nan, value)


@takes_formula
def local_regression(
    X: Any,
    y: Any,
    *,
    bandwidth: Any = None,
    span: Any = None,
    degree: int = 1,
    kernel: Kernel = "tricube",
    sample_weight: Any = None,
) -> KernelSmoother:
    """At each x₀, minimise `Σ wᵢ·D(|xᵢ − x₀| / h)·(yᵢ − f(xᵢ))²` and give f(x₀) (ESL 6.1, 6.3).

    `f` is a polynomial of `degree`, with cross terms. `X` is (n, p), and `y` is (n,) or
    (n, t). The width h is either `bandwidth`, a scalar or (p,), or the distance to the
    ⌊span·n⌋-th nearest row; with `span` and the tricube kernel this is R's loess.
    `kernel` is "tricube", "epanechnikov", "gaussian" or a function D.

    An empty window predicts NaN, and terms that a window's rows cannot determine are
    dropped. Everything is differentiable in the data, the weights, the queries and
    `bandwidth`.

    >>> model = esl.local_regression(X[:, 0], y, span=0.5)
    >>> print(model.predict([-1.0, 1.0]).round())
    [-2.  2.]
    """
    sample = regression_sample(X, y, sample_weight).with_every_level()
    return run_light(
        fit_smoother,
        sample,
        *window_settings(sample, bandwidth, span),
        degree=checked_degree(degree, sample.n_columns),
        kernel=checked_kernel(kernel),
    )


@takes_formula
def nadaraya_watson(
    X: Any,
    y: Any,
    *,
    bandwidth: Any = None,
    span: Any = None,
    kernel: Kernel = "tricube",
    sample_weight: Any = None,
) -> KernelSmoother:
    """The average of `y` with weights `wᵢ·D(|xᵢ − x₀| / h)` at each x₀ (ESL 6.2).

    This is `local_regression` of degree 0, with the same shapes and derivatives.

    >>> model = esl.nadaraya_watson([0.0, 1.0, 5.0], [2.0, 4.0, 9.0], bandwidth=1.0)
    >>> print(model.predict([0.5, 3.0, 5.0]))
    [ 3. nan  9.]
    """
    window = {"bandwidth": bandwidth, "span": span, "kernel": kernel}
    return local_regression(X, y, degree=0, sample_weight=sample_weight, **window)


def fit_smoother(
    data: Data,
    bandwidth: Array | None,
    span: Array | None,
    *,
    degree: int,
    kernel: Kernel,
) -> KernelSmoother:
    fields = kernel_fields(data, bandwidth, span, kernel)
    return KernelSmoother(**fields, y=data.y, degree=degree)
