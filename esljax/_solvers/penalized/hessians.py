"""Hessians of the smooth part of an objective: held whole, or only applied."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.branches import batch_max, only_if
from ..._numerics.floats import diagonal_of, divide, eps, safe_sqrt
from ..._numerics.jax_versions import row_times, times_column
from ..._numerics.linalg import (
    RESOLVED,
    conjugate_gradient,
    damped_cholesky,
    pseudo_solve,
    unit_diagonal,
)
from ..._numerics.tiling import n_bytes
from ..._objective.groups import Groups

# Up to this many columns, a Gram matrix is cheap whatever the number of rows.
_FEW_COLUMNS = 32
# The most columns in a working set, whose Gram matrix is formed.
_MAX_CAPACITY = 2048
# Below these sizes, a smaller working set saves less than it costs to compile.
_DENSE_BLOCKS_FROM, _WIDE_BLOCKS_FROM = 384, 96
# A matrix this small stays in the cache, so a rough copy of it would save nothing.
_CACHED_BYTES = 2**19
# Conjugate gradients may take many more steps for a derivative than for a Newton step.
_STEP_LIMIT, _SOLVE_LIMIT = 1000, 20_000
# Along a direction held by fewer roundings than this, a solve has under three digits.
_FAINT_RIDGE = 2000


def is_tall(X: Float[Array, "n p"]) -> bool:
    """Whether the Gram matrix is formed."""
    return X.shape[1] <= max(len(X), _FEW_COLUMNS)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dense:
    """`gram + diag(ridge)`, small enough to factor.

    `rough` is `gram` in single precision, if there is such a copy.
    """

    gram: Float[Array, "d d"]
    squares: Float[Array, "d"]
    ridge: Float[Array, "d"]
    rough: Float[Array, "d d"] | None = None

    @classmethod
    def of(cls, gram: Float[Array, "d d"]) -> "Dense":
        squares = diagonal_of(gram)
        return cls(gram, squares, jnp.zeros_like(squares))

    @property
    def matrix(self) -> Float[Array, "d d"]:
        on_diagonal = jnp.eye(len(self.gram), dtype=bool)
        return jnp.where(on_diagonal, self.diagonal, self.gram)

    @property
    def diagonal(self) -> Float[Array, "d"]:
        return self.squares + self.ridge

    def times(self, vector: Float[Array, "d"]) -> Float[Array, "d"]:
        return row_times(vector, self.gram) + self.ridge * vector

    def roughly_times(self, vector: Float[Array, "d"]) -> Float[Array, "d"]:
        """`times`, to single precision: enough for a small change to a gradient."""
        if self.rough is None:
            return self.times(vector)
        product = row_times(vector.astype(self.rough.dtype), self.rough)
        return product + self.ridge * vector

    @property
    def capacities(self) -> tuple[int, ...]:
        """Block sizes to compile for, if a block would save enough."""
        return (len(self.gram) // 6,) if len(self.gram) >= _DENSE_BLOCKS_FROM else ()

    def block(self, index: Int[Array, "m"]) -> "Dense":
        return Dense(self.gram[index][:, index], self.squares[index], self.ridge[index])

    def gradient(
        self, index: Int[Array, "m"], b: Array, linear: Array, _l1: Array
    ) -> Array:
        """`times(b) − linear`, for a `b` that is zero outside `index`."""
        return row_times(b[index], self.gram[index]) + self.ridge * b - linear

    def whole(self) -> "Dense":
        return self

    def with_rough_copy(self) -> "Dense":
        """Halve the bytes that a product reads. The diagonal must be near one, or zero."""
        if n_bytes(self.gram) < _CACHED_BYTES:
            return self
        return dataclasses.replace(self, rough=self.gram.astype(jnp.float32))

    def plus_diagonal(self, extra: Float[Array, "d"]) -> "Dense":
        return dataclasses.replace(self, ridge=self.ridge + extra)

    def step(self, keep: Array | bool, rhs: Array, accuracy: Array | float) -> Array:
        """A Newton step. Along a flat direction it is long, and the caller cuts it."""
        unit, factor = unit_diagonal(self.matrix, keep)
        return factor * cho_solve((damped_cholesky(unit), True), factor * rhs)

    def solve(self, keep: Bool[Array, "d"], rhs: Array) -> Array:
        """The solution to working precision, as derivatives need it."""
        return pseudo_solve(self.matrix, keep, rhs)


@dataclasses.dataclass(frozen=True)
class Operator:
    """A Hessian known through its products and its diagonal."""

    times: Callable[[Array], Array]
    diagonal: Float[Array, "d"]

    def step(
        self, keep: Bool[Array, "d"], rhs: Array, accuracy: Array | float
    ) -> Array:
        return self._iterate(keep, rhs, accuracy, min(2 * len(rhs), _STEP_LIMIT))[0]

    def solve(self, keep: Bool[Array, "d"], rhs: Array) -> Array:
        """NaN if conjugate gradients fail, since a derivative has no status to set."""
        x, left = self._iterate(
            keep, rhs, RESOLVED * eps(rhs), min(20 * len(rhs), _SOLVE_LIMIT)
        )
        return jnp.where(left < RESOLVED * eps(rhs) ** 0.5, x, jnp.nan)

    def _iterate(
        self, keep: Array, rhs: Array, accuracy: Array | float, limit: int
    ) -> tuple[Array, Array]:
        preconditioner = jnp.where(keep, divide(1, self.diagonal), 0)
        return conjugate_gradient(self.times, preconditioner, rhs, accuracy, limit)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Columns:
    """AᵀA + diag(ridge) for a wide A, of which only small blocks are ever formed.

    A is held transposed, so that a column is contiguous. `rough` is as for `Dense`.
    """

    columns: Float[Array, "d n"]
    squares: Float[Array, "d"]
    ridge: Float[Array, "d"]
    rough: Float[Array, "d n"] | None = None

    @classmethod
    def of(cls, columns: Float[Array, "d n"]) -> "Columns":
        squares = (columns**2).sum(axis=1)
        return cls(columns, squares, jnp.zeros_like(squares))

    @property
    def diagonal(self) -> Float[Array, "d"]:
        return self.squares + self.ridge

    @property
    def capacities(self) -> tuple[int, ...]:
        """Block sizes to compile for. A lasso solution has at most n nonzeros."""
        d, n = self.columns.shape
        largest = min(d, _MAX_CAPACITY, n + max(n // 4, 16))
        return (largest // 3, largest) if largest >= _WIDE_BLOCKS_FROM else (largest,)

    @property
    def group_capacities(self) -> tuple[int, ...]:
        """A group lasso has up to n groups, and so more columns."""
        d, n = self.columns.shape
        multiples = (1, 2, 4) if n >= _WIDE_BLOCKS_FROM else (4,)
        return tuple(sorted({min(d, _MAX_CAPACITY, k * n) for k in multiples}))

    def times(self, vector: Float[Array, "d"]) -> Float[Array, "d"]:
        fitted = row_times(vector, self.columns)
        return times_column(self.columns, fitted) + self.ridge * vector

    def gradient(
        self, index: Int[Array, "m"], b: Array, linear: Array, l1: Array
    ) -> Array:
        """As for `Dense`. An entry that is safely below its `l1` may be only rough."""
        chosen = self.columns[index]
        fitted, rest = b[index] @ chosen, self.ridge * b - linear

        def exact() -> Array:
            return times_column(self.columns, fitted) + rest

        if self.rough is None:
            return exact()
        rough = times_column(self.rough, fitted.astype(self.rough.dtype)) + rest
        lengths = safe_sqrt(self.squares) * jnp.linalg.norm(fitted)
        error = (len(fitted) + 2) * eps(self.rough) * lengths
        doubtful = (jnp.abs(rough) + error > l1).at[index].set(False).any()
        return only_if(
            doubtful, exact, rough.at[index].set(chosen @ fitted + rest[index])
        )

    def with_rough_copy(self) -> "Columns":
        if self.columns.dtype != jnp.float64 or n_bytes(self.columns) < _CACHED_BYTES:
            return self
        return dataclasses.replace(self, rough=self.columns.astype(jnp.float32))

    def plus_diagonal(self, extra: Float[Array, "d"]) -> "Columns":
        return dataclasses.replace(self, ridge=self.ridge + extra)

    def is_singular(self, keep: Bool[Array, "d"]) -> Bool[Array, ""]:
        """Whether more kept columns than there are rows have a ridge that is lost to rounding."""
        faint = keep & (self.ridge < _FAINT_RIDGE * eps(self.ridge) * self.squares)
        return faint.sum() > self.columns.any(axis=0).sum()

    def block(self, index: Int[Array, "m"]) -> Dense:
        chosen = self.columns[index]
        return Dense.of(chosen @ chosen.T).plus_diagonal(self.ridge[index])

    def whole(self) -> Operator:
        return Operator(self.times, self.diagonal)

    def step(
        self, keep: Bool[Array, "d"], rhs: Array, accuracy: Array | float
    ) -> Array:
        return self.whole().step(keep, rhs, accuracy)

    def solve(self, keep: Bool[Array, "d"], rhs: Array) -> Array:
        capacity = self.capacities[-1]

        def on_block() -> Array:
            (index,) = jnp.nonzero(keep, size=capacity)
            used = jnp.arange(capacity) < keep.sum()
            rows = self.columns[index], self.squares[index], self.ridge[index]
            matrix = self.block(index).matrix
            solved = pseudo_solve(matrix, used, rhs[index], Columns(*rows).times)
            return jnp.zeros_like(rhs).at[index].add(solved)

        too_many = batch_max(keep.sum() > capacity)
        return lax.cond(too_many, lambda: self.whole().solve(keep, rhs), on_block)


Hessian = Dense | Operator | Columns


def plus_group_term(
    hessian: Hessian, groups: Groups | None, b: Array, l1: Array
) -> Hessian:
    """With the curvature of Σ‖l1·b‖ added, which is none along each group's own direction."""
    if groups is None:
        return hessian
    norms = groups.norms(l1 * b)
    across, along = divide(l1**2, norms), divide(groups.slope(b, l1), safe_sqrt(norms))
    # Written so that a group of one gets exactly none.
    own = across * divide(
        jnp.maximum(groups.sums((l1 * b) ** 2) - (l1 * b) ** 2, 0), norms**2
    )
    if isinstance(hessian, Dense):
        together = groups.codes[:, None] == groups.codes
        term = jnp.where(together, -along[:, None] * along, 0)
        term = jnp.where(jnp.eye(len(b), dtype=bool), own, term)
        return Dense.of(hessian.matrix + term)

    def times(vector: Array) -> Array:
        others = groups.sums(along * vector) - along * vector
        return hessian.times(vector) + own * vector - along * others

    return Operator(times, hessian.diagonal + own)
