"""The parts that need a package which esljax does not install by itself."""

import contextlib
import importlib
from collections.abc import Iterator
from types import ModuleType

_PACKAGES = {"plot": "matplotlib", "sklearn": "scikit-learn", "formula": "formulaic"}
_MODULES = ("plot", "sklearn")


def import_extra(name: str) -> ModuleType:
    """The package's `__getattr__`, so that `import esljax` pays for no extra."""
    if name not in _MODULES:
        raise AttributeError(f"module 'esljax' has no attribute {name!r}")
    return importlib.import_module(f"..{name}", __package__)


@contextlib.contextmanager
def needing_extra(name: str) -> Iterator[None]:
    """Say what to install if an import inside the block fails."""
    try:
        yield
    except ModuleNotFoundError as error:
        package, user = (
            _PACKAGES[name],
            f"esljax.{name}" if name in _MODULES else f"A {name}",
        )
        raise ModuleNotFoundError(
            f"{user} needs {package} ({error}). Run `pip install {package}`, or "
            f'`pip install ".[{name}]"` in a clone of esljax.',
            name=error.name,
        ) from error
