"""Every public function has an example, and the example runs."""

import doctest
import functools
import inspect

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import esljax as esl

FUNCTIONS = [
    name
    for name, value in vars(esl).items()
    if inspect.isfunction(value) and not name.startswith("_")
]


def namespace():
    """What the examples take as given: 100 rows, of whose 3 columns the middle is noise."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 3))
    y = X @ [2.0, 0.0, -1.0] + rng.normal(size=100) / 2
    labels = np.where(y + 2 * rng.normal(size=100) > 0, "high", "low")
    modules = {
        "esl": esl,
        "eqx": eqx,
        "functools": functools,
        "jax": jax,
        "jnp": jnp,
        "np": np,
    }
    return modules | {"X": jnp.asarray(X), "y": jnp.asarray(y), "labels": labels}


@pytest.mark.usefixtures("x32")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_example_runs(name):
    docstring = inspect.getdoc(getattr(esl, name))
    example = doctest.DocTestParser().get_doctest(docstring, namespace(), name, None, 0)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert attempted > 0
    assert failed == 0
