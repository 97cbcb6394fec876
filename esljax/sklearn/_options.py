"""Parameters that several estimators share."""

from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np
from sklearn.base import is_classifier
from sklearn.model_selection import check_cv
from sklearn.utils import check_random_state

from ._base import Estimator

_LOESS_SPAN = 0.75


@dataclass(eq=False, repr=False, kw_only=True)
class Seeded(Estimator):
    """`random_state` stands in for `key`."""

    random_state: Any = None

    def _options(self, X: np.ndarray, y: np.ndarray) -> dict[str, Any]:
        options = super()._options(X, y)
        seed = check_random_state(options.pop("random_state")).randint(2**31 - 1)
        return options | {"key": jax.random.key(seed)}


@dataclass(eq=False, repr=False, kw_only=True)
class WithKernel(Estimator):
    bandwidth: Any = None
    kernel: Any = "gaussian"
    degree: int = 3
    n_centers: int | None = None


@dataclass(eq=False, repr=False, kw_only=True)
class Penalized(Estimator):
    penalty_factor: Any = None
    standardize: bool = False
    fit_intercept: bool = True


@dataclass(eq=False, repr=False, kw_only=True)
class CrossValidated(Penalized):
    """`cv` is as in scikit-learn, except that None leaves the choice to the esljax function."""

    alphas: Any = None
    n_alphas: int = 100

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None
    ) -> Self:
        """Fit, and keep the esljax model as `model_`. `groups` goes to the splitter."""
        return self._fit(X, y, sample_weight, groups=groups)

    def _options(
        self, X: np.ndarray, y: np.ndarray, groups: Any = None
    ) -> dict[str, Any]:
        options = super()._options(X, y)
        if groups is not None and not hasattr(options["cv"], "split"):
            raise ValueError("groups needs cv to be a splitter, such as GroupKFold().")
        if (cv := options.pop("cv")) is not None:
            splits = check_cv(cv, y, classifier=is_classifier(self)).split(X, y, groups)
            options["folds"] = _fold_ids(splits, len(X))
        return options

    def _report(self, model: Any) -> None:
        super()._report(model.model)
        for name in ("alphas", "alpha", "alpha_1se", "mean_loss", "std_error"):
            setattr(self, f"{name}_", self._laid_out(name, getattr(model, name)))


def _fold_ids(splits: Any, n: int) -> np.ndarray:
    ids, held_out, complete = np.zeros(n, int), np.zeros(n, int), True
    for fold, (train, test) in enumerate(splits):
        ids[test] = fold
        held_out[test] += 1
        trained = np.zeros(n, bool)
        trained[train] = True
        trained[test] = ~trained[test]
        complete &= bool(trained.all())
    if not complete or (held_out != 1).any():
        raise ValueError(
            "cv must hold out every row once, and train on all the others, as KFold "
            "does. For any other split, use GridSearchCV."
        )
    return ids


@dataclass(eq=False, repr=False, kw_only=True)
class Windowed(Estimator):
    """An estimator must work as constructed, so it has a default window."""

    bandwidth: Any = None
    span: float | None = None
    kernel: Any = "tricube"

    def _options(self, X: np.ndarray, y: np.ndarray) -> dict[str, Any]:
        options = super()._options(X, y)
        if options["bandwidth"] is None and options["span"] is None:
            options["span"] = _LOESS_SPAN
        return options
