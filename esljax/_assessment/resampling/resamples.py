"""The ways to draw a bootstrap sample, all with the shapes of the data (ESL 8.2, 8.4)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from ..._contract.compiling import program, sketch
from ..._contract.labels import NO_CLASS
from ..._contract.status import warn
from ..._numerics.branches import batch_max, only_if
from ..._numerics.centering import centered
from ..._numerics.floats import divide, mask_rows, safe_sqrt, standard_arithmetic
from ..._numerics.jaxprs import is_self_tuned
from ..._numerics.linalg import rounding_level
from ..._numerics.serial_lapack import cholesky
from ..._numerics.sums import long_dot
from ..losses import (
    Scored,
    has_probabilities,
    has_squared_loss,
    is_classifier,
    is_density,
    log_probabilities,
)
from ..refits import Refits, require_one_model
from .draws import below, draws_are_prefixes, multinomial, weighted_rows

# Above this mean weight, a binomial draw per row is cheaper than a draw per repeat.
_MANY_REPEATS = 16


def draw_weights(
    key: Array, refits: Refits, groups: Any, bayesian: bool = False
) -> Array:
    """One resample's weights: counts, or those of the Bayesian bootstrap."""
    if groups is not None:
        return _draw_groups(key, refits.weight, groups, bayesian=bayesian)
    if refits.sample.weight is None:
        draw = _draw_flat_dirichlet if bayesian else _draw
        return program("n" * draws_are_prefixes(key))(draw)(key, refits.weight)
    return (_draw_dirichlet if bayesian else _draw_weighted)(key, refits.weight)


def warn_if_self_tuned(refits: Refits) -> None:
    """Leaving out one repeat of a row leaves its copies in, which rewards interpolation."""
    if is_self_tuned(sketch(lambda weight: refits(weight), refits.weight).jaxpr):
        warn(
            "This fit tunes itself by GCV or leave-one-out error. Resamples repeat rows, so "
            "they are smoothed too little and vary too much. Fix df, alpha or the bandwidth "
            'at its tuned value, tune with folds, or bootstrap with method="subsample" or '
            'method="residual".'
        )


def _draw(
    key: Array, ones: Float[Array, "n"], *, unpadded: dict[str, Array]
) -> Float[Array, "n"]:
    rows = below(key, len(ones), unpadded.get("n", len(ones)))
    return jnp.zeros_like(ones).at[rows].add(ones if unpadded else 1)


@program()
def _draw_weighted(key: Array, weight: Float[Array, "n"]) -> Float[Array, "n"]:
    """Multinomial counts of the repeats. Invalid weights pass through, for the fit to flag."""
    weight, n = lax.stop_gradient(weight), len(weight)
    valid = jnp.isfinite(weight) & (weight >= 0)
    usable = jnp.where(valid, weight, 0)
    total, share = jnp.round(usable.sum()), divide(usable, usable.sum())

    def by_repeats() -> Array:
        def draw_n(round_: Array, counts: Array) -> Array:
            rows = weighted_rows(jax.random.fold_in(key, round_), share)
            wanted = jnp.arange(n) < jnp.minimum(total - round_ * n, n).astype(int)
            return counts.at[rows].add(wanted.astype(counts.dtype))

        rounds = jnp.ceil(total / n).astype(jnp.int32)
        # As integers, since a float32 count stops at 2²⁴.
        none = jnp.zeros_like(weight, jnp.int32)
        counts = lax.fori_loop(jnp.zeros_like(rounds), rounds, draw_n, none)
        return counts.astype(weight.dtype)

    def by_rows() -> Array:
        return multinomial(key, total, share)

    counts = lax.cond(batch_max(total > _MANY_REPEATS * n), by_rows, by_repeats)
    return jnp.where(valid & (weight > 0), counts, weight)


def _draw_flat_dirichlet(key: Array, ones: Float[Array, "n"]) -> Float[Array, "n"]:
    # An exact zero, which float32 does draw, would drop the row.
    tiny = jnp.finfo(ones.dtype).eps
    mass = ones * jnp.maximum(jax.random.exponential(key, ones.shape, ones.dtype), tiny)
    return mass * divide(ones.sum(), mass.sum())


@program()
def _draw_dirichlet(key: Array, weight: Float[Array, "n"]) -> Float[Array, "n"]:
    live = jnp.isfinite(weight) & (weight > 0)
    mass = jax.random.gamma(key, mask_rows(live, weight, 1), dtype=weight.dtype)
    mass, total = mask_rows(live, mass), mask_rows(live, weight).sum()
    return jnp.where(live, mass * divide(total, mass.sum()), weight)


def live_groups(
    weight: Float[Array, "n"], groups: Int[Array, "n"]
) -> Float[Array, "n"]:
    """One for each group code that has a row with weight, and zero for the others."""
    live = (weight > 0) & (groups != NO_CLASS)
    return jnp.zeros_like(weight).at[groups].max(live.astype(weight.dtype))


@program()
def _draw_groups(
    key: Array, weight: Float[Array, "n"], groups: Int[Array, "n"], *, bayesian: bool
) -> Float[Array, "n"]:
    draw = _draw_flat_dirichlet if bayesian else _draw_weighted
    return _times_own_group(weight, draw(key, live_groups(weight, groups)), groups)


def _times_own_group(
    weight: Float[Array, "n"], per_group: Array, groups: Int[Array, "n"]
) -> Float[Array, "n"]:
    """A row that has weight but no group is made bad input, for the fit to flag."""
    drawn = weight * per_group[groups]
    return jnp.where(weight > 0, jnp.where(groups == NO_CLASS, -1, drawn), weight)


@program()
def draw_half(
    key: Array, weight: Float[Array, "n"], groups: Int[Array, "n"] | None
) -> Float[Array, "n"]:
    """Half of the rows or of the groups. Each further repeat of a row is kept by a coin toss."""
    live = weight > 0 if groups is None else live_groups(weight, groups) > 0
    shuffle, coins = jax.random.split(key)
    order = jax.random.permutation(shuffle, len(weight))
    first = jnp.cumsum(live[order]) <= live.sum() // 2
    chosen = jnp.zeros_like(live).at[order].set(first)
    if groups is not None:
        return _times_own_group(weight, chosen, groups)
    usable = live & jnp.isfinite(weight)
    further = jnp.where(usable, jnp.ceil(lax.stop_gradient(weight)) - 1, 0)
    halves = jnp.full((len(weight), 2), 0.5, weight.dtype)
    kept = only_if(
        further.any(), lambda: multinomial(coins, further, halves)[:, 0], further
    )
    return jnp.where(usable, (weight - further) * chosen + kept, weight)


def simulator(refits: Refits, model: Any, parametric: bool) -> Callable[[Array], Any]:
    """A function of a key that refits on responses drawn from `model`."""
    require_one_model("A residual or parametric bootstrap", model)
    predicts = is_classifier(model) or hasattr(model, "predict")
    if refits.y is None or is_density(model) or not predicts:
        raise ValueError("A residual or parametric bootstrap needs y and predictions.")
    rows = Scored.of(model, refits)
    if not has_squared_loss(model) or (rows.per_row and is_classifier(model)):
        raise ValueError('This model cannot be simulated. Use method="pairs".')
    if not is_classifier(model):
        fitted = model.predict(rows.X, **rows.per_row)
        residuals = _residuals(fitted, rows)
        draw = _draw_gaussian if parametric else _draw_residuals
        return lambda key: refits(
            refits.weight, draw(key, fitted, residuals, rows.weight)
        )
    if not (parametric and has_probabilities(model)):
        raise ValueError(
            'A classifier has no residuals. Use method="pairs", or "parametric" if it '
            "gives probabilities."
        )
    # Each row appears once with every label, and only the weights are drawn. So the
    # labels stay concrete, and may be of any type.
    log_proba, classes = log_probabilities(model, rows.X), np.asarray(model.classes)
    X, y = jnp.repeat(rows.X, len(classes), axis=0), np.tile(classes, len(rows.X))
    return lambda key: refits.name_like(
        model, refits.on(X, y, weight=_draw_classes(key, log_proba, rows.weight))
    )


@program("m")
def _residuals(fitted: Float[Array, "m ..."], rows: Scored) -> Float[Array, "m ..."]:
    share = divide(rows.weight, rows.weight.sum())
    return centered(rows.target - fitted, share).values


def _plus_noise(fitted: Array, noise: Array, weight: Float[Array, "n"]) -> Array:
    """A row of weight w stands for the mean of w repeats, so its noise is smaller."""
    return fitted + divide(noise.T, safe_sqrt(weight)).T


@program()
def _draw_residuals(
    key: Array, fitted: Array, residuals: Array, weight: Array
) -> Array:
    rows = weighted_rows(key, lax.stop_gradient(divide(weight, weight.sum())))
    return _plus_noise(fitted, residuals[rows], weight)


@program()
def _draw_gaussian(key: Array, fitted: Array, residuals: Array, weight: Array) -> Array:
    """Noise with the covariance of the residuals, whose divisor is n as in ESL 8.2.1."""
    share, columns = divide(weight, weight.sum()), residuals.reshape(len(weight), -1)
    with standard_arithmetic():
        scale = centered(columns, share, subtract=False).scale()
        unit = columns / scale
        identity = jnp.eye(len(scale), dtype=unit.dtype)
        damping = 4 * rounding_level(scale) * len(scale) * identity
        root = cholesky(long_dot(unit.T * share, unit) + damping)
        noise = jax.random.normal(key, columns.shape, columns.dtype) @ root.T
    noise = jnp.where((columns != 0).any(axis=0), noise * scale, 0)
    return _plus_noise(fitted, noise.reshape(fitted.shape), weight)


@program()
def _draw_classes(
    key: Array, log_proba: Float[Array, "n K"], weight: Float[Array, "n"]
) -> Float[Array, "n*K"]:
    """Each whole repeat draws its own class, and so does any fraction left over."""
    log_proba, weight = lax.stop_gradient((log_proba, weight))
    last, others = jax.random.split(key)
    whole = jnp.maximum(jnp.ceil(weight) - 1, 0)
    chosen = jax.random.categorical(last, log_proba)
    counts = jax.nn.one_hot(chosen, log_proba.shape[1], dtype=weight.dtype)
    counts = counts * (weight - whole)[:, None]
    proba = jnp.exp(log_proba).astype(weight.dtype)
    counts += lax.cond(
        batch_max(whole.any()),
        lambda: multinomial(others, whole, proba),
        lambda: jnp.zeros_like(counts),
    )
    return jnp.where(jnp.isnan(log_proba), jnp.nan, counts).ravel()
