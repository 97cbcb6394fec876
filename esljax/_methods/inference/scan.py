"""Many candidate columns, each tested against one null model (ESL 18.7)."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ..._contract.arrays import (
    as_matrix,
    as_numbers,
    cast,
    warn_if_misaligned,
    working_dtype,
)
from ..._contract.batching import batched
from ..._contract.data import Data, Sample, require_rows, unlabelled_sample
from ..._contract.labels import as_successes
from ..._contract.linear import Coefficients
from ..._contract.run import Runner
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
from ..._numerics import tails
from ..._numerics.branches import only_if
from ..._numerics.floats import divide, eps, finite, heaviest_row, mask_rows, safe_sqrt
from ..._numerics.sums import long_dot
from ..._numerics.tiling import map_columns, n_bytes, tile_size
from ..._objective.binomial import Binomial
from ..._objective.family import Family
from ..._objective.objective import Objective
from ..linear.glm import GLMModel, family_of, glm_objective
from .geometry import Geometry
from .inputs import Counts
from .likelihood import LikelihoodFit, linear_predictor
from .likelihood_ratio import fit_with_zeros

# Candidates on the host go to the device this many bytes at a time.
_HOST_BYTES = 2**27
# A candidate that keeps less of its variance than this is projected row by row.
_LEAST_KEPT = 0.01
# One that keeps fewer roundings of its size than this lies in the span of X.
_ROUNDINGS = 100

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
    }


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
    require_rows("y", responses, rows)
    require_rows("candidates", columns, rows)
    responses, observed = _observed(rows, responses, family)
    limits = fit_intercept, False, tol, max_iter
    objective = glm_objective(rows, family, None, 0, None, *limits)

    def for_response(y: Any, present: Any) -> Scan:
        weight = present if rows.weight is None else present * rows.weight
        sample = dataclasses.replace(rows, y=y, weight=weight)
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
        return for_response(responses, observed)
    return jax.tree.map(jnp.transpose, batched(for_response, 1)(responses, observed))


def _observed(rows: Sample, responses: Any, family: Family) -> tuple[Any, Any]:
    """The responses, with a harmless value where they are missing, and a weight that says where."""
    responses = cast(responses, rows.dtype)
    where = jnp.where if is_traced(responses) else np.where
    responses = responses if is_traced(responses) else np.asarray(responses)
    present = responses == responses
    sample = dataclasses.replace(rows, y=where(present, responses, 1))
    sample = sample.within(family.in_domain, f"{family.domain} for this family")
    weight = present.astype(rows.dtype)
    if not is_traced(weight, rows.weight):
        used = weight.reshape(len(weight), -1).max(axis=1) * np.asarray(
            rows.weight_or_ones
        )
        dataclasses.replace(sample, weight=used).raise_if_bad()
    return sample.y, weight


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


def _null_fit(data: Data, objective: Objective, *, empty: bool) -> GLMModel:
    return fit_with_zeros(data, jnp.full(data.X.shape[1], empty), objective)


def _scan(
    data: Data,
    objective: Objective,
    null: GLMModel,
    columns: Array,
    *,
    wald: bool,
    empty: bool,
) -> Scan:
    status = null.status
    null = null._without_nan(status > Status.SEPARATED)
    family, exact = null.family, null.family.constant_curvature
    scores = _ScoreTest.of(data, null)
    objective = dataclasses.replace(objective, family=family)

    def on_tile(tile: Array) -> tuple[Array, ...]:
        tile = tile.astype(data.weight.dtype)
        known = jnp.isfinite(tile)
        bad = flag(Status.BAD_INPUT, (data.live[:, None] & ~known).any(axis=0))
        tile = jnp.where(known, tile, 0)
        if wald and not exact:
            refit = functools.partial(_refitted, data, objective, null, empty)
            *found, own = jax.vmap(refit, 1)(tile)
        else:
            *found, own = scores.test(tile, wald)
        return *found, jnp.maximum(own, bad)

    each = n_bytes(data.given_X) if wald and not exact else n_bytes(data.weight) // 2
    estimate, error, own = map_columns(on_tile, columns, tile_size(each))
    statistic, (df, too_few) = (
        divide(estimate, error),
        scores.counts.spare(scores.geometry.rank + 1),
    )
    by_t = wald and family.free_dispersion
    log_p = (
        tails.t_log_tails(statistic, df) if by_t else tails.normal_log_tails(statistic)
    )
    own = jnp.maximum(own, worst(status, scores.status, too_few))
    own = or_not_finite(own, (error > 0) & jnp.isfinite(statistic))
    fields = statistic, jnp.exp(log_p), log_p, estimate, error
    return Scan(own, *(jnp.where(own == 0, field, jnp.nan) for field in fields))


class _ScoreTest(NamedTuple):
    """The null fit as a weighted least squares problem, whose response is the working residual."""

    data: Data
    counts: Counts
    geometry: Geometry
    slopes: Float[Array, "n"]
    own_score: Float[Array, "r"]
    pearson: Float[Array, ""] | None
    status: Int[Array, ""]

    @classmethod
    def of(cls, data: Data, null: GLMModel) -> "_ScoreTest":
        family, eta, y = (
            null.family,
            linear_predictor(data, null),
            null.family.response(data),
        )
        information = jnp.maximum(family.information(eta, y)(jnp.ones_like(eta)), 0)
        weighted = data.reweighted(data.weight * information)
        geometry, status = Geometry.of(weighted, null.fit_intercept)
        slopes = divide(-data.weight * family.gradient(eta, y), weighted.n)
        # This is not quite zero, since the null fit has a tolerance.
        own_score = geometry.products(data, slopes, jnp.ones_like(slopes)[:, None])[
            :, 0
        ]
        pearson = None
        if family.free_dispersion:
            pearson = long_dot(data.weight, family.pearson_squares(eta, y, data.share))
        return cls(
            weighted,
            Counts.of(data, False),
            geometry,
            slopes,
            own_score,
            pearson,
            status,
        )

    def test(
        self, tile: Float[Array, "n c"], refit: bool
    ) -> tuple[Array, Array, Array]:
        """With `refit`, the dispersion is that of least squares with the candidate in."""
        data, geometry, share = self.data, self.geometry, self.data.share
        origin = heaviest_row(tile, share) * geometry.fit_intercept
        tile = mask_rows((self.slopes != 0) | data.live, tile - origin)
        along = geometry.project(data, tile)
        squares = long_dot(share, tile**2)
        variance = squares - (along**2).sum(axis=0)
        score = long_dot(self.slopes, tile) - self.own_score @ along

        def by_rows() -> tuple[Array, Array]:
            rest = tile - geometry.coordinates(data.X) @ along
            again = geometry.project(data, rest)
            left = long_dot(share, rest**2) - (again**2).sum(axis=0)
            return left, long_dot(self.slopes, rest) - self.own_score @ again

        cancels = (variance < _LEAST_KEPT * squares).any()
        variance, score = only_if(cancels, by_rows, (variance, score))
        singular = (
            variance
            <= (_ROUNDINGS * eps(share)) ** 2 * squares + (eps(share) * origin) ** 2
        )
        variance = jnp.where(singular, 1, variance)
        estimate, dispersion = score / variance, 1
        if self.pearson is not None:
            explained = data.n * score * estimate if refit else 0
            df, _ = self.counts.spare(geometry.rank + refit)
            dispersion = (self.pearson - explained) / df  # type: ignore[assignment]
        return (
            estimate,
            safe_sqrt(divide(dispersion, data.n * variance)),
            flag(Status.SINGULAR, singular),
        )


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
        safe_sqrt(fit.dispersion * (row @ finite(fit.inverse) @ row))
        * fit.geometry.units[-1]
    )
    lost = flag(Status.SINGULAR, ~fit.geometry.estimable_coefficients()[-1])
    return fit.estimate[-1, 0], error, jnp.maximum(fit.status, lost)
