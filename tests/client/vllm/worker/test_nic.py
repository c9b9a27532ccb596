"""Runs nic_cases.py in a network namespace that has only loopback.

The Transfer Engine listens on every interface, whatever address it is given.
"""

import subprocess
import sys
from pathlib import Path

import pytest
from support.sandbox import need

pytest.importorskip("mooncake.engine", exc_type=ImportError)


@pytest.mark.slow
def test_the_cases_that_need_a_transfer_engine_pass():
    need("ip", "unshare")
    if subprocess.run(["unshare", "--net", "true"]).returncode:
        pytest.skip("it takes root to make a network namespace")
    command = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    command += [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    assert subprocess.run([*command, Path(__file__).with_name("nic_cases.py")]).returncode == 0
