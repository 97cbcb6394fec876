"""Derivatives taken at a solution, whatever found it."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from .linalg import standard_arithmetic
from .tiling import only_if

T = TypeVar("T")

# Reverse mode through a scan then inlines every custom derivative rule that remains, so
# second derivatives would silently ignore how a solution moves.
_SCAN_DROPS_RULES = jax.__version_info__ < (0, 12, 2)


def implicit(solution: T, equations: Callable[[T], T], inverse: Callable[[T], T]) -> T:
    """Give `solution` the derivatives of a root of `equations`.

    `equations` closes over whatever is differentiated. Its Jacobian in the solution
    must be symmetric, and `inverse` applies the (pseudo-)inverse of that Jacobian.
    Neither runs unless a derivative is taken, and `inverse` is never differentiated,
    so it may loop and branch freely.
    """
    solution = lax.stop_gradient(solution)

    def root(solve: Callable[[Any, T], T]) -> T:
        return lax.custom_root(
            equations,
            solution,
            solve,
            lambda jacobian, rhs: linear_solve(jacobian, rhs, inverse),
        )

    if not _SCAN_DROPS_RULES:
        return root(lambda _, found: found)

    def null_newton_step(function: Callable[[T], T], found: T) -> T:
        """A step of length zero, whose plain derivative is the implicit one."""
        value, jacobian = jax.linearize(function, found)
        step = linear_solve(jacobian, jax.tree.map(_variation, value), unless_zero)
        return jax.tree.map(jnp.subtract, found, step)

    def unless_zero(rhs: T) -> T:
        needed = jnp.array([leaf.any() for leaf in jax.tree.leaves(rhs)]).any()
        return only_if(needed, lambda: inverse(rhs), rhs)

    program = jax.make_jaxpr(lambda: root(null_newton_step))()
    jaxpr, structure = program.jaxpr, jax.tree.structure(solution)
    return with_derivative_of(
        lambda inputs: jax.tree.unflatten(
            structure, jax.core.eval_jaxpr(jaxpr, inputs)
        ),
        solution,
        program.consts,
    )


def linear_solve(matvec: Callable[[T], T], rhs: T, inverse: Callable[[T], T]) -> T:
    """Solve a symmetric system by `inverse`, and differentiate it through `matvec`."""
    if len(jax.tree.leaves(rhs)) > 1:
        # JAX cannot transpose a solve in which only some of the parts have a derivative.
        flat, restore = ravel_pytree(rhs)

        def on_flat(function: Callable[[T], T]) -> Callable[[Array], Array]:
            return lambda vector: ravel_pytree(function(restore(vector)))[0]

        return restore(linear_solve(on_flat(matvec), flat, on_flat(inverse)))
    return lax.custom_linear_solve(matvec, rhs, lambda _, b: inverse(b), symmetric=True)


def _variation(value: Array) -> Array:
    """Zero, with the derivatives of `value`."""
    return jnp.where(jnp.isfinite(value), value - lax.stop_gradient(value), 0)


def batched_like(inputs: Any, outputs: T) -> T:
    """`outputs`, each mapped along its first axis by any vmap that maps one of `inputs`.

    Under vmap, JAX assumes that a `custom_jvp` function and its rule batch the same
    outputs along the same axes. If they do not, gradients mix up the axes.
    """
    always = _true_for_each(lax.stop_gradient(inputs))
    return jax.tree.map(lambda leaf: jnp.where(always, leaf, leaf), outputs)


@custom_vmap
def _true_for_each(_inputs: Any) -> Array:
    return jnp.array(True)


@_true_for_each.def_vmap
def _true_for_each_rule(size: int, _batched: Any, inputs: Any) -> tuple[Array, bool]:
    return jnp.broadcast_to(_true_for_each(inputs), (size,)), True


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def with_derivative_of(formula: Callable[..., T], value: T, *args: Any) -> T:
    """`value`, found by a faster or safer route, with the derivatives of `formula(*args)`.

    The formula is traced only if a derivative is taken, so it must not close over
    traced values.
    """
    return batched_like((value, args), value)


@with_derivative_of.defjvp
def _formula_jvp(formula: Callable[..., T], primals: Any, tangents: Any) -> tuple[T, T]:
    with standard_arithmetic():
        computed, tangent = jax.jvp(formula, tuple(primals[1:]), tuple(tangents[1:]))

    def carry(value: Any, twin: Any) -> Any:
        # Higher orders go through the formula's own operations, which no scan drops.
        return (
            lax.stop_gradient(value) + _variation(twin)
            if eqx.is_inexact_array(twin)
            else value
        )

    return batched_like(primals, jax.tree.map(carry, primals[0], computed)), tangent
