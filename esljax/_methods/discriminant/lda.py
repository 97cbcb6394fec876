"""Linear discriminant analysis and Fisher's discriminant coordinates (ESL 4.3)."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..._contract.data import Data
from ..._contract.linear import class_scores
from ..._contract.prefixes import Prefix
from ..._contract.programs import Plan
from ..._contract.run import run_iterative
from ..._contract.sample import Sample, classification_sample
from ..._contract.settings import Setting, choice, fraction, is_plain_zero, size
from ..._contract.status import Status, flag, worst
from ..._contract.table_calls import takes_formula
from ..._numerics.derivatives import with_derivative_of
from ..._numerics.floats import diagonal_of, divide, safe_sqrt
from ..._numerics.gaussians import log_weights, rounded_sum
from ..._numerics.linalg import rounding_level
from .bayes import BayesClassifier, class_priors, prior_setting
from .class_moments import ClassMoments
from .pooled_covariance import PooledCovariance

# Each step of `_follow_eigenvectors` makes one more order of derivative exact.
_DERIVATIVE_ORDERS = 3
# Fisher's coordinates come from the eigenvectors of a K×K matrix.
_MOST_CLASSES = 10_000


class LDAModel(BayesClassifier, kind="lda"):
    """Gaussian classes with one covariance, whose log densities differ linearly.

    `coef` is (p, K), or (p,) for two classes, positive toward `classes[1]`. `scaling`
    holds the discriminant directions, and `explained_variance_ratio` the share of the
    between-class variance along each.
    """

    means: Float[Array, "K p"]
    coef: Float[Array, "p *K"]
    center: Float[Array, "p"]
    remainder: Float[Array, "p"]
    level: Float[Array, "*K"]
    scaling: Float[Array, "p L"]
    explained_variance_ratio: Float[Array, "L"]
    shrinkage: Float[Array, ""]

    trainable_fields = ("coef", "level")
    _plan = Plan("m")
    _remedies = {
        Status.SINGULAR: (
            "the pooled covariance is singular at this precision: there are more columns "
            "than rows, or some are nearly collinear or constant within every class. "
            "Raise shrinkage (or pass 'ledoit_wolf'), drop columns, or use float64."
        ),
    }

    @property
    def n_features(self) -> int:
        return self.center.shape[-1]

    @property
    def intercept(self) -> Float[Array, "*K"]:
        """The constant in `X @ coef + intercept`, which is `decision_function(X)`."""
        logs, center = log_weights(self.priors), self.center + self.remainder
        if self.coef.ndim == center.ndim:
            at_center = self.level + logs[..., 1] - logs[..., 0]
            return at_center - (center * self.coef).sum(axis=-1)
        return self.level + logs - (center[..., None] * self.coef).sum(axis=-2)

    def transform(self, X: Any) -> Float[Array, "m L"]:
        """Discriminant coordinates: centred, and with unit covariance within classes."""
        return self._evaluate(LDAModel._coordinates, X)

    def _coordinates(self, X: Float[Array, "m p"]) -> Float[Array, "m L"]:
        return ((X - self.center) - self.remainder) @ self.scaling

    def _log_densities(self, X: Float[Array, "m p"]) -> Float[Array, "m K"]:
        scores = self.level + ((X - self.center) - self.remainder) @ self.coef
        return class_scores(scores, self.priors > 0)


@takes_formula
def lda(
    X: Any,
    y: Any,
    *,
    n_components: int | None = None,
    shrinkage: Any = 0.0,
    priors: Any = None,
    sample_weight: Any = None,
    classes: Any = None,
    n_classes: int | None = None,
) -> LDAModel:
    """Bayes' rule for Gaussian classes that share a covariance (ESL 4.3).

    `X` is (n, p), and p may exceed n. The covariance is `(1 − shrinkage)·S + shrinkage·σ̂²I`,
    where S is the within-class scatter over n − K and σ̂² is its mean diagonal entry.
    `shrinkage="ledoit_wolf"` (or `"auto"`) estimates the amount. `priors`, (K,), default to
    the class frequencies, and are rescaled to sum to one.

    `n_components`, at most min(K − 1, p), classifies in that many of Fisher's discriminant
    coordinates (ESL 4.3.3), which `transform` gives. Class means that differ where there
    is no variance give `Status.SINGULAR`. The fit is differentiable in `X`, the weights,
    `shrinkage` and `priors`.

    >>> model = esl.lda(X, labels)
    >>> print(model.predict_proba(X).shape, model.explained_variance_ratio)
    (100, 2) [1.]
    """
    sample = classification_sample(X, y, sample_weight, classes, n_classes)
    settings = lda_settings(sample, shrinkage, priors, n_components)
    model = run_iterative._replace(padded="n")(_fit, sample, *settings)
    return with_components(model, n_components)


def with_components(model: LDAModel, count: int | None) -> LDAModel:
    """A fit has room for more coordinates than were asked for."""
    if count is None or count == model.scaling.shape[1]:
        return model
    ratio = model.explained_variance_ratio[:count]
    return dataclasses.replace(
        model, scaling=model.scaling[:, :count], explained_variance_ratio=ratio
    )


def lda_settings(
    sample: Sample, shrinkage: Any, priors: Any, n_components: int | None
) -> tuple[Any, Setting | None, Prefix | None]:
    """The arguments, checked. A shrinkage comes back as None to be estimated, or `()` if off."""
    if (sample.n_classes or 0) > _MOST_CLASSES:
        raise ValueError(
            f"y has {sample.n_classes:,} classes, and lda takes at most {_MOST_CLASSES:,}. "
            "Use naive_bayes or knn_classifier, or a regression if y is a response."
        )
    most = min((sample.n_classes or 0) - 1, sample.n_columns)
    if isinstance(shrinkage, str):
        choice("shrinkage", shrinkage, ("ledoit_wolf", "auto"))
        amount: Any = None
    elif shrinkage is None or is_plain_zero(shrinkage):
        amount = ()
    else:
        amount = fraction("shrinkage", shrinkage)
    first = None
    if n_components is not None:
        first = Prefix.of(size("n_components", n_components, most=most), sample.X.size)
    return amount, prior_setting(priors, sample), first


def _fit(
    data: Data, shrinkage: Array | None, given: Array | None, first: Prefix | None
) -> LDAModel:
    covariance = PooledCovariance.of(ClassMoments.of(data))
    shrinkage = covariance.ledoit_wolf() if shrinkage is None else shrinkage
    return discriminant(covariance, shrinkage, given, first)


def discriminant(
    covariance: PooledCovariance,
    shrinkage: Any,
    given: Array | None,
    first: Prefix | None,
    has_rows: bool = True,
) -> LDAModel:
    """The model for this covariance and its class means, with any `given` priors."""
    moments, shrinks = covariance.moments, not isinstance(shrinkage, tuple)
    shrinkage = shrinkage if shrinks else jnp.zeros((), moments.scale.dtype)
    priors, status = class_priors(moments.counts, given)
    origin, middle, spread = moments.spread_of_means(priors)
    M = (spread / moments.scale).T
    B, solved = covariance.solve(shrinkage, M, has_rows, shrinks)

    # Fisher's problem, Bv = λWv, has the eigenvalues of this K×K matrix.
    root = safe_sqrt(priors)
    between = (M * root).T @ (B * root)
    most = min(len(M), len(priors) - 1)
    count = most if first is None else min(first.capacity, most)
    variances, axes = _leading_axes(between, root, count)
    directions = (B * root) @ axes
    if first is not None:
        reduced = divide((directions * first.mask(most)) @ axes.T, root)
        B = jnp.where(first.count < most, reduced, B)
    coef, level = B / moments.scale[:, None], -(M * B).sum(axis=0) / 2
    if len(priors) == 2:
        coef, level = coef[:, 1] - coef[:, 0], level[1] - level[0]
    center, remainder = rounded_sum(origin, middle)
    return LDAModel(
        worst(
            status,
            solved,
            flag(Status.TOO_FEW_ROWS, moments.degrees_of_freedom == 0),
        ),
        priors=priors,
        means=center + spread,
        coef=coef,
        center=center,
        remainder=remainder,
        level=level,
        scaling=divide(directions, safe_sqrt(variances)) / moments.scale[:, None],
        explained_variance_ratio=divide(variances, jnp.trace(between)),
        shrinkage=shrinkage,
    )


def _leading_axes(
    between: Float[Array, "K K"], root: Float[Array, "K"], count: int
) -> tuple[Float[Array, "L"], Float[Array, "K L"]]:
    """The largest eigenvalues, or zero if lost to rounding, and their eigenvectors.

    Signs make each coordinate rise, on the whole, with the class index.
    """
    values, vectors = jnp.linalg.eigh(lax.stop_gradient(between))
    values, vectors = values[::-1], vectors[:, ::-1]
    trend = (jnp.arange(len(root)) * root) @ vectors
    vectors = jnp.where(trend < 0, -vectors, vectors)
    real = values > rounding_level(values) * values[0]
    values, vectors = with_derivative_of(
        _follow_eigenvectors, (values, vectors), between, values, vectors
    )
    return jnp.where(real, values, 0)[:count], jnp.where(real, vectors, 0)[:, :count]


def _follow_eigenvectors(
    matrix: Array, values: Array, vectors: Array
) -> tuple[Array, Array]:
    """Perturbation theory, which unlike `eigh` lets tied eigenvectors keep their basis."""
    gaps = values - values[:, None]
    gaps = jnp.where(jnp.abs(gaps) > rounding_level(values) * values[0], gaps, 0)
    change = vectors.T @ (matrix - lax.stop_gradient(matrix)) @ vectors
    rotated = jnp.diag(values) + change
    mixing = jnp.eye(len(values), dtype=values.dtype)
    for _ in range(_DERIVATIVE_ORDERS):
        image = rotated @ mixing
        values = diagonal_of(image)
        mixing = mixing + divide(image - mixing * values, gaps)
    return values, vectors @ (mixing / jnp.linalg.norm(mixing, axis=0))
