"""Checks on hyperparameters: continuous ones stay traced, sizes and choices static."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool

from .._numerics.aligned import constant
from .arrays import AnyArray, Names, as_numbers, by_label, cast, index_labels, require
from .compiling import program
from .status import is_traced

Shapes = Collection[tuple[int | None, ...]]
SCALAR: Shapes = ((),)


class Range(NamedTuple):
    low: float
    high: float
    open_below: bool
    open_above: bool
    allow_inf: bool

    def contains(self, value: Any) -> Any:
        above = value > self.low if self.open_below else value >= self.low
        finite = self.allow_inf or abs(value) < math.inf
        below = value < self.high if self.open_above else value <= self.high
        return above & below & finite

    def holds_in(self, dtype: np.dtype, value: Any) -> bool:
        """Whether a concrete value is still in range when it is rounded to `dtype`."""
        if (
            not (value.ndim or self.open_above)
            and 1e-30 < (abs(plain := float(value)) or 1) < 1e30
        ):
            return self.contains(plain)
        value = cast(np.asarray(value), dtype)
        # XLA takes a subnormal number for zero.
        value = value * (abs(value) >= np.finfo(dtype).tiny)
        return bool(self.contains(value).all())

    @property
    def harmless(self) -> float:
        """A value that is sure to be in range."""
        if self.open_above:
            return (self.low + self.high) / 2
        return self.high if self.high < math.inf else max(self.low + 1, 1)

    def __str__(self) -> str:
        rules = [] if self.allow_inf else ["finite"]
        if self.low == 0:
            rules.append("positive" if self.open_below else "non-negative")
        elif self.low > -math.inf:
            rules.append(f"{'above' if self.open_below else 'at least'} {self.low:g}")
        if self.high < math.inf:
            rules.append(f"{'below' if self.open_above else 'at most'} {self.high:g}")
        return " and ".join(rules)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Setting:
    """A continuous hyperparameter with its range, which `run` enforces if it is traced."""

    value: AnyArray
    range: Range = dataclasses.field(metadata={"static": True})

    def cleaned(self, dtype: np.dtype) -> tuple[Array, Bool[Array, ""]]:
        """The value with something harmless in place of bad entries, and whether all were good."""
        value = jnp.asarray(self.value, dtype)
        valid = self.range.contains(value)
        return jnp.where(valid, value, self.range.harmless), valid.all()


def bounded(
    name: str,
    value: Any,
    shapes: Shapes = SCALAR,
    *,
    low: float = -math.inf,
    high: float = math.inf,
    open_below: bool = False,
    allow_inf: bool = False,
    open_above: bool = False,
) -> Setting:
    """Check a hyperparameter. In `shapes`, None stands for any length above zero."""
    if value is None:
        raise ValueError(f"{name} must be a number, not None.")
    limits = low, high, open_below, open_above, allow_inf
    if type(value) in (int, float) and () in shapes:
        widest = jax.dtypes.canonicalize_dtype(np.float64)
        return _plain_setting(name, value, limits, widest)
    return _setting(name, value, shapes, Range(*limits))


@functools.lru_cache(maxsize=256)
def _plain_setting(name: str, value: float, limits: Any, _widest: Any) -> Setting:
    """Most settings are defaults, and checking them all takes as long as a small fit.

    JAX remembers the dtype that it gave an array, so each precision needs its own.
    """
    if (allowed := Range(*limits)).contains(value):
        return Setting(constant(value + 0.0, float), allowed)
    return _setting(name, value, SCALAR, allowed)


def _setting(name: str, value: Any, shapes: Shapes, allowed: Range) -> Setting:
    _refuse_unmatched(name, value)
    array = as_numbers(name, value)
    if not any(_fits(array.shape, shape) for shape in shapes):
        wanted = " or ".join(
            str(s).replace("None", "k") if s else "() (a scalar)" for s in shapes
        )
        raise ValueError(f"{name} must have shape {wanted}, not {array.shape}.")
    if not is_traced(array):
        array = cast(np.asarray(array), np.dtype(np.float64))
        require(name, array, allowed.contains(array), str(allowed))
    return Setting(array, allowed)


def _refuse_unmatched(name: str, value: Any) -> None:
    """Whoever passes a Series indexed by names expects them to count."""
    labels = index_labels(name, value) or []
    if not all(isinstance(label, numbers.Real) for label in labels):
        raise ValueError(
            f"{name} goes by position, but this Series is indexed by names such as "
            f"{labels[0]!r}. Put it in the order needed, and pass its .to_numpy()."
        )


def _fits(actual: tuple[int, ...], wanted: tuple[int | None, ...]) -> bool:
    return len(actual) == len(wanted) and all(
        a > 0 if w is None else a == w for a, w in zip(actual, wanted, strict=True)
    )


def is_plain_zero(value: Any) -> bool:
    """A Python zero switches a feature off, so that none of it is compiled."""
    return isinstance(value, int | float) and value == 0


def nonnegative(name: str, value: Any, shapes: Shapes = SCALAR) -> Setting:
    return bounded(name, value, shapes, low=0)


def positive(name: str, value: Any, shapes: Shapes = SCALAR) -> Setting:
    return bounded(name, value, shapes, low=0, open_below=True)


def fraction(name: str, value: Any, shapes: Shapes = SCALAR) -> Setting:
    return bounded(name, value, shapes, low=0, high=1)


def penalty_factors(value: Any, n_columns: int, names: Names = None) -> Setting:
    """`penalty_factor`, which defaults to one for every column."""
    if value is None:
        value = np.ones(n_columns)
    return nonnegative(
        "penalty_factor", by_label("penalty_factor", value, names), [(n_columns,)]
    )


def stopping(
    tol: Any, max_iter: Any, dtype: np.dtype, *, tol32: float, tol64: float
) -> tuple[Setting, Setting]:
    """`tol`, with a default for each precision, and `max_iter`. Neither recompiles."""
    default = tol64 if dtype == np.float64 else tol32
    return nonnegative("tol", default if tol is None else tol), step_limit(max_iter)


def step_limit(max_iter: Any) -> Setting:
    traced = isinstance(max_iter, jax.core.Tracer)
    limit = max_iter if traced else size("max_iter", max_iter)
    return positive("max_iter", limit)


def size(name: str, value: Any, *, least: int = 1, most: float = math.inf) -> int:
    """A static whole number."""
    if type(value) is int and least <= value <= most:
        return value
    if is_traced(value):
        raise ValueError(f"{name} fixes a shape, so it must be static, not traced.")
    if isinstance(value, AnyArray) and value.ndim == 0:
        value = value.item()
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not (whole and least <= value <= most):
        limits = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be a whole number, {limits}, not {value!r}.")
    return int(value)


def switch(name: str, value: Any) -> bool:
    """A static True or False."""
    if not isinstance(value, (bool, np.bool_)):
        raise ValueError(f"{name} must be a static True or False, not {value!r}.")
    return bool(value)


def design_options(fit_intercept: Any, standardize: Any) -> dict[str, bool]:
    return {
        "fit_intercept": switch("fit_intercept", fit_intercept),
        "standardize": switch("standardize", standardize),
    }


def choice(name: str, value: Any, options: Collection[str]) -> str:
    """One of a fixed set of names."""
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {list(options)}, not {value!r}.")
    return value


def checked_optimizer(optimizer: Any) -> optax.GradientTransformation | None:
    if not isinstance(optimizer, optax.GradientTransformation | None):
        raise ValueError(f"optimizer must be an optax optimiser, not {optimizer!r}.")
    return optimizer


def random_key(key: Any) -> Array:
    """A single JAX key, new style or old."""
    if isinstance(key, AnyArray) and key.dtype == np.uint32 and key.ndim == 1:
        return jax.random.wrap_key_data(jnp.asarray(key))
    is_key = isinstance(key, jax.Array) and jnp.issubdtype(
        key.dtype, jax.dtypes.prng_key
    )
    if not (is_key and key.ndim == 0):
        raise ValueError(
            f"key must be one JAX key, such as jax.random.key(0), not {key!r}."
        )
    return key


def split_key(key: Any, shape: int | tuple[int, ...]) -> Array:
    """A key that is checked, and split."""
    return _split(random_key(key), shape=shape)


@program()
def _split(key: Array, *, shape: int | tuple[int, ...]) -> Array:
    return jax.random.split(key, shape)
