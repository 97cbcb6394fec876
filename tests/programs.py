"""Looking into what JAX traces and compiles."""

import contextlib
import logging
import math
import re
from unittest import mock

import jax
from jax.extend.core import Jaxpr


def equations(jaxpr):
    """Every equation of a program, nested ones included."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in nested(equation):
            yield from equations(inner)


def nested(equation):
    pending = list(equation.params.values())
    while pending:
        value = pending.pop()
        if isinstance(value, tuple):
            pending += value
        elif isinstance(inner := getattr(value, "jaxpr", value), Jaxpr):
            yield inner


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


_COLLECTIVE = re.compile(
    r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-\w+|reduce-scatter)\S*\("
)


def collectives(compiled):
    """Each exchange between devices: its largest array's size, and its line of HLO."""
    for line in compiled.as_text().splitlines():
        if found := _COLLECTIVE.search(line):
            shapes = re.findall(r"\[([\d,]*)\]", found[1])
            sizes = (math.prod(map(int, re.findall(r"\d+", s))) for s in shapes)
            yield max(sizes), line.strip()


_ON_GPU = jax.make_user_context(False)


@contextlib.contextmanager
def as_on_gpu():
    """A GPU's tiles and algorithms. JAX keys its traces on the context, so none are mixed."""
    with mock.patch.object(jax, "default_backend", return_value="gpu"), _ON_GPU(True):
        yield
