"""Each example shows what it claims."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from examples import (
    bias_variance,
    feature_penalties,
    few_shot,
    fitted_layer,
    wrong_labels,
)

pytestmark = pytest.mark.usefixtures("x32")


def test_smoothing_trades_variance_for_bias(tmp_path):
    knn, ridge, formula, simulated = bias_variance.main(
        (1, 8, 55), 200, tmp_path / "a.png"
    )
    for bias, variance, noise, error in (knn, ridge):
        assert bias[-1] > 5 * bias[0]
        assert variance[0] > 5 * variance[-1]
        assert_allclose(noise, 1, atol=0.05)
        assert error.min() < 0.9 * min(error[0], error[-1])
    assert_allclose(formula, simulated, atol=0.02)


def test_many_penalties_beat_the_best_single_one(tmp_path):
    single, tuned, penalties = feature_penalties.main(20, 3, tmp_path / "a.png")
    assert tuned < 0.8 * single
    assert np.median(penalties[:10]) < np.median(penalties[10:]) / 5


def test_few_shot_accuracy_rises_despite_a_failed_task():
    (result,) = few_shot.main([(few_shot.ridge_head, jnp.bfloat16)], 60)
    assert result["after"] > result["before"] + 0.1
    assert (result["traces"], result["failed"], result["finite"]) == (1, 60, True)


def test_fine_tuning_moves_only_the_parameters():
    fitted, tuned, before, after = fitted_layer.main(400)
    assert after < before / 2
    assert np.all(tuned.head.coef != fitted.head.coef)
    for name in ("alpha", "df", "center", "status"):
        assert_array_equal(getattr(tuned.head, name), getattr(fitted.head, name))


def test_influence_finds_the_planted_labels(tmp_path):
    assert wrong_labels.main(tmp_path / "a.png") >= 12
