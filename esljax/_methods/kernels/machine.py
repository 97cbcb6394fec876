"""What the models of kernel machines share."""

from typing import Any

from jaxtyping import Array, Float

from ..._contract.model import Model
from ..._contract.run import Runner, run_optimized
from ..._contract.sample import Sample
from .kernel import Kernel

# With more rows, an eighth of padding would cost more than compiling does.
_MOST_PADDED_ROWS = 1024


class KernelMachine(Model):
    """`intercept + Σ dual·kernel(x, center)`.

    A subclass has `dual`, and the `rows` that it multiplies, which are measured from the
    kernel's origin.
    """

    kernel: Kernel
    intercept: Float[Array, "*t"]

    trainable_fields = ("dual", "intercept")

    @property
    def n_features(self) -> int:
        return self.kernel.origin.shape[-1]

    @property
    def bandwidth(self) -> Float[Array, "*p"]:
        """A scalar, or one for each column."""
        return self.kernel.bandwidth

    def _scores(self: Any, X: Float[Array, "m p"]) -> Float[Array, "m *t"]:
        return self.intercept + self.kernel.expansion(X, self.rows, self.dual)


def runner(sample: Sample, n_centers: int | None) -> Runner:
    exact_and_large = n_centers is None and len(sample.X) > _MOST_PADDED_ROWS
    return Runner() if exact_and_large else run_optimized
