"""The two passes of a smoothing spline: row by row on a CPU, and by doubling on a GPU."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from ..._numerics.jax_versions import LONG_STEPS_ARE_FUSED, LONGEST_FUSED_LOOP
from ..._numerics.scans import affine_scan
from ..._numerics.tiling import on_cpu
from .spline_evidence import Evidence, Noise
from .spline_segments import evidence_before

T = TypeVar("T")
Step = Callable[[Any, Any], tuple[Any, T]]


def _from_both_ends(
    step: Step[T],
    start: Any,
    by_doubling: Callable[..., T],
    gaps: Array,
    *rows: Array,
    block: int = LONGEST_FUSED_LOOP,
) -> tuple[T, T]:
    """A pass over `(gap crossed, *row)` from the left, and one from the right."""
    left = jnp.pad(gaps, (1, 0)), *rows
    right = jnp.pad(gaps[::-1], (1, 0)), *(values[::-1] for values in rows)

    def both_steps(states: Any, pair: Any) -> tuple[Any, Any]:
        following, outputs = zip(*map(step, states, pair), strict=True)
        return following, outputs

    if on_cpu() and LONG_STEPS_ARE_FUSED:
        # Each pass then works while the other waits for a quotient.
        first, second = _row_by_row(block, both_steps, (start, start), (left, right))
    else:
        both = jax.tree.map(lambda *pair: jnp.stack(pair), left, right)
        # A loop over scalars compiles to one kernel, nine times as fast as one over pairs.
        out = (
            lax.map(functools.partial(_row_by_row, block, step, start), both)
            if on_cpu()
            else jax.vmap(by_doubling)(*both)
        )
        first, second = (jax.tree.map(operator.itemgetter(i), out) for i in range(2))
    return first, jax.tree.map(lambda a: a[::-1], second)


def _row_by_row(block: int, step: Step[T], start: Any, rows: PyTree) -> T:
    scan = functools.partial(lax.scan, jax.checkpoint(step, prevent_cse=False))
    n = len(jax.tree.leaves(rows)[0])
    count = math.ceil(n / block)
    if count == 1:
        return scan(start, rows)[1]
    blocks = jax.tree.map(
        lambda a: jnp.pad(a, (0, -n % count)).reshape(count, -1), rows
    )
    return jax.tree.map(lambda a: a.ravel()[:n], lax.scan(scan, start, blocks)[1])


def sweep(
    gaps: Float[Array, "n-1"],
    w: Float[Array, "n"],
    y: Float[Array, "n"],
    freedom: Array,
    block: int = LONGEST_FUSED_LOOP,
) -> tuple[Evidence, Evidence]:
    """At each row, the evidence of the rows before it, and of those after it.

    On a CPU, one loop takes at most `block` rows.
    """

    def step(evidence: Evidence, row: tuple[Array, ...]) -> tuple[Evidence, Evidence]:
        arrived = evidence.advance(row[0], freedom)
        return arrived.observe(*row[1:]), arrived

    nothing = Evidence(*[jnp.zeros_like(y[0])] * 5)
    by_doubling = functools.partial(evidence_before, freedom=freedom)
    return _from_both_ends(step, nothing, by_doubling, gaps, w, y, block=block)


def sweep_noise(
    gaps: Float[Array, "n-1"], w: Float[Array, "n"], freedom: Array
) -> tuple[Noise, Noise]:
    """At each row, the noise in the evidence from each side, that row included."""

    def step(
        state: tuple[Evidence, Noise], row: tuple[Array, Array]
    ) -> tuple[Any, Noise]:
        (evidence, noise), (gap, weight) = state, row
        arrived = evidence.advance(gap, freedom)
        noise = noise.advance(evidence, gap, freedom).observe(arrived, weight)
        return (arrived.observe(weight, 0), noise), noise

    def by_doubling(crossed: Array, w: Array) -> Noise:
        def noise_step(noise: Array, evidence: Evidence, *row: Array) -> Array:
            return jnp.stack(step((evidence, Noise(*noise)), row)[1])  # type: ignore[arg-type]

        arrived = evidence_before(crossed, w, jnp.zeros_like(w), freedom)
        last = Evidence(*(jnp.pad(a[:-1], (1, 0)) for a in arrived.observe(w, 0)))
        return Noise(*affine_scan(noise_step, 3, last, crossed, w).T)

    zero = jnp.zeros_like(w[0])
    nothing = Evidence(*[zero] * 5), Noise(*[zero] * 3)
    return _from_both_ends(step, nothing, by_doubling, gaps, w)
