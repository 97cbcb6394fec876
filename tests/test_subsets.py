import itertools

import numpy as np
import pytest
import shared
from numpy.testing import assert_allclose, assert_array_equal

import esljax as esl

METHODS = {
    "exhaustive": esl.best_subset,
    "forward": esl.forward_stepwise,
    "backward": esl.backward_stepwise,
}
# The shape of the diabetes data, so that tests share its programs.
N, P = 442, 10


def rss(X, y, columns):
    X, y = X[:, list(columns)].astype(float), y.astype(float)
    X, y = X - X.mean(axis=0), y - y.mean()
    X = X / np.maximum(np.linalg.norm(X, axis=0), 1e-300)
    return ((y - X @ np.linalg.lstsq(X, y, rcond=1e-10)[0]) ** 2).sum()


def least_rss(X, y, max_size):
    return [
        min(rss(X, y, c) for c in itertools.combinations(range(X.shape[1]), k))
        for k in range(max_size + 1)
    ]


def tangled(seed, n=N, p=P):
    """Columns whose effects cancel, on which greedy searches go wrong."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 3)) @ rng.normal(size=(3, p)) + rng.normal(size=(n, p)) / 3
    return X, X @ rng.normal(size=p) + rng.normal(size=n)


@pytest.mark.quick
@pytest.mark.parametrize("method", METHODS)
def test_agrees_with_leaps(method):
    case = shared.reference("leaps", f"diabetes_{method}")
    path, expected = METHODS[method](case.data.X, case.data.y), case.outputs
    assert_array_equal(np.asarray(path.support)[1:], expected["support"])
    assert_array_equal(path.df, np.arange(P + 1))
    for name in ("rss", "cp", "bic"):
        assert_allclose(np.asarray(getattr(path, name))[1:], expected[name], rtol=1e-10)
    coef = np.column_stack([path.intercept, path.coef])
    assert_allclose(coef[1:], expected["coef"], rtol=1e-9)


def test_a_shorter_path_keeps_the_full_fits_variance_for_each_response():
    case = shared.reference("leaps", "prostate_exhaustive")
    y = np.column_stack([case.data.y, 3 * case.data.y])
    path = esl.best_subset(case.data.X, y, max_size=5)
    assert_allclose(np.asarray(path.cp)[1:].T, [case.outputs["cp"][:5]] * 2)
    assert_allclose(np.asarray(path.coef)[1:, :, 1], 3 * case.outputs["coef"][:5, 1:])


def test_best_subset_equals_enumeration():
    greedy_lost = 0
    for seed in range(4):
        X, y = tangled(seed)
        expected = np.array(least_rss(X, y, P))
        assert_allclose(esl.best_subset(X, y).rss, expected, rtol=1e-10)
        greedy_lost += np.any(esl.forward_stepwise(X, y).rss > 1.001 * expected)
    assert greedy_lost > 0


def test_dependent_columns_never_count():
    X, y = tangled(5)
    X[:, 7], X[:, 8], X[:, 9] = X[:, 0], 3.0, X[:, 1] - X[:, 2]
    X = X * np.logspace(-8, 8, P)
    assert_allclose(esl.best_subset(X, y).rss, least_rss(X, y, P), rtol=1e-9)
    for fit in METHODS.values():
        path = fit(X, y)
        assert_array_equal(path.df, np.minimum(np.arange(P + 1), 7))
        expected = [rss(X, y, np.flatnonzero(s)) for s in np.asarray(path.support)]
        assert_allclose(path.rss, expected, rtol=1e-9)
        assert_allclose(np.asarray(path.cp)[-1], 8)


def test_backward_stays_right_after_dropping_a_near_copy():
    X, y = tangled(6)
    X[:, 9] = X[:, 0] + 1e-7 * X[:, 9]
    columns, expected = set(range(P)), []
    while columns:
        expected.append(rss(X, y, columns))
        columns = min((columns - {j} for j in columns), key=lambda c: rss(X, y, c))
    found = np.asarray(esl.backward_stepwise(X, y).rss)
    assert_allclose(found[:0:-1], expected, rtol=1e-6)


def test_more_columns_than_rows():
    X, y = tangled(7, n=9, p=24)
    assert_allclose(esl.best_subset(X, y, max_size=3).rss, least_rss(X, y, 3))
    path, columns = esl.forward_stepwise(X, y), []
    for support in np.asarray(path.support)[1:-1]:
        columns.append(min(range(24), key=lambda j: rss(X, y, [*columns, j])))
        assert set(np.flatnonzero(support)) == set(columns)
    assert len(path) == 9
    assert_allclose(path.intercept[-1] + X @ np.asarray(path.coef)[-1], y)
    assert np.isnan(path.cp).all()
    with pytest.raises(ValueError, match="too few rows"):
        esl.backward_stepwise(X, y)


def test_an_exact_fit_has_the_least_bic():
    X, _ = tangled(8)
    path = esl.best_subset(X, 1 + X[:, 2] - X[:, 6])
    assert np.argmin(np.asarray(path.bic)) == 2


def test_an_unfinished_search_says_so():
    with pytest.warns(esl.FitWarning, match="may not be the best"):
        path = esl.best_subset(*tangled(0), max_iter=1)
    assert_array_equal(path.models.status, esl.Status.NOT_CONVERGED)


@pytest.mark.parametrize(
    ("p", "max_size", "message"),
    [(60, None, "limited"), (201, 1, "limited"), (5, 6, "max_size")],
)
def test_sizes_past_the_limit_are_refused(p, max_size, message):
    with pytest.raises(ValueError, match=message):
        esl.best_subset(*tangled(0, p=p), max_size=max_size)
