"""Stability selection (Meinshausen and Bühlmann, 2010)."""

import math
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int, UInt8

from ..._contract.compiling import program
from ..._contract.folds import row_codes
from ..._contract.path import Path, PenaltyPath
from ..._contract.settings import bounded, size, split_key
from ..._contract.status import Result, Status, is_traced, report, worst
from ..._contract.table_calls import takes_formula
from ..._contract.tables.schema import Schema, schema_of
from ..._methods.bases.pipeline import last_fit
from ..._numerics.floats import (
    divide,
    fill,
    in_standard_arithmetic,
)
from ..batching import Batching, takes_mesh
from ..refits import Fit, Refits, unless_too_few, warn_of_failures
from .resamples import draw_half


class Stability(Result, kind="stability"):
    """How often each column was selected on half of the rows.

    `probability` counts a column if it entered the path while at most `max_selected` had.
    `n_selected` is the mean number that did. `path_probability` is for each step alone,
    among the resamples that solved it. A step that fails once the selection is complete does not
    count against its resample.
    """

    probability: Float[Array, "p"]
    path_probability: Float[Array, "steps p"]
    alphas: Float[Array, "steps"] | None
    n_selected: Float[Array, ""]
    resample_status: Int[Array, "B"]
    schema: Schema = eqx.field(static=True, default=Schema(), repr=False)

    @property
    def n_failed(self) -> Int[Array, ""]:
        return jnp.count_nonzero(self.resample_status, axis=-1)

    @property
    def feature_names(self) -> tuple[str, ...] | None:
        return self.schema.feature_names

    def selected(self, threshold: Any = 0.9) -> Bool[Array, "p"]:
        """The columns whose `probability` reaches `threshold`."""
        return self.probability >= _threshold(threshold)

    def expected_false(self, threshold: Any = 0.9) -> Float[Array, ""]:
        """A bound on the mean number of those that are noise, if such columns are exchangeable."""
        return self.n_selected**2 / (
            (2 * _threshold(threshold) - 1) * self.probability.shape[-1]
        )


def _threshold(value: Any) -> Any:
    bounded("threshold", value, low=0.5, high=1, open_below=True)
    return value


@takes_formula
@takes_mesh
@in_standard_arithmetic
def stability_selection(
    fit: Fit,
    X: Any,
    y: Any,
    key: Any,
    n_resamples: int = 100,
    *,
    max_selected: int | None = None,
    groups: Any = None,
    sample_weight: Any = None,
    offset: Any = None,
    per_row: Mapping[str, Any] | None = None,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
    progress: bool = False,
) -> Stability:
    """Refit on random halves of the rows, and count how often each coefficient is nonzero.

    `fit` gives a path, such as `lasso_path`, or a single sparse model. A path with a grid of
    penalties keeps that of all the rows. It is followed until more than `max_selected` columns
    have entered: by default √(0.8·p), for which at most one noise column is expected to reach a
    probability of 0.9. Each path is reduced to its support at once, so only `batch_size` of
    them are ever held. The other arguments are those of `bootstrap`. The grid is passed as
    `alphas=`, so a function of your own around a path must take that.

    >>> found = esl.stability_selection(esl.lasso_path, X, y, jax.random.key(0), max_selected=2)
    >>> print(found.selected(0.9))
    [ True False  True]
    """
    refits = Refits.of(fit, X, y, sample_weight, offset, per_row).named()
    keys = split_key(key, size("n_resamples", n_resamples, least=2))
    groups = None if groups is None else row_codes("groups", groups, refits.sample)
    whole = refits.on_all_rows()
    if not hasattr(whole, "coef"):
        raise ValueError(
            "stability_selection needs a fit that has coef, such as lasso_path."
        )
    is_path = isinstance(whole, Path)
    p = whole.coef.shape[is_path]
    most = max(math.isqrt(int(0.8 * p)), 1) if is_path else p
    most = most if max_selected is None else size("max_selected", max_selected)
    alphas = None
    path = getattr(whole, "outline", whole)
    if isinstance(path, PenaltyPath) and path._takes_grid:
        alphas = lax.stop_gradient(path.alphas)
        refits = refits.at({"alphas": alphas})

    def reduced(key: Array) -> tuple[Array, ...]:
        model = refits(draw_half(key, refits.weight, groups))
        steps = (model.models if is_path else model).status
        return _supports(model.coef, steps, model.status, alphas, most=most)

    *supports, statuses = Batching(batch_size, mesh, progress).map(reduced, keys)
    status, *found = _counted(
        whole.status, *supports, statuses, jnp.zeros((), refits.X.dtype)
    )
    names = schema_of(last_fit(whole).model)
    if len(names.feature_names or ()) != p:
        names = refits.sample.schema if p == refits.sample.n_columns else Schema()
    result = Stability(status, found[0], found[1], alphas, found[2], statuses, names)
    if not is_traced(whole.status) and int(whole.status) >= Status.ONE_CLASS:
        return result  # The fit has warned already.
    warn_of_failures(result, statuses, "resamples")
    return report(result)


@program()
def _supports(
    coef: Array,
    steps: Int[Array, "*steps"],
    status: Array,
    alphas: Array | None,
    *,
    most: int,
) -> tuple[Bool[Array, "p"], UInt8[Array, "steps bytes"], Bool[Array, "steps"], Array]:
    """The columns that enter early, each step's support as bits and success, and a status."""
    coef, steps = (coef, steps) if steps.ndim else (coef[None], steps[None])
    support = (coef != 0).reshape(*coef.shape[:2], -1).any(axis=2)
    order = jnp.arange(len(steps)) if alphas is None else jnp.argsort(-alphas)
    entered = lax.cummax(support[order].astype(jnp.int8)) > 0
    few = entered.sum(axis=1) <= most
    # The first step with too many columns must be right too, since it ends the selection.
    needed = jnp.append(True, few[:-1])
    status = jnp.where(status > steps.max(), status, (steps[order] * needed).max())
    early = (entered & few[:, None]).any(axis=0)
    return early, jnp.packbits(support, axis=1), steps == Status.OK.value, status


@program()
def _counted(
    given: Array,
    early: Bool[Array, "B p"],
    bits: Array,
    solved: Bool[Array, "B steps"],
    statuses: Array,
    zero: Array,
) -> tuple[Array, ...]:
    ok, p = statuses == Status.OK.value, early.shape[1]
    solved &= ok[:, None]

    def add(total: Array, member: tuple[Array, Array]) -> tuple[Array, None]:
        support = jnp.unpackbits(member[1], axis=1, count=p)
        return total + member[0][:, None] * support, None

    steps, _ = lax.scan(add, jnp.zeros((bits.shape[1], p), jnp.int32), (solved, bits))
    counts = (early & ok[:, None]).sum(axis=0)
    # A step that no resample solved is NaN.
    on_path = steps / (solved.sum(axis=0)[:, None] + zero)
    probability = divide(counts + zero, ok.sum() + zero)
    status = worst(
        jnp.where(given >= Status.ONE_CLASS, given, 0), unless_too_few(statuses, 2)
    )
    means = probability, on_path, probability.sum()
    return status, *fill(means, status != 0, jnp.nan)
