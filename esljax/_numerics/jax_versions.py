"""Workarounds for particular versions of JAX. Each can go when its versions are dropped."""

import functools
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree

# Seen on 0.9.2, and gone in 0.12.2. Reverse mode through a scan inlines every custom
# derivative rule that remains, so second derivatives would ignore how a solution moves.
# `implicit` then adds a Newton step of length zero, whose plain derivative is the right one.
SCAN_DROPS_RULES = jax.__version_info__ < (0, 12, 2)

# Seen on 0.12.2, and not on 0.9.2. On a CPU, a product at full precision takes five times
# as long for one row as for two, once the matrix has a few thousand entries.
ONE_ROW_IS_SLOW = jax.__version_info__ >= (0, 10)
_SLOW_ENTRIES, _SHORT_ROW = 2**12, 128
# Seen on 0.12.2, and not on 0.9.2. On a CPU, a Cholesky factorisation uses only one core.
CHOLESKY_IS_SERIAL = ONE_ROW_IS_SLOW
# Seen on 0.9.2, and not on 0.12.2. LAPACK runs on SciPy's OpenBLAS, which has threads of its own.
LAPACK_WAKES_THREADS = not CHOLESKY_IS_SERIAL
# Seen on 0.9.2, and gone in 0.12.2. On a CPU, a batch of SVDs holds one of XLA's threads while it
# waits for the others, so one such batch on each core waits for ever.
SVD_HOLDS_A_THREAD = jax.__version_info__ < (0, 12, 2)
# Seen on 0.9.2. A transpose that is folded into a product halves its speed on a CPU. On
# 0.12.2 it is writing the transpose out that is slow.
TRANSPOSE_IS_SLOW = not ONE_ROW_IS_SLOW
# Seen on 0.9.2, and not on 0.12.2. On a CPU, elementwise work is fused into its readers even
# across a barrier, and so is repeated for each entry that it is broadcast to.
FUSES_ACROSS_BARRIERS = not ONE_ROW_IS_SLOW

# On a CPU, a small loop over scalars becomes one kernel, which is twenty times as fast. On 0.12.2
# its arrays must be short, and on 0.9.2 its step must be.
LONG_STEPS_ARE_FUSED = jax.__version_info__ >= (0, 12, 2)
LONGEST_FUSED_LOOP = 2**11 if LONG_STEPS_ARE_FUSED else 2**31
# Seen on 0.9.2. The kernels of a long step keep to one thread only if no array exceeds 512 bytes.
LONGEST_LOOP_OF_LONG_STEPS = LONGEST_FUSED_LOOP if LONG_STEPS_ARE_FUSED else 2**6

# Seen on 0.9.2, and gone in 0.12.2. A jit that has compiler options cannot be differentiated.
OPTIONS_SURVIVE_DERIVATIVES = jax.__version_info__ >= (0, 12, 2)
# 0.9.2 still has an older code generator, which compiles twice as fast.
OLDER_GENERATOR = jax.__version_info__ < (0, 10)
# Seen on 0.9.2, and gone in 0.12.2. On a CPU, `total + row @ matrix` adds each product straight
# to the total, which loses small ones. A barrier does not stop that, but a rounding step does.
_ADDS_INTO_TOTAL = jax.__version_info__ < (0, 12, 2)


@functools.cache
def _has_avx512() -> bool:
    extensions = np.show_config(mode="dicts").get("SIMD Extensions", {})
    present = {*extensions.get("baseline", ()), *extensions.get("found", ())}
    # NumPy 2.4 renamed it.
    return bool(present & {"AVX512F", "X86_V4"})


# Seen on 0.12.2, and not on 0.9.2. Without AVX-512, a CPU's default kernels take up to four times
# as long as the older ones over a Gram matrix, or a batch of small products. They are the faster
# for a large matrix times one or two vectors, and with AVX-512 for any batch.
_DEFAULT_PRODUCTS_ARE_SLOW = ONE_ROW_IS_SLOW and not _has_avx512()
# Seen on 0.12.2. One Gram matrix takes longer than a batch of its two halves.
HALVES_ARE_FASTER = ONE_ROW_IS_SLOW
_OLDER_PRODUCTS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE"}
# Seen on 0.12.2, and not on 0.9.2. On a CPU, a program can run to its end outside XLA's thread
# pool, while each of its products wakes the pool for help.
RUNS_OUTSIDE_POOL = jax.__version_info__ >= (0, 12, 2)
# XLA's own kernels otherwise use half of AVX-512's width, and take up to a tenth longer.
_WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}


def fast_width(width: int) -> int:
    """How many columns to give the right factor of a product, if it has few.

    Seen on 0.9.2 and 0.12.2. With AVX-512, 16 columns take two thirds of the time of 11.
    """
    return 1 << (width - 1).bit_length() if 4 < width < 32 and _has_avx512() else width


def writes_out_products(width: int) -> bool:
    """Whether elementwise work beats a batch of small products with this many columns.

    Seen on 0.12.2 with AVX-512, where it takes two thirds of the time, and not on 0.9.2.
    """
    return 8 < width < 16 and _has_avx512() and not FUSES_ACROSS_BARRIERS


@functools.cache
def _xla_knows(**options: str | int) -> bool:
    """A later version may have dropped them."""
    try:
        with jax.core.eval_context():
            jax.jit(lambda: (), compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def compiler_options(
    effort: int | None,
    outermost: bool = False,
    gram_bound: bool = False,
    one_core: bool = False,
) -> dict[str, Any] | None:
    """For LLVM's optimisation level 0 or 1, or with None for XLA's own choice.

    Level 0 compiles in 60% of the time, and runs up to four times as long. Level 1 compiles
    in 80%, and runs small arrays as fast. A `gram_bound` program may get the older products.
    One that has `one_core` to itself divides no kernel among threads. One that is sure to be the
    `outermost` jit, where alone options are always allowed, uses the widest vectors.
    """
    if jax.default_backend() != "cpu":
        return None
    options: dict[str, Any] = {}
    skipped = ["cpu-parallel-task-assigner"] if one_core else []
    if gram_bound and _DEFAULT_PRODUCTS_ARE_SLOW and _xla_knows(**_OLDER_PRODUCTS):
        options |= _OLDER_PRODUCTS
    if outermost and effort is None and _has_avx512() and _xla_knows(**_WIDE_VECTORS):
        options |= _WIDE_VECTORS
    if effort is not None:
        options |= {
            "xla_backend_optimization_level": effort,
            "xla_llvm_disable_expensive_passes": True,
        }
        # Whatever it moves out of a loop becomes one more kernel to compile.
        skipped.append("while-loop-invariant-code-motion")
        if OLDER_GENERATOR:
            options["xla_cpu_use_fusion_emitters"] = False
    if skipped:
        options["xla_disable_hlo_passes"] = ",".join(skipped)
    return options or None


def row_times(row: Float[Array, "n"], matrix: Float[Array, "n p"]) -> Float[Array, "p"]:
    """`row @ matrix`, for hot loops."""
    if _is_slow(matrix):
        return (jnp.stack([row, row]) @ matrix).mean(axis=0)
    return row @ matrix


def times_column(
    matrix: Float[Array, "n p"], column: Float[Array, "p"]
) -> Float[Array, "n"]:
    """`matrix @ column`, for hot loops."""
    if _is_slow(matrix) and len(column) > _SHORT_ROW:
        return (matrix @ jnp.stack([column, column], axis=1)).mean(axis=1)
    return matrix @ column


def row_squares(matrix: Float[Array, "n p"]) -> Float[Array, "n"]:
    """The sum of squares of each row. For a reduction, 0.9.2 would write them all out."""
    if ONE_ROW_IS_SLOW:
        return (matrix**2).sum(axis=1)
    return jnp.einsum("np,np->n", matrix, matrix)


def _is_slow(matrix: Array) -> bool:
    large = matrix.size >= _SLOW_ENTRIES
    return ONE_ROW_IS_SLOW and large and jax.default_backend() == "cpu"


def summed_apart(terms: PyTree) -> PyTree:
    """`terms`, kept out of the kernel that adds them to a total. So is their gradient."""

    def rounded(leaf: Array) -> Array:
        single = np.finfo(np.float32)
        if leaf.dtype != single.dtype:
            return leaf
        return lax.reduce_precision(leaf, single.nexp, single.nmant)

    return jax.tree.map(rounded, terms) if _ADDS_INTO_TOTAL else terms


def _taken_trace() -> Any:
    with jax.extend.core.take_current_trace() as trace:
        return trace


# The trace of the innermost transform. 0.9.2 lacks the quicker way to it.
_find_top_trace = getattr(jax.extend.core, "find_top_trace", None)
current_trace = (
    functools.partial(_find_top_trace, ()) if _find_top_trace else _taken_trace
)


def varying_axes(leaf: Array) -> frozenset[Any]:
    """The `shard_map` axes along which `leaf` varies. 0.9.2 and 0.12.2 name them differently."""
    kind = jax.typeof(leaf)
    return kind.vma if hasattr(kind, "vma") else kind.manual_axis_type.varying
