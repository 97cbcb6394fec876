"""Tables 3.2, 3.3, 4.1, 4.2 and 4.3 of the book, and the F test of section 3.2.1.

    python examples/book_tables.py FOLDER

FOLDER holds prostate.data, SAheart.data, vowel.train and vowel.test, from
https://hastie.su.domains/ElemStatLearn/datasets/. This example needs pandas.
"""

import argparse
import io
import re
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import esljax as esl

PROSTATE = ["lcavol", "lweight", "age", "lbph", "svi", "lcp", "gleason", "pgg45"]
HEART = ["sbp", "tobacco", "ldl", "famhist", "obesity", "alcohol", "age"]
HEART_STEPWISE = ["tobacco", "ldl", "famhist", "age"]
DROPPED = ["age", "lcp", "gleason", "pgg45"]
VOWEL = [f"x.{j}" for j in range(1, 11)]

MOST_FIELDS = 32
WORDS = {"t": 1, "true": 1, "present": 1, "f": 0, "false": 0, "absent": 0}


class DataError(Exception):
    """A file is missing or malformed."""


def read(path, names, n_rows):
    """The named columns of a file, which has the book's `n_rows` rows."""
    try:
        # Given several separators, pandas would strip the tab before an unnamed column.
        text = re.sub("[;\t]", ",", path.read_text(encoding="utf-8-sig"))
        cells = pd.read_csv(
            io.StringIO(text),
            engine="python",
            names=range(MOST_FIELDS),
            dtype=str,
            keep_default_na=False,
            skip_blank_lines=False,
        )
        return numbers(cells, names, n_rows)
    except (OSError, ValueError) as error:
        raise DataError(f"{path}: {error}") from None


def numbers(cells, names, n_rows):
    widths, cells = (
        cells.notna().sum(axis=1),
        cells.fillna("").map(lambda s: s.strip(' "')),
    )
    lower = cells.map(str.lower)
    headers = lower.index[
        [all([*row].count(n) == 1 for n in names) for row in lower.values]
    ]
    if headers.empty:
        raise ValueError(f"no header names the columns {', '.join(names)}, once each.")
    header = headers[0]
    rows = lower.index[(lower.index > header) & (lower != "").any(axis=1)]
    for row in rows[widths[rows] != widths[header]]:
        raise ValueError(
            f"line {row + 1} has {widths[row]} fields, not {widths[header]}."
        )
    columns = [list(lower.loc[header]).index(name) for name in names]
    coded = lower.loc[rows, columns].map(lambda text: WORDS.get(text, text))
    table = coded.apply(pd.to_numeric, errors="coerce").to_numpy(float)
    for i, j in np.argwhere(~np.isfinite(table)):
        text = cells.loc[rows[i], columns[j]]
        raise ValueError(f"line {rows[i] + 1}: {names[j]} is {text!r}, not a number.")
    if len(table) != n_rows:
        raise ValueError(f"it has {len(table)} rows, but the book's has {n_rows}.")
    return table


def load(folder):
    return (
        read(folder / "prostate.data", [*PROSTATE, "lpsa", "train"], 97),
        read(folder / "SAheart.data", [*HEART, "chd"], 462),
        read(folder / "vowel.train", [*VOWEL, "y"], 528),
        read(folder / "vowel.test", [*VOWEL, "y"], 462),
    )


def show(title, row_names, columns, digits):
    width = max(map(len, row_names))
    print(f"\n{title}\n" + " " * width + "".join(f"{name:>13}" for name in columns))
    for i, name in enumerate(row_names):
        cells = (f"{float(column[i]):z13.{digits}f}" for column in columns.values())
        print(name.ljust(width) + "".join(cells))


def show_summary(title, names, table, digits):
    columns = {
        "Coefficient": table.estimate,
        "Std. Error": table.std_error,
        "Z Score": table.statistic,
    }
    show(title, ["Intercept", *names], columns, digits)


def split_prostate(prostate):
    """The book standardises over all 97 rows, and then splits them."""
    X, y, train = prostate[:, :-2], prostate[:, -2], prostate[:, -1] == 1
    X = (X - X.mean(axis=0)) / X.std(axis=0, ddof=1)
    return X[train], y[train], X[~train], y[~train]


def least_squares_tables(X, y):
    table = esl.summary(esl.ols(X, y), X, y)
    show_summary("Table 3.2: least squares on the prostate data", PROSTATE, table, 2)
    test = esl.f_test(X, y, drop=[name in DROPPED for name in PROSTATE])
    print(
        f"\nDropping {', '.join(DROPPED)}: F = {test.statistic:.2f} on {test.df:g} and "
        f"{test.df_residual:g} degrees of freedom, p = {test.p_value:.2f}"
    )


def ridge_with_df(X, y, df):
    low, high = 0.0, 100.0 * len(X)
    for _ in range(50):
        model = esl.ridge(X, y, alpha=(alpha := (low + high) / 2))
        low, high = (alpha, high) if model.df > df else (low, alpha)
    return model


def shrinkage_table(X, y, X_test, y_test):
    # The book chose each size by cross-validation. It does not print the lasso's
    # penalty: 0.209 on standardised training columns is the one that gives its column.
    models = {
        "LS": esl.ols(X, y),
        "Best Subset": esl.best_subset(X, y)[2],
        "Ridge": ridge_with_df(X, y, 5),
        "Lasso": esl.lasso(X, y, alpha=0.20905, standardize=True),
        "PCR": esl.pcr(X, y, n_components=7),
        "PLS": esl.pls(X, y, n_components=2),
    }

    def column(model):
        errors = (y_test - np.asarray(model.predict(X_test))) ** 2
        std_error = errors.std(ddof=1) / len(errors) ** 0.5
        return np.r_[model.intercept, model.coef, errors.mean(), std_error]

    show(
        "Table 3.3: subset selection and shrinkage on the prostate data",
        ["Intercept", *PROSTATE, "Test Error", "Std Error"],
        {name: column(model) for name, model in models.items()},
        3,
    )
    print(
        "The book's ridge, PCR and PLS differ a little: it did not centre the training rows."
    )


def vowel_table(train, test):
    fits = {
        "Linear regression": esl.indicator_regression,
        "Linear discriminant analysis": esl.lda,
        "Quadratic discriminant analysis": esl.qda,
        "Logistic regression": esl.logistic,
    }
    models = [fit(train[:, :-1], train[:, -1]) for fit in fits.values()]
    errors = {
        name: [np.mean(model.predict(rows[:, :-1]) != rows[:, -1]) for model in models]
        for name, rows in (("Training", train), ("Test", test))
    }
    show("Table 4.1: error rates on the vowel data", list(fits), errors, 2)


def heart_tables(heart):
    for number, names in (("4.2", HEART), ("4.3", HEART_STEPWISE)):
        X, y = heart[:, [HEART.index(name) for name in names]], heart[:, -1]
        title = f"Table {number}: logistic regression on the heart disease data"
        show_summary(title, names, esl.summary(esl.logistic(X, y), X, y), 3)


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    try:
        prostate, heart, *vowel = load(parser.parse_args(arguments).folder)
    except DataError as error:
        sys.exit(f"error: {error}")
    X, y, *test = split_prostate(prostate)
    least_squares_tables(X, y)
    shrinkage_table(X, y, *test)
    vowel_table(*vowel)
    heart_tables(heart)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
