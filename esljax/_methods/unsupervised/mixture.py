"""Gaussian mixtures (ESL 6.8, 8.5)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ..._contract.compiling import program
from ..._contract.data import Data
from ..._contract.model import Model
from ..._contract.run import run_optimized
from ..._contract.sample import Sample, unlabelled_sample
from ..._contract.settings import (
    choice,
    positive,
    random_key,
    size,
    split_key,
    stopping,
)
from ..._contract.status import Status, flag, worst
from ..._contract.table_calls import takes_formula
from ..._numerics.floats import divide
from ..._numerics.gaussians import log_gaussians, rounded_sum, whitening_of
from ..._numerics.sharding import varying_alike
from ..._numerics.sums import long_dot
from ..._numerics.tiling import padded_for_tiles
from ..._objective.design import Design
from ..._solvers.clusters.em import Components, Mixture

# Past this many covariance entries, more columns than rows are refused.
_WIDE_ENTRIES = 2**24
COLLAPSE_ADVICE = (
    "only the variance floor holds a component open: it sits on too few distinct rows, "
    "or columns are constant or collinear. Use fewer components or a simpler covariance. "
    "If clusters really are that narrow, lower variance_floor."
)


class GaussianMixture(Model, kind="gaussian_mixture"):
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

    trainable_fields = ("logits", "means", "whitening")
    _remedies = {Status.COLLAPSED: COLLAPSE_ADVICE}

    @property
    def n_features(self) -> int:
        return self.means.shape[-1]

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
        return self._evaluate(GaussianMixture.output, X)

    def responsibilities(self, X: Any) -> Float[Array, "m K"]:
        """The probability that each row came from each component."""
        return self._evaluate(GaussianMixture._responsibilities, X)

    def predict_proba(self, X: Any) -> Float[Array, "m K"]:
        """The `responsibilities`, under scikit-learn's name."""
        return self.responsibilities(X)

    def predict(self, X: Any) -> Int[Array, "m"]:
        """The index of each row's likeliest component; -1 where the row is not finite."""
        return self._best(GaussianMixture._responsibilities, X)

    def sample(self, key: Array, n: int) -> Float[Array, "n p"]:
        """Draw `n` new rows."""
        self._require_single()
        return _draw(self, random_key(key), n=size("n", n))

    def _joint(self, X: Float[Array, "m p"]) -> Float[Array, "m K"]:
        densities = log_gaussians(X, self.means, self.remainders, self.whitening)
        return jax.nn.log_softmax(self.logits) + densities

    def output(self, X: Float[Array, "m p"]) -> Float[Array, "m"]:
        return jax.nn.logsumexp(self._joint(X), axis=1)

    def _responsibilities(self, X: Float[Array, "m p"]) -> Float[Array, "m K"]:
        return jax.nn.softmax(self._joint(X))


@program(light=False)
def _draw(model: GaussianMixture, key: Array, *, n: int) -> Float[Array, "n p"]:
    model, key = varying_alike((model, key))
    pick, noise = jax.random.split(key)
    chosen = jax.random.categorical(pick, model.logits, shape=(n,))[:, None]
    white = jax.random.normal(noise, (n, model.n_features), model.means.dtype)

    def add(rows: Array, k: Array) -> tuple[Array, None]:
        W = model.whitening[k]
        spread = white / W if W.ndim == 1 else lax.linalg.triangular_solve(W, white)
        return jnp.where(chosen == k, model.means[k] + spread, rows), None

    return lax.scan(add, white, jnp.arange(len(model.logits)))[0]


class EMSettings(NamedTuple):
    """What EM takes besides the data. Either `keys` or `init` is None."""

    keys: Any
    init: Any
    floor: Any
    tol: Any
    max_iter: Any


@takes_formula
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
    shape = mixture_shape(sample, n_components, covariance, init)
    settings = em_settings(sample, key, n_starts, init, variance_floor, tol, max_iter)
    return run_optimized(_fit_density, sample, settings, **shape)


def mixture_shape(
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


def em_settings(
    sample: Sample,
    key: Any,
    n_starts: Any,
    init: GaussianMixture | None,
    floor: Any,
    tol: Any,
    max_iter: Any,
) -> EMSettings:
    keys = start = None
    if init is None:
        keys = split_key(key, size("n_starts", n_starts))
    else:
        fields = init.logits, init.means, init.remainders, init.whitening
        start = tuple(jnp.asarray(field, sample.dtype) for field in fields)
    return EMSettings(
        keys,
        start,
        positive("variance_floor", floor),
        *stopping(tol, max_iter, sample.dtype, tol32=1e-5, tol64=1e-8),
    )


def _fit_density(data: Data, settings: EMSettings, **shape: Any) -> GaussianMixture:
    return fit_mixture(*standardized_design(data), data.weight, settings, **shape)


def standardized_design(data: Data) -> tuple[Design, Float[Array, "p"]]:
    """Columns of unit size, and their variances: one in value, but they move with X."""
    design = Design.of(data)
    variances = long_dot(data.share, design.Z**2)
    return design, jnp.where(variances > 0, variances, 1)


def fit_mixture(
    design: Design,
    variances: Float[Array, "p"],
    weight: Float[Array, "n"],
    settings: EMSettings,
    *,
    n_components: int,
    covariance: str,
) -> GaussianMixture:
    n, scale = weight.sum(), design.scale
    share = jnp.where(n > 0, divide(weight, n), 1 / len(weight))
    problem = Mixture(
        *padded_for_tiles((design.Z, share)), settings.floor * variances, covariance
    )
    frozen, tol, max_iter = lax.stop_gradient(
        (problem, settings.tol, settings.max_iter)
    )
    if settings.init is None:
        starts = jax.vmap(lambda key: frozen.start(key, n_components))(settings.keys)
    else:
        start = _scaled_components(*lax.stop_gradient((design, settings.init)))
        starts = jax.tree.map(lambda leaf: leaf[None], start)
    found, n_iter, residual, _ = frozen.fit(starts, tol, max_iter)
    if settings.init is None:
        order = jnp.argsort(found.means[:, 0])
        found = jax.tree.map(lambda leaf: leaf[order], found)
    best = problem.at_maximum(found)

    means, remainders = rounded_sum(
        design.columns.center, design.columns.remainder + best.means * scale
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
    _, _, center, remainder = design.columns
    means = ((means - center) + (remainders - remainder)) / design.scale
    if whitening.ndim == 2:
        covariances = 1 / (whitening * design.scale) ** 2
    else:
        p = means.shape[1]
        identity = jnp.zeros_like(whitening) + jnp.eye(p, dtype=means.dtype)
        root = lax.linalg.triangular_solve(whitening * design.scale[:, None], identity)
        covariances = root.mT @ root
    return Components(jax.nn.softmax(logits), means, covariances)


def _n_parameters(count: int, p: int, covariance: str) -> int:
    matrix = p * (p + 1) // 2
    spreads = {"full": count * matrix, "diagonal": count * p, "tied": matrix}
    return count - 1 + count * p + spreads[covariance]
