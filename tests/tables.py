"""A table with factors, for the tests of frames, formulas and groups."""

import numpy as np
import pandas as pd

LEVELS = ["School", "College", "Advanced"]


def wages(n=240, seed=0):
    """`education` declares an order that is not the sorted one, and `site` is text."""
    rng = np.random.default_rng(seed)
    level, age = rng.integers(3, size=n), rng.uniform(18, 70, n)
    year, site = rng.integers(2003, 2010, n), rng.choice(["west", "east"], n)
    signal = level + np.sin(age / 12) + level * (year - 2006) / 8 + (site == "west") / 2
    hours = rng.uniform(1, 4, n)
    return pd.DataFrame(
        {
            "wage": 5 + signal + rng.normal(size=n) / 2,
            "age": age,
            "year": year,
            "education": pd.Categorical.from_codes(level, LEVELS),
            "site": site,
            "insured": np.where(signal + rng.logistic(size=n) > 1, "yes", "no"),
            "hours": hours,
            "claims": rng.poisson(hours * np.exp(signal / 3)),
        }
    )


def dummies(frame, drop_first=True):
    return pd.get_dummies(frame, drop_first=drop_first).astype(float)
