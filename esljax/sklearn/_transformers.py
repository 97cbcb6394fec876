"""The unsupervised fits as estimators."""

from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Float
from sklearn.base import ClusterMixin
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted

from .._methods.unsupervised.kmeans import kmeans
from .._methods.unsupervised.pca import pca
from ._base import Predictor, Transformer
from ._options import Seeded


@dataclass(eq=False, repr=False, kw_only=True)
class PCA(Transformer):
    """Principal components, by `esljax.pca`."""

    n_components: int | None = None
    standardize: bool = False

    _function = pca
    _reported = ("mean", "explained_variance_ratio")

    def _report(self, model: Any) -> None:
        super()._report(model)
        self.components_ = np.array(model.loadings).T
        self.explained_variance_ = np.array(model.variances)

    def inverse_transform(self, X: Any) -> Float[np.ndarray, "m p"]:
        """The rows that have these scores, and lie in the span of the components."""
        check_is_fitted(self)
        with jax.enable_x64(True):
            return np.array(self.model_.inverse_transform(check_array(X)))


@dataclass(eq=False, repr=False, kw_only=True)
class KMeans(Seeded, ClusterMixin, Predictor, Transformer):
    """K-means clustering, by `esljax.kmeans`."""

    n_clusters: int = 8
    n_starts: int = 10
    tol: float | None = None
    max_iter: int = 1000

    _function = kmeans
    _reported = ("inertia", "n_iter")

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit, and keep the esljax model as `model_`. Weights count repeats, and `y` is ignored."""
        super().fit(X, y, sample_weight)
        self.cluster_centers_, self.labels_ = (
            np.array(self.model_.centers),
            self.predict(X),
        )
        return self
