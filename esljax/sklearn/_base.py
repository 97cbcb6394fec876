"""What every estimator shares: scikit-learn's checks, and NumPy at both ends."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import narwhals.stable.v2 as nw
import numpy as np
from jaxtyping import Float, Shaped
from scipy.sparse import issparse
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    ClassNamePrefixFeaturesOutMixin,
    RegressorMixin,
    TransformerMixin,
)
from sklearn.utils import Tags, check_array
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from .._contract.arrays import as_array, require, warn_if_misaligned
from .._contract.labels import Labels, missing, refuse_response
from .._contract.model import with_schema
from .._contract.sample import unlabelled_sample
from .._contract.status import Status, check
from .._contract.tables.schema import Schema

LINEAR = ("coef", "intercept")
ITERATIVE = (*LINEAR, "n_iter")

_DTYPES = (np.float64, np.float32)


class Estimator(BaseEstimator):
    """A dataclass whose fields are keyword arguments of the fit `_function`."""

    _function: ClassVar[Callable[..., Any]]
    # The model's attributes that get a twin with a trailing underscore.
    _reported: ClassVar[tuple[str, ...]] = ()

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit, and keep the esljax model as `model_`. Weights count repeats."""
        return self._fit(X, y, sample_weight)

    def _fit(self, X: Any, y: Any, sample_weight: Any, **extra: Any) -> Self:
        self.__dict__.pop("model_", None)
        warn_if_misaligned(X=X, y=y, sample_weight=sample_weight, **extra)
        X, y = self._validated(_complete("X", X), _complete("y", y))
        # Nothing here is traced, so float64 can be on for just this thread and call.
        with jax.enable_x64(True):
            labels = self._labels(y)
            weight = self._repeats(_weights(X, sample_weight), y)
            model = self._solve(X, y, weight, self._options(X, y, **extra))
            if int(model.status) >= Status.ONE_CLASS:
                check(model)
            names = tuple(getattr(self, "feature_names_in_", ())) or None
            model = with_schema(model, Schema(names, labels))
            self._report(model)
            # NumPy leaves keep their precision when they are unpickled without x64.
            self.model_ = jax.tree.map(np.array, model)
        return self

    def _validated(self, X: Any, y: Any) -> tuple[np.ndarray, Any]:
        multi_output = self.__sklearn_tags__().target_tags.multi_output
        return validate_data(
            self, X, y, dtype=_DTYPES, ensure_min_samples=2, multi_output=multi_output
        )

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def _labels(self, y: np.ndarray) -> Labels | None:
        return None

    def _repeats(self, weight: np.ndarray, y: np.ndarray) -> np.ndarray:
        return weight

    def _options(self, X: np.ndarray, y: np.ndarray) -> dict[str, Any]:
        """The keywords of the fit, for these rows."""
        return self.get_params(deep=False)

    def _solve(
        self, X: np.ndarray, y: np.ndarray, weight: np.ndarray, options: dict[str, Any]
    ) -> Any:
        return type(self)._function(X, y, sample_weight=weight, **options)

    def _report(self, model: Any) -> None:
        for name in self._reported:
            setattr(self, f"{name}_", self._laid_out(name, getattr(model, name)))

    def _laid_out(self, name: str, value: Any) -> Any:
        """scikit-learn has a row of coefficients for each response or class."""
        if name == "n_iter":
            # scikit-learn wants at least one, even from a closed form.
            return np.maximum(np.array(value), 1)[()]
        return np.array(value).T if name == "coef" else np.array(value)[()]

    def _query(self, method: str, X: Any, **per_row: Any) -> np.ndarray:
        check_is_fitted(self)
        X = validate_data(self, _complete("X", X), dtype=_DTYPES, reset=False)
        with jax.enable_x64(True):
            output = getattr(self.model_, method)(X, **per_row)
        return np.array(output)


class Predictor(Estimator):
    def predict(self, X: Any) -> Shaped[np.ndarray, "m *t"]:
        """The fitted value, the label of the best class or the nearest cluster, at each row."""
        return self._query("predict", X)


class Transformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    """A step that is learned from `X` alone."""

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit, and keep the esljax model as `model_`. Weights count repeats, and `y` is ignored."""
        return self._fit(X, None, sample_weight)

    def _validated(self, X: Any, y: Any) -> tuple[np.ndarray, Any]:
        return validate_data(self, X, dtype=_DTYPES, ensure_min_samples=2), None

    def _solve(
        self, X: np.ndarray, y: np.ndarray, weight: np.ndarray, options: dict[str, Any]
    ) -> Any:
        return type(self)._function(X, sample_weight=weight, **options)

    def transform(self, X: Any) -> Float[np.ndarray, "m q"]:
        """The features of each row."""
        return self._query("transform", X)

    @property
    def _n_features_out(self) -> int:
        return len(self.model_.output_names)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _complete(name: str, values: Any) -> Any:
    """Refuse masks and NaT, which scikit-learn's own checks would read as numbers."""
    if values is None or issparse(values):
        return values
    table = nw.from_native(values, pass_through=True, eager_only=True)
    if isinstance(table, nw.DataFrame) and not any(
        dtype.is_temporal() for dtype in table.schema.dtypes()
    ):
        return values
    entries = np.asarray(as_array(name, values))
    if entries.dtype.kind in "OmM":
        require(name, entries, ~missing(entries), "free of masks, NaN and NaT")
    return values


def _weights(X: np.ndarray, sample_weight: Any) -> Float[np.ndarray, "n"]:
    if sample_weight is None:
        return np.ones(len(X), X.dtype)
    if np.asarray(_complete("sample_weight", sample_weight)).ndim == 0:
        sample_weight = np.full(len(X), sample_weight)
    given = check_array(sample_weight, ensure_2d=False, input_name="sample_weight")
    return np.asarray(unlabelled_sample(X, given).weight)


class Regressor(RegressorMixin, Predictor):
    """A regression of one response or, unless a subclass says otherwise, of several."""

    _multi_output: ClassVar[bool] = True
    # Whether the defaults smooth too much to reach R² of 0.5 on scikit-learn's checks.
    _poor_score: ClassVar[bool] = False

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = self._multi_output
        tags.regressor_tags.poor_score = self._poor_score
        return tags


class Classifier(ClassifierMixin, Predictor):
    """A classifier with a score for each class."""

    # Whether the fit may need n to count rows: for a divisor, a bandwidth or a window.
    _counts_rows: ClassVar[bool] = False

    def _repeats(self, weight: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Boosting passes weights that sum to one, which would be a single row."""
        if not (
            self._counts_rows and np.isclose(weight.sum(), 1) and weight.min() >= 0
        ):
            return weight
        totals = np.bincount(np.searchsorted(self.classes_, y), weight)
        # A class that boosting has all but dropped must still count for a variance.
        scale = max(np.count_nonzero(weight), 2 / totals[totals > 0].min())
        return (weight * scale).astype(weight.dtype)

    def _labels(self, y: np.ndarray) -> Labels:
        check_classification_targets(y)
        self.classes_ = np.unique(y)
        refuse_response(self.classes_, len(y))
        return Labels.of(self.classes_)

    def _options(self, X: np.ndarray, y: np.ndarray) -> dict[str, Any]:
        return super()._options(X, y) | {"classes": self.classes_}

    def _laid_out(self, name: str, value: Any) -> Any:
        """Two classes keep a class axis, of length one."""
        value = super()._laid_out(name, value)
        if name == "coef":
            return np.atleast_2d(value)
        return np.atleast_1d(value) if name == "intercept" else value

    def decision_function(self, X: Any) -> Float[np.ndarray, "m *K"]:
        """Scores, (m, K). Two classes give one, (m,), positive toward `classes_[1]`."""
        return self._query("decision_function", X)


class ProbabilisticClassifier(Classifier):
    """A classifier with probabilities."""

    def predict_proba(self, X: Any) -> Float[np.ndarray, "m K"]:
        """Probabilities, in the order of `classes_`."""
        return self._query("predict_proba", X)

    def predict_log_proba(self, X: Any) -> Float[np.ndarray, "m K"]:
        """Log probabilities, in the order of `classes_`."""
        return self._query("predict_log_proba", X)
