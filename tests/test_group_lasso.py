"""The group lasso, by its optimality conditions."""

import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_derivatives, exhaustive, linear_data
from numpy.testing import assert_allclose, assert_array_equal

import esljax as esl


def assert_optimal(gradient, coef, groups, l1, l2, atol):
    gradient = gradient + l2 * coef
    for group in np.unique(groups):
        own = groups == group
        weight = l1[own] * own.sum() ** 0.5
        if not weight.any():
            assert_allclose(gradient[own], 0, atol=atol)
        elif coef[own].any():
            slope = weight**2 * coef[own] / np.linalg.norm(weight * coef[own])
            assert_allclose(gradient[own], -slope, atol=atol)
        else:
            assert np.linalg.norm(gradient[own] / weight) <= 1 + atol / weight.min()


@pytest.mark.parametrize(
    ("family", "shape", "l1_ratio", "dtype"),
    [
        ("gaussian", (40, 400), 1.0, float),
        ("poisson", (100, 12), 0.7, "f4"),
        exhaustive("gaussian", (100, 12), 0.7, float),
        exhaustive("gaussian", (100, 900), 0.5, "f4"),
        exhaustive("poisson", (40, 200), 1.0, float),
    ],
)
def test_a_path_meets_the_conditions(family, shape, l1_ratio, dtype):
    X, y, weight = linear_data(*shape)
    rng, p = np.random.default_rng(1), shape[1]
    X, groups = X * 2.0 ** rng.integers(-2, 3, p), rng.integers(p // 3, size=p)
    factor = np.where(groups == groups[-1], 0, rng.uniform(0.5, 2, p))
    y = y if family == "gaussian" else rng.poisson(np.exp(y / 4))
    options = {"sample_weight": weight, "penalty_factor": factor, "l1_ratio": l1_ratio}
    path = esl.glm_path(
        X.astype(dtype), y, family=family, column_groups=groups, n_alphas=12, **options
    )
    assert_array_equal(path.coef[0] != 0, factor == 0)
    assert path.df[-1] > path.df[0]
    gradients = (weight * (path.predict(X) - y)) @ (X - X.mean(axis=0)) / weight.sum()
    for alpha, coef, gradient in zip(
        *map(np.asarray, (path.alphas, path.coef, gradients)), strict=True
    ):
        l1, l2 = alpha * l1_ratio * factor, alpha * (1 - l1_ratio) * factor
        assert_optimal(gradient, coef, groups, l1, l2, 1e-7 if dtype is float else 1e-4)


@pytest.mark.parametrize(
    ("family", "shape"),
    [
        ("gaussian", (50, 6)),
        exhaustive("gaussian", (15, 60)),
        exhaustive("gamma", (50, 6)),
    ],
)
def test_derivatives(family, shape):
    X, y, weight = linear_data(*shape)
    groups = np.arange(shape[1]) // 2

    def total(X, alpha, weight):
        options = {"alpha": alpha, "l1_ratio": 0.9, "sample_weight": weight}
        return jnp.sin(
            esl.glm(
                X, np.exp(y / 2), family=family, column_groups=groups, **options
            ).coef
        ).sum()

    assert_derivatives(total, X, 0.1, weight, second=True)


@pytest.mark.quick
def test_bad_groups_are_named():
    X, y, _ = linear_data(20, 3)
    for options, message in [
        ({"column_groups": [0, 0, 1]}, "l1_ratio"),
        ({"column_groups": [0, 1], "l1_ratio": 1}, "each of 3 columns"),
        ({"column_groups": ["a", None, "a"], "l1_ratio": 1}, r"column_groups\[1\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            esl.glm(X, y, alpha=0.1, **options)


@pytest.mark.parametrize("family", ["gaussian", exhaustive("poisson")])
def test_a_wide_fit_is_flagged_if_float32_loses_its_penalty(family):
    X, y, _ = linear_data(20, 60)
    options = {"family": family, "l1_ratio": 1.0, "column_groups": np.arange(60) // 3}
    data = X.astype("f4"), np.exp(y / 4)
    assert esl.glm(*data, alpha=1e-2, **options).ok
    with pytest.warns(esl.FitWarning, match="raise a penalty, or use float64"):
        esl.glm(*data, alpha=1e-6, **options)
