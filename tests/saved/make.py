"""Save each case that has no file yet, and record what it gives.

    PYTHONPATH=tests python -m saved.make LABEL

The records go into new files, named with LABEL. A file that has been released is never
changed: it stands for the files that users hold.
"""

import argparse
import datetime
import decimal
import json
from functools import partial

import conftest  # noqa: F401  Enables x64.
import jax
import numpy as np
import pandas as pd

import esljax as esl
from esljax._contract.kinds import KINDS

from . import FOLDER, layout, observe, recorded

rng = np.random.default_rng(0)
rows = rng.normal(size=(18, 2)).round(2)
X = pd.DataFrame(rows, columns=["âge", "dose"])
x = X[["dose"]]
y = (1 + rows @ [2.0, -1.0] + rng.normal(size=18) / 2).round(2)
Y = np.column_stack([y, y[::-1]])
codes = np.arange(18) % 3
three = np.array(["high", "low", "mid"])[codes]
two = codes == 0
outcome = np.column_stack([np.arange(18) // 2, np.arange(18) % 5 > 0])
key = jax.random.key(0)
ALPHAS = np.array([1.0, 0.1, 0.01])


def labelled(*labels, dtype=object):
    return lambda: esl.naive_bayes(X, np.array(labels, dtype)[codes % len(labels)])


def log_density(params, y):
    return jax.scipy.stats.norm.logpdf(
        y, params["mean"], jax.numpy.exp(params["log_sd"])
    )


def simulate(key, X):
    return X[:, 0] + jax.random.normal(key, (len(X),))


def statistic(model):
    return {"slopes": model.coef, "rest": (model.intercept, [model.coef.sum()])}


CASES = {
    "ols": lambda: esl.ols(X, Y),
    "ols_float32": lambda: esl.ols(X.astype("float32"), y, fit_intercept=False),
    "ols_batch_with_failure": lambda: jax.vmap(lambda y: esl.ols(X, y))(
        np.stack([y, y * np.nan, -y])
    ),
    "ridge_path": lambda: esl.ridge_path(X, y, alphas=ALPHAS),
    "ridge_responses": lambda: esl.ridge(X, Y),
    "ridge_cv": lambda: esl.ridge_cv(X, y, alphas=ALPHAS),
    "lasso_path": lambda: esl.lasso_path(X, y, alphas=ALPHAS),
    "lars_path": lambda: esl.lars_path(X, Y, max_steps=3),
    "best_subset": lambda: esl.best_subset(X, y),
    "forward_stepwise": lambda: esl.forward_stepwise(X, y),
    "pls": lambda: esl.pls(X, y, n_components=1),
    "gram_schmidt": lambda: esl.gram_schmidt(X, y),
    "logistic_path": lambda: esl.logistic_path(X, three, alphas=ALPHAS, l1_ratio=0),
    "logistic_cv": lambda: esl.logistic_cv(X, two, alphas=ALPHAS, l1_ratio=0, folds=2),
    "indicator_regression": lambda: esl.indicator_regression(X, codes - 1),
    "lda": lambda: esl.lda(X, three),
    "qda": lambda: esl.qda(X, three.astype(object)),
    "perceptron": lambda: esl.perceptron(X, rows[:, 0] > 0),
    "svm": lambda: esl.svm(X, three),
    "mixture_discriminant": lambda: esl.mixture_discriminant(
        X, two, key=key, covariance="tied", n_starts=1
    ),
    "labels_datetime64": labelled("2020-01-01", "2021-01-01", dtype="M8[ns]"),
    "labels_bytes": labelled(b"a", b"\xff", dtype="S1"),
    "labels_date": labelled(datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)),
    "labels_decimal": labelled(decimal.Decimal("0.10"), decimal.Decimal("0.2")),
    "knn_regression": lambda: esl.knn_regression(X, y, k=3),
    "knn_classifier": lambda: esl.knn_classifier(X, three, k=3, metric="manhattan"),
    "nearest_neighbors": lambda: esl.nearest_neighbors(X, X[:2], k=2),
    "select_bandwidth": lambda: esl.select_bandwidth(x, y, bandwidths=[2.0, 4.0]),
    "local_logistic": lambda: esl.local_logistic(x, two, span=0.9, alpha=0.1),
    "kernel_density": lambda: esl.kernel_density(X),
    "kernel_density_classifier": lambda: esl.kernel_density_classifier(
        X, three, naive=True
    ),
    "smoothing_spline": lambda: esl.smoothing_spline(x, y, alpha=0.5),
    "pipeline": lambda: esl.pipeline(
        partial(esl.natural_spline, df=2),
        esl.polynomial_features,
        partial(esl.radial_basis, n_centers=2),
        esl.ridge,
    )(x, y),
    "pipeline_path": lambda: esl.pipeline(esl.standardize, esl.ridge_path)(
        X, y, alphas=ALPHAS
    ),
    "bag": lambda: esl.bag(esl.ols, X, y, key, n_resamples=3),
    "bag_classifier": lambda: esl.bag(esl.naive_bayes, X, two, key, n_resamples=3),
    "stack": lambda: esl.stack([esl.ols, esl.ridge], X, y, folds=3),
    "stack_classifier": lambda: esl.stack(
        [esl.naive_bayes, esl.lda], X, three, folds=3
    ),
    "grid_search": lambda: esl.grid_search(
        esl.ridge, X, y, {"alpha": ALPHAS, "fit_intercept": [True]}, 3, refit=False
    ),
    "tune": lambda: esl.tune(esl.ridge, X, y, {"alpha": 1.0}, folds=3, n_steps=2),
    "cross_validate": lambda: esl.cross_validate(esl.naive_bayes, X, three, folds=3),
    "bootstrap": lambda: esl.bootstrap(
        esl.ols, X, y, key, 4, statistic, bca=True, out_of_bag=True
    ),
    "permutation_test": lambda: esl.permutation_test(esl.ols, X, y, key, 4),
    "bias_variance": lambda: esl.bias_variance(esl.ols, simulate, X, X[:2], key, 4),
    "degrees_of_freedom": lambda: esl.degrees_of_freedom(
        esl.ols, X, y, full_output=True
    ),
    "information_criteria": lambda: esl.information_criteria(esl.ols, X, y),
    "influence": lambda: esl.influence(esl.ols, X, y, prediction_error=True),
    "maximum_likelihood": lambda: esl.maximum_likelihood(
        log_density, {"mean": 0.0, "log_sd": 0.0}, y
    ),
    "summary": lambda: esl.summary(esl.ols(X, y), X, y),
    "summary_logistic": lambda: esl.summary(esl.logistic(X, three), X, three),
    "diagnostics": lambda: esl.diagnostics(esl.ols(X, y), X, y),
    "predict_interval": lambda: esl.predict_interval(esl.ols(X, y), X, y, X[:2]),
    "moments": lambda: esl.Moments.of(X, Y),
    "moments_of_classes": lambda: esl.Moments.of(X, three, classes=three[:3]),
    "glm": lambda: esl.glm(X, codes, family="poisson", offset=y / 4),
    "glm_path": lambda: esl.glm_path(X, y, alphas=ALPHAS),
    "glm_summary": lambda: esl.summary(esl.glm(X, codes, family="poisson"), X, codes),
    "glm_binomial": lambda: esl.glm(X, two, family=esl.families.Binomial("probit")),
    "glm_gamma": lambda: esl.glm(
        X, codes + 1, family=esl.families.Gamma(link="inverse")
    ),
    "glm_inverse_gaussian": lambda: esl.glm(X, codes + 1, family="inverse_gaussian"),
    "glm_tweedie": lambda: esl.glm_path(
        X, codes, family=esl.families.Tweedie(1.5), alphas=ALPHAS
    ),
    "glm_negative_binomial": lambda: esl.glm(X, codes**3, family="negative_binomial"),
    "glm_huber": lambda: esl.glm(X, y, family=esl.families.Huber(0.5)),
    "quantile_regression": lambda: esl.quantile_regression(X, y, quantile=0.3),
    "cox": lambda: esl.cox(X, outcome, strata=three),
    "cox_summary": lambda: esl.summary(esl.cox(X, outcome), X, outcome),
    "parameter_summary": lambda: esl.summary(CASES["maximum_likelihood"]()),
    "association_scan": lambda: esl.association_scan(x, y, rows),
    "stability_selection": lambda: esl.stability_selection(
        partial(esl.lasso_path, alphas=ALPHAS), X, y, key, 4
    ),
    "formula": lambda: esl.ols(
        "y ~ center(log(dose + 9)) + C(site, reference='mid') + natural_spline(âge, df=2)",
        X.assign(y=y, site=three),
    ),
    "factors": lambda: esl.knn_regression(X.assign(site=three), y, k=3),
    "some_columns": lambda: esl.bspline(X, df=3, columns=["dose"]),
    "anova": lambda: esl.anova(X.assign(site=three), y),
    "by_group": lambda: esl.by_group(esl.ols, X, y, three, summary=True),
    "confusion_matrix": lambda: esl.confusion_matrix(three, three[::-1]),
    "roc_curve": lambda: esl.roc_curve(two, y),
    "gam": lambda: esl.gam(X.assign(site=three), y, n_knots=3),
    "gam_surface": lambda: esl.gam(
        X, codes, family="poisson", smooth=[(0, 1)], n_knots=3, alpha=1.0
    ),
    "gam_summary": lambda: esl.summary(esl.gam(X, y, smooth=[0], n_knots=3), X, y),
    "kernel_ridge": lambda: esl.kernel_ridge(X, Y, bandwidth=[1.0, 2.0]),
    "kernel_ridge_centers": lambda: esl.kernel_ridge(
        X, y, kernel="polynomial", n_centers=4
    ),
    "kernel_svm": lambda: esl.kernel_svm(X, three),
    "kernel_svm_centers": lambda: esl.kernel_svm(
        X, two, kernel="laplacian", n_centers=4
    ),
    "pca": lambda: esl.pca(X, standardize=True),
    "kmeans": lambda: esl.kmeans(X, 3, key),
    "f_test": lambda: esl.f_test(X, y, drop=[0]),
}


def write(path, entries):
    """One entry a line, so that a diff shows which changed."""
    lines = [f'"{name}": {json.dumps(entries[name])}' for name in sorted(entries)]
    with path.open("x") as file:
        file.write("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("label", help="a word for what is new, such as glm")
    label, known = parser.parse_args().label, recorded("fields")
    results = {n: make() for n, make in CASES.items() if n not in recorded("expected")}
    fields = {kind: layout(cls) for kind, cls in KINDS.items() if kind not in known}
    write(FOLDER / f"fields-{label}.json", fields)
    write(
        FOLDER / f"expected-{label}.json", {n: observe(r) for n, r in results.items()}
    )
    for name, result in results.items():
        esl.save(FOLDER / f"{name}.npz", result)
        print("Saved", name)


if __name__ == "__main__":
    main()
