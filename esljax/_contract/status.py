"""How a fit reports failure: a code per fit, a warning, or an error on request."""

import collections
import contextlib
import enum
import functools
import inspect
import warnings
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int

from .kinds import saved_as
from .printing import describe, first_few

# Decorators that enter a context add a frame of their own.
_OWN_FILES = str(Path(__file__).parent.parent), contextlib.__file__
_MEMBERS_NAMED = 10


class Status(enum.IntEnum):
    """The outcome of one fit. Where several apply, the largest code is reported.

    - `OK`: the result can be used.
    - `NOT_CONVERGED`: the solver stopped short of its tolerance.
    - `COLLAPSED`: a mixture component, or a cluster, has too few distinct rows.
    - `SINGULAR`: the data do not determine the parameters at this precision.
    - `SEPARATED`: the likelihood has no finite maximum.
    - `NOT_SEPARABLE`: a separating hyperplane was asked for, and the classes overlap.
    - `ONE_CLASS`: fewer than two classes have any weight.
    - `NOT_FINITE`: valid input gave an infinite or undefined result.
    - `TOO_FEW_ROWS`: the weights leave no degrees of freedom.
    - `BAD_INPUT`: the data or a hyperparameter is invalid; the parameters are NaN.
    """

    OK = 0
    NOT_CONVERGED = 10
    COLLAPSED = 15
    SINGULAR = 20
    SEPARATED = 30
    NOT_SEPARABLE = 35
    ONE_CLASS = 40
    NOT_FINITE = 50
    TOO_FEW_ROWS = 60
    BAD_INPUT = 70


RESCALE_WEIGHTS = (
    "Weights count repeats, so n is their sum. If yours were normalised, rescale them to "
    "sum to the number of rows, as in w * len(w) / w.sum()."
)
_ADVICE = {
    Status.NOT_CONVERGED: "not converged. Raise max_iter, or loosen tol.",
    Status.COLLAPSED: (
        "a component collapsed onto too few distinct rows. Use fewer components, or a "
        "simpler covariance."
    ),
    Status.NOT_SEPARABLE: (
        "no hyperplane separates the classes. Use svm with a finite C, or logistic."
    ),
    Status.SINGULAR: (
        "singular at this precision: columns are constant or nearly collinear. "
        "Drop some, add or raise a penalty, or use float64."
    ),
    Status.SEPARATED: (
        "the classes are separated, so some coefficients are infinite. "
        "Penalise every column with alpha > 0, or drop the separating ones."
    ),
    Status.ONE_CLASS: "only one class has any weight. Include rows of another class.",
    Status.NOT_FINITE: "the result is not finite. Rescale the data, or use float64.",
    Status.TOO_FEW_ROWS: "too few rows to leave any degrees of freedom. Add rows.",
    Status.BAD_INPUT: (
        "bad input: NaN, infinity, a negative weight, an unknown label or a "
        "hyperparameter out of range, perhaps once rounded to the data's dtype. For bad "
        "data, call the fit outside jit and vmap to see where."
    ),
}


class FitWarning(UserWarning):
    """A fit on concrete values gave a doubtful result."""


class Result(eqx.Module):
    """Anything that a fit or an assessment returns. Its leaves are all arrays."""

    status: Int[Array, "*batch"]

    # Advice that is particular to a class. It adds to that of its bases.
    _remedies: ClassVar[dict[Status, str]] = {}

    def __init_subclass__(cls, kind: str | None = None) -> None:
        super().__init_subclass__()
        if kind is not None:
            saved_as(kind)(cls)

    @property
    def ok(self) -> Bool[Array, "*batch"]:
        """Whether `status` is `Status.OK`."""
        return self.status == Status.OK.value

    def __repr__(self) -> str:
        if not is_readable(self):
            return super().__repr__()
        codes, counts = np.unique(self.status, return_counts=True)
        outcome = ", ".join(
            f"{count} " * bool(self.status.ndim) + Status(code).name
            for code, count in zip(codes, counts, strict=True)
        )
        return "\n".join(describe(self, outcome or "empty") + advice_lines(self))

    def __reduce__(self) -> tuple[Any, ...]:
        arrays = (leaf for leaf in jax.tree.leaves(self) if isinstance(leaf, jax.Array))
        has_float64 = any(array.dtype == np.float64 for array in arrays)
        return _blank_result, (type(self), has_float64), vars(self)

    def __getitem__(self, index: Any) -> Self:
        """One member of a batch, or some of them."""
        if not self.status.ndim:
            raise TypeError(
                f"This {type(self).__name__} is not a batch, so it has no members."
            )
        if not is_traced(index):
            # JAX would clip an index that is out of range, and refuse a list.
            places = np.indices(self.status.shape)
            index = tuple(own[index] for own in places)
        return jax.tree.map(lambda leaf: leaf[index], self)

    def _advice(self, status: Status) -> str:
        """Cause and remedy. `self` is concrete here, and may be a batch."""
        tables = (vars(cls).get("_remedies", {}) for cls in type(self).__mro__)
        return collections.ChainMap(*tables, _ADVICE)[status]

    def _require_single(self) -> None:
        if self.status.ndim:
            raise ValueError(
                f"This is a batch of results, of shape {self.status.shape}. Call its "
                "methods through jax.vmap, as in jax.vmap(lambda m: m.predict(X))(batch), "
                "or take one member, as in batch[0]."
            )


ResultT = TypeVar("ResultT", bound=Result)


def _blank_result(cls: type[ResultT], has_float64: bool) -> ResultT:
    """What a pickle calls, before it sets the fields."""
    if has_float64 and jax.dtypes.canonicalize_dtype(np.float64) != np.float64:
        warn(
            f"This {cls.__name__} was float64, and is rounded to float32 because x64 is "
            "off. Enable it (JAX_ENABLE_X64=1) before unpickling."
        )
    return object.__new__(cls)


def flag(status: int, where: ArrayLike) -> Int[Array, "..."]:
    """`status` where the condition holds, and `Status.OK` elsewhere."""
    return jnp.where(where, np.int32(status), np.int32(Status.OK))


def ok_status() -> Int[Array, ""]:
    return jnp.zeros((), jnp.int32)


def worst(*statuses: ArrayLike) -> Int[Array, ""]:
    """The most severe of any number of status arrays."""
    ok = np.int32(Status.OK)
    each = (jnp.max(s, initial=ok) if jnp.ndim(s) else s for s in statuses)
    return functools.reduce(jnp.maximum, each, ok_status())


def or_not_finite(status: Array, finite: ArrayLike) -> Int[Array, "..."]:
    """`status`, with `NOT_FINITE` where nothing else explains a value that is not."""
    return jnp.where(status == 0, flag(Status.NOT_FINITE, jnp.invert(finite)), status)


def is_traced(*values: Any) -> bool:
    """Whether any leaf is under a JAX transform, so that its value is unknown."""
    if len(values) == 1 and type(values[0]) is np.ndarray:
        return False
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def is_readable(result: Result) -> bool:
    """Whether this holds values, and not tracers, shapes, a filter or a gradient."""
    status, leaves = getattr(result, "status", None), jax.tree.leaves(result)
    return (
        all(map(eqx.is_array, leaves))
        and not is_traced(leaves)
        and all(getattr(leaf, "is_fully_addressable", True) for leaf in leaves)
        and status is not None
        and jnp.issubdtype(status.dtype, jnp.integer)
        and bool(np.isin(status, list(Status)).all())
    )


def is_printable(result: Result) -> bool:
    """Whether this is one result, whose values are known."""
    return is_readable(result) and not result.status.ndim


def explain(result: Any, code: int) -> tuple[str, str]:
    """The name of a failure, and its cause and remedy. The result may be the user's own."""
    if code not in list(Status):
        return f"status {code}", "this is the fit's own code, and not an esljax.Status."
    status = Status(code)
    advice = result._advice(status) if isinstance(result, Result) else _ADVICE[status]
    if status == Status.TOO_FEW_ROWS:
        advice = f"{advice} {RESCALE_WEIGHTS}"
    return status.name, advice


def advice_lines(result: Any) -> list[str]:
    """Each kind of failure in a concrete result, with the members that have it."""
    codes, lines = np.asarray(result.status), []
    for code in np.unique(codes[codes != Status.OK]):
        name, advice = explain(result, code)
        lines.append(f"{name}{_members(codes == code)}: {advice}")
    return lines


def warn(message: str) -> None:
    """Emit a `FitWarning` that points at the caller's line."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(_OWN_FILES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FitWarning, stacklevel=level)


def report(result: ResultT, detail: str = "") -> ResultT:
    """Warn about a single concrete result that is not ok."""
    if not is_traced(result.status) and (code := int(result.status)):
        warn(": ".join(explain(result, code)) + detail)
    return result


def check(result: ResultT) -> ResultT:
    """Return `result`, or raise a `ValueError` that names every kind of failure in it.

    Call it on the host, after `jit` or `vmap`. For a batch, the message lists the
    failed members by index.

    >>> Ys = jnp.stack([y, y.at[0].set(jnp.nan)])
    >>> esl.check(jax.vmap(esl.ols, in_axes=(None, 0))(X, Ys))
    Traceback (most recent call last):
    ValueError: 1 of 2 fits failed. BAD_INPUT in member 1: bad input: ...
    """
    if is_traced(result.status):
        raise ValueError(
            "check needs concrete values: call it outside jit, vmap and grad, and use "
            "result.ok inside them."
        )
    if failures := advice_lines(result):
        codes = np.asarray(result.status)
        count = f"{np.count_nonzero(codes)} of {codes.size} fits"
        head = count if codes.ndim else "The fit"
        raise ValueError(f"{head} failed. " + " ".join(failures))
    return result


def _members(failed: Bool[np.ndarray, "*batch"]) -> str:
    if not failed.ndim:
        return ""
    places = [
        place[0] if failed.ndim == 1 else tuple(place)
        for place in np.argwhere(failed).tolist()
    ]
    noun = "member" if len(places) == 1 else "members"
    return f" in {noun} {first_few(places, _MEMBERS_NAMED, brackets=False)}"
