"""The result of a bootstrap, with its intervals as a table."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from ..._contract.coefficient_frames import as_frame, require_values
from ..._contract.kinds import ADDED
from ..._contract.printing import aligned, number, one_line
from ..._contract.settings import choice, fraction
from ..._contract.status import Result, Status, is_printable
from ..._numerics.floats import in_standard_arithmetic
from .intervals import METHODS, interval, warn_if_undefined
from .out_of_bag import BootstrapError

_MOST_PRINTED = 60


class Bootstrap(Result, kind="bootstrap"):
    """A statistic on all rows (`estimate`) and on each resample (`samples`).

    Failed resamples are NaN in `samples`, and are left out of everything else. `status`
    is that of the fit on all rows, unless too few resamples remain. `acceleration` and
    `error` are None unless `bca` and `out_of_bag` asked for them.

    By default the statistic is `coef`, and `intercept` is then a `Bootstrap` of its own. A
    resample that lacks a level of a factor says nothing of some coefficients. `undetermined`
    marks those, which are NaN in `samples` and are left out one by one.
    """

    estimate: PyTree
    samples: PyTree
    std_error: PyTree
    resample_status: Int[Array, "B"]
    acceleration: PyTree = None
    error: BootstrapError | None = None
    intercept: Any = eqx.field(default=None, metadata=ADDED)
    undetermined: PyTree = eqx.field(default=None, metadata=ADDED)
    # Given only if the statistic is a linear model's `coef`.
    names: tuple[str, ...] | None = eqx.field(default=None, static=True, metadata=ADDED)

    _remedies = {
        Status.NOT_FINITE: "the statistic is not finite. Look for NaN in the data."
    }

    @property
    def n_failed(self) -> Int[Array, ""]:
        return jnp.count_nonzero(self.resample_status, axis=-1)

    @in_standard_arithmetic
    def interval(
        self, level: Any = 0.95, method: str = "percentile"
    ) -> tuple[PyTree, PyTree]:
        """The lower and upper ends of the "percentile", "basic" or "bca" interval."""
        self._require_single()
        if choice("method", method, METHODS) == "bca" and self.acceleration is None:
            raise ValueError(
                "A BCa interval needs a jackknife: pass bca=True to bootstrap."
            )
        low, high = interval(
            self.samples,
            self.estimate,
            self.acceleration,
            self.undetermined,
            self.resample_status,
            fraction("level", level),
            method=method,
        )
        if method == "bca":
            warn_if_undefined(low, self.status)
        return low, high

    @property
    def terms(self) -> tuple[str, ...]:
        """The name of each entry of the flattened statistic."""
        names = []
        for path, leaf in jax.tree.leaves_with_path(self.estimate):
            key = jax.tree_util.keystr(path, simple=True, separator=".")
            for index in map(list, np.ndindex(np.shape(leaf)[self.status.ndim :])):
                name = key if self.names is None else self.names[index.pop(0)]
                names.append(name + str(index) * bool(index) or "statistic")
        return tuple(names)

    def to_frame(
        self, backend: str = "pandas", *, level: Any = 0.95, method: str = "percentile"
    ) -> Any:
        """A "pandas", "polars" or "pyarrow" frame of the intervals, with any intercept first."""
        require_values(self)
        return as_frame(self._columns(level, method), backend)

    def _columns(self, level: Any, method: str) -> dict[str, np.ndarray]:
        values = self.estimate, self.std_error, *self.interval(level, method)
        titles = "estimate", "std_error", "conf_low", "conf_high"
        columns = {"term": np.array(self.terms, object)}
        columns |= dict(zip(titles, map(entries, values), strict=True))
        if self.intercept is None:
            return columns
        first = self.intercept._columns(level, method)
        first["term"] = "intercept" + np.array(
            [t.removeprefix("statistic") for t in first["term"]], object
        )
        return {name: np.concatenate([first[name], columns[name]]) for name in columns}

    def __repr__(self) -> str:
        if (
            not is_printable(self)
            or int(self.status)
            or not 0 < len(self.terms) <= _MOST_PRINTED
        ):
            return super().__repr__()
        terms, *values = self._columns(0.95, "percentile").values()
        cells = [
            [one_line(t), *map(number, row)]
            for t, *row in zip(terms, *values, strict=True)
        ]
        title = (
            f"Bootstrap: {len(self.resample_status):,} resamples, percentile intervals"
        )
        failed = f", {self.n_failed} failed" * bool(self.n_failed)
        lines = [
            title + failed,
            *aligned([["", "estimate", "std error", "2.5%", "97.5%"], *cells]),
        ]
        if self.error is not None:
            errors = (
                f"{name} {number(value)}"
                for name, value in self.error._asdict().items()
            )
            lines.append("error: " + ", ".join(errors))
        return "\n".join(lines)


def entries(tree: PyTree, *leading: int) -> Float[np.ndarray, "*B entries"]:
    """A statistic, or its samples, flattened."""
    leaves = [np.asarray(leaf, float) for leaf in jax.tree.leaves(tree)]
    if not leaves:
        raise ValueError("There is no statistic. Pass statistic=, or read .error.")
    return np.concatenate([leaf.reshape(*leading, -1) for leaf in leaves], axis=-1)
