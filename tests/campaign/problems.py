"""Seeded problems with the features of real data. Every value is exact in float32."""

import dataclasses
import functools

import numpy as np
from scipy import signal

N_QUERIES = 24
RARE_SHARE = 0.04


def independent(rng, n, p):
    return rng.normal(size=(n, p))


def correlated(correlation, rng, n, p):
    """Every pair of columns has this correlation, or else every neighbouring pair."""
    own = np.sqrt(1 - correlation) * rng.normal(size=(n, p))
    shared = rng.normal(size=(n, 1))
    if rng.random() < 0.5:
        return np.sqrt(correlation) * shared + own
    steps = np.hstack([shared, np.sqrt(1 + correlation) * own[:, 1:]])
    return signal.lfilter([1], [1, -correlation], steps)


def one_hot(rng, n, p):
    X, levels = rng.normal(size=(n, p)), min(5, p - 1)
    if levels > 1:
        share = 0.6 ** np.arange(levels)
        X[:, :levels] = np.eye(levels)[rng.choice(levels, n, p=share / share.sum())]
    return X


def duplicates(rng, n, p):
    X = rng.normal(size=(n, p))
    X[:, p - p // 3 :] = X[:, : p // 3]
    return X


def heavy_tails(rng, n, p):
    return rng.standard_t(3, size=(n, p))


def raw_units(rng, n, p):
    offsets = 10 ** rng.uniform(-1, 2, p)
    return (correlated(0.5, rng, n, p) + offsets) * 10 ** rng.uniform(-2, 3, p)


DESIGNS = {
    "independent": independent,
    "correlated 0.9": functools.partial(correlated, 0.9),
    "correlated 0.99": functools.partial(correlated, 0.99),
    "correlated 0.999": functools.partial(correlated, 0.999),
    "one-hot": one_hot,
    "duplicates": duplicates,
    "heavy tails": heavy_tails,
    "raw units": raw_units,
}
WEIGHTS = {
    "equal": lambda rng, n: np.ones(n),
    "a fold left out": lambda rng, n: 1.0 * (np.arange(n) * 8 // n != rng.integers(8)),
    "resampled": lambda rng, n: 1.0 * rng.multinomial(n, np.full(n, 1 / n)),
    "uneven": lambda rng, n: rng.uniform(0.5, 2, n),
    "widely varying": lambda rng, n: 10 ** rng.uniform(-2, 2, n),
}


@dataclasses.dataclass(frozen=True)
class Problem:
    """`setting` is the fit's continuous hyperparameter, if it has one."""

    design: str
    weighting: str
    X: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    queries: np.ndarray
    setting: np.ndarray = 1.0

    @property
    def share(self):
        return self.weight / self.weight.sum()


def rounded(values):
    return np.asarray(values, np.float32).astype(float)


def standardized(X):
    spread = X.std(axis=0)
    return (X - X.mean(axis=0)) / np.where(spread > 0, spread, 1)


def _signal(rng, X):
    """A linear function, of unit variance, of at most ten columns."""
    used = rng.permutation(X.shape[1])[:10]
    return standardized(standardized(X[:, used]) @ rng.normal(size=len(used)))


def response(rng, X):
    noise = 10 ** rng.uniform(-1, 0.3) * rng.standard_t(5, size=len(X))
    return rounded((1 + _signal(rng, X) + noise) * 10 ** rng.uniform(-1, 3))


def curve(rng, X):
    x = standardized(X[:, 0])
    return rounded(
        np.sin(2 * x) + x / 2 + rng.uniform(0.1, 0.6) * rng.normal(size=len(X))
    )


def counts(rng, X):
    return 1.0 * rng.poisson(np.exp(rng.uniform(0, 3) + np.tanh(_signal(rng, X))))


def overdispersed(rng, X):
    mean, theta = (
        np.exp(rng.uniform(0, 8) + np.tanh(_signal(rng, X))),
        10 ** rng.uniform(-0.5, 1.5),
    )
    return 1.0 * rng.negative_binomial(theta, theta / (theta + mean))


def survival(rng, X):
    """Whole times, so that some tie, and of which a third are censored."""
    time, censored = rng.exponential(
        [np.exp(-np.tanh(_signal(rng, X))), np.full(len(X), 2)]
    )
    return np.column_stack(
        [np.ceil(rng.uniform(5, 500) * np.minimum(time, censored)), time < censored]
    ).astype(int)


def labels(n_classes, rng, X):
    """Overlapping classes. In one problem of three, the last is rare."""
    utility = np.column_stack([_signal(rng, X) for _ in range(n_classes)])
    utility = rng.uniform(0.5, 2) * utility + rng.gumbel(size=utility.shape)
    lead = utility[:, -1] - utility[:, :-1].max(axis=1)
    share = RARE_SHARE if rng.random() < 1 / 3 else 1 / n_classes
    last = lead > np.quantile(lead, 1 - max(share, 5 / len(X)))
    return np.where(last, n_classes - 1, utility[:, :-1].argmax(axis=1))


two_classes, three_classes = (functools.partial(labels, k) for k in (2, 3))


def draw(seed, shape, outcome):
    """Consecutive seeds go through every pair of a design and a weighting."""
    rng, (n, p) = np.random.default_rng([seed, *shape]), shape
    design, weighting = list(DESIGNS)[seed % 8], list(WEIGHTS)[seed % 5]
    X, queries = np.split(rounded(DESIGNS[design](rng, n + N_QUERIES, p)), [n])
    if design not in ("one-hot", "duplicates"):
        # Without their correlation, queries show an error in any one coefficient.
        queries[::2] = rng.permuted(queries[::2], axis=0)
    weight = rounded(WEIGHTS[weighting](rng, n))
    return Problem(design, weighting, X, outcome(rng, X), weight, queries)


def directions(problem, rng):
    """A change to the data and one to the setting, each as {field: change}."""
    X, y, weight = problem.X, problem.y, problem.weight
    # Moving rows toward one another keeps every exact dependence among the columns.
    toward = rng.normal(size=(len(X), 1)) * (rng.permutation(X) - X)
    # Indicators stay: they can tie hundreds of rows on a margin, which is a kink.
    data = {"X": np.where(np.isin(X, [0, 1]).all(axis=0), 0, toward)}
    if y.dtype == float:
        data["y"] = y.std() * rng.normal(size=y.shape)
    if (weight % 1).any():
        # Whole weights sit on kinks: of leave-one-out error, and of a balanced hinge loss.
        data["weight"] = weight * rng.normal(size=len(X))
    return data, {"setting": problem.setting}


def moved(problem, direction, step):
    changes = {k: getattr(problem, k) + step * d for k, d in direction.items()}
    return dataclasses.replace(problem, **changes)
