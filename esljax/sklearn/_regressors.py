"""The regressions as estimators."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from .._contract.status import warn
from .._methods.additive.gam import gam
from .._methods.bases.smoothing_spline import smoothing_spline
from .._methods.kernels.kernel_ridge import kernel_ridge
from .._methods.linear.bridge import bridge
from .._methods.linear.derived_directions import pcr, pls
from .._methods.linear.glm import glm, glm_cv
from .._methods.linear.lasso import elastic_net, lasso, lasso_cv
from .._methods.linear.least_squares import ols
from .._methods.linear.quantile import quantile_regression
from .._methods.linear.ridge import ridge, ridge_cv
from .._methods.linear.subsets import backward_stepwise, best_subset, forward_stepwise
from .._methods.local.knn import knn_regression
from .._methods.local.smoother import local_regression, nadaraya_watson
from ._base import ITERATIVE, LINEAR, Regressor
from ._options import CrossValidated, Penalized, Windowed, WithKernel


@dataclass(eq=False, repr=False, kw_only=True)
class OLS(Regressor):
    """Least squares, by `esljax.ols`."""

    fit_intercept: bool = True

    _function = ols
    _reported = (*LINEAR, "rank")


@dataclass(eq=False, repr=False, kw_only=True)
class Ridge(Penalized, Regressor):
    """Ridge regression, by `esljax.ridge`."""

    alpha: Any = 1.0

    _function = ridge
    _reported = LINEAR


@dataclass(eq=False, repr=False, kw_only=True)
class RidgeCV(CrossValidated, Regressor):
    """Tuned ridge, by `esljax.ridge_cv`. Without `cv`, `criterion` picks the penalty."""

    cv: Any = None
    criterion: str = "loo"
    per_target: bool = False

    _function = ridge_cv
    _reported = LINEAR


@dataclass(eq=False, repr=False, kw_only=True)
class Lasso(Penalized, Regressor):
    """The lasso, by `esljax.lasso`."""

    alpha: Any = 1.0
    tol: float | None = None
    max_iter: int = 10_000

    _function = lasso
    _reported = ITERATIVE


@dataclass(eq=False, repr=False, kw_only=True)
class ElasticNet(Penalized, Regressor):
    """The elastic net, by `esljax.elastic_net`."""

    alpha: Any = 1.0
    l1_ratio: float = 0.5
    tol: float | None = None
    max_iter: int = 10_000

    _function = elastic_net
    _reported = ITERATIVE


@dataclass(eq=False, repr=False, kw_only=True)
class LassoCV(CrossValidated, Regressor):
    """The lasso or elastic net at its best penalty, by `esljax.lasso_cv`."""

    alpha_min_ratio: float | None = None
    cv: Any = 5
    l1_ratio: float = 1.0
    tol: float | None = None
    max_iter: int = 10_000

    _function = lasso_cv
    _reported = ITERATIVE


@dataclass(eq=False, repr=False, kw_only=True)
class _Generalized(Regressor):
    family: Any = "gaussian"
    tol: float | None = None
    max_iter: int | None = None

    _multi_output = False
    _reported: ClassVar[tuple[str, ...]] = ITERATIVE

    def predict(self, X: Any, offset: Any = None) -> np.ndarray:
        """The mean at each row. A fit with an offset needs one here too."""
        return self._query("predict", X, offset=offset)


class _WithOffset(_Generalized):
    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None
    ) -> Self:
        """Fit, and keep the esljax model as `model_`. Weights count repeats."""
        return self._fit(X, y, sample_weight, offset=offset)

    def _options(
        self, X: np.ndarray, y: np.ndarray, offset: Any = None
    ) -> dict[str, Any]:
        return super()._options(X, y) | {"offset": offset}


@dataclass(eq=False, repr=False, kw_only=True)
class GLM(_WithOffset, Penalized):
    """A generalised linear model, by `esljax.glm`."""

    alpha: Any = 0.0
    l1_ratio: float = 0
    column_groups: Any = None

    _function = glm


@dataclass(eq=False, repr=False, kw_only=True)
class GAM(_WithOffset):
    """An additive model, by `esljax.gam`. `smooth` lists indices, and not names."""

    smooth: Any = None
    n_knots: Any = 10
    alpha: Any = None
    max_iter: int = 100

    _function = gam
    _reported = ("alpha", "df", "term_df", "n_iter")


@dataclass(eq=False, repr=False, kw_only=True)
class GLMCV(_Generalized, CrossValidated):
    """A generalised linear model at its best penalty, by `esljax.glm_cv`."""

    alpha_min_ratio: float | None = None
    cv: Any = 5
    l1_ratio: float = 1.0
    column_groups: Any = None

    _function = glm_cv

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        groups: Any = None,
        offset: Any = None,
    ) -> Self:
        """Fit, and keep the esljax model as `model_`. `groups` goes to the splitter."""
        return self._fit(X, y, sample_weight, groups=groups, offset=offset)

    def _options(
        self, X: np.ndarray, y: np.ndarray, groups: Any = None, offset: Any = None
    ) -> dict[str, Any]:
        return super()._options(X, y, groups) | {"offset": offset}


@dataclass(eq=False, repr=False, kw_only=True)
class QuantileRegression(Penalized, Regressor):
    """A linear model of a quantile, by `esljax.quantile_regression`."""

    quantile: float = 0.5
    alpha: Any = 0.0
    max_iter: int | None = None

    _function = quantile_regression
    _multi_output = False
    _reported = ITERATIVE


@dataclass(eq=False, repr=False, kw_only=True)
class Bridge(Penalized, Regressor):
    """Regression under the penalty |b|^q, by `esljax.bridge`."""

    alpha: Any = 1.0
    q: float = 1.0
    tol: float | None = None
    max_iter: int = 1000

    _function = bridge
    _reported = ITERATIVE


@dataclass(eq=False, repr=False, kw_only=True)
class PCR(Regressor):
    """Principal components regression, by `esljax.pcr`."""

    n_components: int = 1
    standardize: bool = False
    fit_intercept: bool = True

    _function = pcr
    _poor_score = True
    _reported = LINEAR


@dataclass(eq=False, repr=False, kw_only=True)
class PLS(Regressor):
    """Partial least squares, by `esljax.pls`."""

    n_components: int = 1
    standardize: bool = False
    fit_intercept: bool = True

    _function = pls
    _reported = LINEAR


@dataclass(eq=False, repr=False, kw_only=True)
class _Subset(Regressor):
    size: int | None = None
    fit_intercept: bool = True

    _multi_output = False
    _reported = (*LINEAR, "support")

    def _solve(
        self, X: np.ndarray, y: np.ndarray, weight: np.ndarray, options: dict[str, Any]
    ) -> Any:
        options["max_size"] = options.pop("size")
        path = super()._solve(X, y, weight, options)
        if self.size is None and len(path.bic) - 1 + self.fit_intercept >= weight.sum():
            warn(
                "So many columns can fit every row, which BIC would choose. Give size."
            )
        return path[np.argmin(path.bic) if self.size is None else self.size]


@dataclass(eq=False, repr=False, kw_only=True)
class BestSubset(_Subset):
    """The best `size` columns, by `esljax.best_subset`. BIC picks the default size."""

    _function = best_subset


@dataclass(eq=False, repr=False, kw_only=True)
class ForwardStepwise(_Subset):
    """The first `size` columns, by `esljax.forward_stepwise`. BIC picks the default size."""

    _function = forward_stepwise


@dataclass(eq=False, repr=False, kw_only=True)
class BackwardStepwise(_Subset):
    """The last `size` columns, by `esljax.backward_stepwise`. BIC picks the default size."""

    _function = backward_stepwise


@dataclass(eq=False, repr=False, kw_only=True)
class KNNRegression(Regressor):
    """The mean of the nearest rows, by `esljax.knn_regression`."""

    k: int = 5
    metric: str = "euclidean"

    _function = knn_regression


@dataclass(eq=False, repr=False, kw_only=True)
class NadarayaWatson(Windowed, Regressor):
    """A kernel average, by `esljax.nadaraya_watson`. The default is `span=0.75`."""

    _function = nadaraya_watson
    _poor_score = True


@dataclass(eq=False, repr=False, kw_only=True)
class LocalRegression(Windowed, Regressor):
    """Local polynomials, by `esljax.local_regression`. The default is `span=0.75`."""

    degree: int = 1

    _function = local_regression


@dataclass(eq=False, repr=False, kw_only=True)
class SmoothingSpline(Regressor):
    """A spline in the one column of `X`, by `esljax.smoothing_spline`."""

    df: Any = None
    alpha: Any = None

    _function = smoothing_spline
    _reported = ("df", "alpha")


@dataclass(eq=False, repr=False, kw_only=True)
class KernelRidge(WithKernel, Regressor):
    """Kernel ridge regression, by `esljax.kernel_ridge`. It has an intercept by default."""

    alpha: Any = 1.0
    fit_intercept: bool = True

    _function = kernel_ridge
    _reported = ("intercept", "bandwidth")
