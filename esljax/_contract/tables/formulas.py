"""R's model formulas. formulaic expands them into terms, and evaluates nothing."""

import dataclasses
import itertools
import re
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from ..extras import needing_extra
from .columns import Table
from .encoding import Mask, Variable
from .expressions import QUOTED, call_of
from .schema import Schema

_COLOURS = re.compile(r"\x1b\[[\d;]*m")
# These mark an argument of the fit, and not a column of the design.
_PER_ROW = ("offset", "strata")
# These mark a smooth term of so many columns.
_SMOOTHS = {"s": 1, "te": 2}


class SmoothRequest(NamedTuple):
    """A smooth of one column or two, by name or place, perhaps for each level `by` a factor."""

    columns: tuple[Any, ...]
    by: Any = None
    n_knots: Any = None


class Formula(NamedTuple):
    """A parsed formula. Each variable of its `smooths` is also a term in `products`."""

    response: tuple[Variable, ...]
    products: list[list[Variable]]
    per_row: tuple[tuple[str, Variable], ...]
    has_intercept: bool
    smooths: tuple[SmoothRequest, ...]

    @classmethod
    def parsed(cls, text: str, table: Table, reserved: Collection[str]) -> "Formula":
        """A dot stands for every column but the response and those `reserved`."""
        left, right = _sides(text, [c for c in table.columns if c not in reserved])
        if not left or any(len(product) != 1 for product in left):
            raise ValueError(
                f"The response of {text!r} must be a column, or several with +."
            )
        response = [
            v for (own,) in left for v in _inside(own, table, "cbind", "Surv") or [own]
        ]
        products, per_row, smooths = [], [], []
        for product in filter(None, right):
            marked = [
                (name, found)
                for name in _PER_ROW
                for variable in product
                if (found := _inside(variable, table, name))
            ]
            if smooth := _smooth(product, table):
                smooths.append(smooth[0])
                products += [[variable] for variable in smooth[1]]
            elif not marked:
                products.append(product)
            elif len(product) > 1 or len(marked[0][1]) > 1:
                raise ValueError(
                    f"{marked[0][0]}() takes one column, and is a term by itself."
                )
            else:
                per_row.append((marked[0][0], marked[0][1][0]))
        if [name for name, _ in per_row].count("strata") > 1:
            raise ValueError("A formula takes one strata(). Join the columns into one.")
        if not products:
            raise ValueError(f"The formula {text!r} needs a term beside the intercept.")
        distinct = [*map(list, dict.fromkeys(map(tuple, products)))]
        return cls(
            tuple(response), distinct, tuple(per_row), [] in right, tuple(smooths)
        )

    def columns(self, table: Table) -> list[str]:
        others = [*self.response, *(variable for _, variable in self.per_row)]
        variables = [*others, *(v for product in self.products for v in product)]
        return list(dict.fromkeys(c for v in variables for c in v.columns(table)))

    def learned(self, table: Table, weight: np.ndarray, rows: Mask) -> Schema:
        schema = Schema.learned(table, self.products, weight, rows, self.has_intercept)
        assert schema.encoding is not None

        def trained(variable: Variable) -> Variable:
            return (
                variable
                if variable.is_column
                else variable.trained(table, weight, rows)
            )

        encoding = dataclasses.replace(
            schema.encoding,
            response=tuple(map(trained, self.response)),
            per_row=tuple((name, trained(variable)) for name, variable in self.per_row),
        )
        for variable in encoding.response:
            if variable.levels and list(variable.levels) != sorted(variable.levels):
                raise ValueError(
                    f"A response's classes are sorted, so {variable.text!r} cannot order them. "
                    "To model one class against the rest, write it as I(y == 'no')."
                )
        return dataclasses.replace(schema, encoding=encoding)


def _variable(text: str, table: Table) -> Variable:
    name = text.strip("`")
    return Variable(name) if name in table.columns else Variable(text, False)


def _inside(variable: Variable, table: Table, *functions: str) -> list[Variable] | None:
    """The arguments, if `variable` calls one of these functions."""
    if variable.is_column or not (call := call_of(variable.text, *functions)):
        return None
    arguments, keywords = call
    if keywords or not arguments:
        raise ValueError(
            f"The formula's {variable.text!r} takes columns, with no keywords."
        )
    return [_variable(text, table) for text in arguments]


def _smooth(
    product: list[Variable], table: Table
) -> tuple[SmoothRequest, list[Variable]] | None:
    """A term that calls `s` or `te`, and the variables that it reads."""
    for variable, (name, count) in itertools.product(product, _SMOOTHS.items()):
        if variable.is_column or not (call := call_of(variable.text, name)):
            continue
        arguments, keywords = call
        knots, by = keywords.pop("k", None), keywords.pop("by", None)
        if (
            len(product) > 1
            or len(arguments) != count
            or keywords
            or not (knots or "0").isdigit()
        ):
            raise ValueError(
                f"The formula's {variable.text!r} must be a term by itself, and look like s(age), "
                "s(age, k=5), s(age, by=education) or te(age, year)."
            )
        read = [
            _variable(text, table)
            for text in arguments + [by] * (by is not None)
            if text
        ]
        names = tuple(own.text for own in read)
        return SmoothRequest(
            names[:count], by and names[-1], knots and int(knots)
        ), read
    return None


def _sides(text: str, columns: list[str]) -> list[list[list[Variable]]]:
    """The terms on the left and on the right. The intercept is one with no variables."""
    with needing_extra("formula"):
        import formulaic

    # Inside a call, Python would take ^ for an operator that binds more loosely than +.
    parts = QUOTED.split(text)
    parts[::2] = [part.replace("^", "**") for part in parts[::2]]
    kind = formulaic.parser.DefaultFormulaParser
    try:
        formula: Any = formulaic.Formula.from_spec(
            "".join(parts),
            parser=kind(feature_flags=kind.FeatureFlags.TWOSIDED),
            context={"__formulaic_variables_available__": columns},
        )
    except (formulaic.errors.FormulaicError, SyntaxError, RecursionError) as error:
        raise ValueError(
            f"Cannot read the formula {text!r}. Names with spaces or signs go in `backticks`. "
            + _COLOURS.sub("", str(error))
        ) from None
    if not hasattr(formula, "lhs"):
        raise ValueError(f'The formula {text!r} needs a response, as in "y ~ x".')

    def variables(term: Any) -> list[Variable]:
        kinds = [(factor.expr, factor.eval_method.value) for factor in term.factors]
        if kinds == [("1", "literal")]:
            return []
        return [Variable(expression, kind == "lookup") for expression, kind in kinds]

    return [[*map(variables, side)] for side in (formula.lhs, formula.rhs)]
