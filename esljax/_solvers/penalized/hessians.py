"""Hessians of the smooth part of an objective: held whole, or only applied."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Bool, Float, Int

from ..._numerics.branches import batch_max, only_if
from ..._numerics.floats import diagonal_of, divide, eps, safe_sqrt
from ..._numerics.jax_versions import row_squares, row_times, times_column
from ..._numerics.linalg import (
    RESOLVED,
    conjugate_gradient,
    damped_cholesky,
    pseudo_solve,
    rounding_level,
    smallest_eigenvalue,
    unit_diagonal,
)
from ..._numerics.sparse_products import sparse_times
from ..._numerics.sums import frozen_times_column
from ..._numerics.tiling import n_bytes

# Up to this many columns, a Gram matrix is cheap whatever the number of rows.
_FEW_COLUMNS = 32
# The most columns in a working set, whose Gram matrix is formed.
_MAX_CAPACITY = 2048
# Below these sizes, a smaller working set saves less than it costs to compile.
_DENSE_BLOCKS_FROM, _WIDE_BLOCKS_FROM = 384, 96
# A path on so many entries has working sets of these shares of the largest.
_FINE_BLOCKS_FROM, _FINE_BLOCKS = 2**20, (0.25, 0.58, 0.8, 1)
# The working sets of a wide group lasso, in columns for each row.
_GROUP_BLOCKS = 2, 4, 7
# A matrix this small stays in the cache, so a rough copy of it would save nothing.
_CACHED_BYTES = 2**19
# Conjugate gradients may take many more steps for a derivative than for a Newton step.
_STEP_LIMIT, _SOLVE_LIMIT = 1000, 20_000
# Along a direction held by fewer roundings than this, a solve has under three digits.
_FAINT_RIDGE = 2000


def is_tall(X: Float[Array | np.ndarray, "n p"]) -> bool:
    """Whether the Gram matrix is formed."""
    return X.shape[1] <= max(len(X), _FEW_COLUMNS)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dense:
    """`gram + diag(ridge)`, small enough to factor.

    `rough` is `gram` in single precision. Only a large lasso has that copy, so with it
    vectors are taken to be sparse.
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
        if self.rough is None:
            return row_times(vector, self.gram) + self.ridge * vector
        return sparse_times(self.gram, vector) + self.ridge * vector

    def roughly_times(self, vector: Float[Array, "d"]) -> Float[Array, "d"]:
        """`times`, to single precision: enough for a small change to a gradient."""
        if self.rough is None:
            return self.times(vector)
        product = sparse_times(self.rough, vector.astype(self.rough.dtype))
        return product + self.ridge * vector

    @property
    def capacities(self) -> tuple[int, ...]:
        """Block sizes to compile for, if a block would save enough."""
        return (len(self.gram) // 6,) if len(self.gram) >= _DENSE_BLOCKS_FROM else ()

    def block(self, index: Int[Array, "m"]) -> "Dense":
        return Dense(self.gram[index][:, index], self.squares[index], self.ridge[index])

    def gradient(
        self, index: Int[Array, "m"], b: Array, linear: Array, _enters: Any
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
        return self.step_and_factor(keep, rhs)[0]

    def step_and_factor(self, keep: Array | bool, rhs: Array) -> tuple[Array, Array]:
        """`step`, and the Cholesky factor of the kept part with a unit diagonal."""
        unit, factor = unit_diagonal(self.matrix, keep)
        lower = damped_cholesky(unit)
        return factor * cho_solve((lower, True), factor * rhs), lower

    def solve(self, keep: Bool[Array, "d"], rhs: Array) -> Array:
        """The solution to working precision, as derivatives need it."""
        return pseudo_solve(self.matrix, keep, rhs)

    def is_singular(self, keep: Bool[Array, "d"]) -> Bool[Array, ""]:
        """Whether the kept columns are collinear, with a ridge that is lost to rounding."""
        unit, _ = unit_diagonal(self.matrix, keep)
        least = smallest_eigenvalue(damped_cholesky(unit))
        return least < RESOLVED * rounding_level(unit)


@dataclasses.dataclass(frozen=True)
class Operator:
    """A Hessian known through its products and its diagonal."""

    times: Callable[[Array], Array]
    diagonal: Float[Array, "d"]

    @property
    def step_limit(self) -> int:
        """The most products that a Newton step may take."""
        return min(2 * len(self.diagonal), _STEP_LIMIT)

    def step(
        self, keep: Bool[Array, "d"], rhs: Array, accuracy: Array | float
    ) -> Array:
        return self._iterate(keep, rhs, accuracy, self.step_limit)[0]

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
        squares = row_squares(columns)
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
    def path_capacities(self) -> tuple[int, ...]:
        """Each size takes a second to compile, which only many large solves repay."""
        largest = self.capacities[-1]
        if self.columns.size < _FINE_BLOCKS_FROM or largest < _WIDE_BLOCKS_FROM:
            return self.capacities
        return tuple(int(share * largest) for share in _FINE_BLOCKS)

    @property
    def group_capacities(self) -> tuple[int, ...]:
        """A group lasso has up to n groups, and so more columns."""
        d, n = self.columns.shape
        return tuple(
            k * n for k in _GROUP_BLOCKS if _WIDE_BLOCKS_FROM <= k * n <= d // 2
        )

    def subset(self, index: Int[Array, "m"]) -> "Columns":
        return Columns(self.columns[index], self.squares[index], self.ridge[index])

    def times(self, vector: Float[Array, "d"]) -> Float[Array, "d"]:
        fitted = row_times(vector, self.columns)
        return times_column(self.columns, fitted) + self.ridge * vector

    def gradient(
        self,
        index: Int[Array, "m"],
        b: Array,
        linear: Array,
        enters: Callable[[Array], Array],
    ) -> Array:
        """As for `Dense`. It may be only rough in columns that surely do not enter."""
        chosen = self.columns[index]
        fitted, rest = b[index] @ chosen, self.ridge * b - linear

        def exact() -> Array:
            return frozen_times_column(self.columns, fitted) + rest

        if self.rough is None:
            return exact()
        rough = frozen_times_column(self.rough, fitted.astype(self.rough.dtype)) + rest
        lengths = safe_sqrt(self.squares) * jnp.linalg.norm(fitted)
        error = (len(fitted) + 2) * eps(self.rough) * lengths
        doubtful = enters(jnp.abs(rough) + error).at[index].set(False).any()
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
        return (keep & has_faint_ridge(self)).sum() > self.columns.any(axis=0).sum()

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
            matrix = self.block(index).matrix
            solved = pseudo_solve(matrix, used, rhs[index], self.subset(index).times)
            return jnp.zeros_like(rhs).at[index].add(solved)

        too_many = batch_max(keep.sum() > capacity)
        return lax.cond(too_many, lambda: self.whole().solve(keep, rhs), on_block)


Hessian = Dense | Operator | Columns


def has_faint_ridge(hessian: Dense | Columns) -> Bool[Array, "d"]:
    """Which columns have a ridge that is lost to rounding. A column of zeros has not."""
    return hessian.ridge < _FAINT_RIDGE * eps(hessian.ridge) * hessian.squares
