"""Which rows each fold holds out, and how the folds' losses are pooled."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._core.arrays import as_array, require
from .._core.data import Sample, require_rows
from .._core.labels import NO_CLASS, distinct_codes
from .._core.linalg import divide, safe_sqrt
from .._core.settings import random_key, size
from .._core.status import Status, flag, is_traced, worst

NO_FOLD = -1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Folds:
    """`count` folds of at most `capacity` rows: the user's `ids`, or equal blocks."""

    ids: Any
    key: Array | None
    count: int = dataclasses.field(metadata={"static": True})
    capacity: int = dataclasses.field(metadata={"static": True})

    def assign(self, live: Bool[Array, "n"]) -> tuple[Int[Array, "n"], Int[Array, ""]]:
        """Each row's fold, `NO_FOLD` for rows of no weight, and the split's status."""
        ids = self._blocks(live) if self.ids is None else self.ids
        invalid = (live & ((ids < 0) | (ids >= self.count))).any()
        ids = jnp.where(live, ids, NO_FOLD)
        one_fold = jnp.all(~live | (ids == ids.max()))
        return ids, worst(
            flag(Status.BAD_INPUT, invalid), flag(Status.TOO_FEW_ROWS, one_fold)
        )

    def _blocks(self, live: Bool[Array, "n"]) -> Int[Array, "n"]:
        """Consecutive blocks of the live rows; the first few take the rows left over."""
        if self.key is None:
            rank = jnp.cumsum(live) - 1
        else:
            order = jax.random.permutation(self.key, len(live))
            rank = jnp.zeros_like(order).at[order].set(jnp.cumsum(live[order]) - 1)
        rows, extra = jnp.divmod(live.sum(), self.count)
        return jnp.maximum(rank // (rows + 1), (rank - extra) // jnp.maximum(rows, 1))


def checked_folds(sample: Sample, folds: Any, key: Any, n_folds: int | None) -> Folds:
    """Check `folds`: a count, or an id per row, which needs `n_folds` if it is traced."""
    n, ids = len(sample.X), as_array("folds", folds)
    if ids.ndim == 0:
        count = size("folds", folds, least=2, most=max(n, 2))
        return Folds(
            None, None if key is None else random_key(key), count, math.ceil(n / count)
        )
    if ids.ndim > 1:
        raise ValueError(
            f"folds must be a count or an id for each row, not shape {ids.shape}."
        )
    require_rows("folds", ids, sample)
    if key is not None:
        raise ValueError("key shuffles a count of folds; it has no effect on fold ids.")
    if is_traced(ids):
        if n_folds is None or not jnp.issubdtype(ids.dtype, jnp.integer):
            raise ValueError(
                "Traced folds must be integers 0..K-1, with n_folds=K given."
            )
        return Folds(ids, None, size("n_folds", n_folds, least=2), n)
    names, codes = distinct_codes("folds", np.asarray(ids))
    require("folds", ids, codes != NO_CLASS, "an id in every row")
    if len(names) < 2:
        raise ValueError("folds must hold at least two different ids.")
    if n_folds is not None and len(names) > n_folds:
        raise ValueError(f"n_folds is {n_folds}, but folds holds {len(names)} ids.")
    # Rounded up, so that new ids for the same rows seldom recompile.
    capacity = min(1 << int(np.bincount(codes).max() - 1).bit_length(), n)
    return Folds(codes, None, len(names), capacity)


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
    mean = jnp.tensordot(share, loss, 1)
    variance = divide(
        jnp.tensordot(share, (loss - mean) ** 2, 1), (count - 1).astype(loss.dtype)
    )
    return Pooled(
        *(jnp.where(undefined, jnp.nan, a) for a in (mean, safe_sqrt(variance)))
    )


def pool_folds(
    loss: Float[Array, "K ..."], status: Int[Array, "K ..."], weight: Float[Array, "K"]
) -> tuple[Pooled, Float[Array, "K ..."], Int[Array, "K ..."]]:
    """Pool the folds that hold rows. Also gives each one's final loss and status."""
    used = (weight != 0).reshape(-1, *[1] * (status.ndim - 1))
    finite = jnp.isfinite(loss).reshape(*status.shape, -1).all(axis=-1)
    status = jnp.where(
        used, jnp.where(status == 0, flag(Status.NOT_FINITE, ~finite), status), 0
    )
    loss = jnp.where((used & (status == 0)).T, loss.T, jnp.nan).T
    return pool(loss, weight, used.sum()), loss, status


FOLD_ADVICE = (
    "a held-out loss is not finite. A fold may hold all of a class, or lie outside "
    "every window: shuffle the folds with key=, or pass fold ids."
)
