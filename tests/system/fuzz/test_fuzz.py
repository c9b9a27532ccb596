"""Runs each fuzz target briefly, from a fixed seed."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("target", ["rpc", "tcp", "read_buffer", "files"])
def test_a_short_fuzz_finds_nothing(tmp_path, target):
    pytest.importorskip("atheris")
    # libFuzzer would count the peak memory of this process as its own.
    flags = ["-rss_limit_mb=0", "-seed=1", "-runs=500", f"-artifact_prefix={tmp_path}/"]
    command = [sys.executable, "-m", "system.fuzz", target, *flags]
    ran = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert ran.returncode == 0, (ran.stdout + ran.stderr)[-4000:]
    assert "Done 500 runs" in ran.stderr
