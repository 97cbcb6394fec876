"""The penalties that maximise a restricted likelihood, by Newton's method (Wood, 2011).

With S the penalty and H the loss's Hessian at the penalised minimum θ, minus Laplace's
approximation to the restricted log likelihood is

    (loss(θ) + θᵀSθ/2) / dispersion + log|H + S|/2 − log|S|/2

S is diagonal, and is a sum of parts with a weight each. The search is in the logarithms of those
weights, followed by any other parameter of the loss. Slopes come from autodiff. Steps take the
curvature that there would be if H did not move with θ, which costs no pass over the rows, and
correct it by how the slope changed in the step before.
"""

import abc
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._contract.status import Status, flag, worst
from ..._numerics.branches import select
from ..._numerics.derivatives import implicit
from ..._numerics.floats import diagonal_of, divide, eps, finite, safe_sqrt
from ..._numerics.inverses import frozen_inverse_root
from ..._numerics.linalg import (
    rounding_level,
    symmetric_eigen,
    unit_diagonal,
)
from ..._numerics.serial_lapack import cholesky
from ..._numerics.sharding import varying_alike
from ..solution import Solution

Point = Float[Array, "z"]
Theta = Float[Array, "q"]

# At its bounds, a weight leaves its term this near to no freedom, or to all of it.
_BOUND = 1e-8
_LONGEST_STEP = 3
# A curvature below this power of the rounding, which is 3e-6 in float32, cannot be told from none.
# A change of slope must reach 3e-5 to say anything about the curvature.
_RESOLVED_CURVATURE, _RESOLVED_CHANGE = 0.8, 0.65
# Toward an infinite weight the criterion flattens as 1/weight. Newton's steps there exceed a half
# only if it has no minimum on the way, and then one goes straight to the bound.
_FLAT_SLOPE, _UNENDING_STEP = 0.02, 0.6
# A step may overshoot until the slope along it is this share of what it was, with the other sign.
_OVERSHOOT = 0.5
# A short step corrects the curvature, within these limits, where it moves this share of its most.
_GAINS, _LEADING_SHARE = (0.02, 4), 0.3


class PenalizedLoss(eqx.Module):
    """A mean loss of θ, to which Σ l2·θ²/2 is added. It has `extra` parameters of its own."""

    @abc.abstractmethod
    def solve(self, l2: Theta, extra: Array, start: Theta) -> Solution:
        """Find the minimum. Nothing may carry a gradient."""

    @abc.abstractmethod
    def at_minimum(self, l2: Theta, extra: Array, theta: Theta) -> Theta:
        """The minimum `theta`, with its derivatives."""

    @abc.abstractmethod
    def hessian(self, extra: Array, theta: Theta) -> Float[Array, "q q"]:
        """That of the loss alone."""

    @abc.abstractmethod
    def precision(self, l2: Theta, extra: Array, theta: Theta) -> Float[Array, ""]:
        """What turns the loss into minus a log likelihood, at the best dispersion."""

    @abc.abstractmethod
    def precision_df(self) -> Array | None:
        """The degrees of freedom behind the dispersion, if it is estimated."""

    def extra_slope(self, extra: Array, theta: Theta) -> Array:
        """The slope of minus the log likelihood in `extra`, which by default is empty."""
        return extra


def regular(matrix: Float[Array, "q q"]) -> tuple[Float[Array, "q q"], Theta]:
    """`unit_diagonal`, with enough added to it for a factorisation to survive rounding."""
    unit, factor = unit_diagonal(matrix)
    return unit + rounding_level(unit) / 4 * jnp.eye(
        len(unit), dtype=unit.dtype
    ), factor


class _Trial(NamedTuple):
    """`scale` is how large each slope could be, and so what it is measured against.

    `gain` is the true curvature in each coordinate over that in `curvature`, as last seen.
    """

    point: Point
    found: Solution
    slope: Point
    curvature: Float[Array, "z z"]
    scale: Point
    gain: Point

    def after(self, last: "_Trial") -> "_Trial":
        """With the gain that the step from `last` shows."""
        step = self.point - last.point
        expected = (self.curvature + last.curvature) @ step / 2
        gain = jnp.clip(finite(divide(self.slope - last.slope, expected)), *_GAINS)
        sizes = jnp.abs(step)
        shown = (sizes > _LEADING_SHARE * sizes.max()) & (sizes.max() < 1)
        shown &= jnp.abs(expected) > eps(step) ** _RESOLVED_CHANGE * self.scale
        return self._replace(
            gain=jnp.where(shown, gain, jnp.where(sizes < 1, last.gain, 1))
        )


class Bounds(NamedTuple):
    low: Point
    start: Point
    high: Point

    @classmethod
    def of(cls, parts: Float[Array, "q m"], curvature: Theta) -> "Bounds":
        """For weights on these `parts`, beside a Hessian with this diagonal."""
        counted = (parts > 0) & (curvature[:, None] > 0)
        # At these, each coefficient would be shrunk by about a half.
        logs = jnp.log(jnp.where(counted, divide(curvature[:, None], parts), 1))
        middle = divide(logs.sum(axis=0), counted.sum(axis=0).astype(logs.dtype))
        logs, reach = (
            jnp.where(counted, logs, middle),
            -jnp.log(_BOUND) * counted.any(axis=0),
        )
        return cls(logs.min(axis=0) - reach, middle, logs.max(axis=0) + reach)


class Restricted(NamedTuple):
    """S has the diagonal `parts @ exp(point)`, over the first entries of the point."""

    loss: PenalizedLoss
    parts: Float[Array, "q m"]
    bounds: Bounds

    def split(self, point: Point) -> tuple[Theta, Array]:
        """The diagonal of S, and the loss's own parameters."""
        count = self.parts.shape[1]
        return self.parts @ jnp.exp(point[:count]), point[count:]

    def _whitened(self, l2: Theta, hessian: Array) -> tuple[Array, Theta, Array, Theta]:
        """H where S is one or zero, the factor that makes it so, and H + S there, made `regular`.

        As a weight grows, nothing cancels in log|H + S| in these units.
        """
        penalized = l2 > 0
        root = lax.rsqrt(jnp.where(penalized, l2, 1))
        white = root[:, None] * hessian * root
        return white, root, *regular(white + jnp.diag(penalized.astype(l2.dtype)))

    def _slope(self, point: Point, found: Theta) -> tuple[Point, tuple[Array, Array]]:
        """Also gives H, and the precision."""

        def log_volume(point: Point) -> tuple[Array, tuple[Theta, Array]]:
            l2, extra = self.split(point)
            theta = self.loss.at_minimum(l2, extra, found)
            hessian = self.loss.hessian(extra, theta)
            _, _, unit, factor = self._whitened(l2, hessian)
            pivots = divide(diagonal_of(cholesky(unit)), factor)
            return jnp.log(jnp.where(factor > 0, pivots, 1)).sum(), (theta, hessian)

        slope, (theta, hessian) = jax.grad(log_volume, has_aux=True)(point)
        # θ is a minimum of the first term, which so has no slope through it.
        l2, extra = self.split(point)
        precision = self.loss.precision(l2, extra, theta)
        slope += precision * jax.grad(
            lambda point: self.split(point)[0] @ theta**2 / 2
        )(point)
        own = self.loss.extra_slope(extra, theta)
        return slope + jnp.pad(own, (self.parts.shape[1], 0)), (hessian, precision)

    def _trial(self, point: Point, start: Theta) -> _Trial:
        (l2, extra), count = self.split(point), self.parts.shape[1]
        found = self.loss.solve(l2, extra, start)
        slope, (hessian, precision) = self._slope(point, found.point)
        white, root, unit, factor = self._whitened(l2, hessian)
        inverse = factor[:, None] * frozen_inverse_root(unit)
        inverse, u = inverse @ inverse.T, found.point / root * jnp.sqrt(precision)

        # In the logarithm of each entry of S, and then by the share that each weight has in it.
        freedom = (inverse * white).sum(axis=1)
        first = (u**2 - freedom) / 2
        second = -(u[:, None] * u + inverse / 2) * inverse
        own = (
            u**2 / 2 - u**2 * diagonal_of(inverse) + diagonal_of(inverse) * freedom / 2
        )
        second = jnp.where(jnp.eye(len(u), dtype=bool), own - first, second)
        if (df := self.loss.precision_df()) is not None:
            second -= jnp.outer(u**2, u**2) / (2 * df)
        shares = divide(self.parts * jnp.exp(point[:count]), l2[:, None])
        curvature = shares.T @ second @ shares + jnp.diag(first @ shares)
        # Where a term is almost linear, the slope that comes from H moving with θ falls as
        # 1/weight, so its curvature is its negative. That can outweigh all the rest.
        through_hessian = slope[:count] - first @ shares
        curvature -= jnp.diag(through_hessian * jnp.maximum(1 - freedom @ shares, 0))
        scale = jnp.minimum(diagonal_of(white) @ shares, 1)
        if len(extra):
            of_extra = jax.jacfwd(self.loss.extra_slope)(extra, found.point)
            curvature = jax.scipy.linalg.block_diag(curvature, of_extra)
            scale = jnp.append(
                scale, jnp.abs(diagonal_of(of_extra)) + jnp.abs(slope[count:])
            )
        return _Trial(point, found, slope, curvature, scale, jnp.ones_like(scale))

    def _free(self, trial: _Trial) -> Bool[Array, "z"]:
        low, _, high = self.bounds
        rises, falls = trial.slope < 0, trial.slope >= 0
        held = ((trial.point >= high) & rises) | ((trial.point <= low) & falls)
        return ~held & (trial.scale > 0) & (low < high)

    def _residual(self, trial: _Trial) -> Float[Array, ""]:
        return jnp.abs(divide(trial.slope, trial.scale) * self._free(trial)).max()

    def _step(self, trial: _Trial) -> Point:
        """Where the criterion is not convex, the step takes the size of its curvature."""
        factor = divide(self._free(trial), safe_sqrt(trial.scale))
        root = factor * jnp.sqrt(trial.gain)
        values, V = symmetric_eigen(finite(root[:, None] * trial.curvature * root))
        along = (
            (factor * trial.slope)
            @ V
            / jnp.maximum(jnp.abs(values), eps(values) ** _RESOLVED_CURVATURE)
        )
        step = -factor * (V @ along)
        flat = (jnp.abs(trial.slope) < _FLAT_SLOPE) & (trial.slope * step < 0)
        unending = (
            flat
            & (step > _UNENDING_STEP)
            & (diagonal_of(trial.curvature) < _FLAT_SLOPE)
        )
        # Back from a bound, steps of one would take long to leave the flat stretch.
        step = jnp.where(flat & (step < -_UNENDING_STEP), -_LONGEST_STEP, step)
        step /= jnp.maximum(jnp.abs(step * ~unending).max() / _LONGEST_STEP, 1)
        low, _, high = self.bounds
        return (
            jnp.where(unending, high, jnp.clip(trial.point + step, low, high))
            - trial.point
        )

    def search(self, start: Theta, tol: Array, max_iter: Array) -> Solution:
        """Its point holds the log weights, θ, and which weights move with the data.

        The criterion's value is too coarse in float32 to judge a step by, so its slope does.
        Nothing may carry a gradient.
        """
        State = tuple[_Trial, Point, Array, Int[Array, ""]]
        low, first, high = self.bounds

        def advance(state: State) -> State:
            last, step, _, count = state
            near = (count > 0) & (self._residual(last) <= tol)
            point = jnp.clip(last.point + step, low, high)
            # A sum that was meant to reach a bound may round to just short of it.
            point = jnp.where(step == high - last.point, high, point)
            trial = self._trial(point, last.found.point).after(last)
            before, after = last.slope @ step, trial.slope @ step
            accepted = (count == 0) | (after <= -_OVERSHOOT * before)
            accepted |= self._residual(trial) <= tol
            shorter = step * jnp.clip(finite(divide(before, before - after)), 0.1, 0.7)
            # A slope that points back from the bound shows that the jump passed a minimum.
            passed = (step > _LONGEST_STEP) & (point == high) & (trial.slope > 0)
            accepted &= ~passed.any()
            shorter = jnp.where(passed.any(), jnp.where(passed, 1, step), shorter)
            following = jnp.where(accepted, self._step(trial), shorter)
            # On a flat criterion a small slope can be far from its root, so the step must be
            # short too, unless rounding has begun to turn it to and fro.
            length = jnp.abs(following).max()
            turning = near & (following @ step < 0) & (length >= jnp.abs(step).max())
            kept = select(accepted & ~turning, trial, last)
            arrived = near & (length <= tol) & (self._residual(kept) <= tol)
            return kept, following, turning | arrived, count + 1

        def unfinished(state: State) -> Array:
            last, _, settled, count = state
            failed = (last.found.status > Status.NOT_CONVERGED) | jnp.isnan(
                last.slope
            ).any()
            return ~settled & ~failed & (count < max_iter)

        zero, count = jnp.zeros_like(first), jnp.int32(0)
        found = Solution(start, count, zero.sum(), count)
        blank = _Trial(first, found, zero, jnp.diag(zero), zero, zero + 1)
        state = varying_alike(((blank, zero, count != 0, count), self, tol, max_iter))[
            0
        ]
        last, _, _, count = lax.while_loop(unfinished, advance, state)
        residual = self._residual(last)
        status = worst(
            last.found.status, flag(Status.NOT_CONVERGED, ~(residual <= tol))
        )
        least = eps(zero) ** _RESOLVED_CURVATURE * last.scale
        curved = diagonal_of(last.curvature) + last.slope > least
        moves = self._free(last) & curved & (status == 0)
        return Solution((last.point, last.found.point, moves), count, residual, status)

    def at_optimum(self, point: Point, theta: Theta, moves: Bool[Array, "z"]) -> Point:
        """`point`, with the derivatives of the root of the slope. A bound may move too."""
        found, theta = lax.stop_gradient((point, theta))
        held = jnp.where(self.bounds.low < self.bounds.high, found, self.bounds.low)

        def equations(point: Point) -> Point:
            # This is the slope in 1/weight. A term that is almost linear stops short of its
            # root, where the slope in the logarithm would halve the derivative.
            slope = self._slope(point, theta)[0] * jnp.exp(point - found)
            return jnp.where(moves, slope, point - held)

        return implicit(found, equations)
