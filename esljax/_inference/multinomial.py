"""The information in a logistic fit, for two classes or many (ESL 4.4.1)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._classification.logistic_problem import LogisticModel
from .._core.data import Data, mask_rows
from .._core.linalg import cholesky_inverse, divide, eps, unit_diagonal
from .._core.model import fill
from .._core.status import Status, flag, worst
from .._core.sums import long_dot
from .._core.tiling import n_bytes, tile_size, tiled_vmap
from .gaussian import OFF_OPTIMUM, unexplained
from .geometry import Geometry
from .inputs import Counts


def log_probabilities(data: Data, model: LogisticModel) -> Float[Array, "n K"]:
    """Log probabilities, which stay exact near zero. Rows of no weight get any."""
    scores = model._contrasts(jnp.where(data.live[:, None], data.X, model.center))
    best = jnp.arange(scores.shape[1]) == scores.argmax(axis=1, keepdims=True)
    scores = scores - jnp.where(best, scores, 0).sum(axis=1, keepdims=True)
    return scores - jnp.log1p(jnp.where(best, 0, jnp.exp(scores)).sum(1, keepdims=True))


def own_class(data: Data, log_proba: Float[Array, "n K"]) -> Float[Array, "n"]:
    """Each row's log likelihood."""
    return jnp.where(mask_rows(data.live, data.indicators) > 0, log_proba, 0).sum(
        axis=1
    )


class LogisticFit(NamedTuple):
    """The log odds of J = K − 1 classes against a baseline, in a geometry's coordinates.

    `covariance` runs over the coordinates of each class in turn.
    """

    data: Data
    counts: Counts
    geometry: Geometry
    Z: Float[Array, "n r"]
    estimate: Float[Array, "q J"]
    compared: Bool[Array, "J"]
    proba: Float[Array, "n J"]
    complement: Float[Array, "n J"]
    residual: Float[Array, "n J"]
    covariance: Float[Array, "Jr Jr"]
    log_likelihood: Float[Array, ""]
    n_parameters: Int[Array, ""]
    df: Float[Array, ""]
    status: Int[Array, ""]

    @classmethod
    def of(
        cls, data: Data, model: LogisticModel, precisions: bool, baseline: int = 0
    ) -> "LogisticFit":
        penalised = model.alpha > 0
        model = fill(model, model.status >= Status.SEPARATED, 0)
        present, log_proba = model.present, log_probabilities(data, model)
        others = np.delete(np.arange(len(present)), baseline)
        every = jnp.exp(log_proba)
        rivals = every @ (1 - jnp.eye(len(present), dtype=every.dtype))
        proba, complement = every[:, others], rivals[:, others]
        residual = jnp.where(data.indicators[:, others] > 0, complement, -proba)

        # A row that is all but certain carries no information, however extreme it is.
        informative = data.reweighted(data.weight * (every * rivals).sum(axis=1))
        geometry = Geometry.of(informative, model.fit_intercept)
        Z = mask_rows(data.live, geometry.coordinates(data.X))
        # If the baseline is absent, the first class that is present stands in for it.
        free = present[others] & (present[baseline] | (jnp.cumsum(present[others]) > 1))
        kept = (free[:, None] & geometry.used).ravel()
        unit, factor = unit_diagonal(
            _information(Z, data.share, proba, complement), kept
        )
        inverse = cholesky_inverse(unit)
        singular = ~(jnp.diagonal(inverse).max() * eps(unit) < 1e-2)
        inverse = inverse * factor * factor[:, None]

        counts = Counts.of(data, precisions)
        df, too_few = counts.spare(geometry.rank)
        score = long_dot(residual.T * data.share, Z).ravel()
        allowed = OFF_OPTIMUM / jnp.sqrt(df) + geometry.accuracy + 100 * eps(score)
        log_likelihood = long_dot(data.weight, own_class(data, log_proba))
        astray = (score @ inverse @ score > allowed**2) | jnp.isinf(log_likelihood)
        status = worst(
            model.status,
            too_few,
            flag(Status.NOT_CONVERGED, astray),
            flag(Status.SINGULAR, singular),
            flag(Status.BAD_INPUT, penalised),
        )
        return cls(
            data,
            counts,
            geometry,
            Z,
            _against_baseline(model, baseline)[:, others],
            present[others] & present[baseline],
            proba,
            complement,
            residual,
            jnp.where(singular, jnp.nan, divide(inverse, data.n)),
            log_likelihood,
            kept.sum(dtype=jnp.int32),
            df,
            status,
        )

    def sandwich(self, power: float) -> Float[Array, "Jr Jr"]:
        """The robust covariance, with residuals divided by this power of I − H."""
        residual = self._inflated(power) if power else self.residual
        scores = (residual[:, :, None] * self.Z[:, None]).reshape(len(self.Z), -1)
        influence = scores @ self.covariance
        return long_dot(
            influence.T * (self.data.weight * self.counts.precision), influence
        )

    def leverage(self) -> Float[Array, "n"]:
        """That of one observation in each row, for two classes."""
        weight = self.counts.left_out * (self.proba * self.complement)[:, 0]
        return ((weight[:, None] * self.Z) @ self.covariance * self.Z).sum(axis=1)

    def _inflated(self, power: float) -> Float[Array, "n J"]:
        J, r = self.proba.shape[1], self.Z.shape[1]
        if J == 1:
            rest = unexplained(self.leverage(), self.geometry)
            return self.residual / rest[:, None] ** power
        blocks = self.covariance.reshape(J, r, J, r)

        def one_row(row: tuple[Array, ...]) -> Array:
            # The leverage is the matrix CCᵀL, where CCᵀ is the variance of the indicators
            # and L is that of the scores. Its powers come from the symmetric CᵀLC.
            z, proba, residual, weight = row
            L = weight * jnp.einsum("a,jakb,b->jk", z, blocks, z)
            root = jnp.sqrt(jnp.append(proba, jnp.maximum(1 - proba.sum(), 0)))
            C = (jnp.eye(J, J + 1, dtype=z.dtype) - proba[:, None]) * root
            leverage, vectors = jnp.linalg.eigh(C.T @ L @ C)
            rest = unexplained(leverage, self.geometry)
            gain = 1 / (rest if power == 1 else rest + jnp.sqrt(rest))
            turned = C @ vectors
            return residual + turned @ (gain * (turned.T @ (L @ residual)))

        rows = self.Z, self.proba, self.residual, self.counts.left_out
        return tiled_vmap(one_row, rows, tile_size(n_bytes(blocks) // r))


def _information(
    Z: Float[Array, "n r"], share: Array, proba: Array, complement: Array
) -> Float[Array, "Jr Jr"]:
    """The mean Hessian of the log loss, a class at a time to bound the memory."""
    J, r = proba.shape[1], Z.shape[1]

    def block_row(j: Array) -> Array:
        variance = proba[:, j, None] * jnp.where(jnp.arange(J) == j, complement, -proba)
        weighted = (share[:, None] * variance)[:, :, None] * Z[:, None]
        return long_dot(Z.T, weighted.reshape(len(Z), -1))

    return lax.map(jax.checkpoint(block_row), jnp.arange(J)).reshape(J * r, J * r)


def _against_baseline(model: LogisticModel, baseline: int) -> Float[Array, "q K"]:
    table = model.coef
    if model.fit_intercept:
        table = jnp.concatenate([model.intercept[None], table])
    if table.ndim == 1:
        table = jnp.stack([jnp.zeros_like(table), table], axis=1)
    return table - table[:, baseline, None]
