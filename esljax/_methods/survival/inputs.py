"""Times, events and strata, checked."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..._contract.arrays import as_array, is_whole, require
from ..._contract.labels import NO_CLASS, Labels, distinct_codes, encode, missing
from ..._contract.sample import Sample, regression_sample
from ..._contract.status import is_traced


def stratum_codes(
    strata: Any, known: Labels | None = None
) -> tuple[Any, Labels | None]:
    """Integers stand for themselves. Other labels become codes, and NaN if they are missing."""
    given = as_array("strata", strata)
    if given.ndim > 1:
        raise ValueError(
            f"strata must hold a label for each row, not shape {given.shape}."
        )
    if is_traced(given):
        if known is not None or not is_whole(given):
            raise ValueError(
                "Traced strata must be integers, in the fit and afterwards."
            )
        return given, None
    labels = np.asarray(given).ravel()
    if known is None:
        # A model keeps its strata as int32.
        if is_whole(labels) and (np.abs(labels.astype(float)) < 2**31 - 1).all():
            return given, None
        distinct, codes = distinct_codes("strata", labels)
        known = Labels.of(distinct)
    else:
        codes = np.asarray(encode(labels, known.array)[0])
        require(
            "strata",
            labels,
            (codes != NO_CLASS) | missing(labels),
            f"among {known.array}",
        )
    absent = codes == NO_CLASS
    return (np.where(absent, np.nan, codes) if absent.any() else codes).reshape(
        given.shape
    ), known


def survival_sample(
    X: Any, y: Any, sample_weight: Any, strata: Any, offset: Any
) -> tuple[Sample, Labels | None]:
    """Also gives the labels of the strata, unless they are integers."""
    if getattr(getattr(y, "dtype", None), "names", None):
        raise ValueError("y must be (n, 2): pass np.column_stack([time, event]).")
    sample, labels = regression_sample(X, y, sample_weight), None
    if sample.response_shape != (2,):
        raise ValueError(
            f"y must be (n, 2), with a time and an event, not {np.shape(y)}."
        )
    sample = dataclasses.replace(sample, one_outcome=True)
    if strata is not None:
        codes, labels = stratum_codes(strata)
        sample = sample.carrying(strata=codes).beside("strata", strata)

    def in_domain(y: Any) -> Any:
        stack: Any = jnp.stack if is_traced(y) else np.stack
        return stack([y[:, 0] >= 0, (y[:, 1] == 0) | (y[:, 1] == 1)], axis=1)

    rule = "a time that is not negative, and then 1 for an event or 0 if censored"
    return sample.with_offset(offset).within(in_domain, rule), labels
