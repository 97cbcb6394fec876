"""The bootstrap of any fit, with resamples as weights (ESL 7.11, 8.2)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from .._core.batching import batched
from .._core.linalg import divide, full_precision, safe_sqrt
from .._core.model import fill
from .._core.settings import fraction, random_key, size
from .._core.status import Result, Status, flag, is_traced, report, warn, worst
from .._core.tiling import batch_max
from .refits import Fit, Refits

# Above this mean weight, a binomial draw per row is cheaper than a draw per repeat.
_MANY_REPEATS = 16


class Bootstrap(Result):
    """A statistic on all rows (`estimate`) and on each resample (`samples`).

    Failed resamples are NaN in `samples`, and are left out of `std_error` and
    `interval`. `status` is that of the fit on all rows, unless too few resamples remain.
    """

    estimate: PyTree
    samples: PyTree
    std_error: PyTree
    resample_status: Int[Array, "B"]

    @property
    def n_failed(self) -> Int[Array, ""]:
        return jnp.count_nonzero(self.resample_status, axis=-1)

    def interval(self, level: Any = 0.95) -> tuple[PyTree, PyTree]:
        """The lower and upper ends of the percentile interval."""
        self._require_single()
        tail = (1 - fraction("level", level).value) / 2

        def quantile(probability: Any) -> PyTree:
            return jax.tree.map(
                lambda leaf: _quantile(leaf, self.resample_status, probability),
                self.samples,
            )

        return quantile(tail), quantile(1 - tail)


def bootstrap(
    fit: Fit,
    X: Any,
    y: Any,
    key: Any,
    n_resamples: int = 1000,
    statistic: Callable[[Any], PyTree] | None = None,
    *,
    sample_weight: Any = None,
    batch_size: int | None = None,
    progress: bool = False,
) -> Bootstrap:
    """Refit on rows drawn with replacement, and collect `statistic(model)` (ESL 8.2).

    `statistic` gives an array or a pytree of them, and defaults to `model.coef`. Each
    resample has as many rows as the weights sum to. The same `key` gives the same
    resamples at any `batch_size`. Pass `y=None` for a fit that takes no response.

    >>> boot = esl.bootstrap(esl.ols, X, y, key=jax.random.key(0), n_resamples=200)
    >>> low, high = boot.interval(0.95)
    >>> print(boot.samples.shape, boot.n_failed, (low < boot.estimate).all())
    (200, 3) 0 True
    """
    refits = Refits.of(fit, X, y, sample_weight)
    keys = jax.random.split(random_key(key), size("n_resamples", n_resamples, least=2))
    if statistic is not None and not callable(statistic):
        raise ValueError(
            f"statistic must be a function of the model, not {statistic!r}."
        )

    def measure(model: Any) -> tuple[PyTree, Array]:
        if statistic is None and not hasattr(model, "coef"):
            raise ValueError(
                "This model has no coef: pass statistic=, a function of the model."
            )
        values = model.coef if statistic is None else statistic(model)
        return jax.tree.map(
            lambda v: _floating(v, refits.X.dtype), values
        ), model.status

    def resample(key: Array) -> tuple[PyTree, Array]:
        weighted = sample_weight is not None
        return measure(
            refits((_draw_weighted if weighted else _draw)(key, refits.weight))
        )

    with full_precision():
        estimate, status = measure(refits.on_all_rows())
        samples, resample_status = batched(resample, 0, batch_size, progress=progress)(
            keys
        )
    result = _summarize(estimate, status, samples, resample_status, refits.weight)
    if is_traced(result.status) or status != Status.OK:
        return result
    if result.ok and result.n_failed:
        commonest = Status(
            int(np.bincount(np.asarray(result.resample_status))[1:].argmax()) + 1
        )
        warn(
            f"{result.n_failed} of {n_resamples} resamples failed and are left out. "
            f"Most are {commonest.name}: {result._advice(commonest)}"
        )
    return report(result)


def _floating(value: Any, dtype: np.dtype) -> Array:
    value = jnp.asarray(value)
    return value if jnp.issubdtype(value.dtype, jnp.floating) else value.astype(dtype)


@jax.jit
def _draw(key: Array, ones: Float[Array, "n"]) -> Float[Array, "n"]:
    rows = jax.random.randint(key, ones.shape, 0, len(ones), jnp.int32)
    return jnp.zeros_like(ones).at[rows].add(1)


@jax.jit
def _draw_weighted(key: Array, weight: Float[Array, "n"]) -> Float[Array, "n"]:
    """Multinomial counts of the repeats. Invalid weights pass through, for the fit to flag."""
    weight, n = lax.stop_gradient(weight), len(weight)
    valid = jnp.isfinite(weight) & (weight >= 0)
    usable = jnp.where(valid, weight, 0)
    total, share = jnp.round(usable.sum()), divide(usable, usable.sum())

    def by_repeats() -> Array:
        def draw_n(round_: Array, counts: Array) -> Array:
            rows = jax.random.choice(jax.random.fold_in(key, round_), n, (n,), p=share)
            return counts.at[rows].add(
                (round_ * n + jnp.arange(n) < total).astype(counts.dtype)
            )

        rounds = jnp.ceil(total / n).astype(jnp.int32)
        return lax.fori_loop(
            jnp.zeros_like(rounds), rounds, draw_n, jnp.zeros_like(weight)
        )

    def by_rows() -> Array:
        return jax.random.multinomial(key, total, share, dtype=weight.dtype)

    counts = lax.cond(batch_max(total > _MANY_REPEATS * n), by_rows, by_repeats)
    return jnp.where(valid & (weight > 0), counts, weight)


@jax.jit
def _summarize(
    estimate: PyTree,
    status: Array,
    samples: PyTree,
    resample_status: Array,
    weight: Array,
) -> Bootstrap:
    ok = resample_status == Status.OK.value
    count = ok.sum()
    status = worst(
        status,
        jnp.where(count < 2, resample_status.max(), 0),
        flag(Status.TOO_FEW_ROWS, weight.sum() < 1.5),
    )
    unusable = (count < 2) | (status >= Status.TOO_FEW_ROWS)

    def deviation(values: Array) -> Array:
        kept = jnp.where(ok, (values - values[ok.argmax()]).T, 0)
        mean = kept.sum(axis=-1, keepdims=True) / jnp.maximum(count, 1)
        squares = jnp.where(ok, kept - mean, 0) ** 2
        return safe_sqrt(squares.sum(axis=-1) / jnp.maximum(count - 1, 1)).T

    std_error = fill(jax.tree.map(deviation, samples), unusable, jnp.nan)
    samples = jax.vmap(lambda sample, good: fill(sample, ~good | unusable, jnp.nan))(
        samples, ok
    )
    return Bootstrap(status, estimate, samples, std_error, resample_status)


@jax.jit
def _quantile(
    values: Float[Array, "B ..."], status: Int[Array, "B"], probability: Any
) -> Array:
    quantile = jnp.nanquantile(values, jnp.asarray(probability, values.dtype), axis=0)
    # A NaN in a resample that did not fail belongs to the statistic, and must show.
    undefined = (jnp.isnan(values).T & (status == Status.OK.value)).any(axis=-1).T
    return jnp.where(undefined, jnp.nan, quantile)
