"""Runs a test on a chosen build of the Transfer Engine, in a network namespace of its own.

A process can load only one build, and every build listens on all interfaces. So pytest runs the
test again in a child process that has only loopback. The daemons that it starts inherit both.
"""

import functools
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import pytest

from support.sandbox import need, output
from support.wheels import binaries_of

_ROOT = Path(__file__).parents[2]
_IN_CHILD = "TEST_RUNS_ON_BUILD"
_CUDA_ERROR_NO_DEVICE = 100
CUDA_WHEEL = "mooncake-transfer-engine-cuda13==0.3.14"


def on_build(
    requirement: str | None, environment: Callable[[Path], dict[str, str]] = lambda _: {}
) -> Callable:
    """Returns a decorator that runs a test on a wheel's build, or with None on the installed one.

    The decorator also marks the test as slow. `environment` is given a scratch folder, and returns
    more variables for the child process.
    """

    def decorate(test: Callable) -> Callable:
        @functools.wraps(test)
        def run_in_child(*_: object, **__: object) -> None:
            with tempfile.TemporaryDirectory() as scratch:
                _run_current_test(requirement, environment(Path(scratch)))

        return pytest.mark.slow(test if _IN_CHILD in os.environ else run_in_child)

    return decorate


def _run_current_test(requirement: str | None, variables: dict[str, str]) -> None:
    need("ip", "unshare")
    if subprocess.run(["unshare", "--net", "true"]).returncode:
        pytest.skip("it takes root to make a network namespace")
    if requirement:
        folders = [str(binaries_of(requirement)), os.environ.get("PYTHONPATH")]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    test_id = os.environ["PYTEST_CURRENT_TEST"].removesuffix(" (call)")
    command = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    command += [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", test_id]
    variables |= {_IN_CHILD: "1", "PYTEST_ADDOPTS": ""}
    with tempfile.TemporaryFile("w+") as log:  # A pipe would wait for any daemon left behind.
        ran = subprocess.run(command, cwd=_ROOT, env=os.environ | variables, stdout=log, stderr=log)
        log.seek(0)
        report = log.read()
    if ran.returncode != 0:
        pytest.fail(f"the child ended with code {ran.returncode}:\n{report}", pytrace=False)
    if "1 passed" not in report:
        pytest.skip(report)


def cuda_without_a_gpu(scratch):
    """Builds stand-ins for CUDA's two libraries, in which every function reports "no device"."""
    need("g++", "nm")
    modules = binaries_of(CUDA_WHEEL).glob("mooncake/*.so")
    symbols = output("nm", "-D", "--undefined-only", "--format=just-symbols", *modules).split()
    names = {symbol.split("@")[0] for symbol in symbols if re.match(r"cu[A-Z]|(__)?cuda", symbol)}
    source = ""
    for name in names:
        returns_text = "Error" in name and "Last" not in name
        result = '"no device"' if returns_text else _CUDA_ERROR_NO_DEVICE
        source += f'extern "C" auto {name}() {{ return {result}; }}\n'
    for library in ("libcuda.so.1", "libcudart.so.13"):
        command = ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", scratch / library]
        output(*command, f"-Wl,-soname,{library},--default-symver", input=source)
    return {"LD_LIBRARY_PATH": str(scratch)}


on_the_cuda_build = on_build(CUDA_WHEEL, cuda_without_a_gpu)
