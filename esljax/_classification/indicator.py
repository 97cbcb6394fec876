"""Linear regression of an indicator matrix (ESL 4.2)."""

from typing import Any

from .._core.data import Data, classification_sample
from .._core.linear import Linear
from .._core.model import Classifier
from .._core.run import run
from .._core.status import Status, flag
from .._regression.least_squares import fit_ols


class IndicatorModel(Linear, Classifier):
    """Least squares fits to the class indicators. Its scores sum to one."""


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
    return run(_fit, classification_sample(X, y, sample_weight, classes, n_classes))


def _fit(data: Data) -> IndicatorModel:
    Y = data.indicators
    fit = fit_ols(Data(data.unmasked_X, Y, data.weight), fit_intercept=True)
    return IndicatorModel(
        flag(Status.ONE_CLASS, (data.counts > 0).sum() < 2),
        coef=fit.coef,
        center=fit.center,
        level=fit.level,
        fit_intercept=True,
    )
