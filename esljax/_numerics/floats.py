"""Arithmetic at full precision, which lets no NaN into a value or a gradient."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, Float, Int, PyTree

P = ParamSpec("P")
T = TypeVar("T")


def standard_arithmetic() -> contextlib.AbstractContextManager[Any]:
    """Matmuls out of TF32, and NumPy's broadcasting and promotion, whatever the caller set.

    Every custom derivative rule must enter it again.
    """
    config: Any = jax.config
    precise = jax.default_matmul_precision("highest")
    rules = config.jax_numpy_rank_promotion, config.jax_numpy_dtype_promotion
    # These are JAX's defaults, and setting them again would slow a tiny fit.
    return precise if rules == ("allow", "standard") else _with_numpys_rules(precise)


@contextlib.contextmanager
def _with_numpys_rules(other: Any) -> Iterator[None]:
    with (
        other,
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


def in_standard_arithmetic(function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def standard(*args: P.args, **kwargs: P.kwargs) -> T:
        with standard_arithmetic():
            return function(*args, **kwargs)

    return standard


def over_batch(
    function: Callable[..., T], batched: Any, inputs: Any, out_axes: Any = 0
) -> T:
    """For a batching rule: `function` of each member, whose inputs are marked in `batched`."""
    axes = jax.tree.map(lambda mapped: 0 if mapped else None, tuple(batched))
    with standard_arithmetic():
        return jax.vmap(function, axes, out_axes)(*inputs)


def on_only_member(function: Callable[..., Array], batched: Any, inputs: Any) -> Array:
    """`over_batch` for a batch of one, which needs no vmap."""
    alone = (x[0] if own else x for x, own in zip(inputs, batched, strict=True))
    with standard_arithmetic():
        return function(*alone)[None]


def eps(array: Array) -> float:
    return float(jnp.finfo(array.dtype).eps)


def _where(condition: Any, chosen: Any, otherwise: Any) -> Array:
    """`jnp.where`, which is a jitted function, and so slow to trace, batch and lower."""
    dtype = jnp.result_type(chosen, otherwise)
    parts = [lax.convert_element_type(x, dtype) for x in (chosen, otherwise)]
    parts = [lax.convert_element_type(condition, bool), *parts]
    shape = lax.broadcast_shapes(*(part.shape for part in parts))
    return lax.select(*(jnp.broadcast_to(part, shape) for part in parts))


def divide(numerator: Any, denominator: Array) -> Array:
    """The quotient, or zero where the denominator is zero. Its gradient is finite."""
    nonzero = denominator != 0
    return _where(nonzero, numerator / _where(nonzero, denominator, 1), 0)


def safe_sqrt(values: Array) -> Array:
    """The square root, with a zero gradient at zero."""
    zero = values <= 0
    return _where(zero, 0, jnp.sqrt(_where(zero, 1, values)))


def are_in_range(squares: Array) -> Array:
    """Whether sums of squares have neither overflowed nor lost digits to underflow."""
    limits = jnp.finfo(squares.dtype)
    return (squares > limits.tiny / limits.eps) & (squares < limits.max)


def is_out_of_range(squares: Array, divisor: Array | float = 1) -> Array:
    """Whether their quotient is not in range. Zero and NaN `squares` have other causes."""
    return (squares > 0) & ~are_in_range(squares / divisor)


def mask_rows(keep: Array, values: Array, otherwise: Any = 0) -> Array:
    """`values` where `keep`, which has their leading axes."""
    keep = keep.reshape(keep.shape + (1,) * (values.ndim - keep.ndim))
    return _where(keep, values, jnp.asarray(otherwise, values.dtype))


def in_one_kernel(first: Array, second: Array) -> tuple[Array, Array]:
    """Two arrays of one shape, computed in one pass as the parts of a complex one.

    Otherwise each exponential or quotient that they share is a kernel of its own.
    """
    both = lax.optimization_barrier(lax.complex(first, second))
    return lax.real(both), lax.imag(both)


def diagonal_of(matrix: Float[Array, "p q"]) -> Float[Array, "k"]:
    """As a strided slice, which XLA fuses. `jnp.diagonal` is a gather, and costs two kernels."""
    _, width = matrix.shape
    return lax.slice(matrix.ravel(), (0,), (min(matrix.shape) * width,), (width + 1,))


def finite(values: Array) -> Array:
    """Zero in place of NaN and infinity."""
    return _where(jnp.isfinite(values), values, 0)


def all_finite(tree: PyTree) -> Bool[Array, ""]:
    each = (jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))
    return jnp.array([True, *each]).all()


def finite_rows(rows: PyTree) -> Bool[Array, "n"]:
    """Which rows are finite in every leaf."""
    each = (jnp.isfinite(a).all(axis=range(1, a.ndim)) for a in jax.tree.leaves(rows))
    return functools.reduce(jnp.logical_and, each)


def take_rows(rows: PyTree, index: Int[Array, "m"]) -> PyTree:
    """Some rows of every leaf. An index past the end gives zeros."""
    return jax.tree.map(lambda a: a.at[index].get(mode="fill", fill_value=0), rows)


def live_order(x: Float[Array, "n"], weight: Float[Array, "n"]) -> Int[Array, "n"]:
    """The order that sorts `x`, with rows of no weight last."""
    return jnp.argsort(jnp.where(weight > 0, lax.stop_gradient(x), jnp.inf))


def heaviest_row(rows: Array, weight: Float[Array, "n"]) -> Array:
    """It has no gradient. Of sharded rows `take` fetches one, where indexing would fetch all."""
    index = _argmax(lax.stop_gradient(weight))
    return lax.stop_gradient(jnp.take(rows, index, axis=0, mode="clip"))


@custom_vmap
def _argmax(values: Float[Array, "n"]) -> Int[Array, ""]:
    return lax.argmax(values, 0, jnp.int32)


@_argmax.def_vmap
def _argmax_rule(_size: int, _batched: Any, values: Array) -> tuple[Array, bool]:
    # Two plain reductions take longer to compile, but run on a CPU's vectors.
    places = jnp.arange(values.shape[1], dtype=jnp.int32)
    largest = values == values.max(axis=1, keepdims=True)
    return jnp.where(largest, places, places[-1]).min(axis=1), True


def with_live_stand_in(rows: Array, weight: Float[Array, "n"]) -> Array:
    """The heaviest row in place of those of no weight, which might not be safe to evaluate."""
    return mask_rows(weight > 0, rows, heaviest_row(rows, weight))


def fill(tree: PyTree, where: Array, value: float) -> PyTree:
    """Put `value` in every floating leaf, where the condition holds."""

    def filled(leaf: Any) -> Any:
        return _where(where, value, leaf) if eqx.is_inexact_array(leaf) else leaf

    return jax.tree.map(filled, tree)
