"""Linear regression of an indicator matrix (ESL 4.2)."""

import dataclasses
from typing import Any

from ..._contract.data import Data
from ..._contract.linear import Linear
from ..._contract.model import Classifier
from ..._contract.run import run_closed_form
from ..._contract.sample import classification_sample
from ..._contract.status import Status, flag, worst
from ..._contract.table_calls import takes_formula
from .least_squares import fit_ols


class IndicatorModel(Linear, Classifier, kind="indicator"):
    """Least squares fits to the class indicators. Its scores sum to one."""


@takes_formula
def indicator_regression(
    X: Any,
    y: Any,
    *,
    sample_weight: Any = None,
    classes: Any = None,
    n_classes: int | None = None,
) -> IndicatorModel:
    """Regress each class's 0/1 indicator on `X`, and predict the largest fit (ESL 4.2).

    `X` is (n, p), and `coef` is (p, K) for any number of classes. The scores sum to one,
    but may be negative, so they are not probabilities. With three classes or more, one
    can be masked by its neighbours. The fit is differentiable in `X` and the weights.

    >>> model = esl.indicator_regression(X, labels)
    >>> print(model.coef.shape, f"{model(X[0]).sum():.3f}")
    (3, 2) 1.000
    """
    return run_closed_form(
        _fit, classification_sample(X, y, sample_weight, classes, n_classes)
    )


def _fit(data: Data) -> IndicatorModel:
    indicators = dataclasses.replace(data, unmasked_y=data.indicators, n_classes=None)
    fit = fit_ols(indicators, fit_intercept=True)
    status = worst(fit.status, flag(Status.ONE_CLASS, (data.counts > 0).sum() < 2))
    return IndicatorModel(status, fit.coef, fit.center, fit.level, fit_intercept=True)
