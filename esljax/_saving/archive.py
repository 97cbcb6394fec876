"""The container: an uncompressed NPZ file with a JSON header."""

import contextlib
import json
import math
import os
import secrets
import shutil
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

VERSION = 1
_FORMAT = "esljax"
_HEADER = "header.json"


def write(path: Path, root: Any, arrays: dict[str, np.ndarray]) -> None:
    """Write the whole file, or leave what was there."""
    with _replacing(path) as file:
        write_to(file, root, arrays)


def write_to(file: IO[bytes], root: Any, arrays: dict[str, np.ndarray]) -> None:
    header = {"format": _FORMAT, "version": VERSION, "model": root}
    with zipfile.ZipFile(file, "w") as archive:
        # A bare ZipInfo has a fixed date, so that equal models give equal files.
        archive.writestr(zipfile.ZipInfo(_HEADER), json.dumps(header, allow_nan=False))
        for name, array in arrays.items():
            entry = zipfile.ZipInfo(f"{name}.npy")
            entry.file_size = array.nbytes  # Tells zipfile whether it needs ZIP64.
            with archive.open(entry, "w") as member:
                npy.write_array(member, array, version=(1, 0), allow_pickle=False)


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    target = path.resolve()
    if target.exists() and not target.is_file():
        raise ValueError(f"{path} exists, and is not a regular file.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {path}: its folder does not exist.")
    draft = target.with_name(f".esljax-{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


class Archive:
    """An open file. Nothing read from it takes more room than it does on disk."""

    def __init__(self, file: IO[bytes]) -> None:
        if file.read(2) != b"PK":
            raise ValueError("it is not an NPZ file, so esljax.save did not write it.")
        self._zip = zipfile.ZipFile(file)
        entries = self._zip.infolist()
        self.unread = {entry.filename for entry in entries}
        if _HEADER not in self.unread:
            raise ValueError(f"it has no {_HEADER}, so esljax.save did not write it.")
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries):
            raise ValueError("it is compressed, so esljax.save did not write it.")
        claimed = sum(max(entry.file_size, entry.compress_size) for entry in entries)
        if claimed > file.seek(0, os.SEEK_END) or len(self.unread) < len(entries):
            raise zipfile.BadZipFile("its members overlap, or exceed its size")

    def root(self) -> Any:
        """The header's description of the model."""
        with self._open(_HEADER) as member:
            header = json.load(member)
        if not isinstance(header, dict) or header.get("format") != _FORMAT:
            raise ValueError(f"its {_HEADER} is another program's.")
        if (version := header["version"]) > VERSION:
            raise ValueError(
                f"it has format {version}, which is newer than this release's {VERSION}. "
                "Upgrade esljax."
            )
        if version not in range(1, VERSION + 1):
            raise ValueError(f"there is no format {version}.")
        return header["model"]

    def array(self, name: str, dtype: str, shape: list[int]) -> np.ndarray:
        """An array, once its own header is seen to agree with the file's."""
        with self._open(f"{name}.npy") as member:
            npy.read_magic(member)
            own_shape, fortran, own_dtype = npy.read_array_header_1_0(member)
            if (own_dtype.str, list(own_shape)) != (dtype, shape):
                raise ValueError(
                    f"{name} is {own_dtype.str} of shape {list(own_shape)}, but the "
                    f"header says {dtype} of shape {shape}."
                )
            content = member.read()
        if len(content) != math.prod(own_shape) * own_dtype.itemsize:
            raise ValueError(f"{name} does not hold the {shape} values that it claims.")
        values = np.frombuffer(content, own_dtype)
        return values.reshape(own_shape, order="F" if fortran else "C")

    def _open(self, name: str) -> IO[bytes]:
        if name not in self.unread:
            raise ValueError(f"{name} is missing, or the header names it twice.")
        self.unread.remove(name)
        return self._zip.open(name)
