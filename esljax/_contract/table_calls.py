"""The ways to call a function on a table: by formula, and with missing values dropped.

Both are turned into the plain call on `X` and `y`. A dropped row is one of weight zero.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from .arrays import as_array, as_numbers, tabular, take_labels, warn_if_misaligned
from .settings import choice
from .status import is_traced, warn
from .tables.columns import Table, is_null
from .tables.encoding import DROP_ADVICE, Mask
from .tables.formulas import Formula
from .tables.schema import Schema, described, live_rows, schema_of, training_rows

T = TypeVar("T")
Arguments = dict[str, Any]

# Beside a formula, these may be given as the name of a column.
_BY_COLUMN = (
    "sample_weight",
    "offset",
    "strata",
    "groups",
    "folds",
    "stratify",
    "within",
)


def takes_formula(function: Callable[..., T]) -> Callable[..., T]:
    """Let `function(..., X, y)` take `(formula, data)` in their place, and `missing=`."""
    signature = inspect.signature(function)
    place = list(signature.parameters).index("X")

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> T:
        X = args[place] if len(args) > place else kwargs.get("X")
        if not (isinstance(X, str) or "missing" in kwargs or _has_factor(X)):
            return function(*args, **kwargs)
        drop = _drops(kwargs)
        if "data" in kwargs:
            kwargs["y"] = kwargs.pop("data")
        arguments = _by_name(signature, args, kwargs)
        if isinstance(X, str):
            if "y" not in signature.parameters:
                raise ValueError(
                    f"{function.__name__} takes no formula. Pass the columns themselves."
                )
            schema = _read_formula(function, arguments, drop)
        elif drop:
            schema = _drop_incomplete(arguments)
        elif not _has_intercept(arguments):
            _warn_if_misaligned(arguments)
            arguments["X"], schema = training_rows(X, _weight(arguments), None, False)
        else:
            return function(**arguments)
        with described(arguments["X"], schema):
            result = function(**arguments)
        if schema.n_dropped and getattr(result, "n_dropped", 0) != schema.n_dropped:
            warn(schema.dropped_note)
        return result

    return call


def takes_model_data(function: Callable[..., T]) -> Callable[..., T]:
    """Let `function(model, X, y)` take only the table, for a model fitted by a formula."""
    signature = inspect.signature(function)
    first = next(iter(signature.parameters))

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> T:
        schema = schema_of(args[0] if args else kwargs.get(first))
        _drops(kwargs)  # The model knows whether it dropped any.
        if schema.encoding is None and not schema.n_dropped:
            return function(*args, **kwargs)
        if "data" in kwargs:
            kwargs["X"] = kwargs.pop("data")
        arguments = _by_name(signature, args, kwargs)
        if "X_new" in signature.parameters:
            if (
                "X_new" not in arguments
                and schema.encoding
                and schema.encoding.response
            ):
                arguments["X_new"] = arguments.pop("y", None)
            own = {"offset": arguments.get("offset_new")}
            found = schema.arguments(arguments.get("X_new"), own, "offset")
            arguments["offset_new"] = found["offset"]
        if arguments.get("X") is not None:
            arguments = as_fitted(schema, arguments, *signature.parameters)
        return function(**arguments)

    return call


def as_fitted(schema: Schema, arguments: Arguments, *wanted: str) -> Arguments:
    """With `X` as numbers, `y` and those `wanted` from any formula, and the same rows dropped."""
    X, y, encoding = arguments["X"], arguments.get("y"), schema.encoding
    table, arguments, complete = Table.of("X", X), dict(arguments), np.array(True)
    if table is not None and encoding is not None and encoding.response:
        _read_columns(table, arguments)
        # Coded strata are integers, which cannot show their gaps below.
        if schema.n_dropped and "strata" in wanted and arguments.get("strata") is None:
            complete = ~encoding.null_strata(table)
        arguments = schema.arguments(X, arguments, *wanted, live=complete)
        y = arguments["y"] = encoding.y(table) if y is None else y
    _warn_if_misaligned(arguments)
    if schema.n_dropped:
        # Gaps in traced values are left to the weights.
        unchecked = schema.rows("X", X, np.array(False))
        columns = unchecked, y, arguments.get("offset"), arguments.get("strata")
        if not is_traced(unchecked):
            complete = complete & ~_has_gaps(*(c for c in columns if not is_traced(c)))
        _keep_rows(arguments, complete)
    n = len(schema.rows("X", X) if table is None else table)
    live = live_rows(_weight(arguments), n)
    return arguments | {"X": schema.rows("X", X, live)}


def _has_factor(X: Any) -> bool:
    table = None if tabular("X", X) is None else Table.of("X", X)
    return table is not None and table.has_factor


def _by_name(signature: inspect.Signature, args: Any, kwargs: Arguments) -> Arguments:
    signature.bind_partial(*args, **kwargs)
    return dict(zip(signature.parameters, args, strict=False)) | kwargs


def _drops(kwargs: Arguments) -> bool:
    return (
        choice("missing", kwargs.pop("missing", "raise"), ("raise", "drop")) == "drop"
    )


def _weight(arguments: Arguments) -> Any:
    given = arguments.get("sample_weight")
    return None if given is None else as_numbers("sample_weight", given)


def _warn_if_misaligned(arguments: Arguments) -> None:
    """Once `X` is a matrix, its index is gone."""
    warn_if_misaligned(
        **{name: arguments.get(name) for name in ("X", "y", *_BY_COLUMN)}
    )


def _read_columns(table: Table, arguments: Arguments) -> list[str]:
    """Put each column that an argument names in its place, and list them."""
    named = {k: v for k in _BY_COLUMN if isinstance(v := arguments.get(k), str)}
    arguments.update({name: table.given(column) for name, column in named.items()})
    return list(named.values())


def _has_gaps(*columns: Any) -> Mask:
    given = [as_array("y", values) for values in columns if values is not None]
    if is_traced(given):
        raise ValueError(
            'missing="drop" must see the values. Under jit and vmap, give such rows a '
            "sample_weight of zero."
        )
    arrays = [np.asarray(a) for a in given if a.shape[:1] == given[0].shape[:1]]
    return np.any([is_null(a).reshape(len(a), -1).any(axis=1) for a in arrays], axis=0)


def _keep_rows(arguments: Arguments, complete: Mask) -> int:
    """Give the other rows no weight, and count those of them that had any."""
    if complete.all():
        return 0
    if not complete.any():
        raise ValueError("Every row has a missing value, so none is left to fit.")
    weight, n = _weight(arguments), len(complete)
    if weight is not None and weight.shape != (n,):
        raise ValueError(f"sample_weight must have shape {(n,)}, not {weight.shape}.")
    # A label that only the dropped rows have must not become a class.
    y = arguments.get("y")
    if y is not None and not is_traced(y) and len(as_array("y", y)) == n:
        arguments["y"] = take_labels(
            y, np.where(complete, np.arange(n), complete.argmax())
        )
    if is_traced(weight):
        arguments["sample_weight"] = weight.at[np.flatnonzero(~complete)].set(0)
        return int(np.count_nonzero(~complete))
    weight = np.ones(n) if weight is None else np.asarray(weight)
    arguments["sample_weight"] = np.where(complete, weight, 0)
    return int(np.count_nonzero(~complete & (weight != 0)))


def _drop_incomplete(arguments: Arguments) -> Schema:
    X, others = arguments["X"], [arguments.get(k) for k in ("y", "offset", "strata")]
    _warn_if_misaligned(arguments)
    if (table := Table.of("X", X)) is None:
        complete = ~_has_gaps(as_numbers("X", X), *others)
    else:
        gaps = [np.where(table.is_missing(c), np.nan, 0) for c in table.columns]
        complete = ~_has_gaps(*gaps, *others)
    count = _keep_rows(arguments, complete)
    arguments["X"], schema = training_rows(
        X, _weight(arguments), complete, _has_intercept(arguments)
    )
    return dataclasses.replace(schema, n_dropped=count)


def _read_formula(function: Any, arguments: Arguments, drop: bool) -> Schema:
    """Put the matrix and the response in place of the formula and its data."""
    text, data = arguments["X"], arguments.get("y")
    if (table := Table.of("data", data)) is None:
        raise ValueError(
            f"X is the formula {text!r}, so the next argument must be a data frame or a dict "
            f"of columns, and not a {type(data).__name__}."
        )
    if not len(table):
        raise ValueError(f"The table for the formula {text!r} has no rows.")
    _warn_if_misaligned(arguments | {"X": data, "y": None})
    formula = Formula.parsed(text, table, _read_columns(table, arguments))
    formula = formula._replace(
        has_intercept=_settle_intercept(function, arguments, formula)
    )

    if formula.smooths:
        if "smooth" in _keywords(arguments):
            raise ValueError(
                "Give smooth terms in the formula or as smooth=, and not both."
            )
        lacking = "The formula has s() or te(), which this fit lacks. Use gam, or natural_spline()."
        _tell_fits(function, arguments, lacking, smooth=formula.smooths)
    live, complete = (
        live_rows(_weight(arguments), len(table)),
        np.ones(len(table), bool),
    )
    for column in formula.columns(table):
        gaps = table.is_missing(column)
        if not drop and (bad := gaps & live).any():
            raise ValueError(
                f"{table.place(column)} is missing (null or NaN) in row {bad.argmax()}, and in "
                f"{bad.sum():,} of {len(table):,} rows in all. {DROP_ADVICE}"
            )
        complete &= ~gaps
    weight = _weight(arguments)
    known = live.any() and np.isfinite(weight if weight is not None else 1).all()
    emphasis = np.abs(weight) if known and weight is not None else 1.0
    schema = formula.learned(table, np.asarray(complete * emphasis), complete)

    assert schema.encoding is not None
    encoding = schema.encoding
    if accepts(function, "per_row"):
        encoding = encoding.with_coded_strata(table)
    for name, values in encoding.arguments(table, live & complete).items():
        _pass_per_row(function, arguments, name, values)
    arguments["y"] = encoding.y(table)
    count = _keep_rows(arguments, complete) if drop else 0
    arguments["X"] = schema.rows("data", data, live & complete)
    undefined = np.isnan(np.asarray(arguments["X"])) & (live & complete)[:, None]
    if undefined.any():
        row, j = np.argwhere(undefined)[0]
        name = schema.column_names(undefined.shape[1])[j]
        raise ValueError(
            f"The formula's column {name!r} is undefined (NaN) in row {row}. "
            "Leave the row out, or change the formula."
        )
    return dataclasses.replace(schema, encoding=encoding, n_dropped=count)


def _pass_per_row(function: Any, arguments: Arguments, name: str, values: Any) -> None:
    """As an argument of the function, or else in the `per_row` that it hands to its fit."""
    if not accepts(function, name):
        handed_on = all(accepts(fit, name) for fit in _fits(arguments))
        if not (handed_on and accepts(function, "per_row")):
            remedy = " Use glm, whose default family is least squares."
            raise ValueError(
                f"The formula has {name}(), which this function lacks."
                + remedy * (name == "offset")
            )
        arguments["per_row"] = dict(arguments.get("per_row") or {})
        arguments = arguments["per_row"]
    if arguments.get(name) is not None:
        raise ValueError(f"Give {name} in the formula or as an argument, and not both.")
    arguments[name] = values


def accepts(function: Any, name: str) -> bool:
    """Whether `function` takes this keyword."""
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False
    return name in parameters or any(
        p.kind is p.VAR_KEYWORD for p in parameters.values()
    )


def _fits(arguments: Arguments) -> list[Any]:
    """Those that an assessment was given."""
    return arguments.get("fits", [arguments["fit"]] if "fit" in arguments else [])


def _keywords(arguments: Arguments) -> dict[str, list[Any]]:
    """The values of each keyword that was passed, or that is fixed in a fit."""
    found: dict[str, list[Any]] = {}
    for own in (arguments, *(getattr(fit, "keywords", {}) for fit in _fits(arguments))):
        for name, value in own.items():
            found.setdefault(name, []).append(value)
    return found


def _tell_fits(
    function: Any, arguments: Arguments, lacking: str, **options: Any
) -> None:
    """Pass `options` to the function, or to the fits that it assesses."""
    fits = _fits(arguments)
    if not all(accepts(fit, name) for fit in fits or [function] for name in options):
        raise ValueError(lacking)
    told = [functools.partial(fit, **options) for fit in fits]
    if "fits" in arguments:
        arguments["fits"] = told
    else:
        arguments |= {"fit": told[0]} if fits else options


def _has_intercept(arguments: Arguments) -> bool:
    """Without one, the first factor keeps all its levels."""
    choices = _keywords(arguments).get("fit_intercept", [True])
    return any(own is not False and own is not np.False_ for own in choices)


def _settle_intercept(function: Any, arguments: Arguments, formula: Formula) -> bool:
    """Whether there is one. `- 1` and `fit_intercept=False` mean the same."""
    if formula.has_intercept:
        return _has_intercept(arguments)
    if True in _keywords(arguments).get("fit_intercept", ()):
        raise ValueError("The formula has no intercept, but fit_intercept is True.")
    lacking = "The formula removes the intercept, but this fit has none to remove."
    _tell_fits(function, arguments, lacking, fit_intercept=False)
    return False
