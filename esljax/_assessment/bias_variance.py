"""The bias-variance decomposition by simulation (ESL 7.3), and distance in p dimensions."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._contract.arrays import as_matrix, as_numbers, cast, working_dtype
from .._contract.compiling import program
from .._contract.kinds import saved_as
from .._contract.settings import bounded, size, split_key
from .._contract.status import (
    Result,
    Status,
    flag,
    is_traced,
    or_not_finite,
    report,
    worst,
)
from .._contract.tables.schema import Schema, described, training_rows
from .._numerics.floats import (
    divide,
    fill,
    in_standard_arithmetic,
    mask_rows,
    safe_sqrt,
)
from .batching import Batching
from .losses import is_classifier
from .refits import Fit, Refits, mean_and_deviation, unless_too_few, warn_of_failures


@saved_as("bias_variance_terms")
class Terms(NamedTuple):
    """The expected squared `error`, and the three terms that add up to it."""

    squared_bias: Array
    variance: Array
    noise: Array
    error: Array


class BiasVariance(Result, kind="bias_variance"):
    """The terms at each point, and their `average` over points, with Monte Carlo errors."""

    squared_bias: Float[Array, "..."]
    variance: Float[Array, "..."]
    noise: Float[Array, "..."]
    error: Float[Array, "..."]
    std_error: Terms
    average: Terms
    average_std_error: Terms
    simulation_status: Int[Array, "B"]

    _remedies = {
        Status.NOT_FINITE: "a prediction, or a simulated response at X_test, is not finite."
    }

    @property
    def n_failed(self) -> Int[Array, ""]:
        return jnp.count_nonzero(self.simulation_status, axis=-1)


@in_standard_arithmetic
def bias_variance(
    fit: Fit,
    simulate: Callable[[Array, Array], Array],
    X: Any,
    X_test: Any,
    key: Any,
    n_simulations: int = 1000,
    *,
    truth: Any = None,
    batch_size: int | None = None,
    progress: bool = False,
) -> BiasVariance:
    """Split the expected squared error at `X_test` into bias², variance and noise (7.9).

    `simulate(key, X)` draws a response for each row of any `X`. `X` is a fixed training
    design, or a function of a key that draws one. `truth`, the regression function or
    its values at `X_test`, is optional and makes the estimates more precise.

    The estimates are unbiased, so a squared bias near zero can come out negative. Failed
    simulations are left out. A path gives a first axis of steps. All terms are
    differentiable in whatever `fit` and `simulate` close over.

    >>> def simulate(key, X):
    ...     return X[:, 0] + jax.random.normal(key, (len(X),))
    >>> terms = esl.bias_variance(esl.ols, simulate, X, X, jax.random.key(0)).average
    >>> print(f"{terms.variance:.2f} {terms.noise:.1f}")  # (p + 1)/n and σ²
    0.04 1.0
    """
    if not callable(simulate):
        raise ValueError("simulate must be a function simulate(key, X) that draws y.")
    count = size("n_simulations", n_simulations, least=2)
    keys = split_key(key, (count, 3))
    schema = Schema() if callable(X) else training_rows(X, None)[1]
    if schema.encoding is not None:
        X, X_test = schema.rows("X", X), schema.rows("X_test", X_test)
    points = _finite_rows("X_test", X_test, schema.feature_names)
    design = X if callable(X) else _finite_rows("X", X, None)

    def training_set(keys: Array) -> Refits:
        rows = design(keys[0]) if callable(design) else design
        y = simulate(keys[1], rows)
        with described(rows, schema):
            return Refits.of(fit, rows, y, None)

    def one(keys: Array) -> tuple[Array, Array, Array]:
        refits = training_set(keys)
        model = refits(refits.weight)
        if is_classifier(model):
            raise ValueError("bias_variance needs a regression, not a classifier.")
        predicted, new = model.predict(points), jnp.asarray(simulate(keys[2], points))
        if (
            new.shape[:1] != points.shape[:1]
            or predicted.shape[-new.ndim :] != new.shape
        ):
            raise ValueError(
                f"For the {len(points)} rows of X_test, simulate gave shape {new.shape} "
                f"and predict gave {predicted.shape}. simulate must follow its X."
            )
        return predicted, new.astype(predicted.dtype), model.status

    predicted, new, statuses = Batching(batch_size, None, progress).map(one, keys)
    if truth is not None:
        values = truth(points) if callable(truth) else truth
        truth = bounded("truth", values, [new.shape[1:]]).value
    result = _decompose(predicted, new, truth, statuses)
    if not is_traced(result.status) and int(result.status) >= Status.TOO_FEW_ROWS:
        training_set(keys[0]).on_all_rows()
    warn_of_failures(result, result.simulation_status, "simulations")
    return report(result)


def _finite_rows(name: str, values: Any, names: Any) -> Array:
    """The rows in the shape given, since `simulate` may expect a 1-D `X`."""
    rows = as_numbers(name, values, names)
    bounded(name, as_matrix(name, rows), [(None, None)])
    return jnp.asarray(cast(rows, working_dtype(rows)))


@program()
def _decompose(
    predicted: Array, new: Array, truth: Array | None, statuses: Int[Array, "B"]
) -> BiasVariance:
    flat = jnp.hstack([a.reshape(len(a), -1) for a in (predicted, new)])
    statuses = or_not_finite(statuses, jnp.isfinite(flat).all(axis=1))
    ok, axis = statuses == Status.OK.value, 1 - new.ndim
    count = jnp.maximum(ok.sum(), 2).astype(predicted.dtype)
    new = new.reshape(len(new), *[1] * (predicted.ndim - new.ndim), *new.shape[1:])
    predicted, new = mask_rows(ok, predicted), mask_rows(ok, new)

    def squares(values: Array) -> Array:
        """Terms whose mean is the unbiased variance."""
        return (values - mean_and_deviation(values, ok)[0]) ** 2 * count / (count - 1)

    if truth is None:
        miss, noise = predicted - new, squares(new)
    else:
        truth = truth.astype(predicted.dtype)
        miss, noise = predicted - truth, (new - truth) ** 2
    bias, spread = mean_and_deviation(miss, ok)
    # Each simulation's share in an estimate, to first order: their spread is its error.
    shares = bias * (2 * miss - bias) - spread**2 / count, squares(predicted), noise
    terms = Terms(*jnp.broadcast_arrays(*shares, sum(shares)))

    def summary(reduce: Callable[[Array], Array]) -> tuple[Terms, Terms]:
        means, spreads = zip(
            *(mean_and_deviation(reduce(t), ok) for t in terms), strict=True
        )
        # Where the bias is near zero, the error of its square is of second order.
        second = 2**0.5 * reduce(spread**2) / count
        extra = second, 0, 0, second
        errors = (
            _hypot(s / count**0.5, e) for s, e in zip(spreads, extra, strict=True)
        )
        return Terms(*means), Terms(*errors)

    pointwise, errors = summary(lambda values: values)
    status = unless_too_few(statuses, 2)
    if truth is not None:
        status = worst(status, flag(Status.BAD_INPUT, ~jnp.isfinite(truth)))
    averages = summary(functools.partial(jnp.mean, axis=axis))
    result = BiasVariance(status, *pointwise, errors, *averages, statuses)
    return fill(result, status != 0, jnp.nan)


def _hypot(a: Array, b: Any) -> Array:
    """With a finite gradient at zero, and no fourth power of the units of y."""
    total = a + b
    return total * safe_sqrt(divide(a, total) ** 2 + divide(b, total) ** 2)


@in_standard_arithmetic
def median_nearest_distance(n: Any, p: Any) -> Array:
    """`(1 − 2^(−1/n))^(1/p)`, the curse of dimensionality (ESL 2.24).

    This is the median distance from the centre of the unit ball in `p` dimensions to the
    nearest of `n` points that are uniform in it. `n` and `p` broadcast.

    >>> print(f"{esl.median_nearest_distance(500, 10):.2f}")
    0.52
    """
    dtype = jax.dtypes.canonicalize_dtype(np.float64)

    def checked(name: str, value: Any) -> Array:
        setting = bounded(name, value, [as_numbers(name, value).shape], low=1)
        number = jnp.asarray(setting.value, dtype)
        return jnp.where(setting.range.contains(number), number, jnp.nan)

    return (-jnp.expm1(-jnp.log(2) / checked("n", n))) ** (1 / checked("p", p))
