"""The bootstrap of any fit, with resamples as weights (ESL 7.11, 8.2, 8.4)."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..._contract.compiling import program
from ..._contract.folds import row_codes
from ..._contract.settings import choice, fraction, size, split_key, switch
from ..._contract.status import Result, Status, flag, is_traced, report, worst
from ..._numerics.floats import fill, mask_rows, standard_arithmetic
from ..batching import Batching, takes_mesh
from ..losses import Loss
from ..refits import (
    Fit,
    Refits,
    Statistic,
    mean_and_deviation,
    measure,
    unless_too_few,
    warn_of_failures,
)
from .intervals import METHODS, interval, jackknife_acceleration, warn_if_undefined
from .out_of_bag import BootstrapError, with_out_of_bag
from .resamples import (
    draw_half,
    draw_weights,
    live_groups,
    simulator,
    warn_if_self_tuned,
)

_SCHEMES = ("pairs", "bayesian", "subsample", "residual", "parametric")


class Bootstrap(Result, kind="bootstrap"):
    """A statistic on all rows (`estimate`) and on each resample (`samples`).

    Failed resamples are NaN in `samples`, and are left out of everything else. `status`
    is that of the fit on all rows, unless too few resamples remain. `acceleration` and
    `error` are None unless `bca` and `out_of_bag` asked for them.
    """

    estimate: PyTree
    samples: PyTree
    std_error: PyTree
    resample_status: Int[Array, "B"]
    acceleration: PyTree = None
    error: BootstrapError | None = None

    @property
    def n_failed(self) -> Int[Array, ""]:
        return jnp.count_nonzero(self.resample_status, axis=-1)

    @standard_arithmetic()
    def interval(
        self, level: Any = 0.95, method: str = "percentile"
    ) -> tuple[PyTree, PyTree]:
        """The lower and upper ends of the "percentile", "basic" or "bca" interval."""
        self._require_single()
        if choice("method", method, METHODS) == "bca" and self.acceleration is None:
            raise ValueError(
                "A BCa interval needs a jackknife: pass bca=True to bootstrap."
            )
        low, high = interval(
            self.samples,
            self.estimate,
            self.acceleration,
            self.resample_status,
            fraction("level", level),
            method=method,
        )
        if method == "bca":
            warn_if_undefined(low, self.status)
        return low, high


@takes_mesh
@standard_arithmetic()
def bootstrap(
    fit: Fit,
    X: Any,
    y: Any,
    key: Any,
    n_resamples: int = 1000,
    statistic: Statistic = None,
    *,
    method: str = "pairs",
    groups: Any = None,
    bca: bool = False,
    out_of_bag: bool = False,
    loss: Loss = None,
    sample_weight: Any = None,
    offset: Any = None,
    per_row: Mapping[str, Any] | None = None,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
    progress: bool = False,
) -> Bootstrap:
    """Refit on resampled data, and collect `statistic(model)` (ESL 8.2).

    `statistic` gives an array or a pytree of them, and defaults to `model.coef`. Pass
    `y=None` for a fit that takes no response. `method` is one of:

    - "pairs": rows drawn with replacement, as many as the weights sum to.
    - "bayesian": Dirichlet weights on the rows (ESL 8.4).
    - "subsample": half of the rows, drawn without replacement. Such halves vary about the
      estimate as it varies itself, and repeat no row, so they suit a fit that tunes itself.
    - "residual": fitted values plus centred residuals drawn with replacement.
    - "parametric": fitted values plus Gaussian noise of variance RSS/n, or labels drawn
      from a classifier's probabilities.

    With `groups`, an id for each row, the first three draw whole groups. With "pairs",
    `bca=True` adds the jackknife that BCa intervals need, one fit per row or group, and
    `out_of_bag=True` adds `error`: estimates of the prediction `loss` (ESL 7.11).

    The same `key` gives the same resamples at any `batch_size` and on any `mesh`, which
    are as in `batched`. Results are differentiable in `X`, `y` and whatever `fit` closes
    over, with the draws held fixed. `offset` and `per_row` are as in `cross_validate`.

    >>> boot = esl.bootstrap(esl.ols, X, y, key=jax.random.key(0), n_resamples=200)
    >>> low, high = boot.interval(0.95)
    >>> print(boot.samples.shape, boot.n_failed, (low < boot.estimate).all())
    (200, 3) 0 True
    """
    refits = Refits.of(fit, X, y, sample_weight, offset, per_row).named()
    keys = split_key(key, size("n_resamples", n_resamples, least=2))
    bca, out_of_bag = switch("bca", bca), switch("out_of_bag", out_of_bag)
    by_weights = choice("method", method, _SCHEMES) in _SCHEMES[:3]
    if (bca or out_of_bag) and method != "pairs":
        raise ValueError('bca and out_of_bag need method="pairs".')
    if groups is not None and not by_weights:
        raise ValueError('groups needs method="pairs", "bayesian" or "subsample".')
    if loss is not None and not out_of_bag:
        raise ValueError("loss applies only with out_of_bag=True.")
    groups = None if groups is None else row_codes("groups", groups, refits.sample)
    batching = Batching(batch_size, mesh, progress)

    def measured(model: Any) -> tuple[PyTree, Array]:
        return measure(model, statistic, refits.X.dtype, out_of_bag), model.status

    def weights(key: Array) -> Array:
        if method == "subsample":
            return draw_half(key, refits.weight, groups)
        return draw_weights(key, refits, groups, method == "bayesian")

    error = acceleration = None
    # A bar, a mesh and a batch size all count the resamples alone.
    if by_weights and not out_of_bag and batching == Batching():
        (estimate, status), (samples, statuses) = _with_all_rows(
            refits, weights, measured, keys, batching
        )
    else:
        model = refits.on_all_rows()
        estimate, status = measured(model)
        if out_of_bag:
            (samples, statuses), error = with_out_of_bag(
                refits, model, weights, measured, keys, loss, batching
            )
        else:
            refit = (
                (lambda key: refits(weights(key)))
                if by_weights
                else simulator(refits, model, method == "parametric")
            )
            samples, statuses = batching.map(lambda key: measured(refit(key)), keys)
    if by_weights and method != "subsample":
        warn_if_self_tuned(refits)
    if bca:
        acceleration = jackknife_acceleration(refits, measured, groups, batching)
    result = Bootstrap(status, estimate, samples, None, statuses, acceleration, error)
    result = _summarize(result, refits.weight, groups)
    if not is_traced(status) and int(status):
        return result  # The fit has warned already.
    warn_of_failures(result, statuses, "resamples")
    return report(result)


def _with_all_rows(
    refits: Refits, weights: Any, measured: Any, keys: Array, batching: Batching
) -> tuple[Any, Any]:
    """The fit on all rows is one more member of the batch, so that it compiles nothing."""
    refits.sample.raise_if_bad()

    def member(key: Array, whole: Array) -> Any:
        return measured(refits(_unless(whole, weights(key), refits.weight)))

    first, rest = _first_and_rest(batching.map(member, *_with_extra(keys)))
    if is_traced(first[1]) or not int(first[1]):
        return first, rest
    # The fit itself says what went wrong.
    return measured(refits.on_all_rows()), rest


@program()
def _with_extra(keys: Array) -> tuple[Array, Bool[Array, "B"]]:
    return jnp.concatenate([keys[:1], keys]), jnp.arange(len(keys) + 1) == 0


@program("n")
def _unless(
    whole: Bool[Array, ""], drawn: Float[Array, "n"], weight: Float[Array, "n"]
) -> Float[Array, "n"]:
    return jnp.where(whole, weight, drawn)


@program()
def _first_and_rest(members: PyTree) -> tuple[PyTree, PyTree]:
    return jax.tree.map(lambda a: a[0], members), jax.tree.map(lambda a: a[1:], members)


@program("n")
def _summarize(
    result: Bootstrap, weight: Float[Array, "n"], groups: Int[Array, "n"] | None
) -> Bootstrap:
    ok = result.resample_status == Status.OK.value
    units = weight if groups is None else live_groups(weight, groups)
    lacking = worst(
        unless_too_few(result.resample_status, 2),
        flag(Status.TOO_FEW_ROWS, units.sum() < 1.5),
    )
    status = worst(result.status, lacking)
    unusable = (lacking != 0) | (status >= Status.TOO_FEW_ROWS)
    std_error = jax.tree.map(lambda v: mean_and_deviation(v, ok)[1], result.samples)
    return dataclasses.replace(
        result,
        status=status,
        samples=jax.tree.map(
            lambda v: mask_rows(ok & ~unusable, v, jnp.nan), result.samples
        ),
        std_error=fill(std_error, unusable, jnp.nan),
        error=fill(result.error, unusable, jnp.nan),
    )
