"""One fit on one problem: right, flagged or wrong."""

import dataclasses
import functools
import warnings
import zlib
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

import esljax as esl

from . import problems
from .answers import NoAnswer, SeveralOptima

# Errors are relative to the largest entry of an output, and to a derivative's usual size.
VALUE_TOLERANCE, GRADIENT_TOLERANCE = 5e-3, 5e-2
# A derivative this small beside its output counts as zero.
_FLAT = 2e-3
_STEP = 1e-6
# A derivative jumps where a support changes. Float32 may see either side from this near.
_NEAR_KINK = 1e-5


@dataclasses.dataclass(frozen=True)
class Entry:
    """`fit(problem)` gives a status and a list of outputs, and `answer(problem)` the same list."""

    name: str
    fit: Callable
    answer: Callable
    outcome: Callable
    shapes: tuple
    setting: Callable | None = None
    n_outputs: int = 1
    # Columns in which the fit jumps when two equal values part.
    counts_ties: tuple = ()


class Trial(NamedTuple):
    """An ordinary problem has an answer, and no correlation above 0.99."""

    verdict: str
    ordinary: bool
    value_error: float
    gradient_error: float
    description: str


@functools.cache
def _program(entry):
    def run(moving, fixed, cotangents):
        def outputs(moving):
            status, values = entry.fit(problems.Problem("", "", **moving, **fixed))
            return values, status

        values, pull_back, status = jax.vjp(outputs, moving, has_aux=True)
        parts = zip(values, cotangents, strict=True)
        weights = [scale * _pattern(value.shape) for value, scale in parts]
        return status, values, pull_back(weights)[0]

    return jax.jit(run)


def _pattern(shape):
    return np.random.default_rng(0).choice(np.float32([-1, 1]), shape)


def _fitted(entry, problem, sizes):
    fields = {k: v for k, v in vars(problem).items() if not isinstance(v, str)}
    fixed = {k: fields.pop(k) for k in ["queries"] + ["y"] * (problem.y.dtype != float)}
    return jax.device_get(_program(entry)(fields, fixed, 1 / np.float32(sizes)))


def _concrete(entry, problem):
    """Outside jit, a fit has padding and quick routes of its own."""
    fields = {k: v for k, v in vars(problem).items() if not isinstance(v, str)}
    with warnings.catch_warnings(action="ignore", category=esl.FitWarning):
        status, values = entry.fit(problems.Problem("", "", **jax.device_put(fields)))
    return int(status), jax.device_get(values)


def _gradient_error(entry, problem, direction, gradient, sizes, nearby):
    """A kink may lie in any of the `nearby` directions, and not only in the derivative's."""
    ours = sum(np.vdot(gradient[name], change) for name, change in direction.items())

    def error(middle):
        ahead, behind = (
            entry.answer(problems.moved(middle, direction, step))
            for step in (_STEP, -_STEP)
        )
        slopes = np.concatenate(
            [
                np.ravel((a - b) / (2 * _STEP * size) * _pattern(np.shape(a)))
                for a, b, size in zip(ahead, behind, sizes, strict=True)
            ]
        )
        usual = max(np.linalg.norm(slopes), abs(slopes.sum()))
        return abs(ours - slopes.sum()) / (usual + _FLAT * len(slopes) ** 0.5)

    if (here := error(problem)) <= GRADIENT_TOLERANCE:
        return here
    sides = (
        problems.moved(problem, d, s * _NEAR_KINK) for d in nearby for s in (1, -1)
    )
    return min(here, *map(error, sides))


def draw(entry, seed):
    shape = entry.shapes[seed // 40 % len(entry.shapes)]
    problem = problems.draw(seed, shape, entry.outcome)
    rng = np.random.default_rng([seed, zlib.crc32(entry.name.encode())])
    if entry.setting is not None:
        setting = problems.rounded(entry.setting(rng, problem))
        problem = dataclasses.replace(problem, setting=setting)
    return problem, rng


def judge(entry, seed):
    problem, rng = draw(entry, seed)
    try:
        expected = entry.answer(problem)
    except NoAnswer:
        expected = None
    except SeveralOptima:
        return Trial("unjudged", False, np.nan, np.nan, f"seed {seed}")
    sizes = np.ones(entry.n_outputs)
    if expected is not None:
        sizes = np.array([np.abs(values).max() or 1 for values in expected])
    status, values, gradient = _fitted(entry, problem, sizes)
    runs = (int(status), values), _concrete(entry, problem)
    ordinary = expected is not None and problem.design != "correlated 0.999"
    description = (
        f"seed {seed}, {problem.X.shape}, {problem.design}, {problem.weighting} "
        f"weights, {' and '.join(esl.Status(code).name for code, _ in runs)}"
    )
    trusted = [values for code, values in runs if not code]
    if not trusted or expected is None:
        verdict = "wrong" if trusted else "flagged"
        return Trial(verdict, ordinary, np.nan, np.nan, description)
    value_error = np.max(
        [
            np.abs(a - b).max() / size
            for values in trusted
            for a, b, size in zip(values, expected, sizes, strict=True)
        ]
    )
    directions = problems.directions(problem, rng)[: 1 + (entry.setting is not None)]
    for column in problem.X.T[list(entry.counts_ties)]:
        _, places, counts = np.unique(column, return_inverse=True, return_counts=True)
        directions[0]["X"][counts[places] > 1] = 0
    gradient_error = np.max(
        [
            0
            if status
            else _gradient_error(entry, problem, d, gradient, sizes, directions)
            for d in directions
        ]
    )
    right = value_error <= VALUE_TOLERANCE and gradient_error <= GRADIENT_TOLERANCE
    verdict = "wrong" if not right else "right" if len(trusted) == 2 else "flagged"
    return Trial(verdict, ordinary, value_error, gradient_error, description)
