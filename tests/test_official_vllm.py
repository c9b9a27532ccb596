import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.wheels import sources_of

pytest.importorskip("vllm")


@pytest.mark.slow
def test_the_connector_tests_pass_on_official_vllm_0_35():
    """Its engine core and both schedulers, unedited. Only its kernels cannot run on a CPU."""
    sources = sources_of("vllm==0.35.0")
    options = {
        "env": os.environ | {"PYTHONPATH": str(sources), "VLLM_TARGET_DEVICE": "cpu"},
        "cwd": Path(__file__).parents[1],
    }
    script = (
        "import sys, pytest, vllm; assert vllm.__version__ == '0.35.0';"
        "sys.exit(pytest.main(['tests/connector', '-q', '-p', 'no:cacheprovider']))"
    )
    assert subprocess.run([sys.executable, "-c", script], **options).returncode == 0
