"""A fit that starts from another model has the same answer and derivative as one that does not."""

import inspect

import jax
import numpy as np
import pytest
from battery import arguments, fit, output
from checks import linear_data
from fits import all_rows
from numpy.testing import assert_allclose
from sklearn.linear_model import Lasso

import esljax as esl

# `kmeans` starts from centres, and they decide its minimum.
ROWS = [
    row
    for row in all_rows()
    if "init" in inspect.signature(row.fit).parameters and row.task != "no_response"
]


@pytest.mark.parametrize("method", ROWS, ids=lambda row: row.name)
def test_a_start_changes_neither_the_answer_nor_its_derivative(method):
    args = arguments(method)
    direction = np.random.default_rng(1).normal(size=args["X"].shape)

    def answer(X, init=None):
        return output(method, args | {"X": X, "init": init})

    ahead, behind = (answer(args["X"] + step * direction) for step in (1e-5, -1e-5))
    for start in args, arguments(method, seed=1):
        init = fit(method, start)
        value, slope = jax.jvp(
            lambda X, init=init: answer(X, init), (args["X"],), (direction,)
        )
        assert_allclose(value, answer(args["X"]), atol=1e-6)
        assert_allclose(slope, (ahead - behind) / 2e-5, atol=1e-4)


def test_a_tuned_fit_is_a_start():
    X, y, _ = linear_data(60, 5)
    tuned = esl.lasso_cv(X, y, n_alphas=5, folds=3)
    warm = esl.lasso(X, y, alpha=0.05, init=tuned)
    assert_allclose(warm.coef, Lasso(0.05, tol=1e-12).fit(X, y).coef_, atol=1e-7)


def test_a_time_and_an_event_take_one_penalty():
    (method,) = (row for row in ROWS if row.fit is esl.cox)
    with pytest.raises(ValueError, match="alpha"):
        fit(method, arguments(method) | {"alpha": np.array([0.1, 0.2])})
