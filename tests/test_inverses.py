"""A batch of small matrices, inverted along its last axis, against NumPy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from esljax._numerics.inverses import scaled_inverse

pytestmark = pytest.mark.quick


def grams(count, p):
    rows = np.random.default_rng(0).normal(size=(count, 3 * p, p))
    return rows.mT @ rows


def inverted(matrices):
    sizes = np.diagonal(matrices, axis1=1, axis2=2)
    return jax.jit(jax.vmap(scaled_inverse))(matrices, sizes)


@pytest.mark.parametrize(("count", "p"), [(2, 5), (9, 1), (9, 24), (9, 25)])
@pytest.mark.parametrize(("dtype", "atol"), [("float64", 1e-13), ("float32", 1e-5)])
def test_columns_of_any_units_are_inverted_alike(count, p, dtype, atol):
    plain, unit = grams(count, p), np.geomspace(1e-12, 1e12, p)
    found = inverted((plain * np.outer(unit, unit)).astype(dtype))
    expected = np.linalg.inv(plain)
    root = np.linalg.inv(np.linalg.cholesky(plain)).mT
    assert_allclose(found.matrix * np.outer(unit, unit), expected, rtol=0, atol=atol)
    assert_allclose(found.root * unit[:, None], root, rtol=0, atol=atol)
    size = np.sqrt(np.diagonal(plain, axis1=1, axis2=2))
    scaled = expected * size[:, None] * size[..., None]
    assert_allclose(found.norm, np.linalg.norm(scaled, axis=(1, 2)), rtol=atol)


def test_an_empty_row_gets_zeros_and_an_indefinite_member_fails_alone():
    matrices = grams(6, 4)
    matrices[:, 0] = matrices[:, :, 0] = 0
    matrices[5, 2, 3] = matrices[5, 3, 2] = 1000
    found = inverted(matrices)
    assert_allclose(found.matrix[:5], np.linalg.pinv(matrices[:5]), rtol=0, atol=1e-13)
    assert_array_equal(np.isnan(found.norm), np.arange(6) == 5)
