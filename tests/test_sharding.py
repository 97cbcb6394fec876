import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_on_four_devices(axis_type):
    script = Path(__file__).with_name("devices.py")
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "PYTHONPATH": str(script.parents[1]),
    }
    command = [sys.executable, script, axis_type]
    run = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=280
    )
    assert run.returncode == 0, run.stderr
