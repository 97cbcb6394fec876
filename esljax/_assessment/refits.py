"""Any fit, held with its data so that it can be refitted under new weights."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from .._contract.arrays import as_array, on_device, unshared
from .._contract.path import Path
from .._contract.sample import Sample, require_rows, unlabelled_sample
from .._contract.status import Result, ResultT, Status, explain, is_traced, report, warn
from .._contract.tables.schema import described
from .._numerics.centering import centered, root_mean_square
from .._numerics.floats import divide, mask_rows, standard_arithmetic

Fit = Callable[..., Any]
Statistic = Callable[[Any], PyTree] | None


@dataclasses.dataclass(frozen=True)
class Refits:
    """`y` stays as it was given: only the fit knows whether it holds labels."""

    fit: Fit
    sample: Sample
    X: Float[Array, "n p"]
    y: Any
    weight: Float[Array, "n"]
    given: tuple[Any, ...]
    by_name: bool = False

    @classmethod
    def of(
        cls,
        fit: Fit,
        X: Any,
        y: Any,
        sample_weight: Any,
        offset: Any = None,
        per_row: Any = None,
    ) -> "Refits":
        if not callable(fit) or hasattr(fit, "status"):
            raise ValueError(
                f"fit must be a function such as esljax.ridge, not {type(fit).__name__}. "
                "Fix its hyperparameters with functools.partial."
            )
        if getattr(fit, "keywords", {}).get("sample_weight") is not None:
            raise ValueError(
                "fit has sample_weight fixed, but each refit sets its own. Pass the "
                "weights to this function instead."
            )
        if not isinstance(per_row, Mapping | None):
            raise ValueError('per_row must be a dict, such as {"stratum": codes}.')
        sample = unlabelled_sample(X, sample_weight).carrying(offset=offset)
        sample = sample.carrying(**per_row or {})
        rows = on_device(sample.X)
        # A table is encoded once, for all the refits.
        X = X if sample.schema.encoding is None else rows
        given = (X,) if y is None else (X, y)
        if y is not None:
            sample, y = sample.beside("y", y), as_array("y", y)
            require_rows("y", y, sample.X)
            y = y if is_traced(y) else np.asarray(y)
        weight = on_device(sample.weight_or_ones)
        return cls(fit, sample, rows, y, weight, given)

    def __call__(self, weight: Float[Array, "n"], y: Any = None) -> Any:
        """The model under these weights, on another response if one is given."""
        y = self.y if y is None else y
        X = self.given[0] if self.by_name else self.X
        return self.on(X, *(() if y is None else (y,)), weight=weight)

    def on_all_rows(self) -> Any:
        """The fit as the user would call it, which names any bad concrete value."""
        weight = self.weight if self.sample.weight is None else self.sample.weight
        return self.on(*self.given, weight=weight)

    def on(self, *data: Any, weight: Any) -> Any:
        """The model of any rows."""
        rows = [*map(unshared, data)]
        per_row = {name: unshared(own) for name, own in self.sample.per_row.items()}
        with described(rows[0], self.sample.schema):
            model = self.fit(*rows, sample_weight=unshared(weight), **per_row)
        if not hasattr(model, "status"):
            raise ValueError(
                f"fit gave a {type(model).__name__}, but must give a model with a status, "
                "such as an equinox.Module whose status is 0 on success."
            )
        return model

    def at(self, params: Mapping[str, Any]) -> "Refits":
        """The same data, with these keyword arguments fixed in the fit."""
        return dataclasses.replace(self, fit=functools.partial(self.fit, **params))

    def named(self) -> "Refits":
        """Refits that see a frame as given, so that a statistic can use its names."""
        is_frame = self.sample.schema.feature_names is not None
        return dataclasses.replace(self, by_name=is_frame)

    def name_like(self, reference: Any, model: Any) -> Any:
        """`model`, fitted on rearranged rows, with the column names of `reference`."""
        if self.sample.schema.feature_names is None:
            return model
        return jax.tree.unflatten(jax.tree.structure(reference), jax.tree.leaves(model))

    def warn_of_fixed_offset(self) -> None:
        fixed = getattr(self.fit, "keywords", {}).get("offset", 0)
        if np.ndim(fixed) and "offset" not in self.sample.per_row:
            warn(
                "fit has an offset fixed, which its predictions are not given. Pass offset= "
                "to cross_validate, bootstrap or their like instead."
            )

    def reported(self, result: ResultT) -> ResultT:
        """Raise if concrete data were bad, and warn of any other failure."""
        if not is_traced(result.status) and int(result.status) >= Status.NOT_FINITE:
            self.on_all_rows()
        return report(result)


def supervised(
    name: str, fit: Fit, X: Any, y: Any, sample_weight: Any, *per_row: Any
) -> Refits:
    require_response(name, y)
    return Refits.of(fit, X, y, sample_weight, *per_row)


def require_response(name: str, y: Any) -> None:
    if y is None:
        raise ValueError(f"{name} needs y, to set the predictions against.")


def require_one_model(name: str, model: Any) -> None:
    if isinstance(model, Path):
        raise ValueError(
            f"{name} needs a fit that gives one model, not a path. Pick a step, as in "
            "lambda X, y, sample_weight: fit(X, y, sample_weight=sample_weight)[i]."
        )


def measure(
    model: Any, statistic: Statistic, dtype: np.dtype, optional: bool = False
) -> PyTree:
    """The statistic in floating arrays. The default is `coef`, or None if `optional`."""
    if statistic is None:
        if not (optional or hasattr(model, "coef")):
            raise ValueError(
                "This model has no coef: pass statistic=, a function of the model."
            )
        return getattr(model, "coef", None)
    if not callable(statistic):
        raise ValueError(
            f"statistic must be a function of the model, not {statistic!r}."
        )

    def floating(value: Any) -> Array:
        value = value if isinstance(value, jax.Array) else jnp.asarray(value)
        return value if eqx.is_inexact_array(value) else value.astype(dtype)

    return jax.tree.map(floating, statistic(model))


def warn_of_failures(result: Result, statuses: Array, members: str) -> None:
    """Say how many members a usable, concrete result had to leave out, and why."""
    if is_traced(result.status, statuses) or int(result.status):
        return
    codes = np.asarray(statuses).ravel()
    if failed := np.count_nonzero(codes):
        kinds, counts = np.unique(codes[codes != Status.OK], return_counts=True)
        name, advice = explain(result, kinds[counts.argmax()])
        warn(
            f"{failed} of {len(codes)} {members} failed and are left out. "
            f"Most are {name}: {advice}"
        )


def unless_too_few(statuses: Int[Array, "B"], least: int) -> Int[Array, ""]:
    """OK if at least `least` members are, and otherwise the worst of them."""
    enough = (statuses == Status.OK.value).sum() >= least
    return jnp.where(enough, 0, statuses.max()).astype(jnp.int32)


def mean_and_deviation(
    values: Float[Array, "B ..."], ok: Bool[Array, "B"]
) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
    """The mean and the standard deviation of the members that are ok."""
    count = ok.sum().astype(values.dtype)
    share, flat = divide(ok, count), mask_rows(ok, values).reshape(len(values), -1)
    with standard_arithmetic():
        columns = centered(flat, share)
        deviations, mean = columns.values, columns.center
        spread = root_mean_square(deviations, share)
    spread = spread * jnp.sqrt(count / jnp.maximum(count - 1, 1))
    return mean.reshape(values.shape[1:]), spread.reshape(values.shape[1:])
