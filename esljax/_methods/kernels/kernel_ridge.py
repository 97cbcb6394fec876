"""Kernel ridge regression, which is also the mean of a Gaussian process (ESL 5.8)."""

import functools
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from ..._contract.data import Data, weight_beyond
from ..._contract.sample import regression_sample
from ..._contract.settings import positive, switch
from ..._contract.status import Status, flag
from ..._contract.table_calls import takes_formula
from ..._numerics.floats import divide, eps, safe_sqrt
from ..._numerics.gaussians import log_weights
from ..._objective.design import Response
from .exact_ridge import ExactKernelRidge, solve_exactly
from .kernel import Kernel
from .machine import runner
from .nystrom import Features, checked_centers
from .nystrom_ridge import FeatureMoments, NystromKernelRidge, solve_on_features
from .ridge_model import KernelRidgeModel, at_each_alpha

# Rounding the kernel may move a prediction by this share of the response's spread.
_MOST_NOISE = 1e-3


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


def _fit(
    data: Data, kernel: Kernel, alpha: Array, *, count: int | None, fit_intercept: bool
) -> KernelRidgeModel:
    kernel, response = kernel.placed(data), Response.of(data, fit_intercept)
    rows, shape, scale = kernel.training_rows(data), data.y.shape[1:], response.scale
    Y = response.values.reshape(len(rows), -1)
    model: Any
    if count is None:
        solve = functools.partial(
            solve_exactly, kernel(rows, rows), data.weight, fit_intercept
        )
        found = at_each_alpha(solve, alpha, Y)
        model = functools.partial(ExactKernelRidge, rows=rows, weight=data.weight)
        sizes = kernel.diagonal(rows) * data.live
    else:
        features = Features.of(kernel, data, count)
        moments = FeatureMoments.of(features, rows, data.weight, fit_intercept)
        solve = functools.partial(
            solve_on_features, features, moments, rows, data.weight
        )
        found = at_each_alpha(solve, alpha, Y)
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
        sigma=jnp.where(spare > 0, safe_sqrt(variance) * scale, jnp.nan),
        log_likelihood=-(
            spare * (jnp.log(2 * jnp.pi) + 1 + log_variance) + found.log_determinant
        )
        / 2,
        fit_intercept=fit_intercept,
    )
