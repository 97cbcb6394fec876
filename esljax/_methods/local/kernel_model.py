"""What every kernel method keeps: its rows, and the rule that weights them."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..._contract.data import Data
from ..._contract.model import Model
from ..._contract.programs import Plan
from ..._contract.sample import Sample
from ..._contract.settings import Setting, positive
from ..._contract.status import Status, flag, is_traced
from .kernels import Kernel
from .spans import span_count
from .windows import Windows, line_order

_TOO_FEW_NEIGHBOURS = "too few rows: span·n must be at least 1. Raise span."


class KernelModel(Model):
    """Rows that are weighted anew at each query. One of `bandwidth` and `span` is None."""

    X: Float[Array, "n p"]
    sample_weight: Float[Array, "n"]
    order: Int[Array, "n"] | None
    bandwidth: Float[Array, "*p"] | None
    span: Float[Array, ""] | None
    kernel: Kernel = eqx.field(static=True)

    trainable_fields = ("bandwidth",)
    _plan, _padding = Plan("m n", light=False), {"order": "index"}

    @property
    def n_features(self) -> int:
        return self.X.shape[-1]

    def _in_order(self, values: Array) -> Array:
        """Per-row values, in the order of `_windows`."""
        return values if self.order is None else values[self.order]

    def _windows(self, leave_out: bool = False) -> Windows:
        X, weight = self._in_order(self.X), self._in_order(self.sample_weight)
        return Windows(X, weight, self.bandwidth, self.span, self.kernel, leave_out)

    def _advice(self, status: Status) -> str:
        if status == Status.TOO_FEW_ROWS and self.span is not None:
            return _TOO_FEW_NEIGHBOURS
        return super()._advice(status)


def checked_bandwidth(sample: Sample, bandwidth: Any) -> Setting:
    """One bandwidth, or one for each column, that the working dtype can hold."""
    return within_dtype(
        "bandwidth", positive("bandwidth", bandwidth, [(), (sample.n_columns,)]), sample
    )


def within_dtype(name: str, widths: Setting, sample: Sample) -> Setting:
    """Refuse widths that would round to zero or infinity in the dtype of X."""
    if not is_traced(widths):
        tiny = float(jnp.finfo(sample.dtype).tiny)
        if widths.value.min() < tiny or widths.value.max() > 1 / tiny:
            raise ValueError(
                f"{name} must lie between {tiny:.2g} and {1 / tiny:.2g} when X is "
                f"{sample.dtype}."
            )
    return widths


def window_settings(
    sample: Sample, bandwidth: Any, span: Any
) -> tuple[Setting | None, Setting | None]:
    """Check `bandwidth` and `span`, of which exactly one is given."""
    if (bandwidth is None) == (span is None):
        raise ValueError(
            "Pass either bandwidth, a distance, or span, a share of the rows. "
            "select_bandwidth can choose one."
        )
    if span is None:
        return checked_bandwidth(sample, bandwidth), None
    return None, positive("span", span)


def kernel_fields(
    data: Data, bandwidth: Array | None, span: Array | None, kernel: Kernel
) -> dict[str, Any]:
    """The fields of a `KernelModel`."""
    too_few = False if span is None else span_count(span, data.weight) < 1
    return {
        "status": flag(Status.TOO_FEW_ROWS, too_few),
        "X": data.X,
        "sample_weight": data.weight,
        "order": line_order(data.X, data.weight),
        "bandwidth": bandwidth,
        "span": span,
        "kernel": kernel,
    }
