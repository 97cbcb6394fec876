"""Any fit, held with its data so that it can be refitted under new weights."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.arrays import as_array
from .._core.data import Sample, require_rows, unlabelled_sample
from .._core.status import is_traced

Fit = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Refits:
    """`y` stays as it was given: only the fit knows whether it holds labels."""

    fit: Fit
    sample: Sample
    X: Float[Array, "n p"]
    y: Any
    weight: Float[Array, "n"]
    given: tuple[Any, ...]

    @classmethod
    def of(cls, fit: Fit, X: Any, y: Any, sample_weight: Any) -> "Refits":
        if not callable(fit) or hasattr(fit, "status"):
            raise ValueError(
                f"fit must be a function such as esljax.ridge, not {type(fit).__name__}. "
                "Fix its hyperparameters with functools.partial."
            )
        sample, given = (
            unlabelled_sample(X, sample_weight),
            (X,) if y is None else (X, y),
        )
        if y is not None:
            y = as_array("y", y)
            require_rows("y", y, sample)
            y = y if is_traced(y) else np.asarray(y)
        weight = (
            np.ones(len(sample.X), sample.dtype)
            if sample.weight is None
            else sample.weight
        )
        return cls(fit, sample, jnp.asarray(sample.X), y, jnp.asarray(weight), given)

    def __call__(self, weight: Float[Array, "n"]) -> Any:
        """The model under these weights."""
        data = (self.X,) if self.y is None else (self.X, self.y)
        return self.fit(*data, sample_weight=weight)

    def on_all_rows(self) -> Any:
        """The fit as the user would call it, which names any bad concrete value."""
        weight = self.weight if self.sample.weight is None else self.sample.weight
        return self.fit(*self.given, sample_weight=weight)
