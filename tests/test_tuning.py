from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from own_fits import Line, own_ridge, regression
from programs import compilations
from scipy.optimize import minimize_scalar
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, cross_val_score

import esljax as esl

X, y = regression()
ALPHAS = [0.1, 1.0, 3.0, 10.0, 100.0]


def on_columns(X, y, *, count, alpha, sample_weight):
    mask = np.arange(3) < count
    return own_ridge(X * mask, y, alpha=alpha, sample_weight=sample_weight)


def peer_losses(alpha, count=3):
    scoring = "neg_mean_squared_error"
    return -cross_val_score(Ridge(alpha), X[:, :count], y, cv=4, scoring=scoring)


@pytest.mark.quick
def test_grid_matches_scikit_learn_and_compiles_once():
    search = esl.grid_search(own_ridge, X, y, {"alpha": ALPHAS}, 4)
    peer = GridSearchCV(
        Ridge(), {"alpha": ALPHAS}, cv=4, scoring="neg_mean_squared_error"
    )
    assert_allclose(search.mean_loss, -peer.fit(X, y).cv_results_["mean_test_score"])
    assert search.params == peer.best_params_
    assert_allclose(search.predict(X), peer.predict(X))
    assert not hasattr(search, "classes")
    with compilations() as compiled:
        other = {"alpha": [2 * alpha for alpha in ALPHAS]}
        esl.grid_search(partial(own_ridge), *regression(1), other, 4)
    assert compiled == []


def test_static_axes_and_the_one_standard_error_rule():
    grid, simplest = (
        {"alpha": ALPHAS, "count": range(1, 4)},
        {"count": "smallest", "alpha": "largest"},
    )
    search = esl.grid_search(on_columns, X, y, grid, 4, one_se=simplest)
    losses = np.array([[peer_losses(a, count) for count in (1, 2, 3)] for a in ALPHAS])
    assert_allclose(search.fold_loss, losses)
    mean = losses.mean(axis=2)
    best = np.unravel_index(mean.argmin(), mean.shape)
    near = np.argwhere(mean <= mean[best] + losses[best].std(ddof=1) / 2)
    row, column = min(near, key=lambda place: (place[1], -place[0]))
    assert (row, column) != best
    assert search.params == {"alpha": ALPHAS[row], "count": column + 1}
    assert_array_equal(search.best_index, best)


def test_failed_candidates_are_passed_over():
    with pytest.warns(esl.FitWarning, match="3 of 5 candidates failed"):
        search = esl.grid_search(
            own_ridge, X, y, {"alpha": [np.nan, 1e3, np.nan, 1.0, np.nan]}, 4
        )
    assert search.ok
    assert search.params == {"alpha": 1.0}
    assert search.n_failed == 3


def test_search_can_be_cross_validated():
    search = partial(esl.grid_search, own_ridge, grid={"alpha": ALPHAS}, folds=3)
    peer = GridSearchCV(
        Ridge(), {"alpha": ALPHAS}, cv=3, scoring="neg_mean_squared_error"
    )
    expected = -cross_val_score(peer, X, y, cv=4, scoring="neg_mean_squared_error")
    nested = jax.jit(lambda X: esl.cross_validate(search, X, y, 4))(X)
    assert_allclose(nested.fold_loss, expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grid": [1.0]}, "grid must map"),
        ({"grid": {"alpha": 1.0}}, "sequence of values"),
        ({"one_se": True}, "which values are simplest"),
        ({"one_se": {"k": "largest"}}, "grid does not have"),
    ],
)
def test_bad_grid_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        esl.grid_search(own_ridge, X, y, **{"grid": {"alpha": ALPHAS}} | change)


def test_tune_finds_the_cross_validated_minimum():
    tuned = esl.tune(own_ridge, X, y, {"alpha": 30.0}, 4, n_steps=200)
    peer = minimize_scalar(
        lambda a: peer_losses(a).mean(), bounds=(0, 30), method="bounded"
    )
    assert_allclose(tuned.history.loss[0], peer_losses(30.0).mean())
    assert_allclose(tuned.loss, peer.fun, rtol=1e-4)
    assert np.all(tuned.history.params["alpha"] > 0)
    assert_allclose(tuned.coef, Ridge(float(tuned.params["alpha"])).fit(X, y).coef_)


def test_tune_names_an_argument_that_has_no_gradient():
    init = {"alpha": 1.0, "count": 2.5}
    with pytest.warns(esl.FitWarning, match=r"no gradient in \['count'\]"):
        esl.tune(on_columns, X, y, init, validation=(X, y), n_steps=1)


def test_tune_backs_away_from_failed_fits():
    def shifted(X, y, *, alpha, shift, sample_weight):
        # The fit fails once the shift passes 1, and the loss is least at 2.
        model = own_ridge(X, y + shift["by"], alpha=alpha, sample_weight=sample_weight)
        status = jnp.where(shift["by"] < 1, 0, esl.Status.SINGULAR.value)
        return Line(model.coef, model.intercept, status)

    tuned = esl.tune(
        shifted,
        X,
        y,
        {"alpha": 1.0, "shift": {"by": -1.0}},
        validation=(X, y + 2),
        positive={"alpha": True, "shift": False},
        optimizer=optax.sgd(2.0),
    )
    assert tuned.ok
    assert 0.95 < tuned.params["shift"]["by"] < 1
    assert tuned.n_failed == jnp.isnan(tuned.history.loss).sum() > 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"init": 1.0}, "init must map"),
        ({"init": {"alpha": 0.0}}, "positive, unless"),
        ({"criterion": "loo"}, "function of the model"),
        ({"positive": {"beta": True}}, "positive must be"),
        ({"validation": (X, y), "folds": 3}, "one or the other"),
        ({"validation": (X, np.r_[np.nan, y[1:]])}, r"In validation: .*y\[0\]"),
    ],
)
def test_bad_tuning_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        esl.tune(own_ridge, X, y, **{"init": {"alpha": 1.0}} | change)
