"""A regression with standard errors for each group of a long table."""

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

import esljax as esl

from .harness import Race, benchmark, correlated

COLUMNS = ["a", "b", "c", "d"]


def long_table(rng):
    """Sizes are even in their logarithm, so most groups are small. The rows are shuffled."""
    groups = rng.permutation(
        np.repeat(np.arange(5000), np.geomspace(20, 2000, 5000).astype(int))
    )
    X = correlated(rng, len(groups), len(COLUMNS))
    y = X.sum(axis=1) * np.cos(groups) + rng.normal(size=len(X))
    return pd.DataFrame(X, columns=COLUMNS).assign(y=y, group=groups)


def group_race(errors_of, rng):
    data = long_table(rng)

    def ours():
        return esl.by_group(
            esl.ols, "y ~ a + b + c + d", data, "group", summary=True
        ).to_frame()

    def agree(frame, errors):
        assert_allclose(frame.std_error, np.ravel(errors), rtol=1e-8)

    return Race(
        ours, lambda: [errors_of(rows) for _, rows in data.groupby("group")], agree
    )


WORK = "5,000 groups of 20 to 2,000 rows, with standard errors"


@benchmark(WORK, "pandas and statsmodels' `OLS` loop", 10)
def by_matrices(rng):
    import statsmodels.api as sm

    return group_race(
        lambda rows: sm.OLS(rows.y, sm.add_constant(rows[COLUMNS])).fit().bse, rng
    )


@benchmark(WORK, "pandas and statsmodels' formula loop", 10)
def by_formulas(rng):
    import statsmodels.formula.api as smf

    return group_race(lambda rows: smf.ols("y ~ a + b + c + d", rows).fit().bse, rng)
