"""The subset of each size with the least RSS, by branch and bound (ESL 3.3.1).

A node stands for the subsets that hold all its fixed columns and none of its dropped
ones. It sorts its free columns by how much their loss would cost, and tries each
leading set with any one more column. Child j then fixes the first j and drops the next.

Every node is factored afresh by QR, so errors do not build up down the tree, and a
node is no more than a role for each column. Nothing here is differentiated.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.branches import only_if
from ..._numerics.floats import divide, eps
from ..._numerics.tiling import on_cpu
from .orthogonalize import leading_inverse
from .stepwise import forward
from .unit_problem import ROUNDINGS

_FIXED, _FREE, _DROPPED = np.int8(0), np.int8(1), np.int8(2)
# A bound is used if its relative error is below the first, and is shrunk by the second.
_BOUND_ERROR, _BOUND_MARGIN = 1e-4, 0.999


class Search(NamedTuple):
    """Row k of `support` is the best subset of k + 1 columns, or of as many as are independent."""

    support: Bool[Array, "k p"]
    n_nodes: Int[Array, ""]
    finished: Bool[Array, ""]


class _Best(NamedTuple):
    rss: Float[Array, "k"]
    support: Bool[Array, "k p"]


class _State(NamedTuple):
    stack: Int[Array, "capacity p"]
    height: Int[Array, ""]
    best: _Best
    n_nodes: Int[Array, ""]


def search(
    A: Float[Array, "m p"],
    y: Float[Array, "m"],
    noise: Float[Array, "p"],
    max_size: int,
    max_nodes: Array,
) -> Search:
    """Search depth first, a batch of nodes at a time, until done or `max_nodes`."""
    p, sizes = A.shape[1], jnp.arange(1, max_size + 1)
    greedy = forward(A, y, noise, p)
    rank = greedy.used.sum(dtype=jnp.int32)
    # A penalty at the level of rounding keeps every factor invertible.
    ridge = ROUNDINGS / 4 * eps(A) * jnp.eye(p + 1, dtype=A.dtype)
    root = jnp.linalg.qr(jnp.vstack([jnp.column_stack([A, y]), ridge]), mode="r").T
    batch = min(8 if on_cpu() else 256, 2 ** (p // 3))

    def unfinished(state: _State) -> Array:
        return (state.height > 0) & (state.n_nodes < max_nodes)

    def advance(state: _State) -> _State:
        base = jnp.maximum(state.height - batch, 0)
        real = base + jnp.arange(batch) < state.height
        roles = lax.dynamic_slice_in_dim(state.stack, base, batch)
        tried, children, bounds = jax.vmap(
            lambda role: _expand(root, role, noise, rank < p, max_size)
        )(roles)
        best = _improved(state.best, tried, real)
        # Subsets that differ by less than rounding are equally good.
        target = best.rss * (1 - 4 * eps(A)) - (ROUNDINGS * eps(A)) ** 2
        wanted = (real[:, None] & (bounds < target).any(axis=-1)).ravel()
        children = children.reshape(-1, p)[jnp.argsort(~wanted)]
        return _State(
            lax.dynamic_update_slice_in_dim(state.stack, children, base, 0),
            base + wanted.sum(dtype=jnp.int32),
            best,
            state.n_nodes + real.sum(dtype=jnp.int32),
        )

    # The stack is sorted by depth, and holds one batch's children at each depth.
    stack = jnp.full_like(A, _FREE, np.int8, (batch * max_size * (p + 1), p))
    # From the rank on, any independent columns are best, so there is nothing to beat.
    first = _Best(
        jnp.where(sizes < rank, jnp.inf, 0).astype(A.dtype),
        jnp.argsort(greedy.order) < jnp.minimum(sizes, rank)[:, None],
    )
    zero = jnp.zeros_like(rank)
    last = lax.while_loop(unfinished, advance, _State(stack, zero + 1, first, zero))
    return Search(last.best.support, last.n_nodes, last.height == 0)


def _improved(best: _Best, tried: _Best, real: Bool[Array, "batch"]) -> _Best:
    rss = jnp.vstack([best.rss, jnp.where(real[:, None], tried.rss, jnp.inf)])
    support = jnp.concatenate([best.support[None], tried.support])
    winner = rss.argmin(axis=0)
    return _Best(rss.min(axis=0), support[winner, jnp.arange(len(winner))])


def _expand(
    root: Float[Array, "p+1 p+1"],
    role: Int[Array, "p"],
    noise: Float[Array, "p"],
    deficient: Bool[Array, ""],
    max_size: int,
) -> tuple[_Best, Int[Array, "k p"], Float[Array, "k k"]]:
    """A node's best subsets, its children, and for each a bound on the RSS by size."""
    place = jnp.arange(len(role))
    n_fixed, n_present = (role == _FIXED).sum(), (role != _DROPPED).sum()
    present, free = place < n_present, (place >= n_fixed) & (place < n_present)

    order = jnp.argsort(role)
    R, z = _factor(root, order)
    rss = z[-1] ** 2 + jnp.where(present, 0, z[:-1] ** 2).sum()
    cost, share = _drop_costs(leading_inverse(R, present, by_rows=True), z[:-1], free)
    by_cost = jnp.argsort(jnp.where(free, -cost, jnp.where(present, -jnp.inf, jnp.inf)))
    order, cost, share = order[by_cost], cost[by_cost], share[by_cost]

    tried_rss, extra = _extensions(
        *_factor(root, order), noise[order], deficient, max_size
    )
    position, j = jnp.argsort(order), place[:max_size, None]
    tried = _Best(tried_rss, (position < j) | (position == extra[:, None]))
    children = jnp.where(position < j, _FIXED, jnp.where(position == j, _DROPPED, role))

    # To reach a size, child j loses column j and at best the cheapest of the others.
    size, cheapness = place[:max_size] + 1, jnp.where(free, share, jnp.inf)
    tied_before = (cheapness == cheapness[:, None]) & (place < place[:, None])
    rank = ((cheapness < cheapness[:, None]) | tied_before).sum(axis=1)
    others = jnp.where(rank < n_present - 1 - size[:, None], share, 0).sum(axis=1)
    loss = jnp.maximum(cost[:max_size, None], share[:max_size, None] + others)
    untried = (j >= n_fixed) & (size >= j + 2) & (size < n_present)
    return tried, children, jnp.where(untried, rss + loss, jnp.inf)


def _factor(root: Array, order: Int[Array, "p"]) -> tuple[Array, Array]:
    """R of the columns in this order, and Qᵀy with the residual's length last."""
    R = jnp.linalg.qr(root[jnp.append(order, len(order))].T, mode="r")
    return R[:-1, :-1], R[:, -1]


def _drop_costs(
    W: Float[Array, "p p"], z: Float[Array, "p"], free: Bool[Array, "p"]
) -> tuple[Float[Array, "p"], Float[Array, "p"]]:
    """What losing each free column adds to the RSS: alone, and at least in any company.

    Losing a set costs tᵀM⁻¹t, where t² holds the lone costs and M the correlations of
    the coefficients. That is at least 2xᵀt − xᵀMx for any x. Taking xᵢ = θᵢtᵢ and
    θᵢθⱼ ≤ (θᵢ² + θⱼ²)/2 separates it into a sum of tᵢ⁴ / Σⱼ max(tᵢMᵢⱼtⱼ, 0).
    """
    lengths = jnp.where(free, jnp.linalg.norm(W, axis=1), 0)
    rows = divide(W, lengths[:, None])
    t = rows @ z
    overlap = jnp.maximum(t[:, None] * (rows @ rows.T) * t, 0).sum(axis=1)
    # A row of W is exact for some nearby matrix, but two rows only if W is moderate.
    accurate = eps(W) * jnp.abs(W).max() < _BOUND_ERROR
    return t**2, jnp.where(accurate, _BOUND_MARGIN * t**2 * divide(t**2, overlap), 0)


def _extensions(
    R: Float[Array, "p p"],
    z: Float[Array, "p+1"],
    noise: Float[Array, "p"],
    deficient: Bool[Array, ""],
    max_size: int,
) -> tuple[Float[Array, "k"], Int[Array, "k"]]:
    """For each j, the least RSS of the first j columns and one more, and that column."""
    outside, z = z[-1], z[:-1]
    after = jnp.triu(jnp.ones((max_size, len(R)), R.dtype))
    squares, products = after @ R**2, (after * z) @ R

    def independent() -> Array:
        # What a dependent column seems to explain is rounding error.
        W = leading_inverse(R, jnp.ones_like(z, bool))
        error = jnp.minimum(noise**2 @ W**2, 1)
        sound = (1 - after) @ (error == 1) == 0
        inherited = ((1 - after) * error) @ R**2
        return sound[:, None] & (squares > noise**2 + inherited)

    allowed = only_if(deficient, independent, after > 0) & (after > 0)
    slope = divide(products, squares)
    extra = jnp.where(allowed, slope * products, -1).argmax(axis=1)
    residual = after * (z - slope[jnp.arange(max_size), extra, None] * R.T[extra])
    rss = outside**2 + (residual**2).sum(axis=1)
    return jnp.where(allowed.any(axis=1), rss, jnp.inf), extra
