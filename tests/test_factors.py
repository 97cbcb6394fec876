"""Categorical and text columns in plain frames."""

from functools import partial

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from checks import exhaustive
from numpy.testing import assert_allclose
from sklearn.linear_model import Lasso, LinearRegression
from sklearn.model_selection import cross_val_predict
from sklearn.neighbors import KNeighborsRegressor
from tables import LEVELS, dummies, wages

import esljax as esl

DATA = wages()
X, y = DATA[["age", "education", "site"]], DATA.wage
NAMES = ("age", "education[College]", "education[Advanced]", "site[west]")
KEY = jax.random.key(0)


@pytest.mark.quick
@pytest.mark.parametrize(
    "frame",
    [
        X,
        pl.from_pandas(X)
        .cast({"education": pl.String})
        .cast({"education": pl.Enum(LEVELS)}),
        pa.Table.from_pandas(X.assign(education=X.education.cat.as_ordered())),
    ],
    ids=["pandas", "polars", "arrow"],
)
def test_levels_are_declared_or_sorted_and_matched_by_value(frame):
    model, expected = esl.ols(frame, y), LinearRegression().fit(dummies(X), y)
    assert model.feature_names == NAMES
    assert_allclose(model.coef, expected.coef_)
    rows = X[X.education != "School"]
    new = rows.assign(education=pd.Categorical(rows.education, LEVELS[::-1])).iloc[
        :, ::-1
    ]
    assert_allclose(model.predict(new), expected.predict(dummies(rows)))
    assert_allclose(model(new.iloc[0]), expected.predict(dummies(rows))[0])
    assert_allclose(
        jax.jit(lambda m: m(new.iloc[0].to_dict()))(model), model.predict(new)[0]
    )


def test_intervals_are_levels_that_can_be_saved(tmp_path):
    binned = pd.DataFrame({"band": pd.cut(DATA.age, [0, 30, 50, 99, 200])})
    esl.save(tmp_path / "model", esl.ols(binned, y))
    model = esl.load(tmp_path / "model")
    assert model.feature_names == ("band[(30, 50]]", "band[(50, 99]]")
    assert_allclose(model.predict(binned), y.groupby(binned.band).transform("mean"))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("column", "message"),
    [
        (
            DATA.age.round(1).astype(str).str.replace(".", ","),
            r"'z'.*like numbers.*'\d+,\d'",
        ),
        (
            DATA.year.astype(str).where(DATA.index != 9, "n/a"),
            "'z'.*like numbers.*'n/a'",
        ),
        (DATA.year.astype(object).where(DATA.index != 9, "n/a"), "'z'.*'n/a'"),
        ([f"id{i}" for i in range(len(DATA))], "'z'.*looks like ids.*'id0'"),
        (DATA.site.where(DATA.index != 9), "'z'.*null in row 9.*missing=.drop."),
        (DATA.age.where(DATA.index != 9), "row 9, column 'z'.*missing=.drop."),
        ("same", "'z'.*needs two levels.*'same'"),
    ],
)
def test_a_column_that_is_no_factor_is_named_with_its_value(column, message):
    with pytest.raises(ValueError, match=message):
        esl.ridge(X.assign(z=column), y)


def test_queries_and_spellings_that_do_not_match_are_named():
    model = esl.ols(X, y)
    with pytest.raises(ValueError, match="'site'.*'north' in row 0.*never saw"):
        model.predict(X.assign(site="north"))
    with pytest.raises(ValueError, match="'site'.*null in row 3"):
        model.predict(X.assign(site=X.site.where(X.index != 3)))
    with pytest.raises(ValueError, match="'age'.*'old'"):
        model.predict(X.assign(age="old"))
    with pytest.warns(esl.FitWarning, match="'east' and 'east '"):
        esl.ols(X.assign(site=X.site.where(X.index != 3, "east ")), y)


def test_a_lasso_drops_incomplete_rows_and_counts_them():
    gaps = X.assign(
        age=X.age.where(X.index % 9 > 0), site=X.site.where(X.index % 50 != 1)
    )
    response = y.where(y.index != 2)
    model = esl.lasso(gaps, response, alpha=0.02, missing="drop")
    kept = gaps.notna().all(axis=1) & response.notna()
    expected = Lasso(0.02, tol=1e-12).fit(dummies(X[kept]), y[kept])
    assert_allclose(model.coef, expected.coef_, atol=1e-8)
    assert model.n_dropped == (~kept).sum() == 33
    assert "n_dropped" in repr(model)
    assert np.isnan(model.predict(gaps)).tolist() == gaps.isna().any(axis=1).tolist()
    with pytest.warns(esl.FitWarning, match="33 rows with missing values"):
        esl.cross_validate(esl.ols, gaps, response, 4, missing="drop")


def test_distances_take_every_level_in_fits_folds_pipelines_and_ensembles():
    scaled = X.assign(age=(X.age - X.age.mean()) / X.age.std(ddof=0))
    wide, peer = dummies(scaled, drop_first=False), KNeighborsRegressor(30)
    knn, expected = partial(esl.knn_regression, k=30), peer.fit(wide, y).predict(wide)
    assert knn(scaled, y).feature_names[1] == "education[School]"
    assert_allclose(knn(scaled, y).predict(scaled), expected)
    assert_allclose(esl.pipeline(esl.standardize, knn)(X, y).predict(X), expected)
    cv = esl.cross_validate(
        lambda *data, **rest: knn(*data, **rest), scaled, y, folds=4
    )
    assert_allclose(cv.predictions, cross_val_predict(peer, wide, y, cv=4))
    bagged = (esl.bag(knn, rows, y, KEY, 3).predict(rows) for rows in (scaled, wide))
    assert_allclose(*bagged)
    distances, _ = esl.nearest_neighbors(scaled, scaled[:5], k=30)
    assert_allclose(distances, peer.kneighbors(wide[:5])[0], atol=1e-7)


def test_steps_pass_factors_through_and_name_their_outputs():
    frame = DATA[["education", "age", "hours"]]
    fit = esl.pipeline(partial(esl.bspline, df=4, columns=["age"]), esl.ols)
    table = esl.summary(fit(frame, y), frame, y)
    expected = smf.ols("wage ~ education + bs(age, df=4) + hours", DATA).fit()
    assert table.terms[1:] == (
        *(f"bspline(age)[{k}]" for k in "1234"),
        *NAMES[1:3],
        "hours",
    )
    assert_allclose(table.std_error, expected.bse.iloc[[0, 3, 4, 5, 6, 1, 2, 7]])
    assert esl.cross_validate(fit, frame, y, folds=3).ok
    step = esl.polynomial_features(frame, standardize=False)
    assert step.output_names == (
        "age",
        "hours",
        "age^2",
        "age*hours",
        "hours^2",
        *NAMES[1:3],
    )
    assert_allclose(step.transform(frame)[:, 3], frame.age * frame.hours)
    with pytest.raises(ValueError, match=r"numeric columns \['age', 'hours'\]"):
        esl.natural_spline(frame, df=3, columns="education")


@pytest.mark.parametrize("absent", LEVELS[:2])
def test_a_level_that_a_fold_lacks_harms_no_other_row(absent):
    formula = "I(1 * (insured == 'yes')) ~ age + education * hours"
    held = (DATA.education == absent) | (DATA.index % 4 == 0)
    data = DATA.assign(
        education=DATA.education.astype(str).where(DATA.education != "School", "A")
    )
    fit = partial(esl.glm, family="binomial")
    cv = esl.cross_validate(
        fit, formula, data, folds=np.where(held, 0, 1 + DATA.index % 2)
    )
    others = held & (DATA.education != absent)
    expected = smf.logit(formula, data[~held]).fit(disp=0).predict(data[others])
    assert cv.ok
    assert_allclose(cv.predictions[others.to_numpy()], expected, rtol=1e-7)


def test_a_resample_that_lacks_a_level_is_left_out_of_that_coefficient_alone():
    frame = pd.DataFrame({"group": np.where(DATA.index < 2, "rare", "common")})
    response = y + 50 * (DATA.index < 2)
    boot = esl.bootstrap(esl.ols, frame.assign(age=DATA.age), response, KEY, 100)
    lost = np.isnan(boot.samples)
    assert boot.n_failed == 0
    assert 3 < lost[:, 0].sum() < 30
    assert not lost[:, 1].any()
    assert_allclose(boot.std_error, np.nanstd(boot.samples, axis=0, ddof=1))
    assert_allclose(
        boot.interval(0.9), np.nanquantile(boot.samples, [0.05, 0.95], axis=0)
    )
    assert boot.interval()[0][0] > 45


ASSESSMENTS = {
    "stack": lambda *data: esl.stack([esl.ols, esl.ridge], *data, folds=3).weights,
    "grid_search": lambda *data: (
        esl.grid_search(esl.ridge, *data, {"alpha": [1.0, 9.0]}, 3).coef
    ),
    "tune": lambda *data: esl.tune(esl.ridge, *data, {"alpha": 1.0}, 3, n_steps=2).coef,
    "influence": lambda *data: jax.tree.leaves(esl.influence(esl.ols, *data))[1],
    "permutation_test": lambda *data: esl.permutation_test(esl.ols, *data, KEY, 5).null,
    "degrees_of_freedom": lambda *data: esl.degrees_of_freedom(esl.ridge, *data),
    "information_criteria": lambda *data: esl.information_criteria(esl.ols, *data).aic,
    "stability": lambda *data: (
        esl.stability_selection(esl.lasso_path, *data, KEY, 4).probability
    ),
    "association_scan": lambda *data: (
        esl.association_scan(*data, DATA[["hours"]]).statistic
    ),
    "residual": lambda *data: (
        esl.bootstrap(esl.ols, *data, KEY, 5, method="residual").samples
    ),
}


@pytest.mark.parametrize("name", ["stack", *map(exhaustive, list(ASSESSMENTS)[1:])])
def test_assessments_take_factors_and_formulas(name):
    expected = ASSESSMENTS[name](dummies(X).to_numpy(), y)
    assert_allclose(ASSESSMENTS[name](X, y), expected, rtol=1e-9)
    assert_allclose(
        ASSESSMENTS[name]("wage ~ age + education + site", DATA), expected, rtol=1e-9
    )


def test_labels_of_an_ordered_categorical_stay_sorted():
    model = esl.lda(
        "education ~ age + wage", DATA.assign(education=X.education.cat.as_ordered())
    )
    assert model.classes.tolist() == sorted(LEVELS)
