"""Bootstrap estimates of prediction error (ESL 7.11)."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..._contract.batching import batched
from ..._contract.compiling import program
from ..._contract.kinds import saved_as
from ..._contract.status import Status
from ..._numerics.centering import centered
from ..._numerics.eager import is_staging
from ..._numerics.floats import divide, mask_rows, standard_arithmetic
from ..._numerics.sums import long_dot
from ..batching import Batching
from ..losses import (
    AUC,
    Loss,
    Scored,
    is_classifier,
    regression_loss,
    regression_output,
    score,
    weighted_mean,
)
from ..refits import Refits, require_one_model, require_response

_IN_BAG = 0.632
# Resamples are summed in blocks whose losses have at most this many entries.
_BLOCK_ENTRIES = 2**24


@saved_as("bootstrap_error")
class BootstrapError(NamedTuple):
    """Mean losses: ESL's err, Err⁽¹⁾ (7.56), γ (7.58), .632 (7.57) and .632+ (7.61)."""

    training: Float[Array, ""]
    out_of_bag: Float[Array, ""]
    no_information: Float[Array, ""]
    point632: Float[Array, ""]
    point632_plus: Float[Array, ""]


def with_out_of_bag(
    refits: Refits,
    model: Any,
    weights: Callable[[Array], Array],
    measured: Callable[[Any], Any],
    keys: Array,
    loss: Loss,
    batching: Batching,
) -> tuple[Any, BootstrapError]:
    """What is measured on each resample, and the errors on the rows that each left out."""
    require_one_model("out_of_bag", model)
    require_response("out_of_bag", refits.y)
    if loss == AUC:
        raise ValueError(f'out_of_bag needs a loss for each row, which "{AUC}" is not.')
    rows = Scored.of(model, refits)

    def resample(key: Array) -> tuple[Any, Array, Array]:
        weight = weights(key)
        refitted = refits(weight)
        out = (weight == 0) & (refitted.status == Status.OK.value)
        return measured(refitted), out, score(refitted, rows, loss)[0]

    def block(keys: Array) -> tuple[Any, Array]:
        kept, out, values = batching.map(resample, keys)
        return kept, _tally(out, values)

    count = math.ceil(len(keys) / max(_BLOCK_ENTRIES // len(rows.X), 1))
    kept, tally = _in_blocks(block, keys, count)
    values, chance = score(model, rows, loss)[0], _no_information(model, rows, loss)
    return kept, _estimates(values, tally, chance, rows.weight)


def _in_blocks(
    block: Callable[[Array], tuple[Any, Array]], keys: Array, count: int
) -> tuple[Any, Array]:
    """Join the first outputs of `count` or so blocks, and add up the second."""
    if count == 1:
        return block(keys)
    length = len(keys) // count
    whole = len(keys) // length * length
    blocks = keys[:whole].reshape(-1, length)
    if is_staging():
        # A Python loop would be unrolled into the program.
        def add(total: Array, keys: Array) -> tuple[Array, Any]:
            kept, tally = jax.checkpoint(block, prevent_cse=False)(keys)
            return total + tally, kept

        start = jnp.zeros_like(jax.eval_shape(block, blocks[0])[1])
        total, stacked = jax.lax.scan(add, start, blocks)
        parts = [jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), stacked)]
        pending = []
    else:
        total, parts, pending = jnp.zeros((), bool), [], list(blocks)
    for part in pending + [keys[whole:]] * (whole < len(keys)):
        kept, tally = block(part)
        total, parts = total + tally, [*parts, kept]
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts), total


@program("n")
def _tally(out: Bool[Array, "B n"], values: Float[Array, "B n"]) -> Float[Array, "2 n"]:
    """For each row, how often it was left out, and the sum of its losses then."""
    return jnp.stack([out.astype(values.dtype), mask_rows(out, values)]).sum(axis=1)


def _no_information(model: Any, rows: Scored, loss: Loss) -> Array:
    """The mean loss over all pairs of a response and a prediction."""
    output = None if is_classifier(model) else regression_output(loss, model, rows)
    if output is not None and loss in (None, "squared_error"):
        return _mean_squared_difference(rows.target, output, rows.weight)

    def against(target: Array) -> Array:
        same = jnp.broadcast_to(target, rows.target.shape)
        values = (
            score(model, rows._replace(target=same), loss)[0]
            if output is None
            else regression_loss(loss, model, same, output)
        )
        return weighted_mean(values, rows.weight)

    if is_classifier(model):
        each = batched(against)(np.arange(len(model.classes)))[rows.target]
    else:
        each = batched(against)(rows.target)
    return weighted_mean(each, rows.weight)


@program("n")
def _mean_squared_difference(
    y: Float[Array, "n ..."],
    predicted: Float[Array, "n ..."],
    weight: Float[Array, "n"],
) -> Array:
    share = divide(weight, weight.sum())
    with standard_arithmetic():
        spread = sum(
            long_dot(share, centered(v, share).values ** 2) for v in (y, predicted)
        )
        return (spread + long_dot(share, y - predicted) ** 2).mean()


@program("n")
def _estimates(
    values: Float[Array, "n"],
    tally: Float[Array, "2 n"],
    chance: Array,
    weight: Float[Array, "n"],
) -> BootstrapError:
    times, total = tally
    training, left_out = weighted_mean(values, weight), mask_rows(times > 0, weight)
    out_of_bag = weighted_mean(divide(total, times), left_out)
    out_of_bag = jnp.where(left_out.any(), out_of_bag, jnp.nan)
    point632 = training + _IN_BAG * (out_of_bag - training)
    terms = jnp.stack([training, out_of_bag, chance.astype(training.dtype)])
    # NaN goes in last, or it would reach the gradients of the resamples that succeeded.
    defined = jnp.isfinite(terms).all()
    plus = point632 + mask_rows(
        defined, _overfitting(*mask_rows(defined, terms)), jnp.nan
    )
    return BootstrapError(training, out_of_bag, terms[2], point632, plus)


def _overfitting(training: Array, out_of_bag: Array, chance: Array) -> Array:
    """What .632+ adds (7.61), in Efron and Tibshirani's form, whose rate is in [0, 1]."""
    excess = jnp.maximum(jnp.minimum(out_of_bag, chance) - training, 0)
    rate = (1 - _IN_BAG) * divide(excess, chance - training)
    return excess * _IN_BAG * rate / (1 - rate)
