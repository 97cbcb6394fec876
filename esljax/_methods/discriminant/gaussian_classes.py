"""A Gaussian for each class: QDA, RDA and naive Bayes (ESL 4.3, 4.3.1, 6.6.3)."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..._contract.data import Data
from ..._contract.labels import name_classes
from ..._contract.programs import Plan
from ..._contract.run import run_light
from ..._contract.sample import classification_sample
from ..._contract.settings import fraction, nonnegative, positive
from ..._contract.status import RESCALE_WEIGHTS, Status, flag, worst
from ..._contract.table_calls import takes_formula
from ..._numerics.floats import diagonal_of, divide, eps
from ..._numerics.gaussians import diagonals, log_gaussians, rounded_sum, whitening_of
from ..._numerics.linalg import (
    RESOLVED,
    rounding_level,
    smallest_eigenvalue,
    unit_diagonal,
)
from ..._numerics.serial_lapack import cholesky
from .bayes import BayesClassifier, class_priors, prior_setting
from .class_moments import ClassMoments

# Past this many covariance entries, more columns than rows are refused.
_WIDE_ENTRIES = 2**26


class GaussianClasses(BayesClassifier):
    """Class k is normal about `means[k]`, and `whitening[k]` makes it standard.

    `singular` marks the classes whose covariance the data did not determine.
    """

    means: Float[Array, "K p"]
    remainders: Float[Array, "K p"]
    whitening: Float[Array, "K p *p"]
    singular: Bool[Array, "K"]

    trainable_fields = ("means", "whitening")
    _plan = Plan("m")

    @property
    def n_features(self) -> int:
        return self.means.shape[-1]

    def _log_densities(self, X: Float[Array, "m p"]) -> Float[Array, "m K"]:
        return log_gaussians(X, self.means, self.remainders, self.whitening)


class QuadraticModel(GaussianClasses, kind="quadratic"):
    """A QDA or RDA fit, with the covariance estimated for each class."""

    covariances: Float[Array, "K p p"]

    def _advice(self, status: Status) -> str:
        if status != Status.SINGULAR:
            return super()._advice(status)
        return (
            f"singular covariance in {name_classes(self.classes, self.singular)}: no more "
            "rows than columns, or columns that are constant or collinear there. Use rda "
            "with pooling > 0 (and shrinkage > 0 if every class is singular), or lda. "
            + RESCALE_WEIGHTS
        )


class NaiveBayesModel(GaussianClasses, kind="naive_bayes"):
    """A naive Bayes fit, with the variance of each column in each class."""

    variances: Float[Array, "K p"]

    def _advice(self, status: Status) -> str:
        if status != Status.SINGULAR:
            return super()._advice(status)
        return (
            f"no more rows than ddof in {name_classes(self.classes, self.singular)}, so "
            "only the variance floor is left. Use ddof=0, or add rows. "
            + RESCALE_WEIGHTS
        )


@takes_formula
def qda(
    X: Any,
    y: Any,
    *,
    priors: Any = None,
    sample_weight: Any = None,
    classes: Any = None,
    n_classes: int | None = None,
) -> QuadraticModel:
    """Bayes' rule for Gaussian classes, each with its own covariance (ESL 4.3).

    `X` is (n, p). The covariance of class k is its scatter over n_k − 1. If one is
    singular, the status is `Status.SINGULAR` and the warning names the class; the other
    classes keep their densities. `priors`, (K,), default to the class frequencies. The
    fit is differentiable in `X`, the weights and `priors`.

    >>> esl.qda(X, labels).covariances.shape
    (2, 3, 3)
    """
    labels = {"classes": classes, "n_classes": n_classes}
    return rda(X, y, pooling=0.0, priors=priors, sample_weight=sample_weight, **labels)


@takes_formula
def rda(
    X: Any,
    y: Any,
    *,
    pooling: Any = 0.5,
    shrinkage: Any = 0.0,
    priors: Any = None,
    sample_weight: Any = None,
    classes: Any = None,
    n_classes: int | None = None,
) -> QuadraticModel:
    """Regularised discriminant analysis, from `qda` at `pooling=0` to `lda` at 1 (ESL 4.3.1).

    `X` is (n, p). Class k has the covariance

        (1 − pooling)·S_k + pooling·((1 − shrinkage)·S + shrinkage·σ̂²I),

    with S_k as in `qda`, and S and σ̂² as in `lda`. So `pooling` is the book's 1 − α and
    `shrinkage` its 1 − γ, which acts only through the pooled part. The fit is
    differentiable in both, and in `X`, the weights and `priors`.

    >>> model = esl.rda(X, labels, pooling=1.0)
    >>> print(jnp.allclose(*model.covariances))
    True
    """
    sample = classification_sample(X, y, sample_weight, classes, n_classes)
    n, p = sample.X.shape
    if p > n and (sample.n_classes or 0) * p * p > _WIDE_ENTRIES:
        raise ValueError(
            f"X has {p} columns and only {n} rows: too wide for a p×p covariance in each "
            "class. Use lda with shrinkage, or naive_bayes."
        )
    return run_light(
        _fit_quadratic,
        sample,
        fraction("pooling", pooling),
        fraction("shrinkage", shrinkage),
        prior_setting(priors, sample),
    )


@takes_formula
def naive_bayes(
    X: Any,
    y: Any,
    *,
    priors: Any = None,
    ddof: Any = 0,
    variance_floor: Any = 1e-9,
    sample_weight: Any = None,
    classes: Any = None,
    n_classes: int | None = None,
) -> NaiveBayesModel:
    """Bayes' rule with columns that are independent normals in each class (ESL 6.6.3).

    `X` is (n, p). A variance is the class's sum of squares over n_k − `ddof`, and at
    least `variance_floor` times that column's variance within all classes, so no
    column's units matter. Constant columns are left out. The fit is differentiable in
    `X`, the weights and `priors`.

    >>> esl.naive_bayes(X, labels).variances.shape
    (2, 3)
    """
    sample = classification_sample(X, y, sample_weight, classes, n_classes)
    return run_light(
        _fit_naive,
        sample,
        nonnegative("ddof", ddof),
        positive("variance_floor", variance_floor),
        prior_setting(priors, sample),
    )


def _fit_quadratic(
    data: Data, pooling: Array, shrinkage: Array, given: Array | None
) -> QuadraticModel:
    moments = ClassMoments.of(data)
    scatters, scale = moments.scatters(), moments.scale
    own = divide(scatters, moments.divisors(1)[:, None, None])
    pooled = divide(scatters.sum(axis=0), moments.degrees_of_freedom)
    sphere = jnp.diag(moments.spherical(diagonal_of(pooled)))
    shared = (1 - shrinkage) * pooled + shrinkage * sphere
    covariances = (1 - pooling) * own + pooling * shared

    typical = _typical_variances(moments, diagonals(scatters))
    used, variances = typical > 0, diagonals(covariances)
    singular = jax.vmap(_is_singular, (0, None))(lax.stop_gradient(covariances), used)
    # A singular class becomes a thin slab about its rows, which claims no others.
    floor = eps(own) ** 0.5 * jnp.where(variances > 0, variances, typical)
    added = jnp.where(used, singular[:, None] * floor, 1)
    whitening = whitening_of(covariances + jax.vmap(jnp.diag)(added))
    return QuadraticModel(
        **_shared_fields(moments, given, singular, moments.degrees_of_freedom == 0),
        whitening=jnp.where(used[:, None], whitening, 0) / scale[:, None],
        covariances=covariances * scale[:, None] * scale,
    )


def _fit_naive(
    data: Data, ddof: Array, floor: Array, given: Array | None
) -> NaiveBayesModel:
    moments = ClassMoments.of(data)
    squares, divisors = moments.sums_of_squares(), moments.divisors(ddof)
    typical = _typical_variances(moments, squares)
    variances = jnp.maximum(divide(squares, divisors[:, None]), floor * typical)
    whitening = whitening_of(jnp.where(typical > 0, variances, 1))
    return NaiveBayesModel(
        **_shared_fields(moments, given, divisors == 0, ~divisors.any()),
        whitening=jnp.where(typical > 0, whitening, 0) / moments.scale,
        variances=variances * moments.scale * moments.scale,
    )


def _typical_variances(
    moments: ClassMoments, squares: Float[Array, "K p"]
) -> Float[Array, "p"]:
    """Within classes, or failing that between them. Zero only for a constant column."""
    shares = divide(moments.counts, moments.data.n)
    within = divide(squares.sum(axis=0), moments.data.n)
    spread = jnp.where(within > 0, 0, moments.spread_of_means(shares)[2])
    return within + shares @ (spread / moments.scale) ** 2


def _is_singular(
    covariance: Float[Array, "p p"], used: Bool[Array, "p"]
) -> Bool[Array, ""]:
    unit, factor = unit_diagonal(covariance, used)
    resolved = smallest_eigenvalue(cholesky(unit)) > RESOLVED * rounding_level(unit)
    return ~resolved | (used & (factor == 0)).any()


def _shared_fields(
    moments: ClassMoments, given: Array | None, singular: Array, too_few: Array
) -> dict[str, Any]:
    priors, status = class_priors(moments.counts, given)
    means, remainders = rounded_sum(moments.anchors, moments.offsets)
    singular = singular & (priors > 0)
    return {
        "status": worst(
            status, flag(Status.SINGULAR, singular), flag(Status.TOO_FEW_ROWS, too_few)
        ),
        "priors": priors,
        "means": means,
        "remainders": remainders,
        "singular": singular,
    }
