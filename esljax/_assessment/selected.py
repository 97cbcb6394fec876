"""A result that stands in for the model it selected."""

from typing import Any

from jaxtyping import Array

from .._core.status import Result, Status
from .folds import FOLD_ADVICE

_FORWARDED = (
    "classes",
    "coef",
    "decision_function",
    "feature_names",
    "intercept",
    "predict",
    "predict_index",
    "predict_log_proba",
    "predict_proba",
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
        return getattr(self.model, name)

    def _advice(self, status: Status) -> str:
        return FOLD_ADVICE if status == Status.NOT_FINITE else super()._advice(status)
