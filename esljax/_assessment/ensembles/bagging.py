"""Bagging: the average of a fit over bootstrap resamples (ESL 8.7)."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._contract.compiling import program
from ..._contract.folds import row_codes
from ..._contract.settings import size, split_key
from ..._contract.status import Status, worst
from ..._contract.table_calls import takes_formula
from ..._numerics.floats import (
    divide,
    fill,
    in_standard_arithmetic,
    mask_rows,
)
from ..._numerics.tiling import n_bytes, sum_tiles, tile_size
from ..batching import Batching
from ..losses import Scored, is_classifier
from ..refits import (
    Fit,
    require_one_model,
    supervised,
    unless_too_few,
    warn_of_failures,
)
from ..resampling.resamples import draw_weights, warn_if_self_tuned
from .ensemble import (
    Ensemble,
    EnsembleClassifier,
    EnsembleRegressor,
    contribution,
    description,
)

# A member's own queries may each fill a tile.
_MOST_AT_ONCE = 32


class Bagged(Ensemble):
    """`models` is the batch of fits, one for each resample."""

    def _average(
        self, X: Float[Array, "m p"], **per_row: Array
    ) -> Float[Array, "m ..."]:
        ok = self.member_status == Status.OK.value

        def output(index: Array) -> Array:
            member = jax.tree.map(lambda leaf: leaf[index], self.models)
            return contribution(member, X, self.n_classes, **per_row)

        def add(tile: tuple[Array, Array]) -> Array:
            index, counts = tile
            values = jax.vmap(output)(jnp.where(counts, index, ok.argmax()))
            known = mask_rows(counts, ~jnp.isnan(values), False)
            terms = mask_rows(known, values), known.astype(values.dtype)
            return jnp.stack(terms).sum(axis=1)

        member_bytes = n_bytes(X) + n_bytes(self.models) // len(ok)
        tile = min(tile_size(member_bytes), _MOST_AT_ONCE)
        total, count = sum_tiles(add, (jnp.arange(len(ok)), ok), tile)
        return jnp.where(count > 0, divide(total, count), jnp.nan)


class BaggedRegressor(Bagged, EnsembleRegressor, kind="bagged_regressor"):
    """The mean of the members' predictions."""


class BaggedClassifier(Bagged, EnsembleClassifier, kind="bagged_classifier"):
    """The mean of the members' probabilities, or their shares of the vote."""


@takes_formula
@in_standard_arithmetic
def bag(
    fit: Fit,
    X: Any,
    y: Any,
    key: Any,
    n_resamples: int = 100,
    *,
    groups: Any = None,
    sample_weight: Any = None,
    offset: Any = None,
    batch_size: int | None = None,
    progress: bool = False,
) -> Bagged:
    """Fit on the resamples that `bootstrap` draws, and average the models (ESL 8.7).

    A regression averages predictions (8.51). A classifier averages probabilities, or
    votes if it has none. Failed members are left out, and so is a member at a row where
    it predicts NaN. The result is a model like any other, which keeps all its members.
    It is differentiable in `X`, `y` and whatever `fit` closes over.

    >>> model = esl.bag(esl.ols, X, y, jax.random.key(0), n_resamples=200)
    >>> print(model.predict(X).shape, model.models.coef.shape, model.n_failed)
    (100,) (200, 3) 0
    """
    refits = supervised("bag", fit, X, y, sample_weight, offset)
    keys = split_key(key, size("n_resamples", n_resamples))
    groups = None if groups is None else row_codes("groups", groups, refits.sample)
    warn_if_self_tuned(refits)
    batching = Batching(batch_size, progress=progress)
    models = batching.map(lambda key: refits(draw_weights(key, refits, groups)), keys)
    require_one_model("bag", models)
    # Resamples that miss a bad row succeed, but the input is still bad.
    rows = Scored.of(models, refits)
    status, models = _sealed(models, rows.status)
    kind = BaggedClassifier if is_classifier(models) else BaggedRegressor
    model = kind(status, models, models.status, **description(refits, models))
    warn_of_failures(model, models.status, "resamples")
    return refits.reported(model)


@program()
def _sealed(models: Any, input_status: Array) -> tuple[Array, Any]:
    status = worst(input_status, unless_too_few(models.status, 1))
    return status, fill(models, status >= Status.TOO_FEW_ROWS, jnp.nan)
