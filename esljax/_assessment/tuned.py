"""A model whose penalty was chosen on held-out rows (ESL 7.10)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._core.data import Data
from .._core.path import each_step
from .._core.selected import Selected
from .._core.status import worst
from .._core.sums import long_dot
from .._core.tiling import n_bytes, tile_size
from .folds import Folds, HeldOut, Pooled, pool_folds


class Tuned(Selected, HeldOut):
    """The loss at each penalty, and the model refitted on all rows at the best.

    `alpha_1se` is the largest penalty within one standard error of the best. A penalty
    at which a fold failed has a NaN loss, is passed over, and sets `status`.
    """

    alphas: Float[Array, "steps"]
    mean_loss: Float[Array, "steps *t"]
    std_error: Float[Array, "steps *t"]
    alpha: Float[Array, "*t"]
    alpha_1se: Float[Array, "*t"]


class TunedClassifier(Tuned):
    """A tuned model with the methods of its classifier."""


def choose(
    alphas: Float[Array, "steps"], losses: Pooled
) -> tuple[Int[Array, "*t"], Int[Array, "*t"]]:
    """The steps of least loss and of the one-standard-error rule. Ties go to more penalty."""
    mean = jnp.where(jnp.isnan(losses.mean_loss), jnp.inf, losses.mean_loss)

    def most_penalized(bound: Array) -> Array:
        return jnp.where((mean <= bound).T, alphas, -1).argmax(axis=-1)

    best = most_penalized(mean.min(axis=0))
    margin = jnp.take_along_axis(losses.std_error, best[None], axis=0)[0]
    return best, most_penalized(mean.min(axis=0) + jnp.nan_to_num(margin))


def held_out_losses(
    fit_path: Callable[[Data, Data], Any],
    row_loss: Callable[[Any, Data], Array],
    data: Data,
    folds: Folds,
) -> tuple[Pooled, Int[Array, ""], Any]:
    """Cross-validate a path of stacked models: its losses, its status, and the full fit.

    `fit_path` takes the training rows and the held ones. The full fit is one more pass
    of the same loop, so the solver compiles once.
    """
    ids, split_status = folds.assign(data.live)

    @jax.jit
    def fit_and_score(fold: Array) -> tuple[Any, tuple[Array, Array, Array]]:
        held = ids == fold
        (rows,) = jnp.nonzero(held, size=folds.capacity)
        weight = jnp.where(
            jnp.arange(folds.capacity) < held.sum(), data.weight[rows], 0
        )
        test = Data(data.given_X[rows], data.y[rows], weight, data.n_classes)
        models = fit_path(data.reweighted(jnp.where(held, 0, data.weight)), test)

        def mean_loss(model: Any) -> Array:
            loss = row_loss(model, test)
            infinite = (jnp.isinf(loss).T & test.live).any(axis=-1)
            mean = long_dot(test.share, jnp.where(jnp.isinf(loss), 0, loss))
            return jnp.where(infinite, jnp.inf, mean)

        tile = tile_size(n_bytes(test.y) * 2 * (data.n_classes or 1))
        return models, (each_step(mean_loss, models, tile), models.status, test.n)

    passes = jnp.arange(folds.count + 1)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(fit_and_score, passes[0])[0])
    step = jax.checkpoint(lambda _, fold: fit_and_score(fold), prevent_cse=False)
    models, per_fold = lax.scan(step, blank, passes)
    losses, _, status = pool_folds(*(values[:-1] for values in per_fold))
    return losses, worst(split_status, status), models


def tuned_fields(
    alphas: Array, losses: Pooled, status: Array, model_at: Callable[[Array], Any]
) -> dict[str, Any]:
    """The fields of a `Tuned`, given the full-data model at a step."""
    best, within_one_se = choose(alphas, losses)
    model = model_at(best)
    return {
        "status": worst(status, model.status),
        "alphas": alphas,
        **losses._asdict(),
        "alpha": alphas[best],
        "alpha_1se": alphas[within_one_se],
        "model": model,
    }
