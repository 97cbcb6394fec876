"""A result that stands in for the model it selected."""

from typing import Any

from jaxtyping import Array

from .status import Result

_FORWARDED = (
    "classes",
    "coef",
    "decision_function",
    "density",
    "feature_names",
    "intercept",
    "log_density",
    "n_features",
    "predict",
    "predict_index",
    "predict_log_proba",
    "predict_proba",
    "transform",
)


class Selected(Result):
    """It has those query methods that `model` has, so a search can itself be assessed."""

    model: Any

    _parameters = ("model",)

    def __call__(self, x: Any) -> Array:
        return self.model(x)

    def __getattr__(self, name: str) -> Any:
        if name not in _FORWARDED:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")
        if self.model is None:
            raise AttributeError(f"{name} needs a model, but refit=False left none.")
        return getattr(self.model, name)
