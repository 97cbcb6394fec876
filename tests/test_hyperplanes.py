"""The perceptron and the support vector classifier."""

import jax
import numpy as np
import pytest
import shared
from checks import assert_derivatives
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model
from sklearn.svm import SVC

import esljax as esl


def rows(n=60, p=3, noise=1.0):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p))
    return X, X[:, 0] - X[:, 1] + noise * rng.normal(size=n) > 0


def libsvm(X, y, C):
    return SVC(kernel="linear", C=C, tol=1e-9).fit(X, y)


def reference_rows(case):
    if case.dataset == "mixture":
        table = shared.columns("mixture.csv")
        return np.column_stack([table["x1"], table["x2"]]), table["y"]
    if case.dataset == "vowel_1_8":
        data = shared.dataset("vowel")
        kept = np.isin(data.y, [1, 8])
        return data.X[kept], data.y[kept]
    return case.data.X, case.data.y


@pytest.mark.quick
@pytest.mark.parametrize(
    "name",
    [
        "mixture_cost_0.01",
        "mixture_cost_1",
        "saheart_std_cost_0.1",
        "vowel_1_8_cost_100",
    ],
)
def test_svm_matches_e1071(name):
    case = shared.reference("svm", name)
    (X, y), expected = reference_rows(case), case.outputs
    separable = case.dataset == "vowel_1_8"
    if separable:
        # libsvm stops with a little slack, which its objective counts a hundredfold.
        expected["objective"] = expected["coef"] @ expected["coef"] / 2
    # Weightless rows and columns of zeros give every case one shape, and so one program.
    (n, p), wide = X.shape, np.zeros((462, 10))
    wide[:n, :p] = X
    expected["coef"] = np.pad(expected["coef"], (0, 10 - p))
    for C in [case.args["cost"]] + [np.inf] * separable:
        model = esl.svm(wide, np.resize(y, 462), C=C, sample_weight=np.arange(462) < n)
        for field in ("coef", "intercept", "margin", "objective"):
            atol = 5e-5 if separable else 2e-6
            assert_allclose(getattr(model, field), expected[field], atol=atol)
        assert_array_equal(
            np.flatnonzero(model.support(wide[:n], y)), expected["support"]
        )


def test_hard_margin_is_flagged_where_classes_overlap():
    with pytest.warns(esl.FitWarning, match="NOT_SEPARABLE"):
        model = esl.svm(*rows(), C=np.inf)
    assert np.isfinite(model.coef).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("unit", [1e-12, 1.0, 1e12])
def test_hard_margin_finds_a_thin_gap_among_repeated_rows_in_any_unit(dtype, unit):
    X, y = rows(noise=0)
    X[:, 0] = np.where(y, 1, -1) * np.maximum(np.abs(X[:, 0]) - 0.8, 0.002)
    X[:, 2] = X[:, 1]
    X[:4], y[:4] = [[0.002, 0, 0]] * 2 + [[-0.002, 0, 0]] * 2, [1, 1, 0, 0]
    model = esl.svm((X * unit).astype(dtype), y, C=np.inf)
    rounding = 100 * np.finfo(dtype).eps
    assert_allclose(model.margin, 0.002 * unit, rtol=rounding)
    scores = model.decision_function(X * unit)
    assert_allclose(scores, 500 * X[:, 0], atol=500 * rounding)


def test_svm_says_when_it_stopped_early():
    with pytest.warns(esl.FitWarning, match="NOT_CONVERGED"):
        esl.svm(*rows(), max_iter=1)


def test_many_classes_are_each_set_against_the_rest():
    X, _ = rows()
    y = (X + X[::-1]).argmax(axis=1)
    model = esl.svm(X, y, C=2.0, n_classes=4)
    peers = [libsvm(X, y == k, 2.0) for k in range(3)]
    intercepts = np.array([peer.intercept_[0] for peer in peers])
    support = np.asarray(model.support(X, y))
    assert_allclose(model.coef.T[:3], [peer.coef_[0] for peer in peers], atol=1e-5)
    assert_allclose(model.intercept[:3], intercepts - intercepts.mean(), atol=1e-5)
    for k, peer in enumerate(peers):
        assert_array_equal(np.flatnonzero(support[:, k]), np.sort(peer.support_))
    assert np.all(model.decision_function(X)[:, 3] == -np.inf)


def test_wide_svm_matches_libsvm_and_finite_differences():
    X, y = rows(14, 40)
    direction = np.random.default_rng(1).normal(size=X.shape)

    def score(step, C):
        model = esl.svm(X + step * direction, y, C=C * (1 + step))
        return model.decision_function(direction)[0]

    program = jax.jit(jax.value_and_grad(score))
    # The smaller C leaves no row on the margin, and the intercept in mid-range.
    y[:] = np.arange(14) % 2
    for C in (1e-3, 0.04, 1e3):
        (value, slope), (ahead, _), (behind, _) = (
            program(h, C) for h in (0.0, 1e-6, -1e-6)
        )
        assert_allclose(
            value, libsvm(X, y, C).decision_function(direction)[0], atol=1e-6
        )
        assert_allclose(slope, (ahead - behind) / 2e-6, rtol=1e-5)


@pytest.mark.parametrize("copies", [1, 10], ids=["few on the margin", "many tied"])
def test_svm_on_many_rows_matches_libsvm_and_finite_differences(copies):
    X, y = rows(3000 // copies)
    peer = libsvm(X, y, 0.01 * copies)
    X, y = np.repeat(X, copies, axis=0), np.repeat(y, copies)
    assert_allclose(esl.svm(X, y, C=0.01).coef, peer.coef_[0], atol=1e-5)
    assert_derivatives(lambda s: esl.svm(X * s, y, C=0.01).coef.sum(), np.ones(3))


def test_svm_has_a_gradient_in_c_alone_under_vmap():
    X, y = rows(14, 40)
    y[:] = np.arange(14) % 2
    planes = jax.vmap(lambda C: esl.svm(X, y, C=C).coef)
    assert_derivatives(lambda C: (planes(C) ** 2).sum(), np.array([0.01, 0.04]))


def test_perceptron_takes_rosenblatts_steps():
    X, y = rows(noise=0)
    model = esl.perceptron(50 + X * [1e-3, 1, 1e3], y)
    peer = linear_model.Perceptron(shuffle=False, tol=None, max_iter=int(model.n_iter))
    Z = (X - X.mean(axis=0)) / X.std(axis=0)
    scores = model.decision_function(50 + X * [1e-3, 1, 1e3])
    assert_allclose(scores, peer.fit(Z, y).decision_function(Z), atol=1e-8)
    assert_array_equal(scores > 0, y)


def test_perceptron_reports_finding_no_plane():
    X, y = rows()
    with pytest.warns(esl.FitWarning, match="no separating hyperplane was found"):
        model = esl.perceptron(X, y, max_iter=20)
    assert model.n_iter == 20
    assert_allclose(model.residual, np.mean(model.predict(X) != y))


def test_perceptron_parts_three_classes_in_a_row_and_keeps_a_start_that_does():
    X, _ = rows()
    y = np.arange(60) % 3
    X[:, 0] += 8 * y
    model = esl.perceptron(X, y)
    assert_array_equal(model.predict(X), y)
    again = esl.perceptron(X, y, init=model)
    assert again.n_iter == 1
    assert_allclose(again.intercept, model.intercept)
