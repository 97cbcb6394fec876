"""Assessment over four simulated devices. The count is set at start-up, so in a new process."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType
from numpy.testing import assert_allclose
from own_fits import Line, own_ridge, regression

import esljax as esl

X, y = regression()


def test_a_mesh_shares_the_work_and_changes_no_answer():
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "4",
        "JAX_ENABLE_X64": "1",
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    run = subprocess.run(
        [sys.executable, __file__], env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr


def assessments(X, **mesh):
    """No count of members here is a multiple of four."""
    grid, key = {"alpha": [0.1, 1.0, 30.0]}, jax.random.key(0)
    boot = esl.bootstrap(own_ridge, X, y, key, 10, out_of_bag=True, **mesh)
    return (
        esl.cross_validate(own_ridge, X, y, 5, **mesh).predictions,
        esl.grid_search(own_ridge, X, y, grid, 5, **mesh).fold_loss,
        boot.samples,
        boot.error,
    )


def device_number(X, y, *, sample_weight):
    level = jax.lax.axis_index("d").astype(float)
    return Line(jnp.zeros(3), level, jnp.int32(0))


if __name__ == "__main__":
    expected = jax.jit(assessments)(X)
    mesh = jax.make_mesh((4,), ("d",), axis_types=(AxisType.Auto,))
    found = jax.jit(lambda X: assessments(X, mesh=mesh))(X)
    jax.tree.map(assert_allclose, found, expected)

    with jax.set_mesh(mesh := jax.make_mesh((4,), ("d",), (AxisType.Explicit,))):
        rows = jax.device_put(X, jax.P("d"))
        cv = esl.cross_validate(device_number, rows, y, 8, mesh=mesh, batch_size=2)
    assert_allclose(cv.predictions, np.arange(4).repeat(10))
