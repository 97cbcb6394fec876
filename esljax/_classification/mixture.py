"""Gaussian mixtures, as a density and as the density of each class (ESL 6.8, 8.5, 12.7)."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._core.data import Data, Sample, classification_sample, unlabelled_sample
from .._core.linalg import divide, standard_arithmetic
from .._core.model import Model, best_index
from .._core.moments import Design, centered, scaled_design
from .._core.run import run
from .._core.settings import choice, positive, random_key, size, stopping
from .._core.sharding import varying_alike
from .._core.status import Status, flag, worst
from .._core.sums import long_dot
from .._solvers.em import Components, Mixture
from .._solvers.gaussians import (
    log_gaussians,
    rounded_sum,
    whitening_of,
)
from .bayes import BayesClassifier, class_priors, name_classes, prior_setting

# Past this many covariance entries, more columns than rows are refused.
_WIDE_ENTRIES = 2**24
_COLLAPSE_ADVICE = (
    "only the variance floor holds a component open: it sits on too few distinct rows, "
    "or columns are constant or collinear. Use fewer components or a simpler covariance. "
    "If clusters really are that narrow, lower variance_floor."
)


class GaussianMixture(Model):
    """A mixture of K Gaussians. `model(x)` is the log density at one row.

    `covariances` is (K, p, p), or (K, p) if diagonal. `log_likelihood` is the sum over
    the training rows, and `n` is the sum of their weights.
    """

    logits: Float[Array, "K"]
    means: Float[Array, "K p"]
    remainders: Float[Array, "K p"]
    whitening: Float[Array, "K p *p"]
    covariances: Float[Array, "K p *p"]
    log_likelihood: Float[Array, ""]
    n: Float[Array, ""]
    n_parameters: Int[Array, ""]
    n_iter: Int[Array, ""]
    residual: Float[Array, ""]

    @property
    def n_features(self) -> int:
        return self.means.shape[-1]

    @property
    def _parameters(self) -> tuple[str, ...]:
        return ("logits", "means", "whitening")

    @property
    def weights(self) -> Float[Array, "K"]:
        """The mixing proportions."""
        return jax.nn.softmax(self.logits)

    @property
    def bic(self) -> Float[Array, ""]:
        """−2·log_likelihood + n_parameters·log n. Lower is better."""
        return self._penalized(jnp.log(self.n))

    @property
    def aic(self) -> Float[Array, ""]:
        """−2·log_likelihood + 2·n_parameters."""
        return self._penalized(2)

    def _penalized(self, cost: Array | int) -> Float[Array, ""]:
        return -2 * self.log_likelihood + cost * self.n_parameters.astype(self.n.dtype)

    def log_density(self, X: Any) -> Float[Array, "m"]:
        """The log density at each row."""
        return self._evaluate(GaussianMixture._output, X)

    def responsibilities(self, X: Any) -> Float[Array, "m K"]:
        """The probability that each row came from each component."""
        return self._evaluate(GaussianMixture._responsibilities, X)

    def predict_proba(self, X: Any) -> Float[Array, "m K"]:
        """The `responsibilities`, under scikit-learn's name."""
        return self.responsibilities(X)

    def predict(self, X: Any) -> Int[Array, "m"]:
        """The index of each row's likeliest component; -1 where the row is not finite."""
        return best_index(self.responsibilities(X))

    def sample(self, key: Array, n: int) -> Float[Array, "n p"]:
        """Draw `n` new rows."""
        self._require_single()
        return _draw(self, random_key(key), size("n", n))

    def _joint(self, X: Float[Array, "m p"]) -> Float[Array, "m K"]:
        densities = log_gaussians(X, self.means, self.remainders, self.whitening)
        return jax.nn.log_softmax(self.logits) + densities

    def _output(self, X: Float[Array, "m p"]) -> Float[Array, "m"]:
        return jax.nn.logsumexp(self._joint(X), axis=1)

    def _responsibilities(self, X: Float[Array, "m p"]) -> Float[Array, "m K"]:
        return jax.nn.softmax(self._joint(X))

    def _advice(self, status: Status) -> str:
        return (
            _COLLAPSE_ADVICE if status == Status.COLLAPSED else super()._advice(status)
        )


@functools.partial(jax.jit, static_argnums=2)
@standard_arithmetic()
def _draw(model: GaussianMixture, key: Array, n: int) -> Float[Array, "n p"]:
    model, key = varying_alike((model, key))
    pick, noise = jax.random.split(key)
    chosen = jax.random.categorical(pick, model.logits, shape=(n,))[:, None]
    white = jax.random.normal(noise, (n, model.n_features), model.means.dtype)

    def add(rows: Array, k: Array) -> tuple[Array, None]:
        W = model.whitening[k]
        spread = white / W if W.ndim == 1 else lax.linalg.triangular_solve(W, white)
        return jnp.where(chosen == k, model.means[k] + spread, rows), None

    return lax.scan(add, white, jnp.arange(len(model.logits)))[0]


class MixtureClassifier(BayesClassifier):
    """`mixtures` is a batch of `GaussianMixture`, with one member for each class."""

    mixtures: GaussianMixture

    @property
    def n_features(self) -> int:
        return self.mixtures.n_features

    @property
    def _parameters(self) -> tuple[str, ...]:
        return ("mixtures",)

    @property
    def n_iter(self) -> Int[Array, ""]:
        """The most steps that any class took."""
        return self.mixtures.n_iter.max(axis=-1)

    @property
    def residual(self) -> Float[Array, ""]:
        """The largest residual of any class."""
        return self.mixtures.residual.max(axis=-1)

    def _log_densities(self, X: Float[Array, "m p"]) -> Float[Array, "m K"]:
        return jax.vmap(lambda mixture: mixture._output(X), out_axes=1)(self.mixtures)

    def _advice(self, status: Status) -> str:
        if status != Status.COLLAPSED:
            return super()._advice(status)
        collapsed = self.mixtures.status == Status.COLLAPSED.value
        return f"in {name_classes(self.classes, collapsed)}, {_COLLAPSE_ADVICE}"


class Controls(NamedTuple):
    """What EM takes besides the data. Either `keys` or `init` is None."""

    keys: Any
    init: Any
    floor: Any
    tol: Any
    max_iter: Any


def gaussian_mixture(
    X: Any,
    n_components: int,
    key: Array | None = None,
    *,
    covariance: str = "full",
    n_starts: int = 5,
    variance_floor: Any = 1e-6,
    sample_weight: Any = None,
    init: GaussianMixture | None = None,
    tol: Any = None,
    max_iter: Any = 5000,
) -> GaussianMixture:
    """Maximise `Σ log Σ_k weights_k·φ(x; means_k, covariances_k)` by EM (ESL 8.5).

    `X` is (n, p), and `covariance` is "full", "diagonal" or "tied". `key` draws
    `n_starts` k-means starts, which run as one batch; the best is kept, with components
    in the order of their first coordinate. `init`, a model, replaces those starts.

    `variance_floor` times each column's variance is added to every covariance. If only
    that keeps a component from collapsing, the status is `Status.COLLAPSED`. EM stops
    when no parameter moves by more than `tol` of its component's spread: 1e-5 in float32
    and 1e-8 in float64. The local maximum is differentiable in `X`, the weights and
    `variance_floor`.

    >>> model = esl.gaussian_mixture(X.at[:30].add(8), 2, key=jax.random.key(0))
    >>> print(f"{model.weights[1]:.2f}", model.means.shape)
    0.30 (2, 3)
    """
    sample = unlabelled_sample(X, sample_weight)
    if not isinstance(init, GaussianMixture | None):
        raise ValueError(f"init must be a fitted mixture, not {type(init).__name__}.")
    shape = _shape(sample, n_components, covariance, init)
    control = _controls(sample, key, n_starts, init, variance_floor, tol, max_iter)
    return run(_fit_density, sample, control, **shape)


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
    shape = _shape(sample, n_components, covariance, start)
    control = _controls(sample, key, n_starts, start, variance_floor, tol, max_iter)
    return run(_fit_classes, sample, control, prior_setting(priors, sample), **shape)


def _shape(
    sample: Sample, n_components: Any, covariance: Any, init: GaussianMixture | None
) -> dict[str, Any]:
    n, p = sample.X.shape
    count = size("n_components", n_components, most=n)
    kind = choice("covariance", covariance, ("full", "diagonal", "tied"))
    if kind != "diagonal" and p > n and count * p * p > _WIDE_ENTRIES:
        raise ValueError(
            f"X has {p} columns and only {n} rows: too wide for p×p covariances. "
            "Use covariance='diagonal'."
        )
    wanted: tuple[int, ...] = (count, p) if kind == "diagonal" else (count, p, p)
    wanted = wanted if sample.n_classes is None else (sample.n_classes, *wanted)
    if init is not None and init.covariances.shape != wanted:
        raise ValueError(
            f"init has covariances of shape {init.covariances.shape}, but this fit needs "
            f"{wanted}."
        )
    return {"n_components": count, "covariance": kind}


def _controls(
    sample: Sample,
    key: Any,
    n_starts: Any,
    init: GaussianMixture | None,
    floor: Any,
    tol: Any,
    max_iter: Any,
) -> Controls:
    keys = start = None
    if init is None:
        keys = jax.random.split(random_key(key), size("n_starts", n_starts))
    else:
        fields = init.logits, init.means, init.remainders, init.whitening
        start = tuple(jnp.asarray(field, sample.dtype) for field in fields)
    return Controls(
        keys,
        start,
        positive("variance_floor", floor),
        *stopping(tol, max_iter, sample.dtype, tol32=1e-5, tol64=1e-8),
    )


def _fit_density(data: Data, control: Controls, **shape: Any) -> GaussianMixture:
    return _fit_mixture(*_standardized(data), data.weight, control, **shape)


def _fit_classes(
    data: Data, control: Controls, given: Array | None, **shape: Any
) -> MixtureClassifier:
    weights = data.indicators.T * data.weight
    priors, status = class_priors(weights.sum(axis=1), given)
    design, variances = _standardized(data)

    def fit_class(member: tuple[Array, Array, Any]) -> GaussianMixture:
        weight, used, init = member
        # An unused class takes one step on all the rows, to hold something finite.
        own = control._replace(init=init, max_iter=jnp.where(used, control.max_iter, 1))
        weight = jnp.where(used, weight, data.weight)
        fit = _fit_mixture(design, variances, weight, own, **shape)
        return dataclasses.replace(
            fit, status=fit.status * used, residual=jnp.where(used, fit.residual, 0)
        )

    mixtures = jax.vmap(fit_class)((weights, priors > 0, control.init))
    return MixtureClassifier(
        worst(status, mixtures.status), priors=priors, mixtures=mixtures
    )


def _standardized(data: Data) -> tuple[Design, Float[Array, "p"]]:
    """Columns of unit size, and their variances: one in value, but they move with X."""
    design = scaled_design(centered(data.X, data.share), data.share, standardize=False)
    variances = long_dot(data.share, design.Z**2)
    return design, jnp.where(variances > 0, variances, 1)


def _fit_mixture(
    design: Design,
    variances: Float[Array, "p"],
    weight: Float[Array, "n"],
    control: Controls,
    *,
    n_components: int,
    covariance: str,
) -> GaussianMixture:
    n, scale = weight.sum(), design.scale
    share = jnp.where(n > 0, divide(weight, n), 1 / len(weight))
    problem = Mixture(design.Z, share, control.floor * variances, covariance)
    frozen, tol, max_iter = lax.stop_gradient((problem, control.tol, control.max_iter))
    if control.init is None:
        starts = jax.vmap(lambda key: frozen.start(key, n_components))(control.keys)
    else:
        start = _scaled_components(*lax.stop_gradient((design, control.init)))
        starts = jax.tree.map(lambda leaf: leaf[None], start)
    found, n_iter, residual, _ = frozen.fit(starts, tol, max_iter)
    if control.init is None:
        order = jnp.argsort(found.means[:, 0])
        found = jax.tree.map(lambda leaf: leaf[order], found)
    best = problem.at_maximum(found)

    means, remainders = rounded_sum(
        design.center, design.remainder + best.means * scale
    )
    rows = scale if covariance == "diagonal" else scale[:, None]
    mean_log = problem.log_likelihood(best, floored=False) - jnp.log(scale).sum()
    # A component that lost every row keeps a finite logit, for an optimiser's sake.
    logits = jnp.log(jnp.maximum(best.weights, jnp.finfo(scale.dtype).tiny))
    return GaussianMixture(
        worst(
            flag(Status.NOT_CONVERGED, ~(residual <= tol)),
            flag(Status.COLLAPSED, frozen.collapsed(found)),
        ),
        logits=logits,
        means=means,
        remainders=remainders,
        whitening=whitening_of(best.covariances) / rows,
        covariances=best.covariances * rows * scale,
        log_likelihood=n * mean_log,
        n=n,
        n_parameters=jnp.int32(_n_parameters(n_components, len(scale), covariance)),
        n_iter=n_iter,
        residual=residual,
    )


def _scaled_components(design: Design, init: Any) -> Components:
    logits, means, remainders, whitening = init
    means = ((means - design.center) + (remainders - design.remainder)) / design.scale
    if whitening.ndim == 2:
        covariances = 1 / (whitening * design.scale) ** 2
    else:
        identity = jnp.zeros_like(whitening) + jnp.eye(
            means.shape[1], dtype=means.dtype
        )
        root = lax.linalg.triangular_solve(whitening * design.scale[:, None], identity)
        covariances = root.mT @ root
    return Components(jax.nn.softmax(logits), means, covariances)


def _n_parameters(count: int, p: int, covariance: str) -> int:
    matrix = p * (p + 1) // 2
    spreads = {"full": count * matrix, "diagonal": count * p, "tied": matrix}
    return count - 1 + count * p + spreads[covariance]
