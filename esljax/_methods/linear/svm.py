"""The optimal separating hyperplane, with a hard or a soft margin (ESL 4.5.2, 12.2)."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._contract.arrays import warn_if_misaligned
from ..._contract.data import Data
from ..._contract.labels import NO_CLASS, as_labels, encode
from ..._contract.linear import Hyperplanes, warm_start
from ..._contract.run import run_optimized
from ..._contract.sample import classification_sample
from ..._contract.settings import bounded, stopping
from ..._contract.status import Status, flag, is_traced, worst
from ..._contract.table_calls import takes_formula
from ..._numerics.centering import centered, root_mean_square
from ..._numerics.floats import (
    divide,
    eps,
    in_standard_arithmetic,
    safe_sqrt,
)
from ..._numerics.linalg import RESOLVED
from ..._numerics.sums import long_dot
from ..._numerics.tiling import n_bytes, tile_size, tiled_vmap
from ..._objective.design import Design
from ..._solvers.constrained.hinge import Hinge, slopes_of
from ..._solvers.constrained.interior_point import Margin

# A row this far inside a hard margin is not there by rounding.
_OVERLAP = 0.01
# A score this many roundings from the margin is on it.
_ROUNDINGS = 30


class SVMModel(Hyperplanes, kind="svm"):
    """A support vector classifier. With K > 2, plane k parts class k from the rest.

    `objective` has one value for each plane. `residual` is the largest relative
    violation of the conditions for a minimum.
    """

    n_iter: Int[Array, ""]
    residual: Float[Array, ""]
    objective: Float[Array, "*K"]

    _remedies = {
        Status.NOT_CONVERGED: (
            "not converged. If n_iter reached max_iter, raise that. Otherwise the margin is "
            "too thin, or a column too large, for this precision: lower C, standardise the "
            "columns, or use float64."
        ),
    }

    @property
    def margin(self) -> Float[Array, "*K"]:
        """1/‖coef‖: the distance from each plane to either edge of its margin."""
        axis = self.center.ndim - 1
        largest = lax.stop_gradient(jnp.abs(self.coef).max(axis=axis, keepdims=True))
        length = jnp.linalg.norm(divide(self.coef, largest), axis=axis)
        return 1 / (largest.squeeze(axis) * length)

    @in_standard_arithmetic
    def support(self, X: Any, y: Any) -> Bool[Array, "m *K"]:
        """Whether each row is on the margin or violates it, as the support vectors do."""
        warn_if_misaligned(X=X, y=y)
        labels = as_labels(y)
        codes, _ = encode(labels, self.classes)
        scores, rounding = self._evaluate(SVMModel._planes, X)
        if codes.shape != scores.shape[:1]:
            raise ValueError(
                f"X has {len(scores)} rows, but y has shape {codes.shape}."
            )
        if not is_traced(codes) and (codes == NO_CLASS).any():
            raise ValueError(f"y holds labels that are not among {self.classes}.")
        own = jnp.asarray(codes)[:, None] == jnp.arange(len(self.present))
        own = own[:, 1] if scores.ndim == 1 else own
        support = jnp.where(own, scores, -scores) <= 1 + rounding
        return (support.T & (codes != NO_CLASS)).T

    def _planes(self, X: Float[Array, "m p"]) -> tuple[Array, Array]:
        """Each plane's own score, and how far the solver or rounding may have moved it."""
        size = 1 + jnp.abs(self.level) + jnp.abs(X - self.center) @ jnp.abs(self.coef)
        return self._scores(X), size * (RESOLVED * self.residual + _ROUNDINGS * eps(X))


@takes_formula
def svm(
    X: Any,
    y: Any,
    *,
    C: Any = 1.0,
    sample_weight: Any = None,
    classes: Any = None,
    n_classes: int | None = None,
    init: Any = None,
    tol: Any = None,
    max_iter: Any = 200,
) -> SVMModel:
    """Minimise `‖coef‖²/2 + C·Σ max(0, 1 − y·(x @ coef + intercept))`, y = ±1 (ESL 12.2).

    `X` is (n, p), and the intercept is not penalised. `C=inf` is the hard margin of ESL
    4.5.2, and gives `Status.NOT_SEPARABLE` if the classes overlap. Two classes give `coef`
    (p,), positive toward `classes[1]`; more give (p, K), each class against the rest.
    `model.support(X, y)` marks the support vectors.

    The solver is an interior point method. `tol` bounds `residual`; it defaults to 1e-4
    in float32 and 1e-9 in float64. The fit is differentiable in `X`, the weights and `C`,
    with the support vectors held fixed.

    >>> model = esl.svm(jnp.array([0.0, 1, 4, 6]), [0, 0, 1, 1], C=jnp.inf)
    >>> print(f"{model.margin:.2f} {-model.intercept / model.coef[0]:.2f}")
    1.50 2.50
    """
    sample = classification_sample(X, y, sample_weight, classes, n_classes)
    return run_optimized(
        fit_svm,
        sample,
        bounded("C", C, low=0, open_below=True, allow_inf=True),
        *stopping(tol, max_iter, sample.dtype, tol32=1e-4, tol64=1e-9),
        warm_start(init, sample),
    )


def fit_svm(data: Data, C: Array, tol: Array, max_iter: Array, init: Any) -> SVMModel:
    hard, live = jnp.isinf(C), data.live
    C = jnp.where(hard, 1, C)
    design = _design(data)
    rows = design.Z_and_ones
    # A hard margin asks only whether a row exists.
    equal = divide(live, live.sum(dtype=rows.dtype))
    cost = jnp.where(hard, equal, data.share)
    penalty = _penalty(design.scale, jnp.where(hard, 0, divide(1 / C, data.n)), live)

    present, signs, fitted = one_against_rest(data)

    def fit_plane(plane: tuple[Array, Array, Array]) -> Margin:
        sign, used, start = plane
        problem = Hinge(sign[:, None] * rows, cost, penalty)
        found = problem.minimum(start, tol, max_iter * used)
        theta = found.theta.at[-1].set(_intercept(found, rows, sign, live))
        return found._replace(
            theta=jnp.where(used, theta, 0), residual=jnp.where(used, found.residual, 0)
        )

    starts = jnp.zeros_like(signs, shape=(len(signs), rows.shape[1]))
    starts = starts if init is None else design.pack(init).T
    found = tiled_vmap(fit_plane, (signs, fitted, starts), tile_size(n_bytes(rows)))
    shortfall = 1 - signs * (found.theta @ rows.T)
    converged = (found.residual <= tol)[:, None]
    # On the margin a shortfall is rounding error, which a large C would magnify.
    violating = fitted[:, None] & live & (found.inside | ~converged)
    shortfall = jnp.where(violating, shortfall, 0)
    objective = ((found.theta[:, :-1] / design.scale) ** 2).sum(axis=1) / 2
    slack = long_dot(jnp.maximum(shortfall, 0), data.weight)
    objective += jnp.where(hard, 0, C * slack)
    return SVMModel(
        worst(
            flag(Status.NOT_CONVERGED, ~converged),
            flag(Status.NOT_SEPARABLE, hard & converged & (shortfall > _OVERLAP)),
            flag(Status.ONE_CLASS, ~fitted.any()),
        ),
        *design.unpack(found.theta.T),
        fit_intercept=True,
        present=present,
        n_iter=found.n_iter.max(),
        residual=found.residual.max(),
        objective=objective[0] if len(present) == 2 else objective,
    )


def one_against_rest(
    data: Data,
) -> tuple[Bool[Array, "K"], Array, Bool[Array, "planes"]]:
    """The classes present, each plane's sign for every row, and the planes that can be fitted."""
    present = data.counts > 0
    signs, fitted = 2 * data.indicators.T - 1, present & (present.sum() >= 2)
    return (
        (present, signs[1:], fitted[1:])
        if len(present) == 2
        else (present, signs, fitted)
    )


def _design(data: Data) -> Design:
    """Scaled columns. Those of a wide design share one unit, so that they can be rotated.

    That is the least of the n largest spreads, since n columns can separate any rows.
    """
    columns = centered(data.given_X, data.share)
    spread = root_mean_square(*lax.stop_gradient((columns.values, data.share)))
    n, p = data.given_X.shape
    shared = spread.max()
    if p > n:
        largest = lax.top_k(spread, n)[0]
        shared = jnp.where(largest > 0, largest, shared).min()
    shared = jnp.where(shared > 0, shared, 1)
    return Design(columns, jnp.where((spread > 0) & (p <= n), spread, shared))


def _penalty(scale: Array, strength: Array, live: Array) -> Float[Array, "q"]:
    """strength/scale² for each column, and zero for the intercept.

    It is kept above the level at which a margin as thin as √eps of a column is still
    worth more than any slack. Below that the solution is the hard-margin one.
    """
    root = safe_sqrt(strength)
    n = live.sum(dtype=scale.dtype)
    least = scale.min() * jnp.sqrt(divide(eps(scale) / 100, n))
    root = jnp.maximum(root, least) / scale
    limit = float(jnp.finfo(scale.dtype).max) ** 0.3
    return jnp.append(jnp.clip(root, 1 / limit, limit) ** 2, 0)


def _intercept(found: Margin, rows: Array, sign: Array, live: Array) -> Array:
    """With no row on the margin a range of intercepts is optimal; take its middle."""
    touching = sign - rows @ slopes_of(found.theta)
    below = (sign > 0) != found.inside
    lower, upper = live & below, live & ~below
    loose = ~found.on.any() & lower.any() & upper.any()
    low = touching[jnp.where(lower, touching, -jnp.inf).argmax()]
    high = touching[jnp.where(upper, touching, jnp.inf).argmin()]
    return jnp.where(loose, (low + high) / 2, found.theta[-1])
