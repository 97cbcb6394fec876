"""Derivatives taken at a solution, whatever found it."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from .branches import only_if
from .floats import standard_arithmetic
from .jax_versions import SCAN_DROPS_RULES

T = TypeVar("T")


def implicit(
    solution: T, equations: Callable[[T], T], inverse: Callable[[T], T] | None = None
) -> T:
    """Give `solution`, however it was found, the derivatives of a root of `equations`.

    `equations` closes over whatever is differentiated, and runs only if a derivative is
    taken. By default its Jacobian in the solution is formed, and must be invertible. If
    that Jacobian is symmetric, as a Hessian is, `inverse` may apply its (pseudo-)inverse
    instead. `inverse` is never differentiated, so it may loop and branch freely.
    """
    solution = lax.stop_gradient(solution)

    def root(found_by: Callable[[Any, T], T]) -> T:
        solve = functools.partial(linear_solve, inverse=inverse)
        return lax.custom_root(equations, solution, found_by, solve)

    if not SCAN_DROPS_RULES:
        return root(lambda _, found: found)

    def null_newton_step(function: Callable[[T], T], found: T) -> T:
        """A step of length zero, whose plain derivative is the implicit one."""
        value, jacobian = jax.linearize(function, found)
        step = linear_solve(
            jacobian, jax.tree.map(_variation, value), unless_zero if inverse else None
        )
        return jax.tree.map(jnp.subtract, found, step)

    def unless_zero(rhs: T) -> T:
        assert inverse is not None
        needed = jnp.array([leaf.any() for leaf in jax.tree.leaves(rhs)]).any()
        return only_if(needed, lambda: inverse(rhs), rhs)

    program = jax.make_jaxpr(lambda: root(null_newton_step))()
    jaxpr, structure = program.jaxpr, jax.tree.structure(solution)

    def formula(inputs: Any) -> T:
        return jax.tree.unflatten(structure, jax.core.eval_jaxpr(jaxpr, inputs))

    return with_derivative_of(formula, solution, program.consts)


def implicit_on_support(
    solution: Array,
    support: Array,
    gradient: Callable[[Array], Array],
    inverse: Callable[[Array], Array],
) -> Array:
    """`implicit`, for a minimum whose entries outside `support` are held at zero."""

    def equations(b: Array) -> Array:
        return jnp.where(support, gradient(b), b)

    found = implicit(solution, equations, lambda r: jnp.where(support, inverse(r), r))
    return jnp.where(support, found, 0)


def linear_solve(
    matvec: Callable[[T], T], rhs: T, inverse: Callable[[T], T] | None
) -> T:
    """Solve a system that is differentiated through `matvec`. With `inverse` it is symmetric."""
    if inverse is not None and len(jax.tree.leaves(rhs)) == 1:
        return lax.custom_linear_solve(
            matvec, rhs, lambda _, b: inverse(b), symmetric=True
        )
    # JAX cannot transpose a solve in which only some of the parts have a derivative.
    flat, restore = ravel_pytree(rhs)

    def on_flat(function: Callable[[T], T]) -> Callable[[Array], Array]:
        return lambda vector: ravel_pytree(function(restore(vector)))[0]

    if inverse is None:
        identity = jnp.eye(len(flat), dtype=flat.dtype)
        matrix = jax.vmap(on_flat(matvec), out_axes=1)(identity)
        return restore(jnp.linalg.solve(matrix, flat))
    return restore(linear_solve(on_flat(matvec), flat, on_flat(inverse)))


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


def jvp_of_moving(
    function: Callable[..., T], primals: Any, tangents: Any
) -> tuple[T, T]:
    """`jax.jvp` for a rule with symbolic zeros. What is fixed gets no derivative traced."""
    varies = jax.tree.map(lambda t: not isinstance(t, SymbolicZero), tangents)
    moving, fixed = eqx.partition(primals, varies)
    with standard_arithmetic():
        return jax.jvp(
            lambda part: function(*eqx.combine(part, fixed)),
            (moving,),
            (eqx.filter(tangents, varies),),
        )


@functools.partial(with_derivative_of.defjvp, symbolic_zeros=True)
def _formula_jvp(formula: Callable[..., T], primals: Any, tangents: Any) -> tuple[T, T]:
    computed, tangent = jvp_of_moving(formula, tuple(primals[1:]), tuple(tangents[1:]))

    def carry(value: Any, twin: Any) -> Any:
        # Higher orders go through the formula's own operations, which no scan drops.
        moves = eqx.is_inexact_array(twin)
        return lax.stop_gradient(value) + _variation(twin) if moves else value

    return batched_like(primals, jax.tree.map(carry, primals[0], computed)), tangent


def differentiated_as(
    function: Callable[..., T], twin: Callable[..., T]
) -> Callable[..., T]:
    """`function`, in whose place `twin` runs under a derivative. Neither closes over a tracer."""
    joined = jax.custom_jvp(lambda *inputs: batched_like(inputs, function(*inputs)))

    @functools.partial(joined.defjvp, symbolic_zeros=True)
    def jvp_rule(primals: Any, tangents: Any) -> tuple[Any, Any]:
        out, tangent = jvp_of_moving(twin, primals, tangents)
        return batched_like(primals, out), tangent

    return joined
