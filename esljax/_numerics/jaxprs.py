"""What can be read from a traced program, through any wrapper that a user puts around a fit."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Jaxpr, JaxprEqn
from jax.lax.linalg import svd_p
from jaxtyping import Array

_SELF_TUNED = "esljax.self_tuned"
_chunked: weakref.WeakSet[Jaxpr] = weakref.WeakSet()


def _greatest(measure: Callable[[JaxprEqn], int]) -> Callable[[Jaxpr], int]:
    """A function that gives the greatest `measure` of any equation, nested ones included."""
    known: weakref.WeakKeyDictionary[Jaxpr, int] = weakref.WeakKeyDictionary()

    def greatest(jaxpr: Jaxpr) -> int:
        if jaxpr not in known:
            parameters = tuple(v for e in jaxpr.eqns for v in e.params.values())
            inner = _inner_programs(parameters)
            known[jaxpr] = max([0, *map(measure, jaxpr.eqns), *map(greatest, inner)])
        return known[jaxpr]

    return greatest


def _inner_programs(parameter: Any) -> Iterator[Jaxpr]:
    if isinstance(parameter, tuple):
        for part in parameter:
            yield from _inner_programs(part)
    elif isinstance(inner := getattr(parameter, "jaxpr", parameter), Jaxpr):
        yield inner


def n_equations(program: Any) -> int:
    """How many equations a program has, nested ones included."""
    return sum(
        1 + sum(map(n_equations, _inner_programs(tuple(equation.params.values()))))
        for equation in getattr(program, "jaxpr", program).eqns
    )


def _largest_output(equation: JaxprEqn) -> int:
    arrays: list[Any] = [variable.aval for variable in equation.outvars]
    return max([0, *(a.size * a.dtype.itemsize for a in arrays if hasattr(a, "dtype"))])


# The bytes in the largest array that a program makes.
largest_array = _greatest(_largest_output)


def mark_chunked(program: Any) -> None:
    """Note that a vmap runs this program in chunks. What a transform makes of it has no mark."""
    _chunked.update(_inner_programs(program))


def largest_unchunked(program: Jaxpr) -> int:
    """`largest_array`, but for those inside the marked programs that it calls directly."""
    inner = _inner_programs(tuple(v for e in program.eqns for v in e.params.values()))
    sizes = [largest_array(part) for part in inner if part not in _chunked]
    return max([0, *sizes, *map(_largest_output, program.eqns)])


@_greatest
def has_svd(equation: JaxprEqn) -> int:
    return equation.primitive is svd_p


def self_tuned(value: Array) -> Array:
    """`value`, marked as coming from GCV or leave-one-out error, for resampling to see."""
    return checkpoint_name(value, _SELF_TUNED)


@_greatest
def is_self_tuned(equation: JaxprEqn) -> int:
    """Whether a program holds a value marked by `self_tuned`."""
    return equation.params.get("name") == _SELF_TUNED
