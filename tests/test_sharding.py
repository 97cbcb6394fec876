"""Runs the checks of `devices.py`, each in a process that starts with its own devices."""

import contextlib
import ipaddress
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from checks import exhaustive

SCRIPT = Path(__file__).with_name("devices.py")


def run_together(*argument_lists):
    # A proxy would be asked even for loopback addresses.
    environment = {k: v for k, v in os.environ.items() if "proxy" not in k.lower()}
    environment |= {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(SCRIPT.parents[1])}
    # Idle BLAS threads spin, and would starve the other process.
    environment["OPENBLAS_NUM_THREADS"] = "1"
    with contextlib.ExitStack() as stack:
        processes = []
        for arguments in argument_lists:
            command = [sys.executable, SCRIPT, *map(str, arguments)]
            process = subprocess.Popen(
                command, env=environment, stderr=subprocess.PIPE, text=True
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        for process in processes:
            _, errors = process.communicate(timeout=280)
            assert process.returncode == 0, errors


@pytest.mark.parametrize(
    ("axis_type", "check"),
    [
        ("Auto", "rows_stay_on_their_devices"),
        exhaustive("Explicit", "rows_stay_on_their_devices"),
        exhaustive("Auto", "eager_fits"),
        ("Explicit", "eager_fits"),
        ("Explicit", "moments_of_sharded_rows"),
        ("Auto", "gradient_over_sharded_rows"),
        exhaustive("Explicit", "gradient_over_sharded_rows"),
        ("Auto", "a_batch_on_one_device_goes_in_chunks"),
        exhaustive("Auto", "members_over_devices"),
        pytest.param("Explicit", "members_over_devices", marks=pytest.mark.quick),
        ("Auto", "members_in_any_number"),
        exhaustive("Explicit", "members_in_any_number"),
    ],
)
def test_on_four_devices(axis_type, check):
    run_together((axis_type, check))


@pytest.mark.parametrize("axis_type", ["Auto", exhaustive("Explicit")])
def test_in_two_processes(axis_type):
    # Gloo listens at the address of the host's name, and JAX has no setting for it.
    found = socket.getaddrinfo(socket.gethostname(), None)
    if not all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in found):
        pytest.skip("this host's name is not a loopback address")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    run_together(*[(axis_type, "eager_fits", port, rank) for rank in (0, 1)])
