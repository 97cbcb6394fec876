"""Checks on four simulated devices. `test_sharding` runs this, as the count is set at start-up."""

import re
import sys

import jax
import numpy as np
from checks import linear_data
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose
from sklearn.linear_model import Lasso, LogisticRegression, Ridge

import esljax as esl

X, y, _ = linear_data(400, 3)


def sharded_rows(mesh):
    rows, response, labels = jax.device_put(
        (X, y, y > 0), NamedSharding(mesh, PartitionSpec("d"))
    )
    assert_allclose(
        esl.ridge(rows, response).predict(rows), Ridge().fit(X, y).predict(X)
    )
    peer = LogisticRegression(C=1 / 4, solver="newton-cholesky", tol=1e-12).fit(
        X, y > 0
    )
    assert_allclose(esl.logistic(rows, labels, alpha=0.01).coef, peer.coef_[0])


def members_over_devices(mesh):
    alphas = np.linspace(0.1, 1, 11)
    expected = [Lasso(alpha, tol=1e-12).fit(X, y).coef_ for alpha in alphas]
    fits = esl.batched(
        lambda alpha: esl.lasso(X, y, alpha=alpha), batch_size=2, mesh=mesh
    )
    assert_allclose(fits(alphas).coef, expected, atol=1e-9)
    program = jax.jit(fits).lower(alphas[:8]).compile().as_text()
    assert not re.search("all-reduce|all-gather|all-to-all", program)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_enable_x64", True)
    mesh = jax.make_mesh((4,), ("d",), axis_types=(AxisType[sys.argv[1]],))
    sharded_rows(mesh)
    members_over_devices(mesh)
