"""A smoother whose width is chosen by leave-one-out error or by GCV (ESL 6.2)."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..._contract.data import Data
from ..._contract.forwarding import Selected
from ..._contract.run import run_optimized
from ..._contract.sample import regression_sample
from ..._contract.settings import choice, positive, size
from ..._contract.status import Status, flag
from ..._contract.table_calls import takes_formula
from ..._numerics.binary_search import searchsorted
from ..._numerics.centering import root_mean_square
from ..._numerics.jaxprs import self_tuned
from .kernel_model import within_dtype
from .kernels import Kernel, checked_kernel, kernel_deviation
from .local_basis import checked_degree, n_terms
from .smoother import fit_smoother
from .spans import span_count
from .windows import column_range

_NO_CANDIDATE = (
    "no candidate has a score: each leaves some row alone in its window, or "
    "interpolates. Try wider windows, or add rows."
)


class BandwidthSelection(Selected, kind="bandwidth_selection"):
    """The score of each candidate width, and the smoother at the best.

    Either `bandwidths` and `bandwidth`, or `spans` and `span`, are None. A candidate
    too narrow to be scored has a NaN in `mean_loss`, and is passed over.
    """

    bandwidths: Float[Array, "steps *p"] | None
    spans: Float[Array, "steps"] | None
    mean_loss: Float[Array, "steps"]

    _remedies = {Status.TOO_FEW_ROWS: _NO_CANDIDATE}

    @property
    def bandwidth(self) -> Float[Array, "*p"] | None:
        return self.model.bandwidth

    @property
    def best_loss(self) -> Float[Array, ""]:
        """The `mean_loss` of the width that was chosen."""
        return jnp.nanmin(self.mean_loss, axis=-1)

    @property
    def span(self) -> Float[Array, ""] | None:
        return self.model.span


@takes_formula
def select_bandwidth(
    X: Any,
    y: Any,
    *,
    bandwidths: Any = None,
    spans: Any = None,
    n_bandwidths: int = 30,
    criterion: str = "loo",
    degree: int = 1,
    kernel: Kernel = "tricube",
    sample_weight: Any = None,
) -> BandwidthSelection:
    """`local_regression` at the width with the least `loo` or `gcv` score (ESL 6.2).

    The candidates are `bandwidths`, (steps,) or (steps, p), or `spans`. The default is
    `n_bandwidths` bandwidths, evenly spaced in logs, from a window of a few rows to
    one that takes in all of them. With `y` of shape (n, t), the scores are averaged.
    Ties go to the wider window. The curve and the model are differentiable as in
    `local_regression`, with the choice held fixed.

    >>> x = jnp.linspace(0, 6, 100)
    >>> tuned = esl.select_bandwidth(x, jnp.sin(x) + X[:, 1] / 4, criterion="gcv")
    >>> print(tuned.mean_loss.shape, 0.5 < tuned.bandwidth < 2)
    (30,) True
    """
    sample = regression_sample(X, y, sample_weight).with_every_level()
    if bandwidths is not None and spans is not None:
        raise ValueError("Pass bandwidths or spans, not both.")
    if bandwidths is not None:
        shapes = [(None,), (None, sample.n_columns)]
        bandwidths = positive("bandwidths", bandwidths, shapes)
        bandwidths = within_dtype("bandwidths", bandwidths, sample)
    return run_optimized(
        _select,
        sample,
        bandwidths,
        None if spans is None else positive("spans", spans, [(None,)]),
        n_bandwidths=size("n_bandwidths", n_bandwidths),
        gcv=choice("criterion", criterion, ("loo", "gcv")) == "gcv",
        degree=checked_degree(degree, sample.n_columns),
        kernel=checked_kernel(kernel),
    )


def _quartile_range(column: Float[Array, "n"], weight: Float[Array, "n"]) -> Array:
    order = jnp.argsort(lax.stop_gradient(column))
    total = jnp.cumsum(lax.stop_gradient(weight)[order])
    marks = jnp.array([1, 3], total.dtype) * total[-1] / 4
    quartiles = column[order[searchsorted(total, marks)]]
    return quartiles[1] - quartiles[0]


def _default_grid(
    data: Data, count: int, degree: int, kernel: Kernel
) -> Float[Array, "steps"]:
    """From about twice as many rows in a window as there are terms, to twice the range."""
    X, p = data.X, data.X.shape[1]
    extent = column_range(X, data.live)
    # Quartiles keep an outlier from pushing the narrow end past every useful width.
    bulk = 2 * jax.vmap(_quartile_range, (1, None))(X, data.weight)
    bulk = jnp.where(bulk > 0, bulk, extent)
    bulk, extent = (
        root_mean_square(a, jnp.full_like(a, 1 / p)) for a in (bulk, extent)
    )
    rows = jnp.maximum(data.n, n_terms(p, degree))
    narrow = bulk * (n_terms(p, degree) / rows) ** (1 / p)
    ends = jnp.where(extent > 0, jnp.stack([narrow, 2 * p**0.5 * extent]), 1)
    usual, own = (kernel_deviation(k, p, X.dtype) for k in ("tricube", kernel))
    spread = usual / own
    steps = jnp.linspace(0, 1, count, dtype=X.dtype)
    return spread * ends[0] * (ends[1] / ends[0]) ** steps


def _select(
    data: Data,
    bandwidths: Array | None,
    spans: Array | None,
    *,
    n_bandwidths: int,
    gcv: bool,
    degree: int,
    kernel: Kernel,
) -> BandwidthSelection:
    if bandwidths is None and spans is None:
        bandwidths = _default_grid(data, n_bandwidths, degree, kernel)
    grid = (bandwidths, spans)
    (widths,) = jax.tree.leaves(grid)
    base = fit_smoother(data, None, None, degree=degree, kernel=kernel)
    # In this unit no squared residual overflows or vanishes, whatever the units of y.
    unit = lax.stop_gradient(jnp.abs(base._response()[0]).max())
    unit = jnp.ldexp(jnp.ones_like(unit), jnp.frexp(unit)[1] - 1)

    def score(width: tuple[Any, Any]) -> tuple[Array, Array]:
        bandwidth, span = width
        model = dataclasses.replace(
            base, bandwidth=bandwidth, span=span, y=base.y / unit
        )
        loss, undefined = model._gcv() if gcv else model._loo()
        if span is not None:
            undefined |= span_count(span, data.weight) < 1
        return loss.mean(), undefined

    loss, undefined = lax.map(jax.checkpoint(score, prevent_cse=False), grid)
    ranked = self_tuned(jnp.where(undefined, jnp.inf, loss))
    breadth = jnp.log(widths).reshape(len(widths), -1).sum(axis=1)
    best = jnp.where(ranked <= ranked.min(), breadth, -jnp.inf).argmax()
    bandwidth, span = jax.tree.map(lambda candidates: candidates[best], grid)
    status = flag(Status.TOO_FEW_ROWS, undefined.all())
    return BandwidthSelection(
        status,
        dataclasses.replace(base, status=status, bandwidth=bandwidth, span=span),
        bandwidths,
        spans,
        jnp.where(undefined, jnp.nan, loss * unit * unit),
    )
