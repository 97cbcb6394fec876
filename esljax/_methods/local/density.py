"""Kernel density estimates, and the classifier that has one for each class (ESL 6.6)."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ..._contract.data import Data, weight_beyond
from ..._contract.programs import Plan
from ..._contract.run import run_light
from ..._contract.sample import classification_sample, unlabelled_sample
from ..._contract.settings import positive, switch
from ..._contract.status import Status, flag, ok_status, worst
from ..._contract.table_calls import takes_formula
from ..._numerics.centering import centered, root_mean_square
from ..._numerics.floats import divide, mask_rows, safe_sqrt
from ..._numerics.tiling import n_bytes, tile_size, tiled_vmap
from ..discriminant.bayes import BayesClassifier, class_priors, prior_setting
from .kernel_model import KernelModel, checked_bandwidth, kernel_fields, within_dtype
from .kernels import Kernel, checked_kernel, kernel_deviation, log_integral
from .windows import Window, Windows, line_order

_NO_SPREAD = "a column is constant, so there is no default bandwidth. Pass bandwidth=."


def _log_mass(window: Window, _: None) -> Float[Array, ""]:
    return window.log_mass


def _log_density(windows: Windows, X: Float[Array, "m p"]) -> Float[Array, "m"]:
    assert windows.bandwidth is not None
    p, n = X.shape[1], windows.weight.sum()
    log_volume = jnp.log(jnp.abs(windows.bandwidth) * jnp.ones(p, X.dtype)).sum()
    log_volume += log_integral(windows.kernel, p, X.dtype)
    return windows.map(_log_mass, X) - jnp.log(jnp.where(n > 0, n, 1)) - log_volume


class KernelDensity(KernelModel, kind="kernel_density"):
    """A Parzen estimate. Its output is the log density."""

    _remedies = {Status.SINGULAR: _NO_SPREAD}

    def density(self, X: Any) -> Float[Array, "m"]:
        """The density at each row of `X`; zero outside a compact kernel's reach."""
        return jnp.exp(self.log_density(X))

    def log_density(self, X: Any) -> Float[Array, "m"]:
        """The log density, which a Gaussian kernel keeps finite far from the data."""
        return self._evaluate(KernelDensity.output, X)

    def output(self, X: Float[Array, "m p"]) -> Float[Array, "m"]:
        return _log_density(self._windows(), X)


class KernelDensityClassifier(BayesClassifier, kind="kernel_density_classifier"):
    """Bayes' rule over Parzen estimates. `ignored` marks columns that play no part."""

    X: Float[Array, "n p"]
    codes: Int[Array, "n"]
    sample_weight: Float[Array, "n"]
    orders: Int[Array, "p n"] | None
    bandwidth: Float[Array, "K p"]
    ignored: Bool[Array, "p"]
    kernel: Kernel = eqx.field(static=True)

    trainable_fields = ("bandwidth",)
    _plan, _padding = Plan("m n", light=False), {"orders": "index"}

    @property
    def n_features(self) -> int:
        return self.X.shape[-1]

    def output(self, X: Float[Array, "m p"]) -> Float[Array, "m K"]:
        scores = super().output(X)
        return mask_rows(jnp.isfinite(scores.max(axis=1)), scores, jnp.nan)

    def _log_densities(self, X: Float[Array, "m p"]) -> Float[Array, "m K"]:
        X = jnp.where(self.ignored, self.X[self.sample_weight.argmax()], X)

        def of_class(code: Array) -> Float[Array, "m"]:
            weight = jnp.where(self.codes == code, self.sample_weight, 0)
            bandwidth = self.bandwidth[code]
            if self.orders is None:
                windows = Windows(self.X, weight, bandwidth, None, self.kernel)
                return _log_density(windows, X)

            def of_column(x: Array, order: Array, width: Array, at: Array) -> Array:
                order = _live_first(order, weight[order] > 0)
                line = Windows(x[order, None], weight[order], width, None, self.kernel)
                return _log_density(line, at[:, None])

            each = jax.vmap(of_column)(self.X.T, self.orders, bandwidth, X.T)
            return each.sum(axis=0)

        tile = tile_size(n_bytes((self.X, self.orders, X)))
        return tiled_vmap(of_class, jnp.arange(len(self.priors)), tile).T


def _live_first(order: Int[Array, "n"], live: Bool[Array, "n"]) -> Int[Array, "n"]:
    """Move the other rows to the end, keeping the order, without sorting again."""
    places = jnp.where(live, jnp.cumsum(live), live.sum() + jnp.cumsum(~live)) - 1
    return order.at[places].set(order, unique_indices=True)


@takes_formula
def kernel_density(
    X: Any,
    *,
    bandwidth: Any = None,
    kernel: Kernel = "gaussian",
    sample_weight: Any = None,
) -> KernelDensity:
    """The density `Σ wᵢ·D(|(xᵢ − x) / h|)`, scaled to integrate to one (ESL 6.6.1).

    `X` is (n, p), and `bandwidth` h is a scalar or (p,). The default is Silverman's
    rule for each column, `sd·(4 / ((p + 2)·n))^(1/(p + 4))`, widened for other kernels
    to give them that standard deviation. `kernel` is as in `local_regression`. The
    density is differentiable in `X`, the weights, the queries and `bandwidth`.

    >>> model = esl.kernel_density(X[:, 0])
    >>> print(0.3 < model.density([0.0])[0] < 0.5)
    True
    """
    sample = unlabelled_sample(X, sample_weight).with_every_level()
    given = None if bandwidth is None else checked_bandwidth(sample, bandwidth)
    return run_light(_fit_density, sample, given, kernel=checked_kernel(kernel))


@takes_formula
def kernel_density_classifier(
    X: Any,
    y: Any,
    *,
    bandwidth: Any = None,
    kernel: Kernel = "gaussian",
    naive: bool = False,
    priors: Any = None,
    sample_weight: Any = None,
    classes: Any = None,
    n_classes: int | None = None,
) -> KernelDensityClassifier:
    """Pr(k | x) ∝ priors[k]·f_k(x), with a `kernel_density` f_k for each class (ESL 6.6.2).

    With `naive`, f_k is the product of one density for each column (ESL 6.6.3). `X` is
    (n, p), and `bandwidth` a scalar, (p,) or (K, p); the default is the rule of
    `kernel_density` within each class. A query at which every density is zero gets NaN.
    The scores are differentiable in `X`, the weights, `bandwidth` and `priors`.

    >>> model = esl.kernel_density_classifier(X, labels, naive=True)
    >>> print(model.predict([[2.0, 0.0, -1.0], [-2.0, 0.0, 1.0]]))
    ['high' 'low']
    """
    sample = classification_sample(
        X, y, sample_weight, classes, n_classes
    ).with_every_level()
    if bandwidth is not None:
        shapes = [(), (sample.n_columns,), (sample.n_classes, sample.n_columns)]
        bandwidth = within_dtype(
            "bandwidth", positive("bandwidth", bandwidth, shapes), sample
        )
        if bandwidth.value.ndim == 2 and sample.schema.labels is not None:
            sample.schema.labels.warn_if_reordered("bandwidth", bandwidth.value)
    return run_light(
        _fit_classifier,
        sample,
        bandwidth,
        prior_setting(priors, sample),
        kernel=checked_kernel(kernel),
        naive=switch("naive", naive),
    )


def _deviation(data: Data) -> Float[Array, "p"]:
    """Each column's root mean squared deviation."""
    return root_mean_square(centered(data.X, data.share).values, data.share)


def _sample_deviation(data: Data) -> Float[Array, "p"]:
    """The standard deviations, with divisor n − 1, or zero if that is not positive."""
    return _deviation(data) * safe_sqrt(divide(data.n, weight_beyond(data.n, 1)))


def _rule_of_thumb(n: Array, p: int, kernel: Kernel) -> Array:
    """The bandwidth, in standard deviations, that suits n rows of a Gaussian."""
    factor = (4 / ((p + 2) * jnp.where(n > 0, n, 1))) ** (1 / (p + 4))
    return factor / kernel_deviation(kernel, p, n.dtype)


def _fit_density(
    data: Data, bandwidth: Array | None, *, kernel: Kernel
) -> KernelDensity:
    status = ok_status()
    if bandwidth is None:
        spread = _sample_deviation(data)
        factor = _rule_of_thumb(data.n, len(spread), kernel)
        bandwidth = jnp.where(spread > 0, spread * factor, 1)
        status = worst(
            flag(Status.SINGULAR, spread == 0),
            flag(Status.TOO_FEW_ROWS, weight_beyond(data.n, 1) <= 0),
        )
    fields = kernel_fields(data, bandwidth, None, kernel)
    fields["status"] = status
    return KernelDensity(**fields)


def _fit_classifier(
    data: Data,
    bandwidth: Array | None,
    priors: Array | None,
    *,
    kernel: Kernel,
    naive: bool,
) -> KernelDensityClassifier:
    X, p = data.X, data.X.shape[1]
    counts = data.counts
    priors, status = class_priors(counts, priors)
    ignored = jnp.zeros(p, bool)
    if bandwidth is None:

        def spread_of(code: Array) -> Float[Array, "p"]:
            weight = jnp.where(data.y == code, data.weight, 0)
            return _sample_deviation(data.reweighted(weight))

        spread = tiled_vmap(spread_of, jnp.arange(len(counts)), tile_size(n_bytes(X)))
        # A class of one row is allowed. Several rows that weigh at most one are misweighted.
        several = data.reweighted(data.live.astype(X.dtype)).counts > 1
        too_few = several & (weight_beyond(counts, 1) <= 0) & (priors > 0)
        status = worst(status, flag(Status.TOO_FEW_ROWS, too_few))
        # A class with no spread in a column borrows that of all the rows.
        spread = jnp.where(spread > 0, spread, overall := _deviation(data))
        factor = _rule_of_thumb(counts, 1 if naive else p, kernel)
        ignored = overall == 0
        bandwidth = jnp.where(ignored, 1, spread * factor[:, None])
    orders = None
    if naive or p == 1:
        orders = jax.vmap(line_order, (0, None))(X.T[:, :, None], data.weight)
    bandwidth = jnp.broadcast_to(bandwidth, (len(counts), p))
    return KernelDensityClassifier(
        status, priors, X, data.y, data.weight, orders, bandwidth, ignored, kernel
    )
