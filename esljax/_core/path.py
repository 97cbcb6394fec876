"""A sequence of models of one kind, stacked along a leading axis of steps."""

from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float

from .arrays import Names
from .linear import Linear
from .model import Classifier
from .status import Result, is_traced
from .tiling import tiled_vmap


def each_step(
    function: Callable[[Any], Array], models: Any, tile: int | None = None
) -> Array:
    """`function` of each stacked linear model, at most `tile` of them at once."""

    # The steps share a centre. Mapping over it would copy the rows once for each step.
    def one(model: Any) -> Array:
        return function(eqx.tree_at(lambda m: m.center, model, models.center[0]))

    return tiled_vmap(one, models, tile or len(models.center))


class Path(Result):
    """Models along a path. `status` is the worst step's; `path[i].status` is each one's."""

    models: Any

    _parameters = ("models",)

    @property
    def coef(self) -> Float[Array, "steps p ..."]:
        return self.models.coef

    @property
    def intercept(self) -> Float[Array, "steps ..."]:
        return self.models.intercept

    @property
    def df(self) -> Array:
        return self.models.df

    @property
    def feature_names(self) -> Names:
        return self.models.feature_names

    def __len__(self) -> int:
        return self.models.status.shape[-1]

    def __getitem__(self, step: Any) -> Any:
        """The model at one step, which may be traced."""
        self._require_single()
        if not is_traced(step) and not isinstance(step, slice):
            steps = np.asarray(step)
            if np.any((steps < -len(self)) | (steps >= len(self))):
                raise IndexError(f"Step {step} is outside a path of {len(self)} steps.")
        return jax.tree.map(lambda leaf: leaf[step], self.models)

    def __iter__(self) -> Iterator[Any]:
        return (self[step] for step in range(len(self)))

    def __call__(self, x: Any) -> Float[Array, "steps ..."]:
        """Each model's output for one row."""
        return self._each("__call__", x)

    def predict(self, X: Any) -> Any:
        """Each model's predictions, (steps, m)."""
        if isinstance(self.models, Classifier):
            return self.models._labels.decode(self._each("predict_index", X))
        return self._each("predict", X)

    def _each(self, method: str, X: Any) -> Array:
        self._require_single()

        def query(model: Any) -> Array:
            return getattr(model, method)(X)

        if isinstance(self.models, Linear):
            return each_step(query, self.models)
        return jax.vmap(query)(self.models)


class PenaltyPath(Path):
    """A path with one model for each penalty in `alphas`."""

    alphas: Float[Array, "steps"]


class IterativePath(PenaltyPath):
    """A path whose steps each have an iteration count and an optimality residual."""

    @property
    def n_iter(self) -> Array:
        return self.models.n_iter

    @property
    def residual(self) -> Float[Array, "steps"]:
        return self.models.residual
