"""Columns of mean zero and variance one (ESL 3.4.1)."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..._contract.data import Data
from ..._contract.run import run_light
from ..._contract.sample import unlabelled_sample
from ..._contract.status import ok_status
from ..._contract.tables.expressions import in_formulas
from ..._contract.tables.schema import Schema
from ..._numerics.centering import centered, root_mean_square
from .step import Step


class Standardizer(Step, kind="standardizer"):
    """`(X - mean) / scale`. `remainder` is what rounding took from `mean`."""

    mean: Float[Array, "p"]
    remainder: Float[Array, "p"]
    scale: Float[Array, "p"]

    @property
    def n_features(self) -> int:
        return self.mean.shape[-1]

    @property
    def _outputs(self) -> Schema:
        return Schema(
            self.schema.column_names(self.n_features), terms=self.schema.terms
        )

    def output(self, X: Float[Array, "m p"]) -> Float[Array, "m p"]:
        return (X - self.mean - self.remainder) / self.scale


@in_formulas
def standardize(X: Any, *, sample_weight: Any = None) -> Standardizer:
    """Learn to give each column mean zero and variance one (ESL 3.4.1).

    `X` is (n, p), and so is `transform(X)`. The variance divides by n, the sum of the
    weights. A constant column is centred and not scaled, and a factor's indicators are left as
    they are. The step is differentiable in `X` and `sample_weight`.

    >>> step = esl.standardize(10 * X + 5)
    >>> print(f"{step.transform(10 * X + 5)[:, 0].std():.3f}", step.mean.shape)
    1.000 (3,)
    """
    sample = unlabelled_sample(X, sample_weight)
    kept = sample.schema.terms and sample.schema.factor_columns(sample.n_columns)
    return run_light(fit_standardizer, sample, kept)


def fit_standardizer(data: Data, kept: Bool[Array, "p"] | None = None) -> Standardizer:
    columns = centered(
        data.X if kept is None else jnp.where(kept, 0, data.X), data.share
    )
    deviation = root_mean_square(columns.values, data.share)
    scale = jnp.where(deviation > 0, deviation, 1)
    return Standardizer(ok_status(), columns.center, columns.remainder, scale)
