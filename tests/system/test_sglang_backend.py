"""Runs tests/client/sglang in the environment that has SGLang."""

import subprocess

import pytest
from support.sglang import environment

pytestmark = pytest.mark.slow
pytest.importorskip("torch")


@pytest.mark.timeout(1200)  # It is a whole suite, and each of its tests has the usual limit.
def test_the_backend_passes_on_sglangs_own_host_pools_and_controller():
    suite = environment.TESTS / "client/sglang"
    command = [environment.python(), "-m", "pytest", suite, "-q", "-p", "no:cacheprovider"]
    assert subprocess.run(command, env=environment.variables()).returncode == 0
