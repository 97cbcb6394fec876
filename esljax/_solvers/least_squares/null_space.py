"""The combinations of collinear columns that change no fitted value.

Only the penalty decides the coefficients along them, and beside many rows it is far smaller than
the rounding of the data. So its condition, Nᵀ·diag(penalty)·b = 0, is imposed on its own.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..._numerics.floats import divide, eps
from ..._numerics.linalg import inverse_root
from ..._numerics.sharding import varying_alike


class NullSpace(NamedTuple):
    """The last columns of `vectors` span it, and the others are zero.

    Each vector leaves out the columns that would outweigh it in the penalty. An SVD would mix
    them in, and so hide a dependence among columns in large units behind those in small ones.
    """

    vectors: Float[Array, "p p"]
    root_penalty: Float[Array, "p"]

    @classmethod
    def of(
        cls,
        axes: Float[Array, "p p"],
        kept: Bool[Array, "p"],
        error: Float[Array, "p"],
        root_penalty: Float[Array, "p"],
    ) -> "NullSpace":
        """From the `axes` that are not `kept`. An entry below its row's `error` is zero."""
        error = jnp.minimum(error, eps(axes) ** 0.5)
        weight = jnp.maximum(root_penalty, jnp.finfo(axes.dtype).tiny ** 0.5)

        def eliminate(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            rest, vectors = state
            sizes = jnp.linalg.norm(rest, axis=1)
            involved = sizes > error
            pivot = jnp.argmax(involved * sizes * weight)
            along = rest[pivot] / sizes[pivot]
            vector = rest @ along
            rest -= jnp.outer(vector, along)
            return rest, vectors.at[:, k].set(vector * involved)

        start, _ = varying_alike(((axes * ~kept, jnp.zeros_like(axes)), weight))
        _, vectors = lax.fori_loop(kept.sum(), len(kept), eliminate, start)
        return cls(vectors, root_penalty)

    def constraints(self) -> Float[Array, "p p"]:
        """Unit rows that map the solution to zero. With no penalty, it is the shortest one."""
        weighted, sizes = _unit_columns(self.root_penalty[:, None] * self.vectors)
        normals, _ = _unit_columns(self.root_penalty[:, None] * weighted)
        return jnp.where(sizes > 0, normals, self.vectors).T

    def basis(self) -> Float[Array, "p p"]:
        """One that is orthonormal in the penalty, without the vectors that have none."""
        weighted, sizes = _unit_columns(self.root_penalty[:, None] * self.vectors)
        whitener = inverse_root(weighted.T @ weighted + jnp.diag(sizes == 0))
        return divide(self.vectors, sizes) @ whitener


def _unit_columns(matrix: Float[Array, "p k"]) -> tuple[Array, Float[Array, "k"]]:
    sizes = jnp.linalg.norm(matrix, axis=0)
    return divide(matrix, sizes), sizes
