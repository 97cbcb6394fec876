"""The penalty of any `Objective`, chosen on held-out rows (ESL 7.10)."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from ..._contract.compiling import is_plain
from ..._contract.data import Data
from ..._contract.folds import Folds
from ..._contract.forwarding import Selected
from ..._contract.held_out import HeldOut, Pooled, pool_folds
from ..._contract.kinds import ADDED
from ..._contract.run import Runner
from ..._contract.sample import Sample
from ..._contract.status import Result, Status, worst
from ..._numerics.chunks import affordable
from ..._numerics.threads import deal_out
from ..._numerics.tiling import n_bytes, on_cpu
from ..._objective.objective import Objective
from .closed_form import ClosedForm
from .fit import column_scale, problem_of, runner
from .problem import Fitted, Fold, PenaltyGrid

# On less data, threads save less than their second program takes to compile.
_THREADED_ENTRIES = 2**19


class Tuned(Selected, HeldOut, kind="tuned"):
    """The loss at each penalty, and the model refitted on all rows at the best.

    `alpha_1se` is the largest penalty within one standard error of the best. A penalty
    at which a fold failed has a NaN loss, is passed over, and sets `status`. With one
    response, `path_coef` has the coefficients on all rows at each penalty. `column_scale` is
    as for a path.
    """

    alphas: Float[Array, "steps"]
    mean_loss: Float[Array, "steps *t"]
    std_error: Float[Array, "steps *t"]
    alpha: Float[Array, "*t"]
    alpha_1se: Float[Array, "*t"]
    path_coef: Float[Array, "steps p *K"] | None = eqx.field(
        default=None, metadata=ADDED
    )
    column_scale: Float[Array, "p"] | None = eqx.field(default=None, metadata=ADDED)

    _remedies = {
        Status.SINGULAR: (
            "singular at this precision: columns are nearly collinear, or one value lies far "
            "beyond the rest of its column. Mend those, raise the least penalty, or use float64."
        )
    }

    @property
    def best_loss(self) -> Float[Array, "*t"]:
        """The `mean_loss` at `alpha`."""
        return jnp.nanmin(self.mean_loss, axis=self.status.ndim)


class TunedClassifier(Tuned, kind="tuned_classifier"):
    """A tuned model with the methods of its classifier."""


class _Passes(Result):
    """The losses, statuses and held-out weight of each pass, and the path of the last."""

    alphas: Float[Array, "steps"]
    scores: tuple[Array, Array, Array]
    path: Fitted

    def pooled(self, folds: Folds) -> tuple[Pooled, Int[Array, ""]]:
        losses, _, status = pool_folds(*(each[: folds.count] for each in self.scores))
        return losses, worst(self.status, status)


def fit_tuned(
    model: type,
    sample: Sample,
    objective: Objective,
    grid: PenaltyGrid,
    folds: Folds | None,
    gcv: bool = False,
    per_target: bool = False,
) -> Tuned:
    """Without `folds`, a closed form gives its leave-one-out error, or GCV."""
    options = {"model": model, "gcv": gcv, "per_target": per_target}
    run = runner(objective, sample)
    passes = _passes_over_cores(run, sample, objective, grid, folds)
    return run(_fit_tuned, sample, objective, grid, folds, passes, **options)


def _passes_over_cores(
    run: Runner,
    sample: Sample,
    objective: Objective,
    grid: PenaltyGrid,
    folds: Folds | None,
) -> _Passes | None:
    """On a CPU, a path's kernels are too short to divide, so each core takes folds of its own."""
    shared = objective, grid, folds
    if folds is None or objective.has_closed_form or sample.X.size < _THREADED_ENTRIES:
        return None
    if not (on_cpu() and is_plain(jax.tree.leaves((sample.arrays, shared)))):
        return None
    # Each thread has its own working memory.
    numbers = deal_out(folds.count + 1, affordable(n_bytes(sample.arrays)))
    if len(numbers) == 1:
        return None
    parts = run.in_threads(_some_passes, sample, shared, numbers)
    scores = jax.tree.map(
        lambda *each: np.concatenate(each)[-1 - folds.count :],
        *(part.scores for part in parts),
    )
    return dataclasses.replace(parts[-1], scores=scores)


def _some_passes(
    data: Data,
    objective: Objective,
    grid: PenaltyGrid,
    folds: Folds,
    numbers: Int[Array, "m"],
) -> _Passes:
    problem = problem_of(data, objective)
    alphas = problem.alphas(grid)
    validate = functools.partial(problem.validate, alphas)
    return _passes(validate, data, alphas, folds, numbers)


def _fit_tuned(
    data: Data,
    objective: Objective,
    grid: PenaltyGrid,
    folds: Folds | None,
    passes: _Passes | None,
    *,
    model: Any,
    gcv: bool,
    per_target: bool,
) -> Tuned:
    problem = problem_of(data, objective)
    alphas = problem.alphas(grid) if passes is None else passes.alphas
    if isinstance(problem, ClosedForm):
        smoother = problem.smoother(alphas, leaves_out=folds is None and not gcv)
        if folds is None:
            losses, status = problem.leave_one_out(smoother, alphas, gcv, per_target)
        else:
            validate: Any = functools.partial(problem.held_out, smoother, alphas)
            numbers = jnp.arange(folds.count)
            passes = _passes(validate, data, alphas, folds, numbers, per_target)
            losses, status = passes.pooled(folds)
        best, within_one_se = _choose(alphas, losses)
        fitted = problem.at(smoother, alphas[best])
        path = problem.along(smoother, alphas) if data.y.ndim == 1 else None
    else:
        assert folds is not None
        if passes is None:
            validate = functools.partial(problem.validate, alphas)
            numbers = jnp.arange(folds.count + 1)
            passes = _passes(validate, data, alphas, folds, numbers)
        (losses, status), path = passes.pooled(folds), passes.path
        best, within_one_se = _choose(alphas, losses)
        fitted = jax.tree.map(lambda leaf: leaf[best], path)
    tuned = Tuned if data.n_classes is None else TunedClassifier
    status, chosen = worst(status, fitted.status), (alphas[best], alphas[within_one_se])
    single = fitted.coefficients.coef.ndim == 1 or data.n_classes is not None
    coef = path.coefficients.coef if path and single else None
    scale = column_scale(data, objective.standardize)
    return tuned(
        status, model._of(fitted, problem), alphas, *losses, *chosen, coef, scale
    )


def _choose(
    alphas: Float[Array, "steps"], losses: Pooled
) -> tuple[Int[Array, "*t"], Int[Array, "*t"]]:
    """The steps of least loss and of the one-standard-error rule. Ties go to more penalty."""
    mean = jnp.where(jnp.isnan(losses.mean_loss), jnp.inf, losses.mean_loss)

    def most_penalized(bound: Array) -> Array:
        return jnp.where((mean <= bound).T, alphas, -1).argmax(axis=-1)

    best = most_penalized(mean.min(axis=0))
    margin = jnp.take_along_axis(losses.std_error, best[None], axis=0)[0]
    return best, most_penalized(mean.min(axis=0) + jnp.nan_to_num(margin))


def _passes(
    validate: Callable[[Fold], Any],
    data: Data,
    alphas: Float[Array, "steps"],
    folds: Folds,
    numbers: Int[Array, "m"],
    per_target: bool = False,
) -> _Passes:
    """Those with these `numbers`. One past the last fold fits all the rows.

    That is one more pass of the same loop, so the solver compiles once.
    """
    layout = folds.lay_out(data.weight)

    @jax.jit
    def fit_and_score(fold: Array) -> tuple[Fitted, tuple[Array, Array, Array]]:
        rows = layout.rows.at[fold].get(mode="fill", fill_value=len(data.weight))
        held = data.take(rows)
        trains = layout.trains(fold) | (fold == folds.count)
        train = data.reweighted(jnp.where(trains, data.weight, 0))
        both = jnp.where(trains | (layout.ids == fold), data.weight, 0)
        path, loss, status = validate(
            Fold(held, train, None if folds.forward else rows, both)
        )
        loss = loss if per_target else loss.reshape(len(loss), -1).mean(axis=1)
        return path, (loss, status, held.n)

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(fit_and_score, numbers[0])[0])
    step = jax.checkpoint(lambda _, fold: fit_and_score(fold), prevent_cse=False)
    path, scores = lax.scan(step, blank, numbers)
    return _Passes(layout.status, alphas, scores, path)
