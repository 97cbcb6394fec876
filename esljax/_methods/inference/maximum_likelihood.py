"""Maximum likelihood for any density, with its standard errors (ESL 8.2.2)."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int, PyTree

from ..._contract.arrays import (
    as_numbers,
    cast,
    is_whole,
    require,
    warn_if_misaligned,
    working_dtype,
)
from ..._contract.data import with_stand_ins
from ..._contract.resolution import warn_if_collapsed
from ..._contract.sample import unlabelled_sample
from ..._contract.settings import Setting, checked_optimizer, choice, stopping
from ..._contract.status import Result, Status, flag, is_traced, report, worst
from ..._numerics.derivatives import implicit
from ..._numerics.floats import (
    all_finite,
    diagonal_of,
    divide,
    fill,
    in_standard_arithmetic,
    safe_sqrt,
    standard_arithmetic,
)
from ..._numerics.linalg import (
    cholesky_inverse,
    pseudo_solve,
    rounding_level,
    unit_diagonal,
)
from ..._numerics.sharding import varying_like
from ..._numerics.tiling import n_bytes, tile_size
from ..._solvers.smooth.likelihood import MeanLoss, by_newton, by_optax, flattens_out
from ..._solvers.solution import Solution
from .wald import criteria

_MOST_PARAMETERS = 5000
_FEWEST_TILED_ROWS = 256

LogDensity = Callable[..., Float[Array, ""]]


class MaximumLikelihood(Result, kind="maximum_likelihood"):
    """`std_error` is arranged like `params`; `covariance` follows their raveled leaves."""

    params: PyTree
    std_error: PyTree
    covariance: Float[Array, "d d"]
    log_likelihood: Float[Array, ""]
    aic: Float[Array, ""]
    bic: Float[Array, ""]
    n_iter: Int[Array, ""]
    residual: Float[Array, ""]

    trainable_fields = ("params",)

    _remedies = {
        Status.NOT_CONVERGED: "not converged. Start nearer, raise max_iter, or loosen tol.",
        Status.SINGULAR: (
            "the information is not positive definite, so this is a saddle point or the "
            "data do not determine every parameter. Start elsewhere, or drop parameters."
        ),
        Status.SEPARATED: (
            "the likelihood keeps rising ever more slowly, so it has no regular maximum. "
            "A parameter may be infinite: add a penalty to log_density."
        ),
        Status.NOT_FINITE: (
            "log_density or its derivatives are not finite. Start where every row has "
            "positive density, and keep positive parameters as logarithms."
        ),
    }


@in_standard_arithmetic
def maximum_likelihood(
    log_density: LogDensity,
    init: PyTree,
    data: PyTree,
    *,
    hyperparameters: Mapping[str, PyTree] | None = None,
    sample_weight: Any = None,
    covariance: str = "observed",
    optimizer: optax.GradientTransformation | None = None,
    tol: Any = None,
    max_iter: Any = None,
) -> MaximumLikelihood:
    """Maximise `Σ wᵢ·log_density(params, rowᵢ)`, starting from `init` (ESL 8.2.2).

    `init` is a pytree of at most 5,000 numbers. `data` is an array with a row for each
    observation, or a tuple or dict of such arrays. The solver is Newton-Raphson on the
    autodiff Hessian (100 steps at most), or an optax `optimizer` (10,000). `residual` is
    the distance left to go, in standard deviations of the estimate from a single row.
    `tol` bounds it: 1e-7 in float64, and in float32 1e-4, or 1e-3 with an optimiser.

    `hyperparameters` are passed by name, as in `log_density(params, row, alpha=alpha)`.
    They are traced, so new values compile nothing, where a new closure would.

    `covariance` is "observed", the inverse information (8.15), or "sandwich", which
    stays valid if the density is wrong. Everything is differentiable in the data, the
    weights, the hyperparameters and whatever `log_density` closes over.

    >>> def log_density(params, y):
    ...     sd = jnp.exp(params["log_sd"])
    ...     return jax.scipy.stats.norm.logpdf(y, params["mean"], sd)
    >>> fit = esl.maximum_likelihood(log_density, {"mean": 0.0, "log_sd": 0.0}, y)
    >>> print(jnp.allclose(fit.std_error["mean"], y.std() / 10, rtol=1e-3))
    True
    """
    if not callable(log_density):
        raise ValueError("log_density must be a function of (params, row).")
    optimizer = checked_optimizer(optimizer)
    rows, weight = _checked_data(data, sample_weight)
    start = _arrays("init", init, lambda name, leaf: cast(leaf, weight.dtype))
    count = sum(leaf.size for leaf in jax.tree.leaves(start))
    if not 0 < count <= _MOST_PARAMETERS:
        raise ValueError(
            f"init must hold 1 to {_MOST_PARAMETERS:,} numbers, not {count:,}."
        )
    _arrays("init", start, functools.partial(_require_finite, False))
    if max_iter is None:
        max_iter = 100 if optimizer is None else 10_000
    tol32 = 1e-4 if optimizer is None else 1e-3
    limits = stopping(tol, max_iter, weight.dtype, tol32=tol32, tol64=1e-7)
    sandwich = choice("covariance", covariance, ("observed", "sandwich")) == "sandwich"
    if not isinstance(hyperparameters, Mapping | None):
        raise ValueError('hyperparameters must be a dict, such as {"alpha": 1.0}.')
    given = dict(hyperparameters or {})
    given = _arrays("hyperparameters", given, lambda _, leaf: cast(leaf, weight.dtype))
    log_density = eqx.Partial(log_density, **given)
    return report(_fit(log_density, start, rows, weight, limits, optimizer, sandwich))


def _arrays(name: str, tree: PyTree, change: Callable[[str, Any], Any]) -> PyTree:
    """`change(name, array)` at each leaf. A list of numbers is one array."""

    def at(path: Any, leaf: Any) -> Any:
        place = name + jax.tree_util.keystr(path)
        return change(place, as_numbers(place, leaf))

    return jax.tree.map_with_path(at, tree, is_leaf=_is_number_list)


def _is_number_list(node: Any) -> bool:
    return isinstance(node, list) and all(
        np.isscalar(x) or _is_number_list(x) for x in node
    )


def _require_finite(dead: Any, name: str, values: Any) -> None:
    if not is_traced(values):
        require(name, values, (np.isfinite(np.asarray(values)).T | dead).T, "finite")


def _checked_data(data: PyTree, sample_weight: Any) -> tuple[PyTree, Any]:
    """Floats in the working dtype, integers as they are, and a weight for each row."""
    rows = _arrays("data", data, lambda _, leaf: leaf)
    given = jax.tree.leaves_with_path(data, is_leaf=_is_number_list)
    named = {"data" + jax.tree_util.keystr(path): leaf for path, leaf in given}
    warn_if_misaligned(**named, sample_weight=sample_weight)
    leaves = jax.tree.leaves(rows)
    lengths = {leaf.shape[:1] for leaf in leaves}
    if len(lengths) != 1 or lengths & {(), (0,)}:
        shapes = [leaf.shape for leaf in leaves]
        raise ValueError(
            f"The arrays in data must share their rows, but have shapes {shapes}."
        )
    floats = [leaf for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.floating)]
    dtype = np.result_type(*map(working_dtype, floats or leaves))
    sample = unlabelled_sample(np.zeros(len(leaves[0]), dtype), sample_weight)
    sample.raise_if_bad()
    weight = sample.weight_or_ones
    live = weight != 0 if is_traced(weight) else np.asarray(weight) != 0
    if not is_traced(live):
        _arrays("data", rows, functools.partial(_require_finite, ~live))

    def widened(name: str, leaf: Any) -> Any:
        if is_whole(leaf):
            return leaf if leaf.dtype == bool else leaf.astype(jnp.result_type(int))
        warn_if_collapsed(name, leaf, dtype, live)
        return cast(leaf, dtype)

    return _arrays("data", rows, widened), weight


@eqx.filter_jit
def _fit(
    log_density: LogDensity,
    init: PyTree,
    data: PyTree,
    weight: Array,
    limits: tuple[Setting, Setting],
    optimizer: optax.GradientTransformation | None,
    sandwich: bool,
) -> MaximumLikelihood:
    init, data, weight, limits = varying_like(
        (init, data, weight, limits),
        lambda: log_density(init, jax.tree.map(lambda leaf: leaf[0], data)),
    )
    rows, weight, status = with_stand_ins(data, weight)
    start, unravel = ravel_pytree(lax.stop_gradient(init))
    (tol, valid), (max_iter, bounded) = (limit.cleaned(start.dtype) for limit in limits)
    usable = valid & bounded & jnp.isfinite(start).all()
    status, n = worst(status, flag(Status.BAD_INPUT, ~usable)), weight.sum()
    start = jnp.where(jnp.isfinite(start), start, 1)

    def row_loss(theta: Array, index: Array) -> Array:
        value = log_density(
            unravel(theta), jax.tree.map(lambda leaf: leaf[index], rows)
        )
        if jnp.shape(value) != ():
            raise ValueError(
                "log_density(params, row) must give one number for one row, but gave "
                f"shape {jnp.shape(value)}."
            )
        return -jnp.asarray(value, theta.dtype)

    with standard_arithmetic():
        # Tracing lays bare what log_density closes over, so that it too can be frozen.
        program = jax.make_jaxpr(row_loss)(start, jnp.zeros_like(weight[0], int))
        member = n_bytes(rows) // len(weight) + n_bytes(start)
        tile = max(tile_size(len(start) * member), _FEWEST_TILED_ROWS)

        def mean_loss(constants: list[Array], share: Array) -> MeanLoss:
            run = functools.partial(jax.core.eval_jaxpr, program.jaxpr, constants)
            return MeanLoss(lambda theta, index: run(theta, index)[0], share, tile)

        inputs = program.consts, divide(weight, n)
        loss, frozen = mean_loss(*inputs), mean_loss(*lax.stop_gradient(inputs))
        tol, max_iter = lax.stop_gradient((tol, max_iter))
        if optimizer is None:
            found = by_newton(frozen, start, tol, max_iter)
        else:
            found = by_optax(frozen, unravel(start), optimizer, tol, max_iter)
        return _inference(loss, frozen, found, n, status, unravel, sandwich)


def _inference(
    loss: MeanLoss,
    frozen: MeanLoss,
    found: Solution,
    n: Array,
    status: Array,
    unravel: Callable[[Array], PyTree],
    sandwich: bool,
) -> MaximumLikelihood:
    hessian, d = frozen.hessian(found.point), len(found.point)
    identity = jnp.eye(d, dtype=hessian.dtype)
    finite = all_finite((hessian, frozen.value(found.point) + found.residual))
    hessian = jnp.where(finite, hessian, identity)
    unit, factor = unit_diagonal(hessian)
    smallest = jnp.linalg.eigvalsh(unit)[0]
    regular = (factor > 0).all() & (smallest > 4 * rounding_level(unit))
    converged = found.status == Status.OK.value
    unbounded = regular & flattens_out(frozen, found.point, hessian)
    status = worst(
        status,
        flag(Status.NOT_FINITE, ~finite),
        found.status,
        flag(Status.SINGULAR, converged & ~regular),
        flag(Status.SEPARATED, converged & unbounded),
    )
    inverse = functools.partial(pseudo_solve, hessian, jnp.ones(d, bool))
    theta = implicit(found.point, loss.gradient, inverse)
    regular &= finite
    unit, factor = unit_diagonal(jnp.where(regular, loss.hessian(theta), identity))
    scaled = cholesky_inverse(unit)
    if sandwich:
        meat = loss.score_products(theta) * factor * factor[:, None]
        scaled = scaled @ meat @ scaled
    factor = divide(factor, safe_sqrt(n))
    errors = factor * safe_sqrt(diagonal_of(scaled)), scaled * factor * factor[:, None]
    std_error, covariance = fill(errors, ~regular, jnp.nan)
    result = MaximumLikelihood(
        status,
        params=unravel(theta),
        std_error=unravel(std_error),
        covariance=covariance,
        **criteria(-n * loss.value(theta), d, n),
        n_iter=found.n_iter,
        residual=found.residual,
    )
    return fill(result, status >= Status.TOO_FEW_ROWS, jnp.nan)
