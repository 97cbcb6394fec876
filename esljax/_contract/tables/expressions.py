"""The expressions in a formula, such as `log(dose)`.

They are parsed and never run as Python. Only columns, numbers, text, the operators below and
the listed functions have any meaning, so a formula from a file can do nothing else.
"""

import ast
import dataclasses
import functools
import re
import unicodedata
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from ..kinds import saved_as
from ..labels import NO_CLASS
from ..printing import first_few
from .columns import UNSEEN, Categories, Table, as_level

F = TypeVar("F", bound=Callable[..., Any])

# Text and quoted names, inside which nothing is an operator.
QUOTED = re.compile(r"""("[^"]*"|'[^']*'|`[^`]*`)""")

_ELEMENTWISE: dict[str, Any] = {"I": np.positive} | {
    name: getattr(np, name)
    for name in """
        abs ceil cos exp expm1 floor log log10 log1p log2 maximum minimum sign sin sqrt tan tanh
    """.split()  # noqa: SIM905
}
_OPERATORS: dict[type, Any] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
}
_COMPARISONS: dict[type, Any] = {
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
}
_LOGIC: dict[type, Any] = {ast.BitAnd: np.minimum, ast.BitOr: np.maximum}
_BASES: dict[str, Callable[..., Any]] = {}


def in_formulas(step: F) -> F:
    """List a pipeline step among the functions that a formula may name."""
    _BASES[step.__name__] = step
    return step


@saved_as("learned_step")
@dataclasses.dataclass(frozen=True, eq=False)
class LearnedStep:
    """A fitted step with NumPy's arrays. It compares by value, so that it can be static."""

    step: Any

    def _contents(self) -> tuple[Any, ...]:
        leaves, structure = jax.tree.flatten(self.step)
        return structure, *(np.asarray(leaf).tobytes() for leaf in leaves)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LearnedStep) and self._contents() == other._contents()

    def __hash__(self) -> int:
        return hash(self._contents()[1:])


@functools.lru_cache(maxsize=1024)
def _parsed(text: str) -> tuple[ast.expr, dict[str, str]]:
    """Also gives the column that stands behind each quoted name."""
    quoted: dict[str, str] = {}

    def plain(match: re.Match[str]) -> str:
        if match[0][0] != "`":
            return match[0]
        quoted[name := f"_quoted_{len(quoted)}"] = match[0][1:-1]
        return name

    try:
        return ast.parse(QUOTED.sub(plain, text).strip(), mode="eval").body, quoted
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError(f"The formula's {text!r} is not an expression.") from None


def _dotted(node: ast.expr) -> str | None:
    """A name, which may hold dots as R's do."""
    if isinstance(node, ast.Attribute) and (first := _dotted(node.value)):
        return f"{first}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def call_of(text: str, *functions: str) -> tuple[list[str], dict[str, str]] | None:
    """The arguments and keywords of a call of one of the `functions`, as text, or else None."""
    node, quoted = _parsed(text)
    if not isinstance(node, ast.Call) or _dotted(node.func) not in functions:
        return None

    def as_text(part: ast.expr) -> str:
        return re.sub(
            r"_quoted_\d+", lambda name: f"`{quoted[name[0]]}`", ast.unparse(part)
        )

    keywords = {str(word.arg): as_text(word.value) for word in node.keywords}
    return [*map(as_text, node.args)], keywords


@dataclasses.dataclass
class Evaluation:
    """An expression on a table.

    With a `weight` it fits its bases into `learned`, and otherwise reads them from there.
    """

    text: str
    table: Table
    learned: list[Any]
    weight: np.ndarray | None = None
    _n_used: int = 0

    def columns(self) -> list[str]:
        """Those that it reads."""

        def inside(node: Any) -> Iterator[str]:
            if (name := _dotted(node)) is not None:
                yield self._column(name)
                return
            parts = (
                node.args if isinstance(node, ast.Call) else ast.iter_child_nodes(node)
            )
            for part in parts:
                yield from inside(part)

        return list(dict.fromkeys(inside(_parsed(self.text)[0])))

    def value(self) -> np.ndarray | Categories:
        """(n,) or (n, k) numbers, or categories."""
        with np.errstate(all="ignore"):
            found = self._value(_parsed(self.text)[0])
        if not (isinstance(found, Categories) or np.ndim(found)):
            raise self._refusal("reads no column")
        return found

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(f"The formula's {self.text!r} {reason}.")

    def _column(self, name: str) -> str:
        name = _parsed(self.text)[1].get(name, name)
        if name in self.table.columns:
            return name
        # Python's parser normalises names, and turns µ into μ.
        alike = (
            c for c in self.table.columns if unicodedata.normalize("NFKC", c) == name
        )
        return next(alike, name)

    def _value(self, node: ast.expr) -> Any:
        if (name := _dotted(node)) is not None:
            column, table = self._column(name), self.table
            return (table.categories if table.is_factor(column) else table.numbers)(
                column
            )
        match node:
            case ast.Constant(str(text)):
                return text
            case ast.Constant(int(number) | float(number)):
                return np.float64(number)
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](self._numbers(operand))
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](self._numbers(left), self._numbers(right))
            case ast.BinOp(left, op, right) if type(op) in _LOGIC:
                return _LOGIC[type(op)](
                    *(np.sign(abs(self._numbers(n))) for n in (left, right))
                )
            case ast.Compare(left, [op], [right]) if type(op) in _COMPARISONS:
                return self._compared(left, op, right)
            case ast.Compare():
                raise self._refusal("needs each comparison in its own brackets")
            case ast.Call(function, arguments, keywords) if arguments:
                name = (_dotted(function) or "").removeprefix("np.")
                return self._called(name, arguments, keywords)
        raise self._refusal(
            "may hold only columns, numbers, arithmetic and listed functions"
        )

    def _numbers(self, node: ast.expr) -> np.ndarray:
        if (name := _dotted(node)) is not None:
            return self.table.numbers(self._column(name))
        found = self._value(node)
        if isinstance(found, str | Categories) or np.ndim(found) > 1:
            raise self._refusal("does arithmetic on text, a factor or a basis")
        return found

    def _compared(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> np.ndarray:
        # R and Python bind & and | differently.
        if any(type(getattr(side, "op", None)) in _LOGIC for side in (left, right)):
            raise self._refusal("needs each comparison in its own brackets")
        compare, factor = _COMPARISONS[type(op)], self._value(left)
        if isinstance(factor, Categories) and isinstance(op, ast.Eq | ast.NotEq):
            level = self._literal(right)
            if self.weight is not None and level not in factor.levels:
                known = first_few(list(factor.levels))
                raise self._refusal(f"names {level!r}, which is not among {known}")
            same = compare(factor.codes_in([level]), 0)
            return np.where(factor.codes == NO_CLASS, np.nan, same)
        if isinstance(factor, str | Categories) or np.ndim(factor) > 1:
            raise self._refusal("can compare a factor only as in site == 'north'")
        other = self._numbers(right)
        return np.where(
            np.isnan(factor) | np.isnan(other), np.nan, compare(factor, other)
        )

    def _literal(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Call) and _dotted(node.func) == "c":
            return [*map(self._literal, node.args)]
        try:
            return ast.literal_eval(node)
        except (ValueError, TypeError):
            raise self._refusal("needs plain numbers or text as its settings") from None

    def _called(
        self, name: str, nodes: list[ast.expr], keywords: list[ast.keyword]
    ) -> Any:
        if (function := _ELEMENTWISE.get(name)) is not None:
            if keywords or len(nodes) != function.nin:
                raise self._refusal(
                    f"must give {name} {function.nin} argument(s), and no more"
                )
            return function(*map(self._numbers, nodes))
        known = {"C": self._factor, "center": self._centered}
        known |= {key: functools.partial(self._basis, key) for key in _BASES}  # type: ignore[misc]
        if name not in known:
            listed = ", ".join(sorted([*_ELEMENTWISE, *known]))
            raise self._refusal(f"calls a function that is not one of {listed}")
        settings = {str(word.arg): self._literal(word.value) for word in keywords}
        try:
            return known[name](*nodes, **settings)  # type: ignore[operator]
        except TypeError as error:
            raise self._refusal(f"has arguments that {name} does not take") from error

    def _factor(
        self, node: ast.expr, *, levels: Any = None, reference: Any = None
    ) -> Categories:
        if (name := _dotted(node)) is not None:
            found = self.table.categories(self._column(name))
        else:
            found = Categories.of(self.text, self._numbers(node))
        if self.weight is None:
            return found
        order = list(found.levels if levels is None else map(as_level, levels))
        if reference is not None:
            if reference not in order:
                raise self._refusal(
                    f"has no level {reference!r} among {first_few(order)}"
                )
            order.sort(key=lambda level: level != reference)
        ordered = found.ordered_as(order)
        if (unlisted := (ordered.codes == UNSEEN) & (self.weight > 0)).any():
            raise self._refusal(
                f"does not list the level {found.values[unlisted][0]!r}"
            )
        return ordered._replace(codes=np.maximum(ordered.codes, NO_CLASS))

    def _remembered(
        self, learn: Callable[[np.ndarray], Any], values: np.ndarray
    ) -> Any:
        if self.weight is not None:
            finite = np.isfinite(values).reshape(len(values), -1).all(axis=1)
            self.learned.append(learn(np.where(finite, self.weight, 0)))
        self._n_used += 1
        return self.learned[self._n_used - 1]

    def _centered(self, node: ast.expr) -> np.ndarray:
        x = self._numbers(node)
        return x - self._remembered(
            lambda w: float(w @ np.where(w > 0, x, 0) / w.sum()), x
        )

    def _basis(self, name: str, *nodes: ast.expr, **settings: Any) -> np.ndarray:
        """Its columns come first, and then any settings, as in `natural_spline(age, 4)`."""
        given = [node for node in nodes if not isinstance(node, ast.Constant)]
        rest = [self._literal(node) for node in nodes[len(given) :]]
        columns = [*map(self._numbers, given)]
        if not given or not all(np.ndim(x) for x in columns):
            raise self._refusal(f"must give {name} a column")
        X = np.column_stack(columns)

        def learn(weight: np.ndarray) -> LearnedStep:
            step = _BASES[name](X, *rest, sample_weight=weight, **settings)
            return LearnedStep(jax.tree.map(np.asarray, step))

        # A table is concrete even under jit, and so are its features.
        with jax.core.eval_context():
            features = np.asarray(self._remembered(learn, X).step.transform(X), float)
        return features[:, 0] if features.shape[1] == 1 else features
