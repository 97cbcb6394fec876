"""The algebra of a cubic smoothing spline that is found by two passes over sorted rows.

All that the rows on one side of a point, and the penalty there, say about the value f
and slope s at that point is a quadratic: an `Evidence`. One pass from each end gathers
it, and the spline anywhere minimises the sum of the two sides. Every precision is built
from sums, products and quotients of positive numbers, so nothing cancels where banded
normal equations would: in float32, at ties, or under a heavy penalty.

`freedom` is 1 / penalty throughout, so that zero gives the least squares line.
"""

from typing import Any, NamedTuple

from jaxtyping import Array

from ..._numerics.floats import divide


class Evidence(NamedTuple):
    """`weight·(f - lag·s - level)² + precision·s² - 2·score·s`, s pointing away from it."""

    weight: Array
    lag: Array
    precision: Array
    level: Array
    score: Array

    def observe(self, w: Array, y: Any) -> "Evidence":
        """Add a row at this point."""
        total = self.weight + w
        inverse = divide(1, total)
        lag, surprise = self.lag * (self.weight * inverse), y - self.level
        return Evidence(
            total,
            lag,
            self.precision + w * lag * self.lag,
            self.level + w * inverse * surprise,
            self.score + w * lag * surprise,
        )

    def advance(self, gap: Array, freedom: Array) -> "Evidence":
        """Move on by `gap`, across which the spline is the best cubic."""
        kept, carried = self.transfer(gap, freedom)
        arm = self.lag + gap / 2
        added_variance = freedom * gap * gap * gap / 12 + carried * arm
        return Evidence(
            self.weight / (1 + self.weight * added_variance),
            gap / 2 + arm * kept,
            self.precision * kept,
            self.level + carried * self.score,
            self.score * kept,
        )

    def transfer(self, gap: Array, freedom: Array) -> tuple[Array, Array]:
        """The share of `score` that crosses a gap, and how far a unit of it moves `level`."""
        kept = 1 / (1 + freedom * gap * self.precision)
        return kept, (self.lag + gap / 2) * (freedom * gap * kept)


class Noise(NamedTuple):
    """The covariance of `level` and `score`, when a row of weight w has variance 1 / w."""

    level: Array
    both: Array
    score: Array

    def observe(self, before: Evidence, w: Array) -> "Noise":
        inverse = divide(1, before.weight + w)
        old = before.weight * inverse
        lag = before.lag * old
        return Noise(
            old * old * self.level + w * inverse * inverse,
            old * (self.both - w * lag * self.level) + w * inverse * lag,
            self.of(-w * lag, 1) + w * lag * lag,
        )

    def advance(self, before: Evidence, gap: Array, freedom: Array) -> "Noise":
        kept, carried = before.transfer(gap, freedom)
        return Noise(
            self.of(1, carried),
            kept * (self.both + carried * self.score),
            kept * (kept * self.score),
        )

    def of(self, level: Any, score: Any) -> Array:
        """The variance of a combination of the two."""
        with_level = level * (level * self.level + 2 * score * self.both)
        return with_level + score * (score * self.score)


def join(left: Evidence, right: Evidence) -> Evidence:
    """Both sides together, with the slope pointing right."""
    weight = left.weight + right.weight
    on_left, on_right = divide(left.weight, weight), divide(right.weight, weight)
    span, rise = left.lag + right.lag, right.level - left.level
    leverage = left.weight * on_right * span
    return Evidence(
        weight,
        on_left * left.lag - on_right * right.lag,
        left.precision + right.precision + leverage * span,
        left.level + on_right * rise,
        left.score - right.score + leverage * rise,
    )


def value(whole: Evidence, beyond: Array) -> Array:
    """The spline at the point, or its tangent at a distance `beyond`."""
    return whole.level + (whole.lag + beyond) * divide(whole.score, whole.precision)


def misfit(others: Evidence, w: Array, y: Array) -> tuple[Array, Array, Array]:
    """A row's residual, its leverage, and one less that, from all the other rows."""
    own = w * (divide(others.precision, others.weight) + others.lag**2)
    total = others.precision + own
    residual = others.precision * (y - others.level) - others.lag * others.score
    inverse = divide(1, total)
    return residual * inverse, own * inverse, others.precision * inverse
