"""What every step of a pipeline shares."""

from typing import Any

from jaxtyping import Array, Float

from ..._contract.model import Model
from ..._contract.programs import Plan
from ..._contract.tables.schema import Schema

# 2 GiB in float32, before the copies that a fit makes.
_MOST_ENTRIES = 2**29
_MOST_COLUMNS = 2**20


class Step(Model):
    """A map from rows to features, learnt from `X` alone."""

    _plan = Plan("m")
    _from_formula = ()

    @property
    def output_names(self) -> tuple[str, ...] | None:
        """The name of each feature, if the step has any for them."""
        return self._outputs.feature_names

    @property
    def _outputs(self) -> Schema:
        return Schema()

    def transform(self, X: Any) -> Float[Array, "m q"]:
        """The features of each row of `X`."""
        return self._evaluate(type(self).output, X)


def require_room(n_rows: int, n_columns: int, remedy: str) -> None:
    """Refuse a basis that is too large, from its shape alone."""
    if n_columns > _MOST_COLUMNS or n_rows * n_columns > _MOST_ENTRIES:
        raise ValueError(
            f"A basis of {n_columns:,} columns for {n_rows:,} rows is too large to hold: "
            f"the limits are {_MOST_COLUMNS:,} columns and {_MOST_ENTRIES:,} entries. "
            f"{remedy}, or use fewer rows at once."
        )
