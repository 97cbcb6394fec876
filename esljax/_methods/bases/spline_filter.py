"""The two passes of a smoothing spline: row by row on a CPU, and by doubling on a GPU."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..._numerics.scans import affine_scan
from ..._numerics.tiling import on_cpu
from .spline_evidence import Evidence, Noise
from .spline_segments import evidence_before

T = TypeVar("T")


def _from_both_ends(
    one_pass: Callable[..., T], gaps: Array, *rows: Array
) -> tuple[T, T]:
    """`one_pass(gaps crossed, *rows)` from the left, then from the right."""
    crossed = jnp.pad(jnp.stack([gaps, gaps[::-1]]), ((0, 0), (1, 0)))
    both = crossed, *(jnp.stack([values, values[::-1]]) for values in rows)
    # A loop over scalars compiles to one kernel, nine times as fast as one over pairs.
    out = (
        lax.map(lambda one: one_pass(*one), both)
        if on_cpu()
        else jax.vmap(one_pass)(*both)
    )
    return jax.tree.map(lambda a: a[0], out), jax.tree.map(lambda a: a[1, ::-1], out)


def _row_by_row(
    step: Callable[[Any, Any], tuple[Any, T]], start: Any
) -> Callable[..., T]:
    step = jax.checkpoint(step, prevent_cse=False)
    return lambda *rows: lax.scan(step, start, rows)[1]


def sweep(
    gaps: Float[Array, "n-1"],
    w: Float[Array, "n"],
    y: Float[Array, "n"],
    freedom: Array,
) -> tuple[Evidence, Evidence]:
    """At each row, the evidence of the rows before it, and of those after it."""

    def step(evidence: Evidence, row: tuple[Array, ...]) -> tuple[Evidence, Evidence]:
        arrived = evidence.advance(row[0], freedom)
        return arrived.observe(*row[1:]), arrived

    nothing = Evidence(*[jnp.zeros_like(y[0])] * 5)
    by_doubling = functools.partial(evidence_before, freedom=freedom)
    one_pass = _row_by_row(step, nothing) if on_cpu() else by_doubling
    return _from_both_ends(one_pass, gaps, w, y)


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
    one_pass = _row_by_row(step, nothing) if on_cpu() else by_doubling
    return _from_both_ends(one_pass, gaps, w)
