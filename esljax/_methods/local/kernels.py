"""Kernels: a weight for each distance, measured in bandwidths (ESL 6.1)."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ..._contract.status import is_traced
from ..._numerics.floats import eps, safe_sqrt

Kernel = str | Callable[[Array], Array]

# The (a, b) of each compact kernel (1 − tᵃ)ᵇ.
COMPACT = {"epanechnikov": (2, 1), "tricube": (3, 3)}
_NAMES = (*COMPACT, "gaussian")
_PANELS = 4096


def checked_kernel(kernel: Any) -> Kernel:
    """A kernel's name, or a function that gives valid weights at a range of distances."""
    if isinstance(kernel, str) and kernel in _NAMES:
        return kernel
    if not callable(kernel) or kernel.__hash__ is None:
        raise ValueError(
            f"kernel must be one of {list(_NAMES)} or a hashable function, not {kernel!r}."
        )
    distances = np.linspace(0, 8, 65, dtype=np.float32)
    with jax.ensure_compile_time_eval():
        weights = kernel(jnp.asarray(distances))
    if is_traced(weights):
        raise ValueError("kernel is static, so it must not close over traced values.")
    weights = np.asarray(weights, float)
    valid = np.isfinite(weights) & (weights >= 0)
    if weights.shape != distances.shape or not valid.all() or not weights.any():
        raise ValueError(
            "kernel must map an array of distances to as many finite, non-negative "
            "weights, not all zero."
        )
    return kernel


def edge_margin(values: Array) -> float:
    """Squared distances this close to one are on the window's edge."""
    return 8 * eps(values)


def profile(kernel: Kernel, squared: Float[Array, "*n"]) -> Float[Array, "*n"]:
    """The weight of a compact or a user's kernel at squared distances."""
    # A row on the edge must not get a speck of weight, which would then set a slope.
    if callable(kernel):
        miss = jnp.where(jnp.abs(1 - squared) <= edge_margin(squared), 1 - squared, 0)
        squared = squared + lax.stop_gradient(miss)
        distance = safe_sqrt(jnp.minimum(squared, jnp.finfo(squared.dtype).max))
        return jnp.asarray(kernel(distance), squared.dtype)
    inside = squared < 1 - edge_margin(squared)
    squared = jnp.where(inside, squared, 1)
    if kernel == "epanechnikov":
        return 1 - squared
    return (1 - squared * safe_sqrt(squared)) ** 3


def gaussian_cutoff(dtype: np.dtype) -> float:
    """Gaussian weights below exp(−cutoff) times the nearest row's count as zero.

    Smaller ones could only matter to a slope, whose derivatives would overflow.
    """
    return 300.0 if dtype == np.float64 else 40.0


def _log_moment(kernel: Kernel, power: int, dtype: np.dtype) -> Float[Array, ""]:
    """log ∫ D(t)·t^(power − 1) dt over positive t."""
    if callable(kernel):
        # Two-point Gauss rules on t in (0, 1), and on 1/t for the rest.
        nodes = 0.5 + jnp.array([-1, 1], dtype) / 12**0.5
        inner = (jnp.arange(_PANELS, dtype=dtype)[:, None] + nodes).ravel() / _PANELS
        weights = jnp.asarray(kernel(jnp.concatenate([inner, 1 / inner])), dtype)
        log_t = jnp.log(inner)
        log_terms = jnp.concatenate([(power - 1) * log_t, -(power + 1) * log_t])
        return jax.nn.logsumexp(jnp.log(weights) + log_terms) - math.log(len(inner))
    if kernel == "gaussian":
        value = (power / 2 - 1) * math.log(2) + math.lgamma(power / 2)
    else:
        a, b = COMPACT[kernel]
        log_beta = (
            math.lgamma(power / a) + math.lgamma(b + 1) - math.lgamma(power / a + b + 1)
        )
        value = log_beta - math.log(a)
    return jnp.asarray(value, dtype)


def log_integral(kernel: Kernel, p: int, dtype: np.dtype) -> Float[Array, ""]:
    """The log of the kernel's integral over p dimensions, at unit bandwidth."""
    log_sphere = math.log(2) + p / 2 * math.log(math.pi) - math.lgamma(p / 2)
    return log_sphere + _log_moment(kernel, p, dtype)


def kernel_deviation(kernel: Kernel, p: int, dtype: np.dtype) -> Float[Array, ""]:
    """The kernel's standard deviation along one of p axes, at unit bandwidth."""
    log_square = _log_moment(kernel, p + 2, dtype) - _log_moment(kernel, p, dtype)
    return jnp.exp(log_square / 2) / p**0.5
