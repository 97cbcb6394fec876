"""The spline's passes over the rows, in log n steps (Särkkä and García-Fernández, 2021).

A run of rows is summed up by a `Segment`, and two neighbours make one. Quadratic forms stay
in the factored shape of an `Evidence`, so precisions still suffer no cancellation.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._numerics.floats import divide
from ..._numerics.scans import doubling_scan
from .spline_evidence import Evidence


class Segment(NamedTuple):
    """What some rows say of the value and slope at their near end, and how the far end follows.

    Given (f, s) there, the far end's `value` and `slope` have means that are these rows times
    (f, s, 1). Its slope has variance `turn`, and moves its value by `-lever` times as much. The
    value has the further variance `shift`.
    """

    evidence: Evidence
    value: Float[Array, "3"]
    slope: Float[Array, "3"]
    turn: Array
    lever: Array
    shift: Array

    @classmethod
    def of_row(cls, gap: Array, w: Array, y: Array, freedom: Array) -> "Segment":
        """One row, and the gap before it."""
        zero, one = jnp.zeros_like(gap), jnp.ones_like(gap)
        evidence = Evidence(w, zero, zero, jnp.where(w > 0, y, 0), zero)
        value, slope = jnp.stack([one, -gap, zero]), jnp.stack([zero, one, zero])
        turn = freedom * gap
        return cls(evidence, value, slope, turn, gap / 2, turn * gap * gap / 12)

    def given(self, beyond: Evidence) -> "Segment":
        """With the evidence at its far end taken in: first that on the slope, then the rest."""
        evidence, value, slope, turn, lever, shift = self
        constant = jnp.array([0, 0, 1], value.dtype)
        kept = 1 / (1 + turn * beyond.precision)
        pull = kept * (beyond.score * constant - beyond.precision * slope)
        evidence = _plus(evidence, kept * beyond.precision, slope[0], slope[1], pull[2])
        value = value - lever * turn * pull
        slope, turn = kept * (slope + turn * beyond.score * constant), turn * kept

        w, lag, level = beyond.weight, beyond.lag, beyond.level * constant
        miss, arm, held = level - (value - lag * slope), lever + lag, 1 + w * shift
        bend = w * turn * arm
        total = held + bend * arm
        # Each mean is a weighted average, so that what little is left of the old one is exact.
        return Segment(
            _plus(evidence, w / total, -miss[0], -miss[1], w / total * miss[2]),
            (1 + bend * lag) / total * value
            + (bend * lever + w * shift) / total * (level + lag * slope),
            (held + bend * lever) / total * slope + bend / total * (value - level),
            turn * (held / total),
            (lever - w * shift * lag) / held,
            shift / held,
        )


def _plus(form: Evidence, weight: Array, f: Array, s: Array, score: Array) -> Evidence:
    """Add `weight·z² - 2·score·z`, where z is this combination of the value and the slope."""
    total = form.weight + weight * f * f
    old = jnp.where(total > 0, divide(form.weight, total), 1)
    across, surprise = s + f * form.lag, score - weight * f * form.level
    return Evidence(
        total,
        old * form.lag - divide(weight * f, total) * s,
        form.precision + old * weight * across * across,
        form.level + divide(f, total) * surprise,
        form.score + old * across * surprise,
    )


def _join(far: Segment, near: Segment) -> Segment:
    near = near.given(far.evidence)

    def through(row: Array) -> Array:
        return (row[0] * near.value + row[1] * near.slope).at[2].add(row[2])

    # A covariance has the shape of an `Evidence`, with the slope first.
    zero = jnp.zeros_like(far.turn)
    spread = Evidence(far.turn, far.lever, far.shift, zero, zero)
    slope, value = (row[1] - near.lever * row[0] for row in (far.slope, far.value))
    spread = _plus(spread, near.turn, slope, value, zero)
    spread = _plus(spread, near.shift, far.slope[0], far.value[0], zero)
    return Segment(near.evidence, through(far.value), through(far.slope), *spread[:3])


def evidence_before(
    crossed: Float[Array, "n"],
    w: Float[Array, "n"],
    y: Float[Array, "n"],
    freedom: Array,
) -> Evidence:
    """At each row, the evidence of those before it. `crossed` is the gap that leads to it."""
    rows = jax.vmap(Segment.of_row, (0, 0, 0, None))(crossed, w, y, freedom)
    so_far = doubling_scan(jax.vmap(_join), rows).evidence
    return Evidence(*(jnp.pad(a[:-1], (1, 0)) for a in so_far)).advance(
        crossed, freedom
    )
