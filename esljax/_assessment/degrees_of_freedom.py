"""The effective number of parameters of any regression (ESL 7.6)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._contract.batching import batched
from .._contract.compiling import program
from .._contract.settings import choice, positive, size, split_key, switch
from .._contract.status import Result, Status, flag, or_not_finite, worst
from .._contract.table_calls import takes_formula
from .._numerics.floats import (
    divide,
    fill,
    in_standard_arithmetic,
    mask_rows,
    safe_sqrt,
)
from .diagonal import along_each_entry, require_affordable
from .losses import Scored, checked_sample, cleaned, is_classifier
from .refits import (
    Fit,
    Refits,
    mean_and_deviation,
    supervised,
    unless_too_few,
    warn_of_failures,
)

_DRAWS = {"probes": 100, "covariance": 1000}

Fitted = Callable[[Array], tuple[Array, Array]]


class DegreesOfFreedom(Result, kind="degrees_of_freedom"):
    """`df` with its Monte Carlo error, which is zero for the exact method."""

    df: Float[Array, "..."]
    std_error: Float[Array, "..."]
    n_failed: Int[Array, ""]


@takes_formula
@in_standard_arithmetic
def degrees_of_freedom(
    fit: Fit,
    X: Any,
    y: Any,
    *,
    method: str = "exact",
    key: Any = None,
    n_draws: int | None = None,
    noise_std: Any = None,
    full_output: bool = False,
    sample_weight: Any = None,
    batch_size: int | None = None,
) -> Any:
    """The effective degrees of freedom of a regression, intercept included (ESL 7.6).

    "exact" is Σ ∂ŷᵢ/∂yᵢ, from a derivative for each of at most 50,000 values of `y`.
    "probes" estimates that sum from `n_draws` (100) random directions. Both hold discrete
    choices fixed, so they miss the cost of the search in a fit that jumps, such as best
    subset. "covariance" counts it: it is Σ Cov(ŷᵢ, yᵢ)/σ² (7.33) over `n_draws` (1000)
    refits, with Gaussian noise of `noise_std` added to `y`, which stands for the true
    mean. The last two need `key`.

    The result is an array: a scalar, with axes for a path's steps and for several
    responses, and NaN if the fit fails. It is differentiable like the fit.
    `full_output=True` gives `df`, `std_error`, `n_failed` and `status` instead.

    >>> print(f"{esl.degrees_of_freedom(esl.ols, X, y):.2f}")
    4.00
    """
    refits = supervised("degrees_of_freedom", fit, X, y, sample_weight)
    method = choice("method", method, ("exact", *_DRAWS))
    if (noise_std is None) == (method == "covariance"):
        raise ValueError('noise_std goes with method="covariance", which needs it.')
    if method == "exact" and not (key is None and n_draws is None):
        raise ValueError('key and n_draws need method="probes" or "covariance".')
    response = _response(refits)
    rows = cleaned(refits.X, response, refits.weight)

    def fitted(y: Array) -> tuple[Array, Array]:
        model = refits(refits.weight, y)
        return model.predict(rows.X), worst(model.status, rows.status)

    if method == "exact":
        result = _trace(fitted, rows, None, batch_size)
    else:
        count = _DRAWS[method] if n_draws is None else n_draws
        keys = split_key(key, size("n_draws", count, least=2))
        if method == "probes":
            result = _trace(fitted, rows, keys, batch_size)
        else:
            noise = positive("noise_std", noise_std, {(), response.shape[1:]})
            result = _covariance(fitted, rows, keys, noise, batch_size)
    refits.reported(result)
    return result if switch("full_output", full_output) else result.df


def _response(refits: Refits) -> Array:
    # Nothing is fitted here: the shape of the model says what kind it is.
    shape = jax.eval_shape(lambda weight: refits(weight), refits.weight)
    if is_classifier(shape):
        raise ValueError("degrees_of_freedom needs a regression, not a classifier.")
    return jnp.asarray(
        checked_sample(shape, refits.X, refits.y, refits.sample.weight).y
    )


@program()
def _inner(direction: Array, change: Array, weight: Array) -> Array:
    """The sum over live rows, which keeps any axes of steps and responses."""
    live = mask_rows(weight > 0, jnp.ones_like(direction, bool), False)
    return jnp.where(live, direction * change, 0).sum(axis=-direction.ndim)


def _trace(
    fitted: Fitted, rows: Scored, keys: Array | None, batch_size: int | None
) -> DegreesOfFreedom:
    y = rows.target
    if keys is None:
        require_affordable(y.size, 'Use method="probes".')
    values, jacobian, status = jax.linearize(fitted, y, has_aux=True)

    def quadratic(direction: Array) -> Array:
        return _inner(direction, jacobian(direction), rows.weight)

    def probe(key: Array) -> Array:
        return quadratic(
            jnp.zeros_like(y) + jax.random.rademacher(key, y.shape, y.dtype)
        )

    # A row with no fitted value has no derivative either.
    undefined = _inner(jnp.zeros_like(y), values, rows.weight)
    if keys is None:
        terms = along_each_entry(lambda _, unit: quadratic(unit), y, batch_size)
        df = terms.sum(axis=0) + undefined
        return _sealed(status, df, jnp.zeros_like(df), jnp.zeros_like(status))
    terms = batched(probe, 0, batch_size)(keys) + undefined
    return _averaged(terms, jnp.broadcast_to(status, len(keys)))


def _covariance(
    fitted: Fitted, rows: Scored, keys: Array, noise: Any, batch_size: int | None
) -> DegreesOfFreedom:
    mean = rows.target
    sigma, valid = noise.cleaned(mean.dtype)
    # Any constant may be subtracted from the fitted values; this one leaves least noise.
    center, _ = fitted(mean)
    center = jnp.where(jnp.isfinite(center), center, mean)
    root = safe_sqrt(rows.weight).reshape(-1, *[1] * (mean.ndim - 1))

    def draw(key: Array) -> tuple[Array, Array]:
        error = jax.random.normal(key, mean.shape, mean.dtype)
        # A row of weight w stands for the mean of w repeats.
        values, status = fitted(mean + sigma * divide(error, root))
        term = _inner(root * error / sigma, values - center, rows.weight)
        return term, jnp.maximum(status, flag(Status.BAD_INPUT, ~valid))

    terms, statuses = batched(draw, 0, batch_size)(keys)
    result = _averaged(terms, statuses)
    warn_of_failures(result, statuses, "draws")
    return result


@program()
def _averaged(terms: Array, statuses: Int[Array, "B"]) -> DegreesOfFreedom:
    ok = statuses == Status.OK.value
    df, spread = mean_and_deviation(terms, ok)
    error = divide(spread, jnp.sqrt(ok.sum().astype(spread.dtype)))
    return _sealed(unless_too_few(statuses, 2), df, error, jnp.count_nonzero(statuses))


@program()
def _sealed(
    status: Array, df: Array, error: Array, n_failed: Array
) -> DegreesOfFreedom:
    status = or_not_finite(status, jnp.isfinite(df).all())
    return fill(DegreesOfFreedom(status, df, error, n_failed), status != 0, jnp.nan)
