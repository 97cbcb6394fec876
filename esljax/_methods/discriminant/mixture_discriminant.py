"""Bayes' rule with a Gaussian mixture for each class (ESL 12.7)."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..._contract.data import Data
from ..._contract.labels import name_classes
from ..._contract.run import run_optimized
from ..._contract.sample import classification_sample
from ..._contract.status import Status, worst
from ..._contract.table_calls import takes_formula
from ..unsupervised.mixture import (
    COLLAPSE_ADVICE,
    EMSettings,
    GaussianMixture,
    em_settings,
    fit_mixture,
    mixture_shape,
    standardized_design,
)
from .bayes import BayesClassifier, class_priors, prior_setting


class MixtureClassifier(BayesClassifier, kind="mixture_classifier"):
    """`mixtures` is a batch of `GaussianMixture`, with one member for each class."""

    mixtures: GaussianMixture

    trainable_fields = ("mixtures",)

    @property
    def n_features(self) -> int:
        return self.mixtures.n_features

    @property
    def n_iter(self) -> Int[Array, ""]:
        """The most steps that any class took."""
        return self.mixtures.n_iter.max(axis=-1)

    @property
    def residual(self) -> Float[Array, ""]:
        """The largest residual of any class."""
        return self.mixtures.residual.max(axis=-1)

    def _log_densities(self, X: Float[Array, "m p"]) -> Float[Array, "m K"]:
        return jax.vmap(lambda mixture: mixture.output(X), out_axes=1)(self.mixtures)

    def _advice(self, status: Status) -> str:
        if status != Status.COLLAPSED:
            return super()._advice(status)
        collapsed = self.mixtures.status == Status.COLLAPSED.value
        return f"in {name_classes(self.classes, collapsed)}, {COLLAPSE_ADVICE}"


@takes_formula
def mixture_discriminant(
    X: Any,
    y: Any,
    *,
    n_components: int = 2,
    key: Array | None = None,
    covariance: str = "full",
    priors: Any = None,
    n_starts: int = 5,
    variance_floor: Any = 1e-6,
    sample_weight: Any = None,
    classes: Any = None,
    n_classes: int | None = None,
    init: MixtureClassifier | None = None,
    tol: Any = None,
    max_iter: Any = 5000,
) -> MixtureClassifier:
    """Bayes' rule with a `gaussian_mixture` of `n_components` for each class (ESL 12.7).

    `X` is (n, p). Classes are fitted separately, so "tied" shares a covariance within a
    class and not between classes. The floor follows each column's variance over all
    rows. The fit is differentiable in `X`, the weights, `priors` and `variance_floor`.

    >>> model = esl.mixture_discriminant(X, labels, covariance="tied", key=jax.random.key(0))
    >>> model.mixtures.means.shape
    (2, 2, 3)
    """
    sample = classification_sample(X, y, sample_weight, classes, n_classes)
    if not isinstance(init, MixtureClassifier | None):
        raise ValueError(
            f"init must be a fitted mixture_discriminant, not {type(init).__name__}."
        )
    start = None if init is None else init.mixtures
    shape = mixture_shape(sample, n_components, covariance, start)
    settings = em_settings(sample, key, n_starts, start, variance_floor, tol, max_iter)
    return run_optimized(
        _fit_classes, sample, settings, prior_setting(priors, sample), **shape
    )


def _fit_classes(
    data: Data, settings: EMSettings, given: Array | None, **shape: Any
) -> MixtureClassifier:
    weights = data.indicators.T * data.weight
    priors, status = class_priors(weights.sum(axis=1), given)
    design, variances = standardized_design(data)

    def fit_class(member: tuple[Array, Array, Any]) -> GaussianMixture:
        weight, used, init = member
        # An unused class takes one step on all the rows, to hold something finite.
        own = settings._replace(
            init=init, max_iter=jnp.where(used, settings.max_iter, 1)
        )
        weight = jnp.where(used, weight, data.weight)
        fit = fit_mixture(design, variances, weight, own, **shape)
        return dataclasses.replace(
            fit, status=fit.status * used, residual=jnp.where(used, fit.residual, 0)
        )

    mixtures = jax.vmap(fit_class)((weights, priors > 0, settings.init))
    return MixtureClassifier(
        worst(status, mixtures.status), priors=priors, mixtures=mixtures
    )
