"""The table of a fit by `maximum_likelihood`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from ..._contract.compiling import program
from ..._contract.model import with_schema
from ..._contract.routes import Routes
from ..._contract.settings import Setting
from ..._contract.status import Status, flag, report, worst
from ..._contract.tables.schema import Schema
from ..._numerics.floats import finite
from .maximum_likelihood import MaximumLikelihood
from .table import ParameterSummary
from .wald import wald


def parameter_table(fit: MaximumLikelihood, level: Setting) -> ParameterSummary:
    """Its terms are named by their places in `params`."""
    fit._require_single()
    names = []
    for path, leaf in jax.tree.leaves_with_path(fit.params):
        name = jax.tree_util.keystr(path, simple=True, separator=".") or "params"
        names += [name + str(list(at)) * bool(at) for at in np.ndindex(leaf.shape)]
    return report(with_schema(_table(fit, level), Schema(tuple(names))))


@program()
def _table(fit: MaximumLikelihood, setting: Setting) -> ParameterSummary:
    estimate, error = (ravel_pytree(tree)[0] for tree in (fit.params, fit.std_error))
    level, valid = setting.cleaned(estimate.dtype)
    status = worst(fit.status, flag(Status.BAD_INPUT, ~valid))
    known = jnp.isfinite(error) & (status < Status.SEPARATED)
    columns: Any = wald(
        finite(estimate), finite(error), known, level, None, Routes.BOTH
    )
    unknown = jnp.full_like(fit.aic, math.nan)
    return ParameterSummary(
        status,
        **columns,
        covariance=fit.covariance,
        sigma=jnp.ones_like(unknown),
        r_squared=unknown,
        adjusted_r_squared=unknown,
        deviance=-2 * fit.log_likelihood,
        null_deviance=unknown,
        log_likelihood=fit.log_likelihood,
        aic=fit.aic,
        bic=fit.bic,
        n=unknown,
        df_residual=unknown,
        level=level,
        covariance_type="its own",
        fit_intercept=False,
    )
