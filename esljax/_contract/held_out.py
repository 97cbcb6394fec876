"""How the losses of the folds are pooled."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._numerics.centering import root_mean_square
from .._numerics.floats import divide, fill, safe_sqrt
from .._numerics.sums import long_dot
from .status import Result, Status, or_not_finite


class Pooled(NamedTuple):
    mean_loss: Float[Array, "..."]
    std_error: Float[Array, "..."]


def pool(
    loss: Float[Array, "K ..."], weight: Float[Array, "K"], count: Array
) -> Pooled:
    """The weighted mean of `count` losses and its standard error, as in cv.glmnet.

    A loss that is not finite makes both NaN, without reaching the others' gradients.
    """
    share = divide(weight, weight.sum())
    finite = jnp.isfinite(loss)
    undefined = (~finite.T & (share > 0)).T.any(axis=0)
    loss = jnp.where(finite, loss, 0)
    mean = long_dot(share, loss)
    spread = root_mean_square((loss - mean).reshape(len(loss), -1), share)
    error = divide(spread, safe_sqrt((count - 1).astype(loss.dtype)))
    return fill(Pooled(mean, error.reshape(mean.shape)), undefined, jnp.nan)


def left_out_margin(
    weight: Float[Array, "n"], complement: Float[Array, "n"]
) -> Float[Array, "n"]:
    """A residual over this is that of a row left out, given one less the row's leverage.

    One repeat of a row is left out, or all of a row that weighs less.
    """
    removed = 1 / jnp.where(weight > 1, weight, 1)
    return 1 - removed + removed * complement


def pool_folds(
    loss: Float[Array, "K ..."], status: Int[Array, "K ..."], weight: Float[Array, "K"]
) -> tuple[Pooled, Float[Array, "K ..."], Int[Array, "K ..."]]:
    """Pool the folds that hold rows. Also gives each one's final loss and status."""
    used = (weight != 0).reshape(-1, *[1] * (status.ndim - 1))
    finite = jnp.isfinite(loss).reshape(*status.shape, -1).all(axis=-1)
    status = jnp.where(used, or_not_finite(status, finite), 0)
    loss = jnp.where((used & (status == 0)).T, loss.T, jnp.nan).T
    return pool(loss, weight, used.sum()), loss, status


class HeldOut(Result):
    """A result that rests on held-out losses."""

    _remedies = {
        Status.NOT_FINITE: (
            "a held-out loss is not finite. A fold may hold all or none of a class, or lie "
            "outside every window: shuffle the folds with key=, stratify them, or pass fold ids."
        ),
    }
