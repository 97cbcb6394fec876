"""Best-subset, forward-stepwise and backward-stepwise selection (ESL 3.3)."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ..._contract.data import Data, weight_beyond
from ..._contract.linear import LinearRegressor
from ..._contract.path import Path
from ..._contract.routes import Routes
from ..._contract.run import run_light, run_optimized
from ..._contract.sample import Sample, regression_sample
from ..._contract.settings import size, step_limit, switch
from ..._contract.status import Status, flag, worst
from ..._contract.table_calls import takes_formula
from ..._numerics.derivatives import with_derivative_of
from ..._numerics.floats import eps
from ..._numerics.tiling import n_bytes, tile_size, tiled_vmap
from ..._solvers.orthogonal import branch_and_bound, stepwise
from ..._solvers.orthogonal.orthogonalize import nested_fits, orthogonalize
from ..._solvers.orthogonal.unit_problem import ROUNDINGS, UnitProblem, compress
from .least_squares import fit_ols

_MAX_COLUMNS = 200
_MAX_SUBSETS_LOG2 = 50
# A node costs about (p + 10)³, so this many is some tens of seconds on a CPU.
_DEFAULT_WORK = 2e10


class SubsetModel(LinearRegressor, kind="subset"):
    """Least squares on the columns in `support`; the other coefficients are zero."""

    support: Bool[Array, "p *t"]

    @property
    def df(self) -> Int[Array, "*t"]:
        """The number of columns, without the intercept."""
        return self.support.sum(axis=self.center.ndim - 1)


class SubsetPath(Path, kind="subset_path"):
    """`path[k]` has k columns, or as many as are independent.

    With d coefficients, the intercept included, and σ̂² from the fit on all columns,
    `cp` is RSS/σ̂² + 2d − n and `bic` is n·log(RSS/TSS) + d·log n, as in R's leaps.
    """

    rss: Float[Array, "steps *t"]
    bic: Float[Array, "steps *t"]
    _cp: Float[Array, "steps *t"]
    _has_variance: Bool[Array, "steps *t"]

    @property
    def support(self) -> Bool[Array, "steps p *t"]:
        return self.models.support

    @property
    def cp(self) -> Float[Array, "steps *t"]:
        """Mallows's Cp. It is NaN if the fit on all columns leaves no residual."""
        return jnp.where(self._has_variance, self._cp, jnp.nan)


class BestSubsetPath(SubsetPath, kind="best_subset_path"):
    """The best subset of each size. `n_iter` counts the nodes that the search visited."""

    n_iter: Int[Array, ""]

    _remedies = {
        Status.NOT_CONVERGED: (
            "the search is unfinished, so these subsets may not be the best. Raise "
            "max_iter, lower max_size, or use forward_stepwise."
        ),
    }


@takes_formula
def best_subset(
    X: Any,
    y: Any,
    *,
    max_size: int | None = None,
    sample_weight: Any = None,
    fit_intercept: bool = True,
    max_iter: Any = None,
) -> BestSubsetPath:
    """For each k up to `max_size`, the k columns with the least RSS (ESL 3.3.1).

    `X` is (n, p), and `y` is (n,) or (n, t); each response has its own subsets. The
    search is exact, by branch and bound. It refuses more than 200 columns or 2⁵⁰
    subsets, and reports `NOT_CONVERGED` if it is unfinished after `max_iter` nodes,
    by default 2e10 / (p + 10)³. The path is differentiable in the data and the weights,
    with the subsets held fixed.

    >>> path = esl.best_subset(X, y)
    >>> print(path.rss.shape, path.bic.argmin(), path[2].support)
    (4,) 2 [ True False  True]
    """
    sample = regression_sample(X, y, sample_weight)
    p, options = sample.n_columns, _options(sample, max_size, fit_intercept)
    sizes = range(1, options["max_size"] + 1)
    if p > _MAX_COLUMNS or sum(math.comb(p, k) for k in sizes) > 2**_MAX_SUBSETS_LOG2:
        raise ValueError(
            f"best_subset is limited to {_MAX_COLUMNS} columns and "
            f"2**{_MAX_SUBSETS_LOG2} subsets, but X has {p} columns and max_size is "
            f"{len(sizes)}. Lower max_size, drop columns, or use forward_stepwise."
        )
    if max_iter is None:
        max_iter = int(_DEFAULT_WORK / (p + 10) ** 3)
    return run_optimized(_fit_best, sample, step_limit(max_iter), **options)


@takes_formula
def forward_stepwise(
    X: Any,
    y: Any,
    *,
    max_size: int | None = None,
    sample_weight: Any = None,
    fit_intercept: bool = True,
) -> SubsetPath:
    """Add the column that lowers the RSS most, up to `max_size` times (ESL 3.3.2).

    `X` is (n, p), where p may exceed n, and `y` is (n,) or (n, t); each response has
    its own subsets. The path is differentiable in the data and the weights, with the
    subsets held fixed.

    >>> print(esl.forward_stepwise(X, y, max_size=2).support.astype(int))
    [[0 0 0]
     [1 0 0]
     [1 0 1]]
    """
    sample = regression_sample(X, y, sample_weight)
    options = _options(sample, max_size, fit_intercept)
    return run_light(_fit_stepwise, sample, backward=False, **options)


@takes_formula
def backward_stepwise(
    X: Any,
    y: Any,
    *,
    max_size: int | None = None,
    sample_weight: Any = None,
    fit_intercept: bool = True,
) -> SubsetPath:
    """From all columns, drop the one that raises the RSS least, and repeat (ESL 3.3.2).

    `X` is (n, p), with at least as many rows as coefficients, and `y` is (n,) or
    (n, t). `path[k]` has k columns, up to `max_size`. The path is differentiable in the
    data and the weights, with the subsets held fixed.

    >>> print(esl.backward_stepwise(X, y)[2].support)
    [ True False  True]
    """
    sample = regression_sample(X, y, sample_weight)
    options = _options(sample, max_size, fit_intercept)
    if (needed := sample.n_columns + options["fit_intercept"]) > len(sample.X):
        raise ValueError(
            f"backward_stepwise starts from all {needed} coefficients, but X has too "
            f"few rows, {len(sample.X)}. Use forward_stepwise."
        )
    return run_light(_fit_stepwise, sample, backward=True, **options)


def _largest_rank(shape: tuple[int, ...], fit_intercept: bool) -> int:
    return max(min(shape[0] - fit_intercept, shape[1]), 1)


def _options(sample: Sample, max_size: Any, fit_intercept: Any) -> dict[str, Any]:
    fit_intercept = switch("fit_intercept", fit_intercept)
    if max_size is None:
        max_size = _largest_rank(sample.X.shape, fit_intercept)
    return {
        "max_size": size("max_size", max_size, most=sample.n_columns),
        "fit_intercept": fit_intercept,
    }


def _spread(values: Array, columns: Int[Array, "steps k"], p: int) -> Array:
    """Put each step's values at its columns, among zeros."""
    zeros = jnp.zeros(p, values.dtype)
    put = jax.vmap(lambda v, c: zeros.at[c].set(v, unique_indices=True))
    return put(values, columns)


def _fit_stepwise(
    data: Data, *, backward: bool, max_size: int, fit_intercept: bool
) -> SubsetPath:
    problem = UnitProblem.of(data, fit_intercept)
    A, noise, p = problem.A, problem.noise, len(problem.noise)

    def solve(y: Array) -> tuple[Array, Array, Array]:
        if backward:
            short, short_y = compress(A, y)
            order = stepwise.backward(short, short_y, noise)[:max_size]
            factors = orthogonalize(short[:, order], short_y, noise[order], max_size)
        else:
            # A few steps cost less than compressing the rows would.
            rows = compress(A, y) if 8 * max_size > p else (A, y)
            factors = stepwise.forward(*rows, noise, max_size)
            order = factors.order
        b, rss = nested_fits(A[:, order], y, factors.W)
        used = jnp.tri(max_size + 1, max_size, -1, dtype=bool) & factors.used
        columns = jnp.broadcast_to(order, b.shape)
        return _spread(b, columns, p), _spread(used, columns, p), rss

    too_few = weight_beyond(data.n, p + fit_intercept) < 0
    status = flag(Status.TOO_FEW_ROWS, backward & too_few)
    b, support, rss = problem.each_response(solve)
    fields = _path_fields(data, problem, b, support, rss, status, fit_intercept)
    return SubsetPath(status, **fields)


def _fit_best(
    data: Data, max_iter: Array, *, max_size: int, fit_intercept: bool
) -> BestSubsetPath:
    problem = UnitProblem.of(data, fit_intercept)
    A, noise, p = problem.A, problem.noise, len(problem.noise)

    def solve(y: Array) -> tuple[Array, ...]:
        short, short_y = compress(A, y)
        limit = jax.lax.stop_gradient(max_iter)
        found = branch_and_bound.search(short, short_y, noise, max_size, limit)
        support = jnp.pad(found.support, ((1, 0), (0, 0)))

        def factor(chosen: Array) -> tuple[Array, Array, Array]:
            order = jnp.argsort(~chosen)[:max_size]
            columns = (short * chosen)[:, order]
            factors = orthogonalize(columns, short_y, noise[order], max_size)
            return order, factors.used, factors.W

        columns, used, W = jax.vmap(factor)(support)
        b, rss = with_derivative_of(
            _subset_fits, _subset_fits(short, short_y, columns, W), A, y, columns, W
        )
        # The search took as independent some columns that the refit does not.
        doubtful = (used.sum(axis=1) < support.sum(axis=1)).any()
        status = worst(
            flag(Status.NOT_CONVERGED, ~found.finished), flag(Status.SINGULAR, doubtful)
        )
        b, support = _spread(b, columns, p), _spread(used, columns, p)
        return b, support, rss, status, found.n_nodes

    b, support, rss, statuses, n_nodes = problem.each_response(solve)
    status = worst(statuses)
    fields = _path_fields(data, problem, b, support, rss, status, fit_intercept)
    return BestSubsetPath(status, **fields, n_iter=n_nodes.max())


def _subset_fits(
    A: Float[Array, "n p"],
    y: Float[Array, "n"],
    columns: Int[Array, "steps k"],
    W: Float[Array, "steps k k"],
) -> tuple[Float[Array, "steps k"], Float[Array, "steps"]]:
    def fit(subset: tuple[Array, Array]) -> tuple[Array, Array]:
        b, rss = nested_fits(A[:, subset[0]], y, subset[1])
        return b[-1], rss[-1]

    return tiled_vmap(fit, (columns, W), tile_size(n_bytes(A)))


def _path_fields(
    data: Data,
    problem: UnitProblem,
    b: Float[Array, "steps p *t"],
    support: Bool[Array, "steps p *t"],
    rss: Float[Array, "steps *t"],
    status: Int[Array, ""],
    fit_intercept: bool,
) -> dict[str, Any]:
    """The models and their criteria, from the RSS as a share of the total."""
    models = SubsetModel(
        jnp.full(len(b), status),
        *problem.coefficients(b),
        fit_intercept=fit_intercept,
        support=support,
    )
    n_coefs = (models.df + fit_intercept).astype(rss.dtype)
    if len(b) > _largest_rank(problem.A.shape, fit_intercept):
        full_rss, full_coefs = rss[-1], n_coefs[-1]
    else:
        full = fit_ols(
            dataclasses.replace(data, routes=Routes.BOTH), fit_intercept=fit_intercept
        )
        full_b = problem.response.scaled(problem.design, full.coef)
        full_rss = ((problem.y - problem.A @ full_b) ** 2).sum(axis=0)
        full_coefs = (full.rank + fit_intercept).astype(rss.dtype)
    n, rounding = jnp.where(data.n > 0, data.n, 1), (ROUNDINGS * eps(rss)) ** 2
    spare = weight_beyond(jnp.minimum(n, data.live.sum()), full_coefs)
    has_variance = (spare > 0) & (full_rss > rounding)
    cp = rss * (n - full_coefs) / jnp.where(has_variance, full_rss, 1) + 2 * n_coefs - n
    # Exact fits tie, whatever their rounding errors, so that the smallest of them wins.
    log_rss = jnp.log(jnp.maximum(rss, rounding))
    bic = n * (log_rss - log_rss[0]) + n_coefs * jnp.log(n)
    return {
        "models": models,
        "rss": rss * problem.response.scale * problem.response.scale * n,
        "bic": bic,
        "_cp": cp,
        "_has_variance": jnp.broadcast_to(has_variance, cp.shape),
    }
