"""The work that is timed. As a script, this does one row on one side and prints its figures."""

import functools
import json
import sys
import time
import warnings
from pathlib import Path

import jax
import numpy as np
from sklearn import decomposition, discriminant_analysis, linear_model, model_selection
from sklearn.pipeline import make_pipeline
from sklearn.utils import resample

import esljax as esl


def table(n=400, p=12):
    """As a user's would be: NumPy's float64, which JAX takes as float32."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p)) + rng.normal(size=(n, 1)) / 2
    y = X @ rng.normal(size=p) / 2 + rng.normal(size=n)
    return X, y, (y + rng.logistic(size=n) > 0).astype(int)


X, Y, LABELS = table()
# As in benchmarks.peers, which this script cannot import beside an older release.
HAS_ALPHA = "alpha" in linear_model.LogisticRegression().get_params()
UNPENALIZED = functools.partial(
    linear_model.LogisticRegression, **({"alpha": 0} if HAS_ALPHA else {"C": np.inf})
)


def analysis(side):
    """Each round drops three more rows, and every other round one more column."""
    for i in range(6):
        rows, columns = slice(400 - 3 * i), slice(12 - i // 2)
        found = side(X[rows, columns], Y[rows], LABELS[rows])
    return found


def our_round(X, y, labels):
    str(esl.summary(esl.ols(X, y), X, y))
    return esl.logistic(X, labels).coef, esl.lasso(X, y, alpha=0.1).coef


def printed_summary():
    table = esl.summary(esl.ols(X, Y), X, Y)
    str(table)
    return table.std_error


def their_round(X, y, labels):
    linear_model.LinearRegression().fit(X, y)
    return UNPENALIZED().fit(X, labels).coef_, linear_model.Lasso(0.1).fit(X, y).coef_


def their_bootstrap():
    draws = (resample(X, LABELS, random_state=i) for i in range(200))
    return np.std([UNPENALIZED().fit(*rows).coef_ for rows in draws], axis=0)


def our_pcr():
    X, y, _ = table(263, 19)
    return esl.grid_search(esl.pcr, X, y, {"n_components": range(1, 15)}, 10).mean_loss


def their_pcr():
    X, y, _ = table(263, 19)
    steps = make_pipeline(decomposition.PCA(), linear_model.LinearRegression())
    grid, loss = {"pca__n_components": range(1, 15)}, "neg_mean_squared_error"
    search = model_selection.GridSearchCV(steps, grid, scoring=loss, cv=10)
    return -search.fit(X, y).cv_results_["mean_test_score"]


def row_counts(fit):
    X, y, _ = table(700)
    for n in range(100, 700):
        predicted = fit(X[:n], y[:n]).predict(X[:n])
    return predicted


def ridge_error(alpha):
    return ((esl.ridge(X, Y, alpha=alpha).predict(X) - Y) ** 2).mean()


# For each row: ours, and scikit-learn's if it has any.
FIRST_CALLS = {
    "`ridge` and `predict`": (
        lambda: esl.ridge(X, Y).predict(X),
        lambda: linear_model.Ridge().fit(X, Y).predict(X),
    ),
    "`lasso` and `predict`": (
        lambda: esl.lasso(X, Y, alpha=0.1).predict(X),
        lambda: linear_model.Lasso(0.1).fit(X, Y).predict(X),
    ),
    "`logistic` and `predict`": (
        lambda: esl.logistic(X, LABELS).predict(X),
        lambda: UNPENALIZED().fit(X, LABELS).predict(X),
    ),
    "`lda` and `predict`": (
        lambda: esl.lda(X, LABELS).predict(X),
        lambda: (
            discriminant_analysis.LinearDiscriminantAnalysis().fit(X, LABELS).predict(X)
        ),
    ),
    "`ols` and a printed `summary`": (
        printed_summary,
        None,
    ),
    "`lasso_cv`": (
        lambda: esl.lasso_cv(X, Y).mean_loss,
        lambda: linear_model.LassoCV(cv=10).fit(X, Y).alpha_,
    ),
    "`bootstrap` of `logistic`, 200 resamples": (
        lambda: (
            esl.bootstrap(esl.logistic, X, LABELS, jax.random.key(0), 200).std_error
        ),
        their_bootstrap,
    ),
    "Gradient of `ridge` in `alpha`": (lambda: jax.grad(ridge_error)(1.0), None),
}
COUNTS = np.random.default_rng(1).poisson(np.exp(Y / 4))


def glm(y, family, *parameters):
    """The family is made late, since the first release has none."""
    return lambda: esl.glm(X, y, family=getattr(esl.families, family)(*parameters)).coef


LOGISTIC = "`logistic`"
FAMILIES = {
    LOGISTIC: lambda: esl.logistic(X, LABELS).coef,
    "`glm`, Gaussian": glm(Y, "Gaussian"),
    "`glm`, Poisson": glm(COUNTS, "Poisson"),
    "`glm`, binomial": glm(LABELS, "Binomial"),
    "`glm`, gamma": glm(COUNTS + 1, "Gamma"),
    "`glm`, Tweedie": glm(COUNTS, "Tweedie", 1.5),
    "`glm`, probit": glm(LABELS, "Binomial", "probit"),
    "`glm`, Huber": glm(Y, "Huber", 1.0),
    "`glm`, negative binomial, theta estimated": glm(COUNTS, "NegativeBinomial"),
}
ANALYSIS = "An analysis, six times, as rows and columns are dropped"
GRID = "`grid_search`, 14 sizes of `pcr`, 10 folds, 263×19"
ROW_COUNTS = "600 row counts through `ridge` and `predict`"
WORK = FIRST_CALLS | {
    **{name: (ours, None) for name, ours in FAMILIES.items()},
    ANALYSIS: (lambda: analysis(our_round), lambda: analysis(their_round)),
    GRID: (our_pcr, their_pcr),
    ROW_COUNTS: (
        lambda: row_counts(esl.ridge),
        lambda: row_counts(linear_model.Ridge().fit),
    ),
}


def figures(function):
    start = time.perf_counter()
    answer = jax.block_until_ready(function())
    seconds, maps = time.perf_counter() - start, Path("/proc/self/maps")
    return {
        "seconds": seconds,
        "maps": len(maps.read_bytes().splitlines()) if maps.exists() else None,
        "answer": np.hstack([*map(np.ravel, jax.tree.leaves(answer))]).tolist(),
        "package": str(Path(esl.__file__).parent.parent),
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore", FutureWarning)
    # Starting the backend is part of importing.
    jax.devices()
    print(json.dumps(figures(WORK[sys.argv[1]][int(sys.argv[2])])))
