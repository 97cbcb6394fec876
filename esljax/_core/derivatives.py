"""Derivatives taken at a solution, whatever found it."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax

from .linalg import full_precision

T = TypeVar("T")


def implicit(solution: T, equations: Callable[[T], T], inverse: Callable[[T], T]) -> T:
    """Give `solution` the derivatives, of every order, of a root of `equations`.

    `equations` closes over whatever is differentiated. Its Jacobian in the solution
    must be symmetric, and `inverse` applies the (pseudo-)inverse of that Jacobian.
    Neither runs unless a derivative is taken, and `inverse` is never differentiated,
    so it may loop and branch freely on values passed through `lax.stop_gradient`.
    """
    return lax.custom_root(
        equations,
        lax.stop_gradient(solution),
        solve=lambda _, found: found,
        tangent_solve=lambda jacobian, rhs: linear_solve(jacobian, rhs, inverse),
    )


def linear_solve(matvec: Callable[[T], T], rhs: T, inverse: Callable[[T], T]) -> T:
    """Solve a symmetric system by `inverse`, and differentiate it through `matvec`."""
    return lax.custom_linear_solve(matvec, rhs, lambda _, b: inverse(b), symmetric=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def with_derivative_of(formula: Callable[..., T], value: T, *args: Any) -> T:
    """`value`, found by a faster or safer route, with the derivatives of `formula(*args)`.

    The formula is traced only if a derivative is taken, so it must not close over
    traced values.
    """
    return value


@with_derivative_of.defjvp
def _formula_jvp(formula: Callable[..., T], primals: Any, tangents: Any) -> tuple[T, T]:
    with full_precision():
        _, tangent = jax.jvp(formula, tuple(primals[1:]), tuple(tangents[1:]))
    return with_derivative_of(formula, *primals), tangent
