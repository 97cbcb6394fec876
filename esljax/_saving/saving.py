"""Models and results in files that hold no code."""

import json
import os
import tokenize
import zipfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from . import archive
from .nodes import Reader, Writer

_ROOT = "model"
# What zipfile, json, NumPy and our own constructors raise on content that makes no sense.
_DAMAGE = (
    zipfile.BadZipFile,
    json.JSONDecodeError,
    tokenize.TokenError,
    UnicodeError,
    ArithmeticError,
    EOFError,
    LookupError,
    OSError,
    RuntimeError,
    SyntaxError,
    TypeError,
)


def save(path: str | os.PathLike[str], model: Any) -> None:
    """Write a model or result to one NPZ file, which every later release can `load`.

    `model` may be a batch, a path or a pipeline, or several in tuples, lists and dicts.
    Labels and column names go with it. The file holds no code, so a model with a
    function of your own in it is refused, as is a class that `extend.register` has not
    named. `path` is used as given, with no suffix added, and a save that fails leaves any
    old file whole.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     esl.save(f"{folder}/lda.npz", esl.lda(X, labels))
    ...     print(esl.load(f"{folder}/lda.npz").classes)
    ['high' 'low']
    """
    path, writer = _checked_path(path), Writer()
    try:
        root = writer.node(model, _ROOT)
    except ValueError as error:
        raise ValueError(f"Cannot save this {type(model).__name__}: {error}") from None
    archive.write(path, root, writer.arrays)


def load(path: str | os.PathLike[str], *, dtype: Any = None) -> Any:
    """Read what `save` wrote. No code in the file is run, and no template is needed.

    Arrays keep their dtype and every bit, so a float64 file needs x64, or else
    `dtype="float32"` to round it. A truncated, foreign, inconsistent or newer file
    raises a `ValueError` that says which.

    >>> import tempfile
    >>> model = esl.ridge(X, y)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     esl.save(f"{folder}/ridge.npz", model)
    ...     print((esl.load(f"{folder}/ridge.npz").predict(X) == model.predict(X)).all())
    True
    """
    path, dtype = _checked_path(path), _checked_dtype(dtype)
    with path.open("rb") as file:
        try:
            source = archive.Archive(file)
            model = Reader(source, dtype).value(source.root(), _ROOT)
            if source.unread:
                raise ValueError(f"its header does not mention {min(source.unread)}.")
        except _DAMAGE as error:
            raise ValueError(
                f"Cannot load {path}: it is truncated or damaged ({error})."
            ) from error
        except ValueError as error:
            raise ValueError(f"Cannot load {path}: {error}") from None
    return model


def _checked_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ValueError(
            f"The first argument must be a file's path, not a {type(path).__name__}."
        )
    return Path(path)


def _checked_dtype(dtype: Any) -> np.dtype | None:
    if dtype is None:
        return None
    if (dtype := np.dtype(dtype)) not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float32, float64 or None, not {dtype}.")
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError("dtype is float64, but x64 is off. Set JAX_ENABLE_X64=1.")
    return dtype
