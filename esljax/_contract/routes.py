"""Where a fit's quick route and its careful one are joined.

The quick route, such as a Cholesky factorisation, says whether it can be relied on. The
careful one, such as a QR, is right at any conditioning, but costs more to compile and run.
"""

import enum
from collections.abc import Callable
from typing import Any, TypeVar

from jaxtyping import Array, Bool, Int

from .._numerics.branches import only_if, only_where
from .._numerics.derivatives import with_derivative_of
from .status import Status, flag, ok_status

T = TypeVar("T")

# A status that no user sees. It outranks whatever an unreliable result could cause.
NEEDS_CARE = Status.BAD_INPUT - 1


class Routes(enum.Enum):
    """Which routes a program holds."""

    # The quick routes, for input that the host has found to be good.
    SCREENED = enum.auto()
    QUICK = enum.auto()
    BOTH = enum.auto()

    def join(
        self, quick: T, reliable: Bool[Array, ""], careful: Callable[[], T]
    ) -> tuple[T, Int[Array, ""]]:
        """The result to use, and a status that must reach that of the fit."""
        found = only_if(~reliable, careful, quick) if self is Routes.BOTH else quick
        return found, self.status(reliable)

    def join_frozen(
        self, quick: T, reliable: Bool[Array, ""], careful: Callable[[], T]
    ) -> tuple[T, Int[Array, ""]]:
        """`join`, for results with no derivatives. Only members in need are recomputed."""
        found = only_where(~reliable, careful, quick) if self is Routes.BOTH else quick
        return found, self.status(reliable)

    def with_derivative_of(self, formula: Callable[..., T], value: T, *args: Any) -> T:
        """A screened program is never differentiated, so no rule is traced into it."""
        if self is Routes.SCREENED:
            return value
        return with_derivative_of(formula, value, *args)

    def status(self, reliable: Bool[Array, ""]) -> Int[Array, ""]:
        return ok_status() if self is Routes.BOTH else flag(NEEDS_CARE, ~reliable)
