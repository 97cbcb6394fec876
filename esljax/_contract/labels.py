"""Class labels: static on the host, integer codes on the device."""

import dataclasses
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.floats import in_standard_arithmetic
from .arrays import AnyArray, as_array
from .printing import first_few
from .settings import size
from .status import is_traced, warn

NO_CLASS = -1
_CLASSES_NAMED = 10
# With fewer than two rows to a class, more classes than this are taken for a mistake.
_MOST_THIN_CLASSES = 5000


@dataclasses.dataclass(frozen=True)
class Labels:
    """Sorted labels, hashable. The dtype tells (False, True) from (0, 1).

    `reordered` says that the user declared them in another order. It only prompts warnings.
    """

    values: tuple[Any, ...]
    dtype: str
    reordered: bool = dataclasses.field(default=False, compare=False, repr=False)

    @classmethod
    def of(cls, classes: np.ndarray) -> "Labels":
        return cls(tuple(classes.tolist()), classes.dtype.str)

    def declared_as(self, classes: Any) -> "Labels":
        _, codes = distinct_codes("classes", np.asarray(as_array("classes", classes)))
        return dataclasses.replace(self, reordered=bool(np.any(np.diff(codes) < 0)))

    def warn_if_reordered(self, name: str, values: Any) -> None:
        """`values` has an entry for each class, and the user may mean another order."""
        if not self.reordered:
            return
        if is_traced(values) or np.any(np.asarray(values) != np.asarray(values)[0]):
            warn(
                f"{name} follows the sorted classes, {self.array}, but the classes were "
                f"declared in another order. Declare them sorted, and order {name} to "
                "match. For priors, a dict from label to value is always right."
            )

    @property
    def array(self) -> np.ndarray:
        # np.array would unpack labels that are tuples.
        return np.fromiter(self.values, self.dtype, len(self.values))

    @property
    def fit_on_device(self) -> bool:
        """Whether JAX can hold these labels unchanged in value."""
        classes = self.array
        if classes.dtype.kind not in "biuf":
            return False
        narrowed = classes.astype(jax.dtypes.canonicalize_dtype(classes.dtype))
        return bool(np.all(narrowed == classes))

    def decode(self, codes: jax.Array) -> AnyArray:
        """The labels of `codes`: a JAX array where that keeps their dtype, else NumPy."""
        classes = self.array
        if is_traced(codes):
            if not self.fit_on_device:
                raise ValueError(
                    f"JAX cannot hold these {classes.dtype} labels. Under jit or vmap "
                    "use predict_index, and index model.classes with it afterwards."
                )
            return jnp.asarray(classes)[codes]
        if np.any(undefined := np.asarray(codes) == NO_CLASS):
            raise ValueError(
                f"Row {np.argwhere(undefined)[0, -1]} of X has no class: its scores are "
                "NaN, because the row is not finite or the model has no estimate there. "
                "predict_index gives -1 for such rows."
            )
        labels = classes[np.asarray(codes)]
        native = (
            self.fit_on_device
            and jax.dtypes.canonicalize_dtype(labels.dtype) == labels.dtype
        )
        return jax.device_put(labels) if native else labels


def as_labels(y: Any) -> AnyArray:
    """One label per row."""
    labels = as_array("y", y)
    labels = labels if is_traced(labels) else np.asarray(labels)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != 1:
        raise ValueError(
            f"y must hold one label per row, but has shape {labels.shape}."
        )
    return labels


def as_successes(y: Any) -> Any:
    """Two labels as 0 and 1, with NaN where one is missing. Proportions stay as they are.

    So do zero and a larger number, which are more likely to be counts than labels.
    """
    given = as_array("y", y)
    if is_traced(given) or given.ndim != 1:
        return y
    given = np.asarray(given)
    if given.dtype.kind in "biuf" and not ((given < 0) | (given > 1)).any():
        return y
    seen, codes = distinct_codes("y", given)
    if seen.dtype.kind in "biuf":
        if len(seen) != 2 or seen[0] == 0 or (seen % 1).any():
            return y
    elif len(seen) != 2:
        raise ValueError(
            f"A binomial y needs two labels, but has {len(seen)}. For more, use logistic."
        )
    return np.where(codes == NO_CLASS, np.nan, codes)


def encode(
    y: AnyArray, classes: Any = None, n_classes: int | None = None
) -> tuple[AnyArray, Labels]:
    """Codes for `y`, with `NO_CLASS` where it is missing or not among the classes."""
    known = _declared(classes, n_classes)
    if known is None and y.dtype == bool:
        flags = y if is_traced(y) else np.asarray(y)
        return flags.astype(np.int32), Labels.of(np.array([False, True]))
    if is_traced(y):
        return _encode_traced(y, known)
    seen, codes = distinct_codes("y", np.asarray(y))
    if known is None:
        refuse_response(seen, len(y))
        return codes, Labels.of(seen)
    lookup = {label: code for code, label in enumerate(known.tolist())}
    translated = [lookup.get(label, NO_CLASS) for label in seen.tolist()]
    return np.array([*translated, NO_CLASS], np.int32)[codes], Labels.of(known)


@in_standard_arithmetic
def _encode_traced(y: AnyArray, known: np.ndarray | None) -> tuple[AnyArray, Labels]:
    if known is None:
        raise ValueError(
            "y is traced, as an argument of jit or vmap is, so its classes cannot be read. "
            "Pass boolean y, or number the K classes from 0 and pass n_classes=K."
        )
    labels = Labels.of(known)
    if not labels.fit_on_device:
        raise ValueError(
            f"y is traced, so it cannot hold {known.dtype} classes. Number the K "
            "classes from 0, and pass n_classes=K."
        )
    table = jnp.asarray(known)
    matches = jnp.asarray(y)[:, None] == table
    codes = jnp.where(matches.any(axis=1), matches.argmax(axis=1), NO_CLASS)
    return codes.astype(jnp.int32), labels


def _declared(classes: Any, n_classes: int | None) -> np.ndarray | None:
    if classes is None:
        if n_classes is None:
            return None
        count = size("n_classes", n_classes, least=2)
        return np.arange(count, dtype=jnp.result_type(int))
    if is_traced(classes):
        raise ValueError("classes must be concrete: it fixes the shape of the model.")
    given = np.asarray(as_array("classes", classes))
    if given.ndim != 1 or missing(given).any():
        raise ValueError("classes must be a sequence of labels, without NaN or None.")
    known, _ = distinct_codes("classes", given)
    if len(known) != len(given):
        raise ValueError("classes holds a label twice.")
    if n_classes not in (None, len(known)):
        raise ValueError(f"n_classes is {n_classes}, but classes holds {len(known)}.")
    return known


def _is_missing(label: Any) -> bool:
    # pandas' NA is neither equal nor unequal to itself.
    same = label == label
    return label is None or not (isinstance(same, bool | np.bool_) and same)


def missing(y: np.ndarray) -> np.ndarray:
    """Which entries are None, NaT or not finite."""
    if y.dtype == object:
        return np.fromiter(map(_is_missing, y.flat), bool, y.size).reshape(y.shape)
    return ~np.isfinite(y) if jnp.issubdtype(y.dtype, jnp.floating) else y != y


def distinct_codes(name: str, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sorted labels, and each row's index in them, or `NO_CLASS` if it has none."""
    if labels.dtype == object:
        return _distinct_objects(name, labels.tolist())
    if (
        labels.dtype.kind == "i"
        and labels.size
        and 0 <= labels.min() <= labels.max() < len(labels)
    ):
        # Counting is several times as fast as sorting.
        counts = np.bincount(labels)
        (seen,), places = counts.nonzero(), np.empty(len(counts), np.int32)
        places[seen] = np.arange(len(seen))
        return seen.astype(labels.dtype), places[labels]
    present, codes = ~missing(labels), np.full(len(labels), NO_CLASS, np.int32)
    distinct, codes[present] = np.unique(labels[present], return_inverse=True)
    return distinct, codes


def _distinct_objects(name: str, labels: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    """By hashing: text columns come as objects, which are slow to sort row by row."""
    try:
        code_of = dict.fromkeys(labels, NO_CLASS)
        distinct = sorted(label for label in code_of if not _is_missing(label))
    except TypeError as error:
        raise ValueError(
            f"{name} mixes labels that cannot be sorted: {error}"
        ) from None
    code_of.update((label, code) for code, label in enumerate(distinct))
    codes = np.fromiter(map(code_of.get, labels), np.int32, len(labels))
    if all(isinstance(label, numbers.Real | np.bool_) for label in distinct):
        # Numbers come as objects only because nulls stood among them.
        return np.array(distinct), codes
    return np.fromiter(distinct, object, len(distinct)), codes


def refuse_response(classes: np.ndarray, n_rows: int) -> None:
    """A response taken for labels would ask for a class per row, and so for n×n memory."""
    if len(classes) <= max(n_rows // 2, 10):
        return
    found = f"{len(classes):,} distinct values in {n_rows:,} rows"
    remedy = "Use a regression, or pass classes= if these are labels."
    if classes.dtype.kind == "f" and np.any(classes % 1 != 0):
        raise ValueError(f"y looks continuous: it has {found}. {remedy}")
    if len(classes) > _MOST_THIN_CLASSES:
        raise ValueError(
            f"y looks like a response or an id: it has {found}, and the limit for so "
            f"few rows each is {_MOST_THIN_CLASSES:,} classes. {remedy}"
        )
    warn(f"y has {found}, and each becomes a class. {remedy}")


def name_classes(
    classes: np.ndarray, marked: Any, nouns: tuple[str, str] = ("class", "classes")
) -> str:
    """A phrase that names the classes marked in any member of a batch."""
    names = classes[np.asarray(marked).reshape(-1, len(classes)).any(axis=0)].tolist()
    return (
        f"{nouns[len(names) != 1]} {first_few(names, _CLASSES_NAMED, brackets=False)}"
    )
