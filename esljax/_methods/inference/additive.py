"""The summary of an additive model: its linear coefficients, and a test of each term.

The tests follow Wood (2013), with the rank rounded to a whole number. They take the smoothing
parameters as known, so their p-values are approximate.
"""

import dataclasses
import math
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ..._contract.coefficient_frames import as_frame, coefficient_columns
from ..._contract.data import Data
from ..._contract.model import with_schema
from ..._contract.printing import number, one_line, probability
from ..._contract.run import run_light
from ..._contract.settings import Setting
from ..._contract.status import Status, flag, worst
from ..._contract.tables.schema import Schema
from ..._contract.tables.terms import Levels
from ..._numerics import tails
from ..._numerics.floats import divide, fill, mask_rows, safe_sqrt, with_live_stand_in
from ..._numerics.linalg import svd, symmetric_eigen, unit_diagonal
from ..._numerics.sums import long_dot
from ..._solvers.smooth.intercept import null_fit
from ..additive.model import AdditiveModel, row_lengths
from ..linear.glm import family_sample, require_offset
from .table import GLMSummary, TextTable
from .wald import criteria, wald

# A rank is rounded up once it is this far past a whole number.
_ROUNDED_UP = 0.05
# The deviance of the rows that were fitted is reproduced to this share of the null deviance.
_SAME_ROWS = 1e-3


class AdditiveSummary(GLMSummary, kind="gam_summary"):
    """The rows of the table are the intercept and the linear coefficients.

    Each of the model's `term_names` also has a test that it is zero. `term_statistic` is Wald's on
    `term_rank` degrees of freedom, and is divided by them, as F, if the dispersion is estimated.
    Those tests have no derivatives.
    """

    term_df: Float[Array, "terms"] = eqx.field(kw_only=True)
    term_rank: Float[Array, "terms"] = eqx.field(kw_only=True)
    term_statistic: Float[Array, "terms"] = eqx.field(kw_only=True)
    term_log_p_value: Float[Array, "terms"] = eqx.field(kw_only=True)
    term_names: tuple[str, ...] = eqx.field(kw_only=True, static=True, default=())

    @property
    def term_p_value(self) -> Float[Array, "terms"]:
        return jnp.exp(self.term_log_p_value)

    @property
    def _heading(self) -> str:
        return (
            f"{self.family.title}, additive: n = {self.n:.10g}, "
            f"{self.df_residual:.1f} residual degrees of freedom"
        )

    def terms_to_frame(self, backend: str = "pandas") -> Any:
        """The tests of the terms as a "pandas", "polars" or "pyarrow" frame, a row for each."""
        names = "df", "rank", "statistic", "p_value", "log_p_value"
        values = {name: getattr(self, f"term_{name}") for name in names}
        return as_frame(
            coefficient_columns(self.status, self.term_names, values), backend
        )

    def _further_tables(self) -> list[TextTable]:
        columns = (
            self.term_df,
            self.term_rank,
            self.term_statistic,
            self.term_log_p_value,
        )
        rows = zip(
            self.term_names, *(np.asarray(c).tolist() for c in columns), strict=True
        )
        titles = [
            "",
            "df",
            "rank",
            "F" if self.family.free_dispersion else "chi-squared",
            "p",
        ]
        cells = [
            [one_line(t), f"{d:.2f}", f"{r:g}", number(s), probability(p)]
            for t, d, r, s, p in rows
        ]
        return [TextTable("Approximate tests of the terms", [titles, *cells])]


def additive_summary(
    model: AdditiveModel,
    X: Any,
    y: Any,
    sample_weight: Any,
    offset: Any,
    level: Setting,
) -> AdditiveSummary:
    require_offset(model.has_offset, offset)
    model._require_single()
    sample, _ = family_sample(model._rows(X), y, sample_weight, model.family, offset)
    sample = dataclasses.replace(sample, schema=model.schema)
    levels = Levels.of(model.schema.terms)
    found = run_light(_summary, sample, with_schema(model, Schema()), levels, level)
    schema = Schema(model.coef_names, n_dropped=model.n_dropped)
    return dataclasses.replace(found, schema=schema, term_names=model.terms)


def _summary(
    data: Data, model: AdditiveModel, levels: Levels | None, level: Array
) -> AdditiveSummary:
    given = model.status
    model = model._without_nan(given >= Status.TOO_FEW_ROWS)
    family, root, layout = model.family, model.covariance_root, model.basis.layout
    deviations = model._deviations(with_live_stand_in(data.X, data.weight))
    y, offset = family.response(data), data.offset
    shift = None if offset is None else with_live_stand_in(offset, data.weight)
    eta = model._eta(deviations, shift)

    def total(values: Array) -> Array:
        return long_dot(data.weight, mask_rows(data.live, values))

    null_eta = null_fit(family, y, data.share, shift) + (
        0 * eta if shift is None else shift
    )
    deviance, null = (2 * total(family.loss(scores, y)) for scores in (eta, null_eta))
    differs = jnp.abs(deviance - model.deviance) > _SAME_ROWS * null
    count = len(layout.linear_columns)
    rows = jnp.vstack([root[-1] - model.center @ root[:-1], root[:count]])
    estimate, error = (
        jnp.append(model.intercept, model.coef),
        row_lengths(rows),
    )
    has_maximum = given < Status.SEPARATED
    known = (error > 0) & has_maximum
    if levels is not None:
        intercept, each = levels.undetermined(data.given_X, data.live)
        known &= ~jnp.append(intercept, each[layout.linear_columns])
    spare = jnp.where(data.n > model.df, data.n - model.df, 1)
    df = spare if family.free_dispersion else None
    # R's likelihood takes the mean deviance for the dispersion.
    dispersion = (
        divide(deviance, data.n) if family.free_dispersion else model.dispersion
    )
    log_likelihood = total(family.log_likelihood(eta, y, dispersion))
    used = model.df + (family.free_dispersion or family._fits_parameter)
    rank, statistic, log_p = _tests(
        *lax.stop_gradient((model, deviations, data.share, df))
    )
    statistic, log_p = fill((statistic, log_p), ~has_maximum, jnp.nan)
    return AdditiveSummary(
        worst(given, flag(Status.NOT_CONVERGED, differs)),
        **wald(estimate, error, known, level, df, data.routes),  # type: ignore[arg-type]
        covariance=rows @ rows.T,
        sigma=safe_sqrt(model.dispersion),
        r_squared=1 - divide(deviance, null),
        adjusted_r_squared=1 - divide(deviance, null) * (data.n - 1) / spare,
        deviance=deviance,
        null_deviance=null,
        **criteria(log_likelihood, used, data.n),
        n=data.n,
        df_residual=spare,
        level=level,
        covariance_type="classical",
        fit_intercept=True,
        family=family,
        term_df=model.term_df,
        term_rank=rank,
        term_statistic=statistic,
        term_log_p_value=log_p,
    )


def _tests(
    model: AdditiveModel,
    deviations: Float[Array, "n q"],
    share: Array,
    df: Array | None,
) -> tuple[Array, Array, Array]:
    """Of each term's values at the rows, along the directions in which they are least certain."""
    ranks = jnp.maximum(jnp.ceil(model.reference_df - _ROUNDED_UP), model.term_df > 0)
    squares = []
    for i, part in enumerate(model.basis.layout.parts):
        columns, root = (
            deviations[:, part] + model.center[part],
            model.covariance_root[part],
        )
        if i < len(model.basis.layout.linear):
            # All the directions of a linear term are tested, so any scaling of them will do.
            R = jnp.diag(divide(1, jnp.linalg.norm(root, axis=1)))
        else:
            unit, factor = unit_diagonal(long_dot(share * columns.T, columns))
            values, V = symmetric_eigen(unit)
            R = safe_sqrt(values)[:, None] * V.T * divide(1, factor)
        U, spreads, _ = svd(R @ root)
        scores = divide(R @ model.basis_coef[part] @ U, spreads)
        squares.append(
            jnp.where(jnp.arange(len(scores)) < ranks[i], scores**2, 0).sum()
        )
    statistic, counts = jnp.stack(squares), jnp.maximum(ranks, 1)
    if df is None:
        log_p = tails.chi_squared_log_tail(statistic, counts)
    else:
        statistic /= counts
        log_p = tails.f_log_tail(statistic, counts, df)
    return ranks, *(jnp.where(ranks > 0, v, math.nan) for v in (statistic, log_p))  # type: ignore[return-value]
