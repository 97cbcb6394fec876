"""Which rows each fold holds out, and which it trains on."""

import dataclasses
import math
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._numerics.binary_search import searchsorted
from .arrays import as_array, category_ranks, require
from .compiling import program
from .labels import NO_CLASS, as_labels, distinct_codes, encode, name_classes
from .sample import Sample, require_rows
from .settings import random_key, size, switch
from .status import Status, flag, is_traced, warn, worst

NO_FOLD = -1
# For this many, a pass over the rows for each compiles faster than a binary search.
_FEW_FOLDS = 32


class Layout(NamedTuple):
    """Each row's fold, and each fold's rows, padded with an index past the last row.

    A fold that runs forward trains on the rows whose `place` is before its `start`.
    """

    ids: Int[Array, "n"]
    rows: Int[Array, "K m"]
    place: Int[Array, "n"] | None
    start: Int[Array, "K"] | None
    status: Int[Array, ""]

    def trains(self, fold: Int[Array, ""]) -> Bool[Array, "n"]:
        if self.start is None or self.place is None:
            return self.ids != fold
        return self.place < self.start[fold]


class Folds(eqx.Module):
    """`count` folds: the user's `ids`, or a split made here, in a random `order` if any.

    A fold holds at most `surplus` rows, plus an equal share if it is made here. Folds that
    run `forward` follow a first period, which is never held out, and train on all but the
    last `gap` rows before them.
    """

    ids: Int[Array, "n"] | None
    order: Int[Array, "n"] | None
    count: int = eqx.field(static=True)
    surplus: int = eqx.field(static=True)
    strata: Int[Array, "n"] | None = None
    groups: Int[Array, "n"] | None = None
    forward: bool = eqx.field(default=False, static=True)
    gap: Any = 0

    _padding: ClassVar = {"order": "index"}

    @program("n")
    def lay_out(self, weight: Float[Array, "n"]) -> Layout:
        ids, status = self._assign(weight != 0)
        order = jnp.lexsort((weight != 0, ids))
        few = self.count <= _FEW_FOLDS
        edges = searchsorted(ids[order], jnp.arange(self.count + 1), few=few)
        share = math.ceil(len(ids) / self.count) if self.ids is None else 0
        places = edges[:-1, None] + jnp.arange(min(share + self.surplus, len(ids)))
        rows = order.at[places].get(mode="clip")
        rows = jnp.where(places < edges[1:, None], rows, len(ids))
        if not self.forward:
            return Layout(ids, rows, None, None, status)
        ranks = jnp.arange(len(ids), dtype=order.dtype)
        place = jnp.zeros_like(order).at[order].set(ranks)
        return Layout(ids, rows, place, edges[:-1] - self.gap, status)

    def _assign(self, live: Bool[Array, "n"]) -> tuple[Int[Array, "n"], Int[Array, ""]]:
        """Each row's fold, `NO_FOLD` for rows never held out, and the split's status."""
        if self.ids is not None:
            ids = self.ids.astype(int)
        elif self.strata is not None:
            ids = self._stratified(live)
        elif self.groups is not None:
            ids = self._grouped(live)
        else:
            ids = self._periods(live) if self.forward else self._blocks(live)
        invalid = (live & ((ids < 0) | (ids >= self.count + self.forward))).any()
        ids = jnp.where(live, ids - self.forward, NO_FOLD)
        one_fold = jnp.all((ids == NO_FOLD) | (ids == ids.max()))
        return ids, worst(
            flag(Status.BAD_INPUT, invalid), flag(Status.TOO_FEW_ROWS, one_fold)
        )

    def _order(self, n: int) -> Int[Array, "n"]:
        """The rows' places in the order of dealing."""
        return jnp.arange(n) if self.order is None else self.order

    def _stratified(self, live: Bool[Array, "n"]) -> Int[Array, "n"]:
        """Deal the rows stratum by stratum, then make each stratum's share consecutive."""
        n, place = len(live), self._order(len(live))
        first = jnp.full(n, n).at[self.strata].min(jnp.where(live, jnp.arange(n), n))
        stratum = jnp.where(live, first[self.strata], n)
        order, dealt = jnp.lexsort((place, stratum)), jnp.arange(n) % self.count
        dealt = dealt[jnp.lexsort((dealt, stratum[order]))]
        ids = jnp.zeros_like(dealt).at[order].set(dealt)
        return jnp.where(self.strata == NO_CLASS, NO_FOLD, ids)

    def _grouped(self, live: Bool[Array, "n"]) -> Int[Array, "n"]:
        """Give each group to the emptiest fold: the largest first, or in random order."""
        sizes = jnp.zeros(len(live), int).at[self.groups].add(live.astype(int))
        turn = -sizes if self.order is None else self._order(len(live))
        order = jnp.lexsort((turn, sizes == 0))

        def place(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            fold_of, load = state
            group, fold = order[i], load.argmin()
            return fold_of.at[group].set(fold), load.at[fold].add(sizes[group])

        start = jnp.zeros_like(sizes), jnp.zeros_like(sizes, shape=self.count)
        fold_of, _ = lax.fori_loop(0, jnp.count_nonzero(sizes), place, start)
        return jnp.where(self.groups == NO_CLASS, NO_FOLD, fold_of[self.groups])

    def _periods(self, live: Bool[Array, "n"]) -> Int[Array, "n"]:
        """`count + 1` consecutive blocks, of which the first takes the rows left over."""
        rows, extra = jnp.divmod(live.sum(), self.count + 1)
        return jnp.maximum(jnp.cumsum(live) - 1 - extra, 0) // jnp.maximum(rows, 1)

    def _blocks(self, live: Bool[Array, "n"]) -> Int[Array, "n"]:
        """Consecutive blocks of the live rows; the first few take the rows left over."""
        if self.order is None:
            rank = jnp.cumsum(live) - 1
        else:
            order = self.order
            rank = jnp.zeros_like(order).at[order].set(jnp.cumsum(live[order]) - 1)
        # `lax.div` truncates, and so has no signs to mend. A negative quotient never wins.
        total = live.sum(dtype=rank.dtype)
        rows = lax.div(total, jnp.asarray(self.count, total.dtype))
        extra = total - rows * self.count
        return jnp.maximum(
            lax.div(rank, rows + 1), lax.div(rank - extra, jnp.maximum(rows, 1))
        )


def checked_folds(
    sample: Sample,
    folds: Any,
    key: Any = None,
    n_folds: int | None = None,
    stratify: Any = False,
    groups: Any = None,
    forward: Any = False,
    gap: Any = 0,
) -> Folds:
    """Check the arguments that `cross_validate` describes."""
    forward, gap = switch("forward", forward), size("gap", gap, least=0)
    if gap and not forward:
        raise ValueError("gap applies only with forward=True.")
    folds = _periods_in_order(folds, sample) if forward else folds
    plain = dataclasses.replace(_counted_or_given(sample, folds, key, n_folds), gap=gap)
    return _arranged(plain, sample, stratify, groups, forward)


def refuse_fold_options(reason: str, *options: Any) -> None:
    """Raise if any of the arguments that describe folds has been given."""
    if any(o is not None and not (isinstance(o, int) and not o) for o in options):
        raise ValueError(reason)


def warn_if_unused(n_folds: int | None, count: int | None) -> None:
    """`n_folds` is easily taken for the argument that sets the `count` of folds."""
    if n_folds not in (None, count):
        warn(
            f"n_folds only counts fold ids, and is ignored here. Pass folds={n_folds}."
        )


def _counted_or_given(
    sample: Sample, folds: Any, key: Any, n_folds: int | None
) -> Folds:
    """Check `folds`: a count, or an id per row, which needs `n_folds` if it is traced."""
    n, ids = len(sample.X), as_array("folds", folds)
    if ids.ndim == 0:
        count = size("folds", folds, least=2, most=max(n, 2))
        warn_if_unused(n_folds, count)
        order = None if key is None else _shuffled(random_key(key), n=n)
        return Folds(None, order, count, 0)
    if ids.ndim > 1:
        raise ValueError(
            f"folds must be a count or an id for each row, not shape {ids.shape}."
        )
    require_rows("folds", ids, sample.X)
    if key is not None:
        raise ValueError("key shuffles a count of folds; it has no effect on fold ids.")
    if is_traced(ids):
        if n_folds is None or not jnp.issubdtype(ids.dtype, jnp.integer):
            raise ValueError(
                "Traced folds cannot be counted. Number the K folds from 0, and pass n_folds=K."
            )
        return Folds(jnp.asarray(ids), None, size("n_folds", n_folds, least=2), n)
    codes = row_codes("folds", folds, sample)
    if (count := int(codes.max()) + 1) < 2:
        raise ValueError("folds must hold at least two different ids.")
    if n_folds is not None and count > n_folds:
        raise ValueError(f"n_folds is {n_folds}, but folds holds {count} ids.")
    return Folds(codes, None, count, _room_for_largest(codes))


@program()
def _shuffled(key: Array, *, n: int) -> Int[Array, "n"]:
    """It is drawn at the true size, so that padding changes no fold."""
    return jax.random.permutation(key, n)


def _periods_in_order(folds: Any, sample: Sample) -> Any:
    """The ids of forward folds, in a form whose sorted order is that of time."""
    if (ranks := category_ranks(folds)) is not None:
        sample.beside("folds", folds)
        return ranks
    ids = as_array("folds", folds)
    may_be_text = ids.ndim == 1 and ids.size and ids.dtype.kind in "OU"
    if may_be_text and isinstance(ids[0], str):
        names, codes = distinct_codes("folds", np.asarray(ids))
        steps = np.diff(codes[codes != NO_CLASS])
        in_blocks = np.count_nonzero(steps) == len(names) - 1
        if in_blocks and steps.min(initial=0) < 0 < steps.max():
            warn(
                f"Periods that are text run in alphabetical order, {names}, but the rows "
                "follow another. Pass an ordered categorical, dates or numbers."
            )
    return folds


def _room_for_largest(codes: np.ndarray) -> int:
    # Rounded up, so that new ids for the same rows seldom recompile.
    return 1 << int(np.bincount(codes[codes >= 0], minlength=1).max() - 1).bit_length()


def row_codes(name: str, values: Any, sample: Sample) -> Any:
    """Codes below n for an id in each row, with `NO_CLASS` where the id is missing."""
    return row_labels(name, values, sample)[1]


def row_labels(name: str, values: Any, sample: Sample) -> tuple[Any, Any]:
    """The sorted ids, and the `row_codes`."""
    ids = as_array(name, values)
    if ids.ndim != 1:
        raise ValueError(f"{name} must hold an id for each row, not shape {ids.shape}.")
    require_rows(name, ids, sample.X)
    sample.beside(name, values)
    if is_traced(ids):
        distinct, codes = jnp.unique(ids, return_inverse=True, size=len(ids))
        return distinct, jnp.where(jnp.isfinite(ids), codes, NO_CLASS)
    labels, places = distinct_codes(name, np.asarray(ids))
    if not is_traced(sample.weight):
        valid = (places != NO_CLASS) | (np.asarray(sample.weight_or_ones) == 0)
        require(name, ids, valid, "given in rows of nonzero weight")
    return labels, places


def _arranged(
    split: Folds, sample: Sample, stratify: Any, groups: Any, forward: bool
) -> Folds:
    """`split`, stratified, grouped or running forward in time."""
    by_class = isinstance(stratify, bool | np.bool_)
    stratified = bool(stratify) if by_class else stratify is not None
    if stratified + (groups is not None) + forward > 1:
        raise ValueError(
            "Pass only one of stratify, groups and forward. For any other split, pass "
            "fold ids; with forward=True they are periods."
        )
    if forward:
        if split.order is not None:
            raise ValueError(
                "key shuffles the rows, but forward folds keep their order."
            )
        count = split.count - (split.ids is not None)
        if count < 2:
            raise ValueError("Forward folds need at least three periods.")
        return dataclasses.replace(split, count=count, forward=True)
    if not stratified and groups is None:
        return split
    if split.ids is not None:
        raise ValueError("stratify and groups need folds to be a count, not fold ids.")
    if stratified:
        strata = _class_codes(sample.arguments.get("y")) if by_class else stratify
        return dataclasses.replace(split, strata=row_codes("stratify", strata, sample))
    codes, surplus = row_codes("groups", groups, sample), len(sample.X)
    if not is_traced(codes):
        if (found := codes.max() + 1) < split.count:
            raise ValueError(f"{split.count} folds need as many groups, not {found}.")
        surplus = _room_for_largest(codes)
    return dataclasses.replace(split, groups=codes, surplus=surplus)


def _class_codes(y: Any) -> Any:
    labels = as_labels(y)
    if is_traced(labels):
        return labels
    try:
        return encode(labels)[0]
    except ValueError as error:
        raise ValueError(
            "stratify=True needs class labels in y. For a numeric response, bin it and "
            "pass the bins as stratify."
        ) from error


def warn_of_absent_classes(ids: Any, codes: Any, classes: np.ndarray) -> None:
    """A class that lies wholly in one fold is never learned when it is tested."""
    if is_traced(ids, codes):
        return
    ids, codes = np.asarray(ids), np.asarray(codes)
    counted = (ids != NO_FOLD) & (codes != NO_CLASS)
    ids, codes = ids[counted], codes[counted]
    one_fold = np.zeros(len(classes), ids.dtype)
    one_fold[codes] = ids
    rows = np.bincount(codes, minlength=len(classes))
    elsewhere = np.bincount(codes[ids != one_fold[codes]], minlength=len(classes))
    # No choice of folds could help a class of one row.
    if (absent := (rows > 1) & (elsewhere == 0)).any():
        warn(
            f"One fold holds every row of {name_classes(classes, absent)}, which its fit "
            "then never sees, so the loss is too high. Pass stratify=True, shuffle with "
            "key=, or choose groups or fold ids that spread each class."
        )
