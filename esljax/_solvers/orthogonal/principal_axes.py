"""The principal axes of B = A·diag(sizes), where A has columns of length one (ESL 3.4.1).

The quick route takes the eigenvectors of BᵀB, which squares the condition number. The careful
one takes an SVD of a graded factor of B. Derivatives come from Newton steps on the eigenvector
equations, which never divide by the gap between two values that are tied.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..._numerics.floats import divide, eps, safe_sqrt
from ..._numerics.linalg import RESOLVED, svd, symmetric_eigen, unspanned
from ..._numerics.sharding import varying_alike
from ..._numerics.sums import long_dot, symmetric_product
from .orthogonalize import Factors, orthogonalize
from .unit_problem import ROUNDINGS, compress

# Each step toward the moved axes makes one more order of derivative exact.
_DERIVATIVE_ORDERS = 3
# If the variances lie within this ratio, squaring loses only a bit or two beside an SVD.
_HARMLESS_RATIO = 16
# Otherwise the quick route may lose this share of the digits.
_DIGITS_LOST = 0.4


class Axes(NamedTuple):
    """The axes, with zeros past the rank, their singular values, and those that are `kept`."""

    V: Float[Array, "p m"]
    singular: Float[Array, "m"]
    kept: Bool[Array, "k"]


def by_gram(
    gram: Float[Array, "p p"], wanted: Bool[Array, "k"]
) -> tuple[Axes, Bool[Array, ""]]:
    """From BᵀB. Also says whether the `wanted` axes can be relied on."""
    values, V = symmetric_eigen(gram)
    values = jnp.maximum(values, 0)
    gaps = values - jnp.append(values[1:], 0)
    least, closest = (
        jnp.where(wanted, v[: len(wanted)], jnp.inf).min() for v in (values, gaps)
    )
    reliable = (values[0] < _HARMLESS_RATIO * least) | (
        values[0] < eps(gram) ** -_DIGITS_LOST * closest
    )
    return Axes(V, safe_sqrt(values), wanted), reliable


def by_smaller_gram(
    B: Float[Array, "n p"], wanted: Bool[Array, "k"]
) -> tuple[Axes, Bool[Array, ""]]:
    """`by_gram`, from BBᵀ if B is wide."""
    if B.shape[1] <= len(B):
        return by_gram(symmetric_product(B), wanted)
    (U, singular, kept), reliable = by_gram(symmetric_product(B.T), wanted)
    # The axis of a smaller value would be lost in the rounding of the larger ones.
    singular *= singular**2 > eps(B) ** (1 - _DIGITS_LOST) * singular[0] ** 2
    return Axes(divide(B.T @ U, singular), singular, kept), reliable


class Graded(NamedTuple):
    """B = Q·upperᵀ·Pᵀ for the Q of `factors`, and upperᵀ = U·diag(singular)·(PᵀV)ᵀ.

    A plain SVD of B would lose its short columns in the rounding of its long ones. So
    rank is decided on A, and two pivoted factorisations grade the matrix first.
    """

    axes: Axes
    factors: Factors
    P: Float[Array, "p m"]
    upper: Float[Array, "m m"]
    U: Float[Array, "m m"]

    @classmethod
    def of(
        cls,
        A: Float[Array, "n p"],
        y: Float[Array, "n t"],
        sizes: Float[Array, "p"],
        noise: Float[Array, "p"],
        wanted: Bool[Array, "k"],
    ) -> "Graded":
        m = min(A.shape)
        factors = orthogonalize(
            *compress(A, y), noise, m, lambda _, lengths, __: lengths * sizes
        )
        place = jnp.full(len(sizes), m).at[factors.order].set(jnp.arange(m))
        order = jnp.argsort(place)
        P, upper = jnp.linalg.qr((factors.R * sizes).T[order])
        P = jnp.zeros_like(P).at[order].set(P, unique_indices=True)
        used = factors.used
        kept = used[: len(wanted)] & wanted
        U, singular, right = svd(upper.T, exact=kept)
        axes = Axes(P @ right.T * used, singular * used, kept)
        return cls(axes, factors, P, upper, U)


def gram_times(B: Float[Array, "n p"]) -> Callable[[Array], Array]:
    return lambda V: long_dot(B.T, B @ V)


def moving_axes(
    times: Callable[[Array], Array], axes: Axes, complete: Array | bool, *, each: bool
) -> Float[Array, "p k"]:
    """The kept axes, with derivatives through `times`, which applies BᵀB.

    Unless `each`, they are the derivatives of the span alone, so no gap within it divides.
    If the axes are not `complete`, the directions outside them have singular value zero.
    """
    axes, k = lax.stop_gradient(axes), len(axes.kept)
    toward = each or jnp.arange(len(axes.singular)) >= axes.kept.sum()
    start, rest = axes.V[:, :k] * axes.kept, axes.V * toward
    top, others = axes.singular[:k] * axes.kept, axes.singular[:, None]
    # At a tie the choice of axes is a discrete one, and is held fixed.
    apart = jnp.abs(top - others) > RESOLVED * ROUNDINGS * eps(top) * top
    gap = jnp.where(apart & axes.kept, (top - others) * (top + others), 0)

    def advance(V: Array, _: None) -> tuple[Array, None]:
        image = times(V)
        error = image - (
            V * (start * image).sum(axis=0) if each else V @ (start.T @ image)
        )
        outside = unspanned(axes.V, error)
        move = rest @ divide(rest.T @ error, gap)
        return V + move + divide(outside, jnp.where(complete, 0, top**2)), None

    V = lax.scan(
        advance, varying_alike((start, times(start)))[0], length=_DERIVATIVE_ORDERS
    )[0]
    return divide(V, safe_sqrt((V**2).sum(axis=0))) if each else V


def spans_columns(axes: Axes, varies: Bool[Array, "p"]) -> Bool[Array, ""]:
    """Whether the axes are complete."""
    return axes.V.any(axis=0).sum() >= varies.sum()
