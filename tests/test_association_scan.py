import jax
import numpy as np
import pytest
import statsmodels.api as sm
from checks import assert_derivatives, exhaustive
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import esljax as esl
from esljax import Status
from examples import association_scan as example
from examples import gene_counts


def with_marker(covariates, marker):
    return np.column_stack([np.ones(len(marker)), covariates, marker]).astype(float)


def test_responses_agree_with_statsmodels_and_an_empty_one_is_flagged(x32):
    X, responses = example.simulate_responses(np.random.default_rng(0), 40, 300, 4)
    responses[:, -1] = np.nan
    scan = esl.association_scan(X[:, 1:], responses, X[:, :1], test="wald")
    design = sm.add_constant(X.astype(float))
    fits = (
        sm.OLS(y, design, missing="drop").fit() for y in responses.T[:-1].astype(float)
    )
    expected = np.log([fit.pvalues[1] for fit in fits])
    assert_allclose(scan.log_p_value[0, :-1], expected, rtol=1e-5, atol=1e-5)
    assert_array_equal(scan.status[0], [0] * 39 + [Status.TOO_FEW_ROWS])


def test_constant_and_separating_markers_are_flagged_and_harm_no_others(x32):
    covariates, markers, disease = example.simulate_markers(
        np.random.default_rng(0), 8, 300
    )
    scan = jax.device_get(
        esl.association_scan(covariates, disease, markers, "binomial", "wald")
    )
    assert_array_equal(scan.status, [0, Status.SINGULAR, Status.SEPARATED, *[0] * 5])
    assert np.isnan(scan.log_p_value[1:3]).all()
    fits = [
        sm.Logit(disease, with_marker(covariates, g)).fit(disp=False)
        for g in markers.T[scan.ok]
    ]
    expected = np.log([fit.pvalues[-1] for fit in fits])
    assert_allclose(scan.log_p_value[scan.ok], expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", ["Poisson", exhaustive("Gamma")])
def test_score_tests_in_chunks_match_the_formula(name, monkeypatch):
    monkeypatch.setattr("esljax._methods.inference.scan._HOST_BYTES", 200 * 4 * 4)
    monkeypatch.setattr("esljax._methods.inference.score_test.tile_size", lambda _: 2)
    monkeypatch.setattr(
        "esljax._numerics.tiling.tile_size", lambda size: 3 if size > 99 else 70
    )
    rng = np.random.default_rng(0)
    X, G = (
        rng.normal(size=(200, 2)).astype("f4"),
        rng.normal(size=(200, 7)).astype("f4"),
    )
    G[:, 1] += 1e4
    G[:, 2] = X[:, 0] + G[:, 2] / 1000
    G[:, 4], G[3, 5] = X[:, 0] - 2 * X[:, 1], np.nan
    offset, y = rng.normal(size=200), 1.0 + rng.poisson(np.exp(X[:, 0] + G[:, 0] / 2))
    y[0] = G[0, 6] = np.nan
    scan = jax.device_get(
        esl.association_scan(X, y, G, name.lower(), offset=offset / 3)
    )
    assert_array_equal(scan.status, [0, 0, 0, 0, Status.SINGULAR, Status.BAD_INPUT, 0])
    design, family = (
        sm.add_constant(X[1:].astype(float)),
        getattr(sm.families, name)(sm.families.links.Log()),
    )
    null = sm.GLM(y[1:], design, family, offset=offset[1:] / 3).fit(tol=1e-13)
    root = np.sqrt(family.weights(null.mu))[:, None]
    rest = root * G[1:, scan.ok]
    rest -= root * design @ np.linalg.lstsq(root * design, rest)[0]
    expected = (
        null.resid_pearson @ rest / np.linalg.norm(rest, axis=0) / null.scale**0.5
    )
    assert_allclose(scan.statistic[scan.ok], expected, rtol=1e-3, atol=1e-3)


@pytest.mark.exhaustive
def test_a_scan_with_no_covariates_and_its_derivatives():
    rng = np.random.default_rng(0)
    G, y, X = rng.normal(size=(50, 3)), rng.normal(size=50), rng.normal(size=(50, 2))
    expected = [stats.pearsonr(g, y).pvalue for g in G.T]
    assert_allclose(esl.association_scan(None, y, G, test="wald").p_value, expected)

    def total(X, y, G):
        return esl.association_scan(X, jax.numpy.exp(y), G, "poisson").log_p_value.sum()

    assert_derivatives(total, X, y, G)


def test_genes_with_no_effect_have_uniform_p_values(x32):
    X, counts, offset, affected = gene_counts.simulate(np.random.default_rng(0), 1000)
    p_values, status = map(np.asarray, gene_counts.fit_genes(X, counts, offset))
    assert not status.any()
    assert stats.kstest(p_values[~affected], "uniform").pvalue > 0.01
    assert np.median(p_values[affected]) < 1e-3
