"""Bayes' rule over class densities (ESL 4.3, 6.6.2).

Discriminant analysis, naive Bayes, mixtures and kernel densities differ only in the
density that they give each class.
"""

import abc
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ..._contract.arrays import by_label
from ..._contract.model import ProbabilisticClassifier
from ..._contract.sample import Sample
from ..._contract.settings import Setting, nonnegative
from ..._contract.status import Status, flag, is_traced, worst
from ..._numerics.floats import divide
from ..._numerics.gaussians import log_weights


class BayesClassifier(ProbabilisticClassifier):
    """Pr(k | x) ∝ priors[k]·f_k(x). Subclasses give the log of each density f_k."""

    priors: Float[Array, "K"]

    @abc.abstractmethod
    def _log_densities(self, X: Float[Array, "m p"]) -> Float[Array, "m K"]:
        """log f_k(x), up to a constant per row. A class of prior zero may give anything."""

    def output(self, X: Float[Array, "m p"]) -> Float[Array, "m K"]:
        scores = log_weights(self.priors) + self._log_densities(X)
        return jnp.where(self.priors > 0, scores, -jnp.inf)


def prior_setting(priors: Any, sample: Sample) -> Setting | None:
    """Check a `priors` argument, which has an entry for each sorted class."""
    if priors is None:
        return None
    labels = sample.schema.labels
    assert labels is not None
    ordered = by_label("priors", priors, labels.values)
    setting = nonnegative("priors", ordered, [(sample.n_classes,)])
    if ordered is priors:
        labels.warn_if_reordered("priors", setting.value)
    if not is_traced(setting.value) and not np.any(setting.value):
        raise ValueError("priors must not all be zero.")
    return setting


def class_priors(
    counts: Float[Array, "K"], given: Float[Array, "K"] | None
) -> tuple[Float[Array, "K"], Int[Array, ""]]:
    """Priors that sum to one over the classes with any weight, and the status they imply."""
    present = counts > 0
    priors = jnp.where(present, counts if given is None else given, 0)
    status = worst(
        flag(Status.ONE_CLASS, (priors > 0).sum() < 2),
        flag(Status.BAD_INPUT, present.any() & ~priors.any()),
    )
    return divide(priors, priors.sum()), status
