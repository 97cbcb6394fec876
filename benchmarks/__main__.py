"""Run every benchmark whose name holds one of the given words, and print a table."""

import importlib
import os
import pkgutil
import sys
import warnings
from pathlib import Path

# These pin OpenBLAS to a slow kernel, and are read when NumPy is first imported.
for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(variable, None)

import jax  # noqa: E402

from . import harness  # noqa: E402

jax.config.update("jax_enable_x64", True)
# A looping peer would print its deprecation notices for every member.
warnings.simplefilter("ignore", FutureWarning)

for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
    if module.name != "__main__":
        importlib.import_module(f"{__package__}.{module.name}")

sys.exit(harness.main(sys.argv[1:]))
