"""The design of an additive model, in which every penalty is diagonal.

Each smooth column gets natural cubic splines with knots at even quantiles of its distinct
values. They are turned into the eigenfunctions of ∫f″², taken as a quadratic form in the values at
the knots: a constant, a line, and then ever rougher curves. A surface takes every product of two
such sets. These are the "cr" splines and `te` products of Wood (2017), sections 5.3.1 and 5.6.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from ..._contract.data import Data
from ..._contract.kinds import saved_as
from ..._contract.status import ok_status
from ..._numerics.binary_search import searchsorted
from ..._numerics.derivatives import with_derivative_of
from ..._numerics.floats import with_live_stand_in
from ..._numerics.linalg import svd
from ..._numerics.serial_lapack import cholesky
from ..._numerics.sums import long_dot
from ..._solvers.orthogonal.principal_axes import Axes, gram_times, moving_axes
from ..bases.splines import SplineBasis
from .layout import Layout, Smooth


def _knots(
    x: Float[Array, "n"], origin: Float[Array, ""], count: int
) -> tuple[Float[Array, "k"], Float[Array, ""]]:
    """Measured from `origin`. Also gives the range, which is zero for a constant.

    If there are too few distinct values, each is a knot, and the spare knots lie beyond them.
    There the penalty keeps the fit linear, so it is the fit with fewer knots.
    """
    x = jnp.sort(x)
    rank = jnp.cumsum(x != jnp.append(x[:1], x[:-1]), dtype=jnp.int32)
    # Only now, since rounding may make two distinct values equal.
    x -= origin
    gaps, places = jnp.clip(rank[-1], 1, count - 1), jnp.arange(count, dtype=jnp.int32)
    # In two parts, since places·rank could overflow.
    whole, extra = jnp.divmod(rank[-1], gaps)
    carried, left = jnp.divmod(places * extra, gaps)
    wanted = places * whole + carried + jnp.arange(2, dtype=jnp.int32)[:, None]
    below, above = x.at[searchsorted(rank, wanted)].get(mode="clip")
    inside = below + (left / gaps).astype(x.dtype) * (above - below)
    width = x[-1] - x[0]
    step = jnp.where(width > 0, width / gaps.astype(x.dtype), 1 + jnp.abs(x[0]))
    return inside + jnp.maximum(places - gaps * (width > 0), 0).astype(
        x.dtype
    ) * step, width


def _roughness_root(knots: Float[Array, "k"]) -> Float[Array, "k-2 k"]:
    """The E for which ∫f″² is ‖E·f(knots)‖² (Green and Silverman, 1994, theorem 2.1)."""
    h, identity = jnp.diff(knots), jnp.eye(len(knots), dtype=knots.dtype)
    differences = jnp.diff(jnp.diff(identity, axis=0) / h[:, None], axis=0)
    products = jnp.diag((h[:-1] + h[1:]) / 3) + jnp.diag(h[1:-1] / 6, -1)
    lower = cholesky(products + jnp.triu(products.T, 1))
    return solve_triangular(lower, differences, lower=True)


def _flat(knots: Float[Array, "k"]) -> Float[Array, "k 2"]:
    """A constant and a line, orthonormal at the knots."""
    both = jnp.stack([jnp.ones_like(knots), knots - knots.mean()], axis=1)
    return both / jnp.linalg.norm(both, axis=0)


def _eigenfunctions(
    knots: Float[Array, "k"],
) -> tuple[Float[Array, "k k"], Float[Array, "k"]]:
    """Their values at the knots, and the roughness of each."""
    fixed = lax.stop_gradient(knots)
    # The curves are sought among those orthogonal to the line, which rounding would mix in.
    rest = jnp.linalg.qr(_flat(fixed), mode="complete")[0][:, 2:]
    _, singular, right = svd(_roughness_root(fixed) @ rest)
    axes = Axes(rest @ right.T, singular, jnp.ones(len(singular), bool))
    curves, roughness = with_derivative_of(_moving, (axes.V, singular**2), knots, axes)
    return jnp.hstack([_flat(knots), curves[:, ::-1]]), jnp.pad(roughness[::-1], (2, 0))


def _moving(knots: Float[Array, "k"], axes: Axes) -> tuple[Array, Array]:
    """The curves move in a frame that stays orthogonal to the line.

    Left to `moving_axes`, that part would divide the rounding of the greatest roughness by the
    least. One outlier among the knots puts those seven digits apart.
    """
    flat = _flat(knots)
    frame = axes.V - flat @ (flat.T @ axes.V)
    frame = solve_triangular(cholesky(frame.T @ frame), frame.T, lower=True).T
    E = _roughness_root(knots) @ frame
    own = axes._replace(V=jnp.eye(len(E), dtype=E.dtype))
    turn = moving_axes(gram_times(E), own, True, each=True)
    return frame @ turn, ((E @ turn) ** 2).sum(axis=0)


@saved_as("additive_margins")
class Margins(eqx.Module):
    """The eigenfunctions of some columns, which are `[1, splines(x)] @ rotation` in each."""

    splines: SplineBasis
    rotation: Float[Array, "c k k"]

    def __call__(self, X: Float[Array, "m c"]) -> Float[Array, "c m k"]:
        return _with_constant(self.splines, X) @ self.rotation


def _with_constant(
    splines: SplineBasis, X: Float[Array, "m c"]
) -> Float[Array, "c m k"]:
    values = splines.output(X).reshape(*X.shape, -1).swapaxes(0, 1)
    return jnp.pad(values, ((0, 0), (0, 0), (1, 0)), constant_values=1)


def _margins(
    X: Float[Array, "n c"], count: int
) -> tuple[Margins, Array, Float[Array, "c"]]:
    """Also gives the roughness of each function, (c, k), in units of each column's range."""
    # The point of the range that is nearest zero rounds no row more than it already is.
    origin = lax.stop_gradient(jnp.clip(0, X.min(axis=0), X.max(axis=0)))
    knots, width = jax.vmap(_knots, (1, 0, None))(X, origin, count)
    unit = lax.stop_gradient(knots[:, -1] - knots[:, 0])
    values, roughness = jax.vmap(_eigenfunctions)(
        (knots - knots[:, :1]) / unit[:, None]
    )
    values *= (width[:, None] > 0)[:, :, None] | (np.arange(count) == 0)
    at_knots = _with_constant(
        SplineBasis(ok_status(), 0 * origin, knots.T, 3, True), knots.T
    )
    splines = SplineBasis(ok_status(), origin, knots.T, 3, True)
    rotation = jnp.linalg.solve(at_knots, values)
    # The constant is set exactly, so that a surface's other functions get no part of it.
    constant = np.eye(count, 1, dtype=X.dtype) / count**0.5
    return (
        Margins(splines, jnp.where(np.arange(count) == 0, constant, rotation)),
        roughness,
        unit,
    )


def _by_knots(layout: Layout) -> dict[int, list[int]]:
    """Columns with as many knots go together, so that they compile once."""
    groups: dict[int, list[int]] = {}
    for smooth in layout.smooths:
        groups.setdefault(smooth.n_knots, []).extend(smooth.columns)
    return groups


def _products(parts: list[Float[Array, "*m k"]]) -> Float[Array, "*m size"]:
    """Those of one function from each part, less the constant."""
    first, *others = parts
    for other in others:
        first = (first[..., :, None] * other[..., None, :]).reshape(
            *first.shape[:-1], -1
        )
    return first[..., 1:]


@saved_as("additive_basis")
class AdditiveBasis(eqx.Module):
    """The linear columns, and then each curve's functions, less their `means` over the rows."""

    margins: tuple[Margins, ...]
    means: tuple[Float[Array, "size"], ...]
    layout: Layout = eqx.field(static=True)

    def __call__(self, X: Float[Array, "m p"]) -> Float[Array, "m q"]:
        return self._joined(X, _functions(self.margins, self.layout, X))

    def _joined(self, X: Array, functions: list[Array]) -> Float[Array, "m q"]:
        blocks = [X[:, self.layout.linear_columns]]
        for smooth, own, mean in zip(
            self.layout.smooths, functions, self.means, strict=True
        ):
            blocks += [(own - mean) * level[:, None] for level in _levels(smooth, X).T]
        return jnp.hstack(blocks)


def _levels(smooth: Smooth, X: Float[Array, "m p"]) -> Float[Array, "m curves"]:
    others = X[:, np.array(smooth.by, int)]
    return jnp.hstack([1 - others.sum(axis=1, keepdims=True), others])


def _functions(margins: tuple[Margins, ...], layout: Layout, X: Array) -> list[Array]:
    of_column: dict[int, Array] = {}
    for own, columns in zip(margins, _by_knots(layout).values(), strict=True):
        of_column |= zip(columns, own(X[:, np.array(columns)]), strict=True)
    return [_products([of_column[j] for j in own.columns]) for own in layout.smooths]


class Expansion(NamedTuple):
    """A basis, and the design that it gives on the training rows.

    Penalty j is `alpha[j] / width[j]³ · Σ roughness[:, j]·coef²`.
    """

    basis: AdditiveBasis
    design: Float[Array, "n q"]
    roughness: Float[Array, "q m"]
    width: Float[Array, "m"]

    @classmethod
    def of(cls, data: Data, layout: Layout) -> "Expansion":
        X, margins = with_live_stand_in(data.X, data.weight), []
        roughness: dict[int, Array] = {}
        widths: dict[int, Array] = {}
        for count, columns in _by_knots(layout).items():
            own, rough, width = _margins(X[:, np.array(columns)], count)
            margins.append(own)
            roughness |= zip(columns, rough, strict=True)
            widths |= zip(columns, width, strict=True)
        functions = _functions(tuple(margins), layout, X)
        means = tuple(long_dot(data.share, own) for own in functions)
        basis, size = AdditiveBasis(tuple(margins), means, layout), sum(layout.sizes)

        penalties: list[Any] = []
        parts = layout.parts[len(layout.linear) :]
        for (smooth, _), part in zip(layout.curves, parts, strict=True):
            for j in smooth.columns:
                ones = jnp.ones_like(roughness[j])
                each = _products(
                    [roughness[j] if k == j else ones for k in smooth.columns]
                )
                penalties.append(
                    (jnp.pad(each, (part.start, size - part.stop)), widths[j])
                )
        rough, width = (
            jnp.array([pair[i] for pair in penalties], X.dtype) for i in (0, 1)
        )
        return cls(basis, basis._joined(X, functions), rough.reshape(-1, size).T, width)
