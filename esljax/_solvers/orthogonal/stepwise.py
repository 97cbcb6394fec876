"""Greedy orders of the columns, by the change in RSS (ESL 3.3.2). They have no gradient."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.branches import only_if
from ..._numerics.floats import divide, eps
from .orthogonalize import MAX_SHRINKAGE, Factors, leading_inverse, orthogonalize

# However coarse the rounding, gains further apart than this share are no tie.
_WIDEST_TIE = 0.01


def forward(
    A: Float[Array, "m p"], y: Float[Array, "m"], noise: Float[Array, "p"], steps: int
) -> Factors:
    """At each step, take the column that lowers the RSS most, or the first of a tie."""

    def gain(left: Array, lengths: Array, residual: Array) -> Array:
        gains = divide(jnp.abs(residual @ left), lengths)
        # The last two indicators of a factor tie exactly, and rounding must not choose.
        rounding = 4 * eps(A) * (1 + divide(jnp.linalg.norm(residual), lengths))
        slack = jnp.minimum(rounding, _WIDEST_TIE * gains)
        return jnp.where(gains + slack >= gains.max(), gains.max(), gains)

    return orthogonalize(A, y, noise, steps, gain)


def backward(
    A: Float[Array, "m p"], y: Float[Array, "m"], noise: Float[Array, "p"]
) -> Int[Array, "p"]:
    """The columns from the last dropped to the first. Dependent ones are dropped first.

    With WWᵀ = (AᵀA)⁻¹ and b = Wz, dropping column j adds bⱼ²/‖Wⱼ‖² to the RSS and
    projects row j out of W.
    """
    p = A.shape[1]
    full = forward(A, y, noise, p)
    A = A[:, full.order]
    State = tuple[Array, Array, Array, Array]

    def drop(state: State, _: None) -> tuple[State, Array]:
        W, z, fresh_lengths, present = state
        kept = present & full.used
        lengths = jnp.linalg.norm(W, axis=1)
        inaccurate = (kept & (MAX_SHRINKAGE * lengths < fresh_lengths)).any()
        W, z, fresh_lengths = only_if(
            inaccurate, lambda: _inverse_factor(A, y, kept), (W, z, fresh_lengths)
        )
        lengths = jnp.linalg.norm(W, axis=1)
        cost = jnp.where(kept, divide(jnp.abs(W @ z), lengths), -1)
        j = p - 1 - jnp.argmin(jnp.where(present, cost, jnp.inf)[::-1])
        u = divide(W[j], lengths[j])
        W, z = W - jnp.outer(W @ u, u), z - u * (u @ z)
        return (W, z, fresh_lengths, present.at[j].set(False)), j

    # An infinite length makes the first step factor afresh.
    start = full.W, full.z, jnp.full_like(full.z, jnp.inf), jnp.ones_like(full.used)
    return full.order[lax.scan(drop, start, length=p)[1][::-1]]


def _inverse_factor(
    A: Float[Array, "m p"], y: Float[Array, "m"], kept: Bool[Array, "p"]
) -> tuple[Array, Array, Array]:
    """W, z and the lengths of W's rows, afresh."""
    p, order = len(kept), jnp.argsort(~kept)
    R = jnp.linalg.qr(jnp.column_stack([A[:, order], y]), mode="r")[:p]
    W = leading_inverse(R[:, :p], kept[order], by_rows=True)[jnp.argsort(order)]
    return W, R[:, p] * kept[order], jnp.linalg.norm(W, axis=1)
