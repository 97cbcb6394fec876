"""Looking into what JAX traces and compiles."""

import contextlib
import logging

import jax
from jax.extend.core import Jaxpr


def equations(jaxpr):
    """Every equation of a program, nested ones included."""
    for equation in jaxpr.eqns:
        yield equation
        pending = list(equation.params.values())
        while pending:
            value = pending.pop()
            if isinstance(value, tuple):
                pending += value
            elif isinstance(inner := getattr(value, "jaxpr", value), Jaxpr):
                yield from equations(inner)


def largest_array(function, *args):
    """The most elements in any array that `function` makes. Nothing is computed."""
    program = jax.make_jaxpr(function)(*args).jaxpr
    return max(
        getattr(v.aval, "size", 0) for e in equations(program) for v in e.outvars
    )


@contextlib.contextmanager
def compilations():
    """Collects a message for each program that is compiled."""
    seen = []
    handler = logging.Handler()
    handler.emit = lambda r: (
        r.getMessage().startswith("Compiling") and seen.append(r.getMessage())
    )
    logger = logging.getLogger("jax")
    logger.addHandler(handler)
    try:
        with jax.log_compiles():
            yield seen
    finally:
        logger.removeHandler(handler)
