"""Hyperparameters chosen from a grid by cross-validation (ESL 7.10)."""

import dataclasses
import itertools
from collections.abc import Collection, Mapping
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int
from tqdm.auto import tqdm

from .._contract.arrays import as_array, on_device
from .._contract.compiling import program
from .._contract.forwarding import Selected
from .._contract.held_out import HeldOut
from .._contract.kinds import saved_as
from .._contract.prefixes import trying
from .._contract.settings import choice, switch
from .._contract.status import Status, is_traced, report, worst
from .._contract.table_calls import takes_formula
from .._numerics.floats import eps, in_standard_arithmetic
from .batching import Batching, takes_mesh
from .cross_validation import Split
from .losses import Loss, UntraceableLoss
from .refits import Fit, Refits, unless_too_few, warn_of_failures

_SIMPLEST = ("largest", "smallest", "first", "last")


@saved_as("grid")
class Grid(eqx.Module):
    """The values to try: arrays for continuous axes, and tuples for static ones."""

    continuous: dict[str, Array]
    static: tuple[tuple[str, tuple[Any, ...]], ...] = eqx.field(static=True)
    names: tuple[str, ...] = eqx.field(static=True)

    @classmethod
    def of(cls, grid: Any, forced: Collection[str]) -> "Grid":
        if not isinstance(grid, Mapping) or not grid:
            raise ValueError(
                'grid must map argument names to values, as in {"alpha": [0.1, 1.0]}.'
            )
        forced = (forced,) if isinstance(forced, str) else forced
        _require_known("static", forced, grid)
        continuous, static = {}, []
        for name, values in grid.items():
            if isinstance(values, str) or not _length(values):
                raise ValueError(f"grid[{name!r}] must be a sequence of values to try.")
            if name not in forced and _holds_floats(values):
                continuous[name] = on_device(as_array(name, values))
            else:
                listed = values.tolist() if hasattr(values, "tolist") else values
                static.append((name, tuple(listed)))
        return cls(continuous, tuple(static), tuple(grid))

    @property
    def axes(self) -> dict[str, Any]:
        axes = self.continuous | dict(self.static)
        return {name: axes[name] for name in self.names}

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes.values()))

    def at(self, index: Any) -> dict[str, Any]:
        """The candidate at one index for each axis."""
        if self.static and is_traced(index):
            raise ValueError(
                f"The choice among static values of {self.static[0][0]!r} is unknown "
                "under jit, vmap and grad. Pass refit=False and read index, or give "
                "the values as floats if they are continuous."
            )
        index = index if is_traced(index) else np.asarray(index)
        return {
            name: values[i] if name in self.continuous else values[int(i)]
            for (name, values), i in zip(self.axes.items(), index, strict=True)
        }

    def complexity(self, simplest: Any) -> list[Array]:
        """For each axis named, every candidate's rank, lowest for the simplest."""
        if not isinstance(simplest, Mapping) or not simplest:
            raise ValueError(
                'one_se must say which values are simplest, as in {"alpha": "largest"}.'
            )
        _require_known("one_se", simplest, self.names)
        places, ranks = np.indices(self.shape), []
        for name, end in simplest.items():
            order: Any = np.arange(len(self.axes[name]))
            if choice(f"one_se[{name!r}]", end, _SIMPLEST) in ("largest", "smallest"):
                values = as_array(name, self.axes[name])
                if values.ndim != 1 or values.dtype.kind not in "biuf":
                    raise ValueError(f'{name} has no order: use "first" or "last".')
                order = values.argsort().argsort()
            rank = order[places[self.names.index(name)].ravel()]
            ranks.append(-rank if end in ("largest", "last") else rank)
        return ranks


def _length(values: Any) -> int:
    try:
        return len(values)
    except TypeError:
        return 0


def _holds_floats(values: Any) -> bool:
    try:
        return jnp.issubdtype(as_array("grid", values).dtype, jnp.floating)
    except ValueError:  # Ragged, such as sets of knots.
        return False


def _require_known(argument: str, names: Collection[str], known: Any) -> None:
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"{argument} names {unknown}, which grid does not have.")


class GridSearch(Selected, HeldOut, kind="grid_search"):
    """The held-out loss of each candidate, and `model`, refitted at `params`.

    Arrays have an axis for each entry of the grid, in its order. A candidate for which
    a fold failed has a NaN loss, and is passed over.
    """

    grid: Grid
    mean_loss: Float[Array, "*grid"]
    std_error: Float[Array, "*grid"]
    fold_loss: Float[Array, "*grid K"]
    candidate_status: Int[Array, "*grid"]
    best_index: Int[Array, "axes"]
    index: Int[Array, "axes"]

    @property
    def best_params(self) -> dict[str, Any]:
        """The candidate of least loss, at `best_index`."""
        self._require_single()
        return self.grid.at(self.best_index)

    @property
    def params(self) -> dict[str, Any]:
        """The candidate chosen, at `index`: the best, unless `one_se` was given."""
        self._require_single()
        return self.grid.at(self.index)

    @property
    def best_loss(self) -> Float[Array, ""]:
        """The `mean_loss` at `best_params`."""
        return jnp.nanmin(self.mean_loss.reshape(*self.status.shape, -1), axis=-1)

    @property
    def n_failed(self) -> Int[Array, ""]:
        failed = self.candidate_status != Status.OK.value
        return failed.reshape(*self.status.shape, -1).sum(axis=-1)


@takes_formula
@takes_mesh
@in_standard_arithmetic
def grid_search(
    fit: Fit,
    X: Any,
    y: Any,
    grid: Mapping[str, Any],
    folds: Any = 10,
    loss: Loss = None,
    *,
    one_se: Mapping[str, str] | None = None,
    static: Collection[str] = (),
    refit: bool = True,
    key: Any = None,
    n_folds: int | None = None,
    stratify: Any = False,
    groups: Any = None,
    forward: bool = False,
    gap: int = 0,
    method: str = "predict",
    sample_weight: Any = None,
    offset: Any = None,
    per_row: Mapping[str, Any] | None = None,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
    progress: bool = False,
) -> GridSearch:
    """Cross-validate `fit` at every combination of the values in `grid` (ESL 7.10).

    `grid` maps keyword arguments of `fit` to sequences. Floats are continuous: they run
    as one compiled batch, `batch_size` candidates at a time. Other values, and those
    named in `static`, are passed one by one. All candidates share the same folds; the
    fold, loss and per-row arguments are those of `cross_validate`. A `mesh` shares out
    the continuous candidates, or the folds if there are none.

    `one_se` picks the simplest candidate within one standard error of the best. It says
    which end of an axis is simplest: "largest", "smallest", "first" or "last", with
    earlier entries deciding first. The losses are differentiable, and so is `model`,
    with the choice held fixed.

    >>> grid = {"alpha": [0.1, 1.0, 1000.0]}
    >>> search = esl.grid_search(esl.ridge, X, y, grid, 5, one_se={"alpha": "largest"})
    >>> print(search.params["alpha"], search.mean_loss.shape)
    1.0 (3,)
    """
    refits = Refits.of(fit, X, y, sample_weight, offset, per_row)
    split = Split.of(refits, folds, key, n_folds, stratify, groups, forward, gap)
    table, refit = Grid.of(grid, static), switch("refit", refit)
    ranks = None if one_se is None else table.complexity(one_se)

    def losses(params: dict[str, Any], batching: Batching) -> tuple[Array, ...]:
        cv = split.validate(refits.at(params), loss, method, batching)
        if cv.mean_loss.ndim:
            raise ValueError("For a fit that gives a path, use cross_validate.")
        return cv.mean_loss, cv.std_error, cv.fold_loss, cv.status

    def sweep(fixed: dict[str, Any]) -> tuple[Array, ...]:
        batching = Batching(batch_size, mesh, progress and not table.static)
        if not table.continuous:
            return losses(fixed, batching)

        def candidate(params: dict[str, Any]) -> tuple[Array, ...]:
            return losses(fixed | params, Batching())

        try:
            return batching.map(candidate, _product(table.continuous))
        except UntraceableLoss:
            return batching._replace(in_turn=True).map(
                candidate, _product(table.continuous)
            )

    names = [name for name, _ in table.static]
    combinations = list(itertools.product(*dict(table.static).values()))
    with trying(*dict(table.static).values()):
        parts = [
            sweep(dict(zip(names, values, strict=True)))
            for values in tqdm(combinations, disable=not (progress and table.static))
        ]
    computed = [table.names.index(name) for name in (*names, *sorted(table.continuous))]
    mean, error, by_fold, statuses = _assemble(
        parts, shape=table.shape, computed=tuple(computed)
    )
    status, best, chosen = _choose(mean, error, statuses, ranks)
    search = GridSearch(
        status, None, table, mean, error, by_fold, statuses, best, chosen
    )
    _raise_if_bad(search, refits)
    warn_of_failures(search, search.candidate_status, "candidates")
    if not refit:
        return report(search)
    model = refits.at(report(search).params).on_all_rows()
    if is_traced(status, model.status) or np.asarray(model.status).any():
        status = worst(status, model.status)
    return dataclasses.replace(search, model=model, status=status)


@program()
def _product(axes: dict[str, Array]) -> dict[str, Array]:
    """Every combination, with the axes in alphabetical order."""
    places = np.indices([len(axes[name]) for name in sorted(axes)])
    return {
        name: axes[name][place.ravel()]
        for name, place in zip(sorted(axes), places, strict=True)
    }


@program()
def _assemble(
    parts: list[tuple[Array, ...]], *, shape: tuple[int, ...], computed: tuple[int, ...]
) -> tuple[Array, Array, Array, Array]:
    """From the order of axes in which the losses were computed to that of the grid."""

    def arrange(pieces: tuple[Array, ...], *rest: int) -> Array:
        joined = jnp.stack(pieces).reshape(*(shape[axis] for axis in computed), *rest)
        return jnp.moveaxis(joined, range(len(shape)), computed)

    mean, error, by_fold, status = zip(*parts, strict=True)
    return arrange(mean), arrange(error), arrange(by_fold, -1), arrange(status)


@program()
def _choose(
    mean_loss: Array, std_error: Array, statuses: Array, ranks: list[Array] | None
) -> tuple[Array, Array, Array]:
    """The status, and the indices of the best candidate and of the one chosen."""
    mean = jnp.where(statuses == Status.OK.value, mean_loss, jnp.inf).ravel()
    # Equal error counts, spread differently over the folds, are rounded differently.
    best = chosen = (mean <= mean.min() + 4 * eps(mean) * jnp.abs(mean.min())).argmax()
    if ranks is not None:
        too_high = mean > mean[best] + jnp.nan_to_num(std_error.ravel()[best])
        chosen = jnp.lexsort((mean, *reversed(ranks), too_high))[0]
    places = jnp.asarray(
        np.indices(mean_loss.shape).reshape(mean_loss.ndim, -1).T, best.dtype
    )
    return unless_too_few(statuses, 1), places[best], places[chosen]


def _raise_if_bad(search: GridSearch, refits: Refits) -> None:
    """A concrete call of the fit names a bad value in the data or the grid."""
    if not is_traced(search.candidate_status):
        statuses = np.asarray(search.candidate_status)
        index = np.unravel_index(statuses.argmax(), statuses.shape)
        if statuses[index] == Status.BAD_INPUT:
            refits.at(search.grid.at(index)).on_all_rows()
