"""Every fit of the battery, batched and lowered for CUDA. No GPU is needed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from battery import by_row, fit, inputs
from fits import all_rows
from jax.extend.core import Jaxpr

BATCH, N, P = 64, 300, 40
# The largest matrices for which CUDA has a batched kernel.
BATCHED_UP_TO = {"svd": 32, "qr": 128}
# The fits that docs/scale.md lists as looping over the members of a batch.
LOOPING = {"pcr", "svm"}


ON_GPU = jax.make_user_context(False)


@pytest.fixture(autouse=True)
def gpu_tiles(monkeypatch):
    """JAX keys its traces on the context, so those for a CPU are not mixed with these."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with ON_GPU(True):
        yield


def loops(jaxpr):
    """The factorisations with no batched kernel, except in branches taken on demand."""
    used = {id(value) for equation in jaxpr.eqns for value in equation.invars}
    used |= set(map(id, jaxpr.outvars))
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name in BATCHED_UP_TO:
            shape = equation.invars[0].aval.shape
            # Without Q, a QR factorisation stays batched.
            needed = name == "svd" or id(equation.outvars[0]) in used
            many = np.prod(shape[:-2]) > 1
            if needed and many and max(shape[-2:]) > BATCHED_UP_TO[name]:
                yield name, shape
        for value in () if name == "cond" else equation.params.values():
            if isinstance(inner := getattr(value, "jaxpr", value), Jaxpr):
                yield from loops(inner)


@pytest.mark.parametrize("row", all_rows(), ids=lambda row: row.name)
def test_batch_and_gradient_lower_for_cuda(row):
    p = P if row.wide else row.columns
    varying, fixed = (
        by_row(part, lambda values: np.resize(values, (N, *values.shape[1:])))
        for part in inputs(row)
    )
    varying.pop("penalty_factor", None)
    varying["X"] = np.zeros((N, p))
    batch = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct((BATCH, *a.shape), np.float32), varying
    )

    def loss(args):
        return row.output(fit(row, args | fixed), jnp.ones((7, p))).sum()

    found = list(loops(jax.make_jaxpr(jax.vmap(loss))(batch).jaxpr))
    assert bool(found) == (row.name in LOOPING), found

    traced = jax.jit(jax.vmap(jax.value_and_grad(loss))).trace(batch)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert [line for line in products if "HIGHEST, HIGHEST" not in line] == []
    for on_the_host in ("callback", "lapack", "hybrid"):
        assert on_the_host not in text
