"""The support vector machine with a kernel (ESL 12.3)."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._contract.data import Data
from ..._contract.linear import class_scores
from ..._contract.model import Classifier
from ..._contract.programs import Plan
from ..._contract.sample import classification_sample
from ..._contract.settings import positive, stopping
from ..._contract.status import Status, flag, worst
from ..._contract.table_calls import takes_formula
from ..._numerics.floats import diagonal_of, divide, mask_rows, with_live_stand_in
from ..._numerics.jax_versions import times_column
from ..._numerics.sums import long_dot, symmetric_product
from ..._numerics.tiling import map_tiles, sum_tiles
from ..._objective.gram import with_ones
from ..._solvers.constrained.interior_point import InteriorPoint, Products
from ..._solvers.constrained.pairwise import DualHinge, score_rounding
from ..linear.svm import fit_svm, one_against_rest
from .kernel import Kernel
from .machine import KernelMachine, runner
from .nystrom import Features, checked_centers

# The defaults of `max_iter`, and of `tol` in each precision.
_PAIRWISE_LIMITS, _INTERIOR_LIMITS = (2_000_000, 1e-3, 1e-6), (200, 1e-3, 1e-9)
# The features of so many rows are held at once, or of so many for each centre.
_HELD_ROWS, _HELD_PER_CENTER = 4096, 4
# The interior point method need only show which rows are near the margin.
_ROUGH_TOL = 1e-4
# Scores that vary by less than this share of the margin crowd a whole class against it. They must
# then vary by this many roundings, or rounding picks the support vectors.
_FLAT_SCORES, _RESOLVED_ROUNDINGS = 0.05, 3e4


class KernelSVMModel(KernelMachine, Classifier):
    """A support vector classifier. With K > 2, score k parts class k from the rest.

    `objective` has one value for each score. `residual` is the largest violation of the
    conditions for a minimum.
    """

    present: Bool[Array, "K"]
    objective: Float[Array, "*t"]
    n_iter: Int[Array, ""]
    residual: Float[Array, ""]

    _remedies = {
        Status.NOT_CONVERGED: (
            "not converged. If n_iter reached max_iter, raise that or lower C. Otherwise the "
            "margin is too thin for this precision: lower C, or use float64."
        ),
        Status.SINGULAR: (
            "the scores hardly vary, as when a rare class is ignored, so rounding decides which "
            "rows are support vectors. Raise C, give that class more weight, or use float64."
        ),
    }

    def output(self, X: Float[Array, "m p"]) -> Float[Array, "m K"]:
        return class_scores(self._scores(X), self.present)


class ExactKernelSVM(KernelSVMModel, kind="kernel_svm"):
    """It keeps its training rows. The support vectors are those whose `dual` is not zero."""

    rows: Float[Array, "n p"]
    dual: Float[Array, "n *t"]

    _plan = Plan("m n", light=False)


class NystromKernelSVM(KernelSVMModel, kind="nystrom_kernel_svm"):
    """It keeps `n_centers` rows."""

    rows: Float[Array, "r p"]
    dual: Float[Array, "r *t"]


@takes_formula
def kernel_svm(
    X: Any,
    y: Any,
    *,
    C: Any = 1.0,
    bandwidth: Any = None,
    kernel: Any = "gaussian",
    degree: int = 3,
    n_centers: int | None = None,
    sample_weight: Any = None,
    classes: Any = None,
    n_classes: int | None = None,
    tol: Any = None,
    max_iter: Any = None,
) -> KernelSVMModel:
    """Minimise `‖f‖²/2 + C·Σ max(0, 1 − y·(f(x) + intercept))`, y = ±1 (ESL 12.3).

    f is a function that the kernel generates, and `kernel`, `bandwidth`, `degree` and `n_centers`
    are as in `kernel_ridge`. Two classes give one score, positive toward `classes[1]`. More give
    one for each class against the rest.

    The exact fit takes at most 20,000 rows, and moves two multipliers at each of up to two million
    steps. With `n_centers` it takes up to 200 steps of `svm`'s method. `tol` bounds `residual`,
    and defaults to 1e-3 in float32, and in float64 to 1e-6, or 1e-9 with `n_centers`. The fit is
    differentiable in `X`, the weights, `C` and `bandwidth`, with the support vectors held fixed.

    >>> inside = (X**2).sum(axis=1) < 2
    >>> print((esl.kernel_svm(X, inside, C=100.0).predict(X) == inside).all())
    True
    """
    sample = classification_sample(
        X, y, sample_weight, classes, n_classes
    ).with_every_level()
    count = checked_centers(n_centers, sample)
    steps, tol32, tol64 = _PAIRWISE_LIMITS if count is None else _INTERIOR_LIMITS
    max_iter = steps if max_iter is None else max_iter
    return runner(sample, count)(
        _fit,
        sample,
        Kernel.checked(sample, kernel, bandwidth, degree),
        positive("C", C),
        stopping(tol, max_iter, sample.dtype, tol32=tol32, tol64=tol64),
        count=count,
    )


Limits = tuple[Array, Array]


class _Score(NamedTuple):
    dual: Float[Array, "n"]
    intercept: Float[Array, ""]
    objective: Float[Array, ""]
    n_iter: Int[Array, ""]
    residual: Float[Array, ""]
    undecided: Bool[Array, ""]


def _fit(
    data: Data, kernel: Kernel, C: Array, limits: Limits, *, count: int | None
) -> KernelSVMModel:
    kernel, (present, signs, fitted) = kernel.placed(data), one_against_rest(data)
    rows = kernel.training_rows(data)
    model: Any
    if count is None:
        solve, model = functools.partial(_exactly, kernel(rows, rows)), ExactKernelSVM
    else:
        features = Features.of(kernel, data, count)
        solve = functools.partial(_approximately, features, rows)
        rows, model = features.centers, NystromKernelSVM

    def score(plane: tuple[Array, Array]) -> _Score:
        sign, used = plane
        found = solve(sign, data.weight * used, C, limits)
        return jax.tree.map(lambda leaf: jnp.where(used, leaf, 0), found)

    found = (
        score((signs[0], fitted[0]))
        if len(signs) == 1
        else lax.map(score, (signs, fitted))
    )
    return model(
        worst(
            flag(Status.NOT_CONVERGED, ~(found.residual <= limits[0])),
            flag(Status.SINGULAR, found.undecided.any()),
            flag(Status.ONE_CLASS, ~fitted.any()),
        ),
        kernel,
        found.intercept,
        present,
        found.objective,
        found.n_iter.max(),
        found.residual.max(),
        rows,
        found.dual.T,
    )


def _exactly(K: Array, signs: Array, weight: Array, C: Array, limits: Limits) -> _Score:
    problem = DualHinge(K, signs, C * weight)
    dual, intercept, residual, n_iter = problem.minimum(*limits)
    scores = times_column(K, dual)
    # At the minimum the dual's value is the objective, and no large C multiplies its rounding.
    objective = dual @ (signs - scores / 2)
    spread = jnp.ptp(with_live_stand_in(scores, weight))
    rounding = score_rounding(*lax.stop_gradient((dual, diagonal_of(K))))
    least = jnp.minimum(_RESOLVED_ROUNDINGS * rounding, _FLAT_SCORES)
    undecided = problem.places(dual)[0].any() & (spread > 0) & (spread < least)
    return _Score(dual, intercept, objective, n_iter, residual, undecided)


def _approximately(
    features: Features,
    rows: Array,
    signs: Array,
    weight: Array,
    C: Array,
    limits: Limits,
) -> _Score:
    """`svm` on the features of the rows near the margin, and on a summary of the others."""
    held = max(_HELD_ROWS, _HELD_PER_CENTER * len(features.centers))
    if len(rows) <= held:
        return _on_features(features, features(rows), signs, weight, C, limits)
    live, problem = weight > 0, _Tiled(features, rows, signs, weight)
    frozen, penalty, max_iter = lax.stop_gradient((problem, C, limits[1]))
    margins = frozen.rough_margins(penalty, max_iter)
    near = jnp.argsort(jnp.where(live, jnp.abs(margins - 1), jnp.inf))[:held]
    others = live.at[near].set(False)
    # Inside the margin the loss is linear, so the rows of a class there act as their mean.
    inside, sides = others & (margins < 1), jnp.array([-1, 1], signs.dtype)
    members = jnp.where(inside[:, None] & (signs[:, None] == sides), weight[:, None], 0)
    totals = members.sum(axis=0)
    means = divide(problem.sums(members).T, totals[:, None])
    found = _on_features(
        features,
        jnp.vstack([features(rows[near]), means]),
        jnp.append(signs[near], sides),
        jnp.append(weight[near], totals),
        C,
        limits,
    )
    shortfall = 1 - frozen.margins(*lax.stop_gradient((found.dual, found.intercept)))
    misplaced = mask_rows(others, jnp.where(inside, -shortfall, shortfall)).max()
    return found._replace(residual=jnp.maximum(found.residual, misplaced))


def _on_features(
    features: Features, F: Array, signs: Array, weight: Array, C: Array, limits: Limits
) -> _Score:
    data = Data(F, (signs > 0).astype(jnp.int32), weight, n_classes=2)
    plane = fit_svm(data, C, *limits, None)
    dual = features.whitening @ plane.coef
    fields = plane.intercept, plane.objective, plane.n_iter, plane.residual
    return _Score(dual, *fields, undecided=jnp.zeros_like(plane.residual, bool))


class _Tiled(NamedTuple):
    """Rows whose features are formed anew for each product."""

    features: Features
    rows: Float[Array, "n p"]
    signs: Float[Array, "n"]
    weight: Float[Array, "n"]

    def _kernel(self, tile: Array) -> Array:
        return self.features.kernel(tile, self.features.centers)

    def margins(self, dual: Float[Array, "r"], intercept: Array) -> Float[Array, "n"]:
        def on_tile(tile: Array) -> Array:
            return times_column(self._kernel(tile), dual)

        return self.signs * (
            map_tiles(on_tile, self.rows, self.features.tile) + intercept
        )

    def sums(self, weights: Float[Array, "n k"]) -> Float[Array, "r k"]:
        def on_tile(tile: tuple[Array, Array]) -> Array:
            return tile[1].T @ self._kernel(tile[0])

        totals = sum_tiles(on_tile, (self.rows, weights), self.features.tile)
        return (totals @ self.features.whitening).T

    def rough_margins(self, C: Array, max_iter: Array) -> Float[Array, "n"]:
        features, n = self.features, self.weight.sum()

        def times(theta: Array) -> Array:
            return self.margins(features.whitening @ theta[:-1], theta[-1])

        def sums(values: Array) -> Array:
            # Two copies, as in `row_times`: some versions of JAX are slow on one row.
            pair = jnp.stack([values * self.signs] * 2, axis=1)
            return jnp.append(
                self.sums(pair).mean(axis=1), long_dot(values, self.signs)
            )

        def gram(weight: Array) -> Array:
            def on_tile(tile: tuple[Array, Array]) -> Array:
                return symmetric_product(with_ones(features(tile[0])), tile[1])

            return sum_tiles(on_tile, (self.rows, weight), features.tile)

        penalty = jnp.append(jnp.full_like(features.whitening[0], divide(1 / C, n)), 0)
        problem = InteriorPoint(
            Products(times, sums, gram), divide(self.weight, n), penalty
        )
        tol = jnp.asarray(_ROUGH_TOL, penalty.dtype)
        return times(problem.solve(jnp.zeros_like(penalty), tol, max_iter).theta)
