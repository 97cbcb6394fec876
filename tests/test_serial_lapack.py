"""Factorisations in pieces, as older versions of JAX take them on a CPU."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from esljax._numerics.linalg import inverse_root
from esljax._numerics.serial_lapack import cholesky


@pytest.fixture(autouse=True)
def in_pieces(monkeypatch):
    monkeypatch.setattr("esljax._numerics.serial_lapack.LAPACK_WAKES_THREADS", True)


def scatter(p, seed=0):
    rows = np.random.default_rng(seed).normal(size=(2 * p, p))
    return rows.T @ rows / p


def reference(matrix):
    return np.linalg.inv(np.linalg.cholesky(matrix)).T


@pytest.mark.parametrize(
    "p", [32, 128, pytest.param(201, marks=pytest.mark.quick), 254]
)
def test_a_root_and_its_derivative_are_numpys(p):
    matrix, move, step = scatter(p), scatter(p, 1), 1e-6
    root, slope = jax.jit(lambda *at: jax.jvp(inverse_root, *at))((matrix,), (move,))
    assert_allclose(root, reference(matrix), atol=1e-12)
    change = reference(matrix + step * move) - reference(matrix - step * move)
    assert_allclose(slope, change / (2 * step), atol=1e-7)


def test_a_failure_in_either_block_makes_its_own_member_nan():
    matrices = np.stack([scatter(150)] * 3)
    matrices[0, 0, 0] = matrices[1, -1, -1] = -1
    lower = jax.vmap(cholesky)(matrices)
    assert np.isnan(lower[:2]).all()
    assert_allclose(lower[2], np.linalg.cholesky(matrices[2]), atol=1e-12)
