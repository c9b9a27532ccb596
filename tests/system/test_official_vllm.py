"""Runs the connector's tests again, on the Python sources of an official vLLM release."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.wheels import sources_of

pytestmark = pytest.mark.slow
pytest.importorskip("vllm")


@pytest.mark.timeout(1800)  # It is a whole suite, and each of its tests has the usual limit.
def test_the_connector_tests_pass_on_official_vllm_0_35():
    """Its engine core, schedulers and extensible cache run unedited. Only kernels need a GPU."""
    sources = sources_of("vllm==0.35.0")
    options = {
        "env": os.environ | {"PYTHONPATH": str(sources), "VLLM_TARGET_DEVICE": "cpu"},
        "cwd": Path(__file__).parents[2],
    }
    script = (
        "import sys, pytest, vllm; assert vllm.__version__ == '0.35.0';"
        "sys.exit(pytest.main(['tests/client/vllm', '-q', '-p', 'no:cacheprovider']))"
    )
    assert subprocess.run([sys.executable, "-c", script], **options).returncode == 0
