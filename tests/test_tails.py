"""Tails and quantiles against SciPy, and against closed forms where SciPy underflows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

from esljax._numerics import tails

pytestmark = pytest.mark.quick

DF = np.array([1, 2, 3.5, 10, 19, 21, 58, 1e3, 1e4, 1e6, 1e7, 1e8])
P = np.array([0.9999, 0.9, 0.6, 0.5, 0.4, 0.3, 0.05, 1e-3, 1e-8, 1e-15])
# Every call is padded to this length, so that each function compiles once per dtype.
SIZE = len(DF) ** 2 * len(P)


@pytest.fixture(params=[np.float32, np.float64])
def dtype(request):
    return request.param


def rtol(dtype):
    return 2e-5 if dtype == np.float32 else 2e-8


def rounded(dtype, *arrays):
    return [np.resize(a, SIZE).astype(dtype) for a in np.broadcast_arrays(*arrays)]


def compare(ours, theirs, dtype, *arrays):
    arrays = rounded(dtype, *arrays)
    actual = ours(*arrays)
    assert actual.dtype == dtype
    expected = theirs(*(a.astype(float) for a in arrays))
    assert_allclose(actual, expected, rtol=rtol(dtype), atol=1e-30)


def test_t(dtype):
    x = np.array([1e-3, 0.3, -1, 1.01, 2, 5, -20, 35])[:, None]
    compare(tails.t_log_tails, lambda x, df: stats.f.logsf(x**2, 1, df), dtype, x, DF)
    compare(
        tails.t_quantile, lambda p, df: stats.t.isf(p / 2, df), dtype, P[:, None], DF
    )


def test_chi_squared(dtype):
    x = stats.chi2.isf(P[1:, None], DF)
    compare(tails.chi_squared_log_tail, stats.chi2.logsf, dtype, x, DF)


def test_f(dtype):
    p, dfs = P[:-1, None, None], (DF[:, None], DF)
    compare(tails.f_log_tail, stats.f.logsf, dtype, stats.f.isf(p, *dfs), *dfs)


def test_normal(dtype):
    x = np.array([0.1, -1, 2, 9, 11, 21, 1e3])
    compare(
        tails.normal_log_tails,
        lambda x: np.log(2) + special.log_ndtr(-abs(x)),
        dtype,
        x,
    )
    compare(tails.normal_quantile, lambda p: stats.norm.isf(p / 2), dtype, P[1:])


def test_log_tails_are_right_where_the_tails_underflow(dtype):
    x = np.array([1e2, 1e4, 1e10, 1e20, 1e30, 1e37])[:, None]

    def cauchy(x, _):
        return np.log(2 / np.pi * np.arctan(1 / x))

    def f_of_two(x, _, df):
        return -df / 2 * np.log1p(2 * x / df)

    def t_series(x, df):
        a, z = df / 2, df / (df + x**2)
        head = a * np.log(z) + np.log1p(-z) / 2 - np.log(a) - special.betaln(a, 0.5)
        return head + np.log(special.hyp2f1(a + 0.5, 1, a + 1, z))

    compare(tails.t_log_tails, cauchy, dtype, x, 1)
    compare(tails.t_log_tails, t_series, dtype, x, DF[:9])
    compare(tails.f_log_tail, f_of_two, dtype, x, 2, DF)
    compare(
        tails.chi_squared_log_tail, lambda x, _: np.log1p(x / 2) - x / 2, dtype, x, 4
    )


def test_ends_of_the_range():
    x, df = rounded(float, [0, np.inf, np.nan], 5)
    assert_array_equal(tails.t_log_tails(x, df)[:3], [0, -np.inf, np.nan])
    p, df = rounded(float, [0, 1, 2], 5)
    assert_array_equal(tails.t_quantile(p, df)[:3], [np.inf, 0, np.nan])
