"""Many candidate columns, each tested against one null model (ESL 18.7)."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..._contract.arrays import (
    as_matrix,
    as_numbers,
    cast,
    require,
    warn_if_misaligned,
    working_dtype,
)
from ..._contract.batching import batched
from ..._contract.data import Data
from ..._contract.labels import as_successes
from ..._contract.linear import Coefficients
from ..._contract.run import Runner
from ..._contract.sample import Sample, require_rows, unlabelled_sample
from ..._contract.settings import choice
from ..._contract.status import (
    Result,
    Status,
    explain,
    flag,
    is_traced,
    or_not_finite,
    warn,
    worst,
)
from ..._contract.table_calls import takes_formula
from ..._numerics import tails
from ..._numerics.floats import divide, finite
from ..._numerics.tiling import map_columns, n_bytes, tile_size
from ..._objective.binomial import Binomial
from ..._objective.family import Family
from ..._objective.objective import Objective
from ..linear.glm import GLMModel, family_of, glm_objective, within_domain
from ..linear.least_squares import fit_ols
from .inputs import ADD_ROWS
from .likelihood import LikelihoodFit
from .likelihood_ratio import fit_with_zeros
from .score_test import ScoreTest, finite_candidates

# Candidates on the host go to the device this many bytes at a time.
_HOST_BYTES = 2**27

_run = Runner().unreported


class Scan(Result, kind="association_scan"):
    """An entry for each candidate, and for each response if there are several.

    `statistic` has the sign of the effect. `estimate` is the candidate's coefficient, or under
    a score test its value after one Newton step. A failed entry is NaN.
    """

    statistic: Float[Array, ""]
    p_value: Float[Array, ""]
    log_p_value: Float[Array, ""]
    estimate: Float[Array, ""]
    std_error: Float[Array, ""]

    _remedies = {
        Status.SINGULAR: "the candidate is constant or collinear with X, or X itself is.",
        Status.NOT_FINITE: "the statistic is not finite: the response is fitted exactly.",
        Status.TOO_FEW_ROWS: ADD_ROWS,
    }


@takes_formula
def association_scan(
    X: Any,
    y: Any,
    candidates: Any,
    family: str | Family = "gaussian",
    test: str = "score",
    *,
    offset: Any = None,
    sample_weight: Any = None,
    fit_intercept: bool = True,
    tol: Any = None,
    max_iter: Any = None,
) -> Scan:
    """Add each column of `candidates` (n, m) to the `glm` of `y` on `X`, and test it.

    The "score" test needs only the null fit, which is made once, and its statistic is z. The
    "wald" test refits from there, and gives what `summary` would, with a negative binomial's
    theta held at its null value. `X` may be None. Candidates are taken in chunks, so they may
    be a memory map of small integers.

    `y` is (n,), or (n, t) for results of shape (m, t). Rows in which a response is NaN are left
    out for that response alone. A candidate that is constant, separating or not finite gets
    its own status. Results are differentiable in all the data.

    >>> scan = esl.association_scan(X[:, :1], y, X[:, 1:])
    >>> print(scan.p_value < 0.001)
    [False  True]
    """
    family, columns = family_of(family), as_matrix("candidates", candidates)
    wald = choice("test", test, ("score", "wald")) == "wald"
    warn_if_misaligned(
        X=X, y=y, candidates=candidates, offset=offset, sample_weight=sample_weight
    )
    responses = as_numbers("y", as_successes(y) if isinstance(family, Binomial) else y)
    if responses.ndim not in (1, 2) or not responses.size or not columns.size:
        raise ValueError(
            f"y must be (n,) or (n, t), and candidates (n, m), not "
            f"{responses.shape} and {columns.shape}."
        )
    empty = X is None
    if empty:
        X = np.zeros((len(columns), 1), working_dtype(columns))
    rows = unlabelled_sample(X, sample_weight).with_offset(offset)
    require_rows("y", responses, rows.X)
    require_rows("candidates", columns, rows.X)
    responses = cast(responses, rows.dtype)
    _raise_if_bad(rows, responses, family)
    limits = fit_intercept, False, tol, max_iter
    # The scan adds a column, which `levels` would not describe.
    objective = glm_objective(rows, family, None, 0, None, *limits)
    objective = dataclasses.replace(objective, levels=None)

    def for_response(y: Any) -> Scan:
        present = y == y
        weight = present.astype(rows.dtype) * (
            1 if rows.weight is None else rows.weight
        )
        sample = within_domain(dataclasses.replace(rows, y=y, weight=weight), family)
        null = _run(_null_fit, sample, objective, empty=empty)
        if not is_traced(null.status) and (code := int(null.status)):
            warn("The null model is " + ": ".join(explain(null, code)))
        # A second copy of data on the host might not fit in memory.
        step = max(_HOST_BYTES // (len(columns) * rows.dtype.itemsize), 1)
        starts = (
            range(0, columns.shape[1], step) if isinstance(columns, np.ndarray) else [0]
        )
        parts = [
            jax.block_until_ready(
                _run(
                    _scan,
                    sample,
                    objective,
                    null,
                    _chunk(columns, at, step, rows.dtype),
                    wald=wald,
                    empty=empty,
                )
            )
            for at in starts
        ]
        return jax.tree.map(
            lambda *leaves: jnp.concatenate(leaves)[: columns.shape[1]], *parts
        )

    if responses.ndim == 1:
        return for_response(responses)
    return jax.tree.map(jnp.transpose, batched(for_response, 1)(jnp.asarray(responses)))


def _raise_if_bad(rows: Sample, responses: Any, family: Family) -> None:
    """A row in which every response is missing may hold anything."""
    if is_traced(responses, rows.weight):
        return
    y = np.asarray(responses)
    used = (y == y).reshape(len(y), -1).any(axis=1) * np.asarray(rows.weight_or_ones)
    dataclasses.replace(rows, weight=used).raise_if_bad()
    require("y", y, ~(np.isinf(y).T & (used != 0)).T, "finite or missing")
    within_domain(dataclasses.replace(rows, y=y), family)


def _chunk(columns: Any, start: int, size: int, dtype: np.dtype) -> Any:
    """The last is filled with zeros, so that all have one shape."""
    if not isinstance(columns, np.ndarray):
        return columns
    part = cast(columns[:, start : start + size], dtype)
    return (
        np.pad(part, ((0, 0), (0, size - part.shape[1])))
        if start and part.shape[1] < size
        else part
    )


def _null_fit(data: Data, objective: Objective, *, empty: bool) -> Any:
    if objective.family.constant_curvature:
        return fit_ols(data.less_offset(), fit_intercept=objective.fit_intercept)
    return fit_with_zeros(data, jnp.full(data.X.shape[1], empty), objective)


def _scan(
    data: Data,
    objective: Objective,
    null: Any,
    columns: Array,
    *,
    wald: bool,
    empty: bool,
) -> Scan:
    given, null = null.status, null._without_nan(null.status > Status.SEPARATED)
    family, scores = getattr(null, "family", objective.family), ScoreTest.of(data, null)
    if wald and not family.constant_curvature:
        objective = dataclasses.replace(objective, family=family)

        def on_tile(tile: Array) -> tuple[Array, ...]:
            tile, bad = finite_candidates(tile, data)
            refit = functools.partial(_refitted, data, objective, null, empty)
            *found, status = jax.vmap(refit, 1)(tile)
            return *found, jnp.maximum(status, bad)

        estimate, error, status = map_columns(
            on_tile, columns, tile_size(n_bytes(data.given_X))
        )
    else:
        estimate, error, status = scores.test(columns, wald)
    df, too_few = scores.counts.spare(scores.geometry.rank + 1)
    statistic, by_t = divide(estimate, error), wald and family.free_dispersion
    log_p = (
        tails.t_log_tails(statistic, df) if by_t else tails.normal_log_tails(statistic)
    )
    status = jnp.maximum(status, worst(given, scores.status, too_few))
    status = or_not_finite(status, (error > 0) & jnp.isfinite(statistic + error))
    fields = statistic, jnp.exp(log_p), log_p, estimate, error
    return Scan(status, *(jnp.where(status == 0, field, jnp.nan) for field in fields))


def _refitted(
    data: Data,
    objective: Objective,
    null: GLMModel,
    empty: bool,
    candidate: Float[Array, "n"],
) -> tuple[Array, Array, Array]:
    wider = dataclasses.replace(
        data, given_X=jnp.column_stack([data.given_X, candidate])
    )
    start = Coefficients(
        jnp.pad(null.coef, (0, 1)), jnp.pad(null.center, (0, 1)), null.level
    )
    zeros = jnp.pad(jnp.full(len(null.coef), empty), (0, 1))
    model = fit_with_zeros(wider, zeros, objective, start)
    fit = LikelihoodFit.of(wider, model, False)
    row = fit.geometry.coefficient_map()[-1]
    error = (
        fit._replace(inverse=finite(fit.inverse)).std_error(row)
        * fit.geometry.units[-1]
    )
    lost = flag(Status.SINGULAR, ~fit.geometry.estimable_coefficients()[-1])
    return fit.estimate[-1, 0], error, jnp.maximum(fit.status, lost)
