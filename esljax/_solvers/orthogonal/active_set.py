"""An orthonormal basis for a changing set of columns. Nothing here is differentiated.

Gram-Schmidt adds a column, and a reflection drops one (Golub and Van Loan, 2013, 6.5).
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.branches import only_if
from ..._numerics.floats import divide
from .orthogonalize import MAX_SHRINKAGE, leading_inverse


class ActiveSet(NamedTuple):
    """The rows of Q = WAᵀ span the active columns, so WᵀW inverts their Gram matrix.

    Rows are in no order, and those not `occupied` are zero. `peak` is W's largest entry
    since it was last computed afresh, which sets the size of its rounding errors.
    """

    Q: Float[Array, "k m"]
    W: Float[Array, "k p"]
    occupied: Bool[Array, "k"]
    peak: Float[Array, ""]

    @classmethod
    def empty(cls, A: Float[Array, "m p"]) -> "ActiveSet":
        Q, W = (jnp.zeros_like(A, shape=(min(A.shape), size)) for size in A.shape)
        return cls(Q, W, Q[:, 0] != 0, Q[0, 0])

    def adding(
        self, A: Float[Array, "m p"], j: Int[Array, ""], noise: Float[Array, "p"]
    ) -> tuple["ActiveSet", Bool[Array, ""]]:
        """The set with column j, and whether that column is independent of the others."""
        q, coordinates = A[:, j], jnp.zeros_like(self.Q[:, 0])
        for _ in range(2):
            overlap = self.Q @ q
            q, coordinates = q - overlap @ self.Q, coordinates + overlap
        w, length = (-coordinates @ self.W).at[j].set(1), jnp.linalg.norm(q)

        def refined() -> Array:
            # Large rows of W cancel in w, and leave errors that a short q would amplify.
            better = w
            for _ in range(2):
                better = better - (self.Q @ (A @ better - q)) @ self.W
            return better

        w = only_if(self.peak > MAX_SHRINKAGE, refined, w)
        independent = (length > jnp.linalg.norm(noise * w)) & ~self.occupied.all()
        slot, w = self.occupied.argmin(), divide(w, length)

        def put(rows: Array, row: Array | bool) -> Array:
            return rows.at[slot].set(jnp.where(independent, row, rows[slot]))

        grown = ActiveSet(
            put(self.Q, divide(q, length)),
            put(self.W, w),
            put(self.occupied, True),
            jnp.maximum(self.peak, jnp.abs(w).max() * independent),
        )
        return grown, independent

    def dropping(
        self, A: Float[Array, "m p"], j: Int[Array, ""], remaining: Bool[Array, "p"]
    ) -> "ActiveSet":
        """Reflect the basis so that one row alone involves column j, and clear that row."""
        own = divide(self.W[:, j], jnp.linalg.norm(self.W[:, j]))
        slot = jnp.abs(own).argmax()
        mirror = own.at[slot].add(jnp.sign(own[slot]))

        def reflect(rows: Array) -> Array:
            change = jnp.outer(mirror / (1 + jnp.abs(own[slot])), mirror @ rows)
            return (rows - change).at[slot].set(0)

        W = reflect(self.W) * remaining
        occupied = self.occupied.at[slot].set(False)
        inaccurate = MAX_SHRINKAGE * jnp.abs(W).max() < self.peak
        updated = ActiveSet(reflect(self.Q), W, occupied, self.peak)
        return only_if(inaccurate, lambda: _afresh(A, remaining), updated)


def _afresh(A: Float[Array, "m p"], active: Bool[Array, "p"]) -> ActiveSet:
    columns = jnp.argsort(~active)[: min(A.shape)]
    occupied = active[columns]
    Q, R = jnp.linalg.qr(A[:, columns])
    W = jnp.zeros_like(A, shape=(len(columns), len(active)))
    W = W.at[:, columns].set(leading_inverse(R, occupied).T, unique_indices=True)
    return ActiveSet((Q * occupied).T, W, occupied, jnp.abs(W).max())
