"""A sequence of models of one kind, stacked along a leading axis of steps."""

from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float

from .._numerics.tiling import tiled_vmap
from .forwarding import Forwarding
from .kinds import ADDED
from .linear import Linear
from .model import Classifier
from .status import Result, is_traced


def each_step(
    function: Callable[[Any], Array], models: Any, tile: int | None = None
) -> Array:
    """`function` of each stacked linear model, at most `tile` of them at once."""

    # The steps share a centre. Mapping over it would copy the rows once for each step.
    def one(model: Any) -> Array:
        return function(eqx.tree_at(lambda m: m.center, model, models.center[0]))

    return tiled_vmap(one, models, tile or len(models.center))


class Path(Result, Forwarding):
    """Models along a path. `status` is the worst step's; `path[i].status` is each one's.

    `coef`, `intercept`, `df` and the results of `predict` and its like have a first axis
    of steps. If the fit standardised, `column_scale` has each column's standard deviation.
    """

    models: Any
    column_scale: Float[Array, "p"] | None = eqx.field(
        default=None, kw_only=True, metadata=ADDED
    )

    trainable_fields = ("models",)
    _attributes = (*Forwarding._attributes, "df")

    @property
    def _inner(self) -> Any:
        return self.models

    def __len__(self) -> int:
        return self.models.status.shape[-1]

    def __getitem__(self, step: Any) -> Any:
        """The model at one step, which may be traced. A batch of paths gives a member."""
        if self.status.ndim:
            return super().__getitem__(step)
        if not is_traced(step) and not isinstance(step, slice):
            steps = np.asarray(step)
            if np.any((steps < -len(self)) | (steps >= len(self))):
                raise IndexError(f"Step {step} is outside a path of {len(self)} steps.")
        return jax.tree.map(lambda leaf: leaf[step], self.models)

    def __iter__(self) -> Iterator[Any]:
        self._require_single()
        return (self[step] for step in range(len(self)))

    def _query(self, name: str, X: Any, *args: Any, **kwargs: Any) -> Any:
        self._require_single()
        if name == "predict" and isinstance(self.models, Classifier):
            return self.models._labels.decode(self._query("predict_index", X, **kwargs))

        def query(model: Any) -> Array:
            return getattr(model, name)(X, *args, **kwargs)

        if isinstance(self.models, Linear):
            return each_step(query, self.models)
        return jax.vmap(query)(self.models)


class PenaltyPath(Path, kind="penalty_path"):
    """A path with one model for each penalty in `alphas`."""

    alphas: Float[Array, "steps"]

    # Whether its fit can be given these `alphas`, rather than finding its own.
    _takes_grid = True


class IterativePath(PenaltyPath, kind="iterative_path"):
    """A path whose steps each have an `n_iter` and an optimality `residual`."""

    _attributes = (*Path._attributes, "n_iter", "residual")
