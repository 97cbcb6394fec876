"""The classifiers as estimators."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags

from .._methods.discriminant.gaussian_classes import naive_bayes, qda, rda
from .._methods.discriminant.lda import lda
from .._methods.discriminant.mixture_discriminant import mixture_discriminant
from .._methods.kernels.kernel_svm import kernel_svm
from .._methods.linear.indicator import indicator_regression
from .._methods.linear.logistic import logistic, logistic_cv
from .._methods.linear.perceptron import perceptron
from .._methods.linear.svm import svm
from .._methods.local.density import kernel_density_classifier
from .._methods.local.knn import knn_classifier
from .._methods.local.local_logistic import local_logistic
from ._base import ITERATIVE, LINEAR, Classifier, ProbabilisticClassifier
from ._options import CrossValidated, Penalized, Seeded, Windowed, WithKernel


@dataclass(eq=False, repr=False, kw_only=True)
class Logistic(Penalized, ProbabilisticClassifier):
    """Logistic regression, by `esljax.logistic`. It is unpenalised by default."""

    alpha: float = 0.0
    l1_ratio: float = 0
    tol: float | None = None
    max_iter: int | None = None

    _function = logistic
    _reported = ITERATIVE


@dataclass(eq=False, repr=False, kw_only=True)
class LogisticCV(CrossValidated, ProbabilisticClassifier):
    """Tuned logistic regression, by `esljax.logistic_cv`. A count in `cv` stratifies."""

    alpha_min_ratio: float | None = None
    cv: Any = 5
    l1_ratio: float = 1.0
    tol: float | None = None
    max_iter: int = 100

    _function = logistic_cv
    _reported = ITERATIVE


@dataclass(eq=False, repr=False, kw_only=True)
class IndicatorRegression(Classifier):
    """Least squares on class indicators, by `esljax.indicator_regression`."""

    _function = indicator_regression


@dataclass(eq=False, repr=False, kw_only=True)
class LDA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ProbabilisticClassifier):
    """Linear discriminant analysis and its coordinates, by `esljax.lda`."""

    n_components: int | None = None
    shrinkage: float | str = 0.0
    priors: Any = None

    _function = lda
    _counts_rows = True
    _reported = (*LINEAR, "means", "priors", "explained_variance_ratio")

    @property
    def _n_features_out(self) -> int:
        return self.model_.scaling.shape[1]

    def transform(self, X: Any) -> Float[np.ndarray, "m L"]:
        """Discriminant coordinates: centred, and with unit covariance within classes."""
        return self._query("transform", X)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


@dataclass(eq=False, repr=False, kw_only=True)
class QDA(ProbabilisticClassifier):
    """Quadratic discriminant analysis, by `esljax.qda`."""

    priors: Any = None

    _function = qda
    _counts_rows = True
    _reported = ("means", "priors")


@dataclass(eq=False, repr=False, kw_only=True)
class RDA(ProbabilisticClassifier):
    """Regularised discriminant analysis, by `esljax.rda`."""

    pooling: float = 0.5
    shrinkage: float = 0.0
    priors: Any = None

    _function = rda
    _counts_rows = True
    _reported = ("means", "priors")


@dataclass(eq=False, repr=False, kw_only=True)
class NaiveBayes(ProbabilisticClassifier):
    """Gaussian naive Bayes, by `esljax.naive_bayes`."""

    priors: Any = None
    ddof: float = 0
    variance_floor: float = 1e-9

    _function = naive_bayes
    _counts_rows = True
    _reported = ("means", "priors")


@dataclass(eq=False, repr=False, kw_only=True)
class MixtureDiscriminant(Seeded, ProbabilisticClassifier):
    """A Gaussian mixture for each class, by `esljax.mixture_discriminant`."""

    n_components: int = 2
    covariance: str = "full"
    priors: Any = None
    n_starts: int = 5
    variance_floor: float = 1e-6
    tol: float | None = None
    max_iter: int = 5000

    _function = mixture_discriminant
    _reported = ("n_iter",)


@dataclass(eq=False, repr=False, kw_only=True)
class KernelDensityClassifier(ProbabilisticClassifier):
    """A kernel density for each class, by `esljax.kernel_density_classifier`."""

    bandwidth: Any = None
    kernel: Any = "gaussian"
    naive: bool = False
    priors: Any = None

    _function = kernel_density_classifier
    _counts_rows = True


@dataclass(eq=False, repr=False, kw_only=True)
class Perceptron(Classifier):
    """Rosenblatt's perceptron, by `esljax.perceptron`."""

    max_iter: int = 1000

    _function = perceptron
    _reported = ITERATIVE


@dataclass(eq=False, repr=False, kw_only=True)
class SVM(Classifier):
    """The linear support vector classifier, by `esljax.svm`."""

    C: float = 1.0
    tol: float | None = None
    max_iter: int = 200

    _function = svm
    _reported = ITERATIVE


@dataclass(eq=False, repr=False, kw_only=True)
class KNNClassifier(ProbabilisticClassifier):
    """The vote of the nearest rows, by `esljax.knn_classifier`."""

    k: int = 5
    metric: str = "euclidean"

    _function = knn_classifier
    _counts_rows = True


@dataclass(eq=False, repr=False, kw_only=True)
class LocalLogistic(Windowed, ProbabilisticClassifier):
    """Local likelihood, by `esljax.local_logistic`. The default is `span=0.75`."""

    degree: int = 1
    alpha: float = 0.0
    tol: float | None = None

    _function = local_logistic
    _counts_rows = True


@dataclass(eq=False, repr=False, kw_only=True)
class KernelSVM(WithKernel, Classifier):
    """The support vector classifier with a kernel, by `esljax.kernel_svm`."""

    C: float = 1.0
    tol: float | None = None
    max_iter: int | None = None

    _function = kernel_svm
    _reported = ("intercept", "n_iter")
