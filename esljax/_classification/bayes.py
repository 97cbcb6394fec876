"""Bayes' rule over class densities (ESL 4.3, 6.6.2).

Discriminant analysis, naive Bayes, mixtures and kernel densities differ only in the
density that they give each class.
"""

import abc
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._core.arrays import by_label
from .._core.data import Sample
from .._core.linalg import divide
from .._core.model import ProbabilisticClassifier
from .._core.settings import Setting, nonnegative
from .._core.status import Status, flag, is_traced, worst
from .._solvers.gaussians import log_weights

_CLASSES_NAMED = 10


class BayesClassifier(ProbabilisticClassifier):
    """Pr(k | x) ∝ priors[k]·f_k(x). Subclasses give the log of each density f_k."""

    priors: Float[Array, "K"]

    @abc.abstractmethod
    def _log_densities(self, X: Float[Array, "m p"]) -> Float[Array, "m K"]:
        """log f_k(x), up to a constant per row. A class of prior zero may give anything."""

    def _output(self, X: Float[Array, "m p"]) -> Float[Array, "m K"]:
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


def name_classes(classes: np.ndarray, marked: Bool[Array, "*batch K"]) -> str:
    """A phrase that names the classes marked in any member of a batch."""
    names = classes[np.asarray(marked).reshape(-1, len(classes)).any(axis=0)].tolist()
    listed = ", ".join(map(repr, names[:_CLASSES_NAMED]))
    rest = len(names) - _CLASSES_NAMED
    return f"class{'es' * (len(names) != 1)} {listed}" + f" and {rest} more" * (
        rest > 0
    )
